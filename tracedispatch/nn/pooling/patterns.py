"""The composites that are told by the params of one primitive: embedding, pooling and convolution."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from tracedispatch.dispatch.operator import Operator
from tracedispatch.graph.nodes import Node
from tracedispatch.nn.losses import operators as lookups
from tracedispatch.nn.pooling import operators as windows
from tracedispatch.rewrite.constants import Evaluator
from tracedispatch.rewrite.matching import Match

_MODES = {
    lax.GatherScatterMode.FILL_OR_DROP: "fill",
    lax.GatherScatterMode.CLIP: "clip",
    lax.GatherScatterMode.PROMISE_IN_BOUNDS: "promise_in_bounds",
}


def embedding(node: Node, constants: Evaluator) -> Match | None:
    (weight, indices), params = (atom.aval for atom in node.inputs), node.params
    mode = _MODES.get(params["mode"])
    if (
        weight.ndim != 2
        or indices.ndim < 2
        or params["dimension_numbers"] != lookups.row_numbers(indices.ndim - 1)
        or tuple(params["slice_sizes"]) != (1, weight.shape[1])
        or mode is None
        or (mode == "fill" and not np.isnan(params["fill_value"]))
    ):
        return None
    build = lambda weight, indices: lookups.embedding(weight, indices.squeeze(-1), mode=mode)
    return Match(node, frozenset(), node.inputs, build)


def _pooling(op: Operator, node: Node) -> Callable[..., Any] | None:
    params = node.params
    if {*params["base_dilation"], *params["window_dilation"]} != {1}:
        return None
    window, strides = params["window_dimensions"], params["window_strides"]
    return functools.partial(op, window=window, strides=strides, padding=params["padding"])


def max_pool(node: Node, constants: Evaluator) -> Match | None:
    build = _pooling(windows.max_pool, node)
    return Match(node, frozenset(), node.inputs, build) if build else None


def avg_pool(node: Node, constants: Evaluator) -> Match | None:
    total = node.inputs[0].producer
    if total is None or total.kind != "reduce_window_sum" or not total.origin.is_plain:
        return None
    build = _pooling(windows.avg_pool, total)
    is_mean = constants.scalar(node.inputs[1]) == math.prod(total.params["window_dimensions"])
    return Match(node, frozenset({total}), total.inputs, build) if build and is_mean else None


def depthwise_conv(node: Node, constants: Evaluator) -> Match | None:
    params, x = node.params, node.inputs[0].aval
    channels = x.shape[params["dimension_numbers"].lhs_spec[1]]
    if (
        x.ndim < 3
        or channels == 1
        or (params["feature_group_count"], params["batch_group_count"]) != (channels, 1)
        or params["out_sharding"] is not None
    ):
        return None
    build = functools.partial(
        windows.depthwise_conv,
        strides=params["window_strides"],
        padding=params["padding"],
        dilation=params["rhs_dilation"],
        input_dilation=params["lhs_dilation"],
        layout=params["dimension_numbers"],
        precision=params["precision"],
    )
    return Match(node, frozenset(), node.inputs, build)


BY_ROOT: dict[str, tuple[Operator, Callable[[Node, Evaluator], Match | None]]] = {
    "gather": (lookups.embedding, embedding),
    "reduce_window_max": (windows.max_pool, max_pool),
    "div": (windows.avg_pool, avg_pool),
    "conv_general_dilated": (windows.depthwise_conv, depthwise_conv),
}
