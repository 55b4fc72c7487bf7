"""The search for a mesh and for shardings, which `td.jit(shard=True)` and `td.rank_shardings` share.

Many strategies are screened on each mesh. The best are then written as shardings of the arguments, the
results and the matmuls, from which all others propagate as they will in XLA, and get the full cost model.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tracedispatch._jax.mesh_types import decides_sharding
from tracedispatch._jax.shardy import Split
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom
from tracedispatch.graph.pins import can_be_pinned
from tracedispatch.sharding.attention import causal_in, logits_in
from tracedispatch.sharding.cost import Cost, cost_of
from tracedispatch.sharding.dimensions import Dimensions
from tracedispatch.sharding.links import Links
from tracedispatch.sharding.model import Model
from tracedispatch.sharding.program import Op, Program
from tracedispatch.sharding.propagation import Shardings
from tracedispatch.sharding.screening import Rough, Screening
from tracedispatch.sharding.slices import Slice
from tracedispatch.sharding.strategies import (
    EVERYTHING,
    NOTHING,
    OPTIMIZER_STATE,
    MeshAxis,
    Strategy,
    mesh_shape,
    split_under,
)

AXES = ("data", "fsdp", "tensor")

MOST_TENSOR = 32
_REFINED = 4
"""On how many of the best meshes every axis is searched."""
_FINALISTS = range(3, 13)
_OPERATORS_COSTED = 150_000
"""A longer program gets fewer finalists, so that their operators add up to about this many."""
_LEAST_GAIN = 0.002
"""The share of the time that a more complicated strategy must save."""
_TIED = 1.01
"""The model cannot tell times apart that are this close, so among those the least communication wins."""


class Candidate(NamedTuple):
    strategy: Strategy
    pins: dict[Atom, Split]
    """The shardings to ask for, of arrays of the search's `program`."""
    model: Model
    cost: Cost

    @property
    def has_flash(self) -> bool:
        """Whether attention is counted as a flash kernel."""
        return bool(self.model.logits)

    @property
    def seconds(self) -> float:
        return self.cost.seconds.total()


