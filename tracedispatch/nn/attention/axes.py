"""Following the axes of attention's operands through views, casts, and the reshapes that group its heads.

An axis is labelled with the softmax's axis that it runs along, or with a part of one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tracedispatch._jax import params as read
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.rewrite.constants import Evaluator
from tracedispatch.rewrite.views import is_cast, is_real_float, own_axes, view_axes


class Part(NamedTuple):
    """One of the two axes into which a reshape splits another."""

    whole: int
    sizes: tuple[int, int]
    place: int


Label = int | str | Part | None
Labels = tuple[Label, ...]
Splits = Mapping[Label, tuple[Part, Part]]
Users = Mapping[Atom, list[Node | None]]

_LEAST_FACTOR = 2**-10  # a smaller one may be there to keep the product from overflowing


class Operand(NamedTuple):
    atom: Atom
    labels: Labels


def _step_axes(node: Node) -> Any:
    """For a cast, or a view that repeats nothing, how its result lies along its operand."""
    axes = own_axes(node.outputs[0]) if is_cast(node) else view_axes(node)
    return axes if axes is not None and node.inputs[0].aval.size == node.outputs[0].aval.size else None


def _split_by(node: Node, labels: Labels, coarse: Atom, fine: Atom) -> Labels | None:
    """The labels of `fine`, if the node is a reshape between the two that splits one axis of `coarse`."""
    if node.kind != "reshape" or read.reshape_transposes(node.params):
        return None
    long = [(label, size) for label, size in zip(labels, coarse.aval.shape) if size != 1]
    sizes = [size for size in fine.aval.shape if size != 1]
    for at, (label, _) in enumerate(long if len(sizes) == len(long) + 1 else ()):
        merged = [*sizes[:at], sizes[at] * sizes[at + 1], *sizes[at + 2 :]]
        if isinstance(label, int) and merged == [size for _, size in long]:
            parts = tuple(Part(label, (sizes[at], sizes[at + 1]), place) for place in (0, 1))
            remaining = iter(split_labels([label for label, _ in long], {label: (parts[0], parts[1])}))
            return tuple(None if size == 1 else next(remaining) for size in fine.aval.shape)
    return None


def _lifted(axes: Sequence[int | None], labels: Labels, rank: int) -> Labels:
    source = dict(zip(axes, labels))
    return tuple(source.get(axis) for axis in range(rank))


def labels_before(node: Node, labels: Labels) -> Labels | None:
    """Those of the operand of a node that only casts or rearranges, from its result's."""
    if (axes := _step_axes(node)) is None:
        return _split_by(node, labels, node.outputs[0], node.inputs[0]) if node.inputs else None
    return _lifted(axes, labels, node.inputs[0].aval.ndim)


def labels_after(node: Node, labels: Labels) -> Labels | None:
    if (axes := _step_axes(node)) is None:
        return _split_by(node, labels, node.inputs[0], node.outputs[0])
    return tuple(None if axis is None else labels[axis] for axis in axes)


def splits_among(*labels: Labels) -> Splits | None:
    """None if an axis is split in two ways."""
    parts = {label._replace(place=0) for each in labels for label in each if isinstance(label, Part)}
    splits: Splits = {part.whole: (part, part._replace(place=1)) for part in parts}
    return splits if len(splits) == len(parts) else None


def split_labels(labels: Sequence[Label], splits: Splits) -> Labels:
    return tuple(part for label in labels for part in splits.get(label, (label,)))


def _split_sizes(shape: Sequence[int], labels: Labels, splits: Splits) -> list[int]:
    parts = lambda label, size: (
        [size] if label not in splits else splits[label][0].sizes if size != 1 else (1, 1)
    )
    return [each for label, size in zip(labels, shape) for each in parts(label, size)]


def split_shape(shape: Sequence[int], labels: Labels, splits: Splits) -> dict[Label, int]:
    return dict(zip(split_labels(labels, splits), _split_sizes(shape, labels, splits)))


def split_array(array: Any, labels: Labels, splits: Splits) -> tuple[Any, Labels]:
    return array.reshape(_split_sizes(array.shape, labels, splits)), split_labels(labels, splits)


class _Earlier(NamedTuple):
    """What an operand is made from, by `nodes`, which multiply it by `factor`."""

    operand: Operand
    nodes: tuple[Node, ...] = ()
    factor: float = 1.0


def _sources(at: Operand, dtype: Any, scales: bool, users: Users, constants: Evaluator) -> Iterator[_Earlier]:
    """Each earlier form of an operand that has no other use. It is cast only from `dtype`."""
    nodes: tuple[Node, ...] = ()
    factor = 1.0
    while True:
        yield _Earlier(at, nodes, factor)
        if (node := at.atom.producer) is None or len(users[at.atom]) != 1 or not node.origin.is_plain:
            return
        labels: Labels | None = None
        atom = node.inputs[0] if node.inputs else at.atom
        if node.kind in ("mul", "div") and scales and read.out_dtype(node.params) is None:
            for atom, other in (node.inputs, node.inputs[::-1])[: 2 if node.kind == "mul" else 1]:
                number = float(constants.scalar(other) or 0)
                number = 1 / number if number and node.kind == "div" else number
                if atom.aval == at.atom.aval and _LEAST_FACTOR <= factor * number <= 1:
                    labels, factor = at.labels, factor * number
                    break
        elif is_cast(node):
            is_exact = atom.aval.dtype == dtype and dtype.itemsize < at.atom.aval.dtype.itemsize
            labels = at.labels if is_exact and is_real_float(atom.aval) else None
        elif node.kind == "broadcast_in_dim" and (axes := view_axes(node)) is not None:
            lost = [label for label, axis in zip(at.labels, axes) if axis is None and label is not None]
            labels = (
                _lifted(axes, at.labels, atom.aval.ndim) if all(isinstance(n, Part) for n in lost) else None
            )
        elif node.kind != "copy":
            labels = labels_before(node, at.labels)
        if labels is None:
            return
        at, nodes = Operand(atom, labels), (*nodes, node)


def as_stored(
    operands: Sequence[Operand], key_axis: int, users: Users, constants: Evaluator
) -> tuple[list[Operand], list[Node], float]:
    """Query, key and value from before they were scaled, widened, transposed or repeated.

    With them come the nodes that did so, and the factor for the logits.
    """
    dtype, known = operands[2].atom.aval.dtype, {label for each in operands for label in each.labels}
    parts = lambda found: {label for label in found.operand.labels if isinstance(label, Part)} - known
    ways = [[*_sources(each, dtype, i < 2, users, constants)] for i, each in enumerate(operands)]
    chosen = [next(found for found in reversed(each) if not parts(found)) for each in ways]
    repeated = ways[1][-1], ways[2][-1]
    if len(new := parts(repeated[0])) == 1 and new == parts(repeated[1]) and new.pop().whole != key_axis:
        chosen[1:] = repeated
    nodes = [node for found in chosen for node in found.nodes]
    return [found.operand for found in chosen], nodes, chosen[0].factor * chosen[1].factor
