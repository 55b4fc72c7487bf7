"""Finding a form of a graph whose program, by XLA's own account, stays under `td.jit`'s `memory_limit`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tracedispatch._jax.compiler import KEEPING_BARRIERS, Memory, compiled_with_memory
from tracedispatch.compile.executable import Executable
from tracedispatch.compile.kernels import Placement
from tracedispatch.compile.options import CompileOptions, MemoryLimitError
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.table import registry
from tracedispatch.dispatch.target import Target
from tracedispatch.dispatch.traits import all_traits
from tracedispatch.display import units
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Var
from tracedispatch.graph.rules import total_flops
from tracedispatch.graph.ties import with_ties_fenced
from tracedispatch.memory.chunking import Inlined
from tracedispatch.memory.costs import Liveness
from tracedispatch.memory.notes import Notes, largest
from tracedispatch.memory.shrinking import Shrinker
from tracedispatch.rewrite.cleanup import remove_dead_code

_ATTEMPTS = 4
"""How many times each way of saving memory is compiled with a budget that aims at the limit."""
_DIVISORS = (4, 8, 16, 32, 64, 256)
"""If no attempt fits, the first peak is divided by each of these to give a budget. They are tried in turn,
because too low a budget can lead to a higher peak.
"""


Measure = Callable[[Any], Memory]
"""Gives the memory of a program that `jax.jit` has traced."""


def _with_backward_kernels() -> set[str]:
    return {each for name, traits in all_traits() if traits.backward for each in (name, traits.backward)}


class Fitted(NamedTuple):
    graph: Graph
    executable: Executable
    memory: Memory
    notes: Notes


class Fitter:
    """Compiles forms of a graph that recompute more or run in chunks, until one of them fits the limit."""

    def __init__(
        self,
        build: Callable[[Graph, Placement, CompileOptions], Executable],
        placement: Placement,
        options: CompileOptions,
        args: Sequence[Any],
        target: Target,
        measure: Measure | None = None,
    ) -> None:
        """Without `measure`, XLA compiles each form to tell its memory."""
        self._measure = measure
        assert options.memory_limit is not None
        self._build, self._placement, self._args, self._limit = build, placement, args, options.memory_limit
        given = options.for_xla.get("compiler_options") or {}
        for_xla = {**options.for_xla, "compiler_options": {**KEEPING_BARRIERS, **given}}
        is_cpu = target.platform_or_default == "cpu"
        self._options = dataclasses.replace(options, for_xla=for_xla) if is_cpu else options
        self._backend, self._is_split = target.backend, target.mesh is not None

    def _measured(self, graph: Graph, notes: Notes) -> Fitted:
        executable = self._build(with_ties_fenced(graph) if notes else graph, self._placement, self._options)
        if executable.whole is None:
            raise MemoryLimitError(
                f"td.jit({graph.name}) cannot keep to a memory limit, because a part of it is not compiled: "
                f"{executable.reasons[0]}."
            )
        if self._measure is not None:
            return Fitted(
                graph, executable, self._measure(executable.whole.function.trace(*self._args)), notes
            )
        compiled, memory = compiled_with_memory(executable.whole.function, self._args)
        if (
            self._is_split and compiled is not None
        ):  # XLA is not to lay out the results of another form differently
            self._placement = self._placement._replace(outputs=tuple(compiled.output_shardings))
        return Fitted(graph, executable, memory, notes)

    def fit(self, graph: Graph) -> Fitted:
        best = first = self._measured(remove_dead_code(graph), [])
        for attempt in self._attempts(first) if first.memory.peak > self._limit else ():
            best = min(best, attempt, key=lambda each: each.memory.peak)
            if best.memory.peak <= self._limit:
                break
        if best.memory.peak > self._limit:
            raise MemoryLimitError(self._failure(best), best.memory.peak)
        return best._replace(notes=[self._summary(first, best), *best.notes])

    def _attempts(self, first: Fitted) -> Iterator[Fitted]:
        graph, backend = first.graph, self._backend
        # Where a composite such as attention has no kernel, its parts make their large arrays.
        is_opened = lambda node: (
            node.op.name in _with_backward_kernels() and not registry.at(node.op, backend)
        )
        graph = Inlined(graph, is_opened, False).graph if backend is not Key.CPU else graph
        ways = [Shrinker(), Shrinker(chunks=False)]
        # XLA may have sharded the very axis that is cut, so on several devices chunks come last.
        for way in ways[:: -1 if self._is_split else 1]:
            yield from self._aimed(way, graph, first.memory)
        start = least = Liveness(graph).peak
        for divisor in _DIVISORS:
            notes: Notes = []
            smaller = ways[0].shrink(graph, start // divisor, notes)
            if (estimate := Liveness(smaller).peak) < 0.95 * least:
                least = estimate
                yield self._measured(smaller, notes)
            elif start // divisor < least // 4:
                return

    def _aimed(self, way: Shrinker, graph: Graph, memory: Memory) -> Iterator[Fitted]:
        """Shrink the graph repeatedly. Each budget is scaled by the last estimate's error against XLA's."""
        allowed, temporary = self._limit - (memory.peak - memory.temporary), memory.temporary
        reached = Liveness(graph).peak
        for attempt in range(_ATTEMPTS if allowed > 0 else 0):
            notes: Notes = []
            budget = int(reached * allowed / max(temporary, 1) * (0.9 if attempt else 0.97))
            smaller = way.shrink(graph, budget, notes)
            if (estimate := Liveness(smaller).peak) >= reached:
                return
            yield (fitted := self._measured(smaller, notes))
            reached, temporary = estimate, fitted.memory.temporary
            if estimate > budget:
                return

    def _summary(self, first: Fitted, best: Fitted) -> str:
        text = f"the peak is {units.size(best.memory.peak)}, within the limit of {units.size(self._limit)}"
        if best is first:
            return f"{text}, as it stands"
        added = max(total_flops(best.graph) - (before := total_flops(first.graph)), 0)
        cost = f"{units.amount(added)} added FLOPs ({added / max(before, 1):.0%})"
        return f"{text}, down from {units.size(first.memory.peak)} for {cost}"

    def _failure(self, best: Fitted) -> str:
        graph, (temporary, peak) = best.graph, best.memory
        results = (atom for atom in graph.outputs if isinstance(atom, Var) and atom.producer)
        arrays = largest([*Liveness(graph).held_at_peak(), *graph.inputs, *results], 5)
        heading = (
            f"td.jit({graph.name}) cannot keep to its memory limit of {units.size(self._limit)}. The least "
            f"that it reached is {units.size(peak)} ({peak:,} bytes), of which "
            f"{units.size(peak - temporary)} are arguments and results. The largest arrays at that peak are:"
        )
        return "\n  ".join([heading, *arrays])
