"""Rolling a long unrolled loop back into a scan. The loop's backward pass is found as a second loop.

A scan can supply four kinds of operand. In `h = tanh(h @ w + xs[t] + t / 10)`, `w` is the same in every
iteration, `h` comes from a recent iteration, `xs[t]` is a row of one array, and `t / 10` is a small constant.
A loop with any other operand, such as another weight for each iteration, is left unrolled.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from jax import lax

from tracedispatch._jax import core, jaxprs, structure
from tracedispatch._jax.source import scope_names
from tracedispatch.compile.periods import in_step, may_be_rearranged, offer_stretches
from tracedispatch.compile.rows import Row, find_rows, shaped_as, with_rows_added_in_place
from tracedispatch.dispatch.context import RECOMPUTED
from tracedispatch.dispatch.kinds import ELEMENTWISE
from tracedispatch.dispatch.traits import traits_of
from tracedispatch.display.units import counted
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Const, Node, Var
from tracedispatch.graph.rewriter import Rewriter
from tracedispatch.graph.ties import with_ties_fenced
from tracedispatch.rewrite.cleanup import is_repeatable, remove_dead_code

MIN_ITERATIONS = 32
MIN_NODES = 256
_NODES_PER_INPUT = 10
"""A graph with fewer nodes for each input is a deep model with many weights, and is not searched."""
_MAX_LAG = 4
"""How many iterations back an operand may come from, as in a multistep method."""
_MAX_CONSTANT = 2**10
_LARGE = 2**14
"""A pointwise loop on this many elements stays unrolled, since XLA then fuses all its iterations."""

Link = Literal["same", "row", "constant"] | tuple[int, int] | None
"""Where an iteration gets an operand. A pair means a result of the node so many places back, by index."""
Place = tuple[int, int]
"""A node within an iteration, and which of its results."""


def _is_small(atom: Atom) -> bool:
    return isinstance(atom, Const) and structure.is_on_host(atom.value) and atom.aval.size <= _MAX_CONSTANT


class _Roller:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._users = graph, graph.users()
        self._rows = find_rows(graph, MIN_ITERATIONS)
        self._nodes = [
            node for node in in_step(graph, MIN_ITERATIONS) if self._rows.keys().isdisjoint(node.outputs)
        ]
        self._order = {node: index for index, node in enumerate(self._nodes)}
        self._rewriter = Rewriter()
        self._cut: set[Atom] = set()
        self.loops: list[str] = []
        """For `explain()`."""

    def run(self) -> Graph:
        found: list[range] = []

        def take(start: int, stop: int, period: int) -> range | None:
            start += self._narrowest(start + (stop - start) // period // 2 * period, period)
            whole = range(start, start + (stop - start) // period * period, period)
            if not self._longest(whole, self._has_carry):
                return None
            found.append(whole)
            return whole

        offer_stretches(self._nodes, MIN_ITERATIONS, take)
        done = 0
        for stretch in sorted(found, key=lambda each: each.start):  # a later one reads what an earlier stacks
            if (
                starts := self._longest(stretch, lambda _, links: None not in links)
            ) and self._is_worth_rolling(starts):
                self._copy(self._nodes[done : starts.start])
                self._roll(starts)
                done = starts.stop
        if not self.loops:
            return self._graph
        self._copy(self._nodes[done:])
        outputs = [*map(self._value, self._graph.outputs)]
        return remove_dead_code(Graph(self._graph.inputs, self._rewriter.nodes, outputs, self._graph.name))

    def _narrowest(self, start: int, period: int) -> int:
        """Where in this period an iteration should begin, so as to carry the fewest elements."""
        carried = np.zeros(period, np.int64)
        for at in range(start, start + period):
            for var in self._nodes[at].outputs:
                reaches = (self._order.get(user, at) - at for user in self._users[var])  # type: ignore[arg-type]
                reach = max((each for each in reaches if each <= _MAX_LAG * period), default=0)
                np.add.at(carried, (at - start + 1 + np.arange(reach)) % period, var.aval.size)
        return int(carried.argmin())

    def _copy(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            copy = node.with_inputs([*map(self._value, node.inputs)])
            self._rewriter.rename(zip(node.outputs, self._rewriter.add(copy)))

    def _value(self, atom: Atom) -> Atom:
        """A value's copy in the new graph. A row of an array is sliced out when it is first needed."""
        if (row := self._rows.get(atom)) is not None and atom not in self._cut:
            assert atom.producer is not None
            source, stops = self._value(row.source), np.add(row.starts, row.sizes).tolist()
            cut = jaxprs.stage(
                lambda x: [shaped_as(lax.slice(x, row.starts, stops), atom.aval)], [source.aval]
            )
            self._rewriter.rename(zip([atom], self._rewriter.splice(cut, [source], atom.producer.origin)))
            self._cut.add(atom)
        return self._rewriter.copy_of(atom)

    def _link(self, before: Atom, atom: Atom, at: int, start: int, period: int) -> Link:
        if atom is before:
            is_earlier = self._order.get(atom.producer, -1) < start - period  # type: ignore[arg-type]
            return "same" if is_earlier else None
        if _is_small(atom) and _is_small(before):
            return "constant"
        if atom in self._rows and before in self._rows:
            return "row" if self._rows[atom].family == self._rows[before].family else None
        if atom in self._rows or atom.producer is None or before.producer not in self._order:
            return None
        link = at - self._order[atom.producer], atom.producer.outputs.index(atom)
        earlier = at - period - self._order[before.producer], before.producer.outputs.index(before)
        return link if link == earlier and link[0] <= _MAX_LAG * period else None

    def _links(self, start: int, period: int) -> tuple[Link, ...]:
        """For each operand of the iteration that begins at `start`."""
        links = (
            (self._link(before, atom, at, start, period), atom)
            for at in range(start, start + period)
            for before, atom in zip(self._nodes[at - period].inputs, self._nodes[at].inputs)
        )
        return tuple("constant" if link == "same" and _is_small(atom) else link for link, atom in links)

    def _longest(self, starts: range, accepts: Any) -> range | None:
        """The longest run of iterations whose operands have the same links, if `accepts` those links."""
        best = starts[:0]
        for links, group in itertools.groupby(starts[1:], lambda start: self._links(start, starts.step)):
            alike = list(group)
            run = range(alike[0] - starts.step, alike[-1] + starts.step, starts.step)
            best = run if len(run) > len(best) and accepts(run, links) else best
        is_long = len(best) >= MIN_ITERATIONS and best.stop - best.start >= MIN_NODES
        return best if is_long else None

    def _has_carry(self, starts: range, links: Sequence[Link]) -> bool:
        nodes = self._nodes[starts.start : starts.start + starts.step]
        offsets = (offset for offset, node in enumerate(nodes) for _ in node.inputs)
        return any(isinstance(link, tuple) and link[0] > offset for link, offset in zip(links, offsets))

    def _needed_after(self, starts: range) -> dict[Place, dict[int, Var]]:
        """The results that are used beyond the loop, by iteration."""
        needed: dict[Place, dict[int, Var]] = {}
        for at in range(starts.start, starts.stop):
            iteration, offset = divmod(at - starts.start, starts.step)
            for number, var in enumerate(self._nodes[at].outputs):
                if any(self._order.get(user, starts.stop) >= starts.stop for user in self._users[var]):  # type: ignore[arg-type]
                    needed.setdefault((offset, number), {})[iteration] = var
        return needed

    def _is_worth_rolling(self, starts: range) -> bool:
        nodes = self._nodes[starts.start : starts.start + starts.step]
        made = {var for node in self._nodes[starts.start : starts.stop] for var in node.outputs}
        read = (self._rows.get(x) for node in self._nodes[starts.start : starts.stop] for x in node.inputs)
        if any(row and not made.isdisjoint(self._origins(row)) for row in read) or not all(
            map(is_repeatable, nodes)
        ):
            return False
        fuses = all(
            n.kind in ELEMENTWISE or n.kind == "broadcast_in_dim" or traits_of(n.op.name).pointwise
            for n in nodes
        )
        is_large = max(var.aval.size for node in nodes for var in node.outputs) >= _LARGE
        return not (fuses and is_large) or any(
            len(each) > _MAX_LAG for each in self._needed_after(starts).values()
        )

    def _origins(self, row: Row) -> list[Atom]:
        inner = self._rows.get(row.source)
        return [row.source, *(self._origins(inner) if inner else ())]

    def _roll(self, starts: range) -> None:
        period, length = starts.step, len(starts)
        scan, body = _Scan(length), list[Node]()
        links = iter(self._links(starts[1], period))
        for offset in range(period):
            nodes, operands = self._nodes[starts.start + offset : starts.stop : period], list[Atom]()
            for column in zip(*(node.inputs for node in nodes)):
                link = next(links)
                if link == "same":
                    operands.append(scan.invariant(self._value(column[0])))
                elif link == "constant":
                    operands.append(scan.constants(column))  # type: ignore[arg-type]
                elif link == "row":
                    rows = [self._rows[atom] for atom in column]
                    operands.append(scan.rows(self._value(rows[0].source), rows, column[0].aval))
                else:
                    assert isinstance(link, tuple)
                    lag, place = -((offset - link[0]) // period), ((offset - link[0]) % period, link[1])
                    first = [*map(self._value, column[:lag])][::-1]
                    operands.append(scan.carried(place, first) if lag else body[place[0]].outputs[place[1]])
            origin = nodes[0].origin.within_scopes_of(node.origin for node in nodes)
            body.append(nodes[0].with_inputs(operands, origin=origin))

        needed, made = self._needed_after(starts), lambda place: body[place[0]].outputs[place[1]]
        stacked = [place for place, each in needed.items() if min(each) < length - _MAX_LAG]
        for place in (place for place in needed if place not in stacked):
            scan.keep(place, length - min(needed[place]), made(place).aval)
        finals, stacks = scan.add_to(self._rewriter, body, stacked)
        for place, each in needed.items():
            if place not in stacks:
                self._rewriter.rename((var, finals[place][length - 1 - at]) for at, var in each.items())
                continue
            shape = made(place).aval.shape
            self._rows.update(
                (var, Row(stacks[place], (at, *[0] * len(shape)), (1, *shape))) for at, var in each.items()
            )
        line = next(filter(None, (node.origin.line for node in body)), "unknown line")
        self.loops.append(f"{length} x {counted(period, 'node')} run as a scan ({line})")


class _Scan:
    """Collects the constants, carries and scanned inputs of a new scan, and then builds it."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._invariants: dict[Atom, Var] = {}
        self._columns: dict[Var, np.ndarray] = {}
        self._rows: dict[Var, tuple[Var, np.ndarray, tuple[int, ...]]] = {}
        self._carries: dict[Place, list[Var]] = {}
        """What a place held one iteration ago, two ago, and so on."""
        self._initial: dict[Var, Atom] = {}

    def invariant(self, atom: Atom) -> Var:
        return self._invariants.setdefault(atom, Var(atom.aval))

    def constants(self, column: Sequence[Const]) -> Atom:
        if len({structure.EXACT.constant(each.value) for each in column}) == 1:
            return column[0]
        self._columns[var := Var(column[0].aval)] = np.array([x.value for x in column], column[0].aval.dtype)
        return var

    def rows(self, source: Atom, rows: Sequence[Row], aval: Any) -> Var:
        starts = np.array([row.starts for row in rows], np.int32)
        self._rows[var := Var(aval)] = self.invariant(source), starts, rows[0].sizes
        return var

    def keep(self, place: Place, lag: int, aval: Any) -> list[Var]:
        chain = self._carries.setdefault(place, [])
        chain += [Var(aval) for _ in range(lag - len(chain))]
        return chain

    def carried(self, place: Place, first: Sequence[Atom]) -> Var:
        """`first` is what it held one iteration before the first, two before, and so on."""
        chain = self.keep(place, len(first), first[0].aval)
        self._initial.update(zip(chain, first))
        return chain[len(first) - 1]

    def add_to(
        self, rewriter: Rewriter, nodes: Sequence[Node], stacked: Sequence[Place]
    ) -> tuple[dict[Place, list[Atom]], dict[Place, Atom]]:
        """The last values of each carried place, and the stack of each of the others."""
        made = lambda place: nodes[place[0]].outputs[place[1]]
        carries = [var for chain in self._carries.values() for var in chain]
        onward = [var for place, chain in self._carries.items() for var in (made(place), *chain[:-1])]
        inputs = [*self._invariants.values(), *carries, *self._columns, *self._rows]
        body = Graph(inputs, nodes, [*onward, *map(made, stacked)], "body")

        def scan(*arrays: Any) -> list[Any]:
            given = dict(zip((*self._invariants.values(), *self._initial), arrays))

            def iteration(carry: list[Any], xs: Any) -> tuple[list[Any], list[Any]]:
                columns = (core.match_weak_type(x, var.aval) for var, x in zip(self._columns, xs[0]))
                rows = (
                    shaped_as(_row(given[source], starts, sizes, varying), var.aval)
                    for (var, (source, starts, sizes)), varying in zip(self._rows.items(), xs[1])
                )
                results = body(*arrays[: len(self._invariants)], *carry, *columns, *rows)
                return results[: len(carry)], results[len(carry) :]

            first = [given[var] if var in given else core.zeros(var.aval) for var in carries]
            first = [core.match_weak_type(x, var.aval) for x, var in zip(first, carries)]
            xs = [*self._columns.values()], [_varying(starts) for _, starts, _ in self._rows.values()]
            last, stacks = lax.scan(iteration, first, xs, self._length)
            return [*(core.match_weak_type(x, var.aval) for x, var in zip(last, carries)), *stacks]

        operands = [*self._invariants, *self._initial.values()]
        with nodes[0].origin.configured():
            staged = jaxprs.stage(scan, [atom.aval for atom in operands])
        results = iter(rewriter.splice(staged, operands, nodes[0].origin.without_scopes()))
        finals = {place: [next(results) for _ in chain] for place, chain in self._carries.items()}
        return finals, dict(zip(stacked, results))


def _varying(starts: np.ndarray) -> dict[int, np.ndarray]:
    return {axis: column for axis, column in enumerate(starts.T) if np.ptp(column)}


def _row(source: Any, starts: np.ndarray, sizes: Sequence[int], varying: dict[int, Any]) -> Any:
    here = [varying.get(axis, start) for axis, start in enumerate(starts[0])]
    return lax.dynamic_slice(source, here, sizes, allow_negative_indices=False)


def _without_wide_barriers(graph: Graph) -> Graph:
    """Remove a checkpoint's barrier on many iterations, which would hide their rows. Scans need none."""
    is_wide = lambda node: node.kind == "optimization_barrier" and len(node.inputs) >= MIN_ITERATIONS
    if not any(map(is_wide, graph.nodes)):
        return graph
    again = (node for node in graph.nodes if RECOMPUTED in scope_names(node.origin.name_stack.stack))
    fences = {
        atom.producer for node in again for atom in node.inputs if atom.producer and is_wide(atom.producer)
    }
    rewriter = Rewriter()
    return rewriter.run(graph, lambda node: [*map(rewriter.copy_of, node.inputs)] if node in fences else None)


def roll_loops(graph: Graph, notes: list[str]) -> Graph:
    """Roll each long unrolled loop into a scan. All iterations get the first one's derivative rules."""
    if len(graph.nodes) < max(MIN_NODES, _NODES_PER_INPUT * len(graph.inputs)) or not may_be_rearranged(
        graph
    ):
        return graph
    roller = _Roller(with_rows_added_in_place(_without_wide_barriers(graph), MIN_ITERATIONS))
    rolled = roller.run()
    notes += roller.loops
    return with_ties_fenced(rolled) if roller.loops else graph  # a stacked value may meet its own maximum
