"""A matmul with a weight in 4 bits.

The weight is [matrices, depth, columns]. A uint32 holds the codes of 8 consecutive rows of one column, the
first in its lowest bits. Each group of rows has a scale and an offset for each column, and an element is
`code * scale + offset`. So a vector register holds neighbouring columns, whatever its width.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch._jax.linear import declare_linear
from tracedispatch.dispatch.operator import Operator
from tracedispatch.native import calls
from tracedispatch.nn.composites import composite, is_plain_precision, normal, refusal, samples
from tracedispatch.nn.products.quantized import (
    batches_by_rows,
    fits_matrices,
    flops,
    native_with_steps,
    run_kernel,
    times_matrices,
)

PER_WORD = 8


def unpacked(codes: Array, scales: Array, offsets: Array, axis: int) -> Array:
    """The float32 elements, of arrays whose words and groups lie along `axis`."""
    before, after, groups = codes.shape[:axis], codes.shape[axis + 1 :], scales.shape[axis]
    shifts = lax.expand_dims(
        jnp.arange(0, 32, 4, dtype=jnp.uint32), [*range(axis + 2), *range(-len(after), 0)]
    )
    words = codes.reshape(*before, groups, codes.shape[axis] // groups, 1, *after)
    scales, offsets = (
        lax.expand_dims(x.astype(jnp.float32), (axis + 1, axis + 2)) for x in (scales, offsets)
    )
    elements = ((words >> shifts) & 15).astype(jnp.float32) * scales + offsets
    return elements.reshape(*before, codes.shape[axis] * PER_WORD, *after)


@composite(
    "int4_matmul(Tensor x, Tensor codes, Tensor scales, Tensor offsets, *, bool transposed=False, "
    "Any precision=None, Any dtype=None)",
    matmul=True,
    flops=flops,
)
def int4_matmul(
    x: Array, codes: Array, scales: Array, offsets: Array, *, transposed: bool, precision: Any, dtype: Any
) -> Array:
    """`x @ weight` or `x @ weight.mT`. The result has `dtype`, or x's."""
    fits = (
        codes.ndim == scales.ndim == 3
        and fits_matrices(x, len(codes))
        and codes.dtype == jnp.uint32
        and scales.shape == offsets.shape
    )
    if not fits or scales.shape[::2] != codes.shape[::2] or codes.shape[1] % scales.shape[1]:
        takes = "x [B, ..., 8 K], uint32 codes [B, K, N], and scales and offsets [B, G, N], where G divides K"
        raise refusal("int4_matmul", takes, x, codes, scales, offsets)
    weight = unpacked(codes, scales, offsets, 1).astype(x.dtype)
    return times_matrices(x, weight, transposed, precision, dtype)


def _transpose(cotangent: Array, x: Any, *weight: Array, transposed: bool, precision: Any, dtype: Any) -> Any:
    """By the codes again. The decomposition's derivative would keep every float weight until it is needed."""
    return int4_matmul(cotangent, *weight, transposed=not transposed, precision=precision, dtype=x.dtype.name)


declare_linear(int4_matmul.primitive, _transpose)
batches_by_rows(int4_matmul)


@native_with_steps(int4_matmul)
def native_int4_matmul(
    x: Array,
    codes: Array,
    scales: Array,
    offsets: Array,
    operands: Sequence[Array] = (),
    steps: Sequence[int] = (),
    *,
    transposed: bool,
    precision: Any,
    dtype: Any,
) -> Any:
    dtype = np.dtype(dtype or x.dtype)
    is_stored = calls.takes(scales, offsets, dtypes=[jnp.bfloat16]) and calls.takes(codes, dtypes=[np.uint32])
    if not (is_stored and calls.takes(x) and dtype in calls.REAL and is_plain_precision(precision)):
        return NotImplemented
    columns = codes.shape[1] * PER_WORD if transposed else codes.shape[2]
    arrays = codes, scales, offsets, *operands
    return run_kernel("int4_matmul", x, *arrays, columns=columns, dtype=dtype, options=[transposed, *steps])


@samples(int4_matmul)
def _samples(op: Operator) -> Iterator[Any]:
    codes = lax.bitcast_convert_type(normal(2, 4, 5), jnp.uint32)
    scales, offsets = normal(2, 2, 2, 5).astype(jnp.bfloat16)
    yield partial(op, normal(2, 3, 32), codes, scales, offsets)
    yield partial(op, normal(2, 3, 5), codes, scales, offsets, transposed=True)
