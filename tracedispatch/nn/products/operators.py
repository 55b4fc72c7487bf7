"""The traits of JAX's matmuls, and the operator that offers a dense layer's weight gradient to kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jax import lax

from tracedispatch._jax import core
from tracedispatch._jax import params as read
from tracedispatch._jax.core import Aval
from tracedispatch.dispatch.axes import SUM, Factors, Flow, zero
from tracedispatch.dispatch.costs import times_four_if_complex
from tracedispatch.dispatch.operator import Params
from tracedispatch.dispatch.traits import axis_rule, declare
from tracedispatch.nn.prim import standing_for


def _tie_matmul(f: Factors, axes: read.Matmul, first: int, groups: Sequence[int], flow: Flow | None) -> None:
    """From its axis `first` on, the result has the batch axes, the left operand's, then the right one's."""
    (left, right), (left_batch, right_batch) = axes
    kept = [[(0, a), (1, b)] for a, b in zip(left_batch, right_batch)]
    kept += ([(0, axis)] for axis in f.others(0, left, left_batch))
    kept += ([(1, axis)] for axis in f.others(1, right, right_batch, groups))
    for axis, sources in enumerate(kept, first):
        f.tie(*sources, (-1, axis), flow=flow)
    for a, b in zip(left, right):
        f.tie((0, a), (1, b))


@axis_rule("dot_general")
def _matmul_axes(f: Factors, params: Params) -> None:
    f.reduction, f.identity = SUM, zero
    _tie_matmul(f, read.matmul(params), 0, (), None)


@axis_rule("ragged_dot_general")
def _ragged_axes(f: Factors, params: Params) -> None:
    """A row's index decides which group it is in."""
    axes, groups, sums_ragged = read.ragged_matmul(params)
    _tie_matmul(f, axes, int(sums_ragged), groups, Flow.INDEXED)


def _sums_little(args: Sequence[Any], params: Params) -> bool:
    """Whether a matmul sums at most 3 terms, as when positions or 3-D points are multiplied by frequencies.

    Low precision would make it no faster, and would spoil the angles.
    """
    left, right = map(core.typeof, args)
    count, (contracting, batch) = read.summed_terms(params, left.shape), read.matmul(params)
    sides = (
        math.prod(size for axis, size in enumerate(each.shape) if axis not in (*summed, *shared))
        for each, summed, shared in zip((left, right), contracting, batch)
    )
    return count == 1 or (count in (2, 3) and any(not isinstance(n, int) or n >= 4 * count for n in sides))


def _ragged_flops(ins: Sequence[Aval], outs: Sequence[Aval], params: Params) -> int:
    """Each row is multiplied by the matrix of one group only."""
    (contracting, batch), groups, _ = read.ragged_matmul(params)
    shared = (*contracting[1], *batch[1], *groups)
    return 2 * math.prod([ins[0].size, *(n for axis, n in enumerate(ins[1].shape) if axis not in shared)])


def _sums_over_rows(params: Params) -> bool:
    (left, right), batch = read.matmul(params)
    return not batch[0] and len(left) > 0 and left == right == tuple(range(len(left)))


PRODUCT_OVER_ROWS = standing_for(
    lax.dot_general_p,
    "product_over_rows(Tensor left, Tensor right)",
    "dimension_numbers precision preferred_element_type",
    _sums_over_rows,
    out_sharding=None,
)

_flops = times_four_if_complex(
    lambda ins, outs, params: 2 * outs[0].size * read.summed_terms(params, ins[0].shape)
)
declare("lax::dot_general", PRODUCT_OVER_ROWS.name, "prim::matmul", matmul=True, flops=_flops)
declare("lax::dot_general", autocast="low", keeps_precision=_sums_little)
declare("lax::ragged_dot_general", autocast="low", flops=times_four_if_complex(_ragged_flops))
