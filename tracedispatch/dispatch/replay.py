"""Replaying a jaxpr's equations, from a form that is prepared once for each jaxpr."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from tracedispatch._jax import bodies, core, jaxprs
from tracedispatch._jax.core import Primitive, set_current_trace
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch._jax.primitives import is_leaf_equation
from tracedispatch._jax.source import Origin, current_names, current_settings, scope_names
from tracedispatch.dispatch.context import MARK
from tracedispatch.dispatch.handlers import run_handlers
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.scope import Scope

Values = Sequence[Any]


class _Step(NamedTuple):
    primitive: Primitive
    params: Params
    origin: Origin | None
    """None where replaying it would change nothing, as in the bodies of `jax.numpy`'s own functions."""
    is_leaf: bool
    """Whether a mode can be handed the equation as it is, if its operator is one of JAX's."""
    avals: list[Any]
    reads: list[int]
    writes: list[int]
    frees: list[int]


def _origin(eqn: Any) -> Origin | None:
    origin = Origin.of(eqn)
    if origin.line is None:
        if not origin.name_stack.stack and origin.settings is current_settings():
            return None
        return origin._replace(traceback=None)  # so that the caller's line shows through
    return origin


def _is_leaf(eqn: Any) -> bool:
    is_leaf = is_leaf_equation(eqn.primitive, eqn.params) and eqn.primitive.name not in bodies.WITH_BODIES
    is_low = not eqn.primitive.is_high(*(atom.aval for atom in eqn.invars), **eqn.params)
    is_guarded = any(name.startswith(MARK) for name in scope_names(eqn.source_info.name_stack.stack))
    return is_leaf and is_low and not is_guarded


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
        self.steps = []
        for eqn in jaxpr.eqns:
            avals, reads, writes = (
                [var.aval for var in eqn.outvars],
                map(slot, eqn.invars),
                map(slot, eqn.outvars),
            )
            self.steps.append(
                _Step(eqn.primitive, eqn.params, _origin(eqn), _is_leaf(eqn), avals, [*reads], [*writes], [])
            )
        self.placement = jaxprs.placement_for((eqn.primitive, eqn.params) for eqn in jaxpr.eqns)
        self.outputs = [slot(atom) for atom in jaxpr.outvars]
        needed = set(self.outputs)
        for step in reversed(self.steps):
            step.frees.extend({*step.reads, *step.writes} - needed)
            needed.update(step.frees)

    @functools.cached_property
    def slots_on_device(self) -> list[Any]:
        """With the scalars as arrays, which saves a transfer on each eager call."""
        with set_current_trace(core.eval_trace):
            is_scalar = lambda value: (
                type(value) is core.HostArray and not value.shape and value.dtype != jax.dtypes.float0
            )
            given_away = set(self.outputs)  # the caller may delete or donate these
            return [
                core.as_array(value) if is_scalar(value) and number not in given_away else value
                for number, value in enumerate(self.slots)
            ]


_programs: weakref.WeakKeyDictionary[Jaxpr, _Program] = weakref.WeakKeyDictionary()


def replay(jaxpr: Jaxpr, *args: Any) -> list[Any]:
    """Bind each equation of a body under the current trace."""
    return replay_for(jaxpr, args, None)


def replay_for(jaxpr: Jaxpr, args: Values, scope: Scope | None) -> list[Any]:
    """With a `scope`, calls go to it whatever the current trace, and leaves go straight to its mode."""
    program = _programs.get(jaxpr)
    if program is None:
        program = _programs[jaxpr] = _Program(jaxpr)
    if program.placement is None:
        return _run(program, args, scope)
    with program.placement(args):
        return _run(program, args, scope)


def _run(program: _Program, args: Values, scope: Scope | None) -> list[Any]:
    slots = (program.slots if scope is None else program.slots_on_device).copy()
    for number, arg in zip(program.inputs, args):
        slots[number] = arg
    for step in program.steps:
        operands = [slots[number] for number in step.reads]
        if step.origin is None:
            results = _call(step, operands, scope)
        else:
            with step.origin.located(current_names()), step.origin.configured():
                results = _call(step, operands, scope)
        for number, result in zip(step.writes, results):
            slots[number] = result
        for number in step.frees:
            slots[number] = None
    return [slots[number] for number in program.outputs]


def _call(step: _Step, operands: list[Any], scope: Scope | None) -> Values:
    if scope is None:
        return jaxprs.bind_equation(step.primitive, operands, step.params)
    if step.is_leaf and type(op := scope.operator_for(step.primitive)) is Operator:
        out = run_handlers(scope, op, operands, step.params, step.avals, Key.Python)
        return (out,) if op.has_one_result else out  # type: ignore[no-any-return]
    with set_current_trace(scope):
        return jaxprs.bind_equation(step.primitive, operands, step.params)
