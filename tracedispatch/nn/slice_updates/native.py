"""`dynamic_update_slice` in place, where XLA would copy or convert all of the array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch._jax.versions import updates_bfloat16_in_place
from tracedispatch.compile.kernel_selection import Users, offer
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.kinds import VIEWS
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.rewriter import stage_replacement
from tracedispatch.native import calls
from tracedispatch.nn.attention.operators import attention
from tracedispatch.nn.prim import library

_LEAST_SIZE = 2**14

UPDATE_SLICE = library.define("update_slice(Tensor x, Tensor update, Tensor[] starts) -> Tensor")


@library.decomposition(UPDATE_SLICE)
def update_slice(x: Array, update: Array, starts: Sequence[Array]) -> Array:
    return lax.dynamic_update_slice(x, update, starts, allow_negative_indices=False)


@library.impl(UPDATE_SLICE, Key.CPU, differentiable=False)
def native_update_slice(x: Array, update: Array, starts: Sequence[Array]) -> Any:
    if not (calls.takes(x, update) and calls.takes(*starts, dtypes=[np.int32, np.int64])):
        return NotImplemented
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return calls.call("update_slice", result, x, update, *starts, in_place=True)


@offer(UPDATE_SLICE, "dynamic_update_slice")
def _of_a_small_part(node: Node, users: Users) -> Any:
    x, update = (atom.aval for atom in node.inputs[:2])
    if x.size < max(_LEAST_SIZE, 8 * update.size) or not calls.takes(x, update):
        return None
    is_widened = x.dtype == jnp.bfloat16 and not updates_bfloat16_in_place()
    if not is_widened and not _is_attended_to(node.outputs[0], users):
        return None
    updated = lambda x, update, *starts: [UPDATE_SLICE(x, update, list(starts))]
    return stage_replacement(updated, node.inputs, node.outputs, node.origin)


def _is_attended_to(atom: Atom, users: Users) -> bool:
    """Attention's kernel takes a reshaped array. XLA would fuse a second update into that, on a copy."""
    return any(
        user.op is attention or (user.kind in VIEWS and _is_attended_to(user.outputs[0], users))
        for user in filter(None, users()[atom])
    )
