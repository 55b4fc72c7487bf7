"""Comparing a pattern's example with a graph by operators alone, whatever their sizes, params and layouts.

That is quick, and only proposes which values may be the pattern's arguments. `patterns` then makes sure.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tracedispatch._jax.intercept import jvp_rule_source
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node, named
from tracedispatch.rewrite.constants import Evaluator
from tracedispatch.rewrite.forms import COMMUTATIVE, canonical
from tracedispatch.rewrite.views import definition, is_cast, source_of

_ANY, _NUMBER, _LEAF = "any", "number", "leaf"
_OUTLINE_DEPTH = 3
_IN_ANY_ORDER = COMMUTATIVE | {"dot_general"}  # einsum orders a matmul's operands by their shapes

_MAX_STEPS = 20_000  # operands that commute make the ways to pair grow as a power

SLIP = "slip"
Proposal = dict[Any, Any]
"""What stands in the graph for each of an example's inputs, numbers and nodes. Under `SLIP`, a difference."""


class Outlines:
    """The operators in the last few steps to each value. They rule most patterns out at a glance."""

    def __init__(self, constants: Evaluator, is_free: Callable[[Atom], bool] = lambda atom: False) -> None:
        self._constants = constants
        self._is_free = is_free
        self._known: dict[tuple[Atom, int], Any] = {}

    def of(self, atom: Atom, depth: int = _OUTLINE_DEPTH) -> Any:
        if depth == 0:
            return _ANY
        if (known := self._known.get((atom, depth))) is None:
            if self._constants.scalar(atom) is not None:
                known = _NUMBER
            elif self._is_free(source := source_of(atom)):
                known = _ANY
            elif (node := definition(source)) is None:
                known = _LEAF
            else:
                kind, operands = _as_written(node)
                known = kind, *(self.of(operand, depth - 1) for operand in operands)
            self._known[atom, depth] = known
        return known


def _as_written(node: Node) -> tuple[str, Sequence[Atom]]:
    """With a square as a product, since two arguments of a pattern may be one value."""
    kind, operands = canonical(node)
    return ("mul", (*operands, *operands)) if kind == "square" else (kind, operands)


def _fits(wanted: Any, found: Any) -> bool:
    if isinstance(wanted, str) or isinstance(found, str):
        return wanted in (_ANY, found)
    orders = (found[1:], found[:0:-1]) if wanted[0] in _IN_ANY_ORDER else (found[1:],)
    same = wanted[0] == found[0] and len(wanted) == len(found)
    return same and any(all(map(_fits, wanted[1:], order)) for order in orders)


class Example:
    """A pattern's trace for some types."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._constants = Evaluator(limit=1)
        self._varying: set[Atom] = set(graph.inputs)
        for node in graph.nodes:
            self._varying.update(() if self._varying.isdisjoint(node.inputs) else node.outputs)
        self.steps = tuple(
            _as_written(node)[0]
            for node in graph.nodes
            if node.outputs
            and node.outputs[0] in self._varying
            and source_of(node.outputs[0]).producer is node
        )
        """Its operators, but for those that only make constants or rearrange."""
        self._outline = Outlines(self._constants, self._is_free).of(graph.outputs[0])

    def _is_free(self, atom: Atom) -> bool:
        """An argument may be anything, and so may a constant array, which is apt to depend on the sizes."""
        return atom.producer is None or atom not in self._varying

    def may_end_in(self, outline: Any) -> bool:
        return _fits(self._outline, outline)

    def may_end_at(self, result: Atom) -> bool:
        """A match ends in a view only if the pattern does. For 16-bit arrays, any may end in a cast."""
        last = self.graph.outputs[0]
        return source_of(result) is result or source_of(last) is not last or is_cast(result.producer)

    def proposals(self, result: Atom, constants: Evaluator, *, slips: bool = False) -> Iterator[Proposal]:
        """Each way to walk back from both results together. With `slips`, one difference is let pass."""
        return self._pair(
            [(self.graph.outputs[0], result, result.producer)], {} if slips else {SLIP: ""}, constants
        )

    def _pair(
        self, pending: list[tuple[Atom, Atom, Any]], known: Proposal, constants: Evaluator
    ) -> Iterator[Proposal]:
        """`pending` are the example's values, each with the graph's and with the node that uses that."""
        stack = [(pending, known)]
        for _ in range(_MAX_STEPS):
            if not stack:
                return
            pending, known = stack.pop()
            if pending:
                ways = [(more + pending[1:], now) for more, now in self._step(*pending[0], known, constants)]
                stack += reversed(ways)
            else:
                yield known

    def _step(
        self, expected: Atom, actual: Atom, user: Node, known: Proposal, constants: Evaluator
    ) -> Iterator[tuple[list[tuple[Atom, Atom, Any]], Proposal]]:
        """Each way to take one value for another: the pairs that follow from it, and what is then known."""
        source, may_slip = source_of(expected), SLIP not in known
        if (number := self._constants.scalar(expected)) is not None:
            if (other := constants.scalar(actual)) is not None:
                yield [], known | {float(number): float(other)}
            elif may_slip:
                yield (
                    [],
                    known | {SLIP: f"{named(user)} has an array where the pattern has {float(number):.7g}"},
                )
        elif source not in self._varying:
            yield [], known
        elif (wanted := source.producer) is None:
            if source not in known:
                yield [], known | {source: actual}
            elif _is_same(known[source], actual, constants):
                yield [], known
            elif may_slip:
                yield (
                    [],
                    known | {SLIP: f"{named(user)} takes another value where the pattern uses one again"},
                )
        elif found := definition(source_of(actual)):
            (kind, ours), (other_kind, theirs) = _as_written(wanted), _as_written(found)
            if known.get(source) is found:
                yield [], known
                return
            if kind != other_kind or _rule(wanted) != _rule(found):
                if not may_slip:
                    return
                how = "has another derivative rule than" if kind == other_kind else "is in the place of"
                known = known | {SLIP: f"{named(found)} {how} the pattern's {wanted.op.name}"}
            swaps = kind in _IN_ANY_ORDER and len(theirs) == 2 and theirs[0] is not theirs[-1]
            for order in (theirs, theirs[::-1])[: 1 + swaps] if len(ours) == len(theirs) else ():
                yield [(*pair, found) for pair in zip(ours, order)], known | {source: found}


def _is_same(first: Atom, second: Atom, constants: Evaluator) -> bool:
    number = constants.scalar(first)
    return source_of(first) is source_of(second) or (
        number is not None and number == constants.scalar(second)
    )


def _rule(node: Node) -> str | None:
    return jvp_rule_source(node.params) if node.kind == "custom_jvp_call" else None
