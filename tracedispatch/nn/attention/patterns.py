"""Recognising attention around a softmax, by following each axis rather than by any one way to write it.

Every axis is labelled with the softmax's axis that it runs along. That covers JAX's and Flax's functions
and einsums in any layout, with any mix of constant scales, a soft cap, a bias and masks between the matmuls.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch._jax import params as read
from tracedispatch.graph.nodes import Atom, Node, named
from tracedispatch.nn.attention.operators import attention
from tracedispatch.nn.composites import widened
from tracedispatch.nn.reductions import operators as reductions
from tracedispatch.rewrite.constants import Evaluator, summarise_mask
from tracedispatch.rewrite.patterns import Match
from tracedispatch.rewrite.search import Search, rule
from tracedispatch.rewrite.views import arranged, is_cast, is_plain_float, own_axes, view_axes

Label = int | str | None
Labels = tuple[Label, ...]
_DEPTH, _FEATURE = "depth", "feature"
_MAX_STEPS = 24


class _Operand(NamedTuple):
    atom: Atom
    labels: Labels


class _Mask(NamedTuple):
    operand: _Operand
    keeps: bool
    """The value that lets a logit through."""


@dataclasses.dataclass(frozen=True)
class _Logits:
    """What lies between the first matmul and the softmax."""

    nodes: tuple[Node, ...] = ()
    scale: float | None = None
    softcap: float | None = None
    bias: _Operand | None = None
    masks: tuple[_Mask, ...] = ()
    fill: float = -math.inf


def _step_axes(node: Node) -> Any:
    """For a cast, or a view that repeats nothing, how its result lies along its operand."""
    axes = own_axes(node.outputs[0]) if is_cast(node) else view_axes(node)
    return axes if axes is not None and node.inputs[0].aval.size == node.outputs[0].aval.size else None


def _side(atom: Atom, labels: Labels) -> _Operand:
    return _Operand(atom, labels if atom.aval.ndim else ())


_Reading = tuple[_Logits, Labels] | Node


def _back_to_matmul(at: _Operand, found: _Logits, constants: Evaluator) -> Iterator[_Reading]:
    """Each reading of `at` as a matmul that was scaled, capped, biased and masked, in that order.

    After the readings through a node comes the node itself, so the first of those is a dead end.
    """
    node, labels = at.atom.producer, at.labels
    if node is None or len(found.nodes) > _MAX_STEPS or not node.origin.is_plain:
        return
    found = dataclasses.replace(found, nodes=(*found.nodes, node))

    def onward(atom: Atom, **changes: Any) -> Iterator[_Reading]:
        if atom.aval.shape == at.atom.aval.shape:
            yield from _back_to_matmul(
                _Operand(atom, labels), dataclasses.replace(found, **changes), constants
            )

    if node.kind == "dot_general":
        yield found, labels
    elif node.kind in ("mul", "div"):
        for logits, factor in (node.inputs, node.inputs[::-1])[: 2 if node.kind == "mul" else 1]:
            if (number := constants.scalar(factor)) is not None and 0 < abs(float(number)) < math.inf:
                factor_value = float(number) if node.kind == "mul" else 1 / float(number)
                yield from onward(logits, scale=factor_value * (found.scale or 1.0))
    elif node.kind == "tanh" and found.softcap is None and (cap := found.scale or 1.0) > 0:
        yield from onward(node.inputs[0], scale=cap, softcap=cap)  # c·tanh(z) is c·tanh(c·z / c)
    elif node.kind == "add" and found.scale is None and found.bias is None:
        for logits, bias in (node.inputs, node.inputs[::-1]):
            yield from onward(logits, bias=_side(bias, labels))
    elif node.kind == "select_n" and found.scale is None and found.bias is None:
        mask, *cases = node.inputs
        for keeps in (True, False) if mask.aval.dtype == bool and len(cases) == 2 else ():
            fill = constants.scalar(cases[not keeps])
            if fill is not None and float(fill) < math.inf and (not found.masks or float(fill) == found.fill):
                masks = (*found.masks, _Mask(_side(mask, labels), keeps))
                yield from onward(cases[keeps], masks=masks, fill=float(fill))
    elif (axes := _step_axes(node)) is not None:
        source = dict(zip(axes, labels))
        before = tuple(source.get(axis) for axis in range(node.inputs[0].aval.ndim))
        yield from _back_to_matmul(_Operand(node.inputs[0], before), found, constants)
    yield node


def _on_to_matmul(at: _Operand, users: Mapping[Atom, list[Node | None]]) -> tuple[list[Node], _Operand] | str:
    """The nodes from a softmax to the matmul that uses it, and the weights as that matmul gets them."""
    nodes: list[Node] = []
    while len(users[at.atom]) == 1 and (node := users[at.atom][0]) is not None and node.origin.is_plain:
        nodes.append(node)
        if node.kind == "dot_general":
            return nodes, at
        if (axes := _step_axes(node)) is None:
            return f"{named(node)} changes its weights"
        at = _Operand(node.outputs[0], tuple(None if axis is None else at.labels[axis] for axis in axes))
    return "its weights are also used elsewhere"


def reaches_matmul(atom: Atom, step: Callable[[Atom], Iterable[tuple[Node, Atom]]]) -> bool:
    """Whether a matmul is a few steps away."""
    atoms = [atom]
    for each in itertools.islice(atoms, 2 * _MAX_STEPS):
        for node, onward in step(each):
            if node.kind == "dot_general":
                return True
            atoms.append(onward)
    return False


def backwards(atom: Atom) -> list[tuple[Node, Atom]]:
    node = atom.producer
    return [(node, operand) for operand in node.inputs if is_plain_float(operand.aval)] if node else []


def _roles(matmul: Node, side: int) -> tuple[Sequence[int], list[int], Sequence[int]]:
    """The batch, free and contracted axes of one operand of a matmul."""
    contracted, batch = (axes[side] for axes in read.matmul(matmul.params))
    free = [axis for axis in range(matmul.inputs[side].aval.ndim) if axis not in (*contracted, *batch)]
    return batch, free, contracted


def _labelled(atom: Atom, *groups: tuple[Sequence[int], Sequence[Label]]) -> _Operand:
    found = {axis: label for axes, labels in groups for axis, label in zip(axes, labels)}
    return _Operand(atom, tuple(found[axis] for axis in range(atom.aval.ndim)))


def _queries_and_keys(matmul: Node, labels: Labels, key_axis: int) -> tuple[_Operand, _Operand] | None:
    (batch, left_free, summed), _ = roles = _roles(matmul, 0), _roles(matmul, 1)
    middle = len(batch) + len(left_free)
    frees = labels[len(batch) : middle], labels[middle:]
    key_side = 0 if key_axis in frees[0] else 1
    if len(summed) != 1 or [label for label in frees[key_side] if label is not None] != [key_axis]:
        return None
    operands = [
        _labelled(matmul.inputs[side], *zip(roles[side], (labels, frees[side], [_DEPTH]))) for side in (0, 1)
    ]
    return operands[1 - key_side], operands[key_side]


def _values_and_result(matmul: Node, weights: _Operand, key_axis: int) -> tuple[_Operand, Labels] | None:
    side = matmul.inputs.index(weights.atom)
    value = matmul.inputs[1 - side]
    batch, free, summed = ([weights.labels[axis] for axis in axes] for axes in _roles(matmul, side))
    value_roles = _roles(matmul, 1 - side)
    features: list[Label] = [None if value.aval.shape[axis] == 1 else _FEATURE for axis in value_roles[1]]
    if summed != [key_axis] or features.count(_FEATURE) != 1:
        return None
    result = (*batch, *free, *features) if side == 0 else (*batch, *features, *free)
    return _labelled(value, *zip(value_roles, (batch, features, summed))), result


def _simplified(masks: Sequence[_Mask], order: Labels, rows: int, columns: int) -> tuple[bool, list[Any]]:
    """Whether the masks are causal, and those that say more than that, each with the part that varies."""
    triangle = functools.cache(lambda: np.tri(rows, columns, dtype=bool))
    causal, left = False, []
    for mask in masks:
        summary = summarise_mask(mask.operand.atom)
        passes = summary.possible if mask.keeps else ~summary.possible | (not summary.exact)
        passes = arranged(passes, mask.operand.labels, order)
        within = passes.shape[-2:] == (rows, columns) and not (passes & ~triangle()).any()
        causal |= within
        if not (summary.exact and (passes.all() or (within and (passes == triangle()).all()))):
            left.append((mask, tuple(slice(None if size > 1 else 1) for size in summary.varies.shape)))
    return causal, left


def match_attention(
    softmax: Match, users: Mapping[Atom, list[Node | None]], constants: Evaluator
) -> Iterator[Match | str]:
    """The ways to read the surroundings of a softmax as attention, and what stands in the way of others."""
    shape = softmax.inputs[0].aval.shape
    labels, key_axis = own_axes(softmax.inputs[0]), softmax.numbers["axis"] % len(shape)
    after = _on_to_matmul(_Operand(softmax.root.outputs[0], softmax.axes), users)
    if isinstance(after, str):
        yield after
        return
    if (found := _values_and_result(after[0][-1], after[1], key_axis)) is None:
        yield "the second matmul does not sum over the softmax's axis alone"
        return
    (value, result), root = found, after[0][-1]
    for reading in _back_to_matmul(_Operand(softmax.inputs[0], labels), _Logits(), constants):
        if isinstance(reading, Node):
            if reaches_matmul(reading.outputs[0], backwards):
                yield f"{named(reading)} is not a constant scale, soft cap, bias or mask, in that order"
            continue
        logits, matmul = reading[0], reading[0].nodes[-1]
        if (pair := _queries_and_keys(matmul, reading[1], key_axis)) is None:
            yield "the softmax does not run over the first matmul's keys"
            continue
        query, key = pair
        own = [n for n in query.labels if isinstance(n, int) and n not in (*key.labels, *value.labels)]
        chain = (*logits.nodes, *softmax.views, softmax.root, *after[0])
        if not own:
            yield "it has one query, as in decoding, which would gain nothing"
        elif not _types_agree(query, key, value, chain) or _precision(matmul) != _precision(root):
            yield "it is in float16, is explicitly sharded, or mixes dtypes or precisions"
        else:
            # Of grouped queries, the longest axis is the sequence.
            query_axis = max(own, key=lambda n: (shape[n] == shape[key_axis], shape[n], n))
            lead = tuple(n for n in labels if n not in (None, query_axis, key_axis))
            inputs, build = _call(query, key, value, logits, (*lead, query_axis, key_axis), result, root)
            yield Match(root, softmax.inner | frozenset(chain) - {root}, inputs, build)


def _precision(matmul: Node) -> Any:
    precision = read.precision(matmul.params)
    is_default = (
        precision is lax.DotAlgorithmPreset.BF16_BF16_F32 and matmul.inputs[0].aval.dtype == jnp.bfloat16
    )
    return None if is_default else precision


def _types_agree(query: _Operand, key: _Operand, value: _Operand, chain: Sequence[Node]) -> bool:
    """Whether all is computed in the operands' dtype or wider. Float16 could overflow where we would not."""
    dtype = query.atom.aval.dtype
    avals = [operand.atom.aval for operand in (query, key, value)]
    return (
        dtype != jnp.float16
        and all(is_plain_float(aval) and aval.dtype == dtype for aval in (*avals, chain[-1].outputs[0].aval))
        and all(node.outputs[0].aval.dtype in (dtype, widened(dtype)) for node in chain)
        and all(read.out_sharding(node.params) is None for node in chain)
        and isinstance(_precision(chain[-1]), (tuple, type(None)))
    )


