"""The many small parts that an unrolled loop takes from one array, or adds to one, told by their starts."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax import params as read
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Const, Node
from tracedispatch.graph.rewriter import Rewriter
from tracedispatch.rewrite.cleanup import remove_dead_code
from tracedispatch.rewrite.constants import Evaluator
from tracedispatch.rewrite.views import view_axes

Ints = tuple[int, ...]


class Row(NamedTuple):
    """A value that is a slice of `source`, but for axes of size 1."""

    source: Atom
    starts: Ints
    sizes: Ints

    @property
    def family(self) -> Hashable:
        return self.source, self.sizes


def shaped_as(x: Any, aval: Any) -> Any:
    return core.match_weak_type(lax.reshape(x, aval.shape), aval)


def _rows_made_by(node: Node) -> Iterator[Row]:
    source, shape = node.inputs[0], node.inputs[0].aval.shape
    if node.kind == "slice":
        if all(span.step == 1 for span in read.spans(node.params)):
            yield Row(
                source, tuple(span.start for span in read.spans(node.params)), node.outputs[0].aval.shape
            )
        return
    if node.kind == "split":
        axis, spans = read.split_spans(node.params)
    else:
        (axis,), spans = (
            read.axes_worked_on(node.params),
            [slice(at, at + 1) for at in range(len(node.outputs))],
        )
    for span in spans:
        starts = tuple(span.start * (each == axis) for each in range(len(shape)))
        yield Row(source, starts, (*shape[:axis], span.stop - span.start, *shape[axis + 1 :]))


def find_rows(graph: Graph, least: int) -> dict[Atom, Row]:
    """The results of the nodes that only take rows from an array of which at least so many are taken."""
    cutters = (node for node in graph.nodes if node.kind in ("slice", "split", "unstack"))
    found = {node: made for node in cutters if (made := [*_rows_made_by(node)])}
    counts = Counter(row.family for rows in found.values() for row in rows)
    rows: dict[Atom, Row] = {}
    for node in graph.nodes:
        if node in found and any(counts[row.family] >= least for row in found[node]):
            rows.update(zip(node.outputs, found[node]))
        elif node.inputs and node.inputs[0] in rows and _keeps_order(node):
            rows[node.outputs[0]] = rows[node.inputs[0]]
    return rows


def _keeps_order(node: Node) -> bool:
    is_view = node.kind in ("squeeze", "reshape", "broadcast_in_dim") and view_axes(node) is not None
    return is_view and node.inputs[0].aval.size == node.outputs[0].aval.size


def with_rows_added_in_place(graph: Graph, least: int) -> Graph:
    """The gradient of `xs[t]` adds a padded row to a sum. Here the row's start becomes an operand."""
    constants = Evaluator(limit=1)

    def padded_row(atom: Atom) -> Node | None:
        node = atom.producer
        if node is None or node.kind != "pad" or constants.scalar(node.inputs[1]) != 0:
            return None
        is_inside = all(min(low, high) >= 0 and not gap for low, high, gap in read.pad_widths(node.params))
        return node if is_inside else None

    is_sum = lambda node: node.kind == "add_any" and node.inputs[0].aval == node.inputs[1].aval
    pads = {node: pad for node in graph.nodes if is_sum(node) and (pad := padded_row(node.inputs[1]))}
    family = lambda pad: (pad.outputs[0].aval, pad.inputs[0].aval)
    places = Counter(
        kind for kind, _ in {(family(pad), read.pad_widths(pad.params)) for pad in pads.values()}
    )
    if not (pads := {node: pad for node, pad in pads.items() if places[family(pad)] >= least}):
        return graph
    rewriter, index = Rewriter(), core.ShapedArray((), np.int32)

    @functools.cache
    def adding(total: Any, row: Any) -> Jaxpr:
        def add(total: Any, row: Any, *starts: Any) -> list[Any]:
            before = lax.dynamic_slice(total, starts, row.shape, allow_negative_indices=False)
            return [lax.dynamic_update_slice(total, before + row, starts, allow_negative_indices=False)]

        return jaxprs.stage(add, [total, row, *[index] * row.ndim])

    def replace(node: Node) -> Sequence[Atom] | None:
        if (pad := pads.get(node)) is None or [*(body := adding(*family(pad))).out_avals] != [
            node.outputs[0].aval
        ]:
            return None
        starts = (Const(core.constant(low, index)) for low, *_ in read.pad_widths(pad.params))
        return rewriter.splice_for(node, body, [node.inputs[0], pad.inputs[0], *starts])

    return remove_dead_code(rewriter.run(graph, replace))
