"""Gathers and scatters. An index out of range is an error where its value is known, as in eager code.

In a compiled program, it reads NaN, as in `jnp.take`, and a write to it is dropped.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch import ops
from tracedispatch._jax.core import Tracer
from tracedispatch.pytorch.aten.promotion import cast, is_float, long
from tracedispatch.pytorch.aten.reductions import along_one_axis
from tracedispatch.pytorch.aten.registry import aten
from tracedispatch.pytorch.aten.shapes import size


def check_indices(indices: Any, length: Any, *, wraps: bool = False) -> None:
    if not isinstance(indices, Tracer) and isinstance(length, int):
        values = np.asarray(indices)
        if (outside := values[(values >= length) | (values < -length * wraps)]).size:
            raise IndexError(f"The index {outside[0]} is out of range for an axis of size {length}.")


@aten("embedding")
def embedding(weight: Array, indices: Array, padding_idx: int, by_frequency: bool, sparse: bool) -> Array:
    check_indices(indices, weight.shape[0])
    rows = ops.nn.embedding(weight, indices)
    if by_frequency:
        counts = jnp.zeros(weight.shape[0], rows.dtype).at[indices].add(1)[indices][..., None]
        rows = lax.stop_gradient(rows) + (rows - lax.stop_gradient(rows)) / counts
    if padding_idx >= 0:
        rows = jnp.where((indices == padding_idx)[..., None], lax.stop_gradient(rows), rows)
    return rows  # type: ignore[no-any-return]


@aten("embedding_dense_backward")
def embedding_backward(grad: Array, indices: Array, rows: int, padding_idx: int, by_frequency: bool) -> Array:
    lookup = lambda weight: embedding(weight, indices, padding_idx, by_frequency, False)
    return jax.vjp(lookup, jnp.zeros((rows, grad.shape[-1]), grad.dtype))[1](grad)[0]  # type: ignore[no-any-return]


@aten("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(weight: Array, indices: Array, offsets: Array, *options: Any) -> list[Any]:
    """Only the first result is meant for users. The others serve PyTorch's own backward pass."""
    by_frequency, mode, _, scales, has_last_offset, padding_idx = options
    count = offsets.shape[0] - has_last_offset
    rows = embedding(weight, indices, -1, by_frequency, False)
    rows = rows if scales is None else rows * scales[:, None]
    bags = jnp.searchsorted(offsets[:count], jnp.arange(indices.shape[0]), side="right") - 1
    bags = jnp.where(indices == padding_idx, count, bags)
    members = jax.ops.segment_sum(jnp.ones_like(bags), bags, count)
    if mode == 2:
        best = jax.ops.segment_max(lax.stop_gradient(rows), bags, count)
        places = jnp.where(rows == best[bags], jnp.arange(rows.shape[0])[:, None], rows.shape[0])
        first = jax.ops.segment_min(places, bags, count)
        result = jnp.take_along_axis(rows, first, 0, mode="fill", fill_value=0)
    else:
        result = jax.ops.segment_sum(rows, bags, count)
        result = result / cast(jnp.maximum(members, 1), rows.dtype)[:, None] if mode == 1 else result
    return [result, *(cast(each, indices.dtype) for each in (bags, members, members))]


@aten("index_select")
def index_select(x: Array, dim: int, indices: Array) -> Array:
    if not x.ndim:
        return x
    check_indices(indices, x.shape[dim])
    return jnp.take(x, indices.reshape(-1), dim)


def _key(x: Array, indices: Sequence[Array | None]) -> tuple[Any, ...]:
    """As NumPy takes it, with each mask replaced by the positions that it selects."""
    key: list[Any] = []
    for index in indices:
        if index is None:
            key.append(slice(None))
        elif index.dtype in (np.bool_, np.uint8):
            key += jnp.nonzero(index)
        else:
            check_indices(index, x.shape[len(key)], wraps=True)
            key.append(index)
    return tuple(key)


