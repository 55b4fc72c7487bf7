"""Seeing through the nodes that only rearrange or repeat a value."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from tracedispatch.graph.nodes import Atom, Const, Node

Axes = tuple[int | None, ...]
"""For each axis of a value, the axis of another that it runs along; None where it is 1 long or repeats."""

_MAY_BE_VIEWS = frozenset(
    {"transpose", "broadcast_in_dim", "reshape", "squeeze", "copy", "convert_element_type", "pvary"}
)


def definition(atom: Atom) -> Node | None:
    """The call that makes `atom`, or for a constant the one that made it, if that is known."""
    while isinstance(atom, Const) and atom.recipe is not None:
        atom = atom.recipe
    return atom.producer


def own_axes(atom: Atom) -> Axes:
    return tuple(None if size == 1 else axis for axis, size in enumerate(atom.aval.shape))


def view_axes(node: Node | None) -> Axes | None:
    """How a node's result lies along its operand, or None if the node does more than rearrange."""
    if node is None or node.kind not in _MAY_BE_VIEWS or len(node.inputs) != 1:
        return None
    if node.kind == "transpose":
        source = own_axes(node.inputs[0])
        return tuple(source[axis] for axis in node.params["permutation"])
    if node.kind == "broadcast_in_dim":
        placed = dict(zip(node.params["broadcast_dimensions"], own_axes(node.inputs[0])))
        return tuple(placed.get(axis) for axis in range(node.outputs[0].aval.ndim))
    if node.kind == "convert_element_type" and not is_cast(node):
        return None
    before, after = node.inputs[0].aval, node.outputs[0].aval
    if before.dtype != after.dtype or (node.kind == "reshape" and node.params["dimensions"] is not None):
        return None
    if [size for size in before.shape if size != 1] != [size for size in after.shape if size != 1]:
        return None
    remaining = (axis for axis in own_axes(node.inputs[0]) if axis is not None)
    return tuple(None if size == 1 else next(remaining) for size in after.shape)


def is_cast(node: Node | None) -> bool:
    return node is not None and node.kind == "convert_element_type" and node.params["sharding"] is None


def sources(atom: Atom, *, casts: bool = False) -> Iterator[tuple[Atom, Axes]]:
    """`atom`, then each earlier value that it is a view of, with how it lies along that value."""
    axes = own_axes(atom)
    while True:
        yield atom, axes
        node = definition(atom)
        step = own_axes(atom) if casts and is_cast(node) else view_axes(node)
        if node is None or step is None:
            return
        atom, axes = node.inputs[0], tuple(None if axis is None else step[axis] for axis in axes)


def arranged(array: Any, labels: Sequence[Hashable], order: Sequence[Hashable]) -> Any:
    """`array`, whose axes have `labels`, with them in `order`. Those that it lacks get size 1."""
    axes = [labels.index(label) for label in order if label is not None and label in labels]
    shape = [
        array.shape[labels.index(label)] if label is not None and label in labels else 1 for label in order
    ]
    return array.transpose(axes + [axis for axis in range(array.ndim) if axis not in axes]).reshape(shape)
