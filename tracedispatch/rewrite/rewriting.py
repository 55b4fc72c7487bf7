"""Applying users' rewrites, and noting where each fired and why it did not."""

from __future__ import annotations

import contextlib
import contextvars
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from typing import Any, NamedTuple

import jax

from tracedispatch._jax import core
from tracedispatch._jax.source import error_summary, scope_names
from tracedispatch.dispatch.context import REWRITTEN
from tracedispatch.dispatch.operator import is_composite
from tracedispatch.dispatch.results import ResultError
from tracedispatch.display.units import counted
from tracedispatch.graph.bodies import map_bodies
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Node, Var, named
from tracedispatch.rewrite.cleanup import remove_dead_code
from tracedispatch.rewrite.patterns import UNWANTED, Match
from tracedispatch.rewrite.recognition import (
    Composites,
    Replacement,
    Replacements,
    Round,
    find,
    replace,
    stage,
)
from tracedispatch.rewrite.rewrite import Rewrite, UsersPattern
from tracedispatch.rewrite.search import Search
from tracedispatch.rewrite.views import sources

_SHOWN_MISSES = 4


class Event(NamedTuple):
    rewrite: Rewrite
    fired: bool
    text: str
    """The line at which it fired, or where and why it did not."""
    is_close: bool = True
    """False for a near miss that has another operator than the pattern."""


Log = Counter[Event]


def _is_rewritten(node: Node) -> bool:
    return REWRITTEN in scope_names(node.origin.name_stack.stack)


