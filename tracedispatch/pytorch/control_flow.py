"""`torch.cond` and `torch.while_loop`, whose bodies are programs of their own."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tracedispatch.pytorch.aten.random import drawing_from, next_key
from tracedispatch.pytorch.overflow import Flagged
from tracedispatch.pytorch.program import Program


def _key_for(*bodies: Program) -> Array | None:
    """The model's stream cannot advance within a traced body, so the body gets a key from outside."""
    return next_key() if any(step.draws for body in bodies for step in body.all_steps()) else None


def _run(body: Program, key: Array | None, *inputs: Any) -> Flagged:
    draws = itertools.count()
    with drawing_from(None if key is None else lambda: jax.random.fold_in(key, next(draws))):
        return body.flagged(*inputs)


def cond(if_true: Program, if_false: Program, which: Any, operands: list[Any]) -> Flagged:
    branches = (functools.partial(_run, body) for body in (if_true, if_false))
    return lax.cond(jnp.asarray(which).reshape(()), *branches, _key_for(if_true, if_false), *operands)


def while_loop(condition: Program, body: Program, carry: list[Any], constants: list[Any]) -> Flagged:
    """It ends as soon as an integer has wrapped around, since it might otherwise never end."""

    def tested(carry: list[Any], wrapped: Any, key: Array | None) -> tuple[Any, ...]:
        """Whether to go on, the result so far, and the keys for the next iteration."""
        here, *keys = (None,) * 3 if key is None else jax.random.split(key, 3)
        (holds,), has_wrapped = _run(condition, here, *carry, *constants)
        wrapped |= has_wrapped
        return jnp.asarray(holds).reshape(()) & jnp.logical_not(wrapped), Flagged(carry, wrapped), keys

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, so_far, (here, later) = state
        return tested(*_run(body, here, *so_far.value, *constants), later)

    start = tested(carry, False, _key_for(condition, body))
    return lax.while_loop(lambda state: state[0], advance, start)[1]  # type: ignore[no-any-return]
