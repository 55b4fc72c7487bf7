"""PyTorch's type promotion, which is not JAX's: an integer tensor times 0.5 is float32 even in 64-bit mode,
and a tensor with no axes gives way to one that has some."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_BOOL, _INTEGER, _FLOAT, _COMPLEX = range(4)


def long() -> np.dtype:
    """What PyTorch's int64 is here."""
    return jax.dtypes.canonicalize_dtype(np.int64)


def is_number(x: Any) -> bool:
    """Whether PyTorch would have a Python number here. The result of `item()` is a weakly typed array."""
    return not isinstance(x, (jax.Array, np.ndarray)) or jax.typeof(x).weak_type


def is_float(x: Any) -> bool:
    """Of a dtype or an array. Complex numbers count."""
    return jnp.issubdtype(getattr(x, "dtype", x), jnp.inexact)


def _category(dtype: Any) -> int:
    if dtype == np.bool_:
        return _BOOL
    if jnp.issubdtype(dtype, jnp.integer):
        return _INTEGER
    return _COMPLEX if jnp.issubdtype(dtype, jnp.complexfloating) else _FLOAT


def _dtype(x: Any) -> np.dtype:
    if not is_number(x):
        return jax.dtypes.canonicalize_dtype(x.dtype)
    category = _INTEGER if type(x) is int else _category(jnp.result_type(x))
    return np.dtype((np.bool_, long(), np.float32, np.complex64)[category])


def result_type(*operands: Any) -> np.dtype:
    """Tensors with axes decide. Those without, and then numbers, count only if of a higher category."""
    tier = lambda x: 2 if is_number(x) else 0 if x.ndim else 1
    result = None
    for rank in range(3):
        if dtypes := [_dtype(x) for x in operands if x is not None and tier(x) == rank]:
            found = functools.reduce(jnp.promote_types, dtypes)
            if result is None:
                result = found
            elif _category(found) > _category(result):
                keeps_width = _category(result) == _FLOAT
                result = jnp.promote_types(result, np.complex64) if keeps_width else found
    return np.dtype(jax.dtypes.canonicalize_dtype(result))


def float_type(*operands: Any) -> np.dtype:
    """For an operator such as `sin`, which turns integers into float32."""
    dtype = result_type(*operands)
    return dtype if is_float(dtype) else np.dtype(np.float32)


def cast(x: Any, dtype: Any) -> Array:
    """`x` itself if it has that dtype, so that a quantized weight stays one."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if type(x) in (bool, int, float, complex):
        if type(x) is int and dtype == long() and not jnp.iinfo(dtype).min <= x <= jnp.iinfo(dtype).max:
            raise OverflowError(f"{x} does not fit in {dtype}. Turn on JAX's 64-bit mode, jax_enable_x64.")
        with np.errstate(over="ignore"):
            return jnp.asarray(np.array(x).astype(dtype))
    if not is_number(x) and x.dtype == dtype:
        return x  # type: ignore[no-any-return]
    x = jnp.asarray(x)
    if dtype == np.bool_:
        return x != 0  # type: ignore[no-any-return]
    return lax.convert_element_type(x if _category(dtype) == _COMPLEX else x.real, dtype)


def wide(dtype: Any) -> Any:
    """The dtype in which PyTorch computes with this one: 16-bit floats are widened."""
    return jnp.promote_types(dtype, np.float32) if is_float(dtype) else dtype


def widen(x: Array) -> Array:
    return cast(x, wide(x.dtype))


def promoted(*operands: Any) -> list[Array]:
    dtype = result_type(*operands)
    return [cast(x, dtype) for x in operands]
