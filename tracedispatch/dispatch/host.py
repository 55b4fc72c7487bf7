"""Calling NumPy code from a JAX program: the one callback, and kernels that are NumPy functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tracedispatch._jax import core
from tracedispatch._jax.core import Aval, set_current_trace
from tracedispatch.dispatch.operator import DefinedOperator
from tracedispatch.dispatch.results import ResultError, host_result


def host_type(aval: Aval) -> Any:
    """The shape and dtype with which NumPy holds a value. A key is its integers."""
    like = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
    return jax.eval_shape(jax.random.key_data, like) if core.is_key_type(aval) else like


def to_bits(array: Any) -> Any:
    return jax.random.key_data(array) if core.is_key_type(core.typeof(array)) else array


def from_bits(array: Any, aval: Aval) -> Any:
    if core.is_key_type(aval):
        return jax.random.wrap_key_data(array, impl=core.key_impl(aval))
    return core.match_weak_type(array, aval)


def rounded(result: Any, aval: Aval) -> np.ndarray:
    """A copy, since a kernel may return a view of its operand or a buffer that it uses again."""
    with np.errstate(all="ignore"):
        return np.array(result, host_type(aval).dtype, order="C")


def call_back(fn: Callable[..., Sequence[Any]], types: Sequence[Aval], arrays: Sequence[Any]) -> list[Any]:
    """`fn` on the host, from NumPy arrays to those of these types. A key comes and goes as its integers."""
    run = lambda *bits: [*map(rounded, fn(*map(np.asarray, bits)), types)]
    results = jax.pure_callback(
        run, [*map(host_type, types)], *map(to_bits, arrays), vmap_method="sequential"
    )
    return [core.match_varying(from_bits(result, aval), aval) for result, aval in zip(results, types)]


class HostKernel:
    """A NumPy function as a kernel. It is called at once on concrete arrays, else through a callback."""

    def __init__(self, op: DefinedOperator, fn: Callable[..., Any]) -> None:
        self.op, self.fn = op, fn
        self.__name__ = f"{getattr(fn, '__name__', 'kernel')} (host)"

    def __call__(self, /, *args: Any, **params: Any) -> Any:
        op = self.op
        arrays, packed = op.pack(args, params)
        avals, _ = core.abstract_eval(op.primitive, [core.typeof(array) for array in arrays], packed)

        def on_host(*arrays: Any) -> list[np.ndarray]:
            args, params = op.unpack([np.asarray(array) for array in arrays], packed)
            with set_current_trace(core.eval_trace):
                out = self.fn(*args, **params)
            results = [out] if op.has_one_result else out
            if not isinstance(results, (list, tuple)) or len(results) != len(avals):
                raise ResultError(f"{op.name} must return {len(avals)} arrays, got {out!r:.200}.")
            return [self._converted(result, aval) for result, aval in zip(results, avals)]

        if any(isinstance(array, core.Tracer) for array in arrays):
            results = call_back(on_host, avals, arrays)
        else:
            results = [jnp.asarray(result) for result in on_host(*arrays)]
        return results[0] if op.has_one_result else results

    def _converted(self, result: Any, aval: Aval) -> np.ndarray:
        has_rule = self.op._rule("shape")
        why = (
            "its shape rule gives" if has_rule else "without a shape rule it must be like its first argument,"
        )
        cure = " Describe the result with @op.register_shape."
        return host_result(self.op.name, result, aval, why, cure).astype(aval.dtype)
