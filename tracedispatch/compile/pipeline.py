"""The passes that a graph goes through before it is compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from tracedispatch.graph.graph import Graph
from tracedispatch.rewrite import recognition
from tracedispatch.rewrite.cleanup import CLEANUP
from tracedispatch.rewrite.inlining import unroll_loops
from tracedispatch.rewrite.recognition import Composites

Pass = Callable[[Graph], Graph]

_UNPROVEN: list[Pass] = []


def unproven(step: Pass) -> Pass:
    """Decorator for a pass that has not been measured to help, and so runs only with `optimize="all"`."""
    _UNPROVEN.append(step)
    return step


def passes(optimize: bool | Literal["all"], wanted: Composites) -> Sequence[Pass]:
    def recognise(graph: Graph) -> Graph:
        return recognition.recognise(graph, wanted)

    return (unroll_loops, recognise, *CLEANUP, *_UNPROVEN * (optimize == "all")) if optimize else ()
