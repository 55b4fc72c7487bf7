"""A convolution saves the operands that the wanted gradients need."""

from __future__ import annotations

from jax import lax

from tracedispatch._jax.sizes import has_symbols
from tracedispatch.autodiff.formulas import from_inputs
from tracedispatch.autodiff.safe import bilinear
from tracedispatch.autodiff.table import DEFAULT, SAFE, shipped
from tracedispatch.dispatch.dispatcher import operator_for
from tracedispatch.nn.convolution import operators as ops

_dense = operator_for(lax.conv_general_dilated_p)
# A formula's backward pass is traced apart from the recording, where no padding may be symbolic.
_has_fixed_sizes = lambda *types, **params: not has_symbols(types)
shipped(DEFAULT).formula(_dense, when=_has_fixed_sizes)(from_inputs(_dense))
shipped(DEFAULT).formula(ops.depthwise_conv)(from_inputs(ops.depthwise_conv))
shipped(SAFE).formula(_dense)(bilinear(_dense))
