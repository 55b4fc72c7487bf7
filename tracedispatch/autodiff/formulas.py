"""Helpers for writing formulas."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax.primitives import of_some
from tracedispatch.autodiff.closures import perturbed_arrays
from tracedispatch.autodiff.table import Formula
from tracedispatch.dispatch.dispatcher import all_operators
from tracedispatch.dispatch.operator import Operator, Params


def primitives(names: Any) -> list[Operator]:
    """The operators of these primitives, without those that the installed JAX lacks."""
    known = all_operators()
    return [known[f"lax::{name}"] for name in sorted(names) if f"lax::{name}" in known]


def call(op: Operator, args: Sequence[Any], params: Params) -> Any:
    """`op(*args, **params)`, also for a primitive whose params hold a custom derivative."""
    results = jaxprs.bind_equation(op.primitive, *op.pack(args, params))
    return results[0] if op.has_one_result else results


def pull_back(fn: Callable[..., Any], args: Sequence[Any], g: Any) -> list[Any]:
    """JAX's own cotangents of `fn` at `args`, and None for those that can have none."""
    perturbed = [i for i, arg in enumerate(args) if arg is not None and core.is_inexact(core.typeof(arg))]
    cotangents = dict(
        zip(perturbed, jax.vjp(of_some(fn, args, perturbed), *(args[i] for i in perturbed))[1](g))
    )
    return [cotangents.get(i) for i in range(len(args))]


def named(formula: Formula, op: Operator) -> Formula:
    formula.__name__ = formula.__qualname__ = op.schema.name
    return formula


def from_inputs(op: Operator) -> Formula:
    """JAX's derivative, worked out in the backward pass. It saves only the inputs that it depends on."""

    def formula(*args: Any, **params: Any) -> Any:
        fn = lambda *args: call(op, args, params)
        return fn(*args), lambda g: pull_back(fn, args, g)

    return named(formula, op)


def as_in_jax(op: Operator) -> Formula:
    """JAX's derivative of a primitive, which does the same work in each pass and saves the same values."""

    def formula(*args: Any, **params: Any) -> Any:
        chosen = [index for index, flag in enumerate(perturbed_arrays.get()) if flag]
        fn = of_some(lambda *args: call(op, args, params), args, chosen)
        result, backward = jax.vjp(fn, *(args[index] for index in chosen))
        return result, lambda g: [*map(dict(zip(chosen, backward(g))).get, range(len(args)))]

    return named(formula, op)


def is_real(*types: Any, **params: Any) -> bool:
    return all(aval is None or aval.dtype.kind != "c" for aval in types)


def typed_as(x: Array, cotangent: Array) -> Array:
    """`cotangent` with the dtype and the weak type of `x`."""
    return core.match_weak_type(cotangent.astype(x.dtype), core.typeof(x))  # type: ignore[no-any-return]


def from_result(op: Operator, backward: Callable[[Array, Array], Array]) -> Formula:
    """A formula whose gradient is `backward(g, result)`. The next operator usually saves that result too."""

    def formula(x: Array, **params: Any) -> Any:
        y = op(x, **params)
        return y, lambda g: (backward(g, y),)

    return named(formula, op)
