"""Making, reading and replaying jaxprs.

JAX 0.10 has open and closed jaxprs, and later versions one class for both. The functions here take either.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax._src import core, shard_map
from jax._src import linear_util as lu
from jax._src.interpreters import partial_eval as pe

from tracedispatch._jax.core import Aval, ConcreteArray, Primitive, current_trace, eval_trace

Jaxpr: TypeAlias = Any
Literal: Any = core.Literal

CALLBACKS = ("pure_callback", "io_callback")

_Closed: Any = getattr(core, "ClosedJaxpr", core.Jaxpr)
_TWO_CLASSES = _Closed is not core.Jaxpr


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, (core.Jaxpr, _Closed))


def constants(jaxpr: Jaxpr) -> Sequence[Any]:
    """The values of `jaxpr.constvars`."""
    return getattr(jaxpr, "consts", ())


def _stage(fn: Callable[..., Sequence[Any]], avals: Sequence[Aval], name: str) -> tuple[Jaxpr, list[Any]]:
    wrapped = lu.wrap_init(lambda *args: list(fn(*args)), debug_info=lu.DebugInfo("jit", name, None, None))
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(wrapped, list(avals))
    return jaxpr, list(consts)


def stage(fn: Callable[..., Sequence[Any]], avals: Sequence[Aval], name: str = "body") -> Jaxpr:
    """Trace a function from arrays to a list of arrays. What it closes over becomes the jaxpr's constants."""
    return _Closed(*_stage(fn, avals, name))


def stage_hoisted(
    fn: Callable[..., Sequence[Any]], avals: Sequence[Aval], name: str = "body"
) -> tuple[Jaxpr, list[Any]]:
    """Like `stage`, but what the function closes over is returned, and the jaxpr takes it as first inputs."""
    jaxpr, consts = _stage(fn, avals, name)
    jaxpr = pe.convert_constvars_jaxpr(jaxpr)
    return _Closed(jaxpr, []) if _TWO_CLASSES else jaxpr, consts


def like(original: Jaxpr, jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr`, which has no constants, as open or closed as `original` is."""
    return jaxpr.jaxpr if _TWO_CLASSES and isinstance(original, core.Jaxpr) else jaxpr


def evaluate(jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
    """Run a jaxpr with JAX's own evaluator."""
    return list(core.eval_jaxpr(getattr(jaxpr, "jaxpr", jaxpr), constants(jaxpr), *args))


def nested(params: dict[str, Any]) -> Iterator[Jaxpr]:
    """The jaxprs among an equation's params."""
    for value in params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if is_jaxpr(item):
                yield item


def bind_equation(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """Bind a primitive with the params that its equation holds, and give its results as a list."""
    if primitive is shard_map.shard_map_p and _evaluates(trace := current_trace()):
        # Eager shard_map supports less than the compiled one that this equation was made for.
        carry = getattr(trace, "carry", lambda fn: fn)
        run = jax.jit(carry(lambda *xs: list(primitive.bind(*xs, **primitive.get_bind_params(params)))))
        with core.set_current_trace(eval_trace):
            return list(run(*args))
    out = primitive.bind(*args, **primitive.get_bind_params(params))
    if primitive.name in CALLBACKS:
        return _beside(args, out)
    return list(out) if primitive.multiple_results else [out]


def _beside(args: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """A callback's results, replicated on its arguments' mesh.

    Run on its own, a callback on several devices gives arrays with a sharding that later operators refuse.
    """
    meshes = [getattr(arg.sharding, "mesh", None) for arg in args if type(arg) is ConcreteArray]
    mesh = next((mesh for mesh in meshes if mesh is not None and mesh.size > 1), None)
    if mesh is None or not all(type(result) is ConcreteArray for result in results):
        return list(results)
    everywhere = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    with core.set_current_trace(eval_trace):
        return [jax.device_put(np.asarray(result), everywhere) for result in results]


def _evaluates(trace: Any) -> bool:
    return trace is eval_trace or getattr(trace, "concrete", False)
