"""What a graph shows of an attention mask, or of a bias that serves as one, without the inputs' values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tracedispatch._jax import core
from tracedispatch._jax import params as read
from tracedispatch.graph.nodes import Atom, Const, Node
from tracedispatch.rewrite.constants import MAX_DEPTH, Evaluator, viewed
from tracedispatch.rewrite.views import is_cast, view_axes

HIDING = -9000.0
"""A bias or a fill up to this is meant to hide a key. The mildest in common use is -10,000."""
_MAX_ELEMENTS = 2**28


class Window(NamedTuple):
    """How many keys before and after its own position a query sees. None is all: (None, 0) is causal."""

    before: int | None = None
    after: int | None = None

    def __and__(self, other: Window) -> Window:
        least = lambda *reaches: min((each for each in reaches if each is not None), default=None)
        return Window(*map(least, self, other))

    @staticmethod
    def around(visible: np.ndarray) -> Window:
        """The narrowest window that has the diagonal, and all true entries of the last two axes."""
        visible = np.logical_or.reduce(visible.reshape(-1, *visible.shape[-2:]))
        rows, columns = visible.shape
        used = np.flatnonzero(visible.any(1))
        if min(rows, columns) == 1 or not used.size:
            return Window()
        before = int((used - visible.argmax(1)[used]).max(initial=0))
        after = int((columns - 1 - visible[:, ::-1].argmax(1)[used] - used).max(initial=0))
        return Window(before if before < rows - 1 else None, after if after < columns - 1 else None)

    def holds(self, row: Any, column: Any) -> Any:
        """Whether the queries at `row` see the keys at `column`. Both are NumPy's or JAX's integers."""
        is_near = True if self.before is None else row - column <= self.before
        return is_near if self.after is None else is_near & (column - row <= self.after)

    def leaves_each_query_a_key(self, rows: int, columns: int) -> bool:
        return self.before is None or rows - self.before <= columns

    def share(self, rows: int, columns: int) -> float:
        """The part of all logits that it covers. A causal window counts half of its diagonal."""
        row = np.arange(rows)
        first = 0 if self.before is None else np.clip(row - self.before, 0, columns)
        end = columns if self.after is None else np.minimum(row + self.after + 1, columns)
        halves = min(rows, columns) / 2 if 0 in self else 0
        return float(np.broadcast_to(end - first, rows).sum() - halves) / (rows * columns)


class MaskSummary(NamedTuple):
    """The arrays are compact: an axis along which one does not vary has size 1."""

    possible: np.ndarray
    """False where the mask is sure to hide."""
    varies: np.ndarray
    """An array of size 2 along the axes where the mask may vary, and 1 along the others."""
    exact: bool
    """Whether the mask is `possible` itself."""
    unknown: tuple[np.ndarray, ...] = ()
    """As `varies`, for each value that the mask is made from and of which nothing is known."""

    def __and__(self, other: MaskSummary) -> MaskSummary:
        unknown = {each.shape: each for each in (*self.unknown, *other.unknown)}
        return MaskSummary(
            self.possible & other.possible, self.varies & other.varies, False, (*unknown.values(),)
        )

    def arranged(self, view: Callable[[np.ndarray], np.ndarray]) -> MaskSummary:
        return MaskSummary(view(self.possible), view(self.varies), False, (*map(view, self.unknown),))


def _pattern(shape: tuple[int, ...]) -> np.ndarray:
    return np.ones([1 if size == 1 else 2 for size in shape], bool)


class MaskReader:
    """Summarises the masks of one graph, and remembers what it has found."""

    def __init__(self) -> None:
        self.constants = Evaluator(_MAX_ELEMENTS)
        self._known: dict[tuple[Atom, bool], MaskSummary] = {}

    def mask(self, atom: Atom) -> MaskSummary:
        """For an array that hides where it is zero. Of `causal & is_token`, `possible` is `causal`."""
        return self._summary(atom, False, 0)

    def bias(self, atom: Atom) -> MaskSummary:
        """For an array that is added to logits, such as `where(causal, 0, -1e9)`."""
        return self._summary(atom, True, 0)

    def _summary(self, atom: Atom, is_bias: bool, depth: int) -> MaskSummary:
        while isinstance(atom, Const) and atom.recipe is not None:
            atom = atom.recipe
        if (atom, is_bias) not in self._known:
            varies = _pattern(atom.aval.shape)
            found = None
            if (value := self.constants.value(atom)) is not None:
                found = MaskSummary(
                    ~(value <= HIDING) if is_bias else value != 0, _pattern(value.shape), True
                )
            elif atom.producer is not None and depth < MAX_DEPTH:
                found = self._through(atom.producer, atom, is_bias, depth + 1)
            anything = MaskSummary(np.ones((1,) * atom.aval.ndim, bool), varies, False, (varies,))
            self._known[atom, is_bias] = anything if found is None else found
        return self._known[atom, is_bias]

    def _through(self, node: Node, result: Atom, is_bias: bool, depth: int) -> MaskSummary | None:
        inner = lambda index: self._summary(node.inputs[index], is_bias, depth)
        if (axes := view_axes(node)) is not None:
            return inner(0).arranged(lambda array: viewed(array, axes))
        if node.kind == "optimization_barrier":
            return inner(node.outputs.index(result))  # type: ignore[arg-type]
        if is_cast(node):
            return inner(0)._replace(exact=False)
        if node.kind == "slice" and all(isinstance(size, int) for size in result.aval.shape):
            whole = inner(0)
            spans = zip(read.spans(node.params), whole.possible.shape)
            if whole.possible.size > 1:
                possible = whole.possible[tuple(span if size > 1 else slice(None) for span, size in spans)]
                whole = whole._replace(possible=possible)
            kept = tuple(slice(1 if size == 1 else None) for size in result.aval.shape)
            return whole.arranged(lambda array: array[kept])
        if is_bias:
            return self._bias_from(node, depth)
        if node.kind in ("ne", "gt") and self.constants.scalar(node.inputs[1]) == 0:
            return inner(0)._replace(exact=False)
        if node.kind == "and" or (node.kind == "mul" and not core.is_inexact(result.aval)):
            return inner(0) & inner(1)
        if node.kind in ("eq", "mul"):  # as for segment ids. In floats, even 0 * x may be a NaN.
            return (inner(0) & inner(1))._replace(possible=np.ones((1,) * result.aval.ndim, bool))
        return None

    def _bias_from(self, node: Node, depth: int) -> MaskSummary | None:
        hides = lambda atom: (number := self.constants.scalar(atom)) is not None and number <= HIDING
        if node.kind == "add":
            return self._summary(node.inputs[0], True, depth) & self._summary(node.inputs[1], True, depth)
        if node.kind == "select_n" and len(node.inputs) == 3 and hides(node.inputs[1]):
            return self._summary(node.inputs[0], False, depth) & self._summary(node.inputs[2], True, depth)
        for first, second in (node.inputs, node.inputs[::-1]) if node.kind == "mul" else ():
            made = first.producer  # (1 - mask) * -1e9
            if hides(second) and made and made.kind == "sub" and self.constants.scalar(made.inputs[0]) == 1:
                return self._summary(made.inputs[1], False, depth)._replace(exact=False)
        return None
