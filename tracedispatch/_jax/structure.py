"""Hashable keys that are equal when two calls compute the same, whatever their names and lines.

Derivative rules are no part of a key, so what is shared by key may be evaluated but not differentiated.
"""

from __future__ import annotations

import enum
import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import jax
import numpy as np
from jax._src import core

from tracedispatch._jax import bodies, jaxprs
from tracedispatch._jax.core import Primitive
from tracedispatch._jax.jaxprs import Jaxpr

DERIVATIVE_RULES = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
    "remat2": ("policy",),
}
"""The params that matter only when a call is differentiated."""
_PLAIN = frozenset({type(None), int, str})
_LARGE = 2**16


class Interned:
    """Stands for a large key, and is quick to hash and to compare."""

    __slots__ = ("__weakref__",)
    _known: ClassVar[weakref.WeakValueDictionary[Hashable, Interned]] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, key: Hashable) -> Interned:
        return cls._known.setdefault(key, cls())


class ByIdentity:
    """Equal only to one of the very same object."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is ByIdentity and self.value is other.value


def is_on_host(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic, int, float, complex))


class Keys:
    """One way of telling calls apart, given how it treats device arrays and params that are objects."""

    def __init__(self, of_array: Callable[[Any], Hashable], of_object: Callable[[Any], Hashable]) -> None:
        self._of_array = of_array
        self._of_object = of_object
        self._jaxprs: weakref.WeakKeyDictionary[Any, Interned] = weakref.WeakKeyDictionary()

    def call(self, primitive: Primitive, params: dict[str, Any]) -> Hashable:
        if not params:
            return primitive
        if bodies.is_plain_jit(primitive, params):
            return self.jaxpr(params["jaxpr"])
        ignored = DERIVATIVE_RULES.get(primitive.name, ())
        return primitive, *[(name, self._param(x)) for name, x in params.items() if name not in ignored]

    def constant(self, value: Any) -> Hashable:
        return _bits(value) if is_on_host(value) else self._of_array(value)

    def _param(self, value: Any) -> Any:
        cls = type(value)
        if cls in _PLAIN:
            return value
        if isinstance(value, (tuple, list)):
            return cls, *map(self._param, value)
        if jaxprs.is_jaxpr(value):
            return self.jaxpr(value)
        return cls, _bits(value) if is_on_host(value) else self._of_object(value)

    def jaxpr(self, jaxpr: Jaxpr) -> Interned:
        if (known := self._jaxprs.get(jaxpr)) is not None:
            return known
        numbers = {var: number for number, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}
        read = lambda v: (v.aval, self.constant(v.val)) if isinstance(v, core.Literal) else numbers[v]
        parts: list[Hashable] = [
            tuple(var.aval for var in numbers),
            tuple(map(self.constant, jaxprs.constants(jaxpr))),
        ]
        count = len(numbers)
        for eqn in jaxpr.eqns:
            parts.append((self.call(eqn.primitive, eqn.params), eqn.ctx, *map(read, eqn.invars)))
            numbers.update(zip(eqn.outvars, range(count, count + len(eqn.outvars))))
            count += len(eqn.outvars)
        known = self._jaxprs[jaxpr] = Interned.of((*parts, tuple(map(read, jaxpr.outvars))))
        return known


def _bits(value: Any) -> Hashable:
    array = np.asarray(value)
    data = array.tobytes()
    return array.dtype, array.shape, data if len(data) <= 64 else hashlib.blake2b(data).digest()


def _by_equality(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return ByIdentity(value)
    return value


def _by_contents(array: Any) -> Hashable:
    if isinstance(array, core.Tracer) or not isinstance(array, jax.Array):
        return None  # a mutable array, or a value of an enclosing transformation
    if array.size > _LARGE or not array.is_fully_addressable or not isinstance(array.dtype, np.dtype):
        return ByIdentity(array)
    return _bits(array)


EXACT = Keys(ByIdentity, _by_equality)
"""Calls with equal keys may share a kernel."""

LOOSE = Keys(_by_contents, lambda value: value if isinstance(value, (np.dtype, enum.Enum)) else None)
"""Blind to the objects that are made anew each time the same code runs, such as callbacks."""
