"""The activations' formulas, and those of guided backpropagation."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tracedispatch.autodiff.formulas import from_inputs, from_result, is_real, typed_as
from tracedispatch.autodiff.table import DEFAULT, GUIDED, shipped
from tracedispatch.nn.activations import operators as ops

for _op in ops.ALL:
    shipped(DEFAULT).formula(_op)(from_inputs(_op))
shipped(DEFAULT).formula(ops.relu)(
    from_result(ops.relu, lambda g, y: lax.select(y > 0, g, lax.full_like(g, 0)))
)


@shipped(DEFAULT).formula(ops.gelu, when=is_real)
def gelu(x: Array, *, approximate: bool) -> Any:
    backward = lambda g: (typed_as(x, ops.gelu_backward(g, x, approximate=approximate)),)
    return ops.gelu(x, approximate=approximate), backward


@shipped(GUIDED).formula(ops.relu)
def relu(x: Array) -> Any:
    y = ops.relu(x)
    return y, lambda g: (jnp.where((y > 0) & ~(g < 0), g, 0),)


@shipped(GUIDED).formula(ops.relu6)
def relu6(x: Array) -> Any:
    y = ops.relu6(x)
    return y, lambda g: (jnp.where((y > 0) & (y < 6) & ~(g < 0), g, 0),)
