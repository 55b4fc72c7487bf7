"""`td.rank_shardings`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from jax.sharding import PartitionSpec

from tracedispatch._jax.compiler import prepare_libtpu
from tracedispatch.capture.state.call import check_callable, function_name
from tracedispatch.estimate import builders
from tracedispatch.estimate.layouts import AXES, Roles
from tracedispatch.estimate.modelled import Modelled
from tracedispatch.estimate.results import Estimate, Ranking
from tracedispatch.estimate.steps import Step
from tracedispatch.sharding.links import Links
from tracedispatch.sharding.slices import UnknownTarget, absent_devices, mesh_of, read_slice

_MOST_TENSOR = 32


def rank_shardings(
    build: builders.Builder, target: str, *, batch: int | None = None, flash_attention: bool | None = None
) -> Ranking:
    """Estimate a step on each mesh of "data", "fsdp" and "tensor" that a slice has, the quickest first.

    The arguments are those of `td.estimate`. A builder may shard its arrays over those three axes. If it
    shards none, it must take `batch`, and each row's `shardings` has those that were chosen for it.
    """
    check_callable(build, "td.rank_shardings")
    builders.check_batch(build, batch)
    prepare_libtpu()  # before anything makes JAX look for devices
    devices = absent_devices(where := read_slice(target))
    batch = builders.batch_for(build, batch, len(devices))
    if not (meshes := [*_meshes(len(devices), batch)]):
        raise UnknownTarget(
            f"A batch of {batch} cannot be split over {target}, whatever the tensor axis takes."
        )

    def step_for(
        axes: dict[str, int], batch: int | None = batch, as_written: bool = flash_attention is not None
    ) -> Step:
        return Step(build, mesh_of(devices, axes), batch, links=Links(where, axes), as_written=as_written)

    first, flash = step_for(meshes[0], as_written=True), bool(flash_attention)
    roles = None
    if not any(any(spec) for spec in first.program.pins.values()) and not first.program.prefixes:
        if batch is None:
            raise builders.BuilderError(
                f"{function_name(build)} shards nothing, so it must take `batch` to tell data from weights."
            )
        roles = Roles(first.program, step_for(meshes[0], 2 * batch, as_written=True).program)
        # One program serves all meshes here, so its attention stands for the kernel that each would get.
        flash = step_for(meshes[0]).has_kernels if flash_attention is None else flash
    rows: list[tuple[Estimate, Modelled]] = []
    for axes in meshes:
        step = first if roles else step_for(axes)
        pins = roles.pins(axes) if roles else None
        step.profile = first.profile
        found = Modelled(step, Links(where, axes), flash, pins)
        inputs = zip(step.names, step.program.main.inputs)
        chosen = (
            {name: PartitionSpec(*(x or None for x in pins[var])) for name, var in inputs} if pins else None
        )
        rows.append((dataclasses.replace(found.row(target, where.chips), axes=axes, shardings=chosen), found))
    rows.sort(key=lambda each: (not each[0].fits, each[0].expected_seconds or 0, each[0].peak_bytes))
    (best, found), others = rows[0], [row for row, _ in rows[1:]]
    best = dataclasses.replace(
        best, notes=best.notes + found.flash_note() * (best.fits and bool(flash_attention))
    )
    named = lambda row: ",".join(f"{name}={size}" for name, size in row.axes.items())
    return Ranking({named(row): row for row in (best, *others)})


def _meshes(devices: int, batch: int | None) -> Iterator[dict[str, int]]:
    divisors = lambda number: (each for each in range(1, number + 1) if number % each == 0)
    for tensor in divisors(devices):
        if tensor <= _MOST_TENSOR and (batch is None or batch % (devices // tensor) == 0):
            for data in divisors(devices // tensor):
                yield dict(zip(AXES, (data, devices // tensor // data, tensor)))
