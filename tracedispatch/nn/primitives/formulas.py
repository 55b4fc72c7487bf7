"""The default formulas. Each gives JAX's gradient, and saves no more than its inputs or its result."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tracedispatch import ops
from tracedispatch._jax import core
from tracedispatch.autodiff.formulas import from_inputs, is_real, named, primitives, pull_back
from tracedispatch.autodiff.table import GradientTable
from tracedispatch.dispatch.kinds import ROUNDING, SMOOTH, VIEWS
from tracedispatch.dispatch.operator import Operator
from tracedispatch.nn.activations import operators as activations
from tracedispatch.nn.composites import along_last, widened
from tracedispatch.nn.norms.operators import moments

DEFAULT = GradientTable()
nn = ops.nn

_PRODUCTS = {"dot_general", "conv_general_dilated"}
_REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "cumsum"}
_WINDOWS = {"reduce_window_sum", "reduce_window_max", "reduce_window_min"}
_SHAPES = {"concatenate", "split", "stack", "unstack", "tile", "pad", "copy"}
_INDEXING = {"gather", "scatter-add", "dynamic_slice", "dynamic_update_slice"}

for _op in (
    *primitives(SMOOTH | VIEWS | _PRODUCTS | _REDUCTIONS | _WINDOWS | _SHAPES | _INDEXING),
    *activations.ALL,
    *(nn.softmax, nn.log_softmax, nn.logsumexp, nn.mean, nn.var, nn.std, nn.vector_norm, nn.hypot),
    *(nn.rms_norm, nn.batch_norm, nn.dropout, nn.embedding, nn.nll_loss, nn.softmax_cross_entropy),
    *(nn.max_pool, nn.avg_pool, nn.depthwise_conv),
):
    DEFAULT.formula(_op)(from_inputs(_op))


def _flat(op: Operator) -> Any:
    return named(lambda x, **params: (op(x, **params), lambda g: (None,)), op)


for _op in primitives(ROUNDING):
    DEFAULT.formula(_op, when=is_real)(_flat(_op))

# The rest come before those above: the result serves better than the input, or there is a shortcut.


def _is_plain(x: Any, accuracy: Any = None) -> bool:
    return accuracy is None


def _from_result(op: Operator, backward: Callable[[Array, Array], Array]) -> None:
    """The next operator usually saves the result anyway."""

    def formula(x: Array, **params: Any) -> Any:
        y = op(x, **params)
        return y, lambda g: (backward(g, y),)

    DEFAULT.formula(op, when=_is_plain)(named(formula, op))


_from_result(ops.lax.exp, lambda g, y: g * y)
_from_result(ops.lax.expm1, lambda g, y: g * (y + 1))
_from_result(ops.lax.tanh, lambda g, y: g * (1 - y) * (1 + y))
_from_result(ops.lax.logistic, lambda g, y: g * (y * (1 - y)))
_from_result(ops.lax.sqrt, lambda g, y: g * (0.5 / y))
_from_result(nn.relu, lambda g, y: lax.select(y > 0, g, lax.full_like(g, 0)))


@DEFAULT.formula(ops.lax.clamp)
def clamp(low: Array, x: Array, high: Array) -> Any:
    # JAX's rule for a bound fails on a scalar.
    full = lambda low, x, high: lax.clamp(jnp.full_like(x, low), x, jnp.full_like(x, high))
    return ops.lax.clamp(low, x, high), lambda g: pull_back(full, (low, x, high), g)


@DEFAULT.formula(nn.softmax, when=is_real)
def softmax(x: Array, *, axis: int) -> Any:
    y = nn.softmax(x, axis=axis)
    return y, lambda g: (_typed_as(x, y * (g - (g * y).sum(axis, keepdims=True))),)


def _typed_as(x: Array, cotangent: Array) -> Array:
    return core.match_weak_type(cotangent.astype(x.dtype), core.typeof(x))  # type: ignore[no-any-return]


@DEFAULT.formula(nn.gelu, when=is_real)
def gelu(x: Array, *, approximate: bool) -> Any:
    def backward(g: Array) -> tuple[Array]:
        z = x.astype(widened(x.dtype))
        if approximate:
            root = math.sqrt(2 / math.pi)
            t = jnp.tanh(root * (z + 0.044715 * z**3))
            cdf, density = 0.5 * (1 + t), 0.5 * (1 - t) * (1 + t) * root * (1 + 3 * 0.044715 * z**2)
        else:
            cdf, density = 0.5 * lax.erfc(-z * math.sqrt(0.5)), jnp.exp(-0.5 * z**2) / math.sqrt(2 * math.pi)
        return (_typed_as(x, g * (cdf + z * density)),)

    return nn.gelu(x, approximate=approximate), backward


@DEFAULT.formula(nn.layer_norm)
def layer_norm(
    x: Array, weight: Array | None, bias: Array | None, *, epsilon: float, fast_variance: bool
) -> Any:
    y = nn.layer_norm(x, weight, bias, epsilon=epsilon, fast_variance=fast_variance)

    def backward(g: Array) -> tuple[Array | None, ...]:
        wide, g = x.astype(widened(x.dtype)), g.astype(widened(g.dtype))
        mean, variance = moments(wide, fast_variance)
        factor = lax.rsqrt(jnp.maximum(0.0, variance) + epsilon)
        normal = (wide - mean) * factor
        scaled = g if weight is None else g * along_last(weight, x.ndim)
        through_variance = (scaled * normal).mean(-1, keepdims=True)
        if fast_variance:  # the slope of max(0, variance), which JAX takes to be a half at the kink
            through_variance *= (1 + jnp.sign(variance)) / 2
        dx = factor * (scaled - scaled.mean(-1, keepdims=True) - normal * through_variance)
        rows = tuple(range(x.ndim - 1))
        return (
            _typed_as(x, dx),
            None if weight is None else _typed_as(weight, (g * normal).sum(rows)),
            None if bias is None else _typed_as(bias, g.sum(rows)),
        )

    return y, backward


@DEFAULT.formula(nn.attention)
def attention(
    query: Array, key: Array, value: Array, bias: Array | None, mask: Array | None, **params: Any
) -> Any:
    def backward(g: Array) -> tuple[Array | None, ...]:
        cotangents = nn.attention_backward(g, query, key, value, bias, mask, **params)
        return (*cotangents, *[None] * (5 - len(cotangents)))

    return nn.attention(query, key, value, bias, mask, **params), backward
