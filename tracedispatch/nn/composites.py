"""Defining a composite: an operator in `nn` whose meaning is its decomposition into JAX's primitives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tracedispatch._jax.core import describe, typeof
from tracedispatch.dispatch.library import Library
from tracedispatch.dispatch.operator import Operator

library = Library("nn")


def composite(signature: str, returns: str = "Tensor") -> Callable[[Callable[..., Any]], Operator]:
    """Decorator that puts the operator in the place of its decomposition."""

    def define(decomposition: Callable[..., Any]) -> Operator:
        op = library.define(f"{signature} -> {returns}")
        library.decomposition(op)(decomposition)
        return op

    return define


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
