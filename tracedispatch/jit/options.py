"""The options of `jax.jit`, translated from a function's arguments to a call's flat list of arrays."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import jax

from tracedispatch._jax import nnx
from tracedispatch.compile.options import CompileOptions
from tracedispatch.jit.buckets import Pad
from tracedispatch.state.call import Call, StaticArg, function_name, parameter_names
from tracedispatch.state.changes import Changes, Updates
from tracedispatch.state.templates import Leaf

UNSET: Any = type("Unset", (), {"__repr__": lambda self: "<unset>"})()


class Arguments:
    """Some of a function's arguments, whether they are passed by position or by keyword."""

    def __init__(self, fn: Callable[..., Any], option: str, numbers: Any, names: Any) -> None:
        numbers = _as_tuple(numbers, int, f"{option}_argnums")
        names = _as_tuple(names, str, f"{option}_argnames")
        positional = parameter_names(fn)
        try:
            parameters = inspect.signature(fn).parameters
        except (TypeError, ValueError):
            pass
        else:
            kinds = {parameter.kind for parameter in parameters.values()}
            for number in numbers:
                if inspect.Parameter.VAR_POSITIONAL not in kinds and not -len(positional) <= number < len(
                    positional
                ):
                    raise ValueError(
                        f"{option}_argnums has {number}, but {function_name(fn)} takes "
                        f"{len(positional)} positional arguments."
                    )
            for name in names:
                if inspect.Parameter.VAR_KEYWORD not in kinds and name not in parameters:
                    raise ValueError(
                        f"{option}_argnames has {name!r}, which {function_name(fn)} does not take."
                    )
        self._members: set[int | str] = {*numbers, *names}
        self._members.update(
            x for pair in positional.items() if self._members.intersection(pair) for x in pair
        )

    def __bool__(self) -> bool:
        return bool(self._members)

    def has(self, argument: int | str | None, positional_count: int) -> bool:
        from_end = argument - positional_count if isinstance(argument, int) else argument
        return argument in self._members or from_end in self._members

    def overlap(self, other: Arguments) -> set[int | str]:
        return self._members & other._members

    def wrap(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """Mark these arguments as static."""
        mark = lambda argument, value: StaticArg(value) if self.has(argument, len(args)) else value
        return [mark(*item) for item in enumerate(args)], {name: mark(name, x) for name, x in kwargs.items()}


def _as_tuple(value: Any, kind: type, option: str) -> tuple[Any, ...]:
    items = (
        ()
        if value is None
        else (value,)
        if isinstance(value, kind) or not isinstance(value, Iterable)
        else value
    )
    items = tuple(items)
    if not all(isinstance(item, kind) for item in items):
        raise TypeError(f"{option} must be one {kind.__name__} or a sequence of them, got {value!r}.")
    return items


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(CompileOptions):
    static: Arguments
    donated: Arguments
    in_shardings: Any = UNSET
    out_shardings: Any = UNSET
    bailout_depth: int = 12
    dynamic: Any = None
    pad: Pad | None = None
    updates: Updates = "all"
    side_effects: Literal["auto", "always", "once"] = "auto"

    @property
    def changes_nothing(self) -> bool:
        """Whether to call the function itself, on the caller's own objects, has the same outcome."""
        placed = self.in_shardings is not UNSET or self.out_shardings is not UNSET
        return self.updates == "all" and not placed and self.device is None

    def donated_leaves(self, call: Call) -> list[int]:
        if not self.donated:
            return []
        count = len(call.args)
        return [index for index, place in enumerate(call.places()) if self.donated.has(place.argument, count)]

    def input_shardings(self, call: Call) -> list[Any] | None:
        """One for each of the call's leaves. A sharding given for an NNX object holds for all its arrays."""
        if self.in_shardings is UNSET:
            return None
        if call.has_keywords:
            raise ValueError(f"{call.name} has in_shardings, so its arguments must be passed by position.")
        prefix = tuple(self.in_shardings) if isinstance(self.in_shardings, list) else self.in_shardings
        dynamic = tuple(arg for arg in call.args if type(arg) is not StaticArg)
        given = iter(_broadcast(prefix, dynamic, "in_shardings"))
        leaves = jax.tree.leaves(call.args, nnx.is_object)
        by_leaf = [None if type(leaf) is StaticArg else next(given) for leaf in leaves]
        filtered = [
            nnx.shardings_by_variable(leaf, given) if nnx.is_state_sharding(given) else None
            for leaf, given in zip(leaves, by_leaf)
        ]
        sources = [None] * call.plain + list(call.sources) + [None] * len(call.guards.inputs)

        def sharding(leaf: int | None, source: Any) -> Any:
            if leaf is None:
                return None
            return by_leaf[leaf] if (chosen := filtered[leaf]) is None else chosen.get(id(source))

        return [sharding(place.leaf, source) for place, source in zip(call.places(), sources)]

    def output_shardings(self, call: Call, changes: Changes, count: int) -> list[Any] | None:
        """One for each of `count` outputs. An updated variable keeps the sharding that it was given."""
        shardings = [None] * count
        if (inputs := self.input_shardings(call)) is not None:
            for holder, output in changes.writes:
                if isinstance(before := dict(call.layouts[holder][1])[nnx.VALUE], Leaf):
                    shardings[output] = inputs[call.plain + before.number]
        if self.out_shardings is UNSET:
            return shardings if any(sharding is not None for sharding in shardings) else None
        result = changes.result_tree.unflatten([object() for _ in changes.result_leaves])
        for index, sharding in enumerate(_broadcast(self.out_shardings, result, "out_shardings")):
            for number, each in _spread(sharding, call, changes, index, count):
                shardings[number] = each
        return shardings


def _spread(sharding: Any, call: Call, changes: Changes, index: int, count: int) -> list[tuple[int, Any]]:
    """The outputs in one leaf of a result, each with its part of `sharding`."""
    outputs = changes.outputs_in(changes.result_leaves[index])
    if not outputs or not nnx.is_state_sharding(sharding):
        return [(number, sharding) for number in outputs]
    made = changes.result_tree.flatten_up_to(changes.result_alone(range(count), call.objects()))[index]
    chosen = nnx.shardings_by_variable(made, sharding)
    variables = jax.tree.leaves(made, nnx.is_variable)
    numbered = ((nnx.read_value(each), chosen[id(each)]) for each in variables if id(each) in chosen)
    return [(number, each) for number, each in numbered if type(number) is int and number in outputs]


def _broadcast(prefix: Any, tree: Any, option: str) -> list[Any]:
    found: list[Any] = []
    spread = lambda sharding, subtree: found.extend([sharding] * len(jax.tree.leaves(subtree, nnx.is_object)))
    try:
        jax.tree.map(spread, prefix, tree, is_leaf=lambda x: x is None)
    except ValueError as error:
        raise ValueError(f"{option} must be a tree prefix of the values that it is for: {error}") from None
    return found
