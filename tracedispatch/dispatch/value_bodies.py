"""Carrying values through loops and branches under tracing, where JAX must get arrays.

A value goes in as the pytree that it is. It stays a value in a loop's carry if each iteration gives it back
with the same structure, and after a branch if all branches agree. Otherwise it becomes a plain array there.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
from jax import lax

from tracedispatch._jax import bodies, core, partitioning
from tracedispatch._jax.core import Primitive
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch.dispatch.operator import Params
from tracedispatch.dispatch.values import (
    Updated,
    Value,
    ValueTracer,
    any_wrapped,
    plain,
    sliceable,
    type_of,
    typed,
    unwrap,
)

Values = Sequence[Any]
Enter = Callable[[Jaxpr], Callable[..., list[Any]]]
"""Gives the function that runs a body through the scope."""


def rebind_with_values(primitive: Primitive, args: Values, params: Params, enter: Enter) -> Values:
    def run(body: Jaxpr, *values: Any) -> list[Any]:
        inputs = [typed(value, aval) for value, aval in zip(values, body.in_avals)]
        return [unwrap(result) for result in enter(body)(*inputs)]

    if primitive.name == "scan":
        results = _scan(run, args, params)
    elif primitive.name == "while" and not bodies.while_loop(args, params).test.out_avals[0].shape:
        results = _while(run, args, params)
    elif primitive.name == "cond" and not bodies.branches_by_platform(params):
        results = _cond(run, args, params)
    elif primitive.name in ("remat2", "closed_call", "eval_jaxpr"):
        results = _call(run, primitive, args, params)
    else:
        return bodies.rebind(primitive, [plain(arg) for arg in args], params, enter)  # type: ignore[no-any-return]
    avals, _ = core.abstract_eval(primitive, [core.typeof(arg) for arg in args], params)
    return [typed(result, aval) for result, aval in zip(results, avals)]


def _forwarded_by(body: Jaxpr) -> dict[int, int]:
    """For each output that is just one of the body's inputs, the position of that input."""
    origins = {id(var): position for position, var in enumerate(body.invars)}
    for eqn in body.eqns:
        for result, operand in _forwarded(eqn.primitive, len(eqn.invars), eqn.params).items():
            if id(eqn.invars[operand]) in origins:
                origins[id(eqn.outvars[result])] = origins[id(eqn.invars[operand])]
    return {at: origins[id(var)] for at, var in enumerate(body.outvars) if id(var) in origins}


def _forwarded(primitive: Primitive, count: int, params: Params) -> dict[int, int]:
    """For each result that is just one of the call's `count` operands, the position of that operand."""
    if primitive.name in ("jit", "remat2", "closed_call", "eval_jaxpr"):
        return _forwarded_by(bodies.called_body(primitive, params))
    if primitive.name == "scan":
        body = (loop := bodies.scan(range(count), params)).body
        is_kept = lambda at, origin: origin == loop.carry[at] if at < len(loop.carry) else origin in loop.xs
    elif primitive.name == "shard_map":
        body, (_, in_specs, out_specs) = bodies.body_of(params), partitioning.manual(params)
        is_kept = lambda at, origin: out_specs[at] == in_specs[origin]
    else:
        return {}
    return {at: origin for at, origin in _forwarded_by(body).items() if is_kept(at, origin)}


def forwarded_values(primitive: Primitive, args: Values, params: Params) -> dict[int, Any]:
    """The values that a call returns untouched, by their positions among its results.

    NNX's transformations return all of a module's weights, and store them in the module again. If they came
    back materialized, a quantized model would silently become a dense one.
    """
    return _values_among(args, _forwarded(primitive, len(args), params)) if any_wrapped(args) else {}


def _values_among(args: Values, origins: dict[int, int]) -> dict[int, Any]:
    return {at: args[origin] for at, origin in origins.items() if type(args[origin]) is ValueTracer}


