"""Finding what a run has changed, by comparing each place with what it held before, and undoing that."""

from __future__ import annotations

import collections
import functools
import operator
import random
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from tracedispatch.capture.state import holders, sources
from tracedispatch.capture.state.sources import Source
from tracedispatch.capture.state.values import BUFFERS, MISSING, SCALARS, raw

_COLLECTIONS = (list, set, collections.deque)


class Write(NamedTuple):
    name: str
    line: str
    holder: Any
    key: Any
    value: Any
    """What is now held there."""
    undo: Callable[[], Any]
    is_users: bool = True
    """False for what a library keeps in its own objects."""

    @property
    def version(self) -> Any:
        """Differs after another write to the same place."""
        return [*map(id, self.value)] if type(self.value) in (list, tuple) else id(self.value)

    def __str__(self) -> str:
        return f"it changes {self.name} ({self.line})"


def _same(first: Collection[Any], second: Collection[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _differing(before: dict[Any, Any], now: dict[Any, Any]) -> list[Any]:
    if _same(before, now) and _same(before.values(), now.values()):
        return []
    keys = [key for key in before | now if before.get(key, MISSING) is not now.get(key, MISSING)]
    return keys or list(now)[-1:] * (list(before) != list(now))


def _is_key(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) in SCALARS and bool(first == second))


def _attributes(obj: Any) -> dict[str, Any]:
    """But for those that Python itself gives to classes and modules."""
    if not isinstance(obj, (type, types.ModuleType)):
        return holders.attributes(obj)
    items = vars(obj).items()
    return {
        name: x for name, x in items if not str(name).startswith("__") and type(x) is not types.ModuleType
    }


class Watched:
    """One holder, as it was before the run."""

    def __init__(self, holder: Any, name: str, source: Source | None = None) -> None:
        self.holder, self.name, self.source = holder, name, source
        self._entries = dict(dict.items(holder)) if isinstance(holder, dict) else None
        self._items = holders.members(holder) if isinstance(holder, _COLLECTIONS) else None
        self._attributes = _attributes(holder)
        self.contents = bytes(raw(holder)) if isinstance(holder, BUFFERS) and is_writable(holder) else None

    def reorder(self, keys: Any) -> None:
        """Take a dict to have had its keys in this order."""
        if type(self.holder) is dict and self._entries is not None:
            self._entries = {
                key: self._entries[key] for key in (*keys, *self._entries) if key in self._entries
            }

    def writes(self, line: str = "unknown line") -> Iterator[Write]:
        holder, source = self.holder, self.source

        def write(name: str, key: Any, value: Any, undo: Any, *args: Any) -> Write:
            children = (
                each for each in (source.children.values() if source else ()) if _is_key(each.key, key)
            )
            where = next(children, source)
            at = where.line if where else line
            return Write(name, at, holder, key, value, functools.partial(undo, *args), _is_the_users(where))

        if self._entries is not None:
            for key in _differing(self._entries, dict(dict.items(holder))):
                name = f"{self.name}[{key!r:.40}]" if type(key) in SCALARS else f"an item of {self.name}"
                value = dict.get(holder, key)
                yield write(
                    name,
                    key,
                    value if type(key) in SCALARS else (key, value),
                    holders.refill,
                    holder,
                    self._entries,
                )
        if self._items is not None and not _same(self._items, now := holders.members(holder)):
            known = set(map(id, self._items))
            new = [item for item in now if id(item) not in known]
            yield write(self.name, MISSING, new, holders.refill, holder, self._items)
        if (saved := self.contents) is not None and (
            len(raw(holder)) != len(saved) or not saved.startswith(raw(holder))
        ):
            yield write(self.name, MISSING, None, _restore, holder, saved)
        for name in _differing(self._attributes, attributes := _attributes(holder)):
            before = self._attributes.get(name, MISSING)
            yield write(
                f"{self.name}.{name}", name, attributes.get(name), _put_attribute, holder, name, before
            )


class WatchedPlace(NamedTuple):
    """One source, as it was before the run."""

    source: Source
    holder: Any
    before: Any

    def writes(self) -> Iterator[Write]:
        source, access = self.source, self.source.access
        assert access is not None and access.put is not None
        if (now := access.get(self.holder, source.key)) is not self.before:
            undo = functools.partial(access.put, self.holder, source.key, self.before)
            yield Write(source.name, source.line, self.holder, source.key, now, undo, _is_the_users(source))


def _put_attribute(obj: Any, name: str, value: Any) -> None:
    access = sources.CLASS_ATTRIBUTE if isinstance(obj, type) else sources.attribute_access(obj, name)
    access.put(obj, name, value)  # type: ignore[misc]


def _is_the_users(source: Source | None) -> bool:
    """Whether a holder is not a library's object, nor held by one."""
    while source is not None and not (source.loads or source.stores):
        if source.is_others:
            return False
        source = source.parent
    return source is None or not source.is_others


def is_writable(buffer: Any) -> bool:
    """Whether a buffer, or the memory that it is a view of, may change."""
    if not isinstance(buffer, np.ndarray):
        return not (
            buffer is None or type(buffer) is bytes or (type(buffer) is memoryview and buffer.readonly)
        )
    return not buffer.dtype.hasobject and (buffer.flags.writeable or is_writable(buffer.base))


def _restore(buffer: Any, saved: bytes) -> None:
    if isinstance(buffer, np.ndarray):
        order: Any = "F" if buffer.flags.f_contiguous and not buffer.flags.c_contiguous else "C"
        if buffer.flags.writeable:
            np.asarray(buffer)[...] = np.frombuffer(saved, buffer.dtype).reshape(buffer.shape, order=order)
    else:
        buffer[:] = type(buffer)(*getattr(buffer, "typecode", ""), saved)


def rewinder(value: Any) -> Callable[[], Any]:
    """For a generator of random numbers, a function that puts it back as it is now."""
    value = value.bit_generator if isinstance(value, np.random.Generator) else value
    if isinstance(value, np.random.BitGenerator):
        return functools.partial(setattr, value, "state", value.state)
    if isinstance(value, random.Random):
        return functools.partial(value.setstate, value.getstate())
    generator = value if isinstance(value, np.random.RandomState) else np.random
    return functools.partial(generator.set_state, generator.get_state(legacy=False))
