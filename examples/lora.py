"""Fine-tuning low-rank factors. Run it as `python examples/lora.py [model]`, with the `hub` extra."""

import sys
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax

import tracedispatch as td
from tracedispatch.models.gpt2 import next_token_loss
from tracedispatch.models.pretrained import load_gpt2, load_tokenizer


def fine_tune(model: Any, loss: Callable[[Any], Any], steps: int) -> tuple[Any, list[float]]:
    """The trained factors for `loss(model)`, and the loss at each step."""
    optimizer, factors = optax.adam(1e-3), td.lora_factors(td.lora(model, rank=4))
    state, losses = optimizer.init(factors), []
    adapted_loss = lambda factors, model: td.with_values(loss)(td.lora(model, factors=factors))
    gradient = td.jit(td.value_and_grad(adapted_loss))
    for _ in range(steps):
        value, grads = gradient(factors, model)
        updates, state = optimizer.update(grads, state)
        factors, losses = optax.apply_updates(factors, updates), [*losses, float(value)]
    return factors, losses


def main(source: str = "distilbert/distilgpt2") -> None:
    ids = jnp.array([load_tokenizer(source).encode("The compiler traced the model and").ids])
    _, losses = fine_tune(td.quantize(load_gpt2(source)), lambda model: next_token_loss(model, ids), steps=8)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
