"""Cutting a long graph at its repeated blocks, so that equal ones can share a kernel."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from tracedispatch._jax import core, jaxprs
from tracedispatch.compile.periods import may_be_rearranged, offer_stretches
from tracedispatch.dispatch.kinds import COMPARISONS, POINTWISE, VIEWS
from tracedispatch.dispatch.traits import traits_of
from tracedispatch.graph.builder import Builder
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Const, Node
from tracedispatch.graph.rewriter import Rewriter
from tracedispatch.graph.rules import flops_of
from tracedispatch.rewrite.cleanup import remove_dead_code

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

_MAKE_MASKS = (
    VIEWS | COMPARISONS | {"iota", "convert_element_type", "add", "sub", "select_n", "and", "or", "not"}
)
_MOST_MASK_STEPS = 16


def cut_at_repeats(graph: Graph) -> tuple[Graph, list[Sequence[Node]]] | None:
    """An equal graph, and its nodes in consecutive blocks. None unless half are in blocks that repeat."""
    if len(graph.nodes) < MIN_NODES or not may_be_rearranged(graph):
        return None
    graph = _with_masks_beside_their_slices(graph)
    nodes, found, masks = _with_tail_by_array(graph), list[range](), _making_masks(graph)
    work = lambda some: sum(_seconds(node) for node in some if node not in masks)

    def take(start: int, stop: int, period: int) -> range | None:
        size = _block_size(nodes[start:stop], period, work(nodes[start : start + period]))
        if (count := (stop - start) // size) < MIN_REPEATS:
            return None
        found.append(range(start, start + count * size, size))
        return found[-1]

    offer_stretches(nodes, MIN_REPEATS, take)
    if 2 * sum(each.stop - each.start for each in found) < len(nodes):
        return None
    cuts = {0, len(nodes), *(cut for each in found for cut in (*each, each.stop))}
    blocks: list[Sequence[Node]] = [nodes[a:b] for a, b in itertools.pairwise(sorted(cuts))]
    if len(nodes) < _ALWAYS_NODES and work(nodes) < sum(map(_overhead, blocks)):
        return None
    graph, count = _with_own_outputs(graph), len(nodes)
    return graph, blocks + [graph.nodes[count:]] * (len(graph.nodes) > count)


def _making_masks(graph: Graph) -> set[Node | None]:
    """The cheap nodes that depend only on constants. XLA fuses them into their users."""
    found: set[Node | None] = set()
    for node in graph.nodes:
        if node.kind in _MAKE_MASKS and all(x.producer in found or isinstance(x, Const) for x in node.inputs):
            found.add(node)
    return found


def _with_masks_beside_their_slices(graph: Graph) -> Graph:
    """Make a mask of constants again for each small slice that is taken of it.

    A decoder may build a causal mask for its longest context, of which each layer takes one row. Within one
    program XLA computes only that row, but between two blocks all of the mask would be written to memory.
    """
    masks, rewriter = _making_masks(graph), Rewriter()

    def made_again(atom: Atom, copies: dict[Atom, Atom], depth: int) -> Atom:
        if atom not in copies and (node := atom.producer) is not None and depth < _MOST_MASK_STEPS:
            inputs = [made_again(each, copies, depth + 1) for each in node.inputs]
            (copies[atom],) = rewriter.add(node.with_inputs(inputs))
        return copies.get(atom) or rewriter.copy_of(atom)

    def replace(node: Node) -> Sequence[Atom] | None:
        if node.kind not in ("slice", "dynamic_slice") or (whole := node.inputs[0]).producer not in masks:
            return None
        if whole.aval.size < 2 * node.outputs[0].aval.size:
            return None
        return rewriter.add(
            node.with_inputs([made_again(whole, {}, 0), *map(rewriter.copy_of, node.inputs[1:])])
        )

    result = rewriter.edit(graph, replace)
    return graph if result is graph else remove_dead_code(result)


def _with_own_outputs(graph: Graph) -> Graph:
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


def _block_size(nodes: Sequence[Node], period: int, work: float) -> int:
    """The nodes in a block: as many periods as it takes for their work to outweigh the overhead of a call."""
    wanted = math.ceil(WORK_PER_OVERHEAD * _overhead(nodes[:period]) / (work or _PER_ELEMENT))
    return period * max(1, min(wanted, len(nodes) // period // _LEAST_BLOCKS))


def _overhead(block: Sequence[Node]) -> float:
    """The seconds that a call takes, if it returns as many arrays as it is passed."""
    made = {var for node in block for var in node.outputs}
    arrays = len({atom for node in block for atom in node.inputs if atom.aval.shape} - made)
    return _PER_CALL + 2 * arrays * _PER_ARRAY


def _seconds(node: Node) -> float:
    if traits_of(node.op.name).matmul:
        return flops_of(node) * _PER_FLOP
    return 0 if node.kind in VIEWS else sum(var.aval.size for var in node.outputs) * _PER_ELEMENT  # type: ignore[no-any-return]
