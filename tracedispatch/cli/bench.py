"""`tracedispatch bench`."""

from __future__ import annotations

import functools
import os
import statistics
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tracedispatch._jax.compiler import prepare_libtpu
from tracedispatch.bench import converted, fine_tuning, meshes, published, solvers, sweep
from tracedispatch.bench.benchmark import OURS
from tracedispatch.bench.results import Benchmark, ResultsError, describe, environment, label, load_benchmark
from tracedispatch.bench.runner import Row, measure_row
from tracedispatch.bench.suite import MODELS, ROWS
from tracedispatch.cli import UsageError, import_users
from tracedispatch.display.plots import drawing_library
from tracedispatch.estimate import builders
from tracedispatch.estimate.estimate import estimate
from tracedispatch.estimate.ranking import rank_shardings
from tracedispatch.sharding.slices import UnknownTarget, read_slice


def run(options: Namespace) -> int:
    prepare_libtpu()  # before anything makes JAX look for devices
    try:
        if options.rank and not options.target:
            raise UsageError("--rank needs a --target, such as v5e-256.")
        points = sweep.grid(options.batch, options.dtype)
        names = options.rows or [
            row.name for row in (MODELS if options.target or points[0] else ROWS.values())
        ]
        rows = {name: _find(name) for name in names}
        if options.list:
            print("\n".join(f"{name:<22} {getattr(row, 'description', '')}" for name, row in rows.items()))
            return 0
        needs = (
            (published.missing(), published.ROWS),
            (converted.missing(), converted.ROWS + fine_tuning.ROWS),
            (solvers.missing(), solvers.ROWS),
            *meshes.needs(),
        )
        for reason, group in needs:
            if reason and (lacking := rows.keys() & {row.name for row in group}):
                if options.rows:
                    raise UsageError(f"{reason}.")
                print(f"Some rows are left out, because {reason}.")
                rows = {name: row for name, row in rows.items() if name not in lacking}
        return (_estimate if options.target else _measure)(rows, points, options)
    except (builders.BuilderError, ResultsError, UnknownTarget) as error:
        raise UsageError(str(error)) from None


def _find(name: str) -> Any:
    """A row of the suite, or a user's builder."""
    if name in ROWS:
        return ROWS[name]
    module, colon, attribute = name.rpartition(":")
    if not colon:
        raise UsageError(
            f"there is no row {name!r}. The rows are {', '.join(ROWS)}. Name your own as module:function."
        )
    if not callable(
        build := getattr(import_users(module.removesuffix(".py").replace(os.sep, ".")), attribute, None)
    ):
        raise UsageError(f"{module} has no function {attribute!r}.")
    return build


def _estimate(rows: dict[str, Any], points: list[dict[str, Any]], options: Namespace) -> int:
    if given := [name for name in ("json", "compare", "plot", "xprof") if getattr(options, name)]:
        raise UsageError(f"--{given[0]} is for measurements, and --target measures nothing.")
    if others := [name for name, row in rows.items() if isinstance(row, Row) and row.step is None]:
        raise UsageError(f"{others[0]} is not a model's row, so it cannot be estimated.")
    if options.rank and options.axes:
        raise UsageError("--rank tries every mesh, so it takes no --axes.")
    for target in options.target:
        read_slice(target)
    for name, row in rows.items():
        for point in points:
            build: Any = row.step if isinstance(row, Row) else row
            if "dtype" in point:
                if not builders.takes(build, "dtype"):
                    raise UsageError(f"{name} takes no dtype.")
                build = functools.partial(build, dtype=point["dtype"])
            batch = point.get("batch")
            if options.rank:
                found: list[Any] = [rank_shardings(build, target, batch=batch) for target in options.target]
            else:
                found = [
                    estimate(build, options.target, axes=options.axes, batch=batch, search=options.search)
                ]
            print(label(name, **point), *found, "", sep="\n", flush=True)
    return 0


def _jobs(rows: dict[str, Any], points: list[dict[str, Any]], options: Namespace) -> Iterator[sweep.Job]:
    for name, row in rows.items():
        if not isinstance(row, Row):
            yield from sweep.jobs_for(row, points, options.rounds, options.xprof, options.axes)
        elif points[0] and not builders.takes(row.build, "batch"):
            raise UsageError(f"{name} is not a model's row, so it has no batch or dtype to sweep.")
        else:
            measure = functools.partial(measure_row, row, options.rounds, options.skip, options.xprof)
            yield from ((label(name, **point), functools.partial(measure, **point)) for point in points)


def check_writable(*names: str | None) -> None:
    """So that no run ends in results that cannot be kept."""
    for path in map(Path, filter(None, names)):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise UsageError(f"cannot write to {path}.")


def _check_outputs(options: Namespace) -> None:
    check_writable(options.json, options.plot)
    if options.plot:
        if Path(options.plot).suffix not in (".png", ".svg", ".pdf"):
            raise UsageError("the name of the plot must end in .png, .svg or .pdf.")
        try:
            drawing_library("matplotlib")
        except ImportError as error:
            raise UsageError(str(error)) from None


def show(done: Benchmark) -> None:
    tables = [*done.tables()]
    if tables and (row := ROWS.get(done.rows[0].row)):
        tables[0].title += f": {row.description}"
    print("", *(table.text() for table in tables), *done.notes, sep="\n", flush=True)


def _measure(rows: dict[str, Any], points: list[dict[str, Any]], options: Namespace) -> int:
    _check_outputs(options)
    old, jobs = options.compare and load_benchmark(options.compare), [*_jobs(rows, points, options)]
    print(f"{describe(environment())}. {options.rounds} rounds, contenders in turn.")
    results = sweep.run_jobs(jobs, options.json, show)
    for group, names in (
        published.GROUPS | converted.GROUPS | {"models' rows": [row.name for row in MODELS]}
    ).items():
        speeds = {row.label: row.speed for row in results.rows if row.contender == OURS and row.row in names}
        if len(speeds) > 1:
            mean, worst = statistics.geometric_mean(speeds.values()), min(speeds, key=speeds.__getitem__)
            print(f"\n{OURS} over the best plain JAX form, on {len(speeds)} {group}:")
            print(f"  geometric mean {mean:.2f}x, worst {speeds[worst]:.2f}x ({worst})")
    if old:
        print(f"\n{results.compare(old)}")
    if options.plot and results.rows:
        results.plot().save(options.plot)
    if sweep.INTERRUPTED in results.notes:
        print(f"\n{sweep.INTERRUPTED}")
        return 130
    return int(len({row.label for row in results.rows}) < len(jobs))
