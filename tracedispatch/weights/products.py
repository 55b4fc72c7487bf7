"""Matmuls and lookups as the weight in them sees them, and what else the kinds of weight share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from tracedispatch._jax import core
from tracedispatch._jax import params as read
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.values import Updated, plain, type_of, wrap
from tracedispatch.nn.embedding import rows_of


class Product(NamedTuple):
    """`x` times `weight`. Each pair has the axes of `x`, then those of the weight."""

    x: Array
    weight: Any
    summed: tuple[tuple[int, ...], tuple[int, ...]]
    batch: tuple[tuple[int, ...], tuple[int, ...]]
    params: Params

    @property
    def free(self) -> list[int]:
        """The weight's axes that the result ends in."""
        return [axis for axis in range(self.weight.ndim) if axis not in self.summed[1] + self.batch[1]]

    @property
    def rows(self) -> list[int]:
        """The axes of `x` that the result has after the batch."""
        return [axis for axis in range(self.x.ndim) if axis not in self.summed[0] + self.batch[0]]

    @property
    def own_params(self) -> Params:
        """The matmul's params, with the weight as the right operand."""
        return self.params | {"dimension_numbers": (self.summed, self.batch)}

    def rows_by(self, inputs: Sequence[int]) -> Array:
        """`x` with any batch as one axis, then its rows, then what meets these axes of the weight."""
        summed = (self.summed[0][self.summed[1].index(axis)] for axis in inputs)
        x, count = self.x.transpose(*self.batch[0], *self.rows, *summed), len(self.batch[0])
        return lax.collapse(x, 0, count) if count else x

    def result_from(self, y: Array, outputs: Sequence[int]) -> Array:
        """From the elements of the result, where the weight's free axes are in the order of `outputs`."""
        leading = [self.x.shape[axis] for axis in (*self.batch[0], *self.rows)]
        y = y.reshape([*leading, *(self.weight.shape[axis] for axis in outputs)])
        return y.transpose((*range(len(leading)), *(len(leading) + outputs.index(a) for a in self.free)))


def merged(array: Array, groups: Sequence[Sequence[int]]) -> Array:
    """With one axis for each group of axes."""
    sizes = [math.prod(array.shape[axis] for axis in group) for group in groups]
    return array.transpose([axis for group in groups for axis in group]).reshape(sizes)


def with_weight_last(
    cls: type, args: Sequence[Any], params: Params, compute: Callable[[Product], Any]
) -> Any:
    """The result of a `dot_general` that has a `cls` among its `args`, unless `compute` declines."""
    summed, batch = read.matmul(params)
    if isinstance(args[1], cls):
        return compute(Product(plain(args[0]), args[1], summed, batch, params))
    if read.out_sharding(params) is not None:
        return NotImplemented
    product = Product(plain(args[1]), args[0], summed[::-1], batch[::-1], params)
    if (result := compute(product)) is NotImplemented:
        return result
    first, middle = len(batch[0]), result.ndim - len(product.free)
    return lax.transpose(result, (*range(first), *range(middle, result.ndim), *range(first, middle)))


class Lookup(NamedTuple):
    """A gather that takes whole entries along one axis, as `jnp.take` does."""

    axis: int
    indices: Array
    """Clipped to the axis."""
    inside: Array | None
    """Which of them were in range, if the others are to give `fill`."""
    fill: Any
    order: tuple[int, ...]
    """The permutation from the layout of `jnp.take`'s result to the gather's."""

    def take(self, array: Array, axis: int | None = None) -> Array:
        return jnp.take(array, self.indices, self.axis if axis is None else axis, mode="clip")

    def filled(self, taken: Array, fill: Any) -> Array:
        """What `take` gave, with `fill` for the indices that are out of range."""
        if self.inside is None:
            return taken
        inside = lax.broadcast_in_dim(
            self.inside, taken.shape, range(self.axis, self.axis + self.inside.ndim)
        )
        return jnp.where(inside, taken, jnp.asarray(fill, taken.dtype))


