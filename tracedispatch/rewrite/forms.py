"""The form of a value: the expression that computes it from some inputs, free of any choice of layout.

`vmap` and different spellings put axes in different places. Here each axis is named after the axis of the
first input that it runs along, so two values with equal forms are equal up to a transposition.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tracedispatch._jax.intercept import jvp_rule_identity
from tracedispatch.dispatch.kinds import POINTWISE
from tracedispatch.graph.builder import from_jaxpr
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.rewrite.constants import Evaluator
from tracedispatch.rewrite.views import Axes, definition, view_axes

COMMUTATIVE = frozenset({"add", "mul"})
_REDUCTIONS = frozenset({"reduce_sum", "reduce_max"})
_READABLE = POINTWISE | _REDUCTIONS | {"custom_jvp_call", "gather"}
_MAX_DEPTH = 48


class Form(NamedTuple):
    expression: Hashable
    axes: Axes


def canonical(node: Node) -> tuple[str, Sequence[Atom]]:
    """A node's kind and operands, with x * x and x ** 2 as a square."""
    if node.kind == "mul" and node.inputs[0] is node.inputs[1]:
        return "square", node.inputs[:1]
    return "square" if node.kind == "integer_pow" and node.params["y"] == 2 else node.kind, node.inputs


def _is_first_result(atom: Atom) -> bool:
    """Some of JAX's `custom_jvp` functions have further results, for their rules to use."""
    return atom.producer is None or atom is atom.producer.outputs[0]


class Reader:
    """Reads values as forms of `inputs`, each of which lies along the given axes."""

    def __init__(self, inputs: Sequence[Atom], axes: Sequence[Axes], constants: Evaluator) -> None:
        self._forms: dict[Atom, Form | None] = {
            atom: Form(index, own) for index, (atom, own) in enumerate(zip(inputs, axes))
        }
        self._constants = constants
        self.nodes: list[Node] = []
        """The nodes read, without those that only make a constant or a view of an input."""
        self.views: list[Node] = []
        self.reduced: set[int | None] = set()
        self.reduces = False

    def form(self, atom: Atom, depth: int = 0) -> Form | None:
        """None if the value depends on anything else, or in any other way."""
        if atom not in self._forms:
            node = definition(atom)
            if (number := self._constants.scalar(atom)) is not None:
                form: Form | None = Form((number.dtype, number.tobytes()), (None,) * atom.aval.ndim)
            elif node is None or depth > _MAX_DEPTH or not _is_first_result(atom) or not node.origin.is_plain:
                form = None
            elif (form := self._read(node, depth + 1)) and atom.producer is not None:
                (self.views if isinstance(form.expression, int) else self.nodes).append(node)
            self._forms[atom] = form
        return self._forms[atom]

    def _read(self, node: Node, depth: int) -> Form | None:
        step = view_axes(node)
        if step is None and node.kind not in _READABLE:
            return None
        kind, inputs = canonical(node)
        operands = [form for atom in inputs if (form := self.form(atom, depth))]
        if len(operands) != len(inputs) or not operands:
            return None
        first, aval = operands[0], node.outputs[0].aval
        if step is not None:
            return Form(first.expression, tuple(None if axis is None else first.axes[axis] for axis in step))
        if kind == "custom_jvp_call":
            return self._call(node, operands, depth)
        if kind == "gather":
            return _gathered(node, *operands)
        params = {} if kind == "square" else {k: v for k, v in node.params.items() if k != "weak_type"}
        if kind in _REDUCTIONS:
            summed, shape = params.pop("axes"), node.inputs[0].aval.shape
            params["over"] = frozenset((first.axes[axis], shape[axis]) for axis in summed if shape[axis] != 1)
            self.reduced.update(label for label, _ in params["over"])
            self.reduces = True
            axes = tuple(name for axis, name in enumerate(first.axes) if axis not in summed)
        else:
            names = [
                {form.axes[axis] for form in operands if form.axes} - {None} for axis in range(aval.ndim)
            ]
            axes = tuple(next(iter(each), None) for each in names)
            if sum(map(len, names)) != len(set(axes) - {None}):
                return None  # the operands are combined across different axes
        expressions = (frozenset if kind in COMMUTATIVE else tuple)(form.expression for form in operands)
        return Form((kind, tuple(sorted(params.items())), aval.dtype, expressions), axes)

    def _call(self, node: Node, operands: list[Form], depth: int) -> Form | None:
        body, nodes, views = from_jaxpr(node.params["call_jaxpr"]), len(self.nodes), len(self.views)
        self._forms.update(zip(body.inputs, operands))
        result = self.form(body.outputs[0], depth)
        del self.nodes[nodes:], self.views[views:]
        # A name proves nothing, so the rule is part of the form.
        return result and Form((jvp_rule_identity(node.params), result.expression), result.axes)


def _gathered(node: Node, source: Form, index: Form) -> Form | None:
    """The form of a gather that takes one element along one axis."""
    numbers, shape = node.params["dimension_numbers"], node.inputs[0].aval.shape
    picked = numbers.start_index_map
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims)
    whole = tuple(1 if axis in dropped else size for axis, size in enumerate(shape))
    if (
        len(picked) != 1
        or picked[0] not in numbers.collapsed_slice_dims
        or tuple(node.params["slice_sizes"]) != whole
        or any(source.axes[own] != index.axes[other] for own, other in paired)
    ):
        return None
    kept, batch = (label for axis, label in enumerate(source.axes) if axis not in dropped), iter(index.axes)
    rank = node.outputs[0].aval.ndim
    axes = tuple(next(kept if axis in numbers.offset_dims else batch) for axis in range(rank))
    labels = [label for label in axes if label is not None]
    lost = set(source.axes) - {None, source.axes[picked[0]], *labels}
    if lost or len(labels) != len(set(labels)):
        return None
    how = source.axes[picked[0]], shape[picked[0]], node.params["mode"], repr(node.params["fill_value"])
    return Form(("gather", how, source.expression, index.expression), axes)
