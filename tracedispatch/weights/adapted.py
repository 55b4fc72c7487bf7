"""A weight with low-rank factors, and how operators use it without multiplying the factors out."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tracedispatch._jax import core
from tracedispatch._jax import params as read
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.values import Value, plain, type_of
from tracedispatch.nn.composites import widened
from tracedispatch.weights.products import (
    SHARED_RULES,
    Product,
    as_lookup,
    is_split,
    part_of,
    with_weight_last,
)
from tracedispatch.weights.roles import Shape, axes, long_axes, regrouped, restacked, without

RANK = -1
"""Stands for the rank's axis in a list of a weight's axes."""


def factor_axes(roles: str) -> tuple[list[int], list[int]]:
    """The weight's axes in `down` and in `up`: the inputs and the rank, and the rank and the outputs.

    A stacked axis has the position that it has in the weight, so that one `in_axes` slices all three.
    """
    down, up = [*axes(roles, "i"), RANK], [RANK, *axes(roles, "o")]
    for axis in axes(roles, "s"):
        down.insert(axis, axis)
        up.insert(axis, axis)
    return down, up


def factor_shapes(roles: str, shape: Shape, rank: int) -> list[Shape]:
    return [tuple((*shape, rank)[axis] for axis in each) for each in factor_axes(roles)]


def fits(roles: str, shape: Shape, down: Shape, up: Shape) -> bool:
    """Whether factors of these shapes make a weight of this one."""
    labels = factor_axes(roles)[0]
    return len(labels) == len(down) and [down, up] == factor_shapes(roles, shape, down[labels.index(RANK)])


class LoRA(Value):
    """The weight `base + scale * down @ up`. The base is frozen, and may be a `Value` itself.

    With a `key`, the input of a matmul or a convolution goes through dropout on its way to the factors. The
    key has the weight's number of axes, and an entry for each matrix of a stack.
    """

    def __init__(
        self,
        base: Any,
        down: Array,
        up: Array,
        roles: str,
        scale: float = 1.0,
        rate: float = 0.0,
        key: Any = None,
        is_frozen: bool = True,
    ) -> None:
        self.base, self.down, self.up, self.key = base, down, up, key
        self.full_roles, self.scale, self.rate, self.is_frozen = roles, scale, rate, is_frozen

    def replace(self, **changes: Any) -> LoRA:
        fields = {name: getattr(self, name) for name in "base down up roles scale rate key is_frozen".split()}
        return LoRA(**fields | changes)

    @property
    def aval(self) -> Any:
        return type_of(self.base)

    @property
    def roles(self) -> str:
        """Those of `full_roles` that are left, if a `scan` or a `vmap` has sliced the arrays."""
        shapes = self.base.shape, self.down.shape, self.up.shape
        for roles in restacked(self.full_roles, len(shapes[0])):
            if fits(roles, *shapes):
                return roles
        raise ValueError(
            f"The factors {shapes[1]} and {shapes[2]} do not make their weight {shapes[0]}, because a scan "
            "or a vmap did not slice them alike. If it maps over layers, give td.lora an example= so that it "
            "sees that. If it selects nnx.Param, as nnx.StateAxes may, select (nnx.Param, td.Frozen)."
        )

    @property
    def rank(self) -> int:
        return self.down.shape[factor_axes(self.roles)[0].index(RANK)]

    @property
    def stacks(self) -> bool:  # type: ignore[override]
        return self.roles[0] == "s" and getattr(self.base, "stacks", True)

    def materialize(self) -> Array:
        return self._summed()

    def _summed(self) -> Array:
        (first, second), count = factor_axes(self.roles), len(self.roles)
        change = _einsum(self.down, first, self.up, second, range(count), precision=lax.Precision.HIGHEST)
        base = plain(self._frozen)
        return (base.astype(widened_float(base.dtype)) + self._scaled(change)).astype(base.dtype)  # type: ignore

    @property
    def _frozen(self) -> Any:
        """The base, through which no gradient flows."""
        is_traced = lambda x: self.is_frozen and isinstance(x, core.Tracer) and core.is_inexact(x.aval)
        return jax.tree.map(lambda x: lax.stop_gradient(x) if is_traced(x) else x, self.base)

    def _scaled(self, x: Array) -> Array:
        return x if self.scale == 1 else x * self.scale

    def _dropped(self, x: Array) -> Array:
        if self.key is None:
            return x
        kept = jax.random.bernoulli(self.key.ravel()[0], 1 - self.rate, x.shape)
        return jnp.where(kept, x / (1 - self.rate), 0)

    def aligned(self) -> list[Array]:
        """The factors with all the weight's axes, of size 1 where they lack one, and then the rank's."""
        roles, found = self.roles, []
        for factor, labels in zip((self.down, self.up), factor_axes(roles)):
            order = [labels.index(axis) for axis in (*range(len(roles)), RANK) if axis in labels]
            missing = [axis for axis in range(len(roles)) if axis not in labels]
            found.append(lax.expand_dims(factor.transpose(order), missing))
        return found

    def _rebuilt(self, base: Any, roles: str, aligned: Sequence[Array], key: Any) -> LoRA:
        factors = []
        for factor, labels in zip(aligned, factor_axes(roles)):
            present = [axis for axis in (*range(len(roles)), RANK) if axis in labels]
            factor = lax.squeeze(factor, [axis for axis in range(len(roles)) if axis not in labels])
            factors.append(factor.transpose([*map(present.index, labels)]))
        return self.replace(base=base, down=factors[0], up=factors[1], roles=roles, key=key)

    def _mapped(self, base: Any, roles: str, fn: Callable[[Array], Array]) -> LoRA:
        """With `fn` applied to the aligned factors and to the key. It must leave their last axis alone."""
        key = None if self.key is None else fn(self.key[..., None])[..., 0]
        return self._rebuilt(base, roles, [*map(fn, self.aligned())], key)

    @classmethod
    def dispatch(cls, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        kind, self = op.primitive.name, args[0]
        if kind == "dot_general":
            return with_weight_last(cls, args, params, functools.partial(_multiplied, op))
        if kind == "conv_general_dilated" and isinstance(args[1], cls):
            return _convolved(op, plain(args[0]), args[1], params)
        if kind == "ragged_dot_general" and isinstance(args[1], cls):
            return _multiplied_in_groups(op, plain(args[0]), args[1], plain(args[2]), params)
        if kind == "mul":
            weight, other = args if isinstance(self, cls) else args[::-1]
            return _times(op, weight, other, params)
        if not isinstance(self, LoRA):
            return NotImplemented
        if kind == "gather":
            return _looked_up(op, self, plain(args[1]), params)
        if kind in SHARED_RULES:
            return SHARED_RULES[kind](op, args, params)
        is_cast = kind == "convert_element_type" and jnp.issubdtype(read.new_dtype(params), jnp.floating)
        if is_cast or kind in ("sharding_constraint", "name"):
            return self.replace(base=op(self.base, **params))
        return _rearranged(op, self, args, params)


def widened_float(dtype: Any) -> Any:
    """The dtype of a weight's factors. JAX promotes no 8-bit float by itself."""
    return jnp.float32 if jnp.dtype(dtype).itemsize == 1 else widened(dtype)


