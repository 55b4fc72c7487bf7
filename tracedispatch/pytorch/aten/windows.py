"""Convolutions, pooling and resizing, on arrays of [batch, channels, *space]."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch.pytorch.aten.promotion import cast, is_float, long, widen
from tracedispatch.pytorch.aten.registry import aten


def _each(values: int | Sequence[int], rank: int) -> tuple[int, ...]:
    listed = (values,) if isinstance(values, int) else tuple(values)
    return listed * rank if len(listed) == 1 else listed


@aten("convolution")
def convolution(x: Array, *rest: Any) -> Array:
    return jnp.moveaxis(convolve_last(jnp.moveaxis(x, 1, -1), *rest), -1, 1)


def convolve_last(x: Array, weight: Array, bias: Array | None, *options: Any) -> Array:
    """On [batch, *space, channels]. The weight has PyTorch's layout."""
    rank, transposed, groups = weight.ndim - 2, options[3], options[5]
    images = 0, rank + 1, *range(1, rank + 1)
    layout = lax.ConvDimensionNumbers(images, tuple(range(rank + 2)), images)
    stride, padding, dilation, extra = (_each(options[at], rank) for at in (0, 1, 2, 4))
    if transposed:
        inputs, outputs, *window = weight.shape
        weight = weight.reshape(groups, inputs // groups, outputs, *window).swapaxes(1, 2)
        weight = jnp.flip(weight.reshape(groups * outputs, inputs // groups, *window), range(2, rank + 2))
        edges = [step * (n - 1) - pad for step, n, pad in zip(dilation, window, padding)]
        pads = [(edge, edge + more) for edge, more in zip(edges, extra)]
        y = lax.conv_general_dilated(x, weight, (1,) * rank, pads, stride, dilation, layout, groups)
    else:
        pads = [(pad, pad) for pad in padding]
        y = lax.conv_general_dilated(x, weight, stride, pads, None, dilation, layout, groups)
    return y if bias is None else y + bias


@aten("convolution_backward")
def convolution_backward(grad: Array, x: Array, weight: Array, bias_shape: Any, *options: Any) -> list[Array]:
    _, pull_back = jax.vjp(lambda x, weight: convolution(x, weight, None, *options), x, weight)
    return [*pull_back(grad), grad.sum([0, *range(2, grad.ndim)])]


class _Window(NamedTuple):
    """Along one axis."""

    length: int
    size: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def count(self) -> int:  # type: ignore[override]
        """With `ceil_mode` the last window may overhang, but it must start before the right padding."""
        room = self.length + 2 * self.padding - self.reach
        count = (room + (self.stride - 1) * self.ceil_mode) // self.stride + 1
        return count - (self.ceil_mode and (count - 1) * self.stride >= self.length + self.padding)

    @property
    def edges(self) -> tuple[int, int]:
        if not self.ceil_mode:
            return self.padding, self.padding
        return self.padding, max((self.count - 1) * self.stride + self.reach - self.length - self.padding, 0)


def _windows(space: Sequence[int], size: Any, stride: Any, padding: Any, dilation: Any, ceil: Any) -> Any:
    columns = (_each(each, len(space)) for each in (size, stride or size, padding, dilation))
    return [_Window(*each, ceil) for each in zip(space, *columns)]  # type: ignore[call-arg]


def _pooled(
    x: Array, start: Any, reduce: Callable[..., Array], windows: Sequence[_Window], after: int
) -> Array:
    """`after` is the number of axes after those that are pooled."""
    whole = [_Window(1, 1, 1, 0, 1, False)]
    full = whole * (x.ndim - len(windows) - after) + [*windows] + whole * after
    sizes, strides, edges, dilation = zip(*((w.size, w.stride, w.edges, w.dilation) for w in full))
    return lax.reduce_window(x, start, reduce, sizes, strides, edges, None, dilation)  # type: ignore[no-any-return]


def _lowest(dtype: Any) -> Any:
    return -math.inf if is_float(dtype) else np.array(jnp.iinfo(dtype).min, dtype)


def max_pool(rank: int, x: Array, *options: Any, after: int = 0) -> Array:
    windows = _windows(x.shape[-rank - after :][:rank], *options)
    if any(window.dilation > 1 for window in windows):  # JAX cannot differentiate that
        return max_pool_with_indices(rank, x, *options)[0]
    return _pooled(x, _lowest(x.dtype), lax.max, windows, after)


def max_pool_with_indices(rank: int, x: Array, *options: Any) -> list[Array]:
    """An index counts through one channel of one image. Of equal elements, the first is taken."""
    windows, space = _windows(x.shape[-rank:], *options), x.shape[-rank:]
    places = np.pad(
        np.arange(math.prod(space)).reshape(space), [w.edges for w in windows], constant_values=-1
    )
    taps = [
        places[tuple(slice(at * w.dilation, None, w.stride) for at, w in zip(tap, windows))]
        for tap in itertools.product(*(range(window.size) for window in windows))
    ]
    table = np.stack([tap[tuple(slice(window.count) for window in windows)] for tap in taps], -1)
    # A place in the padding repeats the window's first real one, so it is never preferred to that.
    table = np.where(table < 0, np.take_along_axis(table, (table >= 0).argmax(-1)[..., None], -1), table)
    return _largest_of(x, rank, table)


def _largest_of(x: Array, rank: int, table: np.ndarray) -> list[Array]:
    """The largest element of each window and its place. `table` lists each window's places."""
    values = x.reshape(*x.shape[:-rank], math.prod(x.shape[-rank:]))[..., table]
    best = jnp.argmax(values, -1, keepdims=True)
    chosen = lambda each: jnp.take_along_axis(jnp.broadcast_to(each, values.shape), best, -1)[..., 0]
    return [chosen(values), cast(chosen(table), long())]


@aten("max_pool2d_with_indices_backward")
def max_pool_backward(grad: Array, x: Array, *options: Any) -> Array:
    planes, indices = math.prod(x.shape[:-2]), options[-1]
    flat = lambda each: each.reshape(planes, math.prod(each.shape[-2:]))
    return (
        jnp.zeros_like(flat(x))
        .at[jnp.arange(planes)[:, None], flat(indices)]
        .add(flat(grad))
        .reshape(x.shape)
    )


def avg_pool(rank: int, x: Array, *options: Any, after: int = 0) -> Array:
    size, stride, padding, ceil, counts_padding, divisor = (*options, None)[:6]
    windows = _windows(x.shape[-rank - after :][:rank], size, stride, padding, 1, ceil)
    total = _pooled(widen(x), 0.0 if is_float(x) else np.zeros((), x.dtype), lax.add, windows, after)
    if divisor is None and not ceil and (counts_padding or not any(window.padding for window in windows)):
        divisor = math.prod(window.size for window in windows)
    elif divisor is None:
        divisor = 1
        for later, window in enumerate(reversed(windows), after):
            starts, margin = jnp.arange(window.count) * window.stride - window.padding, window.padding
            low, high = (-margin, window.length + margin) if counts_padding else (0, window.length)
            covered = jnp.minimum(starts + window.size, high) - jnp.maximum(starts, low)
            divisor = divisor * covered.reshape(-1, *[1] * later)
    return cast(lax.div(total, jnp.broadcast_to(cast(divisor, total.dtype), total.shape)), x.dtype)


def adaptive_avg_pool(x: Array, sizes: Sequence[int]) -> Array:
    y = widen(x)
    for axis, count in enumerate(sizes, x.ndim - len(sizes)):
        length = x.shape[axis]
        if count == 1:
            y = y.mean(axis, keepdims=True)
        elif count and length % count == 0:
            y = y.reshape(*y.shape[:axis], count, length // count, *y.shape[axis + 1 :]).mean(axis + 1)
        else:
            bins = [(at * length // count, -(-(at + 1) * length // count)) for at in range(count)]
            means = [lax.slice_in_dim(y, *ends, axis=axis).mean(axis, keepdims=True) for ends in bins]
            y = jnp.concatenate(means, axis) if means else lax.slice_in_dim(y, 0, 0, axis=axis)
    return cast(y, x.dtype)


@aten("adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_max_pool(x: Array, sizes: Sequence[int]) -> list[Array]:
    """A window that is shorter than the longest repeats its last place."""
    rank, table = len(sizes), np.zeros((), int)
    for axis, (length, count) in enumerate(zip(x.shape[-rank:], sizes)):
        starts, ends = np.arange(count) * length // count, -(-np.arange(1, count + 1) * length // count)
        places = np.minimum(starts[:, None] + np.arange((ends - starts).max(initial=1)), ends[:, None] - 1)
        table = table * length + np.expand_dims(places, [*{*range(2 * rank)} - {axis, rank + axis}])
    return _largest_of(x, rank, table.reshape(*sizes, math.prod(table.shape[rank:])))


def _antialiased(support: int, weigh: Callable[[Any], Any], x: Array, sizes: Any, *options: Any) -> Array:
    """Resizing with a filter that widens as the image shrinks, as one matmul for each axis."""
    aligns_corners, *factors = options
    if not is_float(x):
        raise NotImplementedError("Convert the image to floats first.")
    y = widen(x)
    for axis, count, factor in reversed([*zip((2, 3), sizes, factors)]):
        length = x.shape[axis]
        if aligns_corners:
            step = (length - 1) / (count - 1) if count > 1 else 0
        else:
            step = 1 / factor if factor else length / count
        centres, width = step * (np.arange(count)[:, None] + 0.5), max(step, 1)
        distances = np.abs(np.arange(length) + 0.5 - centres) / width
        weights = np.where(distances < support, weigh(distances), 0)
        weights = np.eye(length) if count == length else weights / weights.sum(1, keepdims=True)
        y = jnp.moveaxis(jnp.tensordot(y, weights.astype(y.dtype), (axis, 1), precision="highest"), -1, axis)
    return cast(y, x.dtype)


_cubic = lambda d: np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2)
aten("_upsample_bilinear2d_aa")(functools.partial(_antialiased, 1, lambda distance: 1 - distance))
aten("_upsample_bicubic2d_aa")(functools.partial(_antialiased, 2, _cubic))
for _rank in (1, 2, 3):
    aten(f"max_pool{_rank}d")(functools.partial(max_pool, _rank))
    aten(f"avg_pool{_rank}d")(functools.partial(avg_pool, _rank))
for _rank in (2, 3):
    aten(f"max_pool{_rank}d_with_indices")(functools.partial(max_pool_with_indices, _rank))
aten("adaptive_avg_pool1d _adaptive_avg_pool2d _adaptive_avg_pool3d")(adaptive_avg_pool)


@aten("avg_pool2d_backward")
def avg_pool_backward(grad: Array, x: Array, *options: Any) -> Array:
    return jax.vjp(lambda x: avg_pool(2, x, *options), x)[1](grad)[0]  # type: ignore[no-any-return]


@aten("_adaptive_avg_pool2d_backward")
def adaptive_avg_pool_backward(grad: Array, x: Array) -> Array:
    return jax.vjp(lambda x: adaptive_avg_pool(x, grad.shape[-2:]), x)[1](grad)[0]  # type: ignore[no-any-return]
