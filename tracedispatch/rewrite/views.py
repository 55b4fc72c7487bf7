"""Seeing through the nodes that only rearrange or repeat a value."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from tracedispatch._jax import core
from tracedispatch._jax import params as read
from tracedispatch._jax.core import Aval
from tracedispatch._jax.symbols import Size
from tracedispatch.graph.nodes import Atom, Const, Node
from tracedispatch.graph.rules import factors_of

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
    """How a value lies along itself: (0, None, 2) for the shape [4, 1, 8]."""
    return tuple(None if size == 1 else axis for axis, size in enumerate(atom.aval.shape))


def view_axes(node: Node | None) -> Axes | None:
    """For each axis of a node's result, the operand's axis that it runs along.

    None if the node does more than move, add, drop or repeat whole axes, as a reshape that merges two does.
    """
    if node is None or node.kind not in _MAY_BE_VIEWS or len(node.inputs) != 1:
        return None
    if node.inputs[0].aval.dtype != node.outputs[0].aval.dtype or read.reshape_transposes(node.params):
        return None
    if (node.kind == "convert_element_type" and not is_cast(node)) or (f := factors_of(node)) is None:
        return None
    axes: list[int | None] = [None] * len(f.shapes[1])
    for source, size in enumerate(f.shapes[0]):
        if size != 1:
            axis = f.axis_of(1, factor := f.factor_of(0, source))
            if axis is None or f.factor_of(1, axis) != factor:
                return None
            axes[axis] = source
    return tuple(axes)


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
    """Transpose `array`, whose axes have `labels`, into `order`. A label that it lacks gets size 1."""
    places = [labels.index(label) if label is not None and label in labels else None for label in order]
    # XLA cancels two transpositions only if no reshape is between them. So the array's own axes of size 1
    # serve for the labels that it lacks, more are added first, and those that are left are dropped last.
    array = array.reshape(array.shape + (1,) * (len(order) - array.ndim))
    spare = (axis for axis in range(array.ndim) if axis not in places and array.shape[axis] == 1)
    axes = [next(spare) if place is None else place for place in places]
    moved = array.transpose(axes + [axis for axis in range(array.ndim) if axis not in axes])
    return moved.reshape(moved.shape[: len(order)])


def is_real_float(aval: Aval) -> bool:
    return core.is_inexact(aval) and aval.dtype.kind != "c" and aval.dtype.itemsize > 1


def is_plain_float(aval: Aval) -> bool:
    """Whether this is a real floating array of known size that has no explicit sharding."""
    sized = is_real_float(aval) and all(isinstance(size, int) and size > 0 for size in aval.shape)
    return sized and not core.is_partitioned(aval)


def is_recognisable(aval: Aval) -> bool:
    """Whether this is a real floating array whose sizes are known by the time that kernels are chosen.

    It must have no explicit sharding, which a composite's decomposition could not follow.
    """
    sized = is_real_float(aval) and all(type(n) is Size or (isinstance(n, int) and n > 0) for n in aval.shape)
    return sized and not any(aval.sharding.spec)


def unrepeated(atom: Atom) -> Atom:
    """`atom` from before it was repeated along axes of size 1, which pointwise operators do by themselves."""
    node = atom.producer
    is_repeat = node and node.kind == "broadcast_in_dim" and node.inputs[0].aval.ndim == atom.aval.ndim
    is_in_order = node and is_repeat and read.broadcast_axes(node.params) == tuple(range(atom.aval.ndim))
    return unrepeated(node.inputs[0]) if node and is_in_order else atom
