"""The ways in which composites are written: in JAX, Flax and Optax, and by hand."""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tracedispatch.nn.activations import operators as activations
from tracedispatch.nn.composites import widened
from tracedispatch.nn.losses import operators as lookups
from tracedispatch.nn.norms import operators as norms
from tracedispatch.nn.reductions import operators as statistics
from tracedispatch.rewrite.matching import ARRAY, LABELS, MASK, VECTOR, Pattern

_CALL = "custom_jvp_call"
_ODD = 0.3141  # an example's value for a param, which no function has as a constant of its own
_TELLTALES = {"leaky_relu": "ge", "silu": "logistic", "hard_tanh": "lt", "soft_sign": "abs"}
_TELLTALES |= dict.fromkeys(("elu", "celu", "selu"), "expm1")


def _activations() -> Iterator[Pattern]:
    for op in activations.ALL:
        if op is not activations.gelu:
            name, numbers = op.schema.name, [argument.name or "" for argument in op.schema.arguments[1:]]
            telltales = {_TELLTALES.get(name, _CALL), _CALL}
            yield Pattern(op, getattr(jax.nn, name), telltales, numbers=dict.fromkeys(numbers, _ODD))
    for approximate, telltale in ((True, "tanh"), (False, "erfc")):
        written, call = (partial(fn, approximate=approximate) for fn in (jax.nn.gelu, activations.gelu))
        yield Pattern(activations.gelu, written, {telltale}, call=call)
    yield Pattern(activations.gelu, _gelu_by_tanh, {"tanh"})
    yield Pattern(activations.gelu, _gelu_by_erf, {"erf"}, call=partial(activations.gelu, approximate=False))


def _gelu_by_tanh(x: Array) -> Array:
    return 0.5 * x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _gelu_by_erf(x: Array) -> Array:
    return 0.5 * x * (1 + lax.erf(x / math.sqrt(2)))


def _jax_softmax(custom_jvp: bool, x: Array, *, axis: int) -> Array:
    with jax.softmax_custom_jvp(custom_jvp):
        return jax.nn.softmax(x, axis)


def _shifted(stopped: bool, initial: float | None, x: Array, axis: int) -> Array:
    peak = jnp.max(x, axis, initial=initial, keepdims=True)
    return x - (lax.stop_gradient(peak) if stopped else peak)


def _softmax(shift: Callable[..., Array], x: Array, *, axis: int) -> Array:
    exponentials = jnp.exp(shift(x, axis))
    return exponentials / exponentials.sum(axis, keepdims=True)


def _log_softmax(shift: Callable[..., Array], x: Array, *, axis: int) -> Array:
    shifted = shift(x, axis)
    return shifted - jnp.log(jnp.exp(shifted).sum(axis, keepdims=True))


def _softmaxes() -> Iterator[Pattern]:
    yield Pattern(statistics.softmax, partial(_jax_softmax, True), {_CALL}, axis="one")
    for options in itertools.product((True, False), (-math.inf, None)):
        shift = partial(_shifted, *options)
        yield Pattern(statistics.softmax, partial(_softmax, shift), {"reduce_max"}, axis="one")
        yield Pattern(statistics.log_softmax, partial(_log_softmax, shift), {"reduce_max"}, axis="one")
    yield Pattern(statistics.softmax, partial(_jax_softmax, False), {"reduce_max"}, axis="one")
    yield Pattern(statistics.log_softmax, jax.nn.log_softmax, {"reduce_max", _CALL}, axis="one")
    yield Pattern(statistics.logsumexp, jax.nn.logsumexp, {"is_finite", _CALL}, axis="some")


def _with_divisor(fn: Callable[..., Array], x: Array, *, axis: Any, divisor: float) -> Array:
    count = math.prod(x.shape[each] for each in (axis if isinstance(axis, tuple) else [axis]))
    return fn(x, axis=axis, ddof=count - divisor)


def _variance(x: Array, axis: Any, keepdims: bool = False) -> Array:
    return ((x - x.mean(axis, keepdims=True)) ** 2).mean(axis, keepdims=keepdims)


def _widening(fn: Callable[..., Array]) -> Callable[..., Array]:
    """In 16 bits, a spelling is its composite only if it too sums in float32."""
    return lambda x, *more, **params: fn(x.astype(widened(x.dtype)), *more, **params).astype(x.dtype)


def _statistics() -> Iterator[Pattern]:
    for op, fn in ((statistics.std, jnp.std), (statistics.var, jnp.var)):
        written, call = partial(_with_divisor, fn), partial(_with_divisor, op)
        yield Pattern(op, written, {"square"}, numbers={"divisor": 2.5}, axis="some", call=call)
    deviation = lambda x, axis: jnp.sqrt(_variance(x, axis))
    yield Pattern(statistics.std, _widening(deviation), {"sqrt"}, axis="some")
    yield Pattern(statistics.var, _widening(_variance), {"reduce_sum"}, axis="some")
    yield Pattern(statistics.mean, jnp.mean, {"reduce_sum"}, axis="some")
    yield Pattern(statistics.vector_norm, jnp.linalg.vector_norm, {"sqrt"}, axis="some")
    yield Pattern(statistics.hypot, jnp.hypot, {"sqrt", _CALL}, (ARRAY,))


