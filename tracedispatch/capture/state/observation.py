"""Observing one run of a function: the Python that it runs, what it writes, and the hazards that it comes to.

Each line is searched just before it first runs. So whatever it can change is seen as it was, and a run can
be stopped short of an effect.
"""

from __future__ import annotations

import gc
import os
import threading
import types
from collections.abc import Callable, Collection
from types import CodeType, FrameType
from typing import Any, NoReturn, TypeVar

from tracedispatch._jax.library_settings import SETTINGS
from tracedispatch.capture.state import trust
from tracedispatch.capture.state.booleans import bools_for
from tracedispatch.capture.state.bytecode import Line, Probe, lines_of, original_of
from tracedispatch.capture.state.call import Call
from tracedispatch.capture.state.coverage import Coverage, Entry, Found, Ran, Setting
from tracedispatch.capture.state.expressions import UNKNOWN, Expression, is_unbound, value_of
from tracedispatch.capture.state.history import Bools, Retry
from tracedispatch.capture.state.loans import lock
from tracedispatch.capture.state.objects import functions_within
from tracedispatch.capture.state.reach import Met
from tracedispatch.capture.state.search import entries_for
from tracedispatch.capture.state.sources import Source, site_text
from tracedispatch.capture.state.trust import Hazard
from tracedispatch.capture.state.watching import PROBE, Watcher, watching
from tracedispatch.capture.state.writes import Watched, WatchedPlace, Write, rewinder

T = TypeVar("T")

