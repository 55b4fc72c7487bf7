"""Running a function so that nothing is left changed: not its NNX state, its mutable arrays or its plans."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from tracedispatch._jax import core
from tracedispatch.capture.state.call import Call, Caller, StaticArg, check_callable
from tracedispatch.capture.state.changes import Changes
from tracedispatch.dispatch.context import context
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.with_values import call_with_values
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.recording import record_if_possible
from tracedispatch.jit.executor import temporary_plans
from tracedispatch.modes.mode import Mode
from tracedispatch.modules.paths import naming_modules

Outcome = tuple[list[Any], Changes]
"""A function's outputs, which include the state that it updates, and what they mean."""


class DryRun:
    """One call that a tool looks at."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self._contents: dict[int, tuple[Any, Any]] = {}
        self.keep(call.leaves)

    @property
    def has_values(self) -> bool:
        return jax.ShapeDtypeStruct not in map(type, self.call.leaves)

    def need_values(self, tool: str) -> None:
        if not self.has_values or any(isinstance(leaf, core.Tracer) for leaf in self.call.leaves):
            raise TypeError(f"{tool} runs {self.call.name}, so it needs real arrays, not shapes or tracers.")

    @functools.cached_property
    def recorded(self) -> tuple[Graph, Changes] | None:
        """None if the function reads values."""
        if (recorded := record_if_possible(self.call)) is not None:
            self.keep(const.value for const in recorded[0].constants)
        return recorded

    def run(self, leaves: Sequence[Any] | None = None) -> Outcome:
        """Call the function itself. Do so under a mode, where nothing is donated."""
        with _Keeping(self):
            return self.call.run(call_with_values, self.call.leaves if leaves is None else leaves)

    def keep(self, values: Iterable[Any]) -> None:
        """Remember what the mutable arrays among `values` hold now."""
        for value in values:
            if core.is_ref(value) and id(value) not in self._contents:
                with core.set_current_trace(core.eval_trace):
                    self._contents[id(value)] = value, value[...]

    def restore(self) -> None:
        with core.set_current_trace(core.eval_trace):
            for ref, contents in self._contents.values():
                with contextlib.suppress(RuntimeError):  # the function made it, and has frozen it
                    ref[...] = contents

    def result(self, outputs: Sequence[Any], changes: Changes) -> Any:
        return changes.result_alone(outputs, self.call.objects())


class _Keeping(Mode):
    def __init__(self, dry: DryRun) -> None:
        self._dry = dry

    def dispatch(self, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        self._dry.keep(args)
        return op(*args, **params)


@contextlib.contextmanager
def dry_run(
    tool: str, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Iterator[DryRun]:
    """Within this scope NNX modules have paths. A Python number among the arguments stays one."""
    check_callable(fn, tool)
    as_it_is = lambda arg: StaticArg(arg) if type(arg) in (int, float) else arg
    dry = DryRun(Caller(fn, keyed=False)([*map(as_it_is, args)], {k: as_it_is(v) for k, v in kwargs.items()}))
    token = temporary_plans.set({})
    try:
        with naming_modules(dry.call.modules()):
            yield dry
    finally:
        temporary_plans.reset(token)
        dry.restore()


def output_names(call: Call, changes: Changes, count: int) -> list[str]:
    """How the user's code would reach each output, as in `result[0]` or `model.linear.kernel`."""
    names = [f"output {number}" for number in range(count)]
    holders = call.holder_names()
    for holder, _, outputs in changes.outputs_by_key():
        for number in outputs:
            names[number] = holders[holder]
    skeleton = changes.result_tree.unflatten([object() for _ in changes.result_leaves])
    for (path, _), leaf in zip(jax.tree.leaves_with_path(skeleton), changes.result_leaves):
        for index, number in enumerate(numbers := sorted(changes.outputs_in(leaf))):
            names[number] = "result" + jax.tree_util.keystr(path) + f" (array {index})" * (len(numbers) > 1)
    return names


class Site(NamedTuple):
    """Where an operator was called."""

    op: str
    module: str
    source: str | None
    phase: str
    iteration: tuple[int | None, ...]

    @staticmethod
    def here(op: Operator) -> Site:
        where = context()
        return Site(op.name, where.module, where.source, where.phase, where.iteration)

    def __str__(self) -> str:
        parts = (
            self.module and f"in {self.module}",
            self.source and f"at {os.path.basename(self.source)}",
            f"in the {self.phase} pass",
            self.iteration and f"on iteration {', '.join(map(str, self.iteration))}",
        )
        return " ".join([self.op, *(part for part in parts if isinstance(part, str) and part)])


def enclosing(path: str) -> list[str]:
    """A module's path and those of the modules around it, from the root, whose path is ""."""
    names = path.split("/") if path else []
    return ["/".join(names[:count]) for count in range(len(names) + 1)]
