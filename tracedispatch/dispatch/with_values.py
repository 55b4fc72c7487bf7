"""Letting a function's arguments hold values, which `jax.numpy` would refuse as they are."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

import jax

from tracedispatch._jax import nnx
from tracedispatch.capture.state import holders
from tracedispatch.capture.state.search import Guess
from tracedispatch.dispatch.dispatcher import current_scope
from tracedispatch.dispatch.guards import changed_state
from tracedispatch.dispatch.values import MakesValues, Updated, Value, ValueTracer, plain, unwrap, wrap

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
    found = _instances(given, (Value, ValueTracer, MakesValues, *_variable_types()))
    if not any(isinstance(each, (Value, MakesValues)) for each in found):
        return fn(*args, **kwargs)
    # What an outer call wrapped stays wrapped, since its code goes on.
    outer = {id(each) for each in found if type(each) is ValueTracer}
    variables = [each for each in found if nnx.is_variable(each) and isinstance(nnx.read_value(each), Value)]
    weights = [*map(nnx.read_value, variables)]

    def release(tracer: Any) -> Any:
        value = tracer if id(tracer) in outer else unwrap(tracer)
        return plain(tracer) if type(value) is Updated else value

    with accepting_values():
        try:
            args, kwargs, _ = substitute(given, Value, wrap)
            result = fn(*args, **kwargs)
            _check_variables(variables, weights)
            _check_result(result, [*given[0], *given[1].values()])
            return substitute(result, ValueTracer, release)
        finally:
            substitute(given, ValueTracer, release)


def accepting_values() -> AbstractContextManager[None]:
    """A scope in which wrapped values act as arrays."""
    return changed_state(lambda state: state._replace(values=True))


def accepts_values() -> bool:
    """Whether such a scope is innermost. Inside a JAX transformation within one, it is not."""
    return current_scope().state.values


def _variable_types() -> tuple[type, ...]:
    return (nnx.loaded().Variable,) if nnx.loaded() else ()


def _is_updated(leaf: Any) -> bool:
    return type(unwrap(leaf)) is Updated


def _check_variables(variables: Sequence[Any], weights: Sequence[Value]) -> None:
    """If an update has replaced a variable's weight, put all the weights back and raise."""
    if any(_is_updated(nnx.read_value(variable)) for variable in variables):
        for variable, weight in zip(variables, weights):
            nnx.write_value(variable, weight)
        Updated.refuse("")


def _check_result(result: Any, arguments: Sequence[Any]) -> None:
    """Raise if an updated weight is returned at the path that a value has within an argument."""
    if not any(map(_is_updated, jax.tree.leaves(result))):
        return
    updated = [path for path, leaf in jax.tree.leaves_with_path(result) if _is_updated(leaf)]
    for argument in arguments:
        for path, leaf in jax.tree.leaves_with_path(argument, lambda x: isinstance(x, Value)):
            if path and isinstance(leaf, Value) and any(each[-len(path) :] == path for each in updated):
                Updated.refuse(f" at {jax.tree_util.keystr(path)}")


def _instances(tree: Any, cls: Any) -> list[Any]:
    found: list[Any] = []

    def note(instance: Any) -> Any:
        found.append(instance)
        return instance

    substitute(tree, cls, note)
    return found


def substitute(
    tree: Any, cls: Any, convert: Callable[[Any], Any], is_holder: Callable[[Any], bool] = nnx.is_object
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