def with_forwarded_values(body: Jaxpr, args: Values, results: Values) -> list[Any]:
    """The body ran on `args` made plain. Each result that is an untouched value is put back as that value."""
    kept = _values_among(args, _forwarded_by(body))
    return [kept.get(at, result) for at, result in enumerate(results)]


def _as_arrays(results: Values, unused: Container[int], start: int = 0) -> list[Any]:
    return [core.zeros(type_of(x)) if at in unused else plain(x) for at, x in enumerate(results, start)]


def _structure(value: Any) -> Any:
    leaves, tree = jax.tree.flatten(value)
    return tree, [(leaf.shape, leaf.dtype) for leaf in map(core.typeof, leaves)]


def _like(results: Values, models: Values) -> list[Any]:
    """`results`, made plain wherever `models` are."""
    return [result if isinstance(model, Value) else plain(result) for result, model in zip(results, models)]


def _settled(step: Callable[..., Values], carry: Values, *more: Any) -> list[Any]:
    """`carry` with each value made plain that `step(carry, *more)` does not give back alike."""
    carry = [unwrap(value) for value in carry]
    while any(isinstance(value, Value) for value in carry):
        after = jax.eval_shape(step, carry, *more)
        unstable = [
            isinstance(old, Value) and _structure(old) != _structure(new) for old, new in zip(carry, after)
        ]
        if not any(unstable):
            break
        if any(type(new) is Updated and changes for new, changes in zip(after, unstable)):
            Updated.refuse(" in a loop's carry")
        carry = [plain(value) if changes else value for value, changes in zip(carry, unstable)]
    return carry


def _scan(run: Any, args: Values, params: Params) -> Values:
    loop = bodies.scan(args, params)
    carries, xs = len(loop.carry), [sliceable(x) for x in loop.xs]
    unused = forwarded_values(lax.scan_p, args, params)
    body = lambda carry, slices: run(loop.body, *loop.consts, *carry, *slices)
    slices = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), xs)
    start = _settled(lambda *both: body(*both)[:carries], loop.carry, slices)

    def step(carry: Values, slices: Values) -> tuple[Values, Values]:
        results = body(carry, slices)
        return _like(results[:carries], start), _as_arrays(results[carries:], unused, carries)

    carry, ys = lax.scan(step, start, xs, loop.length, loop.reverse, loop.unroll)
    return [*carry, *ys]


def _while(run: Any, args: Values, params: Params) -> Values:
    loop = bodies.while_loop(args, params)
    body = lambda carry: run(loop.body, *loop.body_consts, *carry)
    going = lambda carry: plain(run(loop.test, *loop.test_consts, *carry)[0])
    start = _settled(body, loop.carry)
    return lax.while_loop(going, lambda carry: _like(body(carry), start), start)


def _cond(run: Any, args: Values, params: Params) -> Values:
    branches = [lambda body=body: run(body, *args[1:]) for body in bodies.branches(params)]
    outcomes = zip(*map(jax.eval_shape, branches))
    models = [
        first if all(_structure(x) == _structure(first) for x in rest) else None for first, *rest in outcomes
    ]
    return lax.switch(plain(args[0]), [lambda branch=branch: _like(branch(), models) for branch in branches])  # type: ignore


def _call(run: Any, primitive: Primitive, args: Values, params: Params) -> Values:
    """The body takes values by closure, which passes their arrays in. Unused zeros keep their places."""
    unused = forwarded_values(primitive, args, params)
    carried = [type(arg) is ValueTracer for arg in args]

    def enter(body: Jaxpr) -> Callable[..., list[Any]]:
        given = lambda inputs: (arg if is_value else x for arg, x, is_value in zip(args, inputs, carried))
        return lambda *inputs: _as_arrays(run(body, *given(inputs)), unused)

    arrays = [core.zeros(arg.aval) if is_value else arg for arg, is_value in zip(args, carried)]
    return bodies.rebind(primitive, arrays, params, enter)  # type: ignore[no-any-return]
