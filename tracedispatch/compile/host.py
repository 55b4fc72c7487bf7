"""Running on the CPU the operators that another device cannot compile, from inside that device's program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax.core import Aval, Primitive
from tracedispatch._jax.primitives import define_primitive, has_lowering
from tracedispatch._jax.source import Origin
from tracedispatch.dispatch.operator import Operator, Params, operator_for
from tracedispatch.graph.graph import Graph
from tracedispatch.modes.mode import Mode

_DEVICES = ("gpu", "tpu")


def needs_host(primitive: Primitive, avals: Sequence[Aval], params: Params, platforms: Sequence[str]) -> bool:
    """Whether the CPU can compile a call that one of `platforms` cannot."""
    can = functools.partial(has_lowering, primitive, avals, params)
    return not all(map(can, platforms)) and can("cpu") and not any(jaxprs.nested(params))


def host_calls(graph: Graph, platforms: Sequence[str] = _DEVICES) -> Iterator[str]:
    """The operators of a graph, at any depth, that one of `platforms` leaves to the CPU."""
    for node in graph.nodes:
        if needs_host(node.op.primitive, [atom.aval for atom in node.inputs], node.params, platforms):
            yield f"{node.op.name} ({node.origin.line or 'unknown line'})"
        for eqn in jaxprs.calls_within(node.params):
            if needs_host(eqn.primitive, [var.aval for var in eqn.invars], eqn.params, platforms):
                line = Origin.of(eqn).inside(node.origin).line
                yield f"{operator_for(eqn.primitive).name} ({line or 'unknown line'})"


class HostFallback(Mode):
    """Wraps each such operator in one that is itself where it has a lowering, and a callback elsewhere."""

    def dispatch(self, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        arrays, flat_params = op.pack(args, params)
        if not needs_host(op.primitive, [*map(core.typeof, arrays)], flat_params, _DEVICES):
            return op(*args, **params)
        results = _on_host().bind(*arrays, call=_Call(op.primitive, tuple(flat_params.items())))
        return results if op.primitive.multiple_results else results[0]


class _Call(NamedTuple):
    primitive: Primitive
    params: tuple[tuple[str, Any], ...]

    def run(self, *args: Any) -> list[Any]:
        return jaxprs.bind_equation(self.primitive, args, dict(self.params))

    def types(self, avals: Sequence[Aval]) -> list[Aval]:
        return core.abstract_eval(self.primitive, list(avals), dict(self.params))[0]

    def run_on_cpu(self, *args: Any) -> list[np.ndarray]:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            return [*map(np.asarray, self.run(*map(np.asarray, args)))]


def _for_platform(platform: str | None, _: bool) -> Callable[..., Any]:
    def run(*args: Any, call: _Call) -> Any:
        avals = [*map(core.typeof, args)]
        if platform and has_lowering(call.primitive, avals, dict(call.params), platform):
            return call.run(*args)
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in call.types(avals)]
        return jax.pure_callback(call.run_on_cpu, shapes, *args)

    return run


def _differentiable(params: Params) -> Callable[..., Any]:
    call = params["call"]
    run = jax.custom_jvp(lambda *args: _on_host().bind(*args, call=call))
    run.defjvp(HostFallback()(lambda primals, tangents: jax.jvp(call.run, primals, tangents)))
    return run


def _batched(args: Sequence[Any], axes: Sequence[Any], *, call: _Call) -> tuple[Any, list[int]]:
    results = HostFallback()(jax.vmap(call.run, tuple(axes)))(*args)
    return results, [0] * len(results)


@functools.cache
def _on_host() -> Primitive:
    return define_primitive(
        "on_host",
        multiple_results=True,
        shapes=lambda *avals, call: call.types(avals),
        eager=lambda *args, call: jax.jit(functools.partial(_on_host().bind, call=call))(*args),
        differentiable=_differentiable,
        batched=_batched,
        for_platform=_for_platform,
    )
