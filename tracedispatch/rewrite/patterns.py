"""The matcher: it finds where a graph computes what a plain JAX function, the pattern, computes.

Composites and users' rewrites are both found by `Pattern.matches`, in three steps:

1. Propose (`matching`). A trace of the pattern is compared with the graph by operators alone.
2. Bind. Each proposed argument may be a view or a cast of other values, and each of those is tried.
3. Verify (`forms`). The pattern is traced for exactly the bound types, and must compute the same expression.

A pattern that calls a library's function is a trace of the installed version, so it follows that library.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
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
from tracedispatch.rewrite.matching import Example, Proposal
from tracedispatch.rewrite.views import Axes, arranged, sources

MAX_OPERATORS = 1000
UNWANTED = "its condition does not hold"
_MAX_PROPOSALS = 32
_MAX_BINDINGS = 96

Type = tuple[tuple[int, ...], Any, bool]
"""A shape, a dtype, and whether it is weak."""
Keywords = Mapping[str, Any]
_NONE: Keywords = MappingProxyType({})


class Match(NamedTuple):
    """`build(*inputs)` computes `root.outputs[result]`, and the nodes in `inner` are then not needed."""

    root: Node
    inner: frozenset[Node]
    inputs: tuple[Atom, ...]
    build: Callable[..., Any]
    """It may decline by returning NotImplemented."""
    result: int = 0
    numbers: Keywords = _NONE
    """The pattern's keyword arguments that were read off the graph, such as `epsilon` or `axis`."""
    axes: Axes = ()
    """For an `AxisPattern`: the axis of the first input that each axis of the result runs along."""
    views: tuple[Node, ...] = ()
    """The views through which it reads its inputs. Other nodes may share them."""


class Binding(NamedTuple):
    """The arguments for which a pattern is to be verified."""

    inputs: tuple[Atom, ...]
    forms: Sequence[Form]
    keywords: Keywords = _NONE


class TooLong(ValueError):
    """A pattern has more than `MAX_OPERATORS` operators."""


class _Bounded(Recorder):
    def add(self, node: Node) -> Sequence[Atom]:
        if len(self.nodes) >= MAX_OPERATORS:
            raise TooLong(f"it has more than {MAX_OPERATORS:,} operators")
        return super().add(node)


def type_of(atom: Atom) -> Type:
    return atom.aval.shape, atom.aval.dtype, atom.aval.weak_type


def _types(atoms: Iterable[Atom]) -> str:
    return ", ".join(core.describe(atom.aval) for atom in atoms)


