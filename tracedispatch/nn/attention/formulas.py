"""Attention saves its operands, and none of its logits."""

from __future__ import annotations

from typing import Any

from jax import Array

from tracedispatch.autodiff.table import DEFAULT, shipped
from tracedispatch.nn.attention import dropout
from tracedispatch.nn.attention import operators as ops


@shipped(DEFAULT).formula(ops.attention)
def attention(
    query: Array, key: Array, value: Array, bias: Array | None, mask: Array | None, **params: Any
) -> Any:
    def backward(g: Array) -> tuple[Array | None, ...]:
        cotangents = ops.attention_backward(g, query, key, value, bias, mask, **params)
        return (*cotangents, *[None] * (5 - len(cotangents)))

    return ops.attention(query, key, value, bias, mask, **params), backward


@shipped(DEFAULT).formula(dropout.attention_with_dropout)
def attention_with_dropout(*arrays: Array | None, **params: Any) -> Any:
    def backward(g: Array) -> tuple[Array | None, ...]:
        cotangents = dropout.attention_with_dropout_backward(g, *arrays, **params)
        return (None, *cotangents, *[None] * (5 - len(cotangents)))

    return dropout.attention_with_dropout(*arrays, **params), backward
