"""Layer norm and its gradient by the native kernels, which read each row once."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tracedispatch.dispatch.keys import Key
from tracedispatch.native import calls
from tracedispatch.nn.composites import present, suits_native_pass
from tracedispatch.nn.norms import operators as ops
from tracedispatch.nn.prim import library

_LEAST_ROW = 64
_PARTS = 16  # fixed, so that the number of threads does not change the sums


def _suits(x: Array, *vectors: Array | None) -> bool:
    fits = all(vector.shape == x.shape[-1:] for vector in present(*vectors))
    return fits and suits_native_pass(x, *present(*vectors)) and x.shape[-1] >= _LEAST_ROW


@library.impl(ops.layer_norm, Key.CPU, differentiable=False)
def native_layer_norm(
    x: Array, weight: Array | None, bias: Array | None, *, epsilon: float, fast_variance: bool
) -> Any:
    if not _suits(x, weight, bias):
        return NotImplemented
    rows, dtype = x.reshape(-1, x.shape[-1]), jnp.result_type(*present(x, weight, bias))
    vectors = _or_filled(weight, 1, x), _or_filled(bias, -0.0, x)
    result = jax.ShapeDtypeStruct(rows.shape, dtype)
    return calls.call(
        "layer_norm", result, rows, *vectors, options=[fast_variance], numbers=[epsilon]
    ).reshape(x.shape)


@library.impl(ops.layer_norm_backward, Key.CPU, differentiable=False)
def native_layer_norm_backward(
    grad: Array, x: Array, weight: Array | None, *, epsilon: float, fast_variance: bool
) -> Any:
    if not (_suits(x, weight) and calls.takes(grad) and grad.shape == x.shape):
        return NotImplemented
    rows = x.reshape(-1, x.shape[-1])
    results = [
        jax.ShapeDtypeStruct(rows.shape, x.dtype),
        jax.ShapeDtypeStruct((_PARTS, 2, x.shape[-1]), jnp.float32),
    ]
    arrays = rows, _or_filled(weight, 1, x), grad.reshape(rows.shape)
    dx, parts = calls.call(
        "layer_norm_backward", results, *arrays, options=[fast_variance], numbers=[epsilon]
    )
    return [dx.reshape(x.shape), *parts.sum(0)]


def _or_filled(vector: Array | None, fill: float, x: Array) -> Array:
    return jnp.full(x.shape[-1], fill, jnp.float32) if vector is None else vector
