"""The Autograd key's fallback: an operator that has a formula runs as a `custom_vjp` made from it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax.core import Aval, set_current_trace
from tracedispatch.autodiff.table import DEFAULT, Formula
from tracedispatch.dispatch import defined
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.results import ResultError, check_results
from tracedispatch.dispatch.scope import current_scope
from tracedispatch.dispatch.table import register_builtin


def apply_table(op: Operator, args: tuple[Any, ...], params: Params) -> Any:
    scope = current_scope()
    formula = scope.state.held.get(Key.Autograd, DEFAULT).lookup(op)
    arrays, packed = op.pack(args, params)
    # The built-in formulas are for real numbers; complex composites take JAX's rules for their parts.
    if formula is None or not _applies(formula, op, [core.typeof(array) for array in arrays]):
        return scope.dispatch_below(Key.Autograd, op, args, params)
    with set_current_trace(scope.with_state(scope.state.without(Key.Autograd)).or_parent):
        return with_formula(formula, op, packed)(*arrays)


def _applies(formula: Formula, op: Operator, avals: Sequence[Aval]) -> bool:
    inexact = [aval for aval in avals if core.is_inexact(aval)]
    built_in = getattr(formula, "__module__", "").startswith("tracedispatch.")
    return bool(inexact) and not (built_in and any(aval.dtype.kind == "c" for aval in inexact))


def with_formula(formula: Formula, op: Operator, packed: Params) -> Any:
    """A function of an operator's arrays whose reverse-mode derivative is the formula's."""
    name = f"The formula {getattr(formula, '__name__', formula)}"

    def run(arrays: Sequence[Any]) -> tuple[Any, Any, Sequence[Any]]:
        args, params = op.unpack([core.with_shape(array) for array in arrays], packed)
        returned = formula(*args, **params)
        if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
            raise ResultError(f"{name} for {op.name} must return its result and a backward closure.")
        return check_results(name, op, args, params, returned[0]), returned[1], args

    @jax.custom_vjp
    def call(*arrays: Any) -> Any:
        return run(arrays)[0]

    def forward(*primals: Any) -> tuple[Any, Any]:
        out, closure, args = run([primal.value for primal in primals])
        present: list[bool] = []

        def flat_closure(*cotangents: Any) -> list[Any]:
            entries = closure(list(cotangents) if op.primitive.multiple_results else cotangents[0])
            checked = _check_cotangents(f"{name} for {op.name}", args, entries)
            present.extend(entry is not None and primal.perturbed for entry, primal in zip(checked, primals))
            return [entry for entry, kept in zip(checked, present) if kept]

        # Tracing the closure finds what it captured, and that is what gets saved.
        avals = [core.typeof(result).to_ct_aval() for result in jax.tree.leaves(out)]
        backward_jaxpr, saved = jaxprs.stage_hoisted(flat_closure, avals, "backward")
        return out, jax.tree_util.Partial(functools.partial(_backward, backward_jaxpr, present), saved)

    call.defvjp(forward, lambda backward, cotangent: backward(cotangent), symbolic_zeros=True)
    return call


def _backward(jaxpr: Any, present: Sequence[bool], saved: list[Any], cotangent: Any) -> tuple[Any, ...]:
    cotangents = list(cotangent) if isinstance(cotangent, (list, tuple)) else [cotangent]
    if all(isinstance(each, SymbolicZero) for each in cotangents):
        return (None,) * len(present)  # zero times an infinite derivative would be NaN
    values = [*saved, *(core.zeros(c.aval) if isinstance(c, SymbolicZero) else c for c in cotangents)]
    # Without a barrier, XLA merges what backward recomputes with the forward pass, and saves it after all.
    fenced = [i for i, value in enumerate(values) if core.is_inexact(core.typeof(value))]
    for index, value in zip(fenced, lax.optimization_barrier([values[i] for i in fenced])):
        values[index] = value
    results = iter(jaxprs.evaluate(jaxpr, values))
    return tuple(next(results) if kept else None for kept in present)


def _check_cotangents(name: str, args: Sequence[Any], entries: Any) -> list[Any]:
    """One cotangent or None for each array in `args`, with its dtype."""
    if not isinstance(entries, (tuple, list)):
        raise ResultError(
            f"{name} must give a tuple of {len(args)} gradients, got a {type(entries).__name__}."
        )
    if len(entries) != len(args):
        raise ResultError(f"{name} gave {len(entries)} gradients, but there are {len(args)} array arguments.")
    pairs: list[tuple[Any, Any]] = []
    for arg, entry in zip(args, entries):
        if isinstance(arg, list):
            pairs += zip(arg, [None] * len(arg) if entry is None else entry, strict=True)
        else:
            pairs.append((arg, entry))
    checked: list[Any] = []
    for arg, entry in ((arg, entry) for arg, entry in pairs if arg is not None):
        aval = core.typeof(arg)
        if entry is None or not core.is_inexact(aval):
            checked.append(None)
        elif (got := core.typeof(entry)).shape != aval.shape:
            raise ResultError(
                f"{name} gave a gradient {core.describe(got)} for an argument {core.describe(aval)}. "
                "Sum it over the axes along which the argument was broadcast."
            )
        else:
            checked.append(entry if got.dtype == aval.dtype else lax.convert_element_type(entry, aval.dtype))
    return checked


def _own_derivative(op: Operator, params: Params) -> Any:
    """JAX differentiates a user's operator by its formula in the default table, and ours by their parts."""
    formula = None if op.schema.namespace == "nn" else DEFAULT.lookup(op)
    return formula and with_formula(formula, op, params)


register_builtin(Key.Autograd, apply_table)
defined.own_derivative = _own_derivative
