"""The executor's own operators.

Some stand for one of JAX's primitives, with its params. A kernel for the primitive itself would act under
every mode too, and make each scope look into every call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array, lax

from tracedispatch.dispatch.library import Library
from tracedispatch.dispatch.operator import Operator, operator_for

library = Library("prim")

FUSED_CONCAT = library.define("FusedConcat(Tensor[] tensors, int dim=0) -> Tensor")
SORT_END = library.define("sort_end(Tensor[] operands, *, int dimension, int count, bool last) -> Tensor[]")


@library.decomposition(FUSED_CONCAT)
def fused_concat(tensors: Sequence[Array], *, dim: int) -> Array:
    """A concatenation that a pass put into a fusion group."""
    return lax.concatenate(tensors, dim % tensors[0].ndim)


@library.decomposition(SORT_END)
def sort_end(operands: Sequence[Array], *, dimension: int, count: int, last: bool) -> list[Array]:
    """The first or last `count` of a stable sort by the first operand."""
    span = (-count, None) if last else (0, count)
    return [lax.slice_in_dim(each, *span, axis=dimension) for each in lax.sort(list(operands), dimension)]


class StandIn(NamedTuple):
    op: Operator
    fixed: dict[str, Any]
    """The params that a call must have, which the operator does not take."""
    takes: Callable[[dict[str, Any]], bool]


STAND_INS: dict[str, StandIn] = {}
"""By the primitive's name."""


def _standing_for(
    primitive: Any, signature: str, params: str, takes: Any = lambda params: True, **fixed: Any
) -> Operator:
    named = ", ".join(f"Any {name}" for name in params.split())
    op = library.define(f"{signature.removesuffix(')')}, *, {named}) -> Tensor")

    def plain(*arrays: Array, **params: Any) -> Any:
        return operator_for(primitive)(*arrays, **params, **fixed)

    library.decomposition(op)(plain)
    STAND_INS[primitive.name] = StandIn(op, fixed, takes)
    return op


CONVOLUTION = _standing_for(
    lax.conv_general_dilated_p,
    "convolution(Tensor x, Tensor kernel)",
    "window_strides padding lhs_dilation rhs_dilation dimension_numbers feature_group_count "
    "batch_group_count precision preferred_element_type",
    out_sharding=None,
)
WINDOW_SUM = _standing_for(
    lax.reduce_window_sum_p,
    "window_sum(Tensor x)",
    "window_dimensions window_strides padding base_dilation window_dilation",
)
MAX_POOL_BACKWARD = _standing_for(
    lax.select_and_scatter_add_p,
    "max_pool_backward(Tensor grad, Tensor x)",
    "window_dimensions window_strides padding",
    select_prim=lax.ge_p,
)


def _sums_over_rows(params: dict[str, Any]) -> bool:
    (left, right), batch = params["dimension_numbers"]
    return not batch[0] and len(left) > 0 and tuple(left) == tuple(right) == tuple(range(len(left)))


PRODUCT_OVER_ROWS = _standing_for(
    lax.dot_general_p,
    "product_over_rows(Tensor left, Tensor right)",
    "dimension_numbers precision preferred_element_type",
    _sums_over_rows,
    out_sharding=None,
)
