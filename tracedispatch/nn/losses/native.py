"""Cross-entropy with integer labels, and its gradient, by the native kernels."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tracedispatch._jax.versions import logsumexp_pulls_back_by_softmax
from tracedispatch.dispatch.keys import Key
from tracedispatch.native import calls
from tracedispatch.nn.composites import suits_native_pass
from tracedispatch.nn.losses import operators as ops
from tracedispatch.nn.prim import library

_LEAST_CLASSES = 128


def _suits(logits: Array, labels: Array) -> bool:
    is_labelled = labels.shape == logits.shape[:-1] and calls.takes(labels, dtypes=[jnp.int32, jnp.int64])
    return is_labelled and suits_native_pass(logits) and logits.shape[-1] >= _LEAST_CLASSES


@library.impl(ops.softmax_cross_entropy, Key.CPU, differentiable=False)
def native_cross_entropy(logits: Array, labels: Array) -> Any:
    if not _suits(logits, labels):
        return NotImplemented
    rows = logits.reshape(labels.size, -1)
    totals = calls.call("logsumexp", jax.ShapeDtypeStruct((labels.size,), jnp.float32), rows)
    picked = jnp.take_along_axis(rows, labels.reshape(-1, 1), -1)[:, 0].astype(jnp.float32)
    return (totals - picked).reshape(labels.shape).astype(logits.dtype)


@library.impl(ops.softmax_cross_entropy_backward, Key.CPU, differentiable=False)
def native_cross_entropy_backward(grad: Array, logits: Array, labels: Array) -> Any:
    if not _suits(logits, labels) or grad.shape != labels.shape:
        return NotImplemented
    rows, classes = logits.reshape(labels.size, -1), logits.shape[-1]
    labels = jnp.clip(jnp.where(labels < 0, labels + classes, labels), -1, classes).astype(jnp.int32)
    arrays = rows, labels.ravel(), grad.ravel().astype(jnp.float32)
    result = jax.ShapeDtypeStruct(rows.shape, rows.dtype)
    return calls.call(
        "cross_entropy_backward", result, *arrays, options=[logsumexp_pulls_back_by_softmax()]
    ).reshape(logits.shape)
