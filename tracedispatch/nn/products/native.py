"""Matmuls by the native kernels, which read their operands as they lie: transposed, bfloat16 or int8."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch._jax import params as read
from tracedispatch.compile.kernel_selection import may_be_hidden
from tracedispatch.dispatch.keys import Key
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.native import calls
from tracedispatch.nn.composites import is_plain_precision
from tracedispatch.nn.prim import library
from tracedispatch.nn.products.epilogues import Product, apply_steps, numbered, starts_chain
from tracedispatch.rewrite.search import Search
from tracedispatch.rewrite.views import is_cast, unrepeated

_STORED = (*calls.REAL, np.dtype(np.int8))
_FEW_ROWS = 12
_CACHE_BYTES = 2**25

MATMUL = library.define(
    "matmul(Tensor left, Tensor right, Tensor[] operands, *, Any dimension_numbers, Any precision, "
    "Any dtypes, Any steps) -> Tensor"
)


@library.decomposition(MATMUL)
def matmul(
    left: Array,
    right: Array,
    operands: Sequence[Array],
    *,
    dimension_numbers: Any,
    precision: Any,
    dtypes: Sequence[str],
    steps: Sequence[str],
) -> Array:
    """`dot_general`, with the `dtypes` of its operands and its result, and then pointwise `steps`."""
    product = lax.dot_general(
        left.astype(dtypes[0]), right.astype(dtypes[1]), dimension_numbers, precision, dtypes[2]
    )
    return apply_steps(product, steps, operands)


def _free(rank: int, *others: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in each for each in others)]


def _as_matrices(
    array: Array, batch: Sequence[int], rows: Sequence[int], columns: Sequence[int]
) -> tuple[Array, bool]:
    """[matrices, rows, columns], or with True [matrices, columns, rows], if that is how the array lies."""
    long = lambda *axes: [axis for axis in axes if array.shape[axis] != 1]
    last = long(*range(array.ndim))[-1:]
    flips = bool(long(*columns)) and last == long(*rows)[-1:]
    groups = (batch, columns, rows) if flips else (batch, rows, columns)
    shape = [math.prod(array.shape[axis] for axis in group) for group in groups]
    return array.transpose([axis for group in groups for axis in group]).reshape(shape), flips


def multiply(
    left: Array,
    right: Array,
    dimension_numbers: Any,
    dtype: Any,
    steps: Sequence[str] = (),
    operands: Sequence[Array] = (),
) -> Array:
    summed, batch = dimension_numbers
    pairs = sorted(zip(*summed), key=lambda pair: pair[right.size > left.size])  # the larger is not moved
    summed = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    rows, columns = (_free(x.ndim, *axes) for x, *axes in zip((left, right), summed, batch))
    shape = [left.shape[axis] for axis in (*batch[0], *rows)] + [right.shape[axis] for axis in columns]
    left, flips_left = _as_matrices(left, batch[0], rows, summed[0])
    right, flips_right = _as_matrices(right, batch[1], summed[1], columns)
    result = jax.ShapeDtypeStruct(
        (len(left), left.shape[1 + flips_left], right.shape[2 - flips_right]), dtype
    )
    options = flips_left, flips_right, *numbered(steps)
    return calls.call("matmul", result, left, right, *operands, options=options).reshape(shape)  # type: ignore[no-any-return]


@library.impl(MATMUL, Key.CPU, differentiable=False)
def native_matmul(
    left: Array,
    right: Array,
    operands: Sequence[Array],
    *,
    dimension_numbers: Any,
    dtypes: Sequence[str],
    steps: Sequence[str],
    **_: Any,
) -> Any:
    if not calls.takes(left, right, *operands, dtypes=_STORED):
        return NotImplemented
    return multiply(left, right, dimension_numbers, dtypes[2], steps, operands)


def is_quicker(matrices: int, rows: int, depth: int, columns: int) -> bool:
    """Than XLA's matmul, which has less to do before it starts."""
    if rows <= _FEW_ROWS:
        return matrices == 1 and depth * columns >= 2**16 and min(depth, columns) >= 32
    return depth >= 16 and columns >= 48 and rows * depth * columns >= (2**21 if matrices == 1 else 2**23)


def _streams_quicker(search: Search, rows: int, depth: int, columns: int, *, is_transposed: bool) -> bool:
    """For a few rows times float32 weights. The kernel needs long lines.

    XLA is quick at small weights, but only if the program's other weights leave them in the cache.
    """
    if min(depth, columns) >= 128 and search.matmul_bytes > _CACHE_BYTES:
        return True
    if is_transposed:
        return 1 < rows <= 4 or (depth >= 256 and depth * columns >= 100_000)
    return min(depth, columns) >= 256 and depth * columns >= 2**18


