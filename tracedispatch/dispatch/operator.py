"""Operators: one for each JAX primitive, and one for each schema defined in a library."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

import jax

from tracedispatch._jax.core import (
    ConcreteArray,
    HostArray,
    Primitive,
    abstract_eval,
    is_evaluating,
    vary_together,
)
from tracedispatch._jax.primitives import forget_types, holds_code, quick_kernel
from tracedispatch._jax.source import line_of
from tracedispatch._util.lru import LRU
from tracedispatch.dispatch.keys import Key, all_keys
from tracedispatch.dispatch.listing import DispatchTable
from tracedispatch.dispatch.schema import Argument, Schema
from tracedispatch.dispatch.table import Kind, Registration, RuleKind, Slot, registry

Params = dict[str, Any]

F = TypeVar("F", bound=Callable[..., Any])

REGISTERS_FOR_CALLER = True
"""A module that has this name is passed over in the search for the line that made a registration."""
_ARRAYS = frozenset({ConcreteArray, HostArray})
COMPOSITES = "nn"
_MAX_TYPES = 512
_read_aval = operator.attrgetter("aval")
_LAYOUT = "arguments"
"""The param in which a defined operator's primitive keeps the None and list structure of its arrays."""


class Dispatch(Protocol):
    """The dispatcher, as the operators that it makes call it."""

    def bind(self, primitive: Primitive, arrays: Sequence[Any], params: Params) -> Any: ...
    def current(self) -> Any: ...


class Operator:
    """A JAX primitive, a composite or a custom operator. Arrays are positional, and params are keywords."""

    def __init__(self, primitive: Primitive, schema: Schema, dispatcher: Dispatch) -> None:
        self._dispatcher = dispatcher
        self.primitive = primitive
        self.schema = schema
        self.name = schema.full_name
        self.has_one_result = not primitive.multiple_results
        self._quick = quick_kernel(primitive)
        self._types: LRU[Any] = LRU(_MAX_TYPES)

    def __call__(self, /, *args: Any, **params: Any) -> Any:
        if self._quick is not None and is_evaluating() and _ARRAYS.issuperset(map(type, args)):
            return self._quick(*args, **params)
        return self._dispatcher.bind(self.primitive, args, params)

    def _known_type(self, args: Sequence[Any], params: Params) -> Any:
        """The result's type, remembered from call to call. None if that would not be quick and sure."""
        if self._quick is None or not _ARRAYS.issuperset(map(type, args)):
            return None
        key = (*map(_read_aval, args), *params.values())
        if (aval := self._types.get(key)) is None and not holds_code(params):
            aval = self._types.put(key, abstract_eval(self.primitive, list(key[: len(args)]), params)[0][0])
        return aval

    def pack(self, args: Sequence[Any], params: Params) -> tuple[Sequence[Any], Params]:
        """Convert a call's arguments and params to the form that the JAX primitive takes."""
        return args, params

    def unpack(self, args: Sequence[Any], params: Params) -> tuple[Sequence[Any], Params]:
        """Convert the primitive's arguments and params to the form that kernels and handlers get."""
        return args, params

    def redispatch(self, keys: Iterable[Key], /, *args: Any, **params: Any) -> Any:
        """Continue this call at the highest of `keys` that is active, as in `td.Key.Autocast.below`.

        Only this call skips the keys above; operators that the next kernel calls start from the top.
        """
        return self._dispatcher.current().redispatch(self, frozenset(keys), args, params)

    def dispatch_table(self) -> DispatchTable:
        """The kernels and fallbacks that a call would try at each key, and where each was registered."""
        keys = (key for key in all_keys() if not key.is_added or registry.at(self, key))
        return DispatchTable(self.schema, {key: registry.candidates(self, key) for key in keys})

    def __repr__(self) -> str:
        return self.name


