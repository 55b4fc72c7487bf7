"""Watching this thread's Python: which functions it enters, and which of their lines it runs."""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from tracedispatch.capture.state.trust import is_unwatched

_monitoring: Any = getattr(sys, "monitoring", None)


class Watcher:
    """Is told of each function and line before it runs, and may raise to keep it from running."""

    is_blind = False
    """Whether some may have run unseen. At a debugger's prompt, for one, Python reports nothing."""

    def enter(self, frame: FrameType) -> bool:
        """Returns whether the function's lines are wanted. JAX's and Python's own are not reported."""
        raise NotImplementedError

    def line(self, frame: FrameType, number: int) -> None:
        raise NotImplementedError


@contextlib.contextmanager
def _tracing(watcher: Watcher) -> Iterator[None]:
    """Python 3.11 has one trace function for a thread, so a debugger's or a coverage tool's is called too."""
    other = sys.gettrace()

    def on_call(frame: FrameType, event: Any, arg: Any) -> Any:
        theirs = other(frame, event, arg) if other else None
        if other and sys.gettrace() is other:  # coverage.py installs itself again whenever it is called
            sys.settrace(on_call)
        if is_unwatched(frame.f_code.co_filename) or not watcher.enter(frame):
            return theirs

        def on_line(frame: FrameType, event: Any, arg: Any) -> Any:
            nonlocal theirs
            if theirs is not None:
                before = frame.f_trace
                theirs = theirs(frame, event, arg) or theirs
                watcher.is_blind |= frame.f_trace is not before
            if event == "line":
                watcher.line(frame, frame.f_lineno)
            return None  # which keeps this function in place

        return on_line

    sys.settrace(on_call)
    try:
        yield
    except BaseException:
        if sys.gettrace() is None:  # Python removes a trace function that raises
            sys.settrace(on_call)
        raise
    finally:
        if sys.gettrace() is on_call:
            sys.settrace(other)
        else:  # a debugger has taken over, or has let go
            watcher.is_blind = True


class _Thread(threading.local):
    def __init__(self) -> None:
        self.watchers: list[tuple[Watcher, dict[int, CodeType]]] = []
        """Each with the code whose lines it wants."""


class _Monitor:
    """`sys.monitoring`, which leaves other tools alone but is shared by all threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread = _Thread()
        self._wanted: collections.Counter[int] = collections.Counter()
        self._watches = 0
        self._tool: int | None = None

    def _on_start(self, code: CodeType, offset: int) -> Any:
        if is_unwatched(code.co_filename):
            return _monitoring.DISABLE
        frame = sys._getframe(1)
        for watcher, wanted in self._thread.watchers:
            if watcher.enter(frame) and id(code) not in wanted:
                wanted[id(code)] = code
                self._count(code, 1)
        return None

    def _on_line(self, code: CodeType, number: int) -> None:
        for watcher, wanted in self._thread.watchers:
            if id(code) in wanted:
                watcher.line(sys._getframe(1), number)

    def _count(self, code: CodeType, step: int) -> None:
        with self._lock:
            self._wanted[id(code)] += step
            if not self._wanted[id(code)]:
                del self._wanted[id(code)]
            _monitoring.set_local_events(
                self._tool, code, _monitoring.events.LINE * (id(code) in self._wanted)
            )

    def _switch(self, is_on: bool) -> None:
        events = _monitoring.events
        callbacks = {events.PY_START: self._on_start, events.PY_RESUME: self._on_start}
        for event, callback in (*callbacks.items(), (events.LINE, self._on_line)):
            _monitoring.register_callback(self._tool, event, callback if is_on else None)
        _monitoring.set_events(self._tool, sum(callbacks) * is_on)

    @contextlib.contextmanager
    def watching(self, watcher: Watcher) -> Iterator[None]:
        with self._lock:
            if self._tool is None and (free := [n for n in (3, 4, 5) if _monitoring.get_tool(n) is None]):
                _monitoring.use_tool_id(free[0], "tracedispatch capture")
                self._tool = free[0]
                self._switch(True)
            self._watches += (has_tool := self._tool is not None)
        if not has_tool:
            yield
            return
        _monitoring.restart_events()  # an earlier holder of the tool's number may have turned some off
        self._thread.watchers.append((watcher, {}))
        try:
            yield
        finally:
            for code in self._thread.watchers.pop()[1].values():
                self._count(code, -1)
            with self._lock:
                self._watches -= 1
                if not self._watches:
                    self._switch(False)
                    _monitoring.free_tool_id(self._tool)
                    self._tool = None


watching = _Monitor().watching if _monitoring else _tracing

PROBE = compile("first = 1\nsecond = 2", "<probe>", "exec")
"""Code to run under a watcher. Unless that is told of its second line, it is blind."""
