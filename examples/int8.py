"""Int8 weights as a `td.Value`: an unedited model runs on a quarter of its weights' bytes.

Run it as `python examples/int8.py [model]`. It needs the `hub` extra.
"""

from __future__ import annotations

import sys
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import tracedispatch as td
from tracedispatch.models.gpt2 import generate, likeliest_next, next_token_loss
from tracedispatch.models.pretrained import load_gpt2, load_tokenizer


class Int8(td.Value):
    """A matrix, or a stack of them, as 8-bit integers with one scale for each column."""

    stacks = True

    def __init__(self, weights: jax.Array) -> None:
        peak = jnp.abs(weights).max(-2, keepdims=True)
        self.scale = jnp.where(peak > 0, peak / 127, 1)
        self.codes = jnp.round(weights / self.scale).astype(jnp.int8)

    @property
    def aval(self) -> Any:
        return jax.ShapeDtypeStruct(self.codes.shape, self.scale.dtype)

    def materialize(self) -> jax.Array:
        return self.codes * self.scale

    @classmethod
    def dispatch(cls, op: td.Operator, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        if op is not td.ops.lax.dot_general or not isinstance(args[1], Int8):
            return NotImplemented
        x, weights = args
        (_, summed), (_, batch) = params["dimension_numbers"]
        if weights.codes.ndim != 2 or tuple(summed) != (0,) or batch:
            return NotImplemented
        # Each column has one scale, so it can be applied to the product, which is much smaller.
        product = td.materialize(op(x, weights.codes.astype(weights.scale.dtype), **params))
        return product * weights.scale[0].astype(product.dtype)


def quantized(model: Any) -> Any:
    """A copy of an NNX model with the kernels of its linear layers in int8."""
    model = nnx.clone(model)
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, nnx.Linear):
            layer.kernel.set_value(Int8(layer.kernel[...]))
    return model


def main(source: str = "distilbert/distilgpt2") -> None:
    model, tokenizer = load_gpt2(source), load_tokenizer(source)
    prompt = tokenizer.encode("The compiler traced the model and").ids
    loss, next_token = td.jit(next_token_loss), td.jit(likeliest_next)
    for name, variant in (("float32", model), ("int8", quantized(model))):
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(nnx.state(variant.blocks)))
        text = tokenizer.decode(generate(variant, prompt, 6, next_token))
        print(f"{name}: blocks {size / 1e6:.0f} MB, loss {loss(variant, jnp.array([prompt])):.3f}, {text!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
