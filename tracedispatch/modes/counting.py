"""Listing the operator calls of a function with their costs: from its graph, or while it runs."""

from __future__ import annotations

import functools
import math
import operator
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from tracedispatch._jax import core, source
from tracedispatch._jax import params as read
from tracedispatch.dispatch import context, costs
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.graph.builder import Builder
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.rules import parts_of
from tracedispatch.modes.mode import Mode
from tracedispatch.rewrite.masks import MaskReader, Window

Names = tuple[Any, ...]
Sizes = tuple[int, ...]
"""A shape's sizes other than 1, sorted. Transposes and added axes leave them as they are."""
Place = tuple[str, Sizes]
"""A module's path, and the sizes of some logits in it."""

PHASES = ("forward", "backward", "recomputation")
_GUESSES = {
    "while": "A while loop is counted as one iteration",
    "cond": "A conditional is counted as its costliest branch",
}


class Row(NamedTuple):
    """The calls of one operator from one place in the program, with their total costs."""

    op: str
    module: str
    phase: str
    calls: int
    flops: int | None
    bytes: int
    seconds: float | None = None
    matmuls: tuple[Sizes, ...] = ()
    """For a matmul that may be part of attention, the sizes of its operands and its result."""


def sizes_of(aval: Any) -> Sizes:
    return tuple(sorted(size for size in aval.shape if size != 1))


def phase_in(names: Names) -> str:
    is_backward = "transpose" in source.transform_names(names)
    return "recomputation" if context.RECOMPUTED in source.scope_names(names) else PHASES[is_backward]


def _row(
    op: Operator, ins: Sequence[Any], outs: Sequence[Any], params: Params, names: Names, calls: int
) -> Row:
    flops = costs.flops(op, ins, outs, params)
    matmuls: tuple[Sizes, ...] = ()
    if op.name == "lax::dot_general":
        is_batched = bool(read.matmul(params).batch[0])
        matmuls = tuple(each for each in map(sizes_of, (*ins, *outs)) if is_batched or len(each) == 2)
    traffic = calls * costs.traffic(op, ins, outs)
    return Row(
        op.name,
        context.path_in(names),
        phase_in(names),
        calls,
        flops and calls * flops,
        traffic,
        None,
        matmuls,
    )


class Walk:
    """Counts a graph without running it."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.guesses: dict[str, None] = {}
        """Notes on the counts that depend on values, and so were guessed."""
        self._masks = MaskReader()
        self._windows: dict[Atom, tuple[Place, Window, float]] = {}
        self.rows = list(self._nodes(nodes, 1))
        shares: dict[Place, list[float]] = defaultdict(list)
        for place, _, share in self._windows.values():
            shares[place].append(share)
        self.visible = {place: statistics.fmean(each) for place, each in shares.items()}
        """For logits that a causal mask or a window hides in part, the share of them that is needed."""

    def _nodes(self, nodes: Sequence[Node], calls: int) -> Iterator[Row]:
        for node in nodes:
            if node.kind in _GUESSES:
                self.guesses[f"{_GUESSES[node.kind]} ({node.origin.line or 'unknown line'})."] = None
            if (parts := parts_of(node)) is not None:
                for part in parts:
                    # With the operands in place, a mask from outside the body can be read.
                    inputs = [*part.operands, *part.graph.inputs[len(part.operands) :]]
                    (builder := Builder()).inline(part.graph, inputs, node.origin)
                    yield from self._nodes(builder.nodes, calls * part.times)
                continue
            ins, outs = [atom.aval for atom in node.inputs], [var.aval for var in node.outputs]
            yield (row := _row(node.op, ins, outs, node.params, node.origin.name_stack.stack, calls))
            if node.kind in ("select_n", "add") and row.phase == "forward" and core.is_inexact(outs[0]):
                self._note_mask(node, row.module)

    def _note_mask(self, node: Node, module: str) -> None:
        """Logits may get a bias and several masks in a row, which count as one window."""
        if node.kind == "add":
            possible = functools.reduce(operator.and_, (self._masks.bias(x).possible for x in node.inputs))
        elif self._masks.constants.scalar(node.inputs[-1]) is None:
            possible = self._masks.mask(node.inputs[0]).possible
        else:  # where(is_hidden, fill, logits)
            found = self._masks.mask(node.inputs[0])
            possible = ~found.possible | (not found.exact)
        if len(lengths := [size for size in possible.shape if size > 1]) != 2:
            return
        window, place = Window.around(possible.reshape(lengths)), (module, sizes_of(node.outputs[0].aval))
        for atom in node.inputs:
            window &= self._windows.pop(atom)[1] if atom in self._windows else window
        if window != Window():
            self._windows[node.outputs[0]] = place, window, window.share(*lengths)


class Counting(Mode):
    """Counts the calls that really run, and with `timed` waits for each."""

    def __init__(self, timed: bool) -> None:
        self.timed = timed
        self.rows: list[Row] = []
        self.guesses: dict[str, None] = {}

    def dispatch(self, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        start = time.perf_counter()
        out = op(*args, **params)
        seconds = (jax.block_until_ready(out), time.perf_counter() - start)[1] if self.timed else None
        arrays, packed = op.pack(args, params)
        results = [out] if op.has_one_result else out
        mesh = jax.sharding.get_abstract_mesh()
        if any(isinstance(result, core.Tracer) for result in results):
            seconds = None
            self.guesses["Within shard_map nothing is timed, and a loop is counted as one iteration."] = None
        shards = math.prod(mesh.shape[axis] for axis in mesh.manual_axes)
        types = [*map(core.typeof, arrays)], [*map(core.typeof, results)]
        self.rows.append(_row(op, *types, packed, context.names_here(), shards)._replace(seconds=seconds))
        return out
