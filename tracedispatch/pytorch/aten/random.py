"""Random draws. ATen's schemas have no key, so these take theirs from the stream of the model that runs."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tracedispatch import ops
from tracedispatch.pytorch.aten.promotion import cast, long, result_type
from tracedispatch.pytorch.aten.registry import aten
from tracedispatch.pytorch.aten.shapes import sizes

Stream = Callable[[], Array]
_stream: contextvars.ContextVar[Stream | None] = contextvars.ContextVar("stream", default=None)


@contextlib.contextmanager
def drawing_from(stream: Stream | None) -> Iterator[None]:
    token = _stream.set(stream)
    try:
        yield
    finally:
        _stream.reset(token)


def next_key() -> Array:
    if (stream := _stream.get()) is None:
        raise ValueError(
            "This draws random numbers, but only the model that td.from_torch returned has a stream. Call "
            "its submodule with rngs=model.rngs, or turn dropout off with model.eval()."
        )
    return stream()


@aten("native_dropout")
def dropout(x: Array, rate: float, train: bool | None) -> list[Array]:
    if train is False or rate == 0:
        return [x, jnp.ones(x.shape, bool)]
    keep = jax.random.bernoulli(next_key(), 1 - rate, x.shape)
    return [ops.nn.dropout(x, keep, rate) if rate < 1 else x * 0, keep]


@aten("rand")
def rand(shape: Sequence[int], dtype: Any) -> Array:
    return jax.random.uniform(next_key(), sizes(shape), dtype or jnp.float32)


@aten("randn")
def randn(shape: Sequence[int], dtype: Any) -> Array:
    return jax.random.normal(next_key(), sizes(shape), dtype or jnp.float32)


@aten("randint.low")
def randint(low: int, high: int, shape: Sequence[int], dtype: Any) -> Array:
    drawn = jax.random.randint(next_key(), sizes(shape), cast(low, long()), cast(high, long()), long())
    return cast(drawn, dtype or long())


@aten("bernoulli.p bernoulli.Tensor bernoulli")
def bernoulli(x: Array, chance: Any = None) -> Array:
    chance = cast(x if chance is None else chance, jnp.float32)
    return cast(jax.random.bernoulli(next_key(), chance, x.shape), x.dtype)


@aten("multinomial")
def multinomial(weights: Array, count: int, replacement: bool) -> Array:
    logits, shape = jnp.log(cast(weights, jnp.float32)), (count, *weights.shape[:-1])
    return cast(jax.random.categorical(next_key(), logits, shape=shape, replace=replacement).T, long())


@aten("normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor")
def normal(mean: Any, deviation: Any) -> Array:
    """As in PyTorch, no gradient reaches the mean or the deviation."""
    shape = jnp.broadcast_shapes(jnp.shape(mean), jnp.shape(deviation))
    return jax.lax.stop_gradient(mean + deviation * randn(shape, result_type(mean, deviation)))


aten("normal.float_float")(lambda mean, deviation, shape, dtype: mean + deviation * randn(shape, dtype))
aten("rand_like")(lambda x, dtype: rand(x.shape, dtype or x.dtype))
aten("randn_like")(lambda x, dtype: randn(x.shape, dtype or x.dtype))
aten("randint")(lambda high, shape, dtype: randint(0, high, shape, dtype))
aten("randint_like")(lambda x, high, dtype: randint(0, high, x.shape, dtype or x.dtype))
aten("randint_like.low_dtype")(lambda x, low, high, dtype: randint(low, high, x.shape, dtype or x.dtype))
aten("randperm")(lambda n, dtype: cast(jax.random.permutation(next_key(), n), dtype or long()))
aten("uniform")(lambda x, low, high: low + (high - low) * rand(x.shape, x.dtype))
aten("normal_functional")(lambda x, mean, deviation: mean + deviation * randn(x.shape, x.dtype))
aten("exponential")(lambda x, rate: jax.random.exponential(next_key(), x.shape, x.dtype) / rate)
