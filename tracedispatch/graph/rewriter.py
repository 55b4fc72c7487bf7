"""Making a graph from another, with something else in the place of some nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from tracedispatch._jax import bodies, core, jaxprs
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch._jax.primitives import of_some
from tracedispatch._jax.source import Origin
from tracedispatch.graph.builder import Builder
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.nodes import Atom, Const, Node, is_traced_constant


def stage_replacement(
    fn: Callable[..., Sequence[Any]], inputs: Sequence[Atom], replaced: Sequence[Atom], origin: Origin
) -> Jaxpr | None:
    """`fn` of `inputs` as a jaxpr, if its results have exactly the types of what they are to replace."""
    with origin.configured():
        staged = jaxprs.stage(fn, [atom.aval for atom in inputs])
    return staged if list(staged.out_avals) == [atom.aval for atom in replaced] else None


class Rewriter(Builder):
    """Copies a graph node by node, so that a pass can put something else in the place of any node."""

    def __init__(self, replaced: Mapping[Atom, Atom] | None = None) -> None:
        super().__init__()
        self._copies: dict[Atom, Atom] = dict(replaced or {})

    def copy_of(self, atom: Atom) -> Atom:
        return self._copies.get(atom, atom)

    def rename(self, pairs: Iterable[tuple[Atom, Atom]]) -> None:
        """From here on, the second of each pair stands for the first."""
        self._copies.update(pairs)

    def copy(self, node: Node, origin: Origin | None = None) -> Node:
        """`node` on the new graph's values. It is not added yet."""
        return node.with_inputs([self.copy_of(atom) for atom in node.inputs], origin=origin)

    def run(
        self, graph: Graph, replace: Callable[[Node], Sequence[Atom] | None] = lambda node: None
    ) -> Graph:
        """`replace` gets each node, adds what it likes, and returns what stands for its results.

        A node for which it returns None is copied.
        """
        for node in graph.nodes:
            results = replace(node)
            self._copies.update(zip(node.outputs, self.add(self.copy(node)) if results is None else results))
        return Graph(graph.inputs, self.nodes, [self.copy_of(atom) for atom in graph.outputs], graph.name)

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
    """Its operators will have the line of whichever call they stand in for."""
    rewriter = Rewriter()
    return rewriter.run(
        graph, lambda node: rewriter.add(rewriter.copy(node, node.origin._replace(traceback=None)))
    )


def map_bodies(node: Node, transform: Callable[[Graph], Graph], *, shard_maps: bool = False) -> Node:
    """`node` with `transform` applied to its bodies, or `node` itself if that returns each one unchanged."""
    is_plain = node.kind in bodies.WITH_BODIES and node.kind not in bodies.WITH_OWN_RULES
    if not (is_plain or (shard_maps and node.kind == "shard_map")):
        return node
    changed = []

    def apply(body: Jaxpr) -> Jaxpr:
        graph = from_jaxpr(body)
        if (new := transform(graph)) is graph:
            return body
        changed.append(body)
        inner = graph.nodes[0] if node.kind == "shard_map" else node  # its mesh is the manual one
        with inner.origin.configured(), core.set_current_trace(core.eval_trace):
            return jaxprs.like(body, new.to_jaxpr())

    params = bodies.map_bodies(node.op.primitive, node.params, apply)
    return node.with_inputs(node.inputs, params) if changed else node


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


def body_with_constants(node: Node, body: Jaxpr) -> Graph:
    """A body's graph, with the arrays that it closed over as constants again. JAX makes them operands."""
    graph = from_jaxpr(body)
    given = zip(graph.inputs, bodies.unchanged_operands(node.op.primitive, node.inputs, node.params, body))
    return Rewriter({var: x for var, x in given if isinstance(x, Const) and not is_traced_constant(x)}).run(
        graph
    )
