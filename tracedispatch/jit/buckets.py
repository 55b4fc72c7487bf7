"""The option `pad`: which sizes are padded, and to what."""

from __future__ import annotations

import math
import operator
import re
import threading
from collections.abc import Hashable, Sequence
from numbers import Integral
from typing import Any

from tracedispatch._util.lru import LRU
from tracedispatch.capture.state.call import Call
from tracedispatch.jit.shape_specs import ShapeSpecs, check_dynamic
from tracedispatch.padding.buckets import Pad


def _are_buckets(value: Any) -> bool:
    is_listed = isinstance(value, (list, tuple, range)) or getattr(value, "ndim", 0) == 1
    return is_listed and all(isinstance(each, Integral) and not isinstance(each, bool) for each in value)


def _read_buckets(given: Any) -> list[int]:
    if not (ends := sorted(set(map(operator.index, given)))) or ends[0] < 1:
        raise ValueError(f"pad's buckets must be one or more positive sizes, got {given!r}.")
    return ends


def read_pad(pad: Any, dynamic: Any) -> Pad | None:
    if pad is None or pad is False:
        return None
    buckets: dict[str | None, Sequence[int]] = {}
    if _are_buckets(pad):
        pad, buckets[None] = True, _read_buckets(pad)
    elif isinstance(pad, dict):
        buckets = {name: _read_buckets(value) for name, value in pad.items() if _are_buckets(value)}
        pad = {name: value for name, value in pad.items() if name not in buckets} or True
    try:
        check_dynamic(pad, "pad")
    except TypeError as error:
        raise TypeError(
            f"{error} Buckets are a list of sizes, or in that dict a list for a symbol."
        ) from None
    if pad is not True and dynamic:
        raise ValueError(
            "Both pad and dynamic name axes. Name them in one, and give pad True or its buckets."
        )
    axes = pad if pad is not True else None if isinstance(dynamic, bool) else dynamic
    shapes = " ".join(
        filter(
            None, axes.values() if isinstance(axes, dict) else [axes] if isinstance(axes, str) else axes or ()
        )
    )
    if unknown := buckets.keys() - {None, *re.findall(r"\w+", shapes)}:
        raise ValueError(f"pad has buckets for {unknown.pop()!r}, which is a symbol in none of its shapes.")
    return Pad(axes, buckets)


class VaryingAxes:
    """Finds the axes of the plain arguments whose sizes have differed between calls.

    Those that have kept a distance or a ratio, as inputs and their labels do, share a symbol.
    """

    def __init__(self, limit: int) -> None:
        self._seen: LRU[list[tuple[int, ...]]] = LRU(limit)
        """For calls that are alike but for their sizes, those sizes that told something new."""
        self._lock = threading.Lock()

    def specs(self, call: Call) -> list[ShapeSpecs]:
        """The second way, if there is one, is for functions that need a size to be a multiple."""
        avals = call.avals()[: call.plain]
        key: Hashable = call.spec, tuple((aval.ndim, aval.dtype) for aval in avals)
        flat = tuple(size for aval in avals for size in aval.shape)
        with self._lock:
            seen = self._seen.get_or_make(key, list)
            ways = _ways([*seen, flat])
            if not seen or ways != _ways(seen):
                seen.append(flat)
        found = []
        for way in ways:
            names = iter(way)
            shapes = [[next(names) for _ in aval.shape] for aval in avals]
            found.append(tuple(", ".join(shape) if set(shape) - {"_"} else None for shape in shapes))
        return list(dict.fromkeys(found))


def _ways(seen: Sequence[tuple[int, ...]]) -> list[list[str]]:
    columns = list(zip(*seen))
    bases: list[tuple[int, ...]] = []
    forms: dict[tuple[int, ...], tuple[int, int, int]] = {}
    for column in sorted(
        {each for each in columns if len(set(each)) > 1}, key=lambda each: (sum(each), each)
    ):
        if (form := next(filter(None, (_related(column, *each) for each in enumerate(bases))), None)) is None:
            form = len(bases), 1, 0
            bases.append(column)
        forms[column] = form
    # Numbered by place, so that the names stay as more calls are seen.
    order = list(dict.fromkeys(forms[column][0] for column in columns if column in forms))

    def spelt(column: tuple[int, ...], in_multiples: bool) -> str:
        if column not in forms:
            return "_"
        base, slope, offset = forms[column]
        return f"{slope * (math.gcd(*bases[base]) if in_multiples else 1)} * n{order.index(base)} + {offset}"

    return [[spelt(column, in_multiples) for column in columns] for in_multiples in (False, True)]


def _related(column: Sequence[int], number: int, base: Sequence[int]) -> tuple[int, int, int] | None:
    """The base's number, a slope and an offset."""
    for slope, offset in ((1, column[0] - base[0]), (max(column) // max(base), 0)):
        if all(size == slope * each + offset for size, each in zip(column, base)):
            return number, slope, offset
    return None
