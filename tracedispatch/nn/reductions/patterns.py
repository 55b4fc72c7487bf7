"""Softmax and the statistics, as JAX has them and as they are written by hand."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tracedispatch.nn.composites import (
    widening,
)
from tracedispatch.nn.reductions import operators as ops
from tracedispatch.rewrite.axis_patterns import ARRAY, AxisPattern
from tracedispatch.rewrite.patterns import Pattern
from tracedispatch.rewrite.search import patterns


def _jax_softmax(custom_jvp: bool, x: Array, *, axis: int) -> Array:
    with jax.softmax_custom_jvp(custom_jvp):
        return jax.nn.softmax(x, axis)


def _shifted(stopped: bool, initial: float | None, x: Array, axis: int) -> Array:
    peak = jnp.max(x, axis, initial=initial, keepdims=True)
    return x - (lax.stop_gradient(peak) if stopped else peak)


def _softmax(shift: Callable[..., Array], x: Array, *, axis: int) -> Array:
    exponentials = jnp.exp(shift(x, axis))
    return exponentials / exponentials.sum(axis, keepdims=True)


def _log_softmax(shift: Callable[..., Array], x: Array, *, axis: int) -> Array:
    shifted = shift(x, axis)
    return shifted - jnp.log(jnp.exp(shifted).sum(axis, keepdims=True))


@patterns()
def _softmaxes() -> Iterator[Pattern]:
    yield AxisPattern(ops.softmax, partial(_jax_softmax, True), {"custom_jvp_call"}, axis="one")
    for options in itertools.product((True, False), (-math.inf, None)):
        shift = partial(_shifted, *options)
        yield AxisPattern(ops.softmax, partial(_softmax, shift), {"reduce_max"}, axis="one")
        yield AxisPattern(ops.log_softmax, partial(_log_softmax, shift), {"reduce_max"}, axis="one")
    yield AxisPattern(ops.softmax, partial(_jax_softmax, False), {"reduce_max"}, axis="one")
    yield AxisPattern(ops.log_softmax, jax.nn.log_softmax, {"reduce_max", "custom_jvp_call"}, axis="one")
    yield AxisPattern(ops.logsumexp, jax.nn.logsumexp, {"is_finite", "custom_jvp_call"}, axis="some")


def _with_divisor(fn: Callable[..., Array], x: Array, *, axis: Any, divisor: float) -> Array:
    count = math.prod(x.shape[each] for each in (axis if isinstance(axis, tuple) else [axis]))
    return fn(x, axis=axis, ddof=count - divisor)


def variance(x: Array, axis: Any, keepdims: bool = False) -> Array:
    return ((x - x.mean(axis, keepdims=True)) ** 2).mean(axis, keepdims=keepdims)


@patterns()
def _statistics() -> Iterator[Pattern]:
    for op, fn in ((ops.std, jnp.std), (ops.var, jnp.var)):
        written, call = partial(_with_divisor, fn), partial(_with_divisor, op)
        yield AxisPattern(op, written, {"square"}, numbers={"divisor": 2.5}, axis="some", call=call)
    deviation = lambda x, axis: jnp.sqrt(variance(x, axis))
    yield AxisPattern(ops.std, widening(deviation), {"sqrt"}, axis="some")
    yield AxisPattern(ops.var, widening(variance), {"reduce_sum"}, axis="some")
    yield AxisPattern(ops.mean, jnp.mean, {"reduce_sum"}, axis="some")
    yield AxisPattern(ops.vector_norm, jnp.linalg.vector_norm, {"sqrt"}, axis="some")
    yield AxisPattern(ops.hypot, jnp.hypot, {"sqrt", "custom_jvp_call"}, (ARRAY,))
