"""Sorts and top-k by the native kernels. Medians, quantiles and ranks are made of these."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch._jax import params as read
from tracedispatch.compile.kernel_selection import Users, offer
from tracedispatch.dispatch.keys import Key
from tracedispatch.graph.nodes import Node
from tracedispatch.graph.rewriter import stage_replacement
from tracedispatch.native import calls
from tracedispatch.nn.prim import library
from tracedispatch.nn.sorting import cpu  # noqa: F401  # registered first, so that it is tried second
from tracedispatch.nn.sorting.operators import SORT_END

_DTYPES = [
    *calls.REAL,
    *map(np.dtype, "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float64".split()),
]
_LEAST_SIZE = 512

SORT = library.define("sort(Tensor[] operands, *, int dimension, int num_keys, bool is_stable) -> Tensor[]")
TOP_K = library.define("top_k(Tensor x, *, int k, int axis) -> Tensor[]")


@library.decomposition(SORT)
def sort(operands: Sequence[Array], *, dimension: int, num_keys: int, is_stable: bool) -> list[Array]:
    return list(lax.sort(tuple(operands), dimension, is_stable, num_keys))


@library.decomposition(TOP_K)
def top_k(x: Array, *, k: int, axis: int) -> list[Array]:
    return list(lax.top_k(x, k, axis=axis))


def _along(
    axis: int, kernel: str, count: int, dtypes: Sequence[Any], *arrays: Array, **options: Any
) -> list[Array]:
    """Call a kernel that makes `count` of each line along `axis`."""
    arrays = tuple(jnp.moveaxis(array, axis, -1) for array in arrays)
    *lead, size = arrays[0].shape
    results = [jax.ShapeDtypeStruct((arrays[0].size // size, count), dtype) for dtype in dtypes]
    made = calls.call(kernel, results, *(array.reshape(-1, size) for array in arrays), **options)
    return [jnp.moveaxis(each.reshape(*lead, count), -1, axis) for each in made]


@library.impl(SORT, Key.CPU, differentiable=False)
def native_sort(operands: Sequence[Array], *, dimension: int, num_keys: int, is_stable: bool) -> Any:
    if not calls.takes(*operands, dtypes=_DTYPES):
        return NotImplemented
    size, dtypes = operands[0].shape[dimension], [each.dtype for each in operands]
    return _along(dimension, "sort", size, dtypes, *operands, options=[num_keys])


@library.impl(SORT_END, Key.CPU, differentiable=False)
def native_sort_end(operands: Sequence[Array], *, dimension: int, count: int, last: bool) -> Any:
    """For an end that is too long for `top_k`, or in a dtype that that is slow at."""
    is_short = 32 * count <= operands[0].shape[dimension] and operands[0].dtype.itemsize <= 4
    if operands[0].size < _LEAST_SIZE or is_short or not calls.takes(*operands, dtypes=_DTYPES):
        return NotImplemented
    whole = native_sort(operands, dimension=dimension, num_keys=1, is_stable=True)
    return [
        lax.slice_in_dim(each, *((-count, None) if last else (0, count)), axis=dimension) for each in whole
    ]


@library.impl(TOP_K, Key.CPU, differentiable=False)
def native_top_k(x: Array, *, k: int, axis: int) -> Any:
    if not calls.takes(x, dtypes=_DTYPES) or k == 0:
        return NotImplemented
    return _along(axis, "top_k", k, [x.dtype, np.int32], x)


def _is_worth_offering(node: Node) -> bool:
    avals = [atom.aval for atom in (*node.inputs, *node.outputs)]
    return calls.takes(*avals, dtypes=_DTYPES) and avals[0].size >= _LEAST_SIZE


@offer(SORT, "sort", floats_only=False)
def _whole_sort(node: Node, users: Users) -> Any:
    """Where an unstable sort carries other arrays along, the order of their ties is left to XLA."""
    params = read.sort(node.params)
    if not _is_worth_offering(node) or not (params.is_stable or params.num_keys == len(node.inputs)):
        return None
    if (keys := node.inputs[0].aval).shape[params.dimension] < 8 and keys.size < 4 * _LEAST_SIZE:
        return None  # XLA is quick at a few short lines
    return stage_replacement(
        lambda *xs: SORT(list(xs), **params._asdict()), node.inputs, node.outputs, node.origin
    )


@offer(TOP_K, "top_k", floats_only=False)
def _top_k(node: Node, users: Users) -> Any:
    axis = read.sorted_axis(node.params) % node.inputs[0].aval.ndim
    count, dtype = node.outputs[0].aval.shape[axis], node.inputs[0].aval.dtype
    if not _is_worth_offering(node) or (dtype == np.float32 and count < 256):  # XLA is quick at those
        return None
    largest = lambda x: TOP_K(x, k=count, axis=axis)
    return stage_replacement(largest, node.inputs, node.outputs, node.origin)
