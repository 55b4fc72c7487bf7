"""The form of a value: the expression that computes it from some inputs, free of any choice of layout.

`vmap` and different spellings put axes in different places. Here each axis is named after the axis of the
first input that it runs along, so two values with equal forms are equal up to a transposition.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tracedispatch._jax.intercept import jvp_rule_source
from tracedispatch.graph.builder import from_jaxpr
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.passes.constants import Evaluator
from tracedispatch.passes.views import Axes, own_axes, view_axes

_REDUCTIONS = frozenset({"reduce_sum", "reduce_max"})
_ELEMENTWISE = frozenset(
    {"add", "sub", "mul", "div", "neg", "max", "square", "integer_pow", "rsqrt", "exp", "tanh", "erf", "erfc"}
    | {"stop_gradient", "convert_element_type"}
)
_MAX_DEPTH = 48


class Form(NamedTuple):
    expression: Hashable
    axes: Axes


class Reader:
    """Reads values as forms of `inputs`. Those after the first are vectors along its last axis."""

    def __init__(self, inputs: Sequence[Atom], constants: Evaluator) -> None:
        axes = own_axes(inputs[0])
        self._forms: dict[Atom, Form | None] = {
            atom: Form(("input", index), axes[-1:] if index else axes) for index, atom in enumerate(inputs)
        }
        self._inputs = {form.expression for form in self._forms.values() if form}
        self.constants = constants
        self.nodes: list[Node] = []
        """The nodes read, without those that only make a constant or a view of an input."""
        self.views: list[Node] = []
        self.reduced: set[int | None] = set()

    def form(self, atom: Atom, depth: int = 0) -> Form | None:
        """None if the value depends on anything else, or in any other way."""
        if atom not in self._forms:
            node = atom.producer
            if (number := self.constants.scalar(atom)) is not None:
                form: Form | None = Form((number.dtype, number.tobytes()), (None,) * atom.aval.ndim)
            elif node is None or depth > _MAX_DEPTH or len(node.outputs) != 1 or not node.origin.is_plain:
                form = None
            elif form := self._read(node, depth + 1):
                (self.views if form.expression in self._inputs else self.nodes).append(node)
            self._forms[atom] = form
        return self._forms[atom]

    def _read(self, node: Node, depth: int) -> Form | None:
        step = view_axes(node)
        if step is None and node.kind not in _ELEMENTWISE | _REDUCTIONS | {"custom_jvp_call"}:
            return None
        operands = [form for atom in node.inputs if (form := self.form(atom, depth))]
        if len(operands) != len(node.inputs) or not operands:
            return None
        first, aval = operands[0], node.outputs[0].aval
        if step is not None:
            return Form(first.expression, tuple(None if axis is None else first.axes[axis] for axis in step))
        if node.kind == "custom_jvp_call":
            return self._call(node, operands, depth)
        params = dict(node.params)
        if node.kind in _REDUCTIONS:
            summed = params.pop("axes")
            params["over"] = frozenset((first.axes[axis], node.inputs[0].aval.shape[axis]) for axis in summed)
            self.reduced.update(first.axes[axis] for axis in summed)
            axes = tuple(name for axis, name in enumerate(first.axes) if axis not in summed)
        else:
            names = [
                {form.axes[axis] for form in operands if form.axes} - {None} for axis in range(aval.ndim)
            ]
            axes = tuple(next(iter(each), None) for each in names)
            if sum(map(len, names)) != len(set(axes) - {None}):
                return None  # the operands are combined across different axes
        expressions = tuple(form.expression for form in operands)
        return Form((node.op, tuple(sorted(params.items())), aval.dtype, expressions), axes)

    def _call(self, node: Node, operands: list[Form], depth: int) -> Form | None:
        body, nodes, views = from_jaxpr(node.params["call_jaxpr"]), len(self.nodes), len(self.views)
        self._forms.update(zip(body.inputs, operands))
        result = self.form(body.outputs[0], depth)
        del self.nodes[nodes:], self.views[views:]
        # A name proves nothing, so the rule's place in the library's source is part of the form.
        return result and Form((jvp_rule_source(node.params), result.expression), result.axes)
