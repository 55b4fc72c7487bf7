"""Making it cheap to run a function's Python on every call: its pure stretches are compiled as regions.

The function itself runs on real values. Each region is a `td.jit` function of the locals and the state that
it reads. One that turns out to need Python shows which statements do, and those become graph breaks.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tracedispatch._jax import core
from tracedispatch._jax.source import shown_name
from tracedispatch._util.lru import LRU
from tracedispatch.capture import copying, graph_breaks
from tracedispatch.capture.control_flow.host_values import HostValue, is_host_value
from tracedispatch.capture.control_flow.segments import LARGE
from tracedispatch.capture.graph_breaks import Definition, Span, Statement
from tracedispatch.capture.options import Arguments, Options
from tracedispatch.capture.state.observation import Observation, current_observation
from tracedispatch.capture.state.sources import Source, cell_value, put_in_cell
from tracedispatch.capture.state.trust import is_installed, package_of, trust
from tracedispatch.capture.state.values import MISSING

_FEWEST_OPERATORS = 3
_MAX_FUNCTIONS = 256


class _Mark(NamedTuple):
    """How far a region's run had come, before one of its statements or at its end."""

    observation: Observation | None
    progress: tuple[int, int, int]
    hazards: int
    writes: dict[str, Any]
    numbers: frozenset[str]
    """The locals that hold Python or NumPy values."""


class _Trail(NamedTuple):
    body: types.FunctionType
    outer: Observation | None
    marks: list[_Mark]


class _Thread(threading.local):
    trail: _Trail | None = None


_thread = _Thread()


def _cells(body: Any) -> dict[str, types.CellType]:
    return dict(zip(body.__code__.co_freevars, body.__closure__))


def _mark(number: int) -> None:
    if (trail := _thread.trail) is None:
        return
    observation = current_observation()
    if observation is None or observation is trail.outer:
        trail.marks[:] = [_Mark(None, (0, 0, 0), 0, {}, frozenset())]
        return
    if trail.marks and trail.marks[-1].observation is not observation:
        trail.marks.clear()
    held = ((name, cell_value(cell)) for name, cell in _cells(trail.body).items())
    numbers = frozenset(name for name, value in held if type(value) is HostValue or is_host_value(value))
    writes = {write.name: write.version for write in observation.writes()}
    trail.marks.append(_Mark(observation, observation.progress(), len(observation.hazards), writes, numbers))


def _outputs(span: Span, body: Any) -> dict[str, Any]:
    """Run a region, and return what it would assign."""
    cells = _cells(body)
    before = {name: cell_value(cells[name]) for each in span.statements for name in each.assigned}
    body()
    found = {name: value for name in span.outputs if (value := cell_value(cells[name])) is not MISSING}
    for name, value in before.items():
        if cell_value(cells[name]) is not value:
            put_in_cell(cells[name], value)
    return found


