"""`td.grad`, `td.value_and_grad`, `td.vjp` and `td.with_gradients`."""

from __future__ import annotations

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Container, Sequence
from typing import Any, ParamSpec, SupportsIndex, TypeVar

import jax

from tracedispatch._jax import core, nnx
from tracedispatch._jax.tracebacks import boundary
from tracedispatch.autodiff.deferred import DeferringRecorder
from tracedispatch.autodiff.resolver import FormulaResolver
from tracedispatch.autodiff.table import DEFAULT, GradientTable
from tracedispatch.capture.state.call import Caller, check_callable, function_name
from tracedispatch.capture.state.values import is_traced
from tracedispatch.dispatch.with_values import call_with_captured_values
from tracedispatch.modules.paths import has_transforms, naming_modules
from tracedispatch.rewrite import rewriting

has_transforms(__file__)

P = ParamSpec("P")
R = TypeVar("R")


def _also_a_decorator(transform: Callable[..., R]) -> Callable[..., R]:
    """Given only options, the transformation waits for its function."""

    @functools.wraps(transform)
    def either(*args: Any, **options: Any) -> Any:
        return (
            transform(*args, **options) if args or "fun" in options else functools.partial(either, **options)
        )

    return either


def _checked(table: GradientTable | None) -> GradientTable:
    if table is not None and not isinstance(table, GradientTable):
        raise TypeError(f"table must be a td.GradientTable, got a {type(table).__name__}.")
    return DEFAULT if table is None else table


def _run_with_table(
    caller: Caller, resolver: FormulaResolver, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    call = caller(args, kwargs)
    recorder = DeferringRecorder(resolver)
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

    @boundary
    @functools.wraps(fn, updated=())
    def with_table(*args: P.args, **kwargs: P.kwargs) -> R:
        return _run_with_table(Caller(fn, keyed=False), FormulaResolver(chosen), args, kwargs)  # type: ignore[no-any-return]

    return with_table


@_also_a_decorator
def value_and_grad(
    fun: Callable[..., Any],
    argnums: Any = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Any] = (),
    *,
    table: GradientTable | None = None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    with_logs: bool = False,
) -> Callable[..., Any]:
    """As `jax.value_and_grad`, or as `nnx.value_and_grad` when an argument holds NNX objects.

    Operators that have a formula in `table` are differentiated by it, and all others by JAX's rules. A leaf
    that is neither an array nor a number gets None for its gradient. Without `fun` it is a decorator.
    `graph` and `graph_updates` are Flax's options, and `with_logs` is that of newer versions of JAX.
    """
    options: dict[str, Any] = {"has_aux": has_aux, "holomorphic": holomorphic, "allow_int": allow_int}
    options |= {"with_logs": True} if with_logs else {}
    for_flax: dict[str, Any] = nnx.transform_options(graph, graph_updates)
    _refuse_axes(reduce_axes)
    check_callable(fun, "td.grad")
    chosen = _checked(table)
    several = isinstance(argnums, Sequence)
    selectors = tuple(argnums) if several else (argnums,)
    if not all(isinstance(getattr(selector, "argnum", selector), SupportsIndex) for selector in selectors):
        raise TypeError(f"argnums must be an int, an nnx.DiffState or a sequence of them, got {argnums!r}.")

    @boundary
    @functools.wraps(fun, updated=_attributes_of(fun))
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        positions = [_position(selector, len(args)) for selector in selectors]
        resolver = FormulaResolver(chosen, optimised=rewriting.will_be_optimised.get())
        inner, (outer_args, outer_kwargs), has_objects = _on_arrays(fun, resolver, args, kwargs, positions)
        for position in positions:
            if jax.tree.leaves(args[position]) and not jax.tree.leaves(outer_args[position], nnx.is_object):
                raise TypeError(
                    f"argnums asks for argument {position} of {function_name(fun)}, but that "
                    f"{type(args[position]).__name__} holds no array or number."
                )
        transform: Any = jax.value_and_grad
        if has_objects:
            transform = functools.partial(nnx.loaded().value_and_grad, **for_flax)
        wanted = tuple(
            type(selector)(position, selector.filter)
            if has_objects and hasattr(selector, "filter")
            else position
            for selector, position in zip(selectors, positions)
        )
        run = transform(inner, argnums=wanted if several else wanted[0], **options)
        return run(*outer_args, outer_kwargs)  # type: ignore[no-any-return]

    return differentiated


