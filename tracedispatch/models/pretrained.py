"""Loading GPT-2 checkpoints in Hugging Face's format, by name or from a folder. Needs the `hub` extra."""

from __future__ import annotations

import importlib
import json
import os
import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from flax import nnx

from tracedispatch.models.gpt2 import GPT2, Config

_LAYERS = {
    "tokens": "wte",
    "positions": "wpe",
    "norm": "ln_f",
    "blocks": "h",
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "projection": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
    "embedding": "weight",
    "kernel": "weight",
    "scale": "weight",
}
_SIZES = {
    "vocabulary": "vocab_size",
    "positions": "n_positions",
    "width": "n_embd",
    "layers": "n_layer",
    "heads": "n_head",
    "hidden": "n_inner",
}
_ALIASES = {
    "n_positions": "max_position_embeddings",
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
}
"""The other names that transformers takes. Where both are given, it goes by these."""
_INDEX = "model.safetensors.index.json"
_GELUS = {"gelu_new": True, "gelu_pytorch_tanh": True, "gelu_fast": True, "gelu": False}
_REQUIRED = {
    "model_type": "gpt2",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
    "add_cross_attention": False,
}


class CheckpointError(ValueError):
    """A checkpoint's files are damaged, or are not those of a GPT-2 that this model can run."""


def _extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"Loading a pretrained model needs {module}. In the project's folder, run: pip install '.[hub]'"
        ) from error


def _file(source: str | os.PathLike[str], name: str) -> Path:
    """One file of a model. An existing folder comes before a hub name."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        if not (folder / name).is_file():
            raise FileNotFoundError(f"The model folder {folder} has no {name}.")
        return folder / name
    if folder.exists():
        raise NotADirectoryError(f"{folder} is a file. Give the folder that holds config.json.")
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise FileNotFoundError(f"The model folder {source} does not exist.")
    hub = _extra("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(source, name))
    except Exception as error:  # a network's errors are of whichever HTTP library the hub uses
        raise FileNotFoundError(
            f"There is no folder {source}, and {name} of a model of that name could not be downloaded from "
            f"Hugging Face ({type(error).__name__})."
        ) from None


def _json_object(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise CheckpointError(f"{path} must hold a JSON object.")
    return found


def model_type(source: str | os.PathLike[str]) -> str:
    """The architecture that a checkpoint's config.json names, such as "gpt2" or "llama"."""
    return str(_json_object(_file(source, "config.json")).get("model_type", "gpt2"))


def _weight_files(source: str | os.PathLike[str]) -> list[Path]:
    try:
        return [_file(source, "model.safetensors")]
    except FileNotFoundError as error:
        try:
            index = _file(source, _INDEX)
        except FileNotFoundError:
            raise error from None
    match _json_object(index).get("weight_map"):
        case dict(shards) if shards and all(type(x) is str and Path(x).name == x for x in shards.values()):
            return [_file(source, name) for name in sorted(set(shards.values()))]
    raise CheckpointError(f"{index} must have a weight_map from tensors to the names of files beside it.")


def _config(path: Path, dropout: float) -> Config:
    settings = _json_object(path)
    for name, required in _REQUIRED.items():
        if settings.get(name, required) != required:
            raise CheckpointError(
                f"{path} has {name}={settings[name]!r}, but only {required!r} is supported."
            )
    activation = settings.get("activation_function", "gelu_new")
    if activation not in tuple(_GELUS):
        raise CheckpointError(f"{path} has activation_function={activation!r}, but only GELU is supported.")
    keys = {ours: _ALIASES[key] if _ALIASES.get(key) in settings else key for ours, key in _SIZES.items()}
    sizes = {ours: settings[key] for ours, key in keys.items() if settings.get(key) is not None}
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise CheckpointError(f"{path} has {keys[name]}={size!r}, which is not a positive integer.")
    epsilon = settings.get("layer_norm_epsilon", 1e-5)
    return Config(**sizes, dropout=dropout, epsilon=epsilon, approximate_gelu=_GELUS[activation])


def load_gpt2(source: str | os.PathLike[str], *, dropout: float = 0.0, seed: int = 0) -> GPT2:
    """A float32 GPT-2 from a hub name such as "distilbert/distilgpt2", or from a folder.

    The folder holds config.json, and model.safetensors or its shards with their index. `seed` is for dropout.
    """
    config = _config(_file(source, "config.json"), dropout)
    paths, safetensors = _weight_files(source), _extra("safetensors")
    model = nnx.eval_shape(lambda: GPT2(config, nnx.Rngs(seed)))
    whole = paths[0] if len(paths) == 1 else paths[0].parent
    stored: dict[str, tuple[Path, str]] = {}
    try:
        for path in paths:
            with safetensors.safe_open(path, framework="numpy") as file:
                stored |= {name.removeprefix("transformer."): (path, name) for name in file.keys()}  # noqa: SIM118
        if "lm_head.weight" in stored:  # the two are tied, and either may be the one that is saved
            stored.setdefault("wte.weight", stored["lm_head.weight"])
        for keys, variable in nnx.to_flat_state(nnx.state(model, nnx.Param)):
            name = ".".join(_LAYERS.get(str(key), str(key)) for key in keys)
            if name not in stored:
                raise CheckpointError(f"{whole} has no tensor {name}.")
            path, key = stored.pop(name)
            with safetensors.safe_open(path, framework="numpy") as file:
                tensor = file.get_tensor(key)
            if tensor.shape != variable.shape:
                raise CheckpointError(f"{name} in {path} has the shape {tensor.shape}, not {variable.shape}.")
            variable.set_value(jnp.asarray(tensor, jnp.float32))
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path} is not a readable safetensors file: {error}") from None
    if extra := [name for name in stored if re.match(r"h\.\d+\.ln_1", name)]:
        raise CheckpointError(f"{whole} has {min(extra)}, but config.json gives only {config.layers} layers.")
    rngs = nnx.Rngs(seed)
    owners: list[Any] = [model, *model.blocks] if dropout else []
    for owner in owners:  # their random streams are still shapes
        owner.dropout = nnx.Dropout(dropout, rngs=rngs)
    return model


def load_tokenizer(source: str | os.PathLike[str]) -> Any:
    """The model's tokenizer, from its tokenizer.json. It has `encode(text).ids` and `decode(ids)`."""
    path, tokenizers = _file(source, "tokenizer.json"), _extra("tokenizers")
    settings = _json_object(path) | {"padding": None, "truncation": None}  # they would change a prompt
    try:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings))
    except Exception as error:  # the library raises no narrower type
        raise CheckpointError(f"{path} is not a readable tokenizer: {error}") from None
    return tokenizer if hasattr(tokenizer, "encode") else tokenizer.compile()  # needed from tokenizers 1.0 on
