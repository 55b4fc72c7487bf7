"""The one loop that runs a graph. Under JAX's tracing, the same run is its lowering."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

from tracedispatch._jax import jaxprs
from tracedispatch.graph.nodes import Atom, Const, Node, Var


class Step(Protocol):
    """A node, or several that run as one: a fusion group or a differentiable subgraph."""

    @property
    def inputs(self) -> Sequence[Atom]: ...
    @property
    def outputs(self) -> Sequence[Atom]: ...


S = TypeVar("S", bound=Step)


class Schedule(Generic[S]):
    """Steps in their order, each with the values that nothing needs after it."""

    def __init__(self, steps: Sequence[S], outputs: Sequence[Atom]) -> None:
        self._outputs = outputs
        self._steps: list[tuple[S, list[Var]]] = []
        needed = set(outputs)
        for step in reversed(steps):
            finished = [atom for atom in {*step.inputs, *step.outputs} - needed if isinstance(atom, Var)]
            self._steps.append((step, finished))
            needed.update(finished)
        self._steps.reverse()

    def run(
        self, given: Iterable[tuple[Atom, Any]], call: Callable[[S, list[Any]], Sequence[Any]]
    ) -> list[Any]:
        """The outputs, by `call(step, operands)` for each step. A value is dropped after its last use."""
        values = dict(given)
        for step, finished in self._steps:
            values.update(zip(step.outputs, call(step, [value_of(atom, values) for atom in step.inputs])))
            for var in finished:
                del values[var]
        return [value_of(atom, values) for atom in self._outputs]


def value_of(atom: Atom, values: Mapping[Atom, Any]) -> Any:
    return atom.value if isinstance(atom, Const) else values[atom]


def run_node(node: Node, args: Sequence[Any], names: Any) -> list[Any]:
    """Dispatch one node as if from its original line, under the name stack `names`."""
    with node.origin.located(names), node.origin.configured():
        return jaxprs.bind_equation(node.op.primitive, args, node.params)
