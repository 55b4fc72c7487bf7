"""Which formula a call gets, and which composites are worth recognising for that."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from tracedispatch._jax import bodies, jaxprs
from tracedispatch._jax.core import Aval
from tracedispatch.autodiff.formulas import as_in_jax
from tracedispatch.autodiff.table import (
    DEFAULT,
    Entry,
    Formula,
    GradientTable,
    Layer,
    built_in,
    is_built_in,
    layers,
)
from tracedispatch.dispatch.backend import backend_in_use
from tracedispatch.dispatch.context import module_path
from tracedispatch.dispatch.defined import decomposition
from tracedispatch.dispatch.dispatcher import operators_within
from tracedispatch.dispatch.operator import DefinedOperator, Operator, Params, is_composite
from tracedispatch.dispatch.traits import traits_of
from tracedispatch.graph.nodes import Node
from tracedispatch.modules.globs import is_under, nearest, unmatched
from tracedispatch.rewrite.recognition import Composites, has_kernel


def _for_optimised_graphs(defaults: Layer) -> Layer:
    """The default formulas with which `td.grad` records what `jax.grad` and rederivation would.

    A composite that has a kernel keeps its formula, so that the kernel also runs on small arrays, which
    rederivation skips. So does `clamp`, since JAX's rule raises for a scalar bound.
    """
    layer = {}
    for op, entries in defaults.items():
        if has_kernel(op) if is_composite(op) else op.name == "lax::clamp":
            layer[op] = entries
        elif not is_composite(op):
            layer[op] = (Entry(_jaxs_rule(op), when=entries[-1].when),)
    return layer


@functools.cache
def _jaxs_rule(op: Operator) -> Formula:
    """As a formula, the rule is traced once for each type. JAX would linearize each call anew."""
    return built_in(as_in_jax(op))


class FormulaResolver:
    """A table, as one derivative uses it.

    The table and its ancestors are a list of layers, nearest first. A formula's rank is the index of its
    layer. The formulas of the backend in use come after the user's and before the shipped defaults.
    """

    def __init__(self, table: GradientTable, policies: tuple[Any, ...] = (), optimised: bool = False) -> None:
        """JAX's own rules stand in for most default formulas in two cases.

        Args:
            policies: Those of the checkpoints around the code, which are to choose among the values that
                JAX's rules save. Attention keeps its formula unless they would save a value inside it.
            optimised: Whether `td.jit` will optimise both passes as one graph. Then rederivation and
                `recompute_pointwise` do for `td.grad` what they do for `jax.grad`.
        """
        self.table, self._policies, self.optimised = table, policies, optimised
        self.defaults = whole = shipped = layers(DEFAULT)[-1]
        if policies:
            shipped = {op: entries for op, entries in whole.items() if traits_of(op.name).backward}
        elif optimised:
            shipped = _for_optimised_graphs(whole)
        self._layers = [shipped if layer is whole else layer for layer in layers(table) if layer]
        if (use := backend_in_use.get()) is not None and use.formulas is not None:
            place = next((i for i, layer in enumerate(self._layers) if layer is shipped), len(self._layers))
            self._layers.insert(place, layers(use.formulas)[0])
        self._chosen = [layer for layer in self._layers if layer is not shipped]
        entries = [entry for layer in self._chosen for found in layer.values() for entry in found]
        self.globs = {glob for entry in entries for glob in entry.modules or ()}
        self.default_rank = len(self._chosen)
        self._paths: set[str] = set()
        self.key = table, policies, optimised, use

    def under(self, policy: Any) -> FormulaResolver:
        """The resolver for the body of a checkpoint with this policy."""
        return self._variant((*self._policies, policy), self.optimised)

    @functools.cached_property
    def unoptimised(self) -> FormulaResolver:
        """The resolver for code whose forward and backward pass will not be in one graph."""
        return self._variant(self._policies, False) if self.optimised else self

    def _variant(self, policies: tuple[Any, ...], optimised: bool) -> FormulaResolver:
        other = FormulaResolver(self.table, policies, optimised)
        other._paths = self._paths
        return other

    def _is_saved(self, node: Node) -> bool:
        """Whether a policy would save this call's result, or a value inside it."""
        if not self._policies:
            return False
        avals, parts = [atom.aval for atom in node.inputs], None
        if isinstance(node.op, DefinedOperator):
            parts = decomposition(node.op, node.params)
        calls = [(node.op.primitive, avals, node.params)]
        body = (
            {"body": jaxprs.stage(lambda *xs: jax.tree.leaves(parts(*xs)), avals)} if parts else node.params
        )
        calls += [
            (eqn.primitive, [var.aval for var in eqn.invars], eqn.params) for eqn in jaxprs.calls_within(body)
        ]
        return any(bodies.is_saved_by(policy, *call) for policy in self._policies for call in calls)

    @property
    def changes_gradients(self) -> bool:
        return bool(self._chosen)

    def path(self, node: Node | None) -> str:
        """The path of the module that `node` is in. For None, that of the call being made."""
        if not self.globs:
            return ""
        self._paths.add(path := module_path(node.origin.name_stack.stack if node else ()))
        return path

    def _entries(self, op: Operator, node: Node | None) -> list[tuple[int, Entry]]:
        path = self.path(node)
        ranked = enumerate(self._layers)
        found = [(rank, entry) for rank, layer in ranked for entry in layer.get(op, ()) if entry.covers(path)]
        if self._policies and found and (node is None or self._is_saved(node)):
            return [(rank, entry) for rank, entry in found if rank < self.default_rank]
        return found

    def rank(self, op: Operator, node: Node) -> int:
        return next((rank for rank, _ in self._entries(op, node)), len(self._layers))

    def is_chosen(self, node: Node) -> bool:
        """Whether a node has a formula that need not equal JAX's rule."""
        return self.rank(node.op, node) < self.default_rank

    def formula(
        self, op: Operator, avals: Sequence[Aval], packed: Params, node: Node | None
    ) -> Formula | None:
        for _, entry in self._entries(op, node):
            if entry.when is None or entry.when(*(call := op.unpack(avals, packed))[0], **call[1]):
                return entry.formula
        return None

    def only_built_in_within(self, params: Params) -> bool:
        """Whether no formula of the user's can apply in these bodies, nor in a composite found in them."""
        is_users = lambda entry: entry.modules or not is_built_in(entry.formula)
        users = {op for layer in self._chosen for op, found in layer.items() if any(map(is_users, found))}
        within = set(operators_within(params)) if users else set()
        hidden = any(isinstance(op, DefinedOperator) for op in within)  # a decomposition may call anything
        return not hidden and not any(op in within or is_composite(op) for op in users)

    def has_any(self, op: Operator) -> bool:
        return any(op in layer for layer in self._layers)

    @functools.cached_property
    def beginnings(self) -> set[str]:
        """The first primitives of composites that are found only for a chosen formula, such as `eigh`."""
        return {kind for layer in self._chosen for op in layer for kind in traits_of(op.name).begins_at}

    @functools.cached_property
    def rounds(self) -> list[Composites]:
        """One search for each layer, nearest first. No composite may hide a part with a nearer formula."""
        return [
            Composites(
                lambda op, root, rank=rank: self.rank(op, root) == rank,  # type: ignore[misc]
                functools.partial(self._may_hide, rank),
                insists=rank < self.default_rank,
            )
            for rank, layer in enumerate(self._layers)
            if any(is_composite(op) for op in layer)
        ]

    def _may_hide(self, rank: int, node: Node) -> bool:
        return self.rank(node.op, node) >= rank and (rank < self.default_rank or not self._is_saved(node))

    def warn_of_unused_globs(self) -> None:
        for glob in unmatched(sorted(self.globs), self._paths, is_under) if self._paths else ():
            warnings.warn(
                f"A formula is limited to {glob!r}, but nothing differentiated ran in such a module. "
                + nearest(glob, self._paths),
                stacklevel=5,
            )
