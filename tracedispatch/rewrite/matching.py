"""The matcher's first step: proposing which values of a graph may be a pattern's arguments.

It walks back from the pattern's result and from a value of the graph together, and compares operators only.
Sizes, params, casts and layouts are ignored, so one trace of the pattern serves for all of them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tracedispatch._jax.intercept import jvp_rule_source
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node, named
from tracedispatch.rewrite.constants import Evaluator
from tracedispatch.rewrite.forms import COMMUTATIVE, canonical
from tracedispatch.rewrite.views import definition, is_cast, source_of

_ANY, _NUMBER, _LEAF = "any", "number", "leaf"
_FINGERPRINT_DEPTH = 3
_IN_ANY_ORDER = COMMUTATIVE | {"dot_general"}  # einsum orders a matmul's operands by their shapes
_MAX_STEPS = 20_000  # each commutative operator doubles the ways to pair operands

_Pair = tuple[Atom, Atom, Any]
"""A value of the pattern, the graph's value in its place, and the graph's node that uses that."""


class Fingerprints:
    """The last three levels of operators that lead to each value, which rule out most patterns quickly.

    That of `exp(x) - 1` is `("sub", ("exp", "leaf"), "number")`. In a pattern, a wildcard is `"any"`.
    """

    def __init__(
        self, constants: Evaluator, is_wildcard: Callable[[Atom], bool] = lambda atom: False
    ) -> None:
        self._constants, self._is_wildcard = constants, is_wildcard
        self._known: dict[tuple[Atom, int], Any] = {}

    def of(self, atom: Atom, depth: int = _FINGERPRINT_DEPTH) -> Any:
        if depth == 0:
            return _ANY
        if (known := self._known.get((atom, depth))) is None:
            if self._constants.scalar(atom) is not None:
                known = _NUMBER
            elif self._is_wildcard(source := source_of(atom)):
                known = _ANY
            elif (node := definition(source)) is None:
                known = _LEAF
            else:
                kind, operands = _operation(node)
                known = kind, *(self.of(operand, depth - 1) for operand in operands)
            self._known[atom, depth] = known
        return known


def _operation(node: Node) -> tuple[str, Sequence[Atom]]:
    """A node's kind and operands. A square counts as `x * x`, so that the pattern `a * b` finds it."""
    kind, operands = canonical(node)
    return ("mul", (*operands, *operands)) if kind == "square" else (kind, operands)


def _fits(wanted: Any, found: Any) -> bool:
    if isinstance(wanted, str) or isinstance(found, str):
        return wanted in (_ANY, found)
    orders = (found[1:], found[:0:-1]) if wanted[0] in _IN_ANY_ORDER else (found[1:],)
    same = wanted[0] == found[0] and len(wanted) == len(found)
    return same and any(all(map(_fits, wanted[1:], order)) for order in orders)


class Proposal(NamedTuple):
    found: dict[Any, Any]
    """From the pattern's inputs, numbers and inner values to the graph's values, numbers and nodes."""
    difference: str = ""
    """For a near miss, the one thing that is not as in the pattern."""


class Example:
    """The trace of a pattern for some example types."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._constants = Evaluator(limit=1)
        self._source_of = functools.cache(source_of)  # of its own values, which every comparison asks for
        self._varying: set[Atom] = set(graph.inputs)
        self.operators: tuple[str, ...] = ()
        """The kinds of its nodes, without views and without those that only make constants."""
        for node in graph.nodes:
            if node.outputs and not self._varying.isdisjoint(node.inputs):
                self._varying.update(node.outputs)
                if source_of(node.outputs[0]).producer is node:
                    self.operators += (_operation(node)[0],)
        # A constant array is a wildcard too, since it is apt to depend on the sizes.
        is_wildcard = lambda atom: atom.producer is None or atom not in self._varying
        self._fingerprint = Fingerprints(self._constants, is_wildcard).of(graph.outputs[0])

    def fits(self, fingerprint: Any) -> bool:
        return _fits(self._fingerprint, fingerprint)

    def proposals(self, result: Atom, constants: Evaluator, *, lenient: bool = False) -> Iterator[Proposal]:
        """Each way to pair the pattern with what computes `result`. If `lenient`, one thing may differ."""
        last = self.graph.outputs[0]
        # A match ends in a view only if the pattern does. For 16-bit arrays, any match may end in a cast.
        if source_of(result) is not result and self._source_of(last) is last and not is_cast(result.producer):
            return
        stack: list[tuple[list[_Pair], Proposal]] = [([(last, result, result.producer)], Proposal({}))]
        for _ in range(_MAX_STEPS):
            if not stack:
                return
            pending, known = stack.pop()
            if pending:
                ways = self._pair(*pending[0], known, constants, lenient and not known.difference)
                stack += reversed([(more + pending[1:], now) for more, now in ways])
            else:
                yield known

    def near_miss(self, result: Atom, constants: Evaluator) -> str:
        """What stands in the way of a match that ends in `result`, if only one thing does."""
        return next((each.difference for each in self.proposals(result, constants, lenient=True)), "")

    def _pair(
        self, expected: Atom, actual: Atom, user: Node, known: Proposal, constants: Evaluator, lenient: bool
    ) -> Iterator[tuple[list[_Pair], Proposal]]:
        """Each way to take `actual` for `expected`: the pairs left to compare, and the longer proposal."""
        source, (found, difference) = self._source_of(expected), known
        if (number := self._constants.scalar(expected)) is not None:
            if (other := constants.scalar(actual)) is not None:
                yield [], Proposal(found | {float(number): float(other)}, difference)
            elif lenient:
                yield (
                    [],
                    Proposal(found, f"{named(user)} has an array where the pattern has {float(number):.7g}"),
                )
        elif source not in self._varying:
            yield [], known
        elif (wanted := source.producer) is None:
            if source not in found or _is_same(found[source], actual, constants):
                yield [], Proposal({source: actual} | found, difference)
            elif lenient:
                yield (
                    [],
                    Proposal(found, f"{named(user)} takes another value where the pattern uses one again"),
                )
        elif (node := definition(source_of(actual))) and found.get(source) is node:
            yield [], known
        elif node:
            (kind, ours), (other_kind, theirs) = _operation(wanted), _operation(node)
            if kind != other_kind or _jvp_rule(wanted) != _jvp_rule(node):
                if not lenient:
                    return
                how = "has another derivative rule than" if kind == other_kind else "is in the place of"
                difference = f"{named(node)} {how} the pattern's {wanted.op.name}"
            swaps = kind in _IN_ANY_ORDER and len(theirs) == 2 and theirs[0] is not theirs[-1]
            for order in (theirs, theirs[::-1])[: 1 + swaps] if len(ours) == len(theirs) else ():
                yield (
                    [(*pair, node) for pair in zip(ours, order)],
                    Proposal(found | {source: node}, difference),
                )


def _is_same(first: Atom, second: Atom, constants: Evaluator) -> bool:
    if source_of(first) is source_of(second):
        return True
    return (number := constants.scalar(first)) is not None and number == constants.scalar(second)


def _jvp_rule(node: Node) -> str | None:
    return jvp_rule_source(node.params) if node.kind == "custom_jvp_call" else None
