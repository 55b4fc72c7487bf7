"""Making a graph from another, with something else in the place of some nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch._jax.primitives import of_some
from tracedispatch._jax.source import Origin
from tracedispatch.graph.builder import Builder
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node


def stage_replacement(
    fn: Callable[..., Sequence[Any]], inputs: Sequence[Atom], replaced: Sequence[Atom], origin: Origin
) -> Jaxpr | None:
    """Trace `fn` on the types of `inputs`. None unless its results have the types of `replaced`."""
    with origin.configured():
        staged = jaxprs.stage(fn, [atom.aval for atom in inputs])
    return staged if core.are_same_types(staged.out_avals, [atom.aval for atom in replaced]) else None


class Rewriter(Builder):
    """Copies a graph node by node, so that a pass can put something else in the place of any node."""

    def __init__(self, replaced: Mapping[Atom, Atom] | None = None) -> None:
        super().__init__()
        self._copies: dict[Atom, Atom] = dict(replaced or {})

    def copy_of(self, atom: Atom) -> Atom:
        return self._copies.get(atom, atom)

    def rename(self, pairs: Iterable[tuple[Atom, Atom]]) -> None:
        """For each pair `(old, new)`, make later nodes read `new` in the place of `old`."""
        self._copies.update(pairs)

    def copy(self, node: Node, origin: Origin | None = None) -> Node:
        """`node` on the new graph's values. It is not added yet."""
        return node.with_inputs([self.copy_of(atom) for atom in node.inputs], origin=origin)

    def run(
        self, graph: Graph, replace: Callable[[Node], Sequence[Atom] | None] = lambda node: None
    ) -> Graph:
        """Copy `graph`. `replace` gets each node, may add new ones, and returns the values for its results.

        A node for which it returns None is copied.
        """
        for node in graph.nodes:
            results = replace(node)
            self._copies.update(zip(node.outputs, self.add(self.copy(node)) if results is None else results))
        return Graph(graph.inputs, self.nodes, [self.copy_of(atom) for atom in graph.outputs], graph.name)

    def edit(self, graph: Graph, replace: Callable[[Node], Sequence[Atom] | None]) -> Graph:
        """Like `run`, but nodes whose operands stay the same are shared with `graph` rather than copied.

        If `replace` returns None for every node, the result is `graph` itself.
        """
        copies = self._copies
        for node in graph.nodes:
            if (results := replace(node)) is None:
                results = self.add(self.updated(node))
            if results is not node.outputs:
                copies.update(zip(node.outputs, results))
        if not copies and len(self.nodes) == len(graph.nodes) and tuple(self.nodes) == graph.nodes:
            return graph
        return Graph(graph.inputs, self.nodes, [*map(self.copy_of, graph.outputs)], graph.name)

    def updated(self, node: Node) -> Node:
        """As `copy`, but `node` itself if none of its operands has been replaced."""
        return node if self._copies.keys().isdisjoint(node.inputs) else self.copy(node)

    def put(self, node: Node, new: Node | Jaxpr) -> Sequence[Atom]:
        """Add what replaces `node`: another node on the old graph's values, or a jaxpr of its operands."""
        return self.add(self.copy(new)) if isinstance(new, Node) else self.splice_for(node, new)

    def splice_for(self, node: Node, jaxpr: Jaxpr, inputs: Sequence[Atom] | None = None) -> list[Atom]:
        """Add a jaxpr in the place of `node`, on the copies of its inputs or of others."""
        return self.splice(
            jaxpr, [*map(self.copy_of, node.inputs if inputs is None else inputs)], node.origin
        )

    def barrier(self, atoms: Sequence[Atom], origin: Origin) -> list[Atom]:
        """Add an optimization barrier on values of the new graph."""
        with origin.configured():
            staged = jaxprs.stage(lambda *xs: jax.lax.optimization_barrier(xs), [x.aval for x in atoms])
        return self.splice(staged, atoms, origin)


def without_lines(graph: Graph) -> Graph:
    """A copy without tracebacks. When it is inlined, its nodes get the line of the call that they replace."""
    rewriter = Rewriter()
    return rewriter.run(
        graph, lambda node: rewriter.add(rewriter.copy(node, node.origin._replace(traceback=None)))
    )


def stage_vjp(node: Node, perturbed: Sequence[bool]) -> Jaxpr:
    """JAX's own forward and backward pass of a call, from its operands and its cotangents."""
    chosen, count = [index for index, flag in enumerate(perturbed) if flag], len(node.inputs)

    def forward(*args: Any) -> list[Any]:
        results = jaxprs.bind_equation(node.op.primitive, args, node.params)
        return [result for result in results if core.is_inexact(core.typeof(result))]

    def both_passes(*arrays: Any) -> list[Any]:
        _, pull_back = jax.vjp(of_some(forward, arrays[:count], chosen), *(arrays[i] for i in chosen))
        return list(pull_back(list(arrays[count:])))

    cotangents = [var.aval.to_ct_aval() for var in node.outputs if core.is_inexact(var.aval)]
    with node.origin.configured():
        return jaxprs.stage(both_passes, [*(atom.aval for atom in node.inputs), *cotangents])
