"""Choosing the next token from the logits, by transformers' rules and in its order."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


@dataclasses.dataclass(frozen=True)
class Rules:
    """The settings that a compiled loop is specialised to."""

    ends: tuple[int, ...]
    padding: int
    repetition_penalty: float
    penalises_padding: bool
    no_repeat_ngram_size: int
    bad_words: tuple[tuple[int, ...], ...]
    forced_first: tuple[int, ...]
    forced_last: tuple[int, ...]
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    samples: bool
    top_k: int
    has_top_p: bool


class Numbers(NamedTuple):
    """The settings that may change without a new compilation. The lengths include the prompt."""

    prompt_length: int
    min_length: int
    max_length: int
    temperature: float
    top_p: float
    min_p: float


def next_token(
    logits: Array, tokens: Array, mask: Array, at: Array, key: Array, rules: Rules, numbers: Numbers
) -> Array:
    """The token for place `at` of each row of `tokens`, whose earlier places are filled."""
    scores = _constrained(logits.astype(jnp.float32), tokens, mask, at, rules, numbers)
    if not rules.samples:
        return jnp.argmax(scores, -1)
    scores = scores / numbers.temperature
    if rules.top_k or rules.has_top_p:
        scores = jnp.where(scores < _least_kept(scores, rules, numbers.top_p), -jnp.inf, scores)
    is_unlikely = scores < scores.max(-1, keepdims=True) + jnp.log(numbers.min_p)
    return jax.random.categorical(key, jnp.where(is_unlikely, -jnp.inf, scores))


def _least_kept(scores: Array, rules: Rules, top_p: float) -> Array:
    """The likeliest tokens are kept until their probabilities add up to `top_p`."""
    count = min(rules.top_k or scores.shape[-1], scores.shape[-1])
    best = lax.top_k(scores, count)[0] if rules.top_k else -jnp.sort(-scores)
    if rules.has_top_p:
        chances = jax.nn.softmax(best)
        best = jnp.where(jnp.cumsum(chances, -1) - chances < top_p, best, best[:, :1])
    return best.min(-1, keepdims=True)


def _constrained(
    scores: Array, tokens: Array, mask: Array, at: Array, rules: Rules, numbers: Numbers
) -> Array:
    (batch, vocabulary), places = scores.shape, jnp.arange(tokens.shape[1])
    among = lambda ids: np.isin(np.arange(vocabulary), ids)
    without = lambda scores, is_banned: jnp.where(is_banned, -jnp.inf, scores)

    def occurring(is_counted: Array) -> Array:
        ids = jnp.where(is_counted & (places < at), tokens, vocabulary)
        return jnp.zeros(scores.shape, bool).at[jnp.arange(batch)[:, None], ids].set(True, mode="drop")

    def ends_with(word: Sequence[int]) -> Array:
        matches = [tokens[:, at - len(word) + number] == token for number, token in enumerate(word)]
        return jnp.all(jnp.stack(matches), 0)[:, None] & (at >= len(word))

    if (penalty := rules.repetition_penalty) != 1:
        is_seen = occurring(rules.penalises_padding | (jnp.cumsum(mask, -1) > 0))
        scores = jnp.where(is_seen, jnp.where(scores < 0, scores * penalty, scores / penalty), scores)
    if size := rules.no_repeat_ngram_size:
        follows_same = jnp.broadcast_to(places >= size - 1, tokens.shape)
        for back in range(1, size):
            follows_same &= jnp.roll(tokens, back, 1) == tokens[:, at - back, None]
        scores = without(scores, occurring(follows_same))
    if single := [word[0] for word in rules.bad_words if len(word) == 1]:
        scores = without(scores, among(single))
    for *start, last in (word for word in rules.bad_words if len(word) > 1):
        scores = without(scores, ends_with(start) & among([last]))
    if rules.ends:
        scores = without(scores, (at < numbers.min_length) & among(rules.ends))
    for forced, place in ((rules.forced_first, 1), (rules.forced_last, numbers.max_length - 1)):
        if forced:
            scores = jnp.where(at == place, np.where(among(forced), 0, -np.inf).astype(np.float32), scores)
    if rules.suppressed:
        scores = without(scores, among(rules.suppressed))
    if rules.suppressed_first:
        first = numbers.prompt_length + (bool(rules.forced_first) & (numbers.prompt_length == 1))
        scores = without(scores, (at == first) & among(rules.suppressed_first))
    return scores
