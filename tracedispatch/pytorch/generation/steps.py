"""The PyTorch side of generating: functions of a model of transformers, each of which is exported."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

Layers = Sequence[tuple[Tensor, Tensor] | None]
"""The keys and the values of each layer that has any."""


class _Layer(cache_utils.StaticLayer):
    """It holds every position, also in a layer with a sliding window, where the mask hides the old ones."""

    def __init__(self, capacity: int, held: tuple[Tensor, Tensor] | None = None, length: Any = 0) -> None:
        super().__init__(max_cache_len=capacity)
        self.cumulative_length = length
        if held is not None:
            (self.keys, self.values), self.is_initialized = held, True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        count = keys.shape[2]
        if self.is_initialized:
            places = torch.arange(count) + self.cumulative_length
            self.keys, self.values = (
                self.keys.index_copy(2, places, keys),
                self.values.index_copy(2, places, values),
            )
        else:
            room = 0, 0, 0, self.max_cache_len - count
            self.keys, self.values = torch.constant_pad_nd(keys, room), torch.constant_pad_nd(values, room)
        self.cumulative_length, self.is_initialized = self.cumulative_length + count, True
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.cumulative_length


def has_static_cache(model: Any) -> bool:
    """Whether transformers vouches for the model with a static cache, and it stores only keys and values."""
    if not (model._can_compile_fullgraph and model._supports_default_dynamic_cache()):
        return False
    plain = cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer
    return all(type(layer) in plain for layer in cache_utils.StaticCache(model.config, 1).layers)


def _parameters(model: Any) -> Mapping[str, Any]:
    return inspect.signature(model.forward).parameters


def encode(model: Any, **inputs: Tensor) -> Tensor:
    return model.get_encoder()(**inputs, return_dict=True).last_hidden_state


def _logits(
    model: Any, tokens: Tensor, mask: Tensor, start: Any, last: Tensor, context: Any, cache: Any
) -> Tensor:
    """The logits after the token at `last`, of `tokens` that begin at the place `start` of `mask`."""
    accepted, places = _parameters(model), torch.arange(tokens.shape[1]) + start
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    inputs = {f"{prefix}input_ids": tokens, "use_cache": cache is not None, "return_dict": True}
    optional = {
        f"{prefix}attention_mask": mask,
        f"{prefix}position_ids": (mask.cumsum(-1) - 1).clamp(min=0).index_select(1, places),
        "logits_to_keep": last[None],
    }
    if cache is not None:
        inputs["cache" if "cache" in accepted else "past_key_values"] = cache
        optional["cache_position"] = places
    if context is not None:
        inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=context[0])
        optional["attention_mask"] = context[1]
    logits = model(**inputs, **{name: x for name, x in optional.items() if name in accepted}).logits
    return (logits if logits.shape[1] == 1 else logits.index_select(1, last[None]))[:, 0]


def without_cache(model: Any, tokens: Tensor, mask: Tensor, last: Tensor, context: Any) -> Tensor:
    return _logits(model, tokens, mask, 0, last, context, None)


def _cache(model: Any, capacity: int, own: Layers = (), cross: Layers = (), length: Any = 0) -> Any:
    cache = cache_utils.StaticCache(model.config, capacity)
    cache.layers = [_Layer(capacity, held, length) for held in own or [None] * len(cache.layers)]
    cache.layer_class_to_replicate = functools.partial(_Layer, capacity)
    if not model.config.is_encoder_decoder:
        return cache
    of_encoder = cache_utils.DynamicCache()
    for number, held in enumerate(cross):
        if held is not None:
            of_encoder.update(*held, number)
    return cache_utils.EncoderDecoderCache(cache, of_encoder)


def _held(cache: Any) -> Layers:
    return [(layer.keys, layer.values) if layer.is_initialized else None for layer in cache.layers]


def prefill(
    model: Any, tokens: Tensor, mask: Tensor, last: Tensor, context: Any
) -> tuple[Tensor, Layers, Layers]:
    """The first logits, the decoder's own keys and values, and those that it made of the encoder's result."""
    cache = _cache(model, mask.shape[1])
    logits = _logits(model, tokens, mask, 0, last, context, cache)
    if context is None:
        return logits, _held(cache), []
    return logits, _held(cache.self_attention_cache), _held(cache.cross_attention_cache)


def step(
    model: Any, token: Tensor, mask: Tensor, at: Tensor, context: Any, own: Layers, cross: Layers
) -> Any:
    """The logits after `token`, which is at the place `at`, and the cache with it."""
    cache = _cache(model, mask.shape[1], own, cross, at)
    logits = _logits(model, token[:, None], mask, at, torch.zeros((), dtype=torch.long), context, cache)
    return logits, _held(cache if context is None else cache.self_attention_cache)
