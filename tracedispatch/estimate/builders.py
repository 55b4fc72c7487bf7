"""Builders: users' functions that make a step and its arguments, from any of `mesh`, `batch` and `dtype`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from tracedispatch.capture.state.call import function_name

Builder = Callable[..., Any]


class BuilderError(TypeError):
    """A builder takes or returns the wrong things."""


def takes(build: Builder, name: str) -> bool:
    return name in inspect.signature(build).parameters


def default_of(build: Builder, name: str) -> Any:
    """None if it has none."""
    parameter = inspect.signature(build).parameters.get(name)
    return None if parameter is None or parameter.default is parameter.empty else parameter.default


def check_call(build: Builder, *args: Any, **settings: Any) -> None:
    try:
        inspect.signature(build).bind(*args, **settings)
    except TypeError as error:
        given = ", ".join([*["a mesh"] * len(args), *settings]) or "no arguments"
        raise BuilderError(f"{function_name(build)} cannot be called with {given}: {error}.") from None


def step_of(build: Builder, *args: Any, **settings: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    check_call(build, *args, **settings)
    match made := build(*args, **settings):
        case (step, [*arguments]) if callable(step):
            return step, tuple(arguments)
    raise BuilderError(
        f"{function_name(build)} must return a function and a tuple of its arguments, as in "
        f"`return step, (model, x)`. It returned a {type(made).__name__}."
    )


def check_count(value: Any, name: str) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be an int of at least 1, got {value!r}.")
    return value


def check_batch(build: Builder, batch: int | None) -> None:
    if batch is not None:
        check_call(build, None, batch=check_count(batch, "batch"))


def batch_for(build: Builder, batch: int | None, devices: int) -> int | None:
    """The one that is given, or the builder's own, or one for each device. None if it takes none."""
    return batch or default_of(build, "batch") or devices if takes(build, "batch") else None
