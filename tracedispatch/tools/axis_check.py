"""Checking an axis rule on one call, by running the operator on parts of its operands and on padded ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from tracedispatch._jax import jaxprs
from tracedispatch._jax import params as read
from tracedispatch.dispatch.axes import Factors, Flow
from tracedispatch.dispatch.operator import DefinedOperator
from tracedispatch.graph.nodes import Node
from tracedispatch.graph.rules import factors_of


class Trial(NamedTuple):
    """Results that are equal if the rule is right."""

    what: str
    got: list[Array]
    expected: list[Array]


def trials(node: Node, arrays: Sequence[Array]) -> Iterator[Trial]:
    """A trial of each claim that a node's axis rule makes, on these operands."""
    if (f := factors_of(node)) is None:
        return
    expected = jaxprs.bind_equation(node.op.primitive, arrays, node.params)
    for factor, size in enumerate(f.sizes):
        axes = [f.axis_of(at, factor) for at in f.every]
        tied = [(at, axis) for at, axis in enumerate(axes) if axis is not None]
        if size > 1 and all(f.factor_of(*each) == factor for each in tied):
            where = "axis {1} of array {0}".format(*tied[0])
            for what, got in _Along(node, f, axes, size).results(f.flows[factor], arrays):
                yield Trial(f"{what} along {where}, it", got, expected)


class _Along(NamedTuple):
    node: Node
    f: Factors
    axes: Sequence[int | None]
    """The axis of each array that has the factor."""
    size: int

    def results(self, flow: Flow, arrays: Sequence[Array]) -> Iterator[tuple[str, list[Array]]]:
        f, middle = self.f, self.size // 2
        halves = lambda: zip(self._on_part(arrays, 0, middle), self._on_part(arrays, middle, self.size))
        if flow is Flow.PARALLEL:
            yield "in two parts", [jnp.concatenate(x, self.axes[at]) for at, x in zip(f.results, halves())]
        if flow is Flow.REDUCED and f.reduction:
            yield "in two parts", [f.reduction.combine(*pair) for pair in halves()]
        if flow is Flow.REDUCED and f.identity:
            padded = [
                x if axis is None else jnp.concatenate([x, jnp.full_like(x, f.identity(x.dtype))], axis)
                for x, axis in zip(arrays, self.axes)
            ]
            yield "padded with its identity", self._call(padded, 2 * self.size)

    def _on_part(self, arrays: Sequence[Array], start: int, stop: int) -> list[Any]:
        pairs = zip(arrays, self.axes)
        parts = [x if axis is None else lax.slice_in_dim(x, start, stop, axis=axis) for x, axis in pairs]
        return self._call(parts, stop - start)

    def _call(self, arrays: Sequence[Array], size: int) -> list[Any]:
        params, shapes = self.node.params, self.f.shapes
        if not isinstance(self.node.op, DefinedOperator):
            result = tuple(size if axis == self.axes[-1] else old for axis, old in enumerate(shapes[-1]))
            params = read.resized(params, shapes[0], jnp.shape(arrays[0]), result)
        return jaxprs.bind_equation(self.node.op.primitive, arrays, params)
