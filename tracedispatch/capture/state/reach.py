"""The sources found so far, and the paths that are still to be followed from them.

A value that code hands on, to a call, an operator or a local, has *escaped*. Bytecode cannot tell which
object a local holds, so a path that starts at one is *loose*: it is followed from every object that has
escaped and has its first attribute.
"""

from __future__ import annotations

import collections
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tracedispatch.capture.state.bytecode import Action, Step, from_first_attribute
from tracedispatch.capture.state.sources import Access, Site, Source, site_text
from tracedispatch.capture.state.trust import Hazard
from tracedispatch.capture.state.values import SCALARS, is_array, is_value


class Task(NamedTuple):
    """What is done with a value: the steps taken from it, and then an action."""

    path: tuple[Step, ...] = ()
    action: Action = "escape"
    site: Site | None = None
    ahead: bool = False
    """Whether the functions that it leads to are read in full, and not only the lines that have run."""

    @property
    def rest(self) -> Task:
        return Task(self.path[1:], *self[1:])

    @property
    def whole(self) -> Task:
        return Task(ahead=self.ahead)

    def named(self, name: str) -> Task:
        return Task(((".", name),), "escape", self.site, self.ahead)


class Met(NamedTuple):
    """A hazard that the function came to."""

    hazard: Hazard
    name: str
    line: str
    value: Any

    def __str__(self) -> str:
        return f"{self.name} {self.hazard.value.strip()} ({self.line})"


Follow = Callable[[Task], Any]
"""Takes a task whose path starts with an attribute."""


class Reach:
    def __init__(self) -> None:
        self.sources: list[Source] = []
        self.values: list[Any] = []
        self.hazards: list[Met] = []
        self.changeable: list[Source] = []
        """The objects that may get new items or attributes, in the order in which that was found."""
        self._site: Site | None = None
        self._first: dict[int, Source] = {}
        self._done: set[Any] = set()
        self._queue: collections.deque[tuple[Source, Task]] = collections.deque()
        self._loose: dict[str, dict[Any, Task]] = collections.defaultdict(dict)
        self._offered: dict[str, list[Follow]] = collections.defaultdict(list)
        self._stored: set[Any] = set()
        self._tails: dict[Any, list[Task]] = collections.defaultdict(list)

    def _once(self, *key: Any) -> bool:
        is_new = key not in self._done
        self._done.add(key)
        return is_new

    def _add(self, parent: Source | None, access: Access | None, key: Any, name: str, value: Any) -> Source:
        source = Source(len(self.sources), parent, access, key, name)
        self.sources.append(source)
        self.values.append(value)
        # An array in a tuple is replaced by way of the tuple's holder, so each way to a tuple counts.
        is_shared = type(value) in SCALARS or issubclass(type(value), (tuple, types.MethodType))
        if not is_shared and (is_proxy(value) or not (is_value(value) or is_array(value))):
            source.first = self._first.setdefault(id(value), source)
        return source

    def _child(self, parent: Source, access: Access, key: Any, name: str, task: Task | None) -> Source:
        if (source := parent.children.get((access, key))) is None:
            value = access.get(self.values[parent.index], key)
            source = parent.children[access, key] = self._add(parent, access, key, name, value)
        if task is not None:
            self._follow(source, task)
        return source

    def _fixed(self, value: Any, name: str, task: Task | None) -> Source:
        source = self._first.get(id(value))
        if source is None or source.access is not None:
            source = self._add(None, None, id(value), name, value)
        if task is not None:
            self._follow(source, task)
        return source.first

    def _namespace(self, names: dict[str, Any]) -> Source:
        source = self._first.get(id(names))
        source = source if source and source.is_namespace else self._fixed(names, "", None)
        source.is_namespace = True
        return source

    def _follow(self, source: Source, task: Task) -> None:
        if not task.path and task.action == "append":  # it is a method that an object holds as an attribute
            task = task._replace(action="escape")
        is_write = not task.path and task.action in ("store", "add", "tally")
        if task.site is not None:
            (source.stores if is_write else source.loads).add(task.site)
        # A store is guarded too. Then one that changed nothing will change nothing in a later call either.
        source.is_read |= not is_write or task.action == "store"
        if type(self.values[source.index]) not in SCALARS and (task.path or task.action != "store"):
            self._queue.append((source, task))

    def _step(self, parent: Source, access: Access, key: Any, name: str, task: Task) -> None:
        """Take a task's first step. If that place is ever stored in, it may hold any object by then."""
        rest = task.rest
        if not rest.path and rest.action == "store":
            self._note_store(key)
        elif rest.path and (key in self._stored or (task.path[0][0] != "." and not parent.is_namespace)):
            self._loosen(rest)
        elif rest.path:
            self._tails[key].append(rest)
        self._child(parent, access, key, name, rest)

    def _note_store(self, key: Any) -> None:
        self._stored.add(key)
        for task in self._tails.pop(key, ()):
            self._loosen(task)

    def _loosen(self, task: Task) -> None:
        """The value that the task starts from is not known, so it may be any that has escaped."""
        if not (path := from_first_attribute(task.path)):
            return
        key, task = (path, task.action, task.ahead), task._replace(path=path)
        if key in (known := self._loose[name := path[0][1]]):
            return
        known[key] = task
        if len(path) == 1 and task.action == "store":
            self._note_store(name)
        for follow in list(self._offered.get(name, ())):
            follow(task)
        self._loosen(task.rest)  # a new object may have this attribute, and hold an old one in it

    def _offer(self, names: Iterable[str], follow: Follow) -> None:
        """Have `follow` called for each loose path, now or later, that starts with one of these names."""
        for name in list(names):
            self._offered[name].append(follow)
            for task in list(self._loose.get(name, {}).values()):
                follow(task)

    def _meet(self, hazard: Hazard | None, source: Source, task: Task, name: str | None = None) -> None:
        if hazard is not None and self._once(hazard, source.index):
            line = site_text(site) if (site := task.site or self._site) else source.line
            self.hazards.append(Met(hazard, name or source.name, line, self.values[source.index]))


def is_proxy(value: Any) -> bool:
    """Whether it is a `weakref.proxy`, which passes `isinstance` and all else on to its object."""
    return type(value).__module__ == "weakref" and type(value).__name__.endswith("ProxyType")
