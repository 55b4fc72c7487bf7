"""Registering a flash kernel, and making up the arrays on which it is checked and timed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tracedispatch._jax.core import Aval
from tracedispatch.compile.tuning import check_on_device
from tracedispatch.dispatch.defined import decomposition
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.library import Library
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.traits import declare
from tracedispatch.nn.attention import fused
from tracedispatch.nn.attention.flash import DTYPES, flash_attention, flash_attention_backward
from tracedispatch.nn.attention.operators import default_scale
from tracedispatch.nn.composites import present
from tracedispatch.rewrite.masks import HIDING, Window

library = Library("nn")

_MOST_LOGITS = 2**22
"""Of one head in a check."""
_SPREAD = 3.0
"""The logits' standard deviation. With a few large weights in each row, one wrong key changes the result."""


def flash_kernel(backend: Key) -> Callable[[fused.Variants], fused.Variants]:
    """Decorator that registers kernels for both passes. `variants` declines a call by returning none."""

    def register(variants: fused.Variants) -> fused.Variants:
        for op, suffix in ((flash_attention, ""), (flash_attention_backward, "_backward")):
            library.impl(op, backend, differentiable=False)(_kernel(variants, op, backend, suffix))
        return variants

    return register


def _kernel(variants: fused.Variants, op: Operator, backend: Key, suffix: str) -> Callable[..., Any]:
    def kernel(*arrays: Any, **settings: Any) -> Any:
        run = functools.partial(fused.run, variants, settings)
        is_sized = all(isinstance(size, int) and size > 0 for x in present(*arrays) for size in x.shape)
        is_usual = settings["fill"] <= HIDING or (
            arrays[-1] is None and not any(_reaches(settings["window"]))
        )
        if not (
            is_sized and is_usual and arrays[-5].dtype in DTYPES[backend] and jax.eval_shape(run, *arrays)
        ):
            return NotImplemented
        check_on_device(kernel, backend, op, arrays, settings)
        return run(*arrays)

    kernel.__name__ = kernel.__qualname__ = variants.__name__ + suffix
    return kernel


def _reaches(window: Any) -> list[bool]:
    return [reach is not None for reach in window or ()]


def _shrunk(types: Sequence[Any]) -> list[Any]:
    """Fewer sequences and heads. Lengths change by multiples of 128, since faults depend on the remainder."""
    query, key = types[-5:-3]
    sizes = rows, columns = query.shape[-2], key.shape[-2]
    while sizes[0] * sizes[1] > _MOST_LOGITS:
        sizes = tuple(n - n // 256 * 128 if n == max(sizes) else n for n in sizes)  # type: ignore[assignment]

    def shrunk(at: int, like: Any) -> Any:
        shape = [min(size, 2) for size in like.shape[:-2]] + list(like.shape[-2:])
        is_key, is_pattern = at in (-4, -3), at >= -2
        if like.ndim > 1 and like.shape[-2] == (columns if is_key else rows):
            shape[-2] = sizes[is_key]
        if is_pattern and like.shape[-1:] == (columns,):
            shape[-1] = sizes[1]
        return jax.ShapeDtypeStruct(tuple(shape), like.dtype)

    return [like and shrunk(at, like) for at, like in enumerate(types, -len(types))]


def _masks(rows: int, columns: int, window: Window, random: np.random.Generator) -> Iterator[np.ndarray]:
    """The window alone, with padding that leaves some queries no key, packed, and with random holes."""
    row, column = np.ogrid[:rows, :columns]
    inside = np.broadcast_to(window.holds(row, column), (rows, columns))
    yield inside
    yield inside & (column < columns * 3 // 4) & (row < rows - rows // 8)
    yield inside & (row * 3 // rows == column * 3 // columns)
    yield inside & ((random.random((rows, columns)) < 0.7) | (row == column))


def _trial_inputs(op: Operator, avals: Sequence[Aval], packed: Params, is_check: bool) -> Iterator[list[Any]]:
    types, settings = op.unpack(avals, packed)
    *saved, query, key, value, bias, mask = _shrunk(types) if is_check else types
    random = np.random.default_rng(0)
    normal = lambda like, spread=1.0: jnp.asarray(
        random.standard_normal(like.shape, np.float32) * spread, like.dtype
    )
    spread = _SPREAD / (abs(default_scale(query, settings["scale"])) * query.shape[-1] ** 0.5 or 1.0)
    arrays = [normal(query, spread), normal(key), normal(value)]
    window = Window(*settings["expected_window"] or ()) & Window(
        None, 0 if settings["may_be_causal"] else None
    )
    forward = jax.jit(
        functools.partial(_forward, {k: v for k, v in settings.items() if k != "bias_gradient"})
    )
    for visible in _masks(query.shape[-2], key.shape[-2], window, random):
        fitted = functools.partial(_fitted, visible)
        extras: list[Any] = [None, mask and jnp.asarray(fitted(mask))]
        if bias is not None:
            is_learnt = settings.get("bias_gradient") or max(bias.shape[1:-2], default=1) > 1
            extras[0] = jnp.where(fitted(bias), normal(bias) if is_learnt else 0, jnp.finfo(bias.dtype).min)
            extras[0] = extras[0].astype(bias.dtype)
        given = [normal(saved[0])] if saved else []
        if saved and is_check:
            given += forward(*arrays, *extras)
        elif saved:  # the time does not depend on them, and the decomposition may have no room
            given += [normal(saved[1]), jnp.full(saved[2].shape, 10 * _SPREAD, saved[2].dtype)]
        yield [*present(*given, *arrays, *extras)]
        if bias is None and mask is None:
            return


def _fitted(visible: np.ndarray, like: Any) -> np.ndarray:
    """A mask [T, S] in the shape of `like`, which may not vary along the queries or the keys."""
    same = tuple(axis for axis in (-2, -1) if like.ndim < -axis or like.shape[axis] == 1)
    return np.broadcast_to(visible.any(same, keepdims=True).reshape(like.shape[-2:]), like.shape)


def _forward(settings: Params, *arrays: Any) -> Any:
    return decomposition(flash_attention, flash_attention.pack(arrays, settings)[1])(*present(*arrays))  # type: ignore[misc]


for _op in (flash_attention, flash_attention_backward):
    declare(_op.name, trial_inputs=functools.partial(_trial_inputs, _op))
