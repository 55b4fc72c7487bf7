"""One compilation at a time, and no full garbage collection while a graph grows."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

_compiling = threading.RLock()
_counting = threading.Lock()
_thresholds: list[int] = []


@contextlib.contextmanager
def collecting_little() -> Iterator[None]:
    """Put off full collections, which would walk a graph again and again. Young garbage still goes."""
    with _counting:
        _thresholds.append(_thresholds[0] if _thresholds else gc.get_threshold()[2])
        gc.set_threshold(*gc.get_threshold()[:2], 2**30)
    try:
        yield
    finally:
        with _counting:
            old = _thresholds.pop()
            if not _thresholds:
                gc.set_threshold(*gc.get_threshold()[:2], old)


@contextlib.contextmanager
def compile_lock() -> Iterator[None]:
    with _compiling, collecting_little():
        yield
