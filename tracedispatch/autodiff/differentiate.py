"""Interpreting a graph under JAX's reverse mode, with a table's formulas installed.

An operator is differentiated by the first of these that it has: the user's own custom derivative, a formula,
JAX's rule, its decomposition, and for a while loop the interpreter.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from tracedispatch._jax import bodies, core, jaxprs
from tracedispatch._jax.core import set_current_trace
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch._jax.source import current_names, scope_names
from tracedispatch._util.lru import LRU
from tracedispatch.autodiff import activity
from tracedispatch.autodiff.autograd import has_own_formula, with_formula
from tracedispatch.autodiff.grouping import group
from tracedispatch.autodiff.last_resort import NoGradientError, missing_rule, refusing
from tracedispatch.autodiff.resolver import FormulaResolver
from tracedispatch.autodiff.subgraphs import Derivative, Subgraph, derivative
from tracedispatch.autodiff.table import Formula
from tracedispatch.dispatch import context, defined
from tracedispatch.dispatch.bodies import run_concretely
from tracedispatch.dispatch.dispatcher import current_scope, operators_within
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import DefinedOperator
from tracedispatch.dispatch.replay import replay
from tracedispatch.dispatch.table import compilation_key, registry
from tracedispatch.graph.bodies import body_with_constants
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.interpreter import Schedule, run_node
from tracedispatch.graph.nodes import Atom, Const, Node, is_traced_constant
from tracedispatch.rewrite import recognition, rewriting
from tracedispatch.rewrite.cleanup import remove_dead_code
from tracedispatch.rewrite.switches import switches

Values = Sequence[Any]

_EXCLUDED = context.MARK + Key.Autograd.name
_NO_VALUES = (
    "the trip count of a while loop is known only from its values, and there are none under jax.jit, "
    "jax.vmap or shard_map. Use td.jit in place of jax.jit, or lax.scan with a fixed length."
)


class Differentiator:
    """Runs graphs so that JAX's reverse mode around them uses the resolver's formulas."""

    def __init__(
        self, resolver: FormulaResolver, is_perturbed: Callable[[Any], bool], in_progress: bool
    ) -> None:
        """`in_progress` is False when `td.with_gradients` runs with no derivative around it yet."""
        self._resolver = resolver
        self._is_perturbed = is_perturbed
        self._in_progress = in_progress

    def run(self, graph: Graph, args: Values, flags: Sequence[bool] | None = None) -> list[Any]:
        """Run a graph whose composites are recognised. `flags` say which inputs may be perturbed."""
        values: list[tuple[Atom, Any]] = [
            *zip(graph.inputs, args, strict=True),
            *((const, const.value) for const in graph.constants if const.recipe is None),
        ]
        still = {var for var, flag in zip(graph.inputs, flags or ()) if not flag}
        given = [atom for atom, value in values if atom not in still and self._is_perturbed(value)]
        perturbed = activity.perturbed_values(graph, given, self._resolver)
        active = activity.active_nodes(graph, perturbed, self._resolver)
        derivatives = {
            node: found
            for node in graph.nodes
            if node in active and (found := self._derivative(node, perturbed))
        }

        def run_step(step: Node | Subgraph, operands: list[Any]) -> Values:
            now = [atom in perturbed and self._is_perturbed(x) for atom, x in zip(step.inputs, operands)]
            if isinstance(step, Subgraph):
                return step(operands, any(now))
            if step in active and any(now) and not _is_excluded(step):
                return self._run_active(step, operands, now)
            return run_node(step, operands, current_names())

        schedule = Schedule(group(graph, derivatives, active, not self._resolver.optimised), graph.outputs)
        with graph._on_its_devices(args):
            return [*map(core.as_array, schedule.run(zip(graph.inputs, args), run_step))]

    def _formula(self, node: Node) -> Formula | None:
        return self._resolver.formula(node.op, [atom.aval for atom in node.inputs], node.params, node)

    def _derivative(self, node: Node, perturbed: set[Atom]) -> Derivative | None:
        """The node's formula, if that can be part of a subgraph."""
        if node.effectful or _is_excluded(node) or _is_dispatched(node):
            return None
        if (formula := self._formula(node)) is None or self._nearer_parts(node):
            return None
        try:
            return derivative(formula, node, tuple(atom in perturbed for atom in node.inputs))
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # it reads values, so it gets real ones
            return None

    def _run_active(self, node: Node, args: Values, flags: Sequence[bool]) -> Values:
        """Run a node that the derivative passes through, but that is in no subgraph."""
        names, formula = current_names(), self._formula(node)
        plain = lambda *arrays: run_node(node, arrays, names)
        if _is_dispatched(node) and (formula or not activity.is_entered(node)):
            scope = current_scope()
            with set_current_trace(scope.with_state(scope.state.including(Key.Autograd, self._resolver))):
                return plain(*args)
        parts = self._nearer_parts(node)
        has_rule = parts or formula or node.op in self._resolver.defaults
        reason = None if has_rule or not self._in_progress else missing_rule(node, flags)
        if reason and (parts := self._parts(node)) is None:
            if node.effectful:
                raise NoGradientError._of(node, reason)
            return refusing(plain, node, reason)(*args)
        if not (parts or formula or activity.is_entered(node)):
            return plain(*args)
        with node.origin.located(names), node.origin.configured():
            if parts:
                return self.run(parts, args, flags)
            if formula:
                out = with_formula(formula, node.op, node.params)(*args)
                return [out] if node.op.has_one_result else out  # type: ignore[no-any-return]
            return self._run_bodies(node, args, flags)

    def find(self, graph: Graph) -> recognition.Replacements:
        """The matches of the rewrites in force, and the composites that have formulas."""
        if (rewrites := rewriting.in_force.get()) is None:
            return recognition.find(graph, self._resolver.rounds)
        return rewrites.rewriting.find(graph, rewrites.log, self._resolver.rounds)

    def replace(self, graph: Graph, found: recognition.Replacements) -> Graph:
        graph = recognition.replace(graph, found)
        if rewriting.in_force.get() is None:
            return graph
        return recognition.replace(graph, recognition.find(graph, self._resolver.rounds))  # in replacements

    def _recognised(self, graph: Graph) -> Graph:
        graph = remove_dead_code(graph)
        return self.replace(graph, self.find(graph))

    def _parts(self, node: Node) -> Graph | None:
        """The decomposition of a node, if it has one."""
        if (decomposition := defined.decomposition(node.op, node.params)) is None:
            return None
        listed = lambda *arrays: jax.tree.leaves(decomposition(*arrays))
        with node.origin.configured():
            graph = from_jaxpr(jaxprs.stage(listed, [atom.aval for atom in node.inputs]))
        with node.origin.located(current_names()):
            return self._recognised(graph)

    def _nearer_parts(self, node: Node) -> Graph | None:
        """The node's decomposition, if an operator in it has a formula in a nearer table than the node has.

        With a user's formula for `logistic`, a call of `silu` is differentiated by its parts.
        """
        resolver = self._resolver
        if (
            not resolver.changes_gradients
            or not isinstance(node.op, DefinedOperator)
            or has_own_formula(node.op)
        ):
            return None
        rank = min(resolver.rank(node.op, node), resolver.default_rank)
        if rank == 0 or (parts := self._parts(node)) is None:
            return None
        within = (op for part in parts.nodes for op in (part.op, *operators_within(part.params)))
        return parts if any(resolver.rank(op, node) < rank for op in within) else None

    def _run_bodies(self, node: Node, args: Values, flags: Sequence[bool]) -> Values:
        primitive, params = node.op.primitive, node.params
        loop = next(activity.active_loops(node, flags, self._resolver), None) if self._in_progress else None
        if loop is not None:
            if node.kind != "shard_map" and not any(
                map(core.is_staging, core.ancestors(core.current_trace()))
            ):
                with contextlib.suppress(jax.errors.ConcretizationTypeError):
                    return self._interpret(node, args)
            return refusing(lambda *xs: jaxprs.bind_equation(primitive, xs, params), loop, _NO_VALUES)(*args)
        if node.kind == "while":
            return jaxprs.bind_equation(primitive, args, params)
        enter = functools.partial(self._entered, node, flags)
        rebind = context.from_here(lambda *xs: bodies.rebind(primitive, xs, params, enter))
        avals = tuple(map(core.typeof, args))
        stage = lambda: functools.partial(replay, jaxprs.stage(rebind, avals))
        if (
            not self._resolver.only_built_in_within(params)
            or not core.is_hashable(params)
            or _sees_constants(node)
        ):
            return stage()(*args)
        # New bodies for each call would have JAX compile them for each call.
        state = compilation_key(), switches.autodiff_subgraphs, self._in_progress
        key = primitive, *params.items(), avals, tuple(flags), self._resolver.key, state
        return _compiled.get_or_make(key, lambda: jax.jit(stage()))(*args)

    def _entered(self, node: Node, flags: Sequence[bool], body: Jaxpr) -> Callable[..., list[Any]]:
        """One of a node's bodies, as a function that has the formulas installed."""
        resolver = self._resolver
        if node.kind not in ("scan", "remat2") or node.effectful:  # rederivation pairs no other bodies
            resolver = resolver.unoptimised
        if node.kind == "remat2" and (policy := bodies.checkpoint_policy(node.params)) not in _SAVE_NOTHING:
            resolver = resolver.under(policy)
        inner = Differentiator(resolver, self._is_perturbed, self._in_progress)
        graph = lambda: body_with_constants(node, body) if _sees_constants(node) else from_jaxpr(body)
        own = activity.body_inputs(node, body, flags, self._resolver)
        return context.from_here(lambda *args: inner.run(inner._recognised(graph()), args, own))

    def _interpret(self, node: Node, args: Values) -> Values:
        graph = functools.cache(lambda body: self._recognised(from_jaxpr(body)))
        return run_concretely(
            lambda body, xs: self.run(graph(body), xs), node.op.primitive, args, node.params
        )


_SAVE_NOTHING = (None, jax.checkpoint_policies.nothing_saveable)
_compiled: LRU[Callable[..., Values]] = LRU(64, shared=True)


def _sees_constants(node: Node) -> bool:
    """Whether a rewrite's pattern may match by the value of an operand of this call."""
    is_constant = lambda atom: isinstance(atom, Const) and not is_traced_constant(atom) and atom.aval.shape
    return rewriting.in_force.get() is not None and any(map(is_constant, node.inputs))


def _is_excluded(node: Node) -> bool:
    names = scope_names(current_names().stack + node.origin.name_stack.stack)
    return _EXCLUDED in names or Key.Autograd in current_scope().state.excluded


def _is_dispatched(node: Node) -> bool:
    """Whether a key above Autograd, or a user's kernel at it, comes before the table."""
    above = any(
        key.priority > Key.Autograd.priority
        for key in current_scope().keys
        if key is not Key.PythonTLSSnapshot
    )
    return above or len(registry.candidates(node.op, Key.Autograd)) > 1
