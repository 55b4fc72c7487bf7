"""Splitting a graph into the groups that XLA compiles and those that it cannot."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tracedispatch._jax import bodies, jaxprs
from tracedispatch.graph.builder import walk
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node, Var

Obstacle = Callable[[Node], str | None]
"""Gives the reason why a node cannot be compiled, if there is one."""

_RUN_THEIR_BODIES = bodies.WITH_BODIES | bodies.CUSTOM_DERIVATIVES


class Group(NamedTuple):
    graph: Graph
    """Its inputs and outputs are variables of the whole graph."""
    reasons: tuple[str, ...]
    """Why it is interpreted. Empty if it is compiled."""


def _reason(node: Node, obstacle: Obstacle) -> str | None:
    runs_bodies = lambda node: node.kind in _RUN_THEIR_BODIES
    for leaf in itertools.filterfalse(runs_bodies, walk([node], runs_bodies)):
        if reason := obstacle(leaf):
            return f"{reason} ({leaf.origin.line or 'unknown line'})"
    return None


def split_into_groups(graph: Graph, obstacle: Obstacle, *, inline: bool) -> list[Group]:
    """Consecutive runs of nodes, in their order, so that effects keep theirs.

    With `inline`, a lone node between interpreted ones is interpreted too: it has nothing to fuse with.
    """
    reasons = {node: reason for node in graph.nodes if (reason := _reason(node, obstacle))}
    if not reasons and not graph._returns_refs:
        return [Group(graph, ())]
    # A compiled function cannot return a mutable array, so the node that makes one stays outside too.
    for node in graph.nodes:
        if node.op.primitive.ref_primitive:
            reasons[node] = f"{node.op.name} handles a mutable array that lives across groups"
    interpreted = set(reasons)
    for before, node, after in zip(graph.nodes, graph.nodes[1:], graph.nodes[2:]):
        if inline and before in reasons and after in reasons and not any(jaxprs.nested(node.params)):
            interpreted.add(node)
    runs = [list(run) for _, run in itertools.groupby(graph.nodes, key=interpreted.__contains__)]
    return as_groups(graph, runs, reasons)


def as_groups(graph: Graph, runs: Sequence[Sequence[Node]], reasons: Mapping[Node, str]) -> list[Group]:
    needed: set[Atom] = set(graph.outputs)
    groups = []
    for nodes in reversed(runs):
        made = dict.fromkeys(var for node in nodes for var in node.outputs)
        used = dict.fromkeys(atom for node in nodes for atom in node.inputs)
        inputs = [atom for atom in used if isinstance(atom, Var) and atom not in made]
        part = Graph(inputs, nodes, [var for var in made if var in needed], graph.name)
        groups.append(Group(part, tuple(dict.fromkeys(reasons[node] for node in nodes if node in reasons))))
        needed.update(inputs)
    return groups[::-1]
