"""A plan: all that is worked out once for the calls that share an argument spec."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from tracedispatch._jax import core
from tracedispatch.dispatch.bodies import operators_within
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import DefinedOperator
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.interpreter import interpret
from tracedispatch.graph.recording import record_call
from tracedispatch.passes.cleanup import CLEANUP
from tracedispatch.passes.recognition import recognise
from tracedispatch.runtime.options import Options
from tracedispatch.runtime.program import Placement, Program
from tracedispatch.state.call import Call

PIPELINE = (recognise, *CLEANUP)


class Plan:
    """The recorded graph of one kind of call, and the program made from it when it is first needed."""

    def __init__(self, call: Call, backend: Key, options: Options) -> None:
        donated = options.donated_leaves(call)
        graph, self.changes = record_call(call, donated)
        # A function may name a large model and use little of it, or one whose arrays were donated elsewhere.
        places, used = call.places(), set(graph.used_atoms())
        kept = [i for i, var in enumerate(graph.inputs) if var in used or places[i].argument is not None]
        self._kept = None if len(kept) == len(places) else kept
        self.recorded = Graph([graph.inputs[i] for i in kept], graph.nodes, graph.outputs, graph.name)
        shardings = options.input_shardings(call)
        self._placement = Placement(
            tuple(position for position, index in enumerate(kept) if index in donated),
            shardings and [shardings[i] for i in kept],
            options.output_shardings(self.changes, len(graph.outputs)),
        )
        self._options = options
        self._backend = backend
        self.reusable = not any(isinstance(const.value, core.Tracer) for const in graph.constants)
        """False if the function closed over a value of an enclosing transformation."""
        self.summary = _summarise_inputs(call)
        self.sizes: list[tuple[str, int]] = []
        self.program: Program | None = None
        self.calls = 0

    def inputs(self, leaves: Sequence[Any]) -> Sequence[Any]:
        return leaves if self._kept is None else [leaves[index] for index in self._kept]

    def prepare(self) -> Program:
        if self.program is None:
            graph = self.recorded
            for step in PIPELINE:
                graph = step(graph)
                self.sizes.append((step.__name__, len(graph.nodes)))
            self.program = Program(graph, self._backend, self._placement, self._options.for_xla)
        return self.program

    @functools.cached_property
    def as_recorded(self) -> Any:
        """For a scope to enter: a `jit` whose body is the graph before any pass."""
        return self._for_a_scope(self.recorded)

    @functools.cached_property
    def with_composites(self) -> Any:
        return self._for_a_scope(recognise(self.recorded))

    def _for_a_scope(self, graph: Graph) -> Any:
        return self._placement._replace(donated=()).jit(lambda *args: interpret(graph, args), graph.name)

    def describe(self) -> Iterator[str]:
        yield f"inputs:    {self.summary}"
        if self.changes.edited:
            yield f"updates:   {self.changes.edited} NNX variables and attributes"
        yield f"recorded:  {len(self.recorded.nodes)} nodes"
        if self.program is None:
            yield "runs:      as recorded, inside a mode or another recording"
            return
        yield f"passes:    {', '.join(f'{name} {size}' for name, size in self.sizes)}"
        nodes = self.program.graph.nodes
        found = Counter(op for node in nodes for op in (node.op, *operators_within(node.params)))
        for op, count in found.items():
            if isinstance(op, DefinedOperator):
                chosen = dict.fromkeys(entry for (owner, entry) in self.program.kernels if owner is op)
                how = " or ".join(e.name if e.kind == "kernel" else "its decomposition" for e in chosen)
                yield f"composite: {count} x {op.name}{f', by {how}' if how else ''}"
        for group in self.program.groups:
            size = f"{len(group.graph.nodes)} node{'s' * (len(group.graph.nodes) != 1)}"
            if group.reasons:
                yield f"group:     {size} interpreted, because {'; '.join(group.reasons)}"
            else:
                yield f"group:     {size} compiled by XLA for {self._backend.name}"


def _summarise_inputs(call: Call) -> str:
    by_argument: dict[Any, list[tuple[str, Any]]] = {}
    for place, aval in zip(call.places(), call.avals()):
        by_argument.setdefault(place.owner, []).append((place.name, aval))
    parts = [
        f"{arrays[0][0]}: {core.describe(arrays[0][1])}"
        if len(arrays) == 1
        else f"{owner}: {len(arrays)} arrays"
        for owner, arrays in by_argument.items()
    ]
    return ", ".join([*parts, *(f"{name}={value!r:.40}" for name, value in call.statics())]) or "none"
