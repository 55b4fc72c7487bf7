"""Matrix products, and the kernels that slide a window."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tracedispatch._jax import params as read

from .elementwise import wide
from .indexing import padded
from .interface import Array
from .reductions import extreme


def _operands(x: Array, y: Array, params: dict[str, Any]) -> tuple[Array, Array]:
    x, y, preferred = wide(x), wide(y), read.accumulator(params)
    dtype = np.result_type(x, y, *([wide(np.empty(0, preferred))] if preferred else []))
    return x.astype(dtype, copy=False), y.astype(dtype, copy=False)


def _counts(shape: Sequence[int], window: Any, strides: Any, dilation: Any) -> list[int]:
    """How many places a window has along each axis."""
    return [max((n - (k - 1) * d - 1) // s + 1, 0) for n, k, s, d in zip(shape, window, strides, dilation)]


def _taps(counts: Sequence[int], window: Any, strides: Any, dilation: Any) -> Iterator[tuple[Any, Any]]:
    """Each offset within a window, with the slices of the elements that it meets."""
    for offset in np.ndindex(*window):
        yield (
            offset,
            tuple(slice(o * d, o * d + n * s, s) for o, n, s, d in zip(offset, counts, strides, dilation)),
        )


def _config(padding: Any, dilation: Any) -> list[tuple[int, int, int]]:
    return [(low, high, step - 1) for (low, high), step in zip(padding, dilation)]


def _pooling(fn: np.ufunc, sign: int) -> Any:
    def kernel(
        self: Any,
        x: Array,
        /,
        *,
        padding: Any,
        base_dilation: Any,
        window_dimensions: Any,
        window_strides: Any,
        window_dilation: Any,
        **params: Any,
    ) -> Array:
        start = extreme(x.dtype, sign) if sign else 0
        x = padded(wide(x), start, _config(padding, base_dilation))
        window = window_dimensions, window_strides, window_dilation
        out = np.full(counts := _counts(x.shape, *window), start, x.dtype)
        for _, where in _taps(counts, *window):
            fn(out, x[where], out=out)
        return out

    return kernel


class Products:
    reduce_window_sum = _pooling(np.add, 0)
    reduce_window_max, reduce_window_min = _pooling(np.maximum, -1), _pooling(np.minimum, 1)

    def dot_general(self, x: Array, y: Array, /, *, dimension_numbers: Any, **params: Any) -> Array:
        def matrices(array: Array, summed: Any, batch: Any) -> tuple[Array, list[int], list[int]]:
            free = [axis for axis in range(array.ndim) if axis not in (*summed, *batch)]
            sizes = [[array.shape[axis] for axis in axes] for axes in (batch, free, summed)]
            return (
                array.transpose(*batch, *free, *summed).reshape([*map(math.prod, sizes)]),
                sizes[0],
                sizes[1],
            )

        (left, batch, rows), (right, _, columns) = map(matrices, _operands(x, y, params), *dimension_numbers)
        return (left @ right.mT).reshape([*batch, *rows, *columns])

    def conv_general_dilated(
        self,
        x: Array,
        kernel: Array,
        /,
        *,
        window_strides: Any,
        padding: Any,
        lhs_dilation: Any,
        rhs_dilation: Any,
        dimension_numbers: Any,
        feature_group_count: Any,
        batch_group_count: Any,
        **params: Any,
    ) -> Array:
        (x, kernel), numbers = _operands(x, kernel, params), dimension_numbers
        x = padded(x.transpose(numbers.lhs_spec), 0, [(0, 0, 0)] * 2 + _config(padding, lhs_dilation))
        kernel, groups = kernel.transpose(numbers.rhs_spec), feature_group_count * batch_group_count
        (features, channels, *size), batch = kernel.shape, len(x) // batch_group_count
        # x becomes [group, batch, *space, channel], and the kernel [group, feature, channel, *window].
        x = x.reshape(batch_group_count, batch, feature_group_count, channels, *x.shape[2:]).swapaxes(1, 2)
        x = np.moveaxis(x.reshape(groups, batch, *x.shape[3:]), 2, -1)
        kernel = kernel.reshape(groups, features // groups, channels, *size)
        counts = _counts(x.shape[2:-1], size, window_strides, rhs_dilation)
        out = np.zeros((groups, batch * math.prod(counts), features // groups), x.dtype)
        for offset, where in _taps(counts, size, window_strides, rhs_dilation):
            out += x[:, :, *where].reshape(*out.shape[:2], channels) @ kernel[..., *offset].mT
        result = np.moveaxis(out.reshape(groups, batch, *counts, features // groups), (0, -1), (1, 2))
        return result.reshape(batch, features, *counts).transpose(np.argsort(numbers.out_spec))

    def select_and_scatter_add(
        self,
        source: Array,
        x: Array,
        /,
        *,
        select_prim: Any,
        window_dimensions: Any,
        window_strides: Any,
        padding: Any,
        **params: Any,
    ) -> Array:
        """Each window's first largest element, or its first smallest, gets that window's `source`."""
        keeps, sign = (np.greater_equal, -1) if select_prim.name == "ge" else (np.less_equal, 1)
        ones = [1] * x.ndim
        framed = padded(wide(x), extreme(x.dtype, sign), _config(padding, ones))
        taps = [where for _, where in _taps(source.shape, window_dimensions, window_strides, ones)]
        best, chosen = framed[taps[0]], np.zeros(source.shape, int)
        for number, where in enumerate(taps):
            kept = keeps(best, framed[where])
            best, chosen = np.where(kept, best, framed[where]), np.where(kept, chosen, number)
        out = np.zeros_like(framed)
        for number, where in enumerate(taps):
            out[where] += np.where(chosen == number, wide(source), 0)
        return padded(out, 0, [(-low, -high, 0) for low, high in padding])
