"""Following the axes of attention's operands through views, casts, and the reshapes that group its heads.

An axis is labelled with the softmax's axis that it runs along, or with a part of one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tracedispatch._jax import params as read
from tracedispatch.dispatch.axes import Factors
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.rules import factors_of
from tracedispatch.rewrite.constants import Evaluator
from tracedispatch.rewrite.views import is_cast, is_real_float, view_axes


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


def carried(f: Factors, source: int, labels: Labels, target: int, others: Label = None) -> Labels:
    """The labels of a node's array `target`, from those of `source`. Its other axes get `others`."""
    known = {factors: label for factors, label in zip(f.arrays[source], labels) if factors}
    return tuple(known.get(factors, others) for factors in f.arrays[target])


def _through_view(node: Node, source: int, labels: Labels, target: int) -> Labels | None:
    """As `carried`, for a cast, a view that repeats nothing, or a reshape that splits one axis in two."""
    is_reshape = node.kind == "reshape" and not read.reshape_transposes(node.params)
    if not (is_reshape or is_cast(node) or view_axes(node) is not None):
        return None
    if node.inputs[0].aval.size != node.outputs[0].aval.size or (f := factors_of(node)) is None:
        return None
    known: dict[int | None, Label] = {}
    is_split = False
    for label, factors in zip(labels, f.arrays[source]):
        if len(factors) == 1:
            known[factors[0]] = label
        elif len(factors) == 2 and isinstance(label, int) and not is_split:
            sizes, is_split = (f.sizes[factors[0]], f.sizes[factors[1]]), True
            known |= {factor: Part(label, sizes, place) for place, factor in enumerate(factors)}
    wanted = {axis: f.factor_of(target, axis) for axis, size in enumerate(f.shapes[target]) if size != 1}
    if not all(factor in known for factor in wanted.values()):
        return None
    return tuple(known[wanted[axis]] if axis in wanted else None for axis in f.others(target))


def labels_before(node: Node, labels: Labels) -> Labels | None:
    """The labels of the operand of a node that only casts or rearranges, from those of its result."""
    return _through_view(node, 1, labels, 0)


def labels_after(node: Node, labels: Labels) -> Labels | None:
    return _through_view(node, 0, labels, 1)


def splits_among(*labels: Labels) -> Splits | None:
    """The two parts of each axis that is split in any of `labels`. None if one is split in two ways."""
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
    """An operand, then each earlier value that it is a view, a widening cast from `dtype` or a multiple of.

    Multiples count only with `scales`. The search stops at a value that has another use.
    """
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
            if all(isinstance(label, Part) for label in lost):  # keys that are repeated for a group of heads
                labels = tuple(map(dict(zip(axes, at.labels)).get, range(atom.aval.ndim)))
        elif node.kind != "copy":
            labels = labels_before(node, at.labels)
        if labels is None:
            return
        at, nodes = Operand(atom, labels), (*nodes, node)


def as_stored(
    operands: Sequence[Operand], key_axis: int, users: Users, constants: Evaluator
) -> tuple[list[Operand], list[Node], float]:
    """Query, key and value from before they were scaled, widened, transposed or repeated.

    Also returns the nodes that did so, and the scale that they leave for the logits.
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
