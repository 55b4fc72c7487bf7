"""The FLOPs of the primitives that have no home of their own in `nn`.

Linear algebra has the leading terms of the LAPACK algorithms' counts. For the iterative ones (eigh, eig,
schur and svd) those are typical values.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tracedispatch._jax import bodies
from tracedispatch._jax import params as read
from tracedispatch._jax.params import Params
from tracedispatch.dispatch.costs import Avals, Count, floating, times_four_if_complex
from tracedispatch.dispatch.kinds import POINTWISE, VIEWS
from tracedispatch.dispatch.traits import declare, primitives
from tracedispatch.graph.bodies import graph_of
from tracedispatch.graph.rules import total_flops


def _fft(ins: Avals, outs: Avals, params: Params) -> float:
    points, is_real = math.prod(read.fft_lengths(params)), ins[0].dtype != outs[0].dtype
    return (2.5 if is_real else 5) * max(ins[0].size, outs[0].size) * math.log2(max(points, 1))


def _matrices(count: Callable[[int, int, Params], float]) -> Count:
    """`count(m, n, params)` is for one real matrix whose longer side is m."""

    def rule(ins: Avals, outs: Avals, params: Params) -> float:
        n, m = sorted(ins[0].shape[-2:])
        return math.prod(ins[0].shape[:-2]) * count(m, n, params)

    return times_four_if_complex(rule)


def _reflections(m: int, n: int, params: Params) -> float:
    return 2 * m * n**2 - 2 * n**3 / 3


def _svd(m: int, n: int, params: Params) -> float:
    vectors, all_vectors = read.svd_vectors(params)
    if not vectors:
        return 4 * m * n**2 - 4 * n**3 / 3
    return 4 * m**2 * n + 8 * m * n**2 + 9 * n**3 if all_vectors else 14 * m * n**2 + 8 * n**3


def _eig(m: int, n: int, params: Params) -> float:
    return (25 if read.computes_eigenvectors(params) else 10) * n**3


def _pallas(ins: Avals, outs: Avals, params: Params) -> int | None:
    """A Pallas call that does not give its cost has that of its body, at each point of its grid."""
    count, grid = read.estimated_flops(params), read.kernel_grid(params)
    if count is None and all(isinstance(size, int) for size in grid):
        return math.prod(grid) * total_flops(graph_of(bodies.body_of(params)))  # type: ignore[no-any-return]
    return count


declare(
    *primitives(
        *POINTWISE, "lt_to le_to eq_to nextafter one_minus_square log2 igamma igammac polygamma zeta"
    ),
    flops=floating(lambda ins, outs, params: outs[0].size),
)

_NO_TRAFFIC = "reshape squeeze stop_gradient name optimization_barrier pvary stage tap"
_SLICES = "slice dynamic_slice gather get"
_NO_ARITHMETIC = primitives(
    *VIEWS,
    _NO_TRAFFIC,
    _SLICES,
    "convert_element_type bitcast_convert_type reduce_precision real imag complex conj select_n",
    "concatenate split stack unstack tile pad copy iota empty empty2 dynamic_update_slice scatter",
    "swap new_ref freeze device_put platform_index debug_print debug_callback lu_pivots_to_permutation",
    "sharding_constraint reshard all_gather all_to_all ppermute axis_index",
    "population_count clz xor shift_left shift_right_logical shift_right_arithmetic",
    "random_bits random_seed random_split random_fold_in random_wrap random_unwrap random_clone",
    "threefry2x32 iota_2x32_shape",
)
declare(*_NO_ARITHMETIC, flops=lambda ins, outs, params: 0)
declare(*primitives(_NO_TRAFFIC), traffic="none")
declare(*primitives(_SLICES), traffic="slice")

_FLOPS = {
    "psum psum_invariant pmax pmin reduce_scatter": floating(lambda ins, outs, _: ins[0].size),
    "scatter-add scatter-sub scatter-mul scatter-min scatter-max": floating(lambda ins, outs, _: ins[2].size),
    "polynomial": lambda ins, outs, _: 2 * (len(ins) - 2) * outs[0].size,
    "fft": _fft,
    "cholesky": _matrices(lambda m, n, _: n**3 / 3),
    "lu": _matrices(lambda m, n, _: m * n**2 - n**3 / 3),
    "geqrf geqp3 householder_product": _matrices(_reflections),
    "qr": _matrices(lambda *call: 2 * _reflections(*call)),
    "eigh": _matrices(lambda m, n, _: 9 * n**3),
    "eig schur": _matrices(_eig),
    "svd": _matrices(_svd),
    "hessenberg": _matrices(lambda m, n, _: 10 * n**3 / 3),
    "tridiagonal": _matrices(lambda m, n, _: 4 * n**3 / 3),
    "triangular_solve": times_four_if_complex(lambda ins, outs, _: ins[0].shape[-1] * outs[0].size),
    "tridiagonal_solve": times_four_if_complex(lambda ins, outs, _: 8 * outs[0].size),
    "pallas_call": _pallas,
}
for _names, _count in _FLOPS.items():
    declare(*primitives(_names), flops=_count)
