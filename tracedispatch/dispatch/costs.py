"""Helpers for the rules that count an operator's FLOPs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tracedispatch._jax import core
from tracedispatch._jax.core import Aval
from tracedispatch.dispatch.operator import Params

Avals = Sequence[Aval]
Count = Callable[[Avals, Avals, Params], float]


def times_four_if_complex(rule: Count) -> Count:
    return lambda ins, outs, params: rule(ins, outs, params) * (4 if ins[0].dtype.kind == "c" else 1)


def floating(count: Count) -> Count:
    return lambda ins, outs, params: count(ins, outs, params) if any(map(core.is_inexact, ins)) else 0
