"""Decoding with SmolLM2 beside llama.cpp, on the same weights in formats of about the same size.

`python -m tracedispatch.bench.llama_cpp` needs the `gguf` package, and `llama-bench` on the path. Arguments
name other builds of that program. Each runs in a process of its own, in turn with ours.
"""

from __future__ import annotations

import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from tracedispatch._util.timing import time_call
from tracedispatch.bench.benchmark import OURS
from tracedispatch.bench.fine_tuning import SMOL_LM
from tracedispatch.bench.kernels import reading
from tracedispatch.pytorch.from_torch import from_torch
from tracedispatch.weights.quantization import quantize

TOKENS, ROUNDS = 96, 5
FORMATS = {"bfloat16": "BF16", "int8": "Q8_0", "4 bits": "Q4_1"}
"""Ours, and llama.cpp's nearest. Q4_1 also has a scale and an offset for each 32 weights."""


def write_gguf(module: Any, kind: str, path: Path) -> None:
    """A Llama without its tokenizer, which `llama-bench` does not use."""
    import gguf  # type: ignore[import-not-found]

    config, stored = module.config, gguf.GGMLQuantizationType[kind]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in module.named_parameters():
        theirs, array = names.get_name(name, [".weight"]), parameter.detach().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # its rotary embedding pairs neighbours
            halves = array.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            array = halves.swapaxes(1, 2).reshape(array.shape)
        if array.ndim == 2:
            writer.add_tensor(theirs, gguf.quantize(array, stored), raw_dtype=stored)
        else:
            writer.add_tensor(theirs, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _their_seconds(program: str, path: Path) -> float:
    """For one token."""
    options = f"-p 0 -n {TOKENS} -r 1 -ngl 0 -t {os.cpu_count()} -o json".split()
    done = subprocess.run([program, "-m", path, *options], capture_output=True, check=True)
    return 1 / float(json.loads(done.stdout)[0]["avg_ts"])


def _our_seconds(model: Any) -> float:
    """`llama-bench` leaves out the prompt, so a call that only reads the prompt is subtracted."""
    prompt = SMOL_LM.inputs(1)["input_ids"][:, :4]
    run = lambda count: model.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)
    return (time_call(lambda: run(TOKENS + 1))[0] - time_call(lambda: run(1))[0]) / TOKENS


def contenders(name: str, programs: list[str], folder: Path) -> dict[str, Callable[[], float]]:
    """For one format. Each gives its seconds for a token."""
    module, path = SMOL_LM.load(), folder / f"{FORMATS[name]}.gguf"
    write_gguf(module, FORMATS[name], path)
    if name == "bfloat16":
        model = from_torch(module.bfloat16())
    else:
        model = quantize(from_torch(module), bits=8 if name == "int8" else 4, report=None)
    _our_seconds(model)  # compiles
    theirs = {program: functools.partial(_their_seconds, program, path) for program in programs}
    limit = reading(sum(x.nbytes for x in jax.tree.leaves(nnx.state(model))))
    at_best = lambda: statistics.median(time_call(limit.call)[0] for _ in range(TOKENS))
    return {OURS: functools.partial(_our_seconds, model), "reading the weights": at_best, **theirs}


def report(name: str, calls: dict[str, Callable[[], float]]) -> None:
    rounds = [[call() for call in calls.values()] for _ in range(ROUNDS)]
    for contender, samples in zip(calls, 1e3 * np.array(rounds).T):
        spread = f"{samples.min():.1f} to {samples.max():.1f}"
        print(f"{name}, {contender}: {statistics.median(samples):.1f} ms a token ({spread})", flush=True)


def main(programs: list[str]) -> None:
    if lacking := [program for program in programs if shutil.which(program) is None]:
        sys.exit(f"There is no program {lacking[0]}. Install llama.cpp, or give the path of its llama-bench.")
    for name in FORMATS:
        with tempfile.TemporaryDirectory() as folder:
            report(name, contenders(name, programs, Path(folder)))


if __name__ == "__main__":
    main(sys.argv[1:] or ["llama-bench"])
