"""What a layer's own attributes say about the axes of its weight."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import Any

from tracedispatch.weights.late import nnx
from tracedispatch.weights.roles import Shape, Use, with_stacks

_TABLE = re.compile(r"(.*/)?(\w*embedding\w*|w[tp]e|embed\w*/weight)", re.IGNORECASE)


def described(layer: Any, name: str, shape: Shape) -> Use:
    """The use of the weight that `layer` holds under `name`. It has no roles if the layer leaves a doubt."""
    if (
        found := _of_flax(layer, name) or _of_equinox(layer, name) or _of_pytorch(layer, name, shape)
    ) is None:
        return Use()
    use, inner = found
    ways = with_stacks(use.roles or "", inner, shape)
    return use._replace(roles=ways[0] if len(set(ways)) == 1 else None)


def is_named_as_table(path: str) -> bool:
    return bool(_TABLE.fullmatch(path))


def is_pytorch(layer: Any) -> bool:
    """Whether it is a module of a model from `td.from_torch`."""
    return isinstance(layer, nnx.Module) and hasattr(layer, "torch_layer")


def why_not_in_peft(modules: Sequence[Any], name: str) -> str | None:
    """For the weight of this name in the last of some nested modules from PyTorch."""
    if name != "weight" or modules[-1].torch_layer not in ("Linear", "Conv1D", "Embedding", "Conv"):
        return "not the weight of a linear, embedding or convolution layer"
    # PyTorch's `MultiheadAttention` reads the weight of its `out_proj`, and never calls that module.
    return (
        "in MultiheadAttention" if any(hasattr(each, "in_proj_weight") for each in modules[-2:-1]) else None
    )


def _of_pytorch(layer: Any, name: str, shape: Shape) -> tuple[Use, Shape] | None:
    if not is_pytorch(layer) or name != "weight" or len(shape) < 2 or layer.torch_layer is None:
        return None
    is_inputs_first = layer.torch_layer in ("Embedding", "Conv1D", "ConvTranspose")
    return Use(
        ("io" if is_inputs_first else "oi").ljust(len(shape), "i"), layer.torch_layer == "Embedding"
    ), shape


def _of_flax(layer: Any, name: str) -> tuple[Use, Shape] | None:
    """The use and the shape of the weight of one layer. `nnx.vmap` may have made a stack of such layers."""
    if isinstance(layer, nnx.Embed) and name == "embedding":
        return Use("io", is_table=True), (layer.num_embeddings, layer.features)
    if name != "kernel":
        return None
    if isinstance(layer, nnx.Linear):
        return Use("io"), (layer.in_features, layer.out_features)
    if isinstance(layer, nnx.LinearGeneral):
        parts = tuple(layer.batch_axis.values()), layer.in_features, layer.out_features
        return Use("".join(role * len(part) for role, part in zip("sio", parts))), sum(parts, ())
    if isinstance(layer, (nnx.Conv, nnx.ConvTranspose)):
        channels = "oi" if getattr(layer, "transpose_kernel", False) else "io"
        return Use("i" * len(layer.kernel_size) + channels), tuple(layer.kernel_shape)
    if isinstance(layer, nnx.Einsum):
        inputs, kernel, result = re.split(",|->", layer.einsum_str)
        if kernel.isalpha():
            roles = ("i" if axis not in result else "s" if axis in inputs else "o" for axis in kernel)
            return Use("".join(roles)), tuple(layer.kernel_shape)
    return None


def _of_equinox(layer: Any, name: str) -> tuple[Use, Shape] | None:
    if (equinox := sys.modules.get("equinox")) is None or name != "weight":
        return None
    if isinstance(layer, equinox.nn.Embedding):
        return Use("io", is_table=True), (layer.num_embeddings, layer.embedding_size)
    if isinstance(layer, (equinox.nn.Conv, equinox.nn.ConvTranspose)):
        shape = layer.out_channels, layer.in_channels // layer.groups, *layer.kernel_size
        return Use("o".ljust(len(shape), "i")), shape
    return None
