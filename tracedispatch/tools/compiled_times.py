"""The time of each part of a compiled program, from XLA's profiler."""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from tracedispatch._jax.hlo import CONTROL
from tracedispatch._util.timing import agreed
from tracedispatch.modes.counting import Row
from tracedispatch.tools.compiled import NamedProgram

_SECONDS = 1.0
"""About so long is spent on calls with the profiler, and as long on calls without it."""


def timed_rows(program: NamedProgram, xprof: str | os.PathLike[str] | None) -> list[Row]:
    """The profiler gives the shares. It slows a call, so the total is that of calls without it."""

    def call() -> float:
        inputs = [jnp.copy(x) if at in program.donated else x for at, x in enumerate(program.inputs)]
        jax.block_until_ready(inputs)
        start = time.perf_counter()
        jax.block_until_ready(program.executable(*inputs))
        return time.perf_counter() - start

    call()
    rounds = min(max(3, round(_SECONDS / agreed(call(), program.inputs))), 20)
    total = statistics.median(call() for _ in range(rounds))
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as scratch:
        with jax.profiler.trace(folder := os.fspath(xprof or scratch), profiler_options=options):
            traced = sum(call() for _ in range(rounds))
        newest = max(
            Path(folder).glob("plugins/profile/*/*.xplane.pb"), key=lambda path: path.stat().st_mtime
        )
        busy = _shared_out([*_spans(jax.profiler.ProfileData.from_file(str(newest)), program)])
    scale = total / max(traced, sum(busy.values()))
    seconds: dict[int, float] = defaultdict(float)
    added: dict[Row, float] = defaultdict(float)
    for name, spent in busy.items():
        for mark, share in (shares := program.shares(name)).items():
            seconds[mark] += scale * spent * share
        if not shares:
            row = found.row if (found := program.source_of(name)) else Row("", "", "forward", 0, 0, 0)
            added[Row(f"xla::{program.instructions[name].opcode}", row.module, row.phase, 1, 0, 0)] += (
                scale * spent
            )
    added[Row("xla::runtime", "", "forward", 1, 0, 0)] = max(total - scale * sum(busy.values()), 0)
    rows = [each.row._replace(seconds=seconds[number]) for number, each in enumerate(program.sources)]
    return rows + [row._replace(seconds=spent) for row, spent in added.items()]


def _spans(data: Any, program: NamedProgram) -> Iterator[tuple[float, float, str]]:
    for event in (event for plane in data.planes for line in plane.lines for event in line.events):
        stats = dict(event.stats)
        name = stats.get("hlo_op")
        is_ours = program.name in str(stats.get("hlo_module")) and name in program.instructions
        if is_ours and program.instructions[str(name)].opcode not in CONTROL:
            yield event.start_ns / 1e9, event.end_ns / 1e9, str(name)


def _shared_out(spans: list[tuple[float, float, str]]) -> dict[str, float]:
    """Each moment is divided among the instructions that run in it."""
    changes = sorted(
        [*((start, 1, name) for start, _, name in spans), *((end, -1, name) for _, end, name in spans)]
    )
    seconds: dict[str, float] = defaultdict(float)
    running, before = Counter[str](), 0.0
    for now, step, name in changes:
        for each, count in (active := +running).items():
            seconds[each] += (now - before) * count / active.total()
        running[name] += step
        if not running[name]:
            del running[name]
        before = now
    return seconds
