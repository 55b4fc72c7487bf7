"""`td.quantize`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tracedispatch._jax import core
from tracedispatch._jax import params as read
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.values import Value, plain
from tracedispatch.display.reports import Column, Report, Table
from tracedispatch.display.units import counted, size
from tracedispatch.weights.finding import Copy, Reporter, Weight, bytes_in, show
from tracedispatch.weights.products import Product, with_weight_last


class Int8(Value):
    """`codes` times a scale along each axis.

    Which axes a matmul sums over is not known beforehand. A scale along one of those goes on the other
    operand, and any other on the result, so the codes are read as they are in every layout.
    """

    def __init__(self, codes: Array, scales: Sequence[Array]) -> None:
        self.codes, self.scales = codes, tuple(scales)

    @property
    def aval(self) -> Any:
        return jax.ShapeDtypeStruct(self.codes.shape, self.scales[0].dtype)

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
        if kind == "slice":
            spans = read.spans(params)
            return self._mapped(
                lambda x: x[
                    *(
                        span if n == whole else slice(None)
                        for span, n, whole in zip(spans, x.shape, self.codes.shape)
                    )
                ]
            )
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
    x, weight, (of_x, summed), batch, _ = product
    if x.dtype != weight.aval.dtype or x.dtype == jnp.float16:  # whose range an unscaled sum may pass
        return NotImplemented
    varies = lambda scale, axes: any(scale.shape[axis] != 1 for axis in axes)
    if any(varies(scale, summed) and varies(scale, product.free) for scale in weight.scales):
        return NotImplemented
    for scale in weight.scales:
        if varies(scale, summed):
            x = x * _laid_along(scale, dict(zip(summed + batch[1], of_x + batch[0])), x.ndim)
    y = op(x, weight.codes.astype(x.dtype), **product.params_for(summed))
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
def _quantized(array: Array, stacked: int) -> Int8:
    """Scale each axis in turn by the largest magnitudes that remain after the axes before it.

    The last axis goes first, since it has the outliers. The other order has 5 times the error on distilgpt2.
    """
    rest, scales = array.astype(jnp.promote_types(array.dtype, jnp.float32)), []
    axes = range(stacked, array.ndim)[::-1]
    for axis in axes:
        peak = jnp.abs(rest).max([other for other in axes if other != axis], keepdims=True)
        scale = (peak / (127 if axis == axes[-1] else 1)).astype(array.dtype)
        scales.append(scale := jnp.where(scale > 0, scale, 1))
        rest /= scale.astype(rest.dtype)
    return Int8(jnp.round(rest).clip(-127, 127).astype(jnp.int8), scales)


def _why_not(weight: Weight) -> str | None:
    if isinstance(value := weight.value, Value):
        return f"already a {type(value).__name__}"
    if reason := weight.why_no_matrix:
        return reason
    sizes = weight.shape[weight.stacked :]
    if math.prod(sizes) + sum(sizes) * value.dtype.itemsize >= math.prod(sizes) * value.dtype.itemsize:
        return "too small to gain"
    has_values = type(value) is core.ConcreteArray or core.is_numpy(value)
    return "not finite" if has_values and core.is_evaluating() and not jnp.isfinite(value).all() else None


def quantize(
    model: Any, /, *, modules: str | Sequence[str] | None = None, report: Reporter | None = show
) -> Any:
    """Return a copy of a model or of a pytree of weights, with its matrices stored in int8.

    Call the copy under `td.jit` or `td.with_values`. If no weight would change, this raises a `ValueError`.

    Args:
        modules: Globs of the paths of the modules or weights to quantize. By default, all matrices are.
        report: A function that gets the table of changed and skipped weights. The default prints the table,
            and None prints nothing.
    """
    copy, made, changed, skipped = Copy(model), {}, [], []
    chosen = copy.chosen(modules)
    for weight in copy.weights:
        value = weight.value
        if reason := _why_not(weight) if weight.path in chosen else "not chosen":
            skipped.append((weight.path, str([*weight.shape]), bytes_in(value), reason))
            continue
        if is_new := id(value) not in made:  # a tied weight stays one
            convert = functools.partial(_quantized, stacked=weight.stacked)
            made[id(value)] = (
                jax.eval_shape(convert, value) if type(value) is jax.ShapeDtypeStruct else convert(value)
            )
        copy.put(weight.path, made[id(value)])
        changed.append(
            (weight.path, str([*weight.shape]), is_new * bytes_in(value), is_new * bytes_in(made[id(value)]))
        )
    if not changed:
        reasons = ", ".join(dict.fromkeys(row[-1] for row in skipped))
        raise ValueError(
            f"td.quantize would change nothing: each weight of this {type(model).__name__} is {reasons}."
            if skipped
            else f"td.quantize found no weights in this {type(model).__name__}. Pass its parameters."
        )
    if report is not None:
        report(_report(changed, sorted(skipped, key=lambda row: -row[2])))
    return copy.model


def _report(changed: Sequence[Any], skipped: Sequence[Any]) -> Report:
    before, after = (sum(row[at] for row in changed) + sum(row[2] for row in skipped) for at in (2, 3))
    names = [Column("weight"), Column("shape")]
    return Report(
        [
            f"{counted(len(changed), 'weight')} in int8, {len(skipped):,} skipped: "
            f"{size(before)} to {size(after)}.",
            Table("Changed", [*names, Column("before", size, True), Column("after", size)], changed, 6),
            *[Table("Skipped", [*names, Column("bytes", size), Column("because")], skipped, 4)]
            * bool(skipped),
        ]
    )
