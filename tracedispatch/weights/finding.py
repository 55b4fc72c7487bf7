"""Finding the arrays of any model, and making a copy with others in their place."""

from __future__ import annotations

import dataclasses
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tracedispatch._jax import nnx as insides
from tracedispatch.capture.state.values import is_array, is_number
from tracedispatch.dispatch.values import Value, type_of, unwrap
from tracedispatch.display.reports import Report
from tracedispatch.modules.globs import check_globs, is_under, read_globs
from tracedispatch.weights.late import nnx, variables

_VECTORS = re.compile(r"b|g|gamma|beta|mean|var|.*(bias|scale|norm).*|ln(_.*|\d*)", re.IGNORECASE)
_OTHER_COLLECTIONS = ("batch_stats", "cache", "intermediates")

Reporter = Callable[[Report], Any]
Names = tuple[str, ...]


class Place(NamedTuple):
    """One place at which a model holds an array."""

    names: Names
    layer: Any
    """The module or the container that holds it there."""
    modules: tuple[Any, ...]
    """The NNX modules around it, outermost first."""

    @property
    def path(self) -> str:
        """Without Linen's collection, and without the attribute of a box such as `nn.Partitioned`."""
        is_boxed = len(self.names) > 1 and self.names[-1] == "value"
        return "/".join(
            self.names[self.names[:1] == ("params",) and len(self.names) > 1 : len(self.names) - is_boxed]
        )


