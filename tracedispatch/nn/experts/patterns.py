"""Recognising densely written experts, by following each axis back from the sum over the experts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from jax import Array

from tracedispatch._jax import params as read
from tracedispatch.dispatch.axes import Flow
from tracedispatch.dispatch.keys import Key
from tracedispatch.graph.nodes import Node
from tracedispatch.graph.rules import factors_of
from tracedispatch.native import calls
from tracedispatch.nn.activations import operators as activations
from tracedispatch.nn.attention.axes import Label, Labels, Operand, carried
from tracedispatch.nn.composites import is_plain_precision
from tracedispatch.nn.experts.operators import experts
from tracedispatch.nn.experts.routing import Routing
from tracedispatch.rewrite.patterns import Match
from tracedispatch.rewrite.recognition import stage
from tracedispatch.rewrite.search import Search, compiling_for, rule
from tracedispatch.rewrite.views import arranged, own_axes, view_axes

_EXPERT, _HIDDEN, _INPUT = "expert", "hidden", "input"
_LEAST_TOKENS, _LEAST_WORK = 32, 2**22
"""With fewer tokens the time goes to reading the weights, all of which are still checked for NaNs."""


class _Mismatch(Exception):
    """The graph is something else."""


def _require(holds: Any) -> None:
    if not holds:
        raise _Mismatch


def _axes(at: Operand) -> set[Label]:
    return set(at.labels) - {None}


class _Reader:
    """One attempt. The axes of the result are labelled with their numbers."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self.nodes: list[Node] = []
        self.matmuls: list[Node] = []

    def before_views(self, at: Operand, *, is_inner: bool = True) -> Operand:
        while (node := at.atom.producer) and node.origin.is_plain and (axes := view_axes(node)) is not None:
            self.nodes += [node] * is_inner
            at = Operand(
                node.inputs[0], tuple(map(dict(zip(axes, at.labels)).get, range(node.inputs[0].aval.ndim)))
            )
        return at

    def operands(self, at: Operand, kind: str, *summed: Label) -> list[Operand]:
        """Those of the node that makes `at`. Its reduced axes get the labels `summed`, in order."""
        node = at.atom.producer
        _require(node and node.kind == kind and node.origin.is_plain and not node.origin.is_backward)
        assert node is not None
        _require((f := factors_of(node)) and all(x.aval.dtype == at.atom.aval.dtype for x in node.inputs))
        assert f is not None
        reduced = [each for each, flow in enumerate(f.flows) if flow is Flow.REDUCED and f.sizes[each] != 1]
        _require(len(reduced) == len(summed))
        self.nodes.append(node)
        self.matmuls += [node] * (kind == "dot_general")
        named = dict(zip(reduced, summed))

        def labels(side: int) -> Labels:
            found = zip(carried(f, -1, at.labels, side), f.shapes[side])
            return tuple(
                None if size == 1 else named.get(f.factor_of(side, axis), label)  # type: ignore[arg-type]
                for axis, (label, size) in enumerate(found)
            )

        return [Operand(atom, labels(side)) for side, atom in enumerate(node.inputs)]

    def _split(self, pair: list[Operand], axes: set[Label]) -> tuple[Operand, Operand]:
        """The other operand, and the one that has just these axes before any broadcast."""
        for other, own in (pair, pair[::-1]):
            if _axes(own := self.before_views(own, is_inner=False)) == axes:
                return other, own
        raise _Mismatch

    def linear(self, at: Operand, summed: Label, made: Label) -> tuple[Operand, Operand, Operand | None]:
        """The input, the matrices and the bias of one matmul of the experts."""
        at, bias = self.before_views(at), None
        if at.atom.producer and at.atom.producer.kind == "add":
            at, bias = self._split(self.operands(at, "add"), {_EXPERT, made})
        return *self._split(
            self.operands(self.before_views(at), "dot_general", summed), {_EXPERT, summed, made}
        ), bias

    def activation(self, at: Operand) -> tuple[str, Operand] | None:
        """The name of the activation that makes `at`, and its operand."""
        if (node := at.atom.producer) is None:
            return None
        found: Any = [(node.op, Match(node, frozenset(), node.inputs, lambda x: node.op(x, **node.params)))]
        for op, match in (
            found if node.op in activations.ALL else self._search.written(node, activations.ALL.__contains__)
        ):
            if (
                op.schema.name in activations.BY_NAME
                and match.inputs[0].aval == at.atom.aval
                and not match.views
            ):
                _require(staged := stage(match))
                is_tanh = op is activations.gelu and itemgetter("approximate")(staged.eqns[-1].params)  # type: ignore[union-attr]
                self.nodes += [node, *match.inner]
                return op.schema.name + "_tanh" * bool(is_tanh), Operand(match.inputs[0], at.labels)
        return None

    def hidden(self, at: Operand) -> tuple[str, list[tuple[Operand, Operand, Operand | None]]]:
        """The activation's name, the matmul under it, and any matmul that it is multiplied by."""
        if activated := self.activation(at := self.before_views(at)):
            return activated[0], [self.linear(activated[1], _INPUT, _HIDDEN)]
        pair = [*map(self.before_views, self.operands(at, "mul"))]
        for first, second in (pair, pair[::-1]):
            if activated := self.activation(first):
                return activated[0], [self.linear(each, _INPUT, _HIDDEN) for each in (activated[1], second)]
        raise _Mismatch


