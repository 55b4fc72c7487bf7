"""The rows that time the package's own machinery: modes, guards, calls that run Python, the tools."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from tracedispatch.autodiff.grad import value_and_grad
from tracedispatch.bench.runner import Contenders, Row
from tracedispatch.capture.uncached import CALLS_TO_SETTLE
from tracedispatch.jit.compiled import jit
from tracedispatch.models.gpt2 import GPT2, Config, next_token_loss
from tracedispatch.models.scripts import (
    Scaler,
    Trainer,
    embedded,
    exit_early,
    is_sure,
    loss_of_chosen,
    scaled,
    step_function,
)
from tracedispatch.modes.mode import Mode
from tracedispatch.tools.find_nan import find_nan
from tracedispatch.tools.profile import profile

BATCH = 2


def _tokens(config: Config, length: int) -> Array:
    return jax.random.randint(jax.random.key(0), (BATCH, length), 0, config.vocabulary)


def _eager_and_under_a_mode(fn: Callable[[], Any], repeats: int) -> Contenders:
    def repeated() -> Any:
        for _ in range(repeats):
            out = fn()
        return out

    return {"eager JAX": repeated, "pass-through mode": Mode()(repeated)}


def mode_on_transformer() -> Contenders:
    config = Config(vocabulary=256, positions=32, width=64, layers=2, heads=4)
    model, ids = GPT2(config, nnx.Rngs(0)), _tokens(config, config.positions)
    return _eager_and_under_a_mode(lambda: model(ids), 10)


def mode_on_addition() -> Contenders:
    x = jnp.ones(8)
    return _eager_and_under_a_mode(lambda: x + x, 1000)


SMALL = Config(vocabulary=256, positions=32, width=64, layers=4, heads=4)
MEDIUM = Config(vocabulary=1024, positions=128, width=256, layers=4, heads=4)


def exit_early_with_cond(model: GPT2, ids: Array, threshold: Array) -> Array:
    def rest(x: Array, first: int) -> Array:
        x = model.blocks[first](x)
        if first + 1 == len(model.blocks):
            return x
        return jax.lax.cond(is_sure(x, threshold), lambda x: x, lambda x: rest(x, first + 1), x)  # type: ignore[no-any-return]

    x = rest(embedded(model, ids), 0)
    return model.tokens.attend(model.norm(x))


def early_exit(config: Config) -> Contenders:
    model, ids = GPT2(config, nnx.Rngs(0)), _tokens(config, config.positions)
    x, sizes = embedded(model, ids), []
    for block in model.blocks:
        sizes.append(jnp.abs(x := block(x)).mean())
    threshold = (sizes[-3] + sizes[-2]) / 2  # the last block is skipped
    by_hand = nnx.jit_partial(exit_early_with_cond, model, graph=False)
    return {
        "eager JAX": functools.partial(exit_early, model, ids, threshold),
        "nnx.jit_partial, lax.cond": functools.partial(by_hand, ids, threshold),
        "td.jit": functools.partial(jit(exit_early), model, ids, threshold),
        'td.jit, side_effects="once"': functools.partial(
            jit(exit_early, side_effects="once"), model, ids, threshold
        ),
    }


STEP = Config(vocabulary=256, positions=64, width=128, layers=4, heads=4)


def python_steps(config: Config = STEP) -> Contenders:
    """After ten calls each. The timed ones pass the warm-up's end, so a later compilation would show."""
    ids, new = _tokens(config, config.positions), lambda: Trainer(config, value_and_grad)
    steps: dict[str, Callable[..., Any]] = {
        "td.jit, pure": jit(new().pure_step),
        "counts, logs, .item(): a method": functools.partial(jit(Trainer.step), new()),
        "counts, logs, .item(): a function": jit(step_function(new())),
        "only .item()": jit(new().step_to_a_float),
        "only logs at step 0": jit(new().step_that_logs_once),
    }
    for step in [*steps.values()] * 10:
        step(ids)
    return {name: functools.partial(step, ids) for name, step in steps.items()}


def _eager_and_every_call(fn: Callable[..., Any], args: tuple[Any, ...], repeats: int) -> Contenders:
    fast = jit(fn)
    for _ in range(CALLS_TO_SETTLE):
        fast(*args)
    repeated = lambda fn: lambda: [fn(*args) for _ in range(repeats)][-1]
    return {"eager JAX": repeated(fn), "td.jit": repeated(fast)}


def reading_transformer(config: Config = SMALL) -> Contenders:
    return _eager_and_every_call(
        loss_of_chosen, (GPT2(config, nnx.Rngs(0)), _tokens(config, config.positions)), 5
    )


def reading_tiny() -> Contenders:
    return _eager_and_every_call(lambda x: jnp.tanh(x / float((x * x).sum())) + x, (jnp.ones(8),), 200)


def calls() -> Contenders:
    x = jnp.ones(8)
    repeated = lambda fn: lambda: [fn(x, x).block_until_ready() for _ in range(1000)][-1]
    return {"jax.jit": repeated(jax.jit(lambda x, y: x + y)), "td.jit": repeated(jit(lambda x, y: x + y))}


