"""Guards: the `with` blocks that change which keys are active."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax

from tracedispatch._jax import core
from tracedispatch._jax.core import set_current_trace
from tracedispatch.dispatch import context
from tracedispatch.dispatch.dispatcher import Dispatcher, Marks, current_scope
from tracedispatch.dispatch.keys import Key, check_key
from tracedispatch.dispatch.scope import F, Scope
from tracedispatch.dispatch.state import Ambient, State


@contextmanager
def changed_state(change: Callable[[State], State]) -> Iterator[None]:
    scope = current_scope()
    with set_current_trace(scope.with_state(change(scope.state))):
        yield


def current_ambient() -> Ambient | None:
    trace = core.current_trace()
    return trace.ambient if isinstance(trace, Scope) else None


def within(ambient: Ambient | None, fn: F) -> F:
    """`fn`, run in an ambient scope on top of whichever trace is current when it is called."""
    return fn if ambient is None else Dispatcher(core.eval_trace, ambient.state).carry(fn)


def including(*keys: Key) -> Any:
    """A context manager that activates `keys` for the calls inside it. A backend key replaces the backend."""
    valid = [check_key(key) for key in keys]
    return changed_state(lambda state: functools.reduce(State.including, valid, state))


@contextmanager
def excluding(*keys: Key) -> Iterator[None]:
    """A context manager that turns `keys` off for every call inside it, even inside `td.including`."""
    valid = frozenset(map(check_key, keys))
    scope = current_scope()
    with ExitStack() as stack:
        if scope.parent_trace is not core.eval_trace or scope.recorder is not None:
            # The scopes beyond a transformation get these calls later, if at all. JAX keeps names with them.
            Marks.in_use = True
            for key in sorted(valid, key=repr):
                if key.priority > Key.Tracer.priority:
                    stack.enter_context(jax.named_scope(context.MARK + key.name))
        stack.enter_context(changed_state(lambda state: state.excluding(valid)))
        yield
