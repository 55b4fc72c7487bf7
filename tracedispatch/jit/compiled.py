"""`td.jit`."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, Literal, ParamSpec, TypeVar, overload

import jax

from tracedispatch._jax.tracebacks import boundary, hide_frames
from tracedispatch.capture.options import UNSET, Arguments, Options
from tracedispatch.capture.state.call import check_callable, function_name
from tracedispatch.capture.state.changes import Updates
from tracedispatch.display.units import read_size
from tracedispatch.jit import ahead, export, report
from tracedispatch.jit.buckets import read_pad
from tracedispatch.jit.executor import Executor
from tracedispatch.jit.shape_specs import check_dynamic
from tracedispatch.jit.shortcut import MISSED
from tracedispatch.modules.paths import has_transforms
from tracedispatch.rewrite.rewrite import Rewrite

has_transforms(__file__)

P = ParamSpec("P")
R = TypeVar("R")


class Compiled(Generic[P, R]):
    """What `td.jit` returns. Call it as you would the function."""

    def __init__(self, fn: Callable[P, R], options: Options, given: dict[str, Any]) -> None:
        """`given` are the options as `td.jit` takes them."""
        self.__name__ = self.__qualname__ = function_name(fn)
        functools.update_wrapper(self, fn, updated=())
        if isinstance(fn, (types.FunctionType, functools.partial, Compiled)):
            vars(self).update((k, x) for k, x in vars(fn).items() if not hasattr(self, k))
        self._executor, self._given = Executor(fn, options), given

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            result = self._executor.shortcut(args, kwargs)
            return self._executor.run(args, kwargs) if result is MISSED else result  # type: ignore[no-any-return]
        except Exception as error:
            hide_frames(error)
            raise

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def run_async(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Make the call in a background thread. Calls run in order, and read NNX objects when they start.

        Inside a mode or a transformation, the call is made at once.
        """
        return self._executor.run_async(args, kwargs)

    def explain(self) -> str:
        """A report of what has been compiled: guards, kernels and fallbacks, each with its cause and line."""
        return report.explain(self._executor)

    def debug_state(self) -> report.DebugState:
        """What `explain()` tells, as data."""
        return report.debug_state(self._executor)

    @boundary
    def plan_for(
        self, /, *args: Any, remaining_bailout_depth: int | None = None, **kwargs: Any
    ) -> report.PlanState:
        """The state of this call's plan. If there is none, the function is traced, but nothing is computed.

        `remaining_bailout_depth` replaces `bailout_depth` for this plan, which is made anew if that differs.
        """
        if remaining_bailout_depth is not None:
            _check_depth(remaining_bailout_depth, "remaining_bailout_depth")

        def state() -> report.PlanState:
            call = self._executor.call(args, kwargs, self._executor.inputs)
            plan = self._executor.plan_for(call, remaining_bailout_depth)
            if whole := plan.record_without_values(call):
                whole.segment.transformable()
            return report.plan_state(plan)

        return self._executor.retrying(state)

    @property
    def is_optimized(self) -> bool:
        return bool(self._executor.options.optimize)

    @boundary
    def trace(self, /, *args: P.args, **kwargs: P.kwargs) -> jax.stages.Traced:
        """JAX's `Traced` for this call, which must compile to a single XLA program.

        The executable from its `.lower().compile()` is called as the function is, and updates NNX state.
        """
        return ahead.traced(self._executor, args, kwargs)  # type: ignore[no-any-return]

    @boundary
    def lower(self, /, *args: P.args, **kwargs: P.kwargs) -> jax.stages.Lowered:
        """Short for `trace(...).lower()`."""
        return self.trace(*args, **kwargs).lower()

    @boundary
    def export(
        self, /, *args: Any, platforms: str | Sequence[str] | None = None, **kwargs: Any
    ) -> jax.export.Exported:
        """This call as StableHLO for "cpu", "cuda", "rocm" or "tpu", which must need no Python to run.

        Call the export without the static arguments. NNX objects in the function's closure become constants.
        NNX arguments are replaced by one first argument, the dict from `export_state(...)`. If the function
        updates them, the export returns a pair: its result and the new dict.
        """
        return export.export(self._executor, args, kwargs, platforms)  # type: ignore[no-any-return]

    def export_state(self, /, *args: P.args, **kwargs: P.kwargs) -> dict[str, Any]:
        """The arrays in this call's NNX arguments, by path, as its export takes them."""
        return export.state_of(self._executor.call(args, kwargs))

    @boundary
    def eval_shape(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """The result with a `jax.ShapeDtypeStruct` for each array. Nothing is computed or changed."""
        return ahead.result_types(self._executor, args, kwargs)

    @boundary
    def shardings_for(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """The shardings that `shard=` chooses for this call, whose arrays may be `jax.ShapeDtypeStruct`s.

        The result is a tuple like `args`, with a sharding for each array, also within NNX objects.
        With keywords it is a pair, like `(args, kwargs)`. Nothing is computed or moved.
        """
        return ahead.shardings_for(self._executor, args, kwargs)

    def clear_cache(self) -> None:
        """Forget every plan, so that the next call runs the function again."""
        self._executor.clear()

    def __deepcopy__(self, memo: Any) -> Compiled[P, R]:
        return self  # as for any function

    def __reduce__(self) -> Any:
        """By name if it can be imported, as a function is. No plan is pickled."""
        module = None if self.__module__ == "__main__" else sys.modules.get(self.__module__)
        if (
            functools.reduce(lambda x, name: getattr(x, name, None), self.__qualname__.split("."), module)
            is self
        ):
            return self.__qualname__
        return functools.partial(jit, **self._given), (self._executor.fn,)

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
    graph: bool | None = None,
    graph_updates: bool | None = None,
    update_state: bool = True,
    dynamic: Any = None,
    pad: Any = None,
    optimize: bool | Literal["all"] = True,
    rewrites: Iterable[Rewrite] = (),
    tune: bool = False,
    memory_limit: int | float | str | None = None,
    shard: bool | Sequence[Any] = False,
    strict: bool = False,
    bailout_depth: int = 12,
    side_effects: Literal["auto", "always", "once"] = "auto",
    **for_xla: Any,
) -> Any:
    """Compile a function. It takes the options of `jax.jit`, and NNX objects as `nnx.jit` does.

    Arrays and numbers among the arguments are traced, and a bool, a string, a function or a frozen object is
    static. NNX objects are read on every call and updated after it, whether they are passed, bound, or named
    in the function's closure or globals. Plain Python state that it reads is guarded, so it is never stale.

    The function may branch on its values, as in `if x.sum() > 0`. Each outcome is compiled when it is first
    seen, up to a number that `bailout_depth` limits. Past that, or if the function converts an array, as in
    `float(x)` or `np.asarray(x)`, its Python runs on every call and the work in between is compiled.

    Args:
        graph, graph_updates: If either is False, only changes to variables are kept, as under `nnx.jit`.
        update_state: If False, no change to an NNX object is kept, as under `jax.jit`.
        dynamic: The sizes to record as symbols: True for the leading ones, or shapes such as "batch, ...".
        pad: Compile once for a range of sizes, with the unpadded results. True pads the sizes that are seen
            to vary. It also takes shapes, as `dynamic` does, or the buckets, such as `[64, 256]`.
        optimize: If False, graphs are compiled as they were recorded. "all" adds `merge_products`.
        rewrites: Each `td.Rewrite` to apply, even with `optimize=False`. If two overlap, the first wins.
        tune: Check and time each operator's kernels on this device, and remember the quickest in a file.
        memory_limit: The most that a call may hold on each device, with its arguments and results: bytes, or
            text such as "12GiB". Values are recomputed or made in chunks, or `MemoryLimitError` is raised.
        shard: True, or a list of devices, runs a function that was written for one device on all of them. It
            chooses the mesh and every sharding that is not given, and `explain()` shows the choice.
        strict: Raise `FallbackError` instead of using the interpreter, the CPU, or Python on every call.
        side_effects: With "auto", code that `jax.jit` refuses has its Python side effects on every call, and
            other code when it is recorded. "always" and "once" choose one of the two for any code.
    """
    given = {name: value for name, value in locals().items() if value is not UNSET}
    given = {name: value for name, value in given.items() if name not in ("fun", "for_xla")} | for_xla
    if unknown := for_xla.keys() - {"keep_unused", "device", "backend", "inline", "compiler_options"}:
        raise TypeError(f"td.jit has no option {min(unknown)!r}.")
    _check_depth(bailout_depth, "bailout_depth")
    if optimize not in (True, False, "all"):
        raise ValueError(f'optimize must be True, False or "all", got {optimize!r}.')
    if side_effects not in ("auto", "always", "once"):
        raise ValueError(f'side_effects must be "auto", "always" or "once", got {side_effects!r}.')
    check_dynamic(dynamic)
    padding = read_pad(pad, dynamic)
    limit = None if memory_limit is None else read_size(memory_limit, "memory_limit")
    devices = _read_shard(shard, for_xla)
    chosen = tuple(rewrites) if isinstance(rewrites, Iterable) else (rewrites,)
    if not all(isinstance(each, Rewrite) for each in chosen):
        raise TypeError(f"rewrites must be a list of td.Rewrite(pattern, replacement), got {rewrites!r}.")
    updates: Updates = (
        "none" if not update_state else "variables" if False in (graph, graph_updates) else "all"
    )

    def compile_function(fn: Callable[P, R]) -> Compiled[P, R]:
        check_callable(fn, "td.jit")
        _refuse_pytorch(fn)
        static = Arguments(fn, "static", static_argnums, static_argnames)
        donated = Arguments(fn, "donate", donate_argnums, donate_argnames)
        if both := static.overlap(donated):
            raise ValueError(f"The argument {max(both, key=str)!r} cannot be both static and donated.")
        options = Options(
            static=static,
            donated=donated,
            in_shardings=UNSET if in_shardings is None else in_shardings,
            out_shardings=UNSET if out_shardings is None else out_shardings,
            for_xla=for_xla,
            optimize=optimize,
            strict=strict,
            bailout_depth=bailout_depth,
            dynamic=dynamic,
            pad=padding,
            updates=updates,
            tune=tune,
            memory_limit=limit,
            shard=devices,
            rewrites=chosen,
            side_effects=side_effects,
        )
        return Compiled(fn, options, given | {"rewrites": chosen})

    return compile_function if fun is UNSET else compile_function(fun)


def _read_shard(shard: Any, for_xla: dict[str, Any]) -> bool | tuple[Any, ...]:
    if shard is None or shard is False:
        return False
    if for_xla.get("device") or for_xla.get("backend"):
        raise ValueError("shard= cannot be combined with device= or backend=. Give the devices as shard=.")
    if shard is True:
        return True
    if isinstance(shard, jax.sharding.Mesh):
        raise TypeError(
            "shard takes devices and chooses their mesh itself, so give it mesh.devices. To keep a mesh, "
            "use shard=True, and call the function under jax.set_mesh or on an array that is on that mesh."
        )
    devices = tuple(getattr(shard, "flat", shard)) if isinstance(shard, Iterable) else ()
    if not devices or not all(hasattr(each, "device_kind") for each in devices):
        raise TypeError(
            f"shard must be True, False or a list of devices such as jax.devices(), got {shard!r}."
        )
    if len(set(devices)) < len(devices) or len({each.device_kind for each in devices}) > 1:
        raise ValueError(f"shard needs different devices of one kind, got {shard!r}.")
    return devices


def _refuse_pytorch(fn: Any) -> None:
    """A PyTorch module, or a method of one, cannot take JAX's arrays."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    owner = fn.__self__ if isinstance(fn, types.MethodType) else fn
    if isinstance(owner, getattr(sys.modules.get("torch.nn"), "Module", ())):
        raise TypeError(
            f"{type(owner).__name__} is a PyTorch module, which td.jit cannot compile as it is. "
            "Convert it first: td.jit(td.from_torch(module))."
        )


def _check_depth(depth: int, option: str) -> None:
    if type(depth) is not int or depth < 0:
        raise ValueError(f"{option} must be an int that is not negative, got {depth!r}.")
