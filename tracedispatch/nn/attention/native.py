"""Attention by the native kernels.

They read [batch, position, head, member, feature], which is how projections leave their results. The
transpositions here then cancel with those before the operator, and nothing is moved.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.library import Library
from tracedispatch.native import calls
from tracedispatch.nn.attention import cpu  # noqa: F401  # registered first, so that it is tried second
from tracedispatch.nn.attention.dropout import (
    attention_with_dropout,
    attention_with_dropout_backward,
    check_dropout,
)
from tracedispatch.nn.attention.operators import attention, attention_backward, check_attention, default_scale
from tracedispatch.nn.composites import along_last, is_plain_precision, present, summed_to

library = Library("nn")

_LEAST_WORK = 2**16  # multiply-adds for the logits; XLA is quicker to start on fewer
_LEAST_QUERIES_BACKWARD = 16  # with fewer, the time goes to packing the keys and the values
_MOST_KEYS = 2**24  # they are numbered in float32
_QUERIES_A_PART = 192


class _Settings(NamedTuple):
    scale: float
    fill: float
    softcap: float | None
    is_causal: bool
    gain: float = 1.0
    """Of the weights that dropout keeps."""


def _with_three_leading(array: Array, lead: Sequence[int]) -> Array:
    """[batch, head, member, rows, columns], for an array that broadcasts to these leading axes."""
    array = along_last(array, len(lead) + 2)
    if len(lead) <= 3:
        return array.reshape(*array.shape[:-2], *[1] * (3 - len(lead)), *array.shape[-2:])
    if math.prod(array.shape[:-4]) > 1:
        array = jnp.broadcast_to(array, (*lead[:-2], *array.shape[-4:]))
    return array.reshape(-1, *array.shape[-4:])


def _by_position(array: Array, lead: Sequence[int]) -> Array:
    if not 1 <= len(lead) <= 3:
        return jnp.moveaxis(_with_three_leading(array, lead), 3, 1)
    array = jnp.moveaxis(array, -2, 1)
    return array.reshape(*array.shape[:-1], *[1] * (3 - len(lead)), array.shape[-1])


def _by_head(array: Array, lead: Sequence[int]) -> Array:
    if not 1 <= len(lead) <= 3:
        return jnp.moveaxis(array, 1, 3).reshape(*lead, array.shape[1], array.shape[-1])
    return jnp.moveaxis(array.reshape(lead[0], array.shape[1], *lead[1:], array.shape[-1]), 1, -2)


def _caller(
    settings: _Settings,
    query: Array,
    key: Array,
    value: Array,
    bias: Any,
    mask: Any,
    keep: Any,
    ranges: Sequence[Array],
) -> Any:
    """A function from a kernel's name, its results and any further inputs to the call."""
    lead = query.shape[:-2]
    extras = [_with_three_leading(each, lead) for each in present(bias, mask, keep)]
    inputs = [_by_position(each, lead) for each in (query, key, value)]
    inputs += [jnp.broadcast_to(each, (*each.shape[:-1], key.shape[-2])) for each in extras]
    inputs += [_with_three_leading(each, lead) for each in ranges]
    options = settings.is_causal, bias is not None, mask is not None, keep is not None, len(ranges) // 2
    numbers = settings.scale, settings.fill, settings.softcap or 0, settings.gain
    return lambda name, results, *more: calls.call(
        name, results, *inputs, *more, options=options, numbers=numbers
    )


def _laid_out(like: Array, last: int) -> tuple[int, ...]:
    return (*jax.eval_shape(lambda x: _by_position(x, like.shape[:-2]), like).shape[:-1], last)


@functools.partial(jax.jit, static_argnums=0)  # so that equal layers are traced once
def forward(
    settings: _Settings,
    query: Array,
    key: Array,
    value: Array,
    bias: Any,
    mask: Any,
    keep: Any = None,
    ranges: Sequence[Array] = (),
) -> Array:
    result = jax.ShapeDtypeStruct(_laid_out(query, value.shape[-1]), query.dtype)
    return _by_head(
        _caller(settings, query, key, value, bias, mask, keep, ranges)("attention", result), query.shape[:-2]
    )


