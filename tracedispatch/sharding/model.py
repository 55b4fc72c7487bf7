"""How long one operator or one collective takes on a chip.

docs/estimates.md describes the model, and says where each constant is from.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from jax import lax

from tracedispatch._jax import params as read
from tracedispatch._jax import partitioning
from tracedispatch.dispatch import kernel_call
from tracedispatch.dispatch.axes import Flow
from tracedispatch.dispatch.kinds import ELEMENTWISE, VIEWS
from tracedispatch.dispatch.operator import DefinedOperator
from tracedispatch.graph.nodes import Atom
from tracedispatch.modes.counting import Sizes, sizes_of
from tracedispatch.sharding.links import Links
from tracedispatch.sharding.partition import Collective, Split, elements, resharding, shard_shape, split_of
from tracedispatch.sharding.program import COLLECTIVES, MATMULS, Op, shape_of
from tracedispatch.sharding.propagation import Sharding

PICKS = frozenset({"slice", "dynamic_slice", "split", "unstack"})
FUSED = ELEMENTWISE | VIEWS | PICKS | {"concatenate", "stack", "pad", "tile", "iota", "stage", "empty"}
FUSED |= {"random_bits", "threefry2x32", "iota_2x32_shape", "bitcast_convert_type", "polynomial", "empty2"}
_PASSES = {lax.Precision.HIGH: 3, lax.Precision.HIGHEST: 6}
_WINDOW_OVERLAP = 2
"""The rows that a convolution or a pooling is taken to need from the neighbouring devices."""


class Constants(NamedTuple):
    """The model's constants, which are the same for every chip."""

    matmul: float = 0.83
    """The share of its peak that the matrix unit reaches. It is fitted."""
    overlap: float = 0.66
    """The share of a collective that is hidden, where there is work to hide it. It is fitted."""
    memory: float = 0.85
    link: float = 0.82
    """The shares of their peak rates that memory and links reach."""
    vector: float = 1 / 32
    """The vector unit's rate over that of matrix units of 128 x 128. It has not grown with theirs."""
    hop: float = 1e-6
    launch: float = 5e-6
    """The seconds that a collective takes for each hop, and to begin."""


