"""`tracedispatch demo`: one unedited Flax GPT is watched, compiled, trained and sampled."""

from __future__ import annotations

import functools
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
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.display.reports import Column, Table
from tracedispatch.display.units import duration
from tracedispatch.jit.compiled import jit
from tracedispatch.models import gpt2, pretrained
from tracedispatch.modes.mode import Mode


class Setup(NamedTuple):
    model: gpt2.GPT2
    encode: Callable[[str], list[int]]
    decode: Callable[[Sequence[int]], str]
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


def _small() -> Setup:
    config = gpt2.Config(vocabulary=256, positions=512, width=96, layers=2, heads=4)
    decode = lambda ids: bytes(ids).decode(errors="replace")
    return Setup(
        gpt2.GPT2(config, nnx.Rngs(0)), lambda text: list(text.encode()), decode, 512, 2, 500, 200, 6e-3
    )


def _pretrained(source: str) -> Setup:
    try:
        model, tokenizer = pretrained.load_gpt2(source), pretrained.load_tokenizer(source)
    except (OSError, ImportError, ValueError) as error:
        raise UsageError(str(error)) from None
    encode = lambda text: tokenizer.encode(text).ids
    return Setup(model, encode, tokenizer.decode, min(128, model.config.positions), 1, 5, 20, 1e-4)


def run(options: Namespace) -> None:
    text = files("tracedispatch.cli").joinpath("demo_text.txt").read_text(encoding="utf-8")
    prompt = "The lighthouse keeper" if options.prompt is None else options.prompt
    if not prompt:
        raise UsageError("--prompt is empty.")
    setup = _small() if options.model is None else _pretrained(options.model)
    model, steps = setup.model, options.steps or setup.steps
    size = sum(variable.size for _, variable in nnx.to_flat_state(nnx.state(model, nnx.Param)))
    print(f"{options.model or 'A new GPT'}: {size:,} parameters, plain Flax.\n{describe(environment())}")

    corpus = np.asarray(setup.encode(text), np.int32)
    next_token = jit(gpt2.likeliest_next, pad=True)

    def write(title: str) -> None:
        ids = gpt2.generate(
            model, setup.encode(prompt), options.tokens or setup.tokens, next_token, pad=False
        )
        print(f"\n{title}\n  " + (prompt + setup.decode(ids)).replace("\n", "\n  "))

    _watch(model, corpus[None, :17])
    if options.model is not None:
        write("What it writes before fine-tuning")

    schedule = optax.warmup_cosine_decay_schedule(
        setup.rate / 10, setup.rate, steps // 10, steps, setup.rate / 10
    )
    optimizer, step = adamw(model, schedule), jit(training_step(gpt2.next_token_loss, value_and_grad))
    batches = _batches(corpus, setup)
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
        training_step(gpt2.next_token_loss, nnx.value_and_grad), *nnx.clone((model, optimizer)), graph=False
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


def _watch(model: gpt2.GPT2, ids: Any) -> None:
    with Census() as census:
        nnx.value_and_grad(gpt2.next_token_loss)(model, ids)
    print(f"\nWhat a mode saw in one forward and backward pass: {census.calls.total()} calls")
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
