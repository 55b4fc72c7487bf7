"""The matmul that gives a dense layer's weight gradient, on the CPU."""

from __future__ import annotations

import math
from typing import Any

from jax import Array, lax

from tracedispatch.dispatch.kernel_selection import is_worthwhile
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.library import Library
from tracedispatch.nn.products.operators import PRODUCT_OVER_ROWS

library = Library("prim")


@library.impl(PRODUCT_OVER_ROWS, Key.CPU)
def narrow_operand_first(
    left: Array, right: Array, *, dimension_numbers: Any, precision: Any, **params: Any
) -> Any:
    """XLA transposes the left operand in memory, so that should be the narrower one."""
    count = len(dimension_numbers[0][0])
    rows, shape = math.prod(left.shape[:count]), (*left.shape[count:], *right.shape[count:])
    if not isinstance(precision, (tuple, type(None))) or not right.size:
        return NotImplemented
    left, right = left.reshape(rows, -1), right.reshape(rows, -1)
    narrow, wide = sorted((left, right), key=lambda operand: operand.shape[1])
    # The result may have to be transposed instead, which pays only if it is the smaller array.
    if not is_worthwhile(rows >= 2 * narrow.shape[1] and wide.shape[1] >= 2 * narrow.shape[1] >= 64):
        return NotImplemented
    if narrow is not left and precision:
        precision = precision[::-1]
    # Without the barrier, XLA would fold a transposition of the result into the order of the operands.
    product = lax.optimization_barrier(
        lax.dot_general(narrow, wide, (((0,), (0,)), ((), ())), precision, **params)
    )
    return (product if narrow is left else product.T).reshape(shape)
