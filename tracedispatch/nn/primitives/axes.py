"""The axis rules of the primitives that have no home of their own in `nn`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tracedispatch._jax import params as read
from tracedispatch._jax.params import Params
from tracedispatch._jax.sizes import has_symbols, reshape_groups
from tracedispatch.dispatch.axes import Factors, Flow, aligned, batched, elementwise
from tracedispatch.dispatch.kinds import ELEMENTWISE
from tracedispatch.dispatch.traits import axis_rule

axis_rule(*ELEMENTWISE, "mulhi population_count clz polygamma zeta polynomial stage")(elementwise)
axis_rule("threefry2x32 random_seed random_fold_in random_clone")(elementwise)
axis_rule("layout_constraint sharding_constraint")(elementwise)
axis_rule("slice concatenate split tile")(lambda f, params: aligned(f))
axis_rule("rev")(lambda f, params: aligned(f, shifted=read.reversed_axes(params)))
# LAPACK must be given no NaN.
axis_rule("cholesky lu qr eigh eig svd schur geqrf householder_product triangular_solve")(batched(2, 0))
axis_rule("lu_pivots_to_permutation")(batched(1, 0))
axis_rule("fft")(lambda f, params: batched(len(read.fft_lengths(params)), 0)(f, params))


@axis_rule("igamma igammac igamma_grad_a regularized_incomplete_beta")
def iterated(f: Factors, params: Params) -> None:
    """These loop until every element has converged."""
    elementwise(f, params)
    f.filler = 1


@axis_rule("bitcast_convert_type random_wrap random_unwrap")
def reinterpret(f: Factors, params: Params) -> None:
    """The side with the smaller elements has more axes at its end."""
    f.tie_by_name([range(min(map(len, f.shapes)))] * 2)


@axis_rule("pad")
def pad(f: Factors, params: Params) -> None:
    widths = read.pad_widths(params)
    aligned(f, shifted=[axis for axis, each in enumerate(widths) if tuple(each) != (0, 0, 0)])


@axis_rule("transpose")
def transpose(f: Factors, params: Params) -> None:
    for axis, source in enumerate(read.permutation(params)):
        f.tie((0, source), (1, axis))


@axis_rule("broadcast_in_dim")
def broadcast(f: Factors, params: Params) -> None:
    sources = {axis: source for source, axis in enumerate(read.broadcast_axes(params))}
    for axis, size in enumerate(f.shapes[-1]):
        if axis in sources and f.shapes[0][sources[axis]] == size:
            f.tie((0, sources[axis]), (-1, axis))
        else:
            f.tie((-1, axis))


@axis_rule("reshape", "squeeze")
def reshape(f: Factors, params: Params) -> None:
    """[6, 4] to [2, 3, 4] has the factors 2, 3 and 4. [6, 4] to [4, 6] has only the leading 2."""
    f.must_divide = True
    order = read.reshape_order(params) or range(len(f.shapes[0]))
    for axes, after in reshape_groups([f.shapes[0][axis] for axis in order], f.shapes[-1]):
        before = [order[axis] for axis in axes]
        if len(before) == 1:
            for axis in after:
                f.tie((0, before[0]), (-1, axis), size=f.shapes[-1][axis])
        elif len(after) == 1:
            for axis in before:
                f.tie((0, axis), (-1, after[0]), size=f.shapes[0][axis])
        elif not has_symbols(f.shapes) and all(f.shapes[0]):
            _tie_common_divisors(f, before, after)


def _tie_common_divisors(f: Factors, before: Sequence[int], after: Sequence[int]) -> None:
    old, new = [[axis, f.shapes[0][axis]] for axis in before], [[axis, f.shapes[-1][axis]] for axis in after]
    while old and (common := math.gcd(old[0][1], new[0][1])) > 1:
        f.tie((0, old[0][0]), (-1, new[0][0]), size=common)
        for side in (old, new):
            side[0][1] //= common
            if side[0][1] == 1:
                del side[0]


@axis_rule("stack", "unstack")
def stack(f: Factors, params: Params) -> None:
    stacked = max(f.every, key=lambda array: len(f.shapes[array]))
    for axis, source in enumerate(f.others(stacked, read.axes_worked_on(params))):
        f.tie((stacked, source), *((array, axis) for array in f.every if array != stacked))


@axis_rule("iota empty empty2 iota_2x32_shape random_bits random_split")
def generate(f: Factors, params: Params) -> None:
    for array in f.results:
        for axis in f.others(array):
            f.tie((array, axis), flow=Flow.INDEXED)


@axis_rule("dynamic_slice")
def dynamic_slice(f: Factors, params: Params) -> None:
    aligned(f, whole=[axis for axis in f.others(0) if f.shapes[0][axis] != f.shapes[-1][axis]])


@axis_rule("dynamic_update_slice")
def dynamic_update_slice(f: Factors, params: Params) -> None:
    for axis, (size, updated) in enumerate(zip(*f.shapes[:2])):
        if size == updated:
            f.tie((0, axis), (1, axis), (-1, axis))
        else:
            f.tie((0, axis), (-1, axis), flow=Flow.INDEXED)


@axis_rule("gather")
def gather(f: Factors, params: Params) -> None:
    numbers = read.gather(params).dimension_numbers
    batch = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims))
    _lookup(f, [0], numbers.offset_dims, numbers.collapsed_slice_dims, batch)


@axis_rule("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
def scatter(f: Factors, params: Params) -> None:
    numbers = read.scatter(params).dimension_numbers
    batch = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims))
    _lookup(f, [0, 3], numbers.update_window_dims, numbers.inserted_window_dims, batch)


def _lookup(f: Factors, tables: Sequence[int], window: Any, dropped: Any, batch: dict[int, int]) -> None:
    """Array 1 has the indices into `tables`, and array 2 the slices that are gathered or scattered.

    `window` are the axes of array 2 that a slice has, and `dropped` are the tables' axes that it lacks.
    `batch` pairs the batch axes of the indices with those of the tables.
    """
    for source, axis in enumerate(f.others(2, window)):
        f.tie((1, source), (2, axis), *((table, batch[source]) for table in tables if source in batch))
    for source, axis in zip(f.others(0, dropped, [*batch.values()]), window):
        if f.shapes[0][source] == f.shapes[2][axis]:
            f.tie((2, axis), *((table, source) for table in tables))
    for source in f.others(0):
        if not f.arrays[0][source]:
            f.tie(*((table, source) for table in tables), flow=Flow.INDEXED)
