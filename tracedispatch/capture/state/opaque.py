"""Following what bytecode does not show: calls of code that is not read, and reflection."""

from __future__ import annotations

import collections
import dataclasses
import os
import sys
from typing import Any

from tracedispatch.capture.state import sources, trust
from tracedispatch.capture.state.coverage import DATACLASSES, EVERYTHING, Own
from tracedispatch.capture.state.expressions import UNKNOWN
from tracedispatch.capture.state.reach import Follow, Reach, Task, is_proxy
from tracedispatch.capture.state.sources import Site, Source
from tracedispatch.capture.state.trust import Hazard


class Opaque(Reach):
    def __init__(self) -> None:
        super().__init__()
        self.suspects: dict[str, dict[int, type]] = collections.defaultdict(dict)
        """For a name that a line takes of a local, the opaque objects that have escaped with such a method.

        Only a look at the local tells `tokenizer.encode` from `embedder.encode`.
        """
        self._reflected: dict[Any, bool] = {}
        self._reflectable: list[tuple[Any, list[str], Follow]] = []
        self._questions: dict[str, list[Any]] = collections.defaultdict(list)
        self._answerers: dict[str, list[Source]] = collections.defaultdict(list)

    def _is_read(self, cls: type) -> bool:
        return trust.trust(cls) == "read"

    def _called(self, source: Source, fn: Any, task: Task) -> None:
        """For what is called, and is not read."""
        self._meet(trust.hazard_of_calling(fn), source, task)
        name = getattr(fn, "__name__", None)
        if name in trust.REFLECTING and source.key != name:  # by another name, so no line has looked closer
            self._reflect(EVERYTHING, task.ahead)
        elif fn is os.getenv:
            self._fixed(os.environ, "os.environ", task.whole)
        elif trust.listed_name(fn) == "logging.getLogger":
            self._offer_methods(source, sys.modules["logging"].Logger)

    def _offer_methods(self, source: Source, cls: type) -> None:
        def follow(task: Task) -> None:
            name = task.path[0][1]
            if task.ahead or task.site is None or trust.is_query(cls, name):
                self._method(source, cls, task)
            else:
                self.suspects[name][source.index] = cls
                self._loosen(task.rest)

        names = {name for base in cls.__mro__[:-1] if not self._is_read(base) for name in vars(base)}
        names |= {"level"} if trust.listed_name(cls) == "logging.Logger" else set()
        self._offer(sorted(name for name in names if name[0] != "_"), follow)

    def look_at_receiver(self, name: str, receiver: Any, site: Site) -> None:
        """A line is about to take this attribute of `receiver`, which may be `UNKNOWN`."""
        for index, cls in self.suspects[name].items():
            if (
                receiver is UNKNOWN
                or receiver is cls
                or issubclass(type(receiver), cls)
                or is_proxy(receiver)
            ):
                self._method(self.sources[index], cls, Task(site=site).named(name))

    def _method(self, source: Source, cls: type, task: Task) -> None:
        """Of an opaque class."""
        name, obj = task.path[0][1], self.values[source.index]
        self._loosen(task.rest)
        if not isinstance(obj, cls) or not trust.is_query(cls, name):
            is_stream = trust.hazard_of_handing_on(obj) in (Hazard.DRAWS, Hazard.ADVANCES)
            hazard = trust.hazard_of_handing_on(obj) if is_stream else trust.hazard_of_method(cls, name)
            self._meet(
                hazard,
                source,
                task,
                None if is_stream or source.name.endswith(name) else f"{source.name}.{name}",
            )
        elif self._once("answers", source.index, name):
            self._answerers[name].append(source)
            for args in self._questions[name]:
                self._answer(source, name, args)

    def _ask(self, name: str, args: tuple[Any, ...] | None) -> None:
        if self._once("asked", name, args):
            self._questions[name].append(args)
            for source in self._answerers[name]:
                self._answer(source, name, args)

    def _answer(self, source: Source, name: str, args: tuple[Any, ...] | None) -> None:
        if args is None:
            self._meet(Hazard.READS, source, Task(), f"{source.name}.{name}")
        else:
            shown = f"{source.name}.{name}({', '.join(map(repr, args))})"
            self._child(source, sources.ASKED, (name, *args), shown, Task(site=self._site))

    def _offer_to_reflection(self, owner: Any, names: list[str], follow: Follow) -> None:
        self._reflectable.append((owner, names, follow))
        for what, ahead in list(self._reflected.items()):
            self._reflect_on(what, ahead, owner, names, follow)

    def _reflect(self, what: Any, ahead: bool) -> None:
        if type(what) is str and what not in (EVERYTHING, DATACLASSES):
            self._note_store(what)
            self._loosen(Task(ahead=ahead).named(what))
        elif self._once("reflected", what, ahead):
            self._reflected[what] = ahead
            for each in list(self._reflectable):
                self._reflect_on(what, ahead, *each)

    def _reflect_on(self, what: Any, ahead: bool, owner: Any, names: list[str], follow: Follow) -> None:
        home = owner.cls if type(owner) is Own else owner
        if what is EVERYTHING:
            is_meant = isinstance(home, type) or trust.trust_in_module(home) == "read"
        elif what is DATACLASSES:
            is_meant = type(owner) is Own and dataclasses.is_dataclass(home)
        else:
            is_meant = owner == what or (
                isinstance(what, type) and any(home is base for base in what.__mro__)
            )
        if is_meant:
            for name in names:
                self._note_store(name)
                follow(Task(ahead=ahead).named(name))
