"""The operators in `nn` and `prim`, with their decompositions. Importing this defines them."""

from tracedispatch.operators import (  # noqa: F401
    activations,
    attention,
    executor,
    lookups,
    norms,
    statistics,
    windows,
)
