"""`td.save_lora` and `td.load_lora`, in the format of Hugging Face's PEFT."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tracedispatch._util.files import drafting
from tracedispatch.dispatch.values import plain
from tracedispatch.modules.globs import nearest
from tracedispatch.weights import peft_config, tensor_files
from tracedispatch.weights.adapted import RANK, LoRA, factor_axes, fits, widened_float
from tracedispatch.weights.factors import Pair
from tracedispatch.weights.finding import Copy, Names, Place, Weight
from tracedispatch.weights.late import nnx, variables
from tracedispatch.weights.layers import described, is_pytorch, why_not_in_peft
from tracedispatch.weights.low_rank import adapted_weights, adapters, with_the_rest_frozen
from tracedispatch.weights.placement import placed, sharding_of
from tracedispatch.weights.roles import Use, swapped
from tracedispatch.weights.uses import uses_of

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_ROLES = "tracedispatch_roles"
"""In the tensors' metadata. PEFT knows the axes from a layer's class, which a tree of arrays lacks."""
_FACTOR = re.compile(r"(.*?)\.?lora_(?:([AB])\.weight|embedding_([AB]))")


def _dotted(place: Place) -> str:
    return place.path.replace("/", ".")


def _module(place: Place) -> str:
    """PEFT adapts modules. A weight that is not its module's main one counts as a module itself."""
    module, _, name = _dotted(place).rpartition(".")
    return module if name in ("weight", "kernel", "embedding") else _dotted(place)


