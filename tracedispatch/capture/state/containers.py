"""A pytree's lists, dicts and mutable nodes. JAX copies them and sorts their keys; eager code does not."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

import jax

from tracedispatch._jax import core, nnx
from tracedispatch.capture.state import holders
from tracedispatch.capture.state.trust import is_mutable
from tracedispatch.capture.state.values import is_array
from tracedispatch.capture.state.writes import Watched, Write

Orders = Sequence[tuple[int, tuple[Any, ...]]]
"""The keys of a tree's dicts that are not sorted, by their positions among its containers."""


def containers(tree: Any) -> list[Any]:
    """In the order in which JAX meets them."""
    found = []

    def is_leaf(value: Any) -> bool:
        if (cls := type(value)) is dict or cls is list:
            found.append(value)
        elif cls is not tuple and not is_array(value):
            if nnx.is_object(value):
                return True
            if jax.tree_util.is_tree_node(cls) and is_mutable(value) and holders.kind(cls):
                found.append(value)
        return False

    jax.tree_util.tree_flatten(tree, is_leaf)
    return found


def key_orders(tree: Any) -> Orders:
    dicts = ((index, list(each)) for index, each in enumerate(containers(tree)) if type(each) is dict)
    return tuple((index, tuple(keys)) for index, keys in dicts if keys != sorted(keys))


def key_signature(tree: Any, without_dicts: Container[type] = (core.ConcreteArray,)) -> Hashable:
    """Differs for trees whose dicts have their keys in other orders. It is quicker than `key_orders`."""
    found: list[Any] = []
    pending = [tree]
    for value in pending:
        if (cls := type(value)) is dict:
            found.append(tuple(value))
            pending += value.values()
        elif cls is tuple or cls is list:
            pending += value
        elif cls not in without_dicts and (orders := key_orders(value)):
            found.append((len(found), orders))
    return tuple(found)


def order_test(tree: Any) -> Callable[[Any], bool]:
    """A test of whether a tree of the same structure has its keys in the same orders as this one.

    It does not open the nodes of a class that holds no dicts here, such as quantized weights.
    """
    nodes = jax.tree.leaves(tree, lambda node: type(node) not in (dict, list, tuple))
    with_dicts = {type(node) for node in nodes if dict in map(type, containers(node))}
    without_dicts = {*map(type, nodes)} - with_dicts
    seen = key_signature(tree, without_dicts)
    return lambda other: key_signature(other, without_dicts) == seen


def reorder(tree: Any, orders: Orders) -> None:
    found = containers(tree) if orders else ()
    for index, keys in orders:
        if found[index].keys() == set(keys):
            holders.refill(found[index], {key: found[index][key] for key in keys})


class Copies:
    """The copies that a recording gets of the caller's containers."""

    def __init__(self, originals: Any, copies: Any) -> None:
        self._tree, self.orders = copies, key_orders(originals)
        self._pairs = list(zip(containers(originals), containers(copies)))
        self._watched: list[Watched] = []
        self.originals = {id(copy): original for original, copy in self._pairs}

    def watch(self) -> None:
        self._watched = [
            Watched(copy, f"a {type(copy).__name__} among its arguments") for _, copy in self._pairs
        ]

    def restore_order(self) -> None:
        for original, copy in self._pairs:
            if type(copy) is dict and list(copy) != list(original):
                holders.refill(copy, {key: copy[key] for key in (*original, *copy) if key in copy})
        for watched, (original, _) in zip(self._watched, self._pairs):
            watched.reorder(original)

    def writes(self, line: str) -> list[Write]:
        return [write for watched in self._watched for write in watched.writes(line)]

    def write_back(self, writes: Sequence[Write]) -> list[Any]:
        """Make the same changes to the originals, and return those."""
        changed = {id(write.holder): write.holder for write in writes}
        for copy in changed.values():
            holders.assign(self.originals[id(copy)], holders.contents(copy))
        return [self.originals[number] for number in changed]
