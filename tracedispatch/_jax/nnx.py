"""The insides of NNX objects: a module is its attribute dict, a variable its value and metadata."""

from __future__ import annotations

import functools
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from typing import Any

import jax
import numpy as np

VALUE = "_raw_value"
_BOOKKEEPING = "_pytree__state"

read_value = operator.attrgetter(VALUE)
read_metadata = operator.attrgetter("_var_metadata")


class Box:
    """Holds a value where a variable does, so that `read_value` reads both."""

    __slots__ = (VALUE,)

    def __init__(self, value: Any) -> None:
        setattr(self, VALUE, value)


def loaded() -> Any:
    """`flax.nnx` if the program has imported it, else None: there can be no NNX object before that."""
    return sys.modules.get("flax.nnx")


def _kind(cls: type) -> str | None:
    nnx = loaded()
    if nnx is None:
        return None
    if issubclass(cls, nnx.variablelib.HijaxVariable):
        raise TypeError(
            "NNX variables made with hijax=True are not supported. Create the model without that option."
        )
    return "variable" if issubclass(cls, nnx.Variable) else "node" if issubclass(cls, nnx.Pytree) else None


kind: Callable[[type], str | None] = functools.lru_cache(maxsize=4096)(_kind)
"""For a class: "variable", "node" (a module, optimizer, metric or RNG stream) or None."""


def is_object(value: Any) -> bool:
    return kind(type(value)) is not None


def is_variable(value: Any) -> bool:
    return kind(type(value)) == "variable"


def is_bookkeeping(name: Any) -> bool:
    """Whether an attribute is Flax's own record of the others."""
    return isinstance(name, str) and name.startswith("_pytree__")


def has_only_flags(variable: Any) -> bool:
    """Whether all of its metadata are the switches that Flax gives every variable."""
    metadata = read_metadata(variable)
    return metadata.keys() <= variable.required_metadata and all(type(x) is bool for x in metadata.values())


def contents(obj: Any) -> dict[Any, Any]:
    """A copy of what an NNX object holds."""
    if is_variable(obj):
        return {VALUE: read_value(obj), **read_metadata(obj)}
    return {name: value for name, value in vars(obj).items() if name != _BOOKKEEPING}


def write_value(variable: Any, value: Any) -> None:
    object.__setattr__(variable, VALUE, value)


def write_values(variables: Iterable[Any], values: Iterable[Any]) -> None:
    """As `write_value` for each pair, without a loop in Python."""
    deque(map(object.__setattr__, variables, repeat(VALUE), values), maxlen=0)


def assign(obj: Any, items: dict[Any, Any]) -> None:
    """Make `items` all that an NNX object holds, without running Flax's checks and hooks."""
    if is_variable(obj):
        write_value(obj, items[VALUE])
        object.__setattr__(obj, "_var_metadata", {k: v for k, v in items.items() if k != VALUE})
    else:
        attributes = vars(obj)
        for name in attributes.keys() - items.keys() - {_BOOKKEEPING}:
            del attributes[name]
        attributes.update(items)


def blank(cls: type) -> Any:
    """An empty NNX object that belongs to the current trace."""
    obj: Any = object.__new__(cls)
    adopt(obj)
    return obj


def adopt(obj: Any) -> None:
    """Let the current trace, and no other, change an NNX object."""
    if is_variable(obj):
        object.__setattr__(obj, "_trace_state", loaded().tracers.TraceState())
    else:
        old = vars(obj).get(_BOOKKEEPING)
        flags = (old.initializing, old.is_setup) if old is not None else ()
        vars(obj)[_BOOKKEEPING] = loaded().pytreelib.PytreeState(*flags)


