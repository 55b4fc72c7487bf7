"""Merging matmuls that share an operand."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from jax import Array, lax

from tracedispatch._jax import core, structure
from tracedispatch._jax import params as read
from tracedispatch.compile.passes import Context, register_pass
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Const, Node
from tracedispatch.graph.rewriter import Rewriter, stage_replacement
from tracedispatch.nn.prim import library

FUSED_CONCAT = library.define("FusedConcat(Tensor[] tensors, int dim=0) -> Tensor")


@library.decomposition(FUSED_CONCAT)
def fused_concat(tensors: Sequence[Array], *, dim: int) -> Array:
    """A concatenation that a pass put into a fusion group."""
    return lax.concatenate(tensors, dim % tensors[0].ndim)


@register_pass(before="apply_ambient", when=lambda context: context.options.optimize == "all")
def merge_products(graph: Graph, context: Context) -> Graph:
    """x @ a, x @ b -> split(x @ [a b]). Only for constant matrices, which XLA joins once and for all."""
    alike: dict[Hashable, list[Node]] = defaultdict(list)
    for node in filter(_can_merge, graph.nodes):
        x, matrix = node.inputs
        key = structure.EXACT.call(node.op.primitive, node.params)
        alike[x, matrix.aval.dtype, matrix.aval.weak_type, key, node.origin.settings].append(node)
    by_first = {nodes[0]: nodes for nodes in alike.values() if len(nodes) > 1}
    if not by_first:
        return graph
    rewriter = Rewriter()
    merged: dict[Node, Atom] = {}

    def merge(node: Node) -> Sequence[Atom]:
        if nodes := by_first.get(node):
            inputs = [rewriter.copy_of(node.inputs[0]), *(each.inputs[1] for each in nodes)]
            products = [each.outputs[0] for each in nodes]
            if staged := stage_replacement(lambda *xs: _merged(node, xs), inputs, products, node.origin):
                merged.update(zip(nodes, rewriter.splice(staged, inputs, node.origin)))
        return [merged[node]] if node in merged else rewriter.add(rewriter.copy(node))

    return rewriter.run(graph, merge)


def _can_merge(node: Node) -> bool:
    if node.kind != "dot_general" or read.out_sharding(node.params) is not None:
        return False
    (_, contracted), (_, batch) = read.matmul(node.params)
    matrix = node.inputs[1]
    return (
        isinstance(matrix, Const)
        and not isinstance(matrix.value, core.Tracer)
        and (matrix.aval.ndim, contracted, batch) == (2, (0,), ())
        and not any(core.is_partitioned(atom.aval) for atom in node.inputs)
    )


def _merged(node: Node, args: Sequence[Any]) -> list[Any]:
    x, *matrices = args
    product = node.op(x, FUSED_CONCAT(matrices, dim=1), **node.params)
    bounds = itertools.accumulate((matrix.shape[1] for matrix in matrices), initial=0)
    return [lax.slice_in_dim(product, start, end, axis=-1) for start, end in itertools.pairwise(bounds)]
