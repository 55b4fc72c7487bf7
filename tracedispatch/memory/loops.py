"""A loop that runs some nodes on one chunk of their values at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax import params as read
from tracedispatch._jax.mesh_types import constrained_here, without_idle_shardings
from tracedispatch._jax.shardy import Split
from tracedispatch._jax.source import current_names
from tracedispatch.dispatch.axes import SUM, Reduction
from tracedispatch.dispatch.operator import DefinedOperator
from tracedispatch.dispatch.shards import call_on_shards
from tracedispatch.graph.builder import Builder
from tracedispatch.graph.nodes import Atom, Const, Node, Var
from tracedispatch.graph.rewiring import Edit
from tracedispatch.graph.rules import factors_of
from tracedispatch.memory.cuts import Cut, Cuts, index_position


class Step(NamedTuple):
    """A node as a loop runs it."""

    node: Node
    cut: Cut | None
    """How its results are cut. With None, each chunk gives partial results of the full size."""
    operands: Cuts

    @property
    def reduction(self) -> Reduction:
        """How partial results are joined. A gather's are added: a chunk gives 0 for indices outside it."""
        f = factors_of(self.node)
        return (f and f.reduction) or SUM

    @property
    def span(self) -> Cut:
        return self.cut or next(filter(None, self.operands))


