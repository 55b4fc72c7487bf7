"""The floating-point operations and the bytes of one call, from its operator's traits and its types.

A multiply-add is 2 operations, and any other elementwise function 1. `graph/rules.py` adds them up.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tracedispatch._jax import core
from tracedispatch._jax.core import Aval
from tracedispatch._jax.sizes import rough
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.table import registry
from tracedispatch.dispatch.traits import traits_of

Avals = Sequence[Aval]
Count = Callable[[Avals, Avals, Params], float]


def times_four_if_complex(count: Count) -> Count:
    return lambda ins, outs, params: count(ins, outs, params) * (4 if ins[0].dtype.kind == "c" else 1)


def floating(count: Count) -> Count:
    """`count`, but 0 for a call on integers."""
    return lambda ins, outs, params: count(ins, outs, params) if any(map(core.is_inexact, ins)) else 0


def flops(op: Operator, ins: Avals, outs: Avals, params: Params) -> int | None:
    """None if the operator has no rule for this call."""
    if registered := registry.at(op, "flops"):
        args, named = op.unpack(ins, params)
        count = registered[0].fn(*args, **named)
    else:
        rule = traits_of(op.name).flops
        count = rule(ins, outs, params) if rule else None
    return None if count is None else round(count)


def size_in_bytes(aval: Aval) -> int:
    """A symbolic size counts as large."""
    return math.prod(map(rough, aval.shape)) * int(aval.dtype.itemsize) if core.is_array_type(aval) else 0


def traffic(op: Operator, ins: Avals, outs: Avals) -> int:
    """The bytes that a call reads and writes when it is not fused with another."""
    moved = {"all": (*ins, *outs), "slice": (*outs, *outs), "none": ()}
    return sum(map(size_in_bytes, moved[traits_of(op.name).traffic]))
