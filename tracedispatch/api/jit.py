"""`td.jit`."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

from tracedispatch.runtime.executor import Executor
from tracedispatch.runtime.options import UNSET, Options, Selection

P = ParamSpec("P")
R = TypeVar("R")


class Report(str):
    """Text that a notebook or a prompt shows as it is, without quotes."""

    def __repr__(self) -> str:
        return str(self)


class Compiled(Generic[P, R]):
    """What `td.jit` returns. Call it as you would the function."""

    def __init__(self, fn: Callable[P, R], options: Options) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._executor = Executor(fn, options)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._executor.run(args, kwargs)  # type: ignore[no-any-return]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def explain(self) -> str:
        """Each plan so far: its inputs, the composites and their kernels, and the reason for any fallback."""
        return Report(self._executor.explain())

    def lower(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """JAX's `Lowered` for this call. Its program takes and returns flat lists of arrays."""
        call = self._executor.call(args, kwargs)
        plan = self._executor.plan_for(call)
        program = self._executor.program_of(plan)
        if program.whole is None:
            reasons = "; ".join(reason for group in program.groups for reason in group.reasons)
            raise NotImplementedError(f"{call.name} is not one XLA program, because {reasons}.")
        return program.whole.lower(*plan.inputs(call.leaves))

    def clear_cache(self) -> None:
        """Forget every plan, so that the next call runs the function again."""
        self._executor.clear()

    def __repr__(self) -> str:
        return f"td.jit({self._executor.fn!r})"


@overload
def jit(fun: Callable[P, R], /, **options: Any) -> Compiled[P, R]: ...
@overload
def jit(**options: Any) -> Callable[[Callable[P, R]], Compiled[P, R]]: ...
def jit(
    fun: Any = UNSET,
    /,
    *,
    in_shardings: Any = UNSET,
    out_shardings: Any = UNSET,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    **for_xla: Any,
) -> Any:
    """Compile a function. It takes the options of `jax.jit`, and NNX objects as `nnx.jit` does.

    Arrays and numbers among the arguments are traced. Any other leaf, a bool too, is static and must be
    hashable. NNX objects are read on every call and updated after it, whether they are passed, bound, or
    named in the function's closure or globals. Other outside state is taken when a plan is recorded.
    """
    if unknown := for_xla.keys() - {"keep_unused", "device", "backend", "inline", "compiler_options"}:
        raise TypeError(f"td.jit has no option {min(unknown)!r}.")

    def compile_function(fn: Callable[P, R]) -> Compiled[P, R]:
        check_callable(fn, "td.jit")
        static = Selection(fn, "static", static_argnums, static_argnames)
        donated = Selection(fn, "donate", donate_argnums, donate_argnames)
        if both := static.overlap(donated):
            raise ValueError(f"The argument {max(both, key=str)!r} cannot be both static and donated.")
        return Compiled(fn, Options(static, donated, in_shardings, out_shardings, for_xla))

    return compile_function if fun is UNSET else compile_function(fun)


def check_callable(fn: Any, api: str) -> None:
    if not callable(fn):
        raise TypeError(f"{api} takes a function as its first argument, got a {type(fn).__name__}.")
