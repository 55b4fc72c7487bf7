"""Cutting a long graph at its repeated blocks, so that equal ones can share a kernel."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from tracedispatch._jax import core, jaxprs
from tracedispatch.compile.periods import may_be_rearranged, offer_stretches
from tracedispatch.dispatch.kinds import POINTWISE, VIEWS
from tracedispatch.dispatch.traits import traits_of
from tracedispatch.graph.builder import Builder
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.rules import flops_of

MIN_NODES = 2000
"""A shorter graph compiles quickly as it is."""
_ALWAYS_NODES = 6000
"""A longer graph is cut even if calling its blocks takes more time than their work."""
MIN_REPEATS = 8
_LEAST_BLOCKS = 11
"""Small repeats are joined into larger blocks, but this many are left, so that sharing still pays."""

# Rough seconds on a CPU core. A block must take long enough for its call to hide behind the one before.
_PER_ELEMENT, _PER_FLOP = 3e-10, 1e-11
_PER_CALL, _PER_ARRAY = 30e-6, 5e-6
WORK_PER_OVERHEAD = 20


def cut_at_repeats(graph: Graph) -> list[Sequence[Node]] | None:
    """The graph's nodes in consecutive blocks. None unless half of the nodes are in blocks that repeat."""
    if len(graph.nodes) < MIN_NODES or not may_be_rearranged(graph):
        return None
    nodes, found = _with_tail_by_array(graph), list[range]()

    def take(start: int, stop: int, period: int) -> range | None:
        size = _block_size(nodes[start:stop], period)
        if (count := (stop - start) // size) < MIN_REPEATS:
            return None
        found.append(range(start, start + count * size, size))
        return found[-1]

    offer_stretches(nodes, MIN_REPEATS, take)
    if 2 * sum(each.stop - each.start for each in found) < len(nodes):
        return None
    cuts = {0, len(nodes), *(cut for each in found for cut in (*each, each.stop))}
    is_tiny = len(nodes) < _ALWAYS_NODES and sum(map(_seconds, nodes)) < len(cuts) * _PER_CALL
    return None if is_tiny else [nodes[a:b] for a, b in itertools.pairwise(sorted(cuts))]


def with_own_outputs(graph: Graph) -> Graph:
    """Copy each output that is an input or is returned twice, since blocks would return an alias."""
    builder, seen, outputs = Builder(), set[Atom](), list[Atom]()
    copy = functools.cache(
        lambda aval: jaxprs.stage(lambda x: [core.match_weak_type(x.copy(), aval)], [aval])
    )
    for atom in graph.outputs:
        is_own = atom.producer is not None and atom not in seen
        outputs += [atom] if is_own else builder.splice(copy(atom.aval), [atom], None)
        seen.add(atom)
    return Graph(graph.inputs, [*graph.nodes, *builder.nodes], outputs, graph.name)


def _with_tail_by_array(graph: Graph) -> list[Node]:
    """The nodes, with the pointwise work at the end ordered by the array that it is for.

    An optimizer takes each of its steps for all weights in turn. A cut between those would stop their fusion.
    """
    needed_early: set[Atom] = set()
    tail: list[Node] = []
    for node in reversed(graph.nodes):
        if node.kind in POINTWISE and needed_early.isdisjoint(node.outputs) and node.outputs[0].aval.shape:
            tail.append(node)
        else:
            needed_early.update(node.inputs)
    tail.reverse()
    leader = {node: node for node in tail}

    def find(node: Node) -> Node:
        while leader[node] is not node:
            leader[node] = leader[leader[node]]
            node = leader[node]
        return node

    for node in tail:
        for atom in node.inputs:
            if atom.producer in leader:
                leader[find(atom.producer)] = find(node)
    by_array: dict[Node, list[Node]] = {}
    for node in tail:
        by_array.setdefault(find(node), []).append(node)
    return [*(node for node in graph.nodes if node not in leader), *itertools.chain(*by_array.values())]


def _block_size(nodes: Sequence[Node], period: int) -> int:
    """The nodes in a block: as many periods as it takes for their work to outweigh the overhead of a call."""
    block = nodes[:period]
    made = {var for node in block for var in node.outputs}
    arrays = len({atom for node in block for atom in node.inputs if atom.aval.shape} - made)
    work = sum(map(_seconds, block)) or _PER_ELEMENT
    wanted = math.ceil(WORK_PER_OVERHEAD * (_PER_CALL + 2 * arrays * _PER_ARRAY) / work)
    return period * max(1, min(wanted, len(nodes) // period // _LEAST_BLOCKS))


def _seconds(node: Node) -> float:
    if traits_of(node.op.name).matmul:
        return flops_of(node) * _PER_FLOP
    return 0 if node.kind in VIEWS else sum(var.aval.size for var in node.outputs) * _PER_ELEMENT  # type: ignore[no-any-return]
