"""The benchmark's models in PyTorch, on copies of a Flax model's weights."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx
from torch.nn import functional

from tracedispatch.bench.runner import Contender, Contenders
from tracedispatch.models.convnets import MobileNet
from tracedispatch.models.gpt2 import GPT2

Forward = Callable[..., Any]
Way = Callable[[Forward], Forward]
WAYS: dict[str, Way] = {"PyTorch eager": lambda fn: fn, "torch.compile": torch.compile}


def _gpt2(model: GPT2, tensor: Callable[[Any], Any], trains: bool) -> Forward:
    config = model.config

    def linear(layer: nnx.Linear) -> Forward:
        weight, bias = tensor(layer.kernel), tensor(layer.bias)
        return lambda x: functional.linear(x, weight.T, bias)

    def norm(layer: nnx.LayerNorm) -> Forward:
        weight, bias = tensor(layer.scale), tensor(layer.bias)
        return lambda x: functional.layer_norm(x, (config.width,), weight, bias, config.epsilon)

    tokens, positions, last = (
        tensor(model.tokens.embedding),
        tensor(model.positions.embedding),
        norm(model.norm),
    )
    blocks = [
        (
            norm(b.attention_norm),
            linear(b.qkv),
            linear(b.projection),
            norm(b.mlp_norm),
            linear(b.up),
            linear(b.down),
        )
        for b in model.blocks
    ]

    def forward(ids: Any) -> Any:
        x = functional.embedding(ids, tokens) + positions[: ids.shape[1]]
        for first, qkv, projection, second, up, down in blocks:
            parts = qkv(first(x)).unflatten(-1, (3, config.heads, -1)).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(parts[0], parts[1], parts[2], is_causal=True)
            x = x + projection(attended.transpose(1, 2).flatten(2))
            x = x + down(functional.gelu(up(second(x)), approximate="tanh"))
        return last(x) @ tokens.T

    loss = lambda ids: functional.cross_entropy(forward(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    return loss if trains else forward


def _mobilenet(model: MobileNet, tensor: Callable[..., Any], trains: bool) -> Forward:
    def block(layer: Any) -> Forward:
        conv, norm = layer.conv, layer.norm
        kernel, options = (
            tensor(conv.kernel, (3, 2, 0, 1)),
            (conv.strides, conv.padding, 1, conv.feature_group_count),
        )
        vectors = [tensor(each) for each in (norm.mean, norm.var, norm.scale, norm.bias)]
        return lambda x: functional.relu6(
            functional.batch_norm(functional.conv2d(x, kernel, None, *options), *vectors, trains, 0.1, 1e-5)
        )

    blocks, weight, bias = [*map(block, model.layers)], tensor(model.head.kernel), tensor(model.head.bias)

    def forward(images: Any) -> Any:
        x = images.permute(0, 3, 1, 2)  # channels stay last in memory, which is the quicker layout
        for each in blocks:
            x = each(x)
        return x.mean((2, 3)) @ weight + bias

    return (lambda x: functional.cross_entropy(forward(x), torch.arange(len(x)) % 10)) if trains else forward


def _contender(model: Any, x: Any, rate: float | None, compile: Way) -> Contender:
    params, trains = [], rate is not None

    def tensor(variable: Any, order: Any = None) -> Any:
        array = np.array(variable[...])
        made = torch.from_numpy(array.transpose(order).copy() if order else array)
        made = made.to(memory_format=torch.channels_last) if order else made
        if trains and isinstance(variable, nnx.Param):
            params.append(made.requires_grad_())
        return made

    is_gpt = isinstance(model, GPT2)
    run = compile((_gpt2 if is_gpt else _mobilenet)(model, tensor, trains))  # type: ignore[operator]
    batch = torch.from_numpy(np.array(x, np.int64 if is_gpt else np.float32))
    if not trains:
        return Contender(lambda: run(batch).numpy(), "other")
    optimizer = (
        torch.optim.AdamW(params, rate, weight_decay=1e-4) if is_gpt else torch.optim.SGD(params, rate, 0.9)
    )
    return _stepping(lambda: run(batch), optimizer)


def _stepping(compute_loss: Callable[[], Any], optimizer: Any) -> Contender:
    def step() -> Any:
        optimizer.zero_grad()
        (loss := compute_loss()).backward()
        optimizer.step()
        return _as_numpy(loss.detach())

    return Contender(step, "other")


def _as_numpy(tensor: Any) -> Any:
    is_plain = tensor.dtype != torch.bfloat16
    return tensor.numpy() if is_plain else tensor.view(torch.int16).numpy().view(jax.numpy.bfloat16)


def contenders(model: Any, x: Any, rate: float | None) -> Contenders:
    """With a learning `rate` they train. `torch.compile` takes the two passes, but not the optimizer."""
    if not isinstance(model, (GPT2, MobileNet)):
        return {}
    return {name: _contender(model, x, rate, compile) for name, compile in WAYS.items()}


def from_transformers(name: str, config: Any, params: Any) -> Any:
    """The class of this name in transformers, with the weights of its Flax twin."""
    import transformers
    from transformers.modeling_flax_pytorch_utils import load_flax_weights_in_pytorch_model

    model = getattr(transformers, name)(type(config).from_dict(config.to_dict()))
    with warnings.catch_warnings(
        action="ignore", category=UserWarning
    ):  # of read-only arrays, which it copies
        load_flax_weights_in_pytorch_model(model, jax.tree.map(lambda x: np.array(x, np.float32), params))
    dtype = getattr(torch, jax.tree.leaves(params)[0].dtype.name)
    return model.to(dtype, memory_format=torch.channels_last).eval()


def _tensors(arrays: Any, dtype: Any = None) -> Any:
    def tensor(array: np.ndarray) -> Any:
        made = torch.tensor(array).to(torch.int64 if array.dtype.kind == "i" else dtype)
        return made.to(memory_format=torch.channels_last) if array.ndim == 4 else made

    return jax.tree.map(tensor, arrays)


def _logits(model: Any, inputs: dict[str, np.ndarray]) -> Forward:
    given = _tensors(inputs, model.dtype) | ({"use_cache": False} if model.can_generate() else {})
    return lambda: model(**given).logits


def forward(model: Any, compile: Way, inputs: dict[str, np.ndarray]) -> Contender:
    run = torch.no_grad()(compile(_logits(model, inputs)))
    return Contender(lambda: _as_numpy(run()), "other")


def forward_in_int8(model: Any, compile: Way, inputs: dict[str, np.ndarray]) -> Contender:
    """Its `Linear` layers get a scale for each output, and their inputs one for the whole tensor."""
    with warnings.catch_warnings(action="ignore"):  # that this interface is to move to torchao
        layers = {torch.nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
        return forward(torch.ao.quantization.quantize_dynamic(model, layers), compile, inputs)


def training(model: Any, compile: Way, inputs: dict[str, np.ndarray], labels: Any, rate: float) -> Contender:
    logits, wanted = _logits(model, inputs), _tensors(labels).flatten()
    loss = compile(lambda: functional.cross_entropy(logits().flatten(0, -2), wanted))
    return _stepping(loss, torch.optim.SGD(model.parameters(), rate))


def decoding(model: Any, compile: Way, prompt: np.ndarray, token: np.ndarray) -> Contender:
    with torch.no_grad():
        cache, ids = model(_tensors(prompt), use_cache=True).past_key_values, _tensors(token)
    run = torch.no_grad()(compile(lambda: model(ids, past_key_values=cache, use_cache=True).logits))

    def call() -> Any:
        cache.crop(prompt.shape[1])
        return _as_numpy(run())

    return Contender(call, "other")
