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
from tracedispatch._jax.sizes import rough
from tracedispatch.dispatch.axes import Factors, Flow
from tracedispatch.dispatch.keys import Key
from tracedispatch.graph.nodes import Atom, Node, named
from tracedispatch.graph.rules import factors_of
from tracedispatch.nn.attention.axes import (
    Labels,
    Operand,
    Part,
    Splits,
    as_stored,
    carried,
    labels_after,
    labels_before,
    split_array,
    split_labels,
    split_shape,
    splits_among,
)
from tracedispatch.nn.attention.dropout import attention_with_dropout
from tracedispatch.nn.attention.extras import (
    HUGE,
    Dropout,
    absorbing,
    as_given,
    dropout_at,
    is_zero_or_huge,
    scaled_by_constant,
    side_operand,
)
from tracedispatch.nn.attention.operators import attention
from tracedispatch.nn.composites import widened
from tracedispatch.nn.dropout import dropout
from tracedispatch.nn.reductions import operators as reductions
from tracedispatch.rewrite.constants import Evaluator
from tracedispatch.rewrite.masks import MaskReader
from tracedispatch.rewrite.patterns import Match
from tracedispatch.rewrite.search import Search, compiling_for, rule
from tracedispatch.rewrite.views import arranged, is_recognisable, own_axes, sources

_DEPTH, _FEATURE, _BATCH, _ONE_QUERY = "depth", "feature", "batch", "query"
_MAX_STEPS = 24
_ENDS_OF_SOFTMAX = ("div", "mul", "exp", "custom_jvp_call")
_SUMMED_IN_FLOAT32 = {
    "bfloat16": lax.DotAlgorithmPreset.BF16_BF16_F32,
    "float16": lax.DotAlgorithmPreset.F16_F16_F32,
}


class _Mask(NamedTuple):
    operand: Operand
    keeps: bool
    """The value that lets a logit through."""


@dataclasses.dataclass(frozen=True)
class _Logits:
    """What lies between the first matmul and the softmax."""

    nodes: tuple[Node, ...] = ()
    scale: float | None = None
    softcap: float | None = None
    bias: Operand | None = None
    subtracts_bias: bool = False
    rounds_bias: bool = False
    """Whether the sum with the bias is in bfloat16, and that can matter."""
    masks: tuple[_Mask, ...] = ()
    fill: float = -math.inf
    dropout: Dropout | None = None
    """What lies between the softmax and the second matmul."""


_Reading = tuple[_Logits, Labels] | Node


