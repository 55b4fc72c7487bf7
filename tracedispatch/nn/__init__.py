"""The operators in `nn` and `prim`, with their decompositions. Importing this defines them."""

from tracedispatch.nn import prim as executor  # noqa: F401
from tracedispatch.nn.activations import operators as activations  # noqa: F401
from tracedispatch.nn.attention import operators as attention  # noqa: F401
from tracedispatch.nn.losses import operators as lookups  # noqa: F401
from tracedispatch.nn.norms import operators as norms  # noqa: F401
from tracedispatch.nn.pooling import operators as windows  # noqa: F401
from tracedispatch.nn.reductions import operators as statistics  # noqa: F401
