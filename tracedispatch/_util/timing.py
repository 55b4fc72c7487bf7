"""Timing calls that run on a device."""

from __future__ import annotations

import contextlib
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

_LONG_CALL, _LONGEST_PAUSE = 0.1, 0.5  # seconds
_PAUSE_SHARE = 0.15  # XLA takes about a tenth of a second to free what a second's work has filled


class Timing(NamedTuple):
    """Seconds for each timed call."""

    samples: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        if len(self.samples) < 2:
            return 0.0
        lower, _, upper = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (upper - lower) / self.median


def time_call(fn: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds until the arrays that `fn` returns are ready, and those arrays."""
    start = time.perf_counter()
    result = jax.block_until_ready(fn())
    return time.perf_counter() - start, result


def agreed(seconds: float, arrays: Iterable[Any]) -> float:
    """The first process's, if the arrays span several. Processes that make unequal numbers of calls hang."""
    if all(getattr(each, "is_fully_addressable", True) for each in arrays):
        return seconds
    from jax.experimental import multihost_utils

    return float(multihost_utils.broadcast_one_to_all(seconds))


def time_alternately(
    contenders: Mapping[str, Callable[[], Any]], rounds: int, before: Callable[[], Any] = lambda: None
) -> dict[str, Timing]:
    """Call each in turn, `rounds` times, so that a slow spell of the machine falls on all alike.

    A call is slowed by freeing the buffers of the one before it. So a pause follows each long call, and the
    order is shuffled in each round, alike in every process. The contenders should be warm. `before` runs
    ahead of each call, and is not timed.
    """
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(names, len(names)):
            before()
            samples[name].append(seconds := time_call(contenders[name])[0])
            if seconds > _LONG_CALL:
                time.sleep(min(seconds * _PAUSE_SHARE, _LONGEST_PAUSE))
    return {name: Timing(tuple(values)) for name, values in samples.items()}


@contextlib.contextmanager
def compile_times() -> Iterator[list[float]]:
    """The seconds of each compilation by XLA in this scope."""
    found: list[float] = []

    def listen(event: str, seconds: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration"):
            found.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)  # type: ignore[arg-type]
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)  # type: ignore[arg-type]
