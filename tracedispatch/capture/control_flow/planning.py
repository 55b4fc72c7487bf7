"""Recording a plan: each decision that Python makes from a value ends a step with a guard.

After a guard fails, the function runs again from its start. The operators before that guard have already
run, so the recorder drops them and hands the function their results. This is called catching up.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import jax

from tracedispatch._jax import core
from tracedispatch._jax.concretization import Concretization, is_about_tracing
from tracedispatch._jax.intercept import FunctionCall
from tracedispatch._jax.source import calling_line, error_summary
from tracedispatch._jax.structure import LOOSE, Interned
from tracedispatch.capture.control_flow.host_values import HostArithmetic, HostValue, is_host_value
from tracedispatch.capture.control_flow.lazy import LazyRecorder
from tracedispatch.capture.control_flow.placeholders import Known, LazyArray
from tracedispatch.capture.control_flow.segments import Compiler, SegmentCache
from tracedispatch.capture.control_flow.steps import (
    Constant,
    Guard,
    Output,
    Replay,
    Shared,
    Slots,
    Staged,
    Step,
    Work,
)
from tracedispatch.capture.state.call import Call
from tracedispatch.compile.kernels import Placement, placed
from tracedispatch.compile.options import FallbackError
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.graph.bodies import nodes_within
from tracedispatch.graph.graph import Graph, interpret
from tracedispatch.graph.key import GraphKey
from tracedispatch.graph.nodes import Atom, Const, Node, Var, is_traced_constant


class Diverged(BaseException):
    """The function did not repeat what it did when it was recorded. Its own `except` must not catch this."""


class Inexact(BaseException):
    """The recording must restart: Python numbers were traced as under `jax.jit`, but the code is eager."""


class PlanRecorder(LazyRecorder):
    """Records the branch of a plan's tree at which `replay` stopped.

    If Python takes a value that no guard can stand for, as with `x.item()`, the rest of the call runs as
    under a `LazyRecorder`.
    """

    def __init__(
        self,
        segments: SegmentCache,
        compiler: Compiler,
        replay: Replay,
        room: int,
        has_values: bool,
        exact: bool,
    ) -> None:
        """It may add `room` steps. With `exact`, Python numbers keep Python's arithmetic from the start."""
        super().__init__(segments, compiler)
        self.host = HostArithmetic(self, exact=exact)
        self.can_restart: Callable[[], bool] = lambda: True
        self.before_refusal: Callable[[], None] = lambda: None
        self.on_refusal: Callable[[], None] = lambda: None
        self.is_repeatable: Callable[[], bool] = lambda: True
        self.repeatable_steps = 0
        """How many new steps came before anything unrepeatable, such as a call of `random.random()`."""
        self.has_read = False
        self.is_refused = False
        """Whether the function has concretized a value, so that `jax.jit` would refuse it."""
        self.escapes = 0
        """How many times a value has been transferred to the host without a guard."""
        self.has_values = has_values
        self.must_finish = False
        """Whether the function has had a side effect, so that it must run to its end even without values."""
        self.runs_python = False
        self.reason: str | None = None
        """Why the function must run on every call, or what it read when there were no values."""
        self.steps: list[tuple[Step, Hashable]] = []
        """The new steps, each with its guard's outcome."""
        self._closes_over_tracers = False
        self.had_effects = replay.had_effects
        self._replay = replay
        self._journal = deque(replay.journal)
        self._depth = replay.guard.next_depth
        self._room = room
        self._inputs: list[Known] = []
        self._shardings: Sequence[Any] | None = None
        self._next_slot = 0
        self._known: dict[int, weakref.ref[Known]] = {}
        self._freed: list[int] = []

    def inputs(self, call: Call, shardings: Any) -> list[Any]:
        leaves, names = call.leaves, [place.name for place in call.places()]
        self._inputs = [Known(*each) for each in zip(call.avals(), leaves, range(len(leaves)), names)]
        self._shardings, self._next_slot = shardings, len(leaves)
        first_state = len(leaves) - len(call.guards.inputs)

        def stand_in(known: Known) -> Any:
            is_argument = (
                known.slot < call.plain and self.has_values and not (shardings and shardings[known.slot])
            )
            if (is_argument or known.slot >= first_state) and is_host_value(known.value):
                return self.host.input(known, from_argument=known.slot < call.plain)
            return self.value(known)

        return [*map(stand_in, self._inputs)]

    @property
    def careful(self) -> bool:  # type: ignore[override]
        return self.host.careful

    def atom(self, value: Any) -> Atom:
        if self.runs_python and type(value) is HostValue and value.host is self.host:
            value = self.host.values[value.slot]  # as it is now, since Python may have edited it
        return super().atom(value)

    def real(self, value: Any) -> Any:
        if type(value) is HostValue and value.host is self.host:
            return self.host.values[value.slot]
        is_staged = self.owns(value) and getattr(value.atom, "slot", None) in self.host.values
        return self.array(value.atom.value) if is_staged else super().real(value)

    def record(self, op: Operator, args: Sequence[Any], params: Params) -> Any:
        results = super().record(op, args, params)
        is_conversion = op.primitive.name == "convert_element_type" and type(args[0]) is HostValue
        if (
            is_conversion
            and self.nodes
            and self.nodes[-1].outputs == (results.atom,)
            and results.aval == args[0].aval
        ):
            return self.value(self.nodes.pop().inputs[0])  # it only changes whose arithmetic holds
        return results

    def record_call(self, call: FunctionCall) -> Any:
        try:
            return super().record_call(call)
        except jax.errors.JAXTypeError as error:
            # A custom derivative's body wants real values. Beginning again would repeat what came before.
            if (
                self.runs_python
                or self.can_restart()
                or not self.leave(f"recording it raised {error_summary(error)}")
            ):
                raise
            return super().record_call(call)

    def refuse(self) -> None:
        """The function has done what `jax.jit` refuses, so it is eager code."""
        if self.host.exact:
            return
        self.before_refusal()
        is_free = self.can_restart()
        held = [each for each in (reference() for reference in self._handed_out) if each is not None]
        if (is_free and self.host.misled) or not self.host.make_exact(held, may_cast=not is_free):
            raise Inexact
        self.on_refusal()
        if self.host.edited:
            self.leave("it edits a NumPy array")

    @property
    def read_nothing(self) -> bool:
        return not (self.steps or self._replay.journal or self.runs_python)

    def read(self, placeholder: LazyArray, request: Concretization) -> Any:
        if self.runs_python:
            self.escapes += 1
            self.is_refused |= not request.optional
            is_host = type(placeholder) is HostValue
            return self.real(placeholder) if is_host else super().read(placeholder, request)
        if self.closed or (request.optional and not self._may_need_answer()):
            return None
        self.is_refused = True
        if (value := self._constant_value(placeholder.atom)) is not None:
            self.refuse()  # it needs no guard, but `jax.jit` would not have it
            return value
        self.has_read = True
        if self.has_values and (type(placeholder) is not HostValue or placeholder.from_argument):
            self.refuse()
            if self.runs_python:
                return self.read(placeholder, request)
        what = f"{request.what} reads {core.describe(placeholder.aval)}"
        if request.decide is not None and self.has_values:
            if request.decide in getattr(placeholder.atom, "decided", ()):
                return placeholder.atom.value
            if self._journal or (self._depth > 0 and len(self.steps) < self._room):
                self._guard(placeholder, request)
                placeholder.atom.decided += (request.decide,)
                return placeholder.atom.value
            what += " and the bailout depth is spent" if self._depth <= 0 else " and the plan is full"
        return self.read(placeholder, request) if self.leave(what) else None

    def _may_need_answer(self) -> bool:
        """Whether to give JAX a loop's bound: it needs one for a gradient, and the run cannot restart."""
        is_differentiated = any(map(core.is_autodiff, core.ancestors(core.current_trace())))
        return self.has_values and is_differentiated and not self.can_restart()

    def leave(self, reason: str, *, located: bool = False) -> bool:
        self.escapes += 1
        if self.runs_python or self.closed:
            return self.runs_python
        if self._journal:
            raise Diverged
        self.has_read |= not located
        self.reason = self.reason or (reason if located else f"{reason} ({calling_line() or 'unknown line'})")
        if self.has_values or self.must_finish:
            self.check_strict()
            self.refuse()
            self.run_python()
        return self.runs_python

    def run_python(self) -> None:
        """Stop making steps, and run the rest of the call in segments, as a `LazyRecorder` does."""
        self._place_inputs()
        self.host.detach()
        self.runs_python = True

    def has_callbacks(self) -> bool:
        return self.had_effects or any("callback" in node.kind for node in nodes_within(self.nodes))

    @property
    def is_catching_up(self) -> bool:
        return bool(self._journal)

    def excuse(self, error: Exception, *, suspect: bool = False) -> str | None:
        """The reason to repeat the call eagerly, if tracing may have caused `error` and that is safe."""
        if self.reason and not self.has_values and not self.runs_python:
            return self.reason
        retries = (
            (suspect or is_about_tracing(error))
            and not self.had_effects
            and not self._compiler.options.strict
        )
        return f"recording it raised {error_summary(error)}" if retries else None

    def check_strict(self) -> None:
        if self.has_values and self._compiler.options.strict:
            raise FallbackError._of(self._compiler.name, f"run on every call, because {self.reason}")

    def _constant_value(self, atom: Atom) -> Any:
        """The value of an atom that depends on no input. It needs no guard."""
        needed: set[Node] = set()
        unvisited = [atom]
        while unvisited:
            if (node := (each := unvisited.pop()).producer) is None:
                if not isinstance(each, Const) or isinstance(each.value, core.Tracer):
                    return None
            elif node.effectful:
                return None
            elif node not in needed:
                needed.add(node)
                unvisited += node.inputs
        nodes = [node for node in self.nodes if node in needed] if needed else []
        with self.outside(), core.set_current_trace(core.eval_trace):
            return interpret(Graph([], nodes, [atom]), [])[0]

    def _place_inputs(self) -> None:
        if self._shardings is not None:
            with self.outside():
                values = placed([known.value for known in self._inputs], self._shardings)
            for known, value in zip(self._inputs, values):
                known.value = value
            self._shardings = None

    def _guard(self, placeholder: LazyArray, request: Concretization) -> None:
        assert request.decide is not None
        self._place_inputs()
        if isinstance(placeholder.atom, Const):  # a value of a transformation around the call
            self.leave(f"{request.what} reads a traced value from outside the function")
            placeholder.atom = Known(placeholder.aval, placeholder.atom.value)
            return
        must_run = placeholder.atom.producer is not None
        signature = _signature(self.nodes if must_run else ()), request.decide
        if self._journal:
            step, value = self._journal.popleft()
            if must_run:
                self._take_results(self._numbered(), self._replay.slots)
            if (step.signature, step.end.slot) != (signature, placeholder.atom.slot):  # type: ignore[union-attr]
                raise Diverged
            placeholder.atom.value = value
            if not self._journal:
                self._replay.slots.clear()
        else:
            work = self._run_step() if must_run else None
            guard = Guard(placeholder.atom.slot, request.decide, self._depth, request.what, calling_line())
            step = Step(work, guard, tuple(self._freed), signature, tuple(self.host.tape))
            self.repeatable_steps += self.repeatable_steps == len(self.steps) and self.is_repeatable()
            self.steps.append((step, guard.outcome(placeholder.atom.value)))
        self._freed.clear()
        self.host.tape.clear()

    def _numbered(self) -> dict[Atom, int]:
        """A slot for each result of the waiting nodes. It depends only on the order of recording."""
        results = (var for node in self.nodes for var in node.outputs)
        return {var: slot for slot, var in enumerate(results, self._next_slot)}

    def _run_step(self) -> Work:
        numbers = self._numbered()
        outputs = list(dict.fromkeys(placeholder.atom for placeholder in self.waiting()))
        work, slots = self._work(outputs, numbers, ())
        self.had_effects |= work.effectful
        with self.outside():
            work.run(slots)
        self._take_results(numbers, slots)
        return work

    def _take_results(self, numbers: dict[Atom, int], slots: Slots) -> None:
        waiting, results = self.waiting(), {}
        freed, known = self._freed, self._known
        for var in {placeholder.atom for placeholder in waiting}:
            slot = numbers[var]
            results[var] = Known(var.aval, slots.get(slot), slot)
            known[slot] = weakref.ref(results[var], lambda _, slot=slot: freed.append(slot))  # type: ignore[misc]
        self._next_slot += len(numbers)
        self._settle(waiting, results)

    def _work(
        self, outputs: Sequence[Atom], numbers: dict[Atom, int], spare: Collection[int]
    ) -> tuple[Work, Slots]:
        """The waiting nodes as a step's work, and its inputs. It may reuse the buffers of `spare` slots."""
        graph_key = GraphKey(self.nodes, outputs)
        inputs = [atom for atom in graph_key.operands if isinstance(atom, Known)]
        if any(known.value is None for known in inputs):
            raise Diverged
        constants = {index for index, atom in enumerate(graph_key.operands) if isinstance(atom, Const)}
        self._closes_over_tracers |= any(map(is_traced_constant, graph_key.operands))
        placement = Placement.reusing(inputs, outputs, [known for known in inputs if known.slot in spare])
        own, shared = self._compiler.compile(graph_key.graph(self._compiler.name, constants), placement), None
        if not placement.donated and not self._closes_over_tracers:
            with self.outside(), core.set_current_trace(core.eval_trace):
                segment, atoms = self._segments.find(graph_key, self._compiler, steady=True)
                arguments = [core.as_array(a.value) if isinstance(a, Const) else None for a in atoms]
            shared = Shared(segment, arguments, tuple(i for i, a in enumerate(atoms) if isinstance(a, Known)))
        work = Work(
            own,
            shared,
            tuple(known.slot for known in inputs),
            tuple(numbers[var] for var in outputs),
            any(node.effectful for node in self.nodes),
        )
        return work, {known.slot: known.value for known in inputs}

    def whole_graph(self, outputs: Sequence[Any]) -> Graph:
        """The graph of a function that read nothing. Its last inputs are the results of the host's tape."""
        atoms = [self.atom(output) for output in outputs]
        graph = Graph([*self._inputs, *self.host.results], self.nodes, atoms, self._compiler.name)
        self._closes_over_tracers = graph._closes_over_tracers
        self.nodes = []
        return graph

    def last_step(
        self, outputs: Sequence[Any], donated: Collection[int]
    ) -> tuple[Work | None, list[Output], Slots]:
        """The work after the last guard, where each of `outputs` then is, and the slots that these need."""
        if self._journal:
            raise Diverged
        if self.runs_python:
            self.flush()
            return None, [*range(len(outputs))], dict(enumerate(map(self.real, outputs)))
        numbers = self._numbered()
        atoms = [output.atom if self.owns(output) else Constant(output) for output in outputs]
        kept = {atom.slot: atom.value for atom in atoms if isinstance(atom, Known)}
        computed = list(dict.fromkeys(atom for atom in atoms if type(atom) is Var))
        work = None
        if computed or any(node.effectful for node in self.nodes):
            work, inputs = self._work(computed, numbers, set(donated) - kept.keys())
            kept |= inputs

        def source(output: Any, atom: Any) -> Output:
            if isinstance(atom, Known):
                is_itself = atom.slot not in self.host.values or (
                    type(output) is HostValue and self.host.exact
                )
                return atom.slot if is_itself else Staged(atom.slot)
            if isinstance(atom, Var):
                return numbers[atom]
            self._closes_over_tracers |= isinstance(atom.value, core.Tracer)
            if isinstance(atom, Const) or not self.host.exact:
                return Constant(self.array(atom.value))
            return Constant(atom.value.copy()) if core.is_numpy(atom.value) else atom

        return work, [*map(source, outputs, atoms)], kept

    def run_waiting_effects(self) -> None:
        """After an error, run the pending `jax.debug.print`s and callbacks, if earlier steps have run."""
        if not (self.read_nothing or self._journal) and any(node.effectful for node in self.nodes):
            self.flush()

    def close(self) -> None:
        super().close()
        if not self.runs_python:
            self.scope.invalidate()
            for known in self._inputs:
                known.value = None
            self.host.values.clear()


def _signature(nodes: Sequence[Node]) -> Hashable:
    """A key for what the nodes compute, to check that a second run of the function repeats the first."""
    graph_key = GraphKey(nodes, (), keys=LOOSE)
    operands = (a.slot if isinstance(a, Known) else (LOOSE.constant(a.value),) for a in graph_key.operands)  # type: ignore[union-attr]
    return Interned.of(graph_key.key), *operands
