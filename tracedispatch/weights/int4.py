"""A weight in 4 bits, with a scale and an offset for each group of elements along one axis."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tracedispatch._jax import params as read
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.values import Value, plain
from tracedispatch.nn.products.int4 import PER_WORD, int4_matmul, unpacked
from tracedispatch.weights.products import (
    SHARED_RULES,
    Product,
    as_lookup,
    is_split,
    merged,
    type_like,
    with_weight_last,
)
from tracedispatch.weights.roles import axes, restacked, without

_LARGEST = 15
_REFITS = 6


def stored_order(roles: str) -> list[int]:
    """The weight's axes as they are stored: the inputs, the grouped one, and the outputs. Stacks stay put."""
    moved = iter([*axes(roles, "i"), roles.index("g"), *axes(roles, "o")])
    return [axis if role == "s" else next(moved) for axis, role in enumerate(roles)]


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["codes", "offsets", "scales"],  # users' checkpoints have the leaves in this order
    meta_fields=["full_roles", "length", "float_type"],
)
class Int4(Value):
    """`codes * scales + offsets`, packed as `nn::int4_matmul` reads them.

    In `roles`, `g` marks the axis along which the groups lie, which has this `length` before it is padded to
    whole groups. The roles only decide the order in memory, so any other use is right too.
    """

    def __init__(
        self, codes: Array, scales: Array, offsets: Array, full_roles: str, length: int, float_type: Any
    ) -> None:
        self.codes, self.scales, self.offsets = codes, scales, offsets
        self.full_roles, self.length, self.float_type = full_roles, length, jnp.dtype(float_type).name

    @property
    def roles(self) -> str:
        """Those of `full_roles` that are left, if a `scan` or a `vmap` has sliced the arrays."""
        for roles in restacked(self.full_roles, self.codes.ndim):
            return roles
        raise ValueError(
            "A scan or a vmap has sliced a 4-bit weight along an axis that was not known to be a stack of "
            "layers. Give td.quantize an example= so that it sees that."
        )

    @property
    def places(self) -> list[int]:
        """Where each of the weight's axes is in the stored arrays."""
        return [*map(stored_order(self.roles).index, range(self.codes.ndim))]

    @property
    def aval(self) -> Any:
        shape = [self.length if r == "g" else self.codes.shape[at] for r, at in zip(self.roles, self.places)]
        return type_like(self.codes, shape, self.float_type, self.places)

    @property
    def stacks(self) -> bool:  # type: ignore[override]
        return self.roles[0] == "s"

    @property
    def arrays(self) -> tuple[Array, Array, Array]:
        return self.codes, self.scales, self.offsets

    def materialize(self) -> Array:
        axis = self.places[self.roles.index("g")]
        stored = lax.slice_in_dim(unpacked(*self.arrays, axis), 0, self.length, axis=axis)
        return stored.astype(self.float_type).transpose(self.places)

    def _mapped(self, fn: Callable[[Array], Array], roles: str | None = None, dtype: Any = None) -> Int4:
        codes, scales, offsets = map(fn, self.arrays)
        return Int4(codes, scales, offsets, roles or self.roles, self.length, dtype or self.float_type)

    def _moved(self, origins: list[int]) -> Int4:
        """With these of its axes, in this order. The others have the size 1."""
        roles = "".join(self.roles[axis] for axis in origins)
        order = [self.places[origins[axis]] for axis in stored_order(roles)]
        gone = [at for at in range(self.ndim) if at not in order]
        return self._mapped(lambda x: x.transpose(*order, *gone).squeeze(range(len(order), x.ndim)), roles)

    @classmethod
    def dispatch(cls, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        kind, self = op.primitive.name, args[0]
        if kind == "dot_general":
            return with_weight_last(cls, args, params, _multiplied)
        if not isinstance(self, Int4):
            return NotImplemented
        if kind in SHARED_RULES:
            return SHARED_RULES[kind](op, args, params)
        if kind == "convert_element_type" and jnp.issubdtype(read.new_dtype(params), jnp.floating):
            return self._mapped(lambda x: x, dtype=read.new_dtype(params))
        if kind in ("name", "sharding_constraint"):  # neither changes a value
            return self
        if kind == "transpose":
            return self._moved([*read.permutation(params)])
        if kind == "squeeze" and "g" in without(self.roles, gone := read.axes_worked_on(params)):
            return self._moved([axis for axis in range(self.ndim) if axis not in gone])
        if kind in ("slice", "dynamic_slice"):
            return _sliced(self, kind, [*map(plain, args[1:])], params)
        return _looked_up(self, plain(args[1]), params) if kind == "gather" else NotImplemented


def _sliced(weight: Int4, kind: str, starts: list[Array], params: Params) -> Any:
    """Any part that has all of the grouped axis."""
    order, grouped = stored_order(weight.roles), weight.roles.index("g")
    if kind == "slice":
        spans = read.spans(params)
        if spans[grouped] != slice(0, weight.length, 1):
            return NotImplemented
        return weight._mapped(lambda x: x[*(slice(None) if a == grouped else spans[a] for a in order)])
    if (sizes := read.slice_sizes(params))[grouped] != weight.length:
        return NotImplemented
    own = lambda x: [size if axis == grouped else sizes[axis] for axis, size in zip(order, x.shape)]
    moved = [starts[axis] for axis in order]
    return weight._mapped(lambda x: lax.dynamic_slice(x, moved, own(x), allow_negative_indices=False))


def _multiplied(product: Product) -> Any:
    x, weight, (_, summed), batch, params = product
    grouped, places = weight.roles.index("g"), weight.places
    if grouped in batch[1] or x.dtype != weight.dtype or is_split(x, weight) or 0 in (x.size, weight.size):
        return NotImplemented
    if read.out_sharding(params) is not None:
        return NotImplemented
    # The stored matrix's depth is the side of the matmul that has the grouped axis, which comes last in it.
    transposed = grouped not in summed
    inputs, outputs = (
        sorted(side, key=lambda a: (a == grouped, places[a])) for side in (summed, product.free)
    )
    groups = (batch[1], outputs, inputs) if transposed else (batch[1], inputs, outputs)
    padded = weight.codes.shape[places[grouped]] * PER_WORD
    x = product.rows_by(inputs)
    if not transposed and padded != weight.length:
        x = jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, padded - weight.length)])
    dtype = read.accumulator(params)
    y = int4_matmul(
        lax.collapse(x, x.ndim - len(inputs)),
        *(merged(array, [[places[axis] for axis in group] for group in groups]) for array in weight.arrays),
        transposed=transposed,
        precision=read.precision(params),
        dtype=None if dtype is None else jnp.dtype(dtype).name,
    )
    if transposed and padded != weight.length:
        y = y.reshape(*y.shape[:-1], y.shape[-1] // padded, padded)[..., : weight.length]
    return product.result_from(y, outputs)


def _looked_up(weight: Int4, indices: Array, params: Params) -> Any:
    """Only the entries that are taken become floats."""
    if (lookup := as_lookup(weight, indices, params)) is None:
        return NotImplemented
    places, count = weight.places, lookup.indices.ndim
    at, grouped = places[lookup.axis], places[weight.roles.index("g")]
    if at == grouped:
        per_group = weight.codes.shape[at] * PER_WORD // weight.scales.shape[at]
        take = lambda x, step: lookup._replace(indices=lookup.indices // step).take(x, at)
        words = take(weight.codes, PER_WORD)
        shifts = lax.broadcast_in_dim(lookup.indices % PER_WORD * 4, words.shape, range(at, at + count))
        scales, offsets = (take(x, per_group).astype(jnp.float32) for x in weight.arrays[1:])
        taken = ((words >> shifts.astype(jnp.uint32)) & _LARGEST).astype(jnp.float32) * scales + offsets
    else:
        axis = grouped + (count - 1) * (grouped > at)
        codes, scales, offsets = (lookup.take(x, at) for x in weight.arrays)
        taken = lax.slice_in_dim(unpacked(codes, scales, offsets, axis), 0, weight.length, axis=axis)
    spans = [
        range(at, at + count) if place == at else [place + (count - 1) * (place > at)] for place in places
    ]
    taken = taken.astype(weight.dtype).transpose([axis for span in spans for axis in span])
    return lookup.filled(taken, lookup.fill).transpose(lookup.order)


@functools.partial(jax.jit, static_argnums=(1, 2))
def to_int4(array: Array, roles: str, group_size: int) -> Int4:
    """Each group's scale and offset start from its range, and are then refitted by least squares."""
    order, length = stored_order(roles), array.shape[roles.index("g")]
    axis, count = order.index(roles.index("g")), -(-length // group_size)
    size = group_size if count > 1 else -(-length // PER_WORD) * PER_WORD
    stored = array.transpose(order).astype(jnp.float32)
    widths = [(0, (count * size - length) * (at == axis)) for at in range(array.ndim)]
    before, after = stored.shape[:axis], stored.shape[axis + 1 :]
    x = jnp.pad(stored, widths, mode="edge") if count * size > length else stored
    x = x.reshape(*before, count, size, *after)
    mean = functools.partial(jnp.mean, axis=axis + 1, keepdims=True)
    narrow = lambda x: lax.reduce_precision(x, 8, 7)  # as bfloat16, in a way that XLA does not skip

    def coded(scale: Array, offset: Array) -> Array:
        return jnp.round((x - offset) / jnp.where(scale > 0, scale, 1)).clip(0, _LARGEST)

    def error(scale: Array, offset: Array) -> Array:
        return mean((coded(scale, offset) * scale + offset - x) ** 2)

    def refit(_: Any, best: tuple[Array, Array, Array]) -> Any:
        codes = coded(*best[:2])
        spread = codes - mean(codes)
        scale = narrow(mean(spread * x) / mean(spread**2))
        offset = narrow(mean(x) - scale * mean(codes))
        new = scale, offset, error(scale, offset)
        return tuple(jnp.where(new[2] < best[2], a, b) for a, b in zip(new, best))  # false for a NaN

    offset = narrow(x.min(axis + 1, keepdims=True))
    scale = narrow(jnp.abs(x.max(axis + 1, keepdims=True) / _LARGEST - offset / _LARGEST))
    scale, offset, _ = lax.fori_loop(0, _REFITS, refit, (scale, offset, error(scale, offset)))
    codes = (
        coded(scale, offset).astype(jnp.uint32).reshape(*before, count, size // PER_WORD, PER_WORD, *after)
    )
    shifts = lax.expand_dims(
        jnp.arange(0, 32, 4, dtype=jnp.uint32), [*range(axis + 2), *range(-len(after), 0)]
    )
    scale, offset = (each.squeeze(axis + 1).astype(jnp.bfloat16) for each in (scale, offset))
    words = (codes << shifts).sum(axis + 2, jnp.uint32).reshape(*before, count * size // PER_WORD, *after)
    return Int4(words, scale, offset, roles, length, array.dtype)
