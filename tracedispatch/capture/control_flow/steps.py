"""The tree of a plan, and replaying it. Each step runs a segment, then tests a guard or finishes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracedispatch._jax import core
from tracedispatch.capture.state.changes import Changes
from tracedispatch.compile.kernels import placed
from tracedispatch.compile.program import Program

Slots = dict[int, Any]
"""The values of a call so far, by number: its leaves, then the results of its operators."""


class HostOp(NamedTuple):
    """Arithmetic on Python numbers or NumPy arrays, which every call does in Python."""

    slot: int
    compute: Callable[[Slots], Any]
    kind: Hashable = None
    """What `kind_of` gave for its result when it was recorded."""


def kind_of(value: Any) -> Any:
    return (value.dtype, value.shape) if isinstance(value, np.ndarray) else type(value)


def run_on_host(ops: Sequence[HostOp], slots: Slots) -> bool:
    """False if an operation raises or gives another type than before. Then the function has to run."""
    try:
        for slot, compute, kind in ops:
            slots[slot] = value = compute(slots)
            if kind_of(value) != kind:
                return False
    except (ArithmeticError, ValueError, LookupError, TypeError):
        return False
    return True


class Shared(NamedTuple):
    """A segment that equal steps have in common, with this step's constants among its `arguments`."""

    segment: Program
    arguments: list[Any]
    gaps: tuple[int, ...]
    """Where the step's inputs go."""


class Work(NamedTuple):
    """A step's segment, with the slots that it reads and writes.

    `shared` is used for evaluation. Only `own` has this step's derivative rules and lines.
    """

    own: Program
    shared: Shared | None
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    effectful: bool

    def run(self, slots: Slots) -> None:
        inputs = [slots[slot] for slot in self.inputs]
        if self.shared is not None and core.is_evaluating():
            arguments = self.shared.arguments.copy()
            for gap, value in zip(self.shared.gaps, inputs):
                arguments[gap] = value
            results = self.shared.segment.run(arguments)
        else:
            results = self.own.run(inputs)
        slots.update(zip(self.outputs, results))


@dataclasses.dataclass(eq=False)
class Guard:
    """A decision that Python made from a value, with what followed each of its outcomes."""

    slot: int
    decide: Callable[[Any], Hashable]
    depth: int
    """The bailout depth of its first branch. Each further one has one less."""
    what: str = ""
    line: str | None = None
    branches: dict[Hashable, Branch] = dataclasses.field(default_factory=dict)
    failures: int = 0

    def outcome(self, value: Any) -> Hashable:
        try:
            return self.decide(value)
        except (ValueError, OverflowError):  # int(nan). The function is to meet that error itself
            return None

    @property
    def next_depth(self) -> int:
        return self.depth - len(self.branches)


class Constant(NamedTuple):
    value: Any


class Staged(NamedTuple):
    """A slot that holds a Python or NumPy value, of which the function returns a JAX array."""

    slot: int


Output = int | Constant | Staged


class Finish(NamedTuple):
    changes: Changes
    sources: Sequence[Output]
    shardings: Sequence[Any] | None

    def outputs(self, slots: Slots) -> Sequence[Any]:
        found = [slots[s] if isinstance(s, int) else _output(s, slots) for s in self.sources]
        return placed(found, self.shardings)


def _output(source: Constant | Staged, slots: Slots) -> Any:
    if isinstance(source, Staged):
        return core.as_array(slots[source.slot])
    return source.value.copy() if core.is_numpy(source.value) else source.value


class Step(NamedTuple):
    work: Work | None
    end: Guard | Finish
    frees: Sequence[int] = ()
    """The slots that Python no longer held at the guard."""
    signature: Hashable = None
    """What was recorded, to tell whether the function does the same when it runs again."""
    host: Sequence[HostOp] = ()
    """The arithmetic on Python numbers that comes before its work."""


class RunsPython(NamedTuple):
    """A branch on which the function runs at every call."""

    reason: str
    eagerly: bool = False


Branch = Step | RunsPython
_UNFORESEEN = RunsPython("its arithmetic on Python numbers failed or gave another type")


class Replay:
    """One call's path through a plan's tree."""

    def __init__(self, top: Guard, leaves: Sequence[Any]) -> None:
        self.slots: Slots = dict(enumerate(leaves))
        self.journal: list[tuple[Step, Any]] = []
        """The steps taken, each with the value that its guard tested."""
        self.guard = top
        self.outcome: Hashable = None

    @property
    def branch(self) -> Branch | None:
        return self.guard.branches.get(self.outcome)

    @property
    def had_effects(self) -> bool:
        return any(step.work is not None and step.work.effectful for step, _ in self.journal)

    def advance(self) -> Branch | None:
        """Run steps up to the last one, which is returned unrun. A new branch gives None."""
        slots = self.slots
        while type(step := self.branch) is Step:
            if step.host and not run_on_host(step.host, slots):
                return _UNFORESEEN
            if type(guard := step.end) is not Guard:
                break
            if step.work is not None:
                step.work.run(slots)
            value = slots[guard.slot]
            self.journal.append((step, value))
            for slot in step.frees:
                slots.pop(slot, None)
            self.guard, self.outcome = guard, guard.outcome(value)
        return step


def branches_under(top: Guard) -> Iterator[Branch]:
    """Every branch of a tree, each before those that follow from it."""
    pending = list(top.branches.values())[::-1]
    while pending:
        yield (branch := pending.pop())
        if isinstance(branch, Step) and isinstance(branch.end, Guard):
            pending += list(branch.end.branches.values())[::-1]
