"""Running a graph of symbolic sizes on padded arrays.

Each axis has its *capacity*, the most that its size can be. An array's elements are at the start of each
axis, and the rest may be anything, NaN included. A rule keeps that rest out of its operator's elements.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch._jax import core, jaxprs, sizes
from tracedispatch._jax.core import Aval
from tracedispatch._jax.selections import Count
from tracedispatch._jax.source import current_names
from tracedispatch._jax.symbols import Inconclusive
from tracedispatch.dispatch.defined import decomposition
from tracedispatch.dispatch.operator import is_composite
from tracedispatch.dispatch.traits import traits_of
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.interpreter import run_node
from tracedispatch.graph.nodes import Atom, Node, named
from tracedispatch.padding.intervals import Interval, bounds

INDEX = np.int32
Rule = Callable[..., Any]
"""From the padder, a node and its padded operands to its results, or to NotImplemented.

The results may be longer or shorter than their capacities, so long as they hold all their elements.
"""

rules: dict[str, Rule] = {}


class NotPadded(Exception):
    """Why a graph must be compiled for its exact sizes."""


def rule(*kinds: str) -> Callable[[Rule], Rule]:
    def register(fn: Rule) -> Rule:
        rules.update(dict.fromkeys(kinds, fn))
        return fn

    return register


def filler(dtype: Any) -> Any:
    """What new padding holds. No rule counts on it."""
    return 0


def padded_axes(atom: Atom, among: Iterable[int] | None = None) -> list[int]:
    shape = atom.aval.shape
    return [
        axis for axis in (range(len(shape)) if among is None else among) if sizes.is_symbolic(shape[axis])
    ]


def full(x: Array, value: Any, shape: Sequence[int] | None = None) -> Array:
    """An array of `value`, with the type of `x`."""
    if not isinstance(value, jax.Array):
        value = core.constant(value, core.typeof(x).update(shape=()))
    return lax.broadcast(value, x.shape if shape is None else shape)


def chosen(condition: Array, x: Array, other: Any) -> Array:
    """`x` where `condition` holds, which has as many axes, and elsewhere `other`, an array or a scalar."""
    other = other if jnp.shape(other) == x.shape and x.ndim else full(x, other)
    return lax.select(jnp.broadcast_to(condition, x.shape), x, other)


def along(vector: Array, axis: int, rank: int) -> Array:
    return lax.expand_dims(vector, [each for each in range(rank) if each != axis])


def taken(x: Array, axis: int, positions: Array) -> Array:
    """A position outside the array gives any element."""
    return jnp.take(fitted_along(x, axis, max(x.shape[axis], 1)), positions, axis, mode="clip")


def fitted(x: Array, shape: Sequence[int]) -> Array:
    """`x`, cut or padded at the end of each axis."""
    if x.shape == tuple(shape):
        return x
    if core.is_key_type(core.typeof(x)):
        data = jax.random.key_data(x)
        return jax.random.wrap_key_data(
            fitted(data, (*shape, *data.shape[x.ndim :])), impl=jax.random.key_impl(x)
        )
    if x.shape != (kept := tuple(map(min, x.shape, shape))):
        x = lax.slice(x, (0,) * x.ndim, kept)
    widths = [(0, new - old, 0) for new, old in zip(shape, kept)]
    return x if kept == tuple(shape) else lax.pad(x, full(x, filler(x.dtype), ()), widths)


def fitted_along(x: Array, axis: int, length: int) -> Array:
    return fitted(x, (*x.shape[:axis], length, *x.shape[axis + 1 :]))


class Padder:
    def __init__(self, ranges: Mapping[str, Interval], values: Mapping[str, Array]) -> None:
        self._ranges, self._values = ranges, dict(values)

    def capacity(self, size: Any) -> int:
        return max(self._bounds(size).most, 0)

    def values_of(self, size: Any) -> range:
        found = self._bounds(size)
        return range(found.least, found.most + 1)

    def _bounds(self, size: Any) -> Interval:
        found = bounds(size, self._ranges)
        if sizes.is_symbolic(size) and max(found.most, -found.least) > np.iinfo(INDEX).max:
            raise NotPadded(f"the size {size} may be too large for 32 bits")
        return found

    def capacities(self, value: Any) -> Any:
        """A shape, a type or a param, with its capacity for each symbolic size."""
        return sizes.mapped(value, self.capacity)

    def size(self, size: Any) -> Any:
        """The true size: a traced scalar, or the number that it was."""
        self._bounds(size)
        return sizes.fold(size, self._values, jnp.minimum, jnp.maximum)

    def inside(self, shape: Sequence[Any], axes: Iterable[int]) -> Array:
        """Where an array of this shape has its elements along these axes, which are not none."""
        tests = (
            along(lax.iota(INDEX, self.capacity(shape[axis])) < self.size(shape[axis]), axis, len(shape))
            for axis in axes
        )
        return functools.reduce(jnp.logical_and, tests)

    def masked(self, x: Array, atom: Atom, value: Any, axes: Iterable[int] | None = None) -> Array:
        """`x`, which stands for `atom`, with `value` for its padding along these axes, or along all."""
        padded = padded_axes(atom, axes)
        return chosen(self.inside(atom.aval.shape, padded), x, value) if padded else x

    def window(self, x: Array, axis: int, start: Any, length: Any, stride: int = 1) -> Array:
        """So many elements, from a `start` that is a size or a traced index."""
        span = max((self.capacity(length) - 1) * stride + 1, 0)
        if isinstance(start := self.size(start), jax.Array):
            x = fitted_along(x, axis, max(x.shape[axis] + span - 1, span))
            x, start = lax.dynamic_slice_in_dim(x, start, span, axis, allow_negative_indices=False), 0
        if (start, span, stride) == (0, x.shape[axis], 1):
            return x
        x = fitted_along(x, axis, max(x.shape[axis], start + span))
        return lax.slice_in_dim(x, start, start + span, stride, axis)

    def spread(self, x: Array, axis: int, size: Any, start: Any, step: int, length: int, other: Any) -> Array:
        """An axis of `length`, with the `size` elements of `x` at every `step` from `start`, amid `other`."""
        offsets = lax.iota(INDEX, length) - self.size(start)
        sources = offsets if step == 1 else offsets // step
        is_ours = (offsets >= 0) & (sources < self.size(size))
        is_ours = is_ours if step == 1 else is_ours & (offsets % step == 0)
        return chosen(along(is_ours, axis, x.ndim), taken(x, axis, sources), other)

    def bind(self, node: Node, *args: Any, params: dict[str, Any] | None = None) -> list[Array]:
        """The node's own operator, on other arrays."""
        params = node.params if params is None else params
        resized = lambda each: self.capacity(each) if sizes.is_symbolic(each) else each
        params = {name: sizes.mapped(value, resized) for name, value in params.items()}
        return jaxprs.bind_equation(node.op.primitive, args, params)

    def run(self, graph: Graph, args: Sequence[Any], counts: Sequence[Count] = ()) -> list[Any]:
        """The graph's last outputs are the values of `counts`."""
        names = current_names()
        symbols = {atom: count.symbol for atom, count in zip(graph.outputs[::-1], counts[::-1])}

        def step(node: Node, operands: list[Any]) -> Sequence[Any]:
            types = [atom.aval for atom in (*node.inputs, *node.outputs)]
            if sizes.has_symbols((*types, *node.params.values())):
                with node.origin.located(names), node.origin.configured():
                    results = self._padded(node, [*map(core.as_array, operands)])
            else:
                results = run_node(node, operands, names)
            self._values.update(
                (symbols[var], x + 1) for var, x in zip(node.outputs, results) if var in symbols
            )
            return results

        return [*map(core.as_array, graph._schedule.run(zip(graph.inputs, args), step))]

    def _padded(self, node: Node, args: list[Any]) -> list[Any]:
        if not all(core.is_array_type(atom.aval) for atom in (*node.inputs, *node.outputs)):
            raise NotPadded(f"{named(node)} has no padding rule")
        wanted = [self.capacities(var.aval) for var in node.outputs]
        if wanted and not node.effectful and not any(math.prod(aval.shape) for aval in wanted):
            return [*map(core.zeros, wanted)]
        for each in (rules.get(node.kind), _by_traits, _by_parts):
            if each is not None and (results := each(self, node, *args)) is not NotImplemented:
                results = results if isinstance(results, (list, tuple)) else [results]
                pairs = zip(results, wanted, strict=True)
                return [core.match_weak_type(fitted(x, aval.shape), aval) for x, aval in pairs]
        raise NotPadded(f"{named(node)} has no padding rule{' for this call' * (node.kind in rules)}")


