"""Pooling saves its input."""

from __future__ import annotations

from tracedispatch.autodiff.formulas import from_inputs, primitives
from tracedispatch.autodiff.table import DEFAULT, shipped
from tracedispatch.nn.pooling import operators as ops

for _op in (
    ops.max_pool,
    ops.avg_pool,
    *primitives({"reduce_window_sum", "reduce_window_max", "reduce_window_min"}),
):
    shipped(DEFAULT).formula(_op)(from_inputs(_op))