def _call(
    query: _Operand,
    key: _Operand,
    value: _Operand,
    logits: _Logits,
    order: Labels,
    result: Labels,
    root: Node,
) -> tuple[tuple[Atom, ...], Any]:
    *lead, rows, columns = order
    sizes = query.atom.aval.shape[query.labels.index(rows)], key.atom.aval.shape[key.labels.index(columns)]
    causal, masks = _simplified(logits.masks, order, *sizes)
    biases = [logits.bias] if logits.bias else []

    def build(q: Array, k: Array, v: Array, *extras: Array) -> Any:
        kept = [
            arranged(array[part] if mask.keeps else ~array[part], mask.operand.labels, order)
            for array, (mask, part) in zip(extras[len(biases) :], masks)
        ]
        out = attention(
            arranged(q, query.labels, (*lead, rows, _DEPTH)),
            arranged(k, key.labels, (*lead, columns, _DEPTH)),
            arranged(v, value.labels, (*lead, columns, _FEATURE)),
            arranged(extras[0], biases[0].labels, order) if biases else None,
            functools.reduce(lax.bitwise_and, kept) if kept else None,
            scale=logits.scale or 1.0,
            is_causal=causal,
            fill=logits.fill,
            softcap=logits.softcap,
            precision=_precision(root),
        )
        return arranged(out, (*lead, rows, _FEATURE), result)

    operands = (query, key, value, *biases, *(mask.operand for mask, _ in masks))
    return tuple(operand.atom for operand in operands), build


def softmax_at(node: Node, search: Search) -> Match | None:
    """The softmax that ends at `node`, whether it is written out or called."""
    if node.op is reductions.softmax:
        return Match(node, frozenset(), node.inputs, node.op, 0, node.params, own_axes(node.outputs[0]))
    return next((found for _, found in search.written(node, lambda op: op is reductions.softmax)), None)


@rule(attention)
def _around_softmax(node: Node, search: Search) -> Iterator[Match]:
    if (softmax := softmax_at(node, search)) and is_plain_float(node.outputs[0].aval):
        readings = match_attention(softmax, search.users, search.constants)
        yield from (reading for reading in readings if isinstance(reading, Match))
