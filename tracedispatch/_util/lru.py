"""A bounded cache, for values whose key is not the arguments that make them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    _all: ClassVar[list[Recent[Any]]] = []

    def __init__(self, size: int) -> None:
        self._all.append(self)
        self._slot: Any = functools.lru_cache(size)(lambda key: [])

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """With None for a key, nothing is kept."""
        if key is None:
            return make()
        if not (slot := self._slot(key)):
            slot.append(make())
        return slot[0]  # type: ignore[no-any-return]

    @classmethod
    def clear_all(cls) -> None:
        for each in cls._all:
            each._slot.cache_clear()
