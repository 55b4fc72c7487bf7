"""Describing types, params and constants as JSON, in the same words in every process.

A description is a number, a string, None, or a tuple that begins with a tag. Reading one runs no code that it
names. Objects that cannot be built from data alone, such as a mesh, are found among those described before.
"""

from __future__ import annotations

import base64
import enum
import functools
import hashlib
import json
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import config, sharding_impls, source_info_util
from jax._src import core as jax_core
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from tracedispatch._jax import core, jaxprs, structure
from tracedispatch._jax.primitives import known_primitives
from tracedispatch._jax.source import current_settings

Description = Any

_PLAIN = frozenset({type(None), bool, int, str})
_PACKAGES = ("jax", "jaxlib", "tracedispatch")
"""Only their enums and named tuples are described."""
_PRNG = type(jax.random.key_impl.__globals__["default_prng_impl"]())
_NAMES = {"scope": source_info_util.Scope, "transform": source_info_util.Transform}
_SMALL = 64
"""Bytes. A larger constant is described by a hash."""


class NoDescription(ValueError):
    """A value has no description that would mean the same in another process, as a callback has none."""


def digest_of(description: Description) -> str:
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()


def as_description(parsed: Any) -> Description:
    """JSON has lists where a description has tuples."""
    return tuple(map(as_description, parsed)) if type(parsed) is list else parsed


class Describer:
    """Describes values, and remembers them, so that `read` can give them back."""

    def __init__(self, of_jaxpr: Callable[[Any], str]) -> None:
        """`of_jaxpr` gives the digest of a body."""
        self._of_jaxpr = of_jaxpr
        self._types: dict[Any, Description] = {}
        self.known: dict[Description, Any] = {}
        for value in (current_settings(), sharding_impls.UNSPECIFIED, jax.sharding.get_abstract_mesh()):
            self.describe(value)

    def describe(self, value: Any) -> Description:
        cls = type(value)
        if cls in _PLAIN:
            return value
        if cls is tuple or cls is list:
            return cls.__name__, *map(self.describe, value)
        if cls is jax_core.ShapedArray or cls is jax_core.JaxprEqnContext:  # both are quick to hash
            if (found := self._types.get(value)) is None:
                found = self._types[value] = self._remembered(value)
            return found
        if jaxprs.is_jaxpr(value):
            is_open = jaxprs.like(value, _closed_example()) is not _closed_example()
            self.known.setdefault(description := ("jaxpr", self._of_jaxpr(value), is_open), value)
            return description
        if cls.__name__.startswith("FT") and cls.__module__ == "jax._src.flattree":
            return "groups", *map(
                len, value.unpack()
            )  # of a scan's operands; evaluation needs only the sizes
        return self._remembered(value)

    def _remembered(self, value: Any) -> Description:
        description = self._described(value)
        earlier = self.known.setdefault(description, value)
        if description[0] in ("primitive", "prng", "settings", "mesh", "dtype") and earlier != value:
            raise NoDescription(f"two different objects are both described as {description}")
        return description

    def _described(self, value: Any) -> Description:
        cls, each = type(value), lambda *parts: map(self.describe, parts)
        if cls is jax_core.ShapedArray:
            varying = value.manual_axis_type
            manual = varying.varying, varying.unreduced, varying.reduced
            fields = value.shape, value.dtype, value.weak_type, value.sharding, manual, value.memory_space
            if _aval(*fields) != value:  # a symbolic size fails below
                raise NoDescription(f"the type {value} has a layout")
            return "type", *each(*fields)
        if cls is float:
            return "float", value.hex()
        if cls is frozenset:
            return "frozenset", *sorted(each(*value), key=repr)
        if cls is _PRNG:
            return "prng", value.name
        if cls is source_info_util.NameStack:
            return "names", *((type(entry).__name__.lower(), entry.name) for entry in value.stack)
        if isinstance(value, enum.Enum | tuple) and cls.__module__.partition(".")[0] in _PACKAGES:
            parts = ("enum", value.name) if isinstance(value, enum.Enum) else ("fields", *each(*value))
            return parts[0], cls.__module__, cls.__qualname__, *parts[1:]
        if isinstance(value, np.dtype) or cls.__name__ == "KeyTy":
            return "dtype", str(value)
        if isinstance(value, jax_core.Primitive):
            return "primitive", value.name
        if cls is jax_core.JaxprEqnContext:
            return "settings", repr(value)
        if cls is jax.tree_util.PyTreeDef:  # how a defined operator's arrays are nested
            return "tree", self.describe(value.unflatten([0] * value.num_leaves))
        if isinstance(value, np.generic):
            return "scalar", self.describe(value.dtype), value.tobytes().hex()
        if isinstance(value, int | float | complex):  # such as JAX's subclasses, which carry a dtype
            return "number", cls.__name__, self.constant(value)
        return self._placement(value)

    def _placement(self, value: Any) -> Description:
        cls = type(value)
        if cls is NamedSharding:
            return "sharding", self.describe(value.mesh), self.describe(value.spec), value.memory_kind
        if cls is PartitionSpec:
            axes = tuple(x if x is not PartitionSpec.UNCONSTRAINED else False for x in value._partitions)
            return "spec", *map(self.describe, (axes, value.unreduced, value.reduced))
        if cls is Mesh or cls is AbstractMesh:
            return (
                "mesh",
                repr(value),
                *([] if cls is AbstractMesh or value.empty else map(repr, value.devices.flat)),
            )
        if cls is sharding_impls.SingleDeviceSharding or value is sharding_impls.UNSPECIFIED:
            return "placement", repr(value)
        raise NoDescription(f"it holds a {cls.__name__}")

    def constant(self, value: Any) -> Description:
        """By its type, its contents, and the devices that it is committed to."""
        description: Description
        is_on_device = type(value) is core.ConcreteArray
        if core.is_key_type(aval := core.typeof(value)) and not isinstance(value, core.Tracer):
            with core.set_current_trace(core.eval_trace):
                description = "keys", self.describe(aval), self.constant(jax.random.key_data(value))
        elif structure.is_on_host(value) or (is_on_device and value.is_fully_addressable):
            data = np.asarray(value, aval.dtype).tobytes()
            contents = data.hex() if len(data) <= _SMALL else hashlib.sha256(data).hexdigest()
            place = self.describe(value.sharding) if is_on_device and value.committed else None
            description = "array", self.describe(aval), contents, place
        else:
            raise NoDescription(f"it holds a {type(value).__name__}")
        self.known.setdefault(description, value)
        return description

    def contents(self, description: Description) -> str | None:
        """The data of a constant that is described by a hash, to be stored beside the description."""
        if description[0] != "array" or (array := np.asarray(self.known[description])).nbytes <= _SMALL:
            return None
        return base64.b64encode(array.astype(self.known[description[1]].dtype).tobytes()).decode()

    def read(self, description: Description, stored: dict[str, Any], body: Callable[[str], Any]) -> Any:
        """The value again. `stored` has the `contents` of constants, and `body` makes a jaxpr by digest."""
        if type(description) is not tuple:
            return description
        tag, *parts = description
        read = functools.partial(self.read, stored=stored, body=body)
        if tag in ("tuple", "list", "frozenset"):
            return {"tuple": tuple, "list": list, "frozenset": frozenset}[tag](map(read, parts))
        if description not in self.known:
            if tag == "jaxpr":
                value = body(parts[0]).jaxpr if parts[1] else body(parts[0])
            elif tag == "array":
                data = base64.b64decode(stored[parts[1]]) if parts[1] in stored else bytes.fromhex(parts[1])
                aval = read(parts[0])
                value = core.constant(np.frombuffer(data, aval.dtype).reshape(aval.shape), aval)
            else:
                value = _BUILDERS[tag](*(parts if tag == "names" else map(read, parts)))
            self.known[description] = value
        return self.known[description]


