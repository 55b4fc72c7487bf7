"""Activity analysis: which nodes of a graph a derivative passes through.

A value is perturbed if it depends on a differentiated input. A node is active if it takes a perturbed value
and leads to an output. Only active nodes get formulas: on any other, reverse mode would leave the formula's
`custom_vjp` in place, and a `jax.jvp` around the gradient would then fail.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from tracedispatch._jax import bodies, core, jaxprs
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch.autodiff.resolver import FormulaResolver
from tracedispatch.dispatch.kinds import ROUNDING
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.nodes import Atom, Node


def _has_tangent(atom: Atom) -> bool:
    return core.is_inexact(atom.aval) or not isinstance(atom.aval, core.ShapedArray)


def _stops_gradient(node: Node, resolver: FormulaResolver) -> bool:
    return (node.kind == "stop_gradient" or node.kind in ROUNDING) and not resolver.is_chosen(node)


def perturbed_values(graph: Graph, perturbed: Collection[Atom], resolver: FormulaResolver) -> set[Atom]:
    """The values that depend on `perturbed`. A mutable array may hold such a value at any time."""
    found = {atom for atom in perturbed if _has_tangent(atom)}
    for node in graph.nodes:
        found.update(atom for atom in node.inputs if core.is_ref_type(atom.aval))
        if not found.isdisjoint(node.inputs) and not _stops_gradient(node, resolver):
            found.update(filter(_has_tangent, node.outputs))
    return found


def active_nodes(graph: Graph, perturbed: set[Atom], resolver: FormulaResolver) -> set[Node]:
    """The nodes on a path from a perturbed value to an output or an effect."""
    wanted: set[Atom] = set(filter(_has_tangent, graph.outputs))
    active = set()
    for node in reversed(graph.nodes):
        if (node.effectful or not wanted.isdisjoint(node.outputs)) and not _stops_gradient(node, resolver):
            wanted.update(filter(_has_tangent, node.inputs))
            if not perturbed.isdisjoint(node.inputs):
                active.add(node)
    return active


def body_inputs(node: Node, body: Jaxpr, flags: Sequence[bool], resolver: FormulaResolver) -> list[bool]:
    """Which inputs of one of a node's bodies are perturbed, given which of the node's are."""
    if node.kind != "scan":
        return list(flags[len(flags) - len(body.invars) :])  # a cond's first is its index
    graph = from_jaxpr(body)
    carry = bodies.scan(graph.inputs, node.params).carry
    inputs = {var for var, flag in zip(graph.inputs, flags) if flag}
    while True:
        perturbed = perturbed_values(graph, inputs, resolver)
        carried = {var for var, out in zip(carry, graph.outputs) if out in perturbed}
        if carried <= inputs:
            return [var in inputs for var in graph.inputs]
        inputs |= carried


def is_entered(node: Node) -> bool:
    """Whether formulas apply in a node's bodies."""
    return node.kind == "shard_map" or (node.kind in bodies.WITH_BODIES - bodies.WITH_OWN_RULES)


def active_loops(node: Node, flags: Sequence[bool], resolver: FormulaResolver) -> Iterator[Node]:
    """The while loops at or in an active node that its derivative has to pass through."""
    if node.kind == "while":
        if not resolver.is_chosen(node):
            yield node
    elif is_entered(node) and any(eqn.primitive.name == "while" for eqn in jaxprs.calls_within(node.params)):
        for body in jaxprs.nested(node.params):
            graph = from_jaxpr(body)
            given = [var for var, flag in zip(graph.inputs, body_inputs(node, body, flags, resolver)) if flag]
            perturbed = perturbed_values(graph, given, resolver)
            for inner in active_nodes(graph, perturbed, resolver):
                yield from active_loops(inner, [atom in perturbed for atom in inner.inputs], resolver)
