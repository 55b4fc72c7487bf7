"""Preparing a call of `generate` on the host: its inputs, its lengths, and their buckets."""

from __future__ import annotations

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from tracedispatch.jit.executor import PerformanceWarning
from tracedispatch.pytorch.aten.indexing import check_indices
from tracedispatch.pytorch.generation import loop, steps, whisper
from tracedispatch.pytorch.generation.sampling import Numbers
from tracedispatch.pytorch.generation.settings import read_settings, rules_of, token_ids
from tracedispatch.pytorch.tensors import narrowed, to_numpy

_SHORTEST_PROMPT, _SMALLEST_CACHE = 32, 128
_DEFAULT_NEW_TOKENS = 20


def generate(model: Any, inputs: Any, options: dict[str, Any]) -> Array:
    module = model._source.skeleton
    config, is_whisper = module.config, _check_model(module)
    name = module.main_input_name
    given = [x for x in (inputs, options.pop(name, None), options.pop("inputs", None)) if x is not None]
    mask, key = options.pop("attention_mask", None), options.pop("key", None)
    start = options.pop("decoder_input_ids", None) if config.is_encoder_decoder else None
    settings = read_settings(module.generation_config, options, whisper.SETTINGS * is_whisper)
    if len(given) != 1:
        raise TypeError(f"generate takes one {name}, by position or by name, and got {len(given)}.")
    inputs, rules = _on_host(given[0], name), rules_of(settings)
    mask = None if mask is None else _on_host(mask, "attention_mask").astype(int)
    if name == "input_ids":
        mask = _checked_tokens(module, inputs, mask, settings)
    is_cached = settings["use_cache"] is not False and steps.has_static_cache(module)
    if settings["use_cache"] is not False and not is_cached:
        message = (
            f"{type(module).__name__} has no static cache, so each new token reads the whole text again."
        )
        warnings.warn(message, PerformanceWarning, stacklevel=3)
    if is_whisper:
        whisper.check(config, inputs, settings)

    prompt, context = inputs, None
    if config.is_encoder_decoder:
        if name == "input_ids" and is_cached:
            width = _bucket(inputs.shape[1], _SHORTEST_PROMPT, _positions(config))
            inputs, mask = _padded(inputs, width, rules.padding), _padded(mask, width, 0)
        context = (
            loop.encode(model, {name: inputs} | ({} if mask is None else {"attention_mask": mask})),
            mask,
        )
        if start is not None:
            start = _on_host(start, "decoder_input_ids")
            check_indices(start, config.get_text_config(decoder=True).vocab_size)
        if is_whisper:
            prompt = whisper.prompt(model, context, settings) if start is None else start
        else:
            prompt = _decoder_prompt(start, len(inputs), settings)
        mask = np.ones_like(prompt)
    if (copies := settings["num_return_sequences"] or 1) > 1:
        prompt, mask, context = jax.tree.map(lambda x: x.repeat(copies, 0), (prompt, mask, context))

    numbers = _numbers(settings, prompt.shape[1], _positions(config), is_whisper)
    capacity = _bucket(numbers.max_length, _SMALLEST_CACHE if is_cached else 16, _positions(config))
    # Causal attention hides the places past the prompt's end, until they have been filled.
    tokens, mask = _padded(prompt.astype(int), capacity, 0), _padded(mask, capacity, 1).astype(int)
    prefilled = None
    if is_cached:
        width = prompt.shape[1] if context else _bucket(prompt.shape[1], _SHORTEST_PROMPT, capacity)
        prefilled = loop.prefill(model, tokens[:, :width], mask, np.array(prompt.shape[1] - 1), context)
    key = _key(model, key) if rules.samples else jax.random.key(0)
    result = jax.device_get(loop.decode(model, tokens, mask, context, prefilled, key, rules, numbers))
    if result.is_broken:
        raise FloatingPointError(
            f"The logits for position {result.length - 1} hold a NaN. The text may be longer than the "
            "model's table of positions. Otherwise, look for the cause with td.find_nan."
        )
    tokens = result.tokens[:, : result.length]
    if is_whisper:
        tokens = whisper.transcript(tokens[:, prompt.shape[1] :], rules.ends, rules.padding)
    return jnp.asarray(tokens)


