"""Reading a node's axis rule and its cost, and adding up costs over decompositions and bodies."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from tracedispatch._jax import bodies, jaxprs
from tracedispatch._util.lru import LRU
from tracedispatch.dispatch import costs
from tracedispatch.dispatch.axes import AxisRule, Factors, Rule
from tracedispatch.dispatch.defined import decomposition
from tracedispatch.dispatch.operator import DefinedOperator
from tracedispatch.dispatch.table import registry
from tracedispatch.dispatch.traits import traits_of
from tracedispatch.graph.bodies import bodies_of, graph_of
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.nodes import Atom, Node, named
from tracedispatch.graph.rewriter import without_lines

_decompositions: LRU[Graph] = LRU(1024, shared=True)
_factors: weakref.WeakKeyDictionary[Node, Factors] = weakref.WeakKeyDictionary()


def has_axis_rule(node: Node) -> bool:
    return traits_of(node.op.name).axes is not None or bool(registry.at(node.op, "axes"))


def factors_of(node: Node) -> Factors | None:
    """How a node's axes run together. None if its operator has no axis rule for this call."""
    if (f := _factors.get(node)) is not None:
        return f
    if registered := registry.at(node.op, "axes"):  # a user's rule may be replaced, so its answer is not kept
        args, params = node.op.unpack([atom.aval for atom in node.inputs], node.params)
        if not isinstance(rule := registered[0].fn(*args, **params), AxisRule | None):
            raise TypeError(
                f"The axis rule of {named(node)} must return a td.AxisRule or None, got {rule!r}."
            )
        return None if rule is None else _applied(rule, node)
    if (declared := traits_of(node.op.name).axes) is None:
        return None
    return _factors.setdefault(node, _applied(declared, node))


def _applied(rule: Rule, node: Node) -> Factors:
    shapes = [getattr(atom.aval, "shape", ()) for atom in (*node.inputs, *node.outputs)]
    rule(f := Factors(shapes, len(node.inputs)), node.params)
    return f


def stage_decomposition(node: Node) -> Graph:
    """Trace the decomposition of a node's operator, which must have one."""
    fn: Any = decomposition(node.op, node.params)
    with node.origin.configured():
        return from_jaxpr(jaxprs.stage(lambda *xs: jax.tree.leaves(fn(*xs)), [x.aval for x in node.inputs]))


def decomposed(node: Node) -> Graph | None:
    """A defined operator's decomposition, if it has one. Equal calls share it, so it has no lines."""
    if not isinstance(node.op, DefinedOperator) or not registry.at(node.op, None):
        return None
    return _decompositions.get_or_make(node.key, lambda: without_lines(stage_decomposition(node)))


class Part(NamedTuple):
    """A graph that a node runs."""

    graph: Graph
    operands: Sequence[Atom] = ()
    """The node's operands that are the graph's first inputs whenever it runs."""
    times: int = 1


def callee(node: Node) -> Part | None:
    """The graph that can stand in a node's place: its decomposition, or the body of a call such as `jit`."""
    if node.kind == "custom_linear_solve":
        body, operands = bodies.solver(node.inputs, node.params)
        return Part(graph_of(body), operands)
    if (body := bodies.only_body(node.op.primitive, node.params)) is not None:
        return Part(graph_of(body), node.inputs)
    return None if (graph := decomposed(node)) is None else Part(graph, node.inputs)


def parts_of(node: Node) -> list[Part] | None:
    """The graphs that make up a node's work, over all devices. None for a leaf.

    A while loop counts as one iteration, and a conditional as its costliest branch.
    """
    if node.kind == "scan":
        loop = bodies.scan(node.inputs, node.params)
        return [Part(graph_of(loop.body), loop.consts, loop.length)] if loop.length else []
    if node.kind == "while":
        return [*map(Part, bodies_of(node))]
    if node.kind == "cond":
        return [Part(max(bodies_of(node), key=total_flops))]
    if node.kind == "shard_map":
        return [Part(body, (), bodies.shard_count(node.params)) for body in bodies_of(node)]
    return None if (part := callee(node)) is None else [part]


def own_flops(node: Node) -> int | None:
    """A node's FLOPs by its operator's rule. None if that has none."""
    return costs.flops(node.op, [x.aval for x in node.inputs], [x.aval for x in node.outputs], node.params)


def flops_of(node: Node) -> int:
    """A node's FLOPs by its operator's rule, or else those of its parts. A leaf without a rule has none."""
    if (count := own_flops(node)) is not None:
        return count
    return sum(part.times * total_flops(part.graph) for part in parts_of(node) or ())


def total_flops(graph: Graph) -> int:
    return sum(map(flops_of, graph.nodes))
