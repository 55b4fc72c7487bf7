"""The options of `jax.jit`, translated from a function's arguments to a call's flat list of arrays."""

from __future__ import annotations

import dataclasses
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, SupportsIndex

from tracedispatch.capture import shardings
from tracedispatch.capture.state.call import Call, StaticArg, function_name, parameter_names
from tracedispatch.capture.state.changes import Changes, Updates
from tracedispatch.compile.options import CompileOptions
from tracedispatch.padding.buckets import Pad

UNSET: Any = type("Unset", (), {"__repr__": lambda self: "<unset>"})()


class Arguments:
    """Some of a function's arguments, whether they are passed by position or by keyword."""

    def __init__(self, fn: Callable[..., Any], option: str, numbers: Any, names: Any) -> None:
        are_both_given = numbers is not None and names is not None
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
        if not (option == "donate" and are_both_given):  # then JAX infers neither from the other
            pairs = [pair for pair in positional.items() if self._members.intersection(pair)]
            self._members.update(x for pair in pairs for x in pair)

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
    is_one = isinstance(value, kind) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0
    items = () if value is None else (value,) if is_one else tuple(value)
    if kind is int and all(isinstance(item, SupportsIndex) for item in items):
        return tuple(map(operator.index, items))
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
        return None if self.in_shardings is UNSET else shardings.of_inputs(self.in_shardings, call)

    def output_shardings(self, call: Call, changes: Changes, count: int) -> list[Any] | None:
        prefix = None if self.out_shardings is UNSET else self.out_shardings
        found = shardings.of_outputs(prefix, self.input_shardings(call), call, changes, count)
        return found if prefix is not None or any(each is not None for each in found) else None
