"""Making a graph from another, with other values in the place of some, wherever those must then be made."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.rewriter import Rewriter

Edit = dict[Atom, Atom]
"""What stands for each of some values: another of the graph's, or a result of new nodes on such values."""


def rewired(graph: Graph, edit: Edit) -> Graph | None:
    """Without dead code. A node runs where it did, or when it is first needed. None if it needs itself."""
    effects = [node for node in graph.nodes if node.effectful]
    previous = {later: [earlier] for earlier, later in itertools.pairwise(effects)}

    def current(atom: Atom) -> Atom:
        while atom in edit:
            atom = edit[atom]
        return atom

    def needs(node: Node) -> Iterator[Node]:
        yield from previous.get(node, ())
        yield from filter(
            None, (current(atom).producer for atom in node.inputs if current(atom) not in given)
        )

    given, outputs = set(graph.inputs), [*map(current, graph.outputs)]
    last = [*effects, *(atom.producer for atom in outputs if atom.producer and atom not in given)]
    live, pending = set(last), list(last)
    while pending:
        found = set(needs(pending.pop())) - live
        live |= found
        pending += found
    rewriter = Rewriter()
    is_done: dict[Node, bool] = {}
    for root in (*(node for node in graph.nodes if node in live), *last):
        path = [] if root in is_done else [(root, needs(root))]
        while path:
            node, rest = path[-1]
            is_done[node] = False
            if (first := next((each for each in rest if not is_done.get(each)), None)) is None:
                operands = [rewriter.copy_of(current(atom)) for atom in node.inputs]
                rewriter.rename(zip(node.outputs, rewriter.add(node.with_inputs(operands))))
                is_done[path.pop()[0]] = True
            elif first in is_done:
                return None
            else:
                path.append((first, needs(first)))
    return Graph(graph.inputs, rewriter.nodes, [*map(rewriter.copy_of, outputs)], graph.name)
