"""The rows on the time that compiling takes: deep models, unrolled loops, and lengths that vary."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from tracedispatch._util.lru import clear_shared
from tracedispatch.autodiff.grad import grad, value_and_grad
from tracedispatch.bench.benchmark import OURS
from tracedispatch.bench.contenders import adamw, training_step
from tracedispatch.bench.runner import Contender, Contenders, Row
from tracedispatch.jit.compiled import jit
from tracedispatch.models.gpt2 import GPT2, Config, next_token_loss

STEPS = 200
LENGTHS = 200


def _cold_row(name: str, description: str, build: Callable[[], Contenders], rounds: int) -> Row:
    """Each call starts with no trace and no program in any cache."""

    def forget() -> None:
        jax.clear_caches()
        clear_shared()
        gc.collect()

    return Row(name, description, build, rounds, before=forget)


def training(layers: int, width: int, *, is_first: bool = True) -> Contenders:
    """The state is made beforehand."""
    model = GPT2(Config(vocabulary=256, positions=128, width=width, layers=layers, heads=4), nnx.Rngs(0))
    state, ids = (model, adamw(model)), jax.random.randint(jax.random.key(0), (2, 129), 0, 256)

    def contender(compile: Callable[..., Any], differentiate: Callable[..., Any], role: Any) -> Contender:
        new = lambda: functools.partial(
            compile(training_step(next_token_loss, differentiate)), *nnx.clone(state), ids
        )
        return Contender((lambda: new()()) if is_first else new(), role)

    return {
        "nnx.jit": contender(nnx.jit, nnx.value_and_grad, "baseline"),
        OURS: contender(jit, value_and_grad, "ours"),
    }


def _diffusion(params: Any, u: Array, _: Any) -> Array:
    return u + 0.1 * params * (jnp.roll(u, 1) + jnp.roll(u, -1) - 2 * u) + 0.01 * jnp.sin(u)  # type: ignore[no-any-return]


def _recurrence(weights: Any, h: Array, x: Array) -> Array:
    return jnp.tanh(h @ weights[0] + x @ weights[1])


def unrolled(name: str, steps: int = STEPS) -> Contenders:
    normal = lambda *shape: jax.random.normal(jax.random.key(len(shape)), shape)
    step, *args = {
        "diffusion": (_diffusion, jnp.float32(1), normal(256), None),
        "rnn": (
            _recurrence,
            [normal(64, 64) / 8, normal(64, 64).T / 8],
            normal(16, 64),
            normal(steps, 16, 64),
        ),
    }[name]

    def in_python(params: Any, state: Array, xs: Any) -> Array:
        for at in range(steps):
            state = step(params, state, None if xs is None else xs[at])
        return (state**2).sum()

    def as_scan(params: Any, state: Array, xs: Any) -> Array:
        return (lax.scan(lambda state, x: (step(params, state, x), None), state, xs, steps)[0] ** 2).sum()

    return {
        "jax.jit, lax.scan": Contender(lambda: jax.jit(jax.grad(as_scan))(*args), "baseline"),
        OURS: Contender(lambda: jit(grad(in_python))(*args), "ours"),
        f"{OURS}, jax.grad": Contender(lambda: jit(jax.grad(in_python))(*args), "other"),
    }


def lengths(count: int = LENGTHS, longest: int = 512) -> Contenders:
    config = Config(vocabulary=256, positions=longest, width=128, layers=2, heads=4)
    structure, state = nnx.split(GPT2(config, nnx.Rngs(0)))
    random = np.random.default_rng(0)
    texts = [
        random.integers(256, size=(1, size + 1), dtype=np.int32)
        for size in random.permutation(longest)[:count]
    ]

    def all_lengths(compile: Callable[..., Any]) -> list[Array]:
        compiled = compile(lambda state, ids: nnx.merge(structure, state)(ids))
        return [compiled(state, ids) for ids in texts]

    return {
        "jax.jit": Contender(lambda: all_lengths(jax.jit), "baseline"),
        OURS: Contender(lambda: all_lengths(functools.partial(jit, pad=True)), "ours"),
    }


def _rows() -> Iterator[Row]:
    for suffix, layers, width in (
        ("4", 4, 256),
        ("48", 48, 256),
        ("48-narrow", 48, 64),
        ("48-wide", 48, 512),
    ):
        description = f"tracing and compiling an AdamW step of GPT-2: {layers} layers, {width} wide"
        yield _cold_row(
            f"first-call-{suffix}",
            description,
            functools.partial(training, layers, width),
            5 if layers < 48 else 2,
        )
        if "-" in suffix:
            later = functools.partial(training, layers, width, is_first=False)
            yield Row(f"later-calls-{suffix}", "that step, once it is compiled", later, 15)
    for name, what in (("diffusion", "a stencil on 256 points"), ("rnn", "a recurrent layer, 64 wide")):
        description = f"the first call of the gradient of a Python loop: {STEPS} steps of {what}"
        yield _cold_row(f"first-call-{name}", description, functools.partial(unrolled, name), 5)
    description = f"GPT-2 with 2 layers, 128 wide, on {LENGTHS} lengths from 1 to 512, compilation included"
    yield _cold_row("pad-lengths", description, lengths, 1)


ROWS = tuple(_rows())
