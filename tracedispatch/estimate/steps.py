"""A builder's step, traced for a mesh from shapes alone."""

from __future__ import annotations

import functools
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tracedispatch._jax.partitioning import staged
from tracedispatch.capture.options import UNSET
from tracedispatch.capture.state.call import Call, Caller, function_name
from tracedispatch.capture.state.values import is_array
from tracedispatch.estimate import builders
from tracedispatch.estimate.attention import logits_in
from tracedispatch.estimate.program import Program
from tracedispatch.graph.builder import read_jaxpr
from tracedispatch.graph.nodes import Atom
from tracedispatch.jit import ahead
from tracedispatch.jit.compiled import Compiled, jit
from tracedispatch.tools.counting import Sizes, Walk
from tracedispatch.tools.profile import Profile, profile


class Step:
    def __init__(self, build: builders.Builder, mesh: Mesh, batch: int | None) -> None:
        self.mesh, self.batch = mesh, batch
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
            return Program(staged(traced))
        call, whole = ahead.planned(executor, args, {})
        places = call.places()
        self.names = [places[at].name for at in whole.kept or range(len(places))]
        program = ahead.program_for(executor, whole, call, ["tpu"])
        traced = program.transformable().runners[0].function.trace(*whole.inputs(call.leaves))
        self.fallbacks = tuple(ahead.host_work(whole, traced.jaxpr, ["tpu"]))
        return Program(staged(traced))

    def lower(self) -> Any:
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
        found = Walk(read_jaxpr(self.program.staged.whole).nodes).visible if self.logits else {}
        return {sizes for (_, sizes), share in found.items() if share <= 0.5}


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
