"""Reading from a graph which of a mixture's gates can be other than zero, or can pass on a gradient.

The gates' own making is part of the match. If a gradient was taken for the dense gates themselves, JAX's
backward pass then stops short of the match's inputs, and is not replaced.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax import params as read
from tracedispatch.graph.nodes import Atom, Const, Node
from tracedispatch.nn.attention.patterns import softmax_at
from tracedispatch.rewrite.masks import HIDING
from tracedispatch.rewrite.search import Search
from tracedispatch.rewrite.views import is_cast, view_axes

Value = Callable[[Atom], Any]
Support = Callable[[Value], Array]
"""Gives an array of a value's type, which is zero where the value and its derivatives are zero."""

_MAX_DEPTH = 10
_MAX_ANCESTORS = 60


class Routing:
    """How `gates` is made from `inputs`. `k` is None unless that is a top-k choice in a known form."""

    def __init__(self, gates: Atom, search: Search) -> None:
        self._gates, self._search = gates, search
        self._nodes: dict[Node, None] = {}
        self._support = self._read(gates, 0)
        for node in [*self._nodes]:
            for atom in node.inputs:
                self._include_if_derived(atom, 4)
        operands = (x for node in self._nodes for x in node.inputs if x.producer not in self._nodes)
        self.inputs = [*dict.fromkeys(x for x in operands if type(x) is not Const or x.aval.shape)]
        self.k = _top_k_behind(self.inputs) if self._support else None

    def evaluate(self, arrays: Sequence[Any]) -> tuple[Array, Array]:
        """The gates and which of them are chosen, from the values of `inputs`."""
        known: dict[Atom, Any] = dict(zip(self.inputs, arrays))

        def value(atom: Atom) -> Any:
            if atom not in known and (node := atom.producer) is not None:
                known.update(zip(node.outputs, _bound(node, [*map(value, node.inputs)])))
            return atom.value if atom not in known and isinstance(atom, Const) else known[atom]

        assert self._support is not None
        return value(self._gates), self._support(value) != 0

    def _include_if_derived(self, atom: Atom, depth: int) -> bool:
        """As the sum is in `gates / gates.sum()`."""
        if (node := atom.producer) is None or node in self._nodes or not depth or node.effectful:
            return node in self._nodes
        if core.is_inexact(atom.aval) and any([self._include_if_derived(x, depth - 1) for x in node.inputs]):  # noqa: C419
            self._nodes[node] = None
        return node in self._nodes

    def _is_zero(self, atom: Atom) -> bool:
        """When JAX differentiates `zeros.at[i].set(x)`, it scatters into a `where` of two arrays of zeros."""
        cases = node.inputs[1:] if (node := atom.producer) and node.kind == "select_n" else [atom]
        return all(self._search.constants.scalar(each) == 0 for each in cases)

    def _read(self, atom: Atom, depth: int) -> Support | None:
        node = atom.producer
        if node is None or depth > _MAX_DEPTH or not node.origin.is_plain or not core.is_inexact(atom.aval):
            return None
        if found := self._through(node, depth + 1):
            self._nodes[node] = None
        return found

    def _through(self, node: Node, depth: int) -> Support | None:
        result, scalar = node.outputs[0].aval, self._search.constants.scalar
        typed = lambda array: jnp.broadcast_to(array, result.shape).astype(result.dtype)
        ones = lambda atom: lambda value: jnp.ones(atom.aval.shape, atom.aval.dtype)
        again = lambda *parts: lambda value: _bound(node, [part(value) for part in parts])[0]
        if softmax := softmax_at(node, self._search):
            masked = softmax.inputs[0].producer
            if (
                masked is None
                or softmax.views
                or not (kept := _kept(masked, lambda x: (scalar(x) or 0) <= HIDING))
            ):
                return None
            self._nodes.update(dict.fromkeys((*softmax.inner, masked)))
            return _typed(kept, typed)
        if is_cast(node) and not core.is_inexact(node.inputs[0].aval):
            return lambda value: typed(value(node.inputs[0]) != 0)
        if kept := _kept(node, lambda x: scalar(x) == 0):
            return _typed(kept, typed)
        if node.kind in ("scatter", "scatter-add") and self._is_zero(node.inputs[0]):
            zeros, indices, updates = node.inputs
            return again(
                lambda value: jnp.zeros(zeros.aval.shape, zeros.aval.dtype),
                lambda value: value(indices),
                ones(updates),
            )
        if is_cast(node) or view_axes(node) is not None or node.kind in ("reshape", "reduce_sum"):
            return (inner := self._read(node.inputs[0], depth)) and again(inner)
        if node.kind in ("mul", "div", "dot_general"):
            for side in (0,) if node.kind == "div" else (0, 1):
                if inner := self._read(node.inputs[side], depth):
                    return again(*(inner if at == side else ones(x) for at, x in enumerate(node.inputs)))
        return None


def _typed(support: Support, typed: Callable[[Array], Array]) -> Support:
    return lambda value: typed(support(value))


def _bound(node: Node, arrays: Sequence[Any]) -> Sequence[Array]:
    return jaxprs.bind_equation(node.op.primitive, arrays, node.params)


def _kept(node: Node, is_fill: Callable[[Atom], bool]) -> Support | None:
    """Where a `where` does not give its fill."""
    if node.kind != "select_n" or node.inputs[0].aval.dtype != bool or len(node.inputs) != 3:
        return None
    mask, if_false, if_true = node.inputs
    return (
        (lambda value: value(mask))
        if is_fill(if_false)
        else (lambda value: ~value(mask))
        if is_fill(if_true)
        else None
    )


def _top_k_behind(atoms: Sequence[Atom]) -> int | None:
    """The k of the nearest `top_k` or `argmax` that a mask or some indices among `atoms` come from."""
    pending = [atom for atom in atoms if not core.is_inexact(atom.aval)]
    for atom in itertools.islice(pending, _MAX_ANCESTORS):
        if node := atom.producer:
            if node.kind in ("top_k", "argmax"):
                return 1 if node.kind == "argmax" else read.top_k(node.params)
            pending += node.inputs if node.kind != "dot_general" else ()
    return None
