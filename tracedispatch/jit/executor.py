"""The executor: it finds or makes the plan for each call, and runs it."""

from __future__ import annotations

import contextvars
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax

from tracedispatch._jax import core, nnx, settings
from tracedispatch._jax.mesh_types import says_more_than_shape
from tracedispatch._jax.sizes import has_symbols
from tracedispatch._jax.source import calling_line, warn_at
from tracedispatch._util.lru import LRU
from tracedispatch.capture.attempt import SideEffectWarning
from tracedispatch.capture.causes import Facts, cause, guarded_state
from tracedispatch.capture.control_flow.segments import Compiler, SegmentCache
from tracedispatch.capture.control_flow.steps import RunsPython
from tracedispatch.capture.options import UNSET, Arguments, Options
from tracedispatch.capture.plan import Plan, Seen
from tracedispatch.capture.regions import Regions
from tracedispatch.capture.shardings import place_state
from tracedispatch.capture.state.call import Call, Caller, function_name
from tracedispatch.capture.state.guards import Inputs
from tracedispatch.capture.state.history import History, Retry
from tracedispatch.capture.state.loans import loans, wait_for
from tracedispatch.capture.state.loans import lock as state_lock
from tracedispatch.capture.state.values import Static, is_array
from tracedispatch.capture.uncached import run_eagerly
from tracedispatch.compile.options import FallbackError
from tracedispatch.dispatch.guards import current_ambient
from tracedispatch.dispatch.state import Ambient
from tracedispatch.dispatch.table import compilation_key, registry
from tracedispatch.dispatch.target import Target
from tracedispatch.jit.dynamic import SymbolicGraphs
from tracedispatch.jit.padded import Bucket, PaddedCall, PaddedCalls
from tracedispatch.jit.shape_specs import NotSymbolic
from tracedispatch.jit.shortcut import Shortcut, no_shortcut, shortcut_after
from tracedispatch.rewrite.rewriting import Rewriting

T = TypeVar("T")

MAX_PLANS = 256
WARN_AFTER = 16
"""A function gets one `RecompilationWarning`, once it has been recorded this many times."""

_PLANS_COMPARED = 8
"""How many of the latest plans a new one is compared with, to name what changed."""
_MAX_RECOMPILATIONS_IN_A_ROW = 8
"""After this many new plans in a row for changed Python state, a function runs its Python on every call."""

temporary_plans: contextvars.ContextVar[dict[Hashable, Plan] | None] = contextvars.ContextVar(
    "plans", default=None
)
"""Holds the plans made for a tool such as `td.profile`, so that the function's own plans do not change."""


class RecompilationWarning(UserWarning):
    """A `td.jit` function keeps being compiled again, for new shapes, dtypes or static values."""


class PerformanceWarning(UserWarning):
    """A function that `jax.jit` accepts has to run its Python on every call of `td.jit`, to stay current."""


class _Spec(NamedTuple):
    """A plan's key. Calls with equal specs share a plan."""

    structure: Hashable
    avals: Hashable
    compilation: Hashable
    target: Target
    shardings: tuple[Any, ...]
    transformed: bool
    ambient: Ambient | None
    state: Hashable
    host: Hashable = None

    def facts(self, call: Call) -> Facts:
        return Facts.of(call, self.target.backend, self.shardings, self.transformed, self.ambient)


