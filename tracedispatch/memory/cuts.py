"""Which part of its operands a chunk of a node's results is made from, by the operator's axis rule."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tracedispatch._jax import core
from tracedispatch._jax import params as read
from tracedispatch.dispatch.axes import SUM, Factors, Flow
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.rules import factors_of


class Cut(NamedTuple):
    """How a loop's index runs along an axis, whose size is `outer * (stop - start) * inner`.

    A loop over the middle axis of [2, 8, 3] has `outer` 2 and `inner` 3 once that is reshaped to [48]. A loop
    over `x` has `start` 1 in `x[1:]`.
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
        """The shape of a chunk of `size` indices."""
        return (*whole[: self.axis], self.outer * size * self.inner, *whole[self.axis + 1 :])

    def fits(self, atom: Atom) -> bool:
        shape, length = atom.aval.shape, self.stop - self.start
        return length > 1 and self.axis < len(shape) and shape == self.shape(shape, length)


Cuts = tuple[Cut | None, ...]
"""One for each operand. An operand with None is needed whole."""


def operand_cuts(node: Node, cut: Cut) -> Cuts | None:
    """The chunks of its operands that give these chunks of a node's results. None if there are none."""
    if not all(map(cut.fits, node.outputs)) or (f := _factors(node)) is None:
        return None
    if node.kind == "reshape":
        before = _reshaped(cut, node.outputs[0].aval.shape, node.inputs[0].aval.shape)
        return (before,) if before and not read.reshape_transposes(node.params) else None
    factor, *others = (f.factor_of(at, cut.axis) for at in f.results)
    if factor is None or any(other != factor for other in others):
        return None
    if f.flows[factor] is Flow.SHIFTED and (margins := _margins(node, cut)):
        cut = cut._replace(start=cut.start - margins[0], stop=cut.stop + margins[1])
    elif f.flows[factor] is not Flow.PARALLEL and not _has_local_indices(node, cut.axis):
        return None
    return _cuts_along(f, factor, cut)


def result_cut(node: Node, position: int, cut: Cut) -> Cut | None:
    """How a node's results are cut if the operand at `position` is cut so."""
    if not node.outputs or (f := _factors(node)) is None:
        return None
    if node.kind == "reshape":
        made = _reshaped(cut, node.inputs[0].aval.shape, node.outputs[0].aval.shape)
    elif (axis := f.axis_of(-1, f.factor_of(position, cut.axis))) is None:
        return None
    else:
        before, after = _margins(node, cut) or (0, 0)
        made = cut._replace(axis=axis, start=cut.start + before, stop=cut.stop - after)
    cuts = made and operand_cuts(node, made)
    return made if cuts and cuts[position] == cut else None


def reduced_cuts(node: Node, position: int, cut: Cut) -> Cuts | None:
    """The operands' cuts, if each chunk gives a partial result of the full size, to be combined."""
    if (f := _factors(node)) is None or (factor := f.factor_of(position, cut.axis)) is None:
        return None
    if any(f.axis_of(at, factor) is not None for at in f.results):
        return None
    if f.flows[factor] is Flow.REDUCED:
        adds_booleans = f.reduction is SUM and any(var.aval.dtype == bool for var in node.outputs)
        can_combine = f.reduction is not None and not adds_booleans
    else:
        can_combine = node.kind == "gather" and index_position(node, cut.axis) is not None
    return _cuts_along(f, factor, cut) if can_combine else None


def index_position(node: Node, axis: int) -> int | None:
    """Which column of its indices is for this axis, in a gather or a scatter of single floats."""
    if node.kind == "gather":
        numbers = read.gather(node.params).dimension_numbers
        windows, indexed = numbers.offset_dims, numbers.start_index_map
    else:
        numbers = read.scatter(node.params).dimension_numbers
        windows, indexed = numbers.update_window_dims, numbers.scatter_dims_to_operand_dims
    is_plain = not windows and core.is_inexact(node.inputs[0].aval) and node.inputs[1].aval.dtype.kind == "i"
    return indexed.index(axis) if is_plain and axis in indexed else None


def _has_local_indices(node: Node, axis: int) -> bool:
    """Whether the loop can translate this node's indices into those of a chunk of its result."""
    return node.kind == "iota" or (node.kind == "scatter-add" and index_position(node, axis) is not None)


def _cuts_along(f: Factors, factor: int, cut: Cut) -> Cuts:
    axes = (f.axis_of(at, factor) for at in f.operands)
    return tuple(None if axis is None else cut._replace(axis=axis) for axis in axes)


def _factors(node: Node) -> Factors | None:
    """None also for a node with effects, keys, explicit shardings or sizes that are 0 or symbolic."""
    avals = [x.aval for x in (*node.inputs, *node.outputs)]
    is_sized = lambda aval: all(isinstance(size, int) and size for size in aval.shape)
    plain = lambda x: (
        core.is_array_type(x) and is_sized(x) and not (any(x.sharding.spec) or core.is_key_type(x))
    )
    return (
        factors_of(node) if not node.effectful and node.origin.is_plain and all(map(plain, avals)) else None
    )


def _reshaped(cut: Cut, old: Sequence[int], new: Sequence[int]) -> Cut | None:
    """The same chunks after a reshape, if they still lie within one axis."""
    before, after = math.prod(old[: cut.axis]) * cut.outer, cut.inner * math.prod(old[cut.axis + 1 :])
    for axis in range(len(new)):
        outer, left = divmod(before, math.prod(new[:axis]))
        inner, right = divmod(after, math.prod(new[axis + 1 :]))
        if not left and not right:
            return cut._replace(axis=axis, outer=outer, inner=inner)
    return None


def _margins(node: Node, cut: Cut) -> tuple[int, int] | None:
    """How far the operand of a slice or a pad reaches beyond its result, before it and after."""
    if cut.outer * cut.inner > 1:
        return None
    if node.kind == "pad":
        low, high, between = read.pad_widths(node.params)[cut.axis]
        return None if between or min(low, high) < 0 else (-int(low), -int(high))
    if node.kind == "slice" and (span := read.spans(node.params)[cut.axis]).step == 1:
        return int(span.start), int(node.inputs[0].aval.shape[cut.axis] - span.stop)
    return None
