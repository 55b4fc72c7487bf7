"""Watching which lines of some functions run in this thread."""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from tracedispatch.state.uses import Site

_monitoring: Any = getattr(sys, "monitoring", None)

Check = Callable[[FrameType, int], None]
"""Is given a frame, and the offset of the instruction that is about to run in it."""


class Lines:
    def __init__(self) -> None:
        self.ran: set[Site] | None = None
        """None if they could not be watched, so that any may have run."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.watchers: list[set[Site]] = []
        self.codes: frozenset[int] = frozenset()
        self.checks: list[Check] = []


_thread = _Thread()


def note_skipped(sites: Collection[Site]) -> None:
    """Count these lines as run. A `td.jit` function has been called, and has done without its Python."""
    for ran in _thread.watchers:
        ran.update(sites)


def _note(code: CodeType, line: int) -> None:
    for ran in _thread.watchers:
        ran.add((code.co_filename, code.co_qualname, line))


def _check(frame: FrameType, offset: int) -> None:
    for check in reversed(_thread.checks):
        check(frame, offset)


def _on_call(frame: FrameType, event: str, _: Any) -> Any:
    if id(frame.f_code) not in _thread.codes:
        return None
    frame.f_trace_opcodes = bool(_thread.checks)
    return _on_line


def _on_line(frame: FrameType, event: str, _: Any) -> Any:
    if event == "line":
        _note(frame.f_code, frame.f_lineno)
    elif event == "opcode":
        _check(frame, frame.f_lasti)
    return _on_line


@contextlib.contextmanager
def _tracing(codes: Sequence[CodeType], lines: Lines, in_detail: bool) -> Iterator[None]:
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
        self._detailed: collections.Counter[int] = collections.Counter()
        self._tool: int | None = None

    @contextlib.contextmanager
    def watching(self, codes: Sequence[CodeType], lines: Lines, in_detail: bool) -> Iterator[None]:
        with self._lock:
            if self._tool is None and (free := [n for n in (3, 4, 5, 2) if _monitoring.get_tool(n) is None]):
                self._tool = free[0]
                _monitoring.use_tool_id(self._tool, "tracedispatch lines")
                _monitoring.register_callback(self._tool, _monitoring.events.LINE, _note)
                check = lambda code, offset: _check(sys._getframe(1), offset)
                _monitoring.register_callback(self._tool, _monitoring.events.INSTRUCTION, check)
            if self._tool is None:
                lines.ran, codes = None, ()
            self._count(codes, 1, in_detail)
        try:
            yield
        finally:
            with self._lock:
                self._count(codes, -1, in_detail)
                if self._tool is not None and not self._users:
                    _monitoring.register_callback(self._tool, _monitoring.events.LINE, None)
                    _monitoring.register_callback(self._tool, _monitoring.events.INSTRUCTION, None)
                    _monitoring.free_tool_id(self._tool)
                    self._tool = None

    def _count(self, codes: Sequence[CodeType], step: int, in_detail: bool) -> None:
        for code in codes:
            self._users[id(code)] += step
            self._detailed[id(code)] += step * in_detail
            events = _monitoring.events.LINE | _monitoring.events.INSTRUCTION * bool(self._detailed[id(code)])
            if not (users := self._users[id(code)]):
                del self._users[id(code)], self._detailed[id(code)]
            _monitoring.set_local_events(self._tool, code, events if users else 0)


_watch = _Monitor().watching if _monitoring else _tracing


@contextlib.contextmanager
def watching_lines(codes: Sequence[CodeType], lines: Lines, check: Check | None = None) -> Iterator[None]:
    """Sets `lines.ran`. With no `codes` it stays None."""
    if not codes:
        yield
        return
    lines.ran, checks = set(), _thread.checks
    _thread.watchers.append(lines.ran)
    _thread.checks = [*checks, check] if check else checks
    try:
        with _watch(codes, lines, check is not None):
            yield
    finally:
        _thread.watchers.pop()
        _thread.checks = checks
