"""A matmul in int8, whose input is quantized as it runs.

Each row of the input gets one scale, so a few large channels would leave no precision for the others. The row
is therefore first *rotated*: each block of its channels is multiplied by a Hadamard matrix, which spreads a
large channel evenly over its block. The weight's codes are stored rotated too, so the product is unchanged.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch._jax.linear import declare_linear
from tracedispatch.dispatch.operator import Operator
from tracedispatch.native import calls
from tracedispatch.nn.composites import composite, normal, refusal, samples, widened
from tracedispatch.nn.products.quantized import (
    batches_by_rows,
    fits_matrices,
    flops,
    native_with_steps,
    run_kernel,
    times_matrices,
)

BLOCKS = (1, 2, 4, 8, 16, 32, 64)
"""The sizes that a block may have. With 1, nothing is rotated."""
_MOST_DEPTH = 2**17
"""A longer sum of products of codes could overflow an int32."""


def rotated(x: Array, block: int, axis: int = -1) -> Array:
    """Each block along `axis` times the Hadamard matrix of ±1. Doing it twice multiplies `x` by `block`."""
    if block == 1:
        return x
    matrix = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (block.bit_length() - 1))
    x = jnp.moveaxis(x, axis, -1)
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // block, block)
    blocks = jnp.tensordot(blocks, jnp.asarray(matrix, x.dtype), 1, precision=lax.Precision.HIGHEST)
    return jnp.moveaxis(blocks.reshape(x.shape), -1, axis)


def _times_codes(x: Array, codes: Array, transposed: bool, dtype: Any = None) -> Array:
    return times_matrices(x, codes.astype(x.dtype), transposed, None, dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _rounded_times_codes(x: Array, codes: Array, transposed: bool) -> Array:
    step = jnp.abs(x).max(-1, keepdims=True) / 127  # not finite if any element is not, and then no result is
    step = jnp.where(jnp.isnan(x).any(-1, keepdims=True), np.nan, step)  # XLA's maximum may pass a NaN over
    rounded = jnp.round(x / jnp.where(step > 0, step, 1))
    if x.shape[-1] > _MOST_DEPTH:
        return _times_codes(rounded, codes, transposed) * step
    return _times_codes(rounded.astype(jnp.int8), codes, transposed, jnp.int32).astype(x.dtype) * step


_rounded_times_codes.defjvp(
    lambda transposed, primals, tangents: (
        _rounded_times_codes(*primals, transposed),
        _times_codes(tangents[0], primals[1], transposed),
    )
)


@composite(
    "int8_matmul(Tensor x, Tensor codes, Tensor input_scales, Tensor output_scales, *, int[] blocks, "
    "bool transposed=False, bool rounds=True, Any dtype=None)",
    matmul=True,
    flops=flops,
)
def int8_matmul(
    x: Array,
    codes: Array,
    input_scales: Array,
    output_scales: Array,
    *,
    blocks: Sequence[int],
    transposed: bool,
    rounds: bool,
    dtype: Any,
) -> Array:
    """`rotated(rotated(x * input_scales) @ codes) * output_scales`, with the two rotations' `blocks`.

    With `rounds`, the rows are rounded to int8 before they meet
    the codes. Derivatives treat that rounding as the identity. The result has `dtype`, or x's.
    """
    sizes = [*codes.shape[1:]][:: -1 if transposed else 1]
    if not (
        (codes.ndim, codes.dtype) == (3, jnp.int8)
        and fits_matrices(x, len(codes))
        and x.shape[-1] == sizes[0]
        and [input_scales.shape, output_scales.shape] == [(len(codes), size) for size in sizes]
        and len(blocks) == 2
        and all(block in BLOCKS and size % block == 0 for block, size in zip(blocks, sizes))
    ):
        takes = f"x [B, ..., K], int8 codes [B, K, N], scales [B, K] and [B, N], and two blocks of {BLOCKS}"
        raise refusal("int8_matmul", f"{takes} that divide K and N", x, codes, input_scales, output_scales)
    wide = widened(x.dtype)
    by_rows = lambda scales: scales.astype(wide).reshape(
        *(len(codes), *[1] * x.ndim)[: x.ndim - 1], scales.shape[1]
    )
    inputs = rotated(x.astype(wide) * by_rows(input_scales), blocks[0])
    sums = (_rounded_times_codes if rounds else _times_codes)(inputs, codes, transposed)
    return (rotated(sums, blocks[1]) * by_rows(output_scales)).astype(dtype or x.dtype)


def _transpose(
    cotangent: Array,
    x: Any,
    codes: Array,
    *scales: Array,
    blocks: tuple[int, int],
    transposed: bool,
    **_: Any,
) -> Any:
    """By the codes again, so that no float weight is kept. A cotangent is never rounded."""
    flipped = {"blocks": blocks[::-1], "transposed": not transposed}
    return int8_matmul(cotangent, codes, *scales[::-1], **flipped, rounds=False, dtype=x.dtype.name)


declare_linear(int8_matmul.primitive, _transpose, rounds=False)
batches_by_rows(int8_matmul)


@native_with_steps(int8_matmul)
def native_int8_matmul(
    x: Array,
    codes: Array,
    input_scales: Array,
    output_scales: Array,
    operands: Sequence[Array] = (),
    steps: Sequence[int] = (),
    *,
    blocks: Sequence[int],
    transposed: bool,
    rounds: bool,
    dtype: Any,
) -> Any:
    dtype = np.dtype(dtype or x.dtype)
    is_typed = calls.takes(x, input_scales, output_scales) and dtype in calls.REAL
    if not (is_typed and calls.takes(codes, dtypes=[np.int8])):
        return NotImplemented
    arrays, options = (codes, input_scales, output_scales, *operands), (transposed, rounds, *blocks, *steps)
    return run_kernel("int8_matmul", x, *arrays, columns=output_scales.shape[1], dtype=dtype, options=options)


@samples(int8_matmul)
def _samples(op: Operator) -> Iterator[Any]:
    codes, scales = (30 * normal(2, 16, 6)).astype(jnp.int8), (normal(2, 16) / 127, normal(2, 6))
    yield functools.partial(op, normal(2, 3, 16), codes, *scales, blocks=(8, 1))
    yield functools.partial(
        op, normal(2, 3, 6), codes, *scales[::-1], blocks=(2, 16), transposed=True, rounds=False
    )
