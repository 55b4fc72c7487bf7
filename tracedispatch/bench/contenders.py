"""The ways to run one unedited function of NNX objects: in plain JAX and Flax, and under this package."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import optax
from flax import nnx
from jax import Array

from tracedispatch.autodiff.grad import value_and_grad
from tracedispatch.bench.benchmark import OURS
from tracedispatch.bench.runner import Contender, Contenders
from tracedispatch.jit.compiled import jit
from tracedispatch.tools.profile import profile


def training_step(loss: Callable[..., Array], differentiate: Callable[..., Any]) -> Callable[..., Array]:
    def train_step(model: nnx.Module, optimizer: nnx.Optimizer, *batch: Array) -> Array:
        value, gradients = differentiate(loss)(model, *batch)
        optimizer.update(model, gradients)
        return value  # type: ignore[no-any-return]

    return train_step


def adamw(model: nnx.Module, rate: Any = 1e-3) -> nnx.Optimizer:
    return nnx.Optimizer(model, optax.adamw(rate), wrt=nnx.Param)


class Work(NamedTuple):
    make: Callable[[], tuple[Any, ...]]
    """Gives equal NNX objects each time, so that each contender has its own."""
    arrays: Sequence[Array]
    donated: tuple[int, ...] = ()
    """The objects whose buffers every compiled contender may reuse."""


def _flat(fn: Callable[..., Any], work: Work) -> Contender:
    """`jax.jit` on a list of arrays, giving back only those that change: the least that a call can cost."""
    structure, state = nnx.split(work.make())
    leaves, tree = jax.tree.flatten(state)
    changed: list[int] = []

    def pure(leaves: list[Array], *arrays: Array) -> tuple[Any, list[Array]]:
        objects = nnx.merge(structure, tree.unflatten(leaves))
        result = fn(*objects, *arrays)
        after = jax.tree.leaves(nnx.state(objects))
        changed[:] = [index for index, leaf in enumerate(leaves) if work.donated or after[index] is not leaf]
        return result, [after[index] for index in changed]

    compiled = jax.jit(pure, donate_argnums=(0,) if work.donated else ())

    def call() -> Any:
        result, updates = compiled(leaves, *work.arrays)
        for index, update in zip(changed, updates):
            leaves[index] = update
        return result

    return Contender(call, "baseline", lambda: compiled.lower(leaves, *work.arrays))


def _ours(fn: Callable[..., Any], work: Work, **options: Any) -> Contender:
    compiled, args = jit(fn, donate_argnums=work.donated, **options), (*work.make(), *work.arrays)
    lower, counted = functools.partial(compiled.lower, *args), functools.partial(profile, fn, *args)
    return Contender(functools.partial(compiled, *args), "ours", lower, counted)


def _plain(fn: Callable[..., Any], work: Work) -> Contenders:
    # Each gets a function of its own, or JAX would hand it another's trace or program.
    own = lambda: lambda *args: fn(*args)
    held = nnx.jit_partial(own(), *work.make(), graph=False, donate_argnums=work.donated)
    counted = functools.cache(lambda: profile(fn, *work.make(), *work.arrays))
    found = {
        "eager JAX": Contender(functools.partial(fn, *work.make(), *work.arrays), "other"),
        "nnx.jit": Contender(
            functools.partial(nnx.jit(own(), donate_argnums=work.donated), *work.make(), *work.arrays),
            "other",
        ),
        "nnx.jit_partial": Contender(functools.partial(held, *work.arrays), "baseline"),
        "flat jax.jit": _flat(fn, work),
    }
    return {name: each._replace(profile=counted) for name, each in found.items()}


def on_arrays(
    fn: Callable[..., Any], *args: Any, ours: Callable[..., Any] | None = None, **options: Any
) -> Contenders:
    """For a function of plain arrays. `td.jit` gets the `options`, and `ours` if its form is another."""

    def contender(compile: Callable[..., Any], fn: Callable[..., Any], role: Any) -> Contender:
        compiled, counted = compile(lambda *args: fn(*args)), functools.partial(profile, fn, *args)
        return Contender(functools.partial(compiled, *args), role, lambda: compiled.lower(*args), counted)

    return {
        "jax.jit": contender(jax.jit, fn, "baseline"),
        OURS: contender(functools.partial(jit, **options), ours or fn, "ours"),
    }


def inference(fn: Callable[..., Any], work: Work) -> Contenders:
    return _plain(fn, work) | {OURS: _ours(fn, work)}


def training(
    loss: Callable[..., Array], make: Callable[[], nnx.Module], *batch: Array, rule: Any
) -> Contenders:
    work = Work(lambda: (model := make(), nnx.Optimizer(model, rule, wrt=nnx.Param)), batch)
    plain = training_step(loss, nnx.value_and_grad)
    return _plain(plain, work) | {
        OURS: _ours(training_step(loss, value_and_grad), work),
        f"{OURS}, nnx.value_and_grad": _ours(plain, work)._replace(role="other"),
    }