def _by_traits(padder: Padder, node: Node, *args: Any) -> Any:
    traits = traits_of(node.op.name)
    if traits.row_axes is not None and traits.row_axes < 2:
        batch = node.outputs[0].aval.ndim - traits.row_axes
        if all(axis < batch for atom in node.inputs for axis in padded_axes(atom)):
            return padder.bind(node, *args)
    return padder.bind(node, *args) if traits.pointwise else NotImplemented


def _by_parts(padder: Padder, node: Node, *args: Any) -> Any:
    """Only for our own operators. Another's decomposition may test its sizes, and would now do so unseen."""
    if not is_composite(node.op) or (parts := decomposition(node.op, node.params)) is None:
        return NotImplemented
    try:
        staged = jaxprs.stage(lambda *xs: jax.tree.leaves(parts(*xs)), [atom.aval for atom in node.inputs])
    except Inconclusive:
        return NotImplemented
    return padder.run(from_jaxpr(staged), args)


def ranges_with(counts: Sequence[Count], ranges: Mapping[str, Interval]) -> dict[str, Interval]:
    found = dict(ranges)
    for count in counts:
        found[count.symbol] = Interval(1, max(bounds(count.most, found).most, 0) + 1)
    return found


def pad_graph(graph: Graph, ranges: Mapping[str, Interval], counts: Sequence[Count]) -> Graph:
    """The graph on padded arrays. Its last input has the values of the symbols that have `ranges`."""
    every = ranges_with(counts, ranges)

    def run(*args: Any) -> list[Any]:
        values = {name: lax.index_in_dim(args[-1], at, keepdims=False) for at, name in enumerate(ranges)}
        return Padder(every, values).run(graph, args[:-1], counts)

    avals: list[Aval] = [Padder(every, {}).capacities(var.aval) for var in graph.inputs]
    padded = from_jaxpr(jaxprs.stage(run, [*avals, core.ShapedArray((len(ranges),), INDEX)]))
    for var, name in zip(padded.inputs, (*(var.name for var in graph.inputs), "sizes")):
        var.name = name
    return Graph(padded.inputs, padded.nodes, padded.outputs, graph.name)
