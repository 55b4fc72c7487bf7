"""Running a graph that has been through the passes.

The graph is cut into groups, which run in order. Usually there is one, and XLA compiles it. There are more if
some operators cannot be compiled, and so go to the interpreter, or if equal blocks are to be compiled once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tracedispatch._jax import core, settings
from tracedispatch.compile.groups import Group, Obstacle, as_groups, split_into_groups
from tracedispatch.compile.host import host_calls
from tracedispatch.compile.kernel_selection import Chosen, on_backend, tuning_on, when_lowered
from tracedispatch.compile.kernels import Kernel, Placement, kernel_for, placed
from tracedispatch.compile.options import CompileOptions, FallbackError
from tracedispatch.compile.repeats import cut_at_repeats
from tracedispatch.compile.shardings import Layout, shardings_of
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.target import Target
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.interpreter import Schedule
from tracedispatch.modes.mode import Mode


class Runner:
    """Runs one group."""

    def __init__(self, group: Group, target: Target, placement: Placement, options: CompileOptions) -> None:
        self.group = group
        self.inputs, self.outputs = group.graph.inputs, group.graph.outputs
        self._target, self._placement, self._options = target, placement, options.for_xla
        self._tune_on = options.tuning_device(target.backend)
        self._chosen: Chosen = {}
        self.kernel: Kernel | None = None
        """The compiled code that all equal groups share. None if this group is interpreted."""
        if not group.reasons:
            self.kernel = kernel_for(group.graph, target, placement, options.for_xla, self._tune_on)

    @property
    def chosen(self) -> Chosen:
        return self._chosen | (self.kernel.chosen if self.kernel else {})

    @functools.cached_property
    def function(self) -> Any:
        """The group with its own derivative rules, names and lines, which a shared kernel may lack."""
        if self.kernel is None:
            # Under a mode, the dispatcher runs loops and branches itself, so none of them is compiled.
            return Mode()(on_backend(self.group.graph, self._target, self._chosen))
        return self.kernel.compiled if self.kernel.graph is self.group.graph else self.jit(self.group.graph)

    @functools.cached_property
    def _portable(self) -> Any:
        """For use inside `jax.jit`, which may be lowered for any device: kernels are chosen only then."""
        if self.kernel is None or self._target.backend is Key.XLA:
            return self.function
        return self.jit(self.group.graph, prefer=when_lowered)

    def jit(self, graph: Graph, *, prefer: Any = None, **compiler_options: Any) -> Any:
        """A `jax.jit` of the group's graph, or of an equal one with other names."""
        options = self._options
        if compiler_options:
            options = options | {
                "compiler_options": (options.get("compiler_options") or {}) | compiler_options
            }
        run = on_backend(graph, self._target, self._chosen, prefer or tuning_on(self._tune_on))
        return self._placement.jit(run, graph.name, **options)

    def run(self, args: Sequence[Any]) -> Sequence[Any]:
        if self.kernel is not None and core.is_evaluating():
            return self.kernel.compiled(*args)  # type: ignore[no-any-return]
        is_staged = any(map(core.is_staging, core.ancestors(core.current_trace())))
        return (self._portable if is_staged else self.function)(*args)  # type: ignore[no-any-return]


class Executable:
    """A graph as groups that run in order. Call it with one array for each of the graph's inputs."""

    def __init__(
        self,
        graph: Graph,
        target: Target,
        placement: Placement,
        options: CompileOptions,
        groups: Sequence[tuple[Group, Placement]],
    ) -> None:
        self.graph, self.target, self.placement, self.options = graph, target, placement, options
        self.reasons = [reason for group, _ in groups for reason in group.reasons]
        """Why parts of it are interpreted. Empty if all of it is compiled."""
        self.on_host = list(dict.fromkeys(host_calls(graph, [target.platform_or_default])))
        """The operators that the device hands to the CPU."""
        if self.on_host and options.strict:
            raise FallbackError._of(graph.name, f"run {self.on_host[0]} on the CPU")
        if self.reasons and options.strict:
            raise FallbackError._of(graph.name, f"use the interpreter, because {self.reasons[0]}")
        self.runners = [Runner(group, target, own, options) for group, own in groups]
        self.whole = self.runners[0] if len(groups) == 1 and not self.reasons else None
        """Its one runner, if the graph is one XLA program."""

    @staticmethod
    def around(
        obstacle: Obstacle, graph: Graph, target: Target, placement: Placement, options: CompileOptions
    ) -> Executable:
        """Compile all of `graph` but the nodes for which `obstacle` gives a reason."""
        groups = split_into_groups(graph, functools.partial(obstacle, target.platform_or_default))
        own = Placement() if any(group.reasons for group in groups) else placement
        return Executable(graph, target, placement, options, [(group, own) for group in groups])

    def interpreted(self, reason: str) -> Executable:
        groups = [(Group(self.graph, (reason,)), Placement())]
        return Executable(self.graph, self.target, self.placement, self.options, groups)

    def in_blocks(self, layout: Layout | None) -> Executable | None:
        """The graph as calls of a few kernels, if it repeats itself as a deep model's layers do.

        On a mesh, the arrays between blocks get the shardings that they would have within one program.
        """
        if not (cut := cut_at_repeats(self.graph)):
            return None
        graph, runs = cut
        spare = {graph.inputs[position] for position in self.placement.donated}.difference(graph.outputs)
        parts, groups = as_groups(graph, runs, {}), []
        between = {atom for part in parts for atom in (*part.graph.inputs, *part.graph.outputs)}
        if (shardings := shardings_of(between, graph, self.target, layout) if layout else {}) is None:
            return None
        if layout is not None:
            shardings |= {var: to for var, to in zip(graph.inputs, layout.arguments) if to is not None}
        for group in reversed(parts):  # an array is donated to its last reader
            groups.append(
                (group, Placement.reusing(group.graph.inputs, group.graph.outputs, spare, shardings))
            )
            spare.difference_update(group.graph.inputs)
        blocks = Executable(graph, self.target, self.placement, self.options, groups[::-1])
        is_shared = 2 * sum(len(kernel.graph.nodes) for kernel in blocks.kernels) <= len(graph.nodes)
        return blocks if is_shared else None  # blocks of equal operators may still be wired differently

    @property
    def kernels(self) -> set[Kernel]:
        return {runner.kernel for runner in self.runners if runner.kernel}

    @functools.cached_property
    def evaluate(self) -> Callable[..., Sequence[Any]]:
        """The quickest way to call it when no transformation is active."""
        return self.whole.kernel.compiled if self.whole and self.whole.kernel else self

    @functools.cached_property
    def _schedule(self) -> Schedule[Runner]:
        return Schedule(self.runners, self.graph.outputs)

    def __call__(self, *args: Any) -> Sequence[Any]:
        if self.whole is not None:
            return self.whole.run(args)
        results = self._schedule.run(zip(self.graph.inputs, placed(args, self.placement.inputs)), Runner.run)
        return placed([core.as_array(result) for result in results], self.placement.outputs)


def lower_together(kernels: Iterable[Kernel], *, compiles: bool) -> None:
    """Lower each kernel for its inputs' types. If it `compiles`, XLA does that in other threads meanwhile."""
    captured = settings.capture()

    def compile_as_here(lowered: Any) -> None:
        with settings.restored(captured):
            lowered.compile()

    with ThreadPoolExecutor() as pool:
        for kernel in sorted(kernels, key=lambda each: -len(each.graph.nodes)):
            lowered = kernel.compiled.lower(*(var.aval for var in kernel.graph.inputs))
            if compiles:
                pool.submit(compile_as_here, lowered)  # an error comes again when the kernel is called
