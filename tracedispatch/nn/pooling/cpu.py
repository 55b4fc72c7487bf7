"""Pooling and its gradients on the CPU, as pointwise arithmetic on slices."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tracedispatch._jax import params as read
from tracedispatch.dispatch.kernel_selection import is_worthwhile
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.library import Library
from tracedispatch.nn.composites import widened
from tracedispatch.nn.pooling import operators as ops
from tracedispatch.nn.sliding import Axis, Slicer, Tap, is_slidable, slide, total, with_margins
from tracedispatch.rewrite.views import is_plain_float

library = Library("prim")

_MOST_TAPS = 49


@functools.partial(jax.jit, static_argnums=0)
def _window_sum(axes: Sequence[Axis], x: Array) -> Array:
    wide, shape = with_margins(x.astype(widened(x.dtype)), axes), [axis.per_phase for axis in axes]
    return slide(axes, lambda taps: total([cut(wide) for _, cut in taps], shape, wide.dtype)).astype(x.dtype)


@library.impl(ops.WINDOW_SUM, Key.CPU)
def sum_of_slices(x: Array, **params: Any) -> Any:
    """With a stride of 1, this is the gradient of average pooling."""
    axes = tuple(map(Axis, x.shape, *read.window(params)))
    if not is_plain_float(jax.typeof(x)) or not is_slidable(axes, _MOST_TAPS):
        return NotImplemented
    is_slow = all(axis.stride == 1 for axis in axes) and math.prod(axis.window for axis in axes) > 4
    return _window_sum(axes, x) if is_worthwhile(is_slow) else NotImplemented


@functools.partial(jax.jit, static_argnums=0)
def _to_maxima(axes: Sequence[Axis], grad: Array, x: Array) -> Array:
    window, padded = [axis.window for axis in axes], with_margins(x, axes, -math.inf)

    def winner(taps: list[tuple[Tap, Slicer]]) -> Array:
        # As XLA does it: the first maximum wins, and a NaN gives way to what follows it.
        best, index = taps[0][1](padded), jnp.zeros(grad.shape, jnp.int8)
        for number, (_, cut) in enumerate(taps[1:], 1):
            stays = best >= cut(padded)
            best, index = jnp.where(stays, best, cut(padded)), jnp.where(stays, index, np.int8(number))
        return index

    back = [_transposed(axis) for axis in axes]
    winners = with_margins(slide(axes, winner), back)
    wide = with_margins(grad.astype(widened(grad.dtype)), back)

    def gathered(taps: list[tuple[Tap, Slicer]]) -> Array:
        number = lambda tap: np.int8(math.prod(window) - 1 - np.ravel_multi_index(tap, window))
        terms = [jnp.where(cut(winners) == number(tap), cut(wide), 0) for tap, cut in taps]
        return total(terms, [axis.per_phase for axis in back], wide.dtype)

    return slide(back, gathered).astype(grad.dtype)


def _transposed(axis: Axis) -> Axis:
    """From an axis's outputs back to its input, with the taps in reverse."""
    before = axis.window - 1 - axis.padding[0]
    after = axis.size + axis.window - 1 - before - ((axis.outputs - 1) * axis.stride + 1)
    return Axis(axis.outputs, axis.window, 1, (before, after), 1, axis.stride)


@library.impl(ops.MAX_POOL_BACKWARD, Key.CPU)
def select_by_slices(grad: Array, x: Array, **params: Any) -> Any:
    axes = tuple(map(Axis, x.shape, *read.window(params)))
    if not is_plain_float(jax.typeof(x)) or not is_slidable(axes, _MOST_TAPS):
        return NotImplemented
    return _to_maxima(axes, grad, x) if is_slidable([*map(_transposed, axes)], _MOST_TAPS) else NotImplemented
