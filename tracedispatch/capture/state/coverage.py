"""The Python that some recordings have run. What a function depends on is worked out from this alone."""

from __future__ import annotations

import types
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

EVERYTHING = "*"
DATACLASSES = "*dataclasses"


class Ran(NamedTuple):
    """A line, with the globals that it ran in."""

    code: types.CodeType
    scope: dict[str, Any]
    number: int


class Found(NamedTuple):
    """A function that ran although nothing names it, as one does that is registered with JAX."""

    fn: types.FunctionType


class Setting(NamedTuple):
    """A global that a trusted library reads."""

    scope: dict[str, Any]
    name: str


class Own(NamedTuple):
    """The attributes that the instances of a class hold themselves."""

    cls: type


class Reflected(NamedTuple):
    """What `getattr`, `vars` or the like got at."""

    what: Any
    """A name, a class or a module for all its attributes, an `Own`, `DATACLASSES` or `EVERYTHING`."""


class Asked(NamedTuple):
    """A call of a method that is listed as a query."""

    name: str
    args: tuple[Any, ...] | None
    """None if they are not known."""


Entry = Ran | Found | Setting | Reflected | Asked


def key_of(entry: Entry) -> Any:
    if type(entry) is Ran:
        return id(entry.code), id(entry.scope), entry.number
    if type(entry) is Setting:
        return id(entry.scope), entry.name
    return type(entry), entry


class Coverage:
    """A set of entries that keeps their order, and only grows."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Entry] = {}

    def add(self, entry: Entry) -> bool:
        """Returns whether it is new."""
        if (key := key_of(entry)) in self._entries:
            return False
        self._entries[key] = entry
        return True

    def update(self, other: Coverage) -> None:
        self._entries.update(other._entries.copy())

    def __iter__(self) -> Iterator[Entry]:
        return iter([*self._entries.values()])

    def __len__(self) -> int:
        return len(self._entries)
