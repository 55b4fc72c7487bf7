"""Depthwise convolution, and the operator that offers any other to kernels.

Arrays are [batch, *space, channels] as in Flax, unless a layout is given.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from jax import Array, lax

from tracedispatch._jax import params as read
from tracedispatch._jax.sizes import rough
from tracedispatch.dispatch.axes import SUM, Factors, Flow, zero
from tracedispatch.dispatch.costs import Avals, times_four_if_complex
from tracedispatch.dispatch.operator import Params
from tracedispatch.dispatch.traits import declare
from tracedispatch.nn.composites import (
    composite,
    normal,
    refusal,
    samples,
)
from tracedispatch.nn.prim import standing_for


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
    """The params of `nn::depthwise_conv`, as JAX's convolution takes them."""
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
    "int[]? dilation=None, int[]? input_dilation=None, Any layout=None, Any precision=None)",
    autocast="low",
)
def depthwise_conv(x: Array, kernel: Array, **params: Any) -> Array:
    """A convolution with a group for each channel. `layout` is JAX's `dimension_numbers`."""
    return lax.conv_general_dilated(x, kernel, **depthwise_params(x, kernel, **params))


CONVOLUTION = standing_for(
    lax.conv_general_dilated_p,
    "convolution(Tensor x, Tensor kernel)",
    "window_strides padding lhs_dilation rhs_dilation dimension_numbers feature_group_count "
    "batch_group_count precision preferred_element_type",
    out_sharding=None,
)


def _axes(f: Factors, params: Params) -> None:
    """Each layout lists an array's batch or output features, then its features, then its spatial axes."""
    call = read.convolution(params)
    image, kernel, result = call.dimension_numbers
    f.reduction, f.identity = SUM, zero
    features = (1, kernel[0]), (2, result[1])
    if call.batch_group_count > 1:  # a feature's index decides which group it is in
        f.tie((0, image[0]), *features, flow=Flow.INDEXED)
    else:
        f.tie((0, image[0]), (2, result[0]))
    if call.feature_group_count > 1:
        f.tie((0, image[1]), *features, flow=Flow.INDEXED)
    else:
        f.tie((0, image[1]), (1, kernel[1]))
    if call.batch_group_count == call.feature_group_count == 1:
        f.tie(*features)
    for axis, window, out in zip(image[2:], kernel[2:], result[2:]):
        sums_positions = rough(f.shapes[1][window]) > rough(f.shapes[2][out])  # as a weight's gradient does
        f.tie((0, axis), (1, window) if sums_positions else (2, out), flow=Flow.SHIFTED)


def _flops(ins: Avals, outs: Avals, params: Params) -> float:
    """Each backward convolution costs what the forward one does: the holes of a stride are not counted."""
    (x, kernel), out, numbers = ins, outs[0], read.convolution(params).dimension_numbers
    is_weight_gradient = numbers.lhs_spec[0] > numbers.lhs_spec[1]  # it sums over the batch
    sizes = ([array.shape[axis] for axis in spec[2:]] for array, spec in zip((x, kernel, out), numbers))
    # The forward convolution's taps, times the fewer of the places that it reads and that it makes.
    pairs = math.prod(
        made * min(read, window) if is_weight_gradient else window * min(read, made)
        for read, window, made in zip(*sizes)
    )
    features = math.prod(kernel.shape[axis] for axis in numbers.rhs_spec[:2])
    return 2 * out.shape[numbers.out_spec[0]] * pairs * features  # type: ignore[no-any-return]


declare("lax::conv_general_dilated", autocast="low", axes=_axes, flops=times_four_if_complex(_flops))
samples(depthwise_conv)(lambda op: [partial(op, normal(3, 7, 20), normal(3, 1, 20))])