class _Operand(NamedTuple):
    atom: Atom
    summed: tuple[int, ...]
    batch: tuple[int, ...]

    @property
    def free(self) -> list[int]:
        return _free(self.atom.aval.ndim, self.summed, self.batch)

    @property
    def ends_in_summed(self) -> bool:
        """Whether the elements that are neighbours in memory are summed together."""
        return max(axis for axis, size in enumerate(self.atom.aval.shape) if size != 1) in self.summed

    def size(self, axes: Sequence[int]) -> int:
        return math.prod(self.atom.aval.shape[axis] for axis in axes)

    def as_stored(self) -> _Operand:
        """From before the transpositions and exact casts that the kernel does as it reads."""
        node = self.atom.producer
        if (
            node is None
            or not (node.kind == "transpose" or is_cast(node))
            or not may_be_hidden(node, Key.CPU)
        ):
            return self
        if node.kind == "transpose":
            order = read.permutation(node.params)
            summed, batch, free = (tuple(order[i] for i in axes) for axes in (*self[1:], self.free))
            return _Operand(node.inputs[0], summed, batch).as_stored() if [*free] == sorted(free) else self
        if is_cast(node) and (before := node.inputs[0].aval.dtype) in _STORED:
            is_exact = before.itemsize <= self.atom.aval.dtype.itemsize
            return self._replace(atom=node.inputs[0]).as_stored() if is_exact else self
        return self


def _dequantised(right: _Operand) -> tuple[_Operand, Atom] | None:
    """The int8 weights and the scale for each column, of which `right` is the product."""
    if (node := right.atom.producer) is None or node.kind != "mul" or not may_be_hidden(node, Key.CPU):
        return None
    shape = right.atom.aval.shape
    by_column = tuple(size if axis in right.free else 1 for axis, size in enumerate(shape))
    for weights, scale in (node.inputs, node.inputs[::-1]):
        stored, scale = right._replace(atom=weights).as_stored(), unrepeated(scale)
        if stored.atom.aval.dtype == np.int8 and (weights.aval.shape, scale.aval.shape) == (shape, by_column):
            return stored, scale
    return None


def _is_plain(precision: Any, left: Atom, right: Atom) -> bool:
    is_narrow = left.aval.dtype == right.aval.dtype == jnp.bfloat16
    return is_plain_precision(precision) or (is_narrow and precision is lax.DotAlgorithmPreset.BF16_BF16_F32)


@starts_chain("dot_general", "transpose")
def _matmul_at(last: Node, search: Search) -> Product | None:
    """JAX gives a weight's gradient as a transposed matmul, which is that of the operands exchanged."""
    node = last if last.kind == "dot_general" else last.inputs[0].producer
    if node is None or node.kind != "dot_general" or read.out_sharding(node.params) is not None:
        return None
    result, precision = node.outputs[0].aval, read.precision(node.params)
    if not calls.takes(result, *(atom.aval for atom in node.inputs)) or not _is_plain(
        precision, *node.inputs
    ):
        return None
    if result.dtype != jnp.float32 and any(atom.aval.dtype != result.dtype for atom in node.inputs):
        return None
    left, right = map(_Operand, node.inputs, *read.matmul(node.params))
    if last is not node:
        first, middle = len(left.batch), len(left.batch) + len(left.free)
        exchanged = (*range(first), *range(middle, result.ndim), *range(first, middle))
        if read.permutation(last.params) != exchanged or search.users[node.outputs[0]] != [last]:
            return None
    is_vector = not right.free and not left.batch
    if last is not node or is_vector:
        left, right, precision = right, left, precision[::-1] if isinstance(precision, tuple) else precision
    sizes = *map(left.size, (left.batch, left.free, left.summed)), right.size(right.free)
    if not is_quicker(*sizes):
        return None
    dtypes = tuple(aval.dtype.name for aval in (left.atom.aval, right.atom.aval, result))
    columns = tuple(right.atom.aval.shape[axis] for axis in right.free)
    left, right = left.as_stored(), right.as_stored()
    scales: list[Atom] = []
    if found := _dequantised(right):
        right, *scales = found
    numbers = (left.summed, right.summed), (left.batch, right.batch)

    def build(left: Array, right: Array, *rest: Any, steps: tuple[str, ...]) -> Any:
        operands, steps = (
            [*(s.reshape(columns) for s in rest[:-1]), *rest[-1]],
            ("mul",) * len(scales) + steps,
        )
        return MATMUL(
            left, right, operands, dimension_numbers=numbers, precision=precision, dtypes=dtypes, steps=steps
        )

    # On plain float32 matrices of middling size the two are level, so there the gain is in the steps.
    is_narrow = any(each.atom.aval.dtype != jnp.float32 for each in (left, right))
    is_streamed = sizes[1] <= _FEW_ROWS
    if (
        is_streamed
        and not is_narrow
        and not _streams_quicker(search, *sizes[1:], is_transposed=right.ends_in_summed)
    ):
        return None
    if sizes[1] <= 4 and right.atom.aval.dtype == jnp.bfloat16 and sizes[2] * sizes[3] < 100_000:
        return None  # XLA is done before a second thread would have woken
    is_large = sizes[2] >= 128 and math.prod(sizes) >= 2**25
    if not calls.has_wider_vectors():  # XLA is then the quicker one, while the matrices fit in the cache
        is_large &= max(atom.aval.size for atom in (*node.inputs, *node.outputs)) >= 2**19
    stands_alone = is_narrow or is_large or is_streamed
    if not stands_alone and min(sizes[1:3]) < 64 and math.prod(sizes) < 2**23:
        return None  # on small, thin ones, as in an LSTM's cell, XLA is quicker even with the steps
    inputs = left.atom, right.atom, *scales
    return Product((node, last), inputs, len(columns), build, stands_alone, least_steps_in_training=2)