class DefinedOperator(Operator):
    """An operator with a full schema, which fills in defaults and allows None and lists among the arrays."""

    def __call__(self, /, *args: Any, **params: Any) -> Any:
        latest = self._latest
        arrays, params = latest.pack(args, params)
        return self._dispatcher.bind(latest.primitive, vary_together(arrays), params)

    @property
    def _latest(self) -> DefinedOperator:
        """The definition that this name has now. Calls go to it, so an old reference never goes stale."""
        return definitions.get(self.name, [self])[-1]

    def _rule(self, kind: RuleKind) -> Any:
        """The newest shape or batching rule, or None."""
        return next((entry.fn for entry in registry.at(self, kind)), None)

    def _own_derivative(self, params: Params) -> Callable[..., Any] | None:
        """The operator as a `custom_vjp` of its arrays, if JAX is to differentiate it by a formula."""
        return next((entry.fn(self, params) for entry in registry.at(None, "derivative")), None)

    def register_shape(self, rule: F) -> F:
        """Decorator for `rule(*args, **params)`, which gives the results' shapes and dtypes.

        The rule's array arguments have only `.shape` and `.dtype`. It returns a `jax.ShapeDtypeStruct`, or
        any object with those two attributes, for each result.
        """
        register("shape", self, "shape", rule)
        return rule

    def register_batching(self, rule: F) -> F:
        """Decorator for `rule(args, axes, **params)`, which returns the result and its batch axis.

        `axes` has each argument's batch axis, or None. Without a rule, `vmap` loops over the batch.
        """
        register("batching", self, "batching", rule)
        return rule

    def register_axes(self, rule: F) -> F:
        """Decorator for `rule(*args, **params)`, which returns a call's `td.AxisRule`, or None for none.

        Its arguments have only `.shape` and `.dtype`. Under `pad=`, a size may be a symbol.
        """
        register("axes", self, "axes", rule)
        return rule

    def register_flops(self, rule: F) -> F:
        """Decorator for `rule(*args, **params)`, which returns a call's FLOPs. A multiply-add is 2.

        Its arguments have only `.shape` and `.dtype`. `td.profile` and `td.estimate` count an operator that
        has a decomposition by its parts instead.
        """
        register("flops", self, "flops", rule)
        return rule

    def _complete(self, args: Sequence[Any], params: Params) -> tuple[tuple[Any, ...], Params]:
        """Match a call to the schema: its array arguments in order, and all its params by name."""
        positional = [a.name or "" for a in self.schema.arguments if not a.keyword_only]
        arrays_alone = [a.name or "" for a in self.schema.arguments if a.holds_arrays]
        if len(args) == len(arrays_alone) == len(self.schema.arguments) - len(
            params
        ) and params.keys().isdisjoint(arrays_alone):
            positional = (
                arrays_alone  # as kernels and handlers get a call, wherever the schema has its params
            )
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
                named[name] = self._param(argument, value)
        return tuple(arrays), named

    def _arrays(self, argument: Argument, value: Any) -> Any:
        if value is None and argument.optional:
            return None
        if value is None or argument.is_list != isinstance(value, (list, tuple)):
            self._refuse(f"expects {argument.type} for {argument.name!r}, got {type(value).__name__}")
        return list(value) if argument.is_list else value

    def _param(self, argument: Argument, value: Any) -> Any:
        """A param in its declared type, since JAX's caches take 1, 1.0 and True for one value."""
        if value is None and argument.optional:
            return None
        convert = _CONVERSIONS.get(argument.type.rstrip("?"), _frozen)
        try:
            value = convert(value)
            hash(value)
        except (TypeError, ValueError):
            self._refuse(
                f"expects a constant {argument.type} for {argument.name!r}, got {type(value).__name__}; "
                "a value that is traced must be declared a Tensor"
            )
        return value

    def _refuse(self, problem: str) -> NoReturn:
        raise TypeError(f"{self.name} {problem}. Its schema is {self.schema}")

    def pack(self, args: Sequence[Any], params: Params) -> tuple[Sequence[Any], Params]:
        args, params = self._complete(args, params)
        is_array = lambda x: x is not None and x is not args and not isinstance(x, list)
        arrays, layout = jax.tree.flatten(args, is_leaf=is_array)
        nested = any(arg is None or isinstance(arg, list) for arg in args)
        return arrays, params | {_LAYOUT: layout} if nested else params

    def unpack(self, args: Sequence[Any], params: Params) -> tuple[Sequence[Any], Params]:
        if _LAYOUT not in params:
            return args, params
        named = dict(params)
        return named.pop(_LAYOUT).unflatten(args), named


def is_composite(op: Operator) -> bool:
    """Whether it is one of the operators that are recognised in graphs, and mean their decompositions."""
    return op.schema.namespace == COMPOSITES


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "int": operator.index,
    "float": lambda x: float(x * 1.0),
    "bool": bool,
}


def register(
    kind: Kind, op: Operator | None, slot: Slot, fn: Callable[..., Any], differentiable: bool = True
) -> Callable[[], None]:
    """Add a registration, noting the user's line, and return the function that removes it."""
    if not callable(fn):
        raise TypeError(f"A {kind} must be callable, got {type(fn).__name__}.")
    frame: Any = sys._getframe(1)
    while frame.f_back is not None and "REGISTERS_FOR_CALLER" in frame.f_globals:
        frame = frame.f_back
    where, module = line_of(frame.f_code, frame.f_lasti), frame.f_globals.get("__name__") or ""
    entry = Registration(kind, fn, where, differentiable, module.startswith("tracedispatch.nn."))
    remove = registry.add(op, slot, entry)
    if isinstance(op, DefinedOperator) and not is_composite(op):
        forget_types()
    return remove


definitions: dict[str, list[DefinedOperator]] = {}
"""The definitions of each name, oldest first."""
