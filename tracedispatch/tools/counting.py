"""Listing the operator calls of a function with their costs: from its graph, or while it runs."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tracedispatch._jax import core, source
from tracedispatch._jax import params as read
from tracedispatch.dispatch import context, costs
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.graph.builder import Builder
from tracedispatch.graph.nodes import Node
from tracedispatch.graph.rules import parts_of
from tracedispatch.modes.mode import Mode
from tracedispatch.rewrite.constants import summarise_mask

Names = tuple[Any, ...]
Sizes = tuple[int, ...]
"""A shape's sizes other than 1, sorted. Transposes and added axes leave them as they are."""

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
        self.causal: set[tuple[str, Sizes]] = set()
        """The modules in which a causal mask is applied, with the sizes of the logits."""
        self.rows = list(self._nodes(nodes, 1))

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
            place = (row.module, sizes_of(outs[0])) if node.kind == "select_n" else None
            if place and place not in self.causal and _is_causal(node):
                self.causal.add(place)


def _is_causal(node: Node) -> bool:
    aval = node.outputs[0].aval
    if not core.is_inexact(aval) or aval.ndim < 2 or not 1 < aval.shape[-1] == aval.shape[-2]:
        return False
    possible = summarise_mask(node.inputs[0]).possible
    return possible.shape[-2:] == aval.shape[-2:] and not np.triu(possible, 1).any()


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
