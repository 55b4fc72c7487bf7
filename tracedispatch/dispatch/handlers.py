"""Handing one call to a mode, and then to the values among its arguments."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

from tracedispatch._jax import core
from tracedispatch._jax.core import Aval
from tracedispatch.dispatch import values
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.results import check_results
from tracedispatch.dispatch.scope import Scope

_NUMBERS = (int, float, complex)


class _Thread(threading.local):
    snapshot: Scope | None = None
    """The scope in which the call that is being handled entered the dispatcher."""


handling = _Thread()


def _handler_scope(key: Key, scope: Scope) -> Scope:
    """What a handler runs under: its mode is off the stack, and the keys above have had their turn."""
    outer = scope.state.held.get(key, ())[:-1]
    state = scope.state.including(key, outer) if outer else scope.state.without(key)
    return scope.with_state(state.excluding(key.above))


_HANDLER_SCOPES = {key: functools.partial(_handler_scope, key) for key in (Key.Python, Key.PreDispatch)}


def run_handlers(
    scope: Scope, op: Operator, args: Sequence[Any], params: Params, avals: Sequence[Aval] | None, key: Key
) -> Any:
    """Give a call to the innermost mode at `key`, then to its values. `avals` are its results', if known."""
    modes = scope.state.held.get(key)
    for arg in args:
        if isinstance(arg, _NUMBERS):
            args = tuple(map(core.with_shape, args))
            break
    outer_snapshot = handling.snapshot
    handling.snapshot = outer_snapshot or scope
    previous = core.swap_trace(scope.derived(key, _HANDLER_SCOPES[key]).or_parent)
    try:
        author, out = (
            (modes[-1], modes[-1].dispatch(op, tuple(args), params.copy()))
            if modes
            else (None, NotImplemented)
        )
        if out is NotImplemented:
            if key is Key.Python and scope.state.values and values.any_wrapped(op.pack(args, params)[0]):
                author, out = values.dispatch_to_values(op, args, params)
            elif key is Key.PreDispatch:
                return op(*args, **params)
            else:
                raise TypeError(
                    f"{type(author).__name__} returned NotImplemented for {op.name}, which hands it to the "
                    "td.Value arguments, but there are none. Return op(*args, **params) to let it through."
                )
        is_one_array = type(out) is core.ConcreteArray and op.has_one_result
        if is_one_array and out.aval is (avals[0] if avals else op._known_type(args, params)):
            return out
        core.swap_trace(scope.beneath)
        return check_results(author, op, args, params, out)
    finally:
        core.swap_trace(previous)
        handling.snapshot = outer_snapshot
