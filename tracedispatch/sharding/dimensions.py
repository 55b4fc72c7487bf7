"""Following each axis through a program's operators, to find the dimensions that devices could split.

Axes that the operators' axis rules tie together, directly or through other arrays, form one *dimension*: the
batch, the tokens, the model's width, one layer's heads. Dimensions that occur in arrays of the same shapes
and in the same places of matmuls, as the heads of all layers do, count as one. So repeated layers are decided
once. No name is looked at.
"""

from __future__ import annotations

import enum
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from tracedispatch._jax.partitioning import Spec
from tracedispatch.dispatch.axes import Flow
from tracedispatch.dispatch.costs import size_in_bytes
from tracedispatch.graph.nodes import Atom, Var
from tracedispatch.sharding.cost import feeding
from tracedispatch.sharding.program import MATMULS, Block, Op, Program, shape_of
from tracedispatch.sharding.state import carried_state

WHOLE = -1
"""The dimension of an axis that is never split: one of size 1, or one that a loop steps along."""

_MOST_BATCHES, _MOST_DIMENSIONS = 3, 24
_LEAST_SHARE = 0.005
"""A dimension is considered if this share of the work, or of the arguments' bytes, runs along it."""
_BATCH_SHARE = 0.6


class Role(enum.IntEnum):
    ACTIVATION = 0
    STATE = 1
    """It has a weight's axes, but no matmul waits for it: a gradient, or an optimizer's moment."""
    WEIGHT = 2


class Array(NamedTuple):
    """All that decides an array's sharding. The arrays of repeated layers have equal ones."""

    shape: tuple[int, ...]
    dimensions: tuple[int, ...]
    role: Role
    given: Spec | None
    """What the user has asked for."""
    must_divide: bool
    """JAX refuses to split an argument or a result unevenly."""


class Place(NamedTuple):
    """An operator, and where it runs."""

    op: Op
    times: int
    block: Block
    loop: Op | None


def places_in(block: Block, times: int = 1, loop: Op | None = None) -> Iterator[Place]:
    """Each operator without a body. Those in a `shard_map` are left out, since the user has split them."""
    for op in block.ops:
        if not op.blocks:
            yield Place(op, times, block, loop)
        for inner in op.blocks if op.kind != "shard_map" else ():
            yield from places_in(inner, times * op.trips, op if op.kind == "loop" else None)


class Dimensions:
    """The dimensions of a program, numbered in the order in which they first occur."""

    def __init__(self, program: Program) -> None:
        self._program, main = program, program.main
        self.places = [*places_in(main)]
        self._of, breadth = _connected(program)
        blocks = {id(place.block): (place.block, place.loop) for place in self.places}
        self.fed_to_matmuls = {atom for each in blocks.values() for atom in feeding(*each)}
        self.state = carried_state(main, self.fed_to_matmuls, self.of)
        """The argument that each result replaces, if it does."""
        self._work: dict[int, Counter[int]] = defaultdict(Counter)
        """The FLOPs and the bytes along each dimension, by the size that it has there."""
        total = self._add_up_work()
        share = lambda dimension: self._work[dimension].total() / max(total, 1)
        by_share = sorted(self._work, key=lambda each: (-round(share(each), 2), each))
        others, coupling = self._contracted() | self._of_trained_experts(), self._coupling()
        batches = [each for each in by_share if each not in others and share(each) >= _BATCH_SHARE]
        self.batches = sorted(batches, key=lambda each: (-round(share(each), 1), coupling[each]))[
            :_MOST_BATCHES
        ]
        """Those that most of the work runs along, and that no layer sums over: examples, tokens or pixels."""
        weights = [x for x in main.inputs if not set(self.batches[:1]).intersection(self.of(x))]
        self._weights = {self._axes(x) for x in weights}
        self._ends = {*main.inputs, *main.outputs}
        self.of_weights = {each for x in weights for each in self.of(x)} - {WHOLE, *self.batches}
        self.by_breadth = sorted(breadth, key=lambda each: (-breadth[each], each))
        """First is the dimension that the most bytes of arguments share, such as a transformer's width."""
        stored: Counter[int] = Counter()
        for x in main.inputs:
            stored.update(dict.fromkeys(self.of(x), size_in_bytes(x.aval)))
        least = _LEAST_SHARE * sum(size_in_bytes(x.aval) for x in main.inputs)
        self.features = [
            each
            for each in by_share
            if each not in self.batches and (share(each) >= _LEAST_SHARE or stored[each] > least)
        ][:_MOST_DIMENSIONS]
        stacked = {each for place in self.places for each in self._stacked(place.op)}
        self.experts = [each for each in self.features if each in stacked]
        """Those along which a matmul has one weight for each index."""

    def of(self, atom: Atom) -> tuple[int, ...]:
        return self._of.get(atom) or (WHOLE,) * len(shape_of(atom))

    def _axes(self, atom: Atom) -> Hashable:
        """Equal for a weight, its transpose, its gradient, and its slice in a loop over layers."""
        return tuple(sorted(each for each in zip(self.of(atom), shape_of(atom)) if each[0] != WHOLE))

    def is_weight(self, atom: Atom) -> bool:
        return self._axes(atom) in self._weights

    def array(self, atom: Atom) -> Array:
        given = self._program.pins.get(atom)
        if given is None and atom in self.state:
            return self.array(self.state[atom])
        if atom in self._program.prefixes:
            given = tuple(names or None for names in self._program.prefixes[atom][0])
        role = Role.ACTIVATION
        if self.is_weight(atom):
            role = Role.WEIGHT if atom in self.fed_to_matmuls else Role.STATE
        return Array(shape_of(atom), self.of(atom), role, given, atom in self._ends)

    def divides(self, dimension: int, devices: int) -> bool:
        """Whether so many devices can share most of the work along a dimension."""
        work = self._work[dimension]
        return 2 * sum(each for size, each in work.items() if is_even_enough(size, devices)) >= work.total()

    def _add_up_work(self) -> int:
        total = 0
        for op, times, _, _ in self.places:
            work = times * ((op.flops or 0) + sum(size_in_bytes(x.aval) for x in op.outputs))
            total += work
            sizes = {each: n for x in (*op.inputs, *op.outputs) for each, n in zip(self.of(x), shape_of(x))}
            for dimension, size in sizes.items():
                if dimension != WHOLE:
                    self._work[dimension][size] += work
        return total

    def _flowing(self, op: Op, flows: Collection[Flow | None]) -> set[int]:
        """The dimensions of an operator's operands along which it does one of these things."""
        flow_of = op.factors.flow_of if op.factors else lambda at, axis: None
        axes = ((at, *each) for at, x in enumerate(op.inputs) for each in enumerate(self.of(x)))
        return {dimension for at, axis, dimension in axes if flow_of(at, axis) in flows}

    def _contracted(self) -> set[int]:
        """Those that a layer sums over. A batched matmul, such as attention's, is no layer."""
        found: set[int] = set()
        for op, *_ in self.places:
            if op.kind in MATMULS and op.phase == "forward" and not self._shared(op):
                found |= self._flowing(op, [Flow.REDUCED])
        return found

    def _coupling(self) -> Counter[int]:
        """How many operators mix the elements along each dimension. Examples are mixed least."""
        mixing = (Flow.REDUCED, Flow.SHIFTED)
        forward = (place.op for place in self.places if place.op.phase == "forward")
        return Counter(each for op in forward for each in self._flowing(op, mixing))

    def _of_trained_experts(self) -> set[int]:
        """Those that a weight's gradient keeps, in a matmul that is batched along them."""
        trained = {self._axes(x) for x in self.state.values()}
        backward = (place.op for place in self.places if place.op.phase == "backward" and place.op.outputs)
        return {x for op in backward if self._axes(op.outputs[0]) in trained for x in self._shared(op)}

    def _shared(self, op: Op) -> set[int]:
        """The dimensions that both operands of a matmul and its result have."""
        if op.kind != "dot_general" or (f := op.factors) is None:
            return set()
        return {
            dimension
            for axis, dimension in enumerate(self.of(op.inputs[0]))
            if f.flow_of(0, axis) is Flow.PARALLEL and f.arrays[0][axis] in f.arrays[1]
        }

    def _stacked(self, op: Op) -> set[int]:
        return self._shared(op) if op.kind == "dot_general" and any(map(self.is_weight, op.inputs)) else set()


