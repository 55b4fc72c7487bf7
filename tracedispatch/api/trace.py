"""`td.trace`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tracedispatch._jax import core
from tracedispatch.api.jit import check_callable
from tracedispatch.dispatch.modes import Mode
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.interpreter import interpret
from tracedispatch.graph.recording import record_call
from tracedispatch.passes.cleanup import fold_constants, remove_dead_code
from tracedispatch.passes.recognition import recognise
from tracedispatch.state.call import Call, Caller
from tracedispatch.state.changes import Changes


class TracedGraph(Graph):
    """The graph of a function, which is called as the function is."""

    def __init__(self, graph: Graph, caller: Caller, call: Call, changes: Changes) -> None:
        super().__init__(graph.inputs, graph.nodes, graph.outputs, graph.name)
        self._caller = caller
        self._spec = call.spec
        self._changes = changes

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the graph in the interpreter, on arguments like the traced ones. NNX state is updated."""
        call = self._caller(args, kwargs)
        if call.spec != self._spec:
            raise TypeError(
                f"The graph {self.name} was traced for arguments of another structure: a different number of "
                "them, other static values, or a model that has changed since. Trace it again."
            )
        for var, aval in zip(self.inputs, call.avals()):
            if (aval.shape, aval.dtype) != (var.aval.shape, var.aval.dtype):
                raise TypeError(
                    f"The graph {self.name} was traced for {var.name}: {core.describe(var.aval)}, "
                    f"but got {core.describe(aval)}."
                )
        leaves = [core.match_weak_type(leaf, var.aval) for leaf, var in zip(call.leaves, self.inputs)]
        return call.deliver(self._changes, interpret(self, leaves))


def trace(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> TracedGraph:
    """Record `fn(*args, **kwargs)` as a graph: composites recognised, scalars folded, dead code left out.

    Arguments are as for `td.jit`, and an array may be a `jax.ShapeDtypeStruct`. Nothing is changed.
    """
    check_callable(fn, "td.trace")
    caller = Caller(fn)
    call = caller(args, kwargs)
    graph, changes = record_call(call)
    return TracedGraph(recognise(remove_dead_code(fold_constants(graph))), caller, call, changes)


def recognising(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, run as a graph with its composites recognised."""

    def run(*args: Any, **kwargs: Any) -> Any:
        call = Caller(fn, keyed=False)(args, kwargs)
        graph, changes = record_call(call)
        return call.deliver(changes, interpret(recognise(graph), call.leaves))

    return run


Mode._recognising = staticmethod(recognising)  # the dispatcher lies below graphs, and cannot import them
