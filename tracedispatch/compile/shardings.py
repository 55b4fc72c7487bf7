"""Finding out how the values of a graph will be split over a mesh, for the passes that need to know."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, Sharding

from tracedispatch._jax import core, jaxprs, mesh_types, shardy
from tracedispatch._jax.shardy import Split
from tracedispatch.compile.kernel_selection import on_backend
from tracedispatch.compile.kernels import Placement
from tracedispatch.dispatch.target import Target
from tracedispatch.graph.bodies import everywhere, nodes_within
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.rewriter import Rewriter

Splits = Mapping[Node, Sequence[Split]]
"""For a node, how each of its operands and then each of its results is split."""

_log = logging.getLogger(__name__)


class Layout(NamedTuple):
    """Where a call's arrays are. With the graph, that decides the sharding of every other value."""

    arguments: tuple[Sharding | None, ...]
    placement: Placement

    @staticmethod
    def of(args: Sequence[Any], placement: Placement) -> Layout:
        def sharding_of(x: Any) -> Sharding | None:
            is_placed = x.committed if type(x) is core.ConcreteArray else type(x) is jax.ShapeDtypeStruct
            return x.sharding if is_placed else None

        return Layout(tuple(map(sharding_of, args)), placement._replace(donated=()))

    def types(self, graph: Graph) -> list[Any]:
        """What a `jax.jit` of the graph is lowered for."""
        return [
            jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype, sharding=to, weak_type=var.aval.weak_type)
            if to is not None
            else var.aval
            for var, to in zip(graph.inputs, self.arguments, strict=True)
        ]


def without_mesh_types(graph: Graph, mesh: AbstractMesh) -> Graph | None:
    """The graph with automatic axes and unchecked `shard_map`s alone. None if it cannot be written so."""
    atoms = (x for node in nodes_within(graph.nodes) for x in (*node.inputs, *node.outputs))
    if not mesh.explicit_axes and not any(mesh_types.says_more_than_shape(x.aval) for x in atoms):
        return graph
    try:
        with core.set_current_trace(core.eval_trace):
            plain = from_jaxpr(mesh_types.erased(graph.to_jaxpr(), mesh))
    except mesh_types.KeepsTypes as reason:
        _log.debug("%s keeps its sharded types, because %s.", graph.name, reason)
        return None
    return Graph(plain.inputs, plain.nodes, plain.outputs, graph.name)


def with_shardings(
    graph: Graph,
    target: Target,
    layout: Layout,
    wanted: Callable[[Graph], Sequence[Node]],
    transform: Callable[[Graph, Splits], Graph],
) -> Graph:
    """Apply `transform` to the graph and to each of its bodies, and tell it how the `wanted` nodes are split.

    A node is left out of what it is told if that is not known for all of the node's arrays.
    """
    counter = itertools.count()
    numbers: list[list[tuple[int, list[int]]]] = []
    """For each graph in the order of `everywhere`: the position of each wanted node, and its probes."""

    def with_probes(each: Graph) -> Graph:
        positions = {node: position for position, node in enumerate(each.nodes)}
        own = {node: [next(counter) for _ in (*node.inputs, *node.outputs)] for node in wanted(each)}
        numbers.append([(positions[node], probes) for node, probes in own.items()])
        return _probed(each, own)

    probed = everywhere(graph, with_probes)
    if probed is graph or not (found := _propagated(probed, target, layout)):
        return graph
    remaining = iter(numbers)

    def transformed(each: Graph) -> Graph:
        known = ((at, probes) for at, probes in next(remaining) if all(x in found for x in probes))
        splits = {each.nodes[at]: [found[x] for x in probes] for at, probes in known}
        return transform(each, splits) if splits else each

    return everywhere(graph, transformed)


def _probed(graph: Graph, numbers: Mapping[Node, Sequence[int]]) -> Graph:
    rewriter = Rewriter()

    def through_probes(atoms: Sequence[Atom], node: Node, own: Iterator[int]) -> list[Atom]:
        probes = lambda *arrays: [shardy.probe(x, number) for x, number in zip(arrays, own)]
        with node.origin.configured():
            return rewriter.splice(jaxprs.stage(probes, [x.aval for x in atoms]), atoms, node.origin)

    def replace(node: Node) -> Sequence[Atom] | None:
        if node not in numbers:
            return None
        own = iter(numbers[node])
        operands = through_probes([*map(rewriter.copy_of, node.inputs)], node, own)
        return through_probes(rewriter.add(node.with_inputs(operands)), node, own)

    return rewriter.edit(graph, replace)


def _propagated(graph: Graph, target: Target, layout: Layout) -> dict[int, Split]:
    """Composites are lowered as their decompositions, which gives the program that `jax.jit` would have."""
    assert target.mesh is not None
    program = layout.placement.jit(on_backend(graph, target._replace(platform=None), {}), graph.name)
    try:
        lowered = program.trace(*layout.types(graph)).lower(lowering_platforms=(target.lowering_platform,))
    except (NotImplementedError, ValueError) as error:  # the program's own lowering will deal with it
        _log.debug("The shardings in %s are not known: %r", graph.name, error)
        return {}
    return shardy.propagate(lowered, target.mesh)
