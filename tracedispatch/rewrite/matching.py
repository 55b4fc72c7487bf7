"""Finding, in a graph, the nodes that some library function would have made.

A pattern is a trace of the installed function itself, so it follows the library's version. A search takes
two steps. The trace at an example shape, compared by operator names alone, proposes inputs and params. The
function is then traced for exactly those, and both must have the same form.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax.core import Aval
from tracedispatch._jax.intercept import jvp_rule_source
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.graph.builder import from_jaxpr
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.rewrite.constants import Evaluator
from tracedispatch.rewrite.forms import COMMUTATIVE, Reader, canonical
from tracedispatch.rewrite.views import Axes, arranged, definition, is_cast, own_axes, sources, view_axes


class Match(NamedTuple):
    """`build(*inputs)` computes what `root` does, and makes the nodes in `inner` needless."""

    root: Node
    inner: frozenset[Node]
    inputs: tuple[Atom, ...]
    build: Callable[..., Any]


class Role(NamedTuple):
    """What a spelling's later array is, beside its first."""

    dtype: Any
    along: Literal["features", "others", "all"]

    def of(self, axes: Sequence[Any], features: int) -> tuple[Any, ...]:
        """Its part of the first array's shape or axes."""
        wanted = lambda axis: self.along == "all" or (axis == features) == (self.along == "features")
        return tuple(each for axis, each in enumerate(axes) if wanted(axis))


VECTOR, LABELS = Role(jnp.floating, "features"), Role(jnp.integer, "others")
ARRAY, MASK = Role(jnp.floating, "all"), Role(jnp.bool_, "all")
_EXAMPLE_TYPES = {jnp.floating: "float32", jnp.integer: "int32", jnp.bool_: "bool"}


@dataclasses.dataclass(frozen=True, eq=False)
class Pattern:
    """One way in which a composite is written."""

    op: Operator
    written: Callable[..., Any]
    """The function as it is written: `written(*arrays, **params)`."""
    telltales: Collection[str]
    """A graph must have one of these primitives for a search to be worth the tracing."""
    roles: tuple[Role, ...] = ()
    numbers: dict[str, float] = dataclasses.field(default_factory=dict)
    """The params that are read off the graph, each with a value that nothing else in the function has."""
    axis: Literal["one", "some", "features", None] = None
    """What its param `axis` is: the axis or axes that it reduces, or the one that its vectors lie along."""
    call: Callable[..., Any] | None = None
    """The same as a call of `op`, if that takes other arguments than `written`."""
    accepts: Callable[..., bool] = lambda **params: True


@functools.lru_cache(maxsize=1024)
def _trace(spelling: Pattern, types: tuple[Any, ...], params: tuple[Any, ...], context: Any) -> Graph:
    avals = [core.ShapedArray(shape, dtype, weak_type=weak) for shape, dtype, weak in types]
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return from_jaxpr(jaxprs.stage(lambda *arrays: [spelling.written(*arrays, **dict(params))], avals))


@functools.cache
def _example(spelling: Pattern) -> Graph:
    roles = (ARRAY, *spelling.roles)
    types = tuple((role.of((2, 3), 1), np.dtype(_EXAMPLE_TYPES[role.dtype]), False) for role in roles)
    params = spelling.numbers | ({"axis": 1} if spelling.axis else {})
    return _trace(spelling, types, tuple(params.items()), None)


def _last(atom: Atom) -> Atom:
    """What `atom` is a view or a cast of."""
    while (node := definition(atom)) is not None and (is_cast(node) or view_axes(node) is not None):
        atom = node.inputs[0]
    return atom


_ANY, _NUMBER, _LEAF = "any", "number", "leaf"
_OUTLINE_DEPTH = 3


class Outlines:
    """The operators in the last few steps to each value. They rule most spellings out at a glance."""

    def __init__(self, constants: Evaluator, inputs: Collection[Atom] = ()) -> None:
        self._constants = constants
        self._inputs = inputs
        self._known: dict[tuple[Atom, int], Any] = {}

    def of(self, atom: Atom, depth: int = _OUTLINE_DEPTH) -> Any:
        if depth == 0:
            return _ANY
        if (known := self._known.get((atom, depth))) is None:
            if (source := _last(atom)) in self._inputs:
                known = _ANY
            elif self._constants.scalar(atom) is not None:
                known = _NUMBER
            elif (node := definition(source)) is None:
                known = _LEAF
            else:
                kind, operands = canonical(node)
                known = kind, *(self.of(operand, depth - 1) for operand in operands)
            self._known[atom, depth] = known
        return known


@functools.cache
def _outline(spelling: Pattern) -> Any:
    example = _example(spelling)
    return Outlines(Evaluator(limit=1), example.inputs).of(example.outputs[0])


def _fits(wanted: Any, found: Any) -> bool:
    if isinstance(wanted, str) or isinstance(found, str):
        return wanted in (_ANY, found)
    orders = (found[1:], found[:0:-1]) if wanted[0] in COMMUTATIVE else (found[1:],)
    same = wanted[0] == found[0] and len(wanted) == len(found)
    return same and any(all(map(_fits, wanted[1:], order)) for order in orders)


def may_end_in(spelling: Pattern, outline: Any) -> bool:
    return _fits(_outline(spelling), outline)


