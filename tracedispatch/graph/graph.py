"""The graph itself."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax.source import current_names
from tracedispatch.display.reports import as_html
from tracedispatch.graph.builder import read_jaxpr
from tracedispatch.graph.interpreter import Schedule, run_node
from tracedispatch.graph.nodes import Atom, Const, Node, Var, is_traced_constant
from tracedispatch.graph.printing import format_graphs


class Graph:
    """Operator calls in the order in which they run. A graph is never changed; passes make new ones."""

    def __init__(
        self, inputs: Sequence[Var], nodes: Sequence[Node], outputs: Sequence[Atom], name: str = "graph"
    ) -> None:
        self.inputs = tuple(inputs)
        self.nodes = tuple(nodes)
        self.outputs = tuple(outputs)
        self.name = name

    def __call__(self, *args: Any) -> Any:
        """Run the graph in the interpreter, on one array for each of `inputs`."""
        return interpret(self, args)

    def to_jaxpr(self) -> Any:
        """A closed jaxpr from `inputs` to `outputs`."""
        return jaxprs.stage(lambda *args: interpret(self, args), [var.aval for var in self.inputs], self.name)

    def _used_atoms(self) -> Iterator[Atom]:
        """Each use of a value, by a node or as an output."""
        for node in self.nodes:
            yield from node.inputs
        yield from self.outputs

    def users(self) -> dict[Atom, list[Node | None]]:
        """The nodes that use each value. None stands for the graph's outputs."""
        found: dict[Atom, list[Node | None]] = defaultdict(list)
        for node in (*self.nodes, None):
            for atom in node.inputs if node else self.outputs:
                found[atom].append(node)
        return found

    @property
    def constants(self) -> list[Const]:
        return [atom for atom in self._used_atoms() if isinstance(atom, Const)]

    @property
    def _closes_over_tracers(self) -> bool:
        return any(map(is_traced_constant, self._used_atoms()))

    @property
    def _returns_refs(self) -> bool:
        return any(core.is_ref_type(atom.aval) for atom in self.outputs)

    @functools.cached_property
    def _schedule(self) -> Schedule[Node]:
        return Schedule(self.nodes, self.outputs)

    @functools.cached_property
    def _placement(self) -> Any:
        return jaxprs.placement_for((node.op.primitive, node.params) for node in self.nodes)

    def _on_its_devices(self, args: Sequence[Any]) -> Any:
        """The scope in which its operators must run."""
        return self._placement(args) if self._placement else contextlib.nullcontext()

    def __repr__(self) -> str:
        return format_graphs({self.name: self})

    def _repr_html_(self) -> str:
        from tracedispatch.graph.picture import picture  # only notebooks need it

        try:
            return picture(self, self.name)
        except ImportError as error:
            return as_html([str(error), repr(self)])


def from_jaxpr(jaxpr: jaxprs.Jaxpr) -> Graph:
    return Graph(*read_jaxpr(jaxpr), "body")


def interpret(graph: Graph, args: Sequence[Any]) -> list[Any]:
    """Dispatch each node in its order."""
    if len(args) != len(graph.inputs):
        raise TypeError(f"The graph {graph.name} takes {len(graph.inputs)} inputs, but got {len(args)}.")
    names = current_names()
    with graph._on_its_devices(args):
        results = graph._schedule.run(zip(graph.inputs, args), lambda node, xs: run_node(node, xs, names))
    return [*map(core.as_array, results)]
