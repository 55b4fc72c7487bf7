"""For each operator, which part of its operands a chunk of its result is made from."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tracedispatch._jax import core
from tracedispatch._jax import params as read
from tracedispatch.dispatch.kinds import ELEMENTWISE
from tracedispatch.dispatch.traits import traits_of
from tracedispatch.graph.nodes import Atom, Node


class Cut(NamedTuple):
    """How a loop's index runs along an axis, whose size is `outer * (stop - start) * inner`.

    A reshape that merges axes gives the factors, and a slice or a pad moves the ends.
    """

    axis: int
    start: int
    stop: int
    outer: int = 1
    inner: int = 1

    @staticmethod
    def along(atom: Atom, axis: int) -> Cut:
        return Cut(axis, 0, atom.aval.shape[axis])

    def shape(self, whole: Sequence[int], size: int) -> tuple[int, ...]:
        """Of a chunk of `size` indices."""
        return (*whole[: self.axis], self.outer * size * self.inner, *whole[self.axis + 1 :])

    def fits(self, atom: Atom) -> bool:
        shape, length = atom.aval.shape, self.stop - self.start
        return length > 1 and self.axis < len(shape) and shape == self.shape(shape, length)


Cuts = tuple[Cut | None, ...]
"""One for each operand. One with None is needed whole."""
Axes = Sequence[int | None]
_rules: dict[str, Callable[[Node, int], Axes | None]] = {}

REDUCTIONS = frozenset({"reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or"})


def _rule(*kinds: str) -> Callable[[Callable[[Node, int], Axes | None]], Callable[[Node, int], Axes | None]]:
    """Decorator for a function from an axis of a call's results to that of each operand."""

    def register(rule: Callable[[Node, int], Axes | None]) -> Callable[[Node, int], Axes | None]:
        _rules.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def _others(rank: int, *taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in each for each in taken)]


@_rule(*ELEMENTWISE, "slice", "pad")
def _same_axis(node: Node, axis: int) -> Axes:
    return [axis if x.aval.ndim and x.aval.shape[axis] != 1 else None for x in node.inputs]


@_rule("iota")
def _iota(node: Node, axis: int) -> Axes:
    return ()


@_rule("broadcast_in_dim")
def _broadcast(node: Node, axis: int) -> Axes:
    placed = zip(read.broadcast_axes(node.params), node.inputs[0].aval.shape)
    return [next((index for index, (to, size) in enumerate(placed) if to == axis and size != 1), None)]


@_rule("transpose")
def _transpose(node: Node, axis: int) -> Axes:
    return [read.permutation(node.params)[axis]]


@_rule(*REDUCTIONS, "reduce_prod", "argmax", "argmin", "squeeze")
def _fewer_axes(node: Node, axis: int) -> Axes:
    return [_others(node.inputs[0].aval.ndim, read.axes_worked_on(node.params))[axis]]


@_rule(
    "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "sort", "top_k", "rev", "concatenate", "split"
)
def _across_lanes(node: Node, axis: int) -> Axes | None:
    worked_on = [each % node.inputs[0].aval.ndim for each in read.axes_worked_on(node.params)]
    return None if axis in worked_on else [axis] * len(node.inputs)


@_rule("dot_general")
def _matmul(node: Node, axis: int) -> Axes:
    contracting, batch = read.matmul(node.params)
    left, right = (_others(x.aval.ndim, *axes) for x, *axes in zip(node.inputs, contracting, batch))
    pairs: list[Axes] = [*zip(*batch), *((each, None) for each in left), *((None, each) for each in right)]
    return pairs[axis]


@_rule("conv_general_dilated")
def _convolution(node: Node, axis: int) -> Axes | None:
    call = read.convolution(node.params)
    images, _, results = call.dimension_numbers
    return (images[0], None) if axis == results[0] and call.batch_group_count == 1 else None


@_rule("gather")
def _gather(node: Node, axis: int) -> Axes | None:
    numbers = read.gather(node.params).dimension_numbers
    if axis in numbers.offset_dims:
        return None
    index = _others(node.outputs[0].aval.ndim, numbers.offset_dims).index(axis)
    return dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims)).get(index), index


@_rule("scatter-add")
def _scatter(node: Node, axis: int) -> Axes | None:
    numbers = read.scatter(node.params).dimension_numbers
    if index_position(node, axis) is not None:
        return axis, None, None
    index = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims)).get(axis)
    if index is None:
        return None
    return axis, index, _others(node.inputs[2].aval.ndim, numbers.update_window_dims)[index]


def index_position(node: Node, axis: int) -> int | None:
    """Which entry of the indices of a gather or a scatter of single elements is for this axis."""
    if node.kind == "gather":
        numbers = read.gather(node.params).dimension_numbers
        windows, indexed = numbers.offset_dims, numbers.start_index_map
    else:
        numbers = read.scatter(node.params).dimension_numbers
        windows, indexed = numbers.update_window_dims, numbers.scatter_dims_to_operand_dims
    is_plain = not windows and core.is_inexact(node.inputs[0].aval) and node.inputs[1].aval.dtype.kind == "i"
    return indexed.index(axis) if is_plain and axis in indexed else None


