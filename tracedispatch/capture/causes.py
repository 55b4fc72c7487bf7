"""Putting a call into words: what it takes and updates, and how it differs from an earlier one."""

from __future__ import annotations

import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tracedispatch._jax import core, nnx, settings
from tracedispatch.capture.state import holders
from tracedispatch.capture.state.call import Call
from tracedispatch.capture.state.changes import Changes
from tracedispatch.capture.state.reach import is_proxy
from tracedispatch.capture.state.sources import CELL, CLASS_ATTRIBUTE, SLOT
from tracedispatch.capture.state.templates import Held, Layout, Template, Tree
from tracedispatch.capture.state.values import MISSING, Static, is_array, is_value
from tracedispatch.dispatch.keys import Key

_SHOWN = 3


class Setting(NamedTuple):
    fact: Any
    text: str | None
    """None for code, and for what only holds other settings."""


def _is_named_by_the_user(source: Any) -> bool:
    """Flax's settings, a library's closure and a function's defaults are guarded too, but are not listed."""
    if source.name.startswith("flax.configurations.") or ".__match_args__" in source.name:
        return False
    if source.access is CLASS_ATTRIBUTE and all("__create_fn__" in site[1] for site in source.loads):
        return False  # a dataclass's default, which only its generated methods name
    while source is not None and not source.loads and source.access not in (CELL, SLOT):
        source = source.parent
    return source is None or bool(source.loads)


def guarded_state(call: Call) -> dict[str, Setting]:
    inputs, values = set(call.guards.inputs), call.values

    def text(source: Any) -> str | None:
        value = values[source.index]
        if source in inputs:
            return "an input"
        if not _is_named_by_the_user(source):
            return None
        if is_proxy(value):
            return None
        if is_array(value):
            return f"{'a NumPy' if core.is_numpy(value) else 'an'} array of {value.size:,}"
        if value is MISSING or callable(value) or isinstance(value, types.ModuleType) or source.children:
            return None
        return _short(repr(value)) if is_value(value) else f"a {type(value).__name__}"

    guarded = (
        each for each in call.guards.sources if each.path in call.guards.facts and not each.first.is_nnx
    )
    return {each.name: Setting(call.guards.facts[each.path], text(each)) for each in guarded}


class Facts(NamedTuple):
    """A call's argument spec, part by part. It holds none of the call's arrays or objects."""

    summary: str
    named: dict[str, Any]
    """The arguments' types and static values, the backend and JAX's settings."""
    layouts: Sequence[Layout]
    holder_names: Sequence[str]
    tree: Any
    state: dict[str, Setting]
    """The plain state that is guarded."""

    @staticmethod
    def of(call: Call, backend: Key, shardings: Sequence[Any], transformed: bool, ambient: Any) -> Facts:
        places = call.places()
        names = [place.name if place.argument is None else f"argument {place.name}" for place in places]
        named: dict[str, Any] = dict(zip(names, map(_type, call.avals())))
        named.update((f"argument {name}", Static(value)) for name, value in call.statics())
        named.update((f"the sharding of {name}", sharding) for name, sharding in zip(names, shardings))
        named["the backend"] = backend.name
        named["the scope"] = ambient or "none"
        named["being inside a transformation"] = transformed
        named.update((f"JAX's {name}", value) for name, value in settings.by_name().items())
        return Facts(
            _summarise(call), named, call.layouts, call.holder_names(), call.tree, guarded_state(call)
        )

    def differences(self, earlier: Facts) -> list[str]:
        new, old = self.named, earlier.named
        if self.layouts is not earlier.layouts:
            new, old = new | self._attributes(), old | earlier._attributes()
        found = [
            f"{name} changed from {_short(old[name])} to {_short(value)}"
            for name, value in new.items()
            if name in old and old[name] != value
        ]
        found[:0] = self._changed_state(earlier)
        found += [f"{name} is new" for name in new if name not in old]
        found += [f"{name} is gone" for name in old if name not in new]
        if not found and self.tree != earlier.tree:
            found.append(f"the arguments' structure changed from {earlier.tree} to {self.tree}")
        return found

    def _changed_state(self, earlier: Facts) -> list[str]:
        pairs = ((name, earlier.state.get(name), now) for name, now in self.state.items())
        changed = [(name, old.text, now.text) for name, old, now in pairs if old and old.fact != now.fact]
        changed = [each for each in changed if each[2]] or changed
        how = lambda old, now: f" from {old} to {now}" if old and now and old != now else ""
        return [f"the state {name} changed{how(old, now)}" for name, old, now in changed]

    def _attributes(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, (cls, items) in zip(self.holder_names, self.layouts):
            found[f"the class of {name}"] = cls.__name__
            for key, item in items:
                if not nnx.is_bookkeeping(key):
                    found.update(self._statics(name + holders.step(cls, key), item))
        return found

    def _statics(self, name: str, item: Template) -> Iterator[tuple[str, Any]]:
        if isinstance(item, Static):
            yield name, item
        elif isinstance(item, Held) and self.holder_names[item.number] != name:
            yield name, f"shared with {self.holder_names[item.number]}"
        elif isinstance(item, Tree):
            for index, child in enumerate(item.children):
                yield from self._statics(f"{name}[{index}]", child)


def cause(facts: Facts, earlier: Sequence[Facts]) -> str:
    """How a call differs from the most similar of some earlier ones, the latest of which comes last."""
    nearest = min((facts.differences(each) for each in reversed(earlier)), key=len)
    more = [f"{len(nearest) - _SHOWN} more changes"] if len(nearest) > _SHOWN else []
    return "; ".join(nearest[:_SHOWN] + more) or "the structure of a model or JAX's tracing context changed"


def updated_names(call: Call, changes: Changes) -> list[str]:
    edited = changes.edited
    names = call.holder_names() if edited else []
    return [
        names[holder] + holders.step(call.layouts[holder][0], key) for holder, keys in edited for key in keys
    ]


def _type(aval: Any) -> str:
    text = core.describe(aval)
    return f"weak {text}" if getattr(aval, "weak_type", False) and not text.startswith("~") else text


def _short(value: Any) -> str:
    text = str(value)
    return text if len(text) <= 100 else text[:97] + "..."


def _summarise(call: Call) -> str:
    by_argument: dict[Any, list[tuple[str, Any]]] = {}
    for place, aval in zip(call.places(), call.avals()):
        by_argument.setdefault(place.owner, []).append((place.name, aval))
    parts = [
        f"{arrays[0][0]}: {core.describe(arrays[0][1])}"
        if len(arrays) == 1
        else f"{owner}: {len(arrays)} arrays"
        for owner, arrays in by_argument.items()
    ]
    return ", ".join([*parts, *(f"{name}={value!r:.40}" for name, value in call.statics())]) or "none"
