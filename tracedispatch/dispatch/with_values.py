"""Letting a function's arguments hold values, which `jax.numpy` would refuse as they are."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax

from tracedispatch._jax import nnx
from tracedispatch.capture.state import holders
from tracedispatch.capture.state.search import Guess
from tracedispatch.dispatch.guards import changed_state
from tracedispatch.dispatch.values import Value, ValueTracer, unwrap, wrap

P = ParamSpec("P")
R = TypeVar("R")


def with_values(fn: Callable[P, R]) -> Callable[P, R]:
    """Wrap `fn` so that it accepts `td.Value`s, such as int8 or LoRA weights, in place of arrays.

    The values may be in pytrees, and in NNX objects that are passed or captured. The result may hold values
    too. `td.jit`, `td.grad` and `td.trace` need no such wrapper.
    """

    @functools.wraps(fn, updated=())
    def carrying(*args: P.args, **kwargs: P.kwargs) -> R:
        return call_with_captured_values(fn, (), args, kwargs)  # type: ignore[no-any-return]

    return carrying


def call_with_captured_values(
    fn: Callable[..., Any], roots: Sequence[Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """`call_with_values`, for a caller that has not looked for the NNX objects that `fn` captures."""
    if Value._any_made:
        guess = Guess([fn])
        roots = [*roots, *(guess.values[source.index] for source in guess.objects)]
    return call_with_values(fn, roots, args, kwargs)


def call_with_values(fn: Callable[..., Any], roots: Sequence[Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `fn` with the values in its arguments and in the NNX objects `roots` wrapped."""
    if not Value._any_made:
        return fn(*args, **kwargs)
    given = (args, kwargs, list(roots))
    values, outer = _instances(given, Value), _instances(given, ValueTracer)
    if not values:
        return fn(*args, **kwargs)
    with changed_state(lambda state: state._replace(values=True)):
        # What an outer call wrapped stays wrapped, since its code goes on.
        release = lambda tracer: tracer if any(tracer is other for other in outer) else unwrap(tracer)
        try:
            args, kwargs, _ = substitute(given, Value, wrap)
            return substitute(fn(*args, **kwargs), ValueTracer, release)
        finally:
            substitute(given, ValueTracer, release)


def _instances(tree: Any, cls: type) -> list[Any]:
    found: list[Any] = []

    def note(instance: Any) -> Any:
        found.append(instance)
        return instance

    substitute(tree, cls, note)
    return found


def substitute(
    tree: Any, cls: type, convert: Callable[[Any], Any], is_holder: Callable[[Any], bool] = nnx.is_object
) -> Any:
    """`tree` with each instance of `cls` converted. In holders, that is done in place."""
    objects: dict[int, Any] = {}
    pending: list[Any] = []

    def rebuilt(value: Any) -> Any:
        leaves, structure = jax.tree.flatten(value, lambda x: isinstance(x, Value) or nnx.is_object(x))
        for leaf in filter(is_holder, leaves):
            if id(leaf) not in objects:
                objects[id(leaf)] = leaf
                pending.append(leaf)
        new = [convert(leaf) if isinstance(leaf, cls) else leaf for leaf in leaves]
        return value if all(map(operator.is_, new, leaves)) else structure.unflatten(new)

    result = rebuilt(tree)
    for obj in pending:
        items = holders.contents(obj)
        if changed := {key: new for key, old in items.items() if (new := rebuilt(old)) is not old}:
            holders.assign(obj, items | changed)
    return result
