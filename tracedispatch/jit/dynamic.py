"""Graphs with sizes erased: recorded once with symbols, and specialised without running Python again."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from tracedispatch._jax import core, jaxprs, nnx, sizes
from tracedispatch._jax.concretization import is_about_tracing
from tracedispatch._jax.core import Aval
from tracedispatch._jax.selections import Count, Selector, is_refused_selection
from tracedispatch._jax.sizes import Sizes
from tracedispatch._jax.source import (
    calling_line,
    error_summary,
    is_raised_by_user,
    users_instruction,
    with_whole_tracebacks,
)
from tracedispatch._jax.symbols import SizeGuard, SizeScope
from tracedispatch._util.lru import LRU
from tracedispatch.capture.attempt import fillings, first_line, lost_effects, undo
from tracedispatch.capture.options import Options
from tracedispatch.capture.plan import Seen
from tracedispatch.capture.state.call import Call
from tracedispatch.capture.state.containers import Copies
from tracedispatch.capture.state.expressions import UNKNOWN, Expression, Part, value_of
from tracedispatch.capture.state.history import Retry
from tracedispatch.capture.state.observation import Observation
from tracedispatch.capture.state.reach import Met
from tracedispatch.capture.state.replacing import holds
from tracedispatch.capture.state.trust import Hazard, is_mutable
from tracedispatch.capture.state.values import is_traced
from tracedispatch.dispatch.table import compilation_key
from tracedispatch.dispatch.with_values import call_with_values
from tracedispatch.graph.bodies import everywhere
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.nodes import Var
from tracedispatch.graph.recorder import Recorded, Recorder
from tracedispatch.graph.recording import record_call
from tracedispatch.graph.rewriter import Rewriter
from tracedispatch.jit.shape_specs import NotSymbolic, ShapeSpecs, erased, shape_specs, solve
from tracedispatch.jit.size_arithmetic import SizeArithmetic, SizeNumber
from tracedispatch.jit.sized_calls import SizedCalls, is_refused_length
from tracedispatch.rewrite.inlining import expand_hi_primitives
from tracedispatch.rewrite.rewriting import Rewriting, recording_for
from tracedispatch.rewrite.slices import slices_for_gathers

MAX_VARIANTS = 8
"""How many graphs a function may have for one way to erase its sizes, each under other guards."""


def _is_users_own(error: Exception) -> bool:
    """Python and NumPy refuse a symbol with a TypeError, a ValueError or an AttributeError."""
    if isinstance(error, (ArithmeticError, LookupError, NameError, OSError)):
        return users_instruction(error) is not None
    return is_raised_by_user(error) and not isinstance(error, TypeError)


class _Refusal(NotSymbolic):
    """A symbolic recording failed, and would fail again for any sizes that satisfy its guards."""

    def __init__(self, reason: str, guards: Sequence[SizeGuard] = ()) -> None:
        super().__init__(reason)
        self.guards = guards
        self.is_provisional = False
        """Whether it holds only until the function is known to be one that `jax.jit` accepts."""


def _takes_same_course(guards: Iterable[SizeGuard], solved: Sizes) -> bool:
    decisions = (each for each in guards if each.relation == ">=" and each.variables <= solved.keys())
    return all(guard.holds(solved) for guard in decisions)


class _Stop(BaseException):
    """Ends a recording before a line that needs true sizes. The function's `except` must not catch it."""


class _SizeRecorder(Recorder):
    def __init__(self, sizes: SizeScope, parent: Any) -> None:
        super().__init__(parent)
        self._sizes = sizes

    def record(self, op: Any, args: Sequence[Any], params: Any) -> Any:
        return super().record(op, args, self._sizes.without_tickets(params))


class _Workarounds(NamedTuple):
    """Workarounds for code that rejects symbolic sizes. Each has a cost, so they are tried in turn."""

    settles_extremes: bool = False
    copies: bool = False
    """Whether the function is run as a copy whose `len` and selections take symbols."""

    def after(self, error: BaseException, scope: SizeScope, may_select: bool) -> _Workarounds | None:
        """The workarounds to try after `error`, or None if none would help."""
        if not self.copies and (is_refused_length(error) or (may_select and is_refused_selection(error))):
            return self._replace(copies=True)
        if scope.left_extremes and not is_about_tracing(error):
            return self._replace(settles_extremes=True)
        return None


