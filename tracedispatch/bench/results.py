"""What a benchmark measured: as a table, a plot and a file."""

from __future__ import annotations

import dataclasses
import json
import os
import platform
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from tracedispatch._util.files import write_at_once
from tracedispatch._util.timing import Timing
from tracedispatch.display.plots import Plot
from tracedispatch.display.reports import Column, Report, Shown, Table
from tracedispatch.display.units import amount, duration, size

FORMAT = 1
MAX_BYTES = 2**24
_PRECISIONS = {"cpu": "float32", "gpu": "TensorFloat-32", "tpu": "one bfloat16 pass"}


class ResultsError(ValueError):
    """A file that does not hold benchmark results."""


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The timing of one function under one contender, such as `td.jit`. Times are in seconds.

    A field is None if its value is not known.
    """

    row: str
    contender: str
    samples: tuple[float, ...]
    speed: float
    """The speed-up over the fastest baseline."""
    first_call: float
    compile: float
    """The part of the first call that XLA spent compiling."""
    batch: int | None = None
    dtype: str | None = None
    on_device: float | None = None
    """For a call under a millisecond, the time of one more iteration of it in a compiled loop."""
    temporary_bytes: int | None = None
    peak_bytes: int | None = None
    """The peak memory on each device by XLA's analysis: temporaries, arguments and results."""
    flops: int | None = None
    """The FLOPs that one call executes, including every loop iteration and any recomputation."""
    model_flops: int | None = None
    """The FLOPs without recomputation, and without the logits that a causal mask or a window hides."""
    items: int | None = None
    chips: int = 1
    peak_flops: float | None = None
    """The published bfloat16 FLOP/s of one chip."""

    @property
    def median(self) -> float:
        return Timing(self.samples).median

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        return Timing(self.samples).spread

    @property
    def trace(self) -> float:
        """What the first call took besides compiling and running: tracing, the passes and lowering."""
        return max(self.first_call - self.compile - self.median, 0)

    def _rate(self, count: int | None) -> float | None:
        return count / (self.on_device or self.median) / self.chips if count else None

    def _share(self, flops: int | None) -> float | None:
        rate = self._rate(flops)
        return rate / self.peak_flops if rate and self.peak_flops else None

    @property
    def flops_per_second(self) -> float | None:
        """The executed FLOP/s of each chip. `items_per_second` is for each chip too."""
        return self._rate(self.flops)

    @property
    def items_per_second(self) -> float | None:
        return self._rate(self.items)

    @property
    def share_of_peak(self) -> float | None:
        return self._share(self.flops)

    @property
    def mfu(self) -> float | None:
        """Model FLOPs utilisation: the rate of `model_flops`, divided by the chip's peak."""
        return self._share(self.model_flops)

    @property
    def label(self) -> str:
        return label(self.row, self.batch, self.dtype)


def label(row: str, batch: int | None = None, dtype: Any = None) -> str:
    return ", ".join(filter(None, (row, batch and f"batch {batch}", dtype and str(dtype))))  # type: ignore[arg-type]


_times, _percent = "{:.2f}x".format, "{:.0%}".format
_TIMES = {
    "contender": Column("contender"),
    "median": Column("median", duration, True),
    "spread": Column("spread", _percent),
    "speed": Column("speed", _times),
    "on_device": Column("in a loop", duration),
    "trace": Column("trace", duration),
    "compile": Column("compile", duration),
    "temporary_bytes": Column("temporary", size),
    "peak_bytes": Column("peak", size),
}
_RATES = {
    "contender": Column("contender"),
    "flops": Column("executed FLOPs", amount),
    "model_flops": Column("model FLOPs", amount),
    "flops_per_second": Column("FLOP/s/chip", amount, True),
    "share_of_peak": Column("of peak", "{:.1%}".format),
    "mfu": Column("MFU", "{:.1%}".format),
    "items_per_second": Column("items/s/chip", lambda rate: amount(rate) if rate >= 100 else f"{rate:.3g}"),
}


def environment() -> dict[str, str]:
    from importlib.metadata import version  # which is slow to import

    device, count = jax.devices()[0], jax.device_count()
    precision = jax.config.jax_default_matmul_precision or _PRECISIONS.get(device.platform, "default")
    return {
        "device": f"{os.cpu_count()} CPU cores"
        if device.platform == "cpu"
        else f"{count} x {device.device_kind}",
        "machine": platform.machine(),
        "float32 products": str(precision),
        **{name: version(name) for name in ("tracedispatch", "jax", "jaxlib", "flax")},
        "python": platform.python_version(),
    }


def describe(environment: Mapping[str, str]) -> str:
    return ", ".join(f"{name}: {value}" for name, value in environment.items())


