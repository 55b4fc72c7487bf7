"""Sources: the places outside a function from which it gets values, each a step from another."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from tracedispatch._jax.source import shown_name
from tracedispatch.capture.state import holders
from tracedispatch.capture.state.values import MISSING

Site = tuple[str, str, int]
"""A file, a function in it, and a line."""


class Access(NamedTuple):
    """One kind of step. `put` changes the holder in place, or returns a changed copy of an immutable one."""

    get: Callable[[Any, Any], Any]
    put: Callable[[Any, Any, Any], Any] | None = None


def _entry(mapping: Any, key: Any) -> Any:
    return dict.get(mapping, key, MISSING)


def _put_entry(mapping: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        del mapping[key]
    else:
        dict.__setitem__(mapping, key, value)


def _item(sequence: Any, index: int) -> Any:
    items = tuple if isinstance(sequence, tuple) else list if isinstance(sequence, list) else type(sequence)
    try:
        return items.__getitem__(sequence, index)
    except IndexError:
        return MISSING


def _put_item(sequence: Any, index: int, value: Any) -> Any:
    if not isinstance(sequence, tuple):
        return (list if isinstance(sequence, list) else type(sequence)).__setitem__(sequence, index, value)
    items = list(sequence)
    items[index] = value
    return tuple.__new__(type(sequence), items)


def _own_attribute(obj: Any, name: str) -> Any:
    return obj.__dict__.get(name, MISSING)


def _slot(obj: Any, name: str) -> Any:
    try:
        return object.__getattribute__(obj, name)
    except AttributeError:
        return MISSING


def _put_slot(obj: Any, name: str, value: Any) -> None:
    object.__delattr__(obj, name) if value is MISSING else object.__setattr__(obj, name, value)


def _put_class_attribute(cls: type, name: str, value: Any) -> None:
    type.__delattr__(cls, name) if value is MISSING else type.__setattr__(cls, name, value)


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def put_in_cell(cell: types.CellType, value: Any) -> None:
    if value is MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _computed(obj: Any, name: str) -> Any:
    try:
        return getattr(obj, name)
    except AttributeError:
        return MISSING
    except Exception as error:
        return _failure(error)


def _answer(obj: Any, question: tuple[Any, ...]) -> Any:
    try:
        return getattr(obj, question[0])(*question[1:])
    except Exception as error:
        return _failure(error)


def _failure(error: Exception) -> str:
    """What is guarded in place of a value. The function may catch one error and not another."""
    return f"<raises {error!r}>"


ENTRY = Access(_entry, _put_entry)
CACHED = Access(_entry)
"""An entry in the table of a `functools.lru_cache`."""
ITEM = Access(_item, _put_item)
ATTRIBUTE = Access(_own_attribute, lambda obj, name, value: _put_entry(vars(obj), name, value))
SLOT = Access(_slot, _put_slot)
CLASS_ATTRIBUTE = Access(_own_attribute, _put_class_attribute)
CELL = Access(
    lambda fn, index: cell_value(fn.__closure__[index]),
    lambda fn, index, value: put_in_cell(fn.__closure__[index], value),
)
FIELD = Access(getattr)
"""A read-only part of a built-in object, such as a method's `__self__`."""
COMPUTED = Access(_computed)
"""An attribute that other people's code works out."""
APPLIED = Access(lambda obj, fn: fn(obj))
ASKED = Access(_answer)
"""What a method gives. The key is its name and then its arguments."""
ROOT = Access(operator.getitem)


def attribute_access(obj: Any, name: str) -> Access:
    return SLOT if name in holders.slots(type(obj)) or not hasattr(obj, "__dict__") else ATTRIBUTE


class Source:
    """A place, with what the function does there. Its value is at `index` in a list of all values."""

    def __init__(self, index: int, parent: Source | None, access: Access | None, key: Any, name: str) -> None:
        """With no parent, it is a root of the call. With no access either, it is a fixed object."""
        self.index, self.parent, self.access, self.key, self.name = index, parent, access, key, name
        self.children: dict[tuple[Access, Any], Source] = {}
        self.first: Source = self
        """The first source that had this very object, which alone has its children."""
        self.loads: set[Site] = set()
        self.stores: set[Site] = set()
        self.is_read = False
        """Whether its value may matter. It does not if it is only counted up or appended to."""
        self.is_whole = False
        """Whether its size and keys may matter, or an array's contents."""
        self.is_open = False
        """Whether it has escaped, so that an attribute that it lacks may be asked for."""
        self.is_transparent = False
        """Whether its children say all about it, so that another like it would do."""
        self.is_nnx = False
        self.is_namespace = False
        """Whether it is a module's globals."""
        self.is_others = False
        """Whether it is an object that trusted code looks after."""

    @functools.cached_property
    def path(self) -> Hashable:
        """The same for this place in every search."""
        return self.parent and self.parent.path, id(self.access), self.key

    @property
    def line(self) -> str:
        """A line that writes it, or else one that leads to it."""
        source: Source | None = self
        while source is not None:
            if sites := source.stores or source.loads:
                return site_text(min(sites))
            source = source.parent
        return "unknown line"


def site_text(site: Site) -> str:
    return f"{shown_name(site[0])}:{site[2]}"
