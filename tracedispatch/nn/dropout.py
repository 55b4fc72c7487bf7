"""Dropout, given its mask."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from tracedispatch.autodiff.formulas import from_inputs
from tracedispatch.autodiff.table import DEFAULT, shipped
from tracedispatch.nn.composites import (
    composite,
    normal,
    refusal,
    samples,
)
from tracedispatch.rewrite.axis_patterns import MASK, ODD, AxisPattern
from tracedispatch.rewrite.patterns import Pattern
from tracedispatch.rewrite.search import patterns


@composite("dropout(Tensor x, Tensor keep, float rate)")
def dropout(x: Array, keep: Array, *, rate: float) -> Array:
    """x / (1 - rate) where `keep` is true, and 0 elsewhere."""
    if keep.dtype != bool or not 0 <= rate < 1:
        raise refusal("dropout", f"an array, a boolean mask and a rate in [0, 1), here {rate}", x, keep)
    return jnp.where(jnp.broadcast_to(keep, x.shape), x / (1 - rate), 0)


@patterns()
def _as_in_flax() -> Iterator[Pattern]:
    yield AxisPattern(
        dropout,
        lambda x, mask, keep: lax.select(mask, x / keep, jnp.zeros_like(x)),
        {"select_n"},
        (MASK,),
        {"keep": ODD},
        call=lambda x, mask, keep: dropout(x, mask, 1 - keep),
        accepts=lambda keep: 1e-3 < keep < 1,
    )


shipped(DEFAULT).formula(dropout)(from_inputs(dropout))
samples(dropout)(lambda op: [partial(op, x := normal(3, 7, 20), x > 0, 0.25)])