class Pattern:
    """One way to write a computation, for arrays of any types, and the call that is to replace it."""

    in_any_layout = False
    """Whether the graph's result may be a transposition of the pattern's."""

    def __init__(
        self,
        op: Operator | None,
        written: Callable[..., Any],
        triggers: Collection[str],
        example: Sequence[tuple[int, ...]] = (),
        *,
        call: Callable[..., Any] | None = None,
        when: Callable[..., Any] | None = None,
    ) -> None:
        """`call` replaces `written`. By default it is the composite `op`, on the same arguments.

        Args:
            triggers: Names of primitives. The pattern is traced and sought only in a graph that has one.
            example: Shapes for which `written` can be traced in float32.
            when: Given the types of the arguments, says whether a match is wanted.
        """
        self.op, self.written, self.triggers = op, written, triggers
        self.call: Any = call or op
        self._when = when
        self._example_types: Sequence[Type] = [(shape, np.dtype("float32"), False) for shape in example]
        self._example_keywords = _NONE
        self._traces: LRU[Graph | Exception] = LRU(256)
        self._by_mesh: LRU[Example] = LRU(16)

    def trace(self, types: Sequence[Type], keywords: Keywords = _NONE) -> Graph | Exception:
        """The pattern's graph for these types, or the error with which it refuses them."""

        def traced() -> Graph | Exception:
            avals = [core.ShapedArray(shape, dtype, weak_type=weak) for shape, dtype, weak in types]
            run = lambda *arrays: [self.written(*arrays, **keywords)]
            try:
                with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                    return remove_dead_code(record(run, avals, [""] * len(avals), "pattern", _Bounded))
            except (NameError, AttributeError, ImportError):
                raise
            except Exception as error:  # libraries refuse a shape with errors of their own
                return error

        # A user's formula or kernel cannot change a trace, so JAX's settings are all the rest of the key.
        return self._traces.get_or_make((*types, *keywords.items(), core.tracing_context()), traced)

    @property
    def example(self) -> Example:
        """There is one for each mesh in force, since under a mesh `jax.numpy` adds operators that reshard."""

        def make() -> Example:
            if isinstance(traced := self.trace(self._example_types, self._example_keywords), Exception):
                raise traced
            return Example(traced)

        return self._by_mesh.get_or_make(jax.sharding.get_abstract_mesh(), make)

    def matches(self, example: Example, result: Var, constants: Evaluator) -> Iterator[Match | str]:
        """The matches that end in `result`, and for each binding that is no match, the reason."""
        proposals = itertools.islice(example.proposals(result, constants), _MAX_PROPOSALS)
        for binding in self._bind(example.graph.inputs, proposals, result, constants):
            yield self._verify(binding, result, constants)

    def _bind(
        self, arguments: Sequence[Var], proposals: Iterator[Proposal], result: Var, constants: Evaluator
    ) -> Iterator[Binding]:
        """The proposals take turns, so that each gets its likeliest binding tried early."""
        ways = [_candidates([proposal.found[var] for var in arguments]) for proposal in proposals]
        in_turn = (inputs for each in itertools.zip_longest(*ways) for inputs in each if inputs)
        for inputs in dict.fromkeys(itertools.islice(in_turn, _MAX_BINDINGS)):
            if result not in inputs:
                arrays = (atom for atom in inputs if core.is_array_type(atom.aval))
                # One value may be several arguments, and one number may be written out at each of its uses.
                forms = [number_form(x, constants) or Form(inputs.index(x), axes_from_end(x)) for x in arrays]
                yield Binding(inputs, forms)

    def _keywords(self, binding: Binding, actual: Reader, result: Var) -> Keywords | None:
        """All keyword arguments for the trace, or None if the graph shows that it cannot match."""
        return binding.keywords

    def _verify(self, binding: Binding, result: Var, constants: Evaluator) -> Match | str:
        inputs, root = binding.inputs, result.producer
        assert root is not None
        if not all(core.is_array_type(atom.aval) for atom in inputs):
            return "it works on a mutable array"
        actual = Reader(dict(zip(inputs, binding.forms)), constants, self.in_any_layout)
        if (keywords := self._keywords(binding, actual, result)) is None:
            return "it does not work along axes of its first array"
        if isinstance(traced := self.trace([*map(type_of, inputs)], keywords), Exception):
            return f"for {_types(inputs)} the pattern raises {error_summary(traced)}"
        expected = Reader(dict(zip(traced.inputs, binding.forms)), constants, self.in_any_layout)
        form, wanted = actual.form(result), expected.form(traced.outputs[0])
        layout = lambda form, atom: {*form.axes, None} if self.in_any_layout else (form.axes, atom.aval.shape)
        if not (form and wanted and form.expression == wanted.expression) or layout(form, result) != layout(
            wanted, traced.outputs[0]
        ):
            return self.difference(traced, expected, result, actual, constants)
        if self._when is not None and not self._when(*(atom.aval for atom in inputs)):
            return f"{UNWANTED} for {_types(inputs)}"

        def build(*arrays: Any) -> Any:
            out = self.call(*arrays, **keywords)
            return out if wanted.axes == form.axes else arranged(out, wanted.axes, form.axes)

        inner = frozenset(actual.nodes) - {root}
        return Match(root, inner, inputs, build, result_index(result), keywords, form.axes, (*actual.views,))

    def difference(
        self, traced: Graph, expected: Reader, result: Var, actual: Reader, constants: Evaluator
    ) -> str:
        """How the graph differs from the pattern's trace. Only users' patterns work that out in detail."""
        return "it computes something else"


def _candidates(operands: Sequence[Atom]) -> Iterator[tuple[Atom, ...]]:
    """Each choice of one source for each operand, likeliest first: by the sum of the sources' ranks."""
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
    """A value and its sources, with the one from before `jax.numpy` added leading axes of size 1 first.

    A value from before a cast stays behind, since the replacement might then compute in the narrower type.
    """
    start = 0
    for after, before in itertools.pairwise(chain):
        added = after.aval.ndim - before.aval.ndim
        if added <= 0 or after.aval.shape != (1,) * added + before.aval.shape:
            break
        start += 1
    return [chain[start], *chain[:start], *chain[start + 1 :]]
