"""The formulas of JAX's primitives under which a zero cotangent stays zero."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax

from tracedispatch import ops
from tracedispatch._jax import bodies, core, jaxprs
from tracedispatch._jax import params as read
from tracedispatch._jax.intercept import is_jaxs_own
from tracedispatch.autodiff.formulas import (
    call,
    is_real,
    named,
    primitives,
    pull_back,
)
from tracedispatch.autodiff.safe import Flat, by_lanes, cleared, pointwise, spread, sum_to
from tracedispatch.autodiff.table import SAFE, Formula, shipped
from tracedispatch.dispatch.kinds import POINTWISE, SMOOTH
from tracedispatch.dispatch.operator import Operator

# These only add, select or convert, so JAX's rules keep a zero.
_LINEAR = {"add", "add_any", "sub", "neg", "select_n", "clamp", "real", "imag", "conj", "complex"}
for _op in primitives(SMOOTH - _LINEAR - {"convert_element_type", "max", "min", "mul", "pow"}):
    shipped(SAFE).formula(_op)(pointwise(_op))
shipped(SAFE).formula(ops.lax.atan2)(
    pointwise(ops.lax.atan2, lambda g, x, y: (g == 0) | ((x == 0) & (y == 0)))
)


def _clamped(loses: Callable[[Array, Array], Array]) -> Flat:
    """At a fixed bound itself, the side that the bound holds still has the only finite slope."""
    return lambda at, args, fixed: loses(args[at], args[1 - at]) | ((args[0] == args[1]) & fixed[1 - at])


def _masked(at: int, args: Sequence[Array], fixed: Sequence[bool]) -> Any:
    """A zero that is itself differentiated is no mask: the cube root of x * x * x has the slope 1."""
    return (args[1 - at] == 0) & fixed[1 - at]


def _zeroth_power(at: int, args: Sequence[Array], fixed: Sequence[bool]) -> Any:
    return at == 0 and args[1] == 0


for _name, _flat in {"max": _clamped(lax.lt), "min": _clamped(lax.gt)}.items():
    shipped(SAFE).formula(_op := getattr(ops.lax, _name), when=is_real)(pointwise(_op, flat=_flat))
shipped(SAFE).formula(ops.lax.mul)(pointwise(ops.lax.mul, flat=_masked))
shipped(SAFE).formula(ops.lax.pow)(pointwise(ops.lax.pow, flat=_zeroth_power))


def _extreme(op: Operator) -> Formula:
    def idle(g: Array, x: Array, **params: Any) -> Array:
        axes = read.reduced_axes(params)
        found = spread(op(x, **params), x, axes)
        return spread(g == 0, x, axes) | ((x != found) & (found == found))

    return by_lanes(op, idle)


for _op in primitives({"reduce_max", "reduce_min"}):
    shipped(SAFE).formula(_op)(_extreme(_op))
for _op in primitives({"reduce_prod"}):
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