def _check_model(module: Any) -> bool:
    """Returns whether it is Whisper."""
    owner = next((cls.__name__ for cls in type(module).__mro__ if "generate" in vars(cls)), None)
    if owner not in ("GenerationMixin", "WhisperGenerationMixin"):
        raise NotImplementedError(
            f"{type(module).__name__} has its own way to generate, which is not implemented."
        )
    return owner == "WhisperGenerationMixin"


def _on_host(value: Any, name: str) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return to_numpy(value, name)
    array = np.asarray(value)
    if array.dtype.kind not in "biufV":
        raise TypeError(
            f"{name} must be an array of numbers, got a {type(value).__name__}. Tokenize text first."
        )
    return narrowed(array, name)


def _checked_tokens(module: Any, tokens: np.ndarray, mask: np.ndarray | None, settings: Any) -> np.ndarray:
    """Returns the mask. Without one, padding is known by its token, unless that also ends a text."""
    if tokens.ndim != 2 or tokens.dtype.kind not in "iu" or not tokens.size:
        raise ValueError(
            f"input_ids must be integers of shape [batch, length], got {tokens.dtype}{[*tokens.shape]}."
        )
    if (rows := getattr(module.get_input_embeddings(), "num_embeddings", None)) is not None:
        check_indices(tokens, rows)
    if mask is None:
        padding = set(token_ids(settings["pad_token_id"])) - set(token_ids(settings["eos_token_id"]))
        return (~np.isin(tokens, [*padding])).astype(int)
    if mask.shape != tokens.shape:
        raise ValueError(f"attention_mask has the shape {mask.shape}, but input_ids has {tokens.shape}.")
    if not module.config.is_encoder_decoder and not mask[:, -1].all():
        raise ValueError(
            "A causal model needs its prompts padded on the left: set tokenizer.padding_side = 'left'."
        )
    return mask


def _decoder_prompt(given: np.ndarray | None, batch: int, settings: Any) -> np.ndarray:
    ids = token_ids(settings["decoder_start_token_id"]) or token_ids(settings["bos_token_id"])
    if not ids:
        raise ValueError("An encoder-decoder model needs a decoder_start_token_id.")
    start = np.broadcast_to(np.array(ids)[:, None], (batch, 1))
    if given is None:
        return start
    return np.concatenate([start, given], 1) if (given[:, :1] != start).all() else given


def _positions(config: Any) -> int | None:
    """How many positions the model may have a table for."""
    names = "max_position_embeddings", "max_target_positions", "max_seq_len"
    found = (getattr(config.get_text_config(decoder=True), name, None) for name in names)
    return next((each for each in found if each and each > 0), None)


def _numbers(settings: Any, length: int, positions: int | None, is_whisper: bool) -> Numbers:
    most = settings["max_length"]
    if settings["max_new_tokens"] is not None:
        most = length + settings["max_new_tokens"]
    elif most is None:
        most = min(length + _DEFAULT_NEW_TOKENS, positions or length + _DEFAULT_NEW_TOKENS)
    elif is_whisper:
        most = min(most + length - 1, positions or most)
    if most <= length:
        raise ValueError(f"The prompt has {length} tokens, but max_length is {most}. Pass max_new_tokens.")
    least = (
        settings["min_length"] if settings["min_new_tokens"] is None else length + settings["min_new_tokens"]
    )
    floats = (("temperature", 1), ("top_p", 1), ("min_p", 0))
    values = (float(default if settings[name] is None else settings[name]) for name, default in floats)
    return Numbers(length, int(least or 0), int(most), *values)


def _bucket(length: int, smallest: int, limit: int | None) -> int:
    """The next power of two, so that similar lengths share a program. Padding never passes `limit`."""
    size = max(smallest, 1 << (length - 1).bit_length())
    return size if limit is None or length > limit else min(size, limit)


def _padded(rows: Any, width: int, value: int) -> np.ndarray:
    return np.pad(rows, ((0, 0), (0, width - rows.shape[1])), constant_values=value)


def _key(model: Any, key: Any) -> Array:
    if key is None and "rngs" not in vars(model):
        raise ValueError("A submodule has no random stream. Pass key=jax.random.key(0) to sample with it.")
    return model.rngs.dropout() if key is None else jax.random.key(key) if isinstance(key, int) else key  # type: ignore[no-any-return]
