"""Graphs with sizes erased: recorded once with symbols, and specialised without running Python again."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Any

import jax

from tracedispatch._jax import core, jaxprs, nnx, sizes
from tracedispatch._jax.core import Aval
from tracedispatch._jax.source import error_summary, is_raised_by_user, users_instruction
from tracedispatch._util.lru import LRU
from tracedispatch.dispatch.table import compilation_key
from tracedispatch.dispatch.with_values import call_with_values
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.nodes import Var
from tracedispatch.graph.recorder import Recorded
from tracedispatch.graph.recording import record_call
from tracedispatch.graph.rewriter import Rewriter
from tracedispatch.jit.attempt import fillings, first_line, lost_effects, undo
from tracedispatch.jit.options import Options
from tracedispatch.rewrite.rewriting import Rewriting, recording_for
from tracedispatch.rewrite.slices import slices_for_gathers
from tracedispatch.state.call import Call, parameter_names
from tracedispatch.state.containers import Copies
from tracedispatch.state.effects import Observation
from tracedispatch.state.provenance import Hazard, is_mutable
from tracedispatch.state.replacing import holds
from tracedispatch.state.values import is_traced

ShapeSpecs = tuple[str | None, ...]
"""For each leaf of a call, its shape in JAX's notation for symbolic shapes, or None to keep it."""


class NotSymbolic(TypeError):
    """The symbolic graph does not hold for some sizes, or the function has none."""


def check_dynamic(dynamic: Any) -> None:
    specs = (
        dynamic.values()
        if isinstance(dynamic, dict)
        else dynamic
        if isinstance(dynamic, tuple | list)
        else None
    )
    if not (dynamic is None or isinstance(dynamic, bool | str) or specs is not None) or not all(
        spec is None or isinstance(spec, str) for spec in specs or ()
    ):
        raise TypeError(
            'dynamic must be True, a shape such as "batch, ...", a tuple with a shape or None for each '
            f"argument, or a dict of shapes by argument name, got {dynamic!r}."
        )


def shape_specs(call: Call, dynamic: Any) -> list[ShapeSpecs]:
    """The ways to erase this call's sizes, the most general first. NNX state keeps its shapes."""
    shapes = [aval.shape for aval in call.avals()[: call.plain]]
    if dynamic is True:
        leading = list(dict.fromkeys(shape[0] for shape in shapes if shape))
        names = {size: f"n{number}" for number, size in enumerate(leading)}
        spell = lambda shape: ", ".join(names.get(size, "_") for size in shape)
        # Weights may be among the arguments. If so, only the last array's leading size is a batch.
        batch = next((shape[0] for shape in reversed(shapes) if shape), None)
        only_batch = tuple("n0, ..." if shape[:1] == (batch,) else None for shape in shapes)
        return list(dict.fromkeys([tuple(spell(shape) if shape else None for shape in shapes), only_batch]))
    places = call.places()[: len(shapes)]
    if isinstance(dynamic, str):
        return [tuple(dynamic if shape else None for shape in shapes)]
    positional = parameter_names(call.fn)
    given = dict(dynamic) if isinstance(dynamic, dict) else dict(enumerate(dynamic))
    passed = {*range(len(call.args)), *positional.values(), *(place.argument for place in places)}
    if unknown := [name for name in given if name not in passed and name not in positional]:
        raise ValueError(
            f"dynamic has a shape for the argument {unknown[0]!r}, which {call.name} did not get."
        )
    given |= {positional[key]: spec for key, spec in given.items() if key in positional}
    return [tuple(given.get(place.argument, given.get(place.owner)) for place in places)]


def erased(call: Call, specs: ShapeSpecs) -> list[Aval]:
    """The types of the call's leaves, with symbols."""
    scope, avals = jax.export.SymbolicScope(), list(call.avals())
    for index, (spec, place) in enumerate(zip(specs, call.places())):
        if spec is not None:
            try:
                shape = jax.export.symbolic_shape(spec, scope=scope, like=avals[index].shape)
                if len(shape) != avals[index].ndim:
                    raise ValueError("the number of axes differs")
            except (ValueError, IndexError) as error:
                raise ValueError(
                    f"dynamic has the shape {spec!r} for {place.name}, which is "
                    f"{core.describe(avals[index])}: {error}"
                ) from None
            avals[index] = avals[index].update(shape=shape)
    return avals