class Loop(NamedTuple):
    steps: Sequence[Step]
    results: Sequence[tuple[Var, Step]]

    @property
    def operands(self) -> list[tuple[Atom, Cut | None]]:
        made = {(var, step.cut) for step in self.steps if step.cut for var in step.node.outputs}
        used = (pair for step in self.steps for pair in zip(step.node.inputs, step.operands))
        return [pair for pair in dict.fromkeys(used) if pair not in made]

    def in_chunks_of(self, size: int) -> Edit:
        """The edit that puts the loop in the place of its nodes. A chunk has at most `size` indices."""
        return self._replaced_by(lambda whole: self._run(whole, size))

    def on_shards(self, mesh: AbstractMesh, names: tuple[str, ...], mapped: Collection[str]) -> Edit | None:
        """The edit that gives each device along the axes `names` one chunk, in a `shard_map` over `mapped`.

        None unless the devices divide the loop's range, and all of its values cover that range.
        """
        count = math.prod(mesh.shape[name] for name in names)
        spans = {(cut.start, cut.stop) for step in self.steps for cut in (step.cut, *step.operands) if cut}
        (start, stop), *others = spans
        if others or start or stop % count:
            return None
        operands = [(x, cut) for x, cut in self.operands if x.aval.shape or not isinstance(x, Const)]
        results = [(var, step.cut) for var, step in self.results]

        def split(atom: Atom, cut: Cut | None) -> Split:
            rank = len(_unmerged(atom.aval.shape, cut)) if cut else atom.aval.ndim
            return tuple(names if cut and axis == cut.axis + (cut.outer > 1) else () for axis in range(rank))

        def shard(first: Array, *arrays: Array) -> list[Array]:
            chunk = _Chunk(first[0], stop // count, 0)
            merged = lambda x, atom, cut: x.reshape(cut.shape(atom.aval.shape, chunk.size)) if cut else x
            found = self._steps_on(chunk, {pair: merged(x, *pair) for x, pair in zip(arrays, operands)})
            parts = (
                found[step][step.node.outputs.index(var)].astype(var.aval.dtype) for var, step in self.results
            )
            return [x.reshape(_unmerged(x.shape, cut)) if cut else x for x, (_, cut) in zip(parts, results)]

        def run(whole: dict[Atom, Any]) -> list[Array]:
            arrays = [
                whole[x].reshape(_unmerged(x.aval.shape, cut)) if cut else whole[x] for x, cut in operands
            ]
            firsts = lax.iota(jnp.int32, count) * jnp.int32(stop // count)
            before, after = ([split(*pair) for pair in each] for each in (operands, results))
            found = call_on_shards(shard, mesh, [(names,), *before], after, [firsts, *arrays], mapped)
            return [
                core.match_weak_type(x.reshape(var.aval.shape), var.aval)
                for x, (var, _) in zip(found, results)
            ]

        return self._replaced_by(run)

    def _replaced_by(self, run: Callable[[dict[Atom, Any]], list[Array]]) -> Edit:
        inputs = list(dict.fromkeys(x for x, _ in self.operands if x.aval.shape or not isinstance(x, Const)))
        origin = self.steps[0].node.origin.with_names(())
        with origin.configured():
            staged = jaxprs.stage(lambda *xs: run(dict(zip(inputs, xs))), [x.aval for x in inputs])
        return dict(zip((var for var, _ in self.results), Builder().splice(staged, inputs, origin)))

    def _run(self, whole: dict[Atom, Any], most: int) -> list[Array]:
        # Each stretch starts where the last has ended, which makes XLA run them in turn.
        cuts = [cut for step in self.steps for cut in (step.cut, *step.operands) if cut]
        ends = sorted({end for cut in cuts for end in (cut.start, cut.stop)})
        state = jnp.int32(ends[0]), [core.match_varying(_empty(*each), each[0].aval) for each in self.results]
        # XLA works out where a plain counter ends, and then runs what follows beside the loop. On CPU
        # devices, the collectives of both could use up the threads and hang. A minimum hides the count.
        is_split = any(var.aval.sharding.mesh.auto_axes for step in self.steps for var in step.node.outputs)
        for first, last in itertools.pairwise(ends):
            for count, size in _pieces(last - first, most):

                def iteration(state: Any, _: None, size: int = size, first: int = first) -> Any:
                    totals = self._chunk(_Chunk(state[0], size, first), whole, state[1])
                    start = state[0] + jnp.int32(size)
                    return (lax.min(start, jnp.int32(ends[-1])) if is_split else start, totals), None

                state = (lax.scan(iteration, state, length=count) if count > 1 else iteration(state, None))[0]
        shaped = zip(state[1], (var.aval for var, _ in self.results))
        return [core.match_weak_type(x.reshape(aval.shape).astype(aval.dtype), aval) for x, aval in shaped]

    def _chunk(self, chunk: _Chunk, whole: dict[Atom, Any], totals: Sequence[Array]) -> list[Array]:
        values: dict[tuple[Atom, Cut | None], Any] = {}
        for atom, cut in self.operands:
            if atom in whole and (cut is None or chunk.is_in(cut)):
                values[atom, cut] = whole[atom] if cut is None else chunk.taken(whole[atom], cut)
        found = self._steps_on(chunk, values)
        return [
            chunk.added(total, found[step][step.node.outputs.index(var)], step) if step in found else total
            for total, (var, step) in zip(totals, self.results)
        ]

    def _steps_on(
        self, chunk: _Chunk, values: dict[tuple[Atom, Cut | None], Any]
    ) -> dict[Step, Sequence[Array]]:
        """Each step's results for one chunk. `values` has the chunks of all operands but constant scalars."""
        values |= {(x, None): x.value for x, _ in self.operands if isinstance(x, Const) and not x.aval.shape}
        names, mesh, found = current_names(), jax.sharding.get_abstract_mesh(), {}
        for step in self.steps:
            if chunk.is_in(step.span):
                args = [values.get(pair) for pair in zip(step.node.inputs, step.operands)]
                origin = step.node.origin
                with origin.located(names), origin.configured(), jax.sharding.use_abstract_mesh(mesh):
                    found[step] = chunk.run(step, args)
                if step.cut:
                    values.update(zip(((var, step.cut) for var in step.node.outputs), found[step]))
        return found


def _pieces(length: int, most: int) -> Iterator[tuple[int, int]]:
    """The counts and sizes of chunks. A size that divides the length spares compiling a last, shorter one."""
    even = -(-length // -(-length // most))
    size = next((size for size in range(min(most, length), even * 3 // 4, -1) if length % size == 0), even)
    yield length // size, size
    if length % size:
        yield 1, length % size


def _widened(dtype: Any) -> Any:
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def _unmerged(shape: Sequence[int], cut: Cut) -> tuple[int, ...]:
    """`shape` with the cut's outer factor, if it has one, as an axis of its own."""
    factors = (cut.outer,) * (cut.outer > 1)
    return (*shape[: cut.axis], *factors, shape[cut.axis] // cut.outer, *shape[cut.axis + 1 :])


def _empty(var: Var, step: Step) -> Array:
    shape, dtype = var.aval.shape, var.aval.dtype
    if step.cut:
        return jnp.zeros(_unmerged(shape, step.cut), dtype)
    dtype = _widened(dtype) if step.reduction is SUM else dtype
    return jnp.full(shape, step.reduction.identity(dtype), dtype)


class _Chunk(NamedTuple):
    start: Array
    size: int
    stretch: int
    """The first index of its stretch: a range of the loop that each value covers entirely or not at all."""

    def is_in(self, cut: Cut) -> bool:
        return cut.start <= self.stretch < cut.stop

    def _place(self, cut: Cut) -> tuple[Array, int]:
        return (self.start - cut.start) * cut.inner, cut.axis + (cut.outer > 1)

    def taken(self, array: Array, cut: Cut) -> Array:
        (start, axis), apart = self._place(cut), lax.reshape(array, _unmerged(array.shape, cut))
        part = lax.dynamic_slice_in_dim(
            apart, start, self.size * cut.inner, axis, allow_negative_indices=False
        )
        return part.reshape(cut.shape(array.shape, self.size))

    def added(self, total: Array, part: Array, step: Step) -> Array:
        if step.cut is None:
            return step.reduction.combine(total, part.astype(total.dtype))
        part = part.reshape(_unmerged(part.shape, step.cut))
        return lax.dynamic_update_slice_in_dim(
            total, part, *self._place(step.cut), allow_negative_indices=False
        )

    def run(self, step: Step, args: list[Any]) -> Sequence[Array]:
        node, cut = step.node, step.span
        params = without_idle_shardings(node.op.primitive, node.params)
        aval, kind = node.outputs[0].aval, node.kind
        if step.cut is None:
            return self._partial(node, cut, args)
        shape = cut.shape(aval.shape, self.size)
        if kind == "iota" and read.iota_axis(params) == cut.axis:
            numbers = self.taken(lax.iota(aval.dtype, aval.shape[cut.axis]), cut._replace(axis=0))
            return [lax.broadcast_in_dim(numbers, shape, [cut.axis])]
        if kind == "sharding_constraint":
            return [constrained_here(args[0], params)]
        if kind == "slice":
            spans = read.spans(params)
            spans[cut.axis] = slice(0, shape[cut.axis], 1)
            return [lax.slice(args[0], *zip(*((span.start, span.stop, span.step) for span in spans)))]
        if kind == "pad":
            widths = [(0, 0, 0) if axis == cut.axis else x for axis, x in enumerate(read.pad_widths(params))]
            return [lax.broadcast(args[1], shape) if args[0] is None else lax.pad(args[0], args[1], widths)]
        if kind == "scatter-add" and index_position(node, cut.axis) is not None:
            indices, is_here = self._local(node, cut, args[1])
            args, params = [args[0], indices, jnp.where(is_here, args[2], 0)], read.with_any_indices(params)
        elif not isinstance(node.op, DefinedOperator):
            old, new = (node.inputs[0].aval.shape, jnp.shape(args[0])) if args else ((), ())
            params = read.resized(params, old, new, shape)
        return jaxprs.bind_equation(node.op.primitive, args, params)

    def _partial(self, node: Node, cut: Cut, args: list[Any]) -> list[Array]:
        """Sums in 16 bits are taken in float32 until the last chunk."""
        params = without_idle_shardings(node.op.primitive, node.params)
        wide = _widened(dtype := node.outputs[0].aval.dtype)
        if node.kind == "gather":
            indices, is_here = self._local(node, cut, args[1])
            (found,) = jaxprs.bind_equation(
                node.op.primitive, [args[0], indices], read.with_any_indices(params)
            )
            return [jnp.where(is_here, found, 0)]
        if node.kind == "reduce_sum":
            args = [args[0].astype(wide)]
        elif wide != dtype and not isinstance(node.op, DefinedOperator):
            params = read.accumulating_in(params, jnp.dtype(wide))
        return jaxprs.bind_equation(node.op.primitive, args, params)

    def _local(self, node: Node, cut: Cut, indices: Array) -> tuple[Array, Array]:
        """The indices as they count within this chunk, and which of them belong to it.

        An index that is out of bounds belongs to the nearest chunk, and is out of bounds there too.
        """
        position = index_position(node, cut.axis)
        indices = indices.astype(jnp.promote_types(indices.dtype, jnp.int32))
        given, length = indices[..., position], cut.stop - cut.start
        valid = jnp.clip(given, 0, cut.outer * length * cut.inner - 1)
        outer, row, inner = valid // (length * cut.inner), valid // cut.inner % length, valid % cut.inner
        row -= self.start - cut.start
        is_here = (row >= 0) & (row < self.size)
        local = (outer * self.size + row) * cut.inner + inner + jnp.sign(given - valid)
        return indices.at[..., position].set(jnp.where(is_here, local, 0).astype(indices.dtype)), is_here
