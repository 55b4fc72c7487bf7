"""One recorded run of a function, and the verdict on whether later calls may do without its Python."""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tracedispatch._jax import core, nnx
from tracedispatch._jax.source import calling_line, shown_name
from tracedispatch.capture.control_flow.host_values import HostValue, is_host_value
from tracedispatch.capture.control_flow.planning import Diverged, Inexact, PlanRecorder
from tracedispatch.capture.options import Options
from tracedispatch.capture.state import holders
from tracedispatch.capture.state.bytecode import lines_of, nested_code
from tracedispatch.capture.state.caches import held_by
from tracedispatch.capture.state.call import Call
from tracedispatch.capture.state.changes import Changes
from tracedispatch.capture.state.containers import Copies, containers, key_orders, reorder
from tracedispatch.capture.state.expressions import UNKNOWN
from tracedispatch.capture.state.history import Retry
from tracedispatch.capture.state.observation import Observation, current_observation
from tracedispatch.capture.state.reach import Met
from tracedispatch.capture.state.replacing import Replacer, holds, replace_in_sources
from tracedispatch.capture.state.snapshot import Snapshot
from tracedispatch.capture.state.sources import cell_value
from tracedispatch.capture.state.templates import holds_state
from tracedispatch.capture.state.trust import Hazard, is_mutable, trust
from tracedispatch.capture.state.values import is_array, is_value
from tracedispatch.capture.state.writes import Write
from tracedispatch.compile.options import FallbackError
from tracedispatch.dispatch.with_values import call_with_values


class SideEffectWarning(UserWarning):
    """A `td.jit` function has a Python side effect that does not happen exactly once for each call."""


class Unrecorded(NamedTuple):
    """A call that cannot be recorded. What it did has been undone, so it is made eagerly instead."""

    reason: str
    error: BaseException | None = None
    """What to raise instead, if it did something that cannot be undone. Only later calls are made eagerly."""


class NeedsEagerRun(Inexact):
    """No stand-in will do for something that the function is about to use."""


class Done(NamedTuple):
    """A call that Python has made to its end."""

    result: Any

    def run(self, call: Call) -> Any:
        return self.result


class Traced(NamedTuple):
    outputs: list[Any]
    changes: Changes


def undo(observation: Observation, is_placeholder: Callable[[Any], bool]) -> None:
    """Take back what a run did, so that it can be made again."""
    observation.undo()
    for cache in observation.filled_caches():
        if holds(held_by(cache), is_placeholder):
            cache.cache_clear()


