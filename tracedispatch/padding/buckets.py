"""The ranges of sizes that share one padded program."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tracedispatch.padding.intervals import Interval

SMALLEST_BUCKET = 16


class Pad(NamedTuple):
    axes: Any
    """As for `dynamic`, or None for those that are seen to vary."""
    buckets: Mapping[str | None, Sequence[int]]
    """By symbol. None stands for all others."""

    def bucket(self, symbol: str, size: int) -> Interval:
        """Powers of two, or the given ones and then the multiples of the last."""
        if not (ends := self.buckets.get(symbol) or self.buckets.get(None)):
            most = max(SMALLEST_BUCKET, 1 << (size - 1).bit_length())
            return Interval(1 if most == SMALLEST_BUCKET else most // 2 + 1, most)
        if (at := bisect.bisect_left(ends, size)) < len(ends):
            return Interval(ends[at - 1] + 1 if at else 1, ends[at])
        most = -(-size // ends[-1]) * ends[-1]
        return Interval(most - ends[-1] + 1, most)
