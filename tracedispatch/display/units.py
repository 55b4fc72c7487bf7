"""Quantities in words."""

from __future__ import annotations

import math
import numbers
import re
from typing import Any

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+) ?(?:([KMGT])(i?)B|B)?", re.IGNORECASE | re.ASCII)


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def amount(number: float) -> str:
    """12 as "12", and 12,345,678 as "12.3 M"."""
    for power, prefix in ((18, "E"), (15, "P"), (12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if abs(number) >= 10**power:
            return f"{number / 10**power:.{1 if abs(number) >= 10 ** (power + 1) else 2}f} {prefix}"
    return f"{number:.0f}"


def size(count: float) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.1f} {unit}"
    return f"{count:.0f} B"


def read_size(given: Any, name: str) -> int:
    """Bytes, from a number or from text such as "12GiB" or "1.5 GB"."""
    count = given
    if isinstance(given, str) and (match := _SIZE.fullmatch(" ".join(given.split()))):
        number, prefix, is_binary = match.groups()
        count = float(number) * (1024 if is_binary else 1000) ** " KMGT".index((prefix or " ").upper())
    if isinstance(count, bool) or not isinstance(count, numbers.Real) or not 1 <= float(count) < math.inf:
        raise ValueError(
            f'{name} must be a positive number of bytes, or text such as "12GiB", got {given!r}.'
        )
    return int(float(count))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
