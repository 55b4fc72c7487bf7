"""Matmuls, attention, norms, activations and losses. These stay whole, and so reach the composites."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tracedispatch import ops
from tracedispatch.dispatch.library import Library
from tracedispatch.nn.attention.operators import causal_mask
from tracedispatch.pytorch.aten.indexing import check_indices
from tracedispatch.pytorch.aten.pointwise import add, mul
from tracedispatch.pytorch.aten.promotion import cast, is_float, widen
from tracedispatch.pytorch.aten.random import dropout
from tracedispatch.pytorch.aten.reductions import along_one_axis
from tracedispatch.pytorch.aten.registry import aten


@aten("linear")
def linear(x: Array, weight: Array, bias: Array | None) -> Array:
    y = lax.dot_general(x, weight, (((x.ndim - 1,), (weight.ndim - 1,)), ((), ())))
    return y if bias is None else y + cast(bias, y.dtype)


aten("matmul mm bmm")(jnp.matmul)


@aten("addmm baddbmm")
def addmm(bias: Array, x: Array, y: Array, beta: Any, alpha: Any) -> Array:
    product = x @ y if alpha == 1 else mul(x @ y, cast(alpha, x.dtype))
    return (
        product if beta == 0 else add(product, bias, beta)
    )  # with a beta of 0, a NaN in the bias is ignored


@aten("addbmm")
def addbmm(bias: Array, x: Array, y: Array, beta: Any, alpha: Any) -> Array:
    return addmm(bias, x.swapaxes(0, 1).reshape(x.shape[1], -1), y.reshape(-1, y.shape[2]), beta, alpha)


@aten("bilinear")
def bilinear(x: Array, y: Array, weight: Array, bias: Array | None) -> Array:
    result = jnp.einsum("...i,oij,...j->...o", x, weight, y)
    return result if bias is None else result + bias


@aten("_grouped_mm")
def grouped_mm(x: Array, weights: Array, ends: Array | None, bias: Array | None, dtype: Any) -> Array:
    """Each expert's matrix times its own run of rows."""
    if ends is None or bias is not None or (x.ndim, weights.ndim) != (2, 3):
        raise NotImplementedError("Only a matrix times a stack of matrices, without a bias, is supported.")
    return cast(lax.ragged_dot(x, weights, jnp.diff(ends, prepend=0).astype(jnp.int32)), dtype or x.dtype)


_transformers = Library("transformers")  # whose mixtures of experts call this where PyTorch lacks the above
_transformers.decomposition(
    _transformers.define("grouped_mm_fallback(Tensor input, Tensor weight, Tensor offs) -> Tensor")
)(lambda x, weights, ends: grouped_mm(x, weights, ends, None, None))


@_transformers.decomposition(
    _transformers.define(
        "grouped_mm_fallback_backward(Tensor input, Tensor weight, Tensor offs, Tensor grad_output) "
        "-> (Tensor, Tensor)"
    )
)
def grouped_mm_backward(x: Array, weights: Array, ends: Array, grad: Array) -> tuple[Array, Array]:
    _, pull_back = jax.vjp(lambda x, weights: grouped_mm(x, weights, ends, None, None), x, weights)
    return pull_back(grad)  # type: ignore[no-any-return]


@aten("scaled_dot_product_attention")
def attention(query: Array, key: Array, value: Array, mask: Array | None, *options: Any) -> Array:
    """A query that may attend to no key gets zeros, where a plain softmax would give NaN."""
    rate, is_causal, scale, is_grouped = options
    has_keys = None
    if mask is not None:
        mask = jnp.atleast_2d(mask)
        has_keys = (mask if mask.dtype == jnp.bool_ else mask != -jnp.inf).any(-1, keepdims=True)
        mask = mask | ~has_keys if mask.dtype == jnp.bool_ else jnp.where(has_keys, mask, 0)
    heads = None
    if is_grouped and query.shape[-3] != key.shape[-3]:
        heads, groups = query.shape[-3], math.lcm(key.shape[-3], value.shape[-3])
        query, key, value, mask = (_in_groups(each, groups, heads) for each in (query, key, value, mask))
    batch = jnp.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    query = jnp.broadcast_to(query, (*batch, *query.shape[-2:]))
    key, value = (lax.expand_dims(each, range(query.ndim - each.ndim)) for each in (key, value))
    bias, mask = (None, mask) if mask is None or mask.dtype == jnp.bool_ else (mask, None)
    if rate:
        result = _attention_with_dropout(query, key, value, bias, mask, rate, is_causal, scale)
    else:
        result = ops.nn.attention(query, key, value, bias, mask, scale=scale, is_causal=is_causal)
    if heads is not None:
        result = result.reshape(*result.shape[:-4], heads, *result.shape[-2:])
    return result if has_keys is None else jnp.where(has_keys, result, 0)


