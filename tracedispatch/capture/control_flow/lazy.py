"""Recording on real values: operators wait until Python reads a result, then run as one cached segment."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import jax

from tracedispatch._jax import bodies, core, jaxprs, settings, structure
from tracedispatch._jax.concretization import Concretization
from tracedispatch._jax.core import Aval, Primitive, set_current_trace
from tracedispatch._jax.intercept import FunctionCall
from tracedispatch._jax.source import JAX_FOLDER, Origin, current_names, restored_names
from tracedispatch.capture.control_flow.placeholders import Known, LazyArray
from tracedispatch.capture.control_flow.segments import LARGE, Compiler, SegmentCache
from tracedispatch.compile.program import Program
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.graph.key import GraphKey
from tracedispatch.graph.nodes import Atom, Const, Node
from tracedispatch.graph.recorder import Recorder

# A callback is a new object in each call, and a transfer may put two devices into one program.
_AT_ONCE = frozenset({"pure_callback", "device_put"})


class LazyRecorder(Recorder):
    """Runs a function that converts arrays to Python values. Each conversion runs the pending nodes."""

    placeholder_type = LazyArray
    has_values = True
    runs_python = True
    careful = False

    def __init__(self, segments: SegmentCache, compiler: Compiler, identity: Any = None) -> None:
        super().__init__(core.eval_trace, identity)
        self._constants = {}
        self._originals: list[Any] = []
        self._segments = segments
        self._compiler = compiler
        self._outer = core.current_trace()
        self._settings, self._names = settings.capture(), current_names()
        self._handed_out: list[weakref.ref[LazyArray]] = []
        self._earlier: list[weakref.ref[LazyArray]] = []
        self.operators = self.elements = 0
        """How many operators have run, and how many elements the largest array of each had, in all."""
        self.segments_run: dict[Program, None] = {}
        self.had_effects = False
        self.closed = False
        self._has_views = False
        """Whether the node in the making reads a NumPy array that was not copied, and so cannot wait."""

    def close(self) -> None:
        self.closed = True
        self._forget_nodes()

    def value(self, atom: Atom) -> Any:
        placeholder = LazyArray(self.scope, atom)
        self._handed_out.append(weakref.ref(placeholder))
        return placeholder

    def hand_out(self, placeholder: LazyArray) -> None:
        self._handed_out.append(weakref.ref(placeholder))

    def atom(self, value: Any) -> Atom:
        if issubclass(type(value), LazyArray):
            if core.trace_of(value) is self.scope:
                return value.atom  # type: ignore[no-any-return]
            value = value.full_lower()
        return super().atom(value)

    def _host_array(self, array: Any) -> Const:
        # If its address were used again, a segment's key would vary by chance. The array itself must go:
        # JAX reuses its conversion of a float64 array for as long as that lives, even after an edit.
        self._originals.append(array if array.base is None else array.base)
        if self.runs_python and array.nbytes > LARGE and not core.typeof(array).weak_type:
            with self.outside(), set_current_trace(core.eval_trace):
                return self._constant(self._segments.on_device(array))
        return super()._host_array(array)

    def inlines(self, primitive: Any, params: Params) -> bool:
        # A segment does that once, when it is made. By then a NumPy array in the body may have been refilled.
        return super().inlines(primitive, params) and _has_numpy_constants(primitive, params)

    def record(self, op: Operator, args: Sequence[Any], params: Params) -> Any:
        if op.primitive.name != "jit" and not core.is_hashable(params):  # JAX passes on a size unread
            params = {name: _with_numbers(value) for name, value in params.items()}
        results = super().record(op, args, params)
        if self._has_views:
            self._has_views = False
            self.flush()
            jax.block_until_ready([self.real(result) for result in jax.tree.leaves(results)])
        return results

    def _record_node(self, op: Operator, args: Sequence[Any], inputs: Sequence[Atom], params: Params) -> Any:
        primitive = op.primitive
        if not core.has_abstract_eval(primitive) and self.leave(f"{op.name} has no shape rule"):
            return self._bind_at_once(primitive, args, params)
        avals, effectful = _types(primitive, inputs, params)
        if self.runs_python and (effectful or primitive.name in _AT_ONCE):
            self.had_effects |= effectful
            return self._bind_at_once(primitive, args, params)
        self._has_views |= self.runs_python and _has_numpy_constants(primitive, params)
        node = Node(op, inputs, params, avals, effectful, Origin.here())
        self.nodes.append(node)
        return self._results(op, node.outputs)

    def _bind_at_once(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        self.flush()
        with set_current_trace(self._outer), restored_names(self._names + current_names()):
            return primitive.bind(*map(self.real, args), **params)

    def record_call(self, call: FunctionCall) -> Any:
        # A derivative taken inside the function has had its turn, and there is none outside.
        # A rewrite's pattern may have one of JAX's functions whole, such as relu.
        is_sought = self._compiler.rewriting is not None and JAX_FOLDER in (call.custom_jvp_source or "")
        if self.runs_python and self._outer is core.eval_trace and not (call.is_shard_map or is_sought):
            with set_current_trace(self.scope):
                return call.run_body()
        return super().record_call(call)

    def leave(self, reason: str) -> bool:
        """Note that the function's Python must run on every call. False if there are no values to run on."""
        return True

    def read(self, placeholder: LazyArray, request: Concretization) -> Any:
        """A placeholder's value, or None if it cannot be computed any more."""
        if placeholder.atom.producer is not None and not self.closed:
            self.flush()
        return getattr(placeholder.atom, "value", None)

    def array(self, value: Any) -> Any:
        """`value`, or for a Python or NumPy constant an array of it."""
        with self.outside():
            return core.as_array(value)

    @contextmanager
    def outside(self) -> Iterator[None]:
        """Restore the trace, settings and names from the start of the call, until the scope ends."""
        with ExitStack() as stack:
            if core.tracing_context() != self._compiler.settings:
                stack.enter_context(settings.restored(self._settings))
            with set_current_trace(self._outer), restored_names(self._names):
                yield

    def waiting(self) -> list[LazyArray]:
        """The placeholders that Python still holds and whose nodes have not run."""
        held = (reference() for reference in self._handed_out)
        return [each for each in held if each is not None and each.atom.producer is not None]

    def flush(self) -> None:
        """Run the nodes so far. Their results that Python still holds become inputs of later nodes."""
        waiting = self.waiting()
        outputs = list(dict.fromkeys(placeholder.atom for placeholder in waiting))
        results: Sequence[Any] = ()
        if outputs or any(node.effectful for node in self.nodes):
            results = self._run(GraphKey(self.nodes, outputs))
        self._settle(waiting, {var: Known(var.aval, value) for var, value in zip(outputs, results)})

    def _run(self, graph_key: GraphKey) -> Sequence[Any]:
        self.had_effects |= any(node.effectful for node in self.nodes)
        with self.outside():
            if self._outer is core.eval_trace:
                segment, inputs = self._segments.find(graph_key, self._compiler, steady=False)
            else:
                segment, inputs = (
                    self._compiler.compile(graph_key.graph(self._compiler.name, ())),
                    graph_key.operands,
                )
            self.segments_run[segment] = None
            return segment.run([atom.value for atom in inputs])  # type: ignore[union-attr]

    def _settle(self, waiting: Sequence[LazyArray], results: dict[Atom, Known]) -> None:
        for placeholder in waiting:
            placeholder.atom = results[placeholder.atom]
        self.operators += len(self.nodes)
        self.elements += sum(map(_most_elements, self.nodes))
        self._earlier += [reference for reference in self._handed_out if reference() is not None]
        if len(self._earlier) > 4 * len(self._handed_out) + 4096:
            self._earlier = [reference for reference in self._earlier if reference() is not None]
        self._handed_out = []
        self._forget_nodes()

    def _forget_nodes(self) -> None:
        for node in self.nodes:  # a node and its results are a cycle, which would keep arrays until a GC
            node.inputs = node.outputs = ()
        self.nodes, self._constants, self._host_arrays, self._originals = [], {}, {}, []

    def any_held(self) -> bool:
        """Whether Python still holds any placeholder."""
        return any(reference() is not None for reference in (*self._earlier, *self._handed_out))

    def real(self, value: Any) -> Any:
        """After a flush: the array that `value` stands for, if it is a placeholder."""
        if not self.owns(value):
            return value
        return self.array(value.atom.value) if isinstance(value.atom, Const) else value.atom.value


