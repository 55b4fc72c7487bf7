"""The composites' patterns and rules, which their homes register, and a search for them in one graph."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tracedispatch.dispatch.operator import Operator
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Node
from tracedispatch.rewrite.constants import Evaluator
from tracedispatch.rewrite.matching import Example, Outlines
from tracedispatch.rewrite.patterns import Match, Pattern

Family = Callable[[], Iterable[Pattern]]
Read = Callable[[Node, "Search"], Iterable[Match]]
Explainer = Callable[[Graph], Iterable[str]]

_families: list[tuple[str | None, Callable[[], tuple[Pattern, ...]]]] = []
_rules: dict[str | None, list[tuple[Operator, Read]]] = {}
explainers: dict[str, Explainer] = {}
"""By their label in `explain()`: each says why something in a recorded graph was not recognised."""


def patterns(library: str | None = None) -> Callable[[Family], Family]:
    """Decorator for a function that gives patterns. A `library`'s are sought once it is imported."""

    def register(family: Family) -> Family:
        _families.append((library, functools.cache(lambda: tuple(family()))))
        return family

    return register


def rule(op: Operator, kind: str | None = None) -> Callable[[Read], Read]:
    """Decorator for a composite that no trace describes: a function that reads it off each node of a kind."""

    def register(read: Read) -> Read:
        _rules.setdefault(kind, []).append((op, read))
        return read

    return register


def built_in_patterns() -> list[Pattern]:
    return [
        each for library, family in _families if not library or library in sys.modules for each in family()
    ]


class Search:
    """What is known of a graph without dead code while patterns are sought in it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.users = graph.users()
        self.constants = Evaluator(limit=1)
        self.outlines = Outlines(self.constants)
        self._nodes = set(graph.nodes)
        self._ending_in: dict[Any, list[tuple[Pattern, Example]]] = {}
        self._ends_none: set[Node] = set()
        self._found: dict[tuple[Pattern, Node], Match | None] = {}

    @functools.cached_property
    def _possible(self) -> list[tuple[Pattern, Example]]:
        """Larger ones first, so that a layer norm is taken with its bias."""
        kinds = {node.kind for node in self.graph.nodes}
        possible = (each for each in built_in_patterns() if not kinds.isdisjoint(each.telltales))
        pairs = [(each, example) for each in possible for example in each.examples(self.graph)]
        return sorted(pairs, key=lambda pair: -len(pair[1].steps))

    def written(self, node: Node, seeks: Callable[[Operator], bool]) -> Iterator[tuple[Operator, Match]]:
        """The composites whose patterns end at `node`."""
        if not self._possible or node in self._ends_none:
            return
        if (outline := self.outlines.of(result := node.outputs[0])) not in self._ending_in:
            self._ending_in[outline] = [pair for pair in self._possible if pair[1].may_end_in(outline)]
        if not (fitting := self._ending_in[outline]):
            self._ends_none.add(node)
        for pattern, example in fitting:
            if pattern.op is not None and seeks(pattern.op):
                if (pattern, node) not in self._found:
                    readings = pattern.matches(example, result, self.constants)
                    self._found[pattern, node] = next(
                        (each for each in readings if isinstance(each, Match)), None
                    )
                if found := self._found[pattern, node]:
                    yield pattern.op, found

    def composites(self, node: Node, seeks: Callable[[Operator], bool]) -> Iterator[tuple[Operator, Match]]:
        for op, read in (*_rules.get(None, ()), *_rules.get(node.kind, ())) if node.origin.is_plain else ():
            if seeks(op):
                yield from ((op, found) for found in read(node, self))
        yield from self.written(node, seeks)

    def is_whole(self, found: Match) -> bool:
        members = found.inner | {found.root}
        return members <= self._nodes and members.isdisjoint(atom.producer for atom in found.inputs)

    def outside_users(self, found: Match) -> list[Node | None]:
        """Who else uses the values inside a match. None stands for the graph's outputs."""
        users = (user for node in found.inner for var in node.outputs for user in self.users[var])
        return [user for user in users if user is not found.root and user not in found.inner]
