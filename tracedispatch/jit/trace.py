"""`td.trace`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from tracedispatch._jax import core
from tracedispatch._jax.tracebacks import boundary
from tracedispatch.capture.state.call import Call, Caller, check_callable
from tracedispatch.capture.state.changes import Changes
from tracedispatch.graph.graph import Graph, interpret
from tracedispatch.graph.phases import Phases, split_phases
from tracedispatch.graph.recording import record_call
from tracedispatch.jit.dynamic import SymbolicGraph, record_symbolic
from tracedispatch.jit.shape_specs import NotSymbolic, check_dynamic
from tracedispatch.modules.paths import can_name_modules, has_transforms, naming_modules
from tracedispatch.rewrite.cleanup import fold_constants, remove_dead_code
from tracedispatch.rewrite.recognition import Composites, recognise

has_transforms(__file__)


class TracedGraph(Graph):
    """The graph of a function, which is called as the function is."""

    def __init__(
        self,
        graph: Graph,
        caller: Caller,
        call: Call,
        changes: Changes,
        symbolic: SymbolicGraph | None = None,
    ) -> None:
        super().__init__(graph.inputs, graph.nodes, graph.outputs, graph.name)
        self._caller = caller
        self._spec = call.spec
        self._changes = changes
        self._specialised: Callable[[Any, bool], Graph] | None = None
        if symbolic is not None:
            self._specialised = functools.lru_cache(256)(lambda *case: _tidied(symbolic.specialise(*case)))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the graph in the interpreter, on arguments like the traced ones. NNX state is updated."""
        call = self._caller(args, kwargs)
        if call.spec != self._spec:
            raise TypeError(
                f"The graph {self.name} was traced for arguments of another structure: a different number of "
                "them, other static values, or a model that has changed since. Trace it again."
            )
        graph: Graph = self
        if self._specialised is not None:
            try:
                graph = self._specialised(call.avals(), not core.is_evaluating())
            except NotSymbolic as reason:
                raise TypeError(f"The graph {self.name} does not hold for these sizes: {reason}.") from None
        for var, aval in zip(graph.inputs, call.avals()):
            if (aval.shape, aval.dtype) != (var.aval.shape, var.aval.dtype):
                raise TypeError(
                    f"The graph {self.name} was traced for {var.name}: {core.describe(var.aval)}, "
                    f"but got {core.describe(aval)}."
                )
        leaves = [core.match_weak_type(leaf, var.aval) for leaf, var in zip(call.leaves, graph.inputs)]
        return call.deliver(self._changes, interpret(graph, leaves))

    def phases(self) -> Phases:
        """The forward and the backward graph of a gradient or a training step, and what is saved between."""
        return split_phases(self)


@boundary
def trace(fn: Callable[..., Any], /, *args: Any, dynamic: Any = None, **kwargs: Any) -> TracedGraph:
    """Record `fn(*args, **kwargs)` as a graph: composites recognised, scalars folded, dead code left out.

    Arguments are as for `td.jit`, and an array may be a `jax.ShapeDtypeStruct`. Nothing is changed.
    With `dynamic`, as for `td.jit`, sizes are symbols and the graph takes arrays of other sizes too.
    """
    check_callable(fn, "td.trace")
    caller = Caller(fn)
    call = caller(args, kwargs)
    check_dynamic(dynamic)
    if dynamic:
        symbolic = record_symbolic(call, dynamic)
        return TracedGraph(remove_dead_code(symbolic.graph), caller, call, symbolic.changes, symbolic)
    with naming_modules(call.modules()) if call.roots and can_name_modules() else contextlib.nullcontext():
        graph, changes = record_call(call)
    return TracedGraph(_tidied(graph), caller, call, changes)


def _tidied(graph: Graph) -> Graph:
    return recognise(remove_dead_code(fold_constants(graph)), Composites(across_modules=True))
