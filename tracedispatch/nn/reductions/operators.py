"""Composites that sum along axes. `axis` is None for all, one axis, or a tuple of them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tracedispatch.dispatch.operator import Operator
from tracedispatch.dispatch.traits import declare
from tracedispatch.nn.composites import (
    composite,
    normal,
    samples,
)

_summing = partial(composite, autocast="float32")

softmax = _summing("softmax(Tensor x, int axis=-1)", function=jax.nn.softmax, pytorch="_softmax")(
    jax.nn.softmax
)
log_softmax = _summing(
    "log_softmax(Tensor x, int axis=-1)", function=jax.nn.log_softmax, pytorch="_log_softmax"
)(jax.nn.log_softmax)
logsumexp = _summing("logsumexp(Tensor x, Any axis=None, *, bool keepdims=False)", function=jax.nn.logsumexp)(
    jax.nn.logsumexp
)
mean = _summing("mean(Tensor x, Any axis=None, *, bool keepdims=False)")(jnp.mean)
var = _summing("var(Tensor x, Any axis=None, *, float ddof=0.0, bool keepdims=False)")(jnp.var)
std = _summing("std(Tensor x, Any axis=None, *, float ddof=0.0, bool keepdims=False)")(jnp.std)
vector_norm = _summing(
    "vector_norm(Tensor x, Any axis=None, *, bool keepdims=False)", pytorch="linalg_vector_norm"
)(jnp.linalg.vector_norm)
hypot = composite("hypot(Tensor x, Tensor y)")(jnp.hypot)


declare(
    "lax::reduce_sum",
    "lax::reduce_prod",
    "lax::cumsum",
    "lax::cumprod",
    "lax::cumlogsumexp",
    autocast="float32",
)


@samples(softmax, log_softmax, logsumexp, mean, var, std, vector_norm)
def _samples(op: Operator) -> Iterator[Any]:
    x = normal(3, 7, 20)
    yield from (partial(op, 30 * x, -1), partial(op, x.astype(jnp.bfloat16), 1))
    if op is softmax:
        yield partial(op, jnp.where(jnp.tri(4, k=-1), x[0, :4, :4], -np.inf))


samples(hypot)(lambda op: [partial(op, normal(3, 7, 20), 2 - normal(3, 7, 20))])
