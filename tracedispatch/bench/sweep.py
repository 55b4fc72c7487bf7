"""`td.sweep`: a series of benchmarks, whose finished results survive a later failure or interrupt."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tracedispatch.bench.benchmark import measure_call
from tracedispatch.bench.results import Benchmark, label
from tracedispatch.bench.runner import Disagreement, Folder, facts_of
from tracedispatch.capture.state.call import check_callable, function_name
from tracedispatch.estimate import builders
from tracedispatch.sharding.slices import mesh_of

Job = tuple[str, Callable[[], Benchmark]]
INTERRUPTED = "The run was interrupted. These are the rows that it finished."


def sweep(
    build: builders.Builder,
    *,
    batch: int | Iterable[int] = (),
    dtype: Any = (),
    rounds: int = 15,
    save: Folder = None,
    xprof: Folder = None,
) -> Benchmark:
    """Run `td.benchmark` for each batch size and dtype. On Ctrl-C it returns the rows that it has finished.

    Args:
        build: A function that returns `(fn, args)`. It must take `batch` and `dtype` if they are swept. If it
            takes `mesh`, it gets a mesh of all devices with the one axis "data".
        save: A JSON file for the results, which is rewritten after each row.
    """
    check_callable(build, "td.sweep")
    return run_jobs(jobs_for(build, grid(batch, dtype), builders.check_count(rounds, "rounds"), xprof), save)


def grid(batch: Any, dtype: Any) -> list[dict[str, Any]]:
    listed = lambda given: given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    axes: dict[str, list[Any]] = {
        "dtype": [*map(jnp.dtype, listed(dtype))],
        "batch": [builders.check_count(each, "batch") for each in listed(batch)],
    }
    axes = {name: [*dict.fromkeys(values)] for name, values in axes.items() if values}
    return [dict(zip(axes, values)) for values in itertools.product(*axes.values())]


def jobs_for(
    build: builders.Builder, points: Sequence[dict[str, Any]], rounds: int, xprof: Folder, axes: Any = None
) -> list[Job]:
    name = function_name(build)
    mesh = {"mesh": mesh_of(jax.devices(), axes)} if builders.takes(build, "mesh") else {}
    builders.check_call(build, **mesh, **points[0])

    def job(point: dict[str, Any]) -> Benchmark:
        fn, args = builders.step_of(build, **mesh, **point)
        return measure_call(fn, args, {}, rounds, xprof, row=name, **facts_of(build, point))

    return [(label(name, **point), functools.partial(job, point)) for point in points]


def run_jobs(
    jobs: Sequence[Job], save: Folder, show: Callable[[Benchmark], Any] = lambda _: None
) -> Benchmark:
    from tqdm import tqdm

    results = Benchmark([])
    keep = lambda: save is not None and results.save(save)  # type: ignore[func-returns-value]
    try:
        with tqdm(jobs, unit="row", leave=False, disable=None) as progress:
            for name, job in progress:
                progress.set_description_str(name)
                done = _attempt(name, job)
                results.rows += done.rows
                results.notes += [note for note in done.notes if note not in results.notes]
                keep()
                with tqdm.external_write_mode():
                    show(done)
    except KeyboardInterrupt:
        results.notes.append(INTERRUPTED)
        if results.rows:
            keep()
    return results


def _attempt(name: str, job: Callable[[], Benchmark]) -> Benchmark:
    try:
        return job()
    except Disagreement as error:
        return Benchmark([], [f"{name} was not timed: {error}"])
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return Benchmark([], [f"{name} ran out of memory."])