def _in_groups(x: Any, groups: int, heads: int) -> Any:
    """[..., heads, T, D] as [..., groups, heads in a group, T, D]. Keys have one head in each group."""
    if x is None or x.ndim < 3:
        return x
    if x.shape[-3] == heads:
        return x.reshape(*x.shape[:-3], groups, heads // groups, *x.shape[-2:])
    return (x if x.shape[-3] in (1, groups) else jnp.repeat(x, groups // x.shape[-3], -3))[..., None, :, :]


def _attention_with_dropout(query: Array, key: Array, value: Array, *options: Any) -> Array:
    bias, mask, rate, is_causal, scale = options
    logits = widen(query @ key.mT) * (query.shape[-1] ** -0.5 if scale is None else scale)
    logits = logits if bias is None else logits + bias
    mask = causal_mask(*logits.shape[-2:]) if is_causal else mask
    weights = jax.nn.softmax(logits if mask is None else jnp.where(mask, logits, -jnp.inf))
    return dropout(cast(weights, query.dtype), rate, True)[0] @ value


def _softmax(op: Callable[..., Array], x: Array, dim: int, to_float32: bool) -> Array:
    return cast(op(widen(x), dim), jnp.float32 if to_float32 else x.dtype) if 0 not in x.shape else x


aten("_softmax")(along_one_axis(functools.partial(_softmax, ops.nn.softmax)))
aten("_log_softmax")(along_one_axis(functools.partial(_softmax, ops.nn.log_softmax)))


def _activation(names: str, fn: Callable[..., Array]) -> None:
    def decomposition(x: Array, *params: Any) -> Array:
        return cast(fn(widen(x), *params), x.dtype)

    decomposition.__name__ = names
    aten(names)(decomposition)


def _hardtanh(x: Array, low: Any, high: Any) -> Array:
    if (low, high) == (0, 6) and is_float(x):
        return ops.nn.relu6(x)  # type: ignore[no-any-return]
    low, high = cast(max(low, 0) if x.dtype == jnp.uint8 else low, x.dtype), cast(high, x.dtype)
    return jnp.where(x >= high, high, jnp.where(x <= low, jnp.minimum(low, high), x))


def _elu(x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale))


def _softplus(x: Array, beta: float, threshold: float) -> Array:
    return jnp.where(x * beta > threshold, x, ops.nn.softplus(x * beta) / beta)


aten("relu")(lambda x: ops.nn.relu(x))
aten("gelu")(lambda x, approximate: ops.nn.gelu(x, approximate == "tanh"))
aten("silu")(lambda x: ops.nn.silu(x))
aten("hardtanh")(_hardtanh)
aten("threshold")(lambda x, limit, value: jnp.where(x <= cast(limit, x.dtype), cast(value, x.dtype), x))
_activation("mish", ops.nn.mish)
_activation("hardsigmoid", ops.nn.hard_sigmoid)
_activation("hardswish", ops.nn.hard_silu)
_activation("log_sigmoid", ops.nn.log_sigmoid)
_activation("leaky_relu", lambda x, slope: jnp.where(x > 0, x, x * slope))  # JAX's slope at 0 is 1
_activation("elu", _elu)
_activation("celu", lambda x, alpha: _elu(x, alpha, 1, 1 / alpha))
_activation("softplus", _softplus)


def _over_last(norm: Callable[..., Array], x: Array, shape: Sequence[int], *vectors: Any) -> Array:
    """Our norms work along one axis."""
    rows = x.reshape(*x.shape[: x.ndim - len(shape)], math.prod(shape))
    return cast(norm(rows, *(None if v is None else v.reshape(-1) for v in vectors)), x.dtype).reshape(
        x.shape
    )


@aten("layer_norm")
def layer_norm(x: Array, shape: Sequence[int], weight: Any, bias: Any, epsilon: float, *_: Any) -> Array:
    norm = functools.partial(ops.nn.layer_norm, epsilon=epsilon, fast_variance=False)
    return _over_last(norm, x, shape, weight, bias)


@aten("rms_norm")
def rms_norm(x: Array, shape: Sequence[int], weight: Array | None, epsilon: float | None) -> Array:
    epsilon = float(jnp.finfo(widen(x).dtype).eps) if epsilon is None else epsilon
    return _over_last(functools.partial(ops.nn.rms_norm, epsilon=epsilon), x, shape, weight)


def _moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    mean = widen(x).mean(axes, keepdims=True)
    return mean, lax.square(widen(x) - mean).mean(axes, keepdims=True)


@aten("native_layer_norm")
def native_layer_norm(x: Array, shape: Sequence[int], weight: Any, bias: Any, epsilon: float) -> list[Array]:
    mean, variance = lax.stop_gradient(_moments(x, range(x.ndim - len(shape), x.ndim)))
    statistics = (cast(each, x.dtype) for each in (mean, lax.rsqrt(variance + epsilon)))
    return [layer_norm(x, shape, weight, bias, epsilon), *statistics]


@aten("native_group_norm")
def group_norm(x: Array, weight: Any, bias: Any, *options: Any) -> list[Array]:
    batch, channels, area, groups, epsilon = options
    grouped = widen(x).reshape(batch, groups, channels // groups * area)
    y = ops.nn.layer_norm(grouped, epsilon=epsilon, fast_variance=False).reshape(x.shape)
    along_channels = lambda vector: vector.reshape(channels, *[1] * (x.ndim - 2))
    y = y if weight is None else y * along_channels(weight)
    y = y if bias is None else y + along_channels(bias)
    mean, variance = (each[..., 0] for each in _moments(grouped, [2]))
    return [cast(each, x.dtype) for each in (y, mean, lax.rsqrt(variance + epsilon))]


def _norm_backward(grad: Array, normal: Array, factor: Array, axes: Sequence[int]) -> Array:
    """The cotangent of a norm's input, from that of `normal`, its result before the weight and the bias."""
    mean = lambda x: x.mean(axes, keepdims=True)
    return factor * (grad - mean(grad) - normal * mean(grad * normal))


@aten("native_layer_norm_backward")
def layer_norm_backward(grad: Array, x: Array, shape: Any, mean: Array, factor: Array, *rest: Any) -> Any:
    weight, first, normal = rest[0], x.ndim - len(shape), (x - mean) * factor
    dx = _norm_backward(grad if weight is None else grad * weight, normal, factor, range(first, x.ndim))
    return [dx, (grad * normal).sum(range(first)), grad.sum(range(first))]


@aten("native_group_norm_backward")
def group_norm_backward(grad: Array, x: Array, mean: Array, factor: Array, weight: Any, *rest: Any) -> Any:
    batch, channels, area, groups, _ = rest
    shape = batch, groups, channels // groups, area
    grad, factor = grad.reshape(shape), factor[..., None, None]
    normal = (x.reshape(shape) - mean[..., None, None]) * factor
    scaled = grad if weight is None else grad * weight.reshape(*shape[1:3], 1)
    dx = _norm_backward(scaled, normal, factor, (2, 3)).reshape(x.shape)
    return [dx, (grad * normal).sum((0, 3)).ravel(), grad.sum((0, 3)).ravel()]


@aten("_native_batch_norm_legit_functional")
def batch_norm(x: Array, *options: Any, axis: int = 1) -> list[Any]:
    """The result, the batch's mean and inverse deviation, and the new running mean and variance."""
    weight, bias, old_mean, old_variance, training, momentum, epsilon = options
    mean, variance, saved, running = (
        old_mean,
        old_variance,
        [jnp.zeros(0, x.dtype)] * 2,
        [old_mean, old_variance],
    )
    if training:
        axes = [each for each in range(x.ndim) if each != axis % x.ndim]
        mean, variance = (each.reshape(-1) for each in _moments(x, axes))
        saved = [cast(lax.stop_gradient(each), x.dtype) for each in (mean, lax.rsqrt(variance + epsilon))]
        if old_mean is not None:
            count = cast(math.prod(x.shape[each] for each in axes), variance.dtype)
            news = lax.stop_gradient((mean, variance * count / (count - 1)))
            running = [cast((1 - momentum) * a + momentum * b, a.dtype) for a, b in zip(running, news)]
    else:
        mean, variance = lax.stop_gradient((widen(mean), widen(variance)))
    y = ops.nn.batch_norm(x, mean, variance, weight, bias, axis=axis, epsilon=epsilon)
    return [cast(y, x.dtype), *saved, *running]


@aten("_native_batch_norm_legit_no_training")
def batch_norm_in_eval(x: Array, weight: Any, bias: Any, mean: Array, variance: Array, *options: Any) -> Any:
    return batch_norm(x, weight, bias, mean, variance, False, *options)[:3]


@aten("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(x: Array, weight: Any, bias: Any, *options: Any) -> list[Array]:
    return batch_norm(x, weight, bias, None, None, *options)[:3]


def _reduced(losses: Array, reduction: int, count: Any) -> Array:
    return losses if reduction == 0 else losses.sum() if reduction == 2 else losses.sum() / count


@aten("cross_entropy_loss")
def cross_entropy(logits: Array, target: Array, weight: Any, *options: Any) -> Array:
    reduction, ignore_index, smoothing = options
    scores = widen(jnp.moveaxis(logits, 1, -1) if logits.ndim > 2 else logits)
    classes = scores.shape[-1]
    weighted = lambda terms: terms if weight is None else terms * weight
    if is_float(target):
        target = (jnp.moveaxis(target, 1, -1) if logits.ndim > 2 else target) * (1 - smoothing)
        losses = -(weighted(target + smoothing / classes) * jax.nn.log_softmax(scores)).sum(-1)
        return cast(_reduced(losses, reduction, losses.size), logits.dtype)
    target = target.reshape(scores.shape[:-1])
    counts = target != ignore_index
    labels = jnp.where(counts, target, 0)
    check_indices(labels, classes)
    # A negative label would count from the end. Past the end, it gives NaN.
    losses = ops.nn.softmax_cross_entropy(scores, jnp.where(labels < 0, classes, labels))
    shares = cast(counts, scores.dtype) if weight is None else jnp.where(counts, weight[labels], 0)
    losses = losses if weight is None else losses * shares
    if smoothing:
        spread = -weighted(jax.nn.log_softmax(scores)).sum(-1)
        losses = (1 - smoothing) * losses + smoothing / classes * spread
    return cast(_reduced(jnp.where(counts, losses, 0), reduction, shares.sum()), logits.dtype)


@aten("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(x: Array, target: Array, weight: Any, positive: Any, how: int) -> Array:
    likelihood = ops.nn.log_sigmoid(widen(x))
    likelihood = likelihood if positive is None else likelihood * ((positive - 1) * target + 1)
    losses = (1 - target) * x - likelihood
    return cast(_reduced(losses if weight is None else losses * weight, how, x.size), target.dtype)


@jax.custom_jvp
def _binary_cross_entropy(x: Array, target: Array) -> Array:
    return (target - 1) * jnp.maximum(jnp.log1p(-x), -100) - target * jnp.maximum(jnp.log(x), -100)


_binary_cross_entropy.defjvps(  # PyTorch's, which are finite where a probability is 0 or 1
    lambda dx, _, x, target: dx * (x - target) / jnp.maximum((1 - x) * x, 1e-12),
    lambda dtarget, _, x, target: dtarget * (jnp.log1p(-x) - jnp.log(x)),
)


@aten("binary_cross_entropy")
def binary_cross_entropy(x: Array, target: Array, weight: Any, how: int) -> Array:
    losses = _binary_cross_entropy(widen(x), widen(target))
    return cast(_reduced(losses if weight is None else losses * weight, how, x.size), x.dtype)
