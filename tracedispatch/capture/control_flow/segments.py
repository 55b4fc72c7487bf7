"""Segments: the graphs that run between two reads of a value, and the cache that shares them."""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tracedispatch._jax import core, jaxprs, structure
from tracedispatch._jax.placement import find_mesh
from tracedispatch._util.lru import LRU
from tracedispatch.autodiff.rederivation import rederive
from tracedispatch.compile.kernel_selection import Chosen, offer_to_kernels
from tracedispatch.compile.kernels import Placement
from tracedispatch.compile.lock import compile_lock
from tracedispatch.compile.memory_limit import Fitter
from tracedispatch.compile.options import CompileOptions
from tracedispatch.compile.pipeline import passes
from tracedispatch.compile.program import Program
from tracedispatch.dispatch.autocast import casts_whole
from tracedispatch.dispatch.backend import backend_on
from tracedispatch.dispatch.guards import within
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.scope import Scope
from tracedispatch.dispatch.state import Ambient
from tracedispatch.graph.graph import Graph, from_jaxpr, interpret
from tracedispatch.graph.key import GraphKey
from tracedispatch.graph.nodes import Atom, Const
from tracedispatch.memory.losses import chunk_losses
from tracedispatch.memory.notes import Notes
from tracedispatch.rewrite import recognition
from tracedispatch.rewrite.cleanup import remove_dead_code
from tracedispatch.rewrite.constants import EVALUATED
from tracedispatch.rewrite.inlining import inline_calls
from tracedispatch.rewrite.rewriting import Log, Rewriting

MAX_SEGMENTS = 512
_MAX_ARRAYS = 4
LARGE = 2**20
"""Bytes. A larger NumPy array is not copied for each call."""

_ANYWHERE = Placement()


class Target(NamedTuple):
    """What all the segments of a plan are compiled for."""

    name: str
    backend: Key
    context: Hashable
    options: CompileOptions
    ambient: Ambient | None = None
    rewriting: Rewriting | None = None


class Segment:
    """A graph as it was recorded, and the program made from it when that is first needed."""

    def __init__(self, graph: Graph, target: Target, placement: Placement = _ANYWHERE) -> None:
        self._graph = graph
        self.target = target
        self.placement = placement
        self.sizes: list[tuple[str, int]] = []
        """The number of nodes after each pass."""
        self.program: Program | None = None
        """Under a memory limit, the one that was last fitted to it."""
        self.memory_notes: Notes = []
        self.chosen: Chosen = {}
        """What the operators got from an added backend."""
        self.rewrite_log: Log = Counter()
        self._rewritten: Graph | None = None
        self._for_scopes: dict[bool, Any] = {}
        self._optimised: Graph | None = None
        self._unlimited: Program | None = None
        self._fitted: dict[Hashable, Program] = {}
        self.limit_notes: Notes = []

    @functools.cached_property
    def recorded(self) -> Graph:
        if any(node.kind == "jit" for node in self._graph.nodes):
            self._graph = inline_calls(self._graph)
        return self._graph

    @property
    def rewritten(self) -> Graph:
        """With the user's rewrites, which hold however it is run."""
        if (rewriting := self.target.rewriting) is None:
            return self.recorded
        if self._rewritten is None:
            log: Log = Counter()
            with core.set_current_trace(core.eval_trace):
                self._rewritten, self.rewrite_log = rewriting.apply(self.recorded, log), log
        return self._rewritten

    @functools.cached_property
    def rederived(self) -> Graph:
        """With the default formulas in what JAX has differentiated. Autocast is to see the parts."""
        if not self.target.options.optimize or self._is_cast:
            return self.rewritten
        with core.set_current_trace(core.eval_trace):
            return rederive(self.rewritten)

    @property
    def _is_cast(self) -> bool:
        return self.target.ambient is not None and self.target.ambient.policy is not None

    def prepare(self) -> Program:
        """The program without a memory limit. It has all its derivative rules, as a transformation needs."""
        with compile_lock:
            if self._unlimited is None:
                graph, sizes, optimize = self.rederived, [], self.target.options.optimize
                wanted = recognition.Composites(lambda op, _: not self._is_cast or casts_whole(op))
                for step in passes(optimize, wanted):
                    graph = step(graph)
                    sizes.append((step.__name__, len(graph.nodes)))
                if self.target.ambient is not None:
                    graph = self._within_ambient(graph, self.target.ambient)
                backend, notes = self._backend_for(graph), Notes()
                if optimize and backend is not Key.XLA:  # XLA may have sharded the rows
                    with core.set_current_trace(core.eval_trace):
                        graph = chunk_losses(graph, backend, notes)
                self._optimised = graph
                self._unlimited = self.program = self._build(
                    backend, graph, self.placement, self.target.options
                )
                self.sizes, self.memory_notes = sizes, notes
            return self._unlimited

    def _build(self, backend: Key, graph: Graph, placement: Placement, options: CompileOptions) -> Program:
        return Program(
            offer_to_kernels(graph, backend) if options.optimize else graph, backend, placement, options
        )

    def program_for(self, inputs: Sequence[Any]) -> Program:
        """The one that is evaluated on these arrays, or on arrays of these types."""
        program = self._unlimited or self.prepare()
        if self.target.options.memory_limit is None:
            return program
        key = tuple(getattr(x, "sharding", None) for x in inputs) if program.backend is Key.XLA else ()
        if key not in self._fitted:
            assert self._optimised is not None
            with compile_lock, core.set_current_trace(core.eval_trace):
                build = functools.partial(self._build, program.backend)
                fitter = Fitter(build, self.placement, self.target.options, inputs, program.platform)
                fitted = fitter.fit(self._optimised)
                self.program, self.limit_notes = self._fitted.setdefault(key, fitted.program), fitted.notes
        return self._fitted[key]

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
                return self.program_for(inputs).run(inputs)
        trace = core.current_trace()
        if isinstance(trace, Scope) and (trace.watches(inputs) or trace.state.backend):
            return self._for_a_scope(Key.PreDispatch in trace.keys)(*inputs)  # type: ignore[no-any-return]
        return (self.program_for(inputs) if core.is_evaluating() else self._unlimited or self.prepare()).run(
            inputs
        )

    def _for_a_scope(self, with_composites: bool) -> Any:
        """A `jit` for a scope to enter. One cannot return a mutable array."""
        if with_composites not in self._for_scopes:
            graph = recognition.recognise(self.rewritten) if with_composites else self.rewritten
            run = lambda *args: interpret(graph, args)
            body = run if graph._returns_refs else self.placement._replace(donated=()).jit(run, graph.name)
            self._for_scopes.setdefault(with_composites, body)
        return self._for_scopes[with_composites]


