"""What `td.autocast` and `td.use_backend` return."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, Self, TypeVar

from tracedispatch.jit.compiled import check_callable
from tracedispatch.jit.trace import recognising

P = ParamSpec("P")
R = TypeVar("R")


class Scoped:
    """Use it as `with scope:`, or as `scope(fn)`, which also recognises the composites in `fn`."""

    def __init__(self, name: str, guard: Callable[[], AbstractContextManager[Any]]) -> None:
        self._name, self._guard = name, guard
        self._thread = threading.local()

    def __enter__(self) -> Self:
        (guard := self._guard()).__enter__()
        vars(self._thread).setdefault("guards", []).append(guard)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._thread.guards.pop().__exit__(*exception)

    def __call__(self, fn: Callable[P, R]) -> Callable[P, R]:
        check_callable(fn, self._name)
        inner = recognising(fn)

        @functools.wraps(fn, updated=())
        def within(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                return inner(*args, **kwargs)  # type: ignore[no-any-return]

        return within

    def __repr__(self) -> str:
        return self._name
