"""Recording a whole call: pytrees, static values and NNX state around a graph of arrays."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax

from tracedispatch._jax.concretization import is_about_tracing
from tracedispatch._jax.core import Aval
from tracedispatch.capture.state.call import Call, Invoke
from tracedispatch.capture.state.changes import Changes
from tracedispatch.dispatch.with_values import call_with_values
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.recorder import Recorder, record


def record_call(
    call: Call,
    donated: Collection[int] = (),
    avals: Sequence[Aval] | None = None,
    invoke: Invoke = call_with_values,
    more_outputs: Callable[[], Sequence[Any]] = tuple,
    by: Callable[..., Recorder] = Recorder,
) -> tuple[Graph, Changes]:
    """The graph from a call's leaves to its outputs, and what those outputs mean. Nothing is changed."""
    found: list[Changes] = []

    def flat(*leaves: Any) -> list[Any]:
        outputs, changes = call.run(invoke, leaves, donated)
        found.append(changes)
        return [*outputs, *more_outputs()]

    names = [place.name for place in call.places()]
    with call.tracing_caches():
        graph = record(flat, call.avals() if avals is None else avals, names, call.name, by)
    return graph, found[0]


def record_if_possible(call: Call) -> tuple[Graph, Changes] | None:
    """As `record_call`, or None for a function that reads values, if the call has values to give it."""
    try:
        return record_call(call)
    except Exception as error:
        if is_about_tracing(error) and jax.ShapeDtypeStruct not in map(type, call.leaves):
            return None
        raise
