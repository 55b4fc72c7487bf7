"""Running a formula, checking what it returns, and tracing its closure to find the values that it saves."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import lax

from tracedispatch._jax import core, jaxprs
from tracedispatch.autodiff.table import Formula, is_built_in
from tracedispatch.dispatch.operator import DefinedOperator, Operator, Params
from tracedispatch.dispatch.results import ResultError, check_results
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.rewriter import without_lines
from tracedispatch.rewrite.cleanup import remove_dead_code

perturbed_arrays: contextvars.ContextVar[Sequence[bool]] = contextvars.ContextVar("perturbed_arrays")
"""For a shipped formula and its closure: which of the call's arrays are differentiated."""


def _with_perturbed(perturbed: Sequence[bool], fn: Callable[..., Any], /, *args: Any, **params: Any) -> Any:
    token = perturbed_arrays.set(perturbed)
    try:
        return fn(*args, **params)
    finally:
        perturbed_arrays.reset(token)


class Backward(NamedTuple):
    """A formula's closure. Its graph takes the saved values, then a cotangent for each result."""

    graph: Graph
    present: tuple[bool, ...]
    """For each of the operator's arrays, whether it gets a cotangent."""
    recomputes: bool
    """Whether it repeats forward work, and so needs a barrier on its inputs."""

    def __call__(self, saved: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        """The cotangents of the operator's arrays, from those of its results. None stands for zero."""
        if all(each is None for each in cotangents):
            return [None] * len(self.present)  # zero times an infinite derivative would be NaN
        given = zip(cotangents, self.graph.inputs[len(saved) :])
        values = [*saved, *(core.zeros(var.aval) if each is None else each for each, var in given)]
        results = iter(self.graph(*(fenced(values) if self.recomputes else values)))
        return [next(results) if kept else None for kept in self.present]


def fenced(values: Sequence[Any]) -> list[Any]:
    """The values behind a barrier. Without one, XLA merges a recomputation with the forward pass."""
    chosen = [index for index, value in enumerate(values) if core.is_inexact(core.typeof(value))]
    behind = dict(zip(chosen, lax.optimization_barrier([values[index] for index in chosen])))
    return [behind.get(index, value) for index, value in enumerate(values)]


def _name(formula: Formula) -> str:
    return f"The formula {getattr(formula, '__name__', formula)}"


def run_formula(
    formula: Formula, op: Operator, arrays: Sequence[Any], packed: Params, perturbed: Sequence[bool] = ()
) -> tuple[list[Any], Any]:
    """Call a formula. Returns its checked results as a list, and its closure."""
    args, params = op.unpack([core.with_shape(array) for array in arrays], packed)
    returned = _with_perturbed(perturbed, formula, *args, **params)
    if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
        raise ResultError(f"{_name(formula)} for {op.name} must return its result and a backward closure.")
    out = check_results(_name(formula), op, args, params, returned[0])
    return [out] if op.has_one_result else list(out), returned[1]


def run_for_backward(
    formula: Formula, op: Operator, arrays: Sequence[Any], packed: Params, perturbed: Sequence[bool]
) -> tuple[list[Any], Backward, list[Any]]:
    """Call a formula. Returns its results, its backward pass for the `perturbed` arrays, and what to save."""
    results, closure = run_formula(formula, op, arrays, packed, perturbed)
    types, _ = op.unpack([core.typeof(array) for array in arrays], packed)
    present: list[bool] = []

    def flat_closure(*cotangents: Any) -> list[Any]:
        entries = _with_perturbed(perturbed, closure, cotangents[0] if op.has_one_result else [*cotangents])
        checked = _check_cotangents(f"{_name(formula)} for {op.name}", types, entries)
        present.extend(entry is not None and wanted for entry, wanted in zip(checked, perturbed))
        return [entry for entry, kept in zip(checked, present) if kept]

    avals = [core.typeof(result).to_ct_aval() for result in results]
    jaxpr, captured = jaxprs.stage_hoisted(flat_closure, avals, "backward")
    graph = remove_dead_code(from_jaxpr(jaxpr))
    used = set(graph._used_atoms())
    saved = {var: value for var, value in zip(graph.inputs, captured) if var in used}
    graph = Graph([*saved, *graph.inputs[len(captured) :]], graph.nodes, graph.outputs, "backward")
    # A built-in formula for a primitive repeats at most that primitive, which is not worth a barrier.
    recomputes = (isinstance(op, DefinedOperator) or not is_built_in(formula)) and any(
        core.is_inexact(var.aval) and all(value is not result for result in results)
        for var, value in saved.items()
    )
    return (
        results,
        Backward(with_callers_line(graph, formula), tuple(present), recomputes),
        list(saved.values()),
    )


def with_callers_line(graph: Graph, formula: Formula) -> Graph:
    """Drop a built-in formula's source lines, so that its nodes get the user's line where it is used."""
    return without_lines(graph) if is_built_in(formula) else graph


def _check_cotangents(name: str, types: Sequence[Any], entries: Any) -> list[Any]:
    """One cotangent or None for each array among the arguments, with its dtype."""
    if not isinstance(entries, (tuple, list)):
        raise ResultError(
            f"{name} must give a tuple of {len(types)} gradients, got a {type(entries).__name__}."
        )
    if len(entries) != len(types):
        raise ResultError(
            f"{name} gave {len(entries)} gradients, but there are {len(types)} array arguments."
        )
    pairs: list[tuple[Any, Any]] = []
    for aval, entry in zip(types, entries):
        if not isinstance(aval, list):
            pairs.append((aval, entry))
        elif entry is None or (isinstance(entry, (tuple, list)) and len(entry) == len(aval)):
            pairs += zip(aval, entry or [None] * len(aval))
        else:
            raise ResultError(f"{name} must give a list of {len(aval)} gradients for its list of arrays.")
    return [_checked(name, aval, entry) for aval, entry in pairs if aval is not None]


def _checked(name: str, aval: Any, entry: Any) -> Any:
    if entry is None or not core.is_inexact(aval):
        return None
    if not core.is_array_like(entry):
        raise ResultError(
            f"{name} gave a {type(entry).__name__} for a gradient. It must be an array or None."
        )
    if (got := core.typeof(entry)).shape != aval.shape:
        raise ResultError(
            f"{name} gave a gradient {core.describe(got)} for an argument {core.describe(aval)}. "
            "Sum it over the axes along which the argument was broadcast."
        )
    return entry if got.dtype == aval.dtype else lax.convert_element_type(entry, aval.dtype)
