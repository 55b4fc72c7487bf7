"""Reading an attention mask as ranges, which take memory for each query and each key but not for each pair.

In a set of ranges each key has a label, and each query sees the labels from a low one to a high one. A window
labels the keys by position, packed sequences by segment id, and padding by whether they are tokens. A mask
shows what all of its sets show. Unlike the hints of `masks.py`, this reading is exact.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from tracedispatch._jax import params as read
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.rewrite.constants import MAX_DEPTH, Evaluator
from tracedispatch.rewrite.views import Axes, arranged, is_cast, view_axes

QUERIES, KEYS = -2, -1
_LEAST, _MOST = np.int32(-(2**31)), np.int32(2**31 - 1)
_MAX_ELEMENTS = 2**26
_MIRRORED = {"eq": "eq", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_NEGATED = {"ne": "eq", "lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}


class Ranges(NamedTuple):
    """Int32 arrays of NumPy or JAX with the mask's rank, which is `(low <= labels) & (labels <= high)`."""

    labels: Any
    low: Any
    high: Any


class _Part(NamedTuple):
    """A value that the mask is made from."""

    atom: Atom
    axes: Axes
    """For each of its axes the mask's, counted from the end. None where only its first entry is used."""

    def laid_out(self, array: Any, rank: int) -> Any:
        used = tuple(slice(1 if axis is None else None) for axis in self.axes)
        return arranged(array[used], self.axes, range(-rank, 0))


Term = Callable[[Callable[[Atom], Any]], Ranges]
"""Makes one set of ranges, given a function from a value of the graph to its array."""


class RangedMask(NamedTuple):
    inputs: list[Atom]
    terms: list[Term]

    def __call__(self, *arrays: Any) -> list[Ranges]:
        """Its sets of ranges, from the arrays of its `inputs`."""
        return _merged([term(dict(zip(self.inputs, arrays)).__getitem__) for term in self.terms])


class _Unreadable(Exception):
    """A part of the mask is no set of ranges."""


class RangeReader:
    """Reads the masks of one graph."""

    def __init__(self) -> None:
        self._constants = Evaluator(_MAX_ELEMENTS)

    def read(self, mask: Atom) -> RangedMask | None:
        """For a boolean array [..., queries, keys]. None if any part of it is of another form."""
        self._rank, self._inputs = mask.aval.ndim, dict[Atom, None]()
        axes = tuple(None if size == 1 else axis for axis, size in enumerate(mask.aval.shape, -self._rank))
        try:
            terms = [*map(self._term, self._factors(_Part(mask, axes)))]
        except _Unreadable:
            return None
        return RangedMask([*self._inputs], terms)

    def _factors(self, whole: _Part) -> Iterator[_Part]:
        """Arrays of zeros and ones whose product is `whole`."""
        pending, seen = [whole], set[_Part]()
        for part in map(_unviewed, pending):
            if part in seen or self._constants.scalar(part.atom) == 1:
                continue
            seen.add(part)
            if inner := self._multiplied(part.atom):
                pending += [_operand(part, atom) for atom in inner]
            else:
                yield part

    def _multiplied(self, atom: Atom, depth: int = 0) -> Sequence[Atom]:
        """Its operands, if `atom` is their product and they hold only zeros and ones."""
        if (node := atom.producer) is None or not node.origin.is_plain or depth >= MAX_DEPTH:
            return ()
        is_zero = lambda index: self._constants.scalar(node.inputs[index]) == 0
        found: Sequence[Atom] = ()
        if is_cast(node) or node.kind in ("and", "mul"):
            found = node.inputs
        elif node.kind in ("ne", "gt") and is_zero(1):
            found = node.inputs[:1]
        elif node.kind == "select_n" and len(node.inputs) == 3 and is_zero(1):  # as in `jnp.tril`
            found = node.inputs[::2]
        return found if all(self._is_binary(each, depth + 1) for each in found) else ()

    def _is_binary(self, atom: Atom, depth: int) -> bool:
        source = _unviewed(_Part(atom, (None,) * atom.aval.ndim)).atom
        is_one = self._constants.scalar(source) == 1
        return atom.aval.dtype == bool or is_one or bool(self._multiplied(source, depth))

    def _term(self, part: _Part) -> Term:
        varying = self._varying(part)
        ones = np.ones((1,) * self._rank, np.int32)
        if varying != {QUERIES, KEYS}:
            get = self._getter(part)
            if QUERIES in varying:
                return lambda arrays: Ranges(ones, ones, get(arrays))
            return lambda arrays: Ranges(get(arrays), ones, ones)
        if term := self._comparison(part):
            return term
        if (value := self._constant(part)) is None:
            raise _Unreadable
        found = _runs(value != 0)
        return lambda arrays: found

    def _comparison(self, part: _Part) -> Term | None:
        """For integers of the keys that are compared with integers of the queries."""
        node = part.atom.producer
        if is_negated := node is not None and node.kind == "not":
            part = _unviewed(_operand(part, node.inputs[0]))  # type: ignore[union-attr]
        if (node := part.atom.producer) is None or not node.origin.is_plain:
            return None
        if (kind := _NEGATED.get(node.kind) if is_negated else node.kind) not in _MIRRORED:
            return None
        key, query = (_unviewed(_operand(part, atom)) for atom in node.inputs)
        if QUERIES in self._varying(key):
            key, query, kind = query, key, _MIRRORED[kind]
        if (self._varying(key), self._varying(query)) != ({KEYS}, {QUERIES}) or not all(
            map(self._fits, (key, query))
        ):
            return None
        labels, limit = self._getter(key), self._getter(query)
        return lambda arrays: Ranges(labels(arrays), *_bounds(kind, limit(arrays)))

    def _constant(self, part: _Part) -> Any:
        value = self._constants.value(part.atom)
        return None if value is None else part.laid_out(value, self._rank)

    def _varying(self, part: _Part) -> set[int]:
        value = self._constants.value(part.atom)
        shape = part.atom.aval.shape if value is None else value.shape
        return {QUERIES, KEYS} & {axis for axis, size in zip(part.axes, shape) if size != 1}

    def _fits(self, part: _Part) -> bool:
        """Whether int32 holds its values."""
        dtype, value = part.atom.aval.dtype, self._constants.value(part.atom)
        if not isinstance(dtype, np.dtype) or dtype.kind not in "biu":
            return False
        return (
            np.can_cast(dtype, np.int32)
            if value is None
            else -(2**31) <= int(value.min()) <= int(value.max()) < 2**31
        )

    def _getter(self, part: _Part) -> Callable[[Callable[[Atom], Any]], Any]:
        if (value := self._constant(part)) is not None:
            return lambda arrays: value.astype(np.int32)
        self._inputs[part.atom], rank = None, self._rank
        return lambda arrays: part.laid_out(arrays(part.atom), rank).astype(np.int32)


