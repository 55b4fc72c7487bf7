"""Convolutions on the CPU, from slices, pointwise arithmetic and matmuls.

XLA's own are slow when they have groups, a dilated input, or a kernel that is large for the image, as the
weight gradient's is. All here is ordinary JAX, so it is differentiable both ways and can be batched.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch.dispatch.dispatcher import operator_for
from tracedispatch.dispatch.kernel_selection import is_overridden, is_worthwhile
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.library import Library
from tracedispatch.nn.composites import widened
from tracedispatch.nn.convolution import operators as ops
from tracedispatch.nn.convolution.geometry import Conv, described, last
from tracedispatch.nn.sliding import (
    Axis,
    Padding,
    Slicer,
    Tap,
    is_slidable,
    slide,
    taps_of,
    total,
    with_margins,
)

library = Library("prim")

_MOST_TAPS = 169  # each is a few operators to compile
_MOST_PADDED = 2**20
_MOST_COPIED = 2**21  # elements in the matrix of patches, which should stay near the cache


def _run(method: Callable[..., Array], conv: Conv, x: Array, kernel: Array) -> Array:
    """Arrays that are channels-last in the model get here without being moved."""
    wide, (lhs, rhs, out) = widened(x.dtype), conv.numbers
    first = int(method in (_summed_windows, _window_products))
    order = last(rhs, 1) if first else [*rhs[2:], *(rhs[:2] if method is _shifted_products else rhs[1::-1])]
    result = method(conv, x.astype(wide).transpose(last(lhs, first)), kernel.astype(wide).transpose(order))
    return result.transpose(np.argsort(last(out))).astype(x.dtype)


_compiled = jax.jit(_run, static_argnums=(0, 1))  # so that equal layers are traced once


def _axes(x: Array, space: Sequence[Axis]) -> list[Axis]:
    return [Axis(x.shape[0]), *space, Axis(x.shape[-1])]


def _shifted(conv: Conv, x: Array, kernel: Array) -> Array:
    axes = _axes(x, conv.space)
    groups, shape = conv.feature_groups, [axis.per_phase for axis in axes[:-1]]
    # A padded copy of a large, strided input would set the peak of memory. Its sums are padded instead.
    copies = x.size < _MOST_PADDED or all(axis.stride == 1 for axis in axes)
    x = with_margins(x, axes) if copies else x
    kernel = kernel.reshape(*kernel.shape[:-1], groups, -1)
    members = conv.features // groups

    def combine(taps: list[tuple[Tap, Slicer]]) -> Array:
        sums: dict[Padding, Array] = {}
        for tap, cut in taps:
            part, missing = (cut(x), ()) if copies else cut.inside(x)
            places = part.shape[:-1]
            for member in range(members):
                weights = lax.expand_dims(kernel[(*tap[1:-1], member)], range(len(shape)))
                term = part.reshape(*places, groups, members)[..., member, None] * weights
                sums[missing] = sums[missing] + term if missing in sums else term
        zero = np.zeros((), x.dtype)
        terms = [
            lax.pad(each, zero, (*missing, (0, 0, 0))) if missing else each for missing, each in sums.items()
        ]
        return total(terms, (*shape, conv.outputs), x.dtype).reshape(*shape, conv.outputs)

    return slide(axes, combine)


def _patch_products(conv: Conv, x: Array, kernel: Array) -> Array:
    if conv.taps == 1 or conv.copied <= _MOST_COPIED:
        return _patch_products_at_once(conv, x, kernel)
    return lax.map(lambda image: _patch_products_at_once(conv, image[None], kernel)[0], x)  # type: ignore[no-any-return]


def _patch_products_at_once(conv: Conv, x: Array, kernel: Array) -> Array:
    axes = _axes(x, conv.space)
    x, groups, shape = with_margins(x, axes), conv.feature_groups, [axis.per_phase for axis in axes[:-1]]
    rows = math.prod(shape)

    def combine(taps: list[tuple[Tap, Slicer]]) -> Array:
        if not taps:
            return jnp.zeros((*shape, conv.outputs), x.dtype)
        patches = jnp.concatenate([cut(x).reshape(rows, groups, -1) for _, cut in taps], axis=2)
        weights = kernel if len(taps) == conv.taps else jnp.stack([kernel[tap[1:-1]] for tap, _ in taps])
        weights = weights.reshape(patches.shape[2], groups, -1)
        if groups == 1:
            return jnp.dot(patches[:, 0], weights[:, 0], precision=conv.precision).reshape(*shape, -1)
        return jnp.einsum("rgk,kgo->rgo", patches, weights, precision=conv.precision).reshape(*shape, -1)

    return slide(axes, combine)


def _shifted_products(conv: Conv, x: Array, kernel: Array) -> Array:
    """The product comes first, so an input gradient reads the model's weights as they lie."""
    weights = kernel.reshape(conv.taps * conv.outputs, conv.features)
    products = jnp.einsum("rf,of->ro", x.reshape(-1, conv.features), weights, precision=conv.precision)
    products = products.reshape(*x.shape[:-1], -1)
    axes = _axes(products, conv.space)
    products = with_margins(products, axes)
    shape, window = [axis.per_phase for axis in axes[:-1]], [axis.window for axis in conv.space]

    def combine(taps: list[tuple[Tap, Slicer]]) -> Array:
        own = lambda tap, every: every.reshape(*shape, conv.taps, -1)[
            ..., np.ravel_multi_index(tap, window), :
        ]
        return total([own(tap[1:-1], cut(products)) for tap, cut in taps], (*shape, conv.outputs), x.dtype)

    return slide(axes, combine)


