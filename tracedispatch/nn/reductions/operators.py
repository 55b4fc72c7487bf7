"""JAX's reductions, and the composites that sum along axes. Their `axis` is None for all, one, or a tuple."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tracedispatch._jax import params as read
from tracedispatch.dispatch.axes import (
    REDUCTIONS,
    Factors,
    Identity,
    Reduction,
    Rule,
    aligned,
    highest,
    lowest,
    zero,
)
from tracedispatch.dispatch.costs import floating
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.traits import declare, primitives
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


def _reducing(identity: Identity | None, reduction: Reduction | None = None) -> Rule:
    def rule(f: Factors, params: Params) -> None:
        f.identity, f.reduction = identity, reduction
        axes = read.axes_worked_on(params)
        operands = [
            array for array in f.operands if f.shapes[array]
        ]  # `lax.reduce` also takes initial values
        for axis, source in enumerate(f.others(0, axes)):
            f.tie(*((array, source) for array in operands), *((array, axis) for array in f.results))
        for axis in axes:
            f.tie(*((array, axis) for array in operands))

    return rule


def _cumulative(identity: Identity) -> Rule:
    def rule(f: Factors, params: Params) -> None:
        f.identity = identity
        aligned(f, whole=read.axes_worked_on(params))

    return rule


_AXES = {
    **{f"reduce_{name}": _reducing(each.identity, each) for name, each in REDUCTIONS.items()},
    "reduce_prod": _reducing(lambda dtype: 1),
    "reduce_xor": _reducing(zero),
    # Of equal elements these take the first, which is never padding.
    "argmax": _reducing(lowest),
    "argmin": _reducing(highest),
    "cumsum": _cumulative(zero),
    "cumprod": _cumulative(lambda dtype: 1),
    "cummax": _cumulative(lowest),
    "cummin": _cumulative(highest),
    "cumlogsumexp": _cumulative(lowest),
}
for _name, _rule in _AXES.items():
    declare(f"lax::{_name}", axes=_rule, flops=floating(lambda ins, outs, params: ins[0].size))
declare("lax::reduce", axes=_reducing(None))
declare(*primitives("reduce_sum reduce_prod cumsum cumprod cumlogsumexp"), autocast="float32")


@samples(softmax, log_softmax, logsumexp, mean, var, std, vector_norm)
def _samples(op: Operator) -> Iterator[Any]:
    x = normal(3, 7, 20)
    yield from (partial(op, 30 * x, -1), partial(op, x.astype(jnp.bfloat16), 1))
    if op is softmax:
        yield partial(op, jnp.where(jnp.tri(4, k=-1), x[0, :4, :4], -np.inf))


samples(hypot)(lambda op: [partial(op, normal(3, 7, 20), 2 - normal(3, 7, 20))])
