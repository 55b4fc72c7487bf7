"""Attention on the CPU, one head and one block of queries at a time.

XLA writes the logits of all heads to memory and reads them back several times. A block's logits stay in the
cache instead, and under a causal mask the keys after the block are never multiplied. Everything here is
ordinary JAX, so it is differentiable both ways and can be batched.

Skipping is exact. The skipped logits all equal `fill`, so together they act as one more column, whose
value is the sum of the skipped values. That keeps the plain lowering's answer where the fill is finite and
a row is masked throughout, and its NaN where a masked value is not finite.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch._jax.core import is_partitioned, typeof
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.library import Library
from tracedispatch.nn.attention.operators import (
    attention,
    attention_backward,
    capped,
    causal_mask,
    check_attention,
    default_scale,
    masked,
)
from tracedispatch.nn.composites import along_last, summed_to, widened

library = Library("nn")

_BLOCK = 128
_MIN_LOGITS = 256 * 256  # of one head; below this the loop costs more than it saves


class _Settings(NamedTuple):
    scale: float
    is_causal: bool
    fill: float
    softcap: float | None
    precision: Any


class _Block(NamedTuple):
    """Some of one head's queries, against the first `columns` keys."""

    rows: slice
    columns: int
    exponentials: Array
    total: Array
    skipped: Array | None
    """The exponential of each skipped logit."""
    mask: Array | None
    scores: Array
    """The logits before the bias and the mask."""


def _matmul(left: Array, right: Array, axes: tuple[int, int], settings: _Settings) -> Array:
    return lax.dot_general(left, right, (([axes[0]], [axes[1]]), ([], [])), precision=settings.precision)


def _part(array: Array, rows: slice, columns: int) -> Array:
    return array[rows if array.shape[0] > 1 else slice(None), :columns]


def _blocks(
    q: Array, k: Array, bias: Array | None, mask: Array | None, settings: _Settings
) -> Iterator[_Block]:
    queries, keys = q.shape[0], k.shape[0]
    # Blocks are unrolled, since their sizes differ. Long sequences get larger ones to bound the compile time.
    size = _BLOCK if queries <= 4 * _BLOCK else 2 * _BLOCK * math.ceil(queries / (32 * _BLOCK))
    for start in range(0, queries, size):
        rows = slice(start, min(start + size, queries))
        columns = min(rows.stop, keys) if settings.is_causal else keys
        scores = capped(_matmul(q[rows], k[:columns], (1, 1), settings) * settings.scale, settings.softcap)
        logits = scores if bias is None else scores + _part(bias, rows, columns)
        allowed = None if mask is None else _part(mask, rows, columns)
        if settings.is_causal:
            earlier = causal_mask(len(logits), columns, first_row=start)
            allowed = earlier if allowed is None else allowed & earlier
        logits = masked(logits, allowed, settings.fill)
        peak = lax.stop_gradient(logits.max(1, keepdims=True))
        if columns < keys:
            peak = jnp.maximum(peak, settings.fill)
        exponentials = jnp.exp(logits - peak)
        total = exponentials.sum(1, keepdims=True)
        skipped = jnp.exp(settings.fill - peak) if columns < keys else None
        total = total if skipped is None else total + (keys - columns) * skipped
        yield _Block(rows, columns, exponentials, total, skipped, allowed, scores)


def _forward(
    q: Array, k: Array, v: Array, bias: Array | None, mask: Array | None, settings: _Settings
) -> Array:
    parts = []
    for block in _blocks(q, k, bias, mask, settings):
        out = _matmul(block.exponentials, v[: block.columns], (1, 0), settings)
        if block.skipped is not None:
            out += block.skipped * v[block.columns :].sum(0, keepdims=True)
        parts.append(out / block.total)
    return jnp.concatenate(parts)


