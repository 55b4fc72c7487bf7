"""`td.profile`."""

from __future__ import annotations

import functools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from tracedispatch._jax import jaxprs
from tracedispatch.dispatch.guards import current_ambient, within
from tracedispatch.display.plots import Plot
from tracedispatch.display.reports import Column, Shown, Table
from tracedispatch.display.units import amount, counted, duration, size
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.modes.counting import PHASES, Counting, Place, Row, Walk
from tracedispatch.tools.compiled import NamedProgram
from tracedispatch.tools.compiled_times import timed_rows
from tracedispatch.tools.dry_run import dry_run, enclosing
from tracedispatch.tools.roofline import roofline


class Profile(Shown):
    """The costs of some calls. Each entry of `by_op`, `by_module` and `by_phase` is a profile too."""

    def __init__(
        self,
        rows: Sequence[Row],
        notes: Sequence[str] = (),
        visible: Mapping[Place, float] | None = None,
        is_compiled: bool = False,
    ) -> None:
        self._rows, self._visible, self._is_compiled = rows, visible or {}, is_compiled
        self.notes = tuple(notes)
        """Where a count had to be guessed."""

    @property
    def flops(self) -> int | None:
        """Of the operators that have a formula. None if none of them has."""
        known = [row.flops for row in self._rows if row.flops is not None]
        return sum(known) if known or not self._rows else None

    @property
    def model_flops(self) -> int | None:
        """`flops` without recomputation, and without the logits that a causal mask or a window hides."""
        needed = lambda row: min(
            (self._visible.get((row.module, each), 1) for each in row.matmuls), default=1
        )
        rows = (row for row in self._rows if row.phase != "recomputation")
        return self.flops and sum(round((row.flops or 0) * needed(row)) for row in rows)

    @property
    def bytes(self) -> int:
        """Read and written, if no operator is fused with another."""
        return sum(row.bytes for row in self._rows)

    @property
    def calls(self) -> int:
        return sum(row.calls for row in self._rows)

    @property
    def seconds(self) -> float | None:
        """With `time="compiled"`, of one call. With `time=True`, of the operators when each runs alone."""
        known = [row.seconds for row in self._rows if row.seconds is not None]
        return sum(known) if known else None

    @property
    def uncounted(self) -> dict[str, int]:
        """The operators that have no formula for their FLOPs, with their calls."""
        return {name: part.calls for name, part in self.by_op.items() if part.flops is None}

    def _by(self, keys: Callable[[Row], Iterable[Any]], always: Iterable[str] = ()) -> dict[Any, Profile]:
        groups: dict[Any, list[Row]] = defaultdict(list, {key: [] for key in always})
        for row in self._rows:
            for key in keys(row):
                groups[key].append(row)
        return {key: Profile(rows, (), self._visible, self._is_compiled) for key, rows in groups.items()}

    @functools.cached_property
    def by_op(self) -> dict[str, Profile]:
        return self._by(lambda row: [row.op])

    @functools.cached_property
    def by_module(self) -> dict[str, Profile]:
        """A module's entry includes the modules within it. The root's path is ""."""
        return self._by(lambda row: enclosing(row.module))

    @functools.cached_property
    def by_phase(self) -> dict[str, Profile]:
        """Its keys are "forward", "backward" and "recomputation". An optimizer counts as forward."""
        return self._by(lambda row: [row.phase], PHASES)

    def roofline(self, chip: str | None = None) -> Plot:
        """The costliest operators against the limits of this device, or of a chip such as "v5e"."""
        return roofline(self.by_op, chip)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write a line for each operator, module and phase. The FLOPs of an uncounted operator are empty."""
        groups = self._by(lambda row: [(row.op, row.module, row.phase)])
        rows = [(*key, part.calls, part.flops, part.bytes, part.seconds) for key, part in groups.items()]
        titles = ("op", "module", "phase", "calls", "flops", "bytes", "seconds")
        Path(path).write_text(Table("", [*map(Column, titles)], rows).csv(), "utf-8", newline="")

    def to_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the timed calls back to back, nested in their modules, for Perfetto or chrome://tracing."""
        if self.seconds is None:
            raise ValueError("A trace needs times. Make the profile with td.profile(..., time=True).")
        events: list[dict[str, Any]] = []
        around: list[tuple[str, str]] = []
        now = 0.0
        for row in (*self._rows, None):
            wanted = [(name, row.phase) for name in enclosing(row.module)] if row else []
            while around != wanted[: len(around)]:
                around.pop()
                events.append({"ph": "E", "ts": now})
            for name, phase in wanted[len(around) :]:
                around.append((name, phase))
                events.append({"ph": "B", "ts": now, "name": name or phase, "cat": "module"})
            if row is not None:
                length, costs = (row.seconds or 0) * 1e6, {"flops": row.flops, "bytes": row.bytes}
                events.append(
                    {"ph": "X", "ts": now, "dur": length, "name": row.op, "cat": row.phase, "args": costs}
                )
                now += length
        trace = {"traceEvents": [event | {"pid": 1, "tid": 1} for event in events], "displayTimeUnit": "ms"}
        Path(path).write_text(json.dumps(trace), "utf-8")

    def _parts(self) -> Iterator[str | Table]:
        timed, phases = self.seconds is not None, [name for name in PHASES if self.by_phase[name].calls]
        total = f"{amount(self.flops or 0)} FLOPs and {size(self.bytes)} in {counted(self.calls, 'call')}"
        how = "compiled" if self._is_compiled else "one by one"
        yield total + (f", which took {duration(self.seconds or 0)} {how}." if timed else ".")
        if self.uncounted:
            yield f"Uncounted, for want of a formula: {', '.join(self.uncounted)}."
        yield from self.notes
        phases = phases if len(phases) > 1 else []
        columns = [Column("FLOPs", amount, True), *(Column(name, amount) for name in phases)]
        columns += [Column("bytes", size, True), Column("calls", "{:,}".format)]
        columns += [Column("time", duration, True)] * timed

        def row(name: str, part: Profile) -> list[Any]:
            flops = "uncounted" if part.flops is None else part.flops
            return [
                name,
                flops,
                *(part.by_phase[each].flops for each in phases),
                part.bytes,
                part.calls,
                part.seconds,
            ]

        weight = lambda item: (-(item[1].seconds or 0), -(item[1].flops or 0), -item[1].bytes)
        ops = [row(*item) for item in sorted(self.by_op.items(), key=weight)]
        yield Table("By operator", [Column("operator"), *columns], ops, 8)
        if modules := [row(*item) for item in sorted(self.by_module.items(), key=weight) if item[0]]:
            yield Table("By module", [Column("module"), *columns], modules, 12)


