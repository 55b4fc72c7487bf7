"""The values that a size can take, given those of its symbols."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tracedispatch._jax import sizes


@dataclass(frozen=True)
class Interval:
    """Both ends belong to it."""

    least: int
    most: int

    @staticmethod
    def of(value: Interval | int) -> Interval:
        return value if isinstance(value, Interval) else Interval(value, value)

    def _by_corners(self, fn: Callable[[int, int], int], other: Any) -> Interval:
        other = Interval.of(other)
        corners = [
            fn(*pair) for pair in itertools.product((self.least, self.most), (other.least, other.most))
        ]
        return Interval(min(corners), max(corners))

    def __add__(self, other: Any) -> Interval:
        return self._by_corners(operator.add, other)

    def __mul__(self, other: Any) -> Interval:
        return self._by_corners(operator.mul, other)

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Any) -> Interval:
        other = Interval.of(other)
        if other.least <= 0 <= other.most:
            largest = max(-self.least, self.most)
            return Interval(-largest, largest)
        return self._by_corners(operator.floordiv, other)

    def __mod__(self, other: Any) -> Interval:
        other = Interval.of(other)
        return Interval(min(0, other.least + 1), max(0, other.most - 1))

    def __rfloordiv__(self, other: int) -> Interval:
        return Interval.of(other) // self

    def __rmod__(self, other: int) -> Interval:
        return Interval.of(other) % self


def bounds(size: Any, symbols: Mapping[str, Interval]) -> Interval:
    extreme = lambda fn: lambda one, other: Interval.of(one)._by_corners(fn, other)
    return Interval.of(sizes.fold(size, symbols, extreme(min), extreme(max)))