class Executor:
    def __init__(self, fn: Callable[..., Any], options: Options, *, is_region: bool = False) -> None:
        self.fn = fn
        self.name = function_name(fn)
        self.options = options
        self._is_region = is_region
        self._target = Target.of_device(options.device) if options.device else None
        self.inputs: Inputs = "arrays" if options.dynamic or options.pad else "all"
        self._recordings = 0
        self._dropped = ""
        self._warned: set[type[Warning]] = set()
        self._lock = threading.RLock()
        self._worker = ThreadPoolExecutor(1, thread_name_prefix=f"td.jit({self.name})")  # starts when used
        self.clear()
        self._registration = core.on_clearing_caches(self.clear)

    def clear(self) -> None:
        with self._lock:
            history = History(of_locals=self._is_region)
            self._caller = Caller(
                self.fn,
                updates=self.options.updates,
                history=history,
                types_have_meshes=not self.options.shard,
            )
            self._forget_plans()

    def _forget_plans(self) -> None:
        self._plans: LRU[Plan] = LRU(MAX_PLANS)
        self._in_python: LRU[Plan] = LRU(MAX_PLANS)
        """The plans that always run Python, and so need no guards, by `_call_signature`."""
        self._ran_python: LRU[bool] = LRU(MAX_PLANS)
        self._has_unguarded = False
        self._newest: tuple[_Spec | None, Plan | None, int] = None, None, 0
        self.shortcut: Shortcut = no_shortcut
        self.segments = SegmentCache()
        self.symbolic_graphs = SymbolicGraphs(MAX_PLANS, self.after_recording)
        self.padded = PaddedCalls(self.options, MAX_PLANS, self.after_recording) if self.options.pad else None
        self.regions = None if self._is_region else Regions(self.name, self.options, _region_executor)
        self._version = registry.version

    @property
    def plans(self) -> list[Plan]:
        return [plan for plan in self._plans.values() if not plan.is_empty]

    def call(self, args: Sequence[Any], kwargs: dict[str, Any], inputs: Inputs = "none") -> Call:
        static = self.options.static
        call = (
            self._caller(*static.wrap(args, kwargs), inputs) if static else self._caller(args, kwargs, inputs)
        )
        if call.roots:
            nnx.accept_cached_partial()
        return call

    def _spec(self, call: Call) -> _Spec:
        target = self._target or Target.of_call(call.leaves)
        if self.options.shard and not any(map(says_more_than_shape, call.avals())):
            target = Target.of_device(self.options.devices[0])  # the program tells the shardings apart
        shardings = () if target.mesh is None else _shardings(call.leaves)
        # See `SymbolicGraph.specialise`.
        transformed = bool(self.options.dynamic) and not core.is_evaluating()
        context = compilation_key(), target, shardings, transformed, current_ambient()
        return _Spec(call.spec, call.avals(), *context, call.guards.key)

    def _drop_outdated_plans(self) -> None:
        with self._lock:
            if self._version != registry.version:
                self._dropped = "a kernel or a formula was registered" if self.plans else self._dropped
                self._forget_plans()

    def plan_for(self, call: Call, depth: int | None = None) -> Plan:
        """The call's plan, for its exact sizes. If `depth` is not its bailout depth, it is made anew."""
        spec = self._spec(call)
        if (temporary := temporary_plans.get()) is not None:
            return self._temporary_plan(call, spec, temporary)
        plan = self._plans.get(spec)
        if (
            plan is not None
            and plan.signature is not None
            and plan.signature != (host := call.host_signature())
        ):
            plan = self._plans.get(spec := spec._replace(host=host))
        if plan is not None and depth is None:
            return plan
        with self._lock:
            self._drop_outdated_plans()
            if (plan := self._plans.get(spec)) is not None and depth in (None, plan.top.depth):
                return plan
            if call.history is self._caller.history and call.guards.version != call.history.version:  # type: ignore[union-attr]
                raise Retry(call.history)  # type: ignore[arg-type]  # another thread has moved the plans
            options = self.options if depth is None else replace(self.options, bailout_depth=depth)
            plan = self._plans.put(spec, self._new_plan(call, spec, options))
            self.shortcut = no_shortcut
            keeps_changing = self._recompiles_every_call(spec, plan)
        if keeps_changing:
            plan.top.branches[None] = RunsPython(f"what it reads keeps changing: {plan.cause}")
            if any(each.whole for each in self.plans) and not call.plain_objects:
                cure = "Pass what changes as an array."
                self._warn_of_python(
                    calling_line() or "", f"what it reads keeps changing: {plan.cause}. {cure}"
                )
        elif self.options.dynamic and not has_symbols(call.avals()):
            self._specialise(plan, call)
        self._count_recording(plan)
        return plan

    def _recompiles_every_call(self, spec: _Spec, plan: Plan) -> bool:
        last_spec, last, streak = self._newest
        is_next = (
            last_spec is not None
            and last_spec._replace(state=spec.state) == spec
            and last
            and last.calls <= 1
        )
        self._newest = spec, plan, streak + 1 if is_next else 0
        return (
            self._newest[2] >= _MAX_RECOMPILATIONS_IN_A_ROW
            and not self.options.strict
            and self.options.side_effects != "once"
        )

    def after_recording(self, call: Call, seen: Seen, plan: Plan | None = None) -> bool:
        """Add guards for the state that a recording read. Returns whether the guards now cover all of it."""
        self._warn(seen)
        with state_lock:  # so that no thread gets the new guards before the plans have moved
            while loans and wait_for(call.claims):
                pass
            return self._move_plans(call, seen, plan)

    def _move_plans(self, call: Call, seen: Seen, plan: Plan | None) -> bool:
        history, old = call.history, call.guards
        assert history is not None
        history.coverage.update(seen.coverage)
        symbolic = [self.symbolic_graphs, *([self.padded.graphs] if self.padded else [])]
        for graphs in symbolic:
            graphs.is_accepted = seen.is_accepted
        if seen.has_caches:  # guards know only the entries that a cache had when they were made
            history.revise()
        if old.version == history.version and not seen.is_traced_once:
            return True
        guards, values = call.state_left(has_written=seen.is_traced_once)
        has_changed = bool(seen.writes) and guards.depend_on(seen.writes, values)
        if not guards.has_leaves_of(old) or (has_changed and not seen.is_traced_once):
            return False
        # The writes of a function that is traced once are no reason for a new plan.
        names = {write.name for write in seen.writes} if has_changed else set()
        if plan is not None:
            plan.written |= names
        call.take_guards(guards, values)
        moves = lambda spec, other: (
            other is plan or (spec.state == old.key and (other.is_empty or names <= other.written))
        )
        state, temporary = guarded_state(call), temporary_plans.get() or {}
        with self._lock:
            for spec, other in self._plans.items():
                if moves(spec, other):
                    self._plans.discard(spec)
                    self._plans.put(spec._replace(state=guards.key), other).facts = other.facts._replace(
                        state=state
                    )
            for (owner, spec), other in [*temporary.items()]:  # type: ignore[misc]
                if owner is self and moves(spec, other):  # type: ignore[has-type]
                    temporary[self, spec._replace(state=guards.key)] = temporary.pop((self, spec))  # type: ignore[has-type]
            for graphs in symbolic:
                graphs.move(old.key, guards.key, names)
        return True

    def _warn(self, seen: Seen) -> None:
        if seen.lost:
            self._warn_once(
                SideEffectWarning,
                seen.lost[0].line,
                f"runs its Python only when it is recorded, as jax.jit does, but {seen.lost[0]}. Give it "
                'side_effects="always" to have that on every call, or "once" if this is what you want.',
            )
        if (met := seen.unguardable) is not None:
            cure = 'Do that outside and pass the result in. If it never changes, use side_effects="once".'
            self._warn_of_python(met.line, f"{met}. {cure}")

    def _warn_of_python(self, line: str, why: str) -> None:
        text = f"runs its Python on every call, which is slower than jax.jit, because {why}"
        self._warn_once(PerformanceWarning, line, text)

    def _warn_once(self, category: type[Warning], line: str, text: str) -> None:
        if category not in self._warned and self.options.side_effects == "auto":
            self._warned.add(category)
            warn_at(line, f"td.jit({self.name}) {text}", category)

    def _temporary_plan(self, call: Call, spec: _Spec, plans: dict[Hashable, Plan]) -> Plan:
        if (self, spec) not in plans:
            compiler = self._compiler(spec, self.options)
            plans[self, spec] = Plan(call, self.options, compiler, SegmentCache(), spec.facts(call), "", self)
        return plans[self, spec]

    def _compiler(self, spec: _Spec, options: Options) -> Compiler:
        rewriting = Rewriting(options.rewrites) if options.rewrites else None
        return Compiler(self.name, spec.target, core.tracing_context(), options, spec.ambient, rewriting)

    def _new_plan(self, call: Call, spec: _Spec, options: Options) -> Plan:
        compiler, facts = self._compiler(spec, options), spec.facts(call)
        earlier = [plan.facts for plan in self.plans[-_PLANS_COMPARED:]]
        why = cause(facts, earlier) if earlier else self._dropped
        why = why and f"{why} ({calling_line() or 'unknown line'})"
        return Plan(call, options, compiler, self.segments, facts, why, self)

    def _count_recording(self, plan: Plan) -> None:
        if plan.whole is None and any(other is not plan for other in self.plans):
            self._recordings += 1
            if self._recordings == WARN_AFTER - 1:
                warnings.warn(
                    f"td.jit({self.name}) is being recorded and compiled for the {WARN_AFTER}th time, now "
                    f"because {plan.cause}. explain() lists the causes. Give it pad=True if sizes vary, and "
                    "pass values that change as arrays.",
                    RecompilationWarning,
                    stacklevel=7,
                )

    def _specialise(self, plan: Plan, call: Call) -> None:
        donated = self.options.donated_leaves(call)
        try:
            graph, symbolic = self.symbolic_graphs.graph_for(
                call, donated, plan.compiler.rewriting, self.options
            )
        except NotSymbolic as reason:
            if self.options.strict:
                plan.record_without_values(call)  # an error that real sizes meet too comes as it is
                raise FallbackError._of(self.name, f"be recorded for these sizes, because {reason}") from None
            plan.notes.append(f"recorded for these sizes alone, because {reason}")
        else:
            plan.adopt(call, graph, symbolic.changes)
            plan.notes.append(f"specialised from the graph for {symbolic.signature}")
            plan.notes += symbolic.notes
            plan.written |= symbolic.written

    def _padded_call(self, call: Call) -> PaddedCall:
        """Raises `NotSymbolic` if the call must be compiled for its exact sizes."""
        self._drop_outdated_plans()
        spec, padded = self._spec(call), self.padded
        assert padded is not None

        def plan_of(bucket: Bucket) -> Plan:
            key = spec._replace(avals=bucket.key, state=call.guards.key)
            if (plan := self._plans.get(key)) is None:
                graph, options = bucket.graph(spec.ambient), self.options
                if bucket.may_fail:  # then the call needs its arrays again
                    options = replace(options, donated=Arguments(self.fn, "donate", None, None))
                plan = self._new_plan(call, key, options)
                plan.adopt(call, graph, bucket.symbolic.changes)
                plan.notes += bucket.notes()
                self._plans.put(key, plan).written |= bucket.symbolic.written
            return plan

        return padded.prepare(call, spec, plan_of)

    def _call_signature(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
        """A coarse key for a call: static arguments and array types, without mutable objects' contents."""
        is_static = lambda key, arg: self.options.static.has(key, len(args)) or type(arg) in (bool, str)
        statics = [
            (key, Static(arg, or_identity=True))
            for key, arg in (*enumerate(args), *kwargs.items())
            if is_static(key, arg)
        ]
        arrays = (x for x in jax.tree_util.tree_leaves((args, kwargs), nnx.is_object) if is_array(x))
        return (
            *statics,
            frozenset((x.shape, x.dtype) for x in arrays),
            compilation_key(),
            core.is_evaluating(),
        )

    def retrying(self, attempt: Callable[..., T], *args: Any) -> T:
        """Call `attempt(*args)`. Repeat it if it finds new state, such as a model in a global, to pass in."""
        while True:
            try:
                return attempt(*args)
            except Retry as retry:
                if retry.history is not self._caller.history:
                    raise
                self.shortcut = no_shortcut

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self.retrying(self._run, args, kwargs)

    def _run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        may_skip = self._has_unguarded and temporary_plans.get() is None and not core.jit_is_disabled()
        if may_skip and (plan := self._in_python.get(self._call_signature(args, kwargs))):
            plan.calls += 1
            if nnx.loaded():
                nnx.accept_cached_partial()
            return plan.run_python(args, kwargs, lambda: self.call(args, kwargs, self.inputs))
        call = self.call(args, kwargs, self.inputs)
        if call.guards.inputs and call.guards.has_rules and not core.is_evaluating():
            call = self.call(args, kwargs)  # a rule would take an input for a constant
        if core.jit_is_disabled():
            return run_eagerly(call, self.options)
        if call.roots and self.options.in_shardings is not UNSET and self._places_state(call):
            call = self.call(args, kwargs, self.inputs)
        unpadded = None
        if self.padded is not None and temporary_plans.get() is None:
            try:
                return self._padded_call(call).run(call)
            except NotSymbolic as reason:
                unpadded = f"not padded, because {reason}"
        plan = self.plan_for(call)
        if unpadded and unpadded not in plan.notes:
            plan.notes.append(unpadded)
        shortcut = shortcut_after(call, plan)  # before the call, which may donate its arrays
        is_due = not plan.calls or plan.python.uses_regions
        signature = self._call_signature(args, kwargs) if is_due and self.options.changes_nothing else None
        result = plan.run(call)
        if shortcut is not None and not plan.whole.segment.across_devices:  # type: ignore[union-attr]
            self.shortcut = shortcut
        elif signature is not None and type(plan.root) is RunsPython and temporary_plans.get() is None:
            # The first call may only have set something up. If a second runs Python too, stop guarding.
            if self._ran_python.get(signature):
                self._in_python.put(signature, plan)
                self._has_unguarded = True
            self._ran_python.put(signature, True)
        return result

    def _places_state(self, call: Call) -> bool:
        keeps = self.options.updates == "all" and core.is_evaluating() and temporary_plans.get() is None
        is_new = keeps and self._plans.get(self._spec(call)) is None
        return is_new and place_state(call, self.options.input_shardings(call) or ())

    def run_async(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Future[Any]:
        if core.is_evaluating():
            return self._worker.submit(
                contextvars.copy_context().run, self._run_with, settings.capture(), args, kwargs
            )
        # Modes and transformations belong to this thread, and may end before a worker's turn comes.
        future: Future[Any] = Future()
        try:
            future.set_result(self.run(args, kwargs))
        except Exception as error:
            future.set_exception(error)
        return future

    def _run_with(self, captured: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with settings.restored(captured):
            return self.run(args, kwargs)


def _region_executor(fn: Callable[..., Any], options: Options) -> Executor:
    return Executor(fn, replace(options, pad=None), is_region=True)


def _shardings(leaves: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(x.sharding if type(x) is core.ConcreteArray and x.committed else None for x in leaves)
