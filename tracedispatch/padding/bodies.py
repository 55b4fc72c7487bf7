"""Padding rules for loops, branches and calls. A padded program is only run, so derivative rules go."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tracedispatch._jax import bodies, core, sizes
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch.graph.bodies import graph_of
from tracedispatch.graph.nodes import Node
from tracedispatch.graph.rules import callee
from tracedispatch.padding.padder import Padder, rule


def _entered(padder: Padder, body: Jaxpr) -> Callable[..., list[Any]]:
    return lambda *args: padder.run(graph_of(body), args)


@rule(
    *bodies.CUSTOM_DERIVATIVES,
    "custom_linear_solve",
    "closed_call",
    "eval_jaxpr",
    "custom_vmap_call",
    "remat_opt",
)
def call(padder: Padder, node: Node, *args: Array) -> Any:
    if (part := callee(node)) is None:
        return NotImplemented
    given = dict(zip(node.inputs, args))
    return padder.run(part.graph, [given[atom] for atom in part.operands])


@rule("cond", "remat2")
def rebound(padder: Padder, node: Node, *args: Array, enter: Any = None) -> Any:
    enter = enter or (lambda body: _entered(padder, body))
    return bodies.rebind(node.op.primitive, args, node.params, enter, padder.capacities)


@rule("while")
def while_loop(padder: Padder, node: Node, *args: Array) -> Any:
    """Under `vmap`, a loop goes on while its test holds for any element, so it must fail for padding."""
    test = bodies.while_loop(args, node.params).test
    graph = graph_of(test)
    masked_test = lambda *xs: [padder.masked(padder.run(graph, xs)[0], graph.outputs[0], False)]
    return rebound(
        padder, node, *args, enter=lambda body: masked_test if body is test else _entered(padder, body)
    )


@rule("scan")
def scan(padder: Padder, node: Node, *args: Array) -> Any:
    """A scan over a padded axis becomes a while loop, which skips the padding."""
    loop = bodies.scan(args, node.params)
    if not sizes.is_symbolic(loop.length):
        return rebound(padder, node, *args)
    body, count, length = _entered(padder, loop.body), len(loop.carry), padder.size(loop.length)
    if not padder.capacity(loop.length):
        return [*loop.carry, *(core.zeros(padder.capacities(var.aval)) for var in node.outputs[count:])]

    def iteration(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        done, values = state
        index = length - 1 - done if loop.reverse else done
        rows = (
            lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False) for x in loop.xs
        )
        results = body(*loop.consts, *values[:count], *rows)
        put = lambda stack, row: lax.dynamic_update_index_in_dim(
            stack, row, index, 0, allow_negative_indices=False
        )
        return done + 1, [*results[:count], *map(put, values[count:], results[count:])]

    stacks = [core.zeros(padder.capacities(var.aval)) for var in node.outputs[count:]]
    start = jnp.zeros_like(length), [*loop.carry, *stacks]
    return lax.while_loop(lambda state: state[0] < length, iteration, start)[1]
