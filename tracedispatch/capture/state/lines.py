"""Watching this thread's Python: which lines of some functions run, and what an instruction is given."""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from tracedispatch.capture.state.uses import Site

_monitoring: Any = getattr(sys, "monitoring", None)


class Inspector(NamedTuple):
    wants: Callable[[CodeType], bool]
    """Is asked about each function as it starts."""
    check: Callable[[FrameType, int], None]
    """Is given a frame, and the offset of the instruction that is about to run in it."""


class Lines:
    def __init__(self) -> None:
        self.ran: set[Site] | None = None
        """None if they could not be watched, so that any may have run."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.watchers: list[set[Site]] = []
        self.codes: frozenset[int] = frozenset()
        self.inspectors: list[Inspector] = []
        self.inspected: dict[int, CodeType] = {}


_thread = _Thread()


def note_skipped(sites: Collection[Site]) -> None:
    """Count these lines as run. A `td.jit` function has been called, and has done without its Python."""
    for ran in _thread.watchers:
        ran.update(sites)


def _note(code: CodeType, line: int) -> None:
    for ran in _thread.watchers:
        ran.add((code.co_filename, code.co_qualname, line))


def _check(frame: FrameType, offset: int) -> None:
    for inspector in reversed(_thread.inspectors):
        inspector.check(frame, offset)


def _is_wanted(code: CodeType) -> bool:
    is_wanted = False
    for inspector in _thread.inspectors:
        is_wanted |= inspector.wants(code)
    return is_wanted


def _on_call(frame: FrameType, event: str, _: Any) -> Any:
    is_watched = id(frame.f_code) in _thread.codes
    is_inspected = bool(_thread.inspectors) and _is_wanted(frame.f_code)
    if not (is_watched or is_inspected):
        return None
    frame.f_trace_lines, frame.f_trace_opcodes = is_watched, is_inspected
    return _on_line


def _on_line(frame: FrameType, event: str, _: Any) -> Any:
    if event == "line":
        _note(frame.f_code, frame.f_lineno)
    elif event == "opcode":
        _check(frame, frame.f_lasti)
    return _on_line


@contextlib.contextmanager
def _tracing(codes: Sequence[CodeType], lines: Lines, inspects: bool) -> Iterator[None]:
    """Python 3.11 has only `sys.settrace`, which slows all code, and which a debugger may be using."""
    tracer, before = sys.gettrace(), _thread.codes
    if tracer not in (None, _on_call):
        lines.ran = None
        yield
        return
    _thread.codes = before.union(map(id, codes))
    sys.settrace(_on_call)
    try:
        yield
    finally:
        _thread.codes = before
        if sys.gettrace() is _on_call:
            sys.settrace(tracer)
        else:
            lines.ran = None


class _Monitor:
    """`sys.monitoring`, which costs other code nothing but is shared by all threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users: collections.Counter[int] = collections.Counter()
        self._inspected: collections.Counter[int] = collections.Counter()
        self._watches = self._inspections = 0
        self._tool: int | None = None

    def _register(self, is_on: bool) -> None:
        events = _monitoring.events
        check = lambda code, offset: _check(sys._getframe(1), offset)
        callbacks = {events.LINE: _note, events.INSTRUCTION: check, events.PY_START: self._start}
        for event, callback in callbacks.items():
            _monitoring.register_callback(self._tool, event, callback if is_on else None)

    def _start(self, code: CodeType, offset: int) -> None:
        if _thread.inspectors and _is_wanted(code) and id(code) not in _thread.inspected:
            _thread.inspected[id(code)] = code
            with self._lock:
                self._count([code], self._inspected, 1)

    @contextlib.contextmanager
    def watching(self, codes: Sequence[CodeType], lines: Lines, inspects: bool) -> Iterator[None]:
        with self._lock:
            if self._tool is None and (free := [n for n in (3, 4, 5, 2) if _monitoring.get_tool(n) is None]):
                self._tool = free[0]
                _monitoring.use_tool_id(self._tool, "tracedispatch lines")
                self._register(True)
            if has_tool := self._tool is not None:
                self._enter(codes, inspects, 1)
        if not has_tool:
            lines.ran = None
            yield
            return
        try:
            yield
        finally:
            with self._lock:
                if inspects and not _thread.inspectors:
                    self._count(list(_thread.inspected.values()), self._inspected, -1)
                    _thread.inspected.clear()
                self._enter(codes, inspects, -1)
                if not self._watches:
                    self._register(False)
                    _monitoring.free_tool_id(self._tool)
                    self._tool = None

    def _enter(self, codes: Sequence[CodeType], inspects: bool, step: int) -> None:
        self._watches += step
        self._count(codes, self._users, step)
        if inspects:
            self._inspections += step
            _monitoring.set_events(self._tool, _monitoring.events.PY_START * bool(self._inspections))

    def _count(self, codes: Sequence[CodeType], counts: collections.Counter[int], step: int) -> None:
        for code in codes:
            counts[id(code)] += step
            if not counts[id(code)]:
                del counts[id(code)]
            events = _monitoring.events.LINE * (id(code) in self._users)
            events |= _monitoring.events.INSTRUCTION * (id(code) in self._inspected)
            _monitoring.set_local_events(self._tool, code, events)


_watch = _Monitor().watching if _monitoring else _tracing


@contextlib.contextmanager
def watching_lines(codes: Sequence[CodeType], lines: Lines) -> Iterator[None]:
    """Sets `lines.ran`. With no `codes` it stays None."""
    if not codes:
        yield
        return
    lines.ran = set()
    _thread.watchers.append(lines.ran)
    try:
        with _watch(codes, lines, False):
            yield
    finally:
        _thread.watchers.pop()


@contextlib.contextmanager
def inspecting(inspector: Inspector) -> Iterator[bool]:
    """Gives False where a debugger or a coverage tool leaves no way to."""
    lines = Lines()
    lines.ran = set()
    with _watch((), lines, True):
        _thread.inspectors.append(inspector)
        try:
            yield lines.ran is not None
        finally:
            _thread.inspectors.pop()