def _back_to_matmul(at: Operand, found: _Logits, constants: Evaluator) -> Iterator[_Reading]:
    """Each reading of `at` as a matmul that was scaled, capped, biased and masked, in that order.

    A node is yielded after all readings through it, so the first such node is where the search got stuck.
    """
    node, labels = at.atom.producer, at.labels
    if node is None or len(found.nodes) > _MAX_STEPS or not node.origin.is_plain:
        return
    found = dataclasses.replace(found, nodes=(*found.nodes, node))

    def onward(atom: Atom, **changes: Any) -> Iterator[_Reading]:
        if atom.aval.shape == at.atom.aval.shape:
            yield from _back_to_matmul(
                Operand(atom, labels), dataclasses.replace(found, **changes), constants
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
    elif node.kind in ("add", "sub") and found.scale is None and found.bias is None:
        for logits, bias in (node.inputs, node.inputs[::-1])[: 2 if node.kind == "add" else 1]:
            yield from onward(
                logits,
                bias=as_given(bias, labels),
                subtracts_bias=node.kind == "sub",
                rounds_bias=at.atom.aval.dtype == jnp.bfloat16 and not is_zero_or_huge(bias, constants),
            )
    elif node.kind == "select_n" and found.scale is None and found.bias is None:
        mask, *cases = node.inputs
        for keeps in (True, False) if mask.aval.dtype == bool and len(cases) == 2 else ():
            fill = constants.scalar(cases[not keeps])
            if fill is not None and float(fill) < math.inf and (not found.masks or float(fill) == found.fill):
                masks = (*found.masks, _Mask(side_operand(mask, labels), keeps))
                yield from onward(cases[keeps], masks=masks, fill=float(fill))
    elif (before := labels_before(node, labels)) is not None:
        yield from _back_to_matmul(Operand(node.inputs[0], before), found, constants)
    yield node


def _on_to_matmul(
    at: Operand, users: Mapping[Atom, list[Node | None]], constants: Evaluator
) -> tuple[list[Node], Operand, Dropout | None] | str:
    """The nodes from a softmax to the matmul that uses it, the weights as that gets them, and any dropout."""
    nodes: list[Node] = []
    dropped = None
    while len(users[at.atom]) == 1 and (node := users[at.atom][0]) is not None and node.origin.is_plain:
        if dropped is None and (dropped := dropout_at(node, at, users, constants)):
            nodes += dropped.nodes
            at = Operand(nodes[-1].outputs[0], at.labels)
            continue
        nodes.append(node)
        if (labels := _after_factor_of_one(node, at, constants) or labels_after(node, at.labels)) is None:
            return (
                (nodes, at, dropped) if node.kind == "dot_general" else f"{named(node)} changes its weights"
            )
        at = Operand(node.outputs[0], labels)
    return "its weights are also used elsewhere"


def _after_factor_of_one(node: Node, at: Operand, constants: Evaluator) -> Labels | None:
    """BERT multiplies each head's weights by a mask, which is all ones unless one is given."""
    if node.kind not in ("mul", "dot_general") or node.outputs[0].aval.size != at.atom.aval.size:
        return None
    side = node.inputs.index(at.atom)
    if constants.scalar(node.inputs[1 - side]) != 1:
        return None
    if node.kind == "mul":
        return at.labels
    f = _matmul_factors(node)
    is_elementwise = all(each in f.arrays[side] and each in f.arrays[-1] for each in f.arrays[1 - side])
    return carried(f, side, at.labels, -1) if is_elementwise else None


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
    """A step for `reaches_matmul`: the node that makes `atom`, with each of its floating operands."""
    node = atom.producer
    return [(node, operand) for operand in node.inputs if is_recognisable(operand.aval)] if node else []


def _matmul_factors(matmul: Node) -> Factors:
    f = factors_of(matmul)
    assert f is not None
    return f


def _queries_and_keys(matmul: Node, labels: Labels, key_axis: int) -> tuple[Operand, Operand] | None:
    """The first matmul must sum over one axis, and the keys may add only the softmax's axis."""
    f = _matmul_factors(matmul)
    query, key = (Operand(matmul.inputs[side], carried(f, -1, labels, side, _DEPTH)) for side in (0, 1))
    if key_axis in query.labels:
        query, key = key, query
    own = [label for label in key.labels if label is not None and label not in query.labels]
    return (query, key) if key.labels.count(_DEPTH) == 1 and own == [key_axis] else None


def _values_and_result(matmul: Node, weights: Operand, key_axis: int) -> tuple[Operand, Labels] | None:
    """The second matmul must sum over the softmax's axis alone, and the values must add one axis."""
    f, side = _matmul_factors(matmul), matmul.inputs.index(weights.atom)
    summed = [label for axis, label in enumerate(weights.labels) if f.flow_of(side, axis) is Flow.REDUCED]

    def labels_of(array: int) -> Labels:
        found = zip(carried(f, side, weights.labels, array, _FEATURE), f.shapes[array])
        return tuple(None if label == _FEATURE and size == 1 else label for label, size in found)

    value = Operand(matmul.inputs[1 - side], labels_of(1 - side))
    return (value, labels_of(-1)) if summed == [key_axis] and value.labels.count(_FEATURE) == 1 else None


def _simplified(
    masks: Sequence[_Mask], laid_out: Callable[..., Any], rows: int, columns: int
) -> tuple[bool, list[Any]]:
    """Whether the masks imply a causal one, and those that hide more, each with its slice that varies."""
    triangle = functools.cache(lambda: np.tri(rows, columns, dtype=bool))
    causal, left = False, []
    for mask in masks:
        summary = MaskReader().mask(mask.operand.atom)
        passes = summary.possible if mask.keeps else ~summary.possible | (not summary.exact)
        passes = laid_out(passes, mask.operand.labels)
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
    after = _on_to_matmul(Operand(softmax.root.outputs[0], softmax.axes), users, constants)
    if isinstance(after, str):
        yield after
        return
    if (found := _values_and_result(after[0][-1], after[1], key_axis)) is None:
        yield "the second matmul does not sum over the softmax's axis alone"
        return
    result, root = found[1], after[0][-1]
    for reading in _back_to_matmul(Operand(softmax.inputs[0], labels), _Logits(dropout=after[2]), constants):
        if isinstance(reading, Node):
            if reaches_matmul(reading.outputs[0], backwards):
                yield f"{named(reading)} is not a constant scale, soft cap, bias or mask, in that order"
            continue
        logits, matmul = reading[0], reading[0].nodes[-1]
        if (pair := _queries_and_keys(matmul, reading[1], key_axis)) is None:
            yield "the softmax does not run over the first matmul's keys"
            continue
        operands, earlier, factor = as_stored((*pair, found[0]), key_axis, users, constants)
        logits = dataclasses.replace(logits, scale=(logits.scale or 1.0) * factor)
        chain = (*logits.nodes, *softmax.views, softmax.root, *after[0])
        if (splits := splits_among(*(each.labels for each in operands), reading[1], after[1].labels)) is None:
            yield "its heads are grouped in two different ways"
        elif (order := _order(split_labels(labels, splits), shape, key_axis, operands, splits)) is None:
            yield "it has one query, and keys that lie head by head, which XLA reads well"
        elif any(node.outputs[0].aval.dtype == jnp.float16 for node in logits.nodes):
            yield "its logits are in float16, and could overflow where ours would not"
        elif not _types_agree(operands, chain) or _precision(matmul) != _precision(root):
            yield "it is explicitly sharded, or mixes dtypes or precisions"
        else:
            inputs, build = _call(operands, logits, order, splits, result, root)
            yield Match(
                root,
                softmax.inner | frozenset((*chain, *earlier)) - {root},
                inputs,
                build,
                numbers={"drops": after[2] is not None},
            )


def _order(
    labels: Labels, shape: Sequence[int], key_axis: int, operands: Sequence[Operand], splits: Splits
) -> Labels | None:
    """The axes of the composite's logits: the leading ones, the queries' and the keys'."""
    query, key, value = (split_labels(each.labels, splits) for each in operands)
    size = lambda label: label.sizes[label.place] if isinstance(label, Part) else shape[label]
    own = [label for label in labels if label not in (None, *key, *value) and label in query]
    # Of grouped queries, the longest axis is the sequence.
    rows = max(reversed(own), key=lambda n: (size(n) == shape[key_axis], rough(size(n))), default=_ONE_QUERY)
    lead = [label for label in labels if label not in (None, rows, key_axis)]
    # Kernels expect the keys' own axes first, as they lie in memory, and then the queries that share them.
    lead.sort(key=lambda label: key.index(label) if label in key else len(key))
    before_keys = [label for label in key[: key.index(key_axis)] if label in lead]
    if not own and len(before_keys) > 1:
        return None
    # Kernels expect the first axis to be the one that lies before the sequence in memory.
    return (*[_BATCH] * (bool(lead) and not before_keys), *lead, rows, key_axis)


def _precision(matmul: Node) -> Any:
    precision = read.precision(matmul.params)
    is_default = precision is _SUMMED_IN_FLOAT32.get(matmul.inputs[0].aval.dtype.name)
    return None if is_default else precision


def _types_agree(operands: Sequence[Operand], chain: Sequence[Node]) -> bool:
    """Whether all is computed in the operands' dtype or wider."""
    avals = [operand.atom.aval for operand in operands]
    dtype = avals[0].dtype
    return (
        all(is_recognisable(aval) and aval.dtype == dtype for aval in (*avals, chain[-1].outputs[0].aval))
        and all(node.outputs[0].aval.dtype in (dtype, widened(dtype)) for node in chain)
        and all(read.out_sharding(node.params) is None for node in chain)
        and isinstance(_precision(chain[-1]), (tuple, type(None)))
    )


def _call(
    operands: Sequence[Operand], logits: _Logits, order: Labels, splits: Splits, result: Labels, root: Node
) -> tuple[tuple[Atom, ...], Any]:
    *lead, rows, columns = order
    laid_out = lambda array, labels, order: arranged(*split_array(array, labels, splits), order)
    query, key, _ = (split_shape(each.atom.aval.shape, each.labels, splits) for each in operands)
    simplify = lambda passes, labels: laid_out(passes, labels, order)
    causal, masks = _simplified(logits.masks, simplify, query.get(rows, 1), key[columns])
    biases = [logits.bias] if logits.bias else []
    signed = lax.neg if logits.subtracts_bias else lambda bias: bias
    rounded = absorbing if logits.rounds_bias and logits.fill < -HUGE else lambda bias: bias
    orders = (*lead, rows, _DEPTH), (*lead, columns, _DEPTH), (*lead, columns, _FEATURE)

    def build(*arrays: Array) -> Any:
        kept = [
            laid_out(array[part] if mask.keeps else ~array[part], mask.operand.labels, order)
            for array, (mask, part) in zip(arrays[3 + len(biases) :], masks)
        ]
        op, dropped = attention, logits.dropout
        if dropped:
            keep = laid_out(arrays[-1], dropped.keep.labels, order)
            op = functools.partial(attention_with_dropout, keep, gain=dropped.gain)  # type: ignore[assignment]
        out = op(
            *map(laid_out, arrays, (each.labels for each in operands), orders),
            rounded(laid_out(signed(arrays[3]), biases[0].labels, order)) if biases else None,
            functools.reduce(lax.bitwise_and, kept) if kept else None,
            scale=logits.scale or 1.0,
            is_causal=causal,
            fill=logits.fill,
            softcap=logits.softcap,
            precision=_precision(root),
        )
        out = arranged(out, (*lead, rows, _FEATURE), split_labels(result, splits))
        return out.reshape(root.outputs[0].aval.shape)

    # A mask that `is_causal` replaces is still an input, or rederivation would take its making for a part.
    used = [mask for mask, _ in masks]
    every = (*used, *(mask for mask in logits.masks if mask not in used))
    keeps = [logits.dropout.keep] if logits.dropout else []
    return tuple(each.atom for each in (*operands, *biases, *(mask.operand for mask in every), *keeps)), build


def softmax_at(node: Node, search: Search) -> Match | None:
    """The softmax that ends at `node`, whether it is written out or called."""
    if node.op is reductions.softmax:
        return Match(node, frozenset(), node.inputs, node.op, 0, node.params, own_axes(node.outputs[0]))
    return next((found for _, found in search.written(node, lambda op: op is reductions.softmax)), None)


def _matches(node: Node, search: Search, *, drops: bool) -> Iterator[Match]:
    if (softmax := softmax_at(node, search)) and is_recognisable(node.outputs[0].aval):
        readings = match_attention(softmax, search.users, search.constants)
        yield from (each for each in readings if isinstance(each, Match) and each.numbers["drops"] == drops)


@rule(attention)
def _around_softmax(node: Node, search: Search) -> Iterator[Match]:
    return _matches(node, search, drops=False)


@rule(attention_with_dropout)
def _around_dropout(node: Node, search: Search) -> Iterator[Match]:
    """It is sought from the dropout's last node, which `nn::dropout` would otherwise take first."""
    target = compiling_for.get()  # only a CPU has a kernel
    if target and target.backend is Key.CPU and (node.op is dropout or node.kind in ("mul", "select_n")):
        for atom in node.inputs if len(search.users[node.outputs[0]]) == 1 else ():
            weights = (
                scaled[0]
                if node.kind == "select_n" and (scaled := scaled_by_constant(atom.producer, search.constants))
                else atom
            )
            for each in sources(weights):
                if each.producer and (
                    each.producer.op is reductions.softmax or each.producer.kind in _ENDS_OF_SOFTMAX
                ):
                    yield from _matches(each.producer, search, drops=True)