class _Proposer:
    """Walks an example and a graph back from their results together, comparing operators alone."""

    def __init__(self, example: Graph, constants: Evaluator) -> None:
        self._inputs = set(example.inputs)
        self._constants = constants

    def pairings(self, expected: Atom, actual: Atom, known: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
        """`known`, with what stands in the graph for each of the example's inputs, numbers and nodes."""
        if (source := _last(expected)) in self._inputs:
            if source not in known:
                yield known | {source: actual}
            elif _last(known[source]) is _last(actual):
                yield known
        elif (number := self._constants.scalar(expected)) is not None:
            if (other := self._constants.scalar(actual)) is not None:
                yield known | {float(number): float(other)}
        elif (wanted := source.producer) and (found := definition(_last(actual))):
            (kind, ours), (other_kind, theirs) = canonical(wanted), canonical(found)
            if known.get(wanted) is found:
                yield known
            elif kind == other_kind and len(ours) == len(theirs) and _rule(wanted) == _rule(found):
                for order in (theirs, theirs[::-1]) if kind in COMMUTATIVE else (theirs,):
                    yield from self._all(list(zip(ours, order)), known | {wanted: found})

    def _all(self, pairs: list[tuple[Atom, Atom]], known: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
        if not pairs:
            yield known
            return
        for more in self.pairings(*pairs[0], known):
            yield from self._all(pairs[1:], more)


def _rule(node: Node) -> str | None:
    return jvp_rule_source(node.params) if node.kind == "custom_jvp_call" else None


class Found(NamedTuple):
    match: Match
    params: Params
    axes: Axes
    """How the root's result lies along the first input."""
    views: tuple[Node, ...] = ()
    """The views through which the match reads its inputs. Other nodes may share them."""


_MAX_PROPOSALS = 4


def match(spelling: Pattern, root: Node, constants: Evaluator) -> Found | None:
    """The match of `spelling` that ends at `root`."""
    example = _example(spelling)
    proposals = _Proposer(example, constants).pairings(example.outputs[0], root.outputs[0], {})
    for proposal in itertools.islice(proposals, _MAX_PROPOSALS):
        numbers = {name: proposal[float(np.float32(value))] for name, value in spelling.numbers.items()}
        choices = [
            [atom for atom, _ in sources(proposal[var], casts=True) if _may_be(role, atom.aval)]
            for var, role in zip(example.inputs, (ARRAY, *spelling.roles))
        ]
        for inputs in itertools.product(*choices) if spelling.accepts(**numbers) else ():
            shape = inputs[0].aval.shape
            # Vectors along the batch axis would make a layer norm over all other axes a batch norm.
            for features in range(1, len(shape)) if spelling.axis == "features" else [len(shape) - 1]:
                fits = all(a.aval.shape == r.of(shape, features) for a, r in zip(inputs[1:], spelling.roles))
                if fits and (found := _verified(spelling, root, inputs, features, numbers, constants)):
                    return found
    return None


def _may_be(role: Role, aval: Aval) -> bool:
    return is_real_float(aval) if role.dtype is jnp.floating else jnp.issubdtype(aval.dtype, role.dtype)


def _verified(
    spelling: Pattern,
    root: Node,
    inputs: tuple[Atom, ...],
    features: int,
    numbers: Params,
    constants: Evaluator,
) -> Found | None:
    first = own_axes(inputs[0])
    axes = [role.of(first, features) for role in (ARRAY, *spelling.roles)]
    actual = Reader(inputs, axes, constants)
    if (form := actual.form(root.outputs[0])) is None or None in actual.reduced:
        return None
    if not first and (spelling.axis in ("one", "features") or actual.reduces):
        return None
    params = dict(numbers)
    if spelling.axis == "features":
        params["axis"] = features
    elif spelling.axis:
        # An axis of size 1 has no label, and any such axis will do.
        reduced = sorted(actual.reduced) or [axis for axis, label in enumerate(first) if label is None][-1:]  # type: ignore[type-var]
        if not reduced or (spelling.axis == "one" and len(reduced) > 1):
            return None
        params["axis"] = reduced[0] if len(reduced) == 1 else tuple(reduced)
    types = tuple((atom.aval.shape, atom.aval.dtype, atom.aval.weak_type) for atom in inputs)
    pattern = _trace(spelling, types, tuple(params.items()), core.tracing_context())
    expected = Reader(pattern.inputs, axes, constants).form(pattern.outputs[0])
    if not expected or expected.expression != form.expression or {*expected.axes, None} != {*form.axes, None}:
        return None
    build = functools.partial(_build, spelling.call or spelling.op, params, expected.axes, form.axes)
    found = Match(root, frozenset(actual.nodes) - {root}, inputs, build)
    return Found(found, params, form.axes, tuple(actual.views))


def _build(composite: Callable[..., Any], params: Params, axes: Axes, order: Axes, *arrays: Any) -> Any:
    out = composite(*arrays, **params)
    return out if axes == order else arranged(out, axes, order)


def is_real_float(aval: Aval) -> bool:
    return core.is_inexact(aval) and aval.dtype.kind != "c" and aval.dtype.itemsize > 1


def is_plain_float(aval: Aval) -> bool:
    """Whether this is a real floating array of known size that is not split up."""
    sized = is_real_float(aval) and all(isinstance(size, int) and size > 0 for size in aval.shape)
    return sized and not core.is_partitioned(aval)
