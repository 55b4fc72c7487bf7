"""`td.benchmark`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tracedispatch._jax import core, nnx
from tracedispatch._util.timing import agreed, time_alternately
from tracedispatch.bench import runner
from tracedispatch.bench.results import Benchmark, Measurement
from tracedispatch.bench.runner import Contender, Disagreement, Folder
from tracedispatch.capture.options import UNSET
from tracedispatch.capture.state.call import check_callable
from tracedispatch.compile.kernels import Placement
from tracedispatch.dispatch.with_values import call_with_values
from tracedispatch.estimate.builders import check_count
from tracedispatch.jit.compiled import Compiled, jit
from tracedispatch.tools.dry_run import DryRun
from tracedispatch.tools.profile import profile

OURS = "td.jit"
_SMALL = 1e-3
"""A call that takes fewer seconds is timed in a loop too."""


def benchmark(
    fn: Callable[..., Any],
    /,
    *args: Any,
    rounds: int = 15,
    items: int | None = None,
    xprof: Folder = None,
    **kwargs: Any,
) -> Benchmark:
    """Time `fn(*args, **kwargs)` under `td.jit` and under `jax.jit`, alternating between the two.

    The baseline is eager JAX if `jax.jit` refuses the function. To set options such as donation, pass a
    `td.jit` function. Models and optimizers are left unchanged.

    Args:
        rounds: How many calls to time under each of the two.
        items: The number of examples or tokens in one call, from which `items_per_second` is computed.
        xprof: A folder in which to write an XProf trace of a few more calls.
    """
    check_callable(fn, "td.benchmark")
    facts = {"items": items if items is None else check_count(items, "items")}
    return measure_call(fn, args, kwargs, check_count(rounds, "rounds"), xprof, **facts)


def measure_call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    rounds: int,
    xprof: Folder,
    **facts: Any,
) -> Benchmark:
    race = _Race(_cold(fn, args, kwargs), args, kwargs)
    try:
        return race.run(rounds, xprof, {"row": race.call.name} | facts)
    finally:
        race.dry.restore()


def _cold(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Compiled[..., Any]:
    if isinstance(fn, Compiled):
        return Compiled(fn._executor.fn, fn._executor.options, fn._given)
    if not hasattr(fn, "lower"):
        return jit(fn)
    # Another library's compiled function may take a number as static.
    given: list[tuple[Any, Any]] = [*enumerate(args), *kwargs.items()]
    fixed = [key for key, value in given if type(value) in (int, float)]
    numbers, names = ([key for key in fixed if type(key) is kind] for kind in (int, str))
    return jit(fn, static_argnums=numbers, static_argnames=names)


class _Supply:
    """A call's arrays, with copies in the place of those that may be donated."""

    def __init__(self, originals: Sequence[Any], spent: Collection[int]) -> None:
        self._originals, self.leaves = originals, list(originals)
        self._spent = [index for index in spent if isinstance(originals[index], jax.Array)]
        self.refill(len(originals))

    def refill(self, count: int) -> bool:
        """Replace what was donated, among the first `count`. Returns whether anything was."""
        is_due = lambda i: self.leaves[i] is self._originals[i] or self.leaves[i].is_deleted()
        due = [index for index in self._spent if index < count and is_due(index)]
        for index in due:
            self.leaves[index] = jax.block_until_ready(self._originals[index].copy())
        return bool(due)


