"""Finding out how the values of a graph will be split over a mesh, for the passes that need to know."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from tracedispatch._jax import core, jaxprs, mesh_types, shardy
from tracedispatch._jax.placement import find_mesh
from tracedispatch._jax.shardy import Split
from tracedispatch._jax.source import current_settings
from tracedispatch.compile.kernel_selection import on_backend
from tracedispatch.compile.kernels import Placement
from tracedispatch.dispatch.shards import partition_spec
from tracedispatch.dispatch.target import Target
from tracedispatch.graph.bodies import everywhere, nodes_within
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.pins import pinned
from tracedispatch.graph.rewriter import Rewriter

Splits = Mapping[Node, Sequence[Split]]
"""For a node, how each of its operands and then each of its results is split."""

_DYNAMIC_SLICES = ("dynamic_slice", "dynamic_update_slice")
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


def pin_shardings(graph: Graph, target: Target, layout: Layout) -> Graph:
    """Constrain the graph's results, and those of its weights' matmuls, to what `jax.jit` would give them.

    Shardy settles conflicts by the order of the operators. So without this, a barrier or a loop that a later
    pass adds in one place could turn FSDP into tensor parallelism everywhere.
    """
    mesh, counter, numbers = target.mesh, itertools.count(), list[dict[int, int]]()
    assert mesh is not None

    def with_numbers(each: Graph) -> Graph:
        own = {x: next(counter) for x in each.nodes if mesh_types.decides_sharding(x.kind, x.params)}
        numbers.append({at: own[node] for at, node in enumerate(each.nodes) if node in own})
        rewriter = Rewriter()

        def replace(node: Node) -> Sequence[Atom] | None:
            if node not in own:
                return None
            with node.origin.configured(), shardy.numbered(own[node]):
                return rewriter.add(rewriter.copy(node, node.origin._replace(settings=current_settings())))

        return rewriter.edit(each, replace)

    probed = everywhere(graph, with_numbers) if mesh.auto_axes else graph
    if probed is graph or (found := _propagated(probed, target, layout)) is None:
        return graph
    remaining = iter(numbers)

    def with_pins(each: Graph) -> Graph:
        own = (
            (each.nodes[at].outputs[0], found.probes.get(number)) for at, number in next(remaining).items()
        )
        return pinned(each, _without_doubtful({var: split for var, split in own if split is not None}), mesh)

    graph = everywhere(graph, with_pins)
    # An effect adds a token to the front of the results.
    results = zip(graph.outputs[::-1], found.results[::-1]) if layout.placement.outputs is None else ()
    return pinned(graph, {atom: split for atom, split in results if split is not None}, mesh)


def _without_doubtful(pins: Mapping[Atom, Split]) -> dict[Atom, Split]:
    """Leave out a cotangent that is split unlike every forward value of its shape.

    Such a split comes from a weight that reached the matmul before the batch did. XLA simplifies the program
    before it runs Shardy, and so may find the other order.
    """
    forward: dict[tuple[int, ...], set[Split]] = {}
    for atom, split in pins.items():
        if atom.producer and not atom.producer.origin.is_backward:
            forward.setdefault(atom.aval.shape, set()).add(split)
    return {atom: split for atom, split in pins.items() if split in forward.get(atom.aval.shape, [split])}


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
    found = iter(_splits_everywhere(graph, target, layout, wanted))

    def transformed(each: Graph) -> Graph:
        splits = {each.nodes[at]: own for at, own in next(found).items() if own is not None}
        return transform(each, splits) if splits else each

    return everywhere(graph, transformed)


def slices_a_split_axis(graph: Graph, target: Target, layout: Layout) -> bool:
    """Whether a dynamic slice or update, at any depth, might move along an axis that is split."""
    nodes: list[dict[int, Node]] = []

    def wanted(each: Graph) -> list[Node]:
        nodes.append({at: x for at, x in enumerate(each.nodes) if x.kind in _DYNAMIC_SLICES})
        return [*nodes[-1].values()]

    def moves(node: Node, splits: Sequence[Split] | None) -> bool:
        whole, part = node.inputs[0], (node.outputs[0] if node.kind == "dynamic_slice" else node.inputs[1])
        pairs = zip(whole.aval.shape, part.aval.shape)
        return splits is None or any(names and a != b for names, (a, b) in zip(splits[0], pairs))

    found = _splits_everywhere(graph, target, layout, wanted)
    return any(moves(own[at], splits) for own, each in zip(nodes, found) for at, splits in each.items())


def shardings_of(
    values: Collection[Atom], graph: Graph, target: Target, layout: Layout
) -> dict[Atom, Sharding] | None:
    """The sharding that each of a graph's `values` would get. None unless all of them are known."""
    given = (*layout.arguments, *(layout.placement.inputs or ()))
    if (mesh := find_mesh(given)) is None or mesh.abstract_mesh != target.mesh:
        return None
    reads = lambda node: any(atom in values for atom in (*node.inputs, *node.outputs))
    wanted = lambda each: [*filter(reads, each.nodes)] if each.inputs == graph.inputs else []
    found: dict[Atom, Split] = {}
    for at, splits in _splits_everywhere(graph, target, layout, wanted)[-1].items():
        for atom, split in zip((*graph.nodes[at].inputs, *graph.nodes[at].outputs), splits or ()):
            found.setdefault(atom, split)
    divides = lambda x: all(
        n % math.prod(mesh.shape[name] for name in names) == 0 for n, names in zip(x.aval.shape, found[x])
    )
    if not all(atom in found and divides(atom) for atom in values):
        return None
    return {atom: NamedSharding(mesh, partition_spec(found[atom])) for atom in values}


def _splits_everywhere(
    graph: Graph, target: Target, layout: Layout, wanted: Callable[[Graph], Sequence[Node]]
) -> list[dict[int, Sequence[Split] | None]]:
    """For each graph in the order of `everywhere`, the splits of the `wanted` nodes by their positions."""
    counter, numbers = itertools.count(), list[dict[int, list[int]]]()
    unread: dict[int, Split | None] = {}
    """JAX drops the probe on an array that nothing reads. Such an array asks for no split."""

    def with_probes(each: Graph) -> Graph:
        own = {node: [next(counter) for _ in (*node.inputs, *node.outputs)] for node in wanted(each)}
        for node, probes in own.items():
            unread.update((n, ((),) * x.aval.ndim) for n, x in zip(probes, (*node.inputs, *node.outputs)))
        numbers.append({at: own[node] for at, node in enumerate(each.nodes) if node in own})
        return _probed(each, own)

    probed = everywhere(graph, with_probes)
    propagated = None if probed is graph else _propagated(probed, target, layout)
    found: dict[int, Any] = dict.fromkeys(unread) if propagated is None else unread | propagated.probes
    splits = lambda probes: None if any(found[x] is None for x in probes) else [found[x] for x in probes]
    return [{at: splits(probes) for at, probes in each.items()} for each in numbers]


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


def _propagated(graph: Graph, target: Target, layout: Layout) -> shardy.Propagated | None:
    """Composites are lowered as their decompositions, which gives the program that `jax.jit` would have."""
    assert target.mesh is not None
    program = layout.placement.jit(on_backend(graph, target._replace(platform=None), {}), graph.name)
    try:
        lowered = program.trace(*layout.types(graph)).lower(lowering_platforms=(target.lowering_platform,))
    except (NotImplementedError, ValueError) as error:  # the program's own lowering will deal with it
        _log.debug("The shardings in %s are not known: %r", graph.name, error)
        return None
    return shardy.propagate(lowered, target.mesh)
