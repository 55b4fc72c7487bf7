"""What `td.jit(shard=...)` has chosen: in words for `explain()`, and as a picture."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from html import escape
from typing import Any, NamedTuple

from tracedispatch._jax import core
from tracedispatch._jax.shardy import Split
from tracedispatch.compile.auto_sharding import Choice
from tracedispatch.dispatch.costs import size_in_bytes
from tracedispatch.display.units import counted, duration, size
from tracedispatch.sharding.search import Candidate
from tracedispatch.sharding.strategies import parallelism

_LISTED = 16
_FRAME = '<rect width="64" height="64" fill="#8882" stroke="currentColor" stroke-opacity=".45"/>'
_COLOURS = ("#4285f4", "#f48c28", "#34a853", "#a142f4", "#ea4335")


class _Group(NamedTuple):
    """Arguments that differ only in the numbers in their names, as the weights of repeated layers do."""

    name: str
    arrays: int
    aval: Any
    split: Split

    @property
    def spec(self) -> str:
        return f"P({', '.join(repr(x[0] if len(x) == 1 else x or None) for x in self.split)})"


def _groups(choice: Choice) -> list[_Group]:
    """The largest first. Axes of the mesh that have one device are left out."""
    found: dict[tuple[Any, ...], int] = {}
    for var, own in zip(choice.program.recorded.inputs, choice.search.program.main.inputs):
        if core.is_array_type(var.aval):
            split = tuple(
                tuple(x for x in names if choice.mesh.shape[x] > 1) for names in choice.candidate.pins[own]
            )
            key = re.sub(r"(?<=[\['._])\d+\b", "*", var.name or "a value"), var.aval, split
            found[key] = found.get(key, 0) + 1
    groups = [_Group(name, count, aval, split) for (name, aval, split), count in found.items()]
    return sorted(groups, key=lambda each: -each.arrays * size_in_bytes(each.aval))


def _summary(candidate: Candidate, choice: Choice) -> str:
    axes = (x for x in candidate.strategy if x.size > 1)
    mesh = ", ".join(f"{x.name}={x.size} ({parallelism(x, choice.search.dimensions)})" for x in axes)
    return (
        f"{mesh}: an estimated {duration(candidate.seconds)} and {size(candidate.cost.peak)} on each device"
    )


def describe(choice: Choice) -> Iterator[tuple[str, str]]:
    yield "mesh", _summary(choice.candidate, choice)
    if choice.search.target.is_stand_in:
        yield "mesh", "no figures are known for these devices, so the times only rank the meshes"
    if choice.peak:
        yield "memory", f"XLA needs {size(choice.peak)} of the {size(choice.search.capacity)} on each device"
    groups = _groups(choice)
    for each in groups[:_LISTED]:
        yield (
            "sharding",
            f"{each.name}: {f'{each.arrays} x ' * (each.arrays > 1)}{core.describe(each.aval)} {each.spec}",
        )
    if len(groups) > _LISTED:
        yield "sharding", f"{len(groups) - _LISTED} smaller groups (see shardings_for)"
    cost = choice.candidate.cost
    for name, sent in sorted(cost.sent.items(), key=lambda each: -each[1]):
        yield "sends", f"{size(sent)} by {name}, as estimated"
    if (other := choice.runner_up) is not None:
        yield "runner-up", _summary(other, choice)


def picture(choice: Choice) -> str:
    """Each group of arguments as a box, cut by lines in the colours of the mesh's axes that split it."""
    sizes = {name: count for name, count in choice.mesh.shape.items() if count > 1}
    colours = {name: _COLOURS[at % len(_COLOURS)] for at, name in enumerate(sizes)}
    legend = " ".join(
        f'<b style="color:{colours[name]}">{escape(str(name))}: {counted(count, "device")}</b>'
        for name, count in sizes.items()
    )

    def box(group: _Group) -> str:
        """It shows two axes, the split ones if there are any."""
        by_interest = sorted(
            range(group.aval.ndim), key=lambda at: (not group.split[at], -group.aval.shape[at])
        )
        lines = []
        for is_across, at in enumerate(sorted(by_interest[:2])):
            count = math.prod(sizes[name] for name in group.split[at])
            for cut in range(1, count, math.ceil(count / 16)):
                spans = (
                    count // math.prod(sizes[x] for x in group.split[at][: n + 1])
                    for n in range(len(group.split[at]))
                )
                name = next(name for name, span in zip(group.split[at], spans) if cut % span == 0)
                path = f"M{64 * cut / count:.1f},0v64" if is_across else f"M0,{64 * cut / count:.1f}h64"
                lines.append(f'<path d="{path}" stroke="{colours[name]}" stroke-width="1.5"/>')
        caption = "<br>".join(map(escape, (group.name, core.describe(group.aval), group.spec)))
        drawing = f'<svg width="66" height="66" viewBox="-1 -1 66 66">{_FRAME}{"".join(lines)}</svg>'
        return f'<div style="width:170px;overflow-wrap:anywhere;font-size:11px">{drawing}<br>{caption}</div>'

    boxes = "".join(box(each) for each in _groups(choice)[:_LISTED] if each.aval.ndim)
    return f'<p>{legend}</p><div style="display:flex;flex-wrap:wrap;gap:12px">{boxes}</div>'
