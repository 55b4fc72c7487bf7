"""Value numbering: two values get one number if the same call computes them from equal operands.

Rederivation uses it to look up a whole backward pass, which has several results and an unknown cotangent.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from tracedispatch._jax import structure
from tracedispatch._jax.mesh_types import says_more_than_shape, without_idle_shardings
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Const, Node
from tracedispatch.rewrite.cleanup import is_repeatable
from tracedispatch.rewrite.constants import Evaluator

SUM = "add_any"
"""The primitive that adds cotangents. Their order depends on what else uses a value, so it is ignored."""


class Definition(NamedTuple):
    call: Hashable
    operands: tuple[int, ...]
    result: int = 0


def _changes_nothing(node: Node) -> bool:
    """Whether this only restates a type, which one trace may do and another may not."""
    if node.kind == "reshard":
        return not any(says_more_than_shape(x.aval) for x in (*node.inputs, *node.outputs))
    return node.kind == "broadcast_in_dim" and [x.aval for x in node.inputs] == [node.outputs[0].aval]


class Numbering:
    """The numbers of a graph's values. A barrier's results have those of its operands."""

    def __init__(self, graph: Graph) -> None:
        self.definitions: list[Definition] = []
        self.holders: dict[int, list[Atom]] = defaultdict(list)
        """The results in the graph that have each number."""
        self.uses: dict[tuple[Hashable, int], list[Definition]] = defaultdict(list)
        """The definitions with a given call, and a given number among their first three operands."""
        self._numbers: dict[Hashable, int] = {}
        self._of: dict[Atom, int] = {}
        self._constants = Evaluator(limit=1)
        for node in graph.nodes:
            numbers = self.results(node, [self.of(atom) for atom in node.inputs])
            self._of.update(zip(node.outputs, numbers))
            for var, number in zip(node.outputs, numbers) if node.kind != "optimization_barrier" else ():
                self.holders[number].append(var)
                for operand in (definition := self.definitions[number]).operands[:3]:
                    self.uses[definition.call, operand].append(definition)

    def _number(self, definition: Definition) -> int:
        if (number := self._numbers.setdefault(definition, len(self.definitions))) == len(self.definitions):
            self.definitions.append(definition)
        return number

    def unknown(self) -> int:
        return self._number(Definition(object(), ()))

    def of(self, atom: Atom) -> int:
        if atom not in self._of:
            name = (atom.aval, structure.EXACT.constant(atom.value)) if isinstance(atom, Const) else atom
            self._of[atom] = self._number(Definition(self._scalar(atom) or name, ()))
        return self._of[atom]

    def _scalar(self, atom: Atom) -> Hashable:
        """The key of a known scalar: its value, since a jaxpr has folded the casts that a recording keeps."""
        value = None if getattr(atom.aval, "shape", True) else self._constants.value(atom)
        return None if value is None else structure.EXACT.constant(value)

    def terms(self, number: int) -> tuple[int, ...]:
        definition = self.definitions[number]
        return definition.operands if definition.call == SUM else (number,)

    def results(self, node: Node, operands: Sequence[int]) -> Sequence[int]:
        if node.kind == "optimization_barrier" or _changes_nothing(node):
            return operands
        if len(node.outputs) == 1 and (scalar := self._scalar(node.outputs[0])):
            return [self._number(Definition(scalar, ()))]
        if node.kind == SUM:
            terms = sorted(term for operand in operands for term in self.terms(operand))
            return [self._number(Definition(SUM, tuple(terms)))]
        params = without_idle_shardings(node.op.primitive, node.params)
        call = structure.EXACT.call(node.op.primitive, params) if is_repeatable(node) else node
        return [self._number(Definition(call, tuple(operands), index)) for index in range(len(node.outputs))]

    def evaluate(self, graph: Graph, inputs: Iterable[int]) -> dict[Atom, int]:
        """The numbers that another graph's values would have, given those of its inputs."""
        numbers: dict[Atom, int] = dict(zip(graph.inputs, inputs, strict=True))
        numbers.update((const, self.of(const)) for const in graph.constants)
        for node in graph.nodes:
            numbers.update(zip(node.outputs, self.results(node, [numbers[atom] for atom in node.inputs])))
        return numbers