def save_lora(model: Any, folder: str | os.PathLike[str], /) -> None:
    """Write an adapted model's factors as PEFT's `adapter_config.json` and `adapter_model.safetensors`.

    An NNX model's modules that were trained in full, and its batch statistics, are written too. PEFT loads
    the folder if the model is from `td.from_torch`, and `td.load_lora` loads it for any model.
    """
    copy, tensors, adapted, roles = Copy(model), dict[str, np.ndarray](), {}, {}
    weights = adapted_weights(copy, "td.save_lora")
    for weight in weights:
        for place in {(id(place.layer), place.names[-1:]): place for place in weight.places[::-1]}.values():
            if is_pytorch(place.layer) and (reason := why_not_in_peft(place.modules, place.names[-1])):
                raise ValueError(
                    f"PEFT could not load factors for {place.path}, which is {reason}. Leave it out with "
                    "modules=, or save the model with td.save_weights."
                )
            if (module := _module(place)) in adapted:
                raise ValueError(f"Two weights would have the name {module}. Use td.save_weights.")
            roles[module], found = _as_in_peft(weight.value, place)
            tensors |= {f"{_PREFIX}{module}{'.' * bool(module)}{name}": x for name, x in found.items()}
            adapted[module] = weight.value.rank, weight.value.scale
    whole = _modules_trained_in_full(copy)
    for weight in copy.weights:
        if weight.is_in_module and isinstance(weight.holder, (nnx.Param, nnx.BatchStat)):
            for place in weight.places:
                module, dot, name = _dotted(place).rpartition(".")
                inner = ".base_layer" * (module in adapted)
                tensors[f"{_PREFIX}{module}{inner}{dot}{name}"] = tensor_files.on_host(
                    plain(weight.value), place.path
                )
    layers = {getattr(place.layer, "torch_layer", None) for weight in weights for place in weight.places}
    config = peft_config.written(
        adapted,
        {
            ".".join(place.path.split("/")[:count])
            for weight in copy.weights
            for place in weight.places
            for count in range(1, len(place.names) + 1)
        },
        lora_dropout=max(weight.value.rate for weight in weights),
        fan_in_fan_out="Conv1D" in layers and "Linear" not in layers,
        modules_to_save=whole or None,
        base_model_name_or_path=getattr(getattr(model, "config", None), "name_or_path", None) or None,
    )
    with tensor_files.by_one_process("td.save_lora") as writes:
        if writes:
            (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
            with drafting(folder / CONFIG) as first, drafting(folder / TENSORS) as second:
                first.write_text(config, "utf-8")
                tensor_files.write(second, tensors, {"format": "pt", _ROLES: json.dumps(roles)})


def _as_in_peft(value: LoRA, place: Place) -> tuple[str, dict[str, np.ndarray]]:
    """A has the rank first and then the inputs. B has the outputs and then the rank."""
    roles, use = value.roles, described(place.layer, place.names[-1] if place.names else "", value.shape)
    factors = [tensor_files.on_host(x, place.path) for x in (value.down, value.up)]
    a, b = (np.moveaxis(x, own.index(RANK), 0) for x, own in zip(factors, factor_axes(roles)))
    if use.roles == swapped(roles) and len(roles) == 2:  # as for an output layer that is tied to an embedding
        a, b, roles = b, a, swapped(roles)
    b = np.moveaxis(b, 0, -1)
    if is_pytorch(place.layer):
        b = b.reshape(*b.shape, *[1] * (len(roles) - 2))  # a convolution's B is a kernel of size 1
    names = ("lora_embedding_A", "lora_embedding_B") if use.is_table else ("lora_A.weight", "lora_B.weight")
    return roles, dict(zip(names, map(np.ascontiguousarray, (a, b))))


def _modules_trained_in_full(copy: Copy) -> list[str]:
    """Those that PEFT can name in `modules_to_save`, which selects by the end of a name and unties."""
    holders = {_dotted(place): weight for weight in copy.weights for place in weight.places}
    is_whole = lambda w: (
        w.is_in_module and isinstance(w.holder, (nnx.Param, nnx.BatchStat)) and len(w.places) == 1
    )
    modules = {name.rpartition(".")[0] for name, w in holders.items() if isinstance(w.holder, nnx.Param)} - {
        ""
    }
    return sorted(
        m
        for m in modules
        if all(is_whole(w) and name.startswith(f"{m}.") for name, w in holders.items() if f"{m}." in name)
    )


def load_lora(model: Any, folder: str | os.PathLike[str], /, *, example: Any = None) -> Any:
    """Return a copy of a model that has the adapter in a folder from `td.save_lora` or from PEFT.

    Any factors that the model has are dropped. Dropout is off until `train()` is called. A variant of LoRA
    that is not implemented, such as DoRA, raises `NotImplementedError`.

    Args:
        example: As for `td.lora`. It is needed only to put an adapter from PEFT on square matrices that no
            layer describes.
    """
    folder = Path(folder)
    if not (folder / TENSORS).exists() and (folder / "adapter_model.bin").exists():
        raise FileNotFoundError(
            f"{folder} has adapter_model.bin, a pickle. Save it with safe_serialization=True."
        )
    config = peft_config.Config(folder / CONFIG)
    with tensor_files.opened(folder / TENSORS) as file:
        roles = json.loads((file.metadata() or {}).get(_ROLES, "{}"))
        tensors = {name.removeprefix(_PREFIX): file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    factors: dict[str, dict[str, np.ndarray]] = {}
    for name in [*tensors]:
        if match := _FACTOR.fullmatch(name):
            factors.setdefault(match[1], {})[match[2] or match[3]] = tensors.pop(name)
    if not factors:
        raise ValueError(f"{folder / TENSORS} has no tensors named lora_A and lora_B.")
    copy = Copy(_without_factors(model))
    replaced, trained = _replaced(copy, tensors, config, folder)
    copy = Copy(copy.with_places(replaced))
    pairs = [*_pairs(copy, factors, roles, config, example, folder)]
    holders = adapters(pairs, config.dropout if all(pair.weight.is_in_module for pair in pairs) else None)
    for holder in holders.values():
        if isinstance(holder, variables.Adapter):
            holder.deterministic = True
    kept = {weight for weight in copy.parameters if weight.places[0].names in trained}
    return copy.with_places(with_the_rest_frozen(copy, holders, kept))


def _without_factors(model: Any) -> Any:
    copy, bases, holders = Copy(model), dict[int, Any](), {}
    for weight in copy.parameters:
        base = weight.value.base if isinstance(weight.value, LoRA) else weight.value
        holders[weight] = (
            base
            if weight.variable is None
            else bases.setdefault(id(weight.variable), variables.thawed(weight.variable, base))
        )
    return copy.with_holders(holders)


def _misfit(folder: Path, difference: str) -> ValueError:
    return ValueError(f"The adapter in {folder} is for another model: {difference}.")


def _replaced(
    copy: Copy, tensors: dict[str, np.ndarray], config: peft_config.Config, folder: Path
) -> tuple[dict[Names, Any], set[Names]]:
    """The holders for the tensors that are stored in full, and the places of those that were trained."""
    known = {_dotted(place): (weight, place) for weight in copy.weights for place in weight.places}
    holders, trained = dict[Names, Any](), set[Names]()
    for name, tensor in tensors.items():
        if "original_module." in name:  # PEFT keeps it beside the copy that it trains and uses
            continue
        if (own := re.sub(r"\b(base_layer|modules_to_save)\.", "", name)) not in known:
            raise _misfit(folder, f"it has {name}, which the model lacks")
        weight, place = known[own]
        if tensor.shape != weight.shape:
            raise _misfit(folder, f"{own} is {[*tensor.shape]} in it, and {[*weight.shape]} in the model")
        array = placed(tensor.astype(weight.abstract.dtype), sharding_of(weight.value), range(weight.ndim))
        places = [
            each.names for each in weight.places if each.layer is place.layer or not config.saves_whole(own)
        ]
        holders |= dict.fromkeys(places, weight.holding(array))
        # PEFT also stores the base of an adapted embedding, which is frozen.
        trained.update(places * (not name.endswith("base_layer.weight")))
    return holders, trained


def _pairs(
    copy: Copy, factors: dict[str, Any], stored_roles: dict[str, str], config: Any, example: Any, folder: Path
) -> Iterator[Pair]:
    ordered = sorted(copy.weights, key=lambda weight: weight.is_parameter)
    known = {_module(place): (weight, place) for weight in ordered for place in weight.places}
    uses, pairs = uses_of(copy, example), dict[Weight, list[Pair]]()
    for module, found in factors.items():
        if module not in known:
            raise _misfit(
                folder,
                f"it adapts {module}, which the model lacks. {nearest(module, known)}".removesuffix("."),
            )
        if len(found) < 2:
            raise ValueError(f"The adapter in {folder} has only lora_{min(found)} for {module}.")
        (weight, place), a, b = known[module], found["A"], found["B"]
        if is_pytorch(place.layer) and b.shape[2:] == (1,) * (weight.ndim - 2):
            b = b.reshape(b.shape[:2])
        told = described(place.layer, place.names[-1] if place.names else "", weight.shape).roles
        roles = stored_roles.get(module) or told or uses.get(weight, Use()).roles
        ways = [way for each in ([roles] if roles else ["io", "oi"]) if (way := _as_ours(weight, a, b, each))]
        if not ways:
            shapes = f"{[*a.shape]} and {[*found['B'].shape]}"
            raise _misfit(
                folder, f"the factors {shapes} of {module} do not make its weight {[*weight.shape]}"
            )
        if len(ways) > 1:
            raise ValueError(
                f"td.load_lora cannot tell which axis of {place.path} is its input. Give example=."
            )
        places = [
            each
            for each in weight.places
            if each.layer is place.layer and each.names[-1:] == place.names[-1:]
        ]
        pair = Pair(weight, places, *ways[0], config.scale(module, len(a)))
        others = pairs.setdefault(weight, [])
        if others and _is_same(others[0], pair):  # so a tied weight that we saved stays one
            others[0] = others[0]._replace(places=[*others[0].places, *places])
        else:
            others.append(pair)
    return (pair for each in pairs.values() for pair in each)


def _as_ours(weight: Weight, a: np.ndarray, b: np.ndarray, roles: str) -> tuple[Any, Any, str] | None:
    first, second = factor_axes(roles)
    if (len(roles), a.ndim, b.ndim) != (weight.ndim, len(first), len(second)):
        return None
    down, up = np.moveaxis(a, 0, first.index(RANK)), np.moveaxis(b, -1, second.index(RANK))
    dtype = widened_float(weight.abstract.dtype)
    return (
        (down.astype(dtype, "C"), up.astype(dtype, "C"), roles)
        if fits(roles, weight.shape, down.shape, up.shape)
        else None
    )


def _is_same(first: Pair, second: Pair) -> bool:
    is_swapped = len(first.roles) == 2 and first.roles == swapped(second.roles)
    factors = (second.up.T, second.down.T) if is_swapped else (second.down, second.up)
    is_alike = first.scale == second.scale and (is_swapped or first.roles == second.roles)
    return is_alike and all(map(np.array_equal, (first.down, first.up), factors))
