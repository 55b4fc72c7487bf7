"""`tracedispatch demo`: one unedited language model is watched, compiled, trained and sampled."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

from tracedispatch._util.timing import time_alternately, time_call
from tracedispatch.autodiff.grad import value_and_grad
from tracedispatch.bench.contenders import adamw, training_step
from tracedispatch.bench.results import describe, environment
from tracedispatch.cli import UsageError
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.display.reports import Column, Table
from tracedispatch.display.units import duration
from tracedispatch.jit.compiled import jit
from tracedispatch.models import gpt2, pretrained
from tracedispatch.modes.mode import Mode
from tracedispatch.pytorch.errors import UnsupportedTorchError
from tracedispatch.pytorch.from_torch import from_torch
from tracedispatch.pytorch.module import TorchModule


class Setup(NamedTuple):
    model: Any
    origin: str
    loss: Callable[[Any, Any], Any]
    encode: Callable[[str], list[int]]
    write: Callable[[list[int], int], str]
    """Gives the text of so many tokens after these."""
    length: int
    batch: int
    steps: int
    tokens: int
    rate: float


class Census(Mode):
    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()

    def dispatch(self, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        self.calls[op.name] += 1
        return op(*args, **params)


class AtenCensus(Census):
    key = Key.PreDispatch  # where PyTorch's operators are still whole


def _of_gpt2(model: gpt2.GPT2, encode: Any, decode: Callable[[Sequence[int]], str], *sizes: Any) -> Setup:
    next_token = jit(gpt2.likeliest_next, pad=True)
    write = lambda ids, count: decode(gpt2.generate(model, ids, count, next_token, pad=False))
    return Setup(model, "plain Flax", gpt2.next_token_loss, encode, write, *sizes)


def _small() -> Setup:
    config = gpt2.Config(vocabulary=256, positions=512, width=96, layers=2, heads=4)
    encode, decode = lambda text: list(text.encode()), lambda ids: bytes(ids).decode(errors="replace")
    return _of_gpt2(gpt2.GPT2(config, nnx.Rngs(0)), encode, decode, 512, 2, 500, 200, 6e-3)


def _pretrained(source: str) -> Setup:
    try:
        if pretrained.model_type(source) != "gpt2":
            return _from_pytorch(source)
        model, tokenizer = pretrained.load_gpt2(source), pretrained.load_tokenizer(source)
    except (OSError, ImportError, ValueError) as error:
        raise UsageError(str(error)) from None
    encode = lambda text: tokenizer.encode(text).ids
    return _of_gpt2(model, encode, tokenizer.decode, min(128, model.config.positions), 1, 5, 20, 1e-4)


def _from_pytorch(source: str) -> Setup:
    if not (importlib.util.find_spec("torch") and importlib.util.find_spec("transformers")):
        raise UsageError(
            f"{source} needs PyTorch. In the project's folder, run: pip install '.[torch,transformers]'"
        )
    import torch
    import transformers

    source = os.path.expanduser(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    module = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, trust_remote_code=False
    )
    model = from_torch(module)

    def loss(model: Any, ids: Any) -> Any:
        logits = model(ids[:, :-1], use_cache=False).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()

    def write(ids: list[int], count: int) -> str:
        tokens = model.generate([ids], max_new_tokens=count, do_sample=False, num_beams=1)[0].tolist()
        text = lambda ids: str(tokenizer.decode(ids, skip_special_tokens=True))
        return text(tokens).removeprefix(text(ids))  # alone, the first new word might lose its space

    length = min(128, getattr(module.config, "max_position_embeddings", None) or 128)
    origin = f"transformers' {type(module).__name__} from PyTorch"
    return Setup(model, origin, loss, tokenizer.encode, write, length, 1, 5, 20, 1e-4)


def run(options: Namespace) -> None:
    try:
        _run(options)
    except UnsupportedTorchError as error:
        raise UsageError(str(error)) from None


def _run(options: Namespace) -> None:
    text = files("tracedispatch.cli").joinpath("demo_text.txt").read_text(encoding="utf-8")
    prompt = "The lighthouse keeper" if options.prompt is None else options.prompt
    if not prompt:
        raise UsageError("--prompt is empty.")
    setup = _small() if options.model is None else _pretrained(options.model)
    model, steps = setup.model, options.steps or setup.steps
    size = sum(variable.size for _, variable in nnx.to_flat_state(nnx.state(model, nnx.Param)))
    print(f"{options.model or 'A new GPT'}: {size:,} parameters, {setup.origin}.\n{describe(environment())}")

    corpus = np.asarray(setup.encode(text), np.int32)
    batches = _batches(corpus, setup)

    def write(title: str) -> None:
        text = setup.write(setup.encode(prompt), options.tokens or setup.tokens)
        print(f"\n{title}\n  " + (prompt + text).replace("\n", "\n  "), flush=True)

    if is_converted := isinstance(model, TorchModule):
        print("\nCapturing it with torch.export, once for each shape of its inputs", flush=True)
        _watch(AtenCensus(), "one forward pass", lambda: setup.loss(model, batches(0)))
    else:
        passes = lambda: nnx.value_and_grad(setup.loss)(model, corpus[None, :17])
        _watch(Census(), "one forward and backward pass", passes)
    if options.model is not None:
        write("What it writes before fine-tuning")

    schedule = optax.warmup_cosine_decay_schedule(
        setup.rate / 10, setup.rate, steps // 10, steps, setup.rate / 10
    )
    optimizer, step = adamw(model, schedule), jit(training_step(setup.loss, value_and_grad))
    print("\nTraining with td.jit and td.value_and_grad", flush=True)
    first_call, loss = time_call(lambda: step(model, optimizer, batches(0)))
    losses = [float(loss)]
    with tqdm(range(1, steps), initial=1, total=steps, file=sys.stdout, unit="step", mininterval=1) as bar:
        for number in bar:
            losses.append(float(step(model, optimizer, batches(number))))
            bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    print(f"  loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    print(f"\nThe plan\n{step.explain()}")
    write("What it writes after training")

    print("\nOne training step, beside plain JAX", flush=True)
    plain = nnx.jit_partial(
        training_step(setup.loss, nnx.value_and_grad),
        *nnx.clone((model, optimizer)),
        graph=is_converted,
        graph_updates=False,
    )
    contenders = {
        "nnx.jit_partial": functools.partial(plain, batches(0)),
        "td.jit": functools.partial(step, model, optimizer, batches(0)),
    }
    first_calls = {"nnx.jit_partial": time_call(contenders["nnx.jit_partial"])[0], "td.jit": first_call}
    medians = {name: timing.median for name, timing in time_alternately(contenders, 7).items()}
    rows = [
        (name, each, medians["nnx.jit_partial"] / each, first_calls[name]) for name, each in medians.items()
    ]
    columns = Column("median", duration), Column("speed", "{:.2f}x".format), Column("first call", duration)
    print(Table("", [Column(""), *columns], rows).text())


def _watch(census: Census, what: str, run: Callable[[], Any]) -> None:
    with census:
        run()
    print(f"\nWhat a mode saw in {what}: {census.calls.total()} calls")
    for name, count in census.calls.most_common(8):
        print(f"  {count:>5}  {name}")
    print(f"         and {len(census.calls) - 8} other operators", flush=True)


def _batches(corpus: np.ndarray, setup: Setup) -> Callable[[int], Any]:
    """Consecutive windows of the text, which wraps around."""

    def batch(number: int) -> np.ndarray:
        windows = -(-len(corpus) // setup.length)
        starts = (number * setup.batch + np.arange(setup.batch)) % windows * setup.length
        return corpus[(starts[:, None] + np.arange(setup.length + 1)) % len(corpus)]

    return batch
