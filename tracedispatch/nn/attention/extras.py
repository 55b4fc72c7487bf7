"""Reading the operands of attention beside query, key and value: its bias, and the mask of its dropout."""

from __future__ import annotations

from collections.abc import Mapping
from operator import itemgetter
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.nn.attention.axes import Labels, Operand
from tracedispatch.nn.dropout import dropout
from tracedispatch.rewrite.constants import Evaluator
from tracedispatch.rewrite.masks import HIDING
from tracedispatch.rewrite.views import is_cast, is_recognisable, sources, unrepeated, view_axes

HUGE = 2.0**100


def side_operand(atom: Atom, labels: Labels) -> Operand:
    return Operand(atom, labels if atom.aval.ndim else ())


def as_given(bias: Atom, labels: Labels) -> Operand:
    """A bias from before it was repeated, or widened from 16 bits to the logits' dtype."""
    found = at = side_operand(bias, labels)
    while (node := at.atom.producer) and node.origin.is_plain and node.kind != "copy":
        source = node.inputs[0] if node.inputs else at.atom
        if (axes := view_axes(node)) is not None:
            at = Operand(source, tuple(map(dict(zip(axes, at.labels)).get, range(source.aval.ndim))))
        elif (
            is_cast(node)
            and is_recognisable(source.aval)
            and source.aval.dtype.itemsize == 2 < at.atom.aval.dtype.itemsize
        ):
            at = Operand(source, at.labels)
        else:
            break
        # Other layers may share a mere transposition, and JAX sums their gradients before it undoes that.
        found = at if is_cast(node) or source.aval.size != node.outputs[0].aval.size else found
    return found


def is_zero_or_huge(bias: Atom, constants: Evaluator) -> bool:
    """Whether it is like `where(mask, 0, finfo.min)`, which absorbs a logit in float32 as well."""
    node = [*sources(bias)][-1].producer
    numbers = [*map(constants.scalar, node.inputs[1:])] if node and node.kind == "select_n" else [None]
    return all(number is not None and not 0 < abs(float(number)) < HUGE for number in numbers)


def absorbing(bias: Array) -> Array:
    """A bias that rounds float32 logits as `bias` rounds bfloat16 ones, in the rows that it hides throughout.

    Beside -10,000, bfloat16 has steps of 64, so such a row gets even weights. Float32 has 16 more bits.
    """
    is_scaled = (bias <= HIDING).all(-1, keepdims=True) & (bias > -HUGE)
    own = jnp.where(is_scaled, bias, 0)
    fixed = lax.stop_gradient(own)
    return jnp.where(is_scaled, fixed * 2.0**16 + (own - fixed), bias)


class Dropout(NamedTuple):
    keep: Operand
    gain: float
    nodes: tuple[Node, ...]


def scaled_by_constant(node: Node | None, constants: Evaluator) -> tuple[Atom, float] | None:
    """The array that a node multiplies or divides by a positive constant, and the factor."""
    if node is None or node.kind not in ("mul", "div") or not node.origin.is_plain:
        return None
    for array, other in (node.inputs, node.inputs[::-1])[: 2 if node.kind == "mul" else 1]:
        if (number := constants.scalar(other)) is not None and 2**-10 < number < 2**10:
            factor = float(number) if node.kind == "mul" else 1 / float(number)
            return (array, factor) if array.aval == node.outputs[0].aval else None
    return None


def dropout_at(
    node: Node, at: Operand, users: Mapping[Atom, list[Node | None]], constants: Evaluator
) -> Dropout | None:
    """`weights * (keep / rate)`, as in Flax's attention, or `where(keep, weights / rate, 0)`."""
    if len(node.outputs) != 1 or node.outputs[0].aval != at.atom.aval:
        return None
    found = lambda keep, gain, *nodes: (
        Dropout(side_operand(keep, at.labels), gain, nodes) if keep.aval.ndim == at.atom.aval.ndim else None
    )
    if node.op is dropout and node.inputs[0] is at.atom:
        return found(unrepeated(node.inputs[1]), 1 / (1 - itemgetter("rate")(node.params)), node)
    if scaled := scaled_by_constant(node, constants):
        last, *others = users[node.outputs[0]]
        if others or last is None or last.kind != "select_n" or not last.origin.is_plain:
            return None
        keep, *cases = last.inputs
        is_dropout = (
            keep.aval.dtype == bool and cases[1:] == [node.outputs[0]] and constants.scalar(cases[0]) == 0
        )
        return found(unrepeated(keep), scaled[1], node, last) if is_dropout else None
    if node.kind == "mul" and (
        scaled := scaled_by_constant(unrepeated(node.inputs[node.inputs[0] is at.atom]).producer, constants)
    ):
        cast = unrepeated(scaled[0]).producer
        if cast and is_cast(cast) and cast.inputs[0].aval.dtype == bool:
            return found(unrepeated(cast.inputs[0]), float(at.atom.aval.dtype.type(scaled[1])), node)
    return None
