"""`td.estimate`."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tracedispatch._jax.compiler import memory_of
from tracedispatch.dispatch.costs import size_in_bytes
from tracedispatch.display.reports import Column, Shown, Table
from tracedispatch.display.units import amount, counted, duration, size
from tracedispatch.estimate import builders
from tracedispatch.estimate.hlo import work_in
from tracedispatch.estimate.slices import Slice, devices_of, mesh_of, read_slice
from tracedispatch.jit import ahead
from tracedispatch.jit.compiled import Compiled, jit
from tracedispatch.jit.options import UNSET
from tracedispatch.state.call import Call, Caller, check_callable
from tracedispatch.state.values import is_array
from tracedispatch.tools.chips import chip_of
from tracedispatch.tools.profile import profile

_MOST_BATCH = 2**24


@dataclasses.dataclass(frozen=True)
class Estimate:
    """One step on one slice. If it does not fit, what is read from its program is None."""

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
    """As compiled, so with the work that is replicated or that XLA recomputes."""
    collectives: Mapping[str, int] | None = None
    collective_bytes: float | None = None
    bounds: Mapping[str, float] | None = None
    """The seconds that "compute", "memory" and "interconnect" would each take at the chip's peak."""
    notes: tuple[str, ...] = ()

    @property
    def estimated_seconds(self) -> float | None:
        """The longest of `bounds`. A real step takes longer."""
        return max(self.bounds.values()) if self.bounds else None


class Estimates(Shown, Mapping[str, Estimate]):
    """An `Estimate` for each target, by the name that it was given."""

    def __init__(self, rows: Sequence[Estimate]) -> None:
        self._rows = {row.target: row for row in rows}

    def __getitem__(self, target: str) -> Estimate:
        return self._rows[target]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def _parts(self) -> Iterator[str | Table]:
        whole, rows = "{:,}".format, self._rows.values()
        columns = [Column("slice"), Column("chips", whole), Column("batch", whole), Column("fits")]
        columns += [Column("peak/chip", size), Column("of", size), Column("largest batch", whole)]
        needs = lambda row: row.peak_bytes if row.fits else f"≥ {size(row.peak_bytes)}"
        yield Table(
            "Memory, by the TPU compiler",
            columns,
            [
                (r.target, r.chips, r.batch, "yes" if r.fits else "no", needs(r), r.capacity, r.largest_batch)
                for r in rows
            ],
        ).without_empty_columns()
        columns = [
            Column("slice"),
            Column("FLOPs", amount),
            Column("FLOPs/chip", amount),
            Column("sent/chip", size),
        ]
        columns += [Column("estimated time", duration, True), Column("bound by"), Column("collectives")]
        yield Table("Work", columns, map(_work_cells, rows)).without_empty_columns()
        for row in rows:
            yield from (f"{row.target}: {note}" for note in row.notes)
            yield from (f"{row.target}: {each} falls back to the host." for each in row.fallbacks)
        yield "Nothing was run. A time is an estimate from the chip's peak rates; a real step takes longer."


def _work_cells(row: Estimate) -> list[Any]:
    bound = row.bounds and max(row.bounds, key=row.bounds.__getitem__)
    kinds = row.collectives and ", ".join(f"{n:,} {kind}" for kind, n in sorted(row.collectives.items()))
    collectives = None if row.collectives is None else kinds or "none"
    return [
        row.target,
        row.flops,
        row.flops_per_chip,
        row.collective_bytes,
        row.estimated_seconds,
        bound,
        collectives,
    ]


def estimate(
    build: builders.Builder,
    targets: str | Sequence[str],
    *,
    axes: Mapping[str, int] | None = None,
    batch: int | None = None,
    search: bool = True,
) -> Estimates:
    """Compile a step for TPU slices, from shapes alone and without a TPU, and tabulate what it would need.

    Args:
        build: From a mesh to `(step, args)`. The arguments may be `jax.ShapeDtypeStruct`s with shardings on
            that mesh, and models from `nnx.eval_shape`. It may also take the global `batch`.
        targets: Topologies such as "v5e:2x2", or Cloud names such as "v5p-128".
        axes: The mesh, such as `{"data": -1, "model": 4}`. By default it has one axis, "data".
        batch: By default the builder's own, or else one for each device.
        search: Find the largest batch that fits, to within an eighth. That takes several more compilations.
    """
    check_callable(build, "td.estimate")
    if batch is not None:
        builders.check_call(build, None, batch=builders.check_count(batch, "batch"))
    slices = {name: read_slice(name) for name in ([targets] if isinstance(targets, str) else targets)}
    meshes = {name: mesh_of(devices_of(target), axes) for name, target in slices.items()}
    return Estimates([_on_slice(build, name, slices[name], meshes[name], batch, search) for name in slices])