@functools.partial(jax.jit, static_argnums=0)
def backward(
    settings: _Settings,
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    bias: Any,
    mask: Any,
    keep: Any = None,
    ranges: Sequence[Array] = (),
) -> list[Array]:
    call, lead = _caller(settings, query, key, value, bias, mask, keep, ranges), query.shape[:-2]
    batch, queries, heads, members, _ = shape = _laid_out(query, query.shape[-1])
    # Each head goes to one thread, unless that would leave some idle.
    parts = max(1, min(queries // _QUERIES_A_PART, (os.cpu_count() or 1) // (batch * heads * members)))
    results = [jax.ShapeDtypeStruct(shape, query.dtype)]
    for each in (key, value):
        dtype = each.dtype if parts == 1 and each.shape[:-2] == lead else jnp.float32
        results.append(
            jax.ShapeDtypeStruct((parts * batch, key.shape[-2], heads, members, each.shape[-1]), dtype)
        )
    grad = _by_position(grad, lead)
    dquery, *shares = call("attention_backward", results, grad)
    cotangents = [_by_head(dquery, lead)]
    for share, each in zip(shares, (key, value)):
        summed = _by_head(share if parts == 1 else share.reshape(parts, batch, *share.shape[1:]).sum(0), lead)
        cotangents.append(
            (summed if summed.shape == each.shape else summed_to(summed, each.shape)).astype(each.dtype)
        )
    if bias is not None:
        rows = along_last(bias, query.ndim).shape[-2]
        result = jax.ShapeDtypeStruct((batch, heads, members, rows, key.shape[-2]), jnp.float32)
        dbias = call("attention_bias_backward", result, grad).reshape(*lead, rows, -1)
        is_filled = (mask is not None or bool(ranges) or settings.is_causal) and settings.fill > -math.inf
        if bias.shape[-1:] in ((), (1,)) and not is_filled:
            dbias *= 0  # softmax ignores a shift, so a row's terms cancel but for rounding, or are NaN
        cotangents.append(summed_to(dbias, bias.shape).astype(bias.dtype))
    return cotangents


def settings_for(
    arrays: Sequence[Any],
    *,
    scale: float | None,
    fill: float,
    softcap: float | None,
    is_causal: bool,
    precision: Any,
    gain: float = 1.0,
) -> _Settings | None:
    """None if the kernels are not to take a query, key, value, bias and mask like these."""
    check_attention(*arrays)
    query, key = arrays[:2]
    if not (calls.takes(*present(*arrays[:4])) and calls.takes(*present(arrays[4]), dtypes=None)):
        return None
    if softcap == 0 or not is_plain_precision(precision):
        return None
    if query.size * key.shape[-2] < _LEAST_WORK or not 16 <= key.shape[-2] <= _MOST_KEYS:
        return None
    return _Settings(default_scale(query, scale), fill, softcap, is_causal, gain)


@library.impl(attention, Key.CPU, differentiable=False)
def native_attention(*arrays: Any, ranges: Any = (), **params: Any) -> Any:
    settings = settings_for(arrays, **params)
    return NotImplemented if settings is None else forward(settings, *arrays, None, ranges)


@library.impl(attention_backward, Key.CPU, differentiable=False)
def native_attention_backward(grad: Array, *arrays: Any, ranges: Any = (), **params: Any) -> Any:
    settings = settings_for(arrays, **params)
    return (
        NotImplemented
        if settings is None or not _takes_gradient(grad, arrays)
        else backward(settings, grad, *arrays, None, ranges)
    )


def _takes_gradient(grad: Array, arrays: Sequence[Any]) -> bool:
    is_quicker = arrays[0].shape[-2] >= _LEAST_QUERIES_BACKWARD
    return is_quicker and calls.takes(grad) and grad.shape == (*arrays[0].shape[:-1], arrays[2].shape[-1])


@library.impl(attention_with_dropout, Key.CPU, differentiable=False)
def native_attention_with_dropout(keep: Array, *arrays: Any, ranges: Any = (), **params: Any) -> Any:
    check_dropout(keep, *arrays)
    settings = settings_for(arrays, **params)
    return NotImplemented if settings is None else forward(settings, *arrays, keep, ranges)


@library.impl(attention_with_dropout_backward, Key.CPU, differentiable=False)
def native_attention_with_dropout_backward(
    grad: Array, keep: Array, *arrays: Any, ranges: Any = (), **params: Any
) -> Any:
    check_dropout(keep, *arrays)
    settings = settings_for(arrays, **params)
    return (
        NotImplemented
        if settings is None or not _takes_gradient(grad, arrays)
        else backward(settings, grad, *arrays, keep, ranges)
    )
