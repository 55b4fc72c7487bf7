"""Flash attention on NVIDIA GPUs, by cuDNN."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tracedispatch._jax import flash_kernels
from tracedispatch.dispatch.keys import Key
from tracedispatch.nn.attention import fused
from tracedispatch.nn.attention.operators import capped
from tracedispatch.nn.attention.trials import flash_kernel
from tracedispatch.nn.composites import is_plain_precision
from tracedispatch.rewrite.masks import Window

_FILLS = {"bfloat16": -(2.0**41), "float16": -(2.0**15)}
"""cuDNN goes wrong on the difference of two numbers near the dtype's minimum, so JAX uses these."""
_LEAST_LOG_SUM_EXP = -80.0
"""Below -88.7, cuDNN's masked backward pass is reported to give NaN at some lengths."""


def _has_window(window: Window, keys: fused.Visibility) -> bool:
    """cuDNN has causal masks, with or without a window. We use them only for square logits."""
    return window == Window() or (window.after == 0 and keys.rows == keys.columns)


def _cudnn(call: fused.Call, window: Window, saved: fused.Saved | None, **options: Any) -> Sequence[Array]:
    """With a bias the lengths must be even, so a hidden key and an unused query may be added."""
    rows, columns = sizes = call.keys.rows, call.keys.columns
    if (bias := options.pop("bias", None)) is not None:
        sizes = rows + rows % 2, columns + columns % 2
        bias = fused.padded(fused.padded(bias(), -1, sizes[1], _FILLS[call.query.dtype.name]), -2, sizes[0])
    by_position = lambda x, size: fused.padded(jnp.moveaxis(lax.collapse(x, 1, 3), 1, 2), 1, size)
    by_head = lambda x, like: jnp.moveaxis(x[:, : like.shape[-2]], 1, 2).reshape(like.shape)
    given = saved and (
        *(by_position(each, sizes[0]) for each in saved[:2]),
        fused.padded(lax.collapse(saved.log_sum_exp, 1, 3)[..., 0], 2, sizes[0]),
    )
    results = flash_kernels.cudnn(
        by_position(call.query, sizes[0]),
        by_position(call.key, sizes[1]),
        by_position(call.value, sizes[1]),
        given,
        scale=call.scale,
        is_causal=window.after == 0,
        window=None if window.before is None else window.before + 1,
        bias=bias,
        score_mod=None if call.softcap is None else _soft_cap(call.softcap),
        **options,
    )
    if saved is not None:
        return [*map(by_head, results, call[:3])]
    return [by_head(results[0], call.query), results[1][..., :rows].reshape(*call.query.shape[:-1], 1)]


@functools.cache
def _soft_cap(cap: float) -> Any:
    def soft_cap(logits: Array, bias: Array) -> Array:
        return capped(logits, cap) + bias

    return soft_cap


def _dense_bias(call: fused.Call, dtype: Any) -> Array:
    """The whole mask as a bias [batch or 1, heads or 1, T, S]. A query that sees no key gets zeros."""
    keys, fill = call.keys, _FILLS[call.query.dtype.name]
    bias = jnp.where(keys.is_blind, 0, jnp.where(keys.visible, keys.added, fill)).astype(dtype)
    heads = (1, 1) if keys.is_alike_for_heads else call.query.shape[1:3]
    return lax.collapse(jnp.broadcast_to(bias, (len(bias), *heads, keys.rows, keys.columns)), 1, 3)


def _suits_cudnn(call: fused.Call) -> bool:
    depth, bias = call.query.shape[-1], call.keys.bias
    # A wider bias is taken only as a mask, and one that differs between heads is no mask.
    takes_bias = bias is None or bias.dtype == call.query.dtype or call.keys.is_alike_for_heads
    return (
        (depth == call.value.shape[-1] and depth % 8 == 0 and depth <= 256)
        and (takes_bias and not call.bias_gradient)
        and (call.softcap is None or flash_kernels.cudnn_has_score_mod())
        and is_plain_precision(call.precision)
    )


@flash_kernel(Key.GPU)
def cudnn_attention(call: fused.Call, saved: fused.Saved | None) -> list[fused.Variant]:
    """A window alone, then a window with the length of each sequence, then a dense bias."""
    if not _suits_cudnn(call):
        return []
    keys, found = call.keys, []
    is_safe = True if saved is None else (keys.is_blind | (saved.log_sum_exp > _LEAST_LOG_SUM_EXP)).all()

    def add(applies: Any, window: Window, **options: Any) -> None:
        found.append(fused.Variant(applies & is_safe, functools.partial(_cudnn, call, window, **options)))

    if call.softcap is not None:
        add(True, Window(), bias=functools.partial(_dense_bias, call, jnp.float32))
        return found
    if keys.is_window and _has_window(keys.window, keys):
        add(True, keys.window)
        return found
    if not keys.is_window and keys.is_alike_for_heads and _has_window(keys.guess, keys):
        applies, lengths = keys.lengths()
        add(applies, keys.guess, lengths=lengths)
    info = jnp.finfo(call.query.dtype)
    is_kept: Any = True
    if keys.bias is not None and keys.bias.dtype != info.dtype:
        rounded = lax.reduce_precision(keys.added, info.nexp, info.nmant)
        is_kept = ((rounded == keys.added) | ~keys.visible).all()
    skipping = (Window(None, 0 if each.after == 0 else None) for each in (keys.guess, keys.window))
    for window in dict.fromkeys(each if _has_window(each, keys) else Window() for each in skipping):
        add(
            is_kept & keys.stays_inside(window), window, bias=functools.partial(_dense_bias, call, info.dtype)
        )
    return found
