"""A weight in 8 bits."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tracedispatch._jax import params as read
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.values import Value, plain
from tracedispatch.weights.products import SHARED_RULES, Product, part_of, type_like, with_weight_last


@functools.partial(jax.tree_util.register_dataclass, data_fields=["codes", "scales"], meta_fields=[])
class Int8(Value):
    """`codes` times some scales, each of which varies along only some axes.

    A scale along the axes that a matmul sums over goes on its other
    operand, and any other on the result, so the codes are read as they are in every layout.
    """

    def __init__(self, codes: Array, scales: Sequence[Array]) -> None:
        self.codes, self.scales = codes, tuple(scales)

    @property
    def aval(self) -> Any:
        return type_like(self.codes, self.codes.shape, self.scales[0].dtype)

    @property
    def stacks(self) -> bool:  # type: ignore[override]
        return all(len(scale) == len(self.codes) for scale in self.scales)

    def materialize(self) -> Array:
        return _scaled(self.codes, self.scales)

    def _mapped(self, fn: Callable[[Array], Array]) -> Int8:
        return Int8(fn(self.codes), [*map(fn, self.scales)])

    @classmethod
    def dispatch(cls, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        kind, self = op.primitive.name, args[0]
        if kind == "dot_general":
            return with_weight_last(cls, args, params, functools.partial(_multiplied, op))
        if not isinstance(self, Int8):
            return NotImplemented
        if kind in ("transpose", "squeeze"):
            return self._mapped(lambda x: op(x, **params))
        if kind in ("slice", "dynamic_slice"):
            return self._mapped(lambda x: part_of(op, x, self.codes.shape, args, params))
        if kind in ("sharding_constraint", "name"):
            return Int8(op(self.codes, **params), self.scales)
        if kind in SHARED_RULES:
            return SHARED_RULES[kind](op, args, params)
        if kind == "convert_element_type" and jnp.issubdtype(read.new_dtype(params), jnp.floating):
            return Int8(self.codes, [scale.astype(read.new_dtype(params)) for scale in self.scales])
        return _gathered(op, self, plain(args[1]), params) if kind == "gather" else NotImplemented


def _scaled(codes: Array, scales: Sequence[Array]) -> Array:
    return functools.reduce(operator.mul, scales, codes.astype(scales[0].dtype))


def _laid_along(scale: Array, places: dict[int, int], rank: int) -> Array:
    """For an array of this rank that has the weight's axes at these places."""
    axes = sorted(places, key=places.__getitem__)
    rest = [axis for axis in range(scale.ndim) if axis not in places]
    sizes = {place: scale.shape[axis] for axis, place in places.items()}
    return scale.transpose(*axes, *rest).reshape([sizes.get(place, 1) for place in range(rank)])


def _multiplied(op: Operator, product: Product) -> Any:
    x, weight, (of_x, summed), batch, params = product
    if read.out_sharding(params) is not None:
        return NotImplemented
    if x.dtype != weight.aval.dtype or x.dtype == jnp.float16:  # whose range an unscaled sum may pass
        return NotImplemented
    varies = lambda scale, axes: any(scale.shape[axis] != 1 for axis in axes)
    if any(varies(scale, summed) and varies(scale, product.free) for scale in weight.scales):
        return NotImplemented
    for scale in weight.scales:
        if varies(scale, summed):
            x = x * _laid_along(scale, dict(zip(summed + batch[1], of_x + batch[0])), x.ndim)
    y = op(x, weight.codes.astype(x.dtype), **product.own_params)
    places = dict(
        zip([*batch[1], *product.free], [*range(len(batch[1])), *range(y.ndim - len(product.free), y.ndim)])
    )
    for scale in weight.scales:
        if not varies(scale, summed):
            y = y * _laid_along(scale, places, y.ndim).astype(y.dtype)
    return y


def _gathered(op: Operator, weight: Int8, indices: Array, params: Params) -> Any:
    """Only the rows that are taken become floats."""
    gather = read.gather(params)
    if gather.dimension_numbers.operand_batching_dims:
        return NotImplemented

    def taken(x: Array, mode: Any = lax.GatherScatterMode.CLIP, fill: Any = None) -> Array:
        sizes = tuple(map(min, gather.slice_sizes, x.shape))
        own = gather._replace(slice_sizes=sizes, mode=mode, fill_value=fill)
        return op(x, indices, **read.with_any_indices(read.replacing(params, own)))  # type: ignore[no-any-return]

    rows = _scaled(taken(weight.codes), [*map(taken, weight.scales)])
    if gather.mode != lax.GatherScatterMode.FILL_OR_DROP:
        return rows
    indexed = gather.dimension_numbers.start_index_map
    inside = jnp.ones([n if axis in indexed else 1 for axis, n in enumerate(weight.codes.shape)], bool)
    return jnp.where(taken(inside, gather.mode, False), rows, jnp.asarray(gather.fill_value, rows.dtype))


@functools.partial(jax.jit, static_argnums=1)
def to_int8(array: Array, groups: tuple[tuple[int, ...], ...]) -> Int8:
    """Give each group of axes in turn a scale: the largest magnitudes that the earlier scales have left.

    An axis in no group is a stack's. The outputs should go first, since they have the outliers. The other
    order has 5 times the error on distilgpt2.
    """
    rest, scales = array.astype(jnp.promote_types(array.dtype, jnp.float32)), []
    for group in groups:
        peak = jnp.abs(rest).max([a for other in groups if other != group for a in other], keepdims=True)
        scale = (peak / (127 if group == groups[-1] else 1)).astype(array.dtype)
        scales.append(scale := jnp.where(scale > 0, scale, 1))
        rest /= scale.astype(rest.dtype)
    return Int8(jnp.round(rest).clip(-127, 127).astype(jnp.int8), scales)
