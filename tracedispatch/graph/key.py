"""A run of nodes stripped of names, so that equal runs can be told by a key."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence

from tracedispatch._jax import structure
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node, Var
from tracedispatch.graph.rewriter import Rewriter


class GraphKey:
    """`key` tells all about some nodes but the values of their `operands`, the atoms from outside them."""

    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[Atom],
        inputs: Sequence[Var] = (),
        keys: structure.Keys = structure.EXACT,
    ) -> None:
        self.nodes = nodes
        self.outputs = outputs
        self.operands: list[Atom] = list(inputs)
        numbers: dict[Atom, int] = {var: number for number, var in enumerate(inputs)}

        def new(atom: Atom) -> int:
            self.operands.append(atom)
            numbers[atom] = len(numbers)
            return -1

        calls = []
        for node in nodes:
            wires = [numbers[atom] if atom in numbers else new(atom) for atom in node.inputs]
            calls.append((keys.call(node.op.primitive, node.params), node.origin.settings, *wires))
            for var in node.outputs:
                numbers[var] = len(numbers)
        results = tuple(numbers[atom] if atom in numbers else new(atom) for atom in outputs)
        self.key: Hashable = len(inputs), tuple(atom.aval for atom in self.operands), tuple(calls), results

    def graph(self, name: str, kept: Collection[int]) -> Graph:
        """A copy whose inputs are the operands, but for the constants at the positions `kept`."""
        inputs = {atom: Var(atom.aval) for index, atom in enumerate(self.operands) if index not in kept}
        return Rewriter(inputs).run(Graph(list(inputs.values()), self.nodes, self.outputs, name))
