"""A convolution saves the operands that the wanted gradients need."""

from __future__ import annotations

from jax import lax

from tracedispatch.autodiff.formulas import from_inputs
from tracedispatch.autodiff.safe import bilinear
from tracedispatch.autodiff.table import DEFAULT, SAFE, shipped
from tracedispatch.dispatch.dispatcher import operator_for
from tracedispatch.nn.convolution import operators as ops

_dense = operator_for(lax.conv_general_dilated_p)
for _op in (_dense, ops.depthwise_conv):
    shipped(DEFAULT).formula(_op)(from_inputs(_op))
shipped(SAFE).formula(_dense)(bilinear(_dense))
