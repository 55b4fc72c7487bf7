"""Learning from call to call which plain state keeps changing, and which of it does not matter."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tracedispatch._util.lru import LRU
from tracedispatch.capture.state import sources
from tracedispatch.capture.state.sources import Source
from tracedispatch.capture.state.values import is_jax_array

_MAX_ALIASES = 256


class History:
    """What a function's calls have shown of its sources, by their paths."""

    def __init__(self, *, of_locals: bool = False) -> None:
        """`of_locals` is for a function whose closure is another one's locals, so is new in each call."""
        self.of_locals = of_locals
        self.touched: set[Hashable] = set()
        """Those that some recording has come to."""
        self.idle: set[Hashable] = set()
        """Those that have changed though none has. They are not guarded."""
        self.aliases: LRU[Hashable] = LRU(_MAX_ALIASES)
        """For a key, an earlier one that differs only in what does not matter."""
        self.libraries: set[str] = set()
        """The packages that were too large to search."""
        self.written: set[Hashable] = set()
        """Those that the function writes when it is traced once. As inputs they would be stored tracers."""
        self.is_own_change = False
        self.pins_objects = False
        self.traces_bools = False
        """Whether the function computes with a bool as if it were an array, so is to be given arrays."""
        self.version = 0
        """Guards of an earlier version are not to be used."""
        self._last: dict[Hashable, Hashable] = {}
        self._changes: collections.Counter[Hashable] = collections.Counter()

    def note_run(self, reached: Sequence[Source]) -> bool:
        """Notes where a recording came. False if it came to an idle source, which has no guard."""
        paths = {source.path for source in reached}
        self.touched |= paths
        if self.idle.isdisjoint(paths):
            return True
        self.idle.clear()
        self.aliases.clear()
        self.version += 1
        return False

    def keeps_changing(self, source: Source, value: Any, mark: Callable[[], Hashable], is_safe: bool) -> bool:
        """Notes a source's value, which `mark` tells from others.

        A local float is taken to change from the first, if a run with a stand-in for it `is_safe` to repeat.
        """
        is_integer = isinstance(value, (int, np.integer))
        needed = (1 + is_integer) if self.of_locals else 2 * (1 + is_integer)
        is_local = source.parent is None or (source.parent.parent is None and source.access is sources.CELL)
        if (
            self.of_locals
            and is_local
            and (
                source.parent is None
                or is_jax_array(value)
                or (is_safe and type(value) in (float, np.ndarray))
            )
        ):
            return True
        if (path := source.path) in self.written:
            return False
        if self._changes[path] < needed:
            now = mark()
            if self.is_own_change and self._last.get(path) not in (None, now):
                self.written.add(path)
                return False
            self._changes[path] += self._last.get(path, now) != now
            self._last[path] = now
            if self._changes[path] == needed:
                del self._last[path]
                self.version += 1
        return self._changes[path] >= needed
