"""Keeping images with their channels last, from a convolution through the norms and activations after it.

PyTorch's operators take [batch, channels, *space]. The convolution kernels want the channels last, and can
take on the steps that follow them only if no transposition comes between.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tracedispatch.pytorch.aten import layers, shapes, windows


class ChannelsLast:
    """Stands for the array that has the last axis of `array` as its axis 1."""

    def __init__(self, array: Array) -> None:
        self.array, self.ndim = array, array.ndim

    @functools.cached_property
    def plain(self) -> Array:
        return jnp.moveaxis(self.array, -1, 1)


def plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value.plain if type(value) is ChannelsLast else value


def _last(x: Any, ndim: int) -> Any:
    """An operand that is broadcast to `ndim` axes."""
    if type(x) is ChannelsLast and x.ndim == ndim:
        return x.array
    if not isinstance(x := plain(x), jax.Array) or not x.ndim:
        return x
    return jnp.moveaxis(x.reshape((1,) * (ndim - x.ndim) + x.shape), 1, -1)


def _convolution(x: Any, weight: Any, bias: Any, **options: Any) -> Any:
    return ChannelsLast(windows.convolve_last(_last(x, x.ndim), plain(weight), bias, *options.values()))


def _batch_norm(x: Any, *vectors: Any, training: bool = False, momentum: float, eps: float) -> Any:
    y, *rest = layers.batch_norm(x.array, *vectors, training, momentum, eps, axis=-1)
    return [ChannelsLast(y), *rest]


def _pool(pool: Callable[..., Array], x: Any, **options: Any) -> Any:
    if x.ndim != 4 or any(step > 1 for step in options.get("dilation", ())):
        return NotImplemented
    return ChannelsLast(pool(2, x.array, *options.values(), after=1))


def _pad(x: Any, *, pad: Sequence[int], value: Any) -> Any:
    if len(pad) > 2 * (x.ndim - 2):
        return NotImplemented
    return ChannelsLast(shapes.constant_pad(x.array, (0, 0, *pad), value))


_RULES: dict[str, Callable[..., Any]] = {
    "aten::convolution": _convolution,
    "aten::_native_batch_norm_legit_functional": _batch_norm,
    "aten::_native_batch_norm_legit_no_training": _batch_norm,
    "aten::max_pool2d": functools.partial(_pool, windows.max_pool),
    "aten::avg_pool2d": functools.partial(_pool, windows.avg_pool),
    "aten::constant_pad_nd": _pad,
}


def by_own_rule(name: str, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """What our decomposition of this operator gives, with the channels last. Or else NotImplemented."""
    if name in _RULES and (type(args[0]) is ChannelsLast or name == "aten::convolution"):
        return _RULES[name](*args, **keywords)
    return NotImplemented


def pointwise(fn: Callable[..., Any], ndim: int, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """A pointwise operator with a result of `ndim` axes keeps its operands' layout."""
    if not any(type(x) is ChannelsLast and x.ndim == ndim for x in args):
        return NotImplemented
    return ChannelsLast(fn(*(_last(x, ndim) for x in args), **keywords))