class Benchmark(Shown):
    """The results of a benchmark or a sweep. `rows` is a list of `Measurement`s.

    If only one function and size was timed, `results["td.jit"]` gives that contender's row.
    """

    def __init__(
        self,
        rows: Iterable[Measurement],
        notes: Iterable[str] = (),
        measured_in: Mapping[str, str] | None = None,
    ) -> None:
        self.rows = list(rows)
        self.notes = list(notes)
        self.environment = dict(environment() if measured_in is None else measured_in)

    def __getitem__(self, contender: str) -> Measurement:
        found = [row for row in self.rows if row.contender == contender]
        if len(found) != 1:
            names = ", ".join(dict.fromkeys(row.contender for row in self.rows))
            raise KeyError(f"{len(found)} rows are of {contender!r}. Pick among .rows, which are of {names}.")
        return found[0]

    def tables(self) -> Iterator[Table]:
        for name in dict.fromkeys(row.label for row in self.rows):
            rows = [row for row in self.rows if row.label == name]
            rated = [row for row in rows if row.flops or row.items]
            for title, columns, some in ((name, _TIMES, rows), ("", _RATES, rated)):
                if cells := [[getattr(row, field) for field in columns] for row in some]:
                    yield Table(title, [*columns.values()], cells).without_empty_columns()

    def _parts(self) -> Iterator[str | Table]:
        yield from self.tables()
        yield from (*self.notes, describe(self.environment))

    def compare(self, old: Benchmark | str | os.PathLike[str]) -> Report:
        """A table of each median beside the one in `old`: earlier results, or the path of their file."""
        old = old if isinstance(old, Benchmark) else load_benchmark(old)
        before, now = ({(row.label, row.contender): row for row in each.rows} for each in (old, self))
        cells = []
        for key in {**now, **before}:
            a, b = before.get(key), now.get(key)
            cells.append(
                [
                    *key,
                    a and a.median,
                    b and b.median,
                    a and b and a.median / b.median,
                    a and a.speed,
                    b and b.speed,
                ]
            )
        columns = [Column("row"), Column("contender"), Column("before", duration), Column("now", duration)]
        columns += [Column(title, _times) for title in ("now as fast", "speed before", "speed now")]
        changes = (
            f"{name} was {old.environment.get(name)}, and is {value}."
            for name, value in self.environment.items()
            if old.environment.get(name) != value
        )
        return Report([Table("Against the older results", columns, cells, len(cells)), *changes])

    def plot(self) -> Plot:
        """Plot throughput against batch size for one function's sweep, or else each contender's speed-up."""
        if not self.rows:
            raise ValueError("There are no results to plot.")
        is_sweep = len({row.row for row in self.rows}) == 1 < len({row.batch for row in self.rows})
        draw = _draw_sweep if is_sweep and all(row.batch and row.items for row in self.rows) else _draw_speeds
        return Plot(lambda axes: draw(axes, self.rows), repr(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the results as JSON. The file is replaced atomically."""
        rows = [*map(dataclasses.asdict, self.rows)]
        stored = {"format": FORMAT, "environment": self.environment, "notes": self.notes, "rows": rows}
        write_at_once(Path(path), json.dumps(stored, indent=1))


def _draw_sweep(axes: Any, rows: Sequence[Measurement]) -> None:
    lines = defaultdict(list)
    for row in rows:
        lines[label(row.contender, None, row.dtype)].append((row.batch, row.items_per_second))
    for name, points in lines.items():
        axes.plot(*zip(*sorted(points)), "o-", label=f" {name}")
    batches = sorted({row.batch or 0 for row in rows})
    axes.set(
        xscale="log", xlabel="batch", ylabel="items per second per chip", ylim=(0, None), title=rows[0].row
    )
    axes.set_xticks(batches, [*map(str, batches)])
    axes.minorticks_off()
    axes.figure.legend(loc="outside right upper")


def _draw_speeds(axes: Any, rows: Sequence[Measurement]) -> None:
    labels, names = (
        [*dict.fromkeys(getattr(row, field) for row in rows)] for field in ("label", "contender")
    )
    height = 0.8 / len(names)
    for number, name in enumerate(names):
        own = [row for row in rows if row.contender == name]
        places = [labels.index(row.label) - 0.4 + (number + 0.5) * height for row in own]
        axes.barh(places, [row.speed for row in own], height, label=f" {name}")
    axes.axvline(1, color="gray", linewidth=0.8)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel="times as fast as the best baseline", ylim=(len(labels) - 0.5, -0.5))
    axes.figure.set_figheight(max(2.5, 1 + 0.15 * len(labels) * (len(names) + 1)))
    axes.figure.legend(loc="outside right upper")


def load_benchmark(path: str | os.PathLike[str]) -> Benchmark:
    """Read the results that `save` wrote. A damaged file, or one over 16 MiB, raises a `ValueError`."""
    try:
        with open(path, "rb") as file:
            if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise ValueError(f"it is larger than {size(MAX_BYTES)}")
        match stored := json.loads(data):
            case {"format": int(number)} if number > FORMAT:
                raise ValueError(f"its format is {number}, which needs a newer tracedispatch")
            case {"format": 1, "environment": dict(), "notes": list(), "rows": list()}:
                return Benchmark(
                    map(_read_row, stored["rows"]), map(str, stored["notes"]), stored["environment"]
                )
        raise ValueError("it lacks the format, environment, notes or rows")
    except (OSError, ValueError, RecursionError) as error:
        raise ResultsError(f"{path} cannot be read as benchmark results: {error}") from None


def _read_row(stored: Any) -> Measurement:
    if not isinstance(stored, dict):
        raise ValueError(f"a row is {stored!r:.40}")
    is_number = lambda x: type(x) in (int, float) and 0 <= x < 1e100
    checks = {
        "str": lambda x: type(x) is str,
        "int": lambda x: type(x) is int and is_number(x),
        "float": is_number,
        "tuple[float, ...]": lambda x: type(x) is list and x and all(is_number(n) and n for n in x),
    }
    values = {}
    for field in dataclasses.fields(Measurement):
        kind, value = str(field.type).removesuffix(" | None"), stored.get(field.name)
        is_valid = checks[kind](value) or (value is None and kind != field.type)
        if not is_valid or (field.name == "chips" and not value):
            raise ValueError(f"a row has {value!r:.40} for its {field.name}")
        values[field.name] = tuple(value) if isinstance(value, list) else value
    return Measurement(**values)  # type: ignore[arg-type]
