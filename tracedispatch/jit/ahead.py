"""Tracing, lowering and compiling a call ahead of time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from tracedispatch._jax import jaxprs, nnx, stages
from tracedispatch._jax.source import Origin
from tracedispatch.capture.plan import SingleGraphPlan
from tracedispatch.capture.state.call import Call, StaticArg
from tracedispatch.capture.state.values import is_traced
from tracedispatch.compile.host import host_calls
from tracedispatch.compile.passes import Stage
from tracedispatch.compile.placing import as_shapes
from tracedispatch.compile.program import Program
from tracedispatch.dispatch.dispatcher import operator_for
from tracedispatch.dispatch.target import Target
from tracedispatch.jit.executor import Executor
from tracedispatch.jit.report import plan_state


def traced(executor: Executor, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """JAX's `Traced` for a call."""
    call, whole = planned(executor, args, kwargs)
    trace = lambda platforms: compiled_for(executor, whole, call, platforms).trace(*inputs_for(whole, call))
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


def inputs_for(whole: SingleGraphPlan, call: Call) -> Sequence[Any]:
    """What a call's program is lowered for. Under `shard=`, those are shapes with the chosen shardings."""
    inputs = whole.inputs(call.leaves)
    return whole.segment.sharded(as_shapes(inputs))[1] if whole.segment.chooses_shardings else inputs


def program_for(executor: Executor, whole: SingleGraphPlan, call: Call, platforms: Sequence[str]) -> Program:
    """A call's program for its arguments' devices, which may be absent, or for other `platforms`.

    Raises NotImplementedError unless that is one XLA program.
    """
    inputs = inputs_for(whole, call)
    segment, _ = whole.segment.sharded(inputs)
    own = Target.named_by(inputs if segment is not whole.segment else call.leaves) or segment.context.target
    target = own.on_platforms(platforms)
    if segment.options.memory_limit is not None:
        if target.backend is not own.backend:
            raise NotImplementedError(
                f"{executor.name} has a memory_limit, so it cannot be lowered for another platform than that "
                "of its arguments: the limit is checked by compiling for their devices."
            )
        target = own
    program = segment.for_target(target)
    if reasons := program.executable(inputs).reasons:
        raise _not_whole(executor, reasons)
    return program


def compiled_for(executor: Executor, whole: SingleGraphPlan, call: Call, platforms: Sequence[str]) -> Any:
    """That program as a `jax.jit` of a flat list of arrays."""
    return program_for(executor, whole, call, platforms).jitted(inputs_for(whole, call))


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
    segment, inputs = whole.segment.sharded(inputs_for(whole, call))
    placement = segment.placement._replace(donated=())
    types = placement.jit(segment.recorded, executor.name).eval_shape(*inputs)
    return whole.changes.result_alone(types, call.objects())


def shardings_for(executor: Executor, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not executor.options.shard:
        raise ValueError(f"td.jit({executor.name}) chooses no shardings. Give it shard=True.")
    call, whole = planned(executor, args, kwargs)
    program, inputs = whole.segment.sharded(inputs_for(whole, call))
    chosen = dict(zip(whole.kept or range(len(inputs)), program.placement.inputs or ()))
    if not chosen:  # there is one device, or the arrays' types have their shardings
        device = jax.sharding.make_single_device_sharding(executor.options.devices[0])
        chosen = {at: getattr(x, "sharding", None) or device for at, x in enumerate(call.leaves)}
    first = next(filter(None, chosen.values()), None)
    unused = NamedSharding(first.mesh, PartitionSpec()) if isinstance(first, NamedSharding) else first
    plain = (chosen.get(at, unused) for at in range(call.plain))
    held = {}
    for at, source in enumerate(call.sources, call.plain):
        held[id(source)] = held[id(call.leaves[at])] = chosen.get(at, unused)

    def within(x: Any) -> Any:
        """Two variables may hold one `ShapeDtypeStruct`, so a variable counts before its value."""
        return jax.tree.map(lambda leaf: held.get(id(x), held.get(id(leaf))), x)

    def of_leaf(x: Any) -> Any:
        if nnx.is_object(x):
            return jax.tree.map(within, x, is_leaf=nnx.is_variable)
        return next(plain) if is_traced(x) else None

    is_static = lambda key: executor.options.static.has(key, len(args))
    of_argument = lambda key, arg: (
        None if is_static(key) else jax.tree.map(of_leaf, arg, is_leaf=nnx.is_object)
    )
    positional = tuple(of_argument(*each) for each in enumerate(args))
    return (
        (positional, {key: of_argument(key, kwargs[key]) for key in sorted(kwargs)}) if kwargs else positional
    )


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
        return call.deliver(whole.changes, executable(*whole.segment.sharded(whole.inputs(call.leaves))[1]))

    return run
