"""What a `functools.lru_cache` holds. It has no interface for that, but it tells the garbage collector."""

from __future__ import annotations

import gc
from typing import Any

from tracedispatch.capture.state.values import SCALARS


def insides(cache: Any) -> tuple[dict[Any, Any], list[Any]]:
    """A cache's table, and the keys and results that a bounded one keeps beside it."""
    is_own = lambda part: part is cache.__wrapped__ or part is vars(cache) or isinstance(part, type)
    parts = [part for part in gc.get_referents(cache) if type(part) not in SCALARS and not is_own(part)]
    table = [part for part in parts if type(part) is dict][-1]
    return table, [part for part in parts if part is not table]


def held_by(cache: Any) -> list[Any]:
    table, beside = insides(cache)
    return [*table, *table.values(), *beside]


def evictions(cache: Any) -> int:
    info = cache.cache_info()
    return int(info.misses - info.currsize) if info.maxsize else 0
