"""Finding, in a graph, the nodes that some library function would have made.

A pattern is a trace of the installed function itself, so it follows the library's version. A search takes
two steps. The trace at an example shape, compared by operator names alone, proposes inputs and params. The
function is then traced for exactly those, and both must have the same form.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax.core import Aval
from tracedispatch.dispatch.operator import Params
from tracedispatch.graph.builder import from_jaxpr
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.passes.constants import Evaluator
from tracedispatch.passes.forms import Reader
from tracedispatch.passes.views import Axes, arranged, sources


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
    read_params: Callable[[Reader], Params | None] = lambda reader: {}
    """From what was read of the graph, the params that differ from the example's."""


@functools.lru_cache(maxsize=512)
def _trace(spelling: Spelling, avals: tuple[Aval, ...], params: tuple[tuple[str, Any], ...]) -> Graph:
    return from_jaxpr(jaxprs.stage(lambda *arrays: [spelling.written(*arrays, **dict(params))], avals))


@functools.cache
def _example(spelling: Spelling) -> Graph:
    shapes = [(2, 3), *[(3,)] * spelling.vectors]
    avals = tuple(core.ShapedArray(shape, np.dtype("float32")) for shape in shapes)
    return _trace(spelling, avals, tuple(spelling.example.items()))


def _last(atom: Atom) -> Atom:
    """What `atom` is a view or a cast of."""
    *_, (last, _) = sources(atom, casts=True)
    return last


def root_kind(spelling: Spelling) -> str:
    """The primitive that a spelling ends with, apart from views and casts."""
    node = _last(_example(spelling).outputs[0]).producer
    assert node is not None
    return node.kind


class _Proposal:
    """Walks an example and a graph back from their results together, comparing operators alone."""

    def __init__(self, example: Graph, constants: Evaluator) -> None:
        self.constants = constants
        self.inputs: dict[Atom, Atom | None] = dict.fromkeys(example.inputs)
        self.pairs: dict[Node, Node] = {}

    def agree(self, expected: Atom, actual: Atom) -> bool:
        source = _last(expected)
        if source in self.inputs:
            self.inputs[source] = self.inputs[source] or actual
            return True
        if self.constants.scalar(expected) is not None:
            return self.constants.scalar(actual) is not None
        wanted, found = source.producer, _last(actual).producer
        if (
            wanted is None
            or found is None
            or wanted.op is not found.op
            or len(wanted.inputs) != len(found.inputs)
        ):
            return False
        if wanted in self.pairs:
            return self.pairs[wanted] is found
        self.pairs[wanted] = found
        return all(map(self.agree, wanted.inputs, found.inputs))


class Found(NamedTuple):
    match: Match
    params: Params
    axes: Axes
    """How the root's result lies along the first input."""
    views: tuple[Node, ...] = ()
    """The views through which the match reads its inputs. Other nodes may share them."""


def match(spelling: Spelling, root: Node, constants: Evaluator) -> Found | None:
    """The match of `spelling` that ends at `root`."""
    example, result = _example(spelling), root.outputs[0]
    proposal = _Proposal(example, constants)
    if not proposal.agree(example.outputs[0], result):
        return None
    choices = [
        [atom for atom, _ in sources(proposed, casts=True) if is_plain_float(atom.aval)] if proposed else []
        for proposed in proposal.inputs.values()
    ]
    for inputs in itertools.product(*choices):
        first, *vectors = (atom.aval for atom in inputs)
        if first.size != result.aval.size or any(not v.shape or v.shape != first.shape[-1:] for v in vectors):
            continue
        actual = Reader(inputs, constants)
        if (form := actual.form(result)) is None or (read := spelling.read_params(actual)) is None:
            continue
        params = spelling.example | read
        pattern = _trace(spelling, (first, *vectors), tuple(params.items()))
        expected = Reader(pattern.inputs, constants).form(pattern.outputs[0])
        if (
            expected
            and expected.expression == form.expression
            and set(expected.axes) | {None} == {*form.axes, None}
        ):
            build = functools.partial(_build, spelling.composite, params, expected.axes, form.axes)
            found = Match(root, frozenset(actual.nodes) - {root}, inputs, build)
            return Found(found, params, form.axes, tuple(actual.views))
    return None


def _build(composite: Callable[..., Any], params: Params, axes: Axes, order: Axes, *arrays: Any) -> Any:
    out = composite(*arrays, **params)
    return out if axes == order else arranged(out, axes, order)


def is_plain_float(aval: Aval) -> bool:
    """Whether a composite may take this: a real floating array of known size that is not split up."""
    if not core.is_inexact(aval) or aval.dtype.kind == "c" or aval.dtype.itemsize < 2:
        return False
    return all(isinstance(size, int) and size > 0 for size in aval.shape) and not core.is_partitioned(aval)
