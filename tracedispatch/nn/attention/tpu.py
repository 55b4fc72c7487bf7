"""Flash attention on TPUs: JAX's splash attention, and our Pallas kernel for other masks and for biases."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch._jax import flash_kernels
from tracedispatch.dispatch.keys import Key
from tracedispatch.nn.attention import fused
from tracedispatch.nn.attention.trials import flash_kernel
from tracedispatch.nn.composites import is_plain_precision
from tracedispatch.rewrite.masks import Window

_BLOCKS = (512, 256, 128)
"""MaxText's default is the first. Each is a multiple of a TPU's 128 lanes."""
_PADDING_ID = -2


def _block(size: int) -> int:
    """The largest block to which `size` is padded by no more than an eighth."""
    return next((block for block in _BLOCKS if -size % block <= size // 8), _BLOCKS[-1])


def _splash_kernel(heads: int, shape: tuple[int, int], blocks: Any, window: Window, **options: Any) -> Any:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Pallas is slow to import

    mask = splash.FullMask(shape) if window == Window() else splash.LocalMask(shape, window, 0)
    rows, columns = blocks
    sizes = splash.BlockSizes(rows, columns, columns, rows, columns, columns, rows, columns)
    return splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads), block_sizes=sizes, save_residuals=True, **options
    )


def _splash(call: fused.Call, ids: Sequence[Array], saved: fused.Saved | None) -> Sequence[Array]:
    from jax.experimental.pallas.ops.tpu.splash_attention import SegmentIds

    from tracedispatch.compile.pallas import on_tpu

    keys = call.keys
    blocks = _block(keys.rows), _block(keys.columns)
    rows, columns = shape = keys.rows + -keys.rows % blocks[0], keys.columns + -keys.columns % blocks[1]
    if not ids and columns > keys.columns and (keys.guess.after != 0 or keys.rows > keys.columns):
        ids = [jnp.zeros((keys.batch, size), np.int32) for size in (keys.rows, keys.columns)]
    ids = [fused.padded(each, 1, size, _PADDING_ID) for each, size in zip(ids, shape)]
    by_head = lambda x, size: fused.padded(lax.collapse(x, 1, 3), 2, size)
    scaled = lambda x: (x.astype(np.float32) * call.scale).astype(x.dtype)  # splash has no scale of its own
    arrays = [by_head(scaled(call.query), rows), by_head(call.key, columns), by_head(call.value, columns)]
    arrays += [by_head(each, rows) for each in saved or ()]

    def one_sequence(interpret: bool, *given: Array) -> Sequence[Array]:
        query, key, value, *rest = given[len(ids) :]
        options = {"attn_logits_soft_cap": call.softcap, "interpret": interpret}
        kernel = _splash_kernel(len(query), shape, blocks, keys.guess, **options)
        segments = SegmentIds(*given[:2]) if ids else None
        if rest:
            return flash_kernels.splash_backward(
                kernel, query, key, value, segments, (*rest[:2], rest[2][..., 0])
            )
        out, (log_sum_exp,) = kernel(query, key, value, segments)
        return out, log_sum_exp[..., None]

    results = on_tpu(lambda interpret: jax.vmap(functools.partial(one_sequence, interpret)), [*ids, *arrays])
    likes = call[:3] if saved else (call.query, call.query)
    first, *others = (
        x[:, :, : like.shape[-2]].reshape(*like.shape[:-1], -1) for x, like in zip(results, likes)
    )
    return [scaled(first) if saved else first, *others]


def _dense(call: fused.Call, saved: fused.Saved | None) -> Sequence[Array]:
    from tracedispatch.nn.attention import pallas

    keys, is_causal = call.keys, call.keys.window.after == 0
    mask = (
        None if keys.is_window and keys.window in ((None, None), (None, 0)) else keys.visible | keys.is_blind
    )
    arrays = *call[:3], keys.bias, mask
    precision = lax.Precision.HIGHEST if _is_precise(call.precision) else None
    skips = is_causal and not call.bias_gradient  # a skipped block of that gradient would stay unwritten
    settings = pallas.Settings(
        call.scale, is_causal, -np.inf, call.softcap, precision, keys.columns, skips, call.bias_gradient
    )
    if saved is None:
        out, peak, total = pallas.forward(settings, *arrays)
        return out, peak + jnp.log(total)
    return pallas.backward(settings, *saved, jnp.ones_like(saved.log_sum_exp), *arrays)  # type: ignore[no-any-return]


def _is_precise(precision: Any) -> bool:
    levels = set(precision) if isinstance(precision, tuple) else {precision}
    return not levels <= {None, lax.Precision.DEFAULT, "default"}


@flash_kernel(Key.TPU)
def pallas_attention(call: fused.Call, saved: fused.Saved | None) -> list[fused.Variant]:
    return (
        [fused.Variant(True, functools.partial(_dense, call))] if is_plain_precision(call.precision) else []
    )


@flash_kernel(Key.TPU)  # registered last, so it is tried first
def splash_attention(call: fused.Call, saved: fused.Saved | None) -> list[fused.Variant]:
    """A window alone, or with segment ids. A mask that turns out to be neither goes to our own kernel."""
    is_precise = call.query.dtype == np.float32 and _is_precise(call.precision)
    if (
        is_precise
        or call.bias_gradient
        or not (call.keys.is_alike_for_heads and is_plain_precision(call.precision))
    ):
        return []
    if call.keys.is_window:
        return [fused.Variant(True, functools.partial(_splash, call, ()))]
    applies, *ids = call.keys.segments()
    return [fused.Variant(applies, functools.partial(_splash, call, ids)), *pallas_attention(call, saved)]
