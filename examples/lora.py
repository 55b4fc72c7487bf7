"""LoRA as a `td.Value`: fine-tune an unedited model through small factors beside its frozen weights.

Run it as `python examples/lora.py [model]`. It needs the `hub` extra.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import tracedispatch as td
from tracedispatch.models.gpt2 import next_token_loss
from tracedispatch.models.pretrained import load_gpt2, load_tokenizer

Factors = dict[tuple[Any, ...], tuple[jax.Array, jax.Array]]


class LoRA(td.Value):
    """The matrix `base + down @ up`. The base may be a value itself, such as int8 weights."""

    def __init__(self, base: Any, down: jax.Array, up: jax.Array) -> None:
        self.base, self.down, self.up = base, down, up

    @property
    def aval(self) -> Any:
        return jax.ShapeDtypeStruct((self.down.shape[0], self.up.shape[1]), self.up.dtype)

    def materialize(self) -> jax.Array:
        return td.materialize(self.base) + self.down @ self.up

    @classmethod
    def dispatch(cls, op: td.Operator, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        if op is not td.ops.lax.dot_general or not isinstance(args[1], LoRA):
            return NotImplemented
        x, weights = td.materialize(args[0]), args[1]
        (_, summed), (_, batch) = params["dimension_numbers"]
        if tuple(summed) != (0,) or batch:
            return NotImplemented
        base = op(x, weights.base, **params)
        return base + (op(x, weights.down, **params) @ weights.up).astype(base.dtype)


def new_factors(model: Any, rank: int, key: jax.Array) -> Factors:
    """Factors for each linear layer. They start at zero, so the model is unchanged."""
    layers = [(path, layer) for path, layer in nnx.iter_modules(model) if isinstance(layer, nnx.Linear)]
    return {
        path: (
            jax.random.normal(layer_key, (layer.in_features, rank)) / layer.in_features**0.5,
            jnp.zeros((rank, layer.out_features)),
        )
        for (path, layer), layer_key in zip(layers, jax.random.split(key, len(layers)))
    }


def adapted(model: Any, factors: Factors) -> Any:
    """A copy of the model whose kernels are LoRA values."""
    model = nnx.clone(model)
    for path, layer in nnx.iter_modules(model):
        if path in factors:
            layer.kernel.set_value(LoRA(layer.kernel.get_value(), *factors[path]))
    return model


def fine_tune(
    model: Any, loss: Callable[[Any], jax.Array], steps: int, rank: int = 4
) -> tuple[Factors, list[float]]:
    """Train factors for `loss(model)`. Returns them, and the loss at each step."""
    optimizer, factors = optax.adam(1e-3), new_factors(model, rank, jax.random.key(0))
    state = optimizer.init(factors)

    @td.jit
    def step(model: Any, factors: Factors, state: Any) -> Any:
        value, grads = td.value_and_grad(lambda factors: td.with_values(loss)(adapted(model, factors)))(
            factors
        )
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(factors, updates), state, value

    losses = []
    for _ in range(steps):
        factors, state, value = step(model, factors, state)
        losses.append(float(value))
    return factors, losses


def main(source: str = "distilbert/distilgpt2") -> None:
    model, tokenizer = load_gpt2(source), load_tokenizer(source)
    ids = jnp.array([tokenizer.encode("The compiler traced the model and").ids])
    factors, losses = fine_tune(model, lambda model: next_token_loss(model, ids), steps=8)
    count = sum(leaf.size for leaf in jax.tree.leaves(factors))
    print(f"{count:,} trained parameters, loss {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
