"""Making, reading and replaying jaxprs.

JAX 0.10 has open and closed jaxprs, and later versions one class for both. The functions here take either.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
from jax._src import core, shard_map
from jax._src import linear_util as lu
from jax._src.interpreters import partial_eval as pe

from tracedispatch._jax.core import Aval, Primitive, current_trace, eval_trace
from tracedispatch._jax.placement import COMMITTING, find_mesh, on_the_mesh, running_on

Jaxpr: TypeAlias = Any
Literal: Any = core.Literal


_Closed: Any = getattr(core, "ClosedJaxpr", core.Jaxpr)
_TWO_CLASSES = _Closed is not core.Jaxpr


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, (core.Jaxpr, _Closed))


def constants(jaxpr: Jaxpr) -> Sequence[Any]:
    """The values of `jaxpr.constvars`."""
    return getattr(jaxpr, "consts", ())


def stage_open(
    fn: Callable[..., Sequence[Any]], avals: Sequence[Aval], name: str = "body"
) -> tuple[Jaxpr, list[Any]]:
    """An open jaxpr of `fn`, and the values of its constants."""
    wrapped = lu.wrap_init(lambda *args: list(fn(*args)), debug_info=lu.DebugInfo("jit", name, None, None))
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(wrapped, list(avals))
    return jaxpr, list(consts)


def stage(fn: Callable[..., Sequence[Any]], avals: Sequence[Aval], name: str = "body") -> Jaxpr:
    """Trace a function from arrays to a list of arrays. What it closes over becomes the jaxpr's constants."""
    return _Closed(*stage_open(fn, avals, name))


def stage_hoisted(
    fn: Callable[..., Sequence[Any]], avals: Sequence[Aval], name: str = "body"
) -> tuple[Jaxpr, list[Any]]:
    """Like `stage`, but what the function closes over is returned, and the jaxpr takes it as first inputs."""
    jaxpr, consts = stage_open(fn, avals, name)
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
    is_eager_map = primitive is shard_map.shard_map_p and _evaluates(trace := current_trace())
    # A tracer here carries a `td.Value`, which `jax.jit` cannot take. The dispatcher comes back with arrays.
    is_eager_map = is_eager_map and not any(isinstance(arg, core.Tracer) for arg in args)
    if is_eager_map and not getattr(trace, "opens_shard_maps", False):
        # Eager shard_map supports less than the compiled one that this equation was made for.
        carry = getattr(trace, "carry", lambda fn: fn)
        run = jax.jit(carry(lambda *xs: list(primitive.bind(*xs, **primitive.get_bind_params(params)))))
        with core.set_current_trace(eval_trace):
            return list(run(*args))
    commits = primitive.name in COMMITTING and _evaluates(current_trace())
    if commits and primitive.name == "new_ref":
        return [primitive.bind(*on_the_mesh(args, args), **params)]
    out = primitive.bind(*args, **primitive.get_bind_params(params))
    results = list(out) if primitive.multiple_results else [out]
    return on_the_mesh(results, args) if commits else results


def expand(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """What a `call_hi_primitive` computes, by other primitives."""
    return list(primitive.to_lojax(*args, **params))


def calls_within(params: dict[str, Any]) -> Iterator[Any]:
    """Every equation in the bodies among `params`, at any depth."""
    pending, seen = list(nested(params)), set()
    while pending:
        if id(body := pending.pop()) not in seen:
            seen.add(id(body))
            for eqn in body.eqns:
                yield eqn
                pending.extend(nested(eqn.params))


def placement_for(calls: Iterable[tuple[Primitive, dict[str, Any]]]) -> Callable[[Sequence[Any]], Any] | None:
    """For a program of these calls, a function from its arguments to the scope that it must be run in.

    None if it needs none, as nearly all programs do.
    """
    every = [
        call
        for outer in calls
        for call in (outer, *((e.primitive, e.params) for e in calls_within(outer[1])))
    ]
    if COMMITTING.isdisjoint(primitive.name for primitive, _ in every):
        return None
    mesh = find_mesh(value for _, params in every for value in params.values())
    return lambda args: running_on(find_mesh(args) or mesh)


def must_stay_compiled(params: dict[str, Any]) -> bool:
    """Whether a `jit` may fail if its equations go one by one to an eager transformation, such as `grad`."""
    return jax.device_count() > 1 and any(eqn.primitive.name in COMMITTING for eqn in calls_within(params))


def _evaluates(trace: Any) -> bool:
    return trace is eval_trace or getattr(trace, "concrete", False)
