"""Entering the bodies of jit, scan, while, cond and checkpoint, so that keys see the operators inside.

With concrete values a body is run here, iteration by iteration. Under tracing it is traced again through the
scope and bound as before, which keeps what the primitive means to JAX: its loop, its policy, its shardings.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tracedispatch._jax import bodies, core, jaxprs
from tracedispatch._jax.core import Primitive, set_current_trace
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch._util.lru import LRU
from tracedispatch.dispatch.context import in_iteration, names_here
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import Params
from tracedispatch.dispatch.replay import replay, replay_for
from tracedispatch.dispatch.scope import Scope
from tracedispatch.dispatch.table import compilation_key
from tracedispatch.dispatch.value_bodies import forwarded_values, rebind_with_values
from tracedispatch.dispatch.values import any_wrapped, plain, sliceable, typed

Values = Sequence[Any]

_LOOPS = ("scan", "while")
_SMALL_BODY = 24


def enter(scope: Scope, primitive: Primitive, args: Values, params: Params) -> Values:
    """Run a primitive that has bodies, with their operators going through `scope`."""
    results = _entered(scope, primitive, args, params)
    if scope.state.values and (kept := forwarded_values(primitive, args, params)):
        return [kept.get(at, result) for at, result in enumerate(results)]
    return results


def _entered(scope: Scope, primitive: Primitive, args: Values, params: Params) -> Values:
    if scope.ambient is not None and _is_worth_compiling(primitive, params):
        return _compiled_within(scope, primitive, args, params)
    if bodies.is_plain_jit(primitive, params) and (scope.concrete or not jaxprs.must_stay_compiled(params)):
        return _run(scope, bodies.body_of(params), args)
    # The bookkeeping here is not the program's, and no key sees it unless a mode asks to.
    is_seen = scope.concrete and any(mode.bookkeeping for mode in scope.state.held.get(Key.Python, ()))
    with set_current_trace(scope if is_seen else scope.beneath):
        if scope.concrete:
            placement = jaxprs.placement_for([(primitive, params)]) if jax.device_count() > 1 else None
            with placement(args) if placement else contextlib.nullcontext():
                return run_concretely(functools.partial(_run, scope), primitive, args, params)
        # Carried from here, since the names around this call are gone once JAX traces a body.
        run = _in_loop if primitive.name in _LOOPS else replay
        carried = scope.carry(run, gradients=primitive.name not in bodies.WITH_OWN_RULES)
        traced = lambda body: functools.partial(carried, body)
        rebind = rebind_with_values if scope.state.values and any_wrapped(args) else bodies.rebind
        return rebind(primitive, args, params, traced)


def _is_worth_compiling(primitive: Primitive, params: Params) -> bool:
    calls = list(itertools.islice(jaxprs.calls_within(params), _SMALL_BODY))
    return core.is_hashable(params) and (len(calls) == _SMALL_BODY or primitive.name == "scan")


def _compiled_within(scope: Scope, primitive: Primitive, args: Values, params: Params) -> Values:
    def compiled() -> Any:
        run = scope.carry(lambda *arrays: jaxprs.bind_equation(primitive, arrays, params))
        return jax.jit(run, donate_argnums=bodies.donated(params))

    key = primitive, *params.items(), scope.ambient, names_here(), compilation_key()
    with set_current_trace(core.eval_trace):
        return _compiled.get_or_make(key, compiled)(*args)  # type: ignore[no-any-return]


_compiled: LRU[Any] = LRU(64, shared=True)


def _in_loop(body: Jaxpr, *args: Any) -> list[Any]:
    with in_iteration(None):
        return replay(body, *args)


def _run(scope: Scope, body: Jaxpr, args: Values) -> list[Any]:
    if scope.goes_to_mode and scope.parent_trace is core.eval_trace:
        previous = core.swap_trace(core.eval_trace)  # once, and not around each handler
        try:
            results = replay_for(body, args, scope)
        finally:
            core.swap_trace(previous)
    else:
        with set_current_trace(scope):
            results = replay(body, *args)
    for index, result in enumerate(results):
        if type(result) is not core.ConcreteArray:
            with set_current_trace(scope.beneath):
                results[index] = core.as_array(result)
    return results


Runner = Callable[[Jaxpr, Values], list[Any]]


def run_concretely(run: Runner, primitive: Primitive, args: Values, params: Params) -> Values:
    """Do what a primitive with bodies does, calling `run(body, args)` each time that a body executes."""

    def run_typed(body: Jaxpr, values: Values) -> list[Any]:
        return run(body, [typed(value, aval) for value, aval in zip(values, body.in_avals)])

    rule = _RULES.get(primitive.name)
    if rule is None:
        results: Values = run_typed(bodies.called_body(primitive, params), args)
    else:
        results = rule(run_typed, args, params)
    avals, _ = core.abstract_eval(primitive, [core.typeof(arg) for arg in args], params)
    return [typed(result, aval) for result, aval in zip(results, avals)]


def _jit(run: Runner, args: Values, params: Params) -> Values:
    results = run(bodies.body_of(params), bodies.place(args, params, "in", plain))
    return bodies.place(results, params, "out", plain)


def _cond(run: Runner, args: Values, params: Params) -> Values:
    branches, index = bodies.branches(params), int(plain(args[0]))
    return run(branches[index if 0 <= index < len(branches) else -1], args[1:])


def _while(run: Runner, args: Values, params: Params) -> Values:
    test, body, test_consts, body_consts, carry = bodies.while_loop(args, params)
    for index in itertools.count():
        with in_iteration(index):
            going = plain(run(test, [*test_consts, *carry])[0])
            if not (going.any() if going.ndim else going):
                break
            stepped = run(body, [*body_consts, *carry])
        # Under vmap each element has its own test, and one that has finished keeps its value.
        carry = [_where_leading(going, *pair) for pair in zip(stepped, carry)] if going.ndim else stepped
    return carry


def _where_leading(mask: Any, new: Any, old: Any) -> Any:
    return lax.select(lax.broadcast_in_dim(mask, new.shape, range(mask.ndim)), plain(new), plain(old))


def _scan(run: Runner, args: Values, params: Params) -> Values:
    loop = bodies.scan(args, params)
    carry, carries, xs = loop.carry, len(loop.carry), [sliceable(x) for x in loop.xs]
    ys: list[Values] = [()] * loop.length
    for index in loop.order:
        slices = jax.tree.map(functools.partial(lax.dynamic_index_in_dim, index=index, keepdims=False), xs)
        with in_iteration(index):
            results = run(loop.body, [*loop.consts, *carry, *slices])
        carry, ys[index] = results[:carries], [plain(y) for y in results[carries:]]
    if loop.length == 0:
        return [*carry, *(lax.empty((0, *aval.shape), aval.dtype) for aval in loop.body.out_avals[carries:])]
    return [*carry, *map(jnp.stack, zip(*ys))]


def _linear_solve(run: Runner, args: Values, params: Params) -> Values:
    return run(*bodies.solver(args, params))


def _compute_on(run: Runner, args: Values, params: Params) -> Values:
    results = zip(map(plain, run(bodies.body_of(params), args)), bodies.result_memory_spaces(params))
    return [x if core.typeof(x).memory_space == space else jax.device_put(x, space) for x, space in results]


_RULES = {
    "jit": _jit,
    "compute_on": _compute_on,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    "custom_linear_solve": _linear_solve,
}
