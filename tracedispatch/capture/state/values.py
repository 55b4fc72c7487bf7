"""What counts as an array in a call, and how all other values are compared."""

from __future__ import annotations

import array
import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import numpy as np

from tracedispatch._jax import core

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "unset"})()
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, type(MISSING)})
BUFFERS = (np.ndarray, bytearray, array.array)
_ARRAYS = (jax.Array, core.Tracer, np.ndarray, jax.ShapeDtypeStruct)
_array_types: set[type] = {core.ConcreteArray}


def is_array(value: Any) -> bool:
    if type(value) in _array_types:
        return True
    if isinstance(value, _ARRAYS) or core.is_ref(value):
        _array_types.add(type(value))
        return True
    return False


def is_jax_array(value: Any) -> bool:
    return type(value) is core.ConcreteArray or isinstance(value, core.Tracer)


def is_number(value: Any) -> bool:
    """Whether `value` is a scalar to be traced. A Python bool is a switch, and a subclass may be an enum."""
    return type(value) in (int, float, complex) or core.is_typed_number(value)


def is_value(value: Any) -> bool:
    """Whether an equal value would do as well."""
    return type(value) in SCALARS or (isinstance(value, np.generic) and type(value) is not np.void)


def is_traced(value: Any) -> bool:
    return is_array(value) or is_number(value)


def all_traced(values: list[Any]) -> bool:
    return _array_types.issuperset(map(type, values)) or all(map(is_traced, values))


def raw(buffer: Any) -> Any:
    """A buffer's bytes, copied only if they are not in one piece."""
    if not isinstance(buffer, np.ndarray):
        return memoryview(buffer).cast("B")
    return np.asarray(buffer).ravel("A").view(np.uint8).data


class Static:
    """A value that a plan is specialised to. Unlike `==`, it tells 1 from True, and 0.0 from -0.0."""

    __slots__ = ("_hash", "_key", "value")

    def __init__(self, value: Any, *, or_identity: bool = False) -> None:
        """Raises TypeError for an unhashable value, unless it may be compared by identity instead."""
        self.value = value
        self._key: Any
        try:
            self._key = _key(value)
            self._hash = hash(self._key)
        except TypeError:
            if not or_identity:
                raise
            self._key = self._hash = id(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is Static and (self.value is other.value or self._key == other._key)

    def __repr__(self) -> str:
        return repr(self.value)


def _key(value: Any) -> tuple[Any, ...]:
    cls = type(value)
    if isinstance(value, (float, complex, np.floating)):
        return cls, repr(value)
    if isinstance(value, tuple):
        return cls, _keys(value)
    if dataclasses.is_dataclass(cls) and cls.__eq__ is not object.__eq__:
        fields = (getattr(value, field.name, None) for field in dataclasses.fields(cls) if field.compare)
        return cls, value, _keys(field for field in fields if isinstance(field, (int, float)))
    return cls, value


def _keys(values: Iterable[Any]) -> Hashable:
    return tuple(map(_key, values))
