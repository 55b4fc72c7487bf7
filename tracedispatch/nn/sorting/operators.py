"""The traits of JAX's sorts, and a partial sort, which is offered to kernels if only one end is read."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tracedispatch._jax import params as read
from tracedispatch.compile.kernel_selection import Users, offer
from tracedispatch.dispatch.axes import Factors, aligned
from tracedispatch.dispatch.costs import Avals, floating
from tracedispatch.dispatch.operator import Params
from tracedispatch.dispatch.traits import declare
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.rewriter import stage_replacement
from tracedispatch.nn.prim import library
from tracedispatch.rewrite.constants import Evaluator

SORT_END = library.define("sort_end(Tensor[] operands, *, int dimension, int count, bool last) -> Tensor[]")


@library.decomposition(SORT_END)
def sort_end(operands: Sequence[Array], *, dimension: int, count: int, last: bool) -> list[Array]:
    """The first or last `count` of a stable sort by the first operand."""
    span = (-count, None) if last else (0, count)
    return [lax.slice_in_dim(each, *span, axis=dimension) for each in lax.sort(list(operands), dimension)]


def _spans(atom: Atom, axis: int, users: Users) -> Iterator[tuple[int, int]]:
    """The parts of an axis that are read."""
    size = atom.aval.shape[axis]
    for user in users()[atom]:
        if user is None:
            yield 0, size
        elif user.kind == "slice":
            yield (span := read.spans(user.params)[axis]).start, span.stop
        elif user.kind == "dynamic_slice" and (at := Evaluator(1).scalar(user.inputs[1 + axis])) is not None:
            length = read.slice_sizes(user.params)[axis]
            yield (start := min(max(int(at), 0), size - length)), start + length
        elif user.kind == "rev":
            spans, flips = _spans(user.outputs[0], axis, users), axis in read.reversed_axes(user.params)
            yield from ((size - stop, size - start) if flips else (start, stop) for start, stop in spans)
        else:
            yield 0, size


@offer(SORT_END, "sort")
def _shorter_sort(node: Node, users: Users) -> Any:
    """A jaxpr that sorts only the end that is read, and gives zeros for the rest. XLA drops those again."""
    axis, num_keys, is_stable = read.sort(node.params)
    size = node.inputs[0].aval.shape[axis]
    spans = [span for var in node.outputs for span in _spans(var, axis, users)]
    first, last = max((stop for _, stop in spans), default=0), size - min((s for s, _ in spans), default=0)
    count = min(first, last)
    if num_keys != 1 or not is_stable or not 0 < count < size:
        return None
    margins = (size - count, 0, 0) if last < first else (0, size - count, 0)

    def shorter(*operands: Any) -> list[Any]:
        config = [margins if each == axis else (0, 0, 0) for each in range(operands[0].ndim)]
        ends = SORT_END(list(operands), dimension=axis, count=count, last=last < first)
        return [lax.pad(end, jnp.zeros_like(end, shape=()), config) for end in ends]

    return stage_replacement(shorter, node.inputs, node.outputs, node.origin)


def _flops(ins: Avals, outs: Avals, params: Params) -> float:
    return ins[0].size * math.log2(max(outs[0].shape[read.sorted_axis(params)], 2))


def _axes(f: Factors, params: Params) -> None:
    aligned(f, whole=[read.sorted_axis(params) % len(f.shapes[0])])


declare("lax::sort", "lax::top_k", axes=_axes, flops=floating(_flops))
