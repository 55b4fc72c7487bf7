"""The placeholders of `td.jit`, which get their values when Python asks for them."""

from __future__ import annotations

import os
import sysconfig
from collections.abc import Callable
from types import CodeType
from typing import Any

from tracedispatch._jax import core
from tracedispatch._jax.concretization import Concretization, concretization_in, is_converting
from tracedispatch._jax.source import asking_frame, is_library_file
from tracedispatch.graph.nodes import Var
from tracedispatch.graph.recorder import Recorded


class Known(Var):
    """An input of a call, or a result of a segment that has run. It is an input of later segments."""

    __slots__ = ("__weakref__", "decided", "slot", "value")

    def __init__(self, aval: Any, value: Any, slot: int = -1, name: str | None = None) -> None:
        super().__init__(aval, name=name)
        self.value = value
        self.slot = slot
        self.decided: tuple[Any, ...] = ()
        """What guards have settled about it."""


def _leaving(name: str, what: str) -> Callable[..., Any]:
    request = Concretization(what)

    def method(self: LazyArray, *args: Any, **kwargs: Any) -> Any:
        value = self.recorder.read(self, request)
        if value is None:
            return getattr(Recorded, name)(self, *args, **kwargs)
        return getattr(value if hasattr(value, name) else self.recorder.array(value), name)(*args, **kwargs)

    return method


def _of_the_array(name: str) -> property:
    """An attribute that JAX and Flax probe tracers for. It is answered only where that costs no plan."""

    def get(self: LazyArray) -> Any:
        recorder = self.recorder
        if recorder.careful and not recorder.closed and _is_the_users():
            recorder.leave(f".{name} is read")
        if recorder.runs_python and (recorder.closed or _is_the_users()):
            return getattr(self.full_array(), name)
        return getattr(super(LazyArray, self), name)

    return property(get)


def _is_the_users(depth: int = 1) -> bool:
    """Whether the user's code asks. JAX also prints functions, and what they hold, merely to name them."""
    frame = asking_frame(depth + 1)
    while frame.f_back is not None and _asks_for_another(frame.f_code):
        frame = frame.f_back
    return not is_library_file(frame.f_code.co_filename)


def _asks_for_another(code: CodeType) -> bool:
    filename = code.co_filename
    in_python = filename.startswith(sysconfig.get_path("stdlib")) and "-packages" + os.sep not in filename
    return in_python or code.co_name in ("__repr__", "__str__", "__format__")


class LazyArray(Recorded):
    __slots__ = ()
    is_on_host = False

    @property
    def recorder(self) -> Any:
        return core.trace_of(self).recorder

    def concrete(self, required: bool) -> Any:
        if self.is_on_host and is_converting(asking_frame()):
            return True
        request = concretization_in(asking_frame(), self.aval)
        value = request and self.recorder.read(self, request)
        if isinstance(value, Recorded):  # the call is being differentiated
            return value.concrete(True)
        return value.to_concrete_value() if isinstance(value, core.Tracer) else value

    def full_array(self) -> Any:
        return self.recorder.array(self.recorder.read(self, Concretization("Python")))

    def full_lower(self) -> Any:
        # One that the function left in a list of its own, say, acts as its value from then on.
        return self.full_array() if self.recorder.closed and self.recorder.runs_python else self

    def block_until_ready(self) -> LazyArray:
        if self.recorder.runs_python:
            self.full_array().block_until_ready()
        return self

    def _shown(self, what: str, show: Callable[[Any], str]) -> str:
        wanted = self.recorder.has_values and _is_the_users(2)
        value = self.recorder.read(self, Concretization(what)) if wanted else None
        return super().__repr__() if value is None else show(value)

    def __repr__(self) -> str:
        return self._shown("repr()", repr)

    def __str__(self) -> str:
        return self._shown("str()", str)

    def __format__(self, spec: str) -> str:
        if not spec:
            return self._shown("format()", format)
        value = self.recorder.read(self, Concretization("format()"))
        return super().__format__(spec) if value is None else format(value, spec)

    __float__ = _leaving("__float__", "float()")
    __complex__ = _leaving("__complex__", "complex()")
    __array__ = _leaving("__array__", "NumPy")
    __dlpack__ = _leaving("__dlpack__", "DLPack")
    __reduce__ = _leaving("__reduce__", "pickle")
    tolist = _leaving("tolist", ".tolist()")
    tobytes = _leaving("tobytes", ".tobytes()")

    sharding, device, devices = _of_the_array("sharding"), _of_the_array("device"), _of_the_array("devices")
    committed, addressable_shards = _of_the_array("committed"), _of_the_array("addressable_shards")