@aten("index.Tensor _unsafe_index.Tensor")
def index(x: Array, indices: Sequence[Array | None]) -> Array:
    return x.at[_key(x, indices)].get(mode="fill")


aten("take")(lambda x, indices: index(x.ravel(), [indices]))


def _put(x: Array, key: tuple[Any, ...], values: Array) -> Array:
    """Where an index is repeated, each of its values gets the gradient. In JAX, only the one that is kept."""
    whole = lambda arrays: tuple(slice(None) if each is None else each for each in arrays)

    @jax.custom_jvp
    def put(x: Array, arrays: list[Array | None], values: Array) -> Array:
        return x.at[whole(arrays)].set(values)

    @put.defjvp
    def put_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
        key = whole(primals[1])
        is_written = jnp.zeros(primals[0].shape, bool).at[key].set(True)
        return put(*primals), jnp.where(is_written, 0, tangents[0]).at[key].add(tangents[2])

    arrays = [None if isinstance(each, slice) else each for each in key]
    return put(x, arrays, values) if is_float(x) else x.at[key].set(values)


@aten("index_put _unsafe_index_put")
def index_put(x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool) -> Array:
    values, given = cast(values, x.dtype), [each for each in indices if each is not None]
    if len(given) == 1:
        (only,), axis = given, [each is None for each in indices].index(False)
        after = x.ndim - axis - only.ndim
        if only.dtype == jnp.bool_ and math.prod(values.shape[: max(values.ndim - after, 0)]) == 1:
            # Each selected place gets the same value, so their number need not be known.
            values = values.reshape(values.shape[max(values.ndim - after, 0) :])
            return jnp.where(only.reshape(only.shape + (1,) * after), x + values if accumulate else values, x)
    at = x.at[key := _key(x, indices)]
    values = values.reshape(values.shape[max(values.ndim - jax.eval_shape(at.get).ndim, 0) :])
    return (at.max if x.dtype == jnp.bool_ else at.add)(values) if accumulate else _put(x, key, values)


@aten("index_copy")
@along_one_axis
def index_copy(x: Array, dim: int, indices: Array, source: Array) -> Array:
    check_indices(indices, x.shape[dim])
    source = source.reshape(*x.shape[:dim], indices.size, *x.shape[dim + 1 :])
    if indices.size != 1:
        return x.at[(slice(None),) * dim + (indices.reshape(-1),)].set(source)
    # For a scatter, XLA would transpose the whole of a decoder's cache at each token.
    at = indices.reshape(())
    source = jnp.where((at >= 0) & (at < x.shape[dim]), source, lax.dynamic_slice_in_dim(x, at, 1, dim))
    return lax.dynamic_update_slice_in_dim(x, source, at, dim)


def _trimmed(x: Array, shape: Sequence[int], dim: int | None = None) -> Array:
    limits = [old if axis == dim else new for axis, (old, new) in enumerate(zip(x.shape, shape))]
    return x if tuple(limits) == x.shape else lax.slice(x, [0] * x.ndim, limits)


@aten("gather")
def gather(x: Array, dim: int, indices: Array, sparse_grad: bool = False) -> Array:
    if 0 in indices.shape:
        return jnp.zeros(indices.shape, x.dtype)
    x, at = jnp.atleast_1d(x), jnp.atleast_1d(indices)
    check_indices(at, x.shape[dim])
    return jnp.take_along_axis(_trimmed(x, at.shape, dim % x.ndim), at, dim).reshape(indices.shape)


def _scattered(x: Array, dim: int, indices: Array, source: Any) -> tuple[tuple[Array, ...], Array]:
    """The places in `x` that a scatter writes, and their values."""
    indices, source = jnp.atleast_1d(indices), cast(source, x.dtype)
    check_indices(indices, x.shape[dim])
    key = [*jnp.indices(indices.shape, sparse=True)]
    key[dim] = indices
    values = _trimmed(source, indices.shape) if source.ndim else jnp.broadcast_to(source, indices.shape)
    return tuple(key), values


