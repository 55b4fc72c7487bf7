"""Evaluating, in NumPy, the values that do not depend on a graph's inputs.

Results are compact: an axis along which a value only repeats has size 1, so `zeros((8, 8))` gives `[[0.]]`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from tracedispatch._jax import core
from tracedispatch._jax import params as read
from tracedispatch.graph.nodes import Atom, Const, Node
from tracedispatch.rewrite.views import Axes, is_cast, view_axes

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
}
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "div": np.divide,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "pow": np.power,
}
EVALUATED = frozenset(
    {*_ELEMENTWISE, *_ON_FLOATS, "iota", "select_n", "slice", "convert_element_type"}
    | {"transpose", "broadcast_in_dim", "reshape", "squeeze", "copy", "pvary"}
)
_REAL = frozenset("biuf")
MAX_DEPTH = 64


_is_floating = functools.cache(lambda dtype: jnp.issubdtype(dtype, jnp.floating))


def _is_float(aval: Any) -> bool:
    return _is_floating(aval.dtype)


def _is_real(aval: Any) -> bool:
    if not isinstance(aval, core.ShapedArray):
        return False
    return 0 not in aval.shape and (getattr(aval.dtype, "kind", "") in _REAL or aval.dtype == jnp.bfloat16)


_least_normal = functools.cache(lambda dtype: float(jnp.finfo(dtype).tiny))


def _has_subnormals(value: np.ndarray) -> bool:
    if not value.shape:
        return 0 < abs(float(value)) < _least_normal(value.dtype)
    with np.errstate(invalid="ignore"):
        return bool(((value != 0) & (abs(value) < jnp.finfo(value.dtype).tiny)).any())


def truncates(node: Node) -> bool:
    """Whether a node casts a float to an integer."""
    return (
        is_cast(node)
        and _is_float(node.inputs[0].aval)
        and jnp.issubdtype(node.outputs[0].aval.dtype, jnp.integer)
    )


def fits_integer(value: np.ndarray, cast: Node) -> bool:
    """Whether `value` is in range for a cast to integers. Out of range, NumPy and the devices disagree."""
    limits = jnp.iinfo(cast.outputs[0].aval.dtype)
    return limits.min <= float(value.min()) and float(value.max()) <= limits.max


def viewed(value: np.ndarray, axes: Axes) -> np.ndarray:
    kept = [axis for axis in axes if axis is not None]
    order = kept + [axis for axis in range(value.ndim) if axis not in kept]
    return value.transpose(order).reshape([1 if axis is None else value.shape[axis] for axis in axes])


class Evaluator:
    """Finds constant values of at most `limit` elements, remembering them."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._known: dict[Atom, np.ndarray | None] = {}

    def value(self, atom: Atom, depth: int = 0) -> np.ndarray | None:
        if type(atom) is not Const and (atom.producer is None or atom.producer.kind not in EVALUATED):
            return None
        if atom not in self._known:
            found = self._evaluate(atom, depth) if depth < MAX_DEPTH and _is_real(atom.aval) else None
            if found is not None and _is_float(atom.aval):
                # Devices flush subnormal numbers to zero, and NumPy does not.
                found = None if _has_subnormals(found) else found
            self._known[atom] = found
        return self._known[atom]

    def scalar(self, atom: Atom) -> Any:
        """The one number that `atom` is everywhere, or None."""
        value = self.value(atom)
        return None if value is None or value.size != 1 else value.reshape(())[()]

    def _evaluate(self, atom: Atom, depth: int) -> np.ndarray | None:
        if isinstance(atom, Const):
            if atom.recipe is not None:
                return self.value(atom.recipe, depth + 1)
            usable = not isinstance(atom.value, core.Tracer) and atom.aval.size <= self._limit
            usable = usable and getattr(atom.value, "is_fully_addressable", True)
            return np.array(atom.value, atom.aval.dtype) if usable else None
        node = atom.producer
        assert node is not None
        if any(type(x) is not Const and self.value(x, depth + 1) is None for x in node.inputs):
            return None  # as for most nodes, and no literal has been converted yet
        operands = []
        for operand in node.inputs:
            if (value := self.value(operand, depth + 1)) is None:
                return None
            operands.append(value)
        if math.prod(np.broadcast_shapes(*(operand.shape for operand in operands))) > self._limit:
            return None
        with np.errstate(all="ignore"):
            result = self._apply(node, operands)
            return None if result is None else np.asarray(result).astype(atom.aval.dtype)

    def _apply(self, node: Node, operands: list[np.ndarray]) -> Any:
        aval, params = node.outputs[0].aval, node.params
        if (axes := view_axes(node)) is not None:
            return viewed(operands[0], axes)
        if node.kind in _ELEMENTWISE and read.out_dtype(params) is None:
            return _ELEMENTWISE[node.kind](*operands)
        if node.kind in _ON_FLOATS and _is_float(aval):
            return _ON_FLOATS[node.kind](*operands)
        if is_cast(node):
            return operands[0] if not truncates(node) or fits_integer(operands[0], node) else None
        if node.kind == "select_n" and operands[0].dtype == bool and len(operands) == 3:
            return np.where(operands[0], operands[2], operands[1])
        if not all(
            isinstance(size, int) for atom in (*node.inputs, *node.outputs) for size in atom.aval.shape
        ):
            return None
        if node.kind == "iota" and aval.shape[read.iota_axis(params)] <= self._limit:
            shape = [size if axis == read.iota_axis(params) else 1 for axis, size in enumerate(aval.shape)]
            return np.arange(math.prod(shape)).reshape(shape)
        if node.kind == "slice":
            spans = read.spans(params)
            return operands[0][tuple(s if n > 1 else slice(None) for s, n in zip(spans, operands[0].shape))]
        return None