def guarded_calls() -> Contenders:
    x = jnp.ones(8)
    repeated = lambda fn, *args: lambda: [fn(*args).block_until_ready() for _ in range(1000)][-1]
    return {
        "jax.jit": repeated(jax.jit(scaled), x, x),
        "td.jit, three settings": repeated(jit(scaled), x, x),
        "td.jit, a plain object's method": repeated(jit(Scaler.apply), Scaler(), x + 0.5),
    }


def _with_and_without_passes(fn: Callable[[Array], Array], x: Array) -> Contenders:
    repeated = lambda fn: lambda: [fn(x) for _ in range(20)][-1]
    return {
        "optimize=False": repeated(jit(fn, optimize=False)),
        'optimize="all"': repeated(jit(fn, optimize="all")),
    }


def short_loop() -> Contenders:
    loop = lambda x: jax.lax.fori_loop(0, 4, lambda i, y: y * y / 4 + x, x)
    return _with_and_without_passes(loop, jnp.linspace(0, 1, 2**18))


def shared_operand(rows: int) -> Contenders:
    weights = list(jax.random.normal(jax.random.key(0), (3, 256, 256)))
    matmuls = lambda x: (x @ weights[0]) * (x @ weights[1]) + x @ weights[2]
    return _with_and_without_passes(matmuls, jnp.ones((rows, 256)))


def long_graphs(nodes: int = 5_000) -> Contenders:
    """Recording, the passes and the kernel's key: all of a first call but JAX's lowering and XLA."""
    x = jnp.ones(8)

    def plan(nodes: int) -> None:
        def chain(x: Array) -> Array:
            for _ in range(nodes // 2):
                x = jax.lax.sin(jax.lax.mul(x, x))
            return x

        jit(chain).plan_for(x)

    return {f"{count:,} nodes": functools.partial(plan, count) for count in (nodes, 10 * nodes)}


DISTILGPT2 = Config(layers=6)


def _training(config: Config) -> tuple[GPT2, nnx.Optimizer[GPT2], Array]:
    model = GPT2(config, nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adamw(1e-4), wrt=nnx.Param), _tokens(config, 129)[:1]


def _step(model: GPT2, optimizer: nnx.Optimizer[GPT2], ids: Array) -> None:
    optimizer.update(model, nnx.grad(next_token_loss)(model, ids))


def finding_nan(spoiled: bool, config: Config = DISTILGPT2) -> Contenders:
    model, _, _ = args = _training(config)
    if spoiled:
        kernel = model.blocks[config.layers // 2].up.kernel
        kernel[...] = kernel[...].at[0, 0].set(jnp.inf)

    def eager() -> bool:
        copies = nnx.clone(args)  # so that both start from the same state
        _step(*copies)
        return not jnp.isfinite(jax.block_until_ready(copies)[0].tokens.embedding[...]).all()

    return {"eager JAX": eager, "td.find_nan": lambda: find_nan(_step, *args) is not None}


def profiling(config: Config = DISTILGPT2) -> Contenders:
    args = nnx.eval_shape(lambda: _training(config))

    def traced() -> None:
        nnx.eval_shape(lambda *args: _step(*args), *args)  # a new function, or its trace would be cached

    def profiled() -> None:
        profile(lambda *args: _step(*args), *args)

    return {"nnx.eval_shape": traced, "td.profile": profiled}


def _size(config: Config) -> str:
    return f"{config.layers} layers, {config.width} wide, {BATCH} x {config.positions} tokens"


ROWS = (
    Row(
        "mode-transformer",
        "10 eager forward passes: 2 layers, 64 wide, 2 x 32 tokens",
        mode_on_transformer,
    ),
    Row("mode-add", "1,000 eager x + x on 8 elements", mode_on_addition),
    Row(
        "early-exit-small",
        f"transformer that stops a layer early: {_size(SMALL)}",
        lambda: early_exit(SMALL),
    ),
    Row("early-exit", f"transformer that stops a layer early: {_size(MEDIUM)}", lambda: early_exit(MEDIUM)),
    Row("python-transformer", f"5 losses under a boolean mask: {_size(SMALL)}", reading_transformer),
    Row("python-tiny", "200 calls of five operators and a float() on 8 elements", reading_tiny),
    Row("call", "1,000 calls of x + y on 8 elements, each awaited", calls),
    Row("call-guarded", "the same for functions that read plain Python state", guarded_calls),
    Row("python-step", f"training steps that run Python on every call: {_size(STEP)}", python_steps),
    Row("pass-unroll", "20 loops of 4 pointwise iterations on 262,144 elements", short_loop),
    *(
        Row(
            f"pass-merge-{n}",
            f"20 x three matmuls of {n} rows by 256 x 256",
            functools.partial(shared_operand, n),
        )
        for n in (8, 512)
    ),
    Row("profile", "an AdamW step of distilgpt2's shape on 128 tokens, from shapes", profiling, 5),
    Row("find-nan", "that step, with finite weights", functools.partial(finding_nan, False), 5),
    Row("find-nan-spoiled", "that step, with an infinite weight", functools.partial(finding_nan, True), 5),
    Row("long-graph", "recording and optimising a chain of operators", long_graphs),
)
