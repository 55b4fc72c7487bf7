"""One view of everything mutable in a model: NNX objects, lists, dicts, sets and plain objects."""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import sys
import types
from collections.abc import Callable
from operator import is_
from typing import Any, Literal, TypeVar

from tracedispatch._jax import nnx
from tracedispatch._jax.source import is_library_file

Kind = Literal["variable", "node", "dict", "list", "set", "object"]
Contents = dict[Any, Any]
T = TypeVar("T")
_BUILT_IN = (collections.OrderedDict, dict, list, tuple, set, frozenset, collections.deque)
HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def per_class(fn: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=4096)(fn)


@per_class
def kind(cls: type) -> Kind | None:
    """What sort of holder a class makes. None if it is immutable, or if its insides are not ours to read."""
    if found := nnx.kind(cls):
        return "variable" if found == "variable" else "node"
    if issubclass(cls, (dict, list, set)):
        return "dict" if issubclass(cls, dict) else "list" if issubclass(cls, list) else "set"
    if cls in (types.SimpleNamespace, argparse.Namespace):
        return "object"
    return "object" if cls.__new__ is object.__new__ and not is_library_class(cls) else None  # type: ignore


@per_class
def is_plain_class(cls: type) -> bool:
    """Whether all that an instance holds is in its attributes and items, and none of it is hidden in C."""
    is_python = lambda base: not isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    return all(base is object or base in _BUILT_IN or is_python(base) for base in cls.__mro__)


def is_stray(cls: type) -> bool:
    """Whether the user made a class that names one of Python's modules, as by `make_dataclass` or `exec`."""
    is_made = bool(cls.__flags__ & HEAP_TYPE) and not cls.__flags__ & _IMMUTABLE_TYPE
    home = cls.__module__
    return is_made and home in ("builtins", "types", "abc") and not hasattr(sys.modules[home], cls.__name__)


def is_library_class(cls: type) -> bool:
    if is_stray(cls):
        return False
    filename = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return (
        is_library_file(filename) if filename else cls.__module__.partition(".")[0] in sys.stdlib_module_names
    )


@per_class
def slots(cls: type) -> dict[str, Any]:
    found = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: slot for name, slot in found if isinstance(slot, types.MemberDescriptorType)}


def attributes(obj: Any) -> Contents:
    found = dict(getattr(obj, "__dict__", {}))
    for name, slot in slots(type(obj)).items():
        if name != "__dict__":
            with contextlib.suppress(AttributeError):
                found[name] = slot.__get__(obj)
    return found


def contents(holder: Any) -> Contents:
    """A copy of what a holder holds, by attribute, key or index."""
    match kind(type(holder)):
        case "variable" | "node":
            return nnx.contents(holder)
        case "dict":
            return dict(holder)
        case "list":
            return dict(enumerate(holder))
        case "set":
            return dict.fromkeys(holder)
    return attributes(holder)


def assign(holder: Any, items: Contents) -> None:
    """Make `items` all that a holder holds."""
    match kind(type(holder)):
        case "variable" | "node":
            nnx.assign(holder, items)
        case "dict" | "set":
            holder.clear()
            holder.update(items)
        case "list":
            holder[:] = items.values()
        case _:
            for name in attributes(holder).keys() - items.keys():
                object.__delattr__(holder, name)
            for name, value in items.items():
                set_attribute(holder, name, value)


def set_attribute(obj: Any, name: str, value: Any) -> None:
    """Without running any code of its class."""
    if slot := slots(type(obj)).get(name):
        slot.__set__(obj, value)
    else:
        vars(obj)[name] = value


@per_class
def _built_in_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if base in _BUILT_IN)


def members(container: Any) -> list[Any]:
    """A dict's keys, or another container's items. No code of a subclass runs, here or below."""
    return [*_built_in_base(type(container)).__iter__(container)]


def held(container: Any) -> list[Any]:
    """A dict's values, or another container's items."""
    return [*dict.values(container)] if isinstance(container, dict) else members(container)


def refill(container: Any, items: Any) -> None:
    """Make `items` all that a dict, a list, a set or a deque holds."""
    base = _built_in_base(type(container))
    base.clear(container)
    if isinstance(container, dict):
        for key, value in items.items():
            base.__setitem__(container, key, value)
    else:
        (base.update if isinstance(container, set) else base.extend)(container, items)


def restorer(holder: Any) -> Callable[[], None]:
    """A function that puts a holder back as it is now."""
    if nnx.is_object(holder):
        return nnx.restorer(holder)
    before = contents(holder)

    def restore() -> None:
        now = contents(holder)
        if list(now) != list(before) or not all(map(is_, now.values(), before.values())):
            assign(holder, before)

    return restore


def blank(cls: Any) -> Any:
    return nnx.blank(cls) if nnx.kind(cls) else cls.__new__(cls)


def step(cls: type, key: Any) -> str:
    """How code gets from a holder of this class to one of its items, for messages."""
    if key == nnx.VALUE:
        return ""
    if kind(cls) in ("dict", "list"):
        return f"[{key!r}]"
    return f"[{key}]" if str(key).isdigit() else f".{key}"
