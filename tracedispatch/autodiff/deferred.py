"""The recorder of `td.grad`, which defers calls so that composites can be recognised among them.

Under `jax.grad`, Python may branch on values, and custom derivatives may close over them or call NumPy. To
allow the same, only calls on differentiated values are deferred. When a real value is needed, the calls that
lead to it become a graph, composites are recognised in it, and it is interpreted with the table's formulas.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from tracedispatch._jax import bodies, core, jaxprs
from tracedispatch._jax.core import set_current_trace
from tracedispatch._jax.intercept import FunctionCall, escaped, stage_constant
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch._jax.source import JAX_FOLDER, Origin, current_names, restored_names
from tracedispatch.autodiff.differentiate import Differentiator
from tracedispatch.autodiff.resolver import FormulaResolver
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.interpreter import run_node
from tracedispatch.graph.nodes import Atom, Const, Node, Var
from tracedispatch.graph.recorder import Recorded, Recorder
from tracedispatch.rewrite.constants import EVALUATED
from tracedispatch.rewrite.views import sources

_SMALL_BODY = 32
_LITERAL_KINDS = ("convert_element_type", "broadcast_in_dim")
_SHORT_VECTOR = 2**14
_MAX_UNFINISHED = 128


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.force(), name)(*args, **kwargs)


class Deferred(Recorded):
    """A value that is computed when it is read. Reading it succeeds or raises as under `jax.grad`."""

    __slots__ = ()

    def force(self) -> Any:
        return core.trace_of(self).recorder.force([self.atom])[0]

    __bool__, __int__, __float__ = _forwarded("__bool__"), _forwarded("__int__"), _forwarded("__float__")
    __complex__, __array__ = _forwarded("__complex__"), _forwarded("__array__")
    __index__, item, tolist = _forwarded("__index__"), _forwarded("item"), _forwarded("tolist")

    def concrete(self, required: bool) -> Any:
        # JAX often asks for a value that it can do without. Computing it would cut a composite in two.
        if not required and core.is_inexact(self.aval):
            return None
        value = self.force()
        return value.to_concrete_value() if isinstance(value, core.Tracer) else value


class DeferringRecorder(Recorder):
    """Defers the calls on differentiated values, and runs all others at once."""

    placeholder_type = Deferred

    def __init__(self, resolver: FormulaResolver) -> None:
        self._outer = core.current_trace()
        self._names = current_names()
        super().__init__(self._outer)
        traces = core.ancestors(self._outer)
        innermost = next((i for i, trace in enumerate(traces) if core.is_autodiff(trace)), len(traces))
        self._outer_traces = {id(trace) for trace in traces[innermost + 1 :]}
        """The traces whose values the derivative in progress takes as constants."""
        self._differentiator = Differentiator(resolver, self._is_differentiated, innermost < len(traces))
        self._before_a_read = Differentiator(
            resolver.unoptimised, self._is_differentiated, innermost < len(traces)
        )
        self._beginnings = resolver.beginnings
        self._pending: dict[Node, None] = {}
        self._computed: dict[Atom, Any] = {}
        self._held: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._recipes: dict[int, Const] = {}
        self._spliced: list[Atom] | None = None
        """The values of the bodies being spliced, which no placeholder holds yet."""

    def _is_differentiated(self, value: Any) -> bool:
        return isinstance(value, core.Tracer) and id(core.trace_of(value)) not in self._outer_traces

    def value(self, atom: Atom) -> Any:
        if isinstance(atom, Const):
            if atom.recipe is not None:
                self._recipes[id(atom.value)] = atom
            return self._array(atom.value)
        placeholder = super().value(atom)
        self._held[id(placeholder)] = placeholder
        return placeholder

    def _array(self, value: Any) -> Any:
        with set_current_trace(self._outer):
            return core.as_array(value)

    def atom(self, value: Any) -> Atom:
        return self._recipes.get(id(value)) or super().atom(value)

    def record(self, op: Operator, args: Sequence[Any], params: Params) -> Any:
        large = bodies.is_plain_jit(op.primitive, params) and len(bodies.body_of(params).eqns) > _SMALL_BODY
        if large and not any(map(self._is_differentiated, args)):
            with set_current_trace(self._outer), self._outer_names():
                return op.primitive.bind(*args, **params)  # whole, so that it stays compiled
        return super().record(op, args, params)

    def record_call(self, call: FunctionCall) -> Any:
        # Softmax is one of JAX's custom_jvp functions. A user's may read its arguments, so gets real ones.
        if call.is_shard_map or JAX_FOLDER in (call.custom_jvp_source or ""):
            return super().record_call(call)
        args = self.force([self.atom(arg) for arg in call.args])
        with set_current_trace(self._outer), self._outer_names():
            return call.with_args(args).bind()

    def record_constant(self, value: Any) -> Any:
        if isinstance(value, core.Tracer):
            return value
        staged = stage_constant(self._outer, value)
        if isinstance(staged, core.Tracer):
            self._recipes[id(staged)] = Const(staged, self.atom(value))
        return staged

    def _outer_names(self) -> Any:
        return restored_names(self._names + current_names())

    def inlines(self, primitive: Any, params: Params) -> bool:
        return super().inlines(primitive, params) and not jaxprs.must_stay_compiled(params)

    def splice(self, jaxpr: Jaxpr, inputs: Sequence[Atom], caller: Origin | None) -> list[Atom]:
        outermost = self._spliced is None
        self._spliced = [] if self._spliced is None else self._spliced
        try:
            results = super().splice(jaxpr, inputs, caller)
            if outermost and (due := [atom for atom in results if _must_be_concrete(atom)]):
                known = dict(zip(due, map(Const, self.force(due))))
                return [known.get(atom, atom) for atom in results]
            return results
        finally:
            if outermost:
                self._spliced = None

    def add(self, node: Node) -> Sequence[Atom]:
        perturbed = any(isinstance(atom, Var) or self._is_differentiated(atom.value) for atom in node.inputs)
        can_wait = self._spliced is not None or any(core.is_inexact(var.aval) for var in node.outputs)
        if perturbed and can_wait and not node.effectful:
            self._pending[node] = None
            if self._spliced is not None:
                self._spliced += node.outputs
            return node.outputs
        args = self.force(node.inputs)
        with set_current_trace(self._outer):
            if perturbed:
                alone = node.with_inputs(inputs := [Var(atom.aval) for atom in node.inputs])
                with restored_names(self._names):
                    results = self._differentiator.run(Graph(inputs, [alone], alone.outputs), args)
            else:
                # The NaN that a library function such as `jnp.var` holds ready is no error.
                is_literal = self._spliced is not None and node.kind in _LITERAL_KINDS
                with jax.debug_nans(False) if is_literal else contextlib.nullcontext():
                    results = run_node(node, args, self._names)
        if (
            not perturbed
            and node.kind in EVALUATED
            and (_adds_axes(node) or all(map(_may_be_in_a_recipe, node.inputs)))
        ):
            return [Const(results[0], node.outputs[0])]
        return [Const(result) for result in results]

    def force(self, atoms: Sequence[Atom], last: bool = False) -> list[Any]:
        """Compute the values of `atoms`. Unless this is the `last` request, keep what later ones may need."""
        wanted = [atom for atom in atoms if isinstance(atom, Var) and atom not in self._computed]
        values = self._computed
        if wanted:
            if not self.scope.is_valid():
                raise escaped(self.value(wanted[0]))
            values = self._evaluate(wanted, {*atoms, *(self._spliced or ())}, last)
        return [atom.value if isinstance(atom, Const) else values[atom] for atom in atoms]

    def _unfinished(self, nodes: Sequence[Node]) -> set[Node]:
        """The calls that must stay pending, because later calls may complete a composite with them.

        Python may test the eigenvalues of an `eigh`, and only then build a matrix function from them.
        """
        found: set[Node] = set()
        for node in nodes if self._beginnings else ():
            if node.kind in self._beginnings or any(atom.producer in found for atom in node.inputs):
                found.add(node)
        return found if len(found) <= _MAX_UNFINISHED else set()

    def _evaluate(self, wanted: list[Var], kept: set[Atom], last: bool) -> dict[Atom, Any]:
        needed = self._leading_to(wanted)
        nodes = [node for node in self._pending if node in needed]
        used = dict.fromkeys(atom for node in nodes for atom in node.inputs)
        inputs = [atom for atom in used if isinstance(atom, Var) and atom in self._computed]
        # Python may branch on a scalar, and then `td.jit` compiles these nodes apart from their gradient.
        may_be_read = not last and any(not var.aval.shape for var in wanted)
        differentiator = self._before_a_read if may_be_read else self._differentiator
        with restored_names(self._names):
            found = differentiator.find(Graph(inputs, nodes, wanted))
        # Values inside a composite are not computed. Their calls stay pending, in case they are asked for.
        inner = {node for each in found.values() for node in each.match.inner}
        unfinished = set() if last else self._unfinished(nodes)
        done = [node for node in nodes if node not in inner and node not in unfinished]
        for node in done:
            del self._pending[node]
        if not last:
            kept.update(placeholder.atom for placeholder in self._held.values())
            alive = self._leading_to(kept)
            self._pending = {node: None for node in self._pending if node in alive}
            kept.update(atom for node in self._pending for atom in node.inputs)
        outputs = [var for node in done for var in node.outputs if var in kept]
        lent = [var for var in wanted if var.producer in unfinished]  # and computed again later
        with set_current_trace(self._outer), restored_names(self._names):
            graph = differentiator.replace(Graph(inputs, nodes, [*outputs, *lent]), found)
            results = differentiator.run(graph, [self._computed[var] for var in inputs])
        self._computed = {var: value for var, value in self._computed.items() if var in kept}
        for var, value in zip(outputs, results):
            self._computed[var] = value
            var.producer = None
        return self._computed | dict(zip(lent, results[len(outputs) :])) if lent else self._computed

    def _leading_to(self, atoms: Iterable[Atom]) -> set[Node]:
        """The pending calls that `atoms` depend on."""
        found: set[Node] = set()
        unvisited = list(atoms)
        while unvisited:
            node = unvisited.pop().producer
            if node is not None and node in self._pending and node not in found:
                found.add(node)
                unvisited += node.inputs
        return found


def _must_be_concrete(atom: Atom) -> bool:
    """Whether a result is computed at once. `jax.grad` gives Python real arrays for integers and booleans."""
    if (node := atom.producer) is None or core.is_inexact(atom.aval):
        return False
    # Not so `isfinite(max(x))`, which is a part of logsumexp: computing it would cut that composite in two.
    tested = (source.producer for source in sources(node.inputs[0])) if node.kind == "is_finite" else ()
    bounded = (atom.producer for each in tested if each and each.kind == "max" for atom in each.inputs)
    return not any(each and each.kind == "reduce_max" for each in bounded)


def _adds_axes(node: Node) -> bool:
    """Whether a node only adds axes of size 1, as `jax.numpy` does anew at each use of an array."""
    return node.kind == "broadcast_in_dim" and node.inputs[0].aval.size == node.outputs[0].aval.size


def _may_be_in_a_recipe(atom: Atom) -> bool:
    """Whether a constant made from `atom` may remember how it was made, in `Const.recipe`.

    That lets recognition see through scales, masks and statistics. For an activation it would hold memory.
    """
    sizes = [size for size in atom.aval.shape if size != 1]
    is_vector = not sizes or (len(sizes) == 1 and isinstance(sizes[0], int) and sizes[0] <= _SHORT_VECTOR)
    return is_vector or not core.is_inexact(atom.aval) or getattr(atom, "recipe", None) is not None
