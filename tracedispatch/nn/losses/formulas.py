"""The losses save their inputs, and not their probabilities."""

from __future__ import annotations

from tracedispatch.autodiff.formulas import from_inputs
from tracedispatch.autodiff.table import DEFAULT, shipped
from tracedispatch.nn.losses import operators as ops

for _op in (ops.nll_loss, ops.softmax_cross_entropy):
    shipped(DEFAULT).formula(_op)(from_inputs(_op))