def _read(root: Node, search: Search, summed: Labels, gates_side: int) -> Match:
    """The gates multiply the experts' outputs, or with two `summed` axes their hidden values."""
    reader, result = _Reader(search), Operand(root.outputs[0], own_axes(root.outputs[0]))
    pair = reader.operands(result, root.kind, *summed)
    down: Any = None
    if len(summed) == 2:
        _require(len(pair) == 2)
        down, product = sorted(pair, key=lambda each: _axes(each) != {*summed, result.labels[-1]})
        pair = [product]
    if len(pair) == 1:  # an einsum multiplies by a matmul that sums nothing
        product = reader.before_views(pair[0])
        is_matmul = product.atom.producer and product.atom.producer.kind == "dot_general"
        pair = reader.operands(product, "dot_general" if is_matmul else "mul")
    gates, values = reader.before_views(pair[gates_side], is_inner=False), pair[1 - gates_side]
    tokens = [label for label in result.labels if label in _axes(gates)]
    outputs = [*_axes(result).difference(tokens)]
    _require(len(outputs) == 1 and _axes(gates) == {*tokens, _EXPERT})
    down_bias = None
    if down is None:
        values, down, down_bias = reader.linear(values, _HIDDEN, outputs[0])
    name, linears = reader.hidden(values)
    (x, *others), matrices, biases = zip(*linears)
    x, *others = (reader.before_views(each, is_inner=False) for each in (x, *others))
    _require(
        others in ([], [x]) and _axes(x) == {*tokens, _INPUT} and _axes(down) == {_EXPERT, _HIDDEN, *outputs}
    )
    sizes = {label: size for each in (x, down) for label, size in zip(each.labels, each.atom.aval.shape)}
    count = math.prod(sizes[label] for label in tokens)
    precisions = {read.precision(node.params) for node in reader.matmuls}
    _require(calls.takes(x.atom.aval, down.atom.aval) and all(map(is_plain_precision, precisions)))
    _require(count >= _LEAST_TOKENS and count * down.atom.aval.size >= _LEAST_WORK)
    _require((routing := Routing(gates.atom, search)).k and 2 * routing.k <= sizes[_EXPERT])  # type: ignore[operator]
    weights = [*(*matrices, None)[:2], down, *(*biases, None)[:2], down_bias]
    orders = [(_INPUT, _HIDDEN)] * 2 + [(_HIDDEN, *outputs), (_HIDDEN,), (_HIDDEN,), outputs]
    given = [x, *filter(None, weights)]

    def build(*arrays: Array) -> Any:
        rest = iter(arrays)
        by_token = lambda array, at, last: arranged(array, at.labels, (*tokens, last)).reshape(count, -1)
        rows = by_token(next(rest), x, _INPUT)
        own = [
            at and arranged(next(rest), at.labels, (_EXPERT, *order)) for at, order in zip(weights, orders)
        ]
        dense, chosen = (by_token(each, gates, _EXPERT) for each in routing.evaluate([*rest]))
        out = experts(chosen, rows, dense, *own, k=routing.k, activation=name)
        out = out.reshape(*(sizes[label] for label in (*tokens, *outputs)))
        return arranged(out, (*tokens, *outputs), result.labels)

    return Match(
        root, frozenset(reader.nodes) - {root}, (*(each.atom for each in given), *routing.inputs), build
    )


def _around_sum(node: Node, search: Search) -> Iterator[Match]:
    """Only for one CPU. Elsewhere there is no kernel, and the formula would compute every expert twice."""
    target = compiling_for.get()
    if (
        target
        and target.backend is Key.CPU
        and target.mesh is None
        and not search.kinds.isdisjoint(("top_k", "argmax"))
    ):
        for summed in ((_EXPERT,), (_EXPERT, _HIDDEN), (_HIDDEN, _EXPERT)):
            for gates_side in (0, 1):
                try:
                    yield _read(node, search, summed, gates_side)
                except _Mismatch:
                    continue


for _kind in ("dot_general", "reduce_sum"):
    rule(experts, _kind)(_around_sum)