def as_lookup(weight: Any, indices: Array, params: Params) -> Lookup | None:
    """None for any other gather. `vmap` of `table[i]` gives one that has an index for every axis."""
    gather, shape = read.gather(params), weight.shape
    numbers, indexed = gather.dimension_numbers, gather.dimension_numbers.start_index_map
    cut = [axis for axis, size in enumerate(gather.slice_sizes) if size != shape[axis]]
    if len(cut) != 1 or cut[0] not in indexed or gather.slice_sizes[axis := cut[0]] != 1:
        return None
    if (
        numbers.collapsed_slice_dims not in ((), (axis,))
        or numbers.operand_batching_dims
        or is_split(weight, indices)
    ):
        return None
    indices = indices.astype(jnp.promote_types(indices.dtype, jnp.int32))
    highest = jnp.array([shape[each] - gather.slice_sizes[each] for each in indexed], indices.dtype)
    clipped, count = indices.clip(0, lax.broadcast(highest, indices.shape[:-1])), indices.ndim - 1
    inside, clipped = (clipped == indices).all(-1), clipped[..., indexed.index(axis)]
    if not numbers.collapsed_slice_dims:  # the result keeps the axis, with the size 1
        inside, clipped = inside[..., None], clipped[..., None]
    batch, rank = [*range(axis, axis + count)], clipped.ndim + len(shape) - 1
    kept = [at for at in range(rank) if at not in batch]
    order = [(kept if at in numbers.offset_dims else batch).pop(0) for at in range(rank)]
    fills = gather.mode == lax.GatherScatterMode.FILL_OR_DROP
    return Lookup(axis, clipped, inside if fills else None, gather.fill_value, tuple(order))


def is_split(*arrays: Any) -> bool:
    """Whether the type of one says that it is sharded, as under explicit mesh axes or in a `shard_map`."""
    return any(core.is_partitioned(type_of(array)) for array in arrays)


def type_like(array: Any, shape: Sequence[int], dtype: Any, order: Sequence[int] | None = None) -> Any:
    """A type whose axes are sharded explicitly as those of `array` in this order are."""
    if not (isinstance(array, (jax.Array, core.Tracer)) and is_split(array)):
        return jax.ShapeDtypeStruct(tuple(shape), dtype)
    aval = core.typeof(array)
    spec = jax.P(*(aval.sharding.spec[axis] for axis in order or range(aval.ndim)))
    return aval.update(shape=tuple(shape), dtype=jnp.dtype(dtype), sharding=aval.sharding.update(spec=spec))


def _updated(op: Operator, args: Sequence[Any], params: Params) -> Any:
    """The rule for a weight plus or minus something, which may be an optimizer's update."""
    is_update = type_of(args[0]).shape == type_of(args[1]).shape
    return Updated(op(*map(plain, args), **params)) if is_update else NotImplemented


def _split(op: Operator, args: Sequence[Any], params: Params) -> Any:
    axis, spans = read.split_spans(params)
    return [lax.slice_in_dim(wrap(args[0]), span.start, span.stop, axis=axis) for span in spans]


def _unstacked(op: Operator, args: Sequence[Any], params: Params) -> Any:
    (axis,) = read.axes_worked_on(params)
    return [lax.index_in_dim(wrap(args[0]), at, axis, keepdims=False) for at in range(args[0].shape[axis])]


def _stopped(op: Operator, args: Sequence[Any], params: Params) -> Any:
    return jax.tree.map(lambda x: lax.stop_gradient(x) if isinstance(x, core.Tracer) else x, args[0])


def _embedded(op: Operator, args: Sequence[Any], params: Params) -> Any:
    return rows_of(wrap(args[0]), plain(args[1]), **params)


SHARED_RULES = {
    "nn::embedding": _embedded,
    "stop_gradient": _stopped,
    "add": _updated,
    "sub": _updated,
    "split": _split,
    "unstack": _unstacked,
}
"""For operators whose first operand is a weight of any kind."""


def part_of(op: Operator, array: Array, shape: Sequence[int], args: Sequence[Any], params: Params) -> Array:
    """Apply a `slice` or a `dynamic_slice` of this shape to an array that broadcasts to it."""
    is_whole = [size == whole for size, whole in zip(array.shape, shape)]
    if op.primitive.name == "slice":
        spans = [span if whole else slice(None) for span, whole in zip(read.spans(params), is_whole)]
        return array[(*spans, ...)]
    sizes = [*map(min, read.slice_sizes(params), array.shape), *array.shape[len(shape) :]]
    starts = [*map(plain, args[1:])]  # those of an axis of size 1 are clamped to 0
    return lax.dynamic_slice(
        array, starts + [starts[0] * 0] * (array.ndim - len(shape)), sizes, allow_negative_indices=False
    )
