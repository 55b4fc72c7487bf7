"""The one list of passes that a graph goes through on its way to XLA.

A pass is a function from a graph and a `Context` to a graph, and returns its argument if it changes nothing.
It is written for one graph: `run_passes` applies it inside loops, branches, checkpoints and `shard_map`s too.
"""

from __future__ import annotations

import contextlib
import enum
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax.mesh_types import with_automatic_axes
from tracedispatch.autodiff.recomputation import recompute_pointwise
from tracedispatch.autodiff.rederivation import rederive
from tracedispatch.compile.kernel_selection import Chosen, offer_to_kernels
from tracedispatch.compile.options import CompileOptions
from tracedispatch.compile.rolling import roll_loops
from tracedispatch.compile.sharded_kernels import shard_kernels
from tracedispatch.compile.shardings import Layout, pin_shardings, slices_a_split_axis, with_shardings
from tracedispatch.dispatch.autocast import casts_whole
from tracedispatch.dispatch.guards import within
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.state import Ambient
from tracedispatch.dispatch.table import registry
from tracedispatch.dispatch.target import Target
from tracedispatch.graph.bodies import everywhere
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.memory.losses import chunk_losses, chunk_split_losses, logit_matmuls
from tracedispatch.rewrite import cleanup
from tracedispatch.rewrite.inlining import inline_calls, unroll_loops
from tracedispatch.rewrite.recognition import Composites, recognise_in
from tracedispatch.rewrite.rewriting import Log, Rewriting
from tracedispatch.rewrite.search import compiling_for


class Stage(enum.IntEnum):
    """A stretch of the list. The graph at the end of each is kept, because something needs it."""

    REWRITES = 1
    """Ends in what a mode around the call sees."""
    GRADIENTS = 2
    """Ends in the graph in which `explain()` looks for what was nearly recognised."""
    OPTIMISATIONS = 3
    """Ends in the graph from which the search under a `memory_limit` starts."""
    KERNELS = 4
    """Ends in what a transformation around the call, such as `jax.grad`, gets."""
    EVALUATION = 5
    """Ends in what XLA compiles. These passes keep a graph's values, but may lose its derivative rules."""


class Findings:
    """What the passes tell `explain()`."""

    def __init__(self) -> None:
        self.sizes: list[tuple[str, int]] = []
        """Each pass that changed the graph, with the number of nodes after it."""
        self.memory: list[str] = []
        self.loops: list[str] = []
        self.rewrites: Log = Counter()
        self.added_kernels: Chosen = {}
        """What the operators got from a backend of `td.use_backend`."""


class Context(NamedTuple):
    """All that a pass may know beside its graph."""

    target: Target
    options: CompileOptions
    findings: Findings
    ambient: Ambient | None = None
    """The `td.autocast` and `td.use_backend` around the call."""
    rewriting: Rewriting | None = None
    layout: Layout | None = None
    """Known only for a program that is evaluated on a mesh. Its graph has no explicit axes."""
    is_pinned: bool = False
    """Whether the graph already has a sharding constraint after each of its matmuls."""

    @property
    def is_autocast(self) -> bool:
        return self.ambient is not None and self.ambient.policy is not None


Run = Callable[[Graph, Context], Graph]
Condition = Callable[[Context], bool]


def optimises(context: Context) -> bool:
    """The condition of most passes."""
    return bool(context.options.optimize)


def optimises_for(backend: Key) -> Condition:
    """The condition of a pass that prepares a graph for one backend's kernels, on a single device."""
    return lambda context: _on_one_device(context) and context.target.backend is backend


class Pass(NamedTuple):
    name: str
    stage: Stage
    run: Run
    when: Condition = optimises
    in_bodies: bool = True
    """False for a pass that must see a body together with the graph around it, and so enters it itself."""


def _simple(stage: Stage, transform: Callable[[Graph], Graph]) -> Pass:
    return Pass(transform.__name__, stage, lambda graph, _: transform(graph))


def _apply_rewrites(graph: Graph, context: Context) -> Graph:
    assert context.rewriting is not None
    return context.rewriting.apply(graph, context.findings.rewrites)


def _recognise(graph: Graph, context: Context) -> Graph:
    """Autocast must still see the parts of a composite that it does not cast as a whole."""
    return recognise_in(graph, Composites(lambda op, _: not context.is_autocast or casts_whole(op)))


def _apply_ambient(graph: Graph, context: Context) -> Graph:
    """Trace the graph again under the autocast policy and the backend that are in force around the call."""
    ambient = context.ambient
    assert ambient is not None
    if ambient.selection is not None:
        note = lambda *choice: context.findings.added_kernels.setdefault(choice)
        ambient = ambient._replace(selection=ambient.selection._replace(note=note))
    new = from_jaxpr(jaxprs.stage(within(ambient, graph), [var.aval for var in graph.inputs]))
    return Graph(new.inputs, new.nodes, new.outputs, graph.name)


