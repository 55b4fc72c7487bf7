"""The matcher's last step: writing a value as an expression of a pattern's arguments, free of layout.

That expression, with a label for each axis, is the value's form. An axis is labelled with the axis of the
arguments that it runs along, so `exp(x).sum(1)` and `exp(x.T).sum(0)` have one form, also under `vmap`.

This works for views, pointwise operators and reductions. Any other operator is opaque: its form holds its
params and the exact layout of its operands, and its result's axes are labelled -1, -2, ... from the end.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tracedispatch._jax import bodies, core, jaxprs, structure
from tracedispatch._jax import params as read
from tracedispatch._jax.intercept import is_jaxs_own, jvp_rule_identity
from tracedispatch._jax.structure import Interned
from tracedispatch.dispatch.kinds import POINTWISE
from tracedispatch.dispatch.operator import Params
from tracedispatch.graph.builder import read_jaxpr
from tracedispatch.graph.nodes import Atom, Const, Node
from tracedispatch.graph.rewriter import stage_vjp
from tracedispatch.rewrite.constants import Evaluator
from tracedispatch.rewrite.views import Axes, definition, own_axes, view_axes

COMMUTATIVE = frozenset({"add", "mul"})
MAX_DEPTH = 128
_REDUCTIONS = frozenset({"reduce_sum", "reduce_max"})
_LAYOUT_FREE = POINTWISE | _REDUCTIONS | {"custom_jvp_call", "gather"}


class Form(NamedTuple):
    expression: Hashable
    """For an argument or a view of one, this is the argument's index."""
    axes: Axes


def canonical(node: Node) -> tuple[str, Sequence[Atom]]:
    """A node's kind and operands, with x * x and x ** 2 as a square, and a split as slices."""
    is_power = node.kind == "integer_pow" and read.exponent(node.params) == 2
    if is_power or (node.kind == "mul" and node.inputs[0] is node.inputs[1]):
        return "square", node.inputs[:1]
    return "slice" if node.kind == "split" else node.kind, node.inputs


def axes_from_end(atom: Atom) -> Axes:
    """Labels that align as broadcasting does: (-3, None, -1) for the shape [4, 1, 8]."""
    return tuple(None if axis is None else axis - atom.aval.ndim for axis in own_axes(atom))


def result_index(atom: Atom) -> int:
    return 0 if atom.producer is None else atom.producer.outputs.index(atom)  # type: ignore[arg-type]


def result_params(node: Node, result: int) -> Params:
    """What an opaque call's result depends on beside its operands and its dtype."""
    if node.kind == "split":
        axis, parts = read.split_spans(node.params)
        spans = [
            parts[result] if i == axis else slice(0, n, 1) for i, n in enumerate(node.inputs[0].aval.shape)
        ]
    elif node.kind == "slice":
        spans = read.spans(node.params)
    else:
        return read.accumulating_in(node.params, None)
    return {"spans": ", ".join(map(_written, spans, node.outputs[result].aval.shape))}


def _written(span: slice, count: int) -> str:
    """A span of `count` elements in a normal form: both 0:5:2 and 0:6:2 become "0:5:2"."""
    step = 1 if count == 1 else span.step
    return f"{span.start}:{span.start + (count - 1) * step + 1}" + f":{step}" * (step != 1)


