"""`td.save_weights` and `td.load_weights`.

The file is safetensors. Its metadata has the format's name and version, and as JSON an entry for each place
at which the model holds an array: that array's type, and how it is made from the file's tensors.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tracedispatch._jax import core
from tracedispatch._util.files import drafting
from tracedispatch.dispatch.values import Value, type_of
from tracedispatch.weights import tensor_files
from tracedispatch.weights.adapted import LoRA, factor_axes
from tracedispatch.weights.finding import Copy, Names, Weight
from tracedispatch.weights.int4 import Int4, stored_order
from tracedispatch.weights.int8 import Int8
from tracedispatch.weights.late import nnx, variables
from tracedispatch.weights.low_rank import holder_for
from tracedispatch.weights.placement import placed, sharding_of
from tracedispatch.weights.rotated import RotatedInt8

FORMAT, VERSIONS = "tracedispatch-weights", ("1", "2")
"""Version 2 adds rotated weights. A file without any is written as version 1, which more releases read."""
Recipe = dict[str, Any]
"""How an array or a value is made from tensors."""


def save_weights(model: Any, path: str | os.PathLike[str], /) -> None:
    """Write all the arrays of a model or a pytree to one safetensors file: plain, quantized or adapted.

    The file is replaced at once, so an interruption leaves the old one whole. In a job of several processes,
    all of them call this, and the first writes.
    """
    writer, entries = _Writer(), dict[str, Recipe]()
    for weight in Copy(model).weights:
        entry: Recipe = {
            "type": _type(weight.value),
            "value": writer.recipe(weight.value, _name(weight.places[0].names)),
        }
        if isinstance(adapter := weight.holder, variables.Adapter):
            entry["adapter"] = writer.state_of(adapter, _name(weight.places[0].names))
        entry["frozen"] = isinstance(weight.variable, variables.Frozen)
        entries |= {_name(place.names): entry for place in weight.places}
    if not entries:
        raise ValueError(
            f"td.save_weights found no arrays in this {type(model).__name__}. Pass its parameters."
        )
    metadata = {"format": FORMAT, "version": writer.version, "entries": json.dumps(entries)}
    with tensor_files.by_one_process("td.save_weights") as writes:
        if writes:
            (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
            with drafting(path) as draft:
                tensor_files.write(draft, writer.tensors, metadata)


def _name(names: Names) -> str:
    return "/".join(name.replace("%", "%25").replace("/", "%2F") for name in names)


def _type(value: Any) -> str:
    aval = type_of(value)
    return f"{aval.dtype}{[*aval.shape]}"


class _Writer:
    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self.version = VERSIONS[0]
        self._written: dict[int, tuple[Any, Recipe]] = {}

    def recipe(self, value: Any, name: str) -> Recipe:
        if id(value) not in self._written:
            self._written[id(value)] = value, self._new_recipe(value, name)
        return self._written[id(value)][1]

    def state_of(self, adapter: variables.Adapter, name: str) -> Recipe:
        stream = {} if adapter.key is None else {"key": adapter.key, "count": adapter.count}
        found = {
            part: self.recipe(variable.get_value(), f"{name}/{part}") for part, variable in stream.items()
        }
        return found | {"deterministic": adapter.deterministic, "unties": adapter.unties}  # type: ignore[operator]

    def _new_recipe(self, value: Any, name: str) -> Recipe:
        parts = lambda *names: {part: self.recipe(getattr(value, part), f"{name}/{part}") for part in names}
        if isinstance(value, LoRA):
            settings = {"roles": value.roles, "scale": value.scale, "rate": value.rate}
            return {"kind": "lora", **parts("base", "down", "up"), **settings}
        if isinstance(value, (Int8, RotatedInt8)):
            scales = [self.recipe(scale, f"{name}/scales/{at}") for at, scale in enumerate(value.scales)]
            if isinstance(value, Int8):
                return {"kind": "int8", **parts("codes"), "scales": scales}
            self.version = VERSIONS[1]
            return {"kind": "rotated int8", **parts("codes"), "scales": scales, "blocks": [*value.blocks]}
        if isinstance(value, Int4):
            settings = {"roles": value.roles, "length": value.length, "dtype": value.float_type}
            return {"kind": "int4", **parts("codes", "scales", "offsets"), **settings}
        if isinstance(value, Value):
            raise TypeError(
                f"{name} is a {type(value).__name__}, which td.save_weights cannot store. Use td.materialize."
            )
        if core.is_key_type(aval := type_of(value)) and type(value) is not jax.ShapeDtypeStruct:
            return self._new_recipe(jax.random.key_data(value), name) | {"key": core.key_impl(aval)}
        array = tensor_files.on_host(value[...] if core.is_ref(value) else value, name)
        recipe = {"kind": "array", "tensor": name, "dtype": array.dtype.name, "shape": [*array.shape]}
        # NumPy's side of safetensors lacks some dtypes, such as the 8-bit floats. Those are stored as bytes.
        is_known = array.dtype.name == "bfloat16" or (
            array.dtype.isbuiltin == 1 and array.dtype.itemsize <= 8
        )
        self.tensors[name] = array if is_known else array.reshape(-1).view(np.uint8)
        return recipe


def load_weights(model: Any, path: str | os.PathLike[str], /) -> Any:
    """Return a copy of a model that has the arrays of a file from `td.save_weights`.

    The model gives only the structure and the shardings, so it may come from `nnx.eval_shape` or
    `jax.eval_shape`. Weights are quantized and adapted as they were when saved, and are never held as floats
    on the way. A file for another model raises a `ValueError` that names the first difference.
    """
    copy = Copy(model)
    with tensor_files.opened(Path(path)) as file:
        entries = _entries(file, path)
        try:
            _compare(copy, entries, path)
            return copy.with_places(_Reader(file).holders(copy, entries))
        except (KeyError, IndexError, AttributeError, _Damaged) as error:
            raise ValueError(f"{path} is damaged: its entries do not fit its tensors ({error}).") from error


class _Damaged(Exception):
    pass


def _entries(file: Any, path: Any) -> dict[str, Recipe]:
    metadata = file.metadata() or {}
    if metadata.get("format") != FORMAT:
        raise ValueError(
            f"{path} is not from td.save_weights. An adapter's folder is for td.load_lora, and a dict of "
            "factors for td.lora(model, factors=safetensors.numpy.load_file(path))."
        )
    if (version := metadata.get("version")) not in VERSIONS:
        raise ValueError(
            f"{path} has version {version} of the format, and this release reads up to {VERSIONS[-1]}. "
            "Upgrade tracedispatch."
        )
    try:
        return dict(json.loads(metadata["entries"]))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its entries cannot be read.") from error


def _compare(copy: Copy, entries: dict[str, Recipe], path: Any) -> None:
    def refuse(difference: str) -> None:
        raise ValueError(f"{path} is for another model: {difference}.")

    base = lambda entry: entry["value"].get("base", entry["value"])
    for weight in copy.weights:
        first, wanted = _name(weight.places[0].names), _type(weight.value)
        for name in (_name(place.names) for place in weight.places):
            if name not in entries:
                refuse(f"the model has {name}, which the file lacks")
            if entries[name]["type"] != wanted:
                refuse(f"{name} is {entries[name]['type']} in the file, and {wanted} in the model")
            if weight.variable is not None and base(entries[name]) != base(entries[first]):
                refuse(f"{first} and {name} are one variable in the model, and differ in the file")
    names = {_name(place.names) for weight in copy.weights for place in weight.places}
    for name in (name for name in entries if name not in names):
        refuse(f"the file has {name}, which the model lacks")


class _Reader:
    def __init__(self, file: Any) -> None:
        self._file, self._tensors = file, {*file.keys()}
        self._made: dict[Any, Any] = {}

    def holders(self, copy: Copy, entries: dict[str, Recipe]) -> dict[Names, Any]:
        found, made = {}, dict[Any, Any]()
        for weight in copy.weights:
            for place in weight.places:
                entry = entries[_name(place.names)]
                if (key := (weight, json.dumps(entry))) not in made:
                    made[key] = self._holder(weight, entry)
                found[place.names] = made[key]
        return found

    def _holder(self, weight: Weight, entry: Recipe) -> Any:
        value = self._value(entry["value"], sharding := sharding_of(weight.value), range(weight.ndim))
        if _type(value) != entry["type"] or (isinstance(value, LoRA) and not value.roles):
            raise _Damaged(weight.path)
        if weight.variable is None:
            return value
        if isinstance(value, LoRA) and weight.is_in_module:
            state = entry.get("adapter", {})
            stream = [
                self._value(state[part], sharding, [-1] * weight.ndim)
                for part in ("key", "count")
                if part in state
            ]
            adapter = holder_for(
                Weight(weight.variable, True, weight.places), value.replace(key=next(iter(stream), None))
            )
            if stream:
                adapter.count.set_value(stream[1])
            adapter.deterministic, adapter.unties = (
                state.get("deterministic", False),
                state.get("unties", False),
            )
            return adapter
        if isinstance(weight.variable, (nnx.Param, variables.Frozen)):
            return (variables.frozen if entry["frozen"] else variables.thawed)(weight.variable, value)
        return weight.holding(value)

    def _value(self, recipe: Recipe, sharding: Any, axes: Any) -> Any:
        """The value has these axes of a weight with this sharding. Equal recipes give one object."""
        if (key := (json.dumps(recipe), sharding)) not in self._made:
            self._made[key] = self._new_value(recipe, sharding, axes)
        return self._made[key]

    def _new_value(self, recipe: Recipe, sharding: Any, axes: Any) -> Any:
        part = lambda inner, own=axes: self._value(inner, sharding, own)
        if recipe["kind"] == "lora":
            down, up = map(part, (recipe["down"], recipe["up"]), factor_axes(recipe["roles"]))
            return LoRA(part(recipe["base"]), down, up, recipe["roles"], recipe["scale"], recipe["rate"])
        if recipe["kind"] == "int8":
            return Int8(part(recipe["codes"]), [*map(part, recipe["scales"])])
        if recipe["kind"] == "rotated int8":
            return RotatedInt8.of(part(recipe["codes"]), [*map(part, recipe["scales"])], recipe["blocks"])
        if recipe["kind"] == "int4":
            order = stored_order(recipe["roles"])
            codes, scales, offsets = (part(recipe[name], order) for name in ("codes", "scales", "offsets"))
            return Int4(codes, scales, offsets, recipe["roles"], recipe["length"], recipe["dtype"])
        if recipe["tensor"] not in self._tensors:
            raise _Damaged(recipe["tensor"])
        array = self._file.get_tensor(recipe["tensor"])
        if array.dtype.name != recipe["dtype"]:
            array = array.view(jnp.dtype(recipe["dtype"])).reshape(recipe["shape"])
        return placed(
            jax.random.wrap_key_data(array, impl=recipe["key"]) if "key" in recipe else array, sharding, axes
        )