class SymbolicGraph:
    """A function's graph for all sizes that satisfy its `guards`."""

    def __init__(
        self,
        call: Call,
        specs: ShapeSpecs,
        donated: Sequence[int] = (),
        options: Options | None = None,
        may_select: bool = False,
        is_accepted: bool = False,
    ) -> None:
        """Given `td.jit`'s options, the function's side effects are judged as in any other recording.

        If it `may_select` by a mask, the graph's last outputs are the values of its `counts`. Unless it
        `is_accepted` by `jax.jit`, it is stopped short of any effect that lasts, since it may run again.
        """
        self.seen: Seen | None = None
        self.notes: list[str] = []
        self.written: set[str] = set()
        self._may_select, self._is_accepted = may_select, is_accepted
        self._means = _Workarounds()
        if reason := with_whole_tracebacks(
            lambda: self._record_by_any_means(call, specs, donated, options, may_select)
        ):
            raise _Refusal(str(reason), self._scope.guards) from reason.__cause__
        self.guards = self._scope.guards

    def _record_by_any_means(
        self, call: Call, specs: ShapeSpecs, donated: Sequence[int], options: Options | None, may_select: bool
    ) -> NotSymbolic | None:
        while True:
            self._scope, self.counts = SizeScope(settles_extremes=self._means.settles_extremes), list[Count]()
            try:
                self._record(call, specs, donated, options, may_select)
                return None
            except NotSymbolic as reason:
                cause = reason.__cause__
                if cause is None or (means := self._means.after(cause, self._scope, may_select)) is None:
                    return reason
                self._means = means

    def _record(
        self, call: Call, specs: ShapeSpecs, donated: Sequence[int], options: Options | None, lowers: bool
    ) -> None:
        scope, avals = self._scope, erased(call, specs, self._scope)
        invoke = self._invoke if options is None else functools.partial(self._observed, call, options)
        try:
            scope.hints = solve([place.name for place in call.places()], avals, call.avals())
        except NotSymbolic:  # `td.trace` takes an example that is no case of its shapes
            scope.hints = {name: 1 for aval in avals for size in aval.shape for name in sizes.variables(size)}
        try:
            counted = lambda: [count.value for count in self.counts]
            self.graph, self.changes = record_call(
                call, donated, avals, invoke, counted, functools.partial(_SizeRecorder, scope)
            )
            if scope.tickets and scope.has_kept_a_ticket(
                jaxprs.calls_within({"jaxpr": self.graph.to_jaxpr()})
            ):
                raise NotSymbolic("a convolution in a compiled function or a loop has a size in its padding")
            if lowers and (scope.hints or self.counts):  # now, since that code may compare sizes too
                self.graph = everywhere(self.graph, expand_hi_primitives)
        except NotSymbolic:
            raise
        except Exception as error:
            if self._is_certain(error):
                raise
            raise NotSymbolic(f"symbolic sizes raised {error_summary(error)}") from error
        finally:
            scope.hints = None
        if self.graph._closes_over_tracers:
            raise NotSymbolic("it closes over a traced value")
        if any(map(sizes.is_symbolic, self.changes.static_values())) or self._returns_numbers:
            raise NotSymbolic("it returns or stores a size")

    def _invoke(self, fn: Any, roots: Any, args: Any, kwargs: Any) -> Any:
        self._scope.arithmetic = SizeArithmetic(self._scope)
        if self._means.copies:
            fn = SizedCalls(Selector(self._scope, self.counts) if self._may_select else None).called(fn)
        result = call_with_values(fn, roots, args, kwargs)
        self._returns_numbers = SizeNumber in map(type, jax.tree.leaves(result, nnx.is_object))
        return result

    def _is_certain(self, error: Exception) -> bool:
        """A test of a symbol's value or type may have led to a `raise`, and JAX may refuse symbols."""
        is_sure = lambda guard: guard.relation == ">=" and not self.counts
        return _is_users_own(error) and all(map(is_sure, self._scope.guards))

    @functools.cached_property
    def _jaxpr(self) -> Any:
        return self.graph.to_jaxpr()

    def _observed(self, call: Call, options: Options, fn: Any, roots: Any, args: Any, kwargs: Any) -> Any:
        objects, is_once = call.objects(), options.side_effects == "once"
        observation, copies = (
            Observation(call, effects_may_repeat=True),
            Copies(call.originals(), (args, kwargs)),
        )
        is_recorded = lambda value: isinstance(value, Recorded)

        def before_hazard(met: Met) -> None:
            may_repeat = (self._is_accepted or options.strict) and options.side_effects == "auto"
            is_output = (
                met.hazard is Hazard.OUTPUT and not hasattr(met.value, "put") and not call.plain_objects
            )
            if not is_once and (met.hazard.reads or (met.hazard.lasts and not (may_repeat and is_output))):
                raise _Stop(str(met))

        def before_asking_type(value: Any, is_of_bool: bool) -> None:
            if not is_of_bool and (value is UNKNOWN or sizes.is_symbolic(value) or type(value) is SizeNumber):
                raise _Stop(f"it asks for the type of what may be a size ({calling_line()})")

        def before_lookup(key: Expression, frame: Any) -> None:
            """From Python 3.14 on a tuple keeps its hash, so a shape's sizes are not asked for theirs."""
            is_shape = type(key) is Part and key.key == "shape"
            value = getattr(value_of(key.of, frame), "shape", UNKNOWN) if is_shape else value_of(key, frame)  # type: ignore[union-attr]
            if (is_shape and value is UNKNOWN) or (
                type(value) is tuple and any(map(sizes.is_symbolic, value))
            ):
                raise _Stop(f"it uses a shape as a key ({calling_line()})")

        observation.before_lookup = before_lookup
        observation.before_hazard, observation.before_asking_type = before_hazard, before_asking_type
        copies.watch()
        try:
            result = observation.run(lambda: self._invoke(fn, roots, args, kwargs))
        except (Exception, Retry, _Stop) as error:
            if not (isinstance(error, Exception) and self._is_certain(error)):
                undo(observation, is_recorded)
            if type(error) is _Stop:
                raise NotSymbolic(str(error)) from None
            raise
        writes, hazards = observation.writes(), observation.hazards
        is_eager = not is_once and (options.side_effects == "always" or call.plain_objects or self.counts)
        outside = lambda value: (*objects, *(each for each in observation.search.values if each is not value))
        is_symbolic = lambda value: is_recorded(value) or sizes.is_symbolic(value)
        stores = lambda each: holds(each.value, is_symbolic, skipped=outside(each.value))
        edits = copies.writes(first_line(call.fn))
        effects = [each for each in (*writes, *hazards) if is_eager or stores(each)]
        effects += filter(stores, fillings(observation))
        effects += ["its Python could not be watched"] * observation.is_blind  # type: ignore[list-item]
        effects += edits if is_eager else []
        made = (
            x for x in jax.tree.leaves(result, nnx.is_object) if not is_traced(x) and not nnx.is_object(x)
        )
        if any(is_mutable(each) or holds(each, is_recorded, skipped=objects) for each in made):
            effects.append("it returns an object of its own")  # type: ignore[arg-type]
        if effects:
            undo(observation, is_symbolic)
            raise NotSymbolic(str(effects[0]))
        lost = lost_effects(observation, (*writes, *edits), result)
        self.seen = Seen(observation.coverage, bool(observation.search.caches), writes, bool(writes), lost)
        self.written = {write.name for write in writes}
        return result

    @property
    def signature(self) -> str:
        erased = (var for var in self.graph.inputs if any(map(sizes.is_symbolic, var.aval.shape)))
        return ", ".join(f"{var.name}: {core.describe(var.aval)}" for var in erased) or "these sizes"

    def specialise(self, avals: Sequence[Aval], transformed: bool) -> Graph:
        """The graph for arrays of these types. If it is `transformed`, it may be differentiated."""
        calls = jaxprs.calls_within({"jaxpr": self._jaxpr})
        if transformed and any(eqn.primitive.name == "custom_vjp_call" for eqn in calls):
            raise NotSymbolic("the backward rule of a custom_vjp holds on to the symbolic sizes")
        solved = self.solve(avals)
        try:
            graph = from_jaxpr(sizes.specialise(self._jaxpr, solved))
        except (TypeError, ValueError, KeyError) as error:  # a shape rule, or a symbol in an opaque param
            raise NotSymbolic(f"putting in the sizes raised {error_summary(error)}") from error
        graph = slices_for_gathers(graph)
        named = [Var(var.aval, name=old.name) for var, old in zip(graph.inputs, self.graph.inputs)]
        rewriter = Rewriter(dict(zip(graph.inputs, named)))
        return rewriter.run(Graph(named, graph.nodes, graph.outputs, self.graph.name))

    def solve(self, avals: Sequence[Aval]) -> dict[str, int]:
        """The symbols' values for arrays of these types, if the graph holds for them."""
        inputs = self.graph.inputs
        solved = solve([var.name for var in inputs], [var.aval for var in inputs], avals)
        self.check(solved)
        return solved

    def check(self, solved: Sizes) -> None:
        """Raise if a guard on these symbols fails."""
        for guard in self.guards:
            if guard.variables <= solved.keys() and not guard.holds(solved):
                raise NotSymbolic(f"it {guard}")


