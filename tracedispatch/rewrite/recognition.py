"""Replacing the nodes that match a pattern with a composite, or with a user's replacement."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple, Protocol

from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch._jax.source import Origin
from tracedispatch.dispatch.context import path_in
from tracedispatch.dispatch.keys import all_keys
from tracedispatch.dispatch.operator import Operator
from tracedispatch.dispatch.table import registry
from tracedispatch.dispatch.traits import traits_of
from tracedispatch.graph.bodies import everywhere
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.rewriter import Rewriter, stage_replacement
from tracedispatch.rewrite.cleanup import remove_dead_code
from tracedispatch.rewrite.patterns import Match
from tracedispatch.rewrite.search import Search
from tracedispatch.rewrite.views import is_real_float, is_recognisable


class Replacement(NamedTuple):
    match: Match
    jaxpr: Jaxpr
    origin: Origin


Replacements = dict[Node, Replacement]
"""By the last node of each match. No two matches share a node."""


class Round(Protocol):
    """One search of a graph. It may not match the nodes that an earlier round has `taken`."""

    def at(self, node: Node, search: Search, taken: Set[Node]) -> Replacement | None: ...


class Composites(NamedTuple):
    """The round that finds composites. `seeks(op, root)` says whether `op` is wanted at that node."""

    seeks: Callable[[Operator, Node], bool] = lambda op, root: True
    may_hide: Callable[[Node], bool] = lambda node: True
    """Whether a node may become part of a composite."""
    insists: bool = False
    """Whether a match is wanted even where it is sharded, or its inner values must be computed as well."""
    across_modules: bool = False
    """Whether a composite may hide which modules its parts are in, even if it has no kernel to gain."""

    def at(self, node: Node, search: Search, taken: Set[Node]) -> Replacement | None:
        if not (is_real_float if self.insists else is_recognisable)(node.outputs[0].aval):
            return None
        if node.origin.is_backward and not self.insists:  # its likenesses to composites are of no use
            return None
        seeks = lambda op: (self.insists or not traits_of(op.name).begins_at) and self.seeks(op, node)
        for op, found in search.composites(node, seeks):
            members, shared = {*found.inner, found.root}, search.outside_users(found)
            if (
                (self.insists or not shared)
                and search.is_whole(found)
                and taken.isdisjoint(members)
                and all(map(self.may_hide, members))
            ):
                origin = _around(found)
                is_wanted = (
                    origin is found.root.origin or self.insists or self.across_modules or has_kernel(op)
                )
                if is_wanted and (staged := stage(found)):
                    return Replacement(found._replace(inner=frozenset()) if shared else found, staged, origin)
        return None


def has_kernel(op: Operator) -> bool:
    return any(registry.at(op, key) for key in all_keys() if key.is_backend)


def _around(found: Match) -> Origin:
    """The root's origin, or for a match that spans modules, that of the module around them."""
    origin = found.root.origin
    stacks = {origin.name_stack.stack, *(node.origin.name_stack.stack for node in found.inner)}
    if len(stacks) == 1 or len(set(map(path_in, stacks))) == 1:
        return origin
    return origin.within_scopes_of(node.origin for node in found.inner)


def stage(found: Match) -> Jaxpr | None:
    """None if the match declines, or cannot give exactly the type of what it replaces."""

    def build(*arrays: Any) -> list[Any]:
        return [] if (out := found.build(*arrays)) is NotImplemented else [out]

    return stage_replacement(build, found.inputs, [found.root.outputs[found.result]], found.root.origin)


def find(graph: Graph, rounds: Sequence[Round] = (Composites(),)) -> Replacements:
    """The matches in a graph without dead code."""
    search = Search(graph)
    replacements: Replacements = {}
    taken: set[Node] = set()
    for each in rounds:
        for node in reversed(graph.nodes):  # from the end, so that the largest match is met first
            if node not in taken and node.outputs and (found := each.at(node, search, taken)):
                replacements[found.match.root] = found
                taken |= {*found.match.inner, found.match.root}
    return replacements


def replace(
    graph: Graph, replacements: Replacements, others: Callable[[Node], Node | Jaxpr] = lambda node: node
) -> Graph:
    """Apply the replacements from `find`. `others` may replace each of the remaining nodes."""
    rewriter = Rewriter()

    def substitute(node: Node) -> Sequence[Atom] | None:
        if node in replacements:
            found, jaxpr, origin = replacements[node]
            results = [*rewriter.add(rewriter.copy(node))]  # for its other results, if any is used
            (results[found.result],) = rewriter.splice(jaxpr, [*map(rewriter.copy_of, found.inputs)], origin)
            return results
        return None if (new := others(node)) is node else rewriter.put(node, new)

    result = rewriter.edit(graph, substitute)
    return graph if result is graph else remove_dead_code(result)


def recognise_in(graph: Graph, wanted: Composites) -> Graph:
    """Replace the parts of each composite with the composite, in this graph but not in its bodies."""
    live = remove_dead_code(graph)
    replaced = replace(live, find(live, [wanted]))
    return graph if replaced is live else replaced


def recognise(graph: Graph, wanted: Composites = Composites()) -> Graph:  # noqa: B008
    """As `recognise_in`, and in the graph's bodies too."""
    return everywhere(graph, lambda each: recognise_in(each, wanted))
