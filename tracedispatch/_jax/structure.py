"""Hashable keys that are equal when two calls compute the same, whatever their names and lines.

Derivative rules are no part of a key, so what is shared by key may be evaluated but not differentiated.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Hashable
from typing import Any, ClassVar

import numpy as np
from jax._src import core

from tracedispatch._jax import bodies, jaxprs
from tracedispatch._jax.core import Primitive
from tracedispatch._jax.jaxprs import Jaxpr

_DERIVATIVE_RULES = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
    "remat2": ("policy",),
}
_PLAIN = frozenset({type(None), int, str})


class Interned:
    """Stands for a large key, and is quick to hash and to compare."""

    __slots__ = ("__weakref__",)
    _known: ClassVar[weakref.WeakValueDictionary[Hashable, Interned]] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, key: Hashable) -> Interned:
        return cls._known.setdefault(key, cls())


class _ByIdentity:
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is _ByIdentity and self.value is other.value


_jaxpr_keys: weakref.WeakKeyDictionary[Any, Interned] = weakref.WeakKeyDictionary()


def call_key(primitive: Primitive, params: dict[str, Any]) -> Hashable:
    if not params:
        return primitive
    if bodies.is_plain_jit(primitive, params):
        return _jaxpr_key(params["jaxpr"])
    ignored = _DERIVATIVE_RULES.get(primitive.name, ())
    return primitive, *[(name, _param_key(value)) for name, value in params.items() if name not in ignored]


def is_on_host(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic, int, float, complex))


def constant_key(value: Any) -> Hashable:
    """A host value counts by its bits, and a device array by its identity."""
    if not is_on_host(value):
        return _ByIdentity(value)
    array = np.asarray(value)
    data = array.tobytes()
    return array.dtype, array.shape, data if len(data) <= 64 else hashlib.blake2b(data).digest()


def _param_key(value: Any) -> Any:
    cls = type(value)
    if cls in _PLAIN:
        return value
    if isinstance(value, (tuple, list)):
        return cls, *map(_param_key, value)
    if jaxprs.is_jaxpr(value):
        return _jaxpr_key(value)
    if is_on_host(value):
        return cls, constant_key(value)
    try:
        hash(value)
    except TypeError:
        return _ByIdentity(value)
    return cls, value


def _jaxpr_key(jaxpr: Jaxpr) -> Interned:
    if (known := _jaxpr_keys.get(jaxpr)) is not None:
        return known
    numbers = {var: number for number, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}
    read = lambda var: (var.aval, constant_key(var.val)) if isinstance(var, core.Literal) else numbers[var]
    parts: list[Hashable] = [
        tuple(var.aval for var in numbers),
        tuple(map(constant_key, jaxprs.constants(jaxpr))),
    ]
    count = len(numbers)
    for eqn in jaxpr.eqns:
        parts.append((call_key(eqn.primitive, eqn.params), eqn.ctx, *map(read, eqn.invars)))
        numbers.update(zip(eqn.outvars, range(count, count + len(eqn.outvars))))
        count += len(eqn.outvars)
    known = _jaxpr_keys[jaxpr] = Interned.of((*parts, tuple(map(read, jaxpr.outvars))))
    return known
