"""The formulas of softmax and the statistics."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from tracedispatch.autodiff.formulas import from_inputs, is_real, typed_as
from tracedispatch.autodiff.safe import by_lanes, pointwise, spread
from tracedispatch.autodiff.table import DEFAULT, SAFE, Formula, shipped
from tracedispatch.dispatch.operator import Operator
from tracedispatch.nn.reductions import operators as ops

for _op in (
    ops.softmax,
    ops.log_softmax,
    ops.logsumexp,
    ops.mean,
    ops.var,
    ops.std,
    ops.vector_norm,
    ops.hypot,
):
    shipped(DEFAULT).formula(_op)(from_inputs(_op))


@shipped(DEFAULT).formula(ops.softmax, when=is_real)
def softmax(x: Array, *, axis: int) -> Any:
    y = ops.softmax(x, axis=axis)
    return y, lambda g: (typed_as(x, y * (g - (g * y).sum(axis, keepdims=True))),)


@shipped(SAFE).formula(ops.hypot)
def hypot(x: Array, y: Array) -> Any:
    length, backward = pointwise(ops.hypot)(x, y)
    # JAX's rule is finite at the origin, but not zero.
    return length, lambda g: backward(jnp.where(length == 0, 0, g))


def _reduced(x: Array, axis: Any) -> tuple[int, ...]:
    axes = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
    return tuple(each % x.ndim for each in axes)


def _length(op: Operator) -> Formula:
    """The safe formula of a norm or a standard deviation. At zero, its minimum, zero is a subgradient."""

    def idle(g: Array, x: Array, axis: Any, **params: Any) -> Array:
        return spread((g == 0) | (op(x, axis=axis, **params) == 0), x, _reduced(x, axis))

    return by_lanes(op, idle)


shipped(SAFE).formula(ops.logsumexp)(
    by_lanes(ops.logsumexp, lambda g, x, axis, **_: spread(g == 0, x, _reduced(x, axis)))
)
for _op in (ops.softmax, ops.log_softmax):
    shipped(SAFE).formula(_op)(by_lanes(_op, lambda g, x, axis, **_: (g == 0).all(axis, keepdims=True)))
for _op in (ops.vector_norm, ops.std):
    shipped(SAFE).formula(_op)(_length(_op))
