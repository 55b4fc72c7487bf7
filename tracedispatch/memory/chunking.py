"""Finding the loops with which a chain of large values never exists whole.

Each node that makes something small of them runs in the first loop for which all that it needs is there. A
gradient's two passes so share one loop where they can. Where they cannot, the second computes its part again.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tracedispatch._jax import bodies
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.nodes import Atom, Node, Var
from tracedispatch.graph.rewiring import Edit, rewired
from tracedispatch.graph.rewriter import Rewriter
from tracedispatch.memory.costs import bytes_of, decomposed
from tracedispatch.memory.cuts import Cut, has_rule, operand_cuts, result_cut, summed_cuts
from tracedispatch.memory.loops import Loop, Step
from tracedispatch.rewrite.cleanup import remove_dead_code

_MAX_CUTS = 4
"""Of one value. Each is a computation of its own, and those of a stencil double with each step."""
_MAX_RETRIES = 8
_NEVER = math.inf


def _parts_of(node: Node, drops_rules: bool) -> Graph | None:
    """The nodes that a call stands for. A custom derivative's lack its rule, if that may be dropped."""
    if parts := decomposed(node):
        drops_rules = True  # the rules in a decomposition are JAX's own, and say what its parts do
    elif node.effectful or not drops_rules:
        return None
    elif node.kind in bodies.CUSTOM_DERIVATIVES:
        parts = from_jaxpr(bodies.primal_body(node.params))
    elif node.kind == "remat2":
        parts = from_jaxpr(bodies.body_of(node.params))
    return parts and Opened(parts, lacks_rule, drops_rules).graph


def lacks_rule(node: Node) -> bool:
    return not has_rule(node) and node.kind != "optimization_barrier"


class Opened:
    """A graph with the parts of some calls in their place, and without some barriers."""

    def __init__(self, graph: Graph, wanted: Callable[[Node], bool], drops_rules: bool) -> None:
        rewriter = Rewriter()
        self.parts: dict[Node, list[Atom]] = {}
        """The values at and in each call that was opened."""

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


class Chunking(NamedTuple):
    graph: Graph
    gone: dict[Var, Cut]
    """The values that no longer exist whole."""
    loops: Sequence[Loop]

    def in_chunks_of(self, size: int) -> Graph | None:
        edit: Edit = {}
        for loop in self.loops:
            edit |= loop.in_chunks_of(size)
        return rewired(self.graph, edit)


class Chunker:
    """Plans for the values of at least `least` bytes."""

    def __init__(self, graph: Graph, least: int, *, drops_rules: bool) -> None:
        self._graph, self._least, self._drops_rules = graph, least, drops_rules
        is_large = lambda node: any(bytes_of(x) >= least for x in (*node.inputs, *node.outputs))
        self.trial = Opened(graph, lambda node: is_large(node) and not has_rule(node), drops_rules)

    def sketch(self, seed: Var, axis: int) -> Chunking | None:
        """For the chain that `seed` is in, on a graph in which more is opened than need be."""
        return self._plan(self.trial, seed, axis)

    def plan(self, seed: Var, axis: int, sketch: Chunking) -> Chunking | None:
        touched = {node for node, parts in self.trial.parts.items() if any(x in sketch.gone for x in parts)}
        return self._plan(Opened(self._graph, touched.__contains__, self._drops_rules), seed, axis)

    def _plan(self, opened: Opened, seed: Var, axis: int) -> Chunking | None:
        graph, start = opened.graph, opened.copy_of(seed)
        users = graph.users()
        gone = _chain(start, Cut.along(start, axis), users, self._least)
        for _ in range(_MAX_RETRIES):
            if not gone:
                break
            stages = _Stages(graph, gone, users)
            if not stages.stuck:
                loops = list(stages.loops())
                cuts = Counter(var for var, _ in stages.steps if var in gone)
                if not (stuck := {var for var, count in cuts.items() if count > _MAX_CUTS}):
                    return Chunking(graph, gone, loops) if loops else None
            gone = {var: cut for var, cut in gone.items() if var not in (stages.stuck or stuck)}
        return None


def _ways(node: Node, position: int, cut: Cut) -> Iterator[Step]:
    """How a node can take one operand in such chunks."""
    if (made := result_cut(node, position, cut)) and (operands := operand_cuts(node, made)):
        yield Step(node, made, operands)
    elif operands := summed_cuts(node, position, cut):
        yield Step(node, None, operands)


def _chain(seed: Atom, cut: Cut, users: dict[Atom, list[Node | None]], least: int) -> dict[Var, Cut]:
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
            if all(user and has_rule(user) for user in users[atom]):
                found[atom] = cut
        for step in steps:
            pending += [(var, step.cut) for var in step.node.outputs if step.cut]
            pending += [(x, each) for x, each in zip(step.node.inputs, step.operands) if each]
    return found


class _Stages:
    """Numbers the loops, and finds one for each node that makes something whole of the values `gone`."""

    def __init__(self, graph: Graph, gone: dict[Var, Cut], users: dict[Atom, list[Node | None]]) -> None:
        self._gone = gone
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
                not (kept := [var for var in node.outputs if var not in gone and users[var]])
                and not node.effectful
            ):
                continue
            ready = max((self._ready[atom] for atom in node.inputs), default=0)
            if node.effectful:
                ready = last_effect = max(ready, last_effect)
            if large := [atom for atom in node.inputs if atom in gone]:
                stage, step = min(self._ways(node), key=lambda way: way[0], default=(_NEVER, None))
                if step is None or stage == _NEVER:
                    self.stuck.update(large)
                    continue
                self._results[stage] += [(var, step) for var in kept]
                ready = stage + 1
            self._ready.update(dict.fromkeys(kept, ready))

    def _ways(self, node: Node) -> Iterator[tuple[float, Step]]:
        """With the chain's own cut if that serves. Otherwise along any axis of the same size."""
        position, atom = next((i, atom) for i, atom in enumerate(node.inputs) if atom in self._gone)
        own, shape = self._gone[atom], atom.aval.shape  # type: ignore[index]
        others = (own._replace(axis=axis) for axis, size in enumerate(shape) if size == shape[own.axis])
        for cut in dict.fromkeys([own, *others]):
            for step in _ways(node, position, cut):
                if (stage := max(map(self._first_loop, zip(node.inputs, step.operands)))) < _NEVER:
                    yield stage, step
                    return

    def _first_loop(self, wanted: tuple[Atom, Cut | None]) -> float:
        """The first that can have these chunks of a value, taken from the whole or made there."""
        pending, counts = [wanted], Counter[Atom]()
        while pending:
            atom, cut = key = pending[-1]
            if key not in self._earliest:
                stage = _NEVER if atom in self._gone else self._ready[atom]
                counts[atom] += key not in self.steps
                can_make = stage and cut and atom.producer and counts[atom] <= _MAX_CUTS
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
                    is_made = atom in self._gone or self._ready[atom] > stage
                    if is_made and (made := self.steps[atom, cut]) not in steps:
                        steps[made] = None
                        pending.append(made)
            yield Loop(sorted(steps, key=lambda step: self._order[step.node]), results)
