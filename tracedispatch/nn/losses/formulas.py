"""The losses save their inputs, and not their probabilities."""

from __future__ import annotations

from typing import Any

from jax import Array

from tracedispatch.autodiff.formulas import from_inputs, typed_as
from tracedispatch.autodiff.table import DEFAULT, shipped
from tracedispatch.nn.composites import is_integer
from tracedispatch.nn.losses import operators as ops

shipped(DEFAULT).formula(ops.nll_loss)(from_inputs(ops.nll_loss))


@shipped(DEFAULT).formula(ops.softmax_cross_entropy)
def softmax_cross_entropy(logits: Array, labels: Array) -> Any:
    if not is_integer(labels):
        return from_inputs(ops.softmax_cross_entropy)(logits, labels)
    backward = lambda g: (typed_as(logits, ops.softmax_cross_entropy_backward(g, logits, labels)), None)
    return ops.softmax_cross_entropy(logits, labels), backward
