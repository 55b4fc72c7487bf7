"""Rotary position embedding, by halves as in Llama and interleaved as in GPT-J."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tracedispatch.autodiff.formulas import pull_back, typed_as
from tracedispatch.autodiff.table import DEFAULT, shipped
from tracedispatch.dispatch.operator import Operator
from tracedispatch.nn.composites import (
    along_last,
    composite,
    normal,
    refusal,
    samples,
)
from tracedispatch.rewrite.patterns import Pattern
from tracedispatch.rewrite.search import patterns


def _halves(x: Array) -> tuple[Array, Array]:
    return x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]


def _strided(x: Array) -> tuple[Array, Array]:
    return x[..., ::2], x[..., 1::2]


def _paired(x: Array) -> tuple[Array, Array]:
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    return pairs[..., 0], pairs[..., 1]


def _joined(first: Array, second: Array, interleaved: bool) -> Array:
    if not interleaved:
        return jnp.concatenate([first, second], -1)
    return jnp.stack([first, second], -1).reshape(*first.shape[:-1], 2 * first.shape[-1])


def _by_pairs(split: Callable[[Array], tuple[Array, Array]], x: Array, cos: Array, sin: Array) -> Array:
    first, second = split(x)
    return _joined(first * cos - second * sin, second * cos + first * sin, split is not _halves)


def _by_features(split: Callable[[Array], tuple[Array, Array]], x: Array, cos: Array, sin: Array) -> Array:
    first, second = split(x)
    return x * cos + _joined(-second, first, split is not _halves) * sin


def _fits(x: Any, cos: Any, sin: Any, parts: int) -> bool:
    """Whether the tables have a column for every `parts` features, and broadcast along the other axes."""
    if not (x.ndim and x.shape[-1] % 2 == 0 and 0 < cos.ndim <= x.ndim and cos.shape == sin.shape):
        return False
    leading = zip(cos.shape[-2::-1], x.shape[-2::-1])
    is_real = all(jnp.issubdtype(each.dtype, jnp.floating) for each in (x, cos, sin))
    return is_real and parts * cos.shape[-1] == x.shape[-1] and all(n in (1, m) for n, m in leading)


@composite(
    "rotary_embedding(Tensor x, Tensor cos, Tensor sin, *, bool interleaved=False)",
    autocast="parts",
    flops=lambda ins, outs, params: 3 * outs[0].size,
)
def rotary_embedding(x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Array:
    """Rotates pairs of features: i with i + D / 2, or 2i with 2i + 1 if they are `interleaved`.

    The tables have a column for each pair, or for each feature.
    """
    for parts, rotated in ((1, _by_features), (2, _by_pairs)):
        if _fits(x, cos, sin, parts):
            cos, sin = along_last(cos, x.ndim), along_last(sin, x.ndim)
            with jax.numpy_dtype_promotion("standard"):
                return rotated(_strided if interleaved else _halves, x, cos, sin)
    takes = "a real array [..., D] with D even, and two tables that broadcast to [..., D] or [..., D / 2]"
    raise refusal("rotary_embedding", takes, x, cos, sin)


@patterns()
def _as_written() -> Iterator[Pattern]:
    for split, (parts, rotated) in itertools.product(
        (_halves, _strided, _paired), ((1, _by_features), (2, _by_pairs))
    ):
        yield Pattern(
            rotary_embedding,
            partial(rotated, split),
            {"concatenate"} if split is _halves else {"stack"},
            [(3, 8), (3, 8 // parts), (3, 8 // parts)],
            call=partial(rotary_embedding, interleaved=split is not _halves),
            when=partial(_fits, parts=parts),
        )


@shipped(DEFAULT).formula(rotary_embedding)
def rotate_back(x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Any:
    """The transpose of a rotation is a rotation, so it needs only the tables, and one kernel serves both."""
    rotate = partial(rotary_embedding, interleaved=interleaved)

    def backward(g: Array) -> tuple[Array, ...]:
        swapped = sin
        if sin.shape[-1] == x.shape[-1]:  # each feature's column goes to its partner
            swapped = _joined(*(_strided if interleaved else _halves)(sin)[::-1], interleaved)
        return typed_as(x, rotate(g, cos, -swapped)), *pull_back(partial(rotate, x), (cos, sin), g)

    return rotate(x, cos, sin), backward


@samples(rotary_embedding)
def _samples(op: Operator) -> Iterator[Any]:
    for columns, interleaved in itertools.product((4, 8), (False, True)):
        angles = normal(5, 1, columns)
        yield partial(op, normal(2, 5, 3, 8), jnp.cos(angles), jnp.sin(angles), interleaved=interleaved)
