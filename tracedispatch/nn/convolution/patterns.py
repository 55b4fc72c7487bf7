"""A depthwise convolution is recognised by the params of one primitive."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from tracedispatch._jax import params as read
from tracedispatch.graph.nodes import Node
from tracedispatch.nn.convolution import operators as ops
from tracedispatch.rewrite.patterns import Match
from tracedispatch.rewrite.search import Search, rule


@rule(ops.depthwise_conv, "conv_general_dilated")
def _group_for_each_channel(node: Node, search: Search) -> Iterator[Match]:
    conv, x = read.convolution(node.params), node.inputs[0].aval
    channels = x.shape[conv.dimension_numbers.lhs_spec[1]]
    groups = conv.feature_group_count, conv.batch_group_count
    if x.ndim >= 3 and channels != 1 and groups == (channels, 1) and read.out_sharding(node.params) is None:
        build = partial(
            ops.depthwise_conv,
            strides=conv.window_strides,
            padding=conv.padding,
            dilation=conv.rhs_dilation,
            input_dilation=conv.lhs_dilation,
            layout=conv.dimension_numbers,
            precision=conv.precision,
        )
        yield Match(node, frozenset(), node.inputs, build)
