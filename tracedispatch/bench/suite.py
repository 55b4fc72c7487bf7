"""The rows of the benchmark."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from flax import nnx
from jax import Array

from tracedispatch.api.grad import value_and_grad
from tracedispatch.api.jit import jit
from tracedispatch.bench.runner import Contenders, Row
from tracedispatch.dispatch.modes import Mode
from tracedispatch.models.gpt2 import GPT2, Config, next_token_loss

TRANSFORMER = Config(vocabulary=1024, positions=1024, width=256, layers=4, heads=4)
BATCH = 2


def training_step(differentiate: Callable[..., Any]) -> Callable[[GPT2, nnx.Optimizer, Array], Array]:
    def train_step(model: GPT2, optimizer: nnx.Optimizer, ids: Array) -> Array:
        loss, gradients = differentiate(next_token_loss)(model, ids)
        optimizer.update(model, gradients)
        return loss  # type: ignore[no-any-return]

    return train_step


def adamw(model: GPT2, rate: Any = 1e-3) -> nnx.Optimizer:
    return nnx.Optimizer(model, optax.adamw(rate), wrt=nnx.Param)


def _tokens(config: Config, length: int) -> Array:
    return jax.random.randint(jax.random.key(0), (BATCH, length), 0, config.vocabulary)


def forward(config: Config = TRANSFORMER) -> Contenders:
    model, ids = GPT2(config, nnx.Rngs(0)), _tokens(config, config.positions)

    def logits(model: GPT2, ids: Array) -> Array:
        return model(ids)

    return {
        "nnx.jit_partial": functools.partial(nnx.jit_partial(logits, model, graph=False), ids),
        "td.jit": functools.partial(jit(logits), model, ids),
    }


def training(config: Config = TRANSFORMER) -> Contenders:
    ids = _tokens(config, config.positions + 1)

    def state() -> tuple[GPT2, nnx.Optimizer]:
        model = GPT2(config, nnx.Rngs(0))
        return model, adamw(model)

    plain, ours = training_step(nnx.value_and_grad), training_step(value_and_grad)
    return {
        "nnx.jit_partial": functools.partial(nnx.jit_partial(plain, *state(), graph=False), ids),
        "td.jit, td.value_and_grad": functools.partial(jit(ours), *state(), ids),
        "td.jit, nnx.value_and_grad": functools.partial(jit(plain), *state(), ids),
    }


def _eager_and_under_a_mode(fn: Callable[[], Any], repeats: int) -> Contenders:
    def repeated() -> Any:
        for _ in range(repeats):
            out = fn()
        return out

    return {"eager JAX": repeated, "pass-through mode": Mode()(repeated)}


def mode_on_transformer() -> Contenders:
    config = Config(vocabulary=256, positions=32, width=64, layers=2, heads=4)
    model, ids = GPT2(config, nnx.Rngs(0)), _tokens(config, config.positions)
    return _eager_and_under_a_mode(lambda: model(ids), 10)


def mode_on_addition() -> Contenders:
    x = jax.numpy.ones(8)
    return _eager_and_under_a_mode(lambda: x + x, 1000)


_MODEL = f"4 layers, 256 wide, 4 heads, vocabulary 1024, {BATCH} x 1024 tokens, float32"
ROWS = {
    row.name: row
    for row in (
        Row("transformer-forward", f"causal transformer: {_MODEL}", forward),
        Row("transformer-train", f"AdamW step of that transformer: {_MODEL}", training),
        Row(
            "mode-transformer",
            "10 eager forward passes: 2 layers, 64 wide, 2 x 32 tokens",
            mode_on_transformer,
        ),
        Row("mode-add", "1,000 eager x + x on 8 elements", mode_on_addition),
    )
}
