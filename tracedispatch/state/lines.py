"""Watching which lines of some functions run in this thread."""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from tracedispatch.state.uses import Site

_monitoring: Any = getattr(sys, "monitoring", None)


class Lines:
    def __init__(self) -> None:
        self.ran: set[Site] | None = None
        """None if they could not be watched, so that any may have run."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.watchers: list[set[Site]] = []
        self.codes: frozenset[int] = frozenset()


_thread = _Thread()


def note_skipped(sites: Collection[Site]) -> None:
    """Count these lines as run. A `td.jit` function has been called, and has done without its Python."""
    for ran in _thread.watchers:
        ran.update(sites)


def _note(code: CodeType, line: int) -> None:
    for ran in _thread.watchers:
        ran.add((code.co_filename, code.co_qualname, line))


def _on_call(frame: FrameType, event: str, _: Any) -> Any:
    return _on_line if id(frame.f_code) in _thread.codes else None


def _on_line(frame: FrameType, event: str, _: Any) -> Any:
    if event == "line":
        _note(frame.f_code, frame.f_lineno)
    return _on_line


@contextlib.contextmanager
def _tracing(codes: Sequence[CodeType], lines: Lines) -> Iterator[None]:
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
        self._tool: int | None = None

    @contextlib.contextmanager
    def watching(self, codes: Sequence[CodeType], lines: Lines) -> Iterator[None]:
        with self._lock:
            if self._tool is None and (free := [n for n in (3, 4, 5, 2) if _monitoring.get_tool(n) is None]):
                self._tool = free[0]
                _monitoring.use_tool_id(self._tool, "tracedispatch lines")
                _monitoring.register_callback(self._tool, _monitoring.events.LINE, _note)
            if self._tool is None:
                lines.ran, codes = None, ()
            self._count(codes, 1)
        try:
            yield
        finally:
            with self._lock:
                self._count(codes, -1)
                if self._tool is not None and not self._users:
                    _monitoring.register_callback(self._tool, _monitoring.events.LINE, None)
                    _monitoring.free_tool_id(self._tool)
                    self._tool = None

    def _count(self, codes: Sequence[CodeType], step: int) -> None:
        for code in codes:
            self._users[id(code)] += step
            if not (users := self._users[id(code)]):
                del self._users[id(code)]
            _monitoring.set_local_events(self._tool, code, _monitoring.events.LINE if users else 0)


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
        with _watch(codes, lines):
            yield
    finally:
        _thread.watchers.pop()
