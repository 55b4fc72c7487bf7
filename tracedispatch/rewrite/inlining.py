"""Putting bodies in the place of the calls that run them, so that other passes see across."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tracedispatch._jax import bodies, core, jaxprs
from tracedispatch.dispatch.traits import all_traits
from tracedispatch.graph.bodies import bodies_of, everywhere, nodes_within
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.rewriter import Rewriter, stage_replacement

_MAX_ITERATIONS = 4
_MAX_UNROLLED = 32


def _inlined(graph: Graph, body_for: Callable[[Node], jaxprs.Jaxpr | None]) -> Graph:
    rewriter = Rewriter()
    return rewriter.edit(
        graph, lambda node: rewriter.splice_for(node, body) if (body := body_for(node)) else None
    )


def inline_calls(graph: Graph) -> Graph:
    """Replace each `jit` that has no shardings or layouts with its body."""
    is_call = lambda node: bodies.is_plain_jit(node.op.primitive, node.params)
    return _inlined(graph, lambda node: bodies.body_of(node.params) if is_call(node) else None)


def expand_hi_primitives(graph: Graph) -> Graph:
    """Replace each of JAX's high-level primitives, such as `nonzero`, with the primitives it lowers to."""
    rewriter = Rewriter()

    def expanded(node: Node) -> Sequence[Atom] | None:
        if node.kind != "call_hi_primitive":
            return None
        parts = lambda *args: jaxprs.expand(node.op.primitive, args, node.params)
        with node.origin.configured():
            body = from_jaxpr(jaxprs.stage(parts, [atom.aval for atom in node.inputs]))
        return rewriter.inline(
            everywhere(body, expand_hi_primitives), [*map(rewriter.copy_of, node.inputs)], node.origin
        )

    return rewriter.edit(graph, expanded)


def unroll_loops(graph: Graph) -> Graph:
    """Unroll each scan that has at most 4 iterations, if that gives at most 32 operators."""
    return _inlined(graph, lambda node: _unrolled(node) if _is_short_loop(node) else None)


def _is_short_loop(node: Node) -> bool:
    if (
        node.kind != "scan"
        or node.effectful
        or not isinstance(length := bodies.scan(node.inputs, node.params).length, int)
    ):
        return False
    # Of a forward scan and its backward scan, one might be unrolled and the other not. Attention needs both.
    paired = {each for name, traits in all_traits() if traits.backward for each in (name, traits.backward)}
    plain = lambda aval: isinstance(aval, core.ShapedArray) and not core.is_partitioned(aval)
    return (
        0 < length <= _MAX_ITERATIONS
        and all(plain(atom.aval) for atom in (*node.inputs, *node.outputs))
        and length * len(inner := [*nodes_within(bodies_of(node)[0].nodes)]) <= _MAX_UNROLLED
        and paired.isdisjoint(each.op.name for each in inner)
    )


def _unrolled(node: Node) -> jaxprs.Jaxpr | None:
    return stage_replacement(lambda *args: _iterations(node, args), node.inputs, node.outputs, node.origin)


def _iterations(node: Node, args: Sequence[Any]) -> list[Any]:
    loop = bodies.scan(args, node.params)
    carry, rows = loop.carry, {}
    for index in loop.order:
        slices = [jax.lax.index_in_dim(array, index, keepdims=False) for array in loop.xs]
        results = jaxprs.evaluate(loop.body, [*loop.consts, *carry, *slices])
        carry, rows[index] = results[: len(carry)], results[len(carry) :]
    return [*carry, *(jnp.stack(column) for column in zip(*(rows[index] for index in sorted(rows))))]
