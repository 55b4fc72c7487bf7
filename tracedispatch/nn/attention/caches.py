"""Attention from a few queries to keys that lie head by head, as in PyTorch's caches.

The native kernel reads keys position by position, so XLA would transpose all of such a cache for each token.
If each head counts as a sequence of its own, the two layouts are the same.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from tracedispatch._jax import params as read
from tracedispatch.compile.kernel_selection import may_be_hidden
from tracedispatch.compile.passes import Context, optimises_for, register_pass
from tracedispatch.dispatch.keys import Key
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.rewriter import Rewriter, stage_replacement
from tracedispatch.nn.attention import native
from tracedispatch.nn.attention.operators import attention
from tracedispatch.rewrite.views import sources

_MOST_QUERIES = 8  # as `kFewQueries` in problem.h; with more, the transposition is a small part of the work


@register_pass(before="offer_to_kernels", when=optimises_for(Key.CPU))
def heads_to_sequences(graph: Graph, context: Context) -> Graph:
    rewriter = Rewriter()

    def replace(node: Node) -> Sequence[Atom] | None:
        if node.op is not attention or not _reads_a_cache_by_head(node):
            return None

        def call(*arrays: Array) -> list[Array]:
            operands, params = attention.unpack(arrays, node.params)
            return [_as_sequences(*operands, **params)]

        staged = stage_replacement(call, node.inputs, node.outputs, node.origin)
        return rewriter.splice_for(node, staged) if staged else None

    return rewriter.edit(graph, replace)


def _reads_a_cache_by_head(node: Node) -> bool:
    operands, params = attention.unpack(node.inputs, node.params)
    query, key, value, *_ = types = [atom and atom.aval for atom in operands]
    if (settings := native.settings_for(types, **params)) is None or not may_be_hidden(node, Key.CPU):
        return False
    # The heads that share their keys must come last, to become one sequence's queries.
    own = _own_axes(key.shape)
    return (
        query.shape[-2] <= _MOST_QUERIES
        and not settings.is_causal
        and key.shape[:-2] == value.shape[:-2]
        and key.shape[:own] == query.shape[:own]
        and math.prod(key.shape[1:-2]) > 1
        and not any(_moves_elements(atom.producer) for each in operands[1:3] for atom in sources(each))
    )


def _own_axes(shape: Sequence[int]) -> int:
    """How many leading axes of the keys there are, up to the last that is longer than 1."""
    return max((axis + 1 for axis, size in enumerate(shape[:-2]) if size > 1), default=0)


def _moves_elements(node: Node | None) -> bool:
    if node is None or node.kind != "transpose":
        return False
    order = [axis for axis in read.permutation(node.params) if node.inputs[0].aval.shape[axis] != 1]
    return order != sorted(order)


def _as_sequences(query: Array, key: Array, value: Array, *extras: Array | None, **params: Any) -> Array:
    count = math.prod(key.shape[:-2])
    merged = lambda x: x.reshape(count, -1, x.shape[-1])

    def for_each_query(x: Array) -> Array:
        if math.prod(x.shape[:-1]) == 1:
            return x.reshape(1, 1, -1)
        return merged(jnp.broadcast_to(x, (*query.shape[:-1], *x.shape[-1:])))

    bias, mask = (None if each is None else for_each_query(each) for each in extras)
    out: Array = attention(merged(query), merged(key), merged(value), bias, mask, **params)
    return out.reshape(*query.shape[:-1], value.shape[-1])
