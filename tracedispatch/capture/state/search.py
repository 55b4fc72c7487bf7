"""Finding the state that a function uses without being passed it as arrays: NNX objects and plain Python.

A search starts from the function and its arguments, and is told which lines of Python have run. It follows
what those lines name, in whichever package they are, and nothing that is merely reachable.
"""

from __future__ import annotations

import collections
import functools
import importlib.util
import re
import sys
import types
from collections.abc import Iterable, Sequence
from typing import Any

from tracedispatch._jax import nnx
from tracedispatch.capture.state import sources, trust
from tracedispatch.capture.state.bytecode import Probe, lines_of, nested_code
from tracedispatch.capture.state.coverage import (
    DATACLASSES,
    EVERYTHING,
    Asked,
    Entry,
    Found,
    Own,
    Ran,
    Reflected,
    Setting,
)
from tracedispatch.capture.state.expressions import UNKNOWN, value_of
from tracedispatch.capture.state.objects import Objects
from tracedispatch.capture.state.reach import Task
from tracedispatch.capture.state.sources import Source
from tracedispatch.capture.state.trust import Hazard
from tracedispatch.capture.state.values import MISSING, SCALARS

MAX_SOURCES = 50_000
_MAX_GUESSED_FUNCTIONS = 500
_DEFINING_RULES = frozenset({"defjvp", "defjvps", "defvjp", "custom_gradient"})
_FIELD = re.compile(r"\{\w*(\[\w+\])*\.")
_BY_NAME = ("getattr", "hasattr", "setattr", "delattr", "__getattribute__", "__setattr__")


