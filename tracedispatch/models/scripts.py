"""Functions as people write them for eager JAX: they branch on arrays, count, and log."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from tracedispatch.models.gpt2 import GPT2, Config, next_token_loss

WARM_UP = 20


def embedded(model: GPT2, ids: Array) -> Array:
    return model.tokens(ids) + model.positions(jnp.arange(ids.shape[-1]))


def is_sure(x: Array, threshold: Array) -> Array:
    return jnp.abs(x).mean() > threshold


def exit_early(model: GPT2, ids: Array, threshold: Array) -> Array:
    x = embedded(model, ids)
    for block in model.blocks:
        x = block(x)
        if is_sure(x, threshold):
            break
    return model.tokens.attend(model.norm(x))


def loss_of_chosen(model: GPT2, ids: Array) -> Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(model(ids), ids)
    return losses[ids % 2 == 0].mean()  # type: ignore[no-any-return]


class Trainer:
    """Each of its steps does the same update, with a learning rate that warms up."""

    def __init__(self, config: Config, value_and_grad: Callable[..., Any] = nnx.value_and_grad) -> None:
        self.model = GPT2(config, nnx.Rngs(0))
        self.optimizer = nnx.Optimizer(self.model, optax.sgd(0.01, momentum=0.9), wrt=nnx.Param)
        self.value_and_grad = value_and_grad
        self.steps = 0
        self.log: list[str] = []

    def pure_step(self, ids: Array) -> Array:
        warm_up = jnp.minimum(1.0, (self.optimizer.step[...] + 1) / WARM_UP)
        loss, grads = self.value_and_grad(next_token_loss)(self.model, ids)
        self.optimizer.update(self.model, jax.tree.map(lambda g: g * warm_up, grads))
        return loss  # type: ignore[no-any-return]

    def step(self, ids: Array) -> float:
        self.steps += 1
        warm_up = min(1.0, self.steps / WARM_UP)
        loss, grads = self.value_and_grad(next_token_loss)(self.model, ids)
        self.optimizer.update(self.model, jax.tree.map(lambda g: g * warm_up, grads))
        if self.steps % 5 == 0:
            self.log.append(f"step {self.steps}: {loss:.3f}")
        return loss.item()  # type: ignore[no-any-return]

    def step_to_a_float(self, ids: Array) -> float:
        return self.pure_step(ids).item()  # type: ignore[no-any-return]

    def step_that_logs_once(self, ids: Array) -> Array:
        loss = self.pure_step(ids)
        if self.optimizer.step[...] == 1:
            self.log.append(f"first loss: {loss:.3f}")
        return loss


def step_function(trainer: Trainer) -> Callable[[Array], float]:
    """`Trainer.step`, with its state in a closure."""
    model, optimizer, log, steps = trainer.model, trainer.optimizer, trainer.log, 0

    def step(ids: Array) -> float:
        nonlocal steps
        steps += 1

        def loss_of(model: GPT2) -> Array:
            return next_token_loss(model, ids)

        loss, grads = trainer.value_and_grad(loss_of)(model)
        warm_up = min(1.0, steps / WARM_UP)
        optimizer.update(model, jax.tree.map(lambda g: g * warm_up, grads))
        if steps % 5 == 0:
            log.append(f"step {steps}: {loss:.3f}")
        return loss.item()  # type: ignore[no-any-return]

    return step


class Scaler:
    """A plain object with a pure method."""

    def __init__(self) -> None:
        self.scale, self.shift = 2.0, jnp.ones(8)

    def apply(self, x: Array) -> Array:
        return x * self.scale + self.shift


SETTINGS = {"scale": 2.0, "shift": 1.0, "squash": False}


def scaled(x: Array, y: Array) -> Array:
    z = x * SETTINGS["scale"] + y + SETTINGS["shift"]
    return jnp.tanh(z) if SETTINGS["squash"] else z
