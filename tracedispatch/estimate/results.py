"""What `td.estimate` and `td.rank_shardings` return."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from jax.sharding import PartitionSpec

from tracedispatch.display.reports import Column, Shown, Table
from tracedispatch.display.units import amount, duration, size

COMPILER, GPU_COMPILER, GRAPH = "TPU compiler", "GPU compiler", "graph"


@dataclasses.dataclass(frozen=True)
class Estimate:
    """One step on one slice. If it does not fit, it has no times, no collectives and no bounds."""

    target: str
    chips: int
    batch: int | None
    fits: bool
    peak_bytes: int
    """For each chip, as is `capacity`. If the step does not fit, it needs at least this much."""
    capacity: int
    flops: int | None
    """Of the whole step, as `td.profile` counts them."""
    fallbacks: tuple[str, ...]
    largest_batch: int | None = None
    flops_per_chip: float | None = None
    """As it would run, so with the work that is replicated or recomputed."""
    collectives: Mapping[str, int] | None = None
    collective_bytes: float | None = None
    bounds: Mapping[str, float] | None = None
    """The seconds that "compute", "memory" and "interconnect" would each take at the chip's peak."""
    notes: tuple[str, ...] = ()
    method: str = COMPILER
    """What gave the memory: "TPU compiler", "GPU compiler" or "graph". The first gives the bounds too."""
    axes: Mapping[str, int] | None = None
    """The mesh. Its devices are the chips, except that a TPU7x is two."""
    model_flops: int | None = None
    expected_parts: Mapping[str, float] | None = None
    """The seconds of "compute", of "memory", and of each collective as far as the work does not hide it."""
    expected_mfu: float | None = None
    """`model_flops` in `expected_seconds`, over the slice's bfloat16 peak."""
    bound_by: str | None = None
    """What is busy for longest: "compute", "memory", or a collective such as "all-gather over fsdp"."""
    shardings: Mapping[str, PartitionSpec] | None = None
    """Those that `td.rank_shardings` chose, by each argument's path."""

    @property
    def estimated_seconds(self) -> float | None:
        """The longest of `bounds`. A real step takes longer."""
        return max(self.bounds.values()) if self.bounds else None

    @property
    def expected_seconds(self) -> float | None:
        """What a well-tuned step should take. It is the sum of `expected_parts`."""
        return None if self.expected_parts is None else sum(self.expected_parts.values())


_WHOLE = "{:,}".format
_EXPECTED = [Column("expected time", duration, True), Column("MFU", "{:.0%}".format), Column("bound by")]
_CAVEAT = "Nothing was run. A time is an estimate, from a model of the chips and their links."


class Estimates(Shown, Mapping[str, Estimate]):
    """An `Estimate` for each target, by the name that it was given."""

    def __init__(self, rows: Mapping[str, Estimate]) -> None:
        self._rows = rows

    def __getitem__(self, target: str) -> Estimate:
        return self._rows[target]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def _parts(self) -> Iterator[str | Table]:
        rows = self._rows.values()
        columns = [Column("slice"), Column("chips", _WHOLE), Column("batch", _WHOLE), Column("fits")]
        columns += [Column("peak/chip", size), Column("of", size), Column("largest batch", _WHOLE)]
        cells: list[Any] = [
            (r.target, r.chips, r.batch, *_fit(r), r.capacity, r.largest_batch, r.method) for r in rows
        ]
        yield Table("Memory", [*columns, Column("by the")], cells).without_empty_columns()
        columns = [Column("slice"), Column("FLOPs", amount), Column("FLOPs/chip", amount)]
        columns += [Column("sent/chip", size), Column("collectives")]
        cells = [(r.target, r.flops, r.flops_per_chip, r.collective_bytes, _collectives(r)) for r in rows]
        yield Table("Work", columns, cells).without_empty_columns()
        if cells := [(r.target, r.estimated_seconds, *_expected(r)) for r in rows if r.bounds]:
            yield Table("Time", [Column("slice"), Column("at least", duration), *_EXPECTED], cells)
        for row in rows:
            yield from (f"{row.target}: {note}" for note in row.notes)
            yield from (f"{row.target}: {each} falls back to the host." for each in row.fallbacks)
        yield _CAVEAT


class Ranking(Estimates):
    """An `Estimate` for each mesh, by a name such as "data=1,fsdp=64,tensor=4". The quickest is first."""

    @property
    def best(self) -> Estimate | None:
        """None if no way fits."""
        return next((row for row in self._rows.values() if row.fits), None)

    def _parts(self) -> Iterator[str | Table]:
        first = next(iter(self._rows.values()))
        columns = [
            *(Column(name, _WHOLE) for name in first.axes or ()),
            Column("fits"),
            Column("peak/chip", size),
        ]
        cells = [(*(row.axes or {}).values(), *_fit(row), *_expected(row)) for row in self._rows.values()]
        title = f"{first.target}, {size(first.capacity)} a chip" + f", batch {first.batch or 0:,}" * bool(
            first.batch
        )
        yield Table(title, columns + _EXPECTED, cells, 12).without_empty_columns()
        yield from (f"First row: {note}" for note in first.notes)
        yield _CAVEAT


def _fit(row: Estimate) -> tuple[str, Any]:
    return ("yes", row.peak_bytes) if row.fits else ("no", f"≥ {size(row.peak_bytes)}")


def _expected(row: Estimate) -> tuple[Any, ...]:
    return row.expected_seconds, row.expected_mfu, row.bound_by


def _collectives(row: Estimate) -> str | None:
    if row.collectives is None:
        return None
    return ", ".join(f"{n:,} {kind}" for kind, n in sorted(row.collectives.items())) or "none"
