"""Running kernels on a mesh. XLA cannot split a kernel, so a call that has one is put in a `shard_map`.

The operator's axis rule says which splits leave the shards independent, and Shardy says which split the
call would have had. A call whose shards would have to communicate keeps its decomposition, which XLA splits.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax.shardy import Split
from tracedispatch.compile.shardings import Layout, Splits, with_shardings
from tracedispatch.dispatch.axes import SUM, Factors, Flow
from tracedispatch.dispatch.kernel_selection import has_kernel_for
from tracedispatch.dispatch.operator import DefinedOperator
from tracedispatch.dispatch.shards import call_on_shards, mesh_around
from tracedispatch.dispatch.table import registry
from tracedispatch.dispatch.target import Target
from tracedispatch.dispatch.traits import all_traits
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.rewriter import Rewriter
from tracedispatch.graph.rules import factors_of


def shard_kernels(graph: Graph, target: Target, layout: Layout) -> Graph:
    """Put each call in a `shard_map` that has a kernel for its shards, and needs no collective for that."""
    staged: dict[Hashable, Any] = {}

    def may_gain(node: Node) -> bool:
        if not isinstance(node.op, DefinedOperator) or not registry.at(node.op, target.backend):
            return False
        avals = [atom.aval for atom in (*node.inputs, *node.outputs)]
        is_plain = lambda x: core.is_array_type(x) and not core.is_key_type(x)
        is_sized = all(is_plain(x) and all(isinstance(n, int) for n in x.shape) for x in avals)
        return is_sized and node.origin.is_plain and not node.effectful and _mesh_of(node, target) is not None

    def transform(each: Graph, splits: Splits) -> Graph:
        rewriter = Rewriter()

        def replace(node: Node) -> Sequence[Atom] | None:
            if node not in splits:
                return None
            if (key := (node.key or node, *splits[node])) not in staged:  # equal layers are traced once
                staged[key] = _on_shards(node, splits[node], target)
            return staged[key] and rewriter.splice_for(node, staged[key])

        return rewriter.edit(each, replace)

    return with_shardings(graph, target, layout, lambda each: [*filter(may_gain, each.nodes)], transform)


def _mesh_of(node: Node, target: Target) -> Any:
    """None within a `shard_map` over all axes, where the call is on one shard already."""
    with node.origin.configured():
        mesh = mesh_around([atom.aval for atom in node.inputs]) or target.mesh
    assert mesh is not None and target.mesh is not None
    return None if mesh.are_all_axes_manual or mesh.shape_tuple != target.mesh.shape_tuple else mesh


def _on_shards(node: Node, splits: Sequence[Split], target: Target) -> jaxprs.Jaxpr | None:
    mesh, avals = _mesh_of(node, target), [atom.aval for atom in (*node.inputs, *node.outputs)]
    f = factors_of(node) or Factors([aval.shape for aval in avals], len(node.inputs))
    adds_up = f.reduction is SUM or any(traits.backward == node.op.name for _, traits in all_traits())
    if (by_factor := _split_by_factor(f, splits, mesh.shape, adds_up)) is None:
        return None
    specs = [
        tuple(by_factor.get(f.factor_of(at, axis), ()) for axis in range(len(f.shapes[at]))) for at in f.every
    ]
    shards = [
        core.without_mesh(aval, [n // _count(names, mesh.shape) for n, names in zip(aval.shape, spec)])
        for aval, spec in zip(avals, specs)
    ]
    count = len(node.inputs)
    if not has_kernel_for(node.op, target.backend, shards[:count], node.params):
        return None
    call = lambda *arrays: jaxprs.bind_equation(node.op.primitive, arrays, node.params)

    def run(*arrays: Any) -> list[Any]:
        results = call_on_shards(call, mesh, specs[:count], specs[count:], arrays)
        return [*map(core.match_weak_type, results, avals[count:])]

    with node.origin.configured():
        return jaxprs.stage(run, avals[:count])


def _count(names: Sequence[str], sizes: Mapping[str, int]) -> int:
    return math.prod(sizes[name] for name in names)


def _split_by_factor(
    f: Factors, splits: Sequence[Split], sizes: Mapping[str, int], adds_up: bool
) -> dict[int | None, tuple[str, ...]] | None:
    """The mesh's axes that split each factor. None if the kernel cannot follow one of them.

    Each axis of the mesh goes by the largest array that it splits. With FSDP, the axis that splits the batch
    also splits a layer norm's weight, which is then gathered, as it would be for the decomposition. If the
    shards' results can be added up, a factor may be split that some result lacks.
    """
    found: dict[int | None, tuple[str, ...]] = {}
    used: set[str] = set()
    for at in sorted(f.every, key=lambda at: (-math.prod(f.shapes[at]), -at)):
        for axis, names in enumerate(splits[at]):
            if not (new := tuple(name for name in names if name not in used and sizes[name] > 1)):
                continue
            if (factor := f.factor_of(at, axis)) is None:
                return None
            found[factor] = found.get(factor, ()) + new
            is_free = f.flows[factor] is Flow.PARALLEL or (f.flows[factor] is Flow.REDUCED and adds_up)
            if not is_free or f.sizes[factor] % _count(found[factor], sizes):
                return None
            used.update(new)
    return found
