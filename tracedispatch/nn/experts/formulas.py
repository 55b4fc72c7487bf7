"""The experts save only their operands. The chosen ones are a small part of the work, and run again."""

from __future__ import annotations

from typing import Any

from jax import Array

from tracedispatch.autodiff.table import DEFAULT, shipped
from tracedispatch.nn.experts import operators as ops


@shipped(DEFAULT).formula(ops.experts)
def experts(chosen: Array, *arrays: Array | None, **params: Any) -> Any:
    def backward(g: Array) -> tuple[Array | None, ...]:
        cotangents = iter(ops.experts_backward(g, chosen, *arrays, **params))
        return (None, *(None if each is None else next(cotangents) for each in arrays))

    return ops.experts(chosen, *arrays, **params), backward
