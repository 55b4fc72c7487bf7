"""What Whisper's `generate` adds, for one segment of 30 seconds: a prompt of a language and a task."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from tracedispatch.pytorch.generation import loop

SETTINGS = (
    "language task lang_to_id task_to_id no_timestamps_token_id forced_decoder_ids return_timestamps "
    "no_speech_threshold logprob_threshold compression_ratio_threshold"
).split()


def check(config: Any, features: np.ndarray, settings: dict[str, Any]) -> None:
    for name in SETTINGS[-4:]:
        if settings[name] is not None and settings[name] is not False:
            raise NotImplementedError(f"generate does not implement Whisper's option {name!r}.")
    if features.shape[-1] > 2 * config.max_source_positions:
        raise NotImplementedError(
            "generate takes one segment of audio for Whisper. Split a longer recording."
        )
    if (settings["language"] or settings["task"]) and not settings["lang_to_id"]:
        raise ValueError("This Whisper model knows only English, so it takes no language or task.")
    if settings["task"] not in (None, *(settings["task_to_id"] or ())):
        raise ValueError(f"task must be one of {[*settings['task_to_id']]}, got {settings['task']!r}.")


def prompt(model: Any, context: Any, settings: Mapping[str, Any]) -> np.ndarray:
    """The start token, the language, the task, and the token that turns timestamps off."""
    batch, language, task = context[0].shape[0], settings["language"], settings["task"]
    columns = [settings["decoder_start_token_id"]]
    if task is None and language is None:
        forced = settings["forced_decoder_ids"] or getattr(model.config, "forced_decoder_ids", None) or ()
        if [place for place, _ in forced] != [*range(1, len(forced) + 1)]:
            raise NotImplementedError("generate takes forced_decoder_ids only for the places 1, 2 and so on.")
        columns += [token for _, token in forced]
    if language is not None:
        names = [language] * batch if isinstance(language, str) else language
        if len(names) != batch:
            raise ValueError(f"There are {batch} recordings, but {len(names)} languages.")
        columns[1:2] = [[_language_id(name, settings["lang_to_id"]) for name in names]]
    elif settings["lang_to_id"] and (*columns, None)[1] is None:
        start = np.full((batch, 1), columns[0])
        logits = np.asarray(
            loop.logits_without_cache(model, start, np.ones_like(start), np.array(0), context)
        )
        languages = np.array(sorted(settings["lang_to_id"].values()))
        columns[1:2] = [languages[logits[:, languages].argmax(-1)]]
    if task is not None or language is not None:
        columns.append(settings["task_to_id"][task or "transcribe"])
    if not np.array_equal(columns[-1], settings["no_timestamps_token_id"]):
        columns.append(settings["no_timestamps_token_id"])
    return np.stack([np.broadcast_to(column, batch) for column in columns if column is not None], 1)


def _language_id(name: str, ids: Mapping[str, int]) -> int:
    name = name.lower()
    if (token := name if name in ids else f"<|{TO_LANGUAGE_CODE.get(name, name)}|>") not in ids:
        raise ValueError(f'This Whisper model does not know the language {name!r}. Try "en" or "english".')
    return ids[token]


def transcript(tokens: np.ndarray, ends: tuple[int, ...], padding: int) -> np.ndarray:
    """Whisper returns the new tokens without the one that ends them."""
    is_over = np.isin(tokens, ends).cumsum(-1) > 0
    return np.where(is_over, padding, tokens)[:, : (~is_over).sum(-1).max()]
