"""Estimates by which choices are compared: of a node's work, and of the memory that a graph holds.

Only XLA knows what it fuses and in which order it runs the rest, so its account has the last word.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import jax

from tracedispatch._jax import bodies, jaxprs
from tracedispatch._util.lru import LRU
from tracedispatch.dispatch.costs import flops, size_in_bytes
from tracedispatch.dispatch.defined import decomposition
from tracedispatch.dispatch.kinds import VIEWS
from tracedispatch.dispatch.operator import is_composite
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.nodes import Atom, Node, Var
from tracedispatch.graph.rewriter import without_lines
from tracedispatch.memory.cuts import ELEMENTWISE, REDUCTIONS
from tracedispatch.rewrite.cleanup import remove_dead_code

FLOPS_PER_BYTE = 16
"""The arithmetic that takes as long as moving a byte. A CPU has about this, and an accelerator more."""

_NOT_STORED = VIEWS | {"iota", "optimization_barrier", "stop_gradient", "name"}
_FUSE_OPERANDS = ELEMENTWISE | REDUCTIONS
_composites: LRU[Graph] = LRU(1024, shared=True)


def bytes_of(atom: Atom) -> int:
    size = size_in_bytes(atom.aval)
    return size if isinstance(size, int) else 0


def bodies_of(node: Node) -> Iterator[Graph]:
    if node.kind in bodies.WITH_BODIES | bodies.CUSTOM_DERIVATIVES or node.kind == "shard_map":
        yield from map(from_jaxpr, jaxprs.nested(node.params))


def decomposed(node: Node) -> Graph | None:
    """A composite's parts."""
    if not is_composite(node.op) or (fn := decomposition(node.op, node.params)) is None:
        return None
    stage = lambda: jaxprs.stage(lambda *xs: jax.tree.leaves(fn(*xs)), [x.aval for x in node.inputs])
    with node.origin.configured():
        return _composites.get_or_make(node.key, lambda: without_lines(remove_dead_code(from_jaxpr(stage()))))


def flops_of(node: Node) -> int:
    """A while loop counts as one iteration, and a cond as all its branches."""
    ins, outs = ([x.aval for x in atoms] for atoms in (node.inputs, node.outputs))
    if (count := flops(node.op, ins, outs, node.params)) is not None:
        return count
    if parts := decomposed(node):
        return total_flops(parts)
    repeats = bodies.scan(ins, node.params).length if node.kind == "scan" else 1
    return repeats * sum(map(total_flops, bodies_of(node)))


def total_flops(graph: Graph) -> int:
    return sum(map(flops_of, graph.nodes))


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
            max((Liveness(body).peak for body in bodies_of(node)), default=0) for node in graph.nodes
        ]
        """What each node's bodies hold."""
        held = [a + b for a, b in zip(itertools.accumulate(changes), self.inside)]
        self.peak: int = max(held, default=0)
        self.peak_index = held.index(self.peak) if held else 0
        self.held = held

    def read_by(self, node: Node) -> frozenset[Var]:
        return frozenset().union(*(self.stored.get(atom, ()) for atom in node.inputs))

    def at_peak(self) -> list[Var]:
        """The largest first."""
        alive = (var for var, index in self.born.items() if index <= self.peak_index <= self.last_use[var])
        return sorted(alive, key=bytes_of, reverse=True)

    def held_at_peak(self) -> list[Var]:
        """With those in the bodies of the node that then runs."""
        inside = map(Liveness, bodies_of(self.graph.nodes[self.peak_index]) if self.graph.nodes else ())
        fullest = max(inside, key=lambda live: live.peak, default=None)
        return [*self.at_peak(), *(fullest.held_at_peak() if fullest else ())]

    def work(self, node: Node) -> float:
        """In FLOPs, with its reads and writes."""
        if not any(var in self.born for var in node.outputs):
            return flops_of(node)
        return flops_of(node) + FLOPS_PER_BYTE * sum(map(bytes_of, (*node.outputs, *self.read_by(node))))


def _is_fused(node: Node, users: dict[Atom, list[Node | None]]) -> bool:
    if node.kind not in ELEMENTWISE or len(readers := set(users[node.outputs[0]])) != 1:
        return False
    return (reader := readers.pop()) is not None and reader.kind in _FUSE_OPERANDS
