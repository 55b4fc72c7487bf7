"""The roofline plot of a profile."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tracedispatch._util.timing import time_alternately
from tracedispatch.dispatch.chips import chip_named, chip_of
from tracedispatch.display.plots import Plot
from tracedispatch.display.reports import Column, Table
from tracedispatch.display.units import amount
from tracedispatch.jit.compiled import jit

_POINTS = 8


class Roof(NamedTuple):
    name: str
    flops: float
    bandwidth: float


@functools.cache
def _measured_roof() -> Roof:
    """The best of XLA's matmul and ours: on square matrices for the FLOPs, and on a vector for the bytes."""
    square, wide = jnp.ones((1024, 1024), jnp.float32), jnp.ones((2048, 2**13), jnp.float32)

    def least(*args: Any) -> float:
        calls = {
            "XLA": functools.partial(jnp.matmul, *args),
            "ours": functools.partial(jit(jnp.matmul), *args),
        }
        return min(min(timing.samples) for timing in time_alternately(calls, 6).values())

    rates = 2 * 1024**3 / least(square, square), wide.nbytes / least(wide, wide[0])
    return Roof("this device, as measured", *rates)


def roofline(parts: Mapping[str, Any], chip: str | None) -> Plot:
    """`parts` have `.flops`, `.bytes` and `.seconds`. Without a time, a part is drawn on the roof."""
    known = chip_of(jax.devices()[0]) if chip is None else chip_named(chip)
    share = known.devices if known and chip is None else 1
    roof = Roof(known.name, known.flops / share, known.bandwidth / share) if known else _measured_roof()
    most = lambda intensity: np.minimum(roof.flops, intensity * roof.bandwidth)
    counted = [(name, part) for name, part in parts.items() if part.flops and part.bytes]
    if not counted:
        raise ValueError("The profile has no floating-point operations to plot.")
    timed = chip is None and any(part.seconds for _, part in counted)
    counted = [
        (name, part) for name, part in counted if part.seconds or not timed
    ]  # XLA may have dropped one
    counted.sort(
        key=lambda each: -(each[1].seconds if timed else each[1].flops / most(each[1].flops / each[1].bytes))
    )
    points = [
        (name, part.flops / part.bytes, part.flops / part.seconds if timed else most(part.flops / part.bytes))
        for name, part in counted[:_POINTS]
    ]
    rate = "achieved FLOP/s" if timed else "attainable FLOP/s"

    def draw(axes: Any) -> None:
        ridge, xs = roof.flops / roof.bandwidth, [x for _, x, _ in points]
        span = np.array([min(*xs, ridge) / 3, ridge, max(*xs, ridge) * 3])
        axes.loglog(span, most(span), color="gray", label=f"roof: {roof.name}")
        for (name, x, y), marker in zip(points, "osD^v<>P"):
            axes.plot(x, y, marker, label=f" {name}", alpha=0.85)
        axes.set(xlabel="FLOPs per byte, unfused", ylabel=rate)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter(lambda rate, _: amount(rate))
        axes.tick_params(which="minor", labelbottom=False, labelleft=False)
        axes.figure.legend(loc="outside right upper")

    columns = [Column(""), Column("FLOPs/byte", "{:.2f}".format), Column(rate, amount)]
    title = f"Roof of {roof.name}: {amount(roof.flops)}FLOP/s, {amount(roof.bandwidth)}B/s"
    return Plot(draw, Table(title, columns, points).text())