@aten("scatter.src scatter.value")
@along_one_axis
def scatter(x: Array, dim: int, indices: Array, source: Any) -> Array:
    if 0 in indices.shape:
        return x
    return _put(x, *_scattered(x, dim, indices, source))


@aten("scatter_reduce.two")
@along_one_axis
def scatter_reduce(x: Array, dim: int, indices: Array, source: Any, how: str, include_self: bool) -> Array:
    if 0 in indices.shape:
        return x
    key, values = _scattered(x, dim, indices, source)
    if x.dtype == jnp.bool_:
        how = "amin" if how in ("prod", "amin") else "amax"
    if not include_self:
        fixed = lax.stop_gradient(values)
        neutral = {"amax": _end(x.dtype, -1), "amin": _end(x.dtype, 1), "prod": 1}.get(how, 0)
        x = x.at[key].set(jnp.full_like(fixed, neutral))
    if how == "prod":
        return _scatter_product(x, key, values)
    if how in ("amax", "amin"):
        return x.at[key].max(values) if how == "amax" else x.at[key].min(values)
    total = x.at[key].add(values)
    if how == "sum":
        return total
    counts = jnp.maximum(jnp.full_like(x, include_self).at[key].add(1), 1)
    return total / counts if is_float(x) else total // counts


def _end(dtype: Any, side: int) -> Any:
    if dtype == jnp.bool_ or is_float(dtype):
        return side > 0 if dtype == jnp.bool_ else side * jnp.inf
    return jnp.iinfo(dtype).max if side > 0 else jnp.iinfo(dtype).min


@jax.custom_jvp
def _scatter_product(x: Array, key: tuple[Array, ...], values: Array) -> Array:
    return x.at[key].multiply(values)


@_scatter_product.defjvp
def _scatter_product_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """JAX has no rule for repeated indices. Each factor's slope is the product of the others."""
    (x, key, values), (dx, _, dvalues) = primals, tangents
    is_zero = values == 0
    nonzero = jnp.where(is_zero, 1, values)
    product = jnp.ones_like(x).at[key].multiply(nonzero)
    zeros = jnp.zeros(x.shape, int).at[key].add(is_zero)
    others = jnp.where(zeros[key] > is_zero, 0, (x * product)[key] / nonzero)
    tangent = (dx * jnp.where(zeros > 0, 0, product)).at[key].add(dvalues * others)
    return _scatter_product(x, key, values), tangent


aten("scatter_add")(lambda x, dim, indices, source: scatter_reduce(x, dim, indices, source, "sum", True))


@aten("scatter.reduce scatter.value_reduce")
def scatter_by(x: Array, dim: int, indices: Array, source: Any, how: str) -> Array:
    return scatter_reduce(x, dim, indices, source, "sum" if how == "add" else "prod", True)  # type: ignore[no-any-return]


@aten("masked_scatter")
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    if 0 in source.shape:
        return x
    places = jnp.where(mask, jnp.cumsum(mask.ravel()).reshape(mask.shape) - 1, 0)
    check_indices(places, source.size)
    return jnp.where(mask, jnp.take(source.ravel(), places), x)


@aten("nonzero")
def nonzero(x: Array) -> Array:
    found = jnp.stack(jnp.nonzero(jnp.atleast_1d(x)), -1)
    return cast(found if x.ndim else found[:, :0], long())


@aten("masked_select")
def masked_select(x: Array, mask: Array) -> Array:
    x, mask = map(jnp.ravel, jnp.broadcast_arrays(x, mask))
    return x[jnp.nonzero(mask)]


@aten("repeat_interleave.Tensor")
def repeat_interleave(counts: Array, total: Any) -> Array:
    repeat = functools.partial(jnp.repeat, total_repeat_length=size(counts.sum() if total is None else total))
    return repeat(jnp.arange(counts.shape[0], dtype=counts.dtype), counts)
