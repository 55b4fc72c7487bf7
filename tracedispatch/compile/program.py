"""Running a graph: XLA compiles each fusion group that it can, and the interpreter runs the others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from tracedispatch._jax import core, jaxprs, settings
from tracedispatch._jax.primitives import has_lowering
from tracedispatch.compile.groups import Group, as_groups, split_into_groups
from tracedispatch.compile.host import host_calls, needs_host
from tracedispatch.compile.kernel_selection import Chosen, on_backend, tuning_on, when_lowered
from tracedispatch.compile.kernels import Kernel, Placement, kernel_for, placed
from tracedispatch.compile.lock import compile_lock
from tracedispatch.compile.options import CompileOptions, FallbackError
from tracedispatch.compile.repeats import cut_at_repeats, with_own_outputs
from tracedispatch.compile.rolling import Loop, roll_loops
from tracedispatch.dispatch.keys import Key
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.interpreter import Schedule
from tracedispatch.graph.nodes import Node
from tracedispatch.modes.mode import Mode
from tracedispatch.rewrite.switches import switches


class Runner:
    """Runs one group."""

    def __init__(self, group: Group, backend: Key, placement: Placement, options: CompileOptions) -> None:
        self.group = group
        self.inputs, self.outputs = group.graph.inputs, group.graph.outputs
        self._backend, self._placement, self._options = backend, placement, options.for_xla
        self._tune_on = options.tuning_device(backend)
        self._chosen: Chosen = {}
        self.kernel: Kernel | None = None
        if not group.reasons:
            self.kernel = kernel_for(group.graph, backend, placement, options.for_xla, self._tune_on)

    @property
    def chosen(self) -> Chosen:
        return self._chosen | (self.kernel.chosen if self.kernel else {})

    @functools.cached_property
    def own(self) -> Any:
        """The group with its own derivative rules, names and lines, which a shared kernel may lack."""
        graph = self.group.graph
        if self.kernel is None:
            # Under a mode, the dispatcher runs loops and branches itself, so none of them is compiled.
            return Mode()(on_backend(graph, self._backend, self._chosen))
        if self.kernel.graph is graph:
            return self.kernel.compiled
        return self._jit(tuning_on(self._tune_on))

    @functools.cached_property
    def _staged(self) -> Any:
        """The group within a program of JAX's, which may be lowered for any device or for several."""
        return self.own if self.kernel is None or self._backend is Key.XLA else self._jit(when_lowered)

    def _jit(self, prefer: Any) -> Any:
        run = on_backend(self.group.graph, self._backend, self._chosen, prefer)
        return self._placement.jit(run, self.group.graph.name, **self._options)

    def run(self, args: Sequence[Any]) -> Sequence[Any]:
        if self.kernel is not None and core.is_evaluating():
            return self.kernel.compiled(*args)  # type: ignore[no-any-return]
        is_staged = any(map(core.is_staging, core.ancestors(core.current_trace())))
        return (self._staged if is_staged else self.own)(*args)  # type: ignore[no-any-return]


def _prepare_together(kernels: Iterable[Kernel], *, compiles: bool) -> None:
    """Lower each, while XLA `compiles` those before it. Committed arrays would need other programs."""
    captured = settings.capture()

    def compile_as_here(lowered: Any) -> None:
        with settings.restored(captured):
            lowered.compile()

    with ThreadPoolExecutor() as pool:
        for kernel in sorted(kernels, key=lambda each: -len(each.graph.nodes)):
            lowered = kernel.compiled.lower(*(var.aval for var in kernel.graph.inputs))
            if compiles:
                pool.submit(compile_as_here, lowered)  # an error comes again when the kernel is called


