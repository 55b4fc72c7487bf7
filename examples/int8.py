"""An unedited model on int8 weights. Run it as `python examples/int8.py [model]`, with the `hub` extra."""

import sys

import jax.numpy as jnp

import tracedispatch as td
from tracedispatch.models.gpt2 import generate, likeliest_next, next_token_loss
from tracedispatch.models.pretrained import load_gpt2, load_tokenizer


def main(source: str = "distilbert/distilgpt2") -> None:
    model, tokenizer = load_gpt2(source), load_tokenizer(source)
    prompt = tokenizer.encode("The compiler traced the model and").ids
    for name, variant in (("float32", model), ("int8", td.quantize(model))):
        text = tokenizer.decode(generate(variant, prompt, 6, td.jit(likeliest_next)))
        print(f"{name}: loss {td.jit(next_token_loss)(variant, jnp.array([prompt])):.3f}, {text!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
