"""A model in 8 and in 4 bits. Run it as `python examples/int8.py [model]`, with the `hub` extra."""

import sys

import jax.numpy as jnp

import tracedispatch as td
from tracedispatch.models.gpt2 import generate, likeliest_next, next_token_loss
from tracedispatch.models.pretrained import load_gpt2, load_tokenizer


def main(source: str = "distilbert/distilgpt2") -> None:
    model, tokenizer = load_gpt2(source), load_tokenizer(source)
    prompt = tokenizer.encode("The compiler traced the model and").ids
    variants = {"float32": model, "int8": td.quantize(model), "4 bits": td.quantize(model, bits=4)}
    for name, variant in variants.items():
        text = tokenizer.decode(generate(variant, prompt, 6, td.jit(likeliest_next)))
        print(f"{name}: loss {td.jit(next_token_loss)(variant, jnp.array([prompt])):.3f}, {text!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
