"""Reductions, scans and sorts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tracedispatch.pytorch.aten.pointwise import abs_, with_slope
from tracedispatch.pytorch.aten.promotion import cast, float_type, is_float, long, widen
from tracedispatch.pytorch.aten.registry import aten

Dims = int | Sequence[int] | None


def axes_of(x: Array, dims: Dims) -> tuple[int, ...]:
    """No dims stand for all. A tensor without axes accepts 0 and -1."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return tuple(dim % x.ndim for dim in listed) if x.ndim else ()


def along_one_axis(fn: Callable[..., Any]) -> Callable[..., Any]:
    """For `fn(x, dim, ...)`, which then gets a `dim` from 0 on, and a vector in place of a scalar."""

    @functools.wraps(fn)
    def decomposition(x: Array, dim: int, *rest: Any) -> Any:
        if x.ndim:
            return fn(x, dim % x.ndim, *rest)
        return jax.tree.map(lambda result: result.reshape(()), fn(x[None], 0, *rest))

    return decomposition


def _accumulated(x: Array, dtype: Any) -> Array:
    return cast(x, dtype or (x.dtype if is_float(x) else long()))


@aten("sum.dim_IntList")
def sum_(x: Array, dims: Dims, keepdim: bool, dtype: Any) -> Array:
    x = _accumulated(x, dtype)
    return cast(jnp.sum(x, axes_of(x, dims), keepdims=keepdim), x.dtype)


@aten("prod.dim_int")
def prod(x: Array, dims: Dims, keepdim: bool, dtype: Any) -> Array:
    x = _accumulated(x, dtype)
    return cast(jnp.prod(x, axes_of(x, dims), keepdims=keepdim), x.dtype)


@aten("mean.dim")
def mean(x: Array, dims: Dims, keepdim: bool, dtype: Any) -> Array:
    return jnp.mean(cast(x, dtype or x.dtype), axes_of(x, dims), keepdims=keepdim)


for _name, _fn in (("sum", sum_), ("prod", prod), ("mean", mean)):
    aten(_name)(lambda x, dtype, fn=_fn: fn(x, None, False, dtype))
aten("amax max")(lambda x, dims=None, keepdim=False: jnp.max(x, axes_of(x, dims), keepdims=keepdim))
aten("amin min")(lambda x, dims=None, keepdim=False: jnp.min(x, axes_of(x, dims), keepdims=keepdim))