def profile(
    fn: Callable[..., Any], /, *args: Any, time: bool | Literal["compiled"] = False, **kwargs: Any
) -> Profile:
    """Count the FLOPs, bytes and calls of `fn(*args, **kwargs)`, as written and before XLA's optimisations.

    Arrays may be `jax.ShapeDtypeStruct`s, and models may come from `nnx.eval_shape`. The function is run only
    if a count depends on values, or twice with `time`: once to compile each operator, and once to time it.

    With `time="compiled"` it is the program that `td.jit` makes that is counted, and run several times under
    XLA's profiler. A folder given as `xprof=` then keeps the trace. If `fn` is a `td.jit` function, its
    options count.
    """
    if isinstance(time, str) and time != "compiled":
        raise ValueError(f'time must be True, False or "compiled", got {time!r}.')
    xprof = kwargs.pop("xprof", None) if time == "compiled" else None
    with dry_run("td.profile", fn, args, kwargs) as dry:
        if time:
            dry.need_values(f"td.profile(time={time!r})")
        if time == "compiled":
            program = NamedProgram(fn, args, kwargs)
            dry.keep(program.constants)
            return Profile(timed_rows(program, xprof), is_compiled=True)
        walk = dry.recorded and Walk(_as_it_runs(dry.recorded[0]).nodes)
        if walk and not time and not (walk.guesses and dry.has_values):
            return Profile(walk.rows, [*walk.guesses], walk.visible)
        for _ in range(2 if time else 1):
            dry.restore()
            with Counting(bool(time)) as counting:
                dry.run()
        return Profile(counting.rows, [*counting.guesses], walk.visible if walk else None)


def _as_it_runs(graph: Graph) -> Graph:
    """A recording leaves out an autocast around it."""
    if (ambient := current_ambient()) is None or ambient.policy is None:
        return graph
    casting = within(ambient._replace(backend=None, selection=None), graph)
    return from_jaxpr(jaxprs.stage(casting, [var.aval for var in graph.inputs]))
