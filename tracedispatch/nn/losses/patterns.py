"""The classification losses as Optax has them, and as they are written by hand."""

from __future__ import annotations

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from tracedispatch.nn.losses import operators as ops
from tracedispatch.rewrite.axis_patterns import ARRAY, LABELS, AxisPattern
from tracedispatch.rewrite.patterns import Pattern
from tracedispatch.rewrite.search import patterns


@patterns()
def _by_hand() -> Iterator[Pattern]:
    picked = lambda x, labels: jnp.take_along_axis(x, labels[..., None], -1).squeeze(-1)
    cross_entropy = ops.softmax_cross_entropy
    yield AxisPattern(
        cross_entropy, lambda x, y: jax.nn.logsumexp(x, -1) - picked(x, y), {"gather"}, (LABELS,)
    )
    yield AxisPattern(cross_entropy, lambda x, y: -(y * jax.nn.log_softmax(x)).sum(-1), {"log"}, (ARRAY,))
    yield AxisPattern(ops.nll_loss, lambda x, labels: -picked(x, labels), {"gather"}, (LABELS,))


@patterns("optax")
def _optax_losses() -> Iterator[Pattern]:
    import optax

    op = ops.softmax_cross_entropy
    yield AxisPattern(op, optax.softmax_cross_entropy_with_integer_labels, {"gather"}, (LABELS,))
    yield AxisPattern(op, optax.softmax_cross_entropy, {"log", "custom_jvp_call"}, (ARRAY,))
