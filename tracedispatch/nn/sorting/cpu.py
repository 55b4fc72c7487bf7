"""One end of a sort on the CPU, by `top_k`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch.dispatch.kernel_selection import is_worthwhile
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.library import Library
from tracedispatch.nn.sorting.operators import SORT_END
from tracedispatch.rewrite.views import is_plain_float

library = Library("prim")


@library.impl(SORT_END, Key.CPU)
def by_top_k(operands: Sequence[Array], *, dimension: int, count: int, last: bool) -> Any:
    """A stable sort takes all NaNs for the largest value, and -0 for 0. `top_k` goes by their bits."""
    size = operands[0].shape[dimension]
    if not is_plain_float(jax.typeof(operands[0])) or operands[0].dtype.itemsize > 4:
        return NotImplemented  # XLA's top_k is quick for float32 alone
    if not is_worthwhile(size >= 64 and 4 * count <= size):
        return NotImplemented
    keys = lax.stop_gradient(jnp.moveaxis(operands[0], dimension, -1)).astype(jnp.float32)
    # Of equal keys, top_k puts the earliest first.
    keys, nan = (jnp.flip(keys, -1), 0x7FC00000) if last else (-keys, 0xFFC00000)
    bits = lax.bitcast_convert_type(keys, jnp.uint32)
    bits = jnp.where(jnp.isnan(keys), np.uint32(nan), jnp.where(keys == 0, np.uint32(0), bits))
    rows = lax.bitcast_convert_type(bits, jnp.float32).reshape(-1, size)
    found = lax.top_k(rows, count)[1].reshape(*keys.shape[:-1], count)
    indices = jnp.moveaxis(size - 1 - jnp.flip(found, -1) if last else found, -1, dimension)
    return [jnp.take_along_axis(each, indices, dimension, mode="promise_in_bounds") for each in operands]
