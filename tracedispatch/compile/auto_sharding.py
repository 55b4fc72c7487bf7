"""`td.jit(shard=...)`: making a graph for one device into a program for many.

The search proposes shardings, and the compiler confirms that they fit. The chosen graph has a sharding for
each argument and result, and a constraint after each matmul, and is then compiled like any other on a mesh.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding

from tracedispatch._jax import core
from tracedispatch._jax.compiler import compiled_with_memory
from tracedispatch._jax.descriptions import digest_of
from tracedispatch._jax.distributed import agreed
from tracedispatch._jax.placement import find_mesh
from tracedispatch.compile.kernels import Placement
from tracedispatch.compile.options import CompileOptions, MemoryLimitError
from tracedispatch.compile.placing import Placer
from tracedispatch.dispatch.shards import partition_spec
from tracedispatch.dispatch.target import Target
from tracedispatch.display import units
from tracedispatch.graph.bodies import nodes_within
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom
from tracedispatch.graph.pins import pinned
from tracedispatch.rewrite.cleanup import remove_dead_code
from tracedispatch.sharding import program as modelled
from tracedispatch.sharding.search import Candidate, Search
from tracedispatch.sharding.slices import AbsentDevice, Slice, mesh_of, slice_of
from tracedispatch.sharding.strategies import mesh_shape

_COMPILED = 3
"""How many candidates are compiled as they are, before recomputation is added."""

Program = Any
"""A `compile.program.Program`. That module uses this one."""
Build = Callable[[Graph, Target, CompileOptions, Placement], Program]


class Choice(NamedTuple):
    program: Program
    mesh: Mesh
    candidate: Candidate
    search: Search
    placer: Placer
    peak: int | None = None
    """By the compiler. None if no limit is known, or the devices have no compiler."""

    @property
    def runner_up(self) -> Candidate | None:
        others = [each for each in self.search.finalists if each is not self.candidate]
        elsewhere = (each for each in others if mesh_shape(each.strategy) != dict(self.mesh.shape))
        return next(elsewhere, others[0] if others else None)


class Chooser:
    """Chooses the shardings of one graph, for arguments of which some may have theirs already."""

    def __init__(
        self,
        graph: Graph,
        options: CompileOptions,
        placement: Placement,
        given: Sequence[NamedSharding | None],
        build: Build,
        *,
        target: Slice | None = None,
        mesh: Mesh | None = None,
        flash: bool | None = None,
    ) -> None:
        """`target` describes the devices, if they cannot do so themselves. `mesh` fixes their arrangement."""
        self._graph, self._options, self._build = remove_dead_code(graph), options, build
        self._placement = placement
        self._inputs = [asked or own for asked, own in zip(placement.inputs or given, given)]
        self._outputs = placement.outputs or (None,) * len(graph.outputs)
        for var, own in zip(graph.inputs, self._inputs):
            if core.is_ref_type(var.aval) and own is None:
                raise ValueError(
                    f"td.jit({graph.name}) cannot shard the mutable array {var.name}, since that cannot be "
                    "moved from its device. Create it on a mesh, or pass an ordinary array."
                )
        self._mesh = mesh or self._given_mesh()
        self._devices = self._devices_for(self._mesh)
        first = self._devices[0]
        self._platform = {"gpu": "cuda"}.get(first.platform, first.platform)
        program = modelled.Program(
            self._graph, self._platform, self._inputs, self._outputs, placement.donated
        )
        target = target or slice_of(self._devices)
        self.capacity = options.memory_limit or _capacity(self._devices, target)
        flash = bool(options.optimize) if flash is None else flash
        shape = self._mesh and self._mesh.shape
        self.search = Search(self._graph, program, target, self.capacity, flash=flash, mesh=shape)

    def _given_mesh(self) -> Mesh | None:
        params = (value for node in nodes_within(self._graph.nodes) for value in node.params.values())
        constants = (const.value for const in self._graph.constants)
        return find_mesh((*self._inputs, *self._outputs, *params, *constants, jax.sharding.get_mesh()))

    def _devices_for(self, mesh: Mesh | None) -> list[Any]:
        asked = self._options.shard
        if mesh is None:
            return [*self._options.devices]
        if isinstance(asked, tuple) and set(asked) != set(mesh.devices.flat):
            raise ValueError(
                f"td.jit({self._graph.name}) is to shard over {units.counted(len(asked), 'device')}, but a "
                f"sharding that it is given names {mesh.size} other ones. Use the same devices for both."
            )
        return [*mesh.devices.flat]

    def choose(self, peak_for: Callable[[Program, Sequence[Any]], int] | None = None) -> Choice:
        """The quickest finalist that fits by `peak_for`, which by default asks the compiler."""
        finalists = self.search.finalists
        if math.isinf(self.capacity):
            return self.with_candidate(finalists[0])
        measure, made = peak_for or _compiled_peak, dict[str, Choice]()

        def decide() -> str:
            key, choice = self._first_that_fits(measure)
            made[key] = choice
            return key

        # Two processes' compilers need not report the same memory, so all take the first one's decision.
        summary = [self._graph.name, self.capacity, *(repr((x.strategy, x.cost.peak)) for x in finalists)]
        is_shared = len({each.process_index for each in self._devices}) > 1
        key = agreed(f"tracedispatch/shard/{digest_of(summary)}", decide) if is_shared else decide()
        number, is_limited = map(int, key.split())
        return made.get(key) or self.with_candidate(finalists[number], is_limited=bool(is_limited))

    def _first_that_fits(self, measure: Callable[[Program, Sequence[Any]], int]) -> tuple[str, Choice]:
        """Its number among the finalists and whether it recomputes, as text, and the choice itself."""
        finalists, tried = self.search.finalists, list[tuple[int, Candidate]]()
        held = lambda x: sum(size for atom, size in x.cost.at_peak if atom in self.search.program.main.inputs)
        numbers = [at for at, each in enumerate(finalists) if held(each) <= self.capacity]
        for at in numbers:
            candidate = finalists[at]
            # After a miss, only a candidate that the model takes to need less is worth compiling.
            if len(tried) < _COMPILED and all(candidate.cost.peak < 0.97 * x.cost.peak for _, x in tried):
                choice = self.with_candidate(candidate)
                if (peak := measure(choice.program, types_for(choice.program))) <= self.capacity:
                    return f"{at} 0", choice._replace(peak=peak)
                tried.append((peak, candidate))
        leanest = min(numbers, key=lambda at: finalists[at].cost.peak, default=0)
        for at in dict.fromkeys([*numbers[:1], leanest]) if numbers else ():
            choice = self.with_candidate(finalists[at], is_limited=True)
            try:
                return f"{at} 1", choice._replace(peak=measure(choice.program, types_for(choice.program)))
            except MemoryLimitError as error:
                if error.least is None:
                    raise
                tried.append((error.least, finalists[at]))
        raise self._nothing_fits(tried)

    def _nothing_fits(self, tried: Sequence[tuple[int, Candidate]]) -> MemoryLimitError:
        modelled_peaks = [(each.cost.peak, each) for each in self.search.finalists]
        least, candidate = min(tried or modelled_peaks, key=lambda each: each[0])
        names: dict[Atom, str | None] = dict(
            zip(self.search.program.main.inputs, (var.name for var in self._graph.inputs))
        )
        arguments = sum(size for atom, size in candidate.cost.at_peak if atom in names)
        lines = [
            f"{units.size(size)}: {names.get(atom) or _made_by(atom)}, {core.describe(atom.aval)}"
            for atom, size in sorted(candidate.cost.at_peak, key=lambda each: -each[1])[:5]
        ]
        axes = ", ".join(f"{name}={size}" for name, size in mesh_shape(candidate.strategy).items())
        heading = (
            f"td.jit({self._graph.name}) does not fit in {units.size(self.capacity)} on each of "
            f"{len(self._devices)} devices. The least peak that was found is {units.size(least)} "
            f"({least:,} bytes), on a mesh of {axes}, of which {units.size(arguments)} are arguments. "
            "Without recomputation, the largest shards at the peak are:"
        )
        return MemoryLimitError("\n  ".join([heading, *lines]), least)

    def with_candidate(self, candidate: Candidate, *, is_limited: bool = False) -> Choice:
        """If `is_limited`, the program recomputes what it must to keep to the capacity."""
        mesh, main = (
            self._mesh or mesh_of(self._devices, mesh_shape(candidate.strategy)),
            self.search.program.main,
        )

        def shardings(atoms: Sequence[Any], given: Sequence[Any]) -> tuple[Any, ...]:
            chosen = (NamedSharding(mesh, partition_spec(candidate.pins.get(x, ()))) for x in atoms)
            is_array = (core.is_array_type(x.aval) for x in atoms)
            return tuple(own or (new if flag else None) for own, new, flag in zip(given, chosen, is_array))

        inputs, outputs = shardings(main.inputs, self._inputs), [*shardings(main.outputs, self._outputs)]
        positions: dict[Atom, int] = {atom: at for at, atom in enumerate(main.inputs)}
        for at, atom in enumerate(main.outputs):  # as it came, also in memory kind
            if self._outputs[at] is None and atom in self.search.dimensions.state:
                outputs[at] = inputs[positions[self.search.dimensions.state[atom]]]
        with core.set_current_trace(core.eval_trace):
            graph = pinned(self._graph, self.search.graph_pins(candidate), mesh.abstract_mesh)
        limit = int(self.capacity) if is_limited else None
        options = dataclasses.replace(self._options, shard=False, memory_limit=limit)
        target = Target.of_device(self._devices[0])._replace(mesh=mesh.abstract_mesh)
        program = self._build(
            graph, target, options, Placement(self._placement.donated, inputs, tuple(outputs))
        )
        return Choice(program, mesh, candidate, self.search, Placer(program.placement))


def types_for(program: Program) -> list[Any]:
    """The arguments of a chosen program, as shapes with their shardings."""
    return [
        jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype, sharding=to, weak_type=x.aval.weak_type)
        if to
        else x.aval
        for x, to in zip(program.recorded.inputs, program.placement.inputs or ())
    ]


def _compiled_peak(program: Program, types: Sequence[Any]) -> int:
    """A program that is partly interpreted has no account of its memory, and is taken to fit."""
    executable = program.executable(types)
    return compiled_with_memory(executable.evaluate, types)[1].peak if executable.whole else 0


def _capacity(devices: Sequence[Any], target: Slice) -> float:
    """The bytes that a program may use on each device. CPUs share the host's memory, and have no limit."""
    first = next((each for each in devices if each.process_index == jax.process_index()), devices[0])
    if first.platform == "cpu":
        return math.inf
    if isinstance(first, AbsentDevice) or first.client.runtime_type == "compile_only_runtime":
        return target.capacity
    own = lambda: str((first.memory_stats() or {}).get("bytes_limit", target.capacity))
    return int(agreed(f"tracedispatch/capacity/{first.device_kind}", own))


def _made_by(atom: Any) -> str:
    node = atom.producer
    return (
        "a constant or a loop's value"
        if node is None
        else f"{node.op.name} ({node.origin.line or 'unknown line'})"
    )
