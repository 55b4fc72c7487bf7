"""Copies of JAX's functions that would cope with a symbolic size, but for `len` or `operator.index`.

A copy has the same code and globals of its own, so nothing in JAX changes.
"""

from __future__ import annotations

import functools
import inspect
import operator
import types
from typing import Any

import jax.numpy as jnp
from jax._src.lax import convolution
from jax._src.numpy import lax_numpy

from tracedispatch._jax import core
from tracedispatch._jax.sizes import is_symbolic


def length(value: Any) -> Any:
    is_open = isinstance(value, core.Tracer) and value.shape and is_symbolic(value.shape[0])
    return value.shape[0] if is_open else len(value)


_OPERATOR = types.SimpleNamespace(index=lambda value: value if is_symbolic(value) else operator.index(value))


def lenient(fn: Any, **names: Any) -> Any:
    """`fn` without its `jit`, and with these `names` in the place of its globals."""
    fn = inspect.unwrap(fn)
    scope = fn.__globals__ | {"len": length, "operator": _OPERATOR} | names
    new = types.FunctionType(fn.__code__, scope, fn.__name__, fn.__defaults__, fn.__closure__)
    new.__kwdefaults__ = fn.__kwdefaults__
    return new


@functools.cache
def lenient_forms() -> dict[int, Any]:
    """By the identity of what each stands for."""
    convolve = lenient(convolution.conv_general_dilated)
    filtering = lenient(lax_numpy._conv, lax_conv=types.SimpleNamespace(conv_general_dilated=convolve))
    return {id(len): length} | {id(fn): lenient(fn, _conv=filtering) for fn in (jnp.convolve, jnp.correlate)}
