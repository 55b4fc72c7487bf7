"""Replacing values wherever some objects hold them, such as the tracers that a function has left behind."""

from __future__ import annotations

import collections
import functools
import gc
import operator
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from tracedispatch._jax import nnx
from tracedispatch.capture.state import holders
from tracedispatch.capture.state.sources import Source, cell_value
from tracedispatch.capture.state.trust import FOUNDATION, package_of
from tracedispatch.capture.state.values import SCALARS, is_array

_ENDS = (*weakref.ProxyTypes, type, types.ModuleType, types.CodeType, types.FrameType)


class Replacer:
    """Puts `convert(value)` in place of each value. Holders change in place, and tuples are rebuilt."""

    def __init__(self, convert: Callable[[Any], Any], skipped: Iterable[Any] = ()) -> None:
        self._convert = convert
        self._pending: list[Any] = []
        self.met = {id(holder): holder for holder in skipped}
        """The holders, by identity."""

    def __call__(self, root: Any) -> Any:
        new = self._replaced(root)
        while self._pending:
            self._edit(self._pending.pop())
        return new

    def _replaced(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return value
        value = self._convert(value)
        if type(value) in SCALARS or issubclass(type(value), _ENDS) or is_array(value):
            return value
        if isinstance(value, (tuple, frozenset)):
            new = self._all(holders.members(value))
            base: Any = tuple if isinstance(value, tuple) else frozenset
            return value if new is None else base.__new__(type(value), new)
        if id(value) not in self.met:
            self.met[id(value)] = value
            self._pending.append(value)
        return value

    def _all(self, items: Iterable[Any]) -> list[Any] | None:
        """None if no item is replaced."""
        old = list(items)
        if SCALARS.issuperset(map(type, old)):
            return None
        new = [*map(self._replaced, old)]
        return None if all(map(operator.is_, new, old)) else new

    def _edit(self, holder: Any) -> None:
        if nnx.is_object(holder):
            items = nnx.contents(holder)
            if new := self._all(items.values()):
                nnx.assign(holder, dict(zip(items, new)))
            return
        if isinstance(holder, (dict, list, set, collections.deque)):
            self._edit_container(holder)
        elif isinstance(holder, types.FunctionType):
            for cell in holder.__closure__ or ():
                self._replaced(cell)
            if new := self._all([holder.__defaults__, holder.__kwdefaults__]):
                holder.__defaults__ = new[0]
        elif isinstance(holder, types.CellType):
            if new := self._all([cell_value(holder)]):
                holder.cell_contents = new[0]
        elif isinstance(holder, functools.partial):
            if new := self._all([holder.func, holder.args, holder.keywords]):
                holder.__setstate__((*new, vars(holder)))  # type: ignore[attr-defined]
        elif _is_foundations(type(holder)):
            self._replaced(getattr(holder, "__dict__", {}).get("__wrapped__"))
            return
        elif type(holder).__new__ is not object.__new__ and not isinstance(holder, types.SimpleNamespace):
            self._all(gc.get_referents(holder))  # what is built in cannot be edited, but what it holds can
        attributes = holders.attributes(holder)
        for (name, old), value in zip(attributes.items(), self._all(attributes.values()) or ()):
            if value is not old:
                holders.set_attribute(holder, name, value)

    def _edit_container(self, holder: Any) -> None:
        if isinstance(holder, dict):
            keys = list(dict.keys(holder))
            for key, value in zip(keys, self._all(dict.values(holder)) or ()):
                dict.__setitem__(holder, key, value)
            if new := self._all(keys):  # such as a number among the arguments
                holders.refill(holder, dict(zip(new, dict.values(holder))))
        elif new := self._all(holders.members(holder)):
            holders.refill(holder, new)


def _is_foundations(cls: type) -> bool:
    """JAX's objects and ours hold no user's arrays, unless they are pytrees, as LoRA and int8 weights are."""
    return package_of(cls) in FOUNDATION and not holders.kind(cls) and not jax.tree_util.is_tree_node(cls)


def holds(root: Any, is_sought: Callable[[Any], bool], *, skipped: Iterable[Any] = ()) -> bool:
    """Whether there is such a value in `root`, other than by way of the `skipped` holders."""
    found: list[Any] = []

    def note(value: Any) -> Any:
        found.extend([None] * is_sought(value))
        return value

    Replacer(note, skipped)(root)
    return bool(found)


def replace_in_sources(found: Sequence[Source], values: Sequence[Any], replace: Replacer) -> None:
    """In all that the sources hold now. `values` are what they held."""
    for source in found:
        if source.parent is not None and source.access is not None and source.access.put is not None:
            holder = values[source.parent.index]
            old = source.access.get(holder, source.key)
            if (new := replace(old)) is not old:
                source.access.put(holder, source.key, new)
        if not source.is_namespace and type(values[source.index]) is not types.FunctionType:
            replace(values[source.index])