def _on_one_device(context: Context) -> bool:
    return optimises(context) and context.target.mesh is None and context.target.backend is not Key.XLA


def _knows_shardings(context: Context) -> bool:
    return context.layout is not None


def _pin_shardings(graph: Graph, context: Context) -> Graph:
    assert context.layout is not None
    return pin_shardings(graph, context.target, context.layout)


def _chunk_split_losses(graph: Graph, context: Context) -> Graph:
    target, notes = context.target, context.findings.memory
    mesh = target.mesh
    assert context.layout is not None and mesh is not None
    chunk = lambda each, splits: chunk_split_losses(each, splits, mesh, target.backend, notes)
    return with_shardings(graph, target, context.layout, logit_matmuls, chunk)


def _roll_split_loops(graph: Graph, context: Context) -> Graph:
    """A loop that steps along a split axis stays unrolled, since each iteration would gather that axis."""
    assert context.layout is not None
    notes: list[str] = []
    rolled = everywhere(graph, lambda each: roll_loops(each, notes))
    if rolled is graph or slices_a_split_axis(rolled, context.target, context.layout):
        return graph
    context.findings.loops += notes
    return rolled


def _shard_kernels(graph: Graph, context: Context) -> Graph:
    assert context.layout is not None
    return shard_kernels(graph, context.target, context.layout)


PASSES: list[Pass] = [
    Pass("inline_calls", Stage.REWRITES, lambda graph, _: inline_calls(graph), lambda _: True, False),
    Pass("apply_rewrites", Stage.REWRITES, _apply_rewrites, lambda c: c.rewriting is not None, False),
    Pass(
        "pin_shardings",
        Stage.GRADIENTS,
        _pin_shardings,
        lambda c: _knows_shardings(c) and not c.is_pinned,
        in_bodies=False,
    ),
    Pass(
        "rederive",
        Stage.GRADIENTS,
        lambda graph, _: rederive(graph),
        lambda c: optimises(c) and not c.is_autocast,
        in_bodies=False,
    ),
    _simple(Stage.OPTIMISATIONS, unroll_loops),
    Pass("recognise", Stage.OPTIMISATIONS, _recognise),
    _simple(Stage.OPTIMISATIONS, cleanup.clean_up),
    Pass("apply_ambient", Stage.OPTIMISATIONS, _apply_ambient, lambda c: c.ambient is not None, False),
    Pass(
        "chunk_losses",
        Stage.OPTIMISATIONS,
        lambda graph, c: chunk_losses(graph, c.target.backend, c.findings.memory),
        _on_one_device,
    ),
    Pass("chunk_split_losses", Stage.OPTIMISATIONS, _chunk_split_losses, _knows_shardings, in_bodies=False),
    Pass(
        "recompute_pointwise",
        Stage.OPTIMISATIONS,
        lambda graph, _: recompute_pointwise(graph),
        # The search under a limit chooses for itself what to recompute.
        lambda c: optimises(c) and not c.is_autocast and c.options.memory_limit is None,
    ),
    Pass(
        "offer_to_kernels",
        Stage.KERNELS,
        lambda graph, c: offer_to_kernels(graph, c.target.backend),
        _on_one_device,
    ),
    Pass("shard_kernels", Stage.KERNELS, _shard_kernels, _knows_shardings, in_bodies=False),
    Pass(
        "roll_loops", Stage.EVALUATION, lambda graph, c: roll_loops(graph, c.findings.loops), _on_one_device
    ),
    Pass("roll_split_loops", Stage.EVALUATION, _roll_split_loops, _knows_shardings, in_bodies=False),
]


def register_pass(
    *, before: str, when: Condition = optimises, in_bodies: bool = True
) -> Callable[[Run], Run]:
    """Decorator that adds a pass to the list, just ahead of the one named `before` and in its stage."""

    def register(run: Run) -> Run:
        names = [each.name for each in PASSES]
        if before not in names:
            raise ValueError(f"There is no pass called {before!r}. The passes are {', '.join(names)}.")
        at = names.index(before)
        PASSES.insert(at, Pass(run.__name__, PASSES[at].stage, run, when, in_bodies))
        registry.note_change()
        return run

    return register


@contextlib.contextmanager
def _compiling_for(target: Target) -> Iterator[None]:
    token = compiling_for.set(target)
    try:
        yield
    finally:
        compiling_for.reset(token)


def run_passes(graph: Graph, stage: Stage, context: Context) -> Graph:
    """`graph` after the passes of one stage."""
    axes = with_automatic_axes() if context.layout else contextlib.nullcontext()
    with core.set_current_trace(core.eval_trace), axes, _compiling_for(context.target):
        for each in PASSES:
            if each.stage is stage and each.when(context):
                transform = lambda graph, run=each.run: run(graph, context)
                if (new := everywhere(graph, transform) if each.in_bodies else transform(graph)) is not graph:
                    context.findings.sizes.append((each.name, len(new.nodes)))
                graph = new
    return graph
