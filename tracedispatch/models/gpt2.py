"""GPT-2, as an ordinary NNX model."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array


@dataclasses.dataclass(frozen=True)
class Config:
    """The defaults are those of the smallest GPT-2."""

    vocabulary: int = 50257
    positions: int = 1024
    width: int = 768
    layers: int = 12
    heads: int = 12
    hidden: int | None = None
    """The width inside the MLP. None means four times `width`."""
    dropout: float = 0.0
    epsilon: float = 1e-5
    approximate_gelu: bool = True

    def __post_init__(self) -> None:
        if self.heads < 1 or self.width % self.heads:
            raise ValueError(f"The width, {self.width}, must be a multiple of the heads, {self.heads}.")


_INIT = nnx.initializers.normal(0.02)
_causal = functools.partial(jax.nn.dot_product_attention, is_causal=True)


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, hidden = config.width, config.hidden or 4 * config.width
        self.heads = config.heads
        self.approximate_gelu = config.approximate_gelu
        self.attention_norm = nnx.LayerNorm(width, epsilon=config.epsilon, rngs=rngs)
        self.qkv = nnx.Linear(width, 3 * width, kernel_init=_INIT, rngs=rngs)
        self.projection = nnx.Linear(width, width, kernel_init=_INIT, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, epsilon=config.epsilon, rngs=rngs)
        self.up = nnx.Linear(width, hidden, kernel_init=_INIT, rngs=rngs)
        self.down = nnx.Linear(hidden, width, kernel_init=_INIT, rngs=rngs)
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs if config.dropout else None)

    def __call__(self, x: Array, attend: Callable[[Array, Array, Array], Array] = _causal) -> Array:
        parts = jnp.split(self.qkv(self.attention_norm(x)), 3, axis=-1)
        attended = attend(*(part.reshape(*x.shape[:-1], self.heads, -1) for part in parts))
        x = x + self.dropout(self.projection(attended.reshape(x.shape)))
        hidden = jax.nn.gelu(self.up(self.mlp_norm(x)), self.approximate_gelu)
        return x + self.dropout(self.down(hidden))


class GPT2(nnx.Module):
    """From token ids [batch, length] to logits [batch, length, vocabulary]. The embedding is tied."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.tokens = nnx.Embed(config.vocabulary, config.width, embedding_init=_INIT, rngs=rngs)
        self.positions = nnx.Embed(config.positions, config.width, embedding_init=_INIT, rngs=rngs)
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs if config.dropout else None)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.layers)])
        self.norm = nnx.LayerNorm(config.width, epsilon=config.epsilon, rngs=rngs)

    def features(self, ids: Array) -> Array:
        if ids.shape[-1] > self.config.positions:
            raise ValueError(f"The model takes at most {self.config.positions} tokens, got {ids.shape[-1]}.")
        x = self.dropout(self.tokens(ids) + self.positions(jnp.arange(ids.shape[-1])))
        for block in self.blocks:
            x = block(x)
        return self.norm(x)

    def __call__(self, ids: Array) -> Array:
        return self.tokens.attend(self.features(ids))


def next_token_loss(model: GPT2, ids: Array) -> Array:
    """The mean cross-entropy of each token given those before it."""
    loss: Array = optax.softmax_cross_entropy_with_integer_labels(model(ids[..., :-1]), ids[..., 1:]).mean()
    return loss


def likeliest_next(model: GPT2, ids: Array, position: Array | int) -> Array:
    """The most likely token after `ids[position]`. What follows that position makes no difference."""
    return model.tokens.attend(model.features(ids[None])[0, position]).argmax()


def generate(
    model: GPT2,
    prompt: Sequence[int],
    count: int,
    step: Callable[..., Array] = likeliest_next,
    *,
    pad: bool = True,
) -> list[int]:
    """The next `count` tokens, greedily. `step` may be `likeliest_next` compiled.

    With `pad`, its shapes never change. Without, it gets the tokens so far.
    """
    if not len(prompt):
        raise ValueError("The prompt must have at least one token.")
    ids = list(prompt)
    size = min(len(ids) + count, model.config.positions)
    for _ in range(count):
        window = ids[-size:]
        padded = np.pad(np.asarray(window, np.int32), (0, size - len(window) if pad else 0))
        ids.append(int(step(model, padded, len(window) - 1)))
    return ids[len(prompt) :]
