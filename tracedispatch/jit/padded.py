"""Calls under `pad=`: arguments are padded to a bucket, one program runs, and its results are cut.

On one CPU, the padding and the cutting are done in NumPy, since XLA would compile them for each size. Any
other array stays on its devices, at the price of one small compilation for each size.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, Sharding

from tracedispatch._jax import core, sizes
from tracedispatch._jax.mesh_types import says_more_than_shape
from tracedispatch._jax.partitioning import spec_of
from tracedispatch._util.lru import LRU
from tracedispatch.autodiff.rederivation import rederive
from tracedispatch.capture.options import UNSET, Options
from tracedispatch.capture.plan import Plan, Seen
from tracedispatch.capture.state.call import Call
from tracedispatch.dispatch.guards import current_ambient
from tracedispatch.dispatch.shards import partition_spec
from tracedispatch.dispatch.state import Ambient
from tracedispatch.graph.bodies import everywhere
from tracedispatch.graph.graph import Graph
from tracedispatch.jit.buckets import VaryingAxes
from tracedispatch.jit.dynamic import SymbolicGraph, SymbolicGraphs
from tracedispatch.jit.shape_specs import NotSymbolic, shape_specs
from tracedispatch.padding import padder
from tracedispatch.padding.intervals import Interval, bounds
from tracedispatch.rewrite.cleanup import remove_dead_code
from tracedispatch.rewrite.recognition import Composites, recognise
from tracedispatch.rewrite.slices import slices_for_gathers

_MAX_SIZES = 4096


def _resized(x: Any, shape: Sequence[int]) -> Any:
    """`x`, padded or cut at the end of each axis."""
    if x.shape == shape:
        return x
    if core.is_key_type(core.typeof(x)):
        data = jax.random.key_data(x)
        return jax.random.wrap_key_data(
            _resized(data, (*shape, *data.shape[x.ndim :])), impl=jax.random.key_impl(x)
        )
    if isinstance(x, jax.Array) and not _is_on_one_cpu(x.sharding):
        return _resizer(tuple(shape), _fitted(x.sharding, shape) if x.committed else None)(x)
    data = np.asarray(x)[(*map(slice, shape),)]
    if data.shape != shape:
        data, elements = np.full(shape, padder.filler(data.dtype), data.dtype), data
        data[(*map(slice, elements.shape),)] = elements
    return core.put_like(data, x) if isinstance(x, jax.Array) else data


def _is_on_one_cpu(sharding: Sharding) -> bool:
    return sharding.num_devices == 1 and next(iter(sharding.device_set)).platform == "cpu"


def _fitted(sharding: Sharding, shape: Sequence[int]) -> Sharding | None:
    """`sharding`, without the splits that do not divide this shape. None leaves the choice to XLA."""
    if not isinstance(sharding, NamedSharding):
        return sharding if sharding.num_devices == 1 else None
    divides = lambda size, names: size % math.prod(sharding.mesh.shape[name] for name in names) == 0
    split = [names or () for names in spec_of(sharding, len(shape)) or ()]
    if all(map(divides, shape, split)):
        return sharding
    return sharding.update(spec=partition_spec([names * divides(n, names) for n, names in zip(shape, split)]))


@functools.lru_cache(_MAX_SIZES)
def _resizer(shape: tuple[int, ...], sharding: Sharding | None) -> Callable[[Any], Any]:
    def resize(x: Any) -> Any:
        widths = [(0, new - old, 0) for new, old in zip(shape, x.shape)]
        return core.match_weak_type(lax.pad(x, np.array(padder.filler(x.dtype), x.dtype), widths), x.aval)

    return jax.jit(resize, out_shardings=sharding)


class Bucket:
    """A symbolic graph, and the range of each symbol that one program is to serve."""

    def __init__(self, symbolic: SymbolicGraph, ranges: dict[str, Interval], options: Options) -> None:
        self.symbolic, self.ranges, self._options = symbolic, ranges, options
        self.key: Hashable = symbolic, *ranges.values()
        self.may_fail = any(guard.variables - ranges.keys() for guard in symbolic.guards)
        """Whether a guard is on a number of selected elements, and so is checked only after the run."""

    def graph(self, ambient: Ambient | None) -> Graph:
        graph, counts = self.symbolic.graph, self.symbolic.counts
        if self.may_fail and any(node.effectful for node in graph.nodes):
            raise NotSymbolic("it has callbacks, and decides by the number of elements that it selects")
        if not self.ranges and not counts:
            return graph
        with core.set_current_trace(core.eval_trace):
            graph = remove_dead_code(graph)
            if self._options.optimize and ambient is None:  # masks would hide these composites
                graph = recognise(rederive(graph), Composites(lambda op, _: op.name in padder.rules))
            try:
                padded = padder.pad_graph(graph, self.ranges, counts)
            except padder.NotPadded as reason:
                raise NotSymbolic(str(reason)) from None
            return everywhere(padded, slices_for_gathers)

    def notes(self) -> list[str]:
        ranges = (f"{name} from {each.least} to {each.most}" for name, each in self.ranges.items())
        notes = [f"padded as {self.symbolic.signature}, for {' and '.join(ranges)}"] if self.ranges else []
        if self.symbolic.counts:
            notes.append("what it selects by value is padded to the most that it could select")
        decisions = dict.fromkeys(str(each) for each in self.symbolic.guards if each.relation == ">=")
        return self.symbolic.notes + notes + [f"it {each}" for each in decisions]


class PaddedCall:
    """Pads the arguments of calls of one size, runs their bucket's program, and cuts the results."""

    def __init__(self, plan: Plan, bucket: Bucket, solved: dict[str, int]) -> None:
        self._plan, self._symbolic, self._solved = plan, bucket.symbolic, solved
        graph, capacity = bucket.symbolic.graph, lambda size: bounds(size, bucket.ranges).most
        symbolic = lambda atoms: {at: x.aval.shape for at, x in enumerate(atoms) if sizes.has_symbols(x.aval)}
        self._inputs = {at: (*map(capacity, shape),) for at, shape in symbolic(graph.inputs).items()}
        self._outputs = symbolic(graph.outputs)
        self._sizes = np.array([solved[name] for name in bucket.ranges], padder.INDEX)
        open_ = (size for shape in self._outputs.values() for size in shape)
        self._needs_counts = bucket.may_fail or any(sizes.variables(size) - solved.keys() for size in open_)

    def run(self, call: Call) -> Any:
        assert self._plan.whole is not None
        self._plan.note_call(call)
        leaves = [*call.leaves, self._sizes] if self._solved or self._symbolic.counts else call.leaves
        for at, shape in self._inputs.items():
            leaves[at] = _resized(leaves[at], shape)
        return self._plan.whole.run(call, leaves, self._cut)

    def _cut(self, outputs: Sequence[Any]) -> Sequence[Any]:
        solved, counts, outputs = self._solved, self._symbolic.counts, list(outputs)
        if self._needs_counts:
            found = zip(counts, outputs[len(outputs) - len(counts) :])
            self._symbolic.check(solved := solved | {count.symbol: int(x) + 1 for count, x in found})
        for at, shape in self._outputs.items():
            outputs[at] = _resized(outputs[at], tuple(sizes.evaluate(size, solved) for size in shape))
        return outputs


