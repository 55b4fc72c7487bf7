"""The formulas of JAX's primitives. A default one is JAX's gradient, and saves its inputs or its result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tracedispatch import ops
from tracedispatch.autodiff.formulas import (
    from_inputs,
    from_result,
    is_real,
    named,
    primitives,
    pull_back,
)
from tracedispatch.autodiff.table import DEFAULT, STRAIGHT_THROUGH, shipped
from tracedispatch.dispatch.kinds import ROUNDING, SMOOTH, VIEWS
from tracedispatch.dispatch.operator import Operator

_REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "cumsum"}
_SHAPES = {"concatenate", "split", "stack", "unstack", "tile", "pad", "copy"}
_INDEXING = {"gather", "scatter-add", "dynamic_slice", "dynamic_update_slice"}

for _op in primitives(SMOOTH | VIEWS | _REDUCTIONS | _SHAPES | _INDEXING):
    shipped(DEFAULT).formula(_op)(from_inputs(_op))


def _flat(op: Operator) -> Any:
    return named(lambda x, **params: (op(x, **params), lambda g: (None,)), op)


def _passing(op: Operator) -> Any:
    return named(lambda x, **params: (op(x, **params), lambda g: (g,)), op)


for _op in primitives(ROUNDING):
    shipped(DEFAULT).formula(_op, when=is_real)(_flat(_op))
    shipped(STRAIGHT_THROUGH).formula(_op)(_passing(_op))


# These take precedence over the formulas above. They save the result, which the next operator often needs.
_FROM_RESULT: dict[str, Callable[[Array, Array], Array]] = {
    "exp": lambda g, y: g * y,
    "expm1": lambda g, y: g * (y + 1),
    "tanh": lambda g, y: g * (1 - y) * (1 + y),
    "logistic": lambda g, y: g * (y * (1 - y)),
    "sqrt": lambda g, y: g * (0.5 / y),
}
for _op in primitives(_FROM_RESULT):
    _formula = from_result(_op, _FROM_RESULT[_op.schema.name])
    shipped(DEFAULT).formula(_op, when=lambda x, accuracy=None: accuracy is None)(_formula)


@shipped(DEFAULT).formula(ops.lax.clamp)
def clamp(low: Array, x: Array, high: Array) -> Any:
    # JAX's rule for a bound fails on a scalar.
    full = lambda low, x, high: lax.clamp(jnp.full_like(x, low), x, jnp.full_like(x, high))
    return ops.lax.clamp(low, x, high), lambda g: pull_back(full, (low, x, high), g)
