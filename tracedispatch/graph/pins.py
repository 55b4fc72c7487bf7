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
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.rewriter import Rewriter


def pinned(graph: Graph, pins: Mapping[Atom, Split], mesh: AbstractMesh) -> Graph:
    """`graph` with a constraint after each result of a node that `pins` has a split for."""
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
        if node.kind == "sharding_constraint" or not any(map(is_pinned, node.outputs)):
            return None
        results = [*rewriter.add(rewriter.updated(node))]
        for at, var in enumerate(node.outputs):
            if is_pinned(var):
                with node.origin.configured():
                    staged = constraint(var.aval, pins[var], node.origin.settings)
                (results[at],) = rewriter.splice(staged, [results[at]], node.origin)
        return results

    return rewriter.edit(graph, replace)
