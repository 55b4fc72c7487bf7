"""Making arrays, and rearranging them. Export has already turned views and their mutation into copies."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch._jax.sizes import is_symbolic
from tracedispatch.pytorch.aten.promotion import cast, long, result_type
from tracedispatch.pytorch.aten.registry import aten


def size(n: Any) -> Any:
    """A size that came from `item()` is an array, whose value is needed now."""
    return operator.index(n) if isinstance(n, jax.Array) else n


def sizes(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(map(size, shape))


@aten("full")
def full(shape: Sequence[int], value: Any, dtype: Any) -> Array:
    return jnp.broadcast_to(cast(value, dtype or result_type(value)), sizes(shape))


@aten("full_like fill.Scalar fill.Tensor")
def full_like(x: Array, value: Any, dtype: Any = None) -> Array:
    return full(x.shape, value, dtype or x.dtype)


aten("scalar_tensor")(lambda value, dtype: cast(value, dtype or jnp.float32))
aten("empty.memory_format")(lambda shape, dtype: full(shape, 0.0, dtype))
aten("empty_strided empty_permuted")(lambda shape, order, dtype: full(shape, 0.0, dtype))


@aten("arange.start_step")
def arange(start: Any, end: Any, step: Any, dtype: Any) -> Array:
    dtype = dtype or jnp.promote_types(result_type(start, end, step), long())
    start, end, step = (x.item() if isinstance(x, jax.Array) else x for x in (start, end, step))
    if any(isinstance(x, float) for x in (start, end, step)) and not any(map(is_symbolic, (start, end))):
        count = math.ceil((end - start) / step)
        return jnp.asarray((start + step * np.arange(count)).astype(dtype))  # in float64, as PyTorch does
    count = -((start - end) // step)
    if isinstance(count, int) and isinstance(start, int) and count:
        cast(start + step * (count - 1), long())  # which raises if the last one does not fit
    steps = lax.iota(long(), count)
    steps = steps if isinstance(step, int) and step == 1 else steps * step
    return cast(steps if isinstance(start, int) and start == 0 else steps + start, dtype)


aten("view _unsafe_view")(lambda x, shape: x.reshape(sizes(shape)))
aten("permute")(lambda x, dims: jnp.transpose(x, [dim % x.ndim for dim in dims]))
aten("unsqueeze")(jnp.expand_dims)
aten("flip")(lambda x, dims: jnp.flip(x, tuple(dims)) if x.ndim else x)
aten("repeat")(lambda x, counts: jnp.tile(x, sizes(counts)))
aten("diagonal")(jnp.diagonal)
aten("tril")(jnp.tril)
aten("triu")(jnp.triu)


@aten("view.dtype")
def reinterpret(x: Array, dtype: Any) -> Array:
    return x.view(dtype)


@aten("squeeze.dim squeeze.dims")
def squeeze(x: Array, dims: int | Sequence[int]) -> Array:
    listed = [dims] if isinstance(dims, int) else dims
    return jnp.squeeze(x, tuple(dim for dim in listed if x.ndim and x.shape[dim] == 1))


@aten("expand")
def expand(x: Array, shape: Sequence[int], implicit: bool) -> Array:
    padded = (1,) * (len(shape) - x.ndim) + x.shape
    is_kept = lambda n: isinstance(n, int) and n == -1
    return jnp.broadcast_to(x, [old if is_kept(new) else new for old, new in zip(padded, sizes(shape))])


@aten("cat")
def cat(arrays: Sequence[Array], dim: int) -> Array:
    dtype = result_type(*arrays)
    kept = [x for x in arrays if x.shape != (0,)] or arrays[:1]  # an empty vector goes with any shape
    return jnp.concatenate([cast(x, dtype) for x in kept], dim)


@aten("split_with_sizes")
def split(x: Array, lengths: Sequence[int], dim: int) -> list[Array]:
    return list(lax.split(x, sizes(lengths), dim % x.ndim))


def _bounds(length: Any, start: Any, end: Any) -> tuple[Any, Any]:
    def clipped(at: Any) -> Any:
        if isinstance(at, int) and abs(at) >= 2**62:  # how PyTorch writes an open end
            return length if at > 0 else 0
        at = at + length if at < 0 else at
        return 0 if at < 0 else at if at <= length else length

    start, end = 0 if start is None else clipped(size(start)), length if end is None else clipped(size(end))
    return start, end if end >= start else start


@aten("slice.Tensor")
def slice_(x: Array, dim: int, start: Any, end: Any, step: int) -> Array:
    start, end = _bounds(x.shape[dim], start, end)
    is_whole = (start, end, step) == (0, x.shape[dim], 1)
    return x if is_whole else lax.slice_in_dim(x, start, end, step, dim % x.ndim)


@aten("slice_scatter")
def slice_scatter(x: Array, source: Array, dim: int, start: Any, end: Any, step: int) -> Array:
    dim, (start, end) = dim % x.ndim, _bounds(x.shape[dim], start, end)
    if step == 1:
        return lax.dynamic_update_slice_in_dim(x, cast(source, x.dtype), start, dim)
    return x.at[(slice(None),) * dim + (slice(start, end, step),)].set(cast(source, x.dtype))


@aten("select.int")
def select(x: Array, dim: int, index: Any) -> Array:
    if isinstance(index, jax.Array):
        return jnp.take(x, index, dim)
    index = index + x.shape[dim] if index < 0 else index
    return lax.slice_in_dim(x, index, index + 1, axis=dim % x.ndim).squeeze(dim)


@aten("select_scatter")
def select_scatter(x: Array, source: Array, dim: int, index: Any) -> Array:
    return lax.dynamic_update_index_in_dim(x, cast(source, x.dtype), index, dim % x.ndim)


@aten("diagonal_scatter")
def diagonal_scatter(x: Array, source: Array, offset: int, first: int, second: int) -> Array:
    steps = jnp.arange(source.shape[-1])
    moved = jnp.moveaxis(x, (first, second), (-2, -1))
    moved = moved.at[..., steps + max(-offset, 0), steps + max(offset, 0)].set(cast(source, x.dtype))
    return jnp.moveaxis(moved, (-2, -1), (first, second))


def _places(shape: Sequence[int], strides: Sequence[int], offset: int | None) -> Array:
    steps = (lax.broadcasted_iota(long(), shape, axis) * stride for axis, stride in enumerate(strides))
    return functools.reduce(operator.add, steps, jnp.full(shape, offset or 0, long()))


@aten("as_strided")
def as_strided(x: Array, shape: Sequence[int], strides: Sequence[int], offset: int | None) -> Array:
    """`x` stands for the storage, in row-major order."""
    return x.ravel()[_places(shape, strides, offset)] if x.size else jnp.zeros(shape, x.dtype)


@aten("as_strided_scatter")
def as_strided_scatter(x: Array, source: Array, shape: Any, strides: Any, offset: int | None) -> Array:
    return x.ravel().at[_places(shape, strides, offset)].set(cast(source, x.dtype)).reshape(x.shape)


@aten("unfold")
def unfold(x: Array, dim: int, length: int, step: int) -> Array:
    if not x.ndim:
        return x[None][:length]
    dim %= x.ndim
    windows = jnp.take(x, _places(((x.shape[dim] - length) // step + 1, length), (step, 1), 0), dim)
    return jnp.moveaxis(windows, dim + 1, -1)


def _edges(x: Array, pad: Sequence[int]) -> list[tuple[int, int]]:
    """PyTorch lists the last axis first."""
    pairs = list(zip(sizes(pad[::2]), sizes(pad[1::2])))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


@aten("constant_pad_nd")
def constant_pad(x: Array, pad: Sequence[int], value: Any) -> Array:
    return lax.pad(x, cast(value, x.dtype), [(*pair, 0) for pair in _edges(x, pad)])


def _pad_from_inside(mode: str, x: Array, pad: Sequence[int]) -> Array:
    edges = _edges(x, pad)
    padded = jnp.pad(x, [(max(low, 0), max(high, 0)) for low, high in edges], mode)
    crop = [(min(low, 0), min(high, 0), 0) for low, high in edges]
    return lax.pad(padded, cast(0, x.dtype), crop) if any(map(any, crop)) else padded


for _name, _mode in (("reflection", "reflect"), ("replication", "edge")):
    aten(" ".join(f"{_name}_pad{rank}d" for rank in (1, 2, 3)))(functools.partial(_pad_from_inside, _mode))


def _fourier_scale(x: Array, lengths: Sequence[int], normalization: int) -> Array:
    return x * math.prod(lengths) ** (-normalization / 2) if normalization else x


@aten("_fft_r2c")
def fft_r2c(x: Array, dims: Sequence[int], normalization: int, onesided: bool) -> Array:
    transform = jnp.fft.rfftn if onesided else jnp.fft.fftn
    return _fourier_scale(transform(x, axes=dims), [x.shape[dim] for dim in dims], normalization)


@aten("_fft_c2c")
def fft_c2c(x: Array, dims: Sequence[int], normalization: int, forward: bool) -> Array:
    result = jnp.fft.fftn(x, axes=dims) if forward else jnp.fft.ifftn(x, axes=dims, norm="forward")
    return _fourier_scale(result, [x.shape[dim] for dim in dims], normalization)


@aten("_fft_c2r")
def fft_c2r(x: Array, dims: Sequence[int], normalization: int, last: int) -> Array:
    lengths = [*(x.shape[dim] for dim in dims[:-1]), last]
    return _fourier_scale(jnp.fft.irfftn(x, lengths, dims, norm="forward"), lengths, normalization)
