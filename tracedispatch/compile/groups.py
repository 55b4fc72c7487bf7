"""Splitting a graph into the groups that XLA compiles and those that it cannot."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax

from tracedispatch._jax import bodies, core, jaxprs
from tracedispatch._jax.primitives import has_lowering
from tracedispatch.compile.host import needs_host
from tracedispatch.graph.bodies import bodies_of, walk
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node, Var
from tracedispatch.rewrite.switches import switches

Obstacle = Callable[[str, Node], str | None]
"""Gives the reason why a node cannot be compiled for a platform, if there is one."""

_RUN_THEIR_BODIES = bodies.WITH_BODIES | bodies.CUSTOM_DERIVATIVES


class Group(NamedTuple):
    graph: Graph
    """Its inputs and outputs are variables of the whole graph."""
    reasons: tuple[str, ...]
    """Why it is interpreted. Empty if it is compiled."""


def missing_lowering(platform: str, node: Node) -> str | None:
    """The quick test: whether JAX has a rule for the primitive, on that platform or by way of the CPU."""
    call = node.op.primitive, [atom.aval for atom in node.inputs], node.params
    if has_lowering(*call, platform) or needs_host(*call, [platform]):
        return None
    return f"{node.op.name} has no lowering for {platform}"


def failing_lowering(platform: str, node: Node) -> str | None:
    """The slow test: lower the node on its own, which also finds the rules that refuse only some calls."""
    primitive, avals = node.op.primitive, [atom.aval for atom in node.inputs]
    if not has_lowering(primitive, avals, node.params, platform):
        return missing_lowering(platform, node)
    if primitive.ref_primitive or not all(isinstance(aval, core.ShapedArray) for aval in avals):
        return None
    try:
        with node.origin.configured():
            jax.jit(lambda *args: jaxprs.bind_equation(primitive, args, node.params)).lower(*avals)
    except NotImplementedError as error:
        return f"{node.op.name} cannot be lowered for {platform}: {error}"
    return None


def _reason(node: Node, obstacle: Callable[[Node], str | None]) -> str | None:
    runs_bodies = lambda node: node.kind in _RUN_THEIR_BODIES
    for leaf in itertools.filterfalse(runs_bodies, walk([node], runs_bodies)):
        if reason := obstacle(leaf):
            return f"{reason} ({leaf.origin.line or 'unknown line'})"
    return None


def split_into_groups(graph: Graph, obstacle: Callable[[Node], str | None]) -> list[Group]:
    """Cut the graph into runs of consecutive nodes, so that effects keep their order.

    A lone node between two interpreted ones is interpreted too, since it has nothing to fuse with.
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
        if switches.fusion_groups and before in reasons and after in reasons and not bodies_of(node):
            interpreted.add(node)
    runs = [list(run) for _, run in itertools.groupby(graph.nodes, key=interpreted.__contains__)]
    return as_groups(graph, runs, reasons)


def as_groups(graph: Graph, runs: Sequence[Sequence[Node]], reasons: Mapping[Node, str]) -> list[Group]:
    """Each run of nodes as a graph, from the values that it reads to those that are needed after it."""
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
