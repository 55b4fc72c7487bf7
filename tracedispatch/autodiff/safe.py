"""Helpers for the formulas of `SAFE`, in which a zero cotangent stays zero, whatever the derivative.

Each changes only the entries that JAX's rule makes NaN or infinite. `where(g == 0, 0, ...)` alone would lose
the second derivative wherever the first happens to be zero.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tracedispatch.autodiff.closures import perturbed_arrays
from tracedispatch.autodiff.formulas import call, named, pull_back
from tracedispatch.autodiff.table import Formula
from tracedispatch.dispatch.operator import Operator

Idle = Callable[..., Array]
"""Given `(g, *args, **params)`, a mask of where the gradient is to be zero. It broadcasts to `args`."""
Flat = Callable[[int, Sequence[Array], Sequence[bool]], Any]
"""Given an operand's index, all operands and which are constant: a mask of where that one has no effect."""


def cleared(cotangent: Array | None, idle: Any) -> Array | None:
    """`cotangent` with zeros for its NaNs and infinities, where the mask `idle` is true."""
    return None if cotangent is None else jnp.where(idle & ~jnp.isfinite(cotangent), 0, cotangent)


def sum_to(cotangent: Array | None, arg: Array) -> Array | None:
    if cotangent is None or cotangent.shape == arg.shape:
        return cotangent
    axes = [axis for axis in range(cotangent.ndim) if not arg.ndim or arg.shape[axis] == 1]
    return cotangent.sum(axes).reshape(arg.shape)


def pointwise(
    op: Operator, idle: Idle = lambda g, *args: g == 0, flat: Flat = lambda at, args, fixed: False
) -> Formula:
    def formula(*args: Array, **params: Any) -> Any:
        fn = lambda *args: call(op, args, params)

        def backward(g: Array) -> list[Any]:
            # An operand that is broadcast has its terms cleared before they are summed.
            full = [jnp.full_like(g, arg, arg.dtype) if arg.shape != g.shape else arg for arg in args]
            fixed = [not each for each in perturbed_arrays.get()]
            return [
                sum_to(cleared(term, idle(g, *full) | flat(at, full, fixed)), args[at])
                for at, term in enumerate(pull_back(fn, full, g))
            ]

        return fn(*args), backward

    return named(formula, op)


def by_lanes(op: Operator, idle: Idle) -> Formula:
    """JAX's gradient, cleared where `idle` says so, for an operator that works on whole rows."""

    def formula(*args: Array, **params: Any) -> Any:
        fn = lambda *args: call(op, args, params)
        backward = lambda g: [cleared(each, idle(g, *args, **params)) for each in pull_back(fn, args, g)]
        return fn(*args), backward

    return named(formula, op)


def spread(y: Array, x: Array, axes: Sequence[int]) -> Array:
    """The result of a reduction, with the axes that it took from `x`."""
    return y if y.ndim == x.ndim else lax.expand_dims(y, axes)


def bilinear(op: Operator) -> Formula:
    """The formula of a matmul or a convolution: an infinite element times a zero cotangent adds nothing."""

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
