"""What a function's calls have shown: the Python that they run, and which plain state keeps changing."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable
from typing import Any, Literal

import numpy as np

from tracedispatch.capture.state import sources
from tracedispatch.capture.state.coverage import Coverage
from tracedispatch.capture.state.sources import Source
from tracedispatch.capture.state.values import is_jax_array

Bools = Literal["static", "perhaps", "traced", "python"]
"""How a function gets the Python bools among its arguments.

They are "static" at first. They are "traced" once it has used one as an array, and "perhaps" traced once it
may have. If `jax.jit` would refuse the function after all, that doubt ends with "python": static for good.
"""


class Retry(BaseException):
    """A history has learnt that the call is to be taken apart in another way, and made again."""

    def __init__(self, history: History) -> None:
        self.history = history


class History:
    def __init__(self, *, of_locals: bool = False) -> None:
        """`of_locals` is for a function whose closure is another one's locals, so is new in each call."""
        self.of_locals = of_locals
        self.coverage = Coverage()
        self.written: set[Hashable] = set()
        """What the function writes when it is traced once. As inputs these would be stored tracers."""
        self.pins_objects = False
        self.pins_numbers = False
        """Whether it asks for the type of a number in its state, so that no stand-in would do."""
        self.bools: Bools = "static"
        self.ranks: dict[Hashable, int] = {}
        """The order of the inputs, by their paths. Plans count on it, in whatever order they are found."""
        self._revisions = 0
        self._last: dict[Hashable, Hashable] = {}
        self._changes: collections.Counter[Hashable] = collections.Counter()

    @property
    def version(self) -> int:
        """Guards of an earlier version are not to be used."""
        return self._revisions + len(self.coverage)

    def revise(self) -> None:
        self._revisions += 1

    @property
    def traces_bools(self) -> bool:
        return self.bools in ("perhaps", "traced")

    def note_left(self, source: Source, mark: Callable[[], Hashable], has_written: bool) -> None:
        """Notes a source's value after a recording."""
        if self._last.setdefault(source.path, now := mark()) != now and has_written:
            self.written.add(source.path)

    def keeps_changing(self, source: Source, value: Any, mark: Callable[[], Hashable], is_safe: bool) -> bool:
        """Notes a source's value, which `mark` tells from others.

        A local float is taken to change from the first, if a run with a stand-in for it `is_safe` to repeat.
        """
        is_integer = isinstance(value, (int, np.integer))
        needed = (1 + is_integer) if self.of_locals else 2 * (1 + is_integer)
        is_local = source.parent is None or (source.parent.parent is None and source.access is sources.CELL)
        is_data = is_jax_array(value) or (is_safe and type(value) in (float, np.ndarray))
        if self.of_locals and is_local and (source.parent is None or is_data):
            return True
        if (path := source.path) in self.written:
            return False
        if self._changes[path] < needed:
            now = mark()
            self._changes[path] += self._last.get(path, now) != now
            self._last[path] = now
            if self._changes[path] == needed:
                del self._last[path]
                self.revise()
        return self._changes[path] >= needed
