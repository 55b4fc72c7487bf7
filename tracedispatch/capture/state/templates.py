"""Templates: descriptions of values with the arrays taken out, from which the values can be rebuilt."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tracedispatch._jax import nnx
from tracedispatch.capture.state import holders
from tracedispatch.capture.state.values import Static, is_array, is_number, is_traced


class Leaf(NamedTuple):
    number: int
    tag: str = "leaf"  # tuples compare by their items alone


class Held(NamedTuple):
    """A holder, by its number. Two equal ones are the same object, which is how sharing is kept."""

    number: int


class Tree(NamedTuple):
    """An immutable pytree node."""

    node: Any
    children: tuple[Template, ...]


Template = Leaf | Held | Tree | Static
Layout = tuple[type, tuple[tuple[Any, Template], ...]]
"""A holder's class and items."""


def fill(template: Template, objects: Sequence[Any], leaves: Sequence[Any]) -> Any:
    if isinstance(template, Leaf):
        return leaves[template.number]
    if isinstance(template, Held):
        return objects[template.number]
    if isinstance(template, Static):
        return template.value
    return template.node.unflatten([fill(child, objects, leaves) for child in template.children])


def has_leaves(template: Template) -> bool:
    return isinstance(template, Leaf) or (
        isinstance(template, Tree) and any(map(has_leaves, template.children))
    )


_PLAIN = frozenset({type(None), bool, int, float, str})


class Describer:
    """Makes templates, numbering the holders and collecting the arrays that it meets."""

    def __init__(
        self, known: Sequence[Any] = (), *, results: bool = False, is_new: Callable[[Any], bool] | None = None
    ) -> None:
        """With `results`, it describes what a function made: new containers are rebuilt on every call."""
        self.objects = list(known)
        self.layouts: dict[int, Layout] = {}
        self.sources: list[Any] = []
        """For each array, the variable that holds it or a box around it."""
        self.paths: list[str] = []
        self.holder_paths: dict[int, str] = {}
        self._numbers = {id(obj): number for number, obj in enumerate(known)}
        self._results = results
        self._is_new = is_new or holds_state
        self._waiting: list[tuple[int, str, bool]] = []

    def describe(self, value: Any, path: str, *, numbers: bool = False, numpy: bool = True) -> Template:
        """`numbers` and `numpy` say whether Python numbers and NumPy arrays are traced at this place."""
        cls = type(value)
        if cls in _PLAIN and not numbers:
            return Static(value)
        if (numbers and is_number(value)) or (is_array(value) and _is_traced_array(value, numpy)):
            return self._leaf(nnx.Box(value), path)
        if id(value) in self._numbers:
            return Held(self._numbers[id(value)])
        kind = holders.kind(cls)
        is_tree = value is not None and jax.tree_util.is_tree_node(cls)
        if kind in ("variable", "node"):
            return self._hold(value, path, numpy=True)
        if is_tree and (kind is None or self._results):
            return self._tree(value, path, numbers, numpy)
        if kind is None or (self._results and kind == "object" and not self._is_new(value)):
            return Static(value, or_identity=True)
        # Code reads the NumPy arrays in a plain object, such as a configuration, as constants.
        return self._hold(value, path, numpy=numpy and (is_tree or kind != "object"))

    def _leaf(self, source: Any, path: str) -> Leaf:
        self.sources.append(source)
        self.paths.append(path)
        return Leaf(len(self.sources) - 1)

    def _tree(self, value: Any, path: str, numbers: bool, numpy: bool) -> Tree:
        asked: list[None] = []

        def below_top(_: Any) -> bool:
            asked.append(None)
            return len(asked) > 1

        items, node = jax.tree_util.tree_flatten_with_path(value, is_leaf=below_top)
        children = [
            self.describe(child, path + jax.tree_util.keystr(keys), numbers=numbers, numpy=numpy)
            for keys, child in items
        ]
        return Tree(node, tuple(children))

    def _hold(self, value: Any, path: str, numpy: bool) -> Held:
        number = self._numbers[id(value)] = len(self.objects)
        self.objects.append(value)
        self.expand(number, path, numpy)
        return Held(number)

    def expand(self, number: int, path: str, numpy: bool = True) -> None:
        """Have `finish` describe the items of a holder."""
        self._waiting.append((number, path, numpy))
        self.holder_paths[number] = path

    def item(self, holder: Any, key: Any, value: Any, path: str, numpy: bool = True) -> Template:
        if nnx.is_bookkeeping(key):
            return Static(value, or_identity=True)
        if key == nnx.VALUE and nnx.is_variable(holder):
            return self._leaf(holder, path) if is_traced(value) else self.describe(value, path, numbers=True)
        if type(value) in _PLAIN:
            return Static(value)
        return self.describe(value, path + holders.step(type(holder), key), numpy=numpy)

    def finish(self) -> None:
        """Describe the holders met so far, and those that they hold. A queue: models may have cycles."""
        for number, path, numpy in self._waiting:
            holder = self.objects[number]
            items = list(holders.contents(holder).items())
            if nnx.is_object(holder) and not isinstance(holder, Mapping):
                items.sort(key=lambda item: str(item[0]))  # NNX's transformations reorder attributes at will
            self.layouts[number] = (
                type(holder),
                tuple((k, self.item(holder, k, v, path, numpy)) for k, v in items),
            )
        self._waiting.clear()


def leaves_in(template: Template | None, layouts: Sequence[Layout]) -> set[int]:
    """The numbers of its arrays, with those in the holders that it reaches."""
    found, seen, pending = set(), set(), [template]
    for item in pending:
        if isinstance(item, Leaf):
            found.add(item.number)
        elif isinstance(item, Tree):
            pending += item.children
        elif isinstance(item, Held) and item.number not in seen:
            seen.add(item.number)
            pending += [inner for _, inner in layouts[item.number][1]]
    return found


def _is_traced_array(array: Any, numpy: bool) -> bool:
    return not isinstance(array, np.ndarray) or (numpy and array.dtype.kind in "biufcV")


def holds_state(obj: Any) -> bool:
    probe = Describer()
    probe.describe(obj, "")
    probe.finish()
    return bool(probe.sources) or any(map(nnx.is_object, probe.objects))
