"""Operators: one for each JAX primitive, and one for each schema defined in a library."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from tracedispatch._jax.core import Primitive
from tracedispatch._jax.primitives import known_primitives
from tracedispatch.dispatch.keys import Key, all_keys
from tracedispatch.dispatch.schema import Argument, Schema
from tracedispatch.dispatch.table import Registration, fallthrough, registry

Params = dict[str, Any]

_LAYOUT = "arguments"
"""The param in which a defined operator's primitive keeps the None and list structure of its arrays."""


class Operator:
    """Something that the dispatcher can run. Arrays are positional, and params are keywords."""

    def __init__(self, primitive: Primitive, schema: Schema) -> None:
        self.primitive = primitive
        self.schema = schema
        self.name = schema.full_name

    def __call__(self, *args: Any, **params: Any) -> Any:
        return self.primitive.bind(*args, **params)

    def pack(self, args: Sequence[Any], params: Params) -> tuple[Sequence[Any], Params]:
        """A call's arguments and params as its primitive takes them."""
        return args, params

    def unpack(self, args: Sequence[Any], params: Params) -> tuple[Sequence[Any], Params]:
        """A primitive's arguments and params as kernels and handlers get them."""
        return args, params

    def redispatch(self, keys: Iterable[Key], *args: Any, **params: Any) -> Any:
        """Continue this call at the highest of `keys` that is active, as in `td.Key.Autocast.below`.

        Only this call skips the keys above; operators that the next kernel calls start from the top.
        """
        from tracedispatch.dispatch.scope import current_scope  # which is built on this module

        return current_scope().redispatch(self, frozenset(keys), args, params)

    def dispatch_table(self) -> DispatchTable:
        """What a call would try at each key, and where that was registered."""
        return DispatchTable(self, {key: registry.candidates(self, key) for key in all_keys()})

    def __repr__(self) -> str:
        return self.name


class DefinedOperator(Operator):
    """An operator with a full schema, which fills in defaults and allows None and lists among the arrays."""

    def __call__(self, *args: Any, **params: Any) -> Any:
        arrays, params = self.pack(args, params)
        return self.primitive.bind(*arrays, **params)

    def complete(self, args: Sequence[Any], params: Params) -> tuple[tuple[Any, ...], Params]:
        """Match a call to the schema: its array arguments in order, and all its params by name."""
        positional = [a.name or "" for a in self.schema.arguments if not a.keyword_only]
        if len(args) > len(positional):
            self._refuse(f"takes {len(positional)} positional arguments but got {len(args)}")
        given = dict(zip(positional, args))
        if twice := given.keys() & params.keys():
            self._refuse(f"got {min(twice)!r} twice")
        given |= params
        if unknown := given.keys() - {a.name for a in self.schema.arguments}:
            self._refuse(f"has no argument {min(unknown)!r}")
        arrays, named = [], {}
        for argument in self.schema.arguments:
            name = argument.name or ""
            if name not in given and argument.default is None:
                self._refuse(f"is missing the argument {name!r}")
            value = given.pop(name) if name in given else argument.default_value
            if argument.holds_arrays:
                arrays.append(self._arrays(argument, value))
            else:
                named[name] = _frozen(value)
        return tuple(arrays), named

    def _arrays(self, argument: Argument, value: Any) -> Any:
        if value is None and argument.optional:
            return None
        if value is None or argument.is_list != isinstance(value, (list, tuple)):
            self._refuse(f"expects {argument.type} for {argument.name!r}, got {type(value).__name__}")
        return list(value) if argument.is_list else value

    def _refuse(self, problem: str) -> None:
        raise TypeError(f"{self.name} {problem}. Its schema is {self.schema}")

    def pack(self, args: Sequence[Any], params: Params) -> tuple[Sequence[Any], Params]:
        args, params = self.complete(args, params)
        is_array = lambda x: x is not None and x is not args and not isinstance(x, list)
        arrays, layout = jax.tree.flatten(args, is_leaf=is_array)
        nested = any(arg is None or isinstance(arg, list) for arg in args)
        return arrays, params | {_LAYOUT: layout} if nested else params

    def unpack(self, args: Sequence[Any], params: Params) -> tuple[Sequence[Any], Params]:
        if _LAYOUT not in params:
            return args, params
        params = dict(params)
        return params.pop(_LAYOUT).unflatten(args), params


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


class DispatchTable(dict[Key, tuple[Registration, ...]]):
    """For each key, what a call tries there, in order. It prints as a table."""

    def __init__(self, op: Operator, rows: dict[Key, tuple[Registration, ...]]) -> None:
        super().__init__(rows)
        self.op = op

    def __repr__(self) -> str:
        lines = [str(self.op.schema)]
        for key, entries in self.items():
            texts = [
                f"{'fallthrough' if e.fn is fallthrough else f'{e.kind} {e.name}':<34} {e.where}"
                for e in entries
            ]
            for index, text in enumerate(texts or ["nothing"]):
                lines.append(f"  {'  then' if index else key.name:<18} {text}")
        return "\n".join(lines)


_by_primitive: dict[Primitive, Operator] = {}
_defined: dict[str, DefinedOperator] = {}


def operator_for(primitive: Primitive) -> Operator:
    """The operator of any primitive. One that is met for the first time is called `lax::<its name>`."""
    op = _by_primitive.get(primitive)
    if op is None:
        result = Argument("Tensor[]" if primitive.multiple_results else "Tensor")
        schema = Schema("lax", primitive.name, None, (), (result,), any_arguments=True)
        op = _by_primitive.setdefault(primitive, Operator(primitive, schema))
    return op


def publish(op: DefinedOperator) -> None:
    _by_primitive[op.primitive] = _defined[op.name] = op


def withdraw(op: DefinedOperator) -> None:
    if _defined.get(op.name) is op:
        del _defined[op.name]


def all_operators() -> dict[str, Operator]:
    """Every operator that can be named now."""
    for primitive in known_primitives().values():
        operator_for(primitive)
    met = {op.name: op for op in reversed(list(_by_primitive.values())) if type(op) is Operator}
    lowered = {op.name: op for op in map(operator_for, known_primitives().values()) if type(op) is Operator}
    return met | lowered | _defined


def find_operator(name: str) -> Operator:
    """The operator called `name`, such as `lax::add`."""
    if name in _defined:
        return _defined[name]
    operators = all_operators()
    if name not in operators:
        nearest = difflib.get_close_matches(name, operators)
        hint = f" The nearest are {', '.join(nearest)}." if nearest else ""
        raise KeyError(f"There is no operator {name!r}.{hint}")
    return operators[name]
