"""Array-likes that dispatch by type, and the tracers that carry them through `jax.numpy`."""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

import jax

from tracedispatch._jax import core
from tracedispatch._jax import params as read
from tracedispatch._jax.core import Aval
from tracedispatch._jax.intercept import Carrier
from tracedispatch._jax.source import Origin, checks_numpy_arguments
from tracedispatch.capture.state import holders
from tracedispatch.capture.state.values import Static, is_array
from tracedispatch.dispatch.operator import Operator, Params

_registering = threading.Lock()


class Value:
    """An object that stands for an array, with its own rules for some operators.

    A subclass has an `aval` (anything with the array's `shape` and `dtype`), `materialize` and `dispatch`.
    It is a pytree. Unless you register it yourself, the attributes that hold arrays are its children.
    Its `shape`, `dtype`, `ndim` and `size` are the array's.
    """

    stacks: ClassVar[bool] = False
    """Set it if entry `i` of each array inside makes entry `i` of the value, so that `scan` can slice it."""

    _any_made: ClassVar[bool] = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Not at class creation, where it would clash with a decorator that registers the class.
        if not jax.tree_util.is_tree_node(cls):
            with _registering:
                if not jax.tree_util.is_tree_node(cls):
                    jax.tree_util.register_pytree_with_keys(
                        cls, _flatten_with_keys, _Unflatten(cls), _flatten
                    )
        Value._any_made = True
        return super().__new__(cls)

    def materialize(self) -> Any:
        """Return the plain array, for operators with no rule. Without this method, they raise TypeError."""
        return NotImplemented

    @classmethod
    def dispatch(cls, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        """Return the call's result, as arrays or values, or NotImplemented if there is no rule for it."""
        return NotImplemented

    if TYPE_CHECKING:
        shape: tuple[int, ...]
        dtype: Any
        ndim: int
        size: int
    else:
        __iter__ = None  # or `__getitem__` would make it iterable

        def __getattr__(self, name: str) -> Any:
            if name == "__jax_array__" and checks_numpy_arguments(sys._getframe(1)):
                _refuse(self)
            if name in ("shape", "dtype", "ndim", "size") and not hasattr(type(self), name):
                return getattr(type_of(self), name)
            if (
                not name.startswith("_")
                and hasattr(core.ConcreteArray, name)
                and not hasattr(type(self), name)
            ):
                raise AttributeError(f"{_not_an_array(self)} Outside them it has no attribute {name!r}.")
            return object.__getattribute__(self, name)


class MakesValues:
    """A base for an NNX object that holds only arrays, but gives a value where values act as arrays."""


class Updated(Value):
    """A frozen weight plus an array of its shape, which is what an optimizer's step computes.

    It acts as that sum. Only putting it in the weight's place is refused, since the weight would silently
    become a dense array.
    """

    def __init__(self, array: Any) -> None:
        self.array = array

    @property
    def aval(self) -> Aval:
        return core.typeof(self.array)

    def materialize(self) -> Any:
        return self.array

    @classmethod
    def dispatch(cls, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        is_kept = op.primitive.name in ("add", "sub", "convert_element_type") and type(args[0]) is cls
        return cls(op(*map(plain, args), **params)) if is_kept else NotImplemented

    @staticmethod
    def refuse(place: str) -> NoReturn:
        raise TypeError(
            f"This update would replace a quantized or adapted weight{place} with a dense array. Such a "
            "weight is frozen. To fine-tune an NNX model, give the optimizer what td.lora(model) returns; "
            "for other weights, give it the dict from td.lora_factors. If you do want a dense array, "
            "compute it from td.materialize(weight)."
        )


def _not_an_array(value: Value) -> str:
    return (
        f"{type(value).__name__} is a td.Value, which acts as an array only within td.with_values(fn), "
        "td.jit and td.grad. td.materialize(value) gives the plain array."
    )


def _refuse(value: Value, *args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(_not_an_array(value))


for _name in "add sub mul truediv matmul pow".split():
    setattr(Value, f"__{_name}__", _refuse)
    setattr(Value, f"__r{_name}__", _refuse)
for _name in "neg abs getitem".split():
    setattr(Value, f"__{_name}__", _refuse)


def _has_array(item: Any) -> bool:
    first = item[0] if type(item) is tuple and item else item
    return type(first) is core.ConcreteArray or any(map(is_array, jax.tree.leaves(item)))


def _flatten(value: Value) -> tuple[list[Any], Any]:
    """Each compiled call runs this for each value. Quantized weights avoid it by `register_dataclass`."""
    items = holders.attributes(value)
    # A rebuilt value remembers its children, since JAX may have put placeholders in their place.
    names = items.pop("_children", None) or (*sorted(compress(items, map(_has_array, items.values()))),)
    children = [*map(items.pop, names)]
    rest = [(name, Static(items[name], or_identity=True)) for name in sorted(items)] if items else ()
    return children, (names, tuple(rest))


def _flatten_with_keys(value: Value) -> tuple[list[Any], Any]:
    children, layout = _flatten(value)
    return [*zip(map(jax.tree_util.GetAttrKey, layout[0]), children)], layout


class _Unflatten:
    def __init__(self, cls: type) -> None:
        self.cls = cls

    def __call__(self, layout: Any, children: Sequence[Any]) -> Any:
        names, rest = layout
        value: Any = object.__new__(self.cls)
        items = dict(zip(names, children)) | {name: static.value for name, static in rest}
        if not all(map(_has_array, children)):
            items["_children"] = names
        holders.assign(value, items)
        return value


class ValueTracer(Carrier):
    """A value as `jax.numpy` sees it."""

    __slots__ = ()

    def to_concrete_value(self) -> Any:
        concrete = not any(isinstance(leaf, core.Tracer) for leaf in jax.tree.leaves(self.cargo))
        # JAX often merely asks, and a large value would be materialised for nothing.
        return plain(self) if concrete and self.aval.size == 1 and _can_materialize(self.cargo) else None

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return plain(self).__array__(*args, **kwargs)

    def __float__(self) -> float:
        return float(plain(self))


def _can_materialize(value: Value) -> bool:
    return type(value).materialize is not Value.materialize


def type_of(value: Any) -> Aval:
    """The type of an array, or of the array that a value stands for."""
    if type(value) is core.ConcreteArray:
        return value.aval
    if not isinstance(value, Value):
        return core.typeof(value)
    aval: Any = getattr(value, "aval", None)
    aval = aval() if callable(aval) else aval
    if not (hasattr(aval, "shape") and hasattr(aval, "dtype")):
        raise TypeError(f"{type(value).__name__}.aval must have a shape and a dtype, as jax.typeof(x) has.")
    return aval if isinstance(aval, core.ShapedArray) else core.ShapedArray(aval.shape, aval.dtype)


def wrap(value: Any, aval: Aval | None = None) -> Any:
    """A value as a tracer, and anything else as it is."""
    if isinstance(value, Value):
        return ValueTracer(core.current_trace(), type_of(value) if aval is None else aval, value)
    return value


def unwrap(value: Any) -> Any:
    if isinstance(value, list):
        return [unwrap(item) for item in value]
    return value.cargo if type(value) is ValueTracer else value


def any_wrapped(args: Sequence[Any]) -> bool:
    return ValueTracer in map(type, args)


def plain(value: Any) -> Any:
    """The ordinary array that a value stands for. An array is returned as it is."""
    aval = value.aval if type(value) is ValueTracer else None
    value = unwrap(value)
    if not isinstance(value, Value):
        return value
    array, expected = value.materialize(), type_of(value)
    if array is NotImplemented:
        raise TypeError(f"A plain array is needed here, but {type(value).__name__} has no materialize().")
    array = plain(array)
    got = core.typeof(array)
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        raise TypeError(
            f"{type(value).__name__}.materialize() gave {core.describe(got)}, "
            f"but its aval is {core.describe(expected)}."
        )
    return core.match_weak_type(core.as_array(array), aval or expected)


def _flat(args: Sequence[Any]) -> list[Any]:
    return [item for arg in args for item in (arg if isinstance(arg, list) else [arg])]


def _types_in_order(args: Sequence[Any]) -> list[type[Value]]:
    """Left to right and once each, but a subclass before its base."""
    found: list[type[Value]] = []
    for cls in dict.fromkeys(type(arg) for arg in _flat(args) if isinstance(arg, Value)):
        found.insert(next((i for i, base in enumerate(found) if issubclass(cls, base)), len(found)), cls)
    return found


def dispatch_to_values(op: Operator, args: Sequence[Any], params: Params) -> tuple[Any, Any]:
    """Offer a call to the values among its arguments. Returns who took it, and the result."""
    values = tuple(core.with_shape(unwrap(arg)) for arg in args)
    types = _types_in_order(values)
    for cls in types:
        if (out := cls.dispatch(op, values, dict(params))) is not NotImplemented:
            return f"{cls.__name__}.dispatch", out
    if op.name == "lax::convert_element_type" and read.new_dtype(params) == args[0].dtype:
        return op.name, values[0]  # jax.numpy makes such idle casts all the time
    if stuck := [cls.__name__ for cls in types if cls.materialize is Value.materialize]:
        line = Origin.here().line
        raise TypeError(
            f"{', '.join(cls.__name__ for cls in types)} declined {op.name}{f' ({line})' if line else ''}, "
            f"and {stuck[0]} has no materialize() to fall back on. Add that, or a rule in dispatch()."
        )
    return op.name, op(
        *([*map(plain, arg)] if isinstance(arg, list) else plain(arg) for arg in args), **params
    )


def sliceable(xs: Any) -> Any:
    """`xs` as a pytree whose leaves `scan` can slice: a value that stacks, or else a plain array."""
    value = unwrap(xs)
    return value if isinstance(value, Value) and value.stacks else plain(xs)


def typed(value: Any, aval: Aval) -> Any:
    """An array or a value, as JAX must see it where it expects the type `aval`."""
    value = unwrap(value)
    return wrap(value, aval) if isinstance(value, Value) else core.match_weak_type(core.as_array(value), aval)
