"""The bounded cache. Where a function's arguments are the key, `functools.lru_cache` does the same."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_clock = itertools.count()
_shared: list[LRU[Any]] = []


class LRU(Generic[T]):
    """Keeps the `size` values that were used last. Safe from many threads."""

    def __init__(self, size: int, *, shared: bool = False) -> None:
        """A `shared` one serves the whole process, and `clear_shared` empties it."""
        self._size = size
        # Each value with the time of its last use. Keys are slow to hash, so a hit does not reorder them.
        self._entries: dict[Hashable, list[Any]] = {}
        self._lock = threading.RLock()
        if shared:
            _shared.append(self)

    def get(self, key: Hashable) -> T | None:
        if (entry := self._entries.get(key)) is None:
            return None
        entry[1] = next(_clock)
        return entry[0]  # type: ignore[no-any-return]

    def put(self, key: Hashable, value: T) -> T:
        with self._lock:
            self._entries[key] = [value, next(_clock)]
            if len(self._entries) > self._size:
                self.discard(min(self._entries.copy().items(), key=lambda item: item[1][1])[0])
        return value

    def get_or_make(self, key: Hashable, make: Callable[[], T]) -> T:
        """With None for a key, nothing is kept."""
        if key is None:
            return make()
        return self.put(key, make()) if (value := self.get(key)) is None else value

    def discard(self, key: Hashable) -> None:
        self._entries.pop(key, None)  # without the lock, since a finaliser may call it in any thread

    def values(self) -> list[T]:
        """In the order in which their keys first came."""
        return [entry[0] for entry in self._entries.copy().values()]

    def items(self) -> list[tuple[Any, T]]:
        return [(key, entry[0]) for key, entry in self._entries.copy().items()]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def __len__(self) -> int:
        return len(self._entries)


def clear_shared() -> None:
    for cache in _shared:
        cache.clear()