def _operand(part: _Part, atom: Atom) -> _Part:
    """An operand of the pointwise operator that makes `part`."""
    return _Part(atom, tuple(None if size == 1 else axis for axis, size in zip(part.axes, atom.aval.shape)))


def _unviewed(part: _Part) -> _Part:
    """From before any views, slices that take first entries, and barriers for a backward pass."""
    while (node := part.atom.producer) is not None and node.origin.is_plain:
        if node.kind == "optimization_barrier":
            part = part._replace(atom=node.inputs[node.outputs.index(part.atom)])  # type: ignore[arg-type]
        elif node.kind == "slice" and _keeps_all_or_the_first(node):
            part = part._replace(atom=node.inputs[0])
        elif (axes := view_axes(node)) is not None:
            source = node.inputs[0]
            part = _Part(source, tuple(map(dict(zip(axes, part.axes)).get, range(source.aval.ndim))))
        else:
            break
    return part


def _keeps_all_or_the_first(node: Node) -> bool:
    sizes = zip(read.spans(node.params), node.inputs[0].aval.shape, node.outputs[0].aval.shape)
    return all(span.start == 0 and after in (1, before) for span, before, after in sizes)


def _bounds(kind: str, limit: Any) -> tuple[Any, Any]:
    """Of the labels for which `label <kind> limit` holds. An empty range has its low above its high."""
    xp: Any = np if isinstance(limit, np.ndarray) else jnp
    if kind == "lt":
        return xp.where(limit == _LEAST, _MOST, _LEAST), xp.maximum(limit, _LEAST + 1) - 1
    if kind == "gt":
        return xp.minimum(limit, _MOST - 1) + 1, xp.where(limit == _MOST, _LEAST, _MOST)
    return (
        xp.full_like(limit, _LEAST) if kind == "le" else limit,
        xp.full_like(limit, _MOST) if kind == "ge" else limit,
    )


def _runs(visible: np.ndarray) -> Ranges:
    """For a constant mask in which each query sees one run of keys."""
    positions = np.arange(visible.shape[KEYS]).reshape(*[1] * (visible.ndim - 1), -1)
    first, count = visible.argmax(KEYS, keepdims=True), np.count_nonzero(visible, KEYS, keepdims=True)
    end = visible.shape[KEYS] - visible[..., ::-1].argmax(KEYS, keepdims=True)
    if ((count > 0) & (end - first != count)).any():
        raise _Unreadable
    return Ranges(*(each.astype(np.int32) for each in (positions, first, first + count - 1)))


def _merged(sets: Sequence[Ranges]) -> list[Ranges]:
    """Constant sets whose labels differ only by a shift, as the two sides of a window do, become one."""
    found: dict[Any, Ranges] = {}
    for index, each in enumerate(sets):
        if not all(isinstance(array, np.ndarray) for array in each):
            found[index] = each
            continue
        labels, low, high = (array.astype(np.int64) - int(each.labels.min()) for array in each)
        if (top := labels.max()) >= _MOST:
            found[index] = each
            continue
        _, least, most = found.get(key := (labels.shape, labels.tobytes()), (labels, 0, top))
        bounds = np.maximum(low, least).clip(0, top + 1), np.minimum(high, most).clip(-1, top)
        found[key] = Ranges(*(array.astype(np.int32) for array in (labels, *bounds)))
    return [*found.values()]