def is_even_enough(size: int, devices: int) -> bool:
    """Whether the devices divide a size, or XLA's padding of it would waste less than an eighth."""
    return size % devices == 0 or size >= 8 * devices


def _connected(program: Program) -> tuple[dict[Atom, tuple[int, ...]], dict[int, int]]:
    """Each array's dimensions, and for each dimension the most bytes of arguments that one layer's share.

    An axis that a reshape has merged from several belongs with the outermost of them.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    starts: dict[Atom, int] = {}
    count, edges = 0, list[tuple[int, int]]()
    for atom in (
        *program.main.inputs,
        *(x for op in program.main.walk() for x in op.outputs),
        *program.ties_of,
    ):
        if atom not in starts and type(atom) is Var:
            starts[atom], count = count, count + len(shape_of(atom))
    for tie in program.ties:
        first: dict[int, int] = {}
        for atom, axes in zip(tie.arrays, tie.factors.arrays):
            for axis, factors in enumerate(axes if atom in starts and not tie.barred else ()):
                if (
                    major := next((each for each in factors if tie.factors.sizes[each] > 1), None)
                ) is not None:
                    edges.append((starts[atom] + axis, first.setdefault(major, starts[atom] + axis)))
    if not edges:
        return {}, {}
    graph = coo_array(([True] * len(edges), tuple(zip(*edges))), shape=(count, count))
    labels = connected_components(graph, directed=False)[1].tolist()
    own = {atom: labels[start : start + len(shape_of(atom))] for atom, start in starts.items()}
    stepped = {own[x][0] for op in program.main.walk() for x in _stepped_through(op) if x in own}
    occurrences: dict[int, set[Hashable]] = defaultdict(set)
    for atom, each in own.items():
        for axis, label in enumerate(each):
            if shape_of(atom)[axis] > 1 and label not in stepped:
                occurrences[label].add((shape_of(atom), axis))
    for op in (each for each in program.main.walk() if each.kind in MATMULS):
        for position, atom in enumerate((*op.inputs, *op.outputs)):
            for axis, label in enumerate(own.get(atom, ())):
                if label in occurrences:
                    occurrences[label].add((op.phase, position, axis))
    numbers: dict[Hashable, int] = {}
    number = {label: numbers.setdefault(frozenset(each), len(numbers)) for label, each in occurrences.items()}
    held: Counter[int] = Counter()
    for x in program.main.inputs:
        held.update(dict.fromkeys(own[x], math.prod(shape_of(x))))
    breadth = dict.fromkeys(numbers.values(), 0)
    for label, dimension in number.items():
        breadth[dimension] = max(breadth[dimension], held[label])
    return {atom: tuple(number.get(label, WHOLE) for label in each) for atom, each in own.items()}, breadth


def _stepped_through(op: Op) -> Sequence[Atom]:
    """The arrays of which a loop reads or writes one slice in each iteration."""
    return (*op.inputs[op.consts + op.carries :], *op.outputs[op.carries :]) if op.kind == "loop" else ()
