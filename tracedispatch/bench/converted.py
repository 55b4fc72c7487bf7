"""The rows on PyTorch models under `td.from_torch`, with their published weights, beside PyTorch itself."""

from __future__ import annotations

import copy
import functools
import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from tracedispatch.autodiff.grad import value_and_grad
from tracedispatch.bench.benchmark import OURS
from tracedispatch.bench.contenders import training_step
from tracedispatch.bench.runner import Contender, Contenders, Row
from tracedispatch.jit.compiled import jit
from tracedispatch.pytorch.from_torch import from_torch

RATE = 1e-5
NEW_TOKENS = 64
SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Model(NamedTuple):
    source: str
    head: str
    """What follows `AutoModelFor` in the name of the class that loads it."""
    shapes: Mapping[str, tuple[int, ...]]
    """Of one example's inputs."""
    batch: int

    def load(self) -> Any:
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        module = getattr(transformers, f"AutoModelFor{self.head}").from_pretrained(
            self.source, dtype=torch.float32
        )
        return module.eval()

    def inputs(self, batch: int) -> dict[str, np.ndarray]:
        random = np.random.default_rng(0)
        return {
            name: random.integers(1000, 30_000, (batch, *shape), np.int32)
            if name.endswith("ids")
            else random.standard_normal((batch, *shape), np.float32)
            for name, shape in self.shapes.items()
        }


def _logits(model: Any, inputs: dict[str, Any]) -> Any:
    return model(
        **inputs, **({"use_cache": False} if getattr(model, "generation_config", None) else {})
    ).logits


def _beside_pytorch(ours: Contender, method: str, module: Any, *args: Any) -> Contenders:
    """`torch.compile` is the baseline. Convolutions get the layout in which PyTorch is quicker."""
    import torch

    from tracedispatch.bench import pytorch

    make = lambda: copy.deepcopy(module).to(memory_format=torch.channels_last)
    found = {name: getattr(pytorch, method)(make(), way, *args) for name, way in pytorch.WAYS.items()}
    return {"torch.compile": found.pop("torch.compile")._replace(role="baseline"), **found, OURS: ours}


def forward(model: Model, batch: int) -> Contenders:
    module, inputs = model.load(), model.inputs(batch)
    call = functools.partial(jit(_logits), from_torch(module), jax.tree.map(jnp.asarray, inputs))
    return _beside_pytorch(Contender(call, "ours"), "forward", module, inputs)


def training(model: Model, batch: int) -> Contenders:
    """An SGD step on the cross-entropy, without dropout and with fixed batch statistics."""
    module, inputs = model.load(), model.inputs(batch)
    converted, arrays = from_torch(module), jax.tree.map(jnp.asarray, inputs)
    *shape, classes = jax.eval_shape(functools.partial(_logits, converted), arrays).shape
    labels = np.random.default_rng(1).integers(classes, size=shape, dtype=np.int32)

    def loss(model: Any, inputs: dict[str, Any], labels: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(_logits(model, inputs), labels).mean()

    step = jit(training_step(loss, value_and_grad), donate_argnums=(0, 1))
    optimizer = nnx.Optimizer(converted, optax.sgd(RATE), wrt=nnx.Param)
    call = functools.partial(step, converted, optimizer, arrays, jnp.asarray(labels))
    return _beside_pytorch(Contender(call, "ours"), "training", module, inputs, labels, RATE)


def generating(batch: int = 1) -> Contenders:
    import torch
    import transformers

    module, tokenizer = MODELS["smollm"].load(), transformers.AutoTokenizer.from_pretrained(SMOL_LM)
    prompt = tokenizer(["A compiler turns a program into machine code. It works in three stages:"] * batch)
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    converted = from_torch(module)
    tensors, arrays = ({name: make(x) for name, x in prompt.items()} for make in (torch.tensor, np.array))
    return {
        "transformers": Contender(lambda: module.generate(**tensors, **options).int().numpy(), "baseline"),
        OURS: Contender(lambda: converted.generate(**arrays, **options), "ours"),
    }


_IMAGE = {"pixel_values": (3, 224, 224)}
MODELS = {
    "smollm": Model(SMOL_LM, "CausalLM", {"input_ids": (256,)}, 1),
    "bert": Model("google-bert/bert-base-uncased", "MaskedLM", {"input_ids": (128,)}, 4),
    "vit": Model("google/vit-base-patch16-224", "ImageClassification", _IMAGE, 2),
    "resnet": Model("microsoft/resnet-50", "ImageClassification", _IMAGE, 4),
    "whisper": Model(
        "openai/whisper-tiny", "SpeechSeq2Seq", {"input_features": (80, 3000), "decoder_input_ids": (32,)}, 1
    ),
    "t5": Model("google-t5/t5-small", "Seq2SeqLM", {"input_ids": (128,), "decoder_input_ids": (32,)}, 4),
}


def missing() -> str | None:
    """Why these rows cannot run."""
    if importlib.util.find_spec("torch") and importlib.util.find_spec("transformers"):
        return None
    return "the torch- rows need the package's `torch` and `transformers` extras"


def _rows() -> Iterator[Row]:
    for name, model in MODELS.items():
        shapes = " and ".join(f"{key} {[model.batch, *shape]}" for key, shape in model.shapes.items())
        description = f"{model.source} from PyTorch, on {shapes}"
        yield Row(f"torch-{name}", description, functools.partial(forward, model, batch=model.batch))
        yield Row(
            f"torch-{name}-train", "its SGD step", functools.partial(training, model, batch=model.batch)
        )
    yield Row("torch-generate", f"{NEW_TOKENS} greedy tokens from {SMOL_LM}", generating, most_rounds=5)


ROWS = tuple(_rows())
GROUPS = {
    "PyTorch models' forward passes": [f"torch-{name}" for name in MODELS],
    "PyTorch models' training steps": [f"torch-{name}-train" for name in MODELS],
}
"""The rows whose speeds are averaged."""