def _flax_norm(layer: str, names: Sequence[str], x: Array, *vectors: Array, **options: Any) -> Any:
    """Linen's layer. NNX's makes the same calls."""
    from flax import linen

    given = dict(zip(names, vectors))
    stats = {name: given.pop(name) for name in ("mean", "var") if name in given}
    options |= {"use_scale": "scale" in names} | ({} if layer == "RMSNorm" else {"use_bias": "bias" in names})
    return getattr(linen, layer)(**options).apply({"params": given, "batch_stats": stats}, x)


def _with_named(
    op: Any, order: Sequence[str], names: Sequence[str], x: Array, *vectors: Any, **params: Any
) -> Any:
    return op(x, *map(dict(zip(names, vectors)).get, order), **params)


_AFFINE = (("scale", "bias"), ("scale",), ("bias",), ())
_EPSILON = {"epsilon": _ODD}


def _flax_norms() -> Iterator[Pattern]:
    for names, fast in itertools.product(_AFFINE, (True, False)):
        written = partial(_flax_norm, "LayerNorm", names, use_fast_variance=fast)
        call = partial(_with_named, norms.layer_norm, _AFFINE[0], names, fast_variance=fast)
        yield Pattern(norms.layer_norm, written, {"rsqrt"}, (VECTOR,) * len(names), _EPSILON, call=call)
    for names in _AFFINE[1::2]:
        written = partial(_flax_norm, "RMSNorm", names)
        yield Pattern(norms.rms_norm, written, {"rsqrt"}, (VECTOR,) * len(names), _EPSILON)
    for names in (("mean", "var", *affine) for affine in _AFFINE):
        written = partial(_flax_norm, "BatchNorm", names, use_running_average=True)
        call = partial(_with_named, norms.batch_norm, ("mean", "var", *_AFFINE[0]), names)
        # With fixed statistics, td.grad has computed the root before it looks.
        yield Pattern(norms.batch_norm, written, {"sub"}, (VECTOR,) * len(names), _EPSILON, "features", call)


def _norm(spread: Any, inverse: bool, x: Array, *vectors: Array, epsilon: float) -> Array:
    """Layer norm given a variance, and RMS norm given none."""
    centred = x - x.mean(-1, keepdims=True) if spread else x
    total = (spread(x, -1, keepdims=True) if spread else (x**2).mean(-1, keepdims=True)) + epsilon
    y = centred * lax.rsqrt(total) if inverse else centred / jnp.sqrt(total)
    return functools.reduce(lambda y, step: step[0](y, step[1]), zip((jnp.multiply, jnp.add), vectors), y)


def _norms_by_hand() -> Iterator[Pattern]:
    layer_norm = partial(norms.layer_norm, fast_variance=False)
    for spread, inverse in itertools.product((jnp.var, _variance, None), (True, False)):
        written, telltale = _widening(partial(_norm, spread, inverse)), "rsqrt" if inverse else "sqrt"
        op, call = (norms.layer_norm, layer_norm) if spread else (norms.rms_norm, None)
        for vectors in range(3 if spread else 2):
            yield Pattern(op, written, {telltale}, (VECTOR,) * vectors, _EPSILON, call=call)


def _lookups() -> Iterator[Pattern]:
    yield Pattern(
        lookups.dropout,
        lambda x, mask, keep: lax.select(mask, x / keep, jnp.zeros_like(x)),
        {"select_n"},
        (MASK,),
        {"keep": _ODD},
        call=lambda x, mask, keep: lookups.dropout(x, mask, 1 - keep),
        accepts=lambda keep: 1e-3 < keep < 1,
    )
    picked = lambda x, labels: jnp.take_along_axis(x, labels[..., None], -1).squeeze(-1)
    cross_entropy = lookups.softmax_cross_entropy
    yield Pattern(cross_entropy, lambda x, y: jax.nn.logsumexp(x, -1) - picked(x, y), {"gather"}, (LABELS,))
    yield Pattern(cross_entropy, lambda x, y: -(y * jax.nn.log_softmax(x)).sum(-1), {"log"}, (ARRAY,))
    yield Pattern(lookups.nll_loss, lambda x, labels: -picked(x, labels), {"gather"}, (LABELS,))


def _optax_losses() -> Iterator[Pattern]:
    import optax

    op = lookups.softmax_cross_entropy
    yield Pattern(op, optax.softmax_cross_entropy_with_integer_labels, {"gather"}, (LABELS,))
    yield Pattern(op, optax.softmax_cross_entropy, {"log", _CALL}, (ARRAY,))


@functools.cache
def _made(family: Callable[[], Iterator[Pattern]]) -> tuple[Pattern, ...]:
    return tuple(family())


def spellings() -> list[Pattern]:
    """Those of the libraries that the program has loaded, and the others. Larger ones come first."""
    loaded = [
        family for name, family in (("flax", _flax_norms), ("optax", _optax_losses)) if name in sys.modules
    ]
    families = (_norms_by_hand, *loaded, _lookups, _softmaxes, _statistics, _activations)
    return [spelling for family in families for spelling in _made(family)]
