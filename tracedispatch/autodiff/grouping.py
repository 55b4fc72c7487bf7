"""Gathering the neighbouring nodes that have formulas into subgraphs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from tracedispatch.autodiff.subgraphs import Derivative, Subgraph
from tracedispatch.dispatch.kinds import POINTWISE, VIEWS
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.rewrite.switches import switches

_MIN_NODES = 2
_INLINED_BELOW = 5
_JOINS_WITHOUT_FORMULA = POINTWISE | VIEWS | {"reduce_max", "reduce_min", "reduce_sum"}


def group(
    graph: Graph, derivatives: Mapping[Node, Derivative], active: Collection[Node], recomputes: bool
) -> list[Node | Subgraph]:
    """The steps that run `graph`. In a run that is too short to share one, each node is its own subgraph."""
    least = _INLINED_BELOW if switches.autodiff_subgraphs else _MIN_NODES
    parts: list[Sequence[Node]] = []
    for run in _runs(graph, derivatives, active):
        parts += [run] if sum(node in derivatives for node in run) >= least else [[node] for node in run]
    needed: set[Atom] = set(graph.outputs)
    steps: list[Node | Subgraph] = []
    for part in reversed(parts):
        steps.append(Subgraph(part, derivatives, needed, recomputes) if part[0] in derivatives else part[0])
        needed.update(atom for node in part for atom in node.inputs)
    return steps[::-1]


def _runs(graph: Graph, covered: Collection[Node], active: Collection[Node]) -> Iterator[list[Node]]:
    """Split a graph into runs that start with a `covered` node, and single nodes, with effects in order."""
    run: list[Node] = []
    made: set[Atom] = set()
    for node in graph.nodes:
        follows = not made.isdisjoint(node.inputs)
        if node in covered or (follows and node not in active and node.kind in _JOINS_WITHOUT_FORMULA):
            run.append(node)
            made.update(node.outputs)
            continue
        if follows:
            yield run
            run, made = [], set()
        yield [node]
    if run:
        yield run
