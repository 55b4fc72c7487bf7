"""The recorder: the Tracer key's fallback hands it each call, and it answers with placeholders."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tracedispatch._jax import bodies, core, jaxprs
from tracedispatch._jax.core import Aval, Trace, set_current_trace
from tracedispatch._jax.intercept import (
    FunctionCall,
    Placeholder,
    escaped,
    needs_staging_rule,
    stage_constant,
)
from tracedispatch._jax.source import Origin, without_names
from tracedispatch.dispatch.dispatcher import Dispatcher
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.graph.builder import Builder
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Const, Node, Var


class Recorded(Placeholder):
    """What the user's code holds in place of an array while it is recorded."""

    __slots__ = ()

    def whence(self) -> str:
        seen, pending = set(), [self.atom]
        for atom in pending:
            if atom.producer is not None and atom.producer not in seen:
                seen.add(atom.producer)
                pending += atom.producer.inputs
        names = list(dict.fromkeys(atom.name for atom in pending if isinstance(atom, Var) and atom.name))
        line = self.atom.producer and self.atom.producer.origin.line
        return (
            "\nThe function is being recorded, so this value is not known yet."
            + (f" It is computed at {line}." if line else "")
            + (f" It depends on {', '.join(names[:5])}{' and more' * (len(names) > 5)}." if names else "")
        )


class Recorder(Builder):
    """Turns the calls made in its scope into nodes."""

    placeholder_type = Recorded

    def __init__(self, parent: Trace, identity: Any = None) -> None:
        super().__init__()
        self.scope = Dispatcher.recording(self, parent, identity)
        self._constants: MutableMapping[int, Const] = weakref.WeakValueDictionary()
        self._host_arrays: dict[Any, Const] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with set_current_trace(self.scope), without_names():
                yield
        finally:
            self.close()

    def close(self) -> None:
        self.scope.invalidate()

    def value(self, atom: Atom) -> Any:
        """What the user's code gets for `atom`."""
        return self.placeholder_type(self.scope, atom)

    def owns(self, value: Any) -> bool:
        return isinstance(value, Recorded) and core.trace_of(value) is self.scope

    def atom(self, value: Any) -> Atom:
        if self.owns(value):
            return value.atom  # type: ignore[no-any-return]
        if isinstance(value, core.Tracer):
            if not core.trace_of(value).is_valid():
                raise escaped(value)
            return self._constant(value)
        if hasattr(type(value), "dimension_as_value"):  # a symbolic size
            with set_current_trace(self.scope):
                return self.atom(value.dimension_as_value())
        value = core.canonicalize(value)
        return self._host_array(value) if isinstance(value, np.ndarray) else self._constant(value)

    def _constant(self, value: Any) -> Const:
        """One atom for all uses of a value, so that passes can tell that they are the same."""
        if (known := self._constants.get(id(value))) is None:
            known = self._constants[id(value)] = Const(value)
        return known

    def _host_array(self, array: np.ndarray) -> Const:
        """A copy, since the caller may go on to change its array. One copy serves while it has not."""
        key = array.ctypes.data, array.strides, core.typeof(array)
        known = self._host_arrays.get(key)
        if known is None or known.value.tobytes() != array.tobytes():
            known = self._host_arrays[key] = Const(core.constant(np.array(array), core.typeof(array)))
        return known

    def record(self, op: Operator, args: Sequence[Any], params: Params) -> Any:
        primitive = op.primitive
        if _is_folded(args):
            with set_current_trace(core.eval_trace):
                return primitive.bind(*args, **params)
        inputs = [self.atom(arg) for arg in args]
        avals = [atom.aval for atom in inputs]
        if self.inlines(primitive, params):
            body = bodies.body_of(params)
        elif needs_staging_rule(primitive, avals, params):
            body = jaxprs.stage(lambda *xs: jaxprs.bind_equation(primitive, xs, params), avals)
        else:
            return self._record_node(op, args, inputs, params)
        return self._results(op, self.splice(body, inputs, Origin.here()))

    def _record_node(self, op: Operator, args: Sequence[Any], inputs: Sequence[Atom], params: Params) -> Any:
        types = core.abstract_eval(op.primitive, [atom.aval for atom in inputs], params)
        return self._results(op, self.add(Node(op, inputs, params, *types, Origin.here())))

    def _results(self, op: Operator, atoms: Sequence[Atom]) -> Any:
        return [*map(self.value, atoms)] if op.primitive.multiple_results else self.value(atoms[0])

    def record_call(self, call: FunctionCall) -> Any:
        if _is_folded(call.args):
            with set_current_trace(core.eval_trace):
                return call.bind()
        staged, pack = call.stage()
        inputs = [self.atom(arg) for arg in call.args]  # only now: the body may have read one of them
        return pack([self.value(atom) for atom in self.splice(staged, inputs, Origin.here())])

    def record_constant(self, value: Any) -> Any:
        return stage_constant(core.eval_trace, value) if _is_folded([value]) else self.value(self.atom(value))


def _is_folded(args: Sequence[Any]) -> bool:
    return core.folding_constants() and not any(isinstance(arg, core.Tracer) for arg in args)


def record(
    fn: Callable[..., Sequence[Any]],
    avals: Sequence[Aval],
    names: Sequence[str],
    name: str,
    by: Callable[..., Recorder] = Recorder,
) -> Graph:
    """Record a function from arrays to a list of arrays. Modes entered outside it are suspended."""
    recorder = by(core.eval_trace)
    inputs = [Var(aval, name=label) for aval, label in zip(avals, names)]
    with recorder.active():
        outputs = [recorder.atom(value) for value in fn(*map(recorder.value, inputs))]
    return Graph(inputs, recorder.nodes, outputs, name)
