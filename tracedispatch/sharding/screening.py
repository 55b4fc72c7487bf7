"""A quick form of the cost model, by which a search can compare a thousand strategies.

Operators that differ only in their layer are timed once. Each array is taken to have the sharding that the
strategy gives it, so nothing is propagated, and nothing is scheduled.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tracedispatch._jax.shardy import Split
from tracedispatch.graph.nodes import Atom
from tracedispatch.sharding.cost import added_up
from tracedispatch.sharding.dimensions import Array, Dimensions
from tracedispatch.sharding.model import FUSED, Model, edges, is_heavy
from tracedispatch.sharding.partition import Collective, resharding
from tracedispatch.sharding.program import Op, shape_of
from tracedispatch.sharding.strategies import Strategy, split_under

_STORED = 0.25
"""The share of the elementwise results that is taken to pass through memory, the rest being fused."""


class Rough(NamedTuple):
    seconds: float
    peak: float


@dataclasses.dataclass
class _Repeated:
    """An operator, standing for all that are like it."""

    op: Op
    arrays: tuple[int, ...]
    """The numbers of its operands' and its results' `Array`s."""
    times: int
    moves: list[float]
    """How often each array would be resharded. Operators that read one array share its all-gather."""


class Screening:
    def __init__(
        self, dimensions: Dimensions, logits: set[Atom], at_peak: Sequence[tuple[Atom, int]]
    ) -> None:
        """`at_peak` are the arrays that fill the memory of one device that has the whole step."""
        self._dimensions = dimensions
        numbers: dict[Array, int] = {}
        number = functools.cache(lambda atom: numbers.setdefault(dimensions.array(atom), len(numbers)))
        found: dict[Hashable, _Repeated] = {}
        way = lambda op, x: (x, op.phase, is_heavy(op))
        readers = Counter(way(place.op, x) for place in dimensions.places for x in place.op.inputs)
        summed_once = self._summed_after_loops()
        for op, times, _, loop in dimensions.places:
            atoms = (*op.inputs, *op.outputs)
            if not any(map(shape_of, atoms)):
                continue
            arrays, f = tuple(map(number, atoms)), op.factors
            traits = [(getattr(x.aval, "dtype", None), x in logits) for x in atoms]
            waits = any(x in dimensions.fed_to_matmuls for x in op.outputs)
            key = op.kind, op.flops, op.phase, waits, arrays, *traits, f and (*map(tuple, f.arrays), *f.flows)
            each = found.setdefault(key, _Repeated(op, arrays, 0, [0.0] * len(atoms)))
            each.times += times
            for at, x in enumerate(atoms):
                sharing = readers[way(op, x)] if at < len(op.inputs) else 1
                each.moves[at] += times / sharing / (max(loop.trips, 1) if loop and x in summed_once else 1)
        self._repeated = [*found.values()]
        self._at_peak: Counter[int] = Counter()
        for atom, size in at_peak:
            self._at_peak[number(atom)] += size
        self._logits: Counter[int] = Counter()
        for atom in logits:
            self._logits[number(atom)] = max(self._logits[number(atom)], math.prod(shape_of(atom)))
        self._arrays = [*numbers]
        self._known: dict[Hashable, tuple[float, float]] = {}

    def _summed_after_loops(self) -> set[Atom]:
        loops = {
            id(place.block): (place.block, place.loop) for place in self._dimensions.places if place.loop
        }
        uses = lambda block: Counter(x for op in block.ops for x in set(op.inputs))
        return {x for block, loop in loops.values() for x in added_up(block, loop, uses(block))}

    def splits(self, strategy: Strategy) -> tuple[Split, ...]:
        """Strategies with equal ones are the same."""
        return tuple(split_under(strategy, array, self._dimensions) for array in self._arrays)

    def splits_attention(self, strategy: Strategy) -> bool:
        """Whether attention's queries or keys are split, so that no flash kernel can compute it."""
        sizes = {axis.name: axis.size for axis in strategy}
        for array in (self._arrays[number] for number in self._logits):
            for at, names in enumerate(split_under(strategy, array, self._dimensions)):
                is_sequence = array.dimensions.count(array.dimensions[at]) > 1 or at == len(array.shape) - 1
                if is_sequence and any(sizes[name] > 1 for name in names):
                    return True
        return False

    def rough(self, splits: Sequence[Split], model: Model, sizes: dict[str, int]) -> Rough:
        work = sent = 0.0
        for number, each in enumerate(self._repeated):
            key = model, number, (own := tuple([splits[at] for at in each.arrays]))
            if (known := self._known.get(key)) is None:
                known = self._known[key] = self._seconds(each, own, model)
            work, sent = work + known[0], sent + known[1]
        devices = lambda at: math.prod(sizes[name] for names in splits[at] for name in names)
        peak = sum(size / devices(at) for at, size in self._at_peak.items())
        if not model.logits:  # attention as written holds its logits, their softmax and a gradient
            peak += 3 * 4 * max((size / devices(at) for at, size in self._logits.items()), default=0)
        return Rough(max(work + (1 - model.constants.overlap) * sent, sent), peak)

    def _seconds(self, each: _Repeated, splits: Sequence[Split], model: Model) -> tuple[float, float]:
        """The time of all its calls, and that of their collectives."""
        op, parts = each.op, model.links.parts
        atoms, count = (*op.inputs, *op.outputs), len(op.inputs)
        given = [tuple(tuple(x for name in names for x in parts[name]) for names in own) for own in splits]
        split = model.split(op, given)
        steps: list[tuple[Collective, Atom, int, float]] = []
        for at, (atom, own, to) in enumerate(zip(atoms, given, split.shardings)):
            if op.kind == "same":
                own, to = (own, given[-1]) if at < count else (own, own)
            ends = (own, to) if at < count else (to, own, split.summed)
            widest = model.widest_sent(op) if at < count else 16
            steps += ((step, atom, widest, each.moves[at]) for step in resharding(shape_of(atom), *ends))
        if edge := edges(op, split):
            steps.append((edge, atoms[-1], 16, each.times))
        sent = 0.0
        for step, atom, widest, times in steps:
            if step.group and (itemsize := min(model.itemsize(atom), widest)):
                least, seconds = model.seconds(step, itemsize)
                is_combined = step.kind == "all-reduce" and atom not in self._dimensions.fed_to_matmuls
                sent += times * (least / model.constants.link if is_combined else seconds)
        if op.kind == "same":
            return 0.0, sent
        moved = [
            model.bytes(x, to) / model.bandwidth / model.constants.memory
            for x, to in zip(atoms, split.shardings)
        ]
        if is_heavy(op):
            return each.times * max(model.matmul_seconds(op, split)[1], sum(moved)), sent
        traffic = (
            _STORED * sum(moved[count:])
            if op.kind in FUSED
            else min(sum(moved), 2 * sum(moved[1:]) or math.inf)
        )
        return each.times * max(model.flops_of(op, split) / model.vector_flops, traffic), sent