@dataclasses.dataclass(eq=False)
class Weight:
    """One array of a model. If it is tied, it has several places."""

    holder: Any
    """An adapter, a variable, or else the array or the `td.Value` itself."""
    is_parameter: bool
    places: list[Place]

    @property
    def path(self) -> str:
        return self.places[0].path

    @property
    def variable(self) -> Any:
        """The NNX variable that holds it, or its base. None if there is none."""
        holder = self.holder
        return (
            holder.base
            if isinstance(holder, variables.Adapter)
            else holder
            if insides.is_variable(holder)
            else None
        )

    @property
    def is_in_module(self) -> bool:
        return self.variable is not None and all(place.modules for place in self.places)

    @property
    def value(self) -> Any:
        """An array or a `td.Value`."""
        if isinstance(self.holder, variables.Adapter):
            return self.holder.weight()
        return unwrap(self.holder if self.variable is None else insides.read_value(self.holder))

    @property
    def abstract(self) -> jax.ShapeDtypeStruct:
        aval = type_of(self.value)
        return jax.ShapeDtypeStruct(
            aval.shape, aval.dtype, sharding=aval.sharding if aval.sharding.mesh.explicit_axes else None
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return type_of(self.value).shape  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def why_no_matrix(self) -> str | None:
        """As far as its type and its name tell."""
        if not jnp.issubdtype(type_of(self.value).dtype, jnp.floating):
            return "not floating-point"
        if sum(size > 1 for size in self.shape) < 2 or 0 in self.shape:
            return "a vector"
        return "a bias or a scale" if _VECTORS.fullmatch(self.path.rpartition("/")[2]) else None

    def holding(self, value: Any) -> Any:
        """A holder like its own, for another value."""
        if self.variable is None:
            return value
        return type(self.variable).from_metadata(value, self.variable.get_metadata())


def bytes_in(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _children(node: Any) -> tuple[dict[str, Any], Callable[[list[Any]], Any]] | None:
    """A pytree's direct children by name, and a function that makes it anew from others."""
    if isinstance(node, Value) or not jax.tree_util.is_tree_node(type(node)):
        return None
    met: list[None] = []
    found, tree = jax.tree.flatten_with_path(node, lambda _: met.append(None) or len(met) > 1)  # type: ignore[func-returns-value]
    names = [jax.tree_util.keystr(keys, simple=True) for keys, _ in found]
    return dict(zip(names, (child for _, child in found), strict=True)), tree.unflatten


def _attributes(module: Any) -> dict[Any, Any]:
    """In the order of `nnx.state`."""
    items = {
        name: item for name, item in insides.contents(module).items() if not insides.is_bookkeeping(name)
    }
    order = lambda name: (0, int(name), "") if str(name).isdigit() else (1, 0, str(name))
    return {name: items[name] for name in sorted(items, key=order)}


def _is_weight(value: Any) -> bool:
    return is_array(value) or isinstance(value, Value)


def _holds_one(variable: Any) -> bool:
    return _is_weight(value := insides.read_value(variable)) or is_number(value)


class Copy:
    """The arrays of a model, and copies of its structure that have others in their place."""

    def __init__(self, model: Any) -> None:
        self.original = model
        found: dict[Any, Weight] = {}
        for holder, place, is_parameter in _walk(model, Place((), None, ()), True):
            # In a plain tree, one array at two places is a tied weight. Types and numbers are merely equal.
            is_tied = insides.is_object(holder) or (is_parameter and type(holder) is not jax.ShapeDtypeStruct)
            weight = found.setdefault(
                id(holder) if is_tied else place.names, Weight(holder, is_parameter, [])
            )
            weight.places.append(place)
        self.weights = [*found.values()]
        self.parameters = [weight for weight in self.weights if weight.is_parameter]

    def with_holders(self, holders: Mapping[Weight, Any]) -> Any:
        """A copy with these holders at all the places of their weights. What was shared stays shared."""
        return self.with_places(
            {place.names: new for weight, new in holders.items() for place in weight.places}
        )

    def with_places(self, holders: Mapping[Names, Any], state: Callable[[Any], Any] | None = None) -> Any:
        """`state` gives what the copy has for a variable that is no parameter. By default, that is a copy."""
        owns: dict[int, bool] = {}
        """For each module around a weight that is a value, whether it holds that weight itself."""
        for weight in self.weights:
            for place in weight.places:
                if _makes_values(holders.get(place.names, weight.holder)) and place.modules:
                    owns = dict.fromkeys(map(id, place.modules), False) | owns | {id(place.modules[-1]): True}
        copies: dict[int, Any] = {}

        def copied(node: Any, names: Names) -> Any:
            if names in holders:
                return holders[names]
            if id(node) in copies:
                return copies[id(node)]
            if insides.is_variable(node):
                if state is not None and not isinstance(node, (nnx.Param, variables.Frozen)):
                    return copies.setdefault(id(node), state(node))
                value = insides.read_value(node)
                value = value if _holds_one(node) else copied(value, (*names, "value"))
                return copies.setdefault(id(node), type(node).from_metadata(value, node.get_metadata()))
            if insides.is_object(node):
                cls = variables.unadapted_class(type(node))
                new = copies[id(node)] = insides.blank(
                    variables.adapted_class(cls, owns[id(node)]) if id(node) in owns else cls
                )
                inner = {name: copied(item, (*names, str(name))) for name, item in _attributes(node).items()}
                insides.assign(new, insides.contents(node) | inner)
                return new
            if not (found := _children(node)):
                return node
            old = [*found[0].values()]
            new = [copied(child, (*names, name)) for name, child in found[0].items()]
            is_static = all(a is b and not _is_weight(a) for a, b in zip(new, old))
            return node if is_static else found[1](new)

        return copied(self.original, ())

    def chosen(self, modules: str | Sequence[str] | None) -> set[Weight]:
        paths = self.chosen_paths(modules)
        return {weight for weight in self.parameters if any(place.path in paths for place in weight.places)}

    def chosen_paths(self, modules: str | Sequence[str] | None) -> set[str]:
        """Of the parameters under these globs or in modules of these names, each of which must match."""
        paths = {place.path for weight in self.parameters for place in weight.places}
        if modules is None:
            return paths
        fits = lambda glob: any(is_under(path, glob) for path in paths)

        def meanings(glob: str) -> list[str]:
            # The tools' paths in a Linen model begin with the top module, which its variables do not name.
            if (
                not fits(glob)
                and (rest := glob.partition("/")[2]).strip("*/")
                and fits(rest)
                and glob[0].isupper()
            ):
                return [rest]
            if fits(glob) and not re.fullmatch(r"\w+", glob):
                return [glob, glob.removeprefix("**/")]
            names = glob, glob.removeprefix("**/"), glob.replace(".", "/")
            return [start + name for name in names for start in ("", "*/")]

        globs = {glob: meanings(glob) for glob in read_globs(modules)}
        is_in = lambda path, glob: any(is_under(path, each) for each in globs[glob])
        check_globs(globs, paths, is_in)
        return {path for path in paths if any(is_in(path, glob) for glob in globs)}


def _makes_values(holder: Any) -> bool:
    if insides.is_variable(holder):
        return isinstance(unwrap(insides.read_value(holder)), Value)
    return isinstance(holder, variables.Adapter)


def _walk(node: Any, place: Place, may_be_parameter: bool) -> Iterator[tuple[Any, Place, bool]]:
    """Each holder of an array, at each of its places, and whether it is a parameter."""
    names, _, modules = place
    if isinstance(node, variables.Adapter):
        yield node, place, True
    elif insides.is_variable(node):
        if _holds_one(node):
            yield node, place, may_be_parameter and isinstance(node, (nnx.Param, variables.Frozen))
        else:
            yield from _walk(insides.read_value(node), Place((*names, "value"), node, modules), False)
    elif insides.is_object(node):
        if not any(node is module for module in modules):
            for name, item in _attributes(node).items():
                yield from _walk(item, Place((*names, str(name)), node, (*modules, node)), may_be_parameter)
    elif _is_weight(node):
        yield node, place, may_be_parameter and not modules
    elif found := _children(node):
        is_linen = not modules and isinstance(node, Mapping) and isinstance(node.get("params"), Mapping)
        for name, child in found[0].items():
            is_other = (not names and name in _OTHER_COLLECTIONS) or (
                is_linen and name != "params" and isinstance(child, Mapping)
            )
            yield from _walk(child, Place((*names, name), node, modules), may_be_parameter and not is_other)


def show(report: Report) -> None:
    """As a table in a notebook, and as text elsewhere."""
    ipython = sys.modules.get("IPython")
    (ipython.display.display if ipython and ipython.get_ipython() else print)(report)
