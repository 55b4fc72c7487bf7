"""Formulas for the composites. Each saves no more than its inputs or its result, and recomputes the rest."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tracedispatch.autodiff.table import Formula
from tracedispatch.dispatch.operator import Operator
from tracedispatch.ops.composites import (
    ATTENTION,
    ATTENTION_BACKWARD,
    GELU,
    LAYER_NORM,
    SOFTMAX,
    along_last,
    moments,
    widened,
)


def softmax(x: Array, *, axis: int) -> Any:
    y = SOFTMAX(x, axis=axis)
    return y, lambda g: (y * (g - (g * y).sum(axis, keepdims=True)),)


def gelu(x: Array, *, approximate: bool) -> Any:
    def backward(g: Array) -> tuple[Array]:
        z = x.astype(widened(x.dtype))
        if approximate:
            root = math.sqrt(2 / math.pi)
            t = jnp.tanh(root * (z + 0.044715 * z**3))
            cdf, density = 0.5 * (1 + t), 0.5 * (1 - t) * (1 + t) * root * (1 + 3 * 0.044715 * z**2)
        else:
            cdf, density = 0.5 * lax.erfc(-z * math.sqrt(0.5)), jnp.exp(-0.5 * z**2) / math.sqrt(2 * math.pi)
        return ((g * (cdf + z * density)).astype(x.dtype),)

    return GELU(x, approximate=approximate), backward


def layer_norm(
    x: Array, weight: Array | None, bias: Array | None, *, epsilon: float, fast_variance: bool
) -> Any:
    y = LAYER_NORM(x, weight, bias, epsilon=epsilon, fast_variance=fast_variance)

    def backward(g: Array) -> tuple[Array | None, ...]:
        wide, g = x.astype(widened(x.dtype)), g.astype(widened(g.dtype))
        mean, variance = moments(wide, fast_variance)
        factor = lax.rsqrt(jnp.maximum(0.0, variance) + epsilon)
        normal = (wide - mean) * factor
        scaled = g if weight is None else g * along_last(weight, x.ndim)
        through_variance = (scaled * normal).mean(-1, keepdims=True)
        if fast_variance:  # the slope of max(0, variance), which JAX takes to be a half at the kink
            through_variance *= (1 + jnp.sign(variance)) / 2
        dx = factor * (scaled - scaled.mean(-1, keepdims=True) - normal * through_variance)
        rows = tuple(range(x.ndim - 1))
        return (
            dx.astype(x.dtype),
            None if weight is None else (g * normal).sum(rows).astype(weight.dtype),
            None if bias is None else g.sum(rows).astype(bias.dtype),
        )

    return y, backward


def attention(
    query: Array, key: Array, value: Array, bias: Array | None, mask: Array | None, **params: Any
) -> Any:
    def backward(g: Array) -> tuple[Array | None, ...]:
        cotangents = ATTENTION_BACKWARD(g, query, key, value, bias, mask, **params)
        return (*cotangents, *[None] * (5 - len(cotangents)))

    return ATTENTION(query, key, value, bias, mask, **params), backward


FORMULAS: dict[Operator, Formula] = {
    SOFTMAX: softmax,
    GELU: gelu,
    LAYER_NORM: layer_norm,
    ATTENTION: attention,
}
