"""Arithmetic, comparisons and elementary functions. At a kink, the gradient is PyTorch's and not JAX's."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special as special
from jax import Array, lax

from tracedispatch.pytorch.aten.promotion import (
    cast,
    float_type,
    is_float,
    is_number,
    promoted,
    result_type,
    wide,
)
from tracedispatch.pytorch.aten.registry import aten


def _arithmetic(fn: Callable[..., Array], dtype: Any, *operands: Any) -> Array:
    """A number keeps float32's precision beside a 16-bit tensor, as in PyTorch's kernels."""
    has_number = any(is_number(x) or x.dtype != dtype for x in operands)
    within = wide(dtype) if has_number else dtype
    return cast(fn(*(cast(x, within) for x in operands)), dtype)


def _of_floats(names: str, fn: Callable[..., Array]) -> None:
    def decomposition(*operands: Any) -> Array:
        dtype = float_type(*operands)
        return cast(fn(*(cast(x, wide(dtype)) for x in operands)), dtype)

    decomposition.__name__ = names.split()[0].partition(".")[0]
    aten(names)(decomposition)


def _of_promoted(names: str, fn: Callable[..., Array]) -> None:
    def decomposition(*operands: Any) -> Array:
        return fn(*promoted(*operands))

    decomposition.__name__ = names.split()[0].partition(".")[0]
    aten(names)(decomposition)


def with_slope(fn: Callable[[Array], Array], slope: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """`fn` with this derivative."""
    own = jax.custom_jvp(lambda x: fn(x))
    own.defjvp(lambda primals, tangents: (own(*primals), tangents[0] * slope(*primals)))
    return own


_real_abs = with_slope(lax.abs, lax.sign)


@aten("abs")
def abs_(x: Array) -> Array:
    return _real_abs(x) if jnp.issubdtype(x.dtype, jnp.floating) else jnp.abs(x)


def _trigamma(x: Array) -> Array:
    """By reflection below a half, where JAX's series is poor."""
    series = special.polygamma(1, jnp.maximum(x, 1 - x))
    return jnp.where(x < 0.5, (jnp.pi / jnp.sin(jnp.pi * x)) ** 2 - series, series)


def _atan2(y: Array, x: Array) -> Array:
    at_origin = (x == 0) & (y == 0)
    value = lax.stop_gradient(jnp.arctan2(y, x))
    return jnp.where(at_origin, value, jnp.arctan2(y, jnp.where(at_origin, 1, x)))


def _times_log(log: Callable[[Array], Array], root: float) -> Callable[[Array, Array], Array]:
    """x * log(y), which is 0 where x is, unless y is NaN. Left of the `root`, x then has no gradient."""

    def times_log(x: Array, y: Array) -> Array:
        is_void = (x == 0) & ((y <= root) | (y == jnp.inf))
        return jnp.where(is_void, 0, x * log(jnp.where(is_void, 1, y)))

    return times_log


for _name in "sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh exp exp2 expm1".split():
    _of_floats(_name, getattr(jnp, _name))
for _name in "log log2 log10 log1p sqrt reciprocal".split():
    _of_floats(_name, getattr(jnp, _name))
for _name, _fn in {
    "rsqrt": lax.rsqrt,
    "sigmoid": lax.logistic,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "lgamma": lax.lgamma,
    "digamma": with_slope(lambda x: jnp.where(x == 0, -1 / x, lax.digamma(x)), _trigamma),
    "i0": with_slope(special.i0, special.i1),
    "special_ndtri": special.ndtri,
    "atan2": _atan2,
    "hypot": jnp.hypot,
    "logaddexp": jnp.logaddexp,
    "logaddexp2": jnp.logaddexp2,
    "xlogy.Tensor": _times_log(jnp.log, 0),
    "special_xlog1py": _times_log(jnp.log1p, -1),
    "copysign.Tensor copysign.Scalar": lambda x, y: jnp.where(jnp.signbit(y), -abs_(x), abs_(x)),
}.items():
    _of_floats(_name, _fn)  # type: ignore[arg-type]

for _name in "eq ne lt le gt ge".split():
    _of_promoted(f"{_name}.Tensor {_name}.Scalar", getattr(operator, _name))
