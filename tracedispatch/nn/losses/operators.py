"""Composites that pick values by an index or a mask: embedding, dropout and the classification losses."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax

from tracedispatch.nn.composites import composite, refusal


def _is_integer(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.integer)


def row_numbers(rank: int) -> lax.GatherDimensionNumbers:
    """Those of a gather of rows by indices of this rank."""
    return lax.GatherDimensionNumbers((rank,), (0,), (0,))


@composite("embedding(Tensor weight, Tensor indices, *, str mode='fill')")
def embedding(weight: Array, indices: Array, *, mode: str) -> Array:
    """Rows of a matrix. An index out of range, a negative one too, is treated by JAX's `mode`."""
    if weight.ndim != 2 or not _is_integer(indices):
        raise refusal("embedding", "a matrix and integer indices", weight, indices)
    return lax.gather(weight, indices[..., None], row_numbers(indices.ndim), (1, weight.shape[1]), mode=mode)


@composite("dropout(Tensor x, Tensor keep, float rate)")
def dropout(x: Array, keep: Array, *, rate: float) -> Array:
    """x / (1 - rate) where `keep` is true, and 0 elsewhere."""
    if keep.dtype != bool or not 0 <= rate < 1:
        raise refusal("dropout", f"an array, a boolean mask and a rate in [0, 1), here {rate}", x, keep)
    return jnp.where(jnp.broadcast_to(keep, x.shape), x / (1 - rate), 0)


def _picked(name: str, scores: Array, labels: Array) -> Array:
    if not scores.ndim or labels.shape != scores.shape[:-1] or not _is_integer(labels):
        raise refusal(name, "scores [..., classes] and integer labels [...]", scores, labels)
    return jnp.take_along_axis(scores, labels[..., None], -1)[..., 0]


@composite("nll_loss(Tensor log_probabilities, Tensor labels)")
def nll_loss(log_probabilities: Array, labels: Array) -> Array:
    """One loss for each label."""
    return -_picked("nll_loss", log_probabilities, labels)


@composite("softmax_cross_entropy(Tensor logits, Tensor labels)")
def softmax_cross_entropy(logits: Array, labels: Array) -> Array:
    """One loss for each row. The labels are integers, or a distribution shaped like the logits."""
    if labels.shape == logits.shape:
        return -(labels * jax.nn.log_softmax(logits)).sum(-1)
    picked = _picked("softmax_cross_entropy", logits, labels)
    return jax.nn.logsumexp(logits, -1) - picked