class Program:
    """A graph made ready for one backend."""

    def __init__(self, graph: Graph, backend: Key, placement: Placement, options: CompileOptions) -> None:
        self.graph = graph
        self.backend = backend
        self._placement = placement
        self._options = options
        self.platform = jax.default_backend() if backend is Key.XLA else backend.name.lower()
        self.on_host = list(dict.fromkeys(host_calls(graph, [self.platform])))
        """The operators that the device hands to the CPU."""
        if self.on_host and options.strict:
            raise FallbackError._of(graph.name, f"run {self.on_host[0]} on the CPU")
        self._inlines = switches.fusion_groups
        self._split(self._missing_rule)
        self._checked = False
        self.loops: list[Loop] = []
        """The unrolled loops that are evaluated as scans."""
        self.across_devices: Runner | None = None
        """What has run the calls whose arrays were on different devices."""
        self.quick: Callable[..., Sequence[Any]] | None = None
        """The compiled function, once it is known that all of the graph can be lowered."""

    def _split(self, obstacle: Callable[[Node], str | None]) -> None:
        self._use(split_into_groups(self.graph, obstacle, inline=self._inlines))

    def _use(self, groups: list[Group]) -> None:
        reasons = [reason for group in groups for reason in group.reasons]
        if reasons and self._options.strict:
            raise FallbackError._of(self.graph.name, f"use the interpreter, because {reasons[0]}")
        placement = Placement() if reasons else self._placement
        self._run_by([Runner(group, self.backend, placement, self._options) for group in groups])
        self.whole = None if reasons else self.runners[0]
        """The graph as one program, if all of it is compiled."""

    def _run_by(self, runners: list[Runner], graph: Graph | None = None) -> None:
        self.runners = runners
        self._schedule = Schedule(runners, (graph or self.graph).outputs)

    def like(self, graph: Graph, compiler_options: dict[str, Any]) -> Any:
        """A `jax.jit` of another graph for the same arrays, under this program's options and some more."""
        given = self._options.for_xla
        options = given | {"compiler_options": (given.get("compiler_options") or {}) | compiler_options}
        run = on_backend(graph, self.backend, {}, tuning_on(self._options.tuning_device(self.backend)))
        return self._placement.jit(run, graph.name, **options)

    def _missing_rule(self, node: Node) -> str | None:
        call = node.op.primitive, [atom.aval for atom in node.inputs], node.params
        if has_lowering(*call, self.platform) or needs_host(*call, [self.platform]):
            return None
        return f"{node.op.name} has no lowering for {self.platform}"

    def _failing_rule(self, node: Node) -> str | None:
        """Lower one node on its own, which is slow but finds the rules that refuse only some calls."""
        primitive, avals = node.op.primitive, [atom.aval for atom in node.inputs]
        if not has_lowering(primitive, avals, node.params, self.platform):
            return self._missing_rule(node)
        if primitive.ref_primitive or not all(isinstance(aval, core.ShapedArray) for aval in avals):
            return None
        try:
            with node.origin.configured():
                jax.jit(lambda *args: jaxprs.bind_equation(primitive, args, node.params)).lower(*avals)
        except NotImplementedError as error:
            return f"{node.op.name} cannot be lowered for {self.platform}: {error}"
        return None

    def run(self, args: Sequence[Any]) -> Sequence[Any]:
        if core.is_evaluating():
            try:
                if not self._checked:
                    self._check_lowering(args)
                if self.quick is not None:
                    return self.quick(*args)
            except ValueError as error:  # JAX raises this one before it runs anything
                given = self._placement.inputs or self._placement.outputs or self._options.device
                if given or not str(error).startswith("Received incompatible devices"):
                    raise
                return self._run_across_devices(args)
        return self._run_groups(args) if self.whole is None else self.whole.run(args)

    def _run_across_devices(self, args: Sequence[Any]) -> Sequence[Any]:
        """Each operator may be on one device although the graph is not. If not, this raises as eager JAX."""
        group = Group(self.graph, ("its arrays are on different devices",))
        if self._options.strict:
            raise FallbackError._of(self.graph.name, f"use the interpreter, because {group.reasons[0]}")
        runner = Runner(group, self.backend, Placement(), self._options)
        results = runner.run(args)
        self.across_devices = runner
        return results

    def _check_lowering(self, args: Sequence[Any]) -> None:
        """Regroup if a rule refuses. This runs nothing, and the first call reuses the lowering."""
        with compile_lock:
            if self._checked:
                return
            if self.whole is None or self.whole.kernel is None:
                self._split(self._failing_rule)
            else:
                try:
                    self.quick = self._with_repeats_shared(args) or self._in_one(self.whole.kernel, args)
                except NotImplementedError as error:
                    self._split(self._failing_rule)
                    if self.whole is not None:  # no one operator is at fault
                        self._use([Group(self.graph, (f"JAX cannot lower the graph: {error}",))])
            self._checked = True

    def _in_one(self, kernel: Kernel, args: Sequence[Any]) -> Any:
        kernel.compiled.lower(*args)
        return kernel.compiled

    def _with_repeats_shared(self, args: Sequence[Any]) -> Callable[..., Sequence[Any]] | None:
        """Only for evaluation: repeats that compute the same may have different derivative rules."""
        options, placement = self._options, self._placement
        devices = {arg.sharding for arg in args if type(arg) is core.ConcreteArray and arg.committed}
        if self.backend is Key.XLA or len(devices) > 1 or placement.inputs or placement.outputs:
            return None
        if not options.optimize or options.memory_limit is not None:  # XLA's account is of the whole program
            return None
        graph = roll_loops(self.graph, self.loops)
        if (in_blocks := self._in_blocks(graph, bool(devices))) is not None or not self.loops:
            return in_blocks
        runner = Runner(Group(graph, ()), self.backend, placement, options)
        assert runner.kernel is not None
        compiled = self._in_one(runner.kernel, args)
        self.runners = [runner]
        return compiled  # type: ignore[no-any-return]

    def _in_blocks(self, graph: Graph, is_committed: bool) -> Callable[..., Sequence[Any]] | None:
        """The graph as calls of a few kernels, if it repeats itself."""
        options, placement = self._options, self._placement
        if not (runs := cut_at_repeats(graph)):
            return None
        count, graph = len(graph.nodes), with_own_outputs(graph)
        runs += [graph.nodes[count:]] if len(graph.nodes) > count else []
        spare = {graph.inputs[position] for position in placement.donated}.difference(graph.outputs)
        blocks = []
        for group in reversed(as_groups(graph, runs, {})):
            reused = Placement.reusing(group.graph.inputs, group.graph.outputs, spare)
            spare.difference_update(group.graph.inputs)
            blocks.append(Runner(group, self.backend, reused, options))
        kernels = {block.kernel for block in blocks if block.kernel}
        if 2 * sum(len(kernel.graph.nodes) for kernel in kernels) > len(graph.nodes):
            return None  # the blocks are wired differently
        _prepare_together(kernels, compiles=not is_committed)
        self._run_by(blocks[::-1], graph)
        return lambda *args: self._run_groups(args)

    def _run_groups(self, args: Sequence[Any]) -> Sequence[Any]:
        given = zip(self.graph.inputs, placed(args, self._placement.inputs))
        results = self._schedule.run(given, Runner.run)
        return placed([core.as_array(result) for result in results], self._placement.outputs)