class _Round:
    """A search for one rewrite."""

    def __init__(self, pattern: UsersPattern, graph: Graph) -> None:
        self.rewrite, self._pattern = pattern.rewrite, pattern
        self._examples = pattern.examples(graph)
        self.fired: list[Node] = []
        self.misses: dict[Node, tuple[str, bool]] = {}

    def at(self, node: Node, search: Search, taken: Set[Node]) -> Replacement | None:
        if _is_rewritten(node):
            return None
        for result in (var for var in node.outputs if search.users[var] and core.is_array_type(var.aval)):
            if found := self._ending_in(result, search, taken):
                self.fired.append(node)
                return found
        return None

    def _ending_in(self, result: Var, search: Search, taken: Set[Node]) -> Replacement | None:
        reasons, fingerprint = [], search.fingerprints.of(result)
        for example in (each for each in self._examples if each.fits(fingerprint)):
            for found in self._pattern.matches(example, result, search.constants):
                outcome = found if isinstance(found, str) else self._replacement(found, search, taken)
                if not isinstance(outcome, str):
                    return outcome
                # What stood in the way of a true match says more than a wrong guess at the arguments.
                reasons.append((isinstance(found, str) and not found.startswith(UNWANTED), outcome))
        first, root = next(iter(self._examples), None), result.producer
        assert root is not None
        if reasons:
            self.misses[root] = min(reasons, key=lambda reason: reason[0])[1], True
        elif first and len(first.operators) > 1 and (difference := first.near_miss(result, search.constants)):
            self.misses[root] = difference, False
        return None

    def _replacement(self, found: Match, search: Search, taken: Set[Node]) -> Replacement | str:
        if users := search.outside_users(found):
            if any(user and user.origin.is_backward for user in users):
                return "a backward pass uses a value inside it; td.grad rewrites before it differentiates"
            return f"{named(users[0]) if users[0] else 'the result'} uses a value inside it"
        if not (taken.isdisjoint(found.inner) and search.is_whole(found)) or any(
            map(_is_rewritten, found.inner)
        ):
            return "it overlaps another match"
        declined: list[bool] = []

        def build(*arrays: Any) -> Any:
            with jax.named_scope(REWRITTEN):
                declined.append((out := found.build(*arrays)) is NotImplemented)
                return out if declined[0] else self._checked(out, found)

        if staged := stage(found._replace(build=build)):
            return Replacement(found, staged, found.root.origin)
        types = ", ".join(core.describe(atom.aval) for atom in found.inputs)
        return (
            f"its replacement declined {types}"
            if declined[0]
            else "its replacement is sharded in another way"
        )

    def _checked(self, out: Any, found: Match) -> Any:
        wanted = found.root.outputs[found.result].aval
        got = core.typeof(out) if core.is_array_like(out) else None
        if got is None or (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            what = core.describe(got) if got else "None" if out is None else f"a {type(out).__name__}"
            raise ResultError(
                f"The replacement of the rewrite {self.rewrite.name} returned {what} for "
                f"{', '.join(core.describe(atom.aval) for atom in found.inputs)} "
                f"({found.root.origin.line or 'unknown line'}), where its pattern gives "
                f"{core.describe(wanted)}. It must return the same shape and dtype, or else NotImplemented."
            )
        return core.match_varying(core.match_weak_type(core.as_array(out), wanted), wanted)


class Rewriting:
    """The rewrites of one plan. Their functions are traced anew for each plan, as the user's own is."""

    def __init__(self, rewrites: Sequence[Rewrite]) -> None:
        self._patterns = [UsersPattern(rewrite) for rewrite in rewrites]
        self.before_derivatives: Log = Counter()
        """What happened inside `td.grad`, whose graphs are rewritten while the function is recorded."""

    def find(self, graph: Graph, log: Log, then: Sequence[Round] = ()) -> Replacements:
        """The matches of each rewrite in turn, and `then` of other rounds. The graph has no dead code."""
        rounds = [_Round(pattern, graph) for pattern in self._patterns]
        replacements = find(graph, [*rounds, *then])
        fired = {node for each in rounds for node in each.fired}
        hidden = fired.union(*(replacements[root].match.inner for root in fired))
        line = lambda node: node.origin.line or "unknown line"
        for each in rounds:
            log.update(Event(each.rewrite, True, line(node)) for node in reversed(each.fired))
            for node, (reason, is_close) in reversed(each.misses.items()):
                if node not in hidden and hidden.isdisjoint(
                    atom.producer for atom in sources(node.outputs[0])
                ):
                    log[Event(each.rewrite, False, f"{line(node)}, because {reason}", is_close)] += 1
        return replacements

    def apply(self, graph: Graph, log: Log) -> Graph:
        """`graph` with the rewrites applied, in its bodies too. It is returned itself if none fires."""
        live = remove_dead_code(graph)
        # A pattern that calls a composite fits it however it is written.
        examples = (example for pattern in self._patterns for example in pattern.examples(live))
        called = {node.op for example in examples for node in example.graph.nodes if is_composite(node.op)}
        sought = live
        if called:
            sought = replace(
                live, find(live, [Composites(lambda op, root: op in called, across_modules=True)])
            )
        replaced = replace(sought, self.find(sought, log), lambda node: self._within(node, log))
        return graph if replaced is sought else replaced

    def _within(self, node: Node, log: Log) -> Node:
        """`node` with its bodies rewritten, unless it is part of a replacement."""
        if _is_rewritten(node):
            return node
        return map_bodies(node, lambda body: self.apply(body, log), with_constants=True)

    def describe(self, log: Log) -> Iterator[str]:
        for pattern in self._patterns:
            rewrite = pattern.rewrite
            own = [(event, count) for event, count in log.items() if event.rewrite is rewrite]
            for event, count in own:
                if event.fired:
                    yield f"{rewrite.name} fired {counted(count, 'time')} at {event.text}"
            misses = sorted(
                (event for event, _ in own if not event.fired), key=lambda event: not event.is_close
            )
            yield from (f"{rewrite.name} did not fire at {event.text}" for event in misses[:_SHOWN_MISSES])
            if len(misses) > _SHOWN_MISSES:
                yield f"{rewrite.name} has {len(misses) - _SHOWN_MISSES} more near misses"
            if not own and (failure := pattern.never_traced):
                yield f"{rewrite.name} needs example=, since it raises {error_summary(failure)}"
            elif not own:
                yield f"{rewrite.name} did not fire, because nothing in the graph is like its pattern"


class _InForce(NamedTuple):
    rewriting: Rewriting
    log: Log


in_force: contextvars.ContextVar[_InForce | None] = contextvars.ContextVar("rewrites", default=None)
"""The rewrites of the innermost `td.jit` function that is being recorded, for a `td.grad` in it."""
will_be_optimised = contextvars.ContextVar("will_be_optimised", default=False)
"""Whether that function's graph will get the passes for gradients, so that `td.grad` may rely on them."""


@contextlib.contextmanager
def recording_for(rewriting: Rewriting | None, *, optimised: bool = False) -> Iterator[None]:
    """Make the rewrites known to `td.grad`. JAX caches traced bodies, so these get separate caches."""
    log: Log = Counter()
    token = in_force.set(_InForce(rewriting, log) if rewriting else None)
    optimised_token = will_be_optimised.set(optimised)
    try:
        if rewriting is None:
            yield
        else:
            with core.separate_tracing_caches(f"rewrites {[p.rewrite._serial for p in rewriting._patterns]}"):
                yield
            rewriting.before_derivatives |= log
    finally:
        in_force.reset(token)
        will_be_optimised.reset(optimised_token)