class Attempt:
    """Use it within the recorder's scope. Nothing that it leaves in the user's objects is a placeholder."""

    def __init__(
        self, call: Call, options: Options, recorder: PlanRecorder, *, drops_arrays: bool, is_called: bool
    ) -> None:
        """With `drops_arrays`, a run that stores arrays outside is undone, and is recorded all the same.

        Unless the call `is_called`, only its graph is wanted.
        """
        self._call, self._options, self._recorder = call, options, recorder
        self._drops_arrays, self._is_called = drops_arrays, is_called
        self._needs_numbers: str | None = None
        self._is_once = options.side_effects == "once"
        self.may_keep = True
        self.stores_arrays = False
        self.sees_host = False
        """Whether it may have seen the order of a dict, or the type of a number."""
        self.lost: list[Any] = []
        """The effects that later calls will not have."""
        self.written: list[Write] = []
        """What it changed, if it is traced once."""
        self.writes: list[Write] = []
        """All that it changed."""
        self.unguardable: Met | None = None
        self.made_objects: list[Any] = []
        self._contents: list[Any] = []

    def run(
        self, inputs: Sequence[Any], donated: Collection[int], in_place: bool
    ) -> Traced | Done | Unrecorded:
        """With `in_place`, a call that Python makes to its end leaves its own objects, not copies."""
        call = self._call
        with call.lending(inputs, donated) as describe:
            self._objects, self._describe = call.objects(), describe
            args, kwargs = call.arguments(inputs)
            self._copies = Copies(call.originals(), (args, kwargs))
            self.observation = Observation(call, effects_may_repeat=self._is_once or not self._is_called)
            self._prepare()
            try:
                outcome = self._observe(args, kwargs, in_place)
            except NeedsEagerRun as need:
                outcome = self._give_up(str(need))
            except (Inexact, Diverged, FallbackError, Retry) as error:
                if self.observation.lasting and type(error) is Inexact:
                    return self._give_up("its arithmetic on numbers differs from that on arrays")
                undo(self.observation, self._recorder.owns)
                raise
        for obj, contents in self._contents:
            holders.assign(obj, contents)
        return outcome

    def _prepare(self) -> None:
        recorder, observation, copies = self._recorder, self.observation, self._copies
        host = recorder.host
        if host.exact or host.careful:
            copies.restore_order()
            self.sees_host = bool(copies.orders)
        else:
            host.misled = bool(copies.orders)
        copies.watch()
        observation.before_hazard, observation.on_late_object = self._before_hazard, self._on_late_object
        observation.before_asking_type = self._before_asking_type
        recorder.is_repeatable = lambda: self._is_once or not observation.hazards
        recorder.before_refusal, recorder.on_refusal = self._before_refusal, copies.restore_order
        recorder.can_restart = lambda: observation.lasting is None
        operators = lambda: recorder.operators + len(recorder.nodes)
        observation.progress = lambda: (operators(), recorder.escapes, len(recorder.steps))

    def _before_hazard(self, met: Met) -> None:
        """The run can still begin again here. After an effect that lasts, it has to go on to its end."""
        recorder, host, is_strict = self._recorder, self._recorder.host, self._options.strict
        if self._is_once or not self._is_called:
            return
        if met.hazard.reads and recorder.has_values and not recorder.runs_python:
            self.unguardable = met
        if met.hazard.lasts and recorder.can_restart():
            forecast = self._call.guards.forecast
            asks_types = "type" in forecast.probes and host.values
            if (met.hazard is Hazard.WAITS or forecast.waits or asks_types) and not is_strict:
                raise NeedsEagerRun(str(met))
            if host.misled and recorder.has_values and not (host.careful or host.exact or met.hazard.reads):
                raise NeedsCare
            host.careful, recorder.must_finish = recorder.has_values, True
        if met.hazard.reads and recorder.has_values:
            recorder.leave(str(met), located=True)

    def _before_asking_type(self, value: Any, is_of_bool: bool) -> None:
        """Nothing can make `type(stand_in)` give `float`, or `stand_in is True` hold."""
        recorder, history = self._recorder, self._call.history
        assert history is not None
        is_candidate = lambda held: not is_of_bool or type(held) is bool
        if value is UNKNOWN:
            first = len(self._call.leaves) - len(self._call.guards.inputs)
            slots = [slot for slot, held in recorder.host.values.items() if slot >= 0 and is_candidate(held)]
            of_state = any(slot >= first for slot in slots)
        else:
            is_ours = type(value) is HostValue and value.host is recorder.host
            slots = [value.slot] if is_ours and is_candidate(recorder.host.values.get(value.slot)) else []
            of_state = bool(slots) and not value.from_argument
        if not slots:
            return
        self._doubt_bools()
        if of_state and recorder.can_restart():
            history.pins_numbers = True
            self.observation.retry()
        self._needs_numbers = f"it asks for the type of a number ({calling_line() or 'unknown line'})"
        if recorder.host.exact or of_state:
            raise NeedsEagerRun(self._needs_numbers)

    def _before_refusal(self) -> None:
        self._doubt_bools()
        if self._needs_numbers:
            raise NeedsEagerRun(self._needs_numbers)

    def _doubt_bools(self) -> None:
        """`jax.jit` would refuse the function. Bools that were traced on suspicion become Python's again."""
        history = self._call.history
        if history is not None and history.bools == "perhaps" and self._recorder.can_restart():
            self.observation.retry(bools="python")

    def _on_late_object(self, obj: Any, name: str) -> None:
        """Let the run change it, as plain state."""
        self.may_keep = False
        self._recorder.leave(f"it comes to {name} only as it runs", located=True)
        for each in filter(nnx.is_object, Snapshot([obj]).objects([obj])):
            nnx.adopt(each)

    def _observe(self, args: Any, kwargs: Any, in_place: bool) -> Traced | Done | Unrecorded:
        call, recorder = self._call, self._recorder
        try:
            invoke = lambda: call_with_values(call.fn, call.roots, args, kwargs)
            result = self.observation.run(invoke, is_eager=recorder.host.exact)
        except (Inexact, Diverged, FallbackError, Retry):
            raise
        except BaseException as error:
            if isinstance(error, Exception):
                self._doubt_bools()
                if reason := self._excuse(error):
                    return self._give_up(reason, error)
            self._after_error()
            raise
        if recorder.host.asked_for_bool:
            self._doubt_bools()
        if recorder.reason and not recorder.runs_python:  # the function caught the refusal
            recorder.check_strict()
            return self._give_up(recorder.reason)
        return self._judge(result, in_place)

    def _excuse(self, error: Exception) -> str | None:
        recorder = self._recorder
        if reason := recorder.excuse(error):
            return reason
        has_stand_ins = any(is_host_value(self._call.values[each.index]) for each in self._call.guards.inputs)
        has_stand_ins |= recorder.host.hid_types
        return recorder.excuse(error, suspect=True) if has_stand_ins and recorder.can_restart() else None

    def _give_up(self, reason: str, error: Exception | None = None) -> Unrecorded:
        undo(self.observation, self._recorder.owns)
        self.observation.verdict = reason
        if (met := self.observation.lasting) is None:
            return Unrecorded(reason)
        message = (
            f"td.jit({self._call.name}) could not record this call, because {reason}. It has not begun it "
            f'again, because {met}. Its next call runs in eager JAX. With side_effects="always", the first '
            "call is not recorded either."
        )
        if error is not None:
            error.add_note(message)
        return Unrecorded(reason, error or RuntimeError(message))

    def _after_error(self) -> None:
        """What it did to plain state stays, as in eager code."""
        recorder = self._recorder
        recorder.run_waiting_effects()
        writes, edits = self.observation.writes(), self._copies.writes("")
        edits = edits if recorder.host.exact else []
        stored = [write for write in writes if self._has_placeholders(write.value)]
        if not stored and not edits:
            return
        if recorder.has_values and not recorder.is_catching_up:
            with contextlib.suppress(Exception, Inexact):
                recorder.refuse()
                recorder.run_python()
                self._settle(None, edits, in_place=False)
                return
        for write in stored:
            write.undo()

    def _has_placeholders(self, value: Any) -> bool:
        outside = (each for each in self.observation.search.values if each is not value)
        return holds(value, self._recorder.owns, skipped=(*self._objects, *outside))

    def _judge(self, result: Any, in_place: bool) -> Traced | Done | Unrecorded:
        call, recorder, observation = self._call, self._recorder, self.observation
        writes, hazards = observation.writes(), observation.hazards
        self.writes = writes
        observation.written = {write.name for write in writes}
        edits = self._copies.writes(first_line(call.fn))
        stores: tuple[Any, ...] = (*writes, *hazards, *fillings(observation))
        stored = next((each for each in stores if self._has_placeholders(each.value)), None)
        self.stores_arrays = stored is not None
        if stored is not None and self._drops_arrays and not recorder.runs_python:
            undo(observation, recorder.owns)
            stored, writes = None, []
        self._pin_objects()
        traced = None if recorder.runs_python else Traced(*self._describe(result, is_new=self._is_new))
        unmade = self._cannot_remake(result, traced.changes if traced else None)
        reason = (stored and f"it stores an array in {stored.name} ({stored.line})") or unmade
        if (
            reason
            and not (recorder.has_values or recorder.must_finish)
            and (stored or not self._drops_arrays)
        ):
            return self._give_up(reason)
        if observation.has_missed_writes and recorder.has_values:
            reason = reason or "a debugger took over while it was recorded"
        if not self._is_once:
            unread = (str(met) for met in hazards if met.hazard.reads)
            reason = reason or next(unread, None) or observation.demand
            if recorder.host.exact:
                counts = self._counts(traced.changes) if traced else []
                reason = reason or next(map(str, (*writes, *edits, *hazards, *counts)), None)
        if reason and not recorder.leave(reason, located=True):
            self.may_keep, recorder.reason = False, None
            if (outer := current_observation()) is not None and not self._is_once:
                outer.demand = reason
        self.sees_host |= recorder.host.exact or recorder.host.told_types
        if recorder.runs_python:
            observation.verdict = recorder.reason
            self._check_aliases(writes, edits)
            result = self._settle(result, edits, in_place)
            return (
                Done(result)
                if in_place
                else self._in_order(Traced(*self._describe(result, is_new=self._is_new)), result)
            )
        assert traced is not None
        if not reason:
            self.written = writes
            self.lost += lost_effects(observation, (*writes, *edits), result)
        return self._in_order(traced, result) if recorder.host.exact else traced

    def _in_order(self, traced: Traced, result: Any) -> Traced:
        if orders := key_orders(result):
            traced.changes.finish = functools.partial(reorder, orders=orders)
        return traced

    def _counts(self, changes: Changes) -> list[str]:
        call, counts = self._call, changes.numbers_set
        names = call.holder_names() if counts else []
        return [f"it changes {names[at]}{holders.step(call.layouts[at][0], key)}" for at, key in counts]

    def _pin_objects(self) -> None:
        call, recorder, history = self._call, self._recorder, self._call.history
        assert history is not None
        # A callback is bound to the very objects that this call had.
        is_object = lambda index: not isinstance(call.values[index], (dict, list, tuple, types.FunctionType))
        if any(map(is_object, call.guards.varying)) and recorder.has_callbacks():
            history.pins_objects, self.may_keep = True, False
            history.revise()

    def _check_aliases(self, writes: Sequence[Write], edits: Sequence[Write]) -> None:
        """A container that the function reached in two ways was two objects to it."""
        originals = self._copies.originals
        given = [*map(id, originals.values())]
        outside = set(map(id, self.observation.search.values))
        edited = {id(originals[id(edit.holder)]) for edit in edits}
        is_shared = any(number in outside or given.count(number) > 1 for number in edited)
        is_shared |= any(id(write.holder) in given for write in writes)
        if is_shared and self._recorder.can_restart() and not self._recorder.had_effects:
            raise NeedsEagerRun(self._recorder.reason)

    @functools.cached_property
    def _outside(self) -> dict[int, bool]:
        """The objects that were there before the run, and whether each is the same in every call."""
        varying = {id(self._call.values[index]) for index in self._call.guards.varying}
        return {id(value): id(value) not in varying for value in self.observation.search.values}

    def _is_new(self, obj: Any) -> bool:
        return id(obj) not in self._outside and (trust(type(obj)) == "read" or holds_state(obj))

    def _cannot_remake(self, result: Any, changes: Changes | None) -> str | None:
        """Why a plan could not give each call a result like this one."""
        history = self._call.history
        if history is not None and history.of_locals:
            self.observation.unshared = self._unshared(result)
            if self.observation.unshared:
                return f"it binds {self.observation.unshared[0]} to an object"
        for value in changes.static_values() if changes else ():
            if not self._can_share(value):
                return (
                    f"it returns or keeps a {type(value).__name__} of its own ({first_line(self._call.fn)})"
                )
        return None

    def _unshared(self, locals_: dict[str, Any]) -> list[str]:
        """The names whose values are not new trees of arrays. A plan would lose what else they are."""
        seen: set[int] = set()

        def is_lost(value: Any) -> bool:
            found = [*map(id, containers(value))]
            leaves = _leaves(value)
            found += [id(leaf) for leaf in leaves if core.is_numpy(leaf)]
            is_aliased = len(set(found) - seen - self._outside.keys()) < len(found)
            seen.update(found)
            is_view = any(core.is_numpy(leaf) and leaf.base is not None for leaf in leaves)
            is_made = lambda leaf: not (_is_plain_leaf(leaf) or self._outside.get(id(leaf)))
            return is_aliased or is_view or any(map(is_made, leaves))

        return [name for name, value in locals_.items() if is_lost(value)]

    def _can_share(self, value: Any) -> bool:
        if id(value) in self._outside:
            return self._outside[id(value)]
        if is_mutable(value) or self._has_placeholders(value):
            return False
        if type(value) is types.FunctionType and value.__closure__ and trust(value) == "read":
            is_own = lambda held: is_mutable(held) and not self._outside.get(id(held))
            lines = (line for code, _ in nested_code(value.__code__) for line in lines_of(code).values())
            counts = any(
                use.root == "cell" and use.action in ("store", "add") for line in lines for use in line.uses
            )
            return not counts and not any(is_own(cell_value(cell)) for cell in value.__closure__)
        return True

    def _settle(self, result: Any, edits: Sequence[Write], in_place: bool) -> Any:
        """Run what is waiting, and put real values wherever the function has left placeholders."""
        recorder, originals, values = self._recorder, self._copies.originals, self.observation.search.values
        recorder.flush()
        changed = self._copies.write_back(edits)
        convert = lambda value: (
            recorder.real(value) if recorder.owns(value) else originals.get(id(value), value)
        )
        replace = Replacer(convert, () if in_place else self._objects)
        replace_in_sources(self.observation.search.sources, values, replace)
        result = replace((result, changed, self._objects))[0]
        for cache in self.observation.filled_caches():
            if self._has_placeholders(held_by(cache)):  # its entries cannot be edited
                cache.cache_clear()
        known = set(map(id, self._objects))
        if in_place:
            self._contents = [(obj, holders.contents(obj)) for obj in self._objects]
        self.made_objects = [obj for at, obj in replace.met.items() if at not in known and nnx.is_object(obj)]
        return result


