"""Entering the bodies of jit, scan, while, cond and checkpoint, so that keys see the operators inside.

With concrete values a body is run here, turn by turn. Under tracing it is traced again through the scope
and bound as before, which keeps what the primitive means to JAX: its loop, its policy, its shardings.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax

from tracedispatch._jax import bodies, core, jaxprs
from tracedispatch._jax.core import Primitive, set_current_trace
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch._util.lru import Recent
from tracedispatch.dispatch.context import in_iteration, names_here
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import Operator, Params, operator_for
from tracedispatch.dispatch.replay import replay, replay_for
from tracedispatch.dispatch.table import registry
from tracedispatch.dispatch.value_bodies import rebind_with_values
from tracedispatch.dispatch.values import any_wrapped, plain, sliceable, typed

if TYPE_CHECKING:
    from tracedispatch.dispatch.scope import Scope

Values = Sequence[Any]

_LOOPS = ("scan", "while")
_SMALL_BODY = 24


def operators_within(params: Params) -> Iterator[Operator]:
    """Every operator in the bodies among `params`, at any depth."""
    return (operator_for(eqn.primitive) for eqn in jaxprs.calls_within(params))


def enter(scope: Scope, primitive: Primitive, args: Values, params: Params) -> Values:
    """Run a primitive that has bodies, with their operators going through `scope`."""
    if scope.ambient is not None and _is_worth_compiling(params):
        return _compiled_within(scope, primitive, args, params)
    if bodies.is_plain_jit(primitive, params) and (scope.concrete or not jaxprs.must_stay_compiled(params)):
        return _run(scope, params["jaxpr"], args)
    # The bookkeeping here is not the program's, and no key sees it unless a mode asks to.
    is_seen = scope.concrete and any(mode.bookkeeping for mode in scope.state.held.get(Key.Python, ()))
    with set_current_trace(scope if is_seen else scope.beneath):
        if scope.concrete:
            placement = jaxprs.placement_for([(primitive, params)]) if jax.device_count() > 1 else None
            with placement(args) if placement else contextlib.nullcontext():
                return run_concretely(functools.partial(_run, scope), primitive, args, params)
        carry = functools.partial(scope.carry, gradients=primitive.name not in bodies.WITH_OWN_RULES)
        traced = lambda body: carry(functools.partial(_in_loop if primitive.name in _LOOPS else replay, body))
        rebind = rebind_with_values if scope.state.values and any_wrapped(args) else bodies.rebind
        return rebind(primitive, args, params, traced)


def _is_worth_compiling(params: Params) -> bool:
    calls = list(itertools.islice(jaxprs.calls_within(params), _SMALL_BODY))
    return core.is_hashable(params) and (len(calls) == _SMALL_BODY or "length" in params)


def _compiled_within(scope: Scope, primitive: Primitive, args: Values, params: Params) -> Values:
    def compiled() -> Any:
        donated = [index for index, flag in enumerate(params.get("donated_invars", ())) if flag]
        run = scope.carry(lambda *arrays: jaxprs.bind_equation(primitive, arrays, params))
        return jax.jit(run, donate_argnums=donated)

    key = primitive, *params.items(), scope.ambient, names_here(), registry.version
    with set_current_trace(core.eval_trace):
        return _compiled.get(key, compiled)(*args)  # type: ignore[no-any-return]


_compiled: Recent[Any] = Recent(64)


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
    results = run(params["jaxpr"], bodies.place(args, params, "in", plain))
    return bodies.place(results, params, "out", plain)


def _cond(run: Runner, args: Values, params: Params) -> Values:
    branches, index = params["branches"], int(plain(args[0]))
    return run(branches[index if 0 <= index < len(branches) else -1], args[1:])


def _while(run: Runner, args: Values, params: Params) -> Values:
    middle = params["cond_nconsts"]
    end = middle + params["body_nconsts"]
    test_consts, body_consts, carry = args[:middle], args[middle:end], args[end:]
    for turn in itertools.count():
        with in_iteration(turn):
            going = plain(run(params["cond_jaxpr"], [*test_consts, *carry])[0])
            if not (going.any() if going.ndim else going):
                break
            stepped = run(params["body_jaxpr"], [*body_consts, *carry])
        # Under vmap each element has its own test, and one that has finished keeps its value.
        carry = [_where_leading(going, *pair) for pair in zip(stepped, carry)] if going.ndim else stepped
    return carry


def _where_leading(mask: Any, new: Any, old: Any) -> Any:
    return lax.select(lax.broadcast_in_dim(mask, new.shape, range(mask.ndim)), plain(new), plain(old))


def _scan(run: Runner, args: Values, params: Params) -> Values:
    body, length = params["jaxpr"], params["length"]
    consts, carries = bodies.scan_layout(params)
    carry, xs = args[consts : consts + carries], [sliceable(x) for x in args[consts + carries :]]
    turns: list[Values] = [()] * length
    for turn in reversed(range(length)) if params["reverse"] else range(length):
        slices = jax.tree.map(functools.partial(lax.dynamic_index_in_dim, index=turn, keepdims=False), xs)
        with in_iteration(turn):
            results = run(body, [*args[:consts], *carry, *slices])
        carry, turns[turn] = results[:carries], [plain(y) for y in results[carries:]]
    if length == 0:
        return [*carry, *(lax.empty((0, *aval.shape), aval.dtype) for aval in body.out_avals[carries:])]
    return [*carry, *map(jnp.stack, zip(*turns))]


def _linear_solve(run: Runner, args: Values, params: Params) -> Values:
    return run(*bodies.solver(args, params))


def _compute_on(run: Runner, args: Values, params: Params) -> Values:
    results = zip(map(plain, run(params["jaxpr"], args)), params["out_memory_spaces"])
    return [x if core.typeof(x).memory_space == space else jax.device_put(x, space) for x, space in results]


_RULES = {
    "jit": _jit,
    "compute_on": _compute_on,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    "custom_linear_solve": _linear_solve,
}
