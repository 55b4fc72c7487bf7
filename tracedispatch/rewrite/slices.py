"""Turning gathers back into slices: `jax.numpy` indexes by a gather wherever a size is a symbol."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from jax import lax

from tracedispatch._jax import params as read
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.rewriter import Rewriter, stage_replacement
from tracedispatch.rewrite.cleanup import remove_dead_code
from tracedispatch.rewrite.constants import Evaluator

_MAX_INDICES = 2**20


def slices_for_gathers(graph: Graph) -> Graph:
    """Replace each gather whose indices are constants in even steps, such as `x[2:8:2]`, with a slice."""
    rewriter, constants = Rewriter(), Evaluator(_MAX_INDICES)

    def replace(node: Node) -> Sequence[Atom] | None:
        if node.kind == "gather" and (spans := _spans(node, constants)):
            cut = lambda x: [lax.slice(x, *zip(*spans)).reshape(node.outputs[0].aval.shape)]
            if staged := stage_replacement(cut, node.inputs[:1], node.outputs, node.origin):
                return rewriter.splice_for(node, staged, node.inputs[:1])
        return None

    result = rewriter.edit(graph, replace)
    return graph if result is graph else remove_dead_code(result)


def _spans(node: Node, constants: Evaluator) -> list[tuple[int, int, int]] | None:
    """The start, stop and step along each axis, if the gather's result is that slice, in the same order."""
    (x, indices), (numbers, sizes, *_) = node.inputs, read.gather(node.params)
    columns = (
        indices.producer.inputs if indices.producer and indices.producer.kind == "concatenate" else [indices]
    )
    shape = (*indices.aval.shape[:-1], 1)
    if numbers.operand_batching_dims or [each.aval.shape for each in columns] != [shape] * len(
        numbers.start_index_map
    ):
        return None
    spans, walked = [(0, size, 1) for size in sizes], dict[int, int]()
    for axis, column in zip(numbers.start_index_map, columns):
        if (value := constants.value(column)) is None:
            return None
        places, varying = value.ravel().tolist(), [each for each, size in enumerate(value.shape) if size > 1]
        step = places[1] - places[0] if varying else 1
        if varying:
            is_even = step > 0 and places == list(range(places[0], places[-1] + 1, step))
            if (
                not is_even
                or len(varying) > 1
                or varying[0] in walked
                or axis not in numbers.collapsed_slice_dims
            ):
                return None
            walked[varying[0]] = axis
        spans[axis] = places[0], places[-1] + sizes[axis], step
        if places[0] < 0 or spans[axis][1] > x.aval.shape[axis]:
            return None
    whole, batch = (a for a in range(x.aval.ndim) if a not in numbers.collapsed_slice_dims), itertools.count()
    result = node.outputs[0].aval.shape
    sources = [
        next(whole) if a in numbers.offset_dims else walked.get(next(batch)) for a in range(len(result))
    ]
    order = [axis for axis, size in zip(sources, result) if size != 1]
    return None if None in order or order != sorted(order) else spans  # type: ignore[type-var]
