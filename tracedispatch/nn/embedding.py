"""Embedding: any gather of a matrix's rows."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch._jax import params as read
from tracedispatch.autodiff.formulas import from_inputs
from tracedispatch.autodiff.table import DEFAULT, shipped
from tracedispatch.graph.nodes import Node
from tracedispatch.nn.composites import (
    composite,
    is_integer,
    normal,
    refusal,
    samples,
)
from tracedispatch.rewrite.patterns import Match
from tracedispatch.rewrite.search import Search, rule

_MODES = {
    lax.GatherScatterMode.FILL_OR_DROP: "fill",
    lax.GatherScatterMode.CLIP: "clip",
    lax.GatherScatterMode.PROMISE_IN_BOUNDS: "promise_in_bounds",
}


def row_numbers(rank: int) -> lax.GatherDimensionNumbers:
    """Those of a gather of rows by indices of this rank."""
    return lax.GatherDimensionNumbers((rank,), (0,), (0,))


@composite("embedding(Tensor weight, Tensor indices, *, str mode='fill')")
def embedding(weight: Array, indices: Array, *, mode: str) -> Array:
    """Rows of a matrix. An index out of range, a negative one too, is treated by JAX's `mode`."""
    if weight.ndim != 2 or not is_integer(indices):
        raise refusal("embedding", "a matrix and integer indices", weight, indices)
    return rows_of(weight, indices, mode)


def rows_of(weight: Array, indices: Array, mode: str) -> Array:
    return lax.gather(weight, indices[..., None], row_numbers(indices.ndim), (1, weight.shape[1]), mode=mode)


@rule(embedding, "gather")
def _gather_of_rows(node: Node, search: Search) -> Iterator[Match]:
    (weight, indices), gather = (atom.aval for atom in node.inputs), read.gather(node.params)
    mode = _MODES.get(gather.mode)
    if (
        weight.ndim == 2
        and indices.ndim >= 2
        and gather.dimension_numbers == row_numbers(indices.ndim - 1)
        and tuple(gather.slice_sizes) == (1, weight.shape[1])
        and mode is not None
        and (mode != "fill" or np.isnan(gather.fill_value))
    ):
        build = lambda weight, indices: embedding(weight, indices.squeeze(-1), mode=mode)
        yield Match(node, frozenset(), node.inputs, build)


shipped(DEFAULT).formula(embedding)(from_inputs(embedding))
samples(embedding)(lambda op: [partial(op, normal(20, 7), jnp.arange(21).reshape(3, 7) % 20)])
