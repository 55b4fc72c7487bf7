"""Kernels that treat each element on its own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from tracedispatch._jax import params as read

from .interface import Array


def is_integer(dtype: Any) -> bool:
    return np.dtype(dtype).kind in "biu" or "int" in np.dtype(dtype).name


def wide(x: Array) -> Array:
    """`x` in a dtype in which NumPy and SciPy compute well. The dispatcher rounds a result again."""
    return x if is_integer(x.dtype) or x.dtype.itemsize >= 4 else x.astype(np.float32)


def _each(fn: Any) -> Any:
    def kernel(self: Any, /, *arrays: Array, **params: Any) -> Any:
        if dtype := read.out_dtype(params):
            arrays = tuple(x.astype(dtype) for x in arrays)
        return fn(*map(wide, arrays))

    return kernel


def _of_reals(fn: Callable[..., Any]) -> Any:
    return _each(lambda *arrays: NotImplemented if np.iscomplexobj(arrays[0]) else fn(*arrays))


def _divide(x: Array, y: Array) -> Any:
    """Integers are rounded toward zero, and a division by zero sets every bit."""
    if not is_integer(x.dtype):
        return x / y
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


def _shift(fn: Callable[[Array, Array], Array], kind: str) -> Any:
    """NumPy, like XLA, shifts every bit out for a count that is too large."""

    def shifted(x: Array, y: Array) -> Array:
        dtype = f"{kind}{x.dtype.itemsize}"
        return fn(x.view(dtype), y.view(dtype)).view(x.dtype)

    return _each(shifted)


class Elementwise:
    abs, neg, square, sqrt, cbrt = map(_each, (np.abs, np.negative, np.square, np.sqrt, np.cbrt))
    floor, ceil, sign, is_finite = map(_each, (np.floor, np.ceil, np.sign, np.isfinite))
    exp, exp2, expm1, log, log1p, log2 = map(_each, (np.exp, np.exp2, np.expm1, np.log, np.log1p, np.log2))
    sin, cos, tan, asin, acos, atan = map(_each, (np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan))
    sinh, cosh, tanh = map(_each, (np.sinh, np.cosh, np.tanh))
    asinh, acosh, atanh = map(_each, (np.arcsinh, np.arccosh, np.arctanh))
    erf, erfc, erf_inv, digamma = map(_each, (special.erf, special.erfc, special.erfinv, special.digamma))
    logistic, atan2 = map(_of_reals, (special.expit, np.arctan2))
    lgamma = _each(lambda x: np.where(np.isinf(x), np.inf, special.gammaln(x)))
    real, imag, conj, copy = map(_each, (np.real, np.imag, np.conj, np.copy))
    rsqrt = _each(lambda x: 1 / np.sqrt(x))
    one_minus_square = _each(lambda x: (1 - x) * (1 + x))

    add, add_any, sub, mul, div = map(_each, (np.add, np.add, np.subtract, np.multiply, _divide))
    max, min = map(_each, (np.maximum, np.minimum))
    pow = _each(lambda x, y: np.power(x, y.astype(x.dtype)))
    rem = _each(lambda x, y: np.where(y == 0, x, np.fmod(x, y)) if is_integer(x.dtype) else np.fmod(x, y))
    eq, ne, lt, le = map(_each, (np.equal, np.not_equal, np.less, np.less_equal))
    gt, ge = map(_each, (np.greater, np.greater_equal))
    not_, and_, or_, xor = map(_each, (np.invert, np.bitwise_and, np.bitwise_or, np.bitwise_xor))
    shift_left, shift_right_logical = _shift(np.left_shift, "u"), _shift(np.right_shift, "u")
    shift_right_arithmetic = _shift(np.right_shift, "i")
    polynomial = _each(lambda x, *terms: functools.reduce(lambda high, low: high * x + low, terms[::-1]))
    clamp = _each(lambda low, x, high: np.minimum(np.maximum(low, x), high))

    def nextafter(self, x: Array, y: Array, /, **params: Any) -> Array:
        return np.nextafter(x, y)

    def integer_pow(self, x: Array, /, *, y: Any, **params: Any) -> Array:
        return wide(x) ** y

    def round(self, x: Array, /, *, rounding_method: Any, **params: Any) -> Array:
        x = wide(x)
        if rounding_method.name == "TO_NEAREST_EVEN":
            return np.rint(x)
        return np.where(np.abs(x - np.trunc(x)) >= 0.5, np.trunc(x) + np.sign(x), np.trunc(x))

    def select_n(self, which: Array, /, *cases: Array, **params: Any) -> Array:
        result = cases[-1]
        for number, case in enumerate(cases[:-1]):
            result = np.where(which == number, case, result)
        return result

    def convert_element_type(self, x: Array, /, *, new_dtype: Any, **params: Any) -> Array:
        if not isinstance(new_dtype, np.dtype):
            return NotImplemented
        x = x.real if np.iscomplexobj(x) and new_dtype.kind not in "cb" else x
        if new_dtype.kind not in "iu" or is_integer(x.dtype):
            return x.astype(new_dtype)
        # XLA saturates, and takes NaN for 0.
        x, limits = x.astype(np.float64), np.iinfo(new_dtype)
        inside = np.where((x > limits.min) & (x < limits.max), x, 0).astype(new_dtype)
        ends = np.array([limits.min, limits.max], new_dtype)
        return np.where(x <= limits.min, ends[0], np.where(x >= limits.max, ends[1], inside))

    def bitcast_convert_type(self, x: Array, /, *, new_dtype: Any, **params: Any) -> Array:
        ratio = x.dtype.itemsize / new_dtype.itemsize
        shape = x.shape if ratio == 1 else (*x.shape, int(ratio)) if ratio > 1 else x.shape[:-1]
        return np.ascontiguousarray(x).reshape(-1).view(new_dtype).reshape(shape)
