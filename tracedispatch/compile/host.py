"""Running on the CPU the operators that another device cannot compile, from inside that device's program."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax.core import Aval, Primitive
from tracedispatch._jax.primitives import has_lowering
from tracedispatch.dispatch.host import call_back
from tracedispatch.dispatch.kernel_call import KernelCall
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.graph.bodies import walk
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import named
from tracedispatch.modes.mode import Mode

_DEVICES = ("gpu", "tpu")


def needs_host(primitive: Primitive, avals: Sequence[Aval], params: Params, platforms: Sequence[str]) -> bool:
    """Whether the CPU can compile a call that one of `platforms` cannot."""
    can = functools.partial(has_lowering, primitive, avals, params)
    return not all(map(can, platforms)) and can("cpu") and not any(jaxprs.nested(params))


def host_calls(graph: Graph, platforms: Sequence[str] = _DEVICES) -> Iterator[str]:
    """The operators of a graph, at any depth, that one of `platforms` must run on the CPU."""
    for node in walk(graph.nodes):
        if needs_host(node.op.primitive, [atom.aval for atom in node.inputs], node.params, platforms):
            yield named(node)


class HostFallback(Mode):
    """Wraps each CPU-only operator so that it lowers as itself on a CPU, and as a callback elsewhere."""

    def dispatch(self, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        arrays, flat_params = op.pack(args, params)
        if not needs_host(op.primitive, [*map(core.typeof, arrays)], flat_params, _DEVICES):
            return op(*args, **params)
        results = _Call(op.primitive, tuple(flat_params.items())).bind(*arrays)
        return results if op.primitive.multiple_results else results[0]


@dataclasses.dataclass(frozen=True)
class _Call(KernelCall):
    primitive: Primitive
    params: tuple[tuple[str, Any], ...]

    def run(self, *args: Any) -> list[Any]:
        return jaxprs.bind_equation(self.primitive, args, dict(self.params))

    def types(self, avals: Sequence[Aval]) -> list[Aval]:
        return core.abstract_eval(self.primitive, list(avals), dict(self.params))[0]

    def run_on_cpu(self, *args: Any) -> list[Any]:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            return self.run(*args)

    def lowered(self, platform: str | None, *arrays: Any) -> list[Any]:
        avals = [*map(core.typeof, arrays)]
        if platform and has_lowering(self.primitive, avals, dict(self.params), platform):
            return self.run(*arrays)
        return call_back(self.run_on_cpu, self.types(avals), arrays)

    def reference(self, *arrays: Any) -> Any:
        run = jax.custom_jvp(lambda *arrays: self.bind(*arrays))
        run.defjvp(HostFallback()(lambda primals, tangents: jax.jvp(self.run, primals, tangents)))
        return run(*arrays)

    def batched(self, arrays: Sequence[Any], axes: Sequence[int | None]) -> Any:
        return HostFallback()(jax.vmap(self.run, tuple(axes)))(*arrays)
