"""The normalisation layers save their inputs, and take their statistics again."""

from __future__ import annotations

from typing import Any

from jax import Array

from tracedispatch.autodiff.formulas import from_inputs, typed_as
from tracedispatch.autodiff.table import DEFAULT, shipped
from tracedispatch.nn.norms import operators as ops

for _op in (ops.rms_norm, ops.batch_norm):
    shipped(DEFAULT).formula(_op)(from_inputs(_op))


@shipped(DEFAULT).formula(ops.layer_norm)
def layer_norm(
    x: Array, weight: Array | None, bias: Array | None, *, epsilon: float, fast_variance: bool
) -> Any:
    y = ops.layer_norm(x, weight, bias, epsilon=epsilon, fast_variance=fast_variance)

    def backward(g: Array) -> tuple[Array | None, ...]:
        dx, *sums = ops.layer_norm_backward(g, x, weight, epsilon=epsilon, fast_variance=fast_variance)
        pairs = zip((x, weight, bias), (dx, *sums))
        return tuple(None if operand is None else typed_as(operand, each) for operand, each in pairs)

    return y, backward
