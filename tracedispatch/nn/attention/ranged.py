"""Attention under a window, packed sequences or padding, for which the native kernels need no dense mask."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tracedispatch._jax import jaxprs
from tracedispatch.compile.kernel_selection import may_be_hidden
from tracedispatch.compile.passes import Context, optimises_for, register_pass
from tracedispatch.dispatch.keys import Key
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.rewriter import Rewriter, stage_replacement
from tracedispatch.nn.attention import dropout, native, operators
from tracedispatch.nn.prim import library
from tracedispatch.rewrite.cleanup import remove_dead_code
from tracedispatch.rewrite.ranges import RangedMask, RangeReader

_LEAST_MASK = 2**16  # queries times keys; a smaller one stays in the cache, and is quicker to read
_FORMS = {
    op.schema.name: (op, kernel)
    for op, kernel in (
        (operators.attention, native.native_attention),
        (operators.attention_backward, native.native_attention_backward),
        (dropout.attention_with_dropout, native.native_attention_with_dropout),
        (dropout.attention_with_dropout_backward, native.native_attention_with_dropout_backward),
    )
}

RANGED = library.define(
    "attention_in_ranges(Tensor[] operands, Tensor? bias, Tensor[] ranges, *, str form, "
    "Any params) -> Tensor[]"
)


@library.decomposition(RANGED)
def attention_in_ranges(
    operands: Sequence[Array], bias: Array | None, ranges: Sequence[Array], *, form: str, params: Any
) -> list[Array]:
    """The operator of `nn` that is called `form`, with a mask that is given as sets of ranges.

    Each set is two arrays: the keys' labels [..., 1, S], and the queries' low and high bounds [..., T, 2].
    """
    sets = zip(ranges[::2], ranges[1::2])
    shown = ((bounds[..., :1] <= labels) & (labels <= bounds[..., 1:]) for labels, bounds in sets)
    mask = functools.reduce(jnp.logical_and, shown)
    return jax.tree.leaves(_FORMS[form][0](*operands, bias, mask, **dict(params)))


@library.impl(RANGED, Key.CPU, differentiable=False)
def native_attention_in_ranges(
    operands: Sequence[Array], bias: Array | None, ranges: Sequence[Array], *, form: str, params: Any
) -> Any:
    results = _FORMS[form][1](*operands, bias, None, ranges=tuple(ranges), **dict(params))
    return results if results is NotImplemented else jax.tree.leaves(results)


def _is_worth_reading(node: Node) -> bool:
    if _FORMS.get(node.op.schema.name, [None])[0] is not node.op or not may_be_hidden(node, Key.CPU):
        return False
    operands, params = node.op.unpack(node.inputs, node.params)
    *_, query, key, _, _, mask = types = [atom and atom.aval for atom in operands]
    if mask is None or native.settings_for(types[-5:], **params) is None:
        return False
    rows, columns = query.shape[-2], key.shape[-2]
    return mask.shape[-2:] == (rows, columns) and min(rows, columns) > 1 and rows * columns >= _LEAST_MASK


def _arrays(mask: RangedMask, keys: int, *inputs: Array) -> list[Array]:
    found = []
    for labels, *bounds in mask(*inputs):
        found.append(jnp.broadcast_to(labels, (*labels.shape[:-1], keys)))
        xp: Any = jnp if any(isinstance(each, Array) for each in bounds) else np
        found.append(jnp.asarray(xp.concatenate(xp.broadcast_arrays(*bounds), -1)))
    return found


@register_pass(before="offer_to_kernels", when=optimises_for(Key.CPU))
def masks_to_ranges(graph: Graph, context: Context) -> Graph:
    if not (calls := set(filter(_is_worth_reading, graph.nodes))):
        return graph
    reader, rewriter = RangeReader(), Rewriter()
    known: dict[Atom, list[Atom]] = {}  # so that layers share the ranges, as they did the mask

    def ranges_of(mask: Atom, node: Node) -> list[Atom]:
        if (found := reader.read(mask)) is None or not found.terms:
            return []
        with node.origin.configured():
            make = functools.partial(_arrays, found, mask.aval.shape[-1])
            staged = jaxprs.stage(make, [atom.aval for atom in found.inputs])
        return rewriter.splice_for(node, staged, found.inputs)

    def replace(node: Node) -> Sequence[Atom] | None:
        if node not in calls:
            return None
        (*operands, bias, mask), params = node.op.unpack(node.inputs, node.params)
        if mask not in known:
            known[mask] = ranges_of(mask, node)
        count, settings = len(operands), {"form": node.op.schema.name, "params": tuple(params.items())}
        first = count + (bias is not None)
        call = lambda *xs: RANGED([*xs[:count]], bias and xs[count], [*xs[first:]], **settings)
        inputs = [*map(rewriter.copy_of, filter(None, (*operands, bias))), *known[mask]]
        staged = known[mask] and stage_replacement(call, inputs, node.outputs, node.origin)
        return rewriter.splice(staged, inputs, node.origin) if staged else None

    edited = rewriter.edit(graph, replace)
    return graph if edited is graph else remove_dead_code(edited)