class Search(Objects):
    """Every source that the included lines lead to."""

    def __init__(
        self,
        roots: Sequence[Any],
        names: Sequence[str] = ("self",),
        fixed: Iterable[tuple[str, Any]] = (),
        *,
        narrow: bool = False,
        ahead: bool = False,
        guess: Guess | None = None,
    ) -> None:
        """`roots` may be other objects in another call, and the `fixed` ones are the same in all.

        With `ahead`, every line that can be reached is included. The NNX objects of a `guess` come first.
        """
        super().__init__(narrow=narrow)
        self.probes: set[str] = set()
        """The kinds of probe in the code that was read ahead."""
        self._entered: dict[int, types.CodeType] = {}
        self._expected: set[int] = set()
        self._on_entry: dict[int, list[Any]] = collections.defaultdict(list)
        self._closures: dict[int, list[tuple[Source, frozenset[str]]]] = collections.defaultdict(list)
        self._cell_tasks: dict[int, list[Task]] = collections.defaultdict(list)
        self._imports: dict[str, list[Task]] = collections.defaultdict(list)
        """The tasks for modules that a line is about to import."""
        self._statics = list(fixed)
        self._roots = [self._add(None, sources.ROOT, at, *each) for at, each in enumerate(zip(names, roots))]
        for source in guess.objects if guess else ():
            self._follow(self._like(source, guess), Task())  # type: ignore[arg-type]
        self._start(Task(ahead=ahead))

    def _start(self, task: Task) -> None:
        for source in self._roots:
            self._follow(source, task)
        for name, value in self._statics:
            (self._within_nnx if nnx.is_object(value) else self._static)(value, name, task)
        self.settle()

    def look_ahead(self) -> None:
        """Include every line that can be reached."""
        self._start(Task(ahead=True))

    def _like(self, other: Source, search: Search) -> Source:
        if other.access is sources.ROOT:
            return self.sources[other.index]
        if other.parent is None or other.access is None:
            source = self._fixed(search.values[other.index], other.name, None)
        else:
            source = self._child(
                self._like(other.parent, search).first, other.access, other.key, other.name, None
            )
        source.is_read, source.is_namespace = True, other.is_namespace
        source.is_transparent |= other.is_transparent
        return source

    def settle(self) -> None:
        """Follow all that is waiting."""
        for name in [name for name in self._imports if name in sys.modules]:
            for task in self._imports.pop(name):
                self._child(self._namespace(sys.modules), sources.ENTRY, name, name, task)
        while self._queue and len(self.sources) < MAX_SOURCES:
            source, task = self._queue.popleft()
            try:
                self._visit(source, task)
            except Exception:  # an object that refuses to be looked at, say
                self._meet(Hazard.UNKNOWN, source, task)
        if self._queue:
            self._queue.clear()
            self._meet(Hazard.UNKNOWN, self.sources[0], Task(), f"a search of over {MAX_SOURCES:,} objects")
        elif any(name in sys.modules for name in self._imports):
            self.settle()

    @property
    def awaits_imports(self) -> bool:
        return bool(self._imports)

    def expects(self, code: types.CodeType) -> bool:
        """Whether a function with this code has been found, or may have been made by one that has run."""
        return id(code) in self._expected

    def include(self, entry: Entry, *, ahead: bool = False) -> None:
        """It takes effect at the next `settle`."""
        match entry:
            case Ran(code, scope, number):
                self._line(code, scope, number, ahead)
            case Found(fn):
                self._fixed(fn, fn.__qualname__, Task())
            case Setting(scope, name):
                self._child(
                    self._namespace(scope), sources.ENTRY, name, f"{scope['__name__']}.{name}", Task()
                )
            case Reflected(what):
                self._reflect(what, ahead)
            case Asked(name, args):
                self._ask(name, args)

    def include_all(self, code: types.CodeType, scope: dict[str, Any], *, ahead: bool = True) -> None:
        """Every line of a function, and of those in it, whether or not they run."""
        for inner, _ in nested_code(code):
            self._line(inner, scope, inner.co_firstlineno, ahead)
            for number, line in lines_of(inner).items():
                self._line(inner, scope, number, ahead)
                self.probes.update(probe.name for probe in (*line.probes, *line.arithmetic))
                for probe in line.probes if ahead else ():
                    for entry in entries_for(probe, None):
                        self.include(entry, ahead=True)

    def _line(self, code: types.CodeType, scope: dict[str, Any], number: int, ahead: bool) -> None:
        if not self._once(id(code), id(scope), number, ahead):
            return
        self._site = site = code.co_filename, code.co_qualname, number
        if id(code) not in self._entered:
            self._entered[id(code)] = code
            self._expected.update(id(inner) for inner, _ in nested_code(code))
            for follow in self._on_entry.pop(id(code), ()):
                follow()
            if not _DEFINING_RULES.isdisjoint(code.co_names):
                self.has_rules = True
                self.include_all(code, scope)
        if (line := lines_of(code).get(number)) is None:
            return
        for use in line.uses:
            task = Task(use.path, use.action, site, ahead)
            if use.root == "any":
                self._loosen(task)
            elif use.root == "module":
                name = importlib.util.resolve_name(use.path[0][1], scope.get("__package__") or "_")
                self._imports[name].append(task.rest)
            elif use.root == "global":
                self._global(scope, task)
            else:
                self._cell_tasks[id(code)].append(task)
                for closure in self._closures[id(code)]:
                    self._cell(*closure, task)

    def _global(self, scope: dict[str, Any], task: Task) -> None:
        name = task.path[0][1]
        self._step(self._namespace(scope), sources.ENTRY, name, name, task)
        built_in = scope.get("__builtins__", {})
        built_in = built_in if type(built_in) is dict else vars(built_in)
        if name not in scope and (value := built_in.get(name, MISSING)) is not MISSING:
            is_pythons = callable(value) and getattr(value, "__module__", None) == "builtins"
            if not is_pythons or trust.hazard_of_calling(value):
                self._step(self._namespace(built_in), sources.ENTRY, name, name, task)
            self._loosen(task.rest)

    def _cell(self, source: Source, free: frozenset[str], task: Task) -> None:
        if (name := task.path[0][1]) in free:
            at = self.values[source.index].__code__.co_freevars.index(name)
            self._child(source, sources.CELL, at, name, task.rest)

    def _when_entered(self, code: types.CodeType, follow: Any) -> None:
        self._expected.add(id(code))
        follow() if id(code) in self._entered else self._on_entry[id(code)].append(follow)

    def _reads_ahead(self, fn: types.FunctionType) -> bool:
        return True

    def _function(self, source: Source, fn: types.FunctionType, task: Task) -> None:
        source.is_transparent = True
        if task.path and task.path[0][0] == ".":
            name = task.path[0][1]
            is_builtin = hasattr(types.FunctionType, name)
            self._step(
                source,
                sources.COMPUTED if is_builtin else sources.ATTRIBUTE,
                name,
                f"{source.name}.{name}",
                task,
            )
            return
        code, whole, kind = fn.__code__, task.whole, trust.trust(fn)
        defaults = functools.partial(self._defaults, source, fn, whole)
        if kind != "read":
            source.is_others = True
            self._called(source, fn, task)
        if kind != "read" or (task.ahead and not self._reads_ahead(fn)):
            for index, name in enumerate(code.co_freevars if kind != "opaque" else ()):
                self._child(source, sources.CELL, index, name, whole)
            if source.access is sources.ROOT:
                defaults()
            return
        if self._once("function", source.index):
            for inner, free in nested_code(code):
                self._closures[id(inner)].append((source, free))
                for each in self._cell_tasks[id(inner)]:
                    self._cell(source, free, each)
            self._open(source, fn)
        self._when_entered(code, defaults)
        if task.ahead:
            self.include_all(code, fn.__globals__)

    def _defaults(self, source: Source, fn: types.FunctionType, task: Task) -> None:
        for field in ("__defaults__", "__kwdefaults__"):
            if getattr(fn, field):
                self._child(source, sources.SLOT, field, f"{source.name}.defaults", task)