class _Entry(NamedTuple):
    segment: Segment
    fixed: dict[int, Hashable]
    """The operands that are constants of the segment, by position, with their values' keys."""


class SegmentCache:
    """One function's most recently used segments, by structure."""

    def __init__(self) -> None:
        self._entries: LRU[_Entry] = LRU(MAX_SEGMENTS)
        self._lock = threading.RLock()
        self._arrays: LRU[Any] = LRU(_MAX_ARRAYS)
        self.misses = 0

    def find(self, graph_key: GraphKey, target: Target, *, steady: bool) -> tuple[Segment, list[Atom]]:
        """A segment that evaluates `graph_key`, and its inputs.

        Numbers and NumPy arrays are inputs, unless a composite is recognised by them or they are expected to
        be `steady`. Even then, one that is seen to change is an input from then on.
        """
        key, operands = (graph_key.key, target.backend, target.context, target.ambient), graph_key.operands
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                on_host = {index for index, atom in enumerate(operands) if _is_on_host(atom)}
                wanted = on_host if steady or not on_host else _in_matches(graph_key, on_host, target)
                fixed = {index: _value_key(operands[index]) for index in wanted}
            else:
                fixed = {i: value for i, value in entry.fixed.items() if _value_key(operands[i]) == value}
            if entry is None or len(fixed) < len(entry.fixed):
                self.misses += 1
                entry = self._entries.put(
                    key, _Entry(Segment(graph_key.graph(target.name, fixed), target), fixed)
                )
        return entry.segment, [atom for index, atom in enumerate(operands) if index not in fixed]

    def on_device(self, array: np.ndarray) -> Any:
        """A copy of a NumPy array. The last one serves while the array has not changed."""
        key = array.ctypes.data, array.strides, core.typeof(array), core.tracing_context()
        known = self._arrays.get(key)
        if known is None or not _same_bytes(np.asarray(known), np.asarray(array)):
            known = self._arrays.put(key, jax.device_put(np.array(array, order="C")))
        return known

    def __len__(self) -> int:
        return len(self._entries)


def _same_bytes(first: np.ndarray, second: np.ndarray) -> bool:
    """Piece by piece, so that nothing as large is made."""
    word = np.uint64 if first.nbytes % 8 == 0 else np.uint8
    one, other = (array.ravel().view(np.uint8).view(word) for array in (first, second))
    step = LARGE // 8
    return all(np.array_equal(one[at : at + step], other[at : at + step]) for at in range(0, len(one), step))


def _is_on_host(atom: Atom) -> bool:
    """A large array is always an input, so that its contents are neither hashed nor kept."""
    return (
        isinstance(atom, Const)
        and structure.is_on_host(atom.value)
        and getattr(atom.value, "nbytes", 0) <= LARGE
    )


def _value_key(atom: Any) -> Hashable:
    return structure.EXACT.constant(atom.value) if _is_on_host(atom) else None


def _in_matches(graph_key: GraphKey, on_host: set[int], target: Target) -> set[int]:
    """Those operands that are, or go into, the constants of a match: its scale, its epsilon, its mask."""
    graph = remove_dead_code(inline_calls(graph_key.graph("search", on_host)))
    sources: dict[Atom, set[int]] = {graph_key.operands[index]: {index} for index in on_host}
    for node in graph.nodes:
        if node.kind in EVALUATED and all(isinstance(a, Const) or a in sources for a in node.inputs):
            sources[node.outputs[0]] = set().union(*(sources.get(atom, ()) for atom in node.inputs))
    rounds = [recognition.Composites()]
    found = (
        target.rewriting.find(graph, Counter(), rounds)
        if target.rewriting
        else recognition.find(graph, rounds)
    )
    members = (node for each in found.values() for node in (each.match.root, *each.match.inner))
    return set().union(*(sources.get(atom, ()) for node in members for atom in node.inputs))
