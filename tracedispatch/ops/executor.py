"""The executor's own operators."""

from __future__ import annotations

from collections.abc import Sequence

from jax import Array, lax

from tracedispatch.dispatch.library import Library

library = Library("prim")

FUSED_CONCAT = library.define("FusedConcat(Tensor[] tensors, int dim=0) -> Tensor")


@library.decomposition(FUSED_CONCAT)
def fused_concat(tensors: Sequence[Array], *, dim: int) -> Array:
    """A concatenation that a pass put into a fusion group."""
    return lax.concatenate(tensors, dim % tensors[0].ndim)
