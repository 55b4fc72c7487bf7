"""Running a graph of symbolic sizes on padded arrays.

Each axis has its *capacity*, the most that its size can be. An array's elements are at the start of each
axis, and the rest may be anything, NaN included. Most operators are padded by their axis rule. Those
that move elements or take indices have a padding rule of their own, which keeps the padding out.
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
from tracedispatch.dispatch.axes import Flow
from tracedispatch.dispatch.operator import is_composite
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.interpreter import run_node
from tracedispatch.graph.nodes import Atom, Node, named
from tracedispatch.graph.rules import factors_of, has_axis_rule, stage_decomposition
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
    """What new padding holds. No rule may rely on it, and tests put NaN here to check that."""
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


def where(condition: Array, x: Array, other: Any) -> Array:
    """As `jnp.where`, but the result keeps the type of `x`. `condition` has as many axes as `x`."""
    other = other if jnp.shape(other) == x.shape and x.ndim else full(x, other)
    return lax.select(jnp.broadcast_to(condition, x.shape), x, other)


def along(vector: Array, axis: int, rank: int) -> Array:
    return lax.expand_dims(vector, [each for each in range(rank) if each != axis])


def take(x: Array, axis: int, positions: Array) -> Array:
    """The elements at `positions` along an axis. A position outside the array gives an arbitrary one."""
    return jnp.take(resize_axis(x, axis, max(x.shape[axis], 1)), positions, axis, mode="clip")


def resize(x: Array, shape: Sequence[int]) -> Array:
    """`x`, cut or padded at the end of each axis."""
    if x.shape == tuple(shape):
        return x
    if core.is_key_type(core.typeof(x)):
        data = jax.random.key_data(x)
        return jax.random.wrap_key_data(
            resize(data, (*shape, *data.shape[x.ndim :])), impl=jax.random.key_impl(x)
        )
    if x.shape != (kept := tuple(map(min, x.shape, shape))):
        x = lax.slice(x, (0,) * x.ndim, kept)
    widths = [(0, new - old, 0) for new, old in zip(shape, kept)]
    return x if kept == tuple(shape) else lax.pad(x, full(x, filler(x.dtype), ()), widths)


def resize_axis(x: Array, axis: int, length: int) -> Array:
    return resize(x, (*x.shape[:axis], length, *x.shape[axis + 1 :]))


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
        """A mask that is false on the padding of an array of this shape, along one or more of its axes."""
        tests = (
            along(lax.iota(INDEX, self.capacity(shape[axis])) < self.size(shape[axis]), axis, len(shape))
            for axis in axes
        )
        return functools.reduce(jnp.logical_and, tests)

    def masked(self, x: Array, atom: Atom, value: Any, axes: Iterable[int] | None = None) -> Array:
        """`x`, which stands for `atom`, with `value` for its padding along these axes, or along all."""
        padded = padded_axes(atom, axes)
        return where(self.inside(atom.aval.shape, padded), x, value) if padded else x

    def window(self, x: Array, axis: int, start: Any, length: Any, stride: int = 1) -> Array:
        """A slice of `length` elements along an axis, from a `start` that is a size or a traced index."""
        span = max((self.capacity(length) - 1) * stride + 1, 0)
        if isinstance(start := self.size(start), jax.Array):
            x = resize_axis(x, axis, max(x.shape[axis] + span - 1, span))
            x, start = lax.dynamic_slice_in_dim(x, start, span, axis, allow_negative_indices=False), 0
        if (start, span, stride) == (0, x.shape[axis], 1):
            return x
        x = resize_axis(x, axis, max(x.shape[axis], start + span))
        return lax.slice_in_dim(x, start, start + span, stride, axis)

    def spread(self, x: Array, axis: int, size: Any, start: Any, step: int, length: int, other: Any) -> Array:
        """An axis of `length` that holds `other`, but for `size` elements of `x` at `start::step`."""
        offsets = lax.iota(INDEX, length) - self.size(start)
        sources = offsets if step == 1 else offsets // step
        is_ours = (offsets >= 0) & (sources < self.size(size))
        is_ours = is_ours if step == 1 else is_ours & (offsets % step == 0)
        return where(along(is_ours, axis, x.ndim), take(x, axis, sources), other)

    def bind(self, node: Node, *args: Any, params: dict[str, Any] | None = None) -> list[Array]:
        """Call the node's operator on padded arrays, with capacities for any sizes in its params."""
        params = node.params if params is None else params
        at_capacity = lambda each: self.capacity(each) if sizes.is_symbolic(each) else each
        params = {name: sizes.mapped(value, at_capacity) for name, value in params.items()}
        return jaxprs.bind_equation(node.op.primitive, args, params)

    def run(self, graph: Graph, args: Sequence[Any], counts: Sequence[Count] = ()) -> list[Any]:
        """Run a graph on padded arrays. Its last outputs are `counts`, the sizes that depend on values."""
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
        for each in (rules.get(node.kind, by_axis_rule), _by_decomposition):
            if (results := each(self, node, *args)) is not NotImplemented:
                results = results if isinstance(results, (list, tuple)) else [results]
                pairs = zip(results, wanted, strict=True)
                return [core.match_weak_type(resize(x, aval.shape), aval) for x, aval in pairs]
        has_rule = node.kind in rules or has_axis_rule(node)
        raise NotPadded(f"{named(node)} has no padding rule{' for this call' * has_rule}")


def identity_of(node: Node) -> Any:
    """The value of its first operand that adds nothing to a node's result, by its axis rule."""
    f = factors_of(node)
    assert f is not None and f.identity is not None
    return f.identity(node.inputs[0].aval.dtype)


def by_axis_rule(padder: Padder, node: Node, *args: Array) -> Any:
    """Padding may stay along a parallel axis. Along a reduced one it must hold the operator's identity.

    A param that holds a size is refused, since the operator might compute with it.
    """
    if (f := factors_of(node)) is None or sizes.has_symbols([*node.params.values()]):
        return NotImplemented
    allowed = (Flow.PARALLEL, Flow.REDUCED) if f.identity else (Flow.PARALLEL,)
    atoms = (*node.inputs, *node.outputs)
    if any(f.flow_of(at, axis) not in allowed for at in f.every for axis in padded_axes(atoms[at])):
        return NotImplemented
    operands = []
    for at, (x, atom) in enumerate(zip(args, node.inputs)):
        if f.filler is not None and not core.is_key_type(atom.aval):
            x = padder.masked(x, atom, f.filler)
        reduced = [axis for axis in padded_axes(atom) if f.flow_of(at, axis) is Flow.REDUCED]
        operands.append(padder.masked(x, atom, f.identity(x.dtype), reduced) if f.identity and reduced else x)
    return padder.bind(node, *operands)


def _by_decomposition(padder: Padder, node: Node, *args: Any) -> Any:
    """Only for composites. A user's decomposition may branch on a size, and nothing would guard that now."""
    if not is_composite(node.op):
        return NotImplemented
    try:
        parts = stage_decomposition(node)
    except Inconclusive:
        return NotImplemented
    return padder.run(parts, args)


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
