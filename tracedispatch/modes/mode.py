"""Python modes: objects that are handed every operator call made in their scope."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, ParamSpec, Self, TypeVar

from tracedispatch._jax.core import set_current_trace
from tracedispatch._jax.top_level import allowing_meshes
from tracedispatch._jax.tracebacks import boundary, hide_frames
from tracedispatch.dispatch import python_keys  # noqa: F401  (registers the fallbacks that run modes)
from tracedispatch.dispatch.dispatcher import current_scope
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.modes.scoped import recognising
from tracedispatch.modules.paths import naming_modules

P = ParamSpec("P")
R = TypeVar("R")


class _Entered(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[Mode, Any]] = []


_entered = _Entered()


class Mode:
    """Intercepts the operators of unmodified JAX code. Subclass it and override `dispatch`.

    Use it as `with mode:`, or as `mode(fn)`, which returns a function. It sees inside jit, scan, while,
    cond, checkpoint and custom derivatives, and the backward pass of a gradient taken in its scope. Modes
    nest, the innermost first, and apply only to the thread that entered them.
    """

    key: Key = Key.Python
    """Set it to `Key.PreDispatch` to see a composite such as softmax as one call, not as its primitives.

    Composites are then recognised in a function that is wrapped as `mode(fn)`.
    """

    module_paths: bool = False
    """Set it to get NNX modules' paths in `td.context().module`. Compiled functions are then traced again."""

    bookkeeping: bool = False
    """Set it to also see the operators that slice a loop's inputs and stack its outputs."""

    _opens_shard_maps: bool = False

    def dispatch(self, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        """Return the call's result, or a list for several, with the shapes and dtypes that `op` gives.

        This mode is off while the method runs, so `op(*args, **params)` passes the call on.
        """
        return op(*args, **params)

    def __enter__(self) -> Self:
        if self.key not in (Key.Python, Key.PreDispatch):
            raise ValueError(f"{type(self).__name__}.key is {self.key!r}, not Key.Python or Key.PreDispatch.")
        scope = current_scope()
        stack = (*scope.state.held.get(self.key, ()), self)
        with ExitStack() as guards:
            guards.enter_context(allowing_meshes())
            if self.module_paths:
                guards.enter_context(naming_modules())
            guards.enter_context(set_current_trace(scope.with_state(scope.state.including(self.key, stack))))
            _entered.stack.append((self, guards.pop_all()))
        return self

    def __exit__(self, *exception: Any) -> None:
        if not _entered.stack or _entered.stack[-1][0] is not self:
            raise RuntimeError(
                f"{type(self).__name__} is not the innermost mode of this thread. "
                "Modes must be left in the reverse of the order in which they were entered."
            )
        _entered.stack.pop()[1].__exit__(*exception)
        hide_frames(exception[1] if exception else None)

    def __call__(self, fn: Callable[P, R]) -> Callable[P, R]:
        inner = recognising(fn) if self.key is Key.PreDispatch else fn

        @boundary
        @functools.wraps(fn, updated=())
        def within(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                return inner(*args, **kwargs)

        return within
