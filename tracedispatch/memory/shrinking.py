"""Lowering a graph's estimated peak to a budget, by whichever step frees a byte for the least work."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tracedispatch._jax import bodies
from tracedispatch.autodiff.scans import ScanPair, scan_pairs
from tracedispatch.graph.bodies import map_bodies
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Node, Var, named
from tracedispatch.graph.rewiring import rewired
from tracedispatch.graph.rules import flops_of
from tracedispatch.memory import notes as say
from tracedispatch.memory.chunking import Chunker, Chunking
from tracedispatch.memory.costs import FLOPS_PER_BYTE, Liveness, bytes_of
from tracedispatch.memory.recomputing import Recomputation
from tracedispatch.rewrite.cleanup import remove_dead_code

_MAX_STEPS = 200
_SEEDS = 3
_LEAST_SEED = 2**15
"""The fewest bytes that are worth chunking. Below that, a loop's own buffers outweigh the gain."""
_REACHES = (4, 64)
"""A chain of chunked values is tried with those down to a quarter of its largest, and down to a 64th."""
_BLIND_COUNT = 16
"""The number of chunks to use when chunking this chain alone cannot meet the budget."""
_CHUNK_WORK = 2e6
"""The overhead of one iteration of a loop, in FLOPs."""


class _Option(NamedTuple):
    freed: float
    work: float
    apply: Callable[[say.Notes], Graph | None]


class Shrinker(NamedTuple):
    chunks: bool = True
    recomputes: bool = True

    def shrink(self, graph: Graph, budget: int, notes: say.Notes) -> Graph:
        """`graph` itself if nothing helps."""
        live = first = Liveness(remove_dead_code(graph))
        for _ in range(_MAX_STEPS):
            if live.peak <= budget or (better := self._step(live, budget, notes)) is None:
                break
            live = better
        return graph if live is first else live.graph

    def _step(self, live: Liveness, budget: int, notes: say.Notes) -> Liveness | None:
        excess = live.peak - budget
        options = [*self._in_bodies(live, budget)]
        if self.chunks:
            options += _chunkings(live, budget)
        if self.recomputes:
            options += [*_recomputations(live, budget), *_scans(live)]
        worthwhile = [option for option in options if option.freed >= min(excess, live.peak / 200)]
        for option in sorted(worthwhile, key=lambda option: option.work / min(option.freed, excess))[:4]:
            said: say.Notes = []
            if (graph := option.apply(said)) and _is_lower(after := Liveness(graph), live):
                notes += said
                return after
        return None

    def _in_bodies(self, live: Liveness, budget: int) -> Iterator[_Option]:
        node, inside = live.graph.nodes[live.peak_index], live.inside[live.peak_index]
        room = max(budget - (live.peak - inside), inside // _BLIND_COUNT)

        def apply(notes: say.Notes) -> Graph | None:
            new = map_bodies(node, lambda body: self.shrink(body, room, notes))
            if new is node:
                return None
            nodes = [new if each is node else each for each in live.graph.nodes]
            graph = Graph(live.graph.inputs, nodes, live.graph.outputs, live.graph.name)
            return rewired(graph, dict(zip(node.outputs, new.outputs)))

        if inside:
            yield _Option(inside - room, flops_of(node) / 4, apply)


def _is_lower(after: Liveness, before: Liveness) -> bool:
    """Whether the peak is lower, or is reached at fewer nodes than before."""
    level = before.peak * 0.998
    count = lambda live: sum(held > level for held in live.held)
    return after.peak <= before.peak and count(after) < count(before)


def _recomputations(live: Liveness, budget: int) -> Iterator[_Option]:
    """With half of the budget for checkpoints and half for what lies between two, the least is held."""
    for longest in (budget / 2, live.peak / 4):
        plan = Recomputation(live, live.peak - budget, longest)

        def apply(notes: say.Notes, plan: Recomputation = plan) -> Graph:
            notes.append(say.recomputed(plan.dropped))
            return plan.applied()

        yield _Option(plan.freed, plan.work, apply)
        if plan.freed >= live.peak - budget or live.peak < 2 * budget:
            return


def _scans(live: Liveness) -> Iterator[_Option]:
    """A differentiated scan may keep only its carries, and run each iteration again on the way back."""
    alive, users = set(live.at_peak()), live.graph.users()
    for pair in scan_pairs(live.graph):
        loop = bodies.scan(pair.forward.inputs, pair.forward.params)
        used = {var for var in pair.forward.outputs if set(users[var]) - {pair.backward}}
        stacked = sum(bytes_of(var) for var in pair.forward.outputs if var in alive and var not in used)

        def apply(notes: say.Notes, pair: ScanPair = pair, used: set[Var] = used) -> Graph | None:
            notes.append(f"recomputes each iteration of {named(pair.forward)} from its carry")
            edit = pair.split(pair.joint, used, saves=False)
            return rewired(live.graph, edit) if edit else None

        yield _Option(stacked - loop.length * sum(map(bytes_of, loop.carry)), flops_of(pair.forward), apply)


def _chunkings(live: Liveness, budget: int) -> Iterator[_Option]:
    alive = live.at_peak()
    seeds = list({var.aval.shape: var for var in reversed(alive) if bytes_of(var) >= _LEAST_SEED}.values())
    seeds = sorted((var for var in seeds if _BLIND_COUNT * bytes_of(var) > bytes_of(alive[0])), key=bytes_of)
    for reach in _REACHES if seeds else ():
        chunker = Chunker(live.graph, max(bytes_of(alive[0]) // reach, 1), drops_rules=True)
        for seed in seeds[-_SEEDS:]:
            for axis, length in enumerate(seed.aval.shape):
                if length > 1 and (sketch := chunker.sketch(seed, axis)):
                    freed = sum(bytes_of(var) for var in alive if chunker.trial.copy_of(var) in sketch.chain)
                    yield _chunking(chunker, sketch, seed, axis, freed, budget - (live.peak - freed))


def _chunking(chunker: Chunker, sketch: Chunking, seed: Var, axis: int, freed: int, room: int) -> _Option:
    """`freed` bytes leave the peak, and there is `room` for their chunks."""
    length = seed.aval.shape[axis]
    results = [(bytes_of(var), step.cut) for loop in sketch.loops for var, step in loop.results]
    part = max((size for size, cut in results if cut is None), default=0)
    held = max(freed, 2 * max(map(bytes_of, sketch.chain)))
    count = min(length, math.ceil(1.25 * held / (room - part)) if room > part else _BLIND_COUNT)
    size = max(1, length // max(count, 2))
    count = math.ceil(length / size)
    nodes: list[Node] = [step.node for loop in sketch.loops for step in loop.steps]
    again = sum(map(flops_of, nodes)) - sum(map(flops_of, set(nodes)))
    each_time = sum(bytes_of(atom) for loop in sketch.loops for atom, cut in loop.operands if cut is None)
    each_time += 3 * sum(size for size, cut in results if cut is None)
    copied = sum(size for size, cut in results if cut)
    work = again + FLOPS_PER_BYTE * (count * each_time + 2 * copied) + count * len(sketch.loops) * _CHUNK_WORK

    def apply(notes: say.Notes) -> Graph | None:
        if (plan := chunker.plan(seed, axis, sketch)) is None:
            return None
        notes.append(say.in_chunks(seed, axis, size, len(plan.loops)))
        return plan.in_chunks_of(size)

    return _Option(freed - held / count - part, work, apply)
