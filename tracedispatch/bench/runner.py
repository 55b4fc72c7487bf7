"""Running one row of the benchmark, and printing the rows."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any, NamedTuple

import jax
import numpy as np

from tracedispatch.timing import Timing, time_alternately, time_call

Contenders = dict[str, Callable[[], Any]]
"""Calls that do the same work and return the same arrays. The first is what the others are measured by."""

_WARM_UP = 2


class Disagreement(RuntimeError):
    """Two contenders computed different things, so their times cannot be compared."""


class Row(NamedTuple):
    name: str
    description: str
    build: Callable[[], Contenders]


class Result(NamedTuple):
    first_calls: dict[str, float]
    timings: dict[str, Timing]

    def speed(self, name: str) -> float:
        """How many times as fast as the first contender."""
        return next(iter(self.timings.values())).median / self.timings[name].median


def measure(contenders: Contenders, rounds: int) -> Result:
    """Warm each contender up, check that they agree, then time them in turn."""
    first_calls: dict[str, float] = {}
    for _ in range(_WARM_UP):  # a training step's second loss shows whether its first update was right
        outputs = {}
        for name, call in contenders.items():
            seconds, outputs[name] = time_call(call)
            first_calls.setdefault(name, seconds)
        _check_agreement(outputs)
    return Result(first_calls, time_alternately(contenders, rounds))


def _check_agreement(outputs: dict[str, Any]) -> None:
    (reference, expected), *others = outputs.items()
    # Accelerators round the operands of a float32 product to fewer bits by default.
    tolerance = 1e-4 if jax.default_backend() == "cpu" else 2e-2
    for name, got in others:
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
            error = np.max(np.abs(np.asarray(a) - np.asarray(b)))
            if not error <= tolerance * np.max(np.abs(b)):
                raise Disagreement(f"{name} differs from {reference} by {error:.3g}.")


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def format_result(result: Result) -> Iterator[str]:
    width = max(map(len, result.timings))
    yield f"  {'':<{width}}     median  spread   speed    cost  first call"
    for name, timing in result.timings.items():
        speed = result.speed(name)
        yield (
            f"  {name:<{width}}  {duration(timing.median):>9}  {timing.spread:>6.0%}  "
            f"{speed:>5.2f}x  {1 / speed:>5.2f}x  {duration(result.first_calls[name]):>10}"
        )


def environment() -> str:
    device = jax.devices()[0]
    where = f"{os.cpu_count()} CPU cores" if device.platform == "cpu" else device.device_kind
    return f"JAX {jax.__version__}, Flax {version('flax')}, Python {platform.python_version()}, {where}"
