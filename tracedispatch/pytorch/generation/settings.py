"""Reading the options of `generate`, together with the model's own `generation_config`."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import transformers

from tracedispatch.pytorch.generation.sampling import Rules

DEFAULTS: dict[str, Any] = {
    **dict.fromkeys("max_length max_new_tokens min_new_tokens min_p bad_words_ids".split()),
    **dict.fromkeys("bos_token_id eos_token_id pad_token_id decoder_start_token_id".split()),
    **dict.fromkeys("forced_bos_token_id forced_eos_token_id suppress_tokens begin_suppress_tokens".split()),
    **dict.fromkeys("temperature top_p repetition_penalty".split(), 1.0),
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "do_sample": False,
    "top_k": 50,
    "num_return_sequences": 1,
    "use_cache": True,
}
"""The options that are implemented, with transformers' defaults."""
_WITHOUT_EFFECT = frozenset(
    "length_penalty early_stopping renormalize_logits compile_config disable_compile prefill_chunk_size "
    "transformers_version num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold "
    "assistant_lookbehind target_lookbehind max_cache_len".split()
)
"""They change no token, unless an option that is refused is set too."""
_OFF: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        "num_beams num_beam_groups typical_p encoder_repetition_penalty guidance_scale".split(), (1,)
    ),
    "cache_implementation": ("static", "dynamic", "hybrid", "hybrid_chunked", "sliding_window"),
}
"""The values at which an option that is not implemented does nothing. For the others, that is 0 or False."""


def read_settings(model_config: Any, options: Mapping[str, Any], own: Collection[str] = ()) -> dict[str, Any]:
    """`own` names further settings that this kind of model has."""
    options = dict(options)
    given = options.pop("generation_config", None)
    blank = vars(transformers.GenerationConfig())
    settings = DEFAULTS | dict.fromkeys(own)
    sources = {"the model's generation_config": vars(model_config or transformers.GenerationConfig())}
    sources["generation_config"] = vars(given) if given is not None else {}
    found = {
        name: (value, f", which {source} sets to {value!r}")
        for source, config in sources.items()
        for name, value in config.items()
        if not name.startswith("_")
        and (name in blank or name in own)
        and not _is_same(value, blank.get(name))
    }
    for name, (value, source) in (found | {name: (value, "") for name, value in options.items()}).items():
        if name in settings:
            settings[name] = value
        elif name not in blank and value is not None:
            raise NotImplementedError(f"generate does not implement the option {name!r}.")
        elif name not in _WITHOUT_EFFECT and value is not None and value not in _OFF.get(name, (0,)):
            cure = f" Pass {name}={_OFF.get(name, (None,))[0]!r} to do without it." if source else ""
            raise NotImplementedError(f"generate does not implement the option {name!r}{source}.{cure}")
    _check(settings)
    return settings


def _is_same(a: Any, b: Any) -> bool:
    return type(a) is type(b) and bool(a == b)


def _check(settings: Mapping[str, Any]) -> None:
    def require(name: str, kind: Any, is_valid: Any, wanted: str) -> None:
        value = settings[name]
        if value is not None and not (isinstance(value, kind) and is_valid(value)):
            raise ValueError(f"{name} must be {wanted}, got {value!r}.")

    for name in ("max_length", "max_new_tokens", "num_return_sequences"):
        require(name, numbers.Integral, lambda n: n > 0, "a positive integer")
    for name in ("min_length", "min_new_tokens", "no_repeat_ngram_size", "top_k"):
        require(name, numbers.Integral, lambda n: n >= 0, "an integer of at least 0")
    require("repetition_penalty", numbers.Real, lambda x: x > 0, "a positive number")
    if settings["do_sample"]:
        require(
            "temperature", numbers.Real, lambda x: x > 0, "positive (for greedy text, pass do_sample=False)"
        )
        for name in ("top_p", "min_p"):
            require(name, numbers.Real, lambda x: 0 <= x <= 1, "between 0 and 1")
    elif (settings["num_return_sequences"] or 1) > 1:
        raise ValueError("num_return_sequences above 1 needs do_sample=True.")


def token_ids(value: Any) -> tuple[int, ...]:
    """Of a setting that is None, one token or a list of them."""
    return () if value is None else tuple(map(int, np.ravel(value)))


def rules_of(settings: Mapping[str, Any]) -> Rules:
    ends, samples = token_ids(settings["eos_token_id"]), bool(settings["do_sample"])
    words = [token_ids(word) for word in settings["bad_words_ids"] or ()]
    return Rules(
        ends=ends,
        padding=(*token_ids(settings["pad_token_id"]), *ends, 0)[0],
        repetition_penalty=float(settings["repetition_penalty"] or 1),
        penalises_padding=transformers.__version__.startswith("4."),
        no_repeat_ngram_size=int(settings["no_repeat_ngram_size"] or 0),
        bad_words=tuple(word for word in words if not (len(word) == 1 and word[0] in ends)),
        forced_first=token_ids(settings["forced_bos_token_id"]),
        forced_last=token_ids(settings["forced_eos_token_id"]),
        suppressed=token_ids(settings["suppress_tokens"]),
        suppressed_first=token_ids(settings["begin_suppress_tokens"]),
        samples=samples,
        top_k=int(settings["top_k"] or 0) * samples,
        has_top_p=samples and settings["top_p"] is not None and settings["top_p"] < 1,
    )