def _refuse_axes(reduce_axes: Sequence[Any]) -> None:
    if reduce_axes:
        raise NotImplementedError("reduce_axes is deprecated in JAX, and must be empty.")


def _attributes_of(fun: Callable[..., Any]) -> tuple[str, ...]:
    """For `functools.wraps`. A model's attributes are its layers, which are not to be copied."""
    return ("__dict__",) if isinstance(fun, types.FunctionType) else ()


def _on_arrays(
    fun: Callable[..., Any],
    resolver: FormulaResolver,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    wanted: Container[int],
) -> tuple[Callable[..., Any], Any, bool]:
    """`fun` for JAX to transform, its arguments and keywords, and whether those hold NNX objects.

    Only arrays and NNX objects go through the transformation. The other leaves are put back inside.
    """
    leaves, tree = jax.tree.flatten((args, kwargs), nnx.is_object)
    # Flax would copy a variable's Ref, and lose what is written to it.
    others = [arg for at, arg in enumerate(args) if at not in wanted], kwargs
    refs = {
        id(x)
        for x in jax.tree.leaves(others, nnx.is_object)
        if nnx.is_variable(x) and core.is_ref(nnx.read_value(x))
    }
    passed = [is_traced(leaf) or (nnx.is_object(leaf) and id(leaf) not in refs) for leaf in leaves]

    def inner(*values: Any) -> Any:
        given = iter(jax.tree.leaves(values, nnx.is_object))
        own = tree.unflatten([next(given) if keep else x for x, keep in zip(leaves, passed)])
        return _run_with_table(Caller(fun, capture=False, keyed=False), resolver, *own)

    outer = tree.unflatten([x if keep else None for x, keep in zip(leaves, passed)])
    return inner, outer, any(keep and nnx.is_object(x) for x, keep in zip(leaves, passed))


@boundary
@_also_a_decorator
def vjp(
    fun: Callable[..., Any],
    *primals: Any,
    has_aux: bool = False,
    reduce_axes: Sequence[Any] = (),
    table: GradientTable | None = None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    saveable_args: Any = True,
    in_nzs: Any = None,
) -> Any:
    """As `jax.vjp`, or as `nnx.vjp` when an argument holds NNX objects. See `value_and_grad`.

    With one of Flax's options and no `primals`, it waits for them. The last two options are of newer JAX.
    """
    _refuse_axes(reduce_axes)
    for_jax: dict[str, Any] = {} if saveable_args is True else {"saveable_args": saveable_args}
    for_jax |= {} if in_nzs is None else {"in_nzs": in_nzs}
    if not primals and (graph, graph_updates) != (None, None):
        given = {"has_aux": has_aux, "table": table, "graph": graph, "graph_updates": graph_updates}
        return functools.partial(vjp, fun, **given, **for_jax)
    check_callable(fun, "td.vjp")
    inner, (outer, _), has_objects = _on_arrays(
        fun, FormulaResolver(_checked(table)), primals, {}, range(len(primals))
    )
    if has_objects:  # Flax has no vjp with graph updates
        options = nnx.transform_options(graph, bool(graph_updates))
        return nnx.loaded().vjp(inner, *outer, has_aux=has_aux, **options, **for_jax)
    return jax.vjp(inner, *outer, has_aux=has_aux, **for_jax)  # type: ignore[call-overload]


def _position(selector: Any, count: int) -> int:
    number = operator.index(getattr(selector, "argnum", selector))
    if not -count <= number < count:
        raise TypeError(f"argnums asks for argument {number}, but the call has {count} positional arguments.")
    return number % count


@_also_a_decorator
def grad(
    fun: Callable[..., Any],
    argnums: Any = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Any] = (),
    *,
    table: GradientTable | None = None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    with_logs: bool = False,
) -> Callable[..., Any]:
    """As `jax.grad`, or as `nnx.grad` when an argument holds NNX objects. See `value_and_grad`."""
    options: dict[str, Any] = {
        "table": table,
        "with_logs": with_logs,
        **nnx.transform_options(graph, graph_updates),
    }
    both = value_and_grad(fun, argnums, has_aux, holomorphic, allow_int, reduce_axes, **options)

    @boundary
    @functools.wraps(fun, updated=_attributes_of(fun))
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        if not has_aux:
            return found
        return (found[0], value[1], found[1]) if with_logs else (found, value[1])

    return gradient
