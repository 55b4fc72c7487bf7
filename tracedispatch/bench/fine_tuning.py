"""The rows on SmolLM2 with adapted and quantized weights, and the figures for it that are no times.

`python -m tracedispatch.bench.fine_tuning text.txt` prints the sizes, the perplexities on that text, the
accuracy of MiniLM's embeddings, and the losses and the memory of LoRA steps beside PEFT's.
It needs `peft` and `torchao`.
"""

from __future__ import annotations

import copy
import functools
import importlib.util
import math
import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from tracedispatch.bench.benchmark import OURS
from tracedispatch.bench.contenders import adamw, training_step
from tracedispatch.bench.converted import NEW_TOKENS, Model
from tracedispatch.bench.runner import Contender, Contenders, Row
from tracedispatch.dispatch.values import Value
from tracedispatch.jit.compiled import jit
from tracedispatch.pytorch.from_torch import from_torch
from tracedispatch.weights.finding import Copy, bytes_in
from tracedispatch.weights.peft_files import load_lora
from tracedispatch.weights.quantization import quantize

TOKENS, RATE, GROUP_SIZE = 512, 1e-4, 32
SMOL_LM = Model("HuggingFaceTB/SmolLM2-135M", "CausalLM", {"input_ids": (TOKENS,)}, 1)
MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
FORMS: dict[str, dict[str, Any]] = {
    "int8": {},
    "int8 with int8 activations": {"activations": True},
    f"4 bits, groups of {GROUP_SIZE}": {"bits": 4, "group_size": GROUP_SIZE},
}


def _loss(model: Any, ids: Any) -> Any:
    return model(ids, labels=ids, use_cache=False).loss


def _with_peft(module: Any) -> Any:
    import peft
    import torch

    torch.manual_seed(0)
    return peft.get_peft_model(module, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))


def _their_step(model: Any, ids: np.ndarray) -> Callable[[], Any]:
    import torch

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, tensor = torch.optim.AdamW(trained, RATE, weight_decay=1e-4), torch.tensor(ids).long()

    def step() -> Any:
        (loss := _loss(model, tensor)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach().numpy()

    return step


def _our_step(model: Any, ids: np.ndarray) -> Any:
    step = jit(training_step(_loss, nnx.value_and_grad))
    return functools.partial(step, model, adamw(model, RATE), jnp.asarray(ids))


def lora_step(batch: int = 1) -> Contenders:
    """Both start from the factors that PEFT drew."""
    module, ids = SMOL_LM.load(), SMOL_LM.inputs(batch)["input_ids"]
    converted, theirs = from_torch(module), _with_peft(module)
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder, save_embedding_layers=False)
        ours = load_lora(converted, folder)
    step = _our_step(ours, ids)
    return {
        "PEFT": Contender(_their_step(theirs, ids), "baseline"),
        OURS: Contender(step, "ours", lambda: step.func.lower(*step.args)),
    }


def decoding(batch: int = 1) -> Contenders:
    """The two models choose other tokens, so the results are only their shapes."""
    model, prompt = from_torch(SMOL_LM.load()), SMOL_LM.inputs(batch)["input_ids"][:, :4]
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    run = lambda small: lambda: np.asarray(small.generate(prompt, **options)).shape
    return {
        f"{OURS}, int8": Contender(run(quantize(model, report=None)), "baseline"),
        OURS: Contender(run(quantize(model, bits=4, report=None)), "ours"),
    }


ROWS = (
    Row("torch-decode-int4", f"{NEW_TOKENS} greedy tokens from {SMOL_LM.source} in 4 bits", decoding, 10),
    *[Row("torch-lora", f"AdamW step of rank 8 on its linear layers, on {TOKENS} tokens", lora_step, 10)]
    * bool(importlib.util.find_spec("peft")),
)


