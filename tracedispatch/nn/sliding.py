"""A sliding window as a sum over its taps, each of which is a slice of the input."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

Tap = tuple[int, ...]
Padding = tuple[tuple[int, int, int], ...]


class Axis(NamedTuple):
    """How a window slides along one axis. `spread` is the dilation of the input."""

    size: int
    window: int = 1
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1
    spread: int = 1

    @property
    def outputs(self) -> int:
        padded = (self.size - 1) * self.spread + 1 + sum(self.padding)
        return max(0, (padded - (self.window - 1) * self.dilation - 1) // self.stride + 1)

    @property
    def per_phase(self) -> int:
        """Every `spread`-th output meets the input with the same taps. Those are one phase."""
        return -(-self.outputs // self.spread)

    def taps(self, phase: int) -> list[tuple[int, int]]:
        """Those that do not fall between the input's elements, each with the first index that it reads."""
        places = (phase * self.stride + tap * self.dilation - self.padding[0] for tap in range(self.window))
        return [(tap, place // self.spread) for tap, place in enumerate(places) if place % self.spread == 0]

    @property
    def span(self) -> int:
        return (self.per_phase - 1) * self.stride + 1

    @property
    def margins(self) -> tuple[int, int]:
        """How far the taps read before and after the input."""
        starts = [start for phase in range(self.spread) for _, start in self.taps(phase)] or [0]
        return max(0, -min(starts)), max(0, max(starts) + self.span - self.size)


class Slicer(NamedTuple):
    """Cuts out what one tap reads."""

    axes: Sequence[Axis]
    starts: Sequence[int]

    def __call__(self, x: Array) -> Array:
        """From an array `with_margins`."""
        first = [start + axis.margins[0] for axis, start in zip(self.axes, self.starts)]
        ends = [start + axis.span for axis, start in zip(self.axes, first)]
        return lax.slice(x, first, ends, [axis.stride for axis in self.axes])

    def inside(self, x: Array) -> tuple[Array, Padding]:
        """From an array without them: the part that lies in the array, and what is missing around it."""
        spans, config = [], []
        for axis, start in zip(self.axes, self.starts):
            read = range(start, start + axis.span, axis.stride)
            before, inside = sum(index < 0 for index in read), [i for i in read if 0 <= i < axis.size]
            spans.append((inside[0], inside[-1] + 1, axis.stride) if inside else (0, 0, 1))
            config.append((before, len(read) - before - len(inside), 0))
        return lax.slice(x, *zip(*spans)), tuple(config)


def is_slidable(axes: Sequence[Axis], most_taps: int) -> bool:
    sized = all(isinstance(axis.size, int) and axis.size > 0 and axis.outputs > 0 for axis in axes)
    return (
        sized
        and math.prod(a.window for a in axes) > 0
        and math.prod(max(a.window, a.spread) for a in axes) <= most_taps
    )


def with_margins(x: Array, axes: Sequence[Axis], fill: Any = 0) -> Array:
    config = [(*axis.margins, 0) for axis in axes]
    return lax.pad(x, jnp.asarray(fill, x.dtype), config) if any(map(any, config)) else x


def slide(axes: Sequence[Axis], combine: Callable[[list[tuple[Tap, Slicer]]], Array]) -> Array:
    """The outputs at every place. `combine` gives one phase's, from slices of arrays `with_margins`."""

    def phase(numbers: tuple[int, ...]) -> Array:
        if len(numbers) < len(axes):
            index, axis = len(numbers), axes[len(numbers)]
            parts = [phase((*numbers, number)) for number in range(axis.spread)]
            if axis.spread == 1:
                return parts[0]
            shape = (*parts[0].shape[:index], -1, *parts[0].shape[index + 1 :])
            return lax.slice_in_dim(jnp.stack(parts, index + 1).reshape(shape), 0, axis.outputs, axis=index)
        return combine(taps_of(axes, numbers))

    return phase(())


def taps_of(axes: Sequence[Axis], phases: Sequence[int]) -> list[tuple[Tap, Slicer]]:
    every = itertools.product(*(axis.taps(phase) for axis, phase in zip(axes, phases)))
    return [(tuple(tap for tap, _ in each), Slicer(axes, [start for _, start in each])) for each in every]


def total(terms: Sequence[Array], shape: Sequence[int], dtype: Any) -> Array:
    return sum(terms[1:], terms[0]) if terms else jnp.zeros(shape, dtype)
