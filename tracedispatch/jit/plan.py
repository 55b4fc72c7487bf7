"""A plan: all that is worked out for the calls that share an argument spec.

It is one graph if the function reads no value. It is a tree of steps if the function only decides by values.
A branch of that tree, or the whole plan, runs the function on every call if a value leaves for Python.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax

from tracedispatch._jax import core
from tracedispatch.autodiff.deferred import DeferringRecorder
from tracedispatch.compile.kernels import Placement, placed
from tracedispatch.compile.lock import compile_lock
from tracedispatch.compile.options import FallbackError
from tracedispatch.control_flow.planning import Diverged, PlanRecorder
from tracedispatch.control_flow.segments import Segment, SegmentCache, Target
from tracedispatch.control_flow.steps import Branch, Finish, Guard, Replay, RunsPython, Slots, Step
from tracedispatch.dispatch.scope import Scope
from tracedispatch.dispatch.with_values import call_with_values
from tracedispatch.graph.graph import Graph
from tracedispatch.jit.causes import Facts, updated_names
from tracedispatch.jit.interrupts import interrupts_deferred
from tracedispatch.jit.options import Options
from tracedispatch.jit.uncached import UncachedRunner, as_recorded, run_eagerly
from tracedispatch.rewrite.inlining import inline_calls
from tracedispatch.rewrite.rewriting import recording_for
from tracedispatch.state.call import Call, lock
from tracedispatch.state.changes import Changes

MAX_STEPS = 4096

_CHANGED = "it was recorded anew, since the function took another course on the same values"


_AS_USUAL = contextlib.nullcontext()


def _while_donating(call: Call, segment: Segment | None) -> contextlib.AbstractContextManager[Any]:
    return interrupts_deferred() if call.roots and segment and segment.placement.donated else _AS_USUAL


class SingleGraphPlan(NamedTuple):
    """The one graph of a function that reads no value."""

    segment: Segment
    changes: Changes
    kept: list[int] | None
    """The leaves that are its inputs, unless all are."""

    def inputs(self, leaves: Sequence[Any]) -> Sequence[Any]:
        return leaves if self.kept is None else [leaves[index] for index in self.kept]

    def run(self, call: Call) -> Any:
        with _while_donating(call, self.segment):
            return call.deliver(self.changes, self.segment.run(self.inputs(call.leaves)))


class _Last(NamedTuple):
    """A recorded call's last step, which has yet to run."""

    step: Step
    slots: Slots

    def run(self, call: Call) -> Any:
        work, finish = self.step.work, self.step.end
        assert isinstance(finish, Finish)
        with _while_donating(call, work.own if work else None):
            if work is not None:
                work.run(self.slots)
            return call.deliver(finish.changes, finish.outputs(self.slots))


class _Unrecorded(NamedTuple):
    """A call that cannot be recorded. Nothing of it has had an effect, so it is made eagerly instead."""

    reason: str


