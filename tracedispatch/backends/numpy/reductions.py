"""Kernels that work along whole axes."""

from __future__ import annotations

from typing import Any

import numpy as np

from .elementwise import is_integer, wide
from .interface import Array


def extreme(dtype: Any, sign: int) -> Any:
    """The largest value of a dtype, or with a negative `sign` the smallest."""
    if dtype.kind == "b" or not is_integer(dtype):
        return sign > 0 if dtype.kind == "b" else sign * np.inf
    return np.iinfo(dtype).max if sign > 0 else np.iinfo(dtype).min


def _reducing(fn: np.ufunc, sign: int = 0) -> Any:
    def kernel(self: Any, x: Array, /, *, axes: Any, **params: Any) -> Any:
        x = wide(x)
        start: dict[str, Any] = {"initial": extreme(x.dtype, sign)} if sign else {}
        return fn.reduce(x, tuple(axes), x.dtype, **start)

    return kernel


def _accumulating(fn: np.ufunc) -> Any:
    def kernel(self: Any, x: Array, /, *, axis: Any, reverse: Any, **params: Any) -> Any:
        x, flip = wide(x), (axis,) * reverse
        return np.flip(fn.accumulate(np.flip(x, flip), axis, x.dtype), flip)

    return kernel


def _total_order(x: Array) -> Array:
    """Integers that sort as XLA's `top_k` sorts floats: by their bits, so a NaN goes by its sign."""
    if is_integer(x.dtype):
        return x
    bits = wide(x).view(f"i{wide(x).dtype.itemsize}")
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


class Reductions:
    reduce_sum, reduce_prod = _reducing(np.add), _reducing(np.multiply)
    reduce_and, reduce_or = _reducing(np.bitwise_and), _reducing(np.bitwise_or)
    reduce_max, reduce_min = _reducing(np.maximum, -1), _reducing(np.minimum, 1)
    cumsum, cumprod, cummax, cummin = map(_accumulating, (np.add, np.multiply, np.maximum, np.minimum))

    def argmax(self, x: Array, /, *, axes: Any, **params: Any) -> Array:
        return np.asarray(wide(x).argmax(axes[0]))

    def argmin(self, x: Array, /, *, axes: Any, **params: Any) -> Array:
        return np.asarray(wide(x).argmin(axes[0]))

    def sort(self, /, *arrays: Array, dimension: Any, num_keys: Any, **params: Any) -> list[Array]:
        order = np.lexsort([wide(key) for key in reversed(arrays[:num_keys])], dimension)
        return [np.take_along_axis(each, order, dimension) for each in arrays]

    def top_k(self, x: Array, /, *, k: Any, axis: Any, **params: Any) -> list[Array]:
        order = np.argsort(~_total_order(x), axis, kind="stable").take(np.arange(k), axis)
        return [np.take_along_axis(x, order, axis), order]
