"""The formulas of JAX's primitives under which a zero cotangent stays zero."""

from __future__ import annotations

import functools
from typing import Any

import jax
from jax import Array, lax

from tracedispatch import ops
from tracedispatch._jax import bodies, core, jaxprs
from tracedispatch._jax.intercept import is_jaxs_own
from tracedispatch.autodiff.formulas import (
    call,
    named,
    primitives,
    pull_back,
)
from tracedispatch.autodiff.safe import by_lanes, cleared, pointwise, spread, sum_to
from tracedispatch.autodiff.table import SAFE, Formula, shipped
from tracedispatch.dispatch.kinds import POINTWISE, SMOOTH
from tracedispatch.dispatch.operator import Operator

# These only add, select or convert, so JAX's rules keep a zero.
_LINEAR = {"add", "add_any", "sub", "neg", "select_n", "clamp", "real", "imag", "conj", "complex"}
for _op in primitives(SMOOTH - _LINEAR - {"convert_element_type", "max", "min"}):
    shipped(SAFE).formula(_op)(pointwise(_op))
shipped(SAFE).formula(ops.lax.atan2)(
    pointwise(ops.lax.atan2, lambda g, x, y: (g == 0) | ((x == 0) & (y == 0)))
)


for _op in primitives({"reduce_max", "reduce_min", "reduce_prod"}):
    shipped(SAFE).formula(_op)(by_lanes(_op, lambda g, x, axes, **_: spread(g == 0, x, axes)))
for _op in primitives({"cumprod", "cumlogsumexp", "cummax", "cummin"}):
    shipped(SAFE).formula(_op)(by_lanes(_op, lambda g, x, axis, **_: (g == 0).all(axis, keepdims=True)))


def _by_matrices(op: Operator) -> Formula:
    """Each result on its own: eigenvalues have a derivative even where eigenvectors have none."""

    def formula(*args: Array, **params: Any) -> Any:
        fn, batch = lambda *args: jax.tree.leaves(op(*args, **params)), args[0].ndim - 2

        def terms(index: int, g: Array) -> list[Any]:
            idle = lax.expand_dims((g == 0).all(tuple(range(batch, g.ndim))), (batch, batch + 1))
            return [cleared(each, idle) for each in pull_back(lambda *args: fn(*args)[index], args, g)]

        def backward(g: Any) -> list[Any]:
            given = [
                terms(*each)
                for each in enumerate(jax.tree.leaves(g))
                if core.is_inexact(core.typeof(each[1]))
            ]
            return [functools.reduce(lax.add, column) for column in zip(*given)]

        return op(*args, **params), backward

    return named(formula, op)


for _op in primitives({"cholesky", "eigh", "svd", "qr", "lu", "triangular_solve"}):
    shipped(SAFE).formula(_op)(_by_matrices(_op))


def _is_jaxs_pointwise_function(*types: Any, **params: Any) -> bool:
    body = bodies.primal_body(params)
    keeps_places = lambda eqn: (
        eqn.primitive.name in POINTWISE | {"jit", "custom_jvp_call", "pvary"}
        or (
            eqn.primitive.name == "broadcast_in_dim"
            and eqn.invars[0].aval.ndim in (0, eqn.outvars[0].aval.ndim)
        )
    )
    return (
        is_jaxs_own(params) and len(body.outvars) == 1 and all(map(keeps_places, jaxprs.calls_within(params)))
    )


@shipped(SAFE).formula(ops.lax.custom_jvp_call, when=_is_jaxs_pointwise_function)
def pointwise_function(*args: Array, **params: Any) -> Any:
    """Such as `xlogy` and `logaddexp`, which have rules of their own."""
    fn = lambda *args: call(ops.lax.custom_jvp_call, args, params)

    def backward(g: list[Array]) -> list[Any]:
        return [cleared(each, sum_to(g[0] != 0, arg) == 0) for each, arg in zip(pull_back(fn, args, g), args)]

    return fn(*args), backward