def record_symbolic(call: Call, dynamic: Any) -> SymbolicGraph:
    """The most general graph that the function has. If it has none, the last attempt's error is raised."""
    *bolder, last = shape_specs(call, dynamic)
    for specs in bolder:
        with contextlib.suppress(NotSymbolic):
            return SymbolicGraph(call, specs)
    try:
        return SymbolicGraph(call, last)
    except NotSymbolic as reason:
        error = reason.__cause__ or NotSymbolic(str(reason))
    raise error


class SymbolicGraphs:
    """The symbolic graphs of one function, and the reasons why some calls have none."""

    def __init__(self, limit: int, guard: Callable[[Call, Seen], bool], *, may_select: bool = False) -> None:
        """`guard` adds guards for the state that a recording read, and says whether they cover it."""
        self._guard = guard
        self._may_select = may_select
        self.is_accepted: bool | None = None
        """Whether `jax.jit` would accept the function. None until it has been recorded."""
        self._known: LRU[list[SymbolicGraph | _Refusal]] = LRU(limit)

    @property
    def graphs(self) -> list[Graph]:
        every = (each for variants in self._known.values() for each in variants)
        return [each.graph for each in every if isinstance(each, SymbolicGraph)]

    def move(self, old: Hashable, new: Hashable, written: set[str]) -> None:
        """File the graphs under the guards' new key. Only those that wrote all of `written` are moved."""
        for key, variants in self._known.items():
            if key[0] == old != new:
                moved = [each for each in variants if written <= getattr(each, "written", set())]
                variants[:] = [each for each in variants if each not in moved]
                self._known.get_or_make((new, *key[1:]), list).extend(moved)

    def find(
        self,
        call: Call,
        specs: ShapeSpecs,
        donated: Sequence[int],
        rewriting: Rewriting | None,
        options: Options,
    ) -> SymbolicGraph:
        """The graph whose guards this call's sizes satisfy. It is recorded if there is none yet."""
        avals = erased(call, specs, SizeScope(), "pad" if options.pad and not options.dynamic else "dynamic")
        solved = solve([place.name for place in call.places()], avals, call.avals())
        types = tuple((str(aval.shape), aval.update(shape=(1,) * aval.ndim)) for aval in avals)
        variants = self._known.get_or_make((call.guards.key, call.spec, types, compilation_key()), list)
        if self.is_accepted:
            variants[:] = [each for each in variants if not getattr(each, "is_provisional", False)]
        found = next((each for each in variants if _takes_same_course(each.guards, solved)), None)
        if found is None:
            if len(variants) >= MAX_VARIANTS:
                guard = next(each for each in variants[-1].guards if not _takes_same_course([each], solved))
                raise NotSymbolic(f"it has {MAX_VARIANTS} graphs for other sizes, and the last one {guard}")
            try:
                with recording_for(rewriting):
                    found = SymbolicGraph(
                        call, specs, donated, options, self._may_select, bool(self.is_accepted)
                    )
            except _Refusal as refusal:
                found = _Refusal(str(refusal), refusal.guards)  # without the frames
                found.is_provisional = not self.is_accepted and Hazard.OUTPUT.value in str(refusal)
            variants.append(found)
            if isinstance(found, SymbolicGraph) and (seen := found.seen) is not None:
                found.seen, found.notes = None, seen.notes
                if not self._guard(call, seen):
                    variants.remove(found)
                    raise NotSymbolic("it comes to state that was not guarded")
        if isinstance(found, _Refusal):
            raise NotSymbolic(str(found))
        return found

    def graph_for(
        self, call: Call, donated: Sequence[int], rewriting: Rewriting | None, options: Options
    ) -> tuple[Graph, SymbolicGraph]:
        """A graph for exactly this call, and the symbolic one that it came from."""
        reason = "it opens a file"  # then a recording with symbols would only be stopped there
        is_doubtful = call.guards.forecast.opens_files and self.is_accepted is None
        is_doubtful &= options.side_effects != "once" and not options.strict
        for specs in shape_specs(call, options.dynamic) * (not is_doubtful):
            try:
                symbolic = self.find(call, specs, donated, rewriting, options)
                return symbolic.specialise(call.avals(), not core.is_evaluating()), symbolic
            except NotSymbolic as error:
                reason = str(error)
        raise NotSymbolic(reason)