def _computed_in(dtype: Any) -> Any:
    return dtype if jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize > 1 else jnp.float32


def _einsum(a: Array, of_a: Any, b: Array, of_b: Any, result: Any, **options: Any) -> Array:
    letters = lambda labels: "".join(
        chr(ord("A") + (label + 1) % 26 + (label + 1) // 26 * 32) for label in labels
    )
    return jnp.einsum(f"{letters(of_a)},{letters(of_b)}->{letters(result)}", a, b, **options)


def _rearranged(op: Operator, weight: LoRA, args: Sequence[Any], params: Params) -> Any:
    """An operator that only moves or selects elements does the same to the factors."""
    kind, roles, shape = op.primitive.name, weight.roles, weight.shape
    base = lambda: op(weight.base, *map(plain, args[1:]), **params)
    if kind == "transpose":
        order = read.permutation(params)
        return weight._mapped(base(), "".join(roles[a] for a in order), lambda x: x.transpose(*order, -1))
    if kind == "rev":
        return weight._mapped(base(), roles, lambda x: lax.rev(x, read.reversed_axes(params)))
    if kind in ("slice", "dynamic_slice"):
        return weight._mapped(base(), roles, lambda x: part_of(op, x, shape, args, params))
    if kind == "squeeze":
        gone = read.axes_worked_on(params)
        return weight._mapped(base(), without(roles, gone), lambda x: lax.squeeze(x, gone))
    if kind not in ("reshape", "broadcast_in_dim") or read.reshape_transposes(params) or is_split(weight):
        return NotImplemented
    after = core.abstract_eval(op.primitive, [weight.aval], params)[0][0].shape
    if math.prod(after) != weight.size or not weight.size:
        return NotImplemented
    groups, new_roles = regrouped(shape, after), ["s"] * len(after)
    for old, new in groups:
        if len({roles[axis] for axis in old}) > 1:
            return NotImplemented
        for axis in new:
            new_roles[axis] = roles[old[0]]

    def reshaped(x: Array) -> Array:
        varies = {axis for old, new in groups if x.shape[old[0]] != 1 for axis in new}
        return x.reshape(*(size if axis in varies else 1 for axis, size in enumerate(after)), x.shape[-1])

    return weight._mapped(base(), "".join(new_roles), reshaped)


def _times(op: Operator, weight: LoRA, other: Any, params: Params) -> Any:
    """A scale goes on one factor, if it varies only along that factor's axes."""
    other, roles = jnp.asarray(plain(other)), weight.roles
    varies = {roles[axis] for axis in long_axes(other.shape)}
    if {"i", "o"} <= varies or jnp.broadcast_shapes(other.shape, weight.shape) != weight.shape:
        return NotImplemented
    if isinstance(weight.base, Value) or read.out_dtype(params) is not None:
        return NotImplemented
    aligned, at = weight.aligned(), int("i" not in varies)
    aligned[at] = aligned[at] * other.reshape(*other.shape or [1] * len(roles), 1).astype(aligned[at].dtype)
    scaled = weight._rebuilt(op(weight._frozen, other, **params), roles, aligned, weight.key)
    return scaled.replace(is_frozen=False)  # the scale, which is now in the base, may be trained


def _multiplied(op: Operator, product: Product) -> Array:
    """The input meets one factor and then the other, in the order that leaves less between them."""
    x, weight, summed, batch, params = product
    base = plain(op(x, weight._frozen, **product.own_params))
    shared = dict(zip(summed[0] + batch[0], summed[1] + batch[1]))
    of_x = [shared.get(axis, weight.ndim + axis) for axis in range(x.ndim)]
    result = [*batch[1], *(of_x[axis] for axis in product.rows), *product.free]
    sizes = dict(zip(of_x, x.shape)) | dict(enumerate(weight.shape)) | {RANK: weight.rank}

    def between(first: Sequence[int], second: Sequence[int]) -> list[int]:
        return [axis for axis in dict.fromkeys((*of_x, *first)) if axis in (*result, *second)]

    factors = [*zip((weight.down, weight.up), factor_axes(weight.roles))]
    (first, of_first), (second, of_second) = min(
        (factors, factors[::-1]),
        key=lambda way: math.prod(_rough(sizes[a]) for a in between(way[0][1], way[1][1])),
    )
    middle, dtype = between(of_first, of_second), _computed_in(x.dtype)
    precision = read.precision(params) if dtype == x.dtype else None
    placed = lambda labels: _sharded_as(base, result, labels) if is_split(base, x, first, second) else None
    x = weight._dropped(x.astype(dtype))
    narrow = _einsum(
        x, of_x, first.astype(dtype), of_first, middle, precision=precision, out_sharding=placed(middle)
    )
    change = _einsum(
        weight._scaled(narrow),
        middle,
        second.astype(dtype),
        of_second,
        result,
        precision=precision,
        out_sharding=placed(result),
    )
    return _sum(base, change)


def _rough(size: Any) -> int:
    """A symbolic size is of the input's rows, which both orders have."""
    return size if isinstance(size, int) else 1


def _sum(base: Array, change: Array) -> Array:
    dtype = _computed_in(base.dtype)
    return (base.astype(dtype) + change.astype(dtype)).astype(base.dtype)


def _sharded_as(array: Array, its_labels: Sequence[int], labels: Sequence[int]) -> Any:
    sharding = core.typeof(array).sharding
    spec = dict(zip(its_labels, sharding.spec))
    return sharding.update(spec=jax.P(*map(spec.get, labels))) if sharding.mesh.explicit_axes else None


def _multiplied_in_groups(op: Operator, x: Array, weight: LoRA, sizes: Array, params: Params) -> Any:
    """`lax.ragged_dot`, in which each expert has its own factors."""
    (summed, batch), groups, _ = read.ragged_matmul(params)
    if weight.roles != "sio" or (summed, batch, groups) != (((1,), (1,)), ((), ()), (0,)):
        return NotImplemented
    if _computed_in(x.dtype) != x.dtype or is_split(x, weight):
        return NotImplemented
    narrow = op(weight._dropped(x), weight.down.astype(x.dtype), sizes, **params)
    change = op(weight._scaled(narrow), weight.up.astype(narrow.dtype), sizes, **params)
    return _sum(plain(op(x, weight._frozen, sizes, **params)), change)


def _convolved(op: Operator, x: Array, weight: LoRA, params: Params) -> Any:
    """A convolution to as many channels as the rank, and then a matmul over those channels."""
    conv, roles = read.convolution(params), weight.roles
    output, channel = conv.dimension_numbers.rhs_spec[0], conv.dimension_numbers.out_spec[1]
    long = [axis for axis in long_axes(weight.shape) if axis != output]
    if _computed_in(x.dtype) != x.dtype or is_split(x, weight):
        return NotImplemented
    base, groups = plain(op(x, weight._frozen, **params)), conv.feature_group_count
    is_usual = (
        roles[output] == "o" and all(roles[axis] == "i" for axis in long) and conv.batch_group_count == 1
    )
    if not is_usual or groups * weight.rank > weight.shape[output]:
        # As in a depthwise convolution, whose kernel is smaller than the channels between the factors.
        change = weight.replace(base=jnp.zeros(weight.shape, x.dtype)).materialize()
        return _sum(base, op(weight._dropped(x), change, **params))
    down, up = (factor.astype(x.dtype) for factor in weight.aligned())
    down = jnp.concatenate([down.swapaxes(output, -1)[..., 0]] * groups, output)
    narrow = jnp.moveaxis(op(weight._dropped(x), down, **params), channel, -1)
    narrow = weight._scaled(narrow).reshape(*narrow.shape[:-1], groups, weight.rank)
    up = up.reshape(groups, -1, weight.rank).astype(narrow.dtype)
    change = jnp.einsum("...gr,gor->...go", narrow, up, precision=conv.precision)
    return _sum(base, jnp.moveaxis(change.reshape(*change.shape[:-2], weight.shape[output]), -1, channel))


def _looked_up(op: Operator, weight: LoRA, indices: Array, params: Params) -> Any:
    """Only the entries that are taken get their change. Experts that are taken keep their factors."""
    if (lookup := as_lookup(weight, indices, params)) is None:
        return NotImplemented
    axis, count, roles = lookup.axis, lookup.indices.ndim, weight.roles

    def taken(factor: Array, role: str) -> Array:
        if roles[axis] in (role, "s"):
            return lookup.filled(lookup.take(factor), 0).transpose(*lookup.order, -1)
        return lax.expand_dims(factor.squeeze(axis), range(axis, axis + count)).transpose(*lookup.order, -1)

    new_roles = roles[:axis] + roles[axis] * count + roles[axis + 1 :]
    has_key = weight.key is not None and roles[axis] == "s"
    rows = weight._rebuilt(
        op(weight.base, indices, **params),
        "".join(new_roles[at] for at in lookup.order),
        [*map(taken, weight.aligned(), "io")],
        lookup.take(weight.key).transpose(lookup.order) if has_key else None,
    )
    return rows if roles[axis] == "s" else rows._summed()