def perplexities(ids: np.ndarray) -> Iterator[tuple[str, float, float]]:
    """Each form's name, the size of its quantized matrices over theirs in float32, and its perplexity."""
    module, loss = SMOL_LM.load(), jit(_loss)
    perplexity = lambda model: math.exp(np.mean([loss(model, jnp.asarray(row[None])) for row in ids]))
    yield "float32", 1, perplexity(model := from_torch(module))
    for name, options in FORMS.items():
        small = quantize(model, **options, report=None)
        values = [weight.value for weight in Copy(small).weights if isinstance(weight.value, Value)]
        yield name, bytes_in(values) / sum(4 * value.size for value in values), perplexity(small)
    for kind in ("ASYMMETRIC", "SYMMETRIC"):
        yield f"torchao, {kind.lower()}", math.nan, _in_pytorch(_rounded_by_torchao(module, kind), ids)


def cosines(text: str, count: int = 64) -> Iterator[tuple[str, np.ndarray]]:
    """For each form, how near MiniLM's embeddings of the text's first paragraphs are to those in float32."""
    import transformers

    paragraphs = [each for each in text.split("\n\n") if len(each) > 40][:count]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINI_LM)
    inputs = tokenizer(paragraphs, padding=True, truncation=True, max_length=128, return_tensors="np")

    @jit
    def embed(model: Any, inputs: dict[str, Any]) -> Any:
        total = (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
        return total / jnp.linalg.norm(total, axis=1, keepdims=True)

    model = from_torch(transformers.AutoModel.from_pretrained(MINI_LM).eval())
    exact = embed(model, dict(inputs))
    for name, options in FORMS.items():
        yield name, np.asarray(embed(quantize(model, **options, report=None), dict(inputs)) * exact).sum(1)


def _in_pytorch(module: Any, ids: np.ndarray) -> float:
    import torch

    with torch.no_grad():
        return math.exp(np.mean([_loss(module, torch.tensor(row[None]).long()).item() for row in ids]))


def _rounded_by_torchao(module: Any, kind: str) -> Any:
    """A copy whose matrices have the values that torchao's 4 bits stand for."""
    import torch
    from torchao.quantization import IntxUnpackedToInt8Tensor, MappingType  # type: ignore[import-not-found]

    for parameter in (module := copy.deepcopy(module)).parameters():
        if parameter.ndim == 2:
            small = IntxUnpackedToInt8Tensor.from_hp(
                parameter.data, (1, GROUP_SIZE), torch.int4, mapping_type=MappingType[kind]
            )
            parameter.data = small.dequantize()
    return module


def _train_alone(name: str, ids: np.ndarray, folder: str) -> tuple[list[float], int]:
    """The losses of some steps, and the most memory that this process has had, in KiB on Linux."""
    if name == "PEFT":
        (model := _with_peft(SMOL_LM.load())).save_pretrained(folder, save_embedding_layers=False)
        step = _their_step(model, ids)
    else:
        step = _our_step(load_lora(from_torch(SMOL_LM.load()), folder), ids)
    return [float(step()) for _ in range(5)], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(path: str, windows: str = "16") -> None:
    import transformers

    text = Path(path).read_text("utf-8")
    tokens = transformers.AutoTokenizer.from_pretrained(SMOL_LM.source)(text).input_ids
    count = min(len(tokens) // TOKENS, int(windows))
    ids = np.array(tokens[: count * TOKENS], np.int32).reshape(count, TOKENS)
    with tempfile.TemporaryDirectory() as folder:
        for name in ("PEFT", OURS):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as alone:
                losses, most = alone.submit(_train_alone, name, ids[:1], folder).result()
            print(
                f"{name}: losses {np.round(losses, 5)}, at most {most / 2**20:.2f} GiB resident", flush=True
            )
    for name, share, perplexity in perplexities(ids):
        size = "" if math.isnan(share) else f", {share:.3f} of the size"
        print(f"{name}: perplexity {perplexity:.3f} on {ids.size:,} tokens{size}", flush=True)
    for name, each in cosines(text):
        print(f"{name}: MiniLM's embeddings at a cosine of {each.mean():.4f}, and at least {each.min():.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
