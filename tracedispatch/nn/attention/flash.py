"""Attention in the form that flash kernels have, and the pass that gives it to programs for GPUs and TPUs.

The forward operator also returns each row's log-sum-exp. The backward operator gets that and the output, so
its kernel does not run the forward pass again. Their params say what the graph shows of the mask.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch._jax import jaxprs
from tracedispatch._jax.source import scope_names
from tracedispatch.autodiff.numbering import Numbering
from tracedispatch.autodiff.scans import scan_pairs
from tracedispatch.compile.kernel_selection import may_be_hidden
from tracedispatch.compile.passes import Context, optimises, register_pass
from tracedispatch.dispatch.context import RECOMPUTED
from tracedispatch.dispatch.keys import Key
from tracedispatch.graph.bodies import map_bodies, nodes_within
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.rewiring import Edit, rewired
from tracedispatch.graph.rewriter import Rewriter
from tracedispatch.nn.attention import operators as plain
from tracedispatch.nn.composites import composite
from tracedispatch.rewrite.cleanup import remove_dead_code
from tracedispatch.rewrite.masks import HIDING, MaskReader, Window
from tracedispatch.rewrite.views import sources

DTYPES = {Key.GPU: (jnp.bfloat16, jnp.float16), Key.TPU: (jnp.bfloat16, jnp.float32)}
"""What each backend has kernels for. None of them is given a narrower dtype than the model has."""
_LEAST_KEYS = 16

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias=None, Tensor? mask=None, *, float? scale=None, "
    "Any window=None, float fill=-inf, float? softcap=None, Any precision=None, "
    "Any expected_window=None, bool may_be_causal=False"
)


def within(window: Window, rows: Array, columns: int) -> Array | None:
    """A mask [len(rows), columns] for the queries at `rows`. None if the window hides nothing."""
    if window == Window():
        return None
    return window.holds(rows[:, None], lax.iota(np.int32, columns)[None])  # type: ignore[no-any-return]


def both(first: Array | None, second: Array | None) -> Array | None:
    if first is None or second is None:
        return second if first is None else first
    return jnp.logical_and(*jnp.broadcast_arrays(first, second))


def as_plain(
    mask: Array | None,
    rows: Array,
    columns: int,
    *,
    is_every_row: bool = True,
    window: Any,
    expected_window: Any,
    may_be_causal: bool,
    **params: Any,
) -> tuple[Array | None, dict[str, Any]]:
    """The mask and the params of `nn::attention` for the queries at `rows`."""
    if any(reach is not None and reach < 0 for reach in (*(window or ()), *(expected_window or ()))):
        raise ValueError(
            f"A window has two counts that are not negative, got {window} and {expected_window}."
        )
    own = Window(*window or ())
    if own == Window(None, 0) and is_every_row:
        return mask, params | {"is_causal": True}
    return both(mask, within(own, rows, columns)), params | {"is_causal": False}


@composite(
    f"flash_attention({_ARGUMENTS})",
    "Tensor[]",
    axes=plain.leading_axes,
    backward="nn::flash_attention_backward",
)
def flash_attention(
    query: Array, key: Array, value: Array, bias: Array | None, mask: Array | None, **params: Any
) -> list[Array]:
    """`nn::attention`, and the log-sum-exp [..., T, 1] of its logits, which has no derivative.

    `window=(before, after)` also masks the keys that are further than that from the query's position, where
    None is no limit. The last two params only help a kernel to choose: `expected_window` is a window outside
    which the bias or the mask hides every key, and `may_be_causal` says that their pattern is unknown.
    """
    plain.check_attention(query, key, value, bias, mask)
    mask, params = as_plain(mask, lax.iota(np.int32, query.shape[-2]), key.shape[-2], **params)
    return plain.with_log_sum_exp(query, key, value, bias, mask, **params)


@composite(
    f"flash_attention_backward(Tensor grad, Tensor out, Tensor log_sum_exp, {_ARGUMENTS}, "
    "bool bias_gradient=False)",
    "Tensor[]",
    axes=plain.leading_axes,
)
def flash_attention_backward(
    grad: Array, out: Array, log_sum_exp: Array, *arrays: Any, bias_gradient: bool, **params: Any
) -> list[Array]:
    """The cotangents of query, key and value, and with `bias_gradient` that of the bias.

    `out` and `log_sum_exp` must be the results of `nn::flash_attention` for the same arguments.
    """
    query, key, value, bias, mask = arrays
    mask, params = as_plain(mask, lax.iota(np.int32, query.shape[-2]), key.shape[-2], **params)
    cotangents = plain.attention_backward(grad, query, key, value, bias, mask, **params)
    return cotangents[: 3 + bias_gradient]  # type: ignore[no-any-return]


def _described(
    reader: MaskReader, operands: Sequence[Any], *, is_causal: bool, **params: Any
) -> tuple[list[Any], dict[str, Any]]:
    """The operands and params of `flash_attention`, from those of `attention`."""
    query, key, value, bias, mask = operands
    rows, columns = query.aval.shape[-2], key.aval.shape[-2]
    as_matrices = lambda array: array.reshape((1,) * (2 - array.ndim) + array.shape)
    window = expected = Window(None, 0 if is_causal else None)
    is_unknown = False
    for atom, summarise in ((bias, reader.bias), (mask, reader.mask)):
        if atom is None:
            continue
        found = summarise(atom)
        possible, own = as_matrices(found.possible), Window.around(as_matrices(found.possible))
        if not own.leaves_each_query_a_key(rows, columns):
            own = own._replace(before=None)
        expected &= own
        is_for_all_heads = all(size == 1 for size in atom.aval.shape[1:-2])
        is_unknown |= is_for_all_heads and any(
            as_matrices(each).shape[-2:] == (2, 2) for each in found.unknown
        )
        if atom is mask and found.exact and (possible == own.holds(*np.ogrid[:rows, :columns])).all():
            window, mask = window & own, None
    hints = {
        "expected_window": tuple(expected),
        "may_be_causal": is_unknown and rows == columns and expected.after != 0,
    }
    return [query, key, value, bias, mask], params | {"window": tuple(window)} | hints


def _was_widened(bias: Atom | None, dtype: Any) -> bool:
    """Whether a bias was cast up from `dtype`.

    Recognition under `td.grad` cannot tell: it sees only what depends on the differentiated arguments.
    """
    if bias is None or bias.aval.dtype.itemsize <= dtype.itemsize:
        return False
    return next((x.aval.dtype for x in sources(bias) if x.aval.dtype != bias.aval.dtype), None) == dtype


def _is_for_a_kernel(node: Node, backend: Key) -> bool:
    if node.op is not plain.attention and node.op is not plain.attention_backward:
        return False
    (*_, query, key, value, _, mask), settings = node.op.unpack(node.inputs, node.params)
    sizes = [size for atom in (query, key, value) for size in atom.aval.shape]
    return (
        query.aval.dtype in DTYPES[backend]
        and all(isinstance(size, int) and size > 0 for size in sizes)
        and key.aval.shape[-2] >= _LEAST_KEYS
        and (settings["fill"] <= HIDING or (mask is None and not settings["is_causal"]))
        and may_be_hidden(node, backend)
    )


def _distances(graph: Graph) -> dict[Atom, int]:
    """How far each value is from the first forward pass: 1 for a barrier, and 2 for a recomputed matmul."""
    found: dict[Atom, int] = {}
    for node in graph.nodes:
        before = [found.get(atom, 0) for atom in node.inputs]
        if node.kind == "optimization_barrier":
            found.update((var, distance + 1) for var, distance in zip(node.outputs, before))
        else:
            is_again = node.kind == "dot_general" and RECOMPUTED in scope_names(node.origin.name_stack.stack)
            found.update(dict.fromkeys(node.outputs, max(before, default=0) + 2 * is_again))
    return found


def _in_one_graph(graph: Graph, backend: Key) -> Graph:
    """A backward operator gets the results of the latest forward one with equal operands, or of a new one."""
    calls = {node for node in graph.nodes if _is_for_a_kernel(node, backend)}
    if not calls:
        return graph
    numbering, reader, rewriter, users = Numbering(graph), MaskReader(), Rewriter(), graph.users()
    distances = _distances(graph)
    latest: dict[Any, tuple[int, list[Atom]]] = {}
    widened: set[Any] = set()

    def add(op: Any, operands: Sequence[Any], settings: dict[str, Any], node: Node) -> list[Atom]:
        atoms, packed = [*filter(None, operands)], functools.partial(_packed, op, operands, settings)
        with node.origin.configured():
            staged = jaxprs.stage(packed, [atom.aval for atom in atoms])
        return rewriter.splice(staged, atoms, node.origin)

    def replace(node: Node) -> Sequence[Atom] | None:
        if node not in calls:
            return None
        given, settings = node.op.unpack(node.inputs, node.params)
        call = *(atom and numbering.of(atom) for atom in given[-5:]), *sorted(settings.items())
        distance = max(distances.get(atom, 0) for atom in given[-5:-2])
        operands, settings = _described(reader, given[-5:], **settings)
        operands = [atom and rewriter.copy_of(atom) for atom in operands]
        bias_gradient = len(node.outputs) == 4 and bool(users.get(node.outputs[3]))
        if _was_widened(given[-2], dtype := operands[0].aval.dtype):
            widened.add(call)  # the backward operator gets its bias through a barrier, which hides the cast
        if call in widened and not bias_gradient:
            operands[3:4] = add(lambda bias: bias.astype(dtype), operands[3:4], {}, node)
        # A formula has one barrier of its own. Beyond that, a checkpoint asks for the forward pass again.
        if node.op is plain.attention or call not in latest or distance > latest[call][0] + 1:
            latest[call] = distance, add(flash_attention, operands, settings, node)
        results = latest[call][1]
        if node.op is plain.attention:
            return results[:1]
        settings["bias_gradient"] = bias_gradient
        return add(
            flash_attention_backward, [rewriter.copy_of(given[0]), *results, *operands], settings, node
        )

    return remove_dead_code(rewriter.edit(graph, replace))


def _packed(op: Any, operands: Sequence[Any], params: dict[str, Any], *arrays: Array) -> Any:
    """A call of `op` with `arrays` in the places of those `operands` that are not None."""
    rest = iter(arrays)
    return jax.tree.leaves(op(*(None if atom is None else next(rest) for atom in operands), **params))


def _everywhere(graph: Graph, backend: Key) -> Graph:
    """A forward scan and its backward scan are changed together, so that one stacks the log-sum-exp."""
    if not any(_is_for_a_kernel(node, backend) for node in nodes_within(graph.nodes)):
        return graph
    edit: Edit = {}
    users = graph.users()
    for pair in scan_pairs(graph):
        has_forward = any(node.op is plain.attention for node in nodes_within([pair.forward]))
        if has_forward and (joint := _everywhere(pair.joint, backend)) is not pair.joint:
            used: set[Atom] = {var for var in pair.forward.outputs if set(users[var]) - {pair.backward}}
            edit |= pair.split(joint, used) or {}
    graph, rewriter = (edit and rewired(graph, edit)) or graph, Rewriter()

    def enter(node: Node) -> Sequence[Atom] | None:
        new = map_bodies(node, lambda body: _everywhere(body, backend))
        return None if new is node else rewriter.put(node, new)

    return _in_one_graph(rewriter.edit(graph, enter), backend)


def _has_kernels(context: Context) -> bool:
    is_placed = context.target.mesh is None or context.layout is not None
    return optimises(context) and context.target.backend in DTYPES and is_placed


@register_pass(before="recompute_pointwise", when=_has_kernels, in_bodies=False)
def to_flash_attention(graph: Graph, context: Context) -> Graph:
    return _everywhere(graph, context.target.backend)