class Model:
    """The times of single operators and collectives.

    Attention's `logits` are never written to memory. Of those with `causal` sizes, half are computed.
    """

    def __init__(
        self,
        links: Links,
        logits: Collection[Atom] = (),
        causal: Collection[Sizes] = (),
        constants: Constants = Constants(),  # noqa: B008
    ) -> None:
        if links.is_cpu:  # one core does the matmuls, the other operators and the collectives
            constants = constants._replace(overlap=0, vector=1)
        self.links, self.constants = links, constants
        self.logits, self.causal = logits, causal
        self.flops, self.bandwidth = (
            x / links.chip.devices for x in (links.chip.flops, links.chip.bandwidth)
        )
        self.vector_flops = self.flops * constants.vector * min(128 / links.torus.tile, 1) ** 2
        self.notes: dict[str, None] = {}

    def itemsize(self, atom: Atom) -> int:
        return 0 if atom in self.logits or not hasattr(atom.aval, "dtype") else int(atom.aval.dtype.itemsize)

    def bytes(self, atom: Atom, sharding: Sharding) -> int:
        is_away = partitioning.is_on_host(atom.aval)
        return 0 if is_away else self.itemsize(atom) * elements(shape_of(atom), sharding)

    def as_run(self, each: Collective) -> Collective:
        """For a CPU, XLA writes a reduce-scatter as an all-reduce and a slice."""
        return (
            each._replace(kind="all-reduce") if each.kind == "reduce-scatter" and self.links.is_cpu else each
        )

    def seconds(self, each: Collective, itemsize: int) -> tuple[float, float]:
        """A collective's time at the links' peak rate, and its expected time."""
        least, hops = self.links.transfer(self.as_run(each).kind, each.group, each.elements * itemsize)
        return least, least / self.constants.link + hops * self.constants.hop + self.constants.launch

    def split(
        self, op: Op, given: Sequence[Sharding], is_at_hand: Callable[[Atom, Sharding], bool] | None = None
    ) -> Split:
        """How XLA would split an operator whose operands and results have the `given` shardings.

        `is_at_hand` tells whether an operand has already been brought to another sharding.
        """
        if op.kind in COLLECTIVES:
            return Split([*given], (), (), 1)
        if op.factors is None:
            return Split([((),) * len(each) for each in given], (), (), 1)

        def seconds(split: Split) -> float:
            total = (op.flops or 0) * split.share / self.flops
            for at, (atom, own, to) in enumerate(zip((*op.inputs, *op.outputs), given, split.shardings)):
                total += self.bytes(atom, to) / self.bandwidth
                if at >= len(op.inputs):
                    steps = resharding(shape_of(atom), to, own, split.summed)
                else:
                    steps = [] if is_at_hand and is_at_hand(atom, to) else resharding(shape_of(atom), own, to)
                total += sum(self.seconds(step, atom.aval.dtype.itemsize)[0] for step in steps)
            return total

        return split_of(op.factors, given, None if op.kind in FUSED else seconds)

    def widest_sent(self, op: Op) -> int:
        """The most bytes of an operand's element that are sent. A TPU rounds a matmul's to bfloat16 first."""
        return 2 if op.kind in MATMULS and passes(op) == 1 and self.links.chip.torus else 16

    def flops_of(self, op: Op, split: Split) -> float:
        flops, logits = (op.flops or 0) * split.share, self.logits
        if inside := [x for x in (*op.inputs, *op.outputs) if x in logits]:
            flops /= 2 if sizes_of(inside[0].aval) in self.causal else 1
            if op.kind in MATMULS and op.outputs[0] in logits and op.phase == "backward":
                flops *= 2  # the kernel computes the logits again
        return flops

    def matmul_seconds(self, op: Op, split: Split) -> tuple[float, float]:
        """A matmul's or a kernel's time at the chip's peak rate, and its expected time."""
        torus = self.links.torus
        least = self.flops_of(op, split) / self.flops
        if op.kind not in MATMULS:
            return least, least / self.constants.matmul
        is_doubled = torus.doubled and all(x.aval.dtype.name.startswith(torus.doubled) for x in op.inputs[:2])
        is_tf32 = self.links.is_gpu and any(x.aval.dtype.itemsize >= 4 for x in op.inputs[:2])
        least *= 0.5 if is_doubled else passes(op) * (1 + is_tf32)
        left, right, out = (shard_shape(shape_of(x), split.shardings[at]) for at, x in _ends(op))
        if op.kind == "conv_general_dilated":
            width = out[read.convolution(op.node.params).dimension_numbers[2][1]]
            depth = math.prod(right) // max(width, 1)
        else:
            f = op.factors
            assert f is not None
            shared = [axis for axis, factors in enumerate(f.arrays[0]) if factors in f.arrays[1]]
            depth = math.prod(left[axis] for axis in shared if f.flow_of(0, axis) is Flow.REDUCED)
            both = math.prod(left[axis] for axis in shared)  # the depth and the batch
            # Either operand can be the one that stays in the matrix unit.
            widths = [math.prod(each) // max(both, 1) for each in (left, right)]
            width = max(widths, key=lambda each: _filled(each, torus.tile))
        return least, least / self.constants.matmul / _filled(depth, torus.tile) / _filled(width, torus.tile)


def edges(op: Op, split: Split) -> Collective | None:
    """What neighbouring devices exchange, if they split an axis along which the operator moves elements."""
    if not split.shifted or (f := op.factors) is None:
        return None
    shard, rows = shard_shape(f.shapes[-1], split.shardings[-1]), 0.0
    for axis, parts in enumerate(split.shardings[-1]):
        if parts and f.flow_of(-1, axis) is Flow.SHIFTED:
            factor = f.factor_of(-1, axis)
            sizes = [f.shapes[at][own] for at in f.operands if (own := f.axis_of(at, factor)) is not None]
            # A slice, a padding or a concatenation moves its longest operand by up to the change in length.
            moved = abs(max(sizes, default=0) - f.shapes[-1][axis]) or shard[axis]
            rows += (moved if op.kind in FUSED else _WINDOW_OVERLAP) / max(shard[axis], 1)
    return Collective("collective-permute", split.shifted, math.ceil(math.prod(shard) * min(rows, 1)))


def is_kernel(op: Op) -> bool:
    """Whether it is a kernel that XLA cannot see into, and that has a count of its FLOPs."""
    is_defined = op.kind == kernel_call.NAME or isinstance(op.node.op, DefinedOperator)
    return op.kind == "pallas_call" or (is_defined and op.flops is not None)


def is_heavy(op: Op) -> bool:
    """Whether it is timed on its own, at the matrix unit's rate, and not fused with the work around it."""
    return op.kind in MATMULS or is_kernel(op) or bool(op.blocks)


def passes(op: Op) -> int:
    """How many passes a matmul takes through a matrix unit that multiplies in bfloat16."""
    asked, is_wide = read.precision(op.node.params), any(x.aval.dtype.itemsize >= 4 for x in op.inputs[:2])
    return _PASSES.get(asked[0], 1) if is_wide and isinstance(asked, tuple) else 1


def _ends(op: Op) -> list[tuple[int, Atom]]:
    return [(0, op.inputs[0]), (1, op.inputs[1]), (-1, op.outputs[0])]


def _filled(size: int, tile: int) -> float:
    return size / (-(-size // tile) * tile) if size else 1.0
