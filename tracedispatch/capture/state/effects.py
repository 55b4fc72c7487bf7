"""Observing one run of a function: what it writes, and which of its hazards it comes to."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import random
import threading
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracedispatch._jax import nnx
from tracedispatch.capture.state import holders, sources
from tracedispatch.capture.state.booleans import stopping_at_arithmetic
from tracedispatch.capture.state.captures import BUFFERS
from tracedispatch.capture.state.guards import Guards, raw
from tracedispatch.capture.state.history import History
from tracedispatch.capture.state.lines import Lines, watching_lines
from tracedispatch.capture.state.provenance import Hazard
from tracedispatch.capture.state.sources import MISSING, Source, site_text

_COLLECTIONS = (list, set, collections.deque)


class Write(NamedTuple):
    name: str
    line: str
    holder: Any
    value: Any
    """What is now held there."""
    undo: Callable[[], Any]
    is_users: bool = True
    """False for what a library keeps in its own objects."""

    @property
    def version(self) -> Any:
        """Differs after another write to the same place."""
        return [*map(id, self.value)] if type(self.value) is list else id(self.value)

    def __str__(self) -> str:
        return f"it changes {self.name} ({self.line})"


class Met(NamedTuple):
    """A hazard that the function came to."""

    hazard: Hazard
    name: str
    line: str
    value: Any
    undo: Callable[[], Any] | None

    def __str__(self) -> str:
        return f"{self.name} {self.hazard.value} ({self.line})"


def _same(first: Collection[Any], second: Collection[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _differing(before: dict[Any, Any], now: dict[Any, Any]) -> list[Any]:
    if _same(before, now) and _same(before.values(), now.values()):
        return []
    keys = [key for key in before | now if before.get(key, MISSING) is not now.get(key, MISSING)]
    return keys or list(now)[-1:] * (list(before) != list(now))


class Watched:
    """One holder, as it was before the run."""

    def __init__(self, holder: Any, name: str, source: Source | None = None) -> None:
        self.holder, self.name, self._source = holder, name, source
        self._entries = dict(dict.items(holder)) if isinstance(holder, dict) else None
        self._items = holders.members(holder) if isinstance(holder, _COLLECTIONS) else None
        self._attributes = holders.attributes(holder) if _has_attributes(holder) else None

    def reorder(self, keys: Any) -> None:
        """Take a dict to have had its keys in this order."""
        if type(self.holder) is dict and self._entries is not None:
            self._entries = {
                key: self._entries[key] for key in (*keys, *self._entries) if key in self._entries
            }

    def writes(self, line: str = "unknown line") -> Iterator[Write]:
        holder, source = self.holder, self._source

        def write(name: str, key: Any, value: Any, undo: Callable[[], Any]) -> Write:
            children = (each for each in (source.children.values() if source else ()) if each.key == key)
            where = next(children, source)
            is_users = where is None or bool(where.stores or where.loads) or _is_the_users(where)
            return Write(name, where.line if where else line, holder, value, undo, is_users)

        if self._entries is not None:
            undo = functools.partial(holders.refill, holder, self._entries)
            for key in _differing(self._entries, dict(dict.items(holder))):
                yield write(f"{self.name}[{key!r:.40}]", key, dict.get(holder, key), undo)
        if self._items is not None and not _same(self._items, now := holders.members(holder)):
            known = set(map(id, self._items))
            new = [item for item in now if id(item) not in known]
            yield write(self.name, MISSING, new, functools.partial(holders.refill, holder, self._items))
        if self._attributes is not None:
            attributes = holders.attributes(holder)
            for name in _differing(self._attributes, attributes):
                undo = functools.partial(_put_attribute, holder, name, self._attributes.get(name, MISSING))
                yield write(f"{self.name}.{name}", name, attributes.get(name), undo)


def _has_own(source: Source) -> bool:
    return any(child.stores and child.access is sources.ATTRIBUTE for child in source.children.values())


def _has_attributes(obj: Any) -> bool:
    return type(obj) not in (dict, list, tuple, set, frozenset, types.MethodType) and not isinstance(
        obj, type
    )


def _put_attribute(obj: Any, name: str, value: Any) -> None:
    object.__delattr__(obj, name) if value is MISSING else holders.set_attribute(obj, name, value)


def _is_the_users(source: Source | None) -> bool:
    """Whether a holder is not a library's object, nor held by one."""
    while source is not None and not (source.loads or source.stores):
        if source.is_others:
            return False
        source = source.parent
    return source is None or not source.is_others


class _Thread(threading.local):
    def __init__(self) -> None:
        self.observations: list[Observation] = []


_thread = _Thread()


def current_observation() -> Observation | None:
    return _thread.observations[-1] if _thread.observations else None


