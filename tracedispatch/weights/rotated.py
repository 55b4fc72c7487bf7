"""A weight in 8 bits whose matmuls quantize their other operand too."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch._jax import core, source
from tracedispatch._jax import params as read
from tracedispatch.dispatch.context import RECOMPUTED, names_here
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.values import Value, plain
from tracedispatch.nn.composites import widened
from tracedispatch.nn.products.int8 import BLOCKS, int8_matmul, rotated
from tracedispatch.weights.products import (
    SHARED_RULES,
    Product,
    as_lookup,
    is_split,
    merged,
    part_of,
    type_like,
    with_weight_last,
)


def _matrix_axes(codes: Array, scales: Sequence[Array]) -> list[int]:
    """The axes along which some scale is constant. A `scan` or a `vmap` can remove or add only others."""
    return [a for a, size in enumerate(codes.shape) if any(scale.shape[a] != size for scale in scales)]


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["codes", "scales"], meta_fields=["matrix_blocks"]
)
class RotatedInt8(Value):
    """`codes`, rotated in blocks along some axes as `nn::int8_matmul` describes, times some scales.

    `blocks` has the size of a block for each axis, and 1 for an axis that is not rotated. Each scale varies
    along only some axes, as an `Int8`'s does. `of` takes `blocks`, and keeps only those of a matrix's axes as
    `matrix_blocks`, so that the weight stays valid when a `scan` or a `vmap` slices a stack of matrices.
    """

    def __init__(self, codes: Array, scales: Sequence[Array], matrix_blocks: Sequence[int]) -> None:
        self.codes, self.scales, self.matrix_blocks = codes, tuple(scales), tuple(matrix_blocks)

    @classmethod
    def of(cls, codes: Array, scales: Sequence[Array], blocks: Sequence[int]) -> RotatedInt8:
        return cls(codes, scales, [blocks[axis] for axis in _matrix_axes(codes, scales)])

    @property
    def blocks(self) -> tuple[int, ...]:
        found = dict(zip(_matrix_axes(self.codes, self.scales), self.matrix_blocks, strict=True))
        return tuple(found.get(axis, 1) for axis in range(self.codes.ndim))

    @property
    def aval(self) -> Any:
        return type_like(self.codes, self.codes.shape, self.scales[0].dtype)

    @property
    def stacks(self) -> bool:  # type: ignore[override]
        return 0 not in _matrix_axes(self.codes, self.scales)

    def materialize(self) -> Array:
        restore = functools.partial(_restored, blocks=self.blocks)
        return _as_sharded(restore, self.codes)(self.codes, self.scales)

    def _mapped(self, fn: Callable[[Array], Array], origins: Sequence[int]) -> RotatedInt8:
        """`fn` gives arrays that have these axes of its operand."""
        return self.of(fn(self.codes), [*map(fn, self.scales)], [self.blocks[axis] for axis in origins])

    @classmethod
    def dispatch(cls, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        kind, self = op.primitive.name, args[0]
        if kind == "dot_general":
            return with_weight_last(cls, args, params, _multiplied)
        if not isinstance(self, RotatedInt8):
            return NotImplemented
        if kind in SHARED_RULES:
            return SHARED_RULES[kind](op, args, params)
        if kind == "transpose":
            return self._mapped(lambda x: op(x, **params), read.permutation(params))
        if kind == "squeeze":
            kept = [axis for axis in range(self.ndim) if axis not in read.axes_worked_on(params)]
            return self._mapped(lambda x: op(x, **params), kept)
        if kind in ("slice", "dynamic_slice") and _takes_whole_blocks(self, kind, params):
            return self._mapped(lambda x: part_of(op, x, self.shape, args, params), range(self.ndim))
        if kind in ("sharding_constraint", "name"):
            return cls(op(self.codes, **params), self.scales, self.matrix_blocks)
        if kind == "convert_element_type" and jnp.issubdtype(dtype := read.new_dtype(params), jnp.floating):
            return cls(self.codes, [scale.astype(dtype) for scale in self.scales], self.matrix_blocks)
        return _looked_up(self, plain(args[1]), params) if kind == "gather" else NotImplemented


def _as_sharded(fn: Callable[..., Array], like: Array) -> Callable[..., Array]:
    """For a function whose result is sharded as `like` is. JAX refuses to cut an explicit axis in blocks."""
    sharding = core.typeof(like).sharding
    if not (is_split(like) and sharding.mesh.explicit_axes):
        return fn
    return jax.sharding.auto_axes(fn, axes=sharding.mesh.explicit_axes, out_sharding=sharding)  # type: ignore[no-any-return]


def _all_rotated(x: Array, blocks: Sequence[int]) -> Array:
    for axis, block in enumerate(blocks):
        x = rotated(x, block, axis)
    return x


def _restored(codes: Array, scales: Sequence[Array], blocks: Sequence[int]) -> Array:
    wide = jnp.float64 if scales[0].dtype == jnp.float64 else jnp.float32
    elements = _all_rotated(codes.astype(wide), blocks)
    return math.prod((scale.astype(wide) for scale in scales), start=elements).astype(scales[0].dtype)


def _takes_whole_blocks(weight: RotatedInt8, kind: str, params: Params) -> bool:
    if kind == "dynamic_slice":
        sizes = zip(weight.blocks, read.slice_sizes(params), weight.shape)
        return all(block == 1 or size == whole for block, size, whole in sizes)
    spans = zip(weight.blocks, read.spans(params))
    return all(block == 1 or (s.step, s.start % block, s.stop % block) == (1, 0, 0) for block, s in spans)


def _multiplied(product: Product) -> Any:
    x, weight, (_, summed), batch, params = product
    shape, blocks = weight.shape, weight.blocks
    if not jnp.issubdtype(x.dtype, jnp.floating) or min(x.dtype.itemsize, weight.dtype.itemsize) < 2:
        return NotImplemented
    if read.out_sharding(params) is not None or is_split(x, weight) or 0 in (x.size, weight.size):
        return NotImplemented
    # A side's axes become one, in which the blocks stay whole if the rotated axis comes last.
    sides = [sorted(side, key=lambda a: (blocks[a] > 1, a)) for side in (summed, product.free)]
    inputs, outputs = sides
    varies = lambda scale, axes: any(scale.shape[axis] != 1 for axis in axes)
    if any(blocks[axis] > 1 for axis in (*batch[1], *inputs[:-1], *outputs[:-1])) or any(
        varies(scale, inputs) and varies(scale, outputs) for scale in weight.scales
    ):
        return NotImplemented

    def scales_of(side: list[int], other: list[int]) -> Array:
        own = [s.astype(widened(s.dtype)) for s in weight.scales if varies(s, inputs) == (side is inputs)]
        sizes = [1 if axis in other else size for axis, size in enumerate(shape)]
        whole = jnp.broadcast_to(functools.reduce(operator.mul, own) if own else jnp.float32(1), sizes)
        return merged(whole, [batch[1], [*side, *other]])

    transposed = min(outputs, default=weight.ndim) < min(inputs, default=0)  # so the codes stay as they lie
    dtype, x = read.accumulator(params) or jnp.promote_types(x.dtype, weight.dtype), product.rows_by(inputs)
    y = int8_matmul(
        lax.collapse(x, x.ndim - len(inputs)),
        merged(weight.codes, [batch[1], *(sides[::-1] if transposed else sides)]),
        scales_of(inputs, outputs),
        scales_of(outputs, inputs),
        blocks=[math.prod(blocks[axis] for axis in side) for side in sides],
        transposed=transposed,
        rounds=not _is_on_cotangent(),
        dtype=jnp.dtype(dtype).name,
    )
    return product.result_from(y, outputs)


def _is_on_cotangent() -> bool:
    """JAX may have derived a backward matmul before the weight saw the forward one. It is not rounded either.

    A cotangent of logits is one large element and very many small ones, which rounding would all make zero.
    """
    names = names_here()
    return "transpose" in source.transform_names(names) and RECOMPUTED not in source.scope_names(names)


def _looked_up(weight: RotatedInt8, indices: Array, params: Params) -> Any:
    """Only the entries that are taken become floats."""
    if (lookup := as_lookup(weight, indices, params)) is None or weight.blocks[lookup.axis] > 1:
        return NotImplemented
    blocks = [*weight.blocks]
    blocks[lookup.axis : lookup.axis + 1] = [1] * lookup.indices.ndim
    taken = _restored(lookup.take(weight.codes), [*map(lookup.take, weight.scales)], blocks)
    return lookup.filled(taken, lookup.fill).transpose(lookup.order)


def block_for(length: int) -> int:
    return math.gcd(length, BLOCKS[-1])


@functools.partial(jax.jit, static_argnums=(1, 2))
def to_rotated(array: Array, groups: tuple[tuple[int, ...], ...], blocks: tuple[int, ...]) -> RotatedInt8:
    """Give each group of axes a scale, so that the weights which a rotation mixes are of one magnitude.

    As for `to_int8`, the outputs go first. Their scale then also takes up the range of the rotated weights.
    """
    wide, scales = widened(array.dtype), list[Array]()
    beside = lambda group: [axis for other in groups if other != group for axis in other]

    def rest() -> Array:
        """A channel of only zeros has the scale 0, so that it neither gives nor gets rounding noise."""
        divisors = (jnp.where(scale != 0, scale.astype(wide), np.inf) for scale in scales)
        return functools.reduce(operator.truediv, divisors, array.astype(wide))

    codes = lambda: _as_sharded(lambda x: _all_rotated(x, blocks), array)(rest()) / math.prod(blocks)
    scales.append(jnp.abs(array).max(beside(groups[0]), keepdims=True))
    for group in groups[1:]:
        spread = jnp.sqrt(jnp.square(rest()).mean(beside(group), keepdims=True))
        # Without random signs, a rotation would gather the mean of a block's inputs in one large channel.
        signs = np.random.default_rng(0).choice([-1, 1], spread.shape).astype(wide)
        scales.append((signs * spread / (127 if group == groups[-1] else 1)).astype(array.dtype))
    peak = jnp.abs(codes()).max(beside(groups[0]), keepdims=True)
    for axis in groups[0]:  # only a factor that is the same throughout a block can leave the rotation
        peak = _as_sharded(functools.partial(_block_maxima, block=blocks[axis], axis=axis), peak)(peak)
    scales[0] = (scales[0].astype(wide) * peak / 127).astype(array.dtype)
    return RotatedInt8.of(jnp.round(codes()).clip(-127, 127).astype(jnp.int8), scales, blocks)


def _block_maxima(x: Array, block: int, axis: int) -> Array:
    blocks = x.reshape(*x.shape[:axis], x.shape[axis] // block, block, *x.shape[axis + 1 :])
    return jnp.broadcast_to(blocks.max(axis + 1, keepdims=True), blocks.shape).reshape(x.shape)
