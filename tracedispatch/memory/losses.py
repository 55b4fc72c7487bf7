"""Running the matmul that makes logits, and the cross-entropy after it, in chunks of rows.

On a mesh, the whole computation first goes into a `shard_map` over the axes that split the rows, and each
device then loops over its own rows. So the weights are gathered, and their gradient is summed, once and not
for each chunk. An axis that splits the vocabulary is left to XLA.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.sharding import AbstractMesh

from tracedispatch._jax import core
from tracedispatch._jax import params as read
from tracedispatch._jax.shardy import Split
from tracedispatch.dispatch.axes import SUM
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.shards import mesh_around
from tracedispatch.graph.bodies import map_bodies, nodes_within
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node, Var
from tracedispatch.graph.pins import pinned
from tracedispatch.graph.rewiring import Edit, rewired
from tracedispatch.graph.rules import decomposed
from tracedispatch.memory.chunking import Chunker, Chunking
from tracedispatch.memory.costs import bytes_of
from tracedispatch.memory.notes import Notes, in_chunks

_LEAST_LOGITS = 2**22
_LEAST_CLASSES = 1024
_CHUNKS, _LEAST_CHUNKS = 16, 4
_LEAST_ROWS, _LEAST_ROWS_ELSEWHERE = {Key.CPU: 128}, 1024
"""The fewest rows in a chunk, each of which reads all the weights. Accelerators need more rows to gain."""
_AMPLE_ROWS = 256
"""On a CPU, chunks of this many rows are about as quick as the whole."""


class _Rows(NamedTuple):
    """How the rows of some logits are split. By default they are on one device."""

    split: Split = ()
    left_to_xla: frozenset[str] = frozenset()
    """The mesh's axes that split the classes or the matmul's operands."""
    mesh: Any = None


def _may_be_logits(node: Node) -> bool:
    if (
        node.kind != "dot_general"
        or node.origin.is_backward
        or bytes_of(node.outputs[0]) < _LEAST_LOGITS * node.outputs[0].aval.dtype.itemsize
    ):
        return False
    is_batched = read.matmul(node.params).batch[0]
    width = read.summed_terms(node.params, node.inputs[0].aval.shape)
    return not is_batched and node.outputs[0].aval.shape[-1] >= max(_LEAST_CLASSES, 2 * width)


def _rows_in_a_chunk(rows: int, width: int, least: int) -> int:
    """Each chunk goes through all the weights, so larger ones are quicker.

    With up to half as many rows as the model is wide, a chunk's logits and their cotangent take no more
    memory than the weights do.
    """
    wanted = max(rows // _CHUNKS, min(2 * rows // _CHUNKS, width // 2, _AMPLE_ROWS))
    return max(least, min(wanted, 8 * least))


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


def _shape_of(var: Var) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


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


def _chunked(graph: Graph, logits: Var, least_rows: int, notes: Notes, is_split: bool) -> Graph | None:
    *shape, _ = logits.aval.shape
    rows = math.prod(shape)
    if rows < _LEAST_CHUNKS * least_rows:
        return None
    least = logits.aval.size // 2
    if is_split:  # an earlier layer in the loop would repeat its collectives for each chunk
        others = (
            x for node in graph.nodes for x in node.outputs if logits.aval.shape[-1] not in _shape_of(x)
        )
        is_rows = lambda var: math.prod(_shape_of(var)[:-1]) == rows and bytes_of(var) < bytes_of(logits) // 2
        least = max([least, *(bytes_of(var) + 1 for var in others if is_rows(var))])
    chunker = Chunker(graph, least, drops_rules=False)
    assert logits.producer is not None
    width = read.summed_terms(logits.producer.params, logits.producer.inputs[0].aval.shape)
    each = _rows_in_a_chunk(rows, width, least_rows)
    for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
        size = max(1, each * shape[axis] // rows)
        sketch = chunker.sketch(logits, axis) if size < shape[axis] else None
        if sketch and _gains(sketch, chunker.trial.copy_of(logits)):  # type: ignore[arg-type]
            plan = chunker.plan(logits, axis, sketch)
            if plan and (new := plan.in_chunks_of(size)):
                notes.append(in_chunks(logits, axis, size, len(plan.loops)))
                return new
    return None


def _chunked_on_shards(graph: Graph, logits: Var, rows: _Rows, least_rows: int, notes: Notes) -> Graph | None:
    if (axis := next((axis for axis, names in enumerate(rows.split) if names), None)) is None:
        return _chunked(graph, logits, least_rows, notes, bool(rows.left_to_xla))
    assert logits.producer is not None
    with logits.producer.origin.configured():
        mesh = mesh_around([logits.aval]) or rows.mesh
    chunker = Chunker(graph, logits.aval.size // 2, drops_rules=False)
    sketch = chunker.sketch(logits, axis)
    if not (sketch and _gains(sketch, chunker.trial.copy_of(logits))):  # type: ignore[arg-type]
        return None
    if not (plan := chunker.plan(logits, axis, sketch)):
        return None
    names, rest = rows.split[axis], rows._replace(split=(*[()] * (axis + 1), *rows.split[axis + 1 :]))
    mapped = {*names, *set(mesh.auto_axes).difference(rows.left_to_xla, *rest.split)}
    within: Notes = []
    in_chunks = lambda body: _each_chunked(body, lambda _: rest, least_rows, within)
    edit: Edit = {}
    for loop in plan.loops:
        if (own := loop.on_shards(mesh, names, mapped)) is None:
            return None
        node = _map_behind(next(iter(own.values())))
        if (chunked := map_bodies(node, in_chunks)) is node:
            return None
        edit |= own | dict(zip(node.outputs, chunked.outputs))
    if new := rewired(plan.graph, edit):
        notes += (f"{note}, on each shard along {' and '.join(names)}" for note in dict.fromkeys(within))
    return new


def _map_behind(result: Atom) -> Node:
    """The `shard_map` that gave a result, which may have been summed and reshaped since."""
    node = result.producer
    assert node is not None
    return node if node.kind == "shard_map" else _map_behind(node.inputs[0])


def _each_chunked(
    graph: Graph, rows_of: Callable[[Node], _Rows | None], least_rows: int, notes: Notes
) -> Graph:
    skipped = 0
    while candidates := logit_matmuls(graph)[skipped:]:
        for node in candidates:
            rows = rows_of(node)
            if rows and (chunked := _chunked_on_shards(graph, node.outputs[0], rows, least_rows, notes)):
                graph = chunked
                break
            skipped += 1
    return graph


def logit_matmuls(graph: Graph) -> list[Node]:
    """The wide matmuls that lead to a cross-entropy."""
    wide = [*filter(_may_be_logits, graph.nodes)]
    users = graph.users() if wide else {}
    return [node for node in wide if _leads_to_loss(node.outputs[0], users)]


def chunk_losses(graph: Graph, backend: Key, notes: Notes) -> Graph:
    """Compute each of the `logit_matmuls`, its cross-entropy and their gradient in a loop over rows."""
    return _each_chunked(graph, lambda _: _Rows(), _LEAST_ROWS.get(backend, _LEAST_ROWS_ELSEWHERE), notes)


def chunk_split_losses(
    graph: Graph, splits: Mapping[Node, Sequence[Split]], mesh: AbstractMesh, backend: Key, notes: Notes
) -> Graph:
    """As `chunk_losses`, given how the operands and the result of each of the `logit_matmuls` are split.

    All arrays like the logits are constrained to be split as those are, so that no chunk changes devices.
    """
    real = lambda names: tuple(name for name in names if mesh.shape[name] > 1)
    known: dict[int, _Rows] = {}
    """By the identity of a matmul's origin, which the node keeps when it is copied."""
    pins: dict[Atom, Split] = {}
    for node, (left, right, result) in splits.items():
        logits = node.outputs[0].aval
        others = [name for names in (result[-1], *left, *right) for name in names]
        known[id(node.origin)] = _Rows((*map(real, result[:-1]),), frozenset(real(others)), mesh)
        is_alike = lambda x, like=logits: (
            (x.ndim, x.shape[-1:]) == (like.ndim, like.shape[-1:])
            and (x.dtype == like.dtype and like.size // 2 <= x.size <= like.size)
        )
        made = (var for each in graph.nodes for var in each.outputs if core.is_array_type(var.aval))
        pins |= {var: result for var in made if is_alike(var.aval)}
    start, least_rows = pinned(graph, pins, mesh), _LEAST_ROWS.get(backend, _LEAST_ROWS_ELSEWHERE)
    chunked = _each_chunked(start, lambda node: known.get(id(node.origin)), least_rows, notes)
    return graph if chunked is start else chunked
