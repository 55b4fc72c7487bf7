"""Composites that sum along axes. `axis` is None for all, one axis, or a tuple of them."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from tracedispatch.nn.composites import composite

softmax = composite("softmax(Tensor x, int axis=-1)")(jax.nn.softmax)
log_softmax = composite("log_softmax(Tensor x, int axis=-1)")(jax.nn.log_softmax)
logsumexp = composite("logsumexp(Tensor x, Any axis=None, *, bool keepdims=False)")(jax.nn.logsumexp)
mean = composite("mean(Tensor x, Any axis=None, *, bool keepdims=False)")(jnp.mean)
var = composite("var(Tensor x, Any axis=None, *, float ddof=0.0, bool keepdims=False)")(jnp.var)
std = composite("std(Tensor x, Any axis=None, *, float ddof=0.0, bool keepdims=False)")(jnp.std)
vector_norm = composite("vector_norm(Tensor x, Any axis=None, *, bool keepdims=False)")(
    jnp.linalg.vector_norm
)
hypot = composite("hypot(Tensor x, Tensor y)")(jnp.hypot)
