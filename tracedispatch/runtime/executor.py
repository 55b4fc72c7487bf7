"""The executor: it finds or makes the plan for each call, and runs it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tracedispatch._jax import core
from tracedispatch.dispatch.backend import backend_of
from tracedispatch.dispatch.keys import Key, backend_for
from tracedispatch.dispatch.scope import Scope
from tracedispatch.dispatch.table import registry
from tracedispatch.runtime.options import Options
from tracedispatch.runtime.plan import Plan
from tracedispatch.runtime.program import Program
from tracedispatch.state.call import Call, Caller, function_name, lock

MAX_PLANS = 256


class Executor:
    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        self.fn = fn
        self._options = options
        self._caller = Caller(fn)
        self._plans: dict[Hashable, Plan] = {}
        self._version = registry.version
        device, backend = options.for_xla.get("device"), options.for_xla.get("backend")
        self._backend = backend_for(device.platform if device else backend) if device or backend else None

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        static = self._options.static
        return self._caller(*static.wrap(args, kwargs)) if static else self._caller(args, kwargs)

    def plan_for(self, call: Call) -> Plan:
        backend = self._backend or backend_of(call.leaves)
        spec = call.spec, call.avals(), backend, core.tracing_context()
        plan = self._plans.get(spec)
        if plan is not None and self._version == registry.version:
            return plan
        with lock:
            if self._version != registry.version:  # a kernel or formula may have been replaced
                self._plans, self._version = {}, registry.version
            if (plan := self._plans.get(spec)) is None:
                plan = Plan(call, backend, self._options)
                if plan.reusable:
                    if len(self._plans) >= MAX_PLANS:
                        del self._plans[next(iter(self._plans))]
                    self._plans[spec] = plan
            return plan

    def program_of(self, plan: Plan) -> Program:
        if plan.program is not None:
            return plan.program
        with lock:
            return plan.prepare()

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if core.jit_is_disabled():
            return self.fn(*args, **kwargs)
        call = self.call(args, kwargs)
        plan = self.plan_for(call)
        plan.calls += 1
        inputs = plan.inputs(call.leaves)
        trace = core.current_trace()
        if isinstance(trace, Scope) and (trace.watches(inputs) or trace.state.backend):
            outputs = (plan.with_composites if Key.PreDispatch in trace.keys else plan.as_recorded)(*inputs)
        else:
            outputs = self.program_of(plan).run(inputs)
        return call.deliver(plan.changes, outputs)

    @property
    def plans(self) -> list[Plan]:
        return list(self._plans.values())

    def clear(self) -> None:
        with lock:
            self._plans = {}
            self._caller = Caller(self.fn)

    def explain(self) -> str:
        plans, name = self.plans, function_name(self.fn)
        if not plans:
            return f"td.jit({name}) has no plan yet: it makes one at the first call."
        lines = [
            f"td.jit({name}): {len(plans)} plan{'s' * (len(plans) > 1)}. Python runs once for each plan."
        ]
        for number, plan in enumerate(plans, 1):
            lines.append(f"plan {number}, called {plan.calls} time{'s' * (plan.calls != 1)}")
            lines += [f"  {line}" for line in plan.describe()]
        return "\n".join(lines)
