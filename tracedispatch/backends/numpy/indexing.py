"""Kernels that only move elements."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracedispatch._jax import params as read

from .elementwise import wide
from .interface import Array


def padded(x: Array, value: Any, config: Sequence[tuple[int, int, int]]) -> Array:
    """For each axis: how many go before, after and between the elements. The first two may be negative."""
    spread = [max(size + (size - 1) * gap, 0) for size, (_, _, gap) in zip(x.shape, config)]
    out = np.full(
        [max(low, 0) + n + max(high, 0) for n, (low, high, _) in zip(spread, config)], value, x.dtype
    )
    out[tuple(slice(max(low, 0), max(low, 0) + n, gap + 1) for n, (low, _, gap) in zip(spread, config))] = x
    return out[tuple(slice(max(-low, 0), n + min(high, 0)) for n, (low, high, _) in zip(out.shape, config))]


def _along(values: Array, axis: int, rank: int) -> Array:
    return values.reshape([-1 if each == axis else 1 for each in range(rank)])


def _window(shape: Sequence[int], starts: Sequence[Array], sizes: Sequence[int]) -> tuple[slice, ...]:
    firsts = (min(max(int(start), 0), n - size) for start, n, size in zip(starts, shape, sizes))
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes))


def _windows(
    shape: Sequence[int], indices: Array, sizes: Sequence[int], indexed: Any, batched: Any, index_batches: Any
) -> tuple[list[Array], Array]:
    """An index for each axis of the operand, over [*batch, *sizes], and where a window had to be moved."""
    batch, rank = indices.shape[:-1], indices.ndim - 1 + len(shape)
    positions, outside = [], np.zeros(batch + (1,) * len(shape), bool)
    for axis, (length, size) in enumerate(zip(shape, sizes)):
        start: Any = 0
        if axis in indexed:
            given = indices[..., indexed.index(axis)].astype(np.int64).reshape(outside.shape)
            start = np.clip(given, 0, length - size)
            outside |= start != given
        elif axis in batched:
            start = _along(np.arange(length), index_batches[batched.index(axis)], rank)
        positions.append(start + _along(np.arange(size), len(batch) + axis, rank))
    return [np.broadcast_to(each, (*batch, *sizes)) for each in positions], outside


def _scattered(x: Array, indices: Array, updates: Array, numbers: Any, mode: Any) -> tuple[Any, Array]:
    """The positions in `x` that are written, and their updates."""
    windows = numbers.update_window_dims
    updates = np.moveaxis(updates, windows, range(updates.ndim - len(windows), updates.ndim))
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    updates = np.expand_dims(updates, [indices.ndim - 1 + axis for axis in single])
    sizes, batches = updates.shape[indices.ndim - 1 :], numbers.scatter_indices_batching_dims
    positions, outside = _windows(
        x.shape, indices, sizes, numbers.scatter_dims_to_operand_dims, numbers.operand_batching_dims, batches
    )
    kept = np.broadcast_to(~outside | (mode.name == "CLIP"), updates.shape)
    return tuple(each[kept] for each in positions), updates[kept]


class Indexing:
    def iota(self, /, *, dtype: Any, shape: Any, dimension: Any, **params: Any) -> Array:
        return np.broadcast_to(
            _along(np.arange(shape[dimension]).astype(dtype), dimension, len(shape)), shape
        )

    def empty(self, /, *, shape: Any, dtype: Any, **params: Any) -> Array:
        return np.zeros(shape, dtype) if "key" not in str(dtype) else NotImplemented

    def broadcast_in_dim(self, x: Array, /, *, shape: Any, broadcast_dimensions: Any, **params: Any) -> Array:
        new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
        return np.broadcast_to(np.expand_dims(x.transpose(np.argsort(broadcast_dimensions)), new), shape)

    def reshape(self, x: Array, /, *, new_sizes: Any, dimensions: Any, **params: Any) -> Array:
        return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)

    def squeeze(self, x: Array, /, *, dimensions: Any, **params: Any) -> Array:
        return x.squeeze(dimensions)

    def transpose(self, x: Array, /, *, permutation: Any, **params: Any) -> Array:
        return x.transpose(permutation)

    def rev(self, x: Array, /, *, dimensions: Any, **params: Any) -> Array:
        return np.flip(x, dimensions)

    def slice(
        self, x: Array, /, *, start_indices: Any, limit_indices: Any, strides: Any, **params: Any
    ) -> Array:
        return x[tuple(map(builtins.slice, start_indices, limit_indices, strides or [1] * x.ndim))]

    def concatenate(self, /, *arrays: Array, dimension: Any, **params: Any) -> Array:
        return np.concatenate(arrays, dimension)

    def stack(self, /, *arrays: Array, axis: Any, **params: Any) -> Array:
        return np.stack(arrays, axis)

    def split(self, x: Array, /, *, sizes: Any, axis: Any, **params: Any) -> list[Array]:
        return np.split(x, np.cumsum(sizes)[:-1], axis)

    def unstack(self, x: Array, /, *, axis: Any, **params: Any) -> list[Array]:
        return list(np.moveaxis(x, axis, 0))

    def tile(self, x: Array, /, *, reps: Any, **params: Any) -> Array:
        return np.tile(x, reps)

    def pad(self, x: Array, value: Array, /, *, padding_config: Any, **params: Any) -> Array:
        return padded(x, value, padding_config)

    def dynamic_slice(self, x: Array, /, *starts: Array, slice_sizes: Any, **params: Any) -> Array:
        return x[_window(x.shape, starts, slice_sizes)]

    def dynamic_update_slice(self, x: Array, update: Array, /, *starts: Array, **params: Any) -> Array:
        out = x.copy()
        out[_window(x.shape, starts, update.shape)] = update
        return out

    def gather(
        self,
        x: Array,
        indices: Array,
        /,
        *,
        dimension_numbers: Any,
        slice_sizes: Any,
        mode: Any,
        fill_value: Any,
        **params: Any,
    ) -> Array:
        numbers, batch = dimension_numbers, indices.ndim - 1
        batched = numbers.operand_batching_dims, numbers.start_indices_batching_dims
        positions, outside = _windows(x.shape, indices, slice_sizes, numbers.start_index_map, *batched)
        out = np.broadcast_to(x[tuple(positions)], (*indices.shape[:-1], *slice_sizes))
        if mode.name == "FILL_OR_DROP":
            out = np.where(outside, np.array(fill_value, x.dtype), out)
        out = out.squeeze(tuple(batch + axis for axis in (*numbers.collapsed_slice_dims, *batched[0])))
        return np.moveaxis(out, range(batch, out.ndim), numbers.offset_dims)

    def scatter(
        self,
        x: Array,
        indices: Array,
        updates: Array,
        /,
        *,
        dimension_numbers: Any,
        mode: Any,
        **params: Any,
    ) -> Array:
        if read.scatter_applies_function(params) or not x.ndim:  # `.at[].apply(fn)`
            return NotImplemented
        out, (positions, values) = x.copy(), _scattered(x, indices, updates, dimension_numbers, mode)
        out[positions] = values
        return out

    def scatter_add(
        self, x: Array, indices: Array, updates: Array, /, *, dimension_numbers: Any, mode: Any, **params: Any
    ) -> Array:
        if not x.ndim:
            return NotImplemented
        out, (positions, values) = wide(x).copy(), _scattered(x, indices, updates, dimension_numbers, mode)
        np.add.at(out, positions, wide(values))
        return out
