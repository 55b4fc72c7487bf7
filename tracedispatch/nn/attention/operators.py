"""Attention, and its backward pass as an operator of its own, so that a device can have a kernel for it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tracedispatch._jax import params as read
from tracedispatch._jax.core import constant, typeof
from tracedispatch.dispatch.axes import elementwise
from tracedispatch.dispatch.context import RECOMPUTED
from tracedispatch.dispatch.operator import Operator
from tracedispatch.nn.composites import (
    along_last,
    composite,
    normal,
    present,
    refusal,
    samples,
    widened,
)

ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias=None, Tensor? mask=None, *, "
    "float? scale=None, bool is_causal=False, float fill=-inf, float? softcap=None, Any precision=None"
)
leading_axes = partial(elementwise, whole=2)


def broadcasts_to(shape: Sequence[int], full: Sequence[int]) -> bool:
    return len(shape) <= len(full) and all(n in (1, m) for n, m in zip(shape[::-1], full[::-1]))


def check_attention(query: Array, key: Array, value: Array, bias: Array | None, mask: Array | None) -> None:
    extras = present(bias, mask)
    if not (
        query.ndim == key.ndim == value.ndim >= 2
        and query.dtype == key.dtype == value.dtype
        and jnp.issubdtype(query.dtype, jnp.floating)
        and query.shape[-1] == key.shape[-1]
        and key.shape[-2] == value.shape[-2]
        and all(broadcasts_to(array.shape[:-2], query.shape[:-2]) for array in (key, value))
        and all(broadcasts_to(array.shape, (*query.shape[:-1], key.shape[-2])) for array in extras)
        and (mask is None or mask.dtype == bool)
    ):
        takes = (
            "a query [..., T, D], a key [..., S, D] and a value [..., S, E] of one floating dtype, "
            "and a bias and a boolean mask that broadcast to [..., T, S]"
        )
        raise refusal("attention", takes, query, key, value, *extras)


def default_scale(query: Array, scale: float | None) -> float:
    return max(query.shape[-1], 1) ** -0.5 if scale is None else scale


def hides_masked_keys(fill: float) -> bool:
    """Whether a masked key has no weight at all, in a row that has another."""
    return fill < -1e30


def causal_mask(rows: int, columns: int, first_row: int = 0) -> Array:
    index = lambda axis: lax.broadcasted_iota(jnp.int32, (rows, columns), axis)
    return index(0) + first_row >= index(1)


def masked(logits: Array, mask: Array | None, fill: float) -> Array:
    if mask is None:
        return logits
    filler = constant(fill, jax.core.ShapedArray((), logits.dtype, typeof(logits).weak_type))
    return lax.select(jnp.broadcast_to(mask, logits.shape), logits, jnp.broadcast_to(filler, logits.shape))


def capped(logits: Array, softcap: float | None) -> Array:
    return logits if softcap is None else softcap * jnp.tanh(logits / softcap)


# Autocast leaves the bias alone: it may hold a mask's fill, which float16 cannot.
@composite(
    f"attention({ARGUMENTS})",
    autocast="low",
    cast_arrays=3,
    axes=leading_axes,
    backward="nn::attention_backward",
    pytorch="scaled_dot_product_attention",
)
def attention(
    query: Array, key: Array, value: Array, bias: Array | None, mask: Array | None, **params: Any
) -> Array:
    """softmax(where(mask, query·keyᵀ * scale + bias, fill)) · value, over the last two axes.

    The leading axes of key and value may be 1, which gives grouped queries. `is_causal` also masks each key
    whose index is above the query's. A `softcap` c turns the scaled product z into c·tanh(z / c).
    """
    check_attention(query, key, value, bias, mask)
    return mixed(weights_of(query, key, bias, mask, **params), value, read.precision(params))


def with_log_sum_exp(
    query: Array, key: Array, value: Array, bias: Array | None, mask: Array | None, **params: Any
) -> list[Array]:
    """The decomposition of `attention`, and the log-sum-exp of its logits as a constant."""
    logits = _logits(query, key, bias, mask, **params)
    out = mixed(jax.nn.softmax(logits).astype(query.dtype), value, read.precision(params))
    return [out, jax.nn.logsumexp(lax.stop_gradient(logits), -1, keepdims=True)]


def weights_of(query: Array, key: Array, bias: Array | None, mask: Array | None, **params: Any) -> Array:
    return jax.nn.softmax(_logits(query, key, bias, mask, **params)).astype(query.dtype)


def _logits(
    query: Array,
    key: Array,
    bias: Array | None,
    mask: Array | None,
    *,
    scale: float | None,
    is_causal: bool,
    fill: float,
    softcap: float | None,
    precision: Any,
) -> Array:
    wide = widened(query.dtype)
    logits = jnp.einsum("...td,...sd->...ts", query, key, precision=precision, preferred_element_type=wide)
    logits = capped(logits * default_scale(query, scale), softcap)
    if bias is not None:
        logits = logits + along_last(bias.astype(wide), logits.ndim)
    logits = masked(logits, mask, fill)
    return masked(logits, causal_mask(*logits.shape[-2:]), fill) if is_causal else logits


def mixed(weights: Array, value: Array, precision: Any) -> Array:
    return jnp.einsum("...ts,...se->...te", weights, value, precision=precision)


@composite(
    f"attention_backward(Tensor grad, {ARGUMENTS})",
    "Tensor[]",
    autocast="low",
    cast_arrays=4,
    axes=leading_axes,
)
def attention_backward(
    grad: Array, query: Array, key: Array, value: Array, bias: Array | None, mask: Array | None, **params: Any
) -> list[Array]:
    """The cotangents of query, key, value and, if there is one, bias."""
    check_attention(query, key, value, bias, mask)
    return _pulled_back(tuple(params.items()), grad, mask, query, key, value, bias)  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnums=0)  # so that equal layers are differentiated once
def _pulled_back(params: Any, grad: Array, mask: Array | None, *arrays: Any) -> list[Array]:
    query, key, value, bias = arrays
    with jax.named_scope(RECOMPUTED):
        weights, pull_back = jax.vjp(
            functools.partial(weights_of, mask=mask, **dict(params)), query, key, bias
        )
    mix = functools.partial(mixed, precision=read.precision(dict(params)))
    (dweights,) = jax.linear_transpose(lambda weights: mix(weights, value), weights)(grad)
    (dvalue,) = jax.linear_transpose(lambda value: mix(weights, value), value)(grad)
    dquery, dkey, dbias = pull_back(dweights)
    return [*present(dquery, dkey, dvalue, dbias)]


@samples(attention, attention_backward)
def _samples(op: Operator) -> Iterator[Any]:
    q, k, v = normal(2, 2, 150, 8), normal(2, 1, 140, 8), normal(2, 1, 140, 6)
    if op is attention_backward:
        yield partial(op, normal(2, 2, 150, 6), q, k, v, is_causal=True)
        return
    mask = (normal(2, 1, 150, 140) > -1).at[0, 0, 3].set(False)  # one row is masked throughout
    yield partial(op, q, k, v, is_causal=True)
    yield partial(op, q, k, v, normal(2, 1, 140), mask, fill=-1e9, softcap=3.0, scale=0.5)
