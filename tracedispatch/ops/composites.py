"""The composite operators, each defined by its decomposition into JAX's primitives."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tracedispatch._jax.core import constant, typeof
from tracedispatch.dispatch.library import Library

library = Library("nn")

_ATTENTION = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias=None, Tensor? mask=None, *, "
    "float? scale=None, bool is_causal=False, float fill=-inf, Any precision=None"
)

SOFTMAX = library.define("softmax(Tensor x, int axis=-1) -> Tensor")
GELU = library.define("gelu(Tensor x, bool approximate=True) -> Tensor")
LAYER_NORM = library.define(
    "layer_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, *, float epsilon=1e-6, "
    "bool fast_variance=True) -> Tensor"
)
ATTENTION = library.define(f"attention({_ATTENTION}) -> Tensor")
ATTENTION_BACKWARD = library.define(f"attention_backward(Tensor grad, {_ATTENTION}) -> Tensor[]")


@library.decomposition(SOFTMAX)
def softmax(x: Array, *, axis: int) -> Array:
    return jax.nn.softmax(x, axis)


@library.decomposition(GELU)
def gelu(x: Array, *, approximate: bool) -> Array:
    return jax.nn.gelu(x, approximate)


def widened(dtype: Any) -> Any:
    """The dtype in which sums over values of `dtype` are taken."""
    return jnp.promote_types(dtype, jnp.float32)


def moments(x: Array, fast_variance: bool) -> tuple[Array, Array]:
    """Mean and variance of the last axis. The fast variance, E[x²] - E[x]², can round to below zero."""
    mean = x.mean(-1, keepdims=True)
    if fast_variance:
        return mean, lax.square(x).mean(-1, keepdims=True) - lax.square(mean)
    return mean, lax.square(x - mean).mean(-1, keepdims=True)


def along_last(vector: Array, rank: int) -> Array:
    return lax.expand_dims(vector, range(rank - vector.ndim))


@library.decomposition(LAYER_NORM)
def layer_norm(
    x: Array, weight: Array | None, bias: Array | None, *, epsilon: float, fast_variance: bool
) -> Array:
    """Normalises the last axis, with statistics in at least float32, as Flax does."""
    affine = [array for array in (weight, bias) if array is not None]
    if jnp.ndim(x) == 0 or any(array.shape != x.shape[-1:] for array in affine) or jnp.iscomplexobj(x):
        raise TypeError(
            "nn::layer_norm takes a real array, and a weight and bias shaped like its last axis, "
            f"got {_types([x, *affine])}."
        )
    wide = x.astype(widened(x.dtype))
    mean, variance = moments(wide, fast_variance)
    factor = lax.rsqrt((jnp.maximum(0.0, variance) if fast_variance else variance) + epsilon)
    y = (wide - mean) * (factor if weight is None else factor * along_last(weight, x.ndim))
    y = y if bias is None else y + along_last(bias, x.ndim)
    return y.astype(jnp.result_type(x, *affine, 0.0))


def _types(arrays: Sequence[Array | None]) -> str:
    return ", ".join(typeof(array).str_short(short_dtypes=True) for array in arrays if array is not None)


def check_attention(query: Array, key: Array, value: Array, bias: Array | None, mask: Array | None) -> None:
    extras = [array for array in (bias, mask) if array is not None]

    def fits(shape: Sequence[int], full: Sequence[int]) -> bool:
        return len(shape) <= len(full) and all(n in (1, m) for n, m in zip(shape[::-1], full[::-1]))

    if not (
        query.ndim == key.ndim == value.ndim >= 2
        and query.dtype == key.dtype == value.dtype
        and jnp.issubdtype(query.dtype, jnp.floating)
        and query.shape[-1] == key.shape[-1]
        and key.shape[-2] == value.shape[-2]
        and all(fits(array.shape[:-2], query.shape[:-2]) for array in (key, value))
        and all(fits(array.shape, (*query.shape[:-1], key.shape[-2])) for array in extras)
        and (mask is None or mask.dtype == bool)
    ):
        raise TypeError(
            "nn::attention takes a query [..., T, D], a key [..., S, D] and a value [..., S, E] of one "
            "floating dtype, and a bias and a boolean mask that broadcast to [..., T, S], "
            f"got {_types([query, key, value, *extras])}."
        )


def default_scale(query: Array, scale: float | None) -> float:
    return max(query.shape[-1], 1) ** -0.5 if scale is None else scale


def causal_mask(rows: int, columns: int, first_row: int = 0) -> Array:
    index = lambda axis: lax.broadcasted_iota(jnp.int32, (rows, columns), axis)
    return index(0) + first_row >= index(1)


def masked(logits: Array, mask: Array | None, fill: float) -> Array:
    if mask is None:
        return logits
    filler = constant(fill, typeof(logits).update(shape=(), sharding=None))
    return lax.select(jnp.broadcast_to(mask, logits.shape), logits, jnp.broadcast_to(filler, logits.shape))


@library.decomposition(ATTENTION)
def attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    mask: Array | None,
    *,
    scale: float | None,
    is_causal: bool,
    fill: float,
    precision: Any,
) -> Array:
    """softmax(where(mask, query·keyᵀ * scale + bias, fill)) · value, over the last two axes.

    The leading axes of key and value may be 1, which gives grouped queries. `is_causal` also masks each key
    whose index is above the query's.
    """
    check_attention(query, key, value, bias, mask)
    wide = widened(query.dtype)
    logits = jnp.einsum("...td,...sd->...ts", query, key, precision=precision, preferred_element_type=wide)
    logits = logits * default_scale(query, scale)
    if bias is not None:
        logits = logits + along_last(bias.astype(wide), logits.ndim)
    logits = masked(logits, mask, fill)
    if is_causal:
        logits = masked(logits, causal_mask(*logits.shape[-2:]), fill)
    weights = jax.nn.softmax(logits).astype(value.dtype)
    return jnp.einsum("...ts,...se->...te", weights, value, precision=precision)


@library.decomposition(ATTENTION_BACKWARD)
def attention_backward(
    grad: Array, query: Array, key: Array, value: Array, bias: Array | None, mask: Array | None, **params: Any
) -> list[Array]:
    """The cotangents of query, key, value and, if there is one, bias."""
    _, pull_back = jax.vjp(functools.partial(attention, mask=mask, **params), query, key, value, bias)
    return [cotangent for cotangent in pull_back(grad) if cotangent is not None]