_ELSEWHERE = tuple(
    os.sep + os.path.join(*name.split("/"))
    for name in (
        *("warnings.py", "_py_warnings.py", "logging/__init__.py", "importlib/__init__.py"),
        *(f"jax/_src/{name}.py" for name in ("monitoring", "compiler", "xla_bridge", "interpreters/pxla")),
        *("tracedispatch/capture/control_flow/segments.py", "tracedispatch/compile/program.py"),
    )
)
"""What these files call on their own is no part of the function: a handler, a listener, a compiler's rule."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.observations: list[Observation] = []


_thread = _Thread()


def current_observation() -> Observation | None:
    return _thread.observations[-1] if _thread.observations else None


def note_skipped(coverage: Coverage) -> None:
    """A `td.jit` function has been called, and has done without this Python. Its callers depend on it too."""
    for observation in _thread.observations:
        observation.include(*coverage)


class Observation(Watcher):
    """Make it while the call's state is lent to the recording."""

    def __init__(self, call: Call, *, effects_may_repeat: bool = False) -> None:
        assert call.history is not None
        self._call, self._history, self._may_repeat = call, call.history, effects_may_repeat
        self.search = call.search()
        self.coverage = Coverage()
        self.hazards: list[Met] = []
        self.before_hazard: Callable[[Met], None] = lambda met: None
        self.before_asking_type: Callable[[Any, bool], None] = lambda value, is_of_bool: None
        """Is given the operand of `type`, or of a test such as `is True`, or else `UNKNOWN`."""
        self.before_lookup: Callable[[Expression, FrameType], None] | None = None
        """Is given the key of a subscript, or the left side of `in`."""
        self.on_late_object: Callable[[Any, str], None] = lambda obj, name: None
        """Is given an NNX object that was not lent to the recording, if the run cannot begin again."""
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
        self.watched: list[Watched | WatchedPlace] = []
        self._lent = set(map(id, call.objects()))
        self._watches_bools = call.has_static_bools and self._history.bools == "static"
        self._codes: dict[int, tuple[CodeType, bool]] = {}
        """Each code object that has been entered, and whether it is read."""
        self._ignored: dict[int, CodeType] = {}
        self._settled: set[tuple[int, int, int]] = set()
        """The lines that have nothing more to show."""
        self._seen, self._suspects = [0] * 5, 0
        self._misses: list[tuple[Any, int]] = []
        self._rewinders: list[Callable[[], Any]] = []
        self._sees = self._is_busy = self._is_over = False
        self._collecting_thread: int | None = None

    def run(self, fn: Callable[[], T], *, is_eager: bool = False) -> T:
        """In code that `is_eager`, bools keep Python's arithmetic."""
        self._watches_bools &= not is_eager
        self._catch_up()
        _thread.observations.append(self)
        gc.callbacks.append(self._note_collection)
        try:
            with watching(self):
                exec(PROBE, {})
                if not self._sees:
                    self.is_blind = True
                    self._trace_bools_by_forecast()
                    self._assume_the_worst()
                return fn()
        finally:
            gc.callbacks.remove(self._note_collection)
            _thread.observations.pop()
            self.before_hazard, self.on_late_object = lambda met: None, lambda obj, name: None
            self._watches_bools, self._is_over = False, True
            self._assume_the_worst() if self.is_blind else self._catch_up()

    def _note_collection(self, phase: str, info: Any) -> None:
        self._collecting_thread = threading.get_ident() if phase == "start" else None

    @property
    def has_missed_writes(self) -> bool:
        """Whether a debugger took over in the middle, so that some places were not seen as they were."""
        return self.is_blind and self._sees

    def _assume_the_worst(self) -> None:
        self.search.look_ahead()
        self._catch_up()

    @property
    def lasting(self) -> Met | None:
        """The first thing that it has done which cannot be undone, and must not be done twice."""
        return None if self._may_repeat else next((met for met in self.hazards if met.hazard.lasts), None)

    def retry(self, *, bools: Bools | None = None) -> NoReturn:
        self._history.bools = bools or self._history.bools
        self._history.revise()
        raise Retry(self._history)

    def _trace_bools_by_forecast(self) -> None:
        """This is the last chance to, and what the rest of the run does with them is not known."""
        probes = self._call.guards.forecast.probes
        if self._watches_bools and "is" not in probes and ("UNARY_INVERT" in probes or self.is_blind):
            self.retry(bools="perhaps")

    def enter(self, frame: FrameType) -> bool:
        if id(frame.f_code) in self._ignored:
            return False
        code = original_of(frame.f_code)
        if code is PROBE or self._is_busy or not self._sees:
            return code is PROBE
        if (known := self._codes.get(id(code))) is None or not known[1]:
            is_read = trust.trust_in_code(code, frame.f_globals) == "read"
            if not (
                self.search.expects(code) or self._adopt(frame) if is_read else self._enter_unread(frame)
            ):
                return False
            self._codes[id(code)] = code, is_read
        for line in lines_of(code).values() if self._watches_bools and known is None else ():
            self._check_bools(line, frame, on_entry=True)
        self.line(frame, code.co_firstlineno)  # Python reports a line only when it comes from another
        return True

    def _enter_unread(self, frame: FrameType) -> bool:
        code, scope = frame.f_code, frame.f_globals
        self.include(*(Setting(scope, name) for name in SETTINGS.get(scope.get("__name__", ""), ())))
        may_use_bools = self._watches_bools and trust.may_compute_with_arguments(code.co_filename)
        is_wanted = may_use_bools and any(line.arithmetic for line in lines_of(code).values())
        if trust.may_show_a_hazard(code):
            self._check_entry(frame)
        elif not is_wanted:
            self._ignored[id(code)] = code
        return is_wanted

    def line(self, frame: FrameType, number: int) -> None:
        if (key := (id(frame.f_code), id(frame.f_globals), number)) in self._settled:
            return
        code = original_of(frame.f_code)
        if code is PROBE or self._is_busy:
            self._sees |= code is PROBE and number == 2
            return
        line = lines_of(code).get(number) or Line()
        if self._watches_bools:
            self._check_bools(line, frame, on_entry=False)
        probes = [each for each in line.probes if each.kind != "key" or self.before_lookup]
        if is_read := self._codes[id(code)][1]:
            found = [entry for probe in probes for entry in self._look(probe, frame)]
            self.include(Ran(code, frame.f_globals, number), *found)
        suspects = [each for each in line.attributes if is_read and each[0] in self.search.suspects]
        for name, receiver in suspects:
            if not is_unbound(receiver, frame):
                self.search.look_at_receiver(
                    name, value_of(receiver, frame), (code.co_filename, code.co_qualname, number)
                )
                self._catch_up()
        if not ((is_read and probes) or suspects or (self._watches_bools and line.arithmetic)):
            self._settled.add(key)

    def _look(self, probe: Probe, frame: FrameType) -> list[Entry]:
        operands = probe.operands or ()
        if any(is_unbound(each, frame) for each in operands):
            return []
        if probe.kind == "key" and self.before_lookup:
            self.before_lookup(operands[0], frame)
        elif probe.kind == "type":
            self.before_asking_type(value_of(operands[0], frame) if operands else UNKNOWN, probe.name == "is")
        return entries_for(probe, frame)

    def _check_bools(self, line: Line, frame: FrameType, *, on_entry: bool) -> None:
        for probe in line.arithmetic:
            if any(is_unbound(each, frame) for each in probe.operands or ()):
                continue
            bools = bools_for(probe, frame, on_entry=on_entry)
            if bools != "static" and not (on_entry and bools == "perhaps") and not self.lasting:
                self.retry(bools="perhaps" if on_entry and probe.kind != "array method" else bools)

    def include(self, *entries: Entry) -> None:
        new = [entry for entry in entries if self.coverage.add(entry)]
        for entry in new:
            self.search.include(entry)
        if new or self.search.awaits_imports:
            self._catch_up()

    def _catch_up(self) -> None:
        """Watch all that the search has found since, and then announce what is about to happen."""
        search, values = self.search, self.search.values
        self._is_busy = True
        try:
            search.settle()
        finally:
            self._is_busy = False
        if len(search.suspects) != self._suspects:
            self._suspects = len(search.suspects)
            self._settled.clear()
        lists: Any = search.sources, search.changeable, search.caches, search.objects, search.hazards
        found, changeable, caches, objects, hazards = (each[at:] for each, at in zip(lists, self._seen))
        self._seen = [*map(len, lists)]
        for source in found:
            if (
                source.parent
                and source.access.put
                and id(holder := values[source.parent.index]) not in self._lent
            ):
                self.watched.append(WatchedPlace(source, holder, values[source.index]))
        is_plain = lambda source: id(values[source.index]) not in self._lent
        self.watched += [
            Watched(values[each.index], each.name, each) for each in filter(is_plain, changeable)
        ]
        self._misses += [(values[each.index], values[each.index].cache_info().misses) for each in caches]
        for source in objects:
            self._check_object(source)
        for met in hazards:
            self._meet(met)

    def _check_object(self, source: Source) -> None:
        obj, history = self.search.values[source.index], self._history
        if self._is_over or any(obj is root for root in self._call.roots):
            return
        with lock:
            version = history.version
            history.coverage.update(self.coverage)
        if history.version != version and not self.lasting:
            self.retry()
        if id(obj) not in self._lent:
            self.on_late_object(obj, source.name)

    def _meet(self, met: Met) -> None:
        if met.hazard.lasts and not self.lasting and not self._may_repeat:
            self._trace_bools_by_forecast()
        self.before_hazard(met)
        self.hazards.append(met)
        if met.hazard is Hazard.DRAWS:
            self._rewinders.append(rewinder(met.value))

    def _caller(self, frame: FrameType, *, past_jax: bool) -> FrameType | None:
        """The read function on whose behalf a frame runs, or else the start of the run. None if neither."""
        while (frame := frame.f_back) is not None and frame.f_code is not Observation.run.__code__:  # type: ignore[assignment]
            code = original_of(frame.f_code)
            if self._codes.get(id(code), (None, False))[1]:
                break
            is_apart = code.co_filename.endswith(_ELSEWHERE) or code.co_filename.startswith(
                "<frozen importlib"
            )
            kind = trust.trust_in_code(code, frame.f_globals)
            if (
                is_apart
                or kind == "read"
                or (kind == "opaque" if past_jax else trust.is_foundation(code.co_filename))
            ):
                return None
        return frame

    def _check_entry(self, frame: FrameType) -> None:
        if (found := trust.hazard_of_entering(frame)) and (caller := self._caller(frame, past_jax=False)):
            met = Met(*found, site_text((caller.f_code.co_filename, "", caller.f_lineno)), None)
            if met not in [each._replace(value=None) for each in self.hazards]:
                self._meet(met)

    def _adopt(self, frame: FrameType) -> bool:
        """For a function that no line has led to. Returns whether it is part of the run."""
        code = frame.f_code
        # `print` calls the first two of a stream in a notebook, and a dataclass may be made during the run.
        is_apart = code.co_name in ("write", "flush", "__del__") or "__create_fn__" in code.co_qualname
        # The garbage collector calls its own hooks, and the callbacks of any weak references in the process.
        is_apart |= any(getattr(each, "__code__", None) is code for each in gc.callbacks)
        is_apart |= self._collecting_thread == threading.get_ident()
        if is_apart or self._caller(frame, past_jax=True) is None:
            return False
        if functions := _functions_with(code, frame.f_globals):
            self.include(*map(Found, functions))
        elif set(code.co_freevars) - {"__class__"}:
            line = site_text((code.co_filename, "", code.co_firstlineno))
            self._meet(Met(Hazard.UNKNOWN, f"the closure of {code.co_name}", line, None))
        return True

    def writes(self) -> list[Write]:
        """One for each place."""
        every = (write for watched in self.watched for write in watched.writes())
        return list({(id(write.holder), write.key): write for write in every}.values())

    def filled_caches(self) -> list[Any]:
        """The `functools.lru_cache` functions that have stored a result."""
        return [cache for cache, misses in self._misses if cache.cache_info().misses != misses]

    def undo(self) -> None:
        """Take back all that can be. What was seen first is put back last."""
        for watched in reversed(self.watched):
            for write in [*watched.writes()]:
                write.undo()
        for rewind in reversed(self._rewinders):
            rewind()


def _functions_with(code: CodeType, scope: dict[str, Any]) -> list[types.FunctionType]:
    """By the code's name. Failing that, a closure is sought among all objects, which takes a while."""
    first, *names = code.co_qualname.split(".")
    member = scope.get(first)
    for name in names:
        member = vars(member).get(name) if isinstance(member, type) else None
    has_code = lambda fn: type(fn) is types.FunctionType and fn.__code__ is code
    found = [*filter(has_code, functions_within(member))]
    is_closure = bool(set(code.co_freevars) - {"__class__"})
    return found or ([*filter(has_code, gc.get_referrers(code))] if is_closure else [])
