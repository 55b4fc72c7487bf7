"""The registry of the composites' patterns, and the search for them in one graph.

Most composites are `@patterns`, which the matcher finds. A `@rule` is for one that no trace describes:
pooling, which is one primitive with certain params, or attention, which is sought around a matched softmax.
"""

from __future__ import annotations

import contextvars
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tracedispatch.dispatch.costs import size_in_bytes
from tracedispatch.dispatch.operator import Operator
from tracedispatch.dispatch.target import Target
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Node
from tracedispatch.rewrite.constants import Evaluator
from tracedispatch.rewrite.matching import Fingerprints
from tracedispatch.rewrite.patterns import Match, Pattern

Family = Callable[[], Iterable[Pattern]]
Read = Callable[[Node, "Search"], Iterable[Match]]
Explainer = Callable[[Graph], Iterable[str]]

_families: list[tuple[str | None, Callable[[], tuple[Pattern, ...]]]] = []
_rules: dict[str | None, list[tuple[Operator, Read]]] = {}
explainers: dict[str, Explainer] = {}
"""By their label in `explain()`: each says why something in a recorded graph was not recognised."""
compiling_for = contextvars.ContextVar[Target | None]("compiling_for", default=None)
"""Set while the passes run, for a rule whose composite gains only on some devices."""


def patterns(library: str | None = None) -> Callable[[Family], Family]:
    """Decorator for a function that yields patterns. With `library`, they count once that is imported."""

    def register(family: Family) -> Family:
        _families.append((library, functools.cache(lambda: tuple(family()))))
        return family

    return register


def rule(op: Operator, kind: str | None = None) -> Callable[[Read], Read]:
    """Decorator for a function that yields the matches of `op` at a node of this kind, or of any kind."""

    def register(read: Read) -> Read:
        _rules.setdefault(kind, []).append((op, read))
        return read

    return register


class Search:
    """A graph without dead code, and what has been worked out about it while patterns are sought."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.users = graph.users()
        self.constants = Evaluator(limit=1)
        self.fingerprints = Fingerprints(self.constants)
        self.kinds = {node.kind for node in graph.nodes}
        self._nodes = set(graph.nodes)
        self._by_fingerprint: dict[Any, list[Pattern]] = {}
        self._by_node: dict[Node, list[Pattern]] = {}
        self._found: dict[tuple[Pattern, Node], Match | None] = {}

    @functools.cached_property
    def _patterns(self) -> list[Pattern]:
        """Those that this graph triggers. Larger ones are first, so that a layer norm takes in its bias."""
        families = (family() for library, family in _families if not library or library in sys.modules)
        triggered = (
            each for family in families for each in family if not self.kinds.isdisjoint(each.triggers)
        )
        return sorted(triggered, key=lambda pattern: -len(pattern.example.operators))

    @functools.cached_property
    def matmul_bytes(self) -> int:
        """The size of all that the graph's matmuls read."""
        operands = {atom for node in self.graph.nodes if node.kind == "dot_general" for atom in node.inputs}
        return sum(size_in_bytes(atom.aval) for atom in operands)

    def written(self, node: Node, seeks: Callable[[Operator], bool]) -> Iterator[tuple[Operator, Match]]:
        """The composites that `seeks` accepts and whose patterns end at `node`."""
        if self._patterns and node not in self._by_node:
            if (key := self.fingerprints.of(node.outputs[0])) not in self._by_fingerprint:
                self._by_fingerprint[key] = [each for each in self._patterns if each.example.fits(key)]
            self._by_node[node] = self._by_fingerprint[key]
        for pattern in self._by_node.get(node, ()):
            if pattern.op is not None and seeks(pattern.op):
                if (pattern, node) not in self._found:
                    outcomes = pattern.matches(pattern.example, node.outputs[0], self.constants)
                    self._found[pattern, node] = next((x for x in outcomes if isinstance(x, Match)), None)
                if found := self._found[pattern, node]:
                    yield pattern.op, found

    def composites(self, node: Node, seeks: Callable[[Operator], bool]) -> Iterator[tuple[Operator, Match]]:
        """The matches of the rules at `node`, and then those of the patterns."""
        for op, read in (*_rules.get(None, ()), *_rules.get(node.kind, ())) if node.origin.is_plain else ():
            if seeks(op):
                yield from ((op, found) for found in read(node, self))
        yield from self.written(node, seeks)

    def is_whole(self, found: Match) -> bool:
        """Whether all nodes of a match are in this graph, and none of them makes one of its inputs."""
        members = found.inner | {found.root}
        return members <= self._nodes and members.isdisjoint(atom.producer for atom in found.inputs)

    def outside_users(self, found: Match) -> list[Node | None]:
        """Who else uses the values inside a match. None stands for the graph's outputs."""
        users = (user for node in found.inner for var in node.outputs for user in self.users[var])
        return [user for user in users if user is not found.root and user not in found.inner]
