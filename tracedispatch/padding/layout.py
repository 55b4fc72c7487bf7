"""Padding rules for operators that make arrays from sizes, or move elements by amounts that sizes give."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch._jax import core, sizes
from tracedispatch._jax import params as read
from tracedispatch.graph.nodes import Node
from tracedispatch.padding.padder import (
    INDEX,
    NotPadded,
    Padder,
    padded_axes,
    resize,
    resize_axis,
    rule,
    take,
    where,
)

_MAX_TABLE = 2**17


@rule("broadcast_in_dim", "iota", "empty", "empty2", "optimization_barrier", "device_put")
def at_capacity(padder: Padder, node: Node, *args: Array) -> Any:
    """With larger sizes, these still put the same elements at the start of each axis."""
    return padder.bind(node, *args)


@rule("dim_as_value")
def size_as_number(padder: Padder, node: Node) -> Array:
    return lax.convert_element_type(padder.size(sizes.size_read_by(node.params)), node.outputs[0].aval.dtype)


@rule("number_from_sizes")
def number_from_sizes(padder: Padder, node: Node) -> Array:
    """Python computes a number such as `n ** -0.5` for each size in the bucket. The program looks it up."""
    compute, symbols = sizes.computed_by(node.params)
    ranges, dtype = [padder.values_of(symbol) for symbol in symbols], node.outputs[0].aval.dtype
    if math.prod(map(len, ranges)) > _MAX_TABLE:
        raise NotPadded(f"its arithmetic on sizes ({node.origin.line}) has over {_MAX_TABLE:,} cases")
    table = np.zeros([*map(len, ranges)], dtype)
    for at, values in zip(np.ndindex(table.shape), itertools.product(*ranges)):
        # Where Python raises, a guard keeps the call from this program.
        with contextlib.suppress(ArithmeticError, TypeError, ValueError), np.errstate(all="ignore"):
            table[at] = compute(*values)
    return jnp.asarray(table)[
        tuple(padder.size(each) - values.start for each, values in zip(symbols, ranges))
    ]


def reshaped(padder: Padder, x: Array, old: Sequence[Any], new: Sequence[Any]) -> Array:
    """Reshape `x` from the symbolic shape `old` to `new`.

    [n, 4] to [4n] leaves the padding at the end. [4, n] to [4n] must gather the elements from between it.
    """
    room = lambda shape: math.prod(padder.capacities(shape))
    pairs = sizes.reshape_groups(old, new)
    groups = [([old[axis] for axis in before], [new[axis] for axis in after]) for before, after in pairs]
    if not x.size:
        return resize(x.ravel(), [room(new)]).reshape(padder.capacities(new))
    x = x.reshape([room(before) for before, _ in groups])
    for axis, (before, after) in enumerate(groups):
        if not sizes.has_symbols((before[1:], after[1:])):
            x = resize_axis(x, axis, room(after))
            continue
        capacities = padder.capacities(after)
        flat: Any = 0
        for at, size in enumerate(after):
            flat = flat * padder.size(size) + lax.broadcasted_iota(INDEX, capacities, at)
        place, stride = 0, 1
        for size in reversed(before[1:]):
            divisor = jnp.asarray(jnp.maximum(padder.size(size), 1), INDEX)
            place += lax.rem(flat, divisor) * stride
            flat, stride = lax.div(flat, divisor), stride * padder.capacity(size)
        x = take(x, axis, jnp.ravel(place + flat * stride))
    return x.reshape(padder.capacities(new))


@rule("reshape")
def reshape(padder: Padder, node: Node, x: Array) -> Array:
    shape = node.inputs[0].aval.shape
    if (order := read.reshape_order(node.params)) is not None:
        x, shape = lax.transpose(x, order), [shape[axis] for axis in order]
    return reshaped(padder, x, shape, node.outputs[0].aval.shape)


@rule("random_bits", "random_split")
def draw(padder: Padder, node: Node, keys: Array) -> Any:
    """Random bits depend on their flat index, so they are drawn flat and then reshaped."""
    outer, shape = node.inputs[0].aval.shape, node.outputs[0].aval.shape
    own = shape[len(outer) :]
    if not sizes.has_symbols(own):
        return padder.bind(node, keys)
    if not core.has_counter_based_bits(node.inputs[0].aval):
        return NotImplemented
    (flat,) = padder.bind(node, keys, params=read.with_shape(node.params, (math.prod(own),)))
    return reshaped(padder, flat, (*outer, math.prod(own)), shape)


@rule("random_gamma")
def gamma(padder: Padder, node: Node, keys: Array, alpha: Array) -> Any:
    """Each element's key comes from its flat index, as in `draw`. It loops until all are accepted."""
    outer, shape = node.inputs[0].aval.shape, node.outputs[0].aval.shape
    flat = (*outer, math.prod(shape[len(outer) :]))
    if sizes.is_symbolic(flat[-1]) and not core.has_counter_based_bits(node.inputs[0].aval):
        return NotImplemented
    alpha = reshaped(padder, alpha, shape, flat)
    if padded := [axis for axis, size in enumerate(flat) if sizes.is_symbolic(size)]:
        alpha = where(padder.inside(flat, padded), alpha, 1)
    return reshaped(padder, padder.bind(node, keys, alpha)[0], flat, shape)


