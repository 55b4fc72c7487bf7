"""Running the matmul that makes logits, and the cross-entropy after it, in chunks of rows."""

from __future__ import annotations

import math

from tracedispatch._jax import params as read
from tracedispatch.dispatch.axes import SUM
from tracedispatch.dispatch.keys import Key
from tracedispatch.graph.bodies import nodes_within
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node, Var
from tracedispatch.graph.rules import decomposed
from tracedispatch.memory.chunking import Chunker, Chunking
from tracedispatch.memory.costs import bytes_of
from tracedispatch.memory.notes import Notes, in_chunks

_LEAST_LOGITS = 2**22
_LEAST_CLASSES = 1024
_CHUNKS, _LEAST_CHUNKS = 16, 4
_LEAST_ROWS, _LEAST_ROWS_ELSEWHERE = {Key.CPU: 128}, 1024
"""The fewest rows in a chunk, each of which reads all the weights. Accelerators need more rows to gain."""


def _may_be_logits(node: Node) -> bool:
    if (
        node.kind != "dot_general"
        or node.origin.is_backward
        or bytes_of(node.outputs[0]) < _LEAST_LOGITS * node.outputs[0].aval.dtype.itemsize
    ):
        return False
    contracting, batch = read.matmul(node.params)
    depth = math.prod(node.inputs[0].aval.shape[axis] for axis in contracting[0])
    return not batch[0] and node.outputs[0].aval.shape[-1] >= max(_LEAST_CLASSES, 2 * depth)


def _leads_to_loss(logits: Var, users: dict[Atom, list[Node | None]]) -> bool:
    """Whether `exp(logits)` reaches a logarithm or a gradient, and not a matmul as in attention."""
    seen, pending = set[tuple[Atom, bool]](), [(logits, False)]
    has_gradient = has_matmul = False
    for atom, is_raised in pending:
        for node in filter(None, users[atom]):
            kinds = _kinds_in(node)
            if "log" in kinds and (is_raised or "exp" in kinds):
                return True
            if "dot_general" in kinds:  # without the loss's own value, a gradient has no logarithm
                has_gradient |= is_raised and node.origin.is_backward
                has_matmul |= not node.origin.is_backward
            elif bytes_of(atom) >= bytes_of(logits) // logits.aval.shape[-1] // 4:
                fresh = [(var, is_raised or "exp" in kinds) for var in node.outputs]
                pending += [each for each in fresh if each not in seen]
                seen.update(fresh)
    return has_gradient and not has_matmul


def _kinds_in(node: Node) -> set[str]:
    parts = decomposed(node)
    return {each.kind for each in nodes_within(parts.nodes if parts else [node])}


def _gains(plan: Chunking, logits: Var) -> bool:
    """Whether chunks save memory. Each makes a gradient of all the weights, which may be the larger."""
    steps = [step for loop in plan.loops for step in loop.steps]
    if logits not in plan.chain or any(not x.cut and x.reduction is not SUM for x in steps):
        return False  # a maximum over chunks would share out its derivative differently among ties
    results = [(bytes_of(var), step) for loop in plan.loops for var, step in loop.results]
    summed = max((count for count, step in results if not step.cut), default=0)
    return summed <= bytes_of(logits) and all(
        2 * count < bytes_of(logits) for count, step in results if step.cut
    )


def _chunked(graph: Graph, logits: Var, least_rows: int, notes: Notes) -> Graph | None:
    *shape, _ = logits.aval.shape
    rows = math.prod(shape)
    if rows < _LEAST_CHUNKS * least_rows:
        return None
    chunker = Chunker(graph, logits.aval.size // 2, drops_rules=False)
    for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
        size = max(1, max(least_rows, min(rows // _CHUNKS, 8 * least_rows)) * shape[axis] // rows)
        sketch = chunker.sketch(logits, axis) if size < shape[axis] else None
        if sketch and _gains(sketch, chunker.trial.copy_of(logits)):  # type: ignore[arg-type]
            plan = chunker.plan(logits, axis, sketch)
            if plan and (new := plan.in_chunks_of(size)):
                notes.append(in_chunks(logits, axis, size, len(plan.loops)))
                return new
    return None


def chunk_losses(graph: Graph, backend: Key, notes: Notes) -> Graph:
    """Compute each wide matmul that leads to a cross-entropy, and its gradient, in a loop over rows."""
    skipped, least_rows = 0, _LEAST_ROWS.get(backend, _LEAST_ROWS_ELSEWHERE)
    while candidates := [node.outputs[0] for node in graph.nodes if _may_be_logits(node)][skipped:]:
        users = graph.users()
        for logits in candidates:
            if _leads_to_loss(logits, users) and (chunked := _chunked(graph, logits, least_rows, notes)):
                graph = chunked
                break
            skipped += 1
    return graph
