"""Putting the executor's operators in the place of primitives, so that a backend's kernels see them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from tracedispatch._jax import core
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import Operator
from tracedispatch.dispatch.table import registry
from tracedispatch.graph.builder import Rewriter, map_bodies, stage_replacement
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.nn.prim import SORT_END, STAND_INS, StandIn
from tracedispatch.rewrite.constants import Evaluator
from tracedispatch.rewrite.matching import is_plain_float


def offer_to_kernels(graph: Graph, backend: Key) -> Graph:
    """`graph` itself if the backend has no kernel for anything in it."""
    if not any(registry.at(op, backend) for op in (SORT_END, *(each.op for each in STAND_INS.values()))):
        return graph
    users = graph.users() if any(node.kind == "sort" for node in graph.nodes) else {}
    rewriter, changed = Rewriter(), False

    def is_offered(node: Node, op: Operator) -> bool:
        # A kernel of the user's for the primitive itself comes first.
        ours = registry.at(op, backend) and len(registry.candidates(node.op, backend)) == 1
        return (
            bool(ours)
            and node.origin.is_plain
            and is_plain_float(node.inputs[0].aval)
            and not any(core.is_partitioned(atom.aval) for atom in node.inputs)
        )

    def replace(node: Node) -> Sequence[Atom]:
        nonlocal changed
        copy = rewriter.copy(node)
        if (stand_in := STAND_INS.get(node.kind)) and is_offered(node, stand_in.op) and _fits(stand_in, node):
            changed = True
            params = {name: value for name, value in node.params.items() if name not in stand_in.fixed}
            return rewriter.add(
                Node(stand_in.op, copy.inputs, params, [node.outputs[0].aval], False, node.origin)
            )
        if node.kind == "sort" and is_offered(node, SORT_END) and (shorter := _shorter_sort(node, users)):
            changed = True
            return rewriter.splice(shorter, copy.inputs, node.origin)
        inside = map_bodies(copy, lambda body: offer_to_kernels(body, backend))
        changed |= inside is not copy
        return rewriter.add(inside)

    result = rewriter.run(graph, replace)
    return result if changed else graph


def _fits(stand_in: StandIn, node: Node) -> bool:
    """Another version of JAX may have given the primitive other params."""
    own = {argument.name for argument in stand_in.op.schema.arguments if argument.keyword_only}
    same = node.params.keys() == own | stand_in.fixed.keys()
    return (
        same and all(node.params[k] is v for k, v in stand_in.fixed.items()) and stand_in.takes(node.params)
    )


def _spans(atom: Atom, axis: int, users: Mapping[Atom, list[Node | None]]) -> Iterator[tuple[int, int]]:
    """The parts of an axis that are read."""
    size = atom.aval.shape[axis]
    for user in users[atom]:
        if user is None:
            yield 0, size
        elif user.kind == "slice":
            yield user.params["start_indices"][axis], user.params["limit_indices"][axis]
        elif user.kind == "dynamic_slice" and (at := Evaluator(1).scalar(user.inputs[1 + axis])) is not None:
            length = user.params["slice_sizes"][axis]
            yield (start := min(max(int(at), 0), size - length)), start + length
        elif user.kind == "rev":
            spans, flips = _spans(user.outputs[0], axis, users), axis in user.params["dimensions"]
            yield from ((size - stop, size - start) if flips else (start, stop) for start, stop in spans)
        else:
            yield 0, size


def _shorter_sort(node: Node, users: Mapping[Atom, list[Node | None]]) -> Any:
    """A jaxpr that sorts only the end that is read, and gives zeros for the rest. XLA drops those again."""
    axis = node.params["dimension"]
    size = node.inputs[0].aval.shape[axis]
    spans = [span for var in node.outputs for span in _spans(var, axis, users)]
    first, last = max((stop for _, stop in spans), default=0), size - min((s for s, _ in spans), default=0)
    count = min(first, last)
    if node.params["num_keys"] != 1 or not node.params["is_stable"] or not 0 < count < size:
        return None
    margins = (size - count, 0, 0) if last < first else (0, size - count, 0)

    def shorter(*operands: Any) -> list[Any]:
        config = [margins if each == axis else (0, 0, 0) for each in range(operands[0].ndim)]
        ends = SORT_END(list(operands), dimension=axis, count=count, last=last < first)
        return [lax.pad(end, jnp.zeros_like(end, shape=()), config) for end in ends]

    return stage_replacement(shorter, node.inputs, node.outputs, node.origin)
