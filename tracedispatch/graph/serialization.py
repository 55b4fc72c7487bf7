"""A graph as JSON, and its digest.

The digest covers a graph's operators, params, types, constants, wiring and scope names, and is the same in
every process. It leaves out lines of source and derivative rules. So a graph that is read back may be
evaluated, but not differentiated.
"""

from __future__ import annotations

import json
from typing import Any

from tracedispatch._jax import bodies, core, structure
from tracedispatch._jax.descriptions import (
    Describer,
    Description,
    NoDescription,
    absent_rules,
    as_description,
    digest_of,
)
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch._jax.source import Origin
from tracedispatch.dispatch.dispatcher import operator_for
from tracedispatch.graph.bodies import graph_of
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Const, Node, Var

OWN_NAMESPACES = ("lax", "nn", "prim")
"""Any other operator is a user's, whose meaning is in code that no digest covers."""


class Serializer:
    """Writes and reads the graphs that passes make of `source`, and has the `digest` of that one.

    What a written graph has in common with `source` is referred to, not stored: large constants, unchanged
    bodies, meshes, and tracebacks. Raises `NoDescription` if a graph holds a callback or a user's operator.
    """

    def __init__(self, source: Graph) -> None:
        self._source = source
        self._describer = Describer(lambda jaxpr: self._digest(graph_of(jaxpr)))
        self._digests: dict[Graph, str] = {}
        self._described: dict[str, tuple[Description, Graph]] = {}
        self.digest = self._digest(source)
        self._of_source = {*self._described, *self._describer.known}
        nodes = (node for _, graph in self._described.values() for node in graph.nodes)
        self._tracebacks = [node.origin.traceback for node in nodes]

    def _digest(self, graph: Graph) -> str:
        if graph not in self._digests:
            digest = self._digests[graph] = digest_of(description := self._describe(graph))
            self._described.setdefault(digest, (description, graph))
        return self._digests[graph]

    def _describe(self, graph: Graph) -> Description:
        """Each distinct type, call and scope is listed once, and the nodes refer to it by its number."""
        describe, table = self._describer.describe, dict[Description, int]()
        listed = lambda description: table.setdefault(description, len(table))
        numbers: dict[Atom, int] = {}

        def defined(var: Var) -> int:
            numbers[var] = len(numbers)
            return listed(describe(var.aval))

        def used(atom: Atom) -> Any:
            """A constant is described at its first use."""
            if atom in numbers:
                return numbers[atom]
            if not isinstance(atom, Const):
                raise NoDescription("a body reads a value that it is not given")
            numbers[atom] = len(numbers)
            return (listed(self._describer.constant(atom.value)),)

        def call(node: Node) -> Description:
            if node.op.schema.namespace not in OWN_NAMESPACES:
                raise NoDescription(f"{node.op.name} is a user's operator")
            rules = structure.DERIVATIVE_RULES.get(node.kind, ())
            params = [(name, describe(value)) for name, value in node.params.items() if name not in rules]
            # As text, since the table would take True for 1.
            return json.dumps((describe(node.op.primitive), params, node.effectful))

        inputs = tuple(map(defined, graph.inputs))
        nodes = tuple(
            (
                listed(call(node)),
                listed(describe(node.origin.name_stack)),
                listed(describe(node.origin.settings)),
                tuple(map(used, node.inputs)),
                tuple(map(defined, node.outputs)),
            )
            for node in graph.nodes
        )
        return inputs, nodes, tuple(map(used, graph.outputs)), tuple(table)

    def write(self, graph: Graph) -> str:
        main, known = self._digest(graph), self._describer.known
        numbers = {id(traceback): number for number, traceback in enumerate(self._tracebacks)}
        graphs = {
            digest: (description, [numbers.get(id(node.origin.traceback)) for node in each.nodes])
            for digest, (description, each) in self._described.items()
            if digest not in self._of_source
        }
        new = (each for each in known if each not in self._of_source)
        arrays = {each[2]: data for each in new if (data := self._describer.contents(each))}
        return json.dumps({"main": main, "graphs": graphs, "arrays": arrays}, separators=(",", ":"))

    def read(self, text: str) -> Graph:
        """The graph that `write` was given in another process. Its digest must be the stored one."""
        stored = json.loads(text)
        with core.set_current_trace(core.eval_trace):
            graph = self._read(stored["main"], stored, self._source.name)
        types = lambda each: [atom.aval for atom in (*each.inputs, *each.outputs)]
        if self._digest(graph) != stored["main"] or types(graph) != types(self._source):
            raise NoDescription("the graph that was read is not the one that was written")
        return graph

    def _read(self, digest: str, stored: dict[str, Any], name: str) -> Graph:
        if digest in self._described:
            return self._described[digest][1]
        (inputs, nodes, outputs, table), lines = stored["graphs"][digest]

        def read(description: Any) -> Any:
            return self._describer.read(as_description(description), stored["arrays"], read_body)

        def read_body(digest: str) -> Jaxpr:
            return self._read(digest, stored, "body").to_jaxpr()

        def read_call(text: str, settings: Origin) -> tuple[Any, dict[str, Any], bool]:
            primitive, described, effectful = json.loads(text)
            op = operator_for(read(primitive))
            params = {key: read(value) for key, value in described if key != "jaxpr"}
            with settings.configured(), bodies.scope_of_bodies(op.primitive, params):
                params = {key: read(value) for key, value in described}
            return op, params | absent_rules(op.primitive.name), effectful

        values: dict[int, Any] = {}
        value = lambda number: (
            values[number] if number in values else values.setdefault(number, read(table[number]))
        )
        atoms: list[Any] = [Var(value(number)) for number in inputs]

        def used(operand: Any) -> Atom:
            if isinstance(operand, list):
                atoms.append(Const(value(operand[0])))
            return atoms[-1 if isinstance(operand, list) else operand]  # type: ignore[no-any-return]

        made = []
        for (call, names, settings, operands, results), line in zip(nodes, lines, strict=True):
            origin = Origin(None if line is None else self._tracebacks[line], value(names), value(settings))
            if call not in values:
                values[call] = read_call(table[call], origin)
            op, params, effectful = values[call]
            made.append(Node(op, [*map(used, operands)], params, [*map(value, results)], effectful, origin))
            atoms += made[-1].outputs
        return Graph(atoms[: len(inputs)], made, [*map(used, outputs)], name)
