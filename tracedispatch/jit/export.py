"""A call as StableHLO that plain JAX can load."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from tracedispatch._jax import nnx
from tracedispatch.capture.plan import SingleGraphPlan
from tracedispatch.capture.state.call import Call
from tracedispatch.capture.state.values import is_traced
from tracedispatch.jit import ahead
from tracedispatch.jit.executor import Executor

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def export(executor: Executor, args: Sequence[Any], kwargs: dict[str, Any], platforms: Any) -> Any:
    platforms = _read_platforms(platforms)
    if executor.options.memory_limit is not None:
        raise NotImplementedError(
            f"{executor.name} cannot be exported with a memory_limit, because whoever loads an export "
            "compiles it anew. Export it from a td.jit without one."
        )
    call, whole = ahead.planned(executor, args, kwargs)
    program = ahead.compiled_for(executor, whole, call, platforms)
    if work := ahead.host_work(whole, program.trace(*ahead.inputs_for(whole, call)).jaxpr, platforms):
        raise NotImplementedError(f"{executor.name} cannot be exported, because {work[0]} needs Python.")
    names = _state_names(call)
    updates = _updates(executor, call, whole, names)

    def exported(*given: Any, **named: Any) -> Any:
        state, given = (given[0], given[1:]) if names else ({}, given)
        leaves = [*jax.tree.leaves((given, named)), *call.leaves[call.plain :]]
        for index, name in names.items():
            leaves[index] = state[name]
        outputs = program(*whole.inputs(leaves))
        result = whole.changes.result_alone(outputs, call.objects())
        return (result, state | {name: outputs[at] for name, at in updates.items()}) if updates else result

    exported.__name__ = executor.name
    args, kwargs = _plain_arguments(call)
    first = [state_of(call)] if names else []
    return jax.export.export(jax.jit(exported), platforms=platforms)(*first, *args, **kwargs)


def _read_platforms(platforms: Any) -> tuple[str, ...]:
    if platforms is None:
        return (jax.export.default_export_platform(),)
    names = [platforms] if isinstance(platforms, str) else list(platforms)
    if not names or not all(name in _PLATFORMS for name in names):
        raise ValueError(f"platforms must be some of {', '.join(_PLATFORMS)}, got {platforms!r}.")
    return tuple(dict.fromkeys(names))


def _state_names(call: Call) -> dict[int, str]:
    """The leaves that are in NNX objects among the arguments."""
    places = [*enumerate(call.places())][call.plain :]
    return {index: place.name for index, place in places if place.argument is not None}


def state_of(call: Call) -> dict[str, Any]:
    return {name: call.leaves[index] for index, name in _state_names(call).items()}


def _updates(executor: Executor, call: Call, whole: SingleGraphPlan, names: dict[int, str]) -> dict[str, int]:
    """The output that replaces each entry of the state."""
    holders, objects = call.holder_names(), call.objects()
    indices = {id(source): call.plain + number for number, source in enumerate(call.sources)}
    written = {holder: names.get(indices.get(id(objects[holder]), -1)) for holder, _ in whole.changes.writes}
    for holder, _ in whole.changes.edited:
        if written.get(holder) is None:
            raise NotImplementedError(
                f"{executor.name} cannot be exported, because it changes {holders[holder]}. An export can "
                "update only the variables of NNX objects that are passed as arguments."
            )
    return {str(written[holder]): output for holder, output in whole.changes.writes}


def _plain_arguments(call: Call) -> tuple[list[Any], dict[str, Any]]:
    """An argument that is static or an NNX object is left out. Within another argument, it becomes None."""
    args, kwargs = call.as_given()
    is_kept = lambda arg: is_traced(arg) or not (nnx.is_object(arg) or jax.tree_util.all_leaves([arg]))
    arrays = lambda arg: jax.tree.map(lambda x: x if is_traced(x) else None, arg, is_leaf=nnx.is_object)
    return [arrays(x) for x in args if is_kept(x)], {k: arrays(x) for k, x in kwargs.items() if is_kept(x)}
