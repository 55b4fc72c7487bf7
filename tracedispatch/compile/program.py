"""`compile_graph`: the one way from a graph to a program.

`td.jit`, `lower`, `export`, `td.memory`, the compiled profile and `td.estimate` all get their program here.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import jax

from tracedispatch._jax import core, settings
from tracedispatch._jax.mesh_types import says_more_than_shape
from tracedispatch._jax.placement import find_mesh
from tracedispatch._jax.sizes import has_symbols
from tracedispatch.compile import graph_cache
from tracedispatch.compile.executable import Executable, lower_together
from tracedispatch.compile.groups import failing_lowering, missing_lowering
from tracedispatch.compile.kernels import Placement
from tracedispatch.compile.memory_limit import Fitter, Measure
from tracedispatch.compile.options import CompileOptions
from tracedispatch.compile.passes import Context, Findings, Stage, run_passes
from tracedispatch.compile.placing import given_shardings
from tracedispatch.compile.shardings import Layout, without_mesh_types
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.scope import Scope
from tracedispatch.dispatch.state import Ambient
from tracedispatch.dispatch.target import Target
from tracedispatch.graph.bodies import nodes_within
from tracedispatch.graph.graph import Graph, interpret
from tracedispatch.rewrite.cleanup import remove_dead_code
from tracedispatch.rewrite.recognition import recognise
from tracedispatch.rewrite.rewriting import Rewriting

if TYPE_CHECKING:
    from tracedispatch.compile.auto_sharding import Choice, Chooser

_lock = threading.RLock()
"""One compilation at a time."""

_DEFAULTS, _ANYWHERE = CompileOptions(), Placement()


def compile_graph(
    graph: Graph,
    target: Target,
    options: CompileOptions = _DEFAULTS,
    placement: Placement = _ANYWHERE,
    *,
    ambient: Ambient | None = None,
    rewriting: Rewriting | None = None,
) -> Program:
    """The program of `graph` for `target`. Each stage of passes runs when its result is first needed."""
    return Program(graph, Context(target, options, Findings(), ambient, rewriting), placement)


@dataclasses.dataclass
class _Version:
    """The program for one layout of its arguments on a mesh, or for no particular layout."""

    context: Context
    graphs: dict[Stage, Graph] = dataclasses.field(default_factory=dict)
    executable: Executable | None = None
    """What `lower` and `export` get."""
    checked: Executable | None = None
    """What calls get, once it is known to lower. It may be the same graph as several shared blocks."""


class Program:
    """A graph on its way to XLA. `run` calls it, and `jitted` gives it to those who lower it themselves."""

    def __init__(self, graph: Graph, context: Context, placement: Placement) -> None:
        self.recorded, self.placement, self.options = graph, placement, context.options
        self._given = context
        self._settings: Sequence[Any] | None = None
        self._rewritten: Graph | None = None
        self._versions: dict[Layout | None, _Version] = {}
        self._latest_layout: Layout | None = None
        self._for_targets: dict[Target, Program] = {}
        self._for_scopes: dict[bool, Any] = {}
        self._transformable: Executable | None = None
        self.latest: Executable | None = None
        """What `explain()` describes. None while the graph has only run as recorded, under a mode."""
        self.across_devices: Executable | None = None
        """What has run the calls whose arrays were on different devices."""
        self.limit_notes: list[str] = []
        self.is_from_cache = False
        """Whether the graph that is evaluated was read from the compilation cache."""
        self.choices: list[Choice] = []
        """Under `shard=`, what was chosen. There are several if calls came with different shardings."""
        self.choice: Choice | None = None
        """The choice that this program is the result of."""
        self._choice_by_given: dict[Hashable, Choice] = {}

    @functools.cached_property
    def context(self) -> Context:
        """What the passes are told, once it is known whether the graph itself asks for other devices."""
        return self._given._replace(target=self._widened_target())

    @property
    def findings(self) -> Findings:
        """What the passes have found for the latest executable."""
        return (
            self._versions[self._latest_layout].context.findings
            if self._latest_layout
            else self._given.findings
        )

    def _widened_target(self) -> Target:
        """A `shard_map`, a sharding or a committed constant may put the work on devices beside the call's."""
        target, graph = self._given.target, remove_dead_code(self.after(Stage.REWRITES))
        params = (value for node in nodes_within(graph.nodes) for value in node.params.values())
        shardings = (*(self.placement.inputs or ()), *(self.placement.outputs or ()))
        placed = Target.named_by((*shardings, *(const.value for const in graph.constants))) or target
        if mesh := target.mesh or placed.mesh or ((found := find_mesh(params)) and found.abstract_mesh):
            return target._replace(mesh=mesh)
        return target if placed.platform == target.platform else Target(None)

    def for_target(self, target: Target) -> Program:
        """The same graph, compiled for other devices."""
        if target in (self._given.target, self.context.target):
            return self
        if target not in self._for_targets:
            context = self._given._replace(target=target, findings=Findings(), rewriting=None)
            self._for_targets[target] = Program(self.after(Stage.REWRITES), context, self.placement)
        return self._for_targets[target]

    @functools.cached_property
    def chooses_shardings(self) -> bool:
        """Not on a machine with one device, nor with explicit axes, where the types say how all is split."""
        if not self.options.shard or self.options.devices == tuple(jax.devices()[:1]):
            return False
        graph = self.recorded
        avals = [x.aval for x in (*graph.inputs, *(x for node in graph.nodes for x in node.outputs))]
        is_typed = jax.sharding.get_abstract_mesh().manual_axes or any(map(says_more_than_shape, avals))
        return not is_typed and not has_symbols(avals[: len(graph.inputs)])

    def chooser(self, args: Sequence[Any], options: CompileOptions | None = None, **devices: Any) -> Chooser:
        """What searches for shardings, keeping those that `args` have."""
        from tracedispatch.compile.auto_sharding import Chooser  # late, to keep the import short

        def build(graph: Graph, target: Target, options: CompileOptions, placement: Placement) -> Program:
            context = Context(target, options, Findings(), self._given.ambient, is_pinned=True)
            context.findings.rewrites = self._given.findings.rewrites
            return Program(graph, context, placement)

        graph, given = self.after(Stage.REWRITES), given_shardings(args)
        with core.set_current_trace(core.eval_trace):
            return Chooser(graph, options or self.options, self.placement, given, build, **devices)

    def _choice_for(self, args: Sequence[Any], given: tuple[Any, ...]) -> Choice:
        """State that a call has returned has the shardings of that call's choice, and so keeps it."""
        if (choice := self._choice_by_given.get(given)) is None:
            ranks = [getattr(var.aval, "ndim", 0) for var in self.recorded.inputs]
            with _lock, core.set_current_trace(core.eval_trace):
                known = (each for each in self.choices if any(given) and each.placer.serves(given, ranks))
                if (choice := self._choice_by_given.get(given) or next(known, None)) is None:
                    self.choices.append(choice := self.chooser(args).choose())
                    choice.program.choice = choice
                self._choice_by_given[given] = choice
        return choice

    def sharded(self, args: Sequence[Any]) -> tuple[Program, Sequence[Any]]:
        """Under `shard=`, the program that is chosen for these arguments, and those on its devices.

        Otherwise it is this program, and the arguments as they are. They may be arrays or shapes.
        """
        if not self.chooses_shardings:
            return self, args
        choice = self._choice_for(args, given := given_shardings(args))
        return choice.program, choice.placer.placed(args, given)

    def after(self, stage: Stage) -> Graph:
        """The graph of the latest executable at the end of a stage, without any memory limit."""
        return self._after(stage, self._latest_layout)

    def _after(self, stage: Stage, layout: Layout | None) -> Graph:
        if stage is Stage.REWRITES:
            if self._rewritten is None:
                with _lock, self._with_first_settings():
                    self._rewritten = self._rewritten or run_passes(self.recorded, stage, self._given)
            return self._rewritten
        if stage not in (version := self._version(layout)).graphs:
            with _lock, self._with_first_settings():
                is_first = layout is not None and stage is Stage.GRADIENTS
                before = self._for_meshes if is_first else self._after(Stage(stage - 1), layout)
                assert before is not None
                if stage not in version.graphs:
                    version.graphs[stage] = run_passes(before, stage, version.context)
        return version.graphs[stage]

    def _version(self, layout: Layout | None) -> _Version:
        if (version := self._versions.get(layout)) is None:
            context = self.context
            if layout is not None:
                context = context._replace(layout=layout, findings=Findings())
                context.findings.rewrites = self._given.findings.rewrites
            version = self._versions.setdefault(layout, _Version(context))
        return version

    def _with_first_settings(self) -> AbstractContextManager[None]:
        """Restore JAX's settings, such as the mesh and 64-bit mode, to what they were for the first pass.

        `explain()` may ask for a later stage after the `with` blocks around the call have ended.
        """
        if self._settings is None:
            with core.set_current_trace(core.eval_trace):
                self._settings = settings.capture()
        return settings.restored(self._settings)

    def _build(self, graph: Graph, placement: Placement, options: CompileOptions) -> Executable:
        return Executable.around(missing_lowering, graph, self.context.target, placement, options)

    def transformable(self) -> Executable:
        """The executable that has all the graph's derivative rules, as a transformation needs."""
        if self._transformable is None:
            self._transformable = self._build(self._after(Stage.KERNELS, None), self.placement, self.options)
            self.latest = self.latest or self._transformable
        return self._transformable

    def _layout(self, args: Sequence[Any]) -> Layout | None:
        return None if self._for_meshes is None else Layout.of(args, self.placement)

    @functools.cached_property
    def _for_meshes(self) -> Graph | None:
        """What the passes start from if they are told a layout. None if the graph cannot have one."""
        if (mesh := self.context.target.mesh) is None or not self.options.optimize:
            return None
        if has_symbols([var.aval for var in self.recorded.inputs]):  # as in an export for all sizes
            return None
        with _lock, self._with_first_settings():
            return without_mesh_types(self.after(Stage.REWRITES), mesh)

    def executable(self, args: Sequence[Any]) -> Executable:
        """The executable that evaluates the graph on these arrays, or on arrays of these types."""
        with _lock, core.set_current_trace(core.eval_trace):
            if (version := self._version(layout := self._layout(args))).executable is None:
                is_limited = self.options.memory_limit is not None
                version.executable = self.fitted(args) if is_limited else self._unlimited(layout)
                self.latest, self._latest_layout = version.executable, layout
            return version.executable

    def _unlimited(self, layout: Layout | None) -> Executable:
        version, optimise = self._version(layout), functools.partial(self._after, Stage.EVALUATION, layout)
        graph, self.is_from_cache = graph_cache.cached(self.after(Stage.REWRITES), version.context, optimise)
        if layout is None and graph is version.graphs.get(Stage.KERNELS):
            return self.transformable()
        # One operator that cannot be compiled would send the whole of a rolled loop to the interpreter.
        executable = self._build(graph, self.placement, self.options)
        return executable if executable.whole else self.transformable()

    def fitted(self, args: Sequence[Any], measure: Measure | None = None) -> Executable:
        """An executable that keeps to the memory limit, by `measure` or else by XLA's account."""
        layout = self._layout(args)

        def build(graph: Graph, placement: Placement, options: CompileOptions) -> Executable:
            context = self._version(layout).context._replace(findings=Findings())
            return self._build(run_passes(graph, Stage.KERNELS, context), placement, options)

        fitter = Fitter(build, self.placement, self.options, args, self.context.target, measure)
        fitted = fitter.fit(self._after(Stage.OPTIMISATIONS, layout))
        self.limit_notes = fitted.notes
        return fitted.executable

    def jitted(self, args: Sequence[Any]) -> Any:
        """A `jax.jit` of the program, to trace, lower or export. No part of it may be interpreted."""
        whole = (executable := self.executable(args)).whole
        assert whole is not None
        if self.options.memory_limit is not None or executable is self._transformable:
            return whole.function
        # Whoever gets this may differentiate it, and the last stage of passes may have lost the rules.
        run = jax.custom_jvp(whole.function.__wrapped__)
        with_rules = lambda *args: self.transformable().runners[0].function.__wrapped__(*args)
        run.defjvp(lambda primals, tangents: jax.jvp(with_rules, primals, tangents))
        return self.placement.jit(run, self.recorded.name, **self.options.for_xla)

    def without_kernels(self) -> Any:
        """A `jax.jit` of the graph as it is optimised for any platform, and for any layout on a mesh."""
        return (
            self.for_target(self.context.target._replace(platform=None)).transformable().runners[0].function
        )

    def run(self, args: Sequence[Any]) -> Sequence[Any]:
        """Call the program.

        With nothing active around the call, the optimised executable runs. A mode or a backend that watches
        the call gets the graph as it was recorded. A transformation, such as `jax.grad`, gets the executable
        that has kept its derivative rules.
        """
        if self.options.shard and (self._given.ambient or not isinstance(core.current_trace(), Scope)):
            program, args = self.sharded(args)
            if program is not self:
                return program.run(args)
        if core.is_evaluating():
            return self._evaluate(args)
        if self._given.ambient is not None:  # the passes have applied it
            with core.set_current_trace(core.eval_trace):
                return self._evaluate(args)
        trace = core.current_trace()
        if isinstance(trace, Scope) and (trace.watches(args) or trace.state.backend):
            return self._for_a_scope(Key.PreDispatch in trace.keys)(*args)  # type: ignore[no-any-return]
        return self.transformable()(*args)

    @property
    def compiled_call(self) -> Callable[..., Sequence[Any]] | None:
        """The compiled function that the latest call ran, for calling it directly with like arguments.

        None before the first call, and if any part of the program is interpreted.
        """
        version = self._versions.get(self._latest_layout)
        found = version and version.checked
        return found.evaluate if found and not found.reasons and not self.across_devices else None

    def _evaluate(self, args: Sequence[Any]) -> Sequence[Any]:
        version = self._version(layout := self._layout(args))
        executable = version.checked
        try:
            if executable is None:
                with _lock:
                    executable = version.checked = version.checked or self._lowered(args, version)
            self.latest, self._latest_layout = executable, layout
            return executable.evaluate(*args)
        except ValueError as error:  # JAX raises this one before it runs anything
            is_placed = self.placement.has_shardings or self.options.device
            is_mixed = executable is not None and executable.reasons
            if is_placed or is_mixed or not str(error).startswith("Received incompatible devices"):
                raise
        # Each operator may be on one device although the graph is not. If not, this raises as eager JAX does.
        fallback = self.transformable().interpreted("its arrays are on different devices")
        results = fallback(*args)
        self.across_devices = fallback
        return results

    def _lowered(self, args: Sequence[Any], version: _Version) -> Executable:
        """An executable that is known to lower. This runs nothing, and the first call reuses the lowering."""
        executable, failure = self.executable(args), None
        if executable.whole is not None:
            devices = {arg.sharding for arg in args if type(arg) is core.ConcreteArray and arg.committed}
            layout = version.context.layout
            try:
                may_be_cut = self._may_run_in_blocks(layout) and (layout is not None or len(devices) < 2)
                if may_be_cut and (blocks := executable.in_blocks(layout)):
                    # Without shardings, committed arrays need other executables than those for their types.
                    lower_together(blocks.kernels, compiles=layout is not None or not devices)
                    return blocks
                executable.evaluate.lower(*args)  # type: ignore[attr-defined]
                return executable
            except NotImplementedError as error:
                failure = error
        graph, target = self._after(Stage.KERNELS, None), self.context.target
        regrouped = Executable.around(failing_lowering, graph, target, self.placement, self.options)
        if regrouped.whole is not None:  # no one operator is at fault
            regrouped = regrouped.interpreted(f"JAX cannot lower the graph: {failure}")
        self._transformable = version.executable = regrouped
        return regrouped

    def _may_run_in_blocks(self, layout: Layout | None) -> bool:
        """Given shardings and XLA's account of the memory are for the program as a whole.

        So is the schedule on a mesh of accelerators, where one layer's collectives run during another's work.
        """
        target = self.context.target
        if not self.options.optimize or self.options.memory_limit is not None or self.placement.has_shardings:
            return False
        if target.mesh is None:
            return target.backend is not Key.XLA
        return layout is not None and target.backend is Key.CPU and not target.mesh.explicit_axes

    def _for_a_scope(self, with_composites: bool) -> Any:
        """The graph as recorded, in a `jit` for the scope to enter. A `jit` cannot return a mutable array."""
        if with_composites not in self._for_scopes:
            graph = recognise(self.after(Stage.REWRITES)) if with_composites else self.after(Stage.REWRITES)
            run = lambda *args: interpret(graph, args)
            body = run if graph._returns_refs else self.placement._replace(donated=()).jit(run, graph.name)
            self._for_scopes.setdefault(with_composites, body)
        return self._for_scopes[with_composites]
