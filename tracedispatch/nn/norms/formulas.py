"""The normalisation layers save their inputs, and take their statistics again."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tracedispatch.autodiff.formulas import from_inputs, typed_as
from tracedispatch.autodiff.table import DEFAULT, shipped
from tracedispatch.nn.composites import (
    along_last,
    widened,
)
from tracedispatch.nn.norms import operators as ops

for _op in (ops.rms_norm, ops.batch_norm):
    shipped(DEFAULT).formula(_op)(from_inputs(_op))


@shipped(DEFAULT).formula(ops.layer_norm)
def layer_norm(
    x: Array, weight: Array | None, bias: Array | None, *, epsilon: float, fast_variance: bool
) -> Any:
    y = ops.layer_norm(x, weight, bias, epsilon=epsilon, fast_variance=fast_variance)

    def backward(g: Array) -> tuple[Array | None, ...]:
        wide, g = x.astype(widened(x.dtype)), g.astype(widened(g.dtype))
        mean, variance = ops.moments(wide, fast_variance)
        factor = lax.rsqrt(jnp.maximum(0.0, variance) + epsilon)
        normal = (wide - mean) * factor
        scaled = g if weight is None else g * along_last(weight, x.ndim)
        through_variance = (scaled * normal).mean(-1, keepdims=True)
        if fast_variance:  # the slope of max(0, variance), which JAX takes to be a half at the kink
            through_variance *= (1 + jnp.sign(variance)) / 2
        dx = factor * (scaled - scaled.mean(-1, keepdims=True) - normal * through_variance)
        rows = tuple(range(x.ndim - 1))
        return (
            typed_as(x, dx),
            None if weight is None else typed_as(weight, (g * normal).sum(rows)),
            None if bias is None else typed_as(bias, g.sum(rows)),
        )

    return y, backward
