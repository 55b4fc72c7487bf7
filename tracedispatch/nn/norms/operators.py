"""The normalisation layers. Statistics are taken in at least float32, as in Flax."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tracedispatch.dispatch.axes import SUM, Factors
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.nn.composites import (
    along_last,
    composite,
    normal,
    present,
    refusal,
    samples,
    widened,
)


def moments(x: Array, fast_variance: bool) -> tuple[Array, Array]:
    """Mean and variance of the last axis. The fast variance, E[x²] - E[x]², can round to below zero."""
    mean = x.mean(-1, keepdims=True)
    if fast_variance:
        return mean, lax.square(x).mean(-1, keepdims=True) - lax.square(mean)
    return mean, lax.square(x - mean).mean(-1, keepdims=True)


def _check(name: str, x: Array, axis: int, *vectors: Array | None) -> None:
    fits = -x.ndim <= axis < x.ndim and all(vector.shape == (x.shape[axis],) for vector in present(*vectors))
    if not fits or jnp.iscomplexobj(x):
        along = "last axis" if axis == -1 else f"axis {axis}"
        raise refusal(name, f"a real array, and vectors shaped like its {along}", x, *vectors)


def _rows(f: Factors, params: Params) -> None:
    """Each row is normalised on its own. The cotangents of the weight and the bias are sums over rows."""
    f.reduction = SUM
    f.tie_by_name([range(len(shape) - 1) for shape in f.shapes])


def _affine(x: Array, centred: Array, factor: Array, weight: Array | None, bias: Array | None) -> Array:
    y = centred * (factor if weight is None else factor * along_last(weight, x.ndim))
    y = y if bias is None else y + along_last(bias, x.ndim)
    return y.astype(jnp.result_type(x, *present(weight, bias), 0.0))


@composite(
    "layer_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, *, float epsilon=1e-6, "
    "bool fast_variance=True)",
    autocast="float32",
    axes=_rows,
    pytorch="native_layer_norm",
)
def layer_norm(
    x: Array, weight: Array | None, bias: Array | None, *, epsilon: float, fast_variance: bool
) -> Array:
    _check("layer_norm", x, -1, weight, bias)
    wide = x.astype(widened(x.dtype))
    mean, variance = moments(wide, fast_variance)
    factor = lax.rsqrt((jnp.maximum(0.0, variance) if fast_variance else variance) + epsilon)
    return _affine(x, wide - mean, factor, weight, bias)


@composite(
    "layer_norm_backward(Tensor grad, Tensor x, Tensor? weight=None, *, float epsilon=1e-6, "
    "bool fast_variance=True)",
    "Tensor[]",
    autocast="float32",
    axes=_rows,
)
def layer_norm_backward(
    grad: Array, x: Array, weight: Array | None, *, epsilon: float, fast_variance: bool
) -> list[Array]:
    """The cotangent of x, and in at least float32 those of a weight and a bias."""
    _check("layer_norm_backward", x, -1, weight)
    wide, grad = x.astype(widened(x.dtype)), grad.astype(widened(grad.dtype))
    mean, variance = moments(wide, fast_variance)
    factor = lax.rsqrt(jnp.maximum(0.0, variance) + epsilon)
    normal = (wide - mean) * factor
    scaled = grad if weight is None else grad * along_last(weight, x.ndim)
    through_variance = (scaled * normal).mean(-1, keepdims=True)
    if fast_variance:  # the slope of max(0, variance), which JAX takes to be a half at the kink
        through_variance *= (1 + jnp.sign(variance)) / 2
    dx = factor * (scaled - scaled.mean(-1, keepdims=True) - normal * through_variance)
    rows = tuple(range(x.ndim - 1))
    return [dx.astype(x.dtype), (grad * normal).sum(rows), grad.sum(rows)]


@composite(
    "rms_norm(Tensor x, Tensor? weight=None, *, float epsilon=1e-6)",
    autocast="float32",
    pytorch="_fused_rms_norm",
)
def rms_norm(x: Array, weight: Array | None, *, epsilon: float) -> Array:
    _check("rms_norm", x, -1, weight)
    wide = x.astype(widened(x.dtype))
    return _affine(x, wide, lax.rsqrt(lax.square(wide).mean(-1, keepdims=True) + epsilon), weight, None)


@composite(
    "batch_norm(Tensor x, Tensor mean, Tensor variance, Tensor? weight=None, Tensor? bias=None, *, "
    "int axis=-1, float epsilon=1e-5)",
    autocast="float32",
)
def batch_norm(x: Array, *vectors: Array | None, axis: int, epsilon: float) -> Array:
    """Normalises by the given statistics. In training they are the batch's, and gradients pass through."""
    _check("batch_norm", x, axis, *vectors)
    others = [each for each in range(x.ndim) if each != axis % x.ndim]
    mean, variance, weight, bias = (None if v is None else lax.expand_dims(v, others) for v in vectors)
    assert mean is not None and variance is not None
    return _affine(x, x - mean, lax.rsqrt(variance + epsilon), weight, bias)


@samples(layer_norm, layer_norm_backward, rms_norm, batch_norm)
def _samples(op: Operator) -> Iterator[Any]:
    x, vector = normal(3, 7, 20), normal(20)
    if op is layer_norm:
        yield from (partial(op, x, vector, -vector), partial(op, x + 9, fast_variance=False))
    elif op is layer_norm_backward:
        yield from (partial(op, jnp.cos(x), x, vector), partial(op, jnp.cos(x), x + 9, fast_variance=False))
    elif op is rms_norm:
        yield from (partial(op, x, vector), partial(op, x.astype(jnp.bfloat16), epsilon=0.1))
    else:
        yield partial(op, x, vector, abs(vector), vector, vector)
