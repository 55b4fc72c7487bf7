"""Calling a function in a scope: a mode, `td.autocast` or `td.use_backend`."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, ParamSpec, Self, TypeVar

from tracedispatch._jax.top_level import allowing_meshes
from tracedispatch._jax.tracebacks import boundary, hide_frames
from tracedispatch.capture.state.call import Caller, check_callable
from tracedispatch.dispatch.operator import Operator
from tracedispatch.graph.graph import interpret
from tracedispatch.graph.recording import record_if_possible
from tracedispatch.modules.paths import has_transforms
from tracedispatch.rewrite.recognition import Composites, recognise

has_transforms(__file__)

P = ParamSpec("P")
R = TypeVar("R")
Seeks = Callable[[Operator], bool]
"""Says which composites to recognise."""


class Scoped:
    """Use it as `with scope:`, or as `scope(fn)`, which also recognises the composites in `fn`."""

    def __init__(
        self, name: str, guard: Callable[[], AbstractContextManager[Any]], seeks: Seeks = lambda op: True
    ) -> None:
        self._name, self._guard, self._seeks = name, guard, seeks
        self._thread = threading.local()

    def __enter__(self) -> Self:
        with ExitStack() as guards:
            guards.enter_context(allowing_meshes())
            guards.enter_context(self._guard())
            vars(self._thread).setdefault("guards", []).append(guards.pop_all())
        return self

    def __exit__(self, *exception: Any) -> None:
        self._thread.guards.pop().__exit__(*exception)
        hide_frames(exception[1] if exception else None)

    def __call__(self, fn: Callable[P, R]) -> Callable[P, R]:
        check_callable(fn, self._name)
        inner = recognising(fn, self._seeks)

        @boundary
        @functools.wraps(fn, updated=())
        def within(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                return inner(*args, **kwargs)  # type: ignore[no-any-return]

        return within

    def __repr__(self) -> str:
        return self._name


def recognising(fn: Callable[..., Any], seeks: Seeks = lambda op: True) -> Callable[..., Any]:
    """`fn`, run as a graph with its composites recognised. One that reads values runs as it is."""

    def run(*args: Any, **kwargs: Any) -> Any:
        call = Caller(fn, keyed=False)(args, kwargs)
        if (recorded := record_if_possible(call)) is None:
            return fn(*args, **kwargs)
        graph = recognise(recorded[0], Composites(lambda op, root: seeks(op)))
        return call.deliver(recorded[1], interpret(graph, call.leaves))

    return run
