"""Patterns: plain JAX functions, whose traces are sought in graphs.

A pattern is a trace of the function itself, so one of a library's follows the installed version. A search
takes two steps. The trace at example types, compared by operators alone, proposes the arguments. The function
is then traced for exactly their types, and both must have the same form.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import numpy as np

from tracedispatch._jax import core
from tracedispatch._jax.source import error_summary
from tracedispatch._util.lru import LRU
from tracedispatch.dispatch.operator import Operator
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node, Var
from tracedispatch.graph.recorder import Recorder, record
from tracedispatch.rewrite.cleanup import remove_dead_code
from tracedispatch.rewrite.constants import Evaluator
from tracedispatch.rewrite.forms import Form, Reader, axes_from_end, number_form, result_index
from tracedispatch.rewrite.matching import Example
from tracedispatch.rewrite.views import Axes, sources

MAX_OPERATORS = 1000
UNWANTED = "its condition does not hold"
_MAX_PROPOSALS = 32
_MAX_BINDINGS = 96

Type = tuple[tuple[int, ...], Any, bool]
"""A shape, a dtype, and whether it is weak."""


class Match(NamedTuple):
    """`build(*inputs)` computes a result of `root`, and makes the nodes in `inner` needless."""

    root: Node
    inner: frozenset[Node]
    inputs: tuple[Atom, ...]
    build: Callable[..., Any]
    """It may decline by returning NotImplemented."""
    result: int = 0
    numbers: Mapping[str, Any] = MappingProxyType({})
    """The params that were read off the graph."""
    axes: Axes = ()
    """How the result lies along the first input, if the pattern follows axes."""
    views: tuple[Node, ...] = ()
    """The views through which it reads its inputs. Other nodes may share them."""


class TooLong(ValueError):
    """A pattern has more operators than are sought."""


class _Bounded(Recorder):
    def add(self, node: Node) -> Sequence[Atom]:
        if len(self.nodes) >= MAX_OPERATORS:
            raise TooLong(f"it has more than {MAX_OPERATORS:,} operators")
        return super().add(node)


def type_of(atom: Atom) -> Type:
    return atom.aval.shape, atom.aval.dtype, atom.aval.weak_type


class Pattern:
    """One way in which something is written, on arrays of any types, and what is to take its place."""

    def __init__(
        self,
        op: Operator | None,
        written: Callable[..., Any],
        telltales: Collection[str],
        example: Sequence[tuple[int, ...]] = (),
        *,
        call: Callable[..., Any] | None = None,
        when: Callable[..., Any] | None = None,
    ) -> None:
        """`call` takes the place of `written`. Without it, the composite `op` does, on the same arguments.

        Args:
            telltales: A graph must have one of these primitives for a search to be worth the tracing.
            example: Shapes for which `written` can be traced in float32.
            when: From the types of the arguments, whether a match is wanted.
        """
        self.op, self.written, self.telltales = op, written, telltales
        self.call: Any = call or op
        self._when = when
        self._example_types = tuple((shape, np.dtype("float32"), False) for shape in example)
        self._traces: LRU[Any] = LRU(256)

    def trace(self, types: Sequence[Type], params: Mapping[str, Any] = MappingProxyType({})) -> Graph:
        def traced() -> Graph:
            avals = [core.ShapedArray(shape, dtype, weak_type=weak) for shape, dtype, weak in types]
            run = lambda *arrays: [self.written(*arrays, **params)]
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                return remove_dead_code(record(run, avals, [""] * len(avals), "pattern", _Bounded))

        # A user's formula or kernel cannot change a trace, so JAX's settings are all the rest of the key.
        key = tuple(types), tuple(params.items()), core.tracing_context()
        return self._traces.get_or_make(key, traced)  # type: ignore[no-any-return]

    @functools.cached_property
    def _example(self) -> Example:
        return Example(self.trace(self._example_types))

    def examples(self, graph: Graph) -> Sequence[Example]:
        """The traces to compare with this graph."""
        return [self._example]

    def matches(self, example: Example, result: Var, constants: Evaluator) -> Iterator[Match | str]:
        """The matches that end in `result`, and what is wrong with the proposals that are none."""
        if not example.may_end_at(result):
            return
        proposals = itertools.islice(example.proposals(result, constants), _MAX_PROPOSALS)
        ways = [_bindings([proposal[var] for var in example.graph.inputs]) for proposal in proposals]
        in_turn = (inputs for each in itertools.zip_longest(*ways) for inputs in each if inputs)
        for inputs in dict.fromkeys(itertools.islice(in_turn, _MAX_BINDINGS)):
            if result not in inputs:
                yield self._verified(result, inputs, constants)

    def _verified(self, result: Var, inputs: tuple[Atom, ...], constants: Evaluator) -> Match | str:
        assert result.producer is not None
        if not all(core.is_array_type(atom.aval) for atom in inputs):
            return "it works on a mutable array"
        types = ", ".join(core.describe(atom.aval) for atom in inputs)
        if isinstance(traced := self.try_trace([*map(type_of, inputs)]), Exception):
            return f"for {types} the pattern raises {error_summary(traced)}"
        # One value may be several arguments, and one number may be written out at each of its uses.
        forms = [
            number_form(atom, constants) or Form(inputs.index(atom), axes_from_end(atom)) for atom in inputs
        ]
        actual = Reader(dict(zip(inputs, forms)), constants, thorough=True)
        expected = Reader(dict(zip(traced.inputs, forms)), Evaluator(limit=1), thorough=True)
        form, wanted = actual.form(result), traced.outputs[0]
        if form is None or (form, result.aval.shape) != (expected.form(wanted), wanted.aval.shape):
            return self.difference(traced, expected, result, actual, constants)
        if self._when is not None and not self._when(*(atom.aval for atom in inputs)):
            return f"{UNWANTED} for {types}"
        inner = frozenset(actual.nodes) - {result.producer}
        return Match(result.producer, inner, inputs, self.call, result_index(result))

    def try_trace(self, types: Sequence[Type]) -> Graph | Exception:
        """Most types that are tried are none that the function was written for."""

        def attempt() -> Graph | Exception:
            try:
                return self.trace(types)
            except (NameError, AttributeError, ImportError):
                raise
            except Exception as error:  # libraries refuse a shape with errors of their own
                return error

        return self._traces.get_or_make((tuple(types), core.tracing_context()), attempt)  # type: ignore[no-any-return]

    def difference(
        self, traced: Graph, expected: Reader, result: Var, actual: Reader, constants: Evaluator
    ) -> str:
        """Why the graph is not the pattern's trace. Nobody is told of a composite's near misses."""
        return ""


def _bindings(operands: Sequence[Atom]) -> Iterator[tuple[Atom, ...]]:
    """The values that may be the arguments, given how the pattern's operators get them. Likeliest first."""
    choices = [_likeliest_first([*sources(operand)]) for operand in operands]
    for total in range(sum(map(len, choices))):
        yield from _with_ranks_summing_to(total, choices)


def _with_ranks_summing_to(total: int, choices: Sequence[Sequence[Atom]]) -> Iterator[tuple[Atom, ...]]:
    if not choices:
        yield from [()] * (total == 0)
    elif total <= sum(len(each) - 1 for each in choices):
        for rank, atom in enumerate(choices[0][: total + 1]):
            yield from ((atom, *rest) for rest in _with_ranks_summing_to(total - rank, choices[1:]))


def _likeliest_first(chain: list[Atom]) -> list[Atom]:
    """A replacement should get an argument as it was before `jax.numpy` gave it leading axes of size 1.

    It gets one from before a cast only if it must, since it might then compute in the narrower type.
    """
    start = 0
    for after, before in itertools.pairwise(chain):
        added = after.aval.ndim - before.aval.ndim
        if added <= 0 or after.aval.shape != (1,) * added + before.aval.shape:
            break
        start += 1
    return [chain[start], *chain[:start], *chain[start + 1 :]]
