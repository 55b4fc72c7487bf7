"""How a model uses each of its weights: what its layers say, and what a trace of an example shows."""

from __future__ import annotations

from typing import Any

from tracedispatch.weights.finding import Copy, Weight
from tracedispatch.weights.layers import described, is_named_as_table
from tracedispatch.weights.roles import Use, is_matrix
from tracedispatch.weights.tracing import traced_uses


def uses_of(copy: Copy, example: Any = None) -> dict[Weight, Use]:
    """For each parameter. Its roles are None unless a layer or the trace gives them."""
    traced = {} if example is None else traced_uses(copy, example)
    return {weight: _joined(weight, traced.get(weight, Use())) for weight in copy.parameters}


def _joined(weight: Weight, traced: Use) -> Use:
    told = [described(place.layer, place.names[-1], weight.shape) for place in weight.places if place.names]
    is_table = any(use.is_table for use in (*told, traced)) or (
        not any(use.roles for use in told) and any(is_named_as_table(place.path) for place in weight.places)
    )
    # A layer knows of a stack that `nnx.vmap` hides from the trace. The trace knows a call's own einsum.
    known = [use.roles for use in told if use.roles]
    stacks = lambda roles: {axis for axis, role in enumerate(roles) if role == "s"}
    is_traced = traced.roles is not None and (not known or stacks(known[0]) <= stacks(traced.roles))
    roles = traced.roles if is_traced else next(iter(known), None)
    if roles is None:
        return Use(None, is_table, weight.why_no_matrix or traced.why_no_matrix)
    if not is_matrix(roles, weight.shape):
        return Use(roles, is_table, "a vector")
    # A weight that goes into a matmul is a matrix, whatever its name.
    return Use(roles, is_table, None if weight.why_no_matrix == "a bias or a scale" else weight.why_no_matrix)