class _Race:
    """The baseline always starts from the caller's state. Ours updates copies, in the caller's objects."""

    def __init__(self, fast: Compiled[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.fast, self.call = fast, fast._executor.call(args, kwargs)
        self.dry = DryRun(self.call)
        self.dry.need_values("td.benchmark")
        self.is_whole = self.dry.recorded is not None
        if not self.is_whole:
            self.dry.run()  # to learn of the mutable arrays that it captures
            self.dry.restore()
        self.profile = profile(fast, *args, **kwargs)
        self.donated = fast._executor.options.donated_leaves(self.call)
        spent = self.donated if self.is_whole else range(len(self.call.leaves))
        self.plain, self.ours = _Supply(self.call.leaves, spent), _Supply(self.call.leaves, spent)
        self.notes: list[str] = []
        self._is_checked = False

    def run(self, rounds: int, xprof: Folder, facts: dict[str, Any]) -> Benchmark:
        rows: list[Measurement] = []

        def within(*_: Any) -> None:
            contenders = self._baseline() | {OURS: self._ours()}
            rows.extend(
                runner.measure(
                    contenders, rounds, check=self._check, before=self._refill, xprof=xprof, **facts
                )
            )

        self.call.run(within, self.ours.leaves)
        slowest, quickest = (
            agreed(pick(row.median for row in rows), self.call.leaves) for pick in (max, min)
        )
        if self.is_whole and slowest < _SMALL and not any(map(core.is_ref, self.call.leaves)):
            slopes = self._slopes(rounds, quickest)
            rows = [dataclasses.replace(row, on_device=slope) for row, slope in zip(rows, slopes)]
        uncounted = self.profile.uncounted
        self.notes += [f"The FLOPs leave out {', '.join(uncounted)}."] * bool(uncounted)
        return Benchmark(rows, [*self.notes, *self.profile.notes])

    def _pure(self, *leaves: Any) -> list[Any]:
        consumed = self.donated if self.is_whole else ()
        outputs, self._changes = self.call.run(call_with_values, leaves, consumed)
        return outputs

    def _baseline(self) -> dict[str, Contender]:
        leaves, counted = self.plain.leaves, lambda: self.profile
        if not self.is_whole:
            return {"eager JAX": Contender(lambda: self._pure(*leaves), "baseline", None, counted)}
        options = self.fast._executor.options
        inputs, outputs = options.input_shardings(self.call), None
        if inputs is not None or options.out_shardings is not UNSET:
            count = len(jax.eval_shape(self._pure, *leaves))
            outputs = options.output_shardings(self.call, self._changes, count)
        placement = Placement(tuple(self.donated), *(each and tuple(each) for each in (inputs, outputs)))  # type: ignore[arg-type]
        flat = placement.jit(self._pure, self.call.name, **options.for_xla)
        return {"jax.jit": Contender(lambda: flat(*leaves), "baseline", lambda: flat.lower(*leaves), counted)}

    def _ours(self) -> Contender:
        self._arguments = self.call.arguments(self.ours.leaves)
        edited = (
            [self.call.objects()[holder] for holder, _ in self.dry.recorded[1].edited]
            if self.dry.recorded
            else self.call.sources
        )
        variables = [*filter(nnx.is_variable, edited)]

        def call() -> Any:  # the call is not over until its new state is ready
            return self.fast(*self._arguments[0], **self._arguments[1]), [*map(nnx.read_value, variables)]

        lower = lambda: self.fast.lower(*self._arguments[0], **self._arguments[1])
        return Contender(call, "ours", lower if self.is_whole else None, lambda: self.profile)

    def _refill(self) -> None:
        self.plain.refill(len(self.call.leaves))
        if self.ours.refill(self.call.plain):
            self._arguments = self.call.arguments(self.ours.leaves)

    def _check(self, outputs: dict[str, Any]) -> None:
        """Only the first calls start from the same state."""
        if not self._is_checked:
            self._is_checked, name = True, next(iter(outputs))
            expected = self.dry.result(outputs[name], self._changes)
            try:
                runner.check_agreement({name: expected, OURS: outputs[OURS][0]})
            except Disagreement as error:
                self.notes.append(f"Mind that {error}")

    def _slopes(self, rounds: int, seconds: float) -> list[float | None]:
        def repeated(count: Any, *leaves: Any) -> Any:
            def iteration(_: Any, carry: Any) -> Any:
                leaves, _ = lax.optimization_barrier(carry)  # or XLA would do the work once
                return leaves, self._pure(*leaves)

            return lax.fori_loop(0, count, iteration, (leaves, self._pure(*leaves)))[1]

        options, few = self.fast._executor.options, min(max(round(5e-3 / seconds), 8), 256)
        loops = jax.jit(repeated), jit(repeated, optimize=options.optimize, tune=options.tune)
        calls = {
            f"{number} {count}": functools.partial(loop, jnp.int32(count), *self.call.leaves)
            for number, loop in enumerate(loops)
            for count in (few, 5 * few)
        }
        time_alternately(calls, 1)
        medians = [timing.median for timing in time_alternately(calls, rounds).values()]
        return [
            (long - short) / (4 * few) if long > short else None
            for short, long in zip(medians[::2], medians[1::2])
        ]
