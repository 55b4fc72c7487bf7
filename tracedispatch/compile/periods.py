"""Finding the stretches of a graph in which the same calls come again and again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from tracedispatch._jax import core, structure
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node, Var

_CANDIDATES = 16


def may_be_rearranged(graph: Graph) -> bool:
    """Whether it has no effects, and only arrays whose types do not split them, but for its `reshard`s."""
    nodes = (node for node in graph.nodes if node.kind != "reshard")
    avals = {atom.aval for node in nodes for atom in (*node.inputs, *node.outputs)}
    avals |= {var.aval for var in graph.inputs if not core.is_array_type(var.aval)}
    is_plain = all(core.is_array_type(aval) and not core.is_partitioned(aval) for aval in avals)
    return is_plain and not graph._placement and not any(node.effectful for node in graph.nodes)


def in_step(graph: Graph, shared: int) -> list[Node]:
    """The nodes in an order that repeats if their wiring does, however passes have moved them.

    Each comes as early as it can. One that holds on to at most one value by waiting comes as late as it can.
    A value with at least `shared` users is held anyway, and one that is made of constants does not count.
    """
    users, levels, heavy = graph.users(), dict[Node | None, int](), dict[Node | None, int]()
    varying: set[Node] = set()

    def is_heavy(atom: Atom) -> bool:
        made, count = atom.producer, len(users[atom])
        return made in varying and count < shared and (heavy[made] > 0 or count > 1)

    for node in graph.nodes:
        levels[node] = 1 + max((levels[x.producer] for x in node.inputs if x.producer), default=0)
        heavy[node] = sum(map(is_heavy, set(node.inputs)))
        if any(x.producer in varying if x.producer else isinstance(x, Var) for x in node.inputs):
            varying.add(node)
    for node in reversed(graph.nodes):
        later = [user for var in node.outputs for user in users[var]]
        if heavy[node] <= 1 and later and None not in later:
            levels[node] = min(levels[user] for user in later) - 1
    return sorted(graph.nodes, key=levels.__getitem__)


def offer_stretches(nodes: Sequence[Node], least: int, take: Callable[[int, int, int], range | None]) -> None:
    """`take` gets the start, stop and period of each stretch of at least so many repeats.

    It returns the part that it wants, which is not offered again.
    """
    numbers: dict[Hashable, int] = {}
    sign = lambda n: (
        structure.EXACT.call(n.op.primitive, n.params),
        n.origin.settings,
        *(x.aval for x in n.inputs),
    )
    tokens = np.array([numbers.setdefault(sign(node), len(numbers)) for node in nodes])
    free, tried = np.ones(len(nodes), bool), set[int]()
    periods = _periods(tokens, free, least)
    while len(tried) < _CANDIDATES and (period := next((p for p in periods if p not in tried), None)):
        tried.add(period)
        before = free.sum()
        for start, stop in _stretches(tokens, free, period, least):
            start += int(np.argmax(free[start:stop]))  # it may begin within the last period of the one before
            within = tokens[start:stop]
            divisors = (each for each in range(1, period + 1) if period % each == 0)
            shortest = next(each for each in divisors if np.array_equal(within[each:], within[:-each]))
            if taken := take(start, stop, shortest) or (shortest < period and take(start, stop, period)):
                free[taken.start : taken.stop] = False
        periods = _periods(tokens, free, least) if free.sum() < before else periods


def _periods(tokens: np.ndarray, free: np.ndarray, least: int) -> list[int]:
    """The distances at which free calls recur, once or twice, those that span the most nodes first."""
    last: dict[int, list[int]] = {}
    gaps: defaultdict[tuple[int, int], float] = defaultdict(float)
    for index, token in zip(np.flatnonzero(free).tolist(), tokens[free].tolist()):
        earlier = last.setdefault(token, [])
        for turns, at in enumerate(reversed(earlier[-2:]), 1):
            gaps[token, index - at] += 1 / turns
        earlier.append(index)
    spans = sorted(
        ((count * gap, gap) for (_, gap), count in gaps.items() if count >= least - 1), reverse=True
    )
    return list(dict.fromkeys(gap for _, gap in spans))


def _stretches(tokens: np.ndarray, free: np.ndarray, period: int, least: int) -> list[tuple[int, int]]:
    """The free stretches that repeat with this period often enough."""
    same = (tokens[period:] == tokens[:-period]) & free[period:] & free[:-period]
    edges = np.flatnonzero(np.diff(np.concatenate([[False], same, [False]]))).reshape(-1, 2).tolist()
    return [(start, stop + period) for start, stop in edges if stop - start >= (least - 1) * period]
