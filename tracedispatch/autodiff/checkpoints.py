"""Inlining the backward half of a `jax.checkpoint`, so that passes see it beside the forward half."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp

from tracedispatch._jax import bodies
from tracedispatch._jax import params as read
from tracedispatch._jax.source import scope_names
from tracedispatch.dispatch.context import RECOMPUTED
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.rewriter import Rewriter


def _is_backward_half(node: Node) -> bool:
    return node.kind == "remat2" and not node.effectful and bodies.checkpoint_barrier(node.params) is not None


def _rounds_nothing(node: Node) -> bool:
    """JAX rounds what a checkpoint saves to its own dtype, which matters only in 16 bits or fewer."""
    if node.kind != "reduce_precision" or (info := jnp.finfo(node.outputs[0].aval.dtype)).bits < 32:
        return False
    return read.kept_bits(node.params) == (info.nexp, info.nmant)


def open_checkpoints(graph: Graph) -> Graph:
    """Replace each backward half by what JAX lowers it to: a barrier, and then its body.

    The nodes that it recomputes are marked as forward ones, so that composites are found among them.
    """
    if not any(map(_is_backward_half, graph.nodes)):
        return graph
    rewriter = Rewriter()

    def replace(node: Node) -> Sequence[Atom] | None:
        operands = [*map(rewriter.copy_of, node.inputs)]
        if _rounds_nothing(node):
            return operands
        if not _is_backward_half(node):
            return None
        fenced = [index for index, flag in enumerate(bodies.checkpoint_barrier(node.params) or ()) if flag]
        if held := [operands[index] for index in fenced]:
            for index, behind in zip(fenced, rewriter.barrier(held, node.origin)):
                operands[index] = behind
        body = open_checkpoints(from_jaxpr(bodies.body_of(node.params)))
        rewriter.rename(zip(body.inputs, operands))
        for inner in body.nodes:
            origin = inner.origin.inside(node.origin)
            if RECOMPUTED in scope_names(inner.origin.name_stack.stack):
                origin = origin.as_forward()
            rewriter.rename(zip(inner.outputs, rewriter.add(rewriter.copy(inner, origin))))
        return [*map(rewriter.copy_of, body.outputs)]

    return rewriter.run(graph, replace)
