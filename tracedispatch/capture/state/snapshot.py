"""A flat picture of some NNX objects, and a quick test of whether it still holds."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import chain, filterfalse
from operator import is_
from typing import Any, ClassVar, NamedTuple

from tracedispatch._jax import nnx
from tracedispatch._util.lru import LRU
from tracedispatch.capture.state import holders
from tracedispatch.capture.state.templates import Describer, Held, Layout, Template, Tree
from tracedispatch.capture.state.values import all_traced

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


class _Views(NamedTuple):
    """Live views of the holders' insides. Making them anew would take a third of the time of a test."""

    attributes: list[dict[str, Any]]
    containers: list[Sized]
    parts: list[Iterable[Any]]

    @staticmethod
    def of(attributes: list[dict[str, Any]], dicts: list[dict[Any, Any]], sequences: list[Any]) -> _Views:
        values = map(dict.values, (*attributes, *dicts))
        return _Views(attributes, [*attributes, *dicts, *sequences], [*values, *dicts, *sequences])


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
        self._sources = describer.sources
        self._inner = describer.objects[len(distinct) :]

        of_kind = lambda *kinds: [obj for obj in self._inner if holders.kind(type(obj)) in kinds]
        simple = {id(source) for source in self._sources}
        self._nodes, variables = of_kind("node"), of_kind("variable")
        self._compound = [variable for variable in variables if id(variable) not in simple]
        # Most variables have only Flax's own flags. Those can be compared by `==`, which is far quicker.
        self._plain = [*filter(nnx.has_only_flags, variables)]
        self._flags = [dict(nnx.read_metadata(variable)) for variable in self._plain]
        self._annotated = [*filterfalse(nnx.has_only_flags, variables)]
        self._instances = [obj for obj in self._inner if type(obj) not in (dict, list, set)]
        """The holders whose class can be changed."""
        self._sequences, self._others = of_kind("list", "set"), of_kind("object")
        self._dicts = [each for each in of_kind("dict") if type(each) is dict]
        self._dict_subclasses = [each for each in of_kind("dict") if type(each) is not dict]
        self._views = _Views([], [], [])
        self._seen: tuple[list[Any], list[Any]] = [], []
        self._inner_ids = frozenset(map(id, self._inner))
        self._vacant: list[tuple[int, int]] = []
        """For each root that is a variable, its places among the sources and the roots."""

    def objects(self, roots: Sequence[Any]) -> list[Any]:
        """Every holder, by number."""
        return _distinct(roots) + self._inner

    def sources_for(self, roots: Sequence[Any]) -> list[Any]:
        """For each array, its variable or a box around it."""
        if not self._vacant:
            return self._sources
        sources = self._sources.copy()
        for place, position in self._vacant:
            sources[place] = roots[position]
        return sources

    def _look(self, roots: Sequence[Any]) -> tuple[list[Any], Iterator[Any]]:
        """The containers' sizes and the attributes' names; and all other keys and items, but no array."""
        attributes: list[Any] = [*map(vars, self._nodes), *map(nnx.read_metadata, self._annotated)]
        views = self._views
        if not (views.parts and all(map(is_, attributes, views.attributes))):
            views = self._views = _Views.of(attributes, self._dicts, self._sequences)
        dicts: list[Any] = [
            *map(_attributes if self._vacant else vars, roots),
            *map(holders.attributes, self._others),
            *map(dict, self._dict_subclasses),
        ]
        outline = [*map(len, views.containers), *map(len, dicts), *chain.from_iterable(attributes)]
        others = map(nnx.read_value, self._compound), map(type, roots), map(type, self._instances)
        return outline, chain.from_iterable([*views.parts, *dicts, *map(dict.values, dicts), *others])

    def watch(self, roots: Sequence[Any]) -> bool:
        """Make it serve later calls, where roots that are variables may be others. False if it cannot."""
        variables = {id(root): position for position, root in enumerate(roots) if nnx.is_variable(root)}
        self._vacant = [
            (at, variables[id(each)]) for at, each in enumerate(self._sources) if id(each) in variables
        ]
        if len(self._vacant) == sum(map(nnx.is_variable, roots)):
            outline, found = self._look(roots)
            self._seen = outline, [*found]
            held = {
                holder.number
                for _, items in self.structure.layouts
                for _, item in items
                for holder in _held_in(item)
            }
            if held.isdisjoint(self.structure.roots[position].number for position in variables.values()):
                self._sources = [None if id(each) in variables else each for each in self._sources]
                return True
        self._vacant = []
        return False

    def unchanged(self, roots: Sequence[Any]) -> bool:
        """Whether all is as at `watch`. By identity, since `==` would miss 1 becoming True."""
        if self._vacant:
            variables = {id(roots[position]) for _, position in self._vacant}
            if len(variables) < len(self._vacant) or not variables.isdisjoint(self._inner_ids):
                return False
        if [*map(nnx.read_metadata, self._plain)] != self._flags:
            return False
        outline, items = self._look(roots)
        return outline == self._seen[0] and all(map(is_, items, self._seen[1]))


def _attributes(root: Any) -> dict[str, Any]:
    return nnx.read_metadata(root) if nnx.is_variable(root) else vars(root)  # type: ignore[no-any-return]


def _held_in(template: Template) -> list[Held]:
    if isinstance(template, Tree):
        return [held for child in template.children for held in _held_in(child)]
    return [template] if isinstance(template, Held) else []


class Snapshots:
    """The snapshots of the objects that one function was last called with."""

    def __init__(self) -> None:
        self._known: LRU[tuple[Snapshot, list[Any]]] = LRU(_MAX_SNAPSHOTS)

    def take(self, roots: Sequence[Any]) -> tuple[Snapshot, list[Any], list[Any]]:
        """An up-to-date snapshot of `roots`, its sources, and their arrays."""
        key = tuple([None if nnx.is_variable(root) else id(root) for root in roots])
        if (known := self._known.get(key)) and known[0].unchanged(roots):
            leaves = list(map(nnx.read_value, sources := known[0].sources_for(roots)))
            if all_traced(leaves):
                return known[0], sources, leaves
        snapshot = Snapshot(roots)
        if snapshot.watch(roots):
            owner = weakref.ref(self)

            def forget(_: Any) -> None:
                if (snapshots := owner()) is not None:
                    snapshots._known.discard(key)

            modules = (root for root in roots if not nnx.is_variable(root))
            self._known.put(key, (snapshot, [weakref.ref(root, forget) for root in modules]))
        return snapshot, (sources := snapshot.sources_for(roots)), list(map(nnx.read_value, sources))
