"""The activations, which are JAX's own functions under their own names. `sigmoid` is `lax::logistic`."""

from __future__ import annotations

import jax

from tracedispatch.nn.composites import composite

relu = composite("relu(Tensor x)")(jax.nn.relu)
relu6 = composite("relu6(Tensor x)")(jax.nn.relu6)
leaky_relu = composite("leaky_relu(Tensor x, float negative_slope=0.01)")(jax.nn.leaky_relu)
elu = composite("elu(Tensor x, float alpha=1.0)")(jax.nn.elu)
celu = composite("celu(Tensor x, float alpha=1.0)")(jax.nn.celu)
selu = composite("selu(Tensor x)")(jax.nn.selu)
gelu = composite("gelu(Tensor x, bool approximate=True)")(jax.nn.gelu)
silu = composite("silu(Tensor x)")(jax.nn.silu)
mish = composite("mish(Tensor x)")(jax.nn.mish)
softplus = composite("softplus(Tensor x)")(jax.nn.softplus)
soft_sign = composite("soft_sign(Tensor x)")(jax.nn.soft_sign)
log_sigmoid = composite("log_sigmoid(Tensor x)")(jax.nn.log_sigmoid)
hard_sigmoid = composite("hard_sigmoid(Tensor x)")(jax.nn.hard_sigmoid)
hard_silu = composite("hard_silu(Tensor x)")(jax.nn.hard_silu)
hard_tanh = composite("hard_tanh(Tensor x)")(jax.nn.hard_tanh)

ALL = (
    *(relu, relu6, leaky_relu, elu, celu, selu, gelu, silu, mish, softplus, soft_sign, log_sigmoid),
    *(hard_sigmoid, hard_silu, hard_tanh),
)
