"""The normalisation layers as Flax has them, and as they are written by hand."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tracedispatch.nn.composites import (
    widening,
)
from tracedispatch.nn.norms import operators as ops
from tracedispatch.nn.reductions.patterns import variance
from tracedispatch.rewrite.axis_patterns import ODD, VECTOR, AxisPattern
from tracedispatch.rewrite.patterns import Pattern
from tracedispatch.rewrite.search import patterns


def _flax_norm(layer: str, names: Sequence[str], x: Array, *vectors: Array, **options: Any) -> Any:
    """Apply one of Linen's norm layers. NNX's layers call the same primitives."""
    from flax import linen

    given = dict(zip(names, vectors))
    stats = {name: given.pop(name) for name in ("mean", "var") if name in given}
    options |= {"use_scale": "scale" in names} | ({} if layer == "RMSNorm" else {"use_bias": "bias" in names})
    return getattr(linen, layer)(**options).apply({"params": given, "batch_stats": stats}, x)


def _with_named(
    op: Any, order: Sequence[str], names: Sequence[str], x: Array, *vectors: Any, **params: Any
) -> Any:
    return op(x, *map(dict(zip(names, vectors)).get, order), **params)


_AFFINE = (("scale", "bias"), ("scale",), ("bias",), ())

_EPSILON = {"epsilon": ODD}


@patterns("flax")
def _flax_norms() -> Iterator[Pattern]:
    for names, fast in itertools.product(_AFFINE, (True, False)):
        written = partial(_flax_norm, "LayerNorm", names, use_fast_variance=fast)
        call = partial(_with_named, ops.layer_norm, _AFFINE[0], names, fast_variance=fast)
        yield AxisPattern(ops.layer_norm, written, {"rsqrt"}, (VECTOR,) * len(names), _EPSILON, call=call)
    for names in _AFFINE[1::2]:
        written = partial(_flax_norm, "RMSNorm", names)
        yield AxisPattern(ops.rms_norm, written, {"rsqrt"}, (VECTOR,) * len(names), _EPSILON)
    for names in (("mean", "var", *affine) for affine in _AFFINE):
        written = partial(_flax_norm, "BatchNorm", names, use_running_average=True)
        call = partial(_with_named, ops.batch_norm, ("mean", "var", *_AFFINE[0]), names)
        # The trigger is not rsqrt, since with fixed statistics td.grad has computed that before it searches.
        yield AxisPattern(
            ops.batch_norm, written, {"sub"}, (VECTOR,) * len(names), _EPSILON, "features", call
        )


def _norm(spread: Any, inverse: bool, x: Array, *vectors: Array, epsilon: float) -> Array:
    """A layer norm if `spread` is a function for the variance, and an RMS norm if it is None."""
    centred = x - x.mean(-1, keepdims=True) if spread else x
    total = (spread(x, -1, keepdims=True) if spread else (x**2).mean(-1, keepdims=True)) + epsilon
    y = centred * lax.rsqrt(total) if inverse else centred / jnp.sqrt(total)
    return functools.reduce(lambda y, step: step[0](y, step[1]), zip((jnp.multiply, jnp.add), vectors), y)


@patterns()
def _norms_by_hand() -> Iterator[Pattern]:
    layer_norm = partial(ops.layer_norm, fast_variance=False)
    for spread, inverse in itertools.product((jnp.var, variance, None), (True, False)):
        written, trigger = widening(partial(_norm, spread, inverse)), "rsqrt" if inverse else "sqrt"
        op, call = (ops.layer_norm, layer_norm) if spread else (ops.rms_norm, None)
        for vectors in range(3 if spread else 2):
            yield AxisPattern(op, written, {trigger}, (VECTOR,) * vectors, _EPSILON, call=call)