def _is_users_own(error: Exception) -> bool:
    """Python and NumPy refuse a symbol with a TypeError, a ValueError or an AttributeError."""
    if isinstance(error, (ArithmeticError, LookupError, NameError, OSError)):
        return users_instruction(error) is not None
    return is_raised_by_user(error) and not isinstance(error, TypeError)


class SymbolicGraph:
    """A function's graph for all sizes."""

    def __init__(
        self, call: Call, avals: Sequence[Aval], donated: Sequence[int] = (), options: Options | None = None
    ) -> None:
        """Given `td.jit`'s options, the function's side effects are judged as in any other recording."""
        self._effects: tuple[Sequence[Any], Sequence[Any]] = (), ()
        invoke = call_with_values if options is None else functools.partial(self._observed, call, options)
        for source in call.guards.hazards if options and options.side_effects != "once" else ():
            keeps = hasattr(type(call.values[source.index]), "put")
            if keeps or source.hazard is Hazard.WAITS or (options and options.side_effects == "always"):
                raise NotSymbolic(f"what it does with {source.name} could not be undone ({source.line})")
        if sys.getprofile() is not None:
            raise NotSymbolic("symbolic sizes need sys.setprofile, which a profiler is using")
        with sizes.watching_comparisons(avals) as self._unequal:
            try:
                self.graph, self.changes = record_call(call, donated, avals, invoke)
            except NotSymbolic:
                raise
            except Exception as error:
                # A test of a symbol's value or type may have led to a `raise`, and JAX may refuse symbols.
                if _is_users_own(error) and not self._unequal:
                    raise
                raise NotSymbolic(f"symbolic sizes raised {error_summary(error)}") from error
        if self.graph._closes_over_tracers:
            raise NotSymbolic("it closes over a traced value")
        if any(map(sizes.is_symbolic, self.changes.static_values())):
            raise NotSymbolic("it returns or stores a size")
        self._jaxpr = self.graph.to_jaxpr()

    def _observed(self, call: Call, options: Options, fn: Any, roots: Any, args: Any, kwargs: Any) -> Any:
        objects, is_once = call.objects(), options.side_effects == "once"
        observation = Observation(call.guards, call.values_now(), set(map(id, objects)))
        copies = Copies(call.originals(), (args, kwargs))
        copies.watch()
        try:
            with observation.active():
                result = call_with_values(fn, roots, args, kwargs)
        except Exception as error:
            if not _is_users_own(error) or self._unequal:
                undo(observation, call.name, warn=not is_once)
            raise
        writes, hazards = observation.writes(), observation.hazards()
        is_eager = not is_once and (options.side_effects == "always" or call.plain_objects)
        is_recorded = lambda value: isinstance(value, Recorded)
        outside = lambda value: (*objects, *(each for each in observation.values if each is not value))
        stores = lambda each: holds(each.value, is_recorded, skipped=outside(each.value))
        edits = copies.writes(first_line(call.fn))
        effects = [each for each in (*writes, *hazards) if is_eager or stores(each)]
        effects += filter(stores, fillings(observation))
        effects += [met for met in hazards if met.hazard is Hazard.UNREADABLE and not is_once]
        effects += edits if is_eager else []
        made = (
            x for x in jax.tree.leaves(result, nnx.is_object) if not is_traced(x) and not nnx.is_object(x)
        )
        if any(is_mutable(each) or holds(each, is_recorded, skipped=objects) for each in made):
            effects.append("it returns an object of its own")  # type: ignore[arg-type]
        if effects:
            undo(observation, call.name, warn=not is_once)
            raise NotSymbolic(str(effects[0]))
        if call.history is not None and not call.history.note_run(observation.reached(by_stores=True)):
            undo(observation, call.name, warn=not is_once)
            raise NotSymbolic("it reads state that was not guarded")
        self._effects = writes, lost_effects(observation, (*writes, *edits), hazards, result)
        return result

    def take_effects(self) -> tuple[Sequence[Any], Sequence[Any]]:
        """What the recording wrote, and the effects to warn of. They are given once."""
        effects, self._effects = self._effects, ((), ())
        return effects

    @property
    def signature(self) -> str:
        erased = (var for var in self.graph.inputs if any(map(sizes.is_symbolic, var.aval.shape)))
        return ", ".join(f"{var.name}: {core.describe(var.aval)}" for var in erased) or "these sizes"

    def specialise(self, avals: Sequence[Aval], transformed: bool) -> Graph:
        """The graph for arrays of these types. If it is `transformed`, it may be differentiated."""
        calls = jaxprs.calls_within({"jaxpr": self._jaxpr})
        if transformed and any(eqn.primitive.name == "custom_vjp_call" for eqn in calls):
            raise NotSymbolic("the backward rule of a custom_vjp holds on to the symbolic sizes")
        solved = self._solve(avals)
        for left, right, deed, line in self._unequal:
            if (
                isinstance(other := sizes.evaluate(right, solved), Real)
                and sizes.evaluate(left, solved) == other
            ):
                raise NotSymbolic(f"it {deed.format(left, right)} ({line})")
        try:
            graph = from_jaxpr(sizes.specialise(self._jaxpr, solved))
        except (TypeError, ValueError, KeyError) as error:  # a shape rule, or a symbol in an opaque param
            raise NotSymbolic(f"putting in the sizes raised {error_summary(error)}") from error
        graph = slices_for_gathers(graph)
        named = [Var(var.aval, name=old.name) for var, old in zip(graph.inputs, self.graph.inputs)]
        rewriter = Rewriter(dict(zip(graph.inputs, named)))
        return rewriter.run(Graph(named, graph.nodes, graph.outputs, self.graph.name))

    def _solve(self, avals: Sequence[Aval]) -> dict[str, int]:
        """The symbols' values. As in JAX, each must follow from an axis that is linear in it."""
        axes = [
            (var, aval, symbolic, size)
            for var, aval in zip(self.graph.inputs, avals)
            for symbolic, size in zip(var.aval.shape, aval.shape)
        ]
        solved: dict[str, int] = {}
        for _ in {name for axis in axes for name in sizes.variables(axis[2])}:
            for *_, symbolic, size in axes:
                if len(unknown := sizes.variables(symbolic) - solved.keys()) == 1:
                    (name,) = unknown
                    one, two = (sizes.evaluate(symbolic, solved | {name: value}) for value in (1, 2))
                    solved[name] = 1 + (size - one) // (two - one or 1)
        for var, aval, symbolic, size in axes:
            values = [solved.get(name, 0) for name in sizes.variables(symbolic)]
            if min(values, default=1) < 1 or sizes.evaluate(symbolic, solved) != size:
                raise NotSymbolic(
                    f"{var.name} is {core.describe(aval)}, which is no case of {core.describe(var.aval)}"
                    + (", where a symbol is at least 1" if size == 0 else "")
                )
        return solved


