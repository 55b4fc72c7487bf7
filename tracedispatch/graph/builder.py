"""Putting graphs together, from single nodes, from jaxprs and from other graphs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tracedispatch._jax import bodies, jaxprs
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch._jax.source import Origin, is_numpy_function
from tracedispatch.dispatch.dispatcher import operator_for
from tracedispatch.graph.nodes import Atom, Block, Const, Node, Var


class Builder:
    """A list of nodes that grows."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def add(self, node: Node) -> Sequence[Atom]:
        self.nodes.append(node)
        return node.outputs

    def atom(self, value: Any) -> Atom:
        """The graph's form of a value from outside."""
        return Const(value)

    def inlines(self, primitive: Any, params: dict[str, Any]) -> bool:
        return bodies.is_plain_jit(primitive, params)

    def splice(self, jaxpr: Jaxpr, inputs: Sequence[Atom], caller: Origin | None) -> list[Atom]:
        """Add a jaxpr's equations, with each `jit` that says nothing about placement replaced by its body."""
        # A library's own primitive may hold a jaxpr whose constants are elsewhere. It can only be looked at.
        atoms: dict[Any, Atom] = {var: Var(var.aval) for var in jaxpr.constvars}
        atoms.update(zip(jaxpr.constvars, map(self.atom, jaxprs.constants(jaxpr))))
        atoms.update(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> Atom:
            return Const(var.val) if isinstance(var, jaxprs.Literal) else atoms[var]

        is_shared = is_numpy_function(jaxpr)
        for eqn in jaxpr.eqns:
            origin = Origin.of(eqn)
            if caller is not None:
                origin = (origin._replace(traceback=None) if is_shared else origin).inside(caller)
            operands = [read(var) for var in eqn.invars]
            if self.inlines(eqn.primitive, eqn.params):
                results: Sequence[Atom] = self.splice(bodies.body_of(eqn.params), operands, origin)
            else:
                avals = [var.aval for var in eqn.outvars]
                op = operator_for(eqn.primitive)
                results = self.add(Node(op, operands, eqn.params, avals, bool(eqn.effects), origin))
            atoms.update(zip(eqn.outvars, results))
        return [read(var) for var in jaxpr.outvars]

    def inline(self, graph: Block, inputs: Sequence[Atom], caller: Origin) -> list[Atom]:
        """Add copies of a graph's nodes."""
        copies: dict[Atom, Atom] = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            copy = node.with_inputs(
                [copies.get(atom, atom) for atom in node.inputs], None, node.origin.inside(caller)
            )
            copies.update(zip(node.outputs, self.add(copy)))
        return [copies.get(atom, atom) for atom in graph.outputs]


class Body(NamedTuple):
    inputs: Sequence[Var]
    nodes: Sequence[Node]
    outputs: Sequence[Atom]


def read_jaxpr(jaxpr: Jaxpr, caller: Origin | None = None) -> Body:
    builder = Builder()
    inputs = [Var(var.aval) for var in jaxpr.invars]
    outputs = builder.splice(jaxpr, inputs, caller)
    return Body(inputs, builder.nodes, outputs)
