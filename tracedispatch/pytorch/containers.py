"""The containers of a call's arguments and results, with the arrays or tensors taken out.

JAX's pytrees would not do: they sort a dict's keys, and do not know transformers' outputs and caches.
"""

from __future__ import annotations

import collections
import enum
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import torch

from tracedispatch.capture.state.values import Static

_OPAQUE = (type, enum.Enum, types.FunctionType, types.ModuleType, functools.partial, torch.nn.Module)
_SETTINGS = (type(None), bool, int, float, str, type, torch.dtype, torch.device)


class Node(NamedTuple):
    """A container's class, its items, and its attributes."""

    cls: type
    items: tuple[tuple[Any, Template], ...]
    attributes: tuple[tuple[str, Template], ...]


Template = Node | Static | None
"""None is the place of a leaf."""


def is_object(value: Any) -> bool:
    """Whether it is a plain object, such as a cache, which a module may change in place."""
    is_plain = type(value).__new__ is object.__new__ and not isinstance(value, _OPAQUE)
    return is_plain and hasattr(value, "__dict__")


def flatten(value: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[Any], Template]:
    leaves: list[Any] = []

    def describe(value: Any) -> Template:
        if is_leaf(value):
            leaves.append(value)
            return None
        if not (isinstance(value, (tuple, list, dict)) or is_object(value)):
            return Static(value, or_identity=True)
        items, attributes = _parts(value)
        described = lambda pairs: tuple((key, describe(item)) for key, item in pairs)
        return Node(type(value), described(items), described(attributes))

    return leaves, describe(value)


def unflatten(template: Template, leaves: Sequence[Any] | Iterator[Any]) -> Any:
    remaining = iter(leaves)

    def build(template: Template) -> Any:
        if template is None:
            return next(remaining)
        if isinstance(template, Static):
            return template.value
        built = lambda pairs: [(key, build(each)) for key, each in pairs]
        return _assemble(template.cls, built(template.items), built(template.attributes))

    return build(template)


def _parts(value: Any) -> tuple[list[tuple[Any, Any]], list[tuple[str, Any]]]:
    """An output of transformers has each field both as an item and as an attribute. It counts as an item."""
    is_sequence = isinstance(value, (tuple, list))
    items = [*value.items()] if isinstance(value, dict) else [*enumerate(value)] if is_sequence else []
    attributes = [*getattr(value, "__dict__", {}).items()]
    if isinstance(value, collections.defaultdict):
        attributes.append(("default_factory", value.default_factory))
    is_item = lambda name, item: isinstance(value, dict) and dict.get(value, name, _Item) is item
    return items, [(name, _Item if is_item(name, item) else item) for name, item in attributes]


class _Item:
    """Stands for the item that has this attribute's name."""


def _assemble(cls: Any, items: Sequence[tuple[Any, Any]], attributes: Sequence[tuple[str, Any]]) -> Any:
    """No `__init__` runs, since it may insist on tensors."""
    values = [item for _, item in items]
    if issubclass(cls, tuple):
        made = cls._make(values) if hasattr(cls, "_make") else cls(values)
    else:
        made = cls.__new__(cls)
    if isinstance(made, list):
        list.extend(made, values)
    elif isinstance(made, dict):
        base: Any = collections.OrderedDict if isinstance(made, collections.OrderedDict) else dict
        for key, item in items:
            base.__setitem__(made, key, item)
    for name, item in attributes:
        object.__setattr__(made, name, dict(items)[name] if item is _Item else item)
    return made


def register_classes(template: Template) -> None:
    """Make pytrees of a result's containers, so that it can leave `jax.jit` and `vmap`."""
    if isinstance(template, Node):
        if not jax.tree_util.is_tree_node(template.cls) and not hasattr(template.cls, "_make"):
            jax.tree_util.register_pytree_with_keys(
                template.cls, _pytree_parts, functools.partial(_from_pytree_parts, template.cls)
            )
        for _, each in (*template.items, *template.attributes):
            register_classes(each)


def _is_setting(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_setting, value.values()))
    return all(map(_is_setting, value)) if isinstance(value, (tuple, list)) else isinstance(value, _SETTINGS)


def _pytree_parts(value: Any) -> tuple[list[tuple[Any, Any]], Any]:
    items, attributes = _parts(value)
    settings = tuple((name, flatten(x, lambda _: False)[1]) for name, x in attributes if _is_setting(x))
    data = [(name, x) for name, x in attributes if not _is_setting(x)]
    children = [(jax.tree_util.DictKey(key), x) for key, x in items]
    children += [(jax.tree_util.GetAttrKey(name), x) for name, x in data]
    return children, (tuple(key for key, _ in items), tuple(name for name, _ in data), settings)


def _from_pytree_parts(cls: type, layout: Any, children: Sequence[Any]) -> Any:
    keys, names, settings = layout
    attributes = [*zip(names, children[len(keys) :]), *((name, unflatten(x, ())) for name, x in settings)]
    return _assemble(cls, [*zip(keys, children)], attributes)