class NeedsCare(Inexact):
    """The function is about to have an effect, and has been told something that is untrue in eager code."""


def _leaves(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, nnx.is_object)


def _is_plain_leaf(leaf: Any) -> bool:
    is_constant = is_value(leaf) or isinstance(leaf, (np.dtype, enum.Enum, range, slice, types.ModuleType))
    return is_constant or is_array(leaf) or nnx.is_object(leaf)


def fillings(observation: Observation) -> list[Write]:
    """The caches that a recording has added to, as writes."""
    return [
        Write(
            f"the cache of {cache.__name__}",
            first_line(cache),
            cache,
            None,
            held_by(cache),
            cache.cache_clear,
        )
        for cache in observation.filled_caches()
    ]


def lost_effects(observation: Observation, writes: Sequence[Write], result: Any) -> list[Any]:
    """What a function that is traced once did, and its later calls will not."""
    returned = set(map(id, containers(result)))
    lost = [write for write in writes if write.is_users and id(write.holder) not in returned]
    draws = [met for met in observation.hazards if met.hazard in (Hazard.ADVANCES, Hazard.DRAWS)]
    return [] if observation.is_blind else [*lost, *draws]


def first_line(fn: Any) -> str:
    code = getattr(inspect.unwrap(getattr(fn, "func", fn)), "__code__", None)
    return f"{shown_name(code.co_filename)}:{code.co_firstlineno}" if code else "unknown line"
