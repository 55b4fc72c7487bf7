"""The Autograd key's fallback: an operator that has a formula runs as a `custom_vjp` made from it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from tracedispatch._jax import core
from tracedispatch._jax.core import set_current_trace
from tracedispatch.autodiff.closures import run_for_backward, run_formula
from tracedispatch.autodiff.resolver import FormulaResolver
from tracedispatch.autodiff.table import DEFAULT, Formula, layers
from tracedispatch.dispatch import defined
from tracedispatch.dispatch.dispatcher import current_scope
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import Operator, Params, is_composite
from tracedispatch.dispatch.table import register_builtin

Forward = Callable[[Sequence[Any], Sequence[bool]], tuple[Sequence[Any], Any, Sequence[Any]]]
"""`forward(arrays, perturbed)` returns the results, a function `backward(saved, cotangents)`, and `saved`."""


def custom_vjp(evaluate: Callable[..., Sequence[Any]], forward: Forward) -> Callable[..., list[Any]]:
    """`evaluate` as a `jax.custom_vjp` with the rule `forward`. A cotangent of None stands for zero."""

    def differentiable(*arrays: Any) -> list[Any]:
        return list(evaluate(*arrays))

    def forward_rule(*primals: Any) -> tuple[list[Any], Any]:
        results, backward, saved = forward([p.value for p in primals], [p.perturbed for p in primals])
        return list(results), jax.tree_util.Partial(functools.partial(backward), list(saved))

    def backward_rule(backward: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(backward([None if isinstance(each, SymbolicZero) else each for each in cotangents]))

    call = jax.custom_vjp(differentiable)
    call.defvjp(forward_rule, backward_rule, symbolic_zeros=True)
    return call


def with_formula(formula: Formula, op: Operator, packed: Params) -> Callable[..., Any]:
    """A function of an operator's arrays whose reverse-mode derivative is the formula's."""
    call = custom_vjp(
        lambda *arrays: run_formula(formula, op, arrays, packed)[0],
        lambda arrays, perturbed: run_for_backward(formula, op, arrays, packed, perturbed),
    )
    return (lambda *arrays: call(*arrays)[0]) if op.has_one_result else call


def apply_table(op: Operator, args: tuple[Any, ...], params: Params) -> Any:
    scope = current_scope()
    arrays, packed = op.pack(args, params)
    avals = [core.typeof(array) for array in arrays]
    resolver = scope.state.held.get(Key.Autograd) or FormulaResolver(DEFAULT)
    formula = resolver.formula(op, avals, packed, None) if any(map(core.is_inexact, avals)) else None
    if formula is None:
        return scope.dispatch_below(Key.Autograd, op, args, params)
    with set_current_trace(scope.with_state(scope.state.without(Key.Autograd)).or_parent):
        return with_formula(formula, op, packed)(*arrays)


def has_own_formula(op: Operator) -> bool:
    """Whether plain `jax.grad` uses this operator's default formula. For a composite it never does."""
    return not is_composite(op) and any(op in layer for layer in layers(DEFAULT))


def own_derivative(op: Operator, params: Params) -> Any:
    def differentiable(*arrays: Any) -> Any:
        formula = FormulaResolver(DEFAULT).formula(op, [core.typeof(array) for array in arrays], params, None)
        if (
            fn := with_formula(formula, op, params) if formula else defined.decomposition(op, params)
        ) is None:
            raise NotImplementedError(
                f"{op.name} has no decomposition, and none of its formulas holds for this call."
            )
        return fn(*arrays)

    return differentiable if has_own_formula(op) else None


register_builtin(Key.Autograd, apply_table)
register_builtin("derivative", own_derivative)
