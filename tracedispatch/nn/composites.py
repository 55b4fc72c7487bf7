"""Defining a composite: an operator in `nn` whose meaning is its decomposition into JAX's primitives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch._jax.core import describe, typeof
from tracedispatch.dispatch.library import Library
from tracedispatch.dispatch.operator import COMPOSITES, Operator
from tracedispatch.dispatch.table import registry
from tracedispatch.dispatch.traits import declare
from tracedispatch.native import calls

REGISTERS_FOR_CALLER = True
library = Library(COMPOSITES)


def composite(
    signature: str, returns: str = "Tensor", **traits: Any
) -> Callable[[Callable[..., Any]], Operator]:
    """Decorator that puts the operator in the place of its decomposition. `traits` are fields of `Traits`."""

    def define(decomposition: Callable[..., Any]) -> Operator:
        op = library.define(f"{signature} -> {returns}")
        library.decomposition(op)(decomposition)
        declare(op.name, **traits)
        return op

    return define


def samples(*ops: Operator) -> Callable[[Callable[..., Iterable[Any]]], None]:
    """Decorator for a function that, given one of `ops`, gives calls of it for `td.check_backend`."""

    def register(calls: Callable[..., Iterable[Any]]) -> None:
        for op in ops:
            declare(op.name, samples=functools.partial(calls, op))

    return register


def normal(*shape: int) -> Array:
    """An array for a sample, which is the same for the same shape."""
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape), np.float32)


def is_integer(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.integer)


def widening(fn: Callable[..., Array]) -> Callable[..., Array]:
    """For a pattern: in 16 bits, a function is its composite only if it too sums in float32."""
    return lambda x, *more, **params: fn(x.astype(widened(x.dtype)), *more, **params).astype(x.dtype)


def widened(dtype: Any) -> Any:
    """The dtype in which sums over values of `dtype` are taken."""
    return jnp.promote_types(dtype, jnp.float32)


def along_last(vector: Array, rank: int) -> Array:
    return lax.expand_dims(vector, range(rank - vector.ndim))


def summed_to(array: Array, shape: Sequence[int]) -> Array:
    """Undo a broadcast from `shape` by summing."""
    full = (1,) * (array.ndim - len(shape)) + tuple(shape)
    return array.sum([axis for axis, size in enumerate(full) if size == 1], keepdims=True).reshape(shape)


def refusal(name: str, takes: str, *arrays: Array | None) -> TypeError:
    got = ", ".join(describe(typeof(array)) for array in arrays if array is not None)
    return TypeError(f"nn::{name} takes {takes}, got {got}.")


def present(*arrays: Array | None) -> Sequence[Array]:
    return [array for array in arrays if array is not None]


def suits_native_pass(x: Array, *others: Array) -> bool:
    """Whether a native kernel should make one pass over `x`. XLA fuses a small one with its neighbours."""
    is_typed = not any(typeof(each).weak_type for each in (x, *others))
    # A kernel that a user has registered for a primitive may be for one of the composite's parts.
    return calls.takes(x, *others) and is_typed and x.size >= 2**16 and not registry.overrides_jax


def is_plain_precision(precision: Any) -> bool:
    """On a CPU every level of precision is the operands' own, but an algorithm may round them."""
    algorithms = lax.DotAlgorithmPreset.__members__
    is_algorithm = isinstance(precision, (lax.DotAlgorithm, lax.DotAlgorithmPreset))
    return not (is_algorithm or (isinstance(precision, str) and precision in algorithms))
