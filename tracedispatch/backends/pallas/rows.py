"""Pallas kernels that work along the last axis, on a block of whole rows at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from tracedispatch.compile.pallas import launch

_BLOCK_ELEMENTS = 2**17
_SUBLANES = 16  # the rows of a bfloat16 tile on a TPU


def _by_rows(
    fn: Callable[..., Sequence[Array]],
    dtype: Any,
    rows: Sequence[Array],
    vectors: Sequence[Array] = (),
    sums: int = 0,
) -> list[Array]:
    """`fn(*rows, *vectors)` gives the result, and then `sums` arrays that are summed over all rows."""
    shape, width = rows[0].shape, rows[0].shape[-1]
    count = rows[0].size // width
    height = min(pl.cdiv(count, _SUBLANES), max(_BLOCK_ELEMENTS // width // _SUBLANES, 1)) * _SUBLANES
    blocks = pl.cdiv(count, height)

    def kernel(*refs: Any) -> None:
        result, *summands = fn(*(ref[...].astype(jnp.float32) for ref in refs[: -1 - sums]))
        refs[-1 - sums][...] = result.astype(dtype)
        is_real = pl.program_id(0) * height + lax.broadcasted_iota(jnp.int32, result.shape, 0) < count
        for ref, summand in zip(refs[len(refs) - sums :], summands):
            ref[...] = jnp.where(is_real, summand, 0).sum(0, keepdims=True)

    block, whole = pl.BlockSpec((height, width), lambda i: (i, 0)), pl.BlockSpec((1, width), lambda i: (0, 0))
    result, *partial_sums = launch(
        kernel,
        [jnp.pad(x.reshape(count, width), ((0, blocks * height - count), (0, 0))) for x in rows]
        + [vector.astype(jnp.float32)[None] for vector in vectors],
        grid=(blocks,),
        in_specs=[block] * len(rows) + [whole] * len(vectors),
        out_specs=[block] + [pl.BlockSpec((None, 1, width), lambda i: (i, 0, 0))] * sums,
        out_shape=[jax.ShapeDtypeStruct((blocks * height, width), dtype)]
        + [jax.ShapeDtypeStruct((blocks, 1, width), jnp.float32)] * sums,
    )
    return [result[:count].reshape(shape), *(each.sum((0, 1)) for each in partial_sums)]


def _mean(x: Array) -> Array:
    return x.sum(1, keepdims=True) / x.shape[1]


@jax.jit
def softmax(x: Array) -> Array:
    def block(x: Array) -> list[Array]:
        exponentials = jnp.exp(x - x.max(1, keepdims=True))
        return [exponentials / exponentials.sum(1, keepdims=True)]

    return _by_rows(block, x.dtype, [x])[0]


@jax.jit
def softmax_backward(g: Array, y: Array) -> Array:
    return _by_rows(lambda g, y: [y * (g - (g * y).sum(1, keepdims=True))], y.dtype, [g, y])[0]


class Norm(NamedTuple):
    epsilon: float
    centres: bool
    fast_variance: bool

    def standardised(self, x: Array) -> tuple[Array, Array, Array]:
        """The rows at unit scale, the factor that took them there, and their variance."""
        centred = x - _mean(x) if self.centres else x
        variance = _mean(x * x) - _mean(x) * _mean(x) if self.fast_variance else _mean(centred * centred)
        factor = lax.rsqrt(jnp.maximum(variance, 0.0) + self.epsilon)
        return centred * factor, factor, variance


@functools.partial(jax.jit, static_argnums=(0, 1))
def norm(settings: Norm, dtype: Any, x: Array, weight: Array, bias: Array) -> Array:
    block = lambda x, weight, bias: [settings.standardised(x)[0] * weight + bias]
    return _by_rows(block, dtype, [x], [weight, bias])[0]


@functools.partial(jax.jit, static_argnums=0)
def norm_backward(settings: Norm, g: Array, x: Array, weight: Array) -> list[Array]:
    """The cotangents of x, the weight and the bias."""

    def block(g: Array, x: Array, weight: Array) -> list[Array]:
        (normal, factor, variance), scaled = settings.standardised(x), g * weight
        through_variance = _mean(scaled * normal)
        if settings.fast_variance:  # the slope of max(0, variance), which JAX takes to be a half at the kink
            through_variance *= jnp.where(variance > 0, 1.0, jnp.where(variance == 0, 0.5, 0.0))
        centred = scaled - _mean(scaled) if settings.centres else scaled
        return [factor * (centred - normal * through_variance), g * normal, g]

    return _by_rows(block, x.dtype, [g, x], [weight], sums=2)
