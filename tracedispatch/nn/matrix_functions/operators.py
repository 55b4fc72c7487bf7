"""A factorisation together with the steps that join its vectors up again, as in V f(w) Vᵀ or U Vᵀ.

Where values repeat, the vectors have no derivative, but such a whole may.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax import Array

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax import params as read
from tracedispatch.dispatch.operator import DefinedOperator, is_composite
from tracedispatch.graph.builder import Builder
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node, Var
from tracedispatch.nn.composites import composite
from tracedispatch.rewrite.patterns import Match
from tracedispatch.rewrite.search import Search, rule
from tracedispatch.rewrite.views import is_real_float

FACTORISATIONS = frozenset({"eigh", "svd"})
_MAX_STEPS = 256
_WITHOUT_FORWARD_MODE = ("custom_vjp", "callback", "while", "shard_map", "ffi_call", "pallas_call")


def parts(factorisation: Node) -> list[Var]:
    """Its values, then its vectors."""
    return [*factorisation.outputs][:: -1 if factorisation.kind == "eigh" else 1]


class Steps:
    """The nodes from a factorisation to a result, as functions."""

    def __init__(self, factorisation: Node, nodes: Sequence[Node]) -> None:
        made = {var for node in (factorisation, *nodes) for var in node.outputs}
        self._name = factorisation.kind
        others = [*dict.fromkeys(atom for node in nodes for atom in node.inputs if atom not in made)]
        self.factorise = _copied(factorisation.inputs, [factorisation], parts(factorisation))
        self.join = _copied([*parts(factorisation), *others], nodes, nodes[-1].outputs)
        """From the values, the vectors and all else that the nodes read."""
        keys = [node.key for node in (factorisation, *nodes)]
        atoms = (*self.join.inputs, *(var for node in self.join.nodes for var in node.outputs))
        numbers: dict[Atom, int] = {atom: number for number, atom in enumerate(atoms)}
        wiring = (numbers[atom] for node in self.join.nodes for atom in node.inputs)
        self._key = object() if None in keys else (*keys, *wiring)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Steps) and self._key == other._key

    def __repr__(self) -> str:
        return f"{self._name} and {len(self.join.nodes)} steps"


def _copied(inputs: Sequence[Atom], nodes: Sequence[Node], outputs: Sequence[Var]) -> Graph:
    fresh = [Var(atom.aval) for atom in inputs]
    builder, copies = Builder(), dict[Atom, Atom](zip(inputs, fresh))
    for node in nodes:
        copies.update(zip(node.outputs, builder.add(node.with_inputs([copies[x] for x in node.inputs]))))
    return Graph(fresh, builder.nodes, [copies[var] for var in outputs])


@composite("matrix_function(Tensor matrix, Tensor[] others, *, Any steps)", begins_at=FACTORISATIONS)
def matrix_function(matrix: Array, others: Sequence[Array], *, steps: Steps) -> Array:
    """An `eigh` or an `svd`, and the steps up to a sum over two of its vectors. It is found, never called."""
    return steps.join(*steps.factorise(matrix), *others)[0]  # type: ignore[no-any-return]


def _is_whole_factorisation(node: Node) -> bool:
    if node.kind not in FACTORISATIONS or len(node.outputs) < 2 or not is_real_float(node.inputs[0].aval):
        return False
    *_, rows, columns = node.inputs[0].aval.shape
    (values, *vectors), count = parts(node), parts(node)[0].aval.shape[-1]
    shapes = [each.aval.shape[-2:] for each in vectors]
    is_thin = shapes == [(rows, count), (count, columns)][: len(shapes)]
    return is_thin and count in (rows, columns) and values.aval.size != 0


def _can_be_a_step(node: Node) -> bool:
    names = [node.kind, *(eqn.primitive.name for eqn in jaxprs.calls_within(node.params))]
    is_users = isinstance(node.op, DefinedOperator) and not is_composite(node.op)
    is_odd = any(word in name for name in names for word in (*_WITHOUT_FORWARD_MODE, "::"))
    return not (node.effectful or is_users or (is_odd and not is_composite(node.op)))


def _degree(node: Node, of: Callable[[Atom], int]) -> int:
    """How many vectors are multiplied in a node's result, up to 2."""
    degrees = [*map(of, node.inputs)]
    if node.kind in ("square", "integer_pow", "pow"):
        return 2 * bool(degrees[0])
    return min(2, sum(degrees)) if node.kind in ("mul", "dot_general") else max(degrees)


def _sums(node: Node) -> bool:
    return node.kind == "reduce_sum" or (node.kind == "dot_general" and bool(read.matmul(node.params)[0][0]))


def _matches_from(factorisation: Node, later: Sequence[Node]) -> Iterator[Match]:
    """Each ends at the first sum over a product of two vectors. The formula checks what that is worth."""
    values, *vectors = parts(factorisation)
    degrees: dict[Atom, int] = {var: int(var is not values) for var in (values, *vectors)}
    reached: list[Node] = []
    for node in later:
        if degrees.keys().isdisjoint(node.inputs) or not _can_be_a_step(node):
            continue
        degree = _degree(node, lambda atom: degrees.get(atom, 0))
        if degree < 2 or not _sums(node):
            degrees.update(dict.fromkeys(node.outputs, degree))
            reached.append(node)
            continue
        nodes, needed = [node], set(node.inputs)
        for earlier in reversed(reached):
            if not needed.isdisjoint(earlier.outputs):
                nodes.insert(0, earlier)
                needed.update(earlier.inputs)
        others = [*dict.fromkeys(atom for each in nodes for atom in each.inputs if atom not in degrees)]
        if len(nodes) <= _MAX_STEPS and all(core.is_array_type(atom.aval) for atom in others):
            inner = frozenset([factorisation, *nodes[:-1]])
            yield Match(node, inner, (*factorisation.inputs, *others), _builder(factorisation, nodes))


def _builder(factorisation: Node, nodes: Sequence[Node]) -> Callable[..., Any]:
    return lambda matrix, *others: matrix_function(matrix, [*others], steps=Steps(factorisation, nodes))


_found: weakref.WeakKeyDictionary[Search, list[Match]] = weakref.WeakKeyDictionary()


@rule(matrix_function, "dot_general")
@rule(matrix_function, "reduce_sum")
def _ending_at(node: Node, search: Search) -> list[Match]:
    if search not in _found:
        nodes = search.graph.nodes
        starts = (at for at, each in enumerate(nodes) if _is_whole_factorisation(each))
        _found[search] = [match for at in starts for match in _matches_from(nodes[at], nodes[at + 1 :])]
    return [match for match in _found[search] if match.root is node]
