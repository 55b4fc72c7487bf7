"""`td.grad`, `td.value_and_grad`, `td.vjp` and `td.with_gradients`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax

from tracedispatch._jax import nnx
from tracedispatch.autodiff.deferred import DeferringRecorder
from tracedispatch.autodiff.resolver import FormulaResolver
from tracedispatch.autodiff.table import DEFAULT, GradientTable
from tracedispatch.dispatch.with_values import call_with_captured_values
from tracedispatch.state.call import Caller, check_callable, function_name
from tracedispatch.state.module_paths import has_transforms, naming_modules
from tracedispatch.state.values import is_traced

has_transforms(__file__)

P = ParamSpec("P")
R = TypeVar("R")


def _checked(table: GradientTable | None) -> GradientTable:
    if table is not None and not isinstance(table, GradientTable):
        raise TypeError(f"table must be a td.GradientTable, got a {type(table).__name__}.")
    return DEFAULT if table is None else table


def _run_with_table(caller: Caller, table: GradientTable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    call = caller(args, kwargs)
    recorder = DeferringRecorder(resolver := FormulaResolver(table))
    with naming_modules() if resolver.globs else contextlib.nullcontext(), recorder.active():
        outputs, changes = call.run(call_with_captured_values, call.leaves)
        held = [recorder.atom(output) for output in outputs if recorder.owns(output)]
        computed = iter(recorder.force(held, last=True))
    resolver.warn_of_unused_globs()
    return call.deliver(changes, [next(computed) if recorder.owns(output) else output for output in outputs])


def with_gradients(fn: Callable[P, R], table: GradientTable | None = None) -> Callable[P, R]:
    """`fn`, made so that `jax.grad`, `jax.vjp` and `nnx.grad` around it use the table's formulas.

    Where a formula applies, the result has no forward-mode derivative, as with any `custom_vjp`.
    """
    check_callable(fn, "td.with_gradients")
    chosen = _checked(table)

    @functools.wraps(fn, updated=())
    def with_table(*args: P.args, **kwargs: P.kwargs) -> R:
        return _run_with_table(Caller(fn, keyed=False), chosen, args, kwargs)  # type: ignore[no-any-return]

    return with_table


def value_and_grad(
    fun: Callable[..., Any],
    argnums: Any = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    table: GradientTable | None = None,
) -> Callable[..., tuple[Any, Any]]:
    """As `jax.value_and_grad`, or as `nnx.value_and_grad` when an argument holds NNX objects.

    Operators that have a formula in `table` are differentiated by it, and all others by JAX's rules. A leaf
    that is neither an array nor a number gets None for its gradient.
    """
    check_callable(fun, "td.grad")
    chosen = _checked(table)
    options = {"has_aux": has_aux, "holomorphic": holomorphic, "allow_int": allow_int}
    several = isinstance(argnums, Sequence)
    selectors = tuple(argnums) if several else (argnums,)
    if not all(isinstance(getattr(selector, "argnum", selector), int) for selector in selectors):
        raise TypeError(f"argnums must be an int, an nnx.DiffState or a sequence of them, got {argnums!r}.")

    @functools.wraps(fun, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        positions = [_position(selector, len(args)) for selector in selectors]
        inner, (outer_args, outer_kwargs), has_objects = _on_arrays(fun, chosen, args, kwargs)
        for position in positions:
            if jax.tree.leaves(args[position]) and not jax.tree.leaves(outer_args[position], nnx.is_object):
                raise TypeError(
                    f"argnums asks for argument {position} of {function_name(fun)}, but that "
                    f"{type(args[position]).__name__} holds no array or number."
                )
        transform = nnx.loaded().value_and_grad if has_objects else jax.value_and_grad
        wanted = tuple(
            position
            if isinstance(selector, int) or not has_objects
            else type(selector)(position, selector.filter)
            for selector, position in zip(selectors, positions)
        )
        run = transform(inner, argnums=wanted if several else wanted[0], **options)
        return run(*outer_args, outer_kwargs)  # type: ignore[no-any-return]

    return differentiated


def _on_arrays(
    fun: Callable[..., Any], table: GradientTable, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], Any, bool]:
    """`fun` for JAX to transform, its arguments and keywords, and whether those hold NNX objects.

    Only arrays and NNX objects go through the transformation. The other leaves are put back inside.
    """
    leaves, tree = jax.tree.flatten((args, kwargs), nnx.is_object)
    passed = [is_traced(leaf) or nnx.is_object(leaf) for leaf in leaves]

    def inner(*values: Any) -> Any:
        given = iter(jax.tree.leaves(values, nnx.is_object))
        own = tree.unflatten([next(given) if keep else x for x, keep in zip(leaves, passed)])
        return _run_with_table(Caller(fun, capture=False, keyed=False), table, *own)

    outer = tree.unflatten([x if keep else None for x, keep in zip(leaves, passed)])
    return inner, outer, any(map(nnx.is_object, leaves))


def vjp(
    fun: Callable[..., Any], *primals: Any, has_aux: bool = False, table: GradientTable | None = None
) -> tuple[Any, ...]:
    """As `jax.vjp`, or as `nnx.vjp` when an argument holds NNX objects. See `value_and_grad`."""
    check_callable(fun, "td.vjp")
    inner, (outer, _), has_objects = _on_arrays(fun, _checked(table), primals, {})
    if has_objects:
        return nnx.loaded().vjp(inner, *outer, has_aux=has_aux, graph=True, graph_updates=False)  # type: ignore[no-any-return]
    return jax.vjp(inner, *outer, has_aux=has_aux)  # type: ignore[no-any-return, call-overload]


def _position(selector: Any, count: int) -> int:
    number: int = getattr(selector, "argnum", selector)
    if not -count <= number < count:
        raise TypeError(f"argnums asks for argument {number}, but the call has {count} positional arguments.")
    return number % count


def grad(
    fun: Callable[..., Any],
    argnums: Any = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    table: GradientTable | None = None,
) -> Callable[..., Any]:
    """As `jax.grad`, or as `nnx.grad` when an argument holds NNX objects. See `value_and_grad`."""
    both = value_and_grad(fun, argnums, has_aux, holomorphic, allow_int, table=table)

    @functools.wraps(fun, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient
