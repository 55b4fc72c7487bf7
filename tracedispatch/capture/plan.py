"""A plan: what `td.jit` has compiled for the calls that share their types, static values and guarded state.

If the function never concretizes an array, the plan is one graph. If it only branches on values, the plan is
a tree of graphs with a guard at each fork. If it converts an array, as `float(x)` does, the plan or that
branch of the tree runs the function's Python on every call.

"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import jax

from tracedispatch._jax import core, nnx
from tracedispatch.autodiff.deferred import DeferringRecorder
from tracedispatch.capture.attempt import Attempt, Done, NeedsCare, Traced, Unrecorded
from tracedispatch.capture.causes import Facts, updated_names
from tracedispatch.capture.control_flow.host_values import HostValue, is_host_value
from tracedispatch.capture.control_flow.lazy import LazyRecorder
from tracedispatch.capture.control_flow.planning import Diverged, Inexact, PlanRecorder
from tracedispatch.capture.control_flow.segments import Compiler, SegmentCache
from tracedispatch.capture.control_flow.steps import (
    Branch,
    Finish,
    Guard,
    HostOp,
    Replay,
    RunsPython,
    Slots,
    Step,
    run_on_host,
)
from tracedispatch.capture.interrupts import interrupts_deferred
from tracedispatch.capture.options import Options
from tracedispatch.capture.regions import Regions
from tracedispatch.capture.state.call import Call
from tracedispatch.capture.state.changes import Changes
from tracedispatch.capture.state.coverage import Coverage
from tracedispatch.capture.state.observation import current_observation, note_skipped
from tracedispatch.capture.state.reach import Met
from tracedispatch.capture.state.writes import Write
from tracedispatch.capture.uncached import UncachedRunner
from tracedispatch.compile.kernels import Placement, placed
from tracedispatch.compile.options import FallbackError
from tracedispatch.compile.program import Program
from tracedispatch.dispatch.scope import Scope
from tracedispatch.graph.graph import Graph
from tracedispatch.rewrite.inlining import inline_calls

MAX_STEPS = 4096
_PATIENCE = 5.0
"""Seconds to wait for another thread's recording of the same plan, which may be waiting for this thread."""

_CHANGED = "it was recorded anew, since the function took another course on the same values"


_AS_USUAL = contextlib.nullcontext()


def _while_donating(call: Call, segment: Program | None) -> contextlib.AbstractContextManager[Any]:
    return interrupts_deferred() if call.roots and segment and segment.placement.donated else _AS_USUAL


class SingleGraphPlan(NamedTuple):
    """The one graph of a function that reads no value."""

    segment: Program
    changes: Changes
    kept: list[int] | None
    """The slots that are its inputs, unless those are all the leaves."""
    host: Sequence[HostOp] = ()

    def inputs(self, leaves: Sequence[Any]) -> Sequence[Any]:
        if self.host and not run_on_host(self.host, leaves := dict(enumerate(leaves))):  # type: ignore[assignment, arg-type]
            raise _HostArithmeticChanged
        return leaves if self.kept is None else [leaves[index] for index in self.kept]

    def run(
        self,
        call: Call,
        leaves: Sequence[Any] | None = None,
        finish: Callable[[Sequence[Any]], Sequence[Any]] | None = None,
    ) -> Any:
        """Under `pad=`, the padded `leaves` replace the call's own, and `finish` cuts the outputs."""
        with _while_donating(call, self.segment):
            try:
                inputs = self.inputs(call.leaves if leaves is None else leaves)
                if self.segment.options.shard and call.roots and call.keeps_updates and core.is_evaluating():
                    inputs = self._with_state_placed(call, inputs)
                outputs = self.segment.run(inputs)
            except OverflowError:
                call.check_integers()
                raise
            return call.deliver(self.changes, outputs if finish is None else finish(outputs))

    def _with_state_placed(self, call: Call, inputs: Sequence[Any]) -> Sequence[Any]:
        """Under `shard=`, a variable stays on the devices even if the function only reads it."""
        moved, sources = self.segment.sharded(inputs)[1], dict(enumerate(call.sources, call.plain))
        for slot, old, new in zip(self.kept or range(len(inputs)), inputs, moved):
            if (
                new is not old
                and nnx.is_variable(source := sources.get(slot))
                and nnx.read_value(source) is old
            ):
                nnx.write_value(source, new)
        return moved


class _HostArithmeticChanged(Exception):
    """Arithmetic on a Python number has failed, or given another type than when it was recorded."""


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


class Seen(NamedTuple):
    """What a recording found out about the function's Python: the lines that ran, and their effects."""

    coverage: Coverage
    has_caches: bool
    writes: Sequence[Write]
    is_traced_once: bool
    """Whether these writes happen only while tracing, as under `jax.jit`."""
    lost: Sequence[Any] = ()
    """The effects to warn of."""
    is_accepted: bool = True
    """Whether `jax.jit` would accept the function."""
    unguardable: Met | None = None
    """The read that cannot be guarded, if that is the only reason to run Python on every call."""

    @property
    def notes(self) -> list[str]:
        return [f"{effect} only when it is recorded" for effect in self.lost[:1]]


class Owner(Protocol):
    """A plan's executor."""

    regions: Regions | None

    def after_recording(self, call: Call, seen: Seen, plan: Plan | None = None) -> bool: ...


Recorded = SingleGraphPlan | _Last | Done | Unrecorded


class Plan:
    def __init__(
        self,
        call: Call,
        options: Options,
        compiler: Compiler,
        segments: SegmentCache,
        facts: Facts,
        cause: str,
        owner: Owner,
    ) -> None:
        self.options = options
        self.compiler = compiler
        self.facts = facts
        self.cause = cause
        """What made this plan necessary, such as a new shape."""
        self.notes: list[str] = []
        self.updates: dict[str, None] = {}
        """The names of the variables and attributes that some call has changed."""
        self.calls = 0
        self.python_runs = 0
        self.whole: SingleGraphPlan | None = None
        self.top = Guard(-1, bool, options.bailout_depth)
        """A guard that tests nothing. Its one branch is the root of the tree."""
        self.python = UncachedRunner(call, segments, compiler, options, owner.regions)
        self.needs_values: str | None = None
        """What the function read when it was called without values, as under `jax.vmap`."""
        self._segments = segments
        self._shardings = options.input_shardings(call)
        self.signature: Hashable = None
        """The `host_signature` of its calls, if that may matter to the function."""
        self.written: set[str] = set()
        """The plain state that the function changed when it was traced."""
        self.reads_values = False
        self._owner = owner
        self._exact = options.side_effects == "always" or bool(call.plain_objects)
        self._has_stored = self._is_careful = False
        self._lock = threading.RLock()
        self._steps = 0

    @property
    def root(self) -> Branch | None:
        return self.top.branches.get(None)

    @property
    def is_empty(self) -> bool:
        return self.whole is None and self.root is None and self.needs_values is None

    def note_call(self, call: Call) -> None:
        self.calls += 1
        if self.whole is not None and current_observation() is not None and call.history is not None:
            note_skipped(call.history.coverage)

    def run(self, call: Call) -> Any:
        self.note_call(call)
        try:
            return self._run(call) if self.whole is None else self.whole.run(call)
        except _HostArithmeticChanged:
            return self._eagerly(call)

    def run_python(self, args: Sequence[Any], kwargs: dict[str, Any], call: Callable[[], Call]) -> Any:
        """Call the function itself. That needs `call()` only if it is run lazily."""
        self.python_runs += 1
        if (
            (outer := current_observation()) is not None
            and type(self.root) is RunsPython
            and not self.reads_values
        ):
            outer.demand = self.root.reason
        if not core.is_evaluating() or getattr(self.root, "eagerly", False):
            return self.python.directly(args, kwargs)
        return self.python.run(args, kwargs, call)

    def _run(self, call: Call) -> Any:
        options = self.options
        if self.is_empty and options.changes_nothing and (reason := self._is_not_to_be_recorded(call)):
            self.top.branches.setdefault(None, RunsPython(reason))
        if type(self.root) is RunsPython and options.changes_nothing:
            return self.run_python(*call.originals(), lambda: call)
        if not _has_values(call):
            # If a recording were to fail, it could not be undone. The enclosing one sees the function anyway.
            is_inlined = (
                self.is_empty and options.changes_nothing and not options.rewrites and _is_in_a_call()
            )
            if is_inlined and call.guards.forecast.lasting:
                return self._eagerly(call)
            recorded = self._without_values(
                call, is_called=jax.ShapeDtypeStruct not in map(type, call.leaves)
            )
            if isinstance(recorded, Unrecorded) and recorded.error is not None:
                raise recorded.error
            return (
                self._eagerly(call)
                if recorded is None or isinstance(recorded, Unrecorded)
                else recorded.run(call)
            )
        while True:
            with contextlib.suppress(_Restart):
                return self._replay(call)

    def _is_not_to_be_recorded(self, call: Call) -> str | None:
        """Why the function must not be recorded: a recording may restart, and so repeat its effects."""
        is_region = call.history is not None and call.history.of_locals
        is_always = self.options.side_effects == "always" and not (is_region or self.options.strict)
        return call.guards.forecast.lasting if is_always else None

    @contextlib.contextmanager
    def _recording(self) -> Iterator[bool]:
        """Lock the plan. Yields False if another thread has held the lock for too long."""
        alone = self._lock.acquire(timeout=_PATIENCE)
        try:
            yield alone
        finally:
            if alone:
                self._lock.release()

    def _replay(self, call: Call) -> Any:
        replay = Replay(self.top, placed(call.leaves, self._shardings if self.root else None))
        while (branch := replay.advance()) is None:
            if replay.journal and (spent := self.exhausted(replay.guard)):
                if self.options.strict:
                    raise FallbackError._of(self.compiler.name, f"run the function, because {spent}")
                replay.guard.failures += 1
                break
            with self._recording() as alone:
                if replay.branch is not None:  # another thread has recorded it
                    if self.signature not in (None, call.host_signature()):
                        return self._eagerly(call)
                    continue
                replay.guard.failures += 1
                recorded = self.whole or self._record(call, replay, keep=alone)
            return self._complete(call, replay, recorded)
        if type(branch) is Step:
            return _Last(branch, replay.slots).run(call)
        if not replay.had_effects:
            # A transformation or a mode gets the operators one by one anyway.
            if (isinstance(branch, RunsPython) and branch.eagerly) or not core.is_evaluating():
                return self._eagerly(call)
            if self.options.changes_nothing and self.python.prefers_regions:
                return self.run_python(*call.originals(), lambda: call)
        return self._complete(call, replay, self._record(call, replay, keep=False))

    def exhausted(self, guard: Guard) -> str | None:
        """Why no branch can be added to `guard`. None if one can."""
        if guard.next_depth > 0 and self._steps < MAX_STEPS:
            return None
        limit = "the bailout depth is spent" if guard.next_depth <= 0 else "the plan is full"
        return f"a guard failed ({guard.line or 'unknown line'}) and {limit}"

    def _eagerly(self, call: Call) -> Any:
        self.python_runs += 1
        return self.python.eagerly(call)

    def _complete(self, call: Call, replay: Replay, recorded: Recorded) -> Any:
        if not isinstance(recorded, Unrecorded):
            return recorded.run(call)
        # If the error was the function's own, it comes again.
        result = self._eagerly(call) if recorded.error is None else None
        if replay.branch is None and not (replay.journal and self.exhausted(replay.guard)):
            # The statements around a wait for another thread can still be compiled as regions.
            has_regions = call.guards.forecast.waits and self.options.changes_nothing and not replay.journal
            replay.guard.branches[replay.outcome] = RunsPython(recorded.reason, eagerly=not has_regions)
        if recorded.error is not None:
            raise recorded.error
        return result

    def record_without_values(self, call: Call, *, ahead: bool = False) -> SingleGraphPlan | None:
        """The plan's one graph, or None if the function reads values.

        `ahead` of time, a function that only has side effects gets a graph too, which is not kept.
        """
        recorded = self._without_values(call, is_called=False, ahead=ahead)
        return recorded if isinstance(recorded, SingleGraphPlan) else None

    def _without_values(self, call: Call, *, is_called: bool, ahead: bool = False) -> Recorded | None:
        with self._recording() as alone:
            if self.whole is not None or not (self.is_empty or (ahead and not self.reads_values)):
                return self.whole
            record = functools.partial(self._record, has_values=False, ahead=ahead, is_called=is_called)
            while True:
                with contextlib.suppress(_Restart):
                    recorded = record(call, Replay(Guard(-1, bool, 0), ()), keep=alone and self.is_empty)
                    if isinstance(recorded, Unrecorded):
                        self.needs_values = recorded.reason
                    return recorded

    def _record(
        self,
        call: Call,
        replay: Replay,
        *,
        keep: bool,
        has_values: bool = True,
        ahead: bool = False,
        is_called: bool = True,
    ) -> Recorded:
        """Run the function from its start. With `keep`, what follows the replayed steps joins the tree."""
        options, self.python_runs = self.options, self.python_runs + 1
        room = MAX_STEPS - self._steps if keep else 0
        recorder = PlanRecorder(self._segments, self.compiler, replay, room, has_values, self._exact)
        is_once = options.side_effects == "once"
        recorder.host.careful = self._is_careful and has_values
        drops_arrays = ahead or (is_once and self._has_stored)
        attempt = Attempt(call, options, recorder, drops_arrays=drops_arrays, is_called=is_called)
        donated, in_place = options.donated_leaves(call), options.changes_nothing and core.is_evaluating()
        inputs, graph, last = recorder.inputs(call, self._shardings), None, None
        try:
            with self.compiler.recording(), call.tracing_caches(), recorder.active():
                outcome = attempt.run(inputs, donated, in_place)
                if isinstance(outcome, Traced):
                    is_whole = recorder.read_nothing and not (
                        self._returns_host_values(call, recorder, outcome)
                    )
                    graph = recorder.whole_graph(outcome.outputs) if is_whole else None
                    last = None if is_whole else recorder.last_step(outcome.outputs, donated if keep else ())
        except NeedsCare:
            self._is_careful, self.python_runs = True, self.python_runs - 1
            raise _Restart from None
        except Inexact:
            self._exact, self.python_runs = True, self.python_runs - 1
            if has_values:
                self._forget()
            raise _Restart from None
        except Diverged:
            self._diverged(replay)
        self.python.as_arrays |= recorder.host.as_arrays
        self.reads_values |= recorder.has_read
        is_guarded = self._guard_what_ran(call, attempt, recorder)
        if isinstance(outcome, Unrecorded):
            return outcome
        for obj in attempt.made_objects:
            nnx.adopt(obj)
        first_store = is_once and attempt.stores_arrays and recorder.runs_python and not self._has_stored
        self._has_stored |= attempt.stores_arrays
        is_python = recorder.runs_python and not first_store
        keep = keep and (
            is_python or (attempt.may_keep and not first_store and not recorder._closes_over_tracers)
        )
        if not is_guarded and is_python and not replay.journal:
            recorder.steps.clear()  # Python may run in any state, but these steps may not
        keep &= (is_guarded or (is_python and not replay.journal)) and not attempt.observation.is_blind
        if recorder.runs_python and not has_values:
            keep, self.needs_values = False, recorder.reason
        if keep and attempt.sees_host and (recorder.steps or replay.journal or not recorder.runs_python):
            self.signature = call.host_signature()
        if recorder.runs_python and core.is_evaluating():
            self.python.note_run(recorder, stores_arrays=attempt.stores_arrays)
        if isinstance(outcome, Done):
            if keep:
                self._grow(replay, recorder, None)
            return outcome
        if graph is not None:
            return self.adopt(call, graph, outcome.changes, keep=keep, host=recorder.host.tape)
        assert last is not None
        work, sources, slots = last
        if keep:
            self.updates.update(dict.fromkeys(updated_names(call, outcome.changes)))
        finish = Finish(
            outcome.changes, sources, options.output_shardings(call, outcome.changes, len(sources))
        )
        step = Step(work, finish, host=tuple(recorder.host.tape))
        if keep:
            self._grow(replay, recorder, step)
        return _Last(step, slots)

    def _guard_what_ran(self, call: Call, attempt: Attempt, recorder: PlanRecorder) -> bool:
        """Returns whether the plan's guards now cover all that the recording depended on."""
        observation = attempt.observation
        is_accepted = not (recorder.is_refused or attempt.stores_arrays or call.plain_objects)
        unguardable = attempt.unguardable if is_accepted and not observation.is_blind else None
        effects = attempt.writes, bool(attempt.written), attempt.lost, is_accepted, unguardable
        seen = Seen(observation.coverage, bool(observation.search.caches), *effects)
        self.notes += seen.notes
        return self._owner.after_recording(call, seen, self)

    def _returns_host_values(self, call: Call, recorder: PlanRecorder, traced: Traced) -> bool:
        """Whether eager code returns a Python or NumPy value, of which one graph would make an array."""
        is_host = lambda output: type(output) is HostValue or is_host_value(output)
        return recorder.has_values and recorder.host.exact and any(map(is_host, traced.outputs))

    def _forget(self) -> None:
        self.top.branches.clear()
        self._steps = 0

    def _diverged(self, replay: Replay) -> NoReturn:
        self._forget()
        if _CHANGED in self.notes:
            reason = "it does not do the same each time on the same values"
            if self.options.strict:
                raise FallbackError._of(self.compiler.name, f"run on every call, because {reason}") from None
            self.top.branches[None] = RunsPython(reason)
        else:
            self.notes.append(_CHANGED)
        if not replay.had_effects:
            raise _Restart from None
        raise RuntimeError(
            f"{self.compiler.name} took another course than when it was recorded, on the same values, after "
            "its callbacks had run. Pass what it depends on as an argument. The next call records it anew."
        ) from None

    def adopt(
        self, call: Call, graph: Graph, changes: Changes, *, keep: bool = True, host: Sequence[HostOp] = ()
    ) -> SingleGraphPlan:
        """Make `graph`, from the call's leaves and the `host`'s results to its outputs, the whole plan."""
        options, graph = self.options, inline_calls(graph)
        # A function may name a large model and use little of it, or one whose arrays were donated elsewhere.
        places, used, donated = call.places(), set(graph._used_atoms()), set(options.donated_leaves(call))
        is_passed = lambda i: (
            i < len(places)
            and places[i].argument is not None
            and not (self._exact and type(call.leaves[i]) is int)
        )
        kept = [i for i, var in enumerate(graph.inputs) if var in used or is_passed(i)]
        count = len(graph.inputs) - len(host)
        outputs = options.output_shardings(call, changes, len(graph.outputs))
        shardings = self._shardings and [*self._shardings, *[None] * len(host)]
        placement = Placement(
            tuple(position for position, index in enumerate(kept) if index in donated),
            None if shardings is None else tuple(shardings[i] for i in kept),
            None if outputs is None else tuple(outputs),
        )
        graph = Graph([graph.inputs[i] for i in kept], graph.nodes, graph.outputs, graph.name)
        slots = [*range(count), *(op.slot for op in host)]
        chosen = None if len(kept) == count and not host else [slots[i] for i in kept]
        whole = SingleGraphPlan(self.compiler.compile(graph, placement), changes, chosen, tuple(host))
        self.updates.update(dict.fromkeys(updated_names(call, changes)))
        if keep:
            self.whole = whole
        return whole

    def _grow(self, replay: Replay, recorder: PlanRecorder, last: Step | None) -> None:
        branch: Branch = RunsPython(recorder.reason or "") if last is None or recorder.runs_python else last
        # If the very first call needs Python, replaying segments before that point would gain nothing.
        is_cheap = all(step.work is None for step, _ in recorder.steps)
        if replay.journal or not recorder.runs_python or is_cheap:
            steps = recorder.steps[: recorder.repeatable_steps] if recorder.runs_python else recorder.steps
            for step, outcome in reversed(steps):
                step.end.branches[outcome] = branch  # type: ignore[union-attr]
                branch = step
            self._steps += len(steps) + 1
        replay.guard.branches[replay.outcome] = branch


class _Restart(Exception):
    """The tree was dropped, and the call is to begin again."""


def _is_in_a_call() -> bool:
    """Whether another `td.jit` function is being run with values."""
    recorders = (getattr(trace, "recorder", None) for trace in core.ancestors(core.current_trace()))
    return any(isinstance(each, LazyRecorder) and each.has_values for each in recorders)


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
