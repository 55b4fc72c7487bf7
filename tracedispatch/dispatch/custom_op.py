"""`td.custom_op`: an operator from one annotated function."""

from __future__ import annotations

import collections.abc
import functools
import inspect
import types
import typing
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.library import Library
from tracedispatch.dispatch.operator import DefinedOperator
from tracedispatch.dispatch.schema import Schema

REGISTERS_FOR_CALLER = True
_SIMPLE = {int: "int", float: "float", bool: "bool", str: "str", complex: "complex", Any: "Any"}
_LISTS = (list, tuple, collections.abc.Sequence)


def custom_op(name: str, *, host: bool = False) -> Callable[[Callable[..., Any]], DefinedOperator]:
    """Decorator that makes a function an operator, which works under `jax.jit`, `vmap`, `grad` and `scan`.

    `name` is "namespace::name", with the schema taken from the annotations, or a whole schema. With `host`,
    the function gets NumPy arrays, and its result is shaped like its first argument unless it is given a
    shape rule. Defining the name again replaces the operator.
    """
    if not isinstance(name, str) or "::" not in name:
        raise ValueError(f'td.custom_op takes a name such as "mylib::scale", got {name!r}.')

    def define(fn: Callable[..., Any]) -> DefinedOperator:
        schema = Schema.parse(name if "(" in name else name + _signature(fn))
        library = Library(schema.namespace or "")
        op = library.define(schema)
        arrays = [argument.name or "" for argument in schema.arguments if argument.holds_arrays]

        @functools.wraps(fn, updated=())
        def kernel(*args: Any, **params: Any) -> Any:
            given = dict(zip(arrays, args)) | params
            positional = [given.pop(a.name or "") for a in schema.arguments if not a.keyword_only]
            return fn(*positional, **given)

        library.impl(op, Key.XLA, host=host)(kernel)
        op.__doc__ = fn.__doc__
        return op

    return define


def _signature(fn: Callable[..., Any]) -> str:
    try:
        hints = typing.get_type_hints(fn, localns={"jax": jax, "np": np, "Array": jax.Array})
        parameters = inspect.signature(fn).parameters.values()
    except (NameError, TypeError, ValueError) as error:
        raise TypeError(f"The annotations of {fn!r} cannot be read ({error}). Give a whole schema.") from None
    parts: list[str] = []
    for parameter in parameters:
        what = f"The parameter {parameter.name} of {fn.__name__}"
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(f"{what} takes any number of values. Use one annotated list[jax.Array].")
        if parameter.name not in hints:
            raise TypeError(f"{what} needs an annotation, such as jax.Array or float.")
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        default = "" if parameter.default is parameter.empty else f"={_default(parameter.default, what)}"
        parts.append(f"{_type(hints[parameter.name], what)} {parameter.name}{default}")
    result, what = hints.get("return", jax.Array), f"The result of {fn.__name__}"
    several = typing.get_origin(result) is tuple and ... not in typing.get_args(result)
    returns = [_type(each, what) for each in (typing.get_args(result) if several else [result])]
    return f"({', '.join(parts)}) -> ({', '.join(returns)})"


def _type(hint: Any, what: str) -> str:
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if (
        hint in (jax.Array, np.ndarray)
        or origin is np.ndarray
        or getattr(origin, "__name__", "") == "NDArray"
    ):
        return "Tensor"
    if origin in (typing.Union, types.UnionType):
        others = [each for each in inner if each is not type(None)]
        if jax.Array in others or len(others) == 1:  # jax.typing.ArrayLike is a union
            return ("Tensor" if jax.Array in others else _type(others[0], what)) + "?" * (
                len(others) < len(inner)
            )
    if origin in _LISTS and len(items := set(inner) - {...}) == 1:
        return _type(items.pop(), what) + "[]"
    if hint in _SIMPLE:
        return _SIMPLE[hint]
    raise TypeError(
        f"{what} is annotated {hint!r}, which a schema cannot express. Use jax.Array, int, float, bool, str "
        "or Any, a list of one, or an optional one."
    )


def _default(value: Any, what: str) -> str:
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(_default(item, what) for item in value)}]"
    if value is None or type(value) in (int, float, bool, str):
        return repr(value)
    raise TypeError(f"{what} has the default {value!r}, which a schema cannot express.")
