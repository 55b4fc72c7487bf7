"""Finding the loops with which a chain of large values never exists whole.

A *chain* is a set of large values that can all be computed chunk by chunk along one axis. Each node that
makes a small value of the chain runs in the first loop for which its other operands are ready. So a
gradient's two passes share one loop where they can. Otherwise the second loop computes the chain again.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tracedispatch._jax import bodies, jaxprs
from tracedispatch.dispatch.axes import Flow
from tracedispatch.dispatch.kinds import ELEMENTWISE
from tracedispatch.dispatch.operator import is_composite
from tracedispatch.graph.bodies import bodies_of
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.nodes import Atom, Node, Var
from tracedispatch.graph.rewiring import Edit, rewired
from tracedispatch.graph.rewriter import Rewriter, without_lines
from tracedispatch.graph.rules import decomposed, factors_of, has_axis_rule
from tracedispatch.graph.ties import Tie, ties, ties_of_results
from tracedispatch.memory.costs import bytes_of
from tracedispatch.memory.cuts import Cut, operand_cuts, reduced_cuts, result_cut
from tracedispatch.memory.loops import Loop, Step
from tracedispatch.rewrite.cleanup import remove_dead_code
from tracedispatch.rewrite.recognition import recognise

_MAX_CUTS = 4
"""The most ways to cut one value. Each is computed separately, and each step of a stencil doubles them."""
_ONE_TO_ONE = ELEMENTWISE | {"bitcast_convert_type"}
_MAX_RETRIES = 8
_NEVER = math.inf
_Place = tuple[int, Step] | None
"""A step of the loop with that number, or the graph outside all loops."""


def _parts_of(node: Node, drops_rules: bool) -> Graph | None:
    """The graph that may replace a call. With `drops_rules`, a custom derivative or checkpoint may be lost.

    A user's operator is never replaced, since its kernel would not run.
    """
    if is_composite(node.op) and (parts := decomposed(node)):
        drops_rules = True  # the rules in a decomposition are JAX's own, and say what its parts do
    elif node.effectful:
        return None
    elif not drops_rules:
        parts = _as_composites(node) if node.kind == "custom_jvp_call" else None
    elif node.kind in bodies.CUSTOM_DERIVATIVES or node.kind == "remat2":
        (parts,) = bodies_of(node)
    else:
        return None
    return parts and Inlined(parts, lacks_rule, drops_rules).graph


def _as_composites(node: Node) -> Graph | None:
    """A `custom_jvp_call` as the composites that it consists of, if it does.

    Recognition skips backward passes, but JAX's derivative of `logsumexp` leaves a softmax there.
    """
    call = lambda *arrays: jaxprs.bind_equation(node.op.primitive, arrays, node.params)
    with node.origin.configured():
        graph = from_jaxpr(jaxprs.stage(call, [x.aval for x in node.inputs]))
    found = recognise(graph)
    return without_lines(found) if all(is_composite(each.op) for each in found.nodes) else None


def lacks_rule(node: Node) -> bool:
    return not _can_be_cut(node) and node.kind != "optimization_barrier"


def _can_be_cut(node: Node) -> bool:
    """Whether its axis rule is of use to a loop, whose steps either fill results or add to them.

    Layer norm's backward pass does both along every axis, so only its parts can run in chunks.
    """
    if len(node.outputs) > 1 and is_composite(node.op) and (f := factors_of(node)) and f.flows:
        return Flow.PARALLEL in f.flows
    return has_axis_rule(node)


class Inlined:
    """A graph in which the `wanted` calls are inlined and the `wanted` barriers are removed."""

    def __init__(self, graph: Graph, wanted: Callable[[Node], bool], drops_rules: bool) -> None:
        rewriter = Rewriter()
        self.parts: dict[Node, list[Atom]] = {}
        """For each call that was inlined, its operands and the values inside it."""

        def replace(node: Node) -> Sequence[Atom] | None:
            parts = wanted(node) and (node.kind == "optimization_barrier" or _parts_of(node, drops_rules))
            if not parts:
                return None
            operands, count = [*map(rewriter.copy_of, node.inputs)], len(rewriter.nodes)
            results = rewriter.inline(parts, operands, node.origin) if isinstance(parts, Graph) else operands
            self.parts[node] = [*operands, *(var for new in rewriter.nodes[count:] for var in new.outputs)]
            return results

        self.graph = remove_dead_code(rewriter.run(graph, replace))
        self.copy_of = rewriter.copy_of

    @functools.cached_property
    def ties(self) -> list[Tie]:
        return [*ties(self.graph), *ties_of_results(self.graph)]


class Chunking(NamedTuple):
    graph: Graph
    chain: dict[Var, Cut]
    """The values that no longer exist whole."""
    loops: Sequence[Loop]

    def in_chunks_of(self, size: int) -> Graph | None:
        edit: Edit = {}
        for loop in self.loops:
            edit |= loop.in_chunks_of(size)
        return rewired(self.graph, edit)


class Chunker:
    """Plans loops over the values of a graph that have at least `least` bytes."""

    def __init__(self, graph: Graph, least: int, *, drops_rules: bool) -> None:
        self._graph, self._least, self._drops_rules = graph, least, drops_rules
        is_large = lambda node: any(bytes_of(x) >= least for x in (*node.inputs, *node.outputs))
        self.trial = Inlined(graph, lambda node: is_large(node) and not _can_be_cut(node), drops_rules)

    def sketch(self, seed: Var, axis: int) -> Chunking | None:
        """A trial plan for the chain of `seed`, with every large call that has no axis rule inlined."""
        return self._plan(self.trial, seed, axis)

    def plan(self, seed: Var, axis: int, sketch: Chunking) -> Chunking | None:
        """The plan of a sketch, with only the calls inlined that its chain passes through."""
        touched = {node for node, parts in self.trial.parts.items() if any(x in sketch.chain for x in parts)}
        return self._plan(Inlined(self._graph, touched.__contains__, self._drops_rules), seed, axis)

    def _plan(self, inlined: Inlined, seed: Var, axis: int) -> Chunking | None:
        graph, start = inlined.graph, inlined.copy_of(seed)
        users = graph.users()
        chain = _find_chain(start, Cut.along(start, axis), users, self._least)
        once: set[Atom] = set()
        for _ in range(_MAX_RETRIES):
            if not chain:
                break
            stages = _Stages(graph, chain, users, once)
            if not (stuck := stages.stuck):
                loops = list(stages.loops())
                cuts = Counter(var for var, _ in stages.steps if var in chain)
                once |= (broken := _copied(inlined, loops, chain))
                if not (stuck := broken | {var for var, count in cuts.items() if count > _MAX_CUTS}):
                    return Chunking(graph, chain, loops) if loops else None
            chain = {var: cut for var, cut in chain.items() if var not in stuck}
        return None


def _copied(inlined: Inlined, loops: Sequence[Loop], chain: dict[Var, Cut]) -> set[Atom]:
    """The values that the loops would compute twice and then compare, though copies may round differently."""
    made: dict[tuple[int, Atom, Cut | None], Step] = {}
    places: dict[Node, list[_Place]] = defaultdict(list)
    for index, loop in enumerate(loops):
        for step in loop.steps:
            places[step.node].append((index, step))
            made.update(((index, var, step.cut), step) for var in step.node.outputs if step.cut)
    results: dict[Atom, _Place] = {
        var: (i, step) for i, loop in enumerate(loops) for var, step in loop.results
    }

    @functools.cache
    def copies(tie: Tie, node: Node, place: _Place) -> frozenset[_Place]:
        if node is tie.source:
            return frozenset([place])
        met: set[_Place] = set()
        for position, atom in enumerate(node.inputs):
            if atom in tie.between:
                step = place and made.get((place[0], atom, place[1].operands[position]))
                met |= copies(tie, atom.producer, (place[0], step) if place and step else results.get(atom))
        return frozenset(met)

    def is_broken(tie: Tie) -> bool:
        if tie.comparison is None:
            returned = tie.between.intersection(inlined.graph.outputs)
            return len({each for x in returned for each in copies(tie, x.producer, results.get(x))}) > 1
        outside = [None] * any(x not in chain and x not in results for x in tie.comparison.outputs)
        return any(len(copies(tie, tie.comparison, at)) > 1 for at in (*outside, *places[tie.comparison]))

    return {
        var for tie in inlined.ties if tie.source in places and is_broken(tie) for var in tie.source.outputs
    }


def _ways(node: Node, position: int, cut: Cut) -> Iterator[Step]:
    """How a node can run if the operand at `position` comes in such chunks."""
    if (made := result_cut(node, position, cut)) and (operands := operand_cuts(node, made)):
        yield Step(node, made, operands)
    elif operands := reduced_cuts(node, position, cut):
        yield Step(node, None, operands)


def _find_chain(seed: Atom, cut: Cut, users: dict[Atom, list[Node | None]], least: int) -> dict[Var, Cut]:
    """The large values that the cut spreads to, if all their users can take chunks."""
    found: dict[Var, Cut] = {}
    seen, pending = set(), [(seed, cut)]
    for atom, cut in pending:
        if atom in seen or not isinstance(atom, Var) or atom.producer is None or bytes_of(atom) < least:
            continue
        seen.add(atom)
        steps = [
            step
            for user in filter(None, users[atom])
            for position, operand in enumerate(user.inputs)
            if operand is atom
            for step in _ways(user, position, cut)
        ]
        if (operands := operand_cuts(atom.producer, cut)) is not None:
            steps.append(Step(atom.producer, cut, operands))
            if all(user and has_axis_rule(user) for user in users[atom]):
                found[atom] = cut
        for step in steps:
            pending += [(var, step.cut) for var in step.node.outputs if step.cut]
            pending += [(x, each) for x, each in zip(step.node.inputs, step.operands) if each]
    for whole in (pending_whole := [atom for atom in seen if atom not in found]):
        # If a value must be whole, keep its smaller result instead: a mask, and not its random bits.
        if len(users[whole]) == 1 and (user := users[whole][0]) and user.kind in _ONE_TO_ONE:
            (result,), large = user.outputs, [x for x in user.inputs if bytes_of(x) >= least]
            if large == [whole] and bytes_of(result) <= bytes_of(whole) and result in found:
                del found[result]
                pending_whole.append(result)
    return found


class _Stages:
    """Numbers the loops, and finds the loop for each node that makes a whole value from the chain."""

    def __init__(
        self, graph: Graph, chain: dict[Var, Cut], users: dict[Atom, list[Node | None]], once: set[Atom]
    ) -> None:
        """The values in `once` must not be computed a second time."""
        self._chain, self._once = chain, once
        self._ready: dict[Atom, float] = defaultdict(int)
        """How many loops must have ended before a value is there whole."""
        self._earliest: dict[tuple[Atom, Cut | None], float] = {}
        self.steps: dict[tuple[Atom, Cut | None], Step] = {}
        self._results: dict[float, list[tuple[Var, Step]]] = defaultdict(list)
        self._order = {node: index for index, node in enumerate(graph.nodes)}
        self.stuck: set[Atom] = set()
        """The values that have to be whole after all."""
        last_effect = 0.0
        for node in graph.nodes:
            if (
                not (kept := [var for var in node.outputs if var not in chain and users[var]])
                and not node.effectful
            ):
                continue
            ready = max((self._ready[atom] for atom in node.inputs), default=0)
            if node.effectful:
                ready = last_effect = max(ready, last_effect)
            if large := [atom for atom in node.inputs if atom in chain]:
                stage, step = min(self._ways(node), key=lambda way: way[0], default=(_NEVER, None))
                if step is None or stage == _NEVER:
                    self.stuck.update(large)
                    continue
                self._results[stage] += [(var, step) for var in kept]
                ready = stage + 1
            self._ready.update(dict.fromkeys(kept, ready))

    def _ways(self, node: Node) -> Iterator[tuple[float, Step]]:
        """A node's loop and step: with the chain's own cut, or else along another axis of that size."""
        position, atom = next((i, atom) for i, atom in enumerate(node.inputs) if atom in self._chain)
        own, shape = self._chain[atom], atom.aval.shape  # type: ignore[index]
        others = (own._replace(axis=axis) for axis, size in enumerate(shape) if size == shape[own.axis])
        for cut in dict.fromkeys([own, *others]):
            for step in _ways(node, position, cut):
                if (stage := max(map(self._first_loop, zip(node.inputs, step.operands)))) < _NEVER:
                    yield stage, step
                    return

    def _first_loop(self, wanted: tuple[Atom, Cut | None]) -> float:
        """The first loop that can have these chunks of a value, by slicing it or by computing them."""
        pending, counts = [wanted], Counter[Atom]()
        while pending:
            atom, cut = key = pending[-1]
            if key not in self._earliest:
                stage = _NEVER if atom in self._chain else self._ready[atom]
                counts[atom] += key not in self.steps
                can_make = stage and cut and atom.producer and counts[atom] <= _MAX_CUTS
                can_make = can_make and atom not in self._once
                if can_make and (operands := operand_cuts(atom.producer, cut)) is not None:  # type: ignore[arg-type]
                    step = self.steps[key] = Step(atom.producer, cut, operands)  # type: ignore[arg-type]
                    needs = list(zip(step.node.inputs, operands))
                    if missing := [each for each in needs if each not in self._earliest]:
                        pending += missing
                        continue
                    stage = min(stage, max(map(self._earliest.__getitem__, needs), default=0))
                self._earliest[key] = stage
            pending.pop()
        return self._earliest[wanted]

    def loops(self) -> Iterator[Loop]:
        for stage, results in sorted(self._results.items()):
            steps = dict.fromkeys(step for _, step in results)
            pending = list(steps)
            for step in pending:
                for atom, cut in zip(step.node.inputs, step.operands):
                    is_made = atom in self._chain or self._ready[atom] > stage
                    if is_made and (made := self.steps[atom, cut]) not in steps:
                        steps[made] = None
                        pending.append(made)
            yield Loop(sorted(steps, key=lambda step: self._order[step.node]), results)