def _logical(reduce: Callable[..., Array], x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    axes = () if isinstance(dims, Sequence) and not dims else axes_of(x, dims)
    return cast(reduce(cast(x, bool), axes, keepdims=keepdim), x.dtype if x.dtype == jnp.uint8 else bool)


aten("any any.dim any.dims")(functools.partial(_logical, jnp.any))
aten("all all.dim all.dims")(functools.partial(_logical, jnp.all))


def _position(find: Callable[..., Array], x: Array, dim: int | None, keepdim: bool) -> Array:
    return cast(find(x, dim if x.ndim else None, keepdims=keepdim), long())


def _extreme(find: Callable[..., Array], x: Array, dim: int, keepdim: bool) -> list[Array]:
    """Of equal elements, the first gets the whole gradient."""
    at = _position(find, x, dim, True)
    found = [jnp.take_along_axis(x, at, dim), at]
    return found if keepdim else [each.squeeze(dim) for each in found]


for _name, _find in (("max", jnp.argmax), ("min", jnp.argmin)):
    aten(f"arg{_name}")(functools.partial(_position, _find))
    aten(f"{_name}.dim")(along_one_axis(functools.partial(_extreme, _find)))


@aten("var.correction")
def var(x: Array, dims: Dims, correction: Any, keepdim: bool) -> Array:
    axes, values = axes_of(x, dims), widen(x)
    centred = values - values.mean(axes, keepdims=True)
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    total = (centred * centred.conj()).real.sum(axes, keepdims=keepdim)
    return cast(total / jnp.maximum(count, 0), x.real.dtype)


aten("var.dim")(lambda x, dims, unbiased, keepdim: var(x, dims, int(unbiased), keepdim))
_root = with_slope(lax.sqrt, lambda x: jnp.where(x == 0, 0, 0.5 * lax.rsqrt(jnp.where(x == 0, 1, x))))


@aten("std.correction")
def std(x: Array, dims: Dims, correction: Any, keepdim: bool) -> Array:
    return cast(_root(var(widen(x), dims, correction, keepdim)), x.real.dtype)


aten("var_mean.correction")(lambda x, dims, *rest: [var(x, dims, *rest), mean(x, dims, rest[1], None)])
aten("std_mean.correction")(lambda x, dims, *rest: [std(x, dims, *rest), mean(x, dims, rest[1], None)])


@aten("linalg_vector_norm")
def vector_norm(x: Array, order: Any, dims: Dims, keepdim: bool = False, dtype: Any = None) -> Array:
    """Its gradient is 0 where the norm or an element is."""
    x = cast(x, dtype or x.dtype)
    axes, values = axes_of(x, dims), widen(x)
    total = lambda terms: terms.sum(axes, keepdims=keepdim)
    if order == 2:
        norm = _root(total((values * values.conj()).real))
    elif order in (0, 1):
        norm = total(abs_(values) if order else values != 0)
    elif math.isinf(order):
        reduce, start = (jnp.max, 0) if order > 0 else (jnp.min, jnp.inf)
        norm = reduce(abs_(values), axes, keepdims=keepdim, initial=start)
    else:
        norm = _flat_at_zero(total(_flat_at_zero(abs_(values), order)), 1 / order)
    return cast(norm, x.real.dtype)


def _flat_at_zero(x: Array, exponent: float) -> Array:
    return jnp.where(x == 0, 0 if exponent > 0 else jnp.inf, jnp.where(x == 0, 1, x) ** exponent)


@aten("_cdist_forward")
def cdist(x: Array, y: Array, p: float, compute_mode: Any = None) -> Array:
    return vector_norm(x[..., :, None, :] - y[..., None, :, :], p, -1)


@aten("_pdist_forward")
def pdist(x: Array, p: float) -> Array:
    first, second = jnp.triu_indices(x.shape[0], 1)
    return vector_norm(x[first] - x[second], p, -1)


@aten("logsumexp")
def logsumexp(x: Array, dims: Dims, keepdim: bool) -> Array:
    x = cast(x, float_type(x))
    return cast(jax.nn.logsumexp(widen(x), axes_of(x, dims), keepdims=keepdim), x.dtype)


def _cumulative(scan: Callable[..., Array], x: Array, dim: int, dtype: Any = None) -> Array:
    x = _accumulated(x, dtype)
    return cast(scan(widen(x), dim), x.dtype)


for _name, _scan in (("cumsum", jnp.cumsum), ("cumprod", jnp.cumprod), ("logcumsumexp", lax.cumlogsumexp)):
    aten(_name)(along_one_axis(functools.partial(_cumulative, _scan)))


def _running(scan: Callable[..., Array], x: Array, dim: int) -> list[Array]:
    """Of equal elements, the last one counts."""
    values = lax.stop_gradient(cast(x, jnp.uint8) if x.dtype == jnp.bool_ else x)
    is_best = (values == scan(values, dim)) | jnp.isnan(values)
    at = lax.cummax(jnp.where(is_best, lax.broadcasted_iota(long(), x.shape, dim), 0), dim)
    return [jnp.take_along_axis(x, at, dim), at]


aten("cummax")(along_one_axis(functools.partial(_running, lax.cummax)))
aten("cummin")(along_one_axis(functools.partial(_running, lax.cummin)))


@aten("sort")
@along_one_axis
def sort(x: Array, dim: int, descending: bool) -> list[Array]:
    at = cast(jnp.argsort(lax.stop_gradient(x), dim, stable=True, descending=descending), long())
    return [jnp.take_along_axis(x, at, dim), at]


aten("sort.stable")(lambda x, stable, dim, descending: sort(x, dim, descending))


def _ranked(x: Array, dim: int, rank: Any, keepdim: bool) -> list[Array]:
    order = sort(x, dim, False)[1]
    at = jnp.take_along_axis(order, jnp.broadcast_to(rank, (*x.shape[:dim], 1, *x.shape[dim + 1 :])), dim)
    return [each if keepdim else each.squeeze(dim) for each in (jnp.take_along_axis(x, at, dim), at)]


aten("kthvalue")(lambda x, k, dim, keepdim: along_one_axis(_ranked)(x, dim, k - 1, keepdim))


@aten("median.dim")
@along_one_axis
def median(x: Array, dim: int, keepdim: bool) -> list[Array]:
    """The lower of two middle elements, or the first NaN. NaNs are sorted to the end."""
    nans = jnp.isnan(x).sum(dim, keepdims=True)
    return _ranked(x, dim, jnp.where(nans > 0, x.shape[dim] - nans, (x.shape[dim] - 1) // 2), keepdim)


@aten("median")
def median_of_all(x: Array) -> Array:
    """Equal elements share the gradient."""
    value = lax.stop_gradient(median(x.ravel(), 0, False)[0])
    return jnp.where((x == value) | jnp.isnan(x), x, -jnp.inf).max() if is_float(x) else value


@aten("topk")
def topk(x: Array, k: int, dim: int, largest: bool, is_sorted: bool) -> list[Array]:
    if not x.ndim:
        return [x, jnp.zeros((), long())]
    if not (largest and is_float(x)):
        return [lax.slice_in_dim(each, 0, k, axis=dim % x.ndim) for each in sort(x, dim, largest)]
    keys = jnp.moveaxis(lax.stop_gradient(x), dim, -1)
    keys = jnp.where(jnp.isnan(keys), jnp.nan, keys)  # XLA ranks a NaN by its sign
    at = jnp.moveaxis(cast(lax.top_k(keys, k)[1], long()), -1, dim)
    return [jnp.take_along_axis(x, at, dim), at]


@aten("searchsorted.Tensor searchsorted.Scalar")
def searchsorted(edges: Array, x: Any, out_int32: bool, right: bool, side: Any, sorter: Any) -> Array:
    edges = edges if sorter is None else jnp.take_along_axis(edges, sorter, -1)
    search: Any = functools.partial(jnp.searchsorted, side="right" if right or side == "right" else "left")
    for _ in range(edges.ndim - 1):
        search = jax.vmap(search)
    return cast(search(edges, x), jnp.int32 if out_int32 else long())


aten("bucketize.Tensor")(lambda x, edges, narrow, right: searchsorted(edges, x, narrow, right, None, None))


@aten("histc")
def histc(x: Array, bins: int, low: Any, high: Any) -> Array:
    values = lax.stop_gradient(cast(x, jnp.promote_types(x.dtype, jnp.float32)).ravel())
    if low == high and x.size:
        low, high = values.min(), values.max()
    low, high = jnp.where(low == high, low - 1, low), jnp.where(low == high, high + 1, high)
    at = jnp.minimum(cast((values - low) * bins / (high - low), long()), bins - 1)
    counts = jnp.zeros(bins, long()).at[at].add((values >= low) & (values <= high), mode="drop")
    return cast(counts, x.dtype)
