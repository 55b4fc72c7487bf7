"""Running a graph: XLA compiles each group that it can, and the interpreter runs the others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax.primitives import has_lowering
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.modes import Mode
from tracedispatch.dispatch.operator import Operator
from tracedispatch.dispatch.scope import changed_state
from tracedispatch.dispatch.table import Registration
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.interpreter import interpret
from tracedispatch.graph.nodes import Atom, Const, Node
from tracedispatch.passes.groups import Group, split_into_groups


class Placement(NamedTuple):
    """What `jax.jit` is told about a graph's inputs and outputs."""

    donated: tuple[int, ...] = ()
    inputs: Sequence[Any] | None = None
    outputs: Sequence[Any] | None = None

    def jit(self, fn: Callable[..., list[Any]], name: str, **options: Any) -> Any:
        run = lambda *args: fn(*args)
        run.__name__ = run.__qualname__ = name
        if self.inputs is not None:
            options["in_shardings"] = tuple(self.inputs)
        if self.outputs is not None:
            options["out_shardings"] = list(self.outputs)
        return jax.jit(run, donate_argnums=self.donated, **options)


class Program:
    """A graph made ready for one backend."""

    def __init__(self, graph: Graph, backend: Key, placement: Placement, options: dict[str, Any]) -> None:
        self.graph = graph
        self.backend = backend
        self._placement = placement
        self._options = options
        self._platform = jax.default_backend() if backend is Key.XLA else backend.name.lower()
        self._split(self._missing_rule)
        self._has_run = False

    def _split(self, obstacle: Callable[[Node], str | None]) -> None:
        self.groups = split_into_groups(self.graph, obstacle)
        self.kernels: dict[tuple[Operator, Registration], None] = {}
        """The kernels and decompositions chosen. Filled in as groups are lowered."""
        self.whole = None
        """The `jax.jit` function of the graph, if all of it is compiled."""
        if len(self.groups) == 1 and not self.groups[0].reasons:
            self.whole = self._compiled(self.graph, self._placement)
        else:
            self._runners = [self._runner(group) for group in self.groups]

    def _on_backend(self, graph: Graph) -> Callable[..., list[Any]]:
        kernels, backend = self.kernels, self.backend
        log = lambda op, entry: kernels.setdefault((op, entry))

        def run(*args: Any) -> list[Any]:
            with changed_state(lambda state: state.including(backend, log)):
                return interpret(graph, args)

        return run

    def _compiled(self, graph: Graph, placement: Placement) -> Any:
        return placement.jit(self._on_backend(graph), graph.name, **self._options)

    def _runner(self, group: Group) -> Callable[..., list[Any]]:
        if not group.reasons:
            return self._compiled(group.graph, Placement())  # type: ignore[no-any-return]
        # Under a mode, the dispatcher runs loops and branches itself, so none of them is compiled.
        return Mode()(self._on_backend(group.graph))

    def _missing_rule(self, node: Node) -> str | None:
        if has_lowering(node.op.primitive, [atom.aval for atom in node.inputs], node.params, self._platform):
            return None
        return f"{node.op.name} has no lowering for {self._platform}"

    def _failing_rule(self, node: Node) -> str | None:
        """Lower one node on its own, which is slow but finds the rules that refuse only some calls."""
        if reason := self._missing_rule(node):
            return reason
        avals = [atom.aval for atom in node.inputs]
        if node.op.primitive.ref_primitive or not all(isinstance(aval, core.ShapedArray) for aval in avals):
            return None
        try:
            with node.origin.configured():
                jax.jit(lambda *args: jaxprs.bind_equation(node.op.primitive, args, node.params)).lower(
                    *avals
                )
        except NotImplementedError as error:
            return f"{node.op.name} cannot be lowered for {self._platform}: {error}"
        return None

    def run(self, args: Sequence[Any]) -> Sequence[Any]:
        if self._has_run and self.whole is not None:
            return self.whole(*args)  # type: ignore[no-any-return]
        if not self._has_run and core.current_trace() is core.eval_trace:
            self._check_lowering(args)
            self._has_run = True
        return self._run_groups(args) if self.whole is None else self.whole(*args)

    def _check_lowering(self, args: Sequence[Any]) -> None:
        """Regroup if a rule refuses. This runs nothing, and the first call reuses the lowering."""
        if self.whole is not None:
            try:
                self.whole.lower(*args)
            except NotImplementedError as error:
                self._split(self._failing_rule)
                if self.whole is not None:  # no one operator is at fault
                    reason = f"JAX cannot lower the graph: {error}"
                    self.groups, self.whole = [Group(self.graph, (reason,))], None
                    self._runners = [self._runner(self.groups[0])]
        else:
            self._split(self._failing_rule)

    def _run_groups(self, args: Sequence[Any]) -> Sequence[Any]:
        values: dict[Atom, Any] = dict(zip(self.graph.inputs, _placed(args, self._placement.inputs)))
        last_use = {var: index for index, group in enumerate(self.groups) for var in group.graph.inputs}
        outputs = set(self.graph.outputs)
        for index, (group, runner) in enumerate(zip(self.groups, self._runners)):
            values.update(zip(group.graph.outputs, runner(*(values[var] for var in group.graph.inputs))))
            for var in group.graph.inputs:
                if last_use[var] == index and var not in outputs:
                    del values[var]
        results = [atom.value if isinstance(atom, Const) else values[atom] for atom in self.graph.outputs]
        return _placed([core.as_array(result) for result in results], self._placement.outputs)


def _placed(values: Sequence[Any], shardings: Sequence[Any] | None) -> Sequence[Any]:
    if shardings is None:
        return values
    return [value if to is None else jax.device_put(value, to) for value, to in zip(values, shardings)]