class Guess(Search):
    """What a function may come to, from its own code, before it has run. No result depends on it being right.

    NNX objects have to be known before a recording, which puts tracers in them. One that is missed here is
    found as the function runs, and then the recording begins again.
    """

    def __init__(
        self,
        roots: Sequence[Any],
        names: Sequence[str] = ("self",),
        fixed: Iterable[tuple[str, Any]] = (),
        *,
        narrow: bool = False,
    ) -> None:
        self._package: str | None = None
        """That of the first code that is read: the user's own, even if it is installed."""
        self._functions = 0
        self.has_callees = False
        super().__init__(roots, names, fixed, narrow=narrow, ahead=True)

    def _is_own(self, package: str, filename: str) -> bool:
        self._package = self._package or package
        return package == self._package or not trust.is_installed(filename)

    def _reads_ahead(self, fn: types.FunctionType) -> bool:
        is_own = self._is_own(trust.package_of(fn), fn.__code__.co_filename)
        self._functions += is_own
        self.has_callees |= fn is not self.values[0]
        return is_own and self._functions <= _MAX_GUESSED_FUNCTIONS

    def _is_read(self, cls: type) -> bool:
        filename = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
        self.has_callees |= super()._is_read(cls)
        return super()._is_read(cls) and self._is_own(trust.package_of(cls), filename)

    def _module(self, source: Source, module: types.ModuleType, task: Task) -> None:
        self.has_callees |= not task.path
        if task.path or self._is_own(trust.package_of(module), vars(module).get("__file__") or ""):
            super()._module(source, module, task)

    def _answer(self, source: Source, name: str, args: tuple[Any, ...] | None) -> None:
        pass


def entries_for(probe: Probe, frame: types.FrameType | None) -> list[Entry]:
    """What reflection or a query gets at. Without a `frame`, only constants are known."""
    values = [value_of(each, frame) for each in probe.operands or ()]
    if probe.kind == "query":
        receiver, *args = values or [UNKNOWN]
        if receiver is not UNKNOWN and not trust.is_query(type(receiver), probe.name):
            return []
        is_known = probe.operands is not None and SCALARS.issuperset(map(type, args))
        return [
            Asked(
                probe.name, tuple(args) if is_known and (frame is None or receiver is not UNKNOWN) else None
            )
        ]
    if probe.kind != "reflect":
        return []
    if probe.name == "format":  # as in "{0.lr}".format(config)
        names_attributes = values[0] is UNKNOWN or (type(values[0]) is str and _FIELD.search(values[0]))
        return [Reflected(EVERYTHING)] if names_attributes else []
    if probe.name in ("asdict", "astuple"):
        return [Reflected(DATACLASSES)]
    if probe.name in _BY_NAME:
        at = 0 if probe.name.startswith("__") and values and type(values[0]) is str else 1
        if len(values) > at and type(values[at]) is str:
            return [Reflected(values[at])]
    is_of_one = values and values[0] is not UNKNOWN and not probe.name.endswith(("getter", "caller"))
    if not is_of_one or (probe.name.startswith("__") and probe.name != "__dict__"):
        return [Reflected(EVERYTHING)]
    if issubclass(cls := type(values[0]), (type, types.ModuleType)):
        return [Reflected(values[0])]
    return [Reflected(Own(cls) if probe.name in ("vars", "__dict__") else cls)]