_numpy_constants: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def _has_numpy_constants(primitive: Primitive, params: Params) -> bool:
    """Whether a body closes over a NumPy array, which JAX reads only when it compiles the body."""
    if primitive.name not in bodies.WITH_BODIES:
        return False
    for body in jaxprs.nested(params):
        if (found := _numpy_constants.get(body)) is None:
            is_array = lambda value: structure.is_on_host(value) and getattr(value, "ndim", 0) > 0
            inner = (_has_numpy_constants(eqn.primitive, eqn.params) for eqn in body.eqns)
            found = _numpy_constants[body] = any(map(is_array, jaxprs.constants(body))) or any(inner)
        if found:
            return True
    return False


def _most_elements(node: Node) -> int:
    return max((getattr(atom.aval, "size", 0) for atom in (*node.inputs, *node.outputs)), default=0)


def _with_numbers(param: Any) -> Any:
    if type(param) is tuple:
        return tuple(map(_with_numbers, param))
    if issubclass(type(param), LazyArray):
        return float(param) if core.is_inexact(param.aval) else int(param)
    return param


def _types(primitive: Primitive, inputs: Sequence[Atom], params: Params) -> tuple[Sequence[Aval], bool]:
    if bodies.is_plain_jit(primitive, params):
        return bodies.body_of(params).out_avals, bool(bodies.body_of(params).effects)
    return core.abstract_eval(primitive, [atom.aval for atom in inputs], params)
