"""Replacing runs of loose primitives with the composites that they spell."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch.dispatch.operator import Operator
from tracedispatch.graph.builder import Rewriter, map_bodies, stage_replacement
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.nn.attention.operators import attention
from tracedispatch.nn.attention.patterns import match_attention
from tracedispatch.nn.norms.patterns import spellings
from tracedispatch.nn.pooling import patterns as single
from tracedispatch.nn.reductions.operators import softmax
from tracedispatch.rewrite.cleanup import remove_dead_code
from tracedispatch.rewrite.constants import Evaluator
from tracedispatch.rewrite.matching import (
    Found,
    Match,
    Outlines,
    is_plain_float,
    is_real_float,
    match,
    may_end_in,
)
from tracedispatch.rewrite.views import is_cast, own_axes, view_axes

Replacements = dict[Node, tuple[Match, Jaxpr]]


class Round(NamedTuple):
    """One search of a graph. What an earlier round has found is closed to later ones."""

    seeks: Callable[[Operator, Node], bool] = lambda op, root: True
    may_hide: Callable[[Node], bool] = lambda node: True
    """Whether a node may become part of a composite."""
    insists: bool = False
    """Whether a match is wanted even where it is sharded, or its inner values must be computed as well."""


class Search:
    """What is known of a graph without dead code while composites are sought in it."""

    def __init__(self, graph: Graph) -> None:
        self.users = graph.users()
        self.constants = Evaluator(limit=1)
        self._nodes = set(graph.nodes)
        kinds = {node.kind for node in graph.nodes}
        possible = [spelling for spelling in spellings() if not kinds.isdisjoint(spelling.telltales)]
        self._outlines = Outlines(self.constants) if possible else None
        self._ending_in = functools.cache(lambda outline: [s for s in possible if may_end_in(s, outline)])

    def spelled(self, node: Node, seeks: Callable[[Operator], bool]) -> Iterator[tuple[Operator, Found]]:
        """The spellings that end at `node`, and `node` itself if it is a softmax."""
        if node.op is softmax and seeks(softmax):
            whole = Match(node, frozenset(), node.inputs, softmax)
            yield softmax, Found(whole, node.params, own_axes(node.outputs[0]))
        if self._outlines is None or (view_axes(node) is not None and not is_cast(node)):
            return
        for spelling in self._ending_in(self._outlines.of(node.outputs[0])):
            if seeks(spelling.op) and (found := match(spelling, node, self.constants)):
                yield spelling.op, found

    def candidates(self, node: Node, seeks: Callable[[Operator, Node], bool]) -> Iterator[Match]:
        """Larger ones first."""
        for op, found in self.spelled(
            node, lambda op: seeks(op, node) or (op is softmax and seeks(attention, node))
        ):
            if op is softmax and seeks(attention, node) and is_plain_float(node.outputs[0].aval):
                readings = match_attention(found, self.users, self.constants)
                yield from (reading for reading in readings if isinstance(reading, Match))
            if node.op is not op and seeks(op, node):
                yield found.match
        if node.kind in single.BY_ROOT and node.origin.is_plain:
            op, read = single.BY_ROOT[node.kind]
            if seeks(op, node) and (alone := read(node, self.constants)):
                yield alone

    def is_whole(self, found: Match) -> bool:
        members = found.inner | {found.root}
        return members <= self._nodes and members.isdisjoint(atom.producer for atom in found.inputs)

    def outside_users(self, found: Match) -> list[Node | None]:
        """Who else uses the values inside a match. None stands for the graph's outputs."""
        users = (user for node in found.inner for var in node.outputs for user in self.users[var])
        return [user for user in users if user is not found.root and user not in found.inner]


def recognise(graph: Graph) -> Graph:
    """`graph` with composites in it and in its bodies. It is returned itself if there are none to find."""
    live = remove_dead_code(graph)
    replaced = replace(live, find(live), lambda node: map_bodies(node, recognise))
    return graph if replaced is live else replaced


def find(graph: Graph, rounds: Sequence[Round] = (Round(),)) -> Replacements:
    """The matches in a graph without dead code, by root, each with its replacement. They do not overlap."""
    search = Search(graph)
    replacements: Replacements = {}
    taken: set[Node] = set()
    for seeks, may_hide, insists in rounds:
        may_be_root = is_real_float if insists else is_plain_float
        for node in reversed(graph.nodes):  # from the end, so that a layer norm is taken with its bias
            if node in taken or not node.outputs or not may_be_root(node.outputs[0].aval):
                continue
            if node.origin.is_backward and not insists:  # its likenesses to composites are of no use
                continue
            for found in search.candidates(node, seeks):
                members, shared = {*found.inner, found.root}, search.outside_users(found)
                if (
                    (insists or not shared)
                    and search.is_whole(found)
                    and taken.isdisjoint(members)
                    and all(map(may_hide, members))
                    and (staged := _stage(found))
                ):
                    found = found._replace(inner=frozenset()) if shared else found
                    replacements[found.root] = found, staged
                    taken |= {*found.inner, found.root}
                    break
    return replacements


def _stage(found: Match) -> Jaxpr | None:
    build = lambda *arrays: [found.build(*arrays)]
    return stage_replacement(build, found.inputs, found.root.outputs[:1], found.root.origin)


def replace(
    graph: Graph, replacements: Replacements, others: Callable[[Node], Node] = lambda node: node
) -> Graph:
    """Put in what `find` found, and what `others` makes of the remaining nodes."""
    rewriter = Rewriter()
    changed = bool(replacements)

    def substitute(node: Node) -> Sequence[Atom]:
        nonlocal changed
        if node in replacements:
            found, staged = replacements[node]
            first = rewriter.splice(staged, [rewriter.copy_of(atom) for atom in found.inputs], node.origin)
            return [*first, *rewriter.add(rewriter.copy(node))[1:]] if node.outputs[1:] else first
        searched = others(node)
        changed |= searched is not node
        return rewriter.add(rewriter.copy(searched))

    result = rewriter.run(graph, substitute)
    return remove_dead_code(result) if changed else graph
