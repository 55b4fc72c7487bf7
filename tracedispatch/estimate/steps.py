"""A builder's step, traced for a mesh from shapes alone."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tracedispatch._jax.compiler import Memory, able_to_compile_for
from tracedispatch._jax.partitioning import staged
from tracedispatch.capture.options import UNSET
from tracedispatch.capture.plan import SingleGraphPlan
from tracedispatch.capture.state.call import Call, Caller, function_name
from tracedispatch.capture.state.values import is_array
from tracedispatch.compile.options import MemoryLimitError
from tracedispatch.dispatch import kernel_call
from tracedispatch.dispatch.target import Target
from tracedispatch.estimate import builders
from tracedispatch.graph.builder import read_jaxpr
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
from tracedispatch.tools.profile import Profile, profile


class Step:
    def __init__(
        self,
        build: builders.Builder,
        mesh: Mesh,
        batch: int | None,
        *,
        links: Links | None = None,
        as_written: bool = False,
    ) -> None:
        """Under a `memory_limit`, the cost model chooses the program if it gets `links`, and otherwise XLA.

        `as_written`, the program has no kernels and knows nothing of how its arguments are split.
        """
        self.mesh, self.batch, self._links, self._as_written = mesh, batch, links, as_written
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
        is_placed = self._executor is not None and self._executor.options.in_shardings is not UNSET
        self.shapes = _shapes_on(mesh, self._call, is_placed)
        self._recorded: Sequence[Node] = ()
        self.fallbacks: tuple[str, ...] = ()
        self.names: list[str] = []
        """Of the program's inputs."""
        self.program: Program = self._with_shapes(self._trace)

    def _with_shapes(self, use: Any) -> Any:
        found = []
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            self._call.run(lambda fn, objects, args, kwargs: found.append(use(*args)), self.shapes)
        return found[0]

    def _trace(self, *args: Any) -> Program:
        if (executor := self._executor) is None:
            traced = self._step.trace(*args)
            infos = jax.tree.leaves_with_path(getattr(traced, "traced", traced).args_info[0])
            self.names = [f"args{jax.tree_util.keystr(path)}" for path, _ in infos]
            self._recorded = read_jaxpr(staged(traced).whole).nodes
            return Program.of(staged(traced), self.platform)
        call, whole = ahead.planned(executor, args, {})
        places, self._recorded = call.places(), whole.segment.recorded.nodes
        self.names = [places[at].name for at in whole.kept or range(len(places))]
        traced = self._jitted(executor, whole, call).trace(*whole.inputs(call.leaves))
        self.fallbacks = tuple(ahead.host_work(whole, traced.jaxpr, [self.platform]))
        return Program.of(staged(traced), self.platform)

    def _jitted(self, executor: Executor, whole: SingleGraphPlan, call: Call) -> Any:
        own = Target.named_by(call.leaves) or whole.segment.context.target
        program = whole.segment.for_target(own.on_platforms([self.platform]))
        is_limited = executor.options.memory_limit is not None
        try:
            if is_limited and self._links is not None:
                return program.fitted(whole.inputs(call.leaves), self._memory_of).runners[0].function
            if is_limited or not self._as_written:
                return ahead.compiled_for(executor, whole, call, [self.platform])
        except MemoryLimitError as error:
            if error.least is None:
                raise
            self.over_limit = error
        return program.without_kernels()

    def _memory_of(self, traced: Any) -> Memory:
        assert self._links is not None
        program = Program.of(staged(traced), self.platform)
        model, shardings = Model(self._links), Shardings(program, self._links, {})
        kept = [x for at, x in enumerate(program.main.inputs) if at not in program.donated]
        held = sum(model.bytes(x, shardings[x]) for x in (*kept, *program.main.outputs))
        peak = cost_of(program, shardings, model).peak
        return Memory(max(peak - held, 0), peak)

    @property
    def has_kernels(self) -> bool:
        return any(op.kind == kernel_call.NAME for op in self.program.main.walk())

    @property
    def limit_notes(self) -> tuple[str, ...]:
        return () if self.over_limit is None else (str(self.over_limit).partition(" The largest arrays")[0],)

    def lower(self) -> Any:
        with able_to_compile_for(self.shapes):
            return self._with_shapes(self._step.lower)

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