def arrangements(devices: int) -> Iterator[dict[str, int]]:
    """Every mesh of so many devices, those with the smallest tensor axis first."""
    divisors = lambda number: (each for each in range(1, number + 1) if number % each == 0)
    for tensor in divisors(devices):
        for data in divisors(devices // tensor):
            yield dict(zip(AXES, (data, devices // tensor // data, tensor)))


class Search:
    """Finds the quickest strategies for a graph that need at most `capacity` bytes on each device."""

    def __init__(
        self,
        graph: Graph,
        program: Program,
        target: Slice,
        capacity: float,
        *,
        flash: bool,
        mesh: Mapping[str, int] | None = None,
    ) -> None:
        """`program` is of `graph`. If the user has given a `mesh`, only what its axes split is chosen."""
        self.program, self.target, self.capacity, self._mesh = program, target, capacity, mesh
        self.dimensions = Dimensions(program)
        self._logits = logits_in(program) if flash else set()
        self._causal = causal_in(graph.nodes) if self._logits else set()
        self._pinnable = can_be_pinned(graph)
        self._models: dict[Hashable, Model] = {}
        self._screened: dict[Strategy, Rough] = {}
        self._costed: dict[Strategy, Candidate] = {}
        whole = self._model(self._meshes[0], True)
        at_peak = cost_of(program, Shardings(program, whole.links, None), whole).at_peak
        self._screening = Screening(self.dimensions, self._logits, at_peak)

    def _model(self, mesh: Mapping[str, int], flash: bool) -> Model:
        if (key := (flash, *mesh.items())) not in self._models:
            attention = (self._logits, self._causal) if flash else ()
            self._models[key] = Model(Links(self.target, mesh), *attention)
        return self._models[key]

    @functools.cached_property
    def _meshes(self) -> list[dict[str, int]]:
        """Those whose data and fsdp axes have a batch to split."""
        if self._mesh is not None:
            return [dict(self._mesh)]
        found = [x for x in arrangements(self.target.devices) if self._batches_for(x["data"], x["fsdp"])]
        return [mesh for mesh in found if mesh["tensor"] <= MOST_TENSOR] or found

    def _batches_for(self, data: int, fsdp: int) -> list[tuple[tuple[int, ...], ...]]:
        """The dimensions that a data and an fsdp axis of these sizes can split."""
        batches, divides = self.dimensions.batches, self.dimensions.divides
        if data == fsdp == 1:
            return [(tuple(batches[:1]),) * 2]
        pairs = itertools.product(batches, repeat=2)
        return [
            ((a,), (b,))
            for a, b in pairs
            if (
                divides(a, data * fsdp)
                if a == b
                else min(data, fsdp) > 1 and divides(a, data) and divides(b, fsdp)
            )
        ]

    def _rough(self, strategy: Strategy) -> Rough:
        if strategy not in self._screened:
            mesh, screening = mesh_shape(strategy), self._screening
            model = self._model(mesh, not screening.splits_attention(strategy))
            self._screened[strategy] = screening.rough(screening.splits(strategy), model, mesh)
        return self._screened[strategy]

    def _penalised(self, seconds: float, peak: float) -> float:
        """Memory that is over the capacity counts as time, since the peak is only roughly known."""
        return seconds * max(1, peak / self.capacity) ** 2

    def _score(self, strategy: Strategy) -> float:
        return self._penalised(*self._rough(strategy))

    def _improved(
        self, strategy: Strategy, names: Sequence[str], dimensions: Sequence[int] | None = None
    ) -> Strategy:
        """Change one thing about one of the named axes at a time, for as long as that helps."""
        complexity = lambda axis: len(axis.dimensions) + len(axis.stores)
        for _ in range(3):
            start = strategy
            for at in (at for at, axis in enumerate(strategy) if axis.name in names and axis.size > 1):
                for dimension in (*(dimensions or self._dimensions_for(strategy[at])), None):
                    for axis in self._changed(strategy[at], dimension):
                        other = (*strategy[:at], axis, *strategy[at + 1 :])
                        is_simpler = complexity(axis) < complexity(strategy[at])
                        gain = 1 + _LEAST_GAIN / 4 if is_simpler else 1 - _LEAST_GAIN
                        if self._score(other) < gain * self._score(strategy):
                            strategy = other
            if strategy == start:
                break
        return strategy

    def _dimensions_for(self, axis: MeshAxis) -> list[int]:
        found = self.dimensions
        if self._mesh is not None:
            return [*found.features, *found.batches]
        # The examples are left to the other two axes, or a tensor axis could become one of those.
        return {"fsdp": found.experts, "tensor": [*found.features, *found.batches[1:]]}.get(axis.name, [])

    def _changed(self, axis: MeshAxis, dimension: int | None) -> Iterator[MeshAxis]:
        """The axis without a dimension, with it last and with it first. For None, storing other arrays."""
        if dimension is None:
            allowed = {"data": (NOTHING, OPTIMIZER_STATE), "fsdp": ()} if self._mesh is None else {}
            ways = allowed.get(axis.name, (NOTHING, OPTIMIZER_STATE, EVERYTHING))
            yield from (axis._replace(stores=each) for each in ways)
        else:
            rest = tuple(each for each in axis.dimensions if each != dimension)
            orders = dict.fromkeys([rest, (*rest, dimension), (dimension, *rest)])
            yield from (axis._replace(dimensions=each) for each in orders)

    def _on_the_given_mesh(self) -> Strategy:
        """Each axis starts from what the user's shardings already split along it, or else from nothing."""
        assert self._mesh is not None
        found, given = self.dimensions, {name: dict[int, None]() for name in self._mesh}
        for atom, spec in (
            *self.program.pins.items(),
            *((x, each[0]) for x, each in self.program.prefixes.items()),
        ):
            for dimension, names in zip(found.of(atom), spec):
                for name in names or ():
                    given[name][dimension] = None
        batches_first = lambda name: tuple(sorted(given[name], key=lambda each: each not in found.batches))
        start = tuple(MeshAxis(name, size, batches_first(name)) for name, size in self._mesh.items())
        starts = [start]
        for at, axis in enumerate(start):
            for order in (tuple(found.batches[:1]), (*found.batches[:1], *axis.dimensions)):
                starts.append((*start[:at], axis._replace(dimensions=order), *start[at + 1 :]))
        return min((self._improved(each, [*self._mesh]) for each in dict.fromkeys(starts)), key=self._score)

    @functools.cached_property
    def best_on_each_mesh(self) -> list[Strategy]:
        """By the screening, the best first."""
        if self._mesh is not None:
            return [self._on_the_given_mesh()]
        found, tensors = [], dict[int, MeshAxis]()
        for data, fsdp, size in (mesh.values() for mesh in self._meshes):
            tensor = tensors.get(size, MeshAxis("tensor", size))
            ways = [
                (MeshAxis("data", data, first), MeshAxis("fsdp", fsdp, second, EVERYTHING), tensor)
                for first, second in self._batches_for(data, fsdp)
            ]
            strategy: Strategy = min(ways, key=self._score)
            if size not in tensors:  # what suits a tensor axis depends little on the other two
                features_first = self._improved(strategy, ["tensor"], self.dimensions.features)
                starts = (self._improved(each, ["tensor"]) for each in (features_first, strategy))
                strategy = min(starts, key=self._score)
                tensors[size] = strategy[-1]
            found.append(self._improved(strategy, ["data", "fsdp"]))
        found.sort(key=self._order)
        found[:_REFINED] = [self._improved(each, AXES) for each in found[:_REFINED]]
        return sorted(found, key=self._order)

    def _order(self, strategy: Strategy) -> tuple[Any, ...]:
        """Of equals, the one with the largest data axis comes first."""
        return float(f"{self._score(strategy):.6g}"), -strategy[0].size

    def costed(self, strategy: Strategy) -> Candidate:
        if strategy not in self._costed:
            split = functools.cache(lambda array: split_under(strategy, array, self.dimensions))
            pins = {atom: split(array) for atom, array in self._anchors.items()}
            model = self._model(mesh_shape(strategy), not self._screening.splits_attention(strategy))
            cost = cost_of(self.program, Shardings(self.program, model.links, pins), model)
            self._costed[strategy] = Candidate(strategy, pins, model, cost)
        return self._costed[strategy]

    @functools.cached_property
    def _anchors(self) -> dict[Atom, Any]:
        main = self.program.main
        inner = (x for place in self.dimensions.places if self._is_anchor(place.op) for x in place.op.outputs)
        return {x: self.dimensions.array(x) for x in (*main.inputs, *main.outputs, *inner)}

    def _is_anchor(self, op: Op) -> bool:
        """Whether an operator's results get a constraint. One in attention would hide it from kernels."""
        if op.kind == "same" or self.program.originals.get(op.node) not in self._pinnable:
            return False
        has_weight = op.kind == "dot_general" and any(
            map(self.dimensions.is_weight, (*op.inputs, *op.outputs))
        )
        return has_weight or op.kind == "random_bits" or decides_sharding(op.kind, op.node.params)

    def graph_pins(self, candidate: Candidate) -> dict[Atom, Split]:
        """The constraints on the graph's own values. A shared body gets those that all its calls want."""
        found: dict[Atom, Split | None] = {}
        for op in (place.op for place in self.dimensions.places if self._is_anchor(place.op)):
            for original, var in zip(self.program.originals[op.node].outputs, op.outputs):
                if found.setdefault(original, candidate.pins[var]) != candidate.pins[var]:
                    found[original] = None
        return {atom: split for atom, split in found.items() if split is not None}

    @functools.cached_property
    def finalists(self) -> list[Candidate]:
        """Those that fit by the cost model come first, by their time, and then those that nearly do."""
        count = min(
            max(_OPERATORS_COSTED // max(len(self.dimensions.places), 1), _FINALISTS[0]), _FINALISTS[-1]
        )
        best = self.best_on_each_mesh
        others = sorted(self._screened, key=self._order)
        found = [*map(self.costed, self._distinct([*best[: count - count // 3], *others], count))]
        if any(each.cost.peak > self.capacity for each in found):
            least = float("inf")
            leaner = [
                x
                for x in others
                if self._screened[x].peak < 0.97 * least and (least := self._screened[x].peak)
            ]
            found += map(self.costed, leaner[:: -max(len(leaner) // count, 1)])
        is_over = lambda each: each.cost.peak > self.capacity
        score = lambda each: float(f"{self._penalised(each.seconds, each.cost.peak):.4g}")
        found = sorted({x.strategy: x for x in found}.values(), key=lambda each: (is_over(each), score(each)))
        tied = [x for x in found if is_over(x) == is_over(found[0]) and score(x) <= _TIED * score(found[0])]
        first = min(tied, key=lambda each: float(f"{each.cost.sent.total():.2g}"))
        return [first, *(each for each in found if each is not first)]

    def on_each_mesh(self) -> list[Candidate]:
        """The best candidate of every mesh. The first is the first of the `finalists`."""
        found: dict[Hashable, Candidate] = {}
        for each in (*self.finalists, *map(self.costed, self.best_on_each_mesh)):
            found.setdefault(tuple(mesh_shape(each.strategy).values()), each)
        return [*found.values()]

    def _distinct(self, strategies: Sequence[Strategy], count: int) -> list[Strategy]:
        """The first few, less those that the screening cannot tell from an earlier one."""
        found: dict[Hashable, Strategy] = {}
        for each in strategies:
            if len(found) < count:
                found.setdefault(tuple(f"{x:.5g}" for x in self._screened[each]), each)
        return [*found.values()]