def _on_slice(
    build: builders.Builder, name: str, target: Slice, mesh: Mesh, batch: int | None, search: bool
) -> Estimate:
    if builders.takes(build, "batch"):
        batch = batch or builders.default_of(build, "batch") or mesh.size
    attempt = lambda batch: _Attempt(
        *builders.step_of(build, mesh, **{"batch": batch} if batch else {}), mesh
    )
    first, cores = attempt(batch), mesh.size // target.chips
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        flops = profile(first.step, *first.args).flops
    row = Estimate(
        name,
        target.chips,
        batch,
        first.fits,
        cores * first.peak,
        cores * first.capacity,
        flops,
        first.fallbacks,
    )
    if batch and search:
        row = dataclasses.replace(
            row, largest_batch=_largest_batch(attempt, first, batch, math.gcd(batch, mesh.size))
        )
    if not first.fits:
        return row
    work, chip = work_in(first.compiled.as_text()), chip_of(mesh.devices.flat[0])
    bounds = chip and {
        "compute": work.flops / chip.flops,
        "memory": work.bytes / chip.bandwidth,
        "interconnect": work.sent / chip.interconnect,
    }
    notes = ["its peak rates are not in the table of chips, so it has no time."] * (chip is None)
    if work.uncounted_loops:
        notes.append(
            f"the iterations of {counted(work.uncounted_loops, 'loop')} depend on values, and count as one."
        )
    return dataclasses.replace(
        row,
        flops_per_chip=cores * work.flops,
        collectives=dict(work.collectives),
        collective_bytes=cores * work.sent,
        bounds=bounds,
        notes=tuple(notes),
    )


class _Attempt:
    """A step compiled for a mesh, if it fits. Its bytes are those of one device."""

    def __init__(self, step: Any, args: tuple[Any, ...], mesh: Mesh) -> None:
        self.step: Any = step if hasattr(step, "lower") else jit(step)
        self.args, self.capacity = args, mesh.devices.flat[0].device_memory_bytes_limit
        self.compiled: Any = None
        self.fallbacks: tuple[str, ...] = ()
        is_ours = isinstance(self.step, Compiled)
        call = self.step._executor.call(args, {}) if is_ours else Caller(step, keyed=False)(args, {})
        shapes = _shapes_on(mesh, call, is_ours and self.step._executor.options.in_shardings is not UNSET)
        self.held = self.peak = sum(map(_bytes_on_a_device, shapes))
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            call.run(self._lower, shapes)
        if self.held <= self.capacity:
            self._compile()

    @property
    def fits(self) -> bool:
        return self.compiled is not None and self.peak <= self.capacity

    def _lower(self, fn: Any, objects: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._lowered = self.step.lower(*args)
        if isinstance(self.step, Compiled):
            executor = self.step._executor
            self.fallbacks = tuple(ahead.host_work(executor, executor.call(args, kwargs), ["tpu"]))

    def _compile(self) -> None:
        try:
            self.compiled = self._lowered.compile()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error) or "hbm" not in str(error).lower():
                raise
            needed = re.search(r"([\d.]+)([GT])\b", str(error))
            self.peak = max(
                self.capacity, round(float(needed[1]) * 2 ** {"G": 30, "T": 40}[needed[2]]) if needed else 0
            )
        else:
            self.peak = (
                memory_of(self.compiled).peak + self.compiled.memory_analysis().generated_code_size_in_bytes
            )


def _shapes_on(mesh: Mesh, call: Call, is_placed: bool) -> list[Any]:
    """A call's arrays as shapes. If nothing says where they are, each device has them all."""

    devices = set(mesh.devices.flat)

    def sharding_of(leaf: Any) -> Any:
        sharding = getattr(leaf, "sharding", None)
        if not isinstance(sharding, NamedSharding):
            return None
        if isinstance(sharding.mesh, Mesh) and sharding.device_set <= devices:
            return sharding
        return NamedSharding(mesh, sharding.spec) if any(sharding.spec) else None

    shardings = [*map(sharding_of, call.leaves)]
    otherwise = None if is_placed or any(shardings) else NamedSharding(mesh, PartitionSpec())
    return [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding or otherwise, weak_type=aval.weak_type)
        if is_array(leaf)
        else leaf
        for leaf, aval, sharding in zip(call.leaves, call.avals(), shardings)
    ]


def _bytes_on_a_device(leaf: Any) -> int:
    if (sharding := getattr(leaf, "sharding", None)) is None:
        return 0
    return size_in_bytes(jax.core.ShapedArray(sharding.shard_shape(leaf.shape), leaf.dtype))


def _largest_batch(attempt: Callable[[int], Any], first: Any, batch: int, unit: int) -> int:
    """A multiple of `unit` that was compiled and fits, or 0. The compiler recomputes to make room, so memory
    does not grow evenly with the batch, and only a search can tell."""
    low, high, last = 0, None, first
    while True:
        low, high = (batch, high) if last.fits else (low, batch)
        if high is None:
            room = (last.capacity - last.held) / max(last.peak - last.held, 1)
            batch = min(int(low * min(max(room, 1.5), 64)) // unit * unit + unit, _MOST_BATCH // unit * unit)
            if batch <= low:
                return low
        elif high - low <= max(unit, low // 8):
            return low
        else:
            batch = max(math.isqrt(low * high) // unit * unit, low + unit)
        last = attempt(batch)
