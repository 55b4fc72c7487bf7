"""`td.rank_shardings`."""

from __future__ import annotations

import dataclasses
from typing import Any

from jax.sharding import PartitionSpec

from tracedispatch._jax.compiler import prepare_libtpu
from tracedispatch.capture.state.call import check_callable
from tracedispatch.estimate import builders
from tracedispatch.estimate.modelled import Modelled
from tracedispatch.estimate.results import Estimate, Ranking
from tracedispatch.estimate.steps import Step
from tracedispatch.sharding.links import Links
from tracedispatch.sharding.search import MOST_TENSOR, arrangements
from tracedispatch.sharding.slices import UnknownTarget, absent_devices, mesh_of, read_slice
from tracedispatch.sharding.strategies import mesh_shape


def rank_shardings(
    build: builders.Builder, target: str, *, batch: int | None = None, flash_attention: bool | None = None
) -> Ranking:
    """Estimate a step on each mesh of "data", "fsdp" and "tensor" that a slice has, the quickest first.

    The arguments are those of `td.estimate`. A builder may shard its arrays over those three axes. If it
    shards none, each row's `shardings` has the best for that mesh, and the first row is the choice of
    `td.jit(shard=True)`.
    """
    check_callable(build, "td.rank_shardings")
    builders.check_batch(build, batch)
    prepare_libtpu()  # before anything makes JAX look for devices
    devices = absent_devices(where := read_slice(target))
    batch = builders.batch_for(build, batch, len(devices))
    flash = bool(flash_attention)

    def step_for(axes: dict[str, int]) -> Step:
        return Step(build, mesh_of(devices, axes), batch, links=Links(where, axes), flash=flash_attention)

    def row_of(found: Modelled, **fields: Any) -> tuple[Estimate, Modelled]:
        return dataclasses.replace(found.row(target, where.chips), **fields), found

    meshes = [
        mesh for mesh in arrangements(len(devices)) if (batch or 0) % (len(devices) // mesh["tensor"]) == 0
    ]
    first, order = step_for(meshes[0]), lambda x: (not x[0].fits, x[0].expected_seconds or 0, x[0].peak_bytes)
    if first.shards_nothing:
        search, names = first.searched()
        rows = []
        for each in search.on_each_mesh():
            specs = (
                PartitionSpec(*(x or None for x in each.pins[var])) for var in search.program.main.inputs
            )
            found = Modelled(first, search.program, each.model, each.pins)
            rows.append(row_of(found, axes=mesh_shape(each.strategy), shardings=dict(zip(names, specs))))
        rows = [rows[0], *sorted(rows[1:], key=order)] if rows[0][0].fits else sorted(rows, key=order)
    elif not (meshes := [mesh for mesh in meshes if mesh["tensor"] <= MOST_TENSOR]):
        raise UnknownTarget(
            f"A batch of {batch} cannot be split over {target}, whatever the tensor axis takes."
        )
    else:
        steps = [first, *map(step_for, meshes[1:])]
        for step in steps:
            step.profile = first.profile
        rows = sorted((row_of(Modelled.of(step, flash)) for step in steps), key=order)
    (best, found), others = rows[0], [row for row, _ in rows[1:]]
    best = dataclasses.replace(best, notes=best.notes + found.flash_note() * (best.fits and flash))
    named = lambda row: ",".join(f"{name}={size}" for name, size in row.axes.items())
    return Ranking({named(row): row for row in (best, *others)})
