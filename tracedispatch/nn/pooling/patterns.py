"""Pooling is recognised by the params of one primitive."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from tracedispatch._jax import params as read
from tracedispatch.dispatch.operator import Operator
from tracedispatch.graph.nodes import Node
from tracedispatch.nn.pooling import operators as ops
from tracedispatch.rewrite.patterns import Match
from tracedispatch.rewrite.search import Search, rule


def _pooling(op: Operator, root: Node, node: Node) -> Iterator[Match]:
    window = read.window(node.params)
    if {*window.base_dilation, *window.dilation} == {1}:
        build = partial(op, window=window.dimensions, strides=window.strides, padding=window.padding)
        yield Match(root, frozenset({node}) - {root}, node.inputs, build)


@rule(ops.max_pool, "reduce_window_max")
def _largest(node: Node, search: Search) -> Iterator[Match]:
    return _pooling(ops.max_pool, node, node)


@rule(ops.avg_pool, "div")
def _mean(node: Node, search: Search) -> Iterator[Match]:
    total = node.inputs[0].producer
    if total is None or total.kind != "reduce_window_sum" or not total.origin.is_plain:
        return
    if search.constants.scalar(node.inputs[1]) == math.prod(read.window(total.params).dimensions):
        yield from _pooling(ops.avg_pool, node, total)
