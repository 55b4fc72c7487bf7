"""The classification losses."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tracedispatch.dispatch.axes import batched
from tracedispatch.dispatch.context import RECOMPUTED
from tracedispatch.dispatch.operator import Operator
from tracedispatch.nn.composites import (
    composite,
    is_integer,
    normal,
    refusal,
    samples,
)


def _picked(name: str, scores: Array, labels: Array) -> Array:
    if not scores.ndim or labels.shape != scores.shape[:-1] or not is_integer(labels):
        raise refusal(name, "scores [..., classes] and integer labels [...]", scores, labels)
    return jnp.take_along_axis(scores, labels[..., None], -1)[..., 0]


@composite("nll_loss(Tensor log_probabilities, Tensor labels)", autocast="float32")
def nll_loss(log_probabilities: Array, labels: Array) -> Array:
    """One loss for each label."""
    return -_picked("nll_loss", log_probabilities, labels)


@composite("softmax_cross_entropy(Tensor logits, Tensor labels)", autocast="float32", axes=batched(1))
def softmax_cross_entropy(logits: Array, labels: Array) -> Array:
    """One loss for each row. The labels are integers, or a distribution shaped like the logits."""
    return _cross_entropy(logits, labels)


def _cross_entropy(logits: Array, labels: Array) -> Array:
    if labels.shape == logits.shape:
        return -(labels * jax.nn.log_softmax(logits)).sum(-1)
    picked = _picked("softmax_cross_entropy", logits, labels)
    return jax.nn.logsumexp(logits, -1) - picked


@composite(
    "softmax_cross_entropy_backward(Tensor grad, Tensor logits, Tensor labels)",
    autocast="float32",
    axes=batched(0),
)
def softmax_cross_entropy_backward(grad: Array, logits: Array, labels: Array) -> Array:
    """The cotangent of the logits."""
    with jax.named_scope(RECOMPUTED):
        _, pull_back = jax.vjp(lambda logits: _cross_entropy(logits, labels), logits)
    return pull_back(grad)[0]  # type: ignore[no-any-return]


@samples(nll_loss, softmax_cross_entropy, softmax_cross_entropy_backward)
def _samples(op: Operator) -> Iterator[Any]:
    grad = [normal(3, 7)] * (op is softmax_cross_entropy_backward)
    yield partial(op, *grad, normal(3, 7, 20), jnp.arange(21).reshape(3, 7) % 20)
