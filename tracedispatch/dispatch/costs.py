"""The floating-point operations and the bytes of one call, from its types.

A multiply-add is 2 operations, and any other elementwise function 1. Linear algebra has the leading terms
of the LAPACK algorithms' counts, which for the iterative ones (eigh, eig, schur, svd) are typical values.
An operator that has a home declares its own count there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tracedispatch._jax import core
from tracedispatch._jax import params as read
from tracedispatch._jax.core import Aval
from tracedispatch.dispatch.kinds import POINTWISE, VIEWS
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.traits import traits_of

Avals = Sequence[Aval]
Count = Callable[[Avals, Avals, Params], float]
Rule = Callable[[Avals, Avals, Params], float | None]

_PICKS = {"slice", "dynamic_slice", "gather", "get"}
_FREE = {"reshape", "squeeze", "stop_gradient", "name", "optimization_barrier", "pvary", "stage", "tap"}
_NO_ARITHMETIC = (
    VIEWS
    | _PICKS
    | _FREE
    | {"convert_element_type", "bitcast_convert_type", "reduce_precision", "real", "imag", "complex", "conj"}
    | {"select_n", "concatenate", "split", "stack", "unstack", "tile", "pad", "copy", "iota", "empty"}
    | {"dynamic_update_slice", "scatter", "swap", "new_ref", "freeze", "device_put", "platform_index"}
    | {"sharding_constraint", "reshard", "all_gather", "all_to_all", "ppermute", "axis_index"}
    | {"debug_print", "debug_callback", "lu_pivots_to_permutation", "population_count", "clz", "xor"}
    | {"shift_left", "shift_right_logical", "shift_right_arithmetic", "reduce_and", "reduce_or", "reduce_xor"}
    | {"random_bits", "random_seed", "random_split", "random_fold_in", "random_wrap", "random_unwrap"}
    | {"threefry2x32", "iota_2x32_shape", "random_clone", "empty2"}
)


def times_four_if_complex(rule: Count) -> Count:
    return lambda ins, outs, params: rule(ins, outs, params) * (4 if ins[0].dtype.kind == "c" else 1)


def floating(count: Count) -> Count:
    return lambda ins, outs, params: count(ins, outs, params) if any(map(core.is_inexact, ins)) else 0


def _fft(ins: Avals, outs: Avals, params: Params) -> float:
    points, is_real = math.prod(read.fft_lengths(params)), ins[0].dtype != outs[0].dtype
    return (2.5 if is_real else 5) * max(ins[0].size, outs[0].size) * math.log2(max(points, 1))


def _matrices(count: Callable[[int, int, Params], float]) -> Rule:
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


def _each(names: Any, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split() if isinstance(names, str) else names, rule)


_RULES: dict[str, Rule] = {
    **_each(
        POINTWISE
        | {"lt_to", "le_to", "eq_to"}
        | {"nextafter", "igamma", "igammac", "polygamma", "zeta", "one_minus_square", "log2"},
        floating(lambda ins, outs, _: outs[0].size),
    ),
    **_each(
        "reduce_sum reduce_prod reduce_max reduce_min argmax argmin psum psum_invariant pmax pmin "
        "reduce_scatter cumsum cumprod cummax cummin cumlogsumexp",
        floating(lambda ins, outs, _: ins[0].size),
    ),
    **_each(
        "scatter-add scatter-sub scatter-mul scatter-min scatter-max", floating(lambda ins, *_: ins[2].size)
    ),
    "polynomial": lambda ins, outs, _: 2 * (len(ins) - 2) * outs[0].size,
    **_each(_NO_ARITHMETIC, lambda *_: 0),
    "fft": _fft,
    "cholesky": _matrices(lambda m, n, _: n**3 / 3),
    "lu": _matrices(lambda m, n, _: m * n**2 - n**3 / 3),
    **_each("geqrf geqp3 householder_product", _matrices(_reflections)),
    "qr": _matrices(lambda *call: 2 * _reflections(*call)),
    "eigh": _matrices(lambda m, n, _: 9 * n**3),
    **_each("eig schur", _matrices(_eig)),
    "svd": _matrices(_svd),
    "hessenberg": _matrices(lambda m, n, _: 10 * n**3 / 3),
    "tridiagonal": _matrices(lambda m, n, _: 4 * n**3 / 3),
    "triangular_solve": times_four_if_complex(lambda ins, outs, _: ins[0].shape[-1] * outs[0].size),
    "tridiagonal_solve": times_four_if_complex(lambda ins, outs, _: 8 * outs[0].size),
    "pallas_call": lambda ins, outs, params: read.estimated_flops(params),
}


def flops(op: Operator, ins: Avals, outs: Avals, params: Params) -> int | None:
    """None for an operator that has no formula."""
    rule = traits_of(op.name).flops or _RULES.get(op.primitive.name)
    count = rule and rule(ins, outs, params)
    return None if count is None else round(count)


def size_in_bytes(aval: Aval) -> int:
    return aval.size * aval.dtype.itemsize if core.is_array_type(aval) else 0  # type: ignore[no-any-return]


def traffic(op: Operator, ins: Avals, outs: Avals) -> int:
    """The bytes that a call reads and writes when it is not fused with another."""
    if (name := op.primitive.name) in _FREE:
        return 0
    return sum(map(size_in_bytes, (*(outs if name in _PICKS else ins), *outs)))
