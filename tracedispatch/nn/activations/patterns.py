"""The activations as `jax.nn` has them, and GELU as it is written by hand."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from tracedispatch.nn.activations import operators as ops
from tracedispatch.rewrite.axis_patterns import ODD, AxisPattern
from tracedispatch.rewrite.patterns import Pattern
from tracedispatch.rewrite.search import patterns

_TRIGGERS = {"leaky_relu": "ge", "silu": "logistic", "hard_tanh": "lt", "soft_sign": "abs"}
_TRIGGERS |= dict.fromkeys(("elu", "celu", "selu"), "expm1")


@patterns()
def _activations() -> Iterator[Pattern]:
    for op in ops.ALL:
        if op is not ops.gelu:
            name, numbers = op.schema.name, [argument.name or "" for argument in op.schema.arguments[1:]]
            triggers = {_TRIGGERS.get(name, "custom_jvp_call"), "custom_jvp_call"}
            yield AxisPattern(op, getattr(jax.nn, name), triggers, numbers=dict.fromkeys(numbers, ODD))
    for approximate, trigger in ((True, "tanh"), (False, "erfc")):
        written, call = (partial(fn, approximate=approximate) for fn in (jax.nn.gelu, ops.gelu))
        yield AxisPattern(ops.gelu, written, {trigger}, call=call)
    yield AxisPattern(ops.gelu, gelu_by_tanh, {"tanh"})
    yield AxisPattern(ops.gelu, gelu_by_erf, {"erf"}, call=partial(ops.gelu, approximate=False))


def gelu_by_tanh(x: Array) -> Array:
    return 0.5 * x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def gelu_by_erf(x: Array) -> Array:
    return 0.5 * x * (1 + lax.erf(x / math.sqrt(2)))
