"""Segments: the graphs that run between two reads of a value, and the cache that shares them."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from tracedispatch._jax import core, jaxprs, structure
from tracedispatch._jax.placement import find_mesh
from tracedispatch.compile.kernel_selection import offer_to_kernels
from tracedispatch.compile.kernels import Chosen, Placement
from tracedispatch.compile.lock import compile_lock
from tracedispatch.compile.program import Program
from tracedispatch.dispatch.backend import backend_on
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.scope import Scope, within
from tracedispatch.dispatch.state import Ambient
from tracedispatch.graph.builder import from_jaxpr
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.interpreter import interpret
from tracedispatch.graph.key import GraphKey
from tracedispatch.graph.nodes import Atom, Const
from tracedispatch.jit.options import Options
from tracedispatch.nn.products.merging import merge_products
from tracedispatch.rewrite import recognition
from tracedispatch.rewrite.cleanup import CLEANUP, remove_dead_code
from tracedispatch.rewrite.constants import EVALUATED
from tracedispatch.rewrite.inlining import inline_calls, unroll_loops
from tracedispatch.state.call import lock

PIPELINE = (unroll_loops, recognition.recognise, *CLEANUP)
UNPROVEN = (merge_products,)
"""These have not been measured to help, so they run only with `optimize="all"`."""
MAX_SEGMENTS = 512

_ANYWHERE = Placement()


class Target(NamedTuple):
    """What all the segments of a plan are compiled for."""

    name: str
    backend: Key
    context: Hashable
    options: Options
    ambient: Ambient | None = None


class Segment:
    """A graph as it was recorded, and the program made from it when that is first needed."""

    def __init__(self, graph: Graph, target: Target, placement: Placement = _ANYWHERE) -> None:
        self._graph = graph
        self.target = target
        self.placement = placement
        self.sizes: list[tuple[str, int]] = []
        """The number of nodes after each pass."""
        self.program: Program | None = None
        self.chosen: Chosen = {}
        """What the operators got from an added backend."""

    @functools.cached_property
    def recorded(self) -> Graph:
        self._graph = inline_calls(self._graph)
        return self._graph

    def prepare(self) -> Program:
        with compile_lock():
            if self.program is None:
                graph, sizes, optimize = self.recorded, [], self.target.options.optimize
                for step in (*PIPELINE, *UNPROVEN) if optimize == "all" else PIPELINE if optimize else ():
                    graph = step(graph)
                    sizes.append((step.__name__, len(graph.nodes)))
                if self.target.ambient is not None:
                    graph = self._within_ambient(graph, self.target.ambient)
                backend = self._backend_for(graph)
                if optimize:
                    graph = offer_to_kernels(graph, backend)
                self.program = Program(graph, backend, self.placement, self.target.options)
                self.sizes = sizes
            return self.program

    def _backend_for(self, graph: Graph) -> Key:
        """The arguments' own, unless the graph or `td.jit`'s options put the work on other devices."""
        inner = (eqn for node in graph.nodes for eqn in jaxprs.calls_within(node.params))
        params = (value for call in (*graph.nodes, *inner) for value in call.params.values())
        given = (*(self.placement.inputs or ()), *(self.placement.outputs or ()))
        placed = backend_on((*given, *(const.value for const in graph.constants)))
        return (
            Key.XLA if placed not in (None, self.target.backend) or find_mesh(params) else self.target.backend
        )

    def _within_ambient(self, graph: Graph, ambient: Ambient) -> Graph:
        if ambient.selection is not None:
            note = lambda *choice: self.chosen.setdefault(choice)
            ambient = ambient._replace(selection=ambient.selection._replace(note=note))
        with core.set_current_trace(core.eval_trace):
            new = from_jaxpr(jaxprs.stage(within(ambient, graph), [var.aval for var in graph.inputs]))
        return Graph(new.inputs, new.nodes, new.outputs, graph.name)

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if self.target.ambient is not None:
            with core.set_current_trace(core.eval_trace):
                return (self.program or self.prepare()).run(inputs)
        trace = core.current_trace()
        if isinstance(trace, Scope) and (trace.watches(inputs) or trace.state.backend):
            body = self._with_composites if Key.PreDispatch in trace.keys else self._as_recorded
            return body(*inputs)  # type: ignore[no-any-return]
        return (self.program or self.prepare()).run(inputs)

    @functools.cached_property
    def _as_recorded(self) -> Any:
        return self._for_a_scope(self.recorded)

    @functools.cached_property
    def _with_composites(self) -> Any:
        return self._for_a_scope(recognition.recognise(self.recorded))

    def _for_a_scope(self, graph: Graph) -> Any:
        """A `jit` for a scope to enter. One cannot return a mutable array."""
        run = lambda *args: interpret(graph, args)
        return run if graph._returns_refs else self.placement._replace(donated=()).jit(run, graph.name)


class _Entry(NamedTuple):
    segment: Segment
    fixed: dict[int, Hashable]
    """The operands that are constants of the segment, by position, with their values' keys."""


class SegmentCache:
    """One function's most recently used segments, by structure."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self.misses = 0

    def find(self, graph_key: GraphKey, target: Target, *, steady: bool) -> tuple[Segment, list[Atom]]:
        """A segment that evaluates `graph_key`, and its inputs.

        Numbers and NumPy arrays are inputs, unless a composite is recognised by them or they are expected to
        be `steady`. Even then, one that is seen to change is an input from then on.
        """
        key, operands = (graph_key.key, target.backend, target.context, target.ambient), graph_key.operands
        with lock:
            entry = self._entries.get(key)
            if entry is None:
                on_host = {index for index, atom in enumerate(operands) if _is_on_host(atom)}
                wanted = on_host if steady or not on_host else _in_composites(graph_key, on_host)
                fixed = {index: _value_key(operands[index]) for index in wanted}
            else:
                fixed = {i: value for i, value in entry.fixed.items() if _value_key(operands[i]) == value}
            if entry is None or len(fixed) < len(entry.fixed):
                self.misses += 1
                entry = self._entries[key] = _Entry(
                    Segment(graph_key.graph(target.name, fixed), target), fixed
                )
                if len(self._entries) > MAX_SEGMENTS:
                    self._entries.popitem(last=False)
            self._entries.move_to_end(key)
        return entry.segment, [atom for index, atom in enumerate(operands) if index not in fixed]

    def __len__(self) -> int:
        return len(self._entries)


def _is_on_host(atom: Atom) -> bool:
    return isinstance(atom, Const) and structure.is_on_host(atom.value)


def _value_key(atom: Any) -> Hashable:
    return structure.EXACT.constant(atom.value) if _is_on_host(atom) else None


def _in_composites(graph_key: GraphKey, on_host: set[int]) -> set[int]:
    """Those operands that are, or go into, the constants of a composite: its scale, its epsilon, its mask."""
    graph = remove_dead_code(inline_calls(graph_key.graph("search", on_host)))
    sources: dict[Atom, set[int]] = {graph_key.operands[index]: {index} for index in on_host}
    for node in graph.nodes:
        if node.kind in EVALUATED and all(isinstance(a, Const) or a in sources for a in node.inputs):
            sources[node.outputs[0]] = set().union(*(sources.get(atom, ()) for atom in node.inputs))
    members = (node for match, _ in recognition.find(graph).values() for node in (match.root, *match.inner))
    return set().union(*(sources.get(atom, ()) for node in members for atom in node.inputs))