@functools.cache
def _closed_example() -> Any:
    return jaxprs.stage(list, [])


def _aval(shape: Any, dtype: Any, weak_type: bool, sharding: Any, manual: Any, memory_space: Any) -> Any:
    varying = jax_core.ManualAxisType(varying=manual[0], unreduced=manual[1], reduced=manual[2])
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax_core.ShapedArray(
            shape, dtype, weak_type, sharding=sharding, manual_axis_type=varying, memory_space=memory_space
        )


def _class(module: str, name: str, base: type) -> Any:
    """An enum or a named tuple from a module that is already imported."""
    found = functools.reduce(getattr, name.split("."), sys.modules[module])
    if not (module.partition(".")[0] in _PACKAGES and isinstance(found, type) and issubclass(found, base)):
        raise NoDescription(f"{module}.{name} is no {base.__name__} of JAX's")
    return found


def _spec(axes: Any, unreduced: Any, reduced: Any) -> PartitionSpec:
    axes = (PartitionSpec.UNCONSTRAINED if axis is False else axis for axis in axes)
    return PartitionSpec(*axes, unreduced=unreduced, reduced=reduced)


def _groups(*sizes: int) -> Any:
    from jax._src import flattree

    return flattree.pack(tuple(map(flattree.nones, sizes)))


_BUILDERS: dict[str, Callable[..., Any]] = {
    "type": _aval,
    "float": float.fromhex,
    "names": lambda *entries: source_info_util.NameStack(tuple(_NAMES[kind](name) for kind, name in entries)),
    "enum": lambda module, cls, name: _class(module, cls, enum.Enum)[name],
    "fields": lambda module, cls, *fields: _class(module, cls, tuple)._make(fields),
    "dtype": np.dtype,
    "scalar": lambda dtype, data: np.frombuffer(bytes.fromhex(data), dtype)[0],
    "primitive": lambda name: known_primitives()[name],
    "tree": jax.tree.structure,
    "sharding": lambda mesh, spec, kind: NamedSharding(mesh, spec, memory_kind=kind),
    "spec": _spec,
    "groups": _groups,
}


def absent_rules(kind: str) -> dict[str, Any]:
    """What stands for a primitive's `structure.DERIVATIVE_RULES` in a graph that is only evaluated."""
    if kind not in ("custom_jvp_call", "custom_vjp_call"):
        return dict.fromkeys(structure.DERIVATIVE_RULES.get(kind, ()))
    return {name: _refusing_calls()[kind].params[name] for name in structure.DERIVATIVE_RULES[kind]}


@functools.cache
def _refusing_calls() -> dict[str, Any]:
    def refuse(*args: Any) -> Any:
        raise NotImplementedError("A graph from the compilation cache has no derivative rules.")

    forward, reverse = jax.custom_jvp(lambda x: x), jax.custom_vjp(lambda x: x)
    forward.defjvp(refuse)
    reverse.defvjp(refuse, refuse)
    staged = jaxprs.stage(lambda x: [forward(x), reverse(x)], [core.ShapedArray((), np.float32)])
    return {eqn.primitive.name: eqn for eqn in staged.eqns}


def tracing_settings() -> list[str]:
    """JAX's settings that a trace depends on."""
    is_axes = lambda value: isinstance(value, jax_core.AxisEnv)  # its repr is an address
    return [repr(value.axis_sizes if is_axes(value) else value) for value in config.trace_context()]
