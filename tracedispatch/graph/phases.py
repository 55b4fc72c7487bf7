"""The graph of a gradient, cut into its forward and its backward pass."""

from __future__ import annotations

import dataclasses

from tracedispatch._jax import core
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node, Var
from tracedispatch.graph.printing import format_graphs


@dataclasses.dataclass(frozen=True, repr=False)
class Phases:
    forward: Graph
    """It returns its share of the outputs, then what is saved."""
    backward: Graph
    """It takes what is saved. What uses the gradients, such as an optimizer, is part of it."""

    @property
    def saved(self) -> tuple[Var, ...]:
        """The values that backward takes from forward. Inputs are among them, if it needs them."""
        return self.backward.inputs

    @property
    def saved_bytes(self) -> int:
        return sum(
            var.aval.size * var.aval.dtype.itemsize for var in self.saved if core.is_array_type(var.aval)
        )

    def __repr__(self) -> str:
        graphs = format_graphs({"forward": self.forward, "backward": self.backward})
        return f"{graphs}\nsaved for backward: {self.saved_bytes:,} bytes"


def split_phases(graph: Graph) -> Phases:
    late: set[Atom] = set()
    forward: list[Node] = []
    backward: list[Node] = []
    for node in graph.nodes:
        is_late = node.origin.is_backward or not late.isdisjoint(node.inputs)
        (backward if is_late else forward).append(node)
        late.update(node.outputs if is_late else ())
    if not backward:
        raise ValueError(f"The graph {graph.name} has no backward pass. Trace td.grad(f) rather than f.")
    crossing = (atom for node in backward for atom in node.inputs if atom not in late)
    saved = [atom for atom in dict.fromkeys(crossing) if isinstance(atom, Var)]
    early = [atom for atom in graph.outputs if atom not in late]
    return Phases(
        Graph(graph.inputs, forward, [*early, *saved], "forward"),
        Graph(saved, backward, [atom for atom in graph.outputs if atom in late], "backward"),
    )
