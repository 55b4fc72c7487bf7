"""A step's memory and work by the compiler for its devices."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax

from tracedispatch._jax.compiler import memory_of, needed_by
from tracedispatch.dispatch.costs import size_in_bytes
from tracedispatch.display.units import counted
from tracedispatch.estimate.hlo import work_in
from tracedispatch.estimate.results import Estimate
from tracedispatch.estimate.steps import Step
from tracedispatch.sharding.links import Links


class Compilation:
    """A step compiled for its mesh, if it fits. Its bytes are those of one device."""

    def __init__(self, step: Step, capacity: int) -> None:
        self.capacity = capacity
        self._compiled: Any = None
        _ = step.program  # which settles its shapes
        self.held = self.peak = sum(map(_bytes_on_a_device, step.shapes))
        if step.over_limit is not None:
            self.peak = step.over_limit.least or self.held
        elif self.held <= capacity:
            self._compile(step.lower())

    @property
    def fits(self) -> bool:
        return self._compiled is not None and self.peak <= self.capacity

    def _compile(self, lowered: Any) -> None:
        try:
            self._compiled = lowered.compile()
        except jax.errors.JaxRuntimeError as error:
            if (needed := needed_by(error)) is None:
                raise
            self.peak = max(self.capacity, needed)
        else:
            code = self._compiled.memory_analysis().generated_code_size_in_bytes
            self.peak = memory_of(self._compiled).peak + code

    def with_work(self, row: Estimate, devices: int, links: Links | None, in_kernels: float) -> Estimate:
        """A chip has that many `devices`. XLA does not count the FLOPs `in_kernels` of one of them."""
        work, notes = work_in(self._compiled.as_text()), [*row.notes]
        flops = devices * (work.flops + in_kernels)
        bounds = None
        if links is not None:
            transfers = (links.quickest(kind, group, size) for (kind, group), size in work.transfers.items())
            bounds = {
                "compute": flops / links.chip.flops,
                "memory": devices * work.bytes / links.chip.bandwidth,
                "interconnect": max(transfers, default=0.0),
            }
        notes += ["its peak rates are not in the table of chips, so it has no time."] * (links is None)
        if work.uncounted_loops:
            loops = counted(work.uncounted_loops, "loop")
            notes.append(f"the iterations of {loops} depend on values, and count as one.")
        return dataclasses.replace(
            row,
            flops_per_chip=flops,
            collectives=dict(work.collectives),
            collective_bytes=devices * work.sent,
            bounds=bounds,
            notes=tuple(notes),
        )


def _bytes_on_a_device(leaf: Any) -> int:
    if (sharding := getattr(leaf, "sharding", None)) is None:
        return 0
    return size_in_bytes(jax.core.ShapedArray(sharding.shard_shape(leaf.shape), leaf.dtype))
