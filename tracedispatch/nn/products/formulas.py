"""A matmul saves the operands that the wanted gradients need."""

from __future__ import annotations

from jax import lax

from tracedispatch.autodiff.formulas import from_inputs
from tracedispatch.autodiff.safe import bilinear
from tracedispatch.autodiff.table import DEFAULT, SAFE, shipped
from tracedispatch.dispatch.dispatcher import operator_for

_matmul = operator_for(lax.dot_general_p)
shipped(DEFAULT).formula(_matmul)(from_inputs(_matmul))
shipped(SAFE).formula(_matmul)(bilinear(_matmul))
