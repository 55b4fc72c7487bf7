"""A convolution's sizes, whatever its layout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax

from tracedispatch._jax import params as read
from tracedispatch._jax.core import ShapedArray, typeof
from tracedispatch.nn.sliding import Axis
from tracedispatch.rewrite.views import is_plain_float


class Conv(NamedTuple):
    """A convolution of [batch, *space, features] by [*window, features of a group, outputs]."""

    numbers: lax.ConvDimensionNumbers
    space: tuple[Axis, ...]
    batch: int
    features: int
    outputs: int
    feature_groups: int
    batch_groups: int
    precision: Any

    @property
    def taps(self) -> int:
        return math.prod(axis.window for axis in self.space)

    @property
    def places(self) -> int:
        return math.prod(axis.outputs for axis in self.space)

    @property
    def work(self) -> int:
        """Its multiply-adds."""
        members = self.features // self.feature_groups
        return self.batch // self.batch_groups * self.places * self.taps * members * self.outputs

    @property
    def is_spread(self) -> bool:
        return any(axis.spread > 1 for axis in self.space)

    @property
    def is_pointwise(self) -> bool:
        return all(axis._replace(dilation=1) == Axis(axis.size) for axis in self.space)

    @property
    def copied(self) -> int:
        """The elements of all patches."""
        return self.batch * self.places * self.features * self.taps // math.prod(a.spread for a in self.space)

    @property
    def by_places(self) -> tuple[Axis, ...] | None:
        """The same windows with taps and places exchanged, which suits a weight gradient."""
        if self.is_spread:
            return None
        exchanged = []
        for axis in self.space:
            reach = (axis.outputs - 1) * axis.stride + (axis.window - 1) * axis.dilation + 1
            padding = axis.padding[0], reach - axis.size - axis.padding[0]
            exchanged.append(Axis(axis.size, axis.outputs, axis.dilation, padding, axis.stride))
        return tuple(exchanged)


def described(x: Any, kernel: Any, **params: Any) -> Conv | None:
    """From the operands, or their types."""
    if not (
        is_plain_float(x if isinstance(x, ShapedArray) else typeof(x))
        and kernel.size
        and x.dtype == kernel.dtype
    ):
        return None
    conv = read.convolution(params)
    if conv.preferred_element_type not in (None, x.dtype):
        return None
    numbers = conv.dimension_numbers
    (batch, features, *sizes), (outputs, _, *window) = (
        [array.shape[axis] for axis in spec] for array, spec in zip((x, kernel), numbers)
    )
    options = conv.window_strides, conv.padding, conv.rhs_dilation, conv.lhs_dilation
    groups = conv.feature_group_count, conv.batch_group_count
    space = tuple(map(Axis, sizes, window, *options))
    return Conv(numbers, space, batch, features, outputs, *groups, conv.precision)


def last(spec: Sequence[int], first: int = 0) -> list[int]:
    """The order that puts one of a spec's two leading axes before space, and the other after."""
    return [spec[first], *spec[2:], spec[1 - first]]
