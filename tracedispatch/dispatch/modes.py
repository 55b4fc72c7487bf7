"""Python modes: objects that are handed every operator call made in their scope."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, ClassVar, ParamSpec, Self, TypeVar

from tracedispatch._jax import core
from tracedispatch._jax.core import set_current_trace
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.results import check_results
from tracedispatch.dispatch.scope import Scope, current_scope, register_builtin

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

    key: ClassVar[Key] = Key.Python

    def dispatch(self, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        """Return the call's result, or a list for several, with the shapes and dtypes that `op` gives.

        This mode is off while the method runs, so `op(*args, **params)` continues below it.
        """
        return op(*args, **params)

    def __enter__(self) -> Self:
        if self.key not in (Key.Python, Key.PreDispatch):
            raise ValueError(f"{type(self).__name__}.key is {self.key!r}, not Key.Python or Key.PreDispatch.")
        scope = current_scope()
        stack = (*scope.state.held.get(self.key, ()), self)
        guard = set_current_trace(scope.with_state(scope.state.including(self.key, stack)))
        _entered.stack.append((self, guard))
        guard.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        if not _entered.stack or _entered.stack[-1][0] is not self:
            raise RuntimeError(
                f"{type(self).__name__} is not the innermost mode of this thread. "
                "Modes must be left in the reverse of the order in which they were entered."
            )
        _entered.stack.pop()[1].__exit__(*exception)

    def __call__(self, fn: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(fn, updated=())
        def within(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                return fn(*args, **kwargs)

        return within


def _handler_scope(key: Key, scope: Scope) -> Scope:
    """What a handler runs under: its mode is off the stack, and the keys above have had their turn."""
    outer = scope.state.held[key][:-1]
    state = scope.state.including(key, outer) if outer else scope.state.without(key)
    return scope.with_state(state.excluding(key.above))


def _run_mode(key: Key, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
    scope = current_scope()
    modes = scope.state.held.get(key)
    if not modes:
        return scope.dispatch_below(key, op, args, params)
    mode = modes[-1]
    args = tuple(map(core.with_shape, args))
    with set_current_trace(scope.derived(key, functools.partial(_handler_scope, key)).or_parent):
        out = mode.dispatch(op, args, dict(params))
    if out is NotImplemented:
        raise TypeError(
            f"{type(mode).__name__} returned NotImplemented for {op.name}, and nothing else takes it."
        )
    with set_current_trace(scope.beneath):
        return check_results(mode, op, args, params, out)


def python_modes(op: Operator, args: tuple[Any, ...], params: Params) -> Any:
    return _run_mode(Key.Python, op, args, params)


def pre_dispatch_modes(op: Operator, args: tuple[Any, ...], params: Params) -> Any:
    return _run_mode(Key.PreDispatch, op, args, params)


register_builtin(Key.Python, python_modes)
register_builtin(Key.PreDispatch, pre_dispatch_modes)