class Region:
    def __init__(self, span: Span, filename: str, executor: Any) -> None:
        self.span, self.executor = span, executor
        self.operators: int | None = None
        """In its latest recording."""
        first, last = span.statements[0].lines[0], span.statements[-1].lines[-1]
        self.lines = f"{shown_name(filename)}:{first}" + f"-{last}" * (last > first)

    def review(self, marks: Sequence[_Mark]) -> tuple[set[int], set[int]]:
        """From a run of its Python: the statements to break at, and those to begin another region at."""
        statements, observation = self.span.statements, marks[-1].observation
        halved = (
            (set(), {statements[len(statements) // 2].number})
            if len(statements) > 1
            else ({statements[0].number}, set())
        )
        if observation is None or len(marks) != len(statements) + 1:
            return halved
        steps = list(zip(statements, marks, marks[1:]))
        grew = lambda at: {
            each.number: after.progress[at] - before.progress[at] for each, before, after in steps
        }
        operators, escapes, guards = grew(0), grew(1), grew(2)
        written = observation.written
        lines = {
            site[2] for source in _bulky(observation) for site in _sites(source) if "<part of" in site[1]
        }

        def offends(each: Statement, before: _Mark, after: _Mark) -> bool:
            if lines.intersection(each.lines) or (guards[each.number] and not operators[each.number]):
                return True
            writes = any(before.writes.get(name) != after.writes.get(name) for name in written)
            acts = escapes[each.number] or after.hazards > before.hazards or writes
            return bool(observation.verdict and (acts or each.assigned.intersection(observation.unshared)))

        breaks = {step[0].number for step in steps if offends(*step)}
        if observation.verdict and not breaks:
            return halved
        if self.operators is None:
            pieces = itertools.groupby(steps, lambda step: step[0].number in breaks)
            breaks = breaks.union(
                *(_idle(list(piece), operators) for is_break, piece in pieces if not is_break)
            )
        self.operators = sum(operators.values())
        return breaks, set()


def _idle(piece: list[tuple[Statement, _Mark, _Mark]], operators: dict[int, int]) -> set[int]:
    """The statements at the ends of a piece that Python does better: it has no guards to compile for."""
    numbers = [each.number for each, _, _ in piece]
    busy = [index for index, number in enumerate(numbers) if operators[number]]
    if sum(map(operators.__getitem__, numbers)) < _FEWEST_OPERATORS:
        return set(numbers)
    counting = [
        index for index, (each, _, after) in enumerate(piece[: busy[0]]) if each.assigned & after.numbers
    ]
    return {*numbers[: max(counting, default=-1) + 1], *numbers[busy[-1] + 1 :]}


def _bulky(observation: Observation) -> list[Source]:
    """The NumPy arrays that would take long to guard, such as a dataset."""
    large = (each for each in observation.watched if len(getattr(each, "contents", None) or "") > LARGE)
    return [each.source for each in large if each.source]


def _sites(source: Source | None) -> list[Any]:
    return [*source.loads, *_sites(source.parent)] if source else []


class _Function:
    """The present cut of one function's code."""

    def __init__(self, definition: Definition, filename: str, owner: Regions) -> None:
        self._definition, self._filename, self._owner = definition, filename, owner
        self._breaks: set[int] = set()
        self._starts: set[int] = set()
        self._codes: dict[types.CodeType, types.CodeType] = {}
        self._lock = threading.Lock()
        self.regions: list[Region] = []
        self._rewrite()

    def _rewrite(self) -> None:
        code, spans = self._definition.rewritten(self._breaks, self._starts)
        # A region that is as it was keeps its code object, and so its plans.
        keep = lambda each: self._codes.setdefault(each, each) if isinstance(each, types.CodeType) else each
        code = code.replace(co_consts=tuple(map(keep, code.co_consts)))
        known = {region.span: region for region in self.regions}
        self.regions = [
            known.get(span) or Region(span, self._filename, self._owner.executor_for(span)) for span in spans
        ]
        hooks: dict[str, Any] = {
            graph_breaks.RUN: functools.partial(self._run, self.regions),
            graph_breaks.MARK: _mark,
            graph_breaks.ENTER: self._owner.enter,
        }
        self._version = code, {name: types.CellType(hook) for name, hook in hooks.items()}

    def _cut(self, breaks: set[int], starts: set[int]) -> None:
        if breaks or starts:
            with self._lock:
                self._breaks |= breaks
                self._starts |= starts
                self._rewrite()
            self._owner.version += 1

    def like(self, fn: Any) -> Any:
        return copying.like(fn, *self._version)

    def _run(self, regions: list[Region], body: Any, number: int) -> None:
        region, outer = regions[number], _thread.trail
        is_live = core.is_evaluating() and region in self.regions
        _thread.trail = trail = _Trail(body, current_observation(), []) if is_live else None
        try:
            if trail is None:
                body()
                return
            outputs = region.executor.run((body,), {})
        except Exception:
            if trail and trail.marks and trail.marks[-1].observation:  # it may be how the function decides
                self._cut({region.span.statements[: len(trail.marks)][-1].number}, set())
            raise
        finally:
            _thread.trail = outer
        cells = _cells(body)
        for name, value in outputs.items():
            cells[name].cell_contents = value
        if trail.marks and not core.jit_is_disabled():
            self._cut(*region.review(trail.marks))
        self._owner.operators += region.operators or 0


class Regions:
    """The regions of one `td.jit` function, and of those that it calls between them."""

    def __init__(self, name: str, options: Options, executor: Callable[[Any, Options], Any]) -> None:
        self._name, self._options, self._executor = name, options, executor
        self._functions: LRU[tuple[types.CodeType, _Function | None]] = LRU(_MAX_FUNCTIONS)
        self._package: str | None = None
        self.version = 0
        """How often a function has been cut anew."""
        self.operators = 0
        """How many have run in regions."""

    @property
    def regions(self) -> list[Region]:
        return [
            region
            for _, each in self._functions.values()
            if each
            for region in each.regions
            if region.operators
        ]

    def executor_for(self, span: Span) -> Any:
        run: Any = lambda body: _outputs(span, body)
        run.__name__ = self._name
        none = Arguments(run, "static", None, None)
        return self._executor(
            run,
            dataclasses.replace(
                self._options, static=none, donated=none, dynamic=None, side_effects="always"
            ),
        )

    def enter(self, fn: Any) -> Any:
        """What to call in the place of `fn`."""
        return copying.with_function(fn, self._enter)

    def _enter(self, fn: types.FunctionType) -> Any:
        if (known := self._functions.get(id(fn.__code__))) is None:
            known = self._functions.put(id(fn.__code__), (fn.__code__, self._cut(fn)))
        return fn if known[1] is None else known[1].like(fn)

    def _cut(self, fn: types.FunctionType) -> _Function | None:
        self._package = self._package or package_of(fn)
        is_own = package_of(fn) == self._package or not is_installed(fn.__code__.co_filename)
        definition = graph_breaks.definition_of(fn) if is_own and trust(fn) == "read" else None
        return _Function(definition, fn.__code__.co_filename, self) if definition else None
