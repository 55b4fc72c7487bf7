"""Entering the bodies of jit, scan, while, cond and checkpoint, so that keys see the operators inside.

With concrete values a body is run here, turn by turn. Under tracing it is traced again through the scope
and bound as before, which keeps what the primitive means to JAX: its loop, its policy, its shardings.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from tracedispatch._jax import bodies, core, jaxprs
from tracedispatch._jax.core import Primitive, set_current_trace
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch._jax.source import Origin, current_names
from tracedispatch.dispatch.operator import Operator, Params, operator_for

if TYPE_CHECKING:
    from tracedispatch.dispatch.scope import Scope

Values = Sequence[Any]


class _Step(NamedTuple):
    primitive: Primitive
    params: Params
    origin: Origin
    reads: list[int]
    writes: list[int]
    frees: list[int]


class _Program:
    """A jaxpr with its variables numbered, ready to be run many times."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.slots: list[Any] = []
        numbers: dict[Any, int] = {}

        def slot(atom: Any, value: Any = None) -> int:
            if isinstance(atom, jaxprs.Literal):
                value = atom.val
            elif atom in numbers:
                return numbers[atom]
            else:
                numbers[atom] = len(self.slots)
            self.slots.append(value)
            return len(self.slots) - 1

        for var, value in zip(jaxpr.constvars, jaxprs.constants(jaxpr)):
            slot(var, value)
        self.inputs = [slot(var) for var in jaxpr.invars]
        self.steps = [
            _Step(e.primitive, e.params, Origin.of(e), [*map(slot, e.invars)], [*map(slot, e.outvars)], [])
            for e in jaxpr.eqns
        ]
        self.outputs = [slot(atom) for atom in jaxpr.outvars]
        needed = set(self.outputs)
        for step in reversed(self.steps):
            step.frees.extend({*step.reads, *step.writes} - needed)
            needed.update(step.frees)


_programs: weakref.WeakKeyDictionary[Jaxpr, _Program] = weakref.WeakKeyDictionary()


def replay(jaxpr: Jaxpr, *args: Any) -> list[Any]:
    """Bind each equation of a body under the current trace."""
    program = _programs.get(jaxpr)
    if program is None:
        program = _programs[jaxpr] = _Program(jaxpr)
    slots = program.slots.copy()
    for number, arg in zip(program.inputs, args, strict=True):
        slots[number] = arg
    names = current_names()
    for primitive, params, origin, reads, writes, frees in program.steps:
        with origin.located(names), origin.configured():
            results = jaxprs.bind_equation(primitive, [slots[number] for number in reads], params)
        for number, result in zip(writes, results):
            slots[number] = result
        for number in frees:
            slots[number] = None
    return [slots[number] for number in program.outputs]


def operators_within(params: Params) -> Iterator[Operator]:
    """Every operator in the bodies among `params`, at any depth."""
    pending, seen = list(jaxprs.nested(params)), set()
    while pending:
        if id(body := pending.pop()) not in seen:
            seen.add(id(body))
            for eqn in body.eqns:
                yield operator_for(eqn.primitive)
                pending.extend(jaxprs.nested(eqn.params))


def enter(scope: Scope, primitive: Primitive, args: Values, params: Params) -> Values:
    """Run a primitive that has bodies, with their operators going through `scope`."""
    with set_current_trace(scope.beneath):  # the bookkeeping here is not the program's, and no key sees it
        if bodies.is_plain_jit(primitive, params):
            return _run(scope, params["jaxpr"], args)
        if scope.concrete:
            return run_concretely(functools.partial(_run, scope), primitive, args, params)
        carry = functools.partial(scope.carry, gradients=primitive.name not in bodies.WITH_OWN_RULES)
        return bodies.rebind(primitive, args, params, lambda body: carry(functools.partial(replay, body)))


def _run(scope: Scope, body: Jaxpr, args: Values) -> list[Any]:
    with set_current_trace(scope):
        results = replay(body, *args)
    return [core.as_array(result) for result in results]


Runner = Callable[[Jaxpr, Values], list[Any]]


def run_concretely(run: Runner, primitive: Primitive, args: Values, params: Params) -> Values:
    """Do what a primitive with bodies does, calling `run(body, args)` each time that a body executes."""

    def run_typed(body: Jaxpr, values: Values) -> list[Any]:
        return run(body, [core.match_weak_type(value, aval) for value, aval in zip(values, body.in_avals)])

    rule = _RULES.get(primitive.name)
    if rule is None:
        results: Values = run_typed(bodies.called_body(primitive, params), args)
    else:
        results = rule(run_typed, args, params)
    avals, _ = core.abstract_eval(primitive, [core.typeof(arg) for arg in args], params)
    return [core.match_weak_type(core.as_array(result), aval) for result, aval in zip(results, avals)]


def _jit(run: Runner, args: Values, params: Params) -> Values:
    return bodies.place(run(params["jaxpr"], bodies.place(args, params, "in")), params, "out")


def _cond(run: Runner, args: Values, params: Params) -> Values:
    branches, index = params["branches"], int(args[0])
    return run(branches[index if 0 <= index < len(branches) else -1], args[1:])


def _while(run: Runner, args: Values, params: Params) -> Values:
    middle = params["cond_nconsts"]
    end = middle + params["body_nconsts"]
    test_consts, body_consts, carry = args[:middle], args[middle:end], args[end:]
    while True:
        (going,) = run(params["cond_jaxpr"], [*test_consts, *carry])
        if not np.any(np.asarray(going)):
            return carry
        stepped = run(params["body_jaxpr"], [*body_consts, *carry])
        # Under vmap each element has its own test, and one that has finished keeps its value.
        carry = (
            [_where_leading(going, new, old) for new, old in zip(stepped, carry)] if going.ndim else stepped
        )


def _where_leading(mask: Any, new: Any, old: Any) -> Any:
    return lax.select(lax.broadcast_in_dim(mask, new.shape, range(mask.ndim)), new, old)


def _scan(run: Runner, args: Values, params: Params) -> Values:
    body, length = params["jaxpr"], params["length"]
    consts, carries = bodies.scan_layout(params)
    carry, xs = args[consts : consts + carries], args[consts + carries :]
    turns: list[Values] = [()] * length
    for turn in reversed(range(length)) if params["reverse"] else range(length):
        slices = [lax.dynamic_index_in_dim(x, turn, keepdims=False) for x in xs]
        results = run(body, [*args[:consts], *carry, *slices])
        carry, turns[turn] = results[:carries], results[carries:]
    if length == 0:
        return [*carry, *(lax.empty((0, *aval.shape), aval.dtype) for aval in body.out_avals[carries:])]
    return [*carry, *map(jnp.stack, zip(*turns))]


def _linear_solve(run: Runner, args: Values, params: Params) -> Values:
    return run(*bodies.solver(args, params))


_RULES = {"jit": _jit, "cond": _cond, "while": _while, "scan": _scan, "custom_linear_solve": _linear_solve}
