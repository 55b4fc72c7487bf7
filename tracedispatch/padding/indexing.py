"""Padding rules for the operators that take indices. The true sizes decide what is out of bounds."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch._jax import params as read
from tracedispatch._jax import sizes
from tracedispatch.graph.nodes import Node
from tracedispatch.padding.padder import INDEX, Padder, along, padded_axes, resize, rule, where

Mode = lax.GatherScatterMode


def _as_index(x: Array) -> Array:
    """`x` as int32. An index that is too large for that is clamped, and so stays out of bounds."""
    limits, own = np.iinfo(INDEX), jnp.iinfo(x.dtype)
    if own.max > limits.max:
        x = lax.clamp(np.array(max(own.min, -1), x.dtype), x, np.array(limits.max, x.dtype))
    return lax.convert_element_type(x, INDEX)


def _clamped(padder: Padder, start: Array, last: Any) -> Array:
    return jnp.clip(_as_index(start), 0, padder.size(last))


@rule("dynamic_slice")
def dynamic_slice(padder: Padder, node: Node, x: Array, *starts: Array) -> Any:
    shape, lengths = node.inputs[0].aval.shape, node.outputs[0].aval.shape
    for axis, (start, size, length) in enumerate(zip(starts, shape, lengths)):
        if size != length:
            x = padder.window(x, axis, _clamped(padder, start, size - length), length)
    return x


@rule("dynamic_update_slice")
def dynamic_update_slice(padder: Padder, node: Node, x: Array, update: Array, *starts: Array) -> Any:
    shape, lengths = (atom.aval.shape for atom in node.inputs[:2])
    starts = tuple(_clamped(padder, *each) for each in zip(starts, map(operator.sub, shape, lengths)))
    partial = [axis for axis in padded_axes(node.inputs[1]) if shape[axis] != lengths[axis]]
    room = [
        max(own, length + (padder.capacity(shape[axis] - lengths[axis]) if axis in partial else 0))
        for axis, (own, length) in enumerate(zip(x.shape, update.shape))
    ]
    x = resize(x, room)
    if partial:  # the update's padding lies over elements, which must stay
        before = lax.dynamic_slice(x, starts, update.shape, allow_negative_indices=False)
        update = where(padder.inside(lengths, partial), update, before)
    return lax.dynamic_update_slice(x, update, starts, allow_negative_indices=False)


def _columns(indices: Array) -> list[Array]:
    return [_as_index(lax.slice_in_dim(indices, at, at + 1, axis=-1)) for at in range(indices.shape[-1])]


def _in_bounds(padder: Padder, columns: Sequence[Array], lasts: Sequence[Any]) -> Array:
    tests = ((column >= 0) & (column <= padder.size(last)) for column, last in zip(columns, lasts))
    return functools.reduce(jnp.logical_and, tests)


@rule("gather")
def gather(padder: Padder, node: Node, x: Array, indices: Array) -> Any:
    params, shape = read.gather(node.params), node.inputs[0].aval.shape
    numbers, lengths = params.dimension_numbers, params.slice_sizes
    if params.mode not in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS):
        return NotImplemented
    indexed = numbers.start_index_map
    lasts = [shape[axis] - lengths[axis] for axis in indexed]
    # There must be room for a padded slice from the last start, or XLA would move it.
    starts = {axis: last for axis, last in zip(indexed, lasts) if sizes.is_symbolic(lengths[axis])}
    room = (padder.capacity(length) + padder.capacity(starts.get(at, 0)) for at, length in enumerate(lengths))
    x, free = resize(x, [*map(max, x.shape, room)]), read.with_any_indices(node.params)
    if not sizes.has_symbols([(shape[axis], lengths[axis]) for axis in indexed]):
        return padder.bind(node, x, indices, params=free)
    columns = _columns(indices)
    clamped = jnp.concatenate([*map(functools.partial(_clamped, padder), columns, lasts)], -1)
    (out,) = padder.bind(node, x, clamped, params=read.replacing(free, params._replace(mode=Mode.CLIP)))
    if params.mode != Mode.FILL_OR_DROP:
        return out
    is_kept = lax.expand_dims(_in_bounds(padder, columns, lasts)[..., 0], numbers.offset_dims)
    return where(is_kept, out, params.fill_value)


@rule("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def scatter(padder: Padder, node: Node, x: Array, indices: Array, updates: Array) -> Any:
    """An update that is padding gets an index out of bounds, so that it is dropped.

    In `x.at[:n].add(y)` the window itself is padded. Its axis is then turned into an indexed one, so that
    each of its rows can be dropped on its own.
    """
    params, (shape, index_shape, update_shape) = (
        read.scatter(node.params),
        (x.aval.shape for x in node.inputs),
    )
    numbers = params.dimension_numbers
    if params.mode not in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS):
        return NotImplemented
    absent = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = dict(zip((axis for axis in range(x.ndim) if axis not in absent), numbers.update_window_dims))
    length = lambda axis: update_shape[windows[axis]] if axis in windows else 1
    indexed = numbers.scatter_dims_to_operand_dims
    starts, lasts = dict(zip(indexed, _columns(indices))), [shape[axis] - length(axis) for axis in indexed]
    tests = []
    if params.mode == Mode.CLIP:
        starts = {axis: _clamped(padder, starts[axis], last) for axis, last in zip(indexed, lasts)}
    elif starts:
        tests.append(_in_bounds(padder, [*starts.values()], lasts))
    if padded := padded_axes(node.inputs[1]):
        tests.append(padder.inside(index_shape, padded))

    partial = [axis for axis in windows if sizes.is_symbolic(length(axis)) and length(axis) != shape[axis]]
    first, rank = indices.ndim - 1, indices.ndim + len(partial)
    widen = lambda each: lax.expand_dims(each, range(first, rank - 1))
    starts, tests = {axis: widen(start) for axis, start in starts.items()}, [*map(widen, tests)]
    for at, axis in enumerate(partial, first):
        offsets = along(lax.iota(INDEX, padder.capacity(length(axis))), at, rank)
        starts[axis] = starts.get(axis, 0) + offsets
        tests.append(offsets < padder.size(length(axis)))
    if not starts:
        is_own = set(padded) <= set(numbers.scatter_indices_batching_dims)
        return padder.bind(node, x, indices, updates) if is_own else NotImplemented

    whole = [windows[axis] for axis in windows if axis not in partial]
    scattered = [at for at in range(updates.ndim) if at not in windows.values()]
    updates = lax.transpose(updates, [*scattered, *(windows[axis] for axis in partial), *whole])
    x = resize(
        x,
        [
            max(own, 1 if axis in partial else padder.capacity(length(axis)))
            for axis, own in enumerate(x.shape)
        ],
    )
    columns = [jnp.broadcast_to(start, (*updates.shape[: rank - 1], 1)) for start in starts.values()]
    if tests:
        columns[0] = where(functools.reduce(jnp.logical_and, tests), columns[0], x.shape[next(iter(starts))])
    numbers = numbers._replace(
        update_window_dims=tuple(range(rank - 1, updates.ndim)),
        inserted_window_dims=tuple(sorted((*numbers.inserted_window_dims, *partial))),
        scatter_dims_to_operand_dims=tuple(starts),
    )
    dropping = read.replacing(read.with_any_indices(node.params), read.Scatter(numbers, Mode.FILL_OR_DROP))
    return padder.bind(node, x, jnp.concatenate(columns, -1), updates, params=dropping)
