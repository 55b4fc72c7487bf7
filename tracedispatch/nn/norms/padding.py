"""Rows of zeros add nothing to the cotangents of a layer norm's weight and bias."""

from __future__ import annotations

from typing import Any

from jax import Array

from tracedispatch.graph.nodes import Node
from tracedispatch.nn.norms.operators import layer_norm_backward
from tracedispatch.padding.padder import Padder, padded_axes, rule


@rule(layer_norm_backward.name)
def backward(padder: Padder, node: Node, *arrays: Array) -> Any:
    _, named = layer_norm_backward.unpack(arrays, node.params)
    if padded_axes(node.inputs[1], [-1]) or named["epsilon"] < 1e-30:
        return NotImplemented
    return padder.bind(node, *(padder.masked(x, atom, 0) for x, atom in zip(arrays, node.inputs)))
