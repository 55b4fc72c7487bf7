"""Quantize a model, fine-tune it, save it, load it without its float weights, merge it, and generate.

Run it as `python examples/lora.py [model] [folder]`, with the `hub` extra.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import optax
from flax import nnx

import tracedispatch as td
from tracedispatch.models.gpt2 import GPT2, generate, likeliest_next, next_token_loss
from tracedispatch.models.pretrained import load_gpt2, load_tokenizer

TEXT = "The compiler traced the model and found a lighthouse keeper inside."


def fine_tune(model: Any, loss: Callable[[Any], Any], steps: int) -> tuple[Any, list[float]]:
    """An adapted copy of the model that is trained on `loss(model)`, and the loss at each step."""
    adapted = td.lora(model, rank=4, alpha=8)
    optimizer = nnx.Optimizer(adapted, optax.adam(5e-4), wrt=nnx.LoRAParam)

    @td.jit
    def step(model: Any, optimizer: nnx.Optimizer) -> Any:
        value, grads = nnx.value_and_grad(loss)(model)
        optimizer.update(model, grads)
        return value

    return adapted, [float(step(adapted, optimizer)) for _ in range(steps)]


def main(source: str = "distilbert/distilgpt2", folder: str | None = None) -> None:
    tokenizer, small = load_tokenizer(source), td.quantize(load_gpt2(source), bits=4)
    ids = tokenizer.encode(TEXT).ids
    adapted, losses = fine_tune(small, lambda model: next_token_loss(model, jnp.array([ids])), steps=25)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")

    with tempfile.TemporaryDirectory() as temporary:
        path = Path(folder or temporary) / "model.safetensors"
        td.save_weights(adapted, path)  # the 4-bit weights and the factors
        td.save_lora(adapted, path.parent / "adapter")  # the factors alone
        # Another process would begin here. It needs only the model's shapes.
        loaded = td.load_weights(nnx.eval_shape(lambda: GPT2(small.config, nnx.Rngs(0))), path)
        print(f"{path.name} has {path.stat().st_size / 2**20:.0f} MiB")

    for name, model in (("before", small), ("after", td.merge_lora(loaded))):
        text = tokenizer.decode(ids[:3] + generate(model, ids[:3], len(ids) - 3, td.jit(likeliest_next)))
        print(f"{name}: {text!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
