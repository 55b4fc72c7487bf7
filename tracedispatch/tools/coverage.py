"""`td.coverage`."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tracedispatch._jax import core
from tracedispatch.backends.registry.backend import Use, find_backend
from tracedispatch.backends.registry.use_backend import scoped
from tracedispatch.dispatch import costs
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.display.reports import Column, Shown, Table
from tracedispatch.display.units import amount, size
from tracedispatch.graph.graph import interpret
from tracedispatch.rewrite.recognition import recognise
from tracedispatch.tools.dry_run import dry_run


@dataclasses.dataclass(frozen=True, repr=False)
class Coverage(Shown):
    """How many calls of each operator ran on the backend's kernels, were decomposed, or ran on XLA."""

    backend: str
    kernels: dict[str, int]
    decomposed: dict[str, int]
    on_xla: dict[str, int]
    costs: dict[str, tuple[int | None, int]]
    """For each operator that ran on XLA, its FLOPs (None if unknown) and its bytes."""

    @property
    def next(self) -> list[str]:
        """The operators to implement next: those that ran on XLA, the most expensive first."""
        return sorted(self.on_xla, key=lambda name: -(self.costs[name][0] or 0) - self.costs[name][1])

    def _parts(self) -> Iterator[str | Table]:
        own, other = sum(self.kernels.values()), sum(self.on_xla.values())
        yield f"{own:,} of {own + other:,} calls ran on the backend {self.backend}, and {other:,} on XLA."
        name, calls = Column("operator"), Column("calls", "{:,}".format, True)
        if self.on_xla:
            rows = [(op, self.on_xla[op], *self.costs[op]) for op in self.next]
            columns = [name, calls, Column("FLOPs", amount, True), Column("bytes", size, True)]
            yield Table("On XLA: implement these next", columns, rows)
        for title, counts in (("By their decompositions", self.decomposed), ("By its kernels", self.kernels)):
            if counts:
                yield Table(title, [name, calls], Counter(counts).most_common())


def coverage(fn: Callable[..., Any], /, *args: Any, backend: str, **kwargs: Any) -> Coverage:
    """Run `fn(*args, **kwargs)` on a backend, and report which operators it lacks. No state is changed."""
    calls: dict[str, Counter[str]] = defaultdict(Counter)
    spent: dict[str, tuple[int | None, int]] = {}

    def observe(op: Operator, args: Sequence[Any], params: Params, taker: str) -> None:
        calls[taker][op.name] += 1
        if taker == "XLA":
            arrays, packed = op.pack(args, params)
            ins = [*map(core.typeof, arrays)]
            outs, _ = core.abstract_eval(op.primitive, ins, packed)
            flops, (before, traffic) = costs.flops(op, ins, outs, packed), spent.get(op.name, (0, 0))
            total = None if flops is None or before is None else before + flops
            spent[op.name] = total, traffic + costs.traffic(op, ins, outs)

    use = Use(find_backend(backend), observer=observe)
    with dry_run("td.coverage", fn, args, kwargs) as dry, scoped(use):
        dry.need_values("td.coverage")
        if dry.recorded is None:
            calls.clear()
            dry.run()
        else:
            interpret(recognise(dry.recorded[0]), dry.call.leaves)
    counts = (dict(calls[taker]) for taker in ("kernel", "decomposition", "XLA"))
    return Coverage(use.backend.name, next(counts), next(counts), next(counts), spent)
