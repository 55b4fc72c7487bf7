"""What an executor has done: as data for `debug_state()`, and in words for `explain()`."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from tracedispatch.capture.control_flow.steps import Guard, RunsPython, Step, branches_under
from tracedispatch.capture.plan import Plan
from tracedispatch.capture.regions import Region
from tracedispatch.compile.executable import Runner
from tracedispatch.compile.passes import Stage
from tracedispatch.compile.program import Program
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import DefinedOperator
from tracedispatch.display.reports import Column, Table, as_html, view
from tracedispatch.display.units import counted
from tracedispatch.graph.bodies import walk
from tracedispatch.graph.graph import Graph
from tracedispatch.jit.executor import Executor
from tracedispatch.native import calls as native
from tracedispatch.rewrite.inlining import inline_calls
from tracedispatch.rewrite.search import explainers

if TYPE_CHECKING:
    from tracedispatch.compile.auto_sharding import Choice

_LISTED = 12


@dataclasses.dataclass(frozen=True)
class GroupState:
    graph: Graph = dataclasses.field(repr=False)
    key: int | None
    """Its key in the kernel cache, for `td.run_fallback`. None if it is interpreted."""
    reasons: tuple[str, ...]
    """Why it is interpreted."""


@dataclasses.dataclass(frozen=True)
class GuardState:
    line: str | None
    outcomes: tuple[Hashable, ...]
    failures: int
    remaining_bailout_depth: int


@dataclasses.dataclass(frozen=True)
class PlanState:
    inputs: str
    cause: str
    """What made a new plan necessary, such as a new shape. Empty for the first plan."""
    level: int
    """1 for one graph, 2 for segments between guards, and 3 if the function itself runs on some branch."""
    calls: int
    python_runs: int
    groups: tuple[GroupState, ...]
    """The distinct fusion groups that have been prepared."""
    guards: tuple[GuardState, ...]
    fallbacks: tuple[str, ...]
    updates: tuple[str, ...]
    guarded: tuple[str, ...] = ()
    """The Python variables and attributes that the plan guards, or takes as inputs."""


@dataclasses.dataclass(frozen=True)
class DebugState:
    plans: tuple[PlanState, ...]
    cached_segments: int
    general_graphs: tuple[Graph, ...] = dataclasses.field(repr=False)
    """With `dynamic=` or `pad=`, the graphs whose sizes are symbols."""


def debug_state(executor: Executor) -> DebugState:
    plans = tuple(map(plan_state, executor.plans))
    return DebugState(plans, len(executor.segments), tuple(_general_graphs(executor)))


def _general_graphs(executor: Executor) -> list[Graph]:
    return [*executor.symbolic_graphs.graphs, *(executor.padded.graphs.graphs if executor.padded else ())]


def plan_state(plan: Plan) -> PlanState:
    programs = _segments(plan)
    runners = {runner.kernel or runner: runner for program in programs for runner in _runners(program)}
    groups = [
        GroupState(r.group.graph, r.kernel.key if r.kernel else None, r.group.reasons)
        for r in runners.values()
    ]
    guards = [GuardState(g.line, (*g.branches,), g.failures, max(g.next_depth, 0)) for g in _guards(plan)]
    python = list(_python_reasons(plan))
    on_host = [f"{call} runs on the CPU" for each in programs if each.latest for call in each.latest.on_host]
    return PlanState(
        plan.facts.summary,
        plan.cause,
        3 if python or not (plan.whole or plan.root) else 2 if guards else 1,
        plan.calls,
        plan.python_runs,
        tuple(groups),
        tuple(guards),
        tuple(dict.fromkeys([*python, *on_host, *(reason for group in groups for reason in group.reasons)])),
        tuple(plan.updates),
        tuple(_guarded(plan)),
    )


def _runners(program: Program) -> list[Runner]:
    return [runner for each in (program.latest, program.across_devices) if each for runner in each.runners]


def _guards(plan: Plan) -> list[Guard]:
    return [b.end for b in branches_under(plan.top) if isinstance(b, Step) and isinstance(b.end, Guard)]


def _segments(plan: Plan) -> list[Program]:
    if plan.whole is not None:
        return _as_sharded([plan.whole.segment])
    works = [b.work for b in branches_under(plan.top) if isinstance(b, Step) and b.work is not None]
    has_run = lambda program: program.latest or program.choices
    used = (w.shared.segment if w.shared and has_run(w.shared.segment) else w.own for w in works)
    inner = [
        segment for region in _regions(plan) for each in region.executor.plans for segment in _segments(each)
    ]
    return _as_sharded(dict.fromkeys([*used, *(inner or plan.python.last_segments)]))


def _as_sharded(programs: Iterable[Program]) -> list[Program]:
    return [x for each in programs for x in [choice.program for choice in each.choices] or [each]]


def _regions(plan: Plan) -> list[Region]:
    return plan.python.regions.regions if plan.python.regions and plan.python.prefers_regions else []


def _python_reasons(plan: Plan) -> Iterable[str]:
    reasons = [branch.reason for branch in branches_under(plan.top) if isinstance(branch, RunsPython)]
    spent = (plan.exhausted(guard) for guard in _guards(plan) if guard.failures >= len(guard.branches))
    return dict.fromkeys([*reasons, *filter(None, spent)])


class Explanation(str):
    """A string that an interactive prompt shows without quotes, and a notebook shows as tables."""

    parts: Sequence[str | Table] = ()
    choices: Sequence[Choice] = ()

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        from tracedispatch.jit.sharding_report import picture

        return as_html(self.parts or [self]) + "".join(view(picture(each)) for each in self.choices)


def explain(executor: Executor) -> Explanation:
    plans = executor.plans
    if not plans:
        return Explanation(f"td.jit({executor.name}) has no plan yet: it makes one at the first call.")
    if all(plan_state(plan).level == 1 for plan in plans):
        runs = "once for each plan"
        if graphs := _general_graphs(executor):
            runs = "once for all sizes" if len(graphs) == 1 else f"once for each of {len(graphs)} graphs"
    elif any(plan_state(plan).level == 3 for plan in plans):
        runs = "on every call" if all(type(plan.root) is RunsPython for plan in plans) else "on some calls"
    else:
        runs = "once for each branch"
    lines = [f"td.jit({executor.name}): {counted(len(plans), 'plan')}. Python runs {runs}."]
    parts: list[str | Table] = [*lines]
    for number, plan in enumerate(plans, 1):
        title, rows = f"plan {number}, called {counted(plan.calls, 'time')}", list(_describe(plan))
        lines += [title, *(f"  {label + ':':<10} {text}" for label, text in rows)]
        parts.append(Table(title, [Column(""), Column("")], rows, len(rows)))
    explanation = Explanation("\n".join(lines))
    explanation.parts = parts
    explanation.choices = [x.choice for plan in plans for x in _segments(plan)[:_LISTED] if x.choice]
    return explanation


def _describe(plan: Plan) -> Iterator[tuple[str, str]]:
    if plan.cause:
        yield "cause", plan.cause
    yield "inputs", plan.facts.summary
    if plan.compiler.ambient:
        yield "scope", str(plan.compiler.ambient)
    yield from (("note", note) for note in plan.notes)
    if updates := list(plan.updates):
        more = f" and {len(updates) - _LISTED} more (see debug_state())" if len(updates) > _LISTED else ""
        yield "updates", ", ".join(updates[:_LISTED]) + more
    yield from _describe_state(plan)
    yield from _describe_guards(plan)
    yield from _describe_python(plan)
    segments = _segments(plan)
    yield from (("rewrite", text) for text in _describe_rewrites(plan, segments))
    for segment in segments[:_LISTED]:
        yield from _describe_segment(segment, alone=plan.whole is not None)
    for segment in segments[_LISTED:]:
        yield from (line for line in _describe_segment(segment, alone=False) if "because" in line[1])
    if len(segments) > _LISTED:
        yield "segments", f"{len(segments) - _LISTED} more"


def _guarded(plan: Plan) -> dict[str, str]:
    return {name: each.text for name, each in plan.facts.state.items() if each.text}


def _describe_state(plan: Plan) -> Iterator[tuple[str, str]]:
    settings = [f"{name} ({text})" for name, text in _guarded(plan).items()]
    if settings and type(plan.root) is not RunsPython:
        more = f" and {len(settings) - _LISTED} more (see debug_state())" if len(settings) > _LISTED else ""
        yield "guarded", ", ".join(settings[:_LISTED]) + more


def _describe_rewrites(plan: Plan, segments: Sequence[Program]) -> Iterator[str]:
    if (rewriting := plan.compiler.rewriting) is None:
        return
    if plan.needs_values or any(isinstance(b, RunsPython) and b.eagerly for b in branches_under(plan.top)):
        yield "none applies where the function runs eagerly"
    if segments:
        logs = (segment.findings.rewrites for segment in segments if segment.after(Stage.REWRITES))
        yield from rewriting.describe(sum(logs, rewriting.before_derivatives))


def _describe_guards(plan: Plan) -> Iterator[tuple[str, str]]:
    by_line: dict[tuple[str, str | None], list[Guard]] = {}
    for guard in _guards(plan):
        by_line.setdefault((guard.what, guard.line), []).append(guard)
    for (what, line), guards in by_line.items():
        outcomes = list(dict.fromkeys(outcome for guard in guards for outcome in guard.branches))
        seen = ", ".join(map(str, outcomes[:_LISTED])) + ", ..." * (len(outcomes) > _LISTED)
        places = f" at {len(guards)} points" if len(guards) > 1 else ""
        failures = counted(sum(guard.failures for guard in guards), "time")
        yield "guard", f"{what} ({line or 'unknown line'}){places}, seen as {seen}, failed {failures}"


def _describe_python(plan: Plan) -> Iterator[tuple[str, str]]:
    root = plan.root
    when = "on every call" if isinstance(root, RunsPython) else "on one branch"
    eager = {b.reason for b in branches_under(plan.top) if isinstance(b, RunsPython) and b.eagerly}
    for reason in _python_reasons(plan):
        yield "python", f"runs {'eagerly ' * (reason in eager)}{when}, because {reason}"
    if plan.needs_values:
        yield "python", f"runs inside jit, vmap and the like, because {plan.needs_values}"
    if regions := _regions(plan):
        yield from (("region", f"{region.lines} is compiled") for region in regions)
    elif plan.python.stores_arrays:
        yield "python", "runs eagerly, so that the arrays that it stores are real"
    elif plan.python.eager_is_quicker:
        yield "python", "runs eagerly, because its operators are too small to gain from segments"


def _describe_segment(program: Program, *, alone: bool) -> Iterator[tuple[str, str]]:
    yield "recorded" if alone else "segment", counted(len(inline_calls(program.recorded).nodes), "node")
    if program.choice is not None:
        from tracedispatch.jit.sharding_report import describe  # late, to keep the import short

        yield from describe(program.choice)
    elif program.options.shard and not program.chooses_shardings:
        yield (
            "mesh",
            "none is chosen, because there is one device or the arrays' types say how they are split",
        )
    if (executable := program.latest) is None:
        yield "runs", "not yet" if program.choice else "as recorded, inside a mode or another recording"
        return
    findings, backend = program.findings, executable.target.backend
    if program.is_from_cache:
        program.after(Stage.EVALUATION)  # for what the passes have to tell
        yield "cache", "the passes were skipped, because their result was in JAX's compilation cache"
    if alone:
        sizes = (f"{name} {size}" for name, size in findings.sizes if name != inline_calls.__name__)
        yield "passes", ", ".join(sizes) or "none changed it"
    found = Counter(node.op for node in walk(executable.graph.nodes))
    chosen = [choice for runner in executable.runners for choice in runner.chosen]
    for op, count in found.items():
        if isinstance(op, DefinedOperator):
            entries = dict.fromkeys(entry for owner, entry in chosen if owner is op)
            how = " or ".join(
                e.name if e.kind == "kernel" else "its decomposition" for e in entries if not e.left_out
            )
            yield "composite", f"{count} x {op.name}{f', by {how}' if how else ''}"
            yield from (
                ("kernels", f"{e.name} is left out, because {e.left_out}") for e in entries if e.left_out
            )
    if own := sorted(op.name for op, entry in findings.added_kernels if entry.kind == "kernel"):
        yield "backend", f"has kernels for {', '.join(own)}"
    if program.options.optimize:
        if backend is Key.CPU and isinstance(absence := native.chosen(), str):
            yield "kernels", f"the native ones are not used, because {absence}"
        for label, misses in explainers.items():
            yield from ((label, miss) for miss in dict.fromkeys(misses(program.after(Stage.GRADIENTS))))
    yield from (("memory", note) for note in (*findings.memory, *program.limit_notes))
    if program.options.memory_limit is not None and not program.limit_notes:
        yield "memory", "the limit is not applied until it is called outside any mode or transformation"
    yield from (
        ("loop", note) for note in findings.loops if executable.graph is not program.after(Stage.KERNELS)
    )
    platform = executable.target.platform_or_default.upper()
    for call in executable.on_host:
        yield "host", f"{call} runs on the CPU, because it has no lowering for {platform}"
    sharing = Counter(runner.kernel for runner in executable.runners)
    for runner in {runner.kernel or runner: runner for runner in _runners(program)}.values():
        size = counted(len(runner.group.graph.nodes), "node")
        size = f"{sharing[runner.kernel]} x {size}" if runner.kernel and sharing[runner.kernel] > 1 else size
        if runner.kernel is None:
            yield "group", f"{size} interpreted, because {'; '.join(runner.group.reasons)}"
        else:
            yield "group", f"{size} compiled by XLA for {executable.target}, key {runner.kernel.key}"