def _by_rows(node: Node, axis: int) -> Axes | None:
    traits = traits_of(node.op.name)
    if traits.pointwise:
        return (
            _same_axis(node, axis)
            if len({x.aval.shape for x in (*node.inputs, *node.outputs)}) == 1
            else None
        )
    if traits.row_axes is None or axis >= node.outputs[0].aval.ndim - traits.row_axes:
        return None
    size = node.outputs[0].aval.shape[axis]
    ranks = {x.aval.ndim for x in (*node.inputs, *node.outputs)}
    if (traits.row_axes > 1 and len(ranks) > 1) or any(x.aval.shape[axis] != size for x in node.outputs):
        return None  # it broadcasts from the right, or sums over this axis
    return _same_axis(node, axis)


def has_rule(node: Node) -> bool:
    traits = traits_of(node.op.name)
    return node.kind in _rules or node.kind == "reshape" or traits.pointwise or traits.row_axes is not None


def _reshaped(cut: Cut, old: Sequence[int], new: Sequence[int]) -> Cut | None:
    before, after = math.prod(old[: cut.axis]) * cut.outer, cut.inner * math.prod(old[cut.axis + 1 :])
    for axis in range(len(new)):
        (outer, left), (inner, right) = (
            divmod(before, math.prod(new[:axis])),
            divmod(after, math.prod(new[axis + 1 :])),
        )
        if not left and not right:
            return cut._replace(axis=axis, outer=outer, inner=inner)
    return None


def _margins(node: Node, axis: int) -> tuple[int, int] | None:
    """How far a slice's or a pad's operand reaches beyond its result, before it and after."""
    if node.kind == "pad":
        low, high, between = read.pad_widths(node.params)[axis]
        return None if between or min(low, high) < 0 else (-int(low), -int(high))
    span = read.spans(node.params)[axis]
    return (int(span.start), int(node.inputs[0].aval.shape[axis] - span.stop)) if span.step == 1 else None


def _is_plain(node: Node) -> bool:
    avals = [x.aval for x in (*node.inputs, *node.outputs)]
    is_sized = lambda aval: all(isinstance(size, int) and size for size in aval.shape)
    plain = lambda x: (
        core.is_array_type(x) and is_sized(x) and not (any(x.sharding.spec) or core.is_key_type(x))
    )
    return not node.effectful and node.origin.is_plain and all(map(plain, avals))


def operand_cuts(node: Node, cut: Cut) -> Cuts | None:
    """None if the call's results cannot be made in such chunks."""
    if not _is_plain(node) or not all(map(cut.fits, node.outputs)):
        return None
    if node.kind == "reshape":
        before = _reshaped(cut, node.outputs[0].aval.shape, node.inputs[0].aval.shape)
        return (before,) if before and not read.reshape_transposes(node.params) else None
    if (axes := _rules.get(node.kind, _by_rows)(node, cut.axis)) is None:
        return None
    if node.kind in ("slice", "pad"):
        margins = _margins(node, cut.axis)
        if margins is None or (any(margins) and (cut.outer * cut.inner > 1 or axes[0] is None)):
            return None
        cut = cut._replace(start=cut.start - margins[0], stop=cut.stop + margins[1])
    return tuple(None if axis is None else cut._replace(axis=axis) for axis in axes)


def result_cut(node: Node, position: int, cut: Cut) -> Cut | None:
    """How the results are cut if one operand is cut so."""
    if not node.outputs or not _is_plain(node):
        return None
    guesses: Iterator[Cut | None] = (cut._replace(axis=axis) for axis in range(node.outputs[0].aval.ndim))
    if node.kind == "reshape":
        guesses = iter([_reshaped(cut, node.inputs[0].aval.shape, node.outputs[0].aval.shape)])
    elif node.kind in ("slice", "pad") and (margins := _margins(node, cut.axis)):
        guesses = iter([cut._replace(start=cut.start + margins[0], stop=cut.stop - margins[1])])
    fitting = (
        guess for guess in guesses if guess and (cuts := operand_cuts(node, guess)) and cuts[position] == cut
    )
    return next(fitting, None)


def summed_cuts(node: Node, position: int, cut: Cut) -> Cuts | None:
    """The operands' cuts, if each chunk gives a partial result of the full size, to be combined."""
    if not _is_plain(node):
        return None
    if node.kind in REDUCTIONS:
        return (cut,) if cut.axis in read.reduced_axes(node.params) else None
    if node.kind == "gather":
        return (cut, None) if position == 0 and index_position(node, cut.axis) is not None else None
    if node.kind == "dot_general" and node.outputs[0].aval.dtype != bool:
        pairs = (pair for pair in zip(*read.matmul(node.params).contracting) if pair[position] == cut.axis)
        return next((tuple(cut._replace(axis=axis) for axis in pair) for pair in pairs), None)
    return None