@rule("slice")
def slice_(padder: Padder, node: Node, x: Array) -> Array:
    for axis, (span, length) in enumerate(zip(read.spans(node.params), node.outputs[0].aval.shape)):
        if sizes.is_symbolic(span.step):
            x = take(
                x,
                axis,
                padder.size(span.start) + lax.iota(INDEX, padder.capacity(length)) * padder.size(span.step),
            )
        else:
            x = padder.window(x, axis, span.start, length, span.step)
    return x


@rule("split")
def split(padder: Padder, node: Node, x: Array) -> list[Array]:
    axis, spans = read.split_spans(node.params)
    if not padded_axes(node.inputs[0], [axis]) and not sizes.has_symbols([span.stop for span in spans]):
        return padder.bind(node, x)
    return [padder.window(x, axis, span.start, span.stop - span.start) for span in spans]


@rule("concatenate")
def concatenate(padder: Padder, node: Node, *parts: Array) -> Any:
    (axis,) = read.axes_worked_on(node.params)
    lengths = [atom.aval.shape[axis] for atom in node.inputs]
    if not sizes.has_symbols(lengths[:-1]):
        return padder.bind(node, *parts)
    # Each part overwrites the padding of the one before.
    joined = resize_axis(parts[0], axis, sum(part.shape[axis] for part in parts))
    for part, start in zip(parts[1:], itertools.accumulate(lengths)):
        joined = lax.dynamic_update_slice_in_dim(
            joined, part, padder.size(start), axis, allow_negative_indices=False
        )
    return joined


@rule("tile")
def tile(padder: Padder, node: Node, x: Array) -> Array:
    for axis, (old, new) in enumerate(zip(node.inputs[0].aval.shape, node.outputs[0].aval.shape)):
        if old != new:
            x = take(x, axis, lax.iota(INDEX, padder.capacity(new)) % padder.size(old))
    return x


@rule("rev")
def reverse(padder: Padder, node: Node, x: Array) -> Array:
    (reversed_,) = padder.bind(node, x)
    for axis in padded_axes(node.inputs[0], read.reversed_axes(node.params)):
        size = node.inputs[0].aval.shape[axis]
        reversed_ = padder.window(reversed_, axis, x.shape[axis] - size, size)
    return reversed_


@rule("pad")
def pad(padder: Padder, node: Node, x: Array, value: Array) -> Any:
    widths, old, new = read.pad_widths(node.params), node.inputs[0].aval.shape, node.outputs[0].aval.shape
    if sizes.has_symbols([interior for *_, interior in widths]):
        return NotImplemented
    widened = [axis for axis, (_, high, interior) in enumerate(widths) if (high, interior) != (0, 0)]
    x, rest = padder.masked(x, node.inputs[0], value, widened), []
    for axis, (low, _, interior) in enumerate(widths):
        length = padder.capacity(new[axis])
        if sizes.is_symbolic(low):
            x, low, interior = padder.spread(x, axis, old[axis], low, interior + 1, length, value), 0, 0
        rest.append((low, length - low - max((x.shape[axis] - 1) * (interior + 1) + 1, 0), interior))
    return lax.pad(x, value, rest) if any(map(any, rest)) else x