class Observation(Lines):
    """Made just before the run, from the sources' `values`. The holders in `ignored` are NNX state."""

    def __init__(self, guards: Guards, values: Sequence[Any], ignored: Collection[int]) -> None:
        super().__init__()
        self.guards, self.values = guards, values
        self.demand: str | None = None
        """Why a `td.jit` function that was called in the run has to run on every call."""
        self.progress: Callable[[], tuple[int, int, int]] = lambda: (0, 0, 0)
        """The numbers so far of operators, of values that have left for Python, and of guards."""
        self.verdict: str | None = None
        """Why Python has to run on every call like this one."""
        self.written: Collection[str] = ()
        """The names of what was changed by the end."""
        self.unshared: list[Any] = []
        """The keys of a result, if it is a dict, whose values a plan could not make again."""
        self._holders: list[Watched] = []
        self._places: list[Source] = []
        self._buffers: list[tuple[Source, bytes]] = []
        self._caches: list[tuple[Source, Any]] = []
        self._generators = {each.index: _rewinder(values[each.index]) for each in guards.hazards}
        for source in guards.sources:
            value, parent = values[source.index], source.parent
            if source.access in (sources.CELL, sources.CLASS_ATTRIBUTE) or (parent and parent.is_namespace):
                self._places.append(source)
            if source.first is not source or id(value) in ignored or source.is_nnx:
                continue
            if isinstance(value, BUFFERS):
                if source.index in guards.contents or source.stores:
                    self._buffers.append((source, guards.contents.get(source.index) or bytes(raw(value))))
            elif (
                (source.is_transparent or source.is_open or _has_own(source))
                and not isinstance(value, type)
                and not nnx.is_object(value)
            ):
                self._holders.append(Watched(value, source.name, source))
            elif hasattr(type(value), "cache_info"):
                self._caches.append((source, value.cache_info().misses))

    @contextlib.contextmanager
    def active(self, of_bools: History | None = None) -> Iterator[None]:
        """Given the history `of_bools`, a run that computes with a bool is stopped there."""
        codes = [code for uses in self.guards.uses for code in uses.codes] if of_bools else []
        _thread.observations.append(self)
        try:
            with watching_lines(self.guards.watched_code, self), stopping_at_arithmetic(codes, of_bools):
                yield
        finally:
            _thread.observations.pop()

    def writes(self) -> list[Write]:
        values = self.values
        found = [write for watched in self._holders for write in watched.writes()]
        for source in self._places:
            assert source.parent and source.access and source.access.put
            holder, before = values[source.parent.index], values[source.index]
            if (now := source.access.get(holder, source.key)) is not before:
                undo = functools.partial(source.access.put, holder, source.key, before)
                is_users = bool(source.stores)
                found.append(
                    Write(source.name, source.line, None, now, undo if is_users else tuple, is_users)
                )
        for source, saved in self._buffers:
            buffer = values[source.index]
            if len(now := raw(buffer)) != len(saved) or not saved.startswith(now):
                found.append(
                    Write(source.name, source.line, buffer, None, functools.partial(_restore, buffer, saved))
                )
        return found

    def reached(self, *, by_stores: bool) -> list[Source]:
        """The sources that a plan from this run depends on. A derivative rule may run later, unobserved."""
        return self.guards.reached(None if self.guards.has_rules else self.ran, by_stores=by_stores)

    def filled_caches(self) -> list[Any]:
        """The `functools.lru_cache` functions that have stored a result."""
        caches = ((self.values[source.index], misses) for source, misses in self._caches)
        return [cache for cache, misses in caches if cache.cache_info().misses != misses]

    def hazards(self) -> list[Met]:
        if not self.guards.hazards:
            return []
        reached = set(self.guards.reached(self.ran, by_stores=True))
        met = (source for source in self.guards.hazards if source in reached)
        return [
            Met(
                each.hazard,
                each.name,
                self._line(each),
                self.values[each.index],
                self._generators[each.index],
            )
            for each in met
            if each.hazard
        ]

    def _line(self, source: Source) -> str:
        sites = source.loads & (self.ran or set())
        return site_text(min(sites)) if sites else source.line


def _restore(buffer: Any, saved: bytes) -> None:
    if isinstance(buffer, np.ndarray):
        order: Any = "F" if buffer.flags.f_contiguous and not buffer.flags.c_contiguous else "C"
        buffer[...] = np.frombuffer(saved, buffer.dtype).reshape(buffer.shape, order=order)
    else:
        buffer[:] = type(buffer)(*getattr(buffer, "typecode", ""), saved)


def may_be_irreversible(guards: Guards, values: Sequence[Any]) -> bool:
    """Whether the function has a hazard that cannot be undone."""
    return any(_rewinder(values[source.index]) is None for source in guards.hazards)


def _rewinder(value: Any) -> Callable[[], Any] | None:
    """For a generator of random numbers, a function that puts it back as it is now."""
    if isinstance(value, np.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return functools.partial(value.set_state, value.get_state(legacy=False))
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return functools.partial(value.setstate, value.getstate())
    return None
