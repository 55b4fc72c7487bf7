"""Pooling, and the operators that offer its gradients to kernels.

Arrays are [batch, *space, channels] as in Flax, unless a window covers every axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tracedispatch._jax import params as read
from tracedispatch.dispatch.axes import Factors, Identity, Rule, aligned, highest, lowest, zero
from tracedispatch.dispatch.costs import floating
from tracedispatch.dispatch.operator import Params
from tracedispatch.dispatch.traits import declare
from tracedispatch.nn.composites import (
    composite,
    normal,
    refusal,
    samples,
)
from tracedispatch.nn.prim import standing_for

_POOL = "Tensor x, int[] window, int[]? strides=None, Any padding='VALID'"


def _pool(
    x: Array, start: float, fn: Callable[..., Any], window: Sequence[int], strides: Any, padding: Any
) -> Array:
    if len(window) > x.ndim or not jnp.issubdtype(x.dtype, jnp.floating):
        raise refusal("max_pool or nn::avg_pool", f"a real array with an axis for each of {window}", x)
    after = min(1, x.ndim - len(window))
    full = lambda values, rest: (rest,) * (x.ndim - len(window) - after) + tuple(values) + (rest,) * after
    padding = padding if isinstance(padding, str) else full(padding, (0, 0))
    return lax.reduce_window(x, start, fn, full(window, 1), full(strides or [1] * len(window), 1), padding)  # type: ignore[no-any-return]


@composite(f"max_pool({_POOL})", pytorch="max_pool1d max_pool2d max_pool3d")
def max_pool(x: Array, **params: Any) -> Array:
    return _pool(x, -math.inf, lax.max, **params)


@composite(f"avg_pool({_POOL})", autocast="float32", pytorch="avg_pool1d avg_pool2d avg_pool3d")
def avg_pool(x: Array, *, window: Sequence[int], **params: Any) -> Array:
    """Padding counts as zeros."""
    return _pool(x, 0.0, lax.add, window, **params) / math.prod(window)


WINDOW_SUM = standing_for(
    lax.reduce_window_sum_p,
    "window_sum(Tensor x)",
    "window_dimensions window_strides padding base_dilation window_dilation",
)

MAX_POOL_BACKWARD = standing_for(
    lax.select_and_scatter_add_p,
    "max_pool_backward(Tensor grad, Tensor x)",
    "window_dimensions window_strides padding",
    select_prim=lax.ge_p,
)


def _windowed(identity: Identity | None = None) -> Rule:
    def rule(f: Factors, params: Params) -> None:
        f.identity = identity
        untouched = (1, 1, (0, 0), 1, 1)
        aligned(f, shifted=[axis for axis, each in enumerate(zip(*read.window(params))) if each != untouched])

    return rule


_taps = lambda params: math.prod(read.window(params).dimensions)
_flops = floating(lambda ins, outs, params: outs[0].size * _taps(params))
declare("lax::reduce_window", axes=_windowed())
declare("lax::reduce_window_sum", axes=_windowed(zero), flops=_flops, autocast="float32")
declare("lax::reduce_window_max", axes=_windowed(lowest), flops=_flops)
declare("lax::reduce_window_min", axes=_windowed(highest), flops=_flops)
declare("lax::select_and_gather_add", axes=_windowed(), flops=_flops)
declare(
    "lax::select_and_scatter_add",
    axes=_windowed(),
    flops=lambda ins, outs, params: ins[0].size * _taps(params),
)
samples(max_pool, avg_pool)(lambda op: [partial(op, normal(3, 7, 20), (3,), (2,), "SAME")])
