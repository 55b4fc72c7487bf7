"""Cutting a long graph at its repeated blocks, so that equal ones can share a kernel."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from tracedispatch._jax import core, structure
from tracedispatch.dispatch.kinds import POINTWISE, VIEWS
from tracedispatch.dispatch.traits import traits_of
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node

MIN_NODES = 2000
"""A shorter graph compiles quickly as it is."""
MIN_REPEATS = 8
_CANDIDATES = 16

# Rough seconds on a CPU core. A block must take long enough for its call to hide behind the one before.
_PER_ELEMENT, _PER_FLOP = 3e-10, 1e-11
_PER_CALL, _PER_ARRAY = 30e-6, 5e-6
WORK_PER_OVERHEAD = 20


def cut_at_repeats(graph: Graph) -> list[Sequence[Node]] | None:
    """Runs of nodes, of which most are alike. None if the graph has too few such runs, or too small ones."""
    atoms = (*graph.inputs, *(var for node in graph.nodes for var in node.outputs))
    if len(graph.nodes) < MIN_NODES or any(node.effectful for node in graph.nodes):
        return None
    if not all(core.is_array_type(atom.aval) and not core.is_partitioned(atom.aval) for atom in atoms):
        return None
    nodes = _with_tail_by_array(graph)
    numbers: dict[Hashable, int] = {}
    sign = lambda n: (structure.EXACT.call(n.op.primitive, n.params), *(atom.aval for atom in n.inputs))
    tokens = np.array([numbers.setdefault(sign(node), len(numbers)) for node in nodes])
    free, cuts = np.ones(len(nodes), bool), {0, len(nodes)}
    tried: set[int] = set()
    periods = _periods(tokens, free)
    while len(tried) < _CANDIDATES and (period := next((p for p in periods if p not in tried), None)):
        tried.add(period)
        before = len(cuts)
        for start, stop in _stretches(tokens, free, period):
            size = _block_size(nodes[start:stop], period)
            if (count := (stop - start) // size) >= MIN_REPEATS:
                cuts.update(range(start, start + count * size + 1, size))
                free[start : start + count * size] = False
        periods = _periods(tokens, free) if len(cuts) > before else periods
    return None if 2 * free.sum() > len(nodes) else [nodes[a:b] for a, b in itertools.pairwise(sorted(cuts))]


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


def _periods(tokens: np.ndarray, free: np.ndarray) -> list[int]:
    """The distances at which free calls recur, once or twice, those that span the most nodes first."""
    last: dict[int, list[int]] = {}
    gaps: defaultdict[tuple[int, int], float] = defaultdict(float)
    for index, token in zip(np.flatnonzero(free).tolist(), tokens[free].tolist()):
        earlier = last.setdefault(token, [])
        for turns, at in enumerate(reversed(earlier[-2:]), 1):
            gaps[token, index - at] += 1 / turns
        earlier.append(index)
    spans = sorted(
        ((count * gap, gap) for (_, gap), count in gaps.items() if count >= MIN_REPEATS - 1), reverse=True
    )
    return list(dict.fromkeys(gap for _, gap in spans))


def _stretches(tokens: np.ndarray, free: np.ndarray, period: int) -> list[tuple[int, int]]:
    """The free stretches that repeat with this period often enough."""
    same = (tokens[period:] == tokens[:-period]) & free[period:] & free[:-period]
    edges = np.flatnonzero(np.diff(np.concatenate([[False], same, [False]]))).reshape(-1, 2).tolist()
    return [(start, stop + period) for start, stop in edges if stop - start >= (MIN_REPEATS - 1) * period]


def _block_size(nodes: Sequence[Node], period: int) -> int:
    """The fewest periods that are worth a call of their own."""
    block = nodes[:period]
    made = {var for node in block for var in node.outputs}
    arrays = len({atom for node in block for atom in node.inputs if atom.aval.shape} - made)
    work = sum(map(_seconds, block)) or _PER_ELEMENT
    return period * max(1, math.ceil(WORK_PER_OVERHEAD * (_PER_CALL + 2 * arrays * _PER_ARRAY) / work))


def _seconds(node: Node) -> float:
    traits, results = traits_of(node.op.name), [var.aval for var in node.outputs]
    if traits.matmul and traits.flops:
        return (traits.flops([atom.aval for atom in node.inputs], results, node.params) or 0) * _PER_FLOP
    return 0 if node.kind in VIEWS else sum(aval.size for aval in results) * _PER_ELEMENT  # type: ignore[no-any-return]
