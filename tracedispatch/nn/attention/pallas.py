"""Attention in Pallas, one block of queries against one block of keys at a time. No logits are stored.

The forward kernel keeps each row's running maximum and total. The backward kernels make the weights again
from those two: one gathers over the keys for the queries' cotangent, and one over the queries.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tracedispatch.compile.pallas import launch, suits
from tracedispatch.nn.attention.operators import capped, check_attention, default_scale, hides_masked_keys
from tracedispatch.nn.composites import along_last, summed_to

_BLOCK = 128


class Settings(NamedTuple):
    scale: float
    is_causal: bool
    fill: float
    softcap: float | None
    precision: Any
    keys: int
    skips: bool
    """Whether blocks above the diagonal can be left out: each row has a key that is not masked."""
    bias_gradient: bool = True


def settings_for(
    *arrays: Any, scale: float | None, precision: Any, is_causal: bool, fill: float, softcap: float | None
) -> Settings | None:
    """None for a call that the kernels do not take."""
    check_attention(*arrays)
    query, key, value, bias, mask = arrays
    levels = set(precision) if isinstance(precision, tuple) else {precision}
    if not suits(query, key, value, bias) or not all(
        isinstance(each, lax.Precision | str | None) for each in levels
    ):
        return None
    exact = None if levels <= {None, lax.Precision.DEFAULT, "default"} else lax.Precision.HIGHEST
    skips = is_causal and bias is None and mask is None and hides_masked_keys(fill)
    return Settings(default_scale(query, scale), is_causal, fill, softcap, exact, key.shape[-2], skips)


def _matmul(settings: Settings, left: Array, right: Array, axis: int = 0) -> Array:
    """The rows of `left` by that axis of `right`."""
    precision = settings.precision if right.dtype == jnp.float32 else None
    numbers = ((1,), (axis,)), ((), ())
    return lax.dot_general(left.astype(right.dtype), right, numbers, precision, jnp.float32)


def _logits(settings: Settings, blocks: dict[str, Any], row: Any, column: Any) -> tuple[Array, Array, Array]:
    """The logits of one block, the scores before bias and mask, and where nothing is masked."""
    scores = capped(
        _matmul(settings, blocks["q"][...], blocks["k"][...], 1) * settings.scale, settings.softcap
    )
    rows, columns = (
        block * _BLOCK + lax.broadcasted_iota(jnp.int32, scores.shape, axis)
        for axis, block in enumerate((row, column))
    )
    is_key = columns < settings.keys
    allowed = is_key & (rows >= columns) if settings.is_causal else is_key
    if "mask" in blocks:
        allowed &= jnp.broadcast_to(blocks["mask"][...], scores.shape) != 0
    logits = scores + blocks["bias"][...] if "bias" in blocks else scores
    return jnp.where(is_key, jnp.where(allowed, logits, settings.fill), -jnp.inf), scores, allowed


def _finite(peak: Array) -> Array:
    return jnp.where(peak == -jnp.inf, 0.0, peak)


def _forward_step(settings: Settings, blocks: dict[str, Any], row: Any, column: Any) -> None:
    logits, before = _logits(settings, blocks, row, column)[0], blocks["peak"][...]
    peak = jnp.maximum(before, logits.max(1, keepdims=True))
    exponentials, decay = jnp.exp(logits - _finite(peak)), jnp.exp(before - _finite(peak))
    blocks["out"][...] = blocks["out"][...] * decay + _matmul(settings, exponentials, blocks["v"][...])
    blocks["total"][...] = blocks["total"][...] * decay + exponentials.sum(1, keepdims=True)
    blocks["peak"][...] = peak


def _backward_step(settings: Settings, blocks: dict[str, Any], row: Any, column: Any) -> None:
    logits, scores, allowed = _logits(settings, blocks, row, column)
    weights = jnp.exp(logits - _finite(blocks["peak"][...])) / blocks["total"][...]
    dweights = _matmul(settings, blocks["g"][...], blocks["v"][...], 1)
    dlogits = jnp.where(allowed, weights * (dweights - blocks["mean"][...]), 0.0)
    cap = settings.softcap
    dscores = settings.scale * (dlogits if cap is None else dlogits * (1 - scores / cap) * (1 + scores / cap))
    if "dq" in blocks:
        blocks["dq"][...] += _matmul(settings, dscores, blocks["k"][...])
    else:
        blocks["dk"][...] += _matmul(settings, dscores.T, blocks["q"][...])
        blocks["dv"][...] += _matmul(settings, weights.T, blocks["g"][...])
    if "dbias" in blocks:
        blocks["dbias"][...] = dlogits


_BY_KEY = ("k", "v", "dk", "dv")


def _blocked_axes(name: str, shape: Sequence[int]) -> tuple[str | None, str | None]:
    """Along what the last two axes of an array are cut."""
    if name == "dbias":
        return "row", "column"
    if name in ("bias", "mask"):
        return "row" if shape[-2] > 1 else None, "column" if shape[-1] > 1 else None
    return "column" if name in _BY_KEY else "row", None


def _padded(name: str, shape: Sequence[int]) -> tuple[int, ...]:
    cut = zip(shape[-2:], _blocked_axes(name, shape))
    return (*shape[:-2], *(pl.cdiv(size, _BLOCK) * _BLOCK if axis else size for size, axis in cut))


def _over_blocks(
    step: Callable[..., None], settings: Settings, given: dict[str, Any], shapes: dict[str, Any], inner: str
) -> list[Array]:
    """Run `step` on each pair of blocks of each head. The results gather along the `inner` axis."""
    lead = given["q"].shape[:-2]
    arrays = {name: along_last(x, len(lead) + 2) for name, x in given.items() if x is not None}
    order = ("row", "column") if inner == "column" else ("column", "row")
    counts = {"row": pl.cdiv(given["q"].shape[-2], _BLOCK), "column": pl.cdiv(settings.keys, _BLOCK)}

    def spec(name: str, shape: Sequence[int]) -> Any:
        axes = _blocked_axes(name, shape)

        def index(*ids: Any) -> tuple[Any, ...]:
            heads = (head if size > 1 else 0 for head, size in zip(ids, shape[:-2]))
            return (*heads, *(ids[len(lead) + order.index(axis)] if axis else 0 for axis in axes))

        return pl.BlockSpec(
            (*[None] * len(lead), *(_BLOCK if a else n for a, n in zip(axes, shape[-2:]))), index
        )

    def kernel(*refs: Any) -> None:
        blocks = dict(zip((*arrays, *shapes), refs))
        at = {axis: pl.program_id(len(lead) + number) for number, axis in enumerate(order)}

        @pl.when(at[inner] == 0)
        def start() -> None:
            for name in shapes.keys() - {"dbias"}:
                blocks[name][...] = jnp.full(
                    blocks[name].shape, -jnp.inf if name == "peak" else 0, jnp.float32
                )

        pl.when(at["column"] <= at["row"] if settings.skips else True)(lambda: step(settings, blocks, **at))

    def padded(name: str, x: Array) -> Array:
        # A row that is added repeats the last one and has no cotangent, so it adds no NaN of its own.
        widths = [(0, after - before) for before, after in zip(x.shape, _padded(name, x.shape))]
        return jnp.pad(x, widths, "constant" if name in (*_BY_KEY, "g", "mean") else "edge")

    results = launch(
        kernel,
        [padded(name, x) for name, x in arrays.items()],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=(*["parallel"] * (len(lead) + 1), "arbitrary")
        ),
        grid=(*lead, *(counts[axis] for axis in order)),
        in_specs=[spec(name, x.shape) for name, x in arrays.items()],
        out_specs=[spec(name, shape) for name, shape in shapes.items()],
        out_shape=[jax.ShapeDtypeStruct(_padded(name, shape), jnp.float32) for name, shape in shapes.items()],
    )
    return [x[..., : shape[-2], : shape[-1]] for x, shape in zip(results, shapes.values())]


def _named(q: Array, k: Array, v: Array, bias: Array | None, mask: Array | None) -> dict[str, Any]:
    wide = lambda x: None if x is None else x.astype(jnp.float32)
    return {"q": q, "k": k, "v": v, "bias": wide(bias), "mask": wide(mask)}


@functools.partial(jax.jit, static_argnums=0)
def forward(settings: Settings, *arrays: Any) -> tuple[Array, Array, Array]:
    """The result, and each row's largest logit and total."""
    rows, width = arrays[0].shape[:-1], arrays[2].shape[-1]
    shapes = {"out": (*rows, width), "peak": (*rows, 1), "total": (*rows, 1)}
    out, peak, total = _over_blocks(_forward_step, settings, _named(*arrays), shapes, "column")
    return (out / total).astype(arrays[0].dtype), peak, total


@functools.partial(jax.jit, static_argnums=0)
def backward(
    settings: Settings, g: Array, out: Array, peak: Array, total: Array, *arrays: Any
) -> list[Array]:
    """The cotangents of query, key, value and, if there is one, bias."""
    q, k, v, bias, _ = arrays
    mean = (g.astype(jnp.float32) * out).sum(-1, keepdims=True)
    given = _named(*arrays) | {"g": g, "peak": peak, "total": total, "mean": mean}
    by_query = {"dq": q.shape} | (
        {} if bias is None or not settings.bias_gradient else {"dbias": (*q.shape[:-1], settings.keys)}
    )
    by_key = {"dk": (*q.shape[:-2], *k.shape[-2:]), "dv": (*q.shape[:-2], *v.shape[-2:])}
    dq, *dbias = _over_blocks(_backward_step, settings, given, by_query, "column")
    cotangents = (dq, *_over_blocks(_backward_step, settings, given, by_key, "row"), *dbias)
    return [summed_to(each, array.shape).astype(array.dtype) for each, array in zip(cotangents, arrays)]
