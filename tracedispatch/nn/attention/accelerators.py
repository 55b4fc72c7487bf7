"""Attention on accelerators: Pallas on a TPU, and cuDNN on a GPU.

Neither has been measured, so each takes a call only where `tune=True` has found it right and quicker.
They have no forward mode, so they are opaque.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tracedispatch._jax import core
from tracedispatch.dispatch.kernel_selection import is_worthwhile
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.library import Library
from tracedispatch.dispatch.operator import Params
from tracedispatch.nn.attention.operators import (
    attention,
    attention_backward,
    default_scale,
    hides_masked_keys,
)
from tracedispatch.nn.composites import along_last

library = Library("nn")


def _flash_settings(arrays: Any, params: Params) -> tuple[Any, Any]:
    if not is_worthwhile(False):
        return None, None
    from tracedispatch.nn.attention import pallas as flash_attention  # Pallas is slow to import

    return flash_attention, flash_attention.settings_for(*arrays, **params)


@library.impl(attention, Key.TPU, differentiable=False)
def pallas_attention(*arrays: Any, **params: Any) -> Any:
    flash, settings = _flash_settings(arrays, params)
    if settings is None:
        return NotImplemented
    return flash.forward(settings, *arrays)[0]


@library.impl(attention_backward, Key.TPU, differentiable=False)
def pallas_attention_backward(*arrays: Any, **params: Any) -> Any:
    flash, settings = _flash_settings(arrays[1:], params)
    if settings is None:
        return NotImplemented
    return flash.backward(settings, arrays[0], *flash.forward(settings, *arrays[1:]), *arrays[1:])


def _suits_cudnn(
    query: Array,
    key: Array,
    value: Array,
    bias: Any,
    mask: Any,
    *,
    is_causal: bool,
    fill: float,
    softcap: Any,
    **_: Any,
) -> bool:
    sizes, depth = (*query.shape, *key.shape), query.shape[-1]
    return (
        is_worthwhile(False)
        and query.dtype in (jnp.bfloat16, jnp.float16)
        and all(isinstance(size, int) and size > 0 for size in sizes)
        and not core.is_partitioned(core.typeof(query))
        and (depth == value.shape[-1] and depth % 8 == 0 and depth <= 128)
        and (bias is None and mask is None and softcap is None)
        and (not is_causal or (hides_masked_keys(fill) and query.shape[-2] == key.shape[-2]))
    )


def _cudnn(
    query: Array, key: Array, value: Array, *, scale: float | None, is_causal: bool, **_: Any
) -> Array:
    lead = along_last(query, max(query.ndim, 3)).shape[:-2]

    def by_position(x: Array) -> Array:  # [batch, position, head, depth]
        return jnp.broadcast_to(x, (*lead, *x.shape[-2:])).reshape(-1, lead[-1], *x.shape[-2:]).swapaxes(1, 2)

    out = jax.nn.dot_product_attention(
        *map(by_position, (query, key, value)),
        scale=default_scale(query, scale),
        is_causal=is_causal,
        implementation="cudnn",
    )
    return out.swapaxes(1, 2).reshape(query.shape)


@library.impl(attention, Key.GPU, differentiable=False)
def cudnn_attention(*arrays: Any, **params: Any) -> Any:
    if not _suits_cudnn(*arrays, **params):
        return NotImplemented
    return _cudnn(*arrays[:3], **params)


@library.impl(attention_backward, Key.GPU, differentiable=False)
def cudnn_attention_backward(*arrays: Any, **params: Any) -> Any:
    if not _suits_cudnn(*arrays[1:], **params):
        return NotImplemented
    return list(jax.vjp(functools.partial(_cudnn, **params), *arrays[1:4])[1](arrays[0]))
