"""Calling a backend's NumPy kernels: at once on concrete arrays, and otherwise through a callback."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from tracedispatch._jax import core
from tracedispatch._jax.core import Aval
from tracedispatch.dispatch.host import call_back, from_bits, host_type, rounded, to_bits
from tracedispatch.dispatch.kernel_call import KernelCall, one_by_one
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.results import ResultError, host_result
from tracedispatch.dispatch.table import registry

_OF_THE_BITS = frozenset({"bitcast_convert_type", "nextafter", "reduce_precision"})
_unrounded: dict[int, tuple[Any, np.ndarray]] = {}
"""By the identity of an array that a kernel made with `float64`, what it was before it was rounded."""


class Kernel(Protocol):
    """A method of a backend's class."""

    __name__: str
    op: Operator
    has_formula: bool

    def run(self, args: Sequence[Any], params: Params) -> Any: ...


@dataclasses.dataclass(frozen=True)
class HostCall(KernelCall):
    """It has the rules of the operator itself, and their operators go to the backend again."""

    kernel: Kernel
    use: Any
    """The backend, with the options of `td.use_backend`."""
    params: tuple[tuple[str, Any], ...]
    primals: int = 0
    """For a backward pass, how many of its arrays are the operator's. The rest are cotangents."""

    @staticmethod
    def of(kernel: Kernel, use: Any, args: Sequence[Any], params: Params) -> HostCall:
        return HostCall(kernel, use, tuple(kernel.op.pack(args, params)[1].items()))

    def __call__(self, *arrays: Any) -> Any:
        """As the operator's primitive, or NotImplemented if the kernel declines."""
        results = self._at_once(arrays) if core.is_evaluating() else self.bind(*arrays)
        return results[0] if results is not NotImplemented and self.kernel.op.has_one_result else results

    def with_backward(self, args: Sequence[Any], params: Params) -> tuple[Any, Callable[..., Any]]:
        op = self.kernel.op
        arrays, packed = op.pack(args, params)

        def backward(g: Any) -> Any:
            cotangents = [g] if op.has_one_result else g
            inexact = [each for each in cotangents if core.is_inexact(core.typeof(each))]
            found = iter(dataclasses.replace(self, primals=len(arrays)).bind(*arrays, *inexact))
            return op.unpack(
                [next(found) if core.is_inexact(core.typeof(x)) else None for x in arrays], packed
            )[0]

        results = self.bind(*arrays)
        return results[0] if op.has_one_result else results, backward

    def types(self, avals: Sequence[Aval]) -> list[Aval]:
        if self.primals:
            return [aval for aval in avals[: self.primals] if core.is_inexact(aval)]
        return core.abstract_eval(self.kernel.op.primitive, list(avals), dict(self.params))[0]

    def reference(self, *arrays: Any) -> list[Any]:
        """The same by the operator itself."""
        op = self.kernel.op
        if op.schema.namespace == self.use.backend.namespace and not registry.at(op, None):
            raise NotImplementedError(
                f"{op.name} has only a host kernel. To differentiate it, list it under autograd."
            )
        run = lambda *xs: jax.tree.leaves(op.primitive.bind(*xs, **dict(self.params)))
        if not self.primals:
            return run(*arrays)  # type: ignore[no-any-return]
        inexact = lambda values: [x for x in values if core.is_inexact(core.typeof(x))]
        primals, cotangents = arrays[: self.primals], arrays[self.primals :]
        return inexact(jax.vjp(lambda *xs: inexact(run(*xs)), *primals)[1](list(cotangents)))

    def _at_once(self, arrays: Sequence[Any]) -> Any:
        avals = [*map(core.typeof, arrays)]
        values = [
            _unrounded[id(x)][1]
            if self._is_wide and id(x) in _unrounded
            else np.asarray(to_bits(x), host_type(aval).dtype)
            for x, aval in zip(arrays, avals)
        ]
        if (results := self.compute(values, avals)) is NotImplemented:
            return results
        made = []
        for result, aval in zip(results, self.types(avals)):
            made.append(array := from_bits(jax.device_put(rounded(result, aval)), aval))
            if self._is_wide and core.is_inexact(aval):
                _unrounded[id(array)] = (
                    weakref.ref(array, functools.partial(_unrounded.pop, id(array))),
                    result,
                )
        return made

    @property
    def _is_wide(self) -> bool:
        return self.use.float64 and self.kernel.op.primitive.name not in _OF_THE_BITS

    def _dtype(self, dtype: Any) -> Any:
        is_widened = self._is_wide and isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.inexact)
        return np.dtype(complex if dtype.kind == "c" else float) if is_widened else dtype

    def compute(self, values: Sequence[np.ndarray], avals: Sequence[Aval]) -> Any:
        """The kernel's results on NumPy arrays, or NotImplemented."""
        kernel, op, count = self.kernel, self.kernel.op, self.primals or len(values)
        if any(core.is_key_type(aval) and not core.is_default_key_type(aval) for aval in avals):
            return NotImplemented
        values = [value.astype(self._dtype(value.dtype), copy=False) for value in values]
        args, params = op.unpack(values[:count], {name: self._dtype(value) for name, value in self.params})
        types = [*map(host_type, dataclasses.replace(self, primals=0).types(avals[:count]))]
        one = lambda results: results[0] if op.has_one_result else results
        buffers = [
            np.empty(t.shape, self._dtype(t.dtype)) for t in types if self.use.backend.use_out_as_primary
        ]
        with np.errstate(all="ignore"), core.set_current_trace(core.eval_trace):
            if (
                out := kernel.run(args, params | ({"out": one(buffers)} if buffers else {}))
            ) is NotImplemented:
                return out
            out, *backward = out if kernel.has_formula else (out,)
            results = buffers or ([out] if op.has_one_result else out)
            if self.primals:
                given = iter(values[count:])
                entries = backward[0](
                    one([next(given) if jnp.issubdtype(t.dtype, jnp.inexact) else None for t in types])
                )
                types = self.types(avals)
                entries = [e for e, x in zip(entries, args, strict=True) if x is not None]
                results = [
                    np.zeros(a.shape, a.dtype) if e is None else e
                    for e, a in zip(entries, avals)
                    if core.is_inexact(a)
                ]
        name = f"The kernel {kernel.__name__} of {self.use.backend.name}"
        if not isinstance(results, (list, tuple)) or len(results) != len(types):
            raise ResultError(f"{name} must return {len(types)} arrays, got {results!r:.200}.")
        return [host_result(name, result, t, "it must be") for result, t in zip(results, types)]

    def lowered(self, platform: str | None, *arrays: Any) -> list[Any]:
        avals = [*map(core.typeof, arrays)]

        def run(*values: np.ndarray) -> Any:
            results = self.compute(values, avals)
            return self._declined(values, avals) if results is NotImplemented else results

        return call_back(run, self.types(avals), arrays)

    def scope(self) -> Any:
        return self.use.scope()

    def batched(self, arrays: Sequence[Any], axes: Sequence[int | None]) -> Any:
        in_a_loop = self.primals or self.kernel.op.schema.namespace != "lax"
        return one_by_one(self.bind, arrays, axes) if in_a_loop else super().batched(arrays, axes)

    def _declined(self, values: Sequence[Any], avals: Sequence[Aval]) -> list[Any]:
        """It is too late to take another way, so XLA runs the operator from here."""
        if self.use.strict:
            raise self.use.backend.refusal(self.kernel.op, avals)
        with core.set_current_trace(core.eval_trace):
            return [*map(to_bits, self.reference(*map(from_bits, values, avals)))]

    def evaluate(self, *arrays: Any) -> list[Any]:
        if (results := self._at_once(arrays)) is not NotImplemented:
            return results  # type: ignore[no-any-return]
        avals = [*map(core.typeof, arrays)]
        return [*map(from_bits, self._declined([*map(to_bits, arrays)], avals), self.types(avals))]
