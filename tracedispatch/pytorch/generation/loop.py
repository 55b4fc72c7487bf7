"""The compiled programs of `generate`: the encoder, the prompt, and the loop over new tokens."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tracedispatch.jit.compiled import jit
from tracedispatch.pytorch.generation import steps
from tracedispatch.pytorch.generation.sampling import Numbers, Rules, next_token


class Progress(NamedTuple):
    tokens: Array
    length: Array
    is_done: Array
    """For each row."""
    is_broken: Array
    """Whether a row has had a NaN among its logits."""


@jit
def encode(model: Any, inputs: dict[str, Array]) -> Array:
    return model._infer(steps.encode, **inputs)  # type: ignore[no-any-return]


@jit
def prefill(model: Any, prompt: ArrayLike, mask: ArrayLike, last: ArrayLike, context: Any) -> Any:
    return model._infer(steps.prefill, prompt, mask, last, context)


@jit
def logits_without_cache(
    model: Any, tokens: ArrayLike, mask: ArrayLike, last: ArrayLike, context: Any
) -> Array:
    return model._infer(steps.without_cache, tokens, mask, last, context)  # type: ignore[no-any-return]


@jit
def decode(
    model: Any,
    tokens: Any,
    mask: Any,
    context: Any,
    prefilled: Any,
    key: Array,
    rules: Rules,
    numbers: Numbers,
) -> Progress:
    """Fill `tokens` from the prompt's end on. `prefilled` is from `prefill`, or None for no cache."""

    def extended(progress: Progress, logits: Array) -> Progress:
        tokens, at, is_done, is_broken = progress
        token = next_token(logits, tokens, mask, at, jax.random.fold_in(key, at), rules, numbers)
        token = jnp.where(is_done, rules.padding, token).astype(tokens.dtype)
        is_broken |= (jnp.isnan(logits).any(-1) & ~is_done).any()
        is_done |= (token[:, None] == np.array(rules.ends, np.int32)).any(-1)
        return Progress(lax.dynamic_update_index_in_dim(tokens, token, at, 1), at + 1, is_done, is_broken)

    def advance(carry: tuple[Progress, Any]) -> tuple[Progress, Any]:
        (progress, own), last = carry, carry[0].length - 1
        if prefilled is None:
            logits = model._infer(steps.without_cache, progress.tokens, mask, last, context)
        else:
            token = lax.dynamic_index_in_dim(progress.tokens, last, 1, keepdims=False)
            logits, own = model._infer(steps.step, token, mask, last, context, own, prefilled[2])
        return extended(progress, logits), own

    def goes_on(carry: tuple[Progress, Any]) -> Array:
        return (carry[0].length < numbers.max_length) & ~carry[0].is_done.all() & ~carry[0].is_broken

    length = jnp.asarray(numbers.prompt_length, tokens.dtype)
    start = Progress(tokens, length, jnp.zeros(tokens.shape[0], bool), jnp.zeros((), bool))
    carry = (start, None) if prefilled is None else (extended(start, prefilled[0]), prefilled[1])
    return lax.while_loop(goes_on, advance, carry)[0]
