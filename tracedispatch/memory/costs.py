"""Estimates of the memory that a graph holds and of a node's work, by which ways to save memory are compared.

Only XLA knows what it fuses and in which order it runs the rest, so its account has the last word.
"""

from __future__ import annotations

import itertools

from tracedispatch._jax import bodies, sizes
from tracedispatch.dispatch.axes import REDUCTIONS
from tracedispatch.dispatch.costs import size_in_bytes
from tracedispatch.dispatch.kinds import ELEMENTWISE, VIEWS
from tracedispatch.graph.bodies import bodies_of
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node, Var
from tracedispatch.graph.rules import flops_of

FLOPS_PER_BYTE = 16
"""The arithmetic that takes as long as moving a byte. A CPU has about this, and an accelerator more."""

_NOT_STORED = VIEWS | {"iota", "optimization_barrier", "stop_gradient", "name"}
_FUSE_OPERANDS = ELEMENTWISE | {f"reduce_{name}" for name in REDUCTIONS}
_RUN_BODIES = bodies.WITH_BODIES | bodies.CUSTOM_DERIVATIVES | {"shard_map"}


def bytes_of(atom: Atom) -> int:
    """0 for an array of symbolic size, which is neither chunked nor recomputed."""
    return 0 if sizes.has_symbols(atom.aval) else size_in_bytes(atom.aval)


def _bodies_run_by(node: Node) -> list[Graph]:
    """Not the function that a reduction or a scatter applies, or the body of a kernel."""
    return bodies_of(node) if node.kind in _RUN_BODIES else []


class Liveness:
    """The temporary bytes that are held while each node of a graph without dead code runs."""

    def __init__(self, graph: Graph) -> None:
        self.graph, users = graph, graph.users()
        self.stored: dict[Atom, frozenset[Var]] = {}
        """The values in memory that are read for each result: itself, unless it is fused or a view."""
        self.born: dict[Var, int] = {}
        self.last_use: dict[Var, int] = {}
        returned = set(graph.outputs)
        for node in reversed(graph.nodes):
            if node.kind in _NOT_STORED and not returned.isdisjoint(node.outputs):
                returned.update(
                    x
                    for x, y in zip(node.inputs, node.outputs)
                    if y in returned and x.aval.size == y.aval.size
                )
        for index, node in enumerate(graph.nodes):
            read = self.read_by(node)
            self.last_use.update(dict.fromkeys(read, index))
            if node.kind == "optimization_barrier":
                self.stored.update(
                    (y, self.stored.get(x, frozenset())) for x, y in zip(node.inputs, node.outputs)
                )
            elif node.kind in _NOT_STORED or _is_fused(node, users):
                self.stored[node.outputs[0]] = read
            else:
                own = [var for var in node.outputs if var not in returned]
                self.stored.update((var, frozenset([var])) for var in own)
                self.born.update(dict.fromkeys(own, index))
        changes = [0] * (len(graph.nodes) + 1)
        for var, index in self.born.items():
            changes[index] += bytes_of(var)
            changes[self.last_use.setdefault(var, index) + 1] -= bytes_of(var)
        self.inside = [
            max((Liveness(body).peak for body in _bodies_run_by(node)), default=0) for node in graph.nodes
        ]
        """For each node, the peak bytes inside its bodies."""
        held = [a + b for a, b in zip(itertools.accumulate(changes), self.inside)]
        self.peak: int = max(held, default=0)
        self.peak_index = held.index(self.peak) if held else 0
        self.held = held

    def read_by(self, node: Node) -> frozenset[Var]:
        return frozenset().union(*(self.stored.get(atom, ()) for atom in node.inputs))

    def at_peak(self) -> list[Var]:
        """The values that are held at the peak, the largest first."""
        alive = (var for var, index in self.born.items() if index <= self.peak_index <= self.last_use[var])
        return sorted(alive, key=bytes_of, reverse=True)

    def held_at_peak(self) -> list[Var]:
        """`at_peak`, and the values held inside the bodies of the node that runs at the peak."""
        inside = map(Liveness, _bodies_run_by(self.graph.nodes[self.peak_index]) if self.graph.nodes else ())
        fullest = max(inside, key=lambda live: live.peak, default=None)
        return [*self.at_peak(), *(fullest.held_at_peak() if fullest else ())]

    def work(self, node: Node) -> float:
        """A node's FLOPs, plus the FLOPs that would take as long as its reads and writes."""
        if not any(var in self.born for var in node.outputs):
            return flops_of(node)
        return flops_of(node) + FLOPS_PER_BYTE * sum(map(bytes_of, (*node.outputs, *self.read_by(node))))


def _is_fused(node: Node, users: dict[Atom, list[Node | None]]) -> bool:
    if node.kind not in ELEMENTWISE or len(readers := set(users[node.outputs[0]])) != 1:
        return False
    return (reader := readers.pop()) is not None and reader.kind in _FUSE_OPERANDS
