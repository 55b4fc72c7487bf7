"""Attention on padded arrays stays one operator, so it keeps its kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import jax.numpy as jnp
from jax import Array

from tracedispatch._jax import sizes
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.nn.attention.operators import attention, attention_backward, causal_mask, hides_masked_keys
from tracedispatch.nn.composites import along_last, summed_to
from tracedispatch.padding.padder import Padder, rule


def _without_padded_keys(
    padder: Padder, atoms: Sequence[Atom], bias: Any, mask: Any, params: dict[str, Any]
) -> tuple[Any, Any, dict[str, Any]]:
    """A bias, a mask and params under which a padded key has no weight, even in a row that is all masked."""
    queries, keys = (atom.aval.shape[-2] for atom in atoms[:2])
    if not sizes.is_symbolic(keys):
        return bias, mask, params
    (is_causal, fill), rank = itemgetter("is_causal", "fill")(params), atoms[0].aval.ndim
    if is_causal and queries == keys and bias is None and mask is None and hides_masked_keys(fill):
        return bias, mask, params
    is_key = along_last(padder.inside([keys], [0]), rank)
    mask = None if mask is None else along_last(mask, rank)
    if fill == -math.inf or (mask is None and not is_causal):
        return bias, is_key if mask is None else mask & is_key, params | {"fill": -math.inf}
    if is_causal:
        causal = along_last(causal_mask(padder.capacity(queries), padder.capacity(keys)), rank)
        mask = causal if mask is None else mask & causal
    bias = jnp.where(is_key, jnp.float32(0) if bias is None else along_last(bias, rank), -math.inf)
    return bias, mask | ~is_key, params | {"is_causal": False}


@rule(attention.name)
def forward(padder: Padder, node: Node, *arrays: Array) -> Any:
    if sizes.has_symbols([atom.aval.shape[-1] for atom in node.inputs[:3]]):
        return NotImplemented
    (query, key, value, bias, mask), params = attention.unpack(arrays, node.params)
    key, value = (padder.masked(x, atom, 0, [x.ndim - 2]) for x, atom in zip((key, value), node.inputs[1:]))
    *extras, params = _without_padded_keys(padder, node.inputs, bias, mask, params)
    return attention(query, key, value, *extras, **params)


@rule(attention_backward.name)
def backward(padder: Padder, node: Node, *arrays: Array) -> Any:
    """A padded row gets finite weights and no cotangent, so it adds nothing to those of the keys."""
    if sizes.has_symbols([atom.aval.shape[-1] for atom in node.inputs[:4]]):
        return NotImplemented
    tamed = [padder.masked(x, atom, x.dtype == bool) for x, atom in zip(arrays, node.inputs)]
    (*operands, bias, mask), params = attention_backward.unpack(tamed, node.params)
    *extras, params = _without_padded_keys(padder, node.inputs[1:], bias, mask, params)
    cotangents = attention_backward(*operands, *extras, **params)
    if bias is None:
        return cotangents[:3]
    return [*cotangents[:3], summed_to(cotangents[3], bias.shape).astype(bias.dtype)]