class Plan:
    def __init__(
        self, call: Call, options: Options, target: Target, segments: SegmentCache, facts: Facts, cause: str
    ) -> None:
        self.options = options
        self.target = target
        self.facts = facts
        self.cause = cause
        """What set its first call apart from those of earlier plans."""
        self.notes: list[str] = []
        self.updates: dict[str, None] = {}
        """The names of the variables and attributes that some call has changed."""
        self.calls = 0
        self.python_runs = 0
        self.whole: SingleGraphPlan | None = None
        self.top = Guard(-1, bool, options.bailout_depth)
        """The tree hangs from the one branch of this guard, which tests nothing."""
        self.python = UncachedRunner(segments, target, options)
        self.needs_values: str | None = None
        """What the function read when it was called without values, as under `jax.vmap`."""
        self._segments = segments
        self._shardings = options.input_shardings(call)
        self._steps = 0

    @property
    def root(self) -> Branch | None:
        return self.top.branches.get(None)

    @property
    def is_empty(self) -> bool:
        return self.whole is None and self.root is None and self.needs_values is None

    def run(self, call: Call) -> Any:
        self.calls += 1
        if self.whole is not None:
            return self.whole.run(call)
        options, root = self.options, self.root
        if not _has_values(call):
            whole = self.record_without_values(call)
            return whole.run(call) if whole else self._eagerly(call, call.leaves)
        if type(root) is RunsPython and not root.eagerly and options.changes_nothing and core.is_evaluating():
            self.python_runs += 1
            return self.python.run(call)
        while True:
            with contextlib.suppress(_Restart):
                return self._replay(call)

    def _replay(self, call: Call) -> Any:
        replay = Replay(self.top, placed(call.leaves, self._shardings if self.root else None))
        while (branch := replay.advance()) is None:
            if replay.journal and (spent := self.exhausted(replay.guard)):
                if self.options.strict:
                    raise FallbackError._of(self.target.name, f"run the function, because {spent}")
                replay.guard.failures += 1
                break
            with compile_lock():
                if replay.branch is not None:  # another thread has recorded it
                    continue
                replay.guard.failures += 1
                recorded = self.whole or self._record(call, replay, keep=True)
            return self._complete(call, replay, recorded)
        if type(branch) is Step:
            return _Last(branch, replay.slots).run(call)
        if not replay.had_effects:
            if isinstance(branch, RunsPython) and branch.eagerly:
                return self._eagerly(call, call.leaves)
            if not core.is_evaluating():  # a transformation or a mode gets the operators one by one anyway
                return self._eagerly(call, as_recorded(call))
        return self._complete(call, replay, self._record(call, replay, keep=False))

    def exhausted(self, guard: Guard) -> str | None:
        """Why no branch can be added to `guard`."""
        if guard.next_depth > 0 and self._steps < MAX_STEPS:
            return None
        limit = "the bailout depth is spent" if guard.next_depth <= 0 else "the plan is full"
        return f"a guard failed ({guard.line or 'unknown line'}) and {limit}"

    def _eagerly(self, call: Call, leaves: Sequence[Any]) -> Any:
        self.python_runs += 1
        return run_eagerly(call, self.options, leaves)

    def _complete(self, call: Call, replay: Replay, recorded: SingleGraphPlan | _Last | _Unrecorded) -> Any:
        if not isinstance(recorded, _Unrecorded):
            return recorded.run(call)
        result = self._eagerly(call, call.leaves)  # if the error was the function's own, it comes again
        with lock:
            if replay.branch is None and not (replay.journal and self.exhausted(replay.guard)):
                replay.guard.branches[replay.outcome] = RunsPython(recorded.reason, eagerly=True)
        return result

    def record_without_values(self, call: Call) -> SingleGraphPlan | None:
        """The plan's one graph, or None if the function reads values."""
        with compile_lock():
            if self.whole is not None or not self.is_empty:
                return self.whole
            recorded = self._record(call, Replay(self.top, ()), keep=True, has_values=False)
            if isinstance(recorded, _Unrecorded):
                self.needs_values = recorded.reason
            return recorded if isinstance(recorded, SingleGraphPlan) else None

    def _record(
        self, call: Call, replay: Replay, *, keep: bool, has_values: bool = True
    ) -> SingleGraphPlan | _Last | _Unrecorded:
        """Run the function from its start. With `keep`, what follows the replayed steps joins the tree."""
        options, self.python_runs = self.options, self.python_runs + 1
        room = MAX_STEPS - self._steps if keep else 0
        recorder = PlanRecorder(self._segments, self.target, replay, room, has_values)
        donated = options.donated_leaves(call)
        names = [place.name for place in call.places()]
        inputs = recorder.inputs(call.leaves, call.avals(), names, self._shardings)
        caches = core.private_tracing_caches() if call.roots else contextlib.nullcontext()
        try:
            with recording_for(self.target.rewriting), caches, recorder.active():
                try:
                    outputs, changes = call.run(call_with_values, inputs, donated)
                except Exception as error:
                    if reason := recorder.excuse(error):
                        return _Unrecorded(reason)
                    recorder.run_waiting_effects()
                    raise
                if recorder.reason and not recorder.runs_python:  # the function caught the refusal
                    recorder.check_strict()
                    return _Unrecorded(recorder.reason)
                graph = recorder.whole_graph(outputs) if recorder.read_nothing else None
                if graph is None:
                    work, sources, slots = recorder.last_step(outputs, donated if keep else ())
        except Diverged:
            self._diverged(replay)
        keep = keep and not recorder._closes_over_tracers
        if graph is not None:
            return self.adopt(call, graph, changes, keep=keep)
        if keep:
            self.updates.update(dict.fromkeys(updated_names(call, changes)))
        if recorder.runs_python and core.is_evaluating():
            self.python.last_segments = recorder.segments_run
        step = Step(work, Finish(changes, sources, options.output_shardings(call, changes, len(sources))))
        if keep:
            self._grow(replay, recorder, step)
        return _Last(step, slots)

    def _diverged(self, replay: Replay) -> NoReturn:
        with lock:
            self.top.branches.clear()
            self._steps = 0
            if _CHANGED in self.notes:
                reason = "it does not do the same each time on the same values"
                if self.options.strict:
                    raise FallbackError._of(
                        self.target.name, f"run on every call, because {reason}"
                    ) from None
                self.top.branches[None] = RunsPython(reason)
            else:
                self.notes.append(_CHANGED)
        if not replay.had_effects:
            raise _Restart from None
        raise RuntimeError(
            f"{self.target.name} took another course than when it was recorded, on the same values, after "
            "its callbacks had run. Pass what it depends on as an argument. The next call records it anew."
        ) from None

    def adopt(self, call: Call, graph: Graph, changes: Changes, *, keep: bool = True) -> SingleGraphPlan:
        """Make `graph`, from the call's leaves to its outputs, the whole plan."""
        options, graph = self.options, inline_calls(graph)
        # A function may name a large model and use little of it, or one whose arrays were donated elsewhere.
        places, used, donated = call.places(), set(graph._used_atoms()), set(options.donated_leaves(call))
        kept = [i for i, var in enumerate(graph.inputs) if var in used or places[i].argument is not None]
        outputs = options.output_shardings(call, changes, len(graph.outputs))
        placement = Placement(
            tuple(position for position, index in enumerate(kept) if index in donated),
            None if self._shardings is None else tuple(self._shardings[i] for i in kept),
            None if outputs is None else tuple(outputs),
        )
        graph = Graph([graph.inputs[i] for i in kept], graph.nodes, graph.outputs, graph.name)
        whole = SingleGraphPlan(
            Segment(graph, self.target, placement), changes, None if len(kept) == len(places) else kept
        )
        self.updates.update(dict.fromkeys(updated_names(call, changes)))
        if keep:
            self.whole = whole
        return whole

    def _grow(self, replay: Replay, recorder: PlanRecorder, last: Step) -> None:
        branch: Branch = RunsPython(recorder.reason or "") if recorder.runs_python else last
        # If the very first call needs Python, replaying the steps before that point would gain nothing.
        if replay.journal or not recorder.runs_python:
            for step, outcome in reversed(recorder.steps):
                step.end.branches[outcome] = branch  # type: ignore[union-attr]
                branch = step
            self._steps += len(recorder.steps) + 1
        replay.guard.branches[replay.outcome] = branch


class _Restart(Exception):
    """The tree was dropped, and the call is to begin again."""


def _has_values(call: Call) -> bool:
    """Whether the call's arrays can be read, as they can under `jax.grad` but not `jax.jit` or `jax.vmap`."""
    readable = lambda trace: (
        trace is core.eval_trace
        or core.is_autodiff(trace)
        or (isinstance(trace, Scope) and isinstance(trace.recorder, DeferringRecorder | None))
    )
    if not core.is_evaluating() and not all(map(readable, core.ancestors(core.current_trace()))):
        return False
    return jax.ShapeDtypeStruct not in map(type, call.leaves)
