"""Putting bodies in the place of the calls that run them, so that other passes see across."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tracedispatch._jax import bodies, core, jaxprs
from tracedispatch.graph.builder import Rewriter, stage_replacement
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node

_MAX_TURNS = 4
_MAX_UNROLLED = 32


def inline_calls(graph: Graph) -> Graph:
    """Each `jit` that says nothing about placement becomes its body."""
    rewriter = Rewriter()

    def inline(node: Node) -> Sequence[Atom]:
        if not bodies.is_plain_jit(node.op.primitive, node.params):
            return rewriter.add(rewriter.copy(node))
        return rewriter.splice(node.params["jaxpr"], [*map(rewriter.copy_of, node.inputs)], node.origin)

    return rewriter.run(graph, inline)


def unroll_loops(graph: Graph) -> Graph:
    """A scan of a few turns of a small body becomes those turns."""
    if not any(map(_is_short_loop, graph.nodes)):
        return graph
    rewriter = Rewriter()

    def unroll(node: Node) -> Sequence[Atom]:
        if _is_short_loop(node) and (turns := _unrolled(node)):
            return rewriter.splice(turns, [*map(rewriter.copy_of, node.inputs)], node.origin)
        return rewriter.add(rewriter.copy(node))

    return rewriter.run(graph, unroll)


def _is_short_loop(node: Node) -> bool:
    if node.kind != "scan" or node.effectful or not isinstance(length := node.params["length"], int):
        return False
    plain = lambda aval: isinstance(aval, core.ShapedArray) and not core.is_partitioned(aval)
    return (
        0 < length <= _MAX_TURNS
        and all(plain(atom.aval) for atom in (*node.inputs, *node.outputs))
        and length * sum(1 for _ in jaxprs.calls_within(node.params)) <= _MAX_UNROLLED
    )


def _unrolled(node: Node) -> jaxprs.Jaxpr | None:
    return stage_replacement(lambda *args: _turns(node, args), node.inputs, node.outputs, node.origin)


def _turns(node: Node, args: Sequence[Any]) -> list[Any]:
    consts, carries = bodies.scan_layout(node.params)
    fixed, carry, stacked = args[:consts], args[consts : consts + carries], args[consts + carries :]
    order = range(node.params["length"])
    rows = {}
    for turn in reversed(order) if node.params["reverse"] else order:
        slices = [jax.lax.index_in_dim(array, turn, keepdims=False) for array in stacked]
        results = jaxprs.evaluate(node.params["jaxpr"], [*fixed, *carry, *slices])
        carry, rows[turn] = results[:carries], results[carries:]
    return [*carry, *(jnp.stack(column) for column in zip(*(rows[turn] for turn in order)))]