def record_symbolic(call: Call, dynamic: Any) -> SymbolicGraph:
    """The most general graph that the function has. If it has none, the last attempt's error is raised."""
    *bolder, last = shape_specs(call, dynamic)
    for specs in bolder:
        with contextlib.suppress(NotSymbolic):
            return SymbolicGraph(call, erased(call, specs))
    try:
        return SymbolicGraph(call, erased(call, last))
    except NotSymbolic as reason:
        error = reason.__cause__ or reason
    raise error


class SymbolicGraphs:
    """The symbolic graphs of one function, and the reasons why some calls have none."""

    def __init__(self, dynamic: Any, limit: int) -> None:
        self._dynamic = dynamic
        self._known: LRU[SymbolicGraph | str] = LRU(limit)

    @property
    def graphs(self) -> list[Graph]:
        return [symbolic.graph for symbolic in self._known.values() if isinstance(symbolic, SymbolicGraph)]

    def move(self, old: Hashable, new: Hashable) -> None:
        """Have the newest graph, which was recorded in the state `old`, serve in the state that it left."""
        key, symbolic = self._known.items()[-1]
        if key[0] == old != new:
            self._known.discard(key)
            self._known.put((new, *key[1:]), symbolic)

    def graph_for(
        self, call: Call, donated: Sequence[int], rewriting: Rewriting | None, options: Options
    ) -> tuple[Graph, SymbolicGraph]:
        """A graph for exactly this call, and the symbolic one that it came from."""
        reason = ""
        for specs in shape_specs(call, self._dynamic):
            avals = erased(call, specs)
            types = tuple((str(aval.shape), aval.update(shape=(1,) * aval.ndim)) for aval in avals)
            if (
                symbolic := self._known.get(key := (call.guards.key, call.spec, types, compilation_key()))
            ) is None:
                try:
                    with recording_for(rewriting):
                        symbolic = SymbolicGraph(call, avals, donated, options)
                except NotSymbolic as error:
                    symbolic = str(error)
                self._known.put(key, symbolic)
            if isinstance(symbolic, str):
                reason = symbolic
                continue
            try:
                return symbolic.specialise(call.avals(), not core.is_evaluating()), symbolic
            except NotSymbolic as error:
                reason = str(error)
        raise NotSymbolic(reason)
