"""The kernels of the pallas backend. Each takes float32 and bfloat16, and computes in float32."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp

from tracedispatch.compile.pallas import suits
from tracedispatch.nn.attention import pallas as flash_attention

from . import rows
from .interface import Array, Backward, PallasNativeFunctions


def _normalised(x: Array, weight: Array | None, bias: Array | None, norm: rows.Norm) -> Any:
    if not suits(x, weight, bias) or not x.ndim:
        return NotImplemented
    dtype = jnp.result_type(*(each for each in (x, weight, bias) if each is not None))
    scale = jnp.ones(x.shape[-1]) if weight is None else weight

    def backward(g: Array) -> tuple[Array | None, ...]:
        dx, dweight, dbias = rows.norm_backward(norm, g, x, scale)
        return (dx, None if weight is None else dweight, None if bias is None else dbias)[: 2 + norm.centres]

    return rows.norm(norm, dtype, x, scale, jnp.zeros(x.shape[-1]) if bias is None else bias), backward


class Kernels(PallasNativeFunctions):
    def softmax(self, x: Array, /, *, axis: int) -> tuple[Array, Backward]:
        if not suits(x) or not x.ndim:
            return NotImplemented
        swapped = functools.partial(jnp.swapaxes, axis1=axis, axis2=-1)
        y = rows.softmax(swapped(x))
        return swapped(y), lambda g: (swapped(rows.softmax_backward(swapped(g), y)),)

    def layer_norm(
        self, x: Array, weight: Array | None, bias: Array | None, /, *, epsilon: float, fast_variance: bool
    ) -> tuple[Array, Backward]:
        return _normalised(x, weight, bias, rows.Norm(epsilon, True, fast_variance))

    def rms_norm(self, x: Array, weight: Array | None, /, *, epsilon: float) -> tuple[Array, Backward]:
        return _normalised(x, weight, None, rows.Norm(epsilon, False, False))

    def attention(
        self, query: Array, key: Array, value: Array, bias: Array | None, mask: Array | None, /, **params: Any
    ) -> tuple[Array, Backward]:
        arrays = query, key, value, bias, mask
        if (settings := flash_attention.settings_for(*arrays, **params)) is None:
            return NotImplemented
        out, *statistics = flash_attention.forward(settings, *arrays)

        def backward(g: Array) -> tuple[Array | None, ...]:
            return (*flash_attention.backward(settings, g, out, *statistics, *arrays), None, None)[:5]

        return out, backward
