"""Padding rules for convolutions and pooling. Our padding gets the value that the operator pads with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tracedispatch._jax import params as read
from tracedispatch._jax import sizes
from tracedispatch.dispatch.axes import highest, lowest
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.padding.padder import Padder, identity_of, resize, rule


def _dilated(length: int, step: int) -> int:
    return max((length - 1) * step + 1, 0)


def _prepared(
    padder: Padder,
    x: Array,
    atom: Atom,
    axes: Sequence[int],
    window: read.Window,
    counts: Sequence[Any],
    value: Any,
) -> tuple[Array, read.Window]:
    """`x` with `value` as padding, and a window without symbols that fits `counts` times along `axes`."""
    x, padding, steps = padder.masked(x, atom, value, axes), [], []
    for axis, count, length, stride, (low, high), dilation, step in zip(axes, counts, *window):
        if sizes.has_symbols((atom.aval.shape[axis], length, low, high)):
            needed = (
                _dilated(padder.capacity(count), stride) - 1 + _dilated(padder.capacity(length), dilation)
            )
            if sizes.is_symbolic(low):
                x, low, step = padder.spread(x, axis, atom.aval.shape[axis], low, step, needed, value), 0, 1
            high = max(needed - low - _dilated(x.shape[axis], step), 0)
        padding.append((low, high))
        steps.append(step)
    return x, window._replace(padding=tuple(padding), base_dilation=tuple(steps))


def _has_fixed_steps(window: read.Window) -> bool:
    return not sizes.has_symbols((window.strides, window.dilation, window.base_dilation))


@rule("conv_general_dilated")
def convolution(padder: Padder, node: Node, x: Array, kernel: Array) -> Any:
    params, (image, weights), result = read.convolution(node.params), node.inputs, node.outputs[0].aval.shape
    (batch, feature, *space), (outputs, inputs, *taps), (_, _, *places) = params.dimension_numbers
    lengths = tuple(weights.aval.shape[axis] for axis in taps)
    window = read.Window(
        lengths, params.window_strides, params.padding, params.rhs_dilation, params.lhs_dilation
    )
    grouped = [params.feature_group_count, params.batch_group_count]
    for count, size in zip(grouped[:], (image.aval.shape[feature], image.aval.shape[batch])):
        grouped += [size, weights.aval.shape[outputs]] if count != 1 else []
    if sizes.has_symbols(grouped) or not _has_fixed_steps(window):
        return NotImplemented
    x, kernel = padder.masked(x, image, 0, [feature]), padder.masked(kernel, weights, 0, [inputs, *taps])
    x, window = _prepared(padder, x, image, space, window, [result[axis] for axis in places], 0)
    fixed = read.replacing(
        node.params, params._replace(padding=window.padding, lhs_dilation=window.base_dilation)
    )
    convolve = lambda x, kernel: padder.bind(node, x, kernel, params=fixed)[0]
    out = convolve(x, kernel)
    if not sizes.has_symbols(lengths) or not jnp.issubdtype(x.dtype, jnp.inexact):
        return out

    def without_spreading() -> Array:
        """The result, without the NaN that an infinity in `x` makes of the zeros that pad the kernel."""
        is_tap = padder.masked(jnp.ones_like(kernel), weights, 0, taps)
        is_spoiled = convolve((~jnp.isfinite(x)).astype(x.dtype), is_tap) != 0
        return lax.select(is_spoiled, out, convolve(jnp.where(jnp.isfinite(x), x, 0), kernel))

    return lax.cond(jnp.isnan(out).any(), without_spreading, lambda: out)


@rule("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def pool(padder: Padder, node: Node, x: Array) -> Any:
    window, counts = read.window(node.params), node.outputs[0].aval.shape
    # A window of a padded length would reach further than it should, unless nothing lies there.
    is_whole = lambda length, size, edges: length == size and edges == (0, 0)
    axes = zip(window.dimensions, node.inputs[0].aval.shape, window.padding)
    if not _has_fixed_steps(window) or any(
        sizes.is_symbolic(each[0]) and not is_whole(*each) for each in axes
    ):
        return NotImplemented
    x, window = _prepared(padder, x, node.inputs[0], range(x.ndim), window, counts, identity_of(node))
    return padder.bind(node, x, params=read.replacing(node.params, window))


@rule("select_and_gather_add")
def pool_tangent(padder: Padder, node: Node, tangent: Array, x: Array) -> Any:
    window, counts = read.window(node.params), node.outputs[0].aval.shape
    if not _has_fixed_steps(window) or sizes.has_symbols(window.dimensions):
        return NotImplemented
    loser = (lowest if read.selects_largest(node.params) else highest)(x.dtype)
    tangent, _ = _prepared(padder, tangent, node.inputs[0], range(x.ndim), window, counts, 0)
    x, window = _prepared(padder, x, node.inputs[1], range(x.ndim), window, counts, loser)
    return padder.bind(node, tangent, x, params=read.replacing(node.params, window))


@rule("select_and_scatter_add")
def pool_gradient(padder: Padder, node: Node, cotangent: Array, x: Array) -> Any:
    window, (source, operand) = read.window(node.params), node.inputs
    if not _has_fixed_steps(window) or sizes.has_symbols(window.dimensions):
        return NotImplemented
    loser = (lowest if read.selects_largest(node.params) else highest)(x.dtype)
    x, fixed = _prepared(padder, x, operand, range(x.ndim), window, source.aval.shape, loser)
    counts = lax.reduce_window_shape_tuple(x.shape, *fixed[:3])
    cotangent = resize(padder.masked(cotangent, source, 0), [*map(min, counts, cotangent.shape)])
    cotangent = jnp.pad(cotangent, [(0, count - own) for count, own in zip(counts, cotangent.shape)])
    (out,) = padder.bind(node, cotangent, x, params=read.replacing(node.params, fixed))
    for axis, (low, _) in enumerate(window.padding):
        if sizes.is_symbolic(low):
            out = padder.window(out, axis, low, operand.aval.shape[axis])
    return out