def restorer(obj: Any) -> Callable[[], None]:
    """A function that puts an NNX object back exactly as it is now."""
    mapping = read_metadata(obj) if is_variable(obj) else vars(obj)
    items = dict(mapping)
    slots = {
        name: getattr(obj, name) for name in (VALUE, "_var_metadata", "_trace_state") if is_variable(obj)
    }

    def restore() -> None:
        if list(mapping) != list(items):
            mapping.clear()
        mapping.update(items)
        for name, value in slots.items():
            object.__setattr__(obj, name, value)

    return restore


def check_can_change(obj: Any) -> None:
    """Raise as Flax does when an object from outside a JAX transformation is changed inside it."""
    owner = getattr(obj if is_variable(obj) else vars(obj).get(_BOOKKEEPING), "_trace_state", None)
    if owner is not None and not owner.is_valid():
        from flax.errors import TraceContextError

        raise TraceContextError(
            f"Cannot mutate {type(obj).__name__} from a different trace level. Pass it as an argument "
            "through the enclosing transformation"
        )


def lineage(module: Any) -> int:
    """A number that a module shares with the copies that NNX's transformations, `merge` and `clone` make."""
    return id(vars(module).get("_pytree__nodes", module))


def child_modules(module: Any) -> Iterator[tuple[str, Any]]:
    """A module's own modules, with their paths through any lists, tuples and dicts."""
    module_type = loaded().Module
    pending = list(vars(module).items())
    for name, value in pending:
        if isinstance(value, module_type):
            yield name, value
        elif type(value) in (list, tuple, dict):
            items = value.items() if type(value) is dict else enumerate(value)
            pending += [(f"{name}/{key}", item) for key, item in items]


def subclass_options(cls: Any) -> dict[str, Any]:
    """The class keywords that make a subclass behave as `cls` does."""
    return {"pytree": cls._pytree__is_pytree}


def accept_cached_partial() -> None:
    """`nnx.cached_partial` offers its cache to the function that it wraps, and fails unless it is taken."""
    loaded().graphlib.GRAPH_CONTEXT.tmp_static_cache = None


def is_state_sharding(value: Any) -> bool:
    return loaded() is not None and isinstance(value, loaded().StateSharding)


def holders_of_arrays(obj: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """An object's variables and the arrays outside them, each with its first path."""
    found = loaded().iter_graph(obj, graph=True)
    return (
        (path, item) for path, item in found if is_variable(item) or isinstance(item, (jax.Array, np.ndarray))
    )


def leaves_by_path(prefix: Any) -> dict[tuple[str, ...], Any]:
    """Of a tree in the form of an NNX object: one like it, a `State`, or what `nnx.prefix` gives."""
    found = jax.tree.leaves_with_path(prefix, lambda x: x is None or is_variable(x))
    names = lambda path: (jax.tree_util.keystr((key,), simple=True) for key in path)
    return {
        tuple(name for name in names(path) if name != "__state__"): read_value(x) if is_variable(x) else x
        for path, x in found
    }


def transform_options(graph: bool | None, graph_updates: bool | None) -> dict[str, bool]:
    """These two, with Flax's settings of the moment for None."""
    if (nnx := loaded()) is None:
        return {name: x for name, x in (("graph", graph), ("graph_updates", graph_updates)) if x is not None}
    return {
        "graph": nnx.set_graph_mode.current_value() if graph is None else graph,
        "graph_updates": nnx.set_graph_updates.current_value() if graph_updates is None else graph_updates,
    }


def is_graph_definition(value: Any) -> bool:
    return loaded() is not None and isinstance(value, loaded().GraphDef)


def parts_of_definition(definition: Any) -> list[Any]:
    """The classes, static values and pytree structures in an `nnx.GraphDef`, which itself never changes."""
    classes = {node.type for node in definition.nodes if isinstance(getattr(node, "type", None), type)}
    statics = (
        item.value
        for name, item in definition.attributes
        if not is_bookkeeping(name) and hasattr(item, "value")
    )
    trees = (node.treedef for node in definition.nodes if hasattr(node, "treedef"))
    return [*classes, *statics, *trees]
