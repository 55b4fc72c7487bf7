"""Saying why a softmax between two matmuls was not recognised as attention."""

from __future__ import annotations

from collections.abc import Iterator

from tracedispatch._jax import bodies
from tracedispatch.graph.bodies import bodies_of
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Node, named
from tracedispatch.nn.attention.patterns import backwards, match_attention, reaches_matmul, softmax_at
from tracedispatch.rewrite.cleanup import remove_dead_code
from tracedispatch.rewrite.patterns import Match
from tracedispatch.rewrite.search import Search, explainers
from tracedispatch.rewrite.views import is_real_float

_BY_JAX_GRAD = "a backward pass uses the values inside it, and is too small or not JAX's usual one"


def attention_misses(graph: Graph) -> Iterator[str]:
    """The line and the reason of each attention that was not recognised, in a graph and in its bodies."""
    graph = remove_dead_code(graph)
    everything, forward = Search(graph), Search(_without_backward(graph))
    for node in graph.nodes:
        if node.kind in bodies.WITH_BODIES:
            for body in bodies_of(node):
                yield from attention_misses(body)
        elif len(node.outputs) == 1 and is_real_float(node.outputs[0].aval) and not node.origin.is_backward:
            found = softmax_at(node, forward)
            if (
                found
                and _is_between_matmuls(found, forward)
                and (reason := _reason(found, forward, everything))
            ):
                yield f"not recognised ({node.origin.line or 'unknown line'}), because {reason}"


def _without_backward(graph: Graph) -> Graph:
    nodes = [node for node in graph.nodes if not node.origin.is_backward]
    return Graph(graph.inputs, nodes, graph.outputs)


def _is_between_matmuls(softmax: Match, search: Search) -> bool:
    """A router's softmax is too, but has a `top_k` on one side."""
    forwards = lambda atom: [(user, var) for user in search.users[atom] if user for var in user.outputs]
    sides = (softmax.inputs[0], backwards), (softmax.root.outputs[0], forwards)
    is_routing = any(node.kind == "top_k" for atom, step in sides for node, _ in step(atom))
    return not is_routing and all(reaches_matmul(*side) for side in sides)


def _reason(found: Match, forward: Search, everything: Search) -> str | None:
    readings = list(match_attention(found, forward.users, forward.constants))
    matches = [reading for reading in readings if isinstance(reading, Match)]
    if not matches:
        return str(next(iter(readings), "its logits carry instructions for XLA"))
    users: list[Node | None] = min(map(everything.outside_users, matches), key=len)
    if any(user and user.origin.is_backward for user in users):
        return _BY_JAX_GRAD
    return f"{named(users[0]) if users[0] else 'the result'} uses a value inside it" if users else None


explainers["attention"] = attention_misses
