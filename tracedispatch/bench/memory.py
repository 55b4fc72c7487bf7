"""The rows that show what a gradient's memory becomes by changing only `jit`, and what a limit costs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from tracedispatch._jax.compiler import memory_of
from tracedispatch.autodiff.grad import value_and_grad
from tracedispatch.bench.benchmark import OURS
from tracedispatch.bench.contenders import on_arrays
from tracedispatch.bench.kernels import normal
from tracedispatch.bench.runner import Contenders, Row
from tracedispatch.models.gpt2 import GPT2, Config, next_token_loss

Loss = Callable[..., Array]


def gradients(loss: Loss, *args: Any) -> Contenders:
    """Both `jit`s around `jax.value_and_grad`, beside ours around our own."""
    own = on_arrays(value_and_grad(loss), *args)[OURS]._replace(role="other")
    return on_arrays(jax.value_and_grad(loss), *args) | {f"{OURS}, td.value_and_grad": own}


def _limited(fraction: float, make: Callable[[], tuple[Any, ...]]) -> Contenders:
    """The limit leaves this fraction of the temporaries that `jax.jit` has."""
    loss, *args = make()
    free = on_arrays(step := jax.value_and_grad(loss), *args)
    temporary, peak = memory_of(free["jax.jit"].lower().compile())
    limited = on_arrays(step, *args, memory_limit=int(peak - (1 - fraction) * temporary))[OURS]
    return free | {OURS: limited, f"{OURS}, no limit": free[OURS]._replace(role="other")}


def _gpt(config: Config, batch: int) -> tuple[Any, ...]:
    ids = jax.random.randint(jax.random.key(0), (batch, config.positions + 1), 0, config.vocabulary)
    return next_token_loss, GPT2(config, nnx.Rngs(0)), ids


def _head(rows: int = 2048, width: int = 512, classes: int = 32768) -> tuple[Any, ...]:
    loss = lambda xw, labels: optax.softmax_cross_entropy_with_integer_labels(xw[0] @ xw[1], labels).mean()
    x, w = normal((rows, width), (width, classes))
    return loss, (x, w * width**-0.5), jax.random.randint(jax.random.key(0), (rows,), 0, classes)


def _mlp(layers: int = 16, width: int = 256, rows: int = 4096) -> tuple[Any, ...]:
    def loss(weights: list[tuple[Array, Array]], x: Array) -> Array:
        for up, down in weights:
            x = x + jnp.tanh(x @ up) @ down
        return jnp.square(x).mean()

    x, *weights = normal((rows, width), *[(width, 4 * width), (4 * width, width)] * layers)
    return loss, [(up / 32, down / 64) for up, down in zip(weights[::2], weights[1::2])], x


def _pairs(count: int = 6000) -> tuple[Any, ...]:
    def energy(points: Array) -> Array:
        squares = jnp.square(points[:, None] - points).sum(-1)
        return (jnp.exp(-squares) / jnp.sqrt(1 + squares)).mean()

    return energy, *normal((count, 3))


_SHALLOW = Config(vocabulary=1024, positions=1024, width=256, layers=4, heads=4)
_DEEP = Config(vocabulary=1024, positions=256, width=256, layers=16, heads=4)
ROWS = (
    Row(
        "memory-gpt",
        "the gradient of GPT-2 with 4 layers, 256 wide, on 2 x 1,024 tokens",
        lambda: gradients(*_gpt(_SHALLOW, 2)),
    ),
    Row(
        "memory-loss",
        "the gradient of a product, 512 deep, and the cross-entropy of its 2,048 x 32,768 logits",
        lambda: gradients(*_head()),
    ),
    Row(
        "limit-mlp",
        "the gradient of 16 residual MLP blocks, 256 wide, on 4,096 rows, in a fifth of the temporaries",
        functools.partial(_limited, 1 / 5, _mlp),
    ),
    Row(
        "limit-gpt",
        "the same for GPT-2 with 16 layers, 256 wide, on 8 x 256 tokens",
        functools.partial(_limited, 1 / 5, functools.partial(_gpt, _DEEP, 8)),
    ),
    Row(
        "limit-pairs",
        "the gradient of an energy of all pairs of 6,000 points, in a twentieth",
        functools.partial(_limited, 1 / 20, _pairs),
    ),
)
