"""A builder's step, traced for a mesh from shapes alone."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from tracedispatch._jax.compiler import Memory, able_to_compile_for
from tracedispatch._jax.partitioning import staged
from tracedispatch.capture.options import UNSET
from tracedispatch.capture.plan import SingleGraphPlan
from tracedispatch.capture.state.call import Call, Caller, function_name
from tracedispatch.capture.state.values import is_array
from tracedispatch.compile.auto_sharding import Chooser, types_for
from tracedispatch.compile.host import host_calls
from tracedispatch.compile.options import MemoryLimitError
from tracedispatch.compile.passes import Stage
from tracedispatch.compile.placing import given_shardings
from tracedispatch.dispatch import kernel_call
from tracedispatch.dispatch.target import Target
from tracedispatch.estimate import builders
from tracedispatch.graph.bodies import nodes_within
from tracedispatch.graph.builder import read_jaxpr
from tracedispatch.graph.graph import from_jaxpr
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.jit import ahead
from tracedispatch.jit.compiled import Compiled, jit
from tracedispatch.jit.executor import Executor
from tracedispatch.modes.counting import Sizes
from tracedispatch.sharding.attention import causal_in, logits_in
from tracedispatch.sharding.cost import cost_of
from tracedispatch.sharding.links import Links
from tracedispatch.sharding.model import Model
from tracedispatch.sharding.program import Program
from tracedispatch.sharding.propagation import Shardings
from tracedispatch.sharding.search import Search
from tracedispatch.tools.profile import Profile, profile


class Step:
    def __init__(
        self,
        build: builders.Builder,
        mesh: Mesh,
        batch: int | None,
        *,
        links: Links | None = None,
        flash: bool | None = None,
        keeps_mesh: bool = True,
    ) -> None:
        """Under a `memory_limit`, the cost model chooses the program if it gets `links`, and otherwise XLA.

        If `flash` says whether attention is to count as a flash kernel, the program is as written: it has no
        kernels, and knows nothing of how its arguments are split. Without `keeps_mesh`, a step that chooses
        its shardings may arrange the mesh's devices in another way.
        """
        self.mesh, self.batch, self.links = mesh, batch, links
        self._flash, self._as_written = flash, flash is not None
        self.platform = "tpu" if mesh.devices.flat[0].platform == "tpu" else "cuda"
        self.over_limit: MemoryLimitError | None = None
        """Why the step cannot keep to its own `memory_limit`."""
        try:
            step, self._args = builders.step_of(build, mesh, **{"batch": batch} if batch else {})
        except TypeError as error:
            # jaxlib names the type that it wants, where it is given an absent device.
            if "jaxlib._jax.Device" not in str(error):
                raise
            raise builders.BuilderError(
                f"{function_name(build)} puts an array on the slice, which is not here. Make models with "
                "nnx.eval_shape, and arrays as jax.ShapeDtypeStruct(shape, dtype, sharding=...)."
            ) from error
        self._step: Any = step if hasattr(step, "trace") else jit(step)
        self._executor = self._step._executor if isinstance(self._step, Compiled) else None
        self._call = (
            self._executor.call(self._args, {})
            if self._executor
            else Caller(step, keyed=False)(self._args, {})
        )
        options = self._executor.options if self._executor else None
        self._chooses = bool(options and options.shard)
        is_placed = options is not None and (options.in_shardings is not UNSET or self._chooses)
        self._given = self.shapes = _shapes_on(mesh, self._call, is_placed)
        self._own_mesh = mesh if keeps_mesh or not self._chooses or not self.shards_nothing else None
        self._recorded: Sequence[Node] = ()
        self.fallbacks: tuple[str, ...] = ()
        self._chosen: Any = None

    @functools.cached_property
    def program(self) -> Program:
        """Tracing it settles `fallbacks` and `over_limit`, and under `shard=` the mesh and the shapes too."""
        return self._with_shapes(self._trace, self._own_mesh)  # type: ignore[no-any-return]

    def _with_shapes(self, use: Any, mesh: Mesh | None, shapes: Sequence[Any] | None = None) -> Any:
        found = []
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh if mesh else AbstractMesh((), ())):
            self._call.run(lambda fn, objects, args, kwargs: found.append(use(*args)), shapes or self._given)
        return found[0]

    @functools.cached_property
    def shards_nothing(self) -> bool:
        """Whether neither the builder nor the step splits any array."""

        def as_recorded(*args: Any) -> Program:
            if self._executor is None:
                return self._trace(*args)
            call, whole = ahead.planned(self._executor, args, {})
            graph, placement = whole.segment.recorded, whole.segment.placement
            inputs = placement.inputs or given_shardings(whole.inputs(call.leaves))
            return Program(graph, self.platform, inputs, placement.outputs or [None] * len(graph.outputs), ())

        program = self._with_shapes(as_recorded, self.mesh)
        return not program.prefixes and not any(map(any, program.pins.values()))

    def searched(self) -> tuple[Search, list[str]]:
        """The search that `td.jit(shard=True)` makes for a step that shards nothing, and its inputs' names.

        By default, attention counts as a flash kernel if the best program gets one.
        """
        assert self.links is not None
        target, flash = self.links.target, self._flash

        def search(*args: Any) -> tuple[Search, list[str]]:
            if self._executor is None:
                traced = self._step.trace(*args)
                infos = jax.tree.leaves_with_path(getattr(traced, "traced", traced).args_info[0])
                found = staged(traced)
                graph = from_jaxpr(found.live)
                program = Program(graph, self.platform, [None] * len(infos), found.outputs, found.donated)
                names = [f"args{jax.tree_util.keystr(path)}" for path, _ in infos]
                return Search(graph, program, target, target.capacity, flash=bool(flash)), names
            call, whole = ahead.planned(self._executor, args, {})
            self.fallbacks = tuple(host_calls(whole.segment.after(Stage.REWRITES), [self.platform]))
            chooser = self._chooser(whole, call, None, flash)
            if flash is None and (best := chooser.search.finalists[0]).has_flash:
                chosen = chooser.with_candidate(best).program
                jaxpr = staged(chosen.jitted(types_for(chosen)).trace(*types_for(chosen))).live
                if not any(node.kind == kernel_call.NAME for node in nodes_within(from_jaxpr(jaxpr).nodes)):
                    chooser = self._chooser(whole, call, None, False)
            return chooser.search, [str(var.name) for var in whole.segment.recorded.inputs]

        shapes = [x.update(sharding=None) if type(x) is jax.ShapeDtypeStruct else x for x in self._given]
        return self._with_shapes(search, None, shapes)  # type: ignore[no-any-return]

    def _chooser(self, whole: SingleGraphPlan, call: Call, mesh: Mesh | None, flash: bool | None) -> Chooser:
        options = dataclasses.replace(whole.segment.options, shard=tuple(self.mesh.devices.flat))
        target = self.links and self.links.target
        return whole.segment.chooser(
            whole.inputs(call.leaves), options, target=target, mesh=mesh, flash=flash
        )

    def _traced_as_chosen(self, whole: SingleGraphPlan, call: Call) -> Any:
        chooser, has_model = self._chooser(whole, call, self._own_mesh, self._flash), self.links is not None

        def jitted(program: Any) -> Any:
            types, mesh = types_for(program), program.context.target.mesh
            if self.links is not None:
                self.links = Links(self.links.target, mesh.shape)
            if has_model and program.options.memory_limit is not None:
                return program.fitted(types, self._memory_of).runners[0].function
            return program.without_kernels() if self._as_written else program.jitted(types)

        jitted = functools.cache(jitted)
        by_model = lambda program, types: self._memory_of(jitted(program).trace(*types)).peak
        try:
            choice = chooser.choose(by_model if has_model else None)
        except MemoryLimitError as error:
            if error.least is None:
                raise
            self.over_limit, choice = error, chooser.with_candidate(chooser.search.finalists[0])
        self.mesh, self.shapes, self._chosen = choice.mesh, types_for(choice.program), jitted(choice.program)
        self.links = self.links and Links(self.links.target, self.mesh.shape)
        return self._chosen.trace(*self.shapes)

    def _trace(self, *args: Any) -> Program:
        if (executor := self._executor) is None:
            traced = self._step.trace(*args)
            self._recorded = read_jaxpr(staged(traced).whole).nodes
            return Program.of(staged(traced), self.platform)
        call, whole = ahead.planned(executor, args, {})
        self._recorded = whole.segment.recorded.nodes
        if self._chooses:
            traced = self._traced_as_chosen(whole, call)
        else:
            traced = self._jitted(executor, whole, call).trace(*whole.inputs(call.leaves))
        self.fallbacks = tuple(ahead.host_work(whole, traced.jaxpr, [self.platform]))
        return Program.of(staged(traced), self.platform)

    def _jitted(self, executor: Executor, whole: SingleGraphPlan, call: Call) -> Any:
        own = Target.named_by(call.leaves) or whole.segment.context.target
        program = whole.segment.for_target(own.on_platforms([self.platform]))
        is_limited = executor.options.memory_limit is not None
        try:
            if is_limited and self.links is not None:
                return program.fitted(whole.inputs(call.leaves), self._memory_of).runners[0].function
            if is_limited or not self._as_written:
                return ahead.compiled_for(executor, whole, call, [self.platform])
        except MemoryLimitError as error:
            if error.least is None:
                raise
            self.over_limit = error
        return program.without_kernels()

    def _memory_of(self, traced: Any) -> Memory:
        assert self.links is not None
        program = Program.of(staged(traced), self.platform)
        model = Model(self.links, logits_in(program) if self._flash else set())
        shardings = Shardings(program, self.links, {})
        kept = [x for at, x in enumerate(program.main.inputs) if at not in program.donated]
        held = sum(model.bytes(x, shardings[x]) for x in (*kept, *program.main.outputs))
        peak = cost_of(program, shardings, model).peak
        return Memory(max(peak - held, 0), peak)

    @property
    def limit_notes(self) -> tuple[str, ...]:
        return (
            ()
            if self.over_limit is None
            else (str(self.over_limit).partition("\n")[0].rpartition(". ")[0] + ".",)
        )

    def lower(self) -> Any:
        with able_to_compile_for(self.shapes):
            if self._chosen is not None:
                return self._chosen.lower(*self.shapes)
            return self._with_shapes(self._step.lower, self.mesh)

    @functools.cached_property
    def profile(self) -> Profile:
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return profile(self._step, *self._args)

    @functools.cached_property
    def logits(self) -> set[Atom]:
        return logits_in(self.program)

    @functools.cached_property
    def causal(self) -> set[Sizes]:
        return causal_in(self._recorded) if self.logits else set()


def _shapes_on(mesh: Mesh, call: Call, is_placed: bool) -> list[Any]:
    """A call's arrays as shapes. If nothing says where they are, each device has them all."""

    devices = set(mesh.devices.flat)

    def sharding_of(leaf: Any) -> Any:
        sharding = getattr(leaf, "sharding", None)
        if not isinstance(sharding, NamedSharding):
            return None
        if isinstance(sharding.mesh, Mesh) and sharding.device_set <= devices:
            return sharding
        return NamedSharding(mesh, sharding.spec) if any(sharding.spec) else None

    shardings = [*map(sharding_of, call.leaves)]
    otherwise = None if is_placed or any(shardings) else NamedSharding(mesh, PartitionSpec())
    return [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding or otherwise, weak_type=aval.weak_type)
        if is_array(leaf)
        else leaf
        for leaf, aval, sharding in zip(call.leaves, call.avals(), shardings)
    ]
