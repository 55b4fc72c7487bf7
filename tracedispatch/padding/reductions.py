"""Padding rules for scans along an axis, sorts, and reductions that have no identity."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch._jax import jaxprs
from tracedispatch._jax import params as read
from tracedispatch.dispatch.axes import highest, lowest
from tracedispatch.graph.nodes import Node
from tracedispatch.padding.padder import Padder, identity_of, padded_axes, resize_axis, rule, where


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def cumulative(padder: Padder, node: Node, x: Array) -> Any:
    """Padding comes after the elements, so it matters only in reverse."""
    if read.is_reversed(node.params):
        x = padder.masked(x, node.inputs[0], identity_of(node), read.axes_worked_on(node.params))
    return padder.bind(node, x)


@rule("reduce")
def reduce_by_function(padder: Padder, node: Node, *args: Array) -> Any:
    """The initial values need not be identities, so a flag goes with each element to say if it is padding."""
    count, axes = len(node.outputs), read.axes_worked_on(node.params)
    if not (padded := padded_axes(node.inputs[0], axes)):
        return padder.bind(node, *args)
    (body,) = jaxprs.nested(node.params)

    def combine(left: Any, right: Any) -> Any:
        both = jaxprs.evaluate(body, [*left[1:], *right[1:]])
        pick = lambda joint, one, other: lax.select(left[0], lax.select(right[0], joint, one), other)
        return [left[0] | right[0], *map(pick, both, left[1:], right[1:])]

    inside = jnp.broadcast_to(padder.inside(node.inputs[0].aval.shape, padded), args[0].shape)
    _, *results = lax.reduce([inside, *args[:count]], [np.True_, *args[count:]], combine, axes)
    return results


def _last(dtype: Any) -> Any:
    """A sort puts NaN after all numbers."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return complex(np.nan, np.nan)
    return np.nan if jnp.issubdtype(dtype, jnp.floating) else highest(dtype)


@rule("sort")
def sort(padder: Padder, node: Node, *args: Array) -> Any:
    params = read.sort(node.params)
    mask = lambda x, atom: padder.masked(x, atom, _last(x.dtype), [params.dimension])
    keys = map(mask, args[: params.num_keys], node.inputs)
    stable = read.replacing(node.params, params._replace(is_stable=True))
    return padder.bind(node, *keys, *args[params.num_keys :], params=stable)


@rule("top_k")
def top_k(padder: Padder, node: Node, x: Array) -> Any:
    """`top_k` uses the total order, in which the lowest float is the NaN that has every bit set."""
    axis, (atom,) = read.sorted_axis(node.params) % x.ndim, node.inputs
    x = resize_axis(x, axis, max(x.shape[axis], padder.capacity(node.outputs[0].aval.shape[axis])))
    if not padded_axes(atom, [axis]) and x.shape[axis] == atom.aval.shape[axis]:
        return padder.bind(node, x)
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    bits = lax.bitcast_convert_type(x, f"int{jnp.finfo(x.dtype).bits}") if is_float else x
    inside = lax.broadcasted_iota(np.int32, x.shape, axis) < padder.size(atom.aval.shape[axis])
    bits = where(inside, bits, -1 if is_float else lowest(x.dtype))
    return padder.bind(node, lax.bitcast_convert_type(bits, x.dtype) if is_float else bits)
