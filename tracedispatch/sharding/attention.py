"""Finding the arrays that a flash attention kernel would never write to memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tracedispatch._jax import params as read
from tracedispatch.dispatch.kinds import ELEMENTWISE, VIEWS
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.modes.counting import Sizes, Walk, sizes_of
from tracedispatch.sharding.program import Op, Program, shape_of

_PASSING = ELEMENTWISE | VIEWS | {"same"}


def logits_in(program: Program) -> set[Atom]:
    """The logits, the probabilities, and the masks and gradients of their size that are computed with them.

    Logits come from a matmul that is shallower than they are wide, and go through `exp` into another one.
    """
    stages: dict[Atom, tuple[Sizes, bool]] = {}
    found: set[Sizes] = set()
    ops = [*program.main.walk()]
    for op in ops:
        before = [stages[x] for x in op.inputs if x in stages]
        if op.kind == "dot_general" and _widens(op):
            stages[op.outputs[0]] = sizes_of(op.outputs[0].aval), False
        elif op.kind == "dot_general" and read.matmul(op.node.params).batch[0]:
            found.update(sizes for sizes, is_weight in before if is_weight)
        elif op.kind in _PASSING and before and sizes_of(op.outputs[0].aval) == before[0][0]:
            stages[op.outputs[0]] = before[0][0], op.kind == "exp" or any(each[1] for each in before)
    arrays = {x for op in ops for x in (*op.inputs, *op.outputs) if shape_of(x) and sizes_of(x.aval) in found}
    for op in reversed(ops):  # what a loop saves for the backward pass
        for block in op.blocks:
            pairs = (*zip(op.inputs, block.inputs), *zip(op.outputs, block.outputs))
            arrays.update(outer for outer, inner in pairs if inner in arrays)
    return arrays.difference(program.main.inputs, program.main.outputs)


def causal_in(nodes: Sequence[Node]) -> set[Sizes]:
    """The sizes of the logits of which a mask hides at least half."""
    return {sizes for (_, sizes), share in Walk(nodes).visible.items() if share <= 0.5}


def _widens(op: Op) -> bool:
    size = math.prod(shape_of(op.outputs[0]))
    return bool(read.matmul(op.node.params).batch[0]) and all(
        math.prod(shape_of(x)) < size for x in op.inputs
    )
