"""A flat picture of some NNX objects, and a quick test of whether it still holds."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from itertools import chain
from operator import is_
from typing import Any, ClassVar

from tracedispatch._jax import nnx
from tracedispatch._util.lru import LRU
from tracedispatch.state import holders
from tracedispatch.state.templates import Describer, Held, Layout
from tracedispatch.state.values import all_traced

_MAX_SNAPSHOTS = 16


class Structure:
    """All that a plan depends on in some NNX objects. Equal ones are one object, quick to compare."""

    _interned: ClassVar[weakref.WeakValueDictionary[Any, Structure]] = weakref.WeakValueDictionary()

    def __init__(self, roots: tuple[Held, ...], layouts: tuple[Layout, ...]) -> None:
        self.roots = roots
        self.layouts = layouts

    @classmethod
    def of(cls, roots: tuple[Held, ...], layouts: tuple[Layout, ...]) -> Structure:
        return cls._interned.setdefault((roots, layouts), cls(roots, layouts))


def _distinct(roots: Sequence[Any]) -> list[Any]:
    return list({id(root): root for root in roots}.values())


class Snapshot:
    """The holders and arrays reachable from some roots. It does not itself keep the root modules alive."""

    def __init__(self, roots: Sequence[Any]) -> None:
        distinct = _distinct(roots)
        describer = Describer(distinct)
        self.leaf_roots: list[int] = []
        """For each array, the position of the first root that reaches it."""
        positions = {id(root): position for position, root in reversed(list(enumerate(roots)))}
        self.holder_paths = [(positions[id(root)], "") for root in distinct]
        """For each holder, the position of that root and the way from it."""
        for number, root in enumerate(distinct):
            describer.expand(number, "")
            describer.finish()
            met = range(len(self.holder_paths), len(describer.objects))
            self.holder_paths += [(positions[id(root)], describer.holder_paths[each]) for each in met]
            self.leaf_roots += [positions[id(root)]] * (len(describer.sources) - len(self.leaf_roots))
        numbers = {id(root): number for number, root in enumerate(distinct)}
        layouts = tuple(describer.layouts[number] for number in range(len(describer.objects)))
        self.structure = Structure.of(tuple(Held(numbers[id(root)]) for root in roots), layouts)
        self.paths = describer.paths
        self.sources = describer.sources
        self._inner = describer.objects[len(distinct) :]

        of_kind = lambda *kinds: [obj for obj in self._inner if holders.kind(type(obj)) in kinds]
        simple = {id(source) for source in self.sources}
        self._nodes, self._variables = of_kind("node"), of_kind("variable")
        self._compound = [variable for variable in self._variables if id(variable) not in simple]
        self._dicts, self._sequences, self._others = (
            of_kind("dict"),
            of_kind("list", "set"),
            of_kind("object"),
        )
        self._seen: tuple[list[int], list[Any]] = [], []

    def objects(self, roots: Sequence[Any]) -> list[Any]:
        """Every holder, by number."""
        return _distinct(roots) + self._inner

    def leaves(self) -> list[Any]:
        """The arrays as they are now."""
        return list(map(nnx.read_value, self.sources))

    def _look(self, roots: Sequence[Any]) -> tuple[list[int], list[Any]]:
        """The size of every container, and every key and item but the variables' arrays."""
        dicts: list[Any] = [
            *map(vars, roots),
            *map(vars, self._nodes),
            *map(nnx.read_metadata, self._variables),
            *map(holders.attributes, self._others),
            *map(dict, self._dicts),
        ]
        sizes = [*map(len, dicts), *map(len, self._sequences)]
        items = [
            *chain.from_iterable(dicts),
            *chain.from_iterable(map(dict.values, dicts)),
            *chain.from_iterable(self._sequences),
            *map(nnx.read_value, self._compound),
            *map(type, roots),
            *map(type, self._inner),
        ]
        return sizes, items

    def watch(self, roots: Sequence[Any]) -> None:
        self._seen = self._look(roots)

    def unchanged(self, roots: Sequence[Any]) -> bool:
        """Whether all is as at `watch`. By identity, since `==` would miss 1 becoming True."""
        sizes, items = self._look(roots)
        return sizes == self._seen[0] and all(map(is_, items, self._seen[1]))


class Snapshots:
    """The snapshots of the objects that one function was last called with."""

    def __init__(self) -> None:
        self._known: LRU[tuple[Snapshot, list[Any]]] = LRU(_MAX_SNAPSHOTS)

    def take(self, roots: Sequence[Any]) -> tuple[Snapshot, list[Any]]:
        """An up-to-date snapshot of `roots`, and its arrays."""
        key = tuple(map(id, roots))
        if (known := self._known.get(key)) and known[0].unchanged(roots):
            leaves = known[0].leaves()
            if all_traced(leaves):
                return known[0], leaves
        snapshot = Snapshot(roots)
        if not any(map(nnx.is_variable, roots)):  # a variable cannot be referred to weakly
            snapshot.watch(roots)
            owner = weakref.ref(self)

            def forget(_: Any) -> None:
                if (snapshots := owner()) is not None:
                    snapshots._known.discard(key)

            self._known.put(key, (snapshot, [weakref.ref(root, forget) for root in roots]))
        return snapshot, snapshot.leaves()
