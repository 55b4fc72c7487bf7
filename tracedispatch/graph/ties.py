"""Finding the values that are compared with a selection of their own elements, such as their maximum.

XLA may round a value differently each time that it is computed. One copy need not equal the maximum of
another anywhere, and the derivative of every maximum has that test. So both sides must come from one copy.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracedispatch._jax import core
from tracedispatch.dispatch.kinds import COMPARISONS, POINTWISE, VIEWS
from tracedispatch.dispatch.operator import is_composite
from tracedispatch.graph.bodies import bodies_of, everywhere, nodes_within
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node, Var
from tracedispatch.graph.rewriter import Rewriter

_BY_ORDER = frozenset(
    {"max", "min", "clamp", "reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min", "cummax"}
    | {"cummin", "sort", "top_k", "approx_top_k", "scatter-max", "scatter-min", "pmax", "pmin"}
)
_SELECTIONS = (
    _BY_ORDER
    | VIEWS
    | {"select_n", "neg", "abs", "convert_element_type", "stop_gradient", "name", "copy", "pvary"}
    | {"gather", "scatter", "dynamic_slice", "dynamic_update_slice", "concatenate", "split", "stack"}
    | {"unstack", "tile", "pad", "sharding_constraint", "reshard", "optimization_barrier"}
)
"""The primitives that select or move elements, so that two runs of one give the same bits."""


class Tie(NamedTuple):
    source: Node
    comparison: Node | None
    """None if the graph's caller may compare the values."""
    between: frozenset[Atom]
    """The source's results, and the values on the paths from those to the comparison."""


def _floats(atoms: Sequence[Atom]) -> list[Var]:
    return [x for x in dict.fromkeys(atoms) if isinstance(x, Var) and core.is_inexact(x.aval)]


def compares_floats(node: Node) -> bool:
    return node.kind in COMPARISONS and len(_floats(node.inputs)) > 1


def _has_body(node: Node) -> bool:
    return not is_composite(node.op) and bool(bodies_of(node))


def _compares(node: Node, users: dict[Atom, list[Node | None]]) -> bool:
    if node.kind in ("sub", "div"):  # as in x - x.max() == 0
        return any(user and user.kind in COMPARISONS | {"sign"} for user in users[node.outputs[0]])
    return any(map(compares_floats, nodes_within([node]) if _has_body(node) else [node]))


def _selected_from(var: Var) -> dict[Var, None]:
    """The values that `var` may be a selection of. Bodies and composites are assumed to select."""
    found, pending = {var: None}, [var]
    for each in pending:
        node = each.producer
        if node and (node.kind in _SELECTIONS or is_composite(node.op) or _has_body(node)):
            is_barrier = node.kind == "optimization_barrier"
            operands = [node.inputs[node.outputs.index(each)]] if is_barrier else _floats(node.inputs)
            pending += (more := [x for x in operands if isinstance(x, Var) and x not in found])
            found.update(dict.fromkeys(more))
    return found


def ties(graph: Graph) -> Iterator[Tie]:
    users, order = graph.users(), {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        if len(operands := _floats(node.inputs)) > 1 and _compares(node, users):
            yield from _ties_at(node, operands, order)


def ties_of_results(graph: Graph) -> Iterator[Tie]:
    """The ties among the graph's results: its caller may compare one with another that is its maximum."""
    selects = lambda node: any(each.kind in _BY_ORDER for each in nodes_within([node]))
    for tie in _ties_at(None, _floats(graph.outputs), {node: i for i, node in enumerate(graph.nodes)}):
        if any(map(selects, {var.producer for var in tie.between})):
            yield tie


def _ties_at(comparison: Node | None, operands: Sequence[Var], order: dict[Node, int]) -> Iterator[Tie]:
    sides = [[var for var in _selected_from(x) if var.producer in order] for x in operands]
    counts = Counter(each for side in sides for each in dict.fromkeys(var.producer for var in side))
    values = sorted({var for side in sides for var in side}, key=lambda var: order[var.producer])  # type: ignore[index]
    for source, count in counts.items():
        if source and count > 1 and source.kind not in _SELECTIONS:
            between: set[Atom] = set()
            for var in values:
                if (made := var.producer) and (made is source or not between.isdisjoint(made.inputs)):
                    between.add(var)
            yield Tie(source, comparison, frozenset(between))


def with_ties_fenced(graph: Graph) -> Graph:
    """A barrier stops XLA from computing a tie's source anew in each fusion that reads it."""
    return everywhere(graph, _fenced)


def _fenced(graph: Graph) -> Graph:
    sources = {tie.source for tie in (*ties(graph), *ties_of_results(graph)) if tie.source.kind in POINTWISE}
    rewriter = Rewriter()

    def fenced(node: Node) -> Sequence[Atom] | None:
        return rewriter.barrier(rewriter.add(rewriter.copy(node)), node.origin) if node in sources else None

    return rewriter.edit(graph, fenced)