for _name in "and or xor".split():
    _of_promoted(f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar", getattr(jnp, f"bitwise_{_name}"))
    _of_promoted(f"logical_{_name}", getattr(jnp, f"logical_{_name}"))
for _name in "maximum minimum neg bitwise_not logical_not isnan isinf signbit gcd lcm".split():
    _of_promoted(_name, jnp.negative if _name == "neg" else getattr(jnp, _name))
_of_promoted("bitwise_left_shift.Tensor __lshift__.Tensor __lshift__.Scalar", jnp.left_shift)
_of_promoted("bitwise_right_shift.Tensor __rshift__.Tensor __rshift__.Scalar", jnp.right_shift)
_of_promoted("bitwise_left_shift.Tensor_Scalar", jnp.left_shift)
_of_promoted("bitwise_right_shift.Tensor_Scalar", jnp.right_shift)
_of_promoted("fmax", lambda x, y: jnp.where((x >= y) | jnp.isnan(y), x, y))
_of_promoted("fmin", lambda x, y: jnp.where((x <= y) | jnp.isnan(y), x, y))
for _fn in (jnp.floor, jnp.ceil, jnp.trunc, jnp.round):
    aten(_fn.__name__)(lambda x, fn=_fn: fn(x) if is_float(x) else x)


@aten("sign")
def sign(x: Array) -> Array:
    return x if x.dtype == jnp.bool_ else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


@aten("round.decimals")
def round_to(x: Array, decimals: int) -> Array:
    scale = 10.0 ** abs(decimals)
    rounded = lambda x: jnp.round(x * scale) / scale if decimals >= 0 else jnp.round(x / scale) * scale
    return cast(rounded(cast(x, wide(x.dtype))), x.dtype)


def _is_one(x: Any) -> bool:
    return isinstance(x, (int, float)) and x == 1


@aten("add.Tensor add.Scalar")
def add(x: Any, y: Any, alpha: Any = 1) -> Array:
    if _is_one(alpha):
        return _arithmetic(jnp.add, result_type(x, y), x, y)
    return _arithmetic(lambda x, y, alpha: x + alpha * y, result_type(x, y), x, y, alpha)


@aten("sub.Tensor sub.Scalar")
def sub(x: Any, y: Any, alpha: Any = 1) -> Array:
    if _is_one(alpha):
        return _arithmetic(jnp.subtract, result_type(x, y), x, y)
    return _arithmetic(lambda x, y, alpha: x - alpha * y, result_type(x, y), x, y, alpha)


@aten("mul.Tensor mul.Scalar")
def mul(x: Any, y: Any) -> Array:
    return _arithmetic(jnp.multiply, result_type(x, y), x, y)


def _floor_divide(x: Array, y: Array) -> Array:
    if not is_float(x):
        return x // y
    x, y = lax.stop_gradient((x, y))
    return jnp.where(y == 0, x / y, x // y)


@aten("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def div(x: Any, y: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return _arithmetic(jnp.divide, float_type(x, y), x, y)
    truncated = lambda x, y: jnp.trunc(x / y) if is_float(x) else lax.div(*jnp.broadcast_arrays(x, y))
    return _arithmetic(_floor_divide if rounding_mode == "floor" else truncated, result_type(x, y), x, y)


aten("floor_divide")(lambda x, y: div(x, y, "floor"))


@aten("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")
def remainder(x: Any, y: Any) -> Array:
    return _arithmetic(jnp.remainder, result_type(x, y), x, y)


@aten("fmod.Tensor fmod.Scalar")
def fmod(x: Any, y: Any) -> Array:
    return _arithmetic(jnp.fmod, result_type(x, y), x, y)


def _integer_power(x: Array, y: Array) -> Array:
    """By squaring, over every bit of the exponent. A negative power is 0, unless the base is 1 or -1."""
    result, square = jnp.ones(jnp.broadcast_shapes(x.shape, y.shape), x.dtype), x
    for bit in range(8 * y.dtype.itemsize):
        result, square = jnp.where((y >> bit) & 1, result * square, result), square * square
    return jnp.where((y < 0) & (jnp.abs(x) != 1), 0, result)


@aten("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")
def power(x: Any, y: Any) -> Array:
    dtype = result_type(x, y)
    if dtype == jnp.bool_:
        return cast(x, bool) | ~cast(y, bool)
    if type(y) in (int, float) and math.isfinite(y) and y == int(y) and abs(y) <= 64:
        return cast(lax.integer_pow(cast(x, wide(dtype)), int(y)), dtype)
    if type(y) is float and abs(y) == 0.5:
        return _arithmetic(lax.sqrt if y > 0 else lax.rsqrt, dtype, x)
    return _arithmetic(_float_power if is_float(dtype) else _integer_power, dtype, x, y)


def _float_power(x: Array, y: Array) -> Array:
    is_flat = (x == 0) & (y == 0)  # where JAX's slope is 0 * inf
    return jnp.power(jnp.where(is_flat, 1, x), y)


@aten("where.self")
def where(condition: Array, x: Any, y: Any) -> Array:
    return jnp.where(cast(condition, bool), cast(x, dtype := result_type(x, y)), cast(y, dtype))


@aten("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(x: Array, mask: Array, value: Any) -> Array:
    return jnp.where(mask, cast(value, x.dtype), x)


@aten("clamp clamp.Tensor")
def clamp(x: Array, low: Any, high: Any) -> Array:
    """At a bound, the gradient goes to `x`."""
    dtype = result_type(x, low, high)
    x = cast(x, dtype)
    if low is not None and high is not None and not is_number(low):
        low = jnp.where(low < high, low, lax.stop_gradient(low))
    for bound, is_past in ((low, operator.lt), (high, operator.gt)):
        if bound is not None:
            limit = cast(bound, dtype)
            may_be_nan = is_float(dtype) and not (isinstance(bound, (int, float)) and bound == bound)
            x = jnp.where(is_past(x, limit) | jnp.isnan(limit) if may_be_nan else is_past(x, limit), limit, x)
    return x


@aten("_to_copy")
def to_copy(x: Array, dtype: Any) -> Array:
    return cast(x, dtype or x.dtype)


@aten("copy")
def copy(x: Array, source: Any) -> Array:
    source = cast(source, x.dtype)
    return jnp.broadcast_to(source.reshape(source.shape[max(source.ndim - x.ndim, 0) :]), x.shape)


aten("clone alias lift_fresh_copy")(lambda x: x)
aten("detach")(lax.stop_gradient)
aten("_conj _conj_physical")(jnp.conj)
aten("angle")(
    lambda x: _atan2(x.imag, x.real) if jnp.iscomplexobj(x) else jnp.where(x != x, x, jnp.pi * (x < 0))
)
aten("complex")(lambda real, imaginary: lax.complex(*jnp.broadcast_arrays(real, imaginary)))
aten("polar")(lambda size, angle: lax.complex(size * jnp.cos(angle), size * jnp.sin(angle)))
aten("view_as_complex")(lambda x: lax.complex(x[..., 0], x[..., 1]))
aten("view_as_real")(lambda x: jnp.stack([x.real, x.imag], -1))