class Reader:
    """Gives the forms of values, from those of `inputs`. For `any_layout`, opaque operators have none."""

    def __init__(self, inputs: Mapping[Atom, Form], constants: Evaluator, any_layout: bool) -> None:
        self._forms: dict[Atom, Form | None] = dict(inputs)
        self._constants = constants
        self._exact = not any_layout
        self._varying: set[Atom] = set(inputs)
        self.nodes: list[Node] = []
        """The nodes read, without those that only make a constant or a view of an input."""
        self.views: list[Node] = []
        self.reduced: set[int | None] = set()
        """The labels of the axes that were reduced. One of size 1 has none, but still sets `reduces`."""
        self.reduces = False

    def form(self, atom: Atom, depth: int = 0) -> Form | None:
        """None if the value depends on more than the inputs and constants, or on an effect."""
        if atom not in self._forms:
            node, form = definition(atom), number_form(atom, self._constants)
            if form is None and node is None:
                form = _array_form(atom) if self._exact else None
            elif form is None and node and depth <= MAX_DEPTH and node.origin.is_plain and not node.effectful:
                form = self._read(node, result_index(atom), depth + 1)
                if form and not self._varying.isdisjoint(node.inputs):
                    self._varying.add(atom)
                    if atom.producer is not None:
                        (self.views if isinstance(form.expression, int) else self.nodes).append(node)
            self._forms[atom] = form
        return self._forms[atom]

    def _read(self, node: Node, result: int, depth: int) -> Form | None:
        step = view_axes(node)
        is_layout_free = node.kind in _LAYOUT_FREE and result == 0
        if not (step is not None or is_layout_free or self._exact):
            return None
        kind, inputs = canonical(node)
        operands = []
        for atom in inputs:
            if (operand := self.form(atom, depth)) is None:
                return None
            operands.append(operand)
        if step is not None:
            (first,) = operands
            return Form(first.expression, tuple(None if axis is None else first.axes[axis] for axis in step))
        form = self._layout_free(node, kind, operands, depth) if is_layout_free else None
        if form is None and self._exact:
            laid_out = tuple((operand, atom.aval.shape) for operand, atom in zip(operands, inputs))
            var = node.outputs[result]
            return Form(Interned.of((_opaque(node, result), laid_out, var.aval.dtype)), axes_from_end(var))
        return form

    def _layout_free(self, node: Node, kind: str, operands: list[Form], depth: int) -> Form | None:
        first, aval = operands[0], node.outputs[0].aval
        if kind == "custom_jvp_call":
            is_known = not self._exact or is_jaxs_own(node.params)
            return self._call(node, operands, depth) if is_known else None
        if kind == "gather":
            # Its form takes two axes with one label for the same axis, which only an AxisPattern ensures.
            return None if self._exact else _gathered(node, *operands)
        if kind == "mul" and first == operands[1]:
            kind, operands = "square", [first]
        options = {} if kind == "square" else read.affecting_values(node.params)
        if kind in _REDUCTIONS:
            summed, shape = read.reduced_axes(node.params), node.inputs[0].aval.shape
            options["over"] = frozenset(
                (first.axes[axis], shape[axis]) for axis in summed if shape[axis] != 1
            )
            self.reduced.update(label for label, _ in options["over"])
            self.reduces = True
            if any(label is None for label, _ in options["over"]):
                return None  # it sums over copies
            axes = tuple(name for axis, name in enumerate(first.axes) if axis not in summed)
        else:
            names = [
                {form.axes[axis] for form in operands if form.axes} - {None} for axis in range(aval.ndim)
            ]
            axes = tuple(next(iter(each), None) for each in names)
            if sum(map(len, names)) != len(set(axes) - {None}):
                return None  # the operands are combined across different axes
        expressions = (frozenset if kind in COMMUTATIVE else tuple)(form.expression for form in operands)
        return Form(Interned.of((kind, tuple(sorted(options.items())), aval.dtype, expressions)), axes)

    def _call(self, node: Node, operands: list[Form], depth: int) -> Form | None:
        body, nodes, views = read_jaxpr(bodies.primal_body(node.params)), len(self.nodes), len(self.views)
        self._forms.update(zip(body.inputs, operands))
        result = self.form(body.outputs[0], depth)
        del self.nodes[nodes:], self.views[views:]
        # Two functions with one body may have different derivatives, so the rule is part of the form.
        return result and Form(Interned.of((jvp_rule_identity(node.params), result.expression)), result.axes)


def number_form(atom: Atom, constants: Evaluator) -> Form | None:
    """The form of a value that is one known number everywhere."""
    number = constants.scalar(atom)
    return None if number is None else Form((number.dtype, number.tobytes()), (None,) * atom.aval.ndim)


def _array_form(atom: Atom) -> Form | None:
    contents = structure.LOOSE.constant(atom.value) if isinstance(atom, Const) else None
    return None if contents is None else Form(Interned.of((atom.aval.dtype, contents)), axes_from_end(atom))


def _opaque(node: Node, result: int) -> Hashable:
    options = result_params(node, result)
    if canonical(node)[0] == "slice":
        return tuple(options.items())
    inner = (eqn.primitive.name for eqn in jaxprs.calls_within(node.params))
    has_rules = not bodies.CUSTOM_DERIVATIVES.isdisjoint((node.kind, *inner))
    return structure.EXACT.call(node.op.primitive, options), result, _derivative(node) if has_rules else None


def _derivative(node: Node) -> Hashable:
    """Two calls with one body may have different rules, even from one line. Only a trace tells them apart."""
    perturbed = [core.is_inexact(atom.aval) for atom in node.inputs]
    try:
        return structure.EXACT.jaxpr(stage_vjp(node, perturbed))
    except (NotImplementedError, TypeError, ValueError):  # it has no reverse mode, or its rule reads values
        return object()


def _gathered(node: Node, source: Form, index: Form) -> Form | None:
    """The form of a gather that takes one element along one axis."""
    (numbers, slice_sizes, mode, fill), shape = read.gather(node.params), node.inputs[0].aval.shape
    picked = numbers.start_index_map
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims)
    whole = tuple(1 if axis in dropped else size for axis, size in enumerate(shape))
    if (
        len(picked) != 1
        or picked[0] not in numbers.collapsed_slice_dims
        or tuple(slice_sizes) != whole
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
    how = source.axes[picked[0]], shape[picked[0]], mode, repr(fill)
    return Form(Interned.of(("gather", how, source.expression, index.expression)), axes)
