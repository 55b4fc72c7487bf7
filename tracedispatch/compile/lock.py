"""Keeping Python's garbage collector from walking a graph again and again while it grows."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from tracedispatch.state.call import lock


@contextlib.contextmanager
def compile_lock() -> Iterator[None]:
    """Hold the lock, and put off full collections. Young garbage is still collected."""
    with lock:
        young, middle, old = gc.get_threshold()
        gc.set_threshold(young, middle, 2**30)
        try:
            yield
        finally:
            gc.set_threshold(*gc.get_threshold()[:2], old)
