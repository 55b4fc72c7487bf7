"""Seeing through the nodes that only rearrange or repeat a value."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from tracedispatch._jax import core
from tracedispatch._jax import params as read
from tracedispatch._jax.core import Aval
from tracedispatch._jax.symbols import Size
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
        return tuple(source[axis] for axis in read.permutation(node.params))
    if node.kind == "broadcast_in_dim":
        placed = dict(zip(read.broadcast_axes(node.params), own_axes(node.inputs[0])))
        return tuple(placed.get(axis) for axis in range(node.outputs[0].aval.ndim))
    if node.kind == "convert_element_type" and not is_cast(node):
        return None
    before, after = node.inputs[0].aval, node.outputs[0].aval
    if before.dtype != after.dtype or (node.kind == "reshape" and read.reshape_transposes(node.params)):
        return None
    if [size for size in before.shape if size != 1] != [size for size in after.shape if size != 1]:
        return None
    remaining = (axis for axis in own_axes(node.inputs[0]) if axis is not None)
    return tuple(None if size == 1 else next(remaining) for size in after.shape)


def is_cast(node: Node | None) -> bool:
    return (
        node is not None and node.kind == "convert_element_type" and read.cast_sharding(node.params) is None
    )


def sources(atom: Atom) -> Iterator[Atom]:
    """`atom`, then each earlier value that it is a view, a reshape or a cast of."""
    yield atom
    while (node := definition(atom)) is not None and (
        node.kind == "reshape" or is_cast(node) or view_axes(node) is not None
    ):
        yield (atom := node.inputs[0])


def source_of(atom: Atom) -> Atom:
    *_, last = sources(atom)
    return last


def arranged(array: Any, labels: Sequence[Hashable], order: Sequence[Hashable]) -> Any:
    """`array`, whose axes have `labels`, with them in `order`. Those that it lacks get size 1."""
    kept = [label is not None and label in labels for label in order]
    added = iter(range(array.ndim, array.ndim + len(order)))
    axes = [labels.index(label) if is_kept else next(added) for label, is_kept in zip(order, kept)]
    # Axes are added first and dropped last, since XLA cancels two transpositions only if nothing is between.
    array = array.reshape(array.shape + (1,) * kept.count(False))
    moved = array.transpose(axes + [axis for axis in range(array.ndim) if axis not in axes])
    return moved.reshape(moved.shape[: len(order)])


def is_real_float(aval: Aval) -> bool:
    return core.is_inexact(aval) and aval.dtype.kind != "c" and aval.dtype.itemsize > 1


def is_plain_float(aval: Aval) -> bool:
    """Whether this is a real floating array of known size that is not split up."""
    sized = is_real_float(aval) and all(isinstance(size, int) and size > 0 for size in aval.shape)
    return sized and not core.is_partitioned(aval)


def is_recognisable(aval: Aval) -> bool:
    """As `is_plain_float`, but a size may be one of our own symbols, known before kernels are chosen."""
    sized = is_real_float(aval) and all(type(n) is Size or (isinstance(n, int) and n > 0) for n in aval.shape)
    return sized and not core.is_partitioned(aval)


def unrepeated(atom: Atom) -> Atom:
    """`atom` from before it was repeated along axes of size 1, which pointwise operators do by themselves."""
    node = atom.producer
    is_repeat = node and node.kind == "broadcast_in_dim" and node.inputs[0].aval.ndim == atom.aval.ndim
    is_in_order = node and is_repeat and read.broadcast_axes(node.params) == tuple(range(atom.aval.ndim))
    return unrepeated(node.inputs[0]) if node and is_in_order else atom
