"""`td.estimate`."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.sharding import Mesh

from tracedispatch._jax.compiler import prepare_libtpu
from tracedispatch.capture.state.call import check_callable
from tracedispatch.estimate import builders
from tracedispatch.estimate.compiler import Compilation
from tracedispatch.estimate.modelled import Modelled
from tracedispatch.estimate.results import GPU_COMPILER, Estimate, Estimates
from tracedispatch.estimate.steps import Step
from tracedispatch.sharding.links import Links
from tracedispatch.sharding.slices import Slice, absent_devices, devices_of, mesh_of, read_slice

_MOST_BATCH = 2**24


def estimate(
    build: builders.Builder,
    targets: str | Sequence[str],
    *,
    axes: Mapping[str, int] | None = None,
    batch: int | None = None,
    search: bool = True,
    compiler: bool | None = None,
    flash_attention: bool | None = None,
) -> Estimates:
    """The memory and the time that a step would need on TPUs or GPUs, from shapes alone and without them.

    Args:
        build: From a mesh to `(step, args)`. The arguments may be `jax.ShapeDtypeStruct`s with shardings on
            that mesh, and models from `nnx.eval_shape`. It may also take the global `batch`.
        targets: Topologies such as "v5e:2x2", Cloud names such as "v5p-128", or GPUs such as "H100-8".
        axes: The mesh, such as `{"data": -1, "model": 4}`. By default it has one axis, "data", or for a step
            under `td.jit(shard=True)` it is the mesh that the step would choose.
        batch: By default the builder's own, or else one for each device.
        search: Find the largest batch that fits, to within an eighth. That takes several more attempts.
        compiler: Whether the real compiler gives the memory. By default it does if it is installed: libtpu,
            or for H100s JAX's CUDA plugin.
        flash_attention: By default the estimate is of the program that would run. Without the compiler, True
            asks what a flash kernel would give even if the step gets none, and False counts none.
    """
    check_callable(build, "td.estimate")
    builders.check_batch(build, batch)
    slices = {name: read_slice(name) for name in ([targets] if isinstance(targets, str) else targets)}
    prepare_libtpu()  # before anything makes JAX look for devices
    compiles = {name: x.has_compiler if compiler is None else compiler for name, x in slices.items()}
    devices = {name: (devices_of if compiles[name] else absent_devices)(x) for name, x in slices.items()}
    meshes = {name: mesh_of(each, axes) for name, each in devices.items()}
    rows = {}
    for name, mesh in meshes.items():
        links = None if compiles[name] else Links(slices[name], mesh.shape)
        flash = None if links is None else flash_attention
        step_for = functools.partial(Step, build, mesh, links=links, flash=flash, keeps_mesh=axes is not None)
        step = step_for(size := builders.batch_for(build, batch, mesh.size))
        row, first, attempt = (
            _compiled(name, slices[name], step)
            if links is None
            else _modelled(name, slices[name].chips, step, bool(flash_attention))
        )
        if size and search:
            again = lambda batch, step_for=step_for, attempt=attempt: attempt(step_for(batch))
            largest = _largest_batch(again, first, size, math.gcd(size, mesh.size))
            row = dataclasses.replace(row, largest_batch=largest)
        rows[name] = row
    return Estimates(rows)


Attempt = Callable[[Step], Any]


def _modelled(name: str, chips: int, step: Step, flash: bool) -> tuple[Estimate, Any, Attempt]:
    row = (first := Modelled.of(step, flash)).row(name, chips)
    row = dataclasses.replace(row, notes=row.notes + first.flash_note() * row.fits)
    return row, first, lambda step: Modelled.of(step, flash)


def _compiled_for_gpus(name: str, target: Slice, step: Step) -> tuple[Estimate, Any, Attempt]:
    """XLA gives only the memory. It does not count the work of the libraries that it calls on a GPU."""
    modelled = Modelled.of(step, False, target)
    first = Compilation(step, modelled.capacity)
    modelled.peak, modelled.fits = first.peak, first.fits
    row = dataclasses.replace(modelled.row(name, target.chips), method=GPU_COMPILER)
    return row, first, lambda step: Compilation(step, modelled.capacity)


def _compiled(name: str, target: Slice, step: Step) -> tuple[Estimate, Any, Attempt]:
    if target.is_gpu:
        return _compiled_for_gpus(name, target, step)
    capacity, devices = _capacity(step.mesh), step.mesh.size // target.chips
    first, counts = Compilation(step, capacity), step.profile
    row = Estimate(
        name,
        target.chips,
        step.batch,
        first.fits,
        devices * first.peak,
        devices * capacity,
        counts.flops,
        step.fallbacks,
        notes=step.limit_notes,
        axes=dict(step.mesh.shape),
        model_flops=counts.model_flops,
    )
    if first.fits and target.chip:
        graph = Modelled.of(step, False, target)
        row = graph.with_expectation(
            first.with_work(row, devices, graph.links, graph.cost.totals["in kernels"])
        )
    elif first.fits:
        row = first.with_work(row, devices, None, 0)
    return row, first, lambda step: Compilation(step, capacity)


def _capacity(mesh: Mesh) -> int:
    return mesh.devices.flat[0].device_memory_bytes_limit  # type: ignore[no-any-return]


def _largest_batch(attempt: Callable[[int], Any], first: Any, batch: int, unit: int) -> int:
    """A multiple of `unit` that was tried and fits, or 0. The compiler recomputes to make room, so memory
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
