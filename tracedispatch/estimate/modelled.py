"""A step's memory, work and expected time, from its graph and its shardings."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from tracedispatch._jax.partitioning import Spec
from tracedispatch.display.units import duration, size
from tracedispatch.estimate.results import GRAPH, Estimate
from tracedispatch.estimate.steps import Step
from tracedispatch.graph.nodes import Atom
from tracedispatch.sharding.cost import Cost, cost_of
from tracedispatch.sharding.links import Links
from tracedispatch.sharding.model import Model
from tracedispatch.sharding.program import Program
from tracedispatch.sharding.propagation import Shardings
from tracedispatch.sharding.slices import Slice

_UNFITTED = "the model's constants were fitted on TPUs, and no time on a GPU has been compared with it."


class Modelled:
    """Its bytes are those of one device."""

    def __init__(self, step: Step, program: Program, model: Model, pins: Mapping[Atom, Spec]) -> None:
        self.step, self.program, self.model, self.links = step, program, model, model.links
        self.shardings = Shardings(program, self.links, pins)
        self.cost = cost_of(program, self.shardings, model)
        self.capacity = self.links.target.capacity
        self.held = sum(self.model.bytes(x, self.shardings[x]) for x in program.main.inputs)
        self.peak, self.fits = self.cost.peak, self.cost.peak <= self.capacity
        if step.over_limit is not None:
            self.peak, self.fits = step.over_limit.least or self.peak, False

    @staticmethod
    def of(step: Step, flash: bool, target: Slice | None = None) -> Modelled:
        """With `flash`, attention as it is written counts as a flash kernel."""
        program = step.program
        links = step.links if target is None else Links(target, step.mesh.shape)
        assert links is not None
        return Modelled(step, program, Model(links, *(step.logits, step.causal) if flash else ()), {})

    def row(self, name: str, chips: int) -> Estimate:
        step, devices, cost = self.step, self.links.chip.devices, self.cost
        row = Estimate(
            name,
            chips,
            step.batch,
            self.fits,
            devices * self.peak,
            devices * self.capacity,
            step.profile.flops,
            step.fallbacks,
            method=GRAPH,
            axes=dict(step.mesh.shape),
            model_flops=step.profile.model_flops,
        )
        if not self.fits:
            return dataclasses.replace(row, notes=step.limit_notes)
        over = [seconds for name, seconds in cost.totals.items() if name.startswith("over ")]
        bounds = {
            "compute": cost.totals["compute"],
            "memory": (sum(cost.touched) + cost.written) / self.model.bandwidth,
            "interconnect": max(over, default=0.0),
        }
        row = dataclasses.replace(
            row,
            flops_per_chip=devices * cost.totals["flops"],
            collectives=dict(cost.collectives),
            collective_bytes=devices * cost.sent.total(),
            bounds=bounds,
        )
        return self.with_expectation(row)

    def with_expectation(self, row: Estimate) -> Estimate:
        parts = {name: seconds for name, seconds in self.cost.seconds.items() if seconds > 0}
        if row.bounds and (short := max(row.bounds.values()) - sum(parts.values())) > 0:
            longest = max(row.bounds, key=row.bounds.__getitem__)
            parts[longest] = parts.get(longest, 0) + short
        most = row.chips * self.links.chip.flops * sum(parts.values())
        return dataclasses.replace(
            row,
            expected_parts=parts,
            expected_mfu=row.model_flops / most if most and row.model_flops is not None else None,
            bound_by=_bound_of(self.cost),
            notes=(
                *row.notes,
                *self.program.notes,
                *self.model.notes,
                *[_UNFITTED] * self.links.is_gpu,
            ),
        )

    def flash_note(self) -> tuple[str, ...]:
        if not self.model.logits:
            return ()
        plain = cost_of(self.program, self.shardings, Model(self.links))
        need = size(self.links.chip.devices * plain.peak)
        fits = plain.peak <= self.capacity
        outcome = f"takes {duration(plain.seconds.total())} and {need}" if fits else f"needs {need}, too much"
        return (f"attention is counted as a flash kernel, as was asked. As written, the step {outcome}.",)


def _bound_of(cost: Cost) -> str:
    work = {name: cost.seconds[name] for name in ("compute", "memory")}
    longest = cost.busy if cost.busy.total() > sum(work.values()) else work
    return max(longest, key=longest.__getitem__)
