"""The executor: it finds or makes the plan for each call, and runs it."""

from __future__ import annotations

import contextvars
import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from tracedispatch._jax import core, nnx, settings
from tracedispatch._jax.source import calling_line
from tracedispatch._util.lru import LRU
from tracedispatch.compile.options import FallbackError
from tracedispatch.control_flow.segments import SegmentCache, Target
from tracedispatch.dispatch.backend import backend_of
from tracedispatch.dispatch.guards import current_ambient
from tracedispatch.dispatch.keys import Key, backend_for
from tracedispatch.dispatch.state import Ambient
from tracedispatch.dispatch.table import compilation_key, registry
from tracedispatch.jit.causes import Facts, cause
from tracedispatch.jit.dynamic import NotSymbolic, SymbolicGraphs
from tracedispatch.jit.options import Options
from tracedispatch.jit.plan import Plan
from tracedispatch.jit.shortcut import Shortcut, no_shortcut, shortcut_after
from tracedispatch.jit.uncached import run_eagerly
from tracedispatch.rewrite.rewriting import Rewriting
from tracedispatch.state.call import Call, Caller, function_name, lock

MAX_PLANS = 256
RUNAWAY = 16
"""The number of recordings at which a function gets its one warning."""

_COMPARED = 8

passing_plans: contextvars.ContextVar[dict[Hashable, Plan] | None] = contextvars.ContextVar(
    "plans", default=None
)
"""Where plans go while a tool looks at a function, so that its own plans and counts stay as they are."""


class RecompilationWarning(UserWarning):
    """A `td.jit` function keeps meeting new argument specs."""


class _Spec(NamedTuple):
    """All that a plan is for."""

    structure: Hashable
    avals: Hashable
    compilation: Hashable
    backend: Key
    shardings: tuple[Any, ...]
    transformed: bool
    ambient: Ambient | None

    def facts(self, call: Call) -> Facts:
        return Facts.of(call, self.backend, self.shardings, self.transformed, self.ambient)


class Executor:
    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        self.fn = fn
        self.name = function_name(fn)
        self.options = options
        self._backend = backend_for(options.device.platform) if options.device else None
        self._recordings = 0
        self._dropped = ""
        self._worker = ThreadPoolExecutor(1, thread_name_prefix=f"td.jit({self.name})")  # starts when used
        self.clear()

    def clear(self) -> None:
        with lock:
            self._caller = Caller(self.fn, updates=self.options.updates)
            self._forget_plans()

    def _forget_plans(self) -> None:
        self._plans: LRU[Plan] = LRU(MAX_PLANS)
        self.shortcut: Shortcut = no_shortcut
        self.segments = SegmentCache()
        self.symbolic_graphs = SymbolicGraphs(self.options.dynamic, MAX_PLANS)
        self._version = registry.version

    @property
    def plans(self) -> list[Plan]:
        return [plan for plan in self._plans.values() if not plan.is_empty]

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        static = self.options.static
        call = self._caller(*static.wrap(args, kwargs)) if static else self._caller(args, kwargs)
        if call.roots:
            nnx.accept_cached_partial()
        return call

    def plan_for(self, call: Call, depth: int | None = None) -> Plan:
        """The call's plan. Given a bailout `depth`, a plan that has another is replaced."""
        backend = self._backend or backend_of(call.leaves)
        shardings = _shardings(call.leaves) if backend is Key.XLA else ()
        transformed = (
            bool(self.options.dynamic) and not core.is_evaluating()
        )  # see `SymbolicGraph.specialise`
        ambient = current_ambient()
        spec = _Spec(call.spec, call.avals(), compilation_key(), backend, shardings, transformed, ambient)
        if (passing := passing_plans.get()) is not None:
            return self._passing_plan(call, spec, passing)
        plan = self._plans.get(spec)
        if plan is not None and depth is None:
            return plan
        with lock:
            if self._version != registry.version:
                self._dropped = "a kernel or a formula was registered" if self.plans else self._dropped
                self._forget_plans()
            if (plan := self._plans.get(spec)) is None or depth not in (None, plan.top.depth):
                options = self.options if depth is None else replace(self.options, bailout_depth=depth)
                plan = self._plans.put(spec, self._new_plan(call, spec, options))
                self.shortcut = no_shortcut
            return plan

    def _passing_plan(self, call: Call, spec: _Spec, plans: dict[Hashable, Plan]) -> Plan:
        if (self, spec) not in plans:
            target = self._target(spec, self.options)
            plans[self, spec] = Plan(call, self.options, target, SegmentCache(), spec.facts(call), "")
        return plans[self, spec]

    def _target(self, spec: _Spec, options: Options) -> Target:
        rewriting = Rewriting(options.rewrites) if options.rewrites else None
        return Target(self.name, spec.backend, core.tracing_context(), options, spec.ambient, rewriting)

    def _new_plan(self, call: Call, spec: _Spec, options: Options) -> Plan:
        target, facts = self._target(spec, options), spec.facts(call)
        earlier = [plan.facts for plan in self.plans[-_COMPARED:]]
        why = cause(facts, earlier) if earlier else self._dropped
        plan = Plan(
            call, options, target, self.segments, facts, why and f"{why} ({calling_line() or 'unknown line'})"
        )
        if self.options.dynamic:
            self._specialise(plan, call)
        if earlier and plan.whole is None:
            self._recordings += 1
            if self._recordings == RUNAWAY - 1:
                warnings.warn(
                    f"td.jit({self.name}) is being recorded and compiled for the {RUNAWAY}th time, now "
                    f"because {plan.cause}. explain() lists the causes. Pad arrays to a few shapes, and pass "
                    "values that change as arrays.",
                    RecompilationWarning,
                    stacklevel=5,
                )
        return plan

    def _specialise(self, plan: Plan, call: Call) -> None:
        donated = self.options.donated_leaves(call)
        try:
            graph, symbolic = self.symbolic_graphs.graph_for(call, donated, plan.target.rewriting)
        except NotSymbolic as reason:
            if self.options.strict:
                plan.record_without_values(call)  # an error that real sizes meet too comes as it is
                raise FallbackError._of(self.name, f"be recorded for these sizes, because {reason}") from None
            plan.notes.append(f"recorded for these sizes alone, because {reason}")
        else:
            plan.adopt(call, graph, symbolic.changes)
            plan.notes.append(f"specialised from the graph for {symbolic.signature}")

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call = self.call(args, kwargs)
        if core.jit_is_disabled():
            return run_eagerly(call, self.options, call.leaves)
        plan = self.plan_for(call)
        shortcut = shortcut_after(call, plan)  # before the call, which may donate its arrays
        result = plan.run(call)
        if shortcut is not None and not plan.whole.segment.program.across_devices:  # type: ignore[union-attr]
            self.shortcut = shortcut
        return result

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


def _shardings(leaves: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(x.sharding if type(x) is core.ConcreteArray and x.committed else None for x in leaves)
