"""The fallbacks of the keys that run a user's Python, and the guards that go with them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tracedispatch._jax.core import set_current_trace
from tracedispatch.dispatch import values
from tracedispatch.dispatch.backend import backend_of
from tracedispatch.dispatch.dispatcher import current_scope
from tracedispatch.dispatch.guards import changed_state
from tracedispatch.dispatch.handlers import handling, run_handlers
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.results import check_results
from tracedispatch.dispatch.table import register_builtin


def modes_then_values(op: Operator, args: tuple[Any, ...], params: Params) -> Any:
    scope = current_scope()
    if scope.state.held.get(Key.Python) or values.any_wrapped(op.pack(args, params)[0]):
        return run_handlers(scope, op, args, params, None, Key.Python)
    return scope.dispatch_below(Key.Python, op, args, params)


def pre_dispatch_modes(op: Operator, args: tuple[Any, ...], params: Params) -> Any:
    scope = current_scope()
    if not scope.state.held.get(Key.PreDispatch):
        return scope.dispatch_below(Key.PreDispatch, op, args, params)
    return run_handlers(scope, op, args, params, None, Key.PreDispatch)


def take_snapshot(op: Operator, args: tuple[Any, ...], params: Params) -> Any:
    scope, outer = current_scope(), handling.snapshot
    handling.snapshot = outer or scope
    try:
        return scope.dispatch_below(Key.PythonTLSSnapshot, op, args, params)
    finally:
        handling.snapshot = outer


@contextmanager
def restore_snapshot() -> Iterator[None]:
    """A context manager for a handler, which reactivates the keys that were active when its call began.

    A handler normally runs with the keys above its own, such as `Autocast`, turned off. The modes whose
    handlers are running stay off here too.
    """
    if (snapshot := handling.snapshot) is None:
        raise RuntimeError("td.restore_snapshot() is for use inside the dispatch method of a mode or value.")
    scope, taken = current_scope(), snapshot.state
    state = scope.state._replace(excluded=taken.excluded)
    for key in taken.included - {Key.Python, Key.PreDispatch, Key.Tracer} - state.included:
        state = state.including(key, taken.held.get(key))
    with set_current_trace(scope.with_state(state)):
        yield


Selector = Callable[[Operator, tuple[Key, ...]], Key | Callable[..., Any] | None]


def python_dispatcher(fn: Selector) -> Any:
    """A context manager in which `fn(op, keys)` selects the kernel for each call.

    `keys` are the call's remaining keys, highest first and ending with its backend. Return one of them to
    continue there, a function to run as the kernel, or None for the usual choice.
    """
    if not callable(fn):
        raise TypeError(f"td.python_dispatcher takes a function, got a {type(fn).__name__}.")
    return changed_state(lambda state: state.including(Key.PythonDispatcher, fn))


def select_in_python(op: Operator, args: tuple[Any, ...], params: Params) -> Any:
    scope = current_scope()
    select = scope.state.held.get(Key.PythonDispatcher)
    keys = scope.keys_for(op.pack(args, params)[0])[1:]
    if select is None:
        return scope.dispatch(op, args, params, keys)
    with set_current_trace(scope.with_state(scope.state.without(Key.PythonDispatcher)).or_parent):
        choice = select(op, (*keys, scope.state.backend or backend_of(args)))
        if callable(choice):
            return check_results("The Python dispatcher's kernel", op, args, params, choice(*args, **params))
    if choice is None:
        return scope.dispatch(op, args, params, keys)
    if not isinstance(choice, Key) or not (choice.is_backend or choice in keys):
        raise TypeError(
            f"The Python dispatcher chose {choice!r} for {op.name}. It must return one of the keys that "
            "it is given, a function or None."
        )
    skipped = () if choice.is_backend else keys[keys.index(choice) :]
    return scope.redispatch(op, frozenset({choice, *skipped}), args, params)


register_builtin(Key.PythonDispatcher, select_in_python)
register_builtin(Key.PreDispatch, pre_dispatch_modes)
register_builtin(Key.PythonTLSSnapshot, take_snapshot)
register_builtin(Key.Python, modes_then_values)
