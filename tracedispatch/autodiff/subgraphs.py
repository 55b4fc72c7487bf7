"""Differentiable subgraphs: neighbouring nodes that have formulas, as one forward graph and its backward."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from tracedispatch._jax import core, jaxprs, structure
from tracedispatch._jax.source import current_names
from tracedispatch._util.lru import LRU
from tracedispatch.autodiff.autograd import custom_vjp
from tracedispatch.autodiff.closures import Backward, fenced, run_for_backward, with_callers_line
from tracedispatch.autodiff.recomputation import choose_saved, steps_to
from tracedispatch.autodiff.table import Formula, is_built_in
from tracedispatch.dispatch.context import RECOMPUTED
from tracedispatch.graph.builder import Builder
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.interpreter import Schedule, run_node, value_of
from tracedispatch.graph.nodes import Atom, Const, Node, Var
from tracedispatch.rewrite.cleanup import remove_dead_code


class Derivative(NamedTuple):
    """A formula, traced for one call."""

    forward: Graph
    """From the arrays to the results, then the saved values."""
    backward: Backward


def derivative(formula: Formula, node: Node, perturbed: tuple[bool, ...]) -> Derivative:
    # A user's formula may depend on anything, so it is traced each time.
    key = node.key if is_built_in(formula) else None
    return _derivatives.get_or_make(
        key and (key, formula, perturbed), lambda: _traced(formula, node, perturbed)
    )


def _traced(formula: Formula, node: Node, perturbed: tuple[bool, ...]) -> Derivative:
    found = []

    def forward(*arrays: Any) -> list[Any]:
        results, backward, saved = run_for_backward(formula, node.op, arrays, node.params, perturbed)
        found.append(backward)
        return [*results, *saved]

    with node.origin.configured():
        graph = from_jaxpr(jaxprs.stage(forward, [atom.aval for atom in node.inputs]))
    return Derivative(with_callers_line(remove_dead_code(graph), formula), found[0])


_derivatives: LRU[Derivative] = LRU(2048, shared=True)


class _Taped(NamedTuple):
    node: Node
    backward: Backward
    saved: Sequence[Atom]


class Subgraph:
    """Nodes that share a `custom_vjp`. No gradient passes through those that have no derivative."""

    def __init__(
        self,
        nodes: Sequence[Node],
        derivatives: Mapping[Node, Derivative],
        needed: Collection[Atom],
        recomputes: bool,
    ) -> None:
        """`needed` are the values that later steps use. Unless it `recomputes`, it saves all it needs."""
        self.outputs = [var for node in nodes for var in node.outputs if var in needed]
        self._has_no_gradient = [var.producer not in derivatives for var in self.outputs]
        builder, copies = Builder(), dict[Atom, Atom]()
        inputs: dict[Atom, Var] = {}
        self._tape: list[_Taped] = []
        for node in nodes:
            for atom in node.inputs:
                if atom not in copies:
                    is_literal = isinstance(atom, Const) and structure.is_on_host(atom.value)
                    copies[atom] = atom if is_literal else inputs.setdefault(atom, Var(atom.aval))
            operands = [copies[atom] for atom in node.inputs]
            if (found := derivatives.get(node)) is None:
                results = builder.add(node.with_inputs(operands))
            else:
                results = builder.inline(found.forward, operands, node.origin)
                self._tape.append(_Taped(node, found.backward, results[len(node.outputs) :]))
            copies.update(zip(node.outputs, results))
        self.inputs = list(inputs)
        results = [copies[var] for var in self.outputs]
        self._plain = remove_dead_code(Graph(list(inputs.values()), builder.nodes, results, "forward"))
        used = [atom for taped in self._tape for atom in taped.saved if isinstance(atom, Var)]
        self._saved = choose_saved(used) if recomputes else dict.fromkeys(used)
        self._forward = remove_dead_code(Graph(self._plain.inputs, builder.nodes, [*results, *self._saved]))

    def __call__(self, args: Sequence[Any], differentiated: bool) -> list[Any]:
        if not differentiated:
            return self._plain(*args)  # type: ignore[no-any-return]
        results = custom_vjp(self._plain, self._run_forward)(*args)
        return [
            core.without_tangent(each) if still else each
            for each, still in zip(results, self._has_no_gradient)
        ]

    def _run_forward(self, arrays: Sequence[Any], perturbed: Sequence[bool]) -> tuple[Any, Any, Any]:
        values, count = self._forward(*arrays), len(self.outputs)
        return values[:count], functools.partial(self._run_backward, tuple(perturbed)), values[count:]

    def _run_backward(
        self, perturbed: Sequence[bool], saved: Sequence[Any], given: Sequence[Any]
    ) -> list[Any]:
        values: dict[Atom, Any] = dict(zip(self._saved, saved))
        cotangents: dict[Atom, Any] = {
            var: each for var, each in zip(self.outputs, given) if each is not None
        }
        last_use = {atom: taped for taped in reversed(self._tape) for atom in taped.saved}
        names = current_names()
        for taped in reversed(self._tape):
            node = taped.node
            own = [cotangents.pop(var, None) for var in node.outputs]
            if all(each is None for each in own):
                continue
            with node.origin.located(names), node.origin.configured():
                own = self._recompute(taped.saved, values, own, names)
                entries = taped.backward([value_of(atom, values) for atom in taped.saved], own)
                for atom, entry in zip(node.inputs, entries):
                    if entry is not None:
                        earlier = cotangents.get(atom)
                        cotangents[atom] = entry if earlier is None else core.add_cotangents(earlier, entry)
            for atom in taped.saved:
                if last_use[atom] is taped and atom not in self._saved:
                    values.pop(atom, None)
        return [cotangents.get(atom) if wanted else None for atom, wanted in zip(self.inputs, perturbed)]

    def _recompute(
        self, atoms: Sequence[Atom], values: dict[Atom, Any], own: list[Any], names: Any
    ) -> list[Any]:
        """Recompute `atoms` into `values`, behind a barrier with the cotangents `own`, and return those."""
        nodes, starts = steps_to(atoms, values)
        if not nodes:
            return own
        behind = iter(fenced([*(values[atom] for atom in starts), *(g for g in own if g is not None)]))
        made, again = [var for node in nodes for var in node.outputs], names.extend(RECOMPUTED)
        given = [(atom, next(behind)) for atom in starts]
        values.update(zip(made, Schedule(nodes, made).run(given, lambda node, xs: run_node(node, xs, again))))
        return [None if each is None else next(behind) for each in own]
