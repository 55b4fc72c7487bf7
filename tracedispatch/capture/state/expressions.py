"""The expressions that bytecode computes, and their values in a running frame, found without running code."""

from __future__ import annotations

import collections
import sys
import types
from typing import Any, Literal, NamedTuple

UNKNOWN: Any = object()
_SLOTS = (types.MemberDescriptorType, type(vars(collections.namedtuple("Pair", "first"))["first"]))


class Constant(NamedTuple):
    value: Any


class Name(NamedTuple):
    kind: Literal["global", "cell", "local", "module"]
    name: str
    line: int
    holds_on_line: bool
    """Whether it has the same value when its line starts."""
    holds_throughout: bool
    """Whether the function never assigns to it."""


class Part(NamedTuple):
    """An attribute, an item, or the result of `.get`."""

    of: Any
    kind: Literal[".", "[]", "get"]
    key: Any
    """An attribute's name, a constant, or the operation "key" on any other expression."""
    line: int


class Call(NamedTuple):
    fn: Any


class Operation(NamedTuple):
    symbol: str
    operands: tuple[Any, ...]


Expression = Constant | Name | Part | Call | Operation | None


def value_of(expression: Expression, frame: types.FrameType | None, *, on_entry: bool = False) -> Any:
    """When its line starts, or else `on_entry` to the function. `UNKNOWN` if only running code could tell."""
    inner = lambda each: value_of(each, frame, on_entry=on_entry)
    match expression:
        case Constant(value):
            return value
        case Name(kind, name, _, on_line, throughout) if frame and (throughout if on_entry else on_line):
            if kind == "module":
                return sys.modules.get(name, UNKNOWN)
            if kind == "global":
                return frame.f_globals.get(name, frame.f_builtins.get(name, UNKNOWN))
            return frame.f_locals.get(name, UNKNOWN)
        case Operation("key", (key,)):
            return inner(key)
        case Part(of, kind, key, _) if (holder := inner(of)) is not UNKNOWN:
            return _attribute(holder, key) if kind == "." else _item(holder, inner(key))
    return UNKNOWN


def is_unbound(expression: Expression, frame: types.FrameType) -> bool:
    """Whether it needs a local that has no value yet, so that its line must start again first."""
    while type(expression) is Part:
        expression = expression.of
    is_local = type(expression) is Name and expression.kind == "local" and expression.holds_on_line
    return is_local and expression.name not in frame.f_locals  # type: ignore[union-attr]


def class_member(cls: type, name: str, default: Any = None) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), default)


def _attribute(obj: Any, name: str) -> Any:
    member = class_member(type(obj), name, UNKNOWN)
    try:
        if type(member) in _SLOTS:
            return member.__get__(obj)
        own = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        own = {}
    if name in own and not hasattr(type(member), "__set__"):
        return UNKNOWN if type(own[name]) in (property, classmethod, staticmethod) else own[name]
    return UNKNOWN if hasattr(type(member), "__get__") else member


def _item(container: Any, key: Any) -> Any:
    if type(container) is dict and type(key) in (str, int):
        return container.get(key, UNKNOWN)
    is_index = type(container) in (list, tuple) and type(key) is int
    return container[key] if is_index and -len(container) <= key < len(container) else UNKNOWN
