"""Attention with dropout on its weights, as BERT and GPT-2 are trained. The mask is the one that JAX drew."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import jax
from jax import Array

from tracedispatch._jax import params as read
from tracedispatch.dispatch.context import RECOMPUTED
from tracedispatch.dispatch.operator import Operator
from tracedispatch.nn.attention import operators as plain
from tracedispatch.nn.composites import along_last, composite, normal, present, refusal, samples

_ARGUMENTS = f"Tensor keep, {plain.ARGUMENTS}, float gain=1.0"


def check_dropout(keep: Array, query: Array, key: Array, value: Array, bias: Any, mask: Any) -> None:
    plain.check_attention(query, key, value, bias, mask)
    if keep.dtype != bool or not plain.broadcasts_to(keep.shape, (*query.shape[:-1], key.shape[-2])):
        raise refusal(
            "attention_with_dropout", "a boolean mask that broadcasts to the logits", keep, query, key
        )


@composite(
    f"attention_with_dropout({_ARGUMENTS})",
    autocast="parts",
    axes=plain.leading_axes,
    backward="nn::attention_with_dropout_backward",
)
def attention_with_dropout(keep: Array, *arrays: Any, **params: Any) -> Array:
    """`nn::attention`, whose weights are multiplied by `gain` where `keep` is true, and by 0 elsewhere."""
    return _forward(keep, *arrays, **params)


def _forward(keep: Array, *arrays: Any, gain: float, **params: Any) -> Array:
    check_dropout(keep, *arrays)
    query, key, value, bias, mask = arrays
    weights = plain.weights_of(query, key, bias, mask, **params)
    factors = along_last(keep, weights.ndim).astype(weights.dtype) * gain
    return plain.mixed(weights * factors, value, read.precision(params))


@composite(f"attention_with_dropout_backward(Tensor grad, {_ARGUMENTS})", "Tensor[]", axes=plain.leading_axes)
def attention_with_dropout_backward(grad: Array, keep: Array, *arrays: Any, **params: Any) -> list[Array]:
    """The cotangents of query, key, value and, if there is one, bias."""
    with jax.named_scope(RECOMPUTED):
        _, pull_back = jax.vjp(lambda *some: _forward(keep, *some, arrays[4], **params), *arrays[:4])
    return [*present(*pull_back(grad))]


@samples(attention_with_dropout, attention_with_dropout_backward)
def _samples(op: Operator) -> Iterator[Any]:
    arrays = normal(1, 1, 150, 140) > -1, normal(2, 2, 150, 8), normal(2, 1, 140, 8), normal(2, 1, 140, 6)
    grads = [] if op is attention_with_dropout else [normal(2, 2, 150, 6)]
    yield functools.partial(op, *grads, *arrays, is_causal=True, gain=1.25)
