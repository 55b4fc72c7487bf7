"""Computing only the chosen experts: the tokens are sorted by expert, and multiplied by ragged matmuls."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.library import Library
from tracedispatch.native import calls
from tracedispatch.nn.composites import is_plain_precision, present
from tracedispatch.nn.experts import operators as ops
from tracedispatch.nn.experts.ragged import multiply

library = Library("nn")

_MOST_HIDDEN = 1e11
"""Beyond this, the cube in GELU or in its derivative could overflow."""


@jax.custom_vjp
def _ragged(x: Array, matrices: Array, sizes: Array) -> Array:
    return multiply(x, matrices, sizes, "mk,gkn->mn", x.dtype)


def _ragged_backward(saved: Sequence[Array], g: Array) -> tuple[Array, Array, None]:
    x, matrices, sizes = saved
    return (
        multiply(g, matrices, sizes, "mk,gnk->mn", x.dtype),
        multiply(x, g, sizes, "mk,mn->gkn", x.dtype),
        None,
    )


_ragged.defvjp(lambda *arrays: (_ragged(*arrays), arrays), _ragged_backward)


def _sparse(chosen: Array, x: Array, gates: Array, *weights: Any, k: int, activation: str, **_: Any) -> Array:
    """There is a row for each chosen pair. Spare rows get indices past the end, and read and add nothing."""
    tokens, count = gates.shape
    expert, token = jnp.nonzero(chosen.T, size=tokens * k, fill_value=(count, tokens))
    sizes = chosen.sum(0, np.int32)
    picked = lambda array, *indices: array.at[indices].get(mode="fill", fill_value=0)

    def linear(rows: Array, matrices: Array, bias: Array | None) -> Array:
        out = _ragged(rows, matrices, sizes)
        # Its gradient is a long sum, which a scatter would round at each step in 16 bits.
        return out if bias is None else out + picked(bias.astype(np.float32), expert).astype(out.dtype)

    rows = ops.Weights(*weights).apply(picked(x, token), linear, activation)
    weighted = rows.astype(np.float32) * picked(gates, token, expert)[:, None].astype(np.float32)
    return jnp.zeros((tokens, rows.shape[1]), np.float32).at[token].add(weighted, mode="drop").astype(x.dtype)


def _is_tame(x: Array, w: ops.Weights, grad: Array | None) -> Array:
    """Whether no expert could give a NaN or an infinity, which a gate of zero would pass on."""
    norm = lambda array: 0.0 if array is None else jnp.sqrt(jnp.square(array.astype(np.float32)).sum())
    first, second = (norm(x) * norm(matrices) + norm(bias) + 1 for matrices, bias in zip(w[:2], w[3:]))
    out = first * second * norm(w.down) + norm(w.down_bias)
    return jnp.logical_and(first + second < _MOST_HIDDEN, out * (norm(grad) + 1) < 1e37)


@functools.partial(jax.jit, static_argnums=0)  # so that equal layers are traced once
def _run(params: Any, grad: Array | None, chosen: Array, x: Array, gates: Array, *weights: Any) -> Any:
    chosen, params = chosen | (gates != 0), dict(params)

    def by(forward: Any) -> Any:
        run = forward if grad is None else functools.partial(ops.pulled_back, forward, grad)
        return lambda: run(chosen, x, gates, *weights, **params)

    is_sparse = (chosen.sum() <= len(x) * itemgetter("k")(params)) & _is_tame(x, ops.Weights(*weights), grad)
    return lax.cond(is_sparse, by(_sparse), by(ops.dense))


def _takes(
    chosen: Array, x: Array, gates: Array, *weights: Any, k: int, activation: str, precision: Any
) -> bool:
    ops.check_experts(chosen, x, gates, ops.Weights(*weights), activation)
    return k > 0 and calls.takes(x, gates, *present(*weights)) and is_plain_precision(precision)


@library.impl(ops.experts, Key.CPU, differentiable=False)
def native_experts(*arrays: Any, **params: Any) -> Any:
    return _run(tuple(params.items()), None, *arrays) if _takes(*arrays, **params) else NotImplemented


@library.impl(ops.experts_backward, Key.CPU, differentiable=False)
def native_experts_backward(grad: Array, *arrays: Any, **params: Any) -> Any:
    return _run(tuple(params.items()), grad, *arrays) if _takes(*arrays, **params) else NotImplemented
