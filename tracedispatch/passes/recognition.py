"""Replacing runs of loose primitives with the composites that they spell."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tracedispatch._jax import jaxprs
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch.graph.builder import Rewriter, map_bodies
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.ops.composites import SOFTMAX
from tracedispatch.passes.attention import match_attention
from tracedispatch.passes.cleanup import remove_dead_code
from tracedispatch.passes.constants import Evaluator
from tracedispatch.passes.matching import Found, Match, is_plain_float, match, root_kind
from tracedispatch.passes.spellings import spellings
from tracedispatch.passes.views import is_cast, own_axes

Replacements = dict[Node, tuple[Match, Jaxpr]]


def recognise(graph: Graph) -> Graph:
    """`graph` with composites in it and in its bodies. It is returned itself if there are none to find."""
    live = remove_dead_code(graph)
    replaced = replace(live, find(live))
    return graph if replaced is live else replaced


def find(graph: Graph) -> Replacements:
    """The matches in a graph without dead code, by root, each with its replacement. They do not overlap."""
    users: dict[Atom, list[Node | None]] = defaultdict(list)
    for node in graph.nodes:
        for atom in node.inputs:
            users[atom].append(node)
    for atom in graph.outputs:
        users[atom].append(None)
    kinds, own = {node.kind for node in graph.nodes}, set(graph.nodes)
    by_root = defaultdict(list)
    for spelling in spellings():
        if spelling.telltale in kinds:
            by_root[root_kind(spelling)].append(spelling)
    constants = Evaluator(limit=1)

    def is_closed(found: Match) -> bool:
        """A match whose inner values are used elsewhere is no match."""
        members = found.inner | {found.root}
        used_by = (user for node in found.inner for var in node.outputs for user in users[var])
        return (
            members <= own
            and members.issuperset(used_by)
            and members.isdisjoint(a.producer for a in found.inputs)
        )

    def candidates(node: Node) -> Iterator[Match]:
        """Larger ones first."""
        if node.op is SOFTMAX:
            whole = Found(
                Match(node, frozenset(), node.inputs, SOFTMAX), node.params, own_axes(node.outputs[0])
            )
            yield from match_attention(whole, users, constants)
        last = node.inputs[0].producer if is_cast(node) else node
        for spelling in by_root.get(last.kind, ()) if last else ():
            if found := match(spelling, node, constants):
                if spelling.composite is SOFTMAX:
                    yield from match_attention(found, users, constants)
                yield found.match

    replacements: Replacements = {}
    taken: set[Node] = set()
    for node in reversed(graph.nodes):  # from the end, so that a layer norm is taken with its bias
        if node in taken or len(node.outputs) != 1 or not is_plain_float(node.outputs[0].aval):
            continue
        for found in candidates(node):
            if (
                is_closed(found)
                and taken.isdisjoint({*found.inner, found.root})
                and (staged := _stage(found))
            ):
                replacements[found.root] = found, staged
                taken |= {*found.inner, found.root}
                break
    return replacements


def _stage(found: Match) -> Jaxpr | None:
    """The replacement as a jaxpr, if it has exactly the type of what it replaces."""
    with found.root.origin.configured():
        staged = jaxprs.stage(lambda *arrays: [found.build(*arrays)], [atom.aval for atom in found.inputs])
    return staged if staged.out_avals[0] == found.root.outputs[0].aval else None


def replace(graph: Graph, replacements: Replacements) -> Graph:
    """Put in what `find` found, and recognise within bodies."""
    rewriter = Rewriter()
    changed = bool(replacements)

    def substitute(node: Node) -> Sequence[Atom]:
        nonlocal changed
        if node in replacements:
            found, staged = replacements[node]
            return rewriter.splice(staged, [rewriter.copy_of(atom) for atom in found.inputs], node.origin)
        searched = map_bodies(node, recognise)
        changed |= searched is not node
        return rewriter.add(rewriter.copy(searched))

    result = rewriter.run(graph, substitute)
    return remove_dead_code(result) if changed else graph
