"""The activations' formulas, and those of guided backpropagation."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tracedispatch.autodiff.formulas import from_inputs, from_result, is_real, typed_as
from tracedispatch.autodiff.table import DEFAULT, GUIDED, shipped
from tracedispatch.nn.activations import operators as ops
from tracedispatch.nn.composites import (
    widened,
)

for _op in ops.ALL:
    shipped(DEFAULT).formula(_op)(from_inputs(_op))
shipped(DEFAULT).formula(ops.relu)(
    from_result(ops.relu, lambda g, y: lax.select(y > 0, g, lax.full_like(g, 0)))
)


@shipped(DEFAULT).formula(ops.gelu, when=is_real)
def gelu(x: Array, *, approximate: bool) -> Any:
    def backward(g: Array) -> tuple[Array]:
        z = x.astype(widened(x.dtype))
        if approximate:
            root = math.sqrt(2 / math.pi)
            t = jnp.tanh(root * (z + 0.044715 * z**3))
            cdf, density = 0.5 * (1 + t), 0.5 * (1 - t) * (1 + t) * root * (1 + 3 * 0.044715 * z**2)
        else:
            cdf, density = 0.5 * lax.erfc(-z * math.sqrt(0.5)), jnp.exp(-0.5 * z**2) / math.sqrt(2 * math.pi)
        return (typed_as(x, g * (cdf + z * density)),)

    return ops.gelu(x, approximate=approximate), backward


@shipped(GUIDED).formula(ops.relu)
def relu(x: Array) -> Any:
    y = ops.relu(x)
    return y, lambda g: (jnp.where((y > 0) & ~(g < 0), g, 0),)


@shipped(GUIDED).formula(ops.relu6)
def relu6(x: Array) -> Any:
    y = ops.relu6(x)
    return y, lambda g: (jnp.where((y > 0) & (y < 6) & ~(g < 0), g, 0),)
