"""Adding sharding constraints to a graph."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence

from jax import lax
from jax.sharding import AbstractMesh, NamedSharding

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax.core import Aval
from tracedispatch._jax.mesh_types import says_more_than_shape
from tracedispatch._jax.shardy import Split
from tracedispatch.dispatch.shards import mesh_around, partition_spec
from tracedispatch.graph.bodies import changeable_bodies, map_bodies, nodes_within
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.rewriter import Rewriter


def can_be_pinned(graph: Graph) -> set[Node]:
    """The nodes that `pinned` reaches. A body that has derivative rules of its own cannot be changed."""
    inner = (each for node in graph.nodes for body in changeable_bodies(node) for each in can_be_pinned(body))
    return {*graph.nodes, *inner}


def pinned(graph: Graph, pins: Mapping[Atom, Split], mesh: AbstractMesh) -> Graph:
    """`graph` with a constraint after each value that `pins` has a split for, in its bodies too."""
    rewriter = Rewriter()

    def is_pinned(atom: Atom) -> bool:
        aval = atom.aval
        is_plain = atom in pins and core.is_array_type(aval) and not says_more_than_shape(aval)
        return is_plain and aval.ndim == len(pins[atom]) > 0 and aval.size > 0

    @functools.cache
    def constraint(aval: Aval, split: Split, settings: Hashable) -> jaxprs.Jaxpr:
        here = mesh_around([aval]) or mesh
        if not here.auto_axes or here.shape_tuple != mesh.shape_tuple:
            return jaxprs.stage(lambda x: [x], [aval])
        to = NamedSharding(here, partition_spec(split))
        return jaxprs.stage(lambda x: [lax.with_sharding_constraint(x, to)], [aval])

    def replace(node: Node) -> Sequence[Atom] | None:
        has_pins = lambda body: any(x in pins for each in nodes_within(body.nodes) for x in each.outputs)
        new = map_bodies(node, lambda body: pinned(body, pins, mesh) if has_pins(body) else body)
        if new is node and (node.kind == "sharding_constraint" or not any(map(is_pinned, node.outputs))):
            return None
        results = [*rewriter.add(rewriter.updated(new))]
        for at, var in enumerate(node.outputs):
            if is_pinned(var):
                with node.origin.configured():
                    staged = constraint(var.aval, pins[var], node.origin.settings)
                (results[at],) = rewriter.splice(staged, [results[at]], node.origin)
                results[at].aval = var.aval  # JAX adds the mesh, which the types after it would still lack
        return results

    return rewriter.edit(graph, replace)
