"""The minimum vertex cut of a directed graph, by the Edmonds-Karp algorithm."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

V = TypeVar("V", bound=Hashable)
_SINK = "sink"


def minimum_cut(starts: Sequence[V], edges: Mapping[V, Sequence[V]], weight: Callable[[V], int]) -> list[V]:
    """The lightest set of vertices that blocks every path from `starts` to a vertex that `edges` lacks.

    Of several such sets, it is the one nearest to `starts`.
    """
    vertices = dict.fromkeys([*starts, *(vertex for onward in edges.values() for vertex in onward)])
    # Each vertex becomes an edge from (vertex, "in") to (vertex, "out"), with its weight as the capacity.
    capacity: dict[Hashable, dict[Hashable, float]] = defaultdict(lambda: defaultdict(float))
    for vertex in vertices:
        capacity[vertex, "in"][vertex, "out"] = weight(vertex)
        for onward in [(each, "in") for each in edges[vertex]] if vertex in edges else [_SINK]:
            capacity[vertex, "out"][onward] = math.inf
    cut_off: set[Hashable] = set()  # no path with capacity left leads from these to the sink
    for vertex in starts:
        while (vertex, "in") not in cut_off:
            paths: dict[Hashable, tuple[tuple[Hashable, Hashable], ...]] = {(vertex, "in"): ()}
            for here in (queue := list(paths)):
                for there, left in capacity[here].items():
                    if left and there not in paths and there not in cut_off:
                        paths[there] = (*paths[here], (here, there))
                        queue.append(there)
                if _SINK in paths:
                    flow = min(capacity[tail][head] for tail, head in paths[_SINK])
                    for tail, head in paths[_SINK]:
                        capacity[tail][head] -= flow
                        capacity[head][tail] += flow
                    break
            else:
                cut_off.update(paths)
    return [vertex for vertex in vertices if (vertex, "in") in cut_off and (vertex, "out") not in cut_off]
