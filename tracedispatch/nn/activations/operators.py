"""The activations, which are JAX's own functions under their own names. `sigmoid` is `lax::logistic`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch.dispatch.axes import elementwise
from tracedispatch.dispatch.operator import Operator
from tracedispatch.dispatch.traits import declare
from tracedispatch.nn.composites import (
    composite,
    normal,
    samples,
    widened,
)


def _activation(signature: str, function: Callable[..., Any], pytorch: str = "") -> Operator:
    return composite(signature, pointwise=True, axes=elementwise, function=function, pytorch=pytorch)(
        function
    )


relu = _activation("relu(Tensor x)", jax.nn.relu)
relu6 = _activation("relu6(Tensor x)", jax.nn.relu6)
leaky_relu = _activation("leaky_relu(Tensor x, float negative_slope=0.01)", jax.nn.leaky_relu)
elu = _activation("elu(Tensor x, float alpha=1.0)", jax.nn.elu)
celu = _activation("celu(Tensor x, float alpha=1.0)", jax.nn.celu)
selu = _activation("selu(Tensor x)", jax.nn.selu)
gelu = _activation("gelu(Tensor x, bool approximate=True)", jax.nn.gelu)
silu = _activation("silu(Tensor x)", jax.nn.silu)
mish = _activation("mish(Tensor x)", jax.nn.mish)
softplus = _activation("softplus(Tensor x)", jax.nn.softplus)
soft_sign = _activation("soft_sign(Tensor x)", jax.nn.soft_sign)
log_sigmoid = _activation("log_sigmoid(Tensor x)", jax.nn.log_sigmoid, "log_sigmoid_forward")
hard_sigmoid = _activation("hard_sigmoid(Tensor x)", jax.nn.hard_sigmoid, "hardsigmoid")
hard_silu = _activation("hard_silu(Tensor x)", jax.nn.hard_silu, "hardswish")
hard_tanh = _activation("hard_tanh(Tensor x)", jax.nn.hard_tanh)

ALL = (
    *(relu, relu6, leaky_relu, elu, celu, selu, gelu, silu, mish, softplus, soft_sign, log_sigmoid),
    *(hard_sigmoid, hard_silu, hard_tanh),
)
BY_NAME: dict[str, Callable[[Array], Array]] = {
    "relu": relu,
    "relu6": relu6,
    "silu": silu,
    "gelu": partial(gelu, approximate=False),
    "gelu_tanh": partial(gelu, approximate=True),
}
"""The activations that other operators take as a param, in the order of `Activation` in activations.h."""


@composite("gelu_backward(Tensor grad, Tensor x, *, bool approximate=True)", pointwise=True, axes=elementwise)
def gelu_backward(grad: Array, x: Array, *, approximate: bool) -> Array:
    """The cotangent of `gelu`'s operand."""
    z = x.astype(widened(x.dtype))
    if approximate:
        root = math.sqrt(2 / math.pi)
        t = jnp.tanh(root * (z + 0.044715 * z**3))
        cdf, density = 0.5 * (1 + t), 0.5 * (1 - t) * (1 + t) * root * (1 + 3 * 0.044715 * z**2)
    else:
        cdf, density = 0.5 * lax.erfc(-z * math.sqrt(0.5)), jnp.exp(-0.5 * z**2) / math.sqrt(2 * math.pi)
    return (grad.astype(z.dtype) * (cdf + z * density)).astype(x.dtype)


samples(gelu_backward)(
    lambda op: [partial(op, normal(7, 3), normal(3, 7).T, approximate=a) for a in (True, False)]
)

declare("lax::logistic", function=jax.nn.sigmoid)
declare("lax::tanh", function=jnp.tanh)


@samples(*ALL)
def _samples(op: Operator) -> Iterator[Any]:
    yield partial(op, np.array([0, -0.0, 0.5, -0.5, 1, -1.5, 2.5, 0.3, -0.9, 7.25, -31.7], np.float32))
    if op is gelu:
        yield partial(op, normal(3, 7, 20), False)