class PaddedCalls:
    """One function's graphs for padding, and what has been worked out for each size."""

    def __init__(self, options: Options, limit: int, guard: Callable[[Call, Seen], bool]) -> None:
        self._options = options
        self.graphs = SymbolicGraphs(limit, guard, may_select=True)
        self._varying = VaryingAxes(limit)
        self._by_size: LRU[PaddedCall | str] = LRU(_MAX_SIZES)
        self._refused: LRU[str] = LRU(limit)

    def prepare(self, call: Call, key: Hashable, plan_of: Callable[[Bucket], Plan]) -> PaddedCall:
        """How to run the call padded. Calls with the same `key` share that."""
        if not core.is_evaluating() and current_ambient() is None:
            raise NotSymbolic("it was called under a mode or a transformation")
        if jax.debug_nans.value or jax.debug_infs.value:
            raise NotSymbolic("JAX would look for NaN and infinities in the padding too")
        if (found := self._by_size.get(key)) is None:
            try:
                found = self._prepare(call, plan_of)
            except NotSymbolic as reason:
                found = str(reason)
            self._by_size.put(key, found)
        if isinstance(found, str):
            raise NotSymbolic(found)
        return found

    def _prepare(self, call: Call, plan_of: Callable[[Bucket], Plan]) -> PaddedCall:
        options, pad = self._options, self._options.pad
        assert pad is not None
        if options.in_shardings is not UNSET or options.out_shardings is not UNSET:
            raise NotSymbolic("it is given in_shardings or out_shardings")
        if any(map(says_more_than_shape, call.avals())):
            raise NotSymbolic("its arrays are on explicit axes of a mesh")
        if options.rewrites:
            raise NotSymbolic("masks could hide what its rewrites match")
        first, *others = shape_specs(call, pad.axes, "pad") if pad.axes else self._varying.specs(call)
        find = lambda specs: self.graphs.find(call, specs, options.donated_leaves(call), None, options)
        try:
            symbolic = find(first)
        except NotSymbolic as reason:
            if not others:
                raise
            try:
                symbolic = find(others[0])
            except NotSymbolic:
                raise reason from None
        solved = dict(sorted(symbolic.solve(call.avals()).items()))
        bucket = Bucket(symbolic, {name: pad.bucket(name, size) for name, size in solved.items()}, options)
        if (refusal := self._refused.get(bucket.key)) is not None:
            raise NotSymbolic(refusal)
        try:
            return PaddedCall(plan_of(bucket), bucket, solved)
        except NotSymbolic as reason:
            self._refused.put(bucket.key, str(reason))
            raise
