"""Letting go of values that are held across a graph's peak, and computing them again when they are needed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracedispatch._jax import core
from tracedispatch.dispatch.context import RECOMPUTED
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node, Var
from tracedispatch.graph.rewriter import Rewriter
from tracedispatch.graph.ties import ties
from tracedispatch.memory.costs import Liveness, bytes_of
from tracedispatch.rewrite.cleanup import is_repeatable, remove_dead_code, trim_barriers

_LOOKAHEAD = 32
"""How many values back a value is followed, for something smaller to hold in its place."""
_PRICES = (*(2.0**power for power in range(4, 20)), math.inf)
"""Work for each byte that is freed. All that a lower one buys is taken before the next is paid."""


class _Move(NamedTuple):
    dropped: list[Var]
    held: set[Var]
    freed: int
    work: float


class Recomputation:
    """Frees `wanted` bytes at the peak, or as many as it can, for the least work.

    Values that are computed again from one another come back together, so no such run may pass `longest`
    bytes. What stops a run is a checkpoint.
    """

    def __init__(self, live: Liveness, wanted: int, longest: float) -> None:
        self._live, self._longest, turn = live, longest, live.peak_index
        self._held = {var for var, born in live.born.items() if born < turn < live.last_use[var]}
        self._pinned = live.read_by(live.graph.nodes[turn]).union(
            var
            for tie in ties(live.graph)
            if not all(is_repeatable(x.producer) for x in tie.between if x.producer)
            for var in tie.source.outputs
        )
        self._runs: dict[Var, Var] = {}
        """For each dropped value, another of its run. The one that has itself leads it."""
        self._sizes: dict[Var, int] = {}
        self._readers: dict[Var, list[Var]] = {}
        self._works: dict[Var, float] = {}
        self._first_use: dict[Var, int] = {}
        for index in range(len(live.graph.nodes) - 1, turn, -1):
            self._first_use.update(dict.fromkeys(live.read_by(live.graph.nodes[index]), index))
        self.work, self._freed, self._largest = 0.0, 0, 0
        for price in _PRICES:
            for var in sorted(self._held, key=live.born.__getitem__):
                if self.freed >= wanted:
                    return
                if var in self._held and (move := self._best_move(var, price)):
                    self._make(move)

    @property
    def freed(self) -> int:
        """The last run comes back while all the rest is still held."""
        return self._freed - self._largest * (len(self._sizes) > 1)

    @property
    def dropped(self) -> list[Var]:
        return list(self._runs)

    def _may_drop(self, var: Var) -> bool:
        live, node = self._live, var.producer
        assert node is not None
        # One that is used all along, such as a mask, would be back at once, and would join all runs into one.
        spread = live.last_use[var] - self._first_use.get(var, live.last_use[var])
        is_shared = 2 * spread > len(live.graph.nodes) - live.peak_index > 64
        is_plain = all(core.is_array_type(x.aval) and not core.is_key_type(x.aval) for x in node.inputs)
        return is_plain and not is_shared and var not in self._pinned and is_repeatable(node)

    def _moves(self, var: Var) -> Iterator[_Move]:
        dropped: list[Var] = []
        new, work = {var}, 0.0
        for _ in range(_LOOKAHEAD):
            if not (free := list(filter(self._may_drop, new))):
                return
            dropped.append(each := max(free, key=lambda x: (bytes_of(x), self._live.born[x])))
            node = each.producer
            assert node is not None
            if each not in self._works:
                self._works[each] = self._live.work(node)
            work += self._works[each]
            sources = (x for x in self._live.read_by(node) if x not in self._held and x not in self._runs)
            new = new.union(sources).difference(dropped)
            yield _Move(list(dropped), new, bytes_of(var) - sum(map(bytes_of, new)), work)

    def _best_move(self, var: Var, price: float) -> _Move | None:
        """At the last price, one that frees nothing will do: it may put a checkpoint in a long chain."""
        cost = lambda move: move.work / move.freed if move.freed else math.inf
        moves = sorted(
            (move for move in self._moves(var) if move.freed >= 0 and cost(move) <= price), key=cost
        )
        return next((move for move in moves if self._size_after(move) <= self._longest), None)

    def _leader(self, var: Var) -> Var:
        while (parent := self._runs[var]) is not var:
            self._runs[var] = var = self._runs[parent]
        return var

    def _joined(self, move: _Move) -> set[Var]:
        sources = (x for var in move.dropped for x in self._live.read_by(var.producer))  # type: ignore[arg-type]
        return {
            self._leader(x) for x in (*sources, *self._readers.get(move.dropped[0], ())) if x in self._runs
        }

    def _size_after(self, move: _Move) -> int:
        return bytes_of(move.dropped[0]) + sum(self._sizes[leader] for leader in self._joined(move))

    def _make(self, move: _Move) -> None:
        leader, size = move.dropped[0], self._size_after(move)
        for other in self._joined(move):
            self._runs[other] = leader
            del self._sizes[other]
        for var in move.dropped:
            self._runs[var] = leader
            for source in self._live.read_by(var.producer):  # type: ignore[arg-type]
                self._readers.setdefault(source, []).append(var)
        self._held.remove(leader)
        self._held |= move.held
        self._sizes[leader], self._largest = size, max(self._largest, size)
        self._freed += move.freed
        self.work += move.work

    def applied(self) -> Graph:
        return _Recomputer(self._live, set(self._runs)).graph()


class _Recomputer:
    def __init__(self, live: Liveness, dropped: set[Var]) -> None:
        self._live, self._rewriter = live, Rewriter()
        early = live.graph.nodes[: live.peak_index]
        self._gone: set[Atom] = {
            x for node in early for x in node.outputs if not dropped.isdisjoint(live.stored.get(x, ()))
        }
        self._order = {node: index for index, node in enumerate(live.graph.nodes)}
        for tie in sorted(ties(live.graph), key=lambda tie: self._order[tie.source]):
            if not self._gone.isdisjoint(tie.source.outputs):
                self._gone.update(x for x in tie.between if self._order[x.producer] <= live.peak_index)  # type: ignore[index]

    def graph(self) -> Graph:
        graph, turn, rewriter = self._live.graph, self._live.peak_index, self._rewriter
        last_use = {atom: index for index, node in enumerate(graph.nodes) for atom in node.inputs}
        recent: list[Var] = []

        def replace(node: Node) -> None:
            if (index := self._order[node]) > turn and (
                wanted := [x for x in node.inputs if x in self._gone]
            ):
                while recent and last_use.get(recent[-1], 0) < index:
                    recent.pop()
                own = [x for x in node.inputs if x in recent]
                self._recompute(wanted, own or recent[-1:], node)
            if index >= turn:
                recent.extend(
                    x for x in node.outputs if core.is_array_type(x.aval) and self._live.stored.get(x)
                )

        return trim_barriers(remove_dead_code(rewriter.run(graph, replace)))

    def _recompute(self, wanted: Sequence[Atom], after: Sequence[Atom], user: Node) -> None:
        """Behind a barrier with `after`, XLA neither merges it with the first time nor hastens it."""
        rewriter, made, starts = self._rewriter, dict[Atom, Node](), dict[Atom, None]()
        pending = list(wanted)
        for atom in pending:
            if atom in self._gone and atom not in made and (node := atom.producer):
                made[atom] = node
                is_barrier = node.kind == "optimization_barrier"
                pending += [node.inputs[node.outputs.index(atom)]] if is_barrier else node.inputs  # type: ignore[arg-type]
            elif atom not in self._gone and (atom.aval.shape or isinstance(atom, Var)):
                starts[atom] = None
        # Behind the barrier, a view would have to be written out, and a broadcast is far larger so.
        fenced = [x for x in starts if not _is_repeated(x)] or list(starts)
        held = [*map(rewriter.copy_of, fenced := list(dict.fromkeys([*after, *fenced])))]
        behind = dict(zip(fenced, rewriter.barrier(held, user.origin)))
        rewriter.rename((x, behind[x]) for x in after)
        for node in sorted(set(made.values()), key=self._order.__getitem__):
            results = operands = [behind.get(x) or rewriter.copy_of(x) for x in node.inputs]
            if node.kind != "optimization_barrier":
                origin = node.origin._replace(name_stack=node.origin.name_stack.extend(RECOMPUTED))
                results = [*rewriter.add(node.with_inputs(operands, origin=origin))]
            fresh = [(old, new) for old, new in zip(node.outputs, results) if old in made]
            rewriter.rename(fresh)
        self._gone.difference_update(made)


def _is_repeated(atom: Atom) -> bool:
    node = atom.producer
    return node is not None and (
        node.kind == "iota" or (node.kind == "broadcast_in_dim" and node.inputs[0].aval.size < atom.aval.size)
    )
