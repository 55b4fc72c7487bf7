"""`lax.ragged_dot` and its gradients on the CPU, where XLA multiplies every row by every group's matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch._jax import params as read
from tracedispatch._jax.core import Aval
from tracedispatch.compile.kernel_selection import Users, offer
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import Params
from tracedispatch.dispatch.traits import declare
from tracedispatch.graph.nodes import Node
from tracedispatch.native import calls
from tracedispatch.nn.composites import is_plain_precision
from tracedispatch.nn.prim import library

RAGGED_MATMUL = library.define(
    "ragged_matmul(Tensor left, Tensor right, Tensor sizes, *, str form, Any precision, str dtype) -> Tensor"
)
_FORMS = {  # the axes that are summed in each operand, and the right one's axis of groups
    "mk,gkn->mn": ((1,), (1,), (0,)),
    "mk,gnk->mn": ((1,), (2,), (0,)),
    "mk,mn->gkn": ((0,), (0,), ()),
}
_LEAST_WORK = 2**20
"""Multiply-adds that XLA would do. It is quicker to start on fewer."""


@library.decomposition(RAGGED_MATMUL)
def ragged_matmul(left: Array, right: Array, sizes: Array, *, form: str, precision: Any, dtype: str) -> Array:
    """The einsum `form`, in which the rows m are in consecutive groups g of these `sizes`."""
    *summed, groups = _FORMS[form]
    numbers = lax.RaggedDotDimensionNumbers((tuple(summed), ((), ())), [0], groups)
    return lax.ragged_dot_general(left, right, sizes, numbers, precision, jnp.dtype(dtype))


def multiply(left: Array, right: Array, sizes: Array, form: str, dtype: Any) -> Array:
    """By the native kernel."""
    if form == "mk,mn->gkn":
        result = jax.ShapeDtypeStruct((len(sizes), left.shape[1], right.shape[1]), dtype)
        return calls.call("ragged_outer_products", result, left, right, sizes)  # type: ignore[no-any-return]
    flips = form == "mk,gnk->mn"
    result = jax.ShapeDtypeStruct((len(left), right.shape[2 - flips]), dtype)
    return calls.call("ragged_matmul", result, left, right, sizes, options=[flips])  # type: ignore[no-any-return]


@library.impl(RAGGED_MATMUL, Key.CPU, differentiable=False)
def native_ragged_matmul(
    left: Array, right: Array, sizes: Array, *, form: str, precision: Any, dtype: str
) -> Any:
    is_typed = calls.takes(left, right) and calls.takes(sizes, dtypes=[np.int32]) and dtype in calls.REAL
    return (
        multiply(left, right, sizes, form, dtype)
        if is_typed and is_plain_precision(precision)
        else NotImplemented
    )


@offer(RAGGED_MATMUL, "ragged_dot_general")
def _of_matrices(node: Node, users: Users) -> Node | None:
    left, right, sizes = (atom.aval for atom in node.inputs)
    (summed, batch), groups, _ = read.ragged_matmul(node.params)
    form = next((name for name, axes in _FORMS.items() if axes == (*map(tuple, summed), groups)), None)
    if form is None or batch[0] or (left.ndim, right.ndim, sizes.ndim) != (2, 2 + len(groups), 1):
        return None
    if not read.is_ragged_in_rows(node.params) or not calls.takes(
        left, right, result := node.outputs[0].aval
    ):
        return None
    params = {"form": form, "precision": read.precision(node.params), "dtype": result.dtype.name}
    is_large = _flops([left, right], [result], params) * sizes.size >= 2 * _LEAST_WORK
    return Node(RAGGED_MATMUL, node.inputs, params, [result], False, node.origin) if is_large else None


def _flops(ins: Sequence[Aval], outs: Sequence[Aval], params: Params) -> int:
    return 2 * ins[0].size * outs[0].shape[-1]  # type: ignore[no-any-return]


declare(RAGGED_MATMUL.name, matmul=True, flops=_flops)
