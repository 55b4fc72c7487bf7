"""Carrying values through loops and branches under tracing, where JAX must get arrays.

A value goes in as the pytree that it is. It stays a value in a loop's carry if each iteration gives it back
with the same structure, and after a branch if all branches agree. Otherwise it becomes a plain array there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from tracedispatch._jax import bodies, core
from tracedispatch._jax.core import Primitive
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch.dispatch.operator import Params
from tracedispatch.dispatch.values import Value, ValueTracer, plain, sliceable, typed, unwrap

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
        carry = [plain(value) if changes else value for value, changes in zip(carry, unstable)]
    return carry


def _scan(run: Any, args: Values, params: Params) -> Values:
    loop = bodies.scan(args, params)
    carries, xs = len(loop.carry), [sliceable(x) for x in loop.xs]
    body = lambda carry, slices: run(loop.body, *loop.consts, *carry, *slices)
    slices = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), xs)
    start = _settled(lambda *both: body(*both)[:carries], loop.carry, slices)

    def step(carry: Values, slices: Values) -> tuple[Values, Values]:
        results = body(carry, slices)
        return _like(results[:carries], start), [plain(y) for y in results[carries:]]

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
    carried = [type(arg) is ValueTracer for arg in args]

    def enter(body: Jaxpr) -> Callable[..., list[Any]]:
        return lambda *inputs: [
            plain(result)
            for result in run(
                body, *(arg if is_value else x for arg, x, is_value in zip(args, inputs, carried))
            )
        ]

    arrays = [core.zeros(arg.aval) if is_value else arg for arg, is_value in zip(args, carried)]
    return bodies.rebind(primitive, arrays, params, enter)  # type: ignore[no-any-return]
