"""Timing contenders that do the same work."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from tracedispatch._jax.compiler import memory_of
from tracedispatch._util.agreement import difference
from tracedispatch._util.timing import compile_times, time_alternately, time_call
from tracedispatch.bench.results import Benchmark, Measurement
from tracedispatch.dispatch.chips import chip_of
from tracedispatch.estimate.builders import Builder, default_of


class Contender(NamedTuple):
    call: Callable[[], Any]
    role: Literal["baseline", "ours", "other", "limit"]
    """Speeds are relative to the quickest baseline. A limit shows what the machine can do at best, so its
    result is not compared with the others'."""
    lower: Callable[[], Any] | None = None
    """Gives its program, for XLA's account of the memory."""
    profile: Callable[[], Any] | None = None
    """Gives its FLOPs."""

    def __call__(self) -> Any:
        return self.call()


Contenders = dict[str, Any]
"""Calls that do the same work and return the same arrays. Among bare functions, the first is the baseline."""

Folder = str | os.PathLike[str] | None


class Disagreement(RuntimeError):
    """Two contenders computed different things, so their times cannot be compared."""


class Row(NamedTuple):
    name: str
    description: str
    build: Callable[..., Contenders]
    """It may take a `batch` and a `dtype`."""
    most_rounds: int | None = None
    """For a row whose calls take many seconds. It is warmed up once."""
    step: Builder | None = None
    """For `td.estimate`."""
    before: Callable[[], Any] = lambda: None
    """Runs before each call, and is not timed."""
    tolerance: float | None = None
    """For a row whose contenders round to different numbers of bits: how far their results may differ."""


def check_agreement(outputs: dict[str, Any], tolerance: float | None = None) -> None:
    (reference, expected), *others = outputs.items()
    wanted = jax.tree.leaves(expected)
    for name, got in others:
        if len(leaves := jax.tree.leaves(got)) != len(wanted):
            raise Disagreement(f"{name} gives {len(leaves)} results, and {reference} {len(wanted)}.")
        if how := next(filter(None, (_difference(*pair, tolerance) for pair in zip(leaves, wanted))), None):
            raise Disagreement(f"{name} differs from {reference} {how}.")


def _difference(got: Any, expected: Any, tolerance: float | None) -> str | None:
    if not isinstance(expected, jax.Array | float) and not hasattr(expected, "__array__"):
        return None if got == expected else f"in giving {got!r}"
    expected = jnp.asarray(expected)
    # Accelerators round the operands of a float32 matmul to fewer bits by default.
    usual = 5e-2 if expected.dtype.itemsize < 4 else 1e-4 if jax.default_backend() == "cpu" else 2e-2
    return difference(got, expected, tolerance or usual)


def measure(
    contenders: Contenders,
    rounds: int,
    warm_up: int = 2,
    *,
    check: Callable[[dict[str, Any]], None] = check_agreement,
    before: Callable[[], Any] = lambda: None,
    xprof: Folder = None,
    **facts: Any,
) -> list[Measurement]:
    """Warm each contender up and `check` their outputs, then time them in turn. `before` is never timed."""
    first: dict[str, tuple[float, float]] = {}
    for _ in range(warm_up):  # a training step's second loss shows whether its first update was right
        outputs = {}
        for name, call in contenders.items():
            before()
            with compile_times() as compiling:
                seconds, outputs[name] = time_call(call)
            first.setdefault(name, (seconds, sum(compiling)))
        outputs = {
            name: x for name, x in outputs.items() if getattr(contenders[name], "role", None) != "limit"
        }
        check(outputs)
    arrays = [x for x in jax.tree.leaves(outputs) if isinstance(x, jax.Array) and not x.is_deleted()]
    devices = max((x.sharding.device_set for x in arrays), key=len, default=jax.devices()[:1])
    del outputs, arrays
    timings = time_alternately(contenders, rounds, before)
    if xprof is not None:
        _write_trace(contenders, before, xprof)
    baselines = [name for name, each in contenders.items() if getattr(each, "role", None) == "baseline"]
    best = min(timings[name].median for name in baselines or list(timings)[:1])
    chip = chip_of(next(iter(devices)))
    each = min(chip.devices, len(devices)) if chip else 1  # one device of a TPU7x has half of its chip's peak
    peak = chip and chip.flops * each / chip.devices
    facts = {"row": "", "chips": len(devices) // each, "peak_flops": peak, **facts}
    return [
        Measurement(
            contender=name,
            samples=timing.samples,
            speed=best / timing.median,
            first_call=first[name][0],
            compile=first[name][1],
            **_costs(contenders[name], before),
            **facts,
        )
        for name, timing in timings.items()
    ]


def _costs(contender: Any, before: Callable[[], Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    before()
    if lower := getattr(contender, "lower", None):
        found["temporary_bytes"], found["peak_bytes"] = memory_of(lower().compile())
    if profile := getattr(contender, "profile", None):
        counted = profile()
        found |= {"flops": counted.flops, "model_flops": counted.model_flops}
    return found


def _write_trace(contenders: Contenders, before: Callable[[], Any], folder: Any) -> None:
    """After the timing, since tracing slows the calls."""
    with jax.profiler.trace(folder):
        for name, call in contenders.items():
            for step in range(3):
                before()
                with jax.profiler.StepTraceAnnotation(name, step_num=step):
                    time_call(call)


def measure_row(
    row: Row, rounds: int, skipped: Collection[str] = (), xprof: Folder = None, **settings: Any
) -> Benchmark:
    is_skipped = lambda name, each: name in skipped and getattr(each, "role", None) == "other"
    contenders = {name: each for name, each in row.build(**settings).items() if not is_skipped(name, each)}
    counts = (rounds, 2) if row.most_rounds is None else (min(rounds, row.most_rounds), 1)
    facts: dict[str, Any] = {"row": row.name, **facts_of(row.build, settings)}
    check = functools.partial(check_agreement, tolerance=row.tolerance)
    return Benchmark(measure(contenders, *counts, check=check, before=row.before, xprof=xprof, **facts))


def facts_of(build: Builder, settings: dict[str, Any]) -> dict[str, Any]:
    """What a `Measurement` tells of a builder's settings."""
    batch, dtype = (settings.get(name, default_of(build, name)) for name in ("batch", "dtype"))
    return {"batch": batch, "items": batch, "dtype": dtype and jnp.dtype(dtype).name}
