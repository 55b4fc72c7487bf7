"""Composites that slide a window: pooling and depthwise convolution.

Arrays are [batch, *space, channels] as in Flax, unless a window covers every axis or a layout is given.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tracedispatch.nn.composites import composite, refusal

_POOL = "Tensor x, int[] window, int[]? strides=None, Any padding='VALID'"


def _pool(
    x: Array, start: float, fn: Callable[..., Any], window: Sequence[int], strides: Any, padding: Any
) -> Array:
    if len(window) > x.ndim or not jnp.issubdtype(x.dtype, jnp.floating):
        raise refusal("max_pool or nn::avg_pool", f"a real array with an axis for each of {window}", x)
    after = min(1, x.ndim - len(window))
    full = lambda values, rest: (rest,) * (x.ndim - len(window) - after) + tuple(values) + (rest,) * after
    padding = padding if isinstance(padding, str) else full(padding, (0, 0))
    return lax.reduce_window(x, start, fn, full(window, 1), full(strides or [1] * len(window), 1), padding)  # type: ignore[no-any-return]


@composite(f"max_pool({_POOL})")
def max_pool(x: Array, **params: Any) -> Array:
    return _pool(x, -math.inf, lax.max, **params)


@composite(f"avg_pool({_POOL})")
def avg_pool(x: Array, **params: Any) -> Array:
    """Padding counts as zeros."""
    return _pool(x, 0.0, lax.add, **params) / math.prod(params["window"])


def depthwise_params(
    x: Array,
    kernel: Array,
    *,
    strides: Any,
    padding: Any,
    dilation: Any,
    input_dilation: Any,
    layout: Any,
    precision: Any,
) -> dict[str, Any]:
    """Those of `nn::depthwise_conv`, as JAX's convolution takes them."""
    if x.ndim < 3 or kernel.ndim != x.ndim:
        raise refusal("depthwise_conv", "[batch, *space, channels] and [*space, 1, features]", x, kernel)
    rank, ones = x.ndim, (1,) * (x.ndim - 2)
    images = (0, rank - 1, *range(1, rank - 1))
    usual = lax.ConvDimensionNumbers(images, (rank - 1, rank - 2, *range(rank - 2)), images)
    numbers = lax.conv_dimension_numbers(x.shape, kernel.shape, layout or usual)
    strides, dilation = strides or ones, dilation or ones
    if isinstance(padding, str):
        if input_dilation:
            raise ValueError("With input_dilation, nn::depthwise_conv takes its padding as pairs of numbers.")
        reach = [(kernel.shape[axis] - 1) * step + 1 for axis, step in zip(numbers.rhs_spec[2:], dilation)]
        padding = lax.padtype_to_pads(
            [x.shape[axis] for axis in numbers.lhs_spec[2:]], reach, strides, padding
        )
    return {
        "window_strides": strides,
        "padding": tuple(padding),
        "lhs_dilation": input_dilation or ones,
        "rhs_dilation": dilation,
        "dimension_numbers": numbers,
        "feature_group_count": x.shape[numbers.lhs_spec[1]],
        "batch_group_count": 1,
        "precision": precision,
        "preferred_element_type": None,
    }


@composite(
    "depthwise_conv(Tensor x, Tensor kernel, int[]? strides=None, Any padding='SAME', *, "
    "int[]? dilation=None, int[]? input_dilation=None, Any layout=None, Any precision=None)"
)
def depthwise_conv(x: Array, kernel: Array, **params: Any) -> Array:
    """A convolution with a group for each channel. `layout` is JAX's `dimension_numbers`."""
    return lax.conv_general_dilated(x, kernel, **depthwise_params(x, kernel, **params))
