"""Formulas under which a zero cotangent stays zero, whatever the derivative.

Each changes only entries that JAX's rule makes NaN. To select on the cotangent alone would lose the second
derivative wherever the first happens to be zero.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tracedispatch import ops
from tracedispatch._jax import core, jaxprs
from tracedispatch._jax.intercept import is_jaxs_own
from tracedispatch.autodiff.formulas import call, named, primitives, pull_back
from tracedispatch.autodiff.table import Formula, GradientTable
from tracedispatch.dispatch.kinds import POINTWISE, SMOOTH
from tracedispatch.dispatch.operator import Operator

SAFE = GradientTable()
nn = ops.nn

Idle = Callable[..., Array]
"""From `(g, *args, **params)`, where the gradient is to be zero. It broadcasts to the arguments."""


def _cleared(cotangent: Array | None, idle: Any) -> Array | None:
    return None if cotangent is None else jnp.where(idle & ~jnp.isfinite(cotangent), 0, cotangent)


def _sum_to(cotangent: Array | None, arg: Array) -> Array | None:
    if cotangent is None or cotangent.shape == arg.shape:
        return cotangent
    axes = [axis for axis in range(cotangent.ndim) if not arg.ndim or arg.shape[axis] == 1]
    return cotangent.sum(axes).reshape(arg.shape)


def _pointwise(op: Operator, idle: Idle = lambda g, *args: g == 0) -> Formula:
    def formula(*args: Array, **params: Any) -> Any:
        fn = lambda *args: call(op, args, params)

        def backward(g: Array) -> list[Any]:
            # An operand that is broadcast has its terms cleared before they are summed.
            full = [jnp.full_like(g, arg, arg.dtype) if arg.shape != g.shape else arg for arg in args]
            terms = pull_back(fn, full, g)
            return [_sum_to(_cleared(term, idle(g, *full)), arg) for term, arg in zip(terms, args)]

        return fn(*args), backward

    return named(formula, op)


def _by_lanes(op: Operator, idle: Idle) -> Formula:
    def formula(*args: Array, **params: Any) -> Any:
        fn = lambda *args: call(op, args, params)
        backward = lambda g: [_cleared(each, idle(g, *args, **params)) for each in pull_back(fn, args, g)]
        return fn(*args), backward

    return named(formula, op)


# These only add, select or convert, so JAX's rules keep a zero.
_LINEAR = {"add", "add_any", "sub", "neg", "select_n", "clamp", "real", "imag", "conj", "complex"}
for _op in primitives(SMOOTH - _LINEAR - {"convert_element_type", "max", "min"}):
    SAFE.formula(_op)(_pointwise(_op))
SAFE.formula(ops.lax.atan2)(_pointwise(ops.lax.atan2, lambda g, x, y: (g == 0) | ((x == 0) & (y == 0))))


@SAFE.formula(nn.hypot)
def hypot(x: Array, y: Array) -> Any:
    length, backward = _pointwise(nn.hypot)(x, y)
    # JAX's rule is finite at the origin, but not zero.
    return length, lambda g: backward(jnp.where(length == 0, 0, g))


def _reduced(x: Array, axis: Any) -> tuple[int, ...]:
    axes = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
    return tuple(each % x.ndim for each in axes)


def _spread(y: Array, x: Array, axes: Sequence[int]) -> Array:
    """The result of a reduction, with the axes that it took from `x`."""
    return y if y.ndim == x.ndim else lax.expand_dims(y, axes)


for _op in primitives({"reduce_max", "reduce_min", "reduce_prod"}):
    SAFE.formula(_op)(_by_lanes(_op, lambda g, x, axes, **_: _spread(g == 0, x, axes)))
SAFE.formula(nn.logsumexp)(
    _by_lanes(nn.logsumexp, lambda g, x, axis, **_: _spread(g == 0, x, _reduced(x, axis)))
)
for _op in (nn.softmax, nn.log_softmax, *primitives({"cumprod", "cumlogsumexp", "cummax", "cummin"})):
    SAFE.formula(_op)(_by_lanes(_op, lambda g, x, axis, **_: (g == 0).all(axis, keepdims=True)))


def _length(op: Operator) -> Formula:
    """A length has its minimum at zero, where zero is a subgradient."""

    def idle(g: Array, x: Array, **params: Any) -> Array:
        return _spread((g == 0) | (op(x, **params) == 0), x, _reduced(x, params["axis"]))

    return _by_lanes(op, idle)


for _op in (nn.vector_norm, nn.std):
    SAFE.formula(_op)(_length(_op))


def _by_matrices(op: Operator) -> Formula:
    """Each result on its own: eigenvalues have a derivative even where eigenvectors have none."""

    def formula(*args: Array, **params: Any) -> Any:
        fn, batch = lambda *args: jax.tree.leaves(op(*args, **params)), args[0].ndim - 2

        def terms(index: int, g: Array) -> list[Any]:
            idle = lax.expand_dims((g == 0).all(tuple(range(batch, g.ndim))), (batch, batch + 1))
            return [_cleared(each, idle) for each in pull_back(lambda *args: fn(*args)[index], args, g)]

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
    SAFE.formula(_op)(_by_matrices(_op))


def _bilinear(op: Operator) -> Formula:
    """Each operand's gradient sums products of the cotangent and the other operand."""

    def formula(x: Array, y: Array, **params: Any) -> Any:
        fn = lambda x, y: op(x, y, **params)
        plain = lambda g: pull_back(fn, (x, y), g)

        def careful(g: Array) -> list[Any]:
            finite = pull_back(fn, [jnp.where(jnp.isfinite(a), a, jnp.zeros_like(a)) for a in (x, y)], g)
            met = pull_back(
                fn, [(~jnp.isfinite(a)).astype(a.dtype) for a in (x, y)], (g != 0).astype(g.dtype)
            )
            return [
                None if own is None else jnp.where(count == 0, clean, own)
                for own, clean, count in zip(plain(g), finite, met)
            ]

        return fn(x, y), lambda g: lax.cond(jnp.isfinite(x).all() & jnp.isfinite(y).all(), plain, careful, g)

    return named(formula, op)


for _op in primitives({"dot_general", "conv_general_dilated"}):
    SAFE.formula(_op)(_bilinear(_op))


def _is_jaxs_pointwise_function(*types: Any, **params: Any) -> bool:
    body = params["call_jaxpr"]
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


@SAFE.formula(ops.lax.custom_jvp_call, when=_is_jaxs_pointwise_function)
def pointwise_function(*args: Array, **params: Any) -> Any:
    """Such as `xlogy` and `logaddexp`, which have rules of their own."""
    fn = lambda *args: call(ops.lax.custom_jvp_call, args, params)

    def backward(g: list[Array]) -> list[Any]:
        return [
            _cleared(each, _sum_to(g[0] != 0, arg) == 0) for each, arg in zip(pull_back(fn, args, g), args)
        ]

    return fn(*args), backward
