"""Finding, in a graph, the nodes that some library function would have made.

A pattern is a trace of the installed function itself, so it follows the library's version. A search takes
two steps. The trace at an example shape, compared by operator names alone, proposes inputs and params. The
function is then traced for exactly those, and every operator, param, type and constant must agree.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax.core import Aval
from tracedispatch._jax.intercept import jvp_rule_source
from tracedispatch.dispatch.operator import Params
from tracedispatch.graph.builder import from_jaxpr
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.passes.constants import Evaluator
from tracedispatch.passes.views import sources


class Match(NamedTuple):
    """`build(*inputs)` computes what `root` does, and makes the nodes in `inner` needless."""

    root: Node
    inner: frozenset[Node]
    inputs: tuple[Atom, ...]
    build: Callable[..., Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Spelling:
    """One way in which a composite is written."""

    written: Callable[..., Any]
    """The library's function: `written(*arrays, **params)`."""
    composite: Callable[..., Any]
    """The same as a call of the composite."""
    telltale: str
    """A primitive that a graph must contain for a search to be worth the tracing."""
    example: Params
    vectors: int = 0
    """How many arrays it takes after the first, each shaped like the first's last axis."""
    read_params: Callable[[Sequence[Node], Evaluator], Params | None] = lambda nodes, constants: {}
    """From the proposed nodes, the params that differ from the example's."""


@functools.lru_cache(maxsize=512)
def _trace(spelling: Spelling, avals: tuple[Aval, ...], params: tuple[tuple[str, Any], ...]) -> Graph:
    return from_jaxpr(jaxprs.stage(lambda *arrays: [spelling.written(*arrays, **dict(params))], avals))


@functools.cache
def _example(spelling: Spelling) -> Graph:
    shapes = [(2, 3), *[(3,)] * spelling.vectors]
    avals = tuple(core.ShapedArray(shape, np.dtype("float32")) for shape in shapes)
    return _trace(spelling, avals, tuple(spelling.example.items()))


def _last(atom: Atom, casts: bool) -> tuple[Atom, Any]:
    *_, last = sources(atom, casts=casts)
    return last


class _Comparison:
    """Walks a pattern and a graph back from their results, together."""

    def __init__(self, pattern: Graph, constants: Evaluator, inputs: Sequence[Atom] | None) -> None:
        """With `inputs` given the comparison is exact; without, it only proposes."""
        self.exact = inputs is not None
        self.constants = constants
        self.inputs = set(pattern.inputs)
        self.bound: dict[Atom, Atom] = dict(zip(pattern.inputs, inputs or ()))
        self.pairs: dict[Node, Node] = {}
        self.views: set[Node] = set()

    def values(self, expected: Atom, actual: Atom) -> bool:
        source, axes = _last(expected, casts=not self.exact)
        if source in self.inputs:
            bound = self.bound.setdefault(source, actual)
            return not self.exact or (bound, axes) in sources(actual)
        if (number := self.constants.scalar(expected)) is not None:
            found = self.constants.scalar(actual)
            return found is not None and (not self.exact or (found.dtype == number.dtype and found == number))
        *views, (origin, actual_axes) = sources(actual, casts=not self.exact)
        if source.producer is None or origin.producer is None or (self.exact and axes != actual_axes):
            return False
        self.views.update(view.producer for view, _ in views if view.producer)
        return self.nodes(source.producer, origin.producer)

    def nodes(self, expected: Node, actual: Node) -> bool:
        if expected.op is not actual.op or len(expected.inputs) != len(actual.inputs) or len(actual.outputs) != 1:
            return False
        if expected in self.pairs:
            return self.pairs[expected] is actual
        self.pairs[expected] = actual
        if self.exact and not self._same_call(expected, actual):
            return False
        return all(map(self.values, expected.inputs, actual.inputs))

    def _same_call(self, expected: Node, actual: Node) -> bool:
        if expected.outputs[0].aval != actual.outputs[0].aval or not actual.origin.is_plain:
            return False
        if expected.kind != "custom_jvp_call":
            return expected.params == actual.params
        # A name proves nothing, so the rule must be the library's own, and the body must agree too.
        if jvp_rule_source(expected.params) != jvp_rule_source(actual.params):
            return False
        pattern, body = (from_jaxpr(node.params["call_jaxpr"]) for node in (expected, actual))
        return _Comparison(pattern, self.constants, body.inputs).values(pattern.outputs[0], body.outputs[0])


def with_bodies(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        if node.kind == "custom_jvp_call":
            yield from from_jaxpr(node.params["call_jaxpr"]).nodes


def root_kind(spelling: Spelling) -> str:
    """The primitive that a spelling ends with, apart from views and casts."""
    node = _last(_example(spelling).outputs[0], casts=True)[0].producer
    assert node is not None
    return node.kind


def match(spelling: Spelling, root: Node, constants: Evaluator) -> tuple[Match, Params] | None:
    """The match of `spelling` that ends at `root`, and its params."""
    example, result = _example(spelling), root.outputs[0]
    proposal = _Comparison(example, constants, None)
    if not proposal.values(example.outputs[0], result) or len(proposal.bound) != len(example.inputs):
        return None
    read = spelling.read_params(list(with_bodies(list(proposal.pairs.values()))), constants)
    if read is None:
        return None
    params = spelling.example | read
    shapes = [result.aval.shape, *[result.aval.shape[-1:]] * spelling.vectors]
    choices = [
        [atom for atom, _ in sources(proposal.bound[var], casts=True) if _fits(atom.aval, shape)]
        for var, shape in zip(example.inputs, shapes)
    ]
    for inputs in itertools.product(*choices):
        pattern = _trace(spelling, tuple(atom.aval for atom in inputs), tuple(params.items()))
        comparison = _Comparison(pattern, constants, inputs)
        if pattern.outputs[0].aval.shape == result.aval.shape and comparison.values(pattern.outputs[0], result):
            inner = frozenset({*comparison.pairs.values(), *comparison.views} - {root})
            return Match(root, inner, inputs, functools.partial(spelling.composite, **params)), params
    return None


def _fits(aval: Aval, shape: tuple[int, ...]) -> bool:
    return aval.shape == shape and is_plain_float(aval)


def is_plain_float(aval: Aval) -> bool:
    """Whether a composite may take this: a real floating array of known size that is not split up."""
    if not core.is_inexact(aval) or aval.dtype.kind == "c" or aval.dtype.itemsize < 2:
        return False
    return all(isinstance(size, int) and size > 0 for size in aval.shape) and not core.is_partitioned(aval)