def _backward(
    g: Array, q: Array, k: Array, v: Array, bias: Array | None, mask: Array | None, settings: _Settings
) -> list[Array]:
    keys = k.shape[0]
    dq, dk, dv, dbias = [], jnp.zeros_like(k), jnp.zeros_like(v), []

    def padded(head: Array, tail: Array | None) -> Array:
        shape = (keys - head.shape[0], head.shape[1])
        return head if tail is None else jnp.concatenate([head, jnp.broadcast_to(tail, shape)])

    for block in _blocks(q, k, bias, mask, settings):
        rows, columns = block.rows, block.columns
        weights = block.exponentials / block.total
        dweights = _matmul(g[rows], v[:columns], (1, 1), settings)
        mean = (weights * dweights).sum(1, keepdims=True)
        dk_tail = dv_tail = None
        if block.skipped is not None:
            spread = block.skipped / block.total * g[rows]
            mean += (spread * v[columns:].sum(0, keepdims=True)).sum(1, keepdims=True)
            dv_tail, dk_tail = spread.sum(0, keepdims=True), (0 * q[rows]).sum(0, keepdims=True)
        dlogits = masked(weights * (dweights - mean), block.mask, 0.0)
        cap = settings.softcap
        dscores = dlogits if cap is None else dlogits * (1 - block.scores / cap) * (1 + block.scores / cap)
        dq.append(_matmul(dscores, k[:columns], (1, 0), settings))
        if block.skipped is not None:
            dq[-1] += (0 * k[columns:]).sum(0, keepdims=True)
        dk += padded(_matmul(dscores, q[rows], (0, 0), settings), dk_tail)
        dv += padded(_matmul(weights, g[rows], (0, 0), settings), dv_tail)
        if bias is not None:
            widened_rows = jnp.pad(dlogits, ((0, 0), (0, keys - columns)))
            dbias.append(summed_to(widened_rows, (min(len(bias), len(dlogits)), bias.shape[1])))
    results = [jnp.concatenate(dq) * settings.scale, dk * settings.scale, dv]
    return results if bias is None else [*results, summed_to(jnp.concatenate(dbias), bias.shape)]


def _for_each_head(fn: Callable[..., Any], arrays: Sequence[Array | None]) -> Any:
    """Map `fn` over the leading axes of the first array, to which the others' are broadcast."""
    assert arrays[0] is not None
    lead, dtype = arrays[0].shape[:-2], widened(arrays[0].dtype)
    stacks, indices = [], []
    for array in arrays:
        if array is not None:
            array = along_last(array, len(lead) + 2)
            numbers = np.arange(math.prod(array.shape[:-2]), dtype=np.int32).reshape(array.shape[:-2])
            stacks.append(array.reshape(-1, *array.shape[-2:]))
            indices.append(np.broadcast_to(numbers, lead).ravel())

    def head(numbers: Sequence[Array]) -> Any:
        slices = (lax.dynamic_index_in_dim(stack, n, keepdims=False) for stack, n in zip(stacks, numbers))
        wide = (x if x.dtype == bool else x.astype(dtype) for x in slices)
        return fn(*(None if array is None else next(wide) for array in arrays))

    return jax.tree.map(lambda out: out.reshape(*lead, *out.shape[1:]), lax.map(head, indices))


@functools.partial(jax.jit, static_argnums=0)
def _attention(settings: _Settings, *arrays: Any) -> Array:
    out: Array = _for_each_head(functools.partial(_forward, settings=settings), arrays)
    return out.astype(arrays[0].dtype)


@functools.partial(jax.jit, static_argnums=0)
def _attention_backward(settings: _Settings, grad: Array, *arrays: Any) -> list[Array]:
    cotangents = _for_each_head(functools.partial(_backward, settings=settings), (grad, *arrays))
    return [
        summed_to(cotangent, array.shape).astype(array.dtype) for cotangent, array in zip(cotangents, arrays)
    ]


def _settings(arrays: Sequence[Any], scale: float | None, **params: Any) -> _Settings | None:
    """None where the plain lowering is as good."""
    check_attention(*arrays)
    query, key, value = arrays[:3]
    sizes = (*query.shape, *value.shape)
    if not all(isinstance(size, int) and size > 0 for size in sizes) or is_partitioned(typeof(query)):
        return None
    if query.shape[-2] < _BLOCK or query.shape[-2] * key.shape[-2] < _MIN_LOGITS:
        return None
    return _Settings(default_scale(query, scale), **params)


@library.impl(attention, Key.CPU)
def blocked_attention(*arrays: Any, **params: Any) -> Any:
    settings = _settings(arrays, **params)
    return NotImplemented if settings is None else _attention(settings, *arrays)


@library.impl(attention_backward, Key.CPU)
def blocked_attention_backward(grad: Array, *arrays: Any, **params: Any) -> Any:
    settings = _settings(arrays, **params)
    return NotImplemented if settings is None else _attention_backward(settings, grad, *arrays)
