"""Finding the weights of any model, and making a copy with others in their place."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tracedispatch._jax import nnx
from tracedispatch.capture.state.values import is_array
from tracedispatch.dispatch.values import Value, type_of, unwrap
from tracedispatch.display.reports import Report
from tracedispatch.modules.globs import check_globs, is_under, read_globs

_VECTORS = re.compile(r"b|g|gamma|beta|mean|var|.*(bias|scale|norm).*|ln(_.*|\d*)", re.IGNORECASE)
_OTHER_COLLECTIONS = ("batch_stats", "cache", "intermediates")

Reporter = Callable[[Report], Any]


class Weight(NamedTuple):
    path: str
    value: Any
    """An array or a `td.Value`."""
    stacked: int
    """1 if its first axis counts layers or experts, else 0."""

    @property
    def shape(self) -> tuple[int, ...]:
        return type_of(self.value).shape  # type: ignore[no-any-return]

    @property
    def why_no_matrix(self) -> str | None:
        if not jnp.issubdtype(type_of(self.value).dtype, jnp.floating):
            return "not floating-point"
        if sum(size > 1 for size in self.shape[self.stacked :]) < 2 or 0 in self.shape:
            return "a vector"
        return "a bias or a scale" if _VECTORS.fullmatch(self.path.rpartition("/")[2]) else None


def bytes_in(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class Copy:
    """A copy of a model's structure that holds the same arrays. Shared variables stay shared."""

    def __init__(self, model: Any) -> None:
        is_leaf = lambda x: isinstance(x, Value) or nnx.is_object(x)
        found, self._tree = jax.tree.flatten_with_path(model, is_leaf)
        objects = [leaf for _, leaf in found if nnx.is_object(leaf)]
        copies = iter(nnx.loaded().clone(objects, graph=True) if objects else ())
        self._leaves = [next(copies) if nnx.is_object(leaf) else leaf for _, leaf in found]
        self._places: dict[str, Any] = {}
        """By path, a variable or the number of a leaf."""
        seen = set()
        for at, ((keys, _), leaf) in enumerate(zip(found, self._leaves)):
            names = [jax.tree_util.keystr((key,), simple=True) for key in keys]
            if not nnx.is_object(leaf):
                is_weight = (is_array(leaf) or isinstance(leaf, Value)) and not {*names[:1]} & {
                    *_OTHER_COLLECTIONS
                }
                self._places |= {_path(names): at} if is_weight else {}
                continue
            for inner, holder in nnx.holders_of_arrays(leaf):
                if isinstance(holder, nnx.loaded().Param) and id(holder) not in seen:
                    seen.add(id(holder))
                    if is_array(value := nnx.read_value(holder)) or isinstance(value, Value):
                        self._places[_path([*names, *map(str, inner)])] = holder
        values = {path: unwrap(self._read(place)) for path, place in self._places.items()}
        shapes = {path: type_of(value).shape for path, value in values.items()}
        self.weights = [Weight(path, value, _stacked(path, shapes)) for path, value in values.items()]

    def _read(self, place: Any) -> Any:
        return self._leaves[place] if type(place) is int else nnx.read_value(place)

    def put(self, path: str, value: Any) -> None:
        if type(place := self._places[path]) is int:
            self._leaves[place] = value
        else:
            nnx.write_value(place, value)

    @property
    def model(self) -> Any:
        return self._tree.unflatten(self._leaves)

    def chosen(self, modules: str | Sequence[str] | None) -> set[str]:
        """The paths under these globs. A glob that matches none is an error."""
        if modules is None:
            return {*self._places}
        # The tools' paths in a Linen model begin with the top module, which its variables do not name.
        fits = lambda glob: any(is_under(path, glob) for path in self._places)
        rest = lambda glob: glob.partition("/")[2]
        globs = [
            rest(x) if not fits(x) and rest(x).strip("*/") and fits(rest(x)) and x[0].isupper() else x
            for x in read_globs(modules)
        ]
        is_in = lambda path, glob: is_under(path, glob) or is_under(path, glob.removeprefix("**/"))
        check_globs(globs, self._places, is_in)
        return {path for path in self._places if any(is_in(path, glob) for glob in globs)}


def _path(names: Sequence[str]) -> str:
    """Without Linen's collection, and without the attribute of a box such as `nn.Partitioned`."""
    is_boxed = len(names) > 1 and names[-1] == "value"
    return "/".join(names[names[:1] == ["params"] : len(names) - is_boxed])


def _stacked(path: str, shapes: dict[str, tuple[int, ...]]) -> int:
    """1 if a weight is a stack of layers, such as a kernel [12, 512, 512] beside a bias [12, 512], else 0.

    In a stack, all the weights of the nearest module that has several share their leading size.
    """
    around, others = path, [shapes[path]]
    while around and len(others) < 2:
        around = around.rpartition("/")[0]
        others = [shape for each, shape in shapes.items() if not around or each.startswith(around + "/")]
    is_alike = len({shape[:1] for shape in others}) == 1 and max(map(len, others)) >= 3
    return int(is_alike and min(map(len, others)) >= 2)


def show(report: Report) -> None:
    """As a table in a notebook, and as text elsewhere."""
    ipython = sys.modules.get("IPython")
    (ipython.display.display if ipython and ipython.get_ipython() else print)(report)