def _windows(conv: Conv, x: Array) -> list[Array]:
    """For each output place, the part of [features, *space, batch] that the whole kernel lies on."""
    axes = _axes(x, conv.by_places or ())
    x = with_margins(x, axes)
    return [cut(x) for _, cut in taps_of(axes, [0] * len(axes))]


def _by_batch(conv: Conv, results: Array) -> Array:
    """[places, batch, outputs] as [batch, *space, outputs]."""
    return results.swapaxes(0, 1).reshape(results.shape[1], *(axis.outputs for axis in conv.space), -1)


def _summed_windows(conv: Conv, x: Array, kernel: Array) -> Array:
    """Image by image, so that the sums stay in the cache."""
    kernel = kernel.reshape(*kernel.shape[:-1], conv.batch_groups, -1)

    def add(sums: list[Array], pair: tuple[Array, Array]) -> tuple[list[Array], None]:
        parts = _windows(conv, pair[0][None])
        return [each + part[0, ..., None] * pair[1] for each, part in zip(sums, parts)], None

    sums, _ = lax.scan(add, [jnp.zeros_like(kernel[0])] * conv.places, (x, kernel))
    return _by_batch(conv, jnp.stack([each.reshape(-1, 1, conv.outputs).sum(0) for each in sums]))


def _window_products(conv: Conv, x: Array, kernel: Array) -> Array:
    groups, rows = conv.batch_groups, conv.features * conv.taps
    parts = jnp.concatenate([part.reshape(rows, groups, -1) for part in _windows(conv, x)], axis=2)
    if groups == 1:
        products = jnp.einsum("rb,ro->bo", parts[:, 0], kernel.reshape(rows, -1), precision=conv.precision)
    else:
        products = jnp.einsum(
            "rgb,rgo->bgo", parts, kernel.reshape(rows, groups, -1), precision=conv.precision
        )
    return _by_batch(conv, products.reshape(conv.places, -1, conv.outputs))


def _kernel(method: Callable[..., Array]) -> Callable[[Callable[[Conv], bool]], None]:
    """Decorator that registers `method` under the name of the function that says when to use it."""

    def register(applies: Callable[[Conv], bool]) -> None:
        @functools.wraps(applies)
        def kernel(x: Array, kernel: Array, **params: Any) -> Any:
            conv = described(x, kernel, **params)
            return _compiled(method, conv, x, kernel) if conv and applies(conv) else NotImplemented

        @functools.wraps(applies)
        def depthwise(x: Array, weights: Array, **params: Any) -> Any:
            if is_overridden(operator_for(lax.conv_general_dilated_p), Key.CPU):
                return NotImplemented
            return kernel(x, weights, **ops.depthwise_params(x, weights, **params))

        library.impl(ops.CONVOLUTION, Key.CPU)(kernel)
        if method in (_shifted, _patch_products):
            library.impl(ops.depthwise_conv, Key.CPU)(depthwise)

    return register


def _has_few_taps(conv: Conv, each: int = 1) -> bool:
    return conv.batch_groups == 1 and is_slidable(conv.space, _MOST_TAPS // each)


def _has_few_places(conv: Conv) -> bool:
    return conv.feature_groups == 1 and conv.by_places is not None and is_slidable(conv.by_places, _MOST_TAPS)


# Those registered later are tried first.


@_kernel(_patch_products)
def product_of_patches(conv: Conv) -> bool:
    if not _has_few_taps(conv):
        return False
    is_cramped = any(axis.window > axis.size or axis.spread > 1 for axis in conv.space)
    is_slow = conv.feature_groups > 1 or is_cramped
    return is_worthwhile(conv.taps == 1 or (is_slow and conv.copied <= conv.batch * _MOST_COPIED // 2))


@_kernel(_shifted_products)
def sum_of_products(conv: Conv) -> bool:
    if not _has_few_taps(conv) or conv.feature_groups > 1:
        return False
    is_gradient = conv.numbers.rhs_spec[0] < conv.numbers.rhs_spec[1] and conv.numbers.rhs_spec[0] > 0
    rows = conv.batch * math.prod(axis.size for axis in conv.space)
    is_cheap = conv.taps == 1 or rows <= conv.features or any(axis.spread > 1 for axis in conv.space)
    fits = conv.taps == 1 or rows * conv.taps * conv.outputs <= _MOST_COPIED
    return is_worthwhile(is_gradient and is_cheap and fits and all(axis.stride == 1 for axis in conv.space))


@_kernel(_window_products)
def product_of_windows(conv: Conv) -> bool:
    if not _has_few_places(conv):
        return False
    is_gradient = conv.numbers.lhs_spec[0] > conv.numbers.lhs_spec[1]
    small = conv.copied <= _MOST_COPIED * (8 if conv.batch_groups > 1 else 1)
    return is_worthwhile(is_gradient and (conv.places == 1 or small))


@_kernel(_summed_windows)
def sum_of_windows(conv: Conv) -> bool:
    return _has_few_places(conv) and conv.batch == conv.batch_groups and is_worthwhile(conv.batch > 1)


@_kernel(_shifted)
def sum_of_shifts(conv: Conv) -> bool:
    members = conv.features // conv.feature_groups
    is_as_in_numpy = conv.numbers.lhs_spec == (0, 1, 2)  # which XLA does well
    is_one_signal = conv.features == conv.outputs == 1 and conv.taps <= 25 and not is_as_in_numpy
    is_narrow = is_one_signal or (conv.feature_groups > 1 and members <= 4)
    return _has_few_taps(conv, members) and is_worthwhile(is_narrow)
