"""Tracing, lowering and compiling a call ahead of time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from tracedispatch._jax import jaxprs, stages
from tracedispatch._jax.source import Origin
from tracedispatch.capture.plan import SingleGraphPlan
from tracedispatch.capture.state.call import Call, StaticArg
from tracedispatch.capture.state.values import is_traced
from tracedispatch.compile.host import host_calls
from tracedispatch.compile.passes import Stage
from tracedispatch.compile.program import Program
from tracedispatch.dispatch.dispatcher import operator_for
from tracedispatch.dispatch.target import Target
from tracedispatch.jit.executor import Executor
from tracedispatch.jit.report import plan_state


def traced(executor: Executor, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """JAX's `Traced` for a call."""
    call, whole = planned(executor, args, kwargs)
    trace = lambda platforms: compiled_for(executor, whole, call, platforms).trace(*whole.inputs(call.leaves))
    return stages.traced(trace, _trees(whole, call), _adapter(executor, whole, call.spec, args, kwargs))


def _trees(whole: SingleGraphPlan, call: Call) -> tuple[Any, Any] | None:
    """The pytrees of the arguments and the result. None if the program also reads or updates state."""
    if not call.is_plain or whole.kept is not None or not whole.changes.returns_only_arrays:
        return None
    args, kwargs = call.as_given()
    is_kept = lambda arg: type(arg) is not StaticArg
    given = tuple(filter(is_kept, args)), {name: arg for name, arg in kwargs.items() if is_kept(arg)}
    is_input = lambda x: is_traced(x) or (type(x) is bool and not call.has_static_bools)
    tree = jax.tree.structure(jax.tree.map(lambda x: x if is_input(x) else None, given))
    return (tree, whole.changes.result_tree) if tree.num_leaves == len(call.leaves) else None


def program_for(executor: Executor, whole: SingleGraphPlan, call: Call, platforms: Sequence[str]) -> Program:
    """A call's program for its arguments' devices, which may be absent, or for other `platforms`.

    Raises NotImplementedError unless that is one XLA program.
    """
    own = Target.named_by(call.leaves) or whole.segment.context.target
    target = own.on_platforms(platforms)
    if executor.options.memory_limit is not None:
        if target.backend is not own.backend:
            raise NotImplementedError(
                f"{executor.name} has a memory_limit, so it cannot be lowered for another platform than that "
                "of its arguments: the limit is checked by compiling for their devices."
            )
        target = own
    program = whole.segment.for_target(target)
    if reasons := program.executable(whole.inputs(call.leaves)).reasons:
        raise _not_whole(executor, reasons)
    return program


def compiled_for(executor: Executor, whole: SingleGraphPlan, call: Call, platforms: Sequence[str]) -> Any:
    """That program as a `jax.jit` of a flat list of arrays."""
    return program_for(executor, whole, call, platforms).jitted(whole.inputs(call.leaves))


def host_work(whole: SingleGraphPlan, body: Any, platforms: Sequence[str]) -> list[str]:
    """The operators of the jaxpr `body` that call back to Python on one of these platforms."""
    callbacks = (
        f"{operator_for(eqn.primitive).name} ({Origin.of(eqn).line or 'unknown line'})"
        for eqn in jaxprs.calls_within({"body": body})
        if "callback" in eqn.primitive.name or eqn.primitive.name == "debug_print"
    )
    return [*dict.fromkeys([*host_calls(whole.segment.after(Stage.REWRITES), platforms), *callbacks])]


def result_types(executor: Executor, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    call, whole = planned(executor, args, kwargs)
    placement = whole.segment.placement._replace(donated=())
    types = placement.jit(whole.segment.recorded, executor.name).eval_shape(*whole.inputs(call.leaves))
    return whole.changes.result_alone(types, call.objects())


def planned(executor: Executor, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Call, SingleGraphPlan]:
    """The call and its graph. Raises NotImplementedError if the function needs its values."""

    def attempt() -> tuple[Call, SingleGraphPlan]:
        call = executor.call(args, kwargs)
        return call, _whole_plan(executor, call)

    return executor.retrying(attempt)


def _whole_plan(executor: Executor, call: Call) -> SingleGraphPlan:
    plan = executor.plan_for(call)
    if (whole := plan.record_without_values(call, ahead=True)) is None:
        state = plan_state(plan)
        guards = (f"it decides by a value ({guard.line})" for guard in state.guards)
        raise _not_whole(executor, [next(filter(None, (plan.needs_values, *guards, *state.fallbacks)))])
    return whole


def _not_whole(executor: Executor, reasons: Sequence[str]) -> Exception:
    return NotImplementedError(f"{executor.name} is not one XLA program, because {'; '.join(reasons)}.")


def _adapter(
    executor: Executor, whole: SingleGraphPlan, spec: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> stages.Adapter:
    count, is_static = len(args), executor.options.static.has
    static_args = {index: arg for index, arg in enumerate(args) if is_static(index, count)}
    static_kwargs = {name: value for name, value in kwargs.items() if is_static(name, count)}

    def run(executable: Callable[..., Sequence[Any]], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) == count - len(static_args):  # JAX's executables are called without static arguments
            given = iter(args)
            args = tuple(
                static_args[index] if index in static_args else next(given) for index in range(count)
            )
        call = executor.call(args, static_kwargs | kwargs)
        if call.spec != spec:
            raise TypeError(
                f"{executor.name} was compiled for arguments of another structure: a different number of "
                "them, other static values, or a model that has changed since. Lower it again."
            )
        return call.deliver(whole.changes, executable(*whole.inputs(call.leaves)))

    return run
