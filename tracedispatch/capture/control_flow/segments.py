"""Segments: the graphs that run between two reads of a value, and the cache that shares them."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np

from tracedispatch._jax import core, structure
from tracedispatch._util.lru import LRU
from tracedispatch.compile.kernels import Placement
from tracedispatch.compile.options import CompileOptions
from tracedispatch.compile.program import Program, compile_graph
from tracedispatch.dispatch.state import Ambient
from tracedispatch.dispatch.target import Target
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.key import GraphKey
from tracedispatch.graph.nodes import Atom, Const
from tracedispatch.rewrite import recognition
from tracedispatch.rewrite.cleanup import remove_dead_code
from tracedispatch.rewrite.constants import EVALUATED
from tracedispatch.rewrite.inlining import inline_calls
from tracedispatch.rewrite.rewriting import Rewriting, recording_for

MAX_SEGMENTS = 512
_MAX_ARRAYS = 4
LARGE = 2**20
"""Bytes. A larger NumPy array is not copied for each call."""

_ANYWHERE = Placement()


class Compiler(NamedTuple):
    """What all the segments of a plan are compiled with."""

    name: str
    target: Target
    settings: Hashable
    """JAX's, when the plan was made."""
    options: CompileOptions
    ambient: Ambient | None = None
    rewriting: Rewriting | None = None

    def recording(self) -> AbstractContextManager[None]:
        """The scope in which the function is recorded. It tells `td.grad` what will become of the graph."""
        return recording_for(self.rewriting, optimised=bool(self.options.optimize) and self.ambient is None)

    def compile(self, graph: Graph, placement: Placement = _ANYWHERE) -> Program:
        return compile_graph(
            graph, self.target, self.options, placement, ambient=self.ambient, rewriting=self.rewriting
        )


class _Entry(NamedTuple):
    segment: Program
    fixed: dict[int, Hashable]
    """The operands that are constants of the segment, by position, with their values' keys."""


class SegmentCache:
    """One function's most recently used segments, by structure."""

    def __init__(self) -> None:
        self._entries: LRU[_Entry] = LRU(MAX_SEGMENTS)
        self._lock = threading.RLock()
        self._arrays: LRU[Any] = LRU(_MAX_ARRAYS)
        self.misses = 0

    def find(self, graph_key: GraphKey, compiler: Compiler, *, steady: bool) -> tuple[Program, list[Atom]]:
        """A segment that evaluates `graph_key`, and its inputs.

        Python numbers and NumPy arrays become inputs, so that a new value needs no compilation. They stay
        constants if a composite is recognised by them, as by an epsilon, or if they are expected to be
        `steady`. One that changes all the same becomes an input from then on.
        """
        key, operands = (
            (graph_key.key, compiler.target, compiler.settings, compiler.ambient),
            graph_key.operands,
        )
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                on_host = {index for index, atom in enumerate(operands) if _is_on_host(atom)}
                wanted = (
                    on_host if steady or not on_host else _in_matches(graph_key, on_host, compiler.rewriting)
                )
                fixed = {index: _value_key(operands[index]) for index in wanted}
            else:
                fixed = {i: value for i, value in entry.fixed.items() if _value_key(operands[i]) == value}
            if entry is None or len(fixed) < len(entry.fixed):
                self.misses += 1
                entry = self._entries.put(
                    key, _Entry(compiler.compile(graph_key.graph(compiler.name, fixed)), fixed)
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
    """Compared in pieces, so that no temporary is as large as the arrays."""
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


def _in_matches(graph_key: GraphKey, on_host: set[int], rewriting: Rewriting | None) -> set[int]:
    """The operands that a composite or a rewrite is recognised by, such as a scale, an epsilon or a mask."""
    graph = remove_dead_code(inline_calls(graph_key.graph("search", on_host)))
    sources: dict[Atom, set[int]] = {graph_key.operands[index]: {index} for index in on_host}
    for node in graph.nodes:
        if node.kind in EVALUATED and all(isinstance(a, Const) or a in sources for a in node.inputs):
            sources[node.outputs[0]] = set().union(*(sources.get(atom, ()) for atom in node.inputs))
    rounds = [recognition.Composites()]
    found = rewriting.find(graph, Counter(), rounds) if rewriting else recognition.find(graph, rounds)
    members = (node for each in found.values() for node in (each.match.root, *each.match.inner))
    return set().union(*(sources.get(atom, ()) for node in members for atom in node.inputs))
