"""The fast path of `td.jit`, for a call that has the same spec as the one before.

It tests all that the spec holds, but compares each part with the last call's and hashes nothing.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

from tracedispatch._jax import core, nnx
from tracedispatch.capture.interrupts import interrupts_deferred
from tracedispatch.capture.plan import Plan, SingleGraphPlan
from tracedispatch.capture.state.call import Call
from tracedispatch.capture.state.containers import order_test
from tracedispatch.capture.state.loans import loans, lock
from tracedispatch.capture.state.observation import current_observation
from tracedispatch.dispatch.table import compilation_key
from tracedispatch.dispatch.target import sole_device

MISSED: Any = object()
_ARRAYS = frozenset({core.ConcreteArray, core.KeyArray})
_read_aval = operator.attrgetter("aval")

Shortcut = Callable[[Sequence[Any], dict[str, Any]], Any]
"""Makes the call, or gives `MISSED`."""


def no_shortcut(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return MISSED


def _likeness_to(arrays: Sequence[Any], whole: SingleGraphPlan) -> Callable[[Sequence[Any]], bool]:
    """A test of whether other arrays have the same types, and lie in the same places."""
    classes = [*map(type, arrays)]
    has_one_place = sole_device() is not None and whole.segment.context.target.mesh is None
    describe = _read_aval if has_one_place else core.type_and_place
    if core.KeyArray not in classes:
        seen = [*map(describe, arrays)]
        return lambda others: [*map(type, others)] == classes and [*map(describe, others)] == seen
    readers = [core.key_type_and_place if cls is core.KeyArray else describe for cls in classes]

    def described(others: Sequence[Any]) -> list[Any] | None:
        try:
            return [*map(operator.call, readers, others)]
        except AttributeError:  # a key whose data is a tracer or a NumPy array
            return None

    known = described(arrays)
    return lambda others: known is not None and [*map(type, others)] == classes and described(others) == known


def shortcut_after(call: Call, plan: Plan) -> Shortcut | None:
    """A function that repeats `call` on new arrays. It keeps neither those nor any NNX object alive."""
    whole = plan.whole
    if whole is None or whole.host or plan.compiler.ambient or plan.options.static or call.guards.inputs:
        return None
    if not ((compiled := whole.segment.compiled_call) and _ARRAYS.issuperset(map(type, call.leaves))):
        return None
    has_dicts = call.tree.num_nodes - call.tree.num_leaves > 3 - call.has_keywords
    in_order = order_test((call.args, call.kwargs)) if plan.signature is not None and has_dicts else None
    flatten, check, changes, function = call.tree.flatten_up_to, call.guards.check, whole.changes, [call.fn]
    is_flat = not call.has_keywords and call.tree.num_nodes - call.tree.num_leaves == 3
    arrays, passed, plain_objects, statics = call.layout()
    count, is_mixed = call.tree.num_leaves, bool(passed or plain_objects or statics)
    is_single, is_alike = changes.returns_one_array, _likeness_to(call.leaves[: call.plain], whole)
    with_state = _with_state(call, plan, whole, compiled) if call.roots else None
    thread, evaluating, context = core.thread, core.eval_trace, compilation_key()

    def run(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            leaves = flat = args if is_flat and not kwargs else flatten((args, kwargs))
        except ValueError:
            return MISSED
        starts = function
        if is_mixed:
            at = flat.__getitem__
            if len(flat) != count or (statics and not all(map(is_, map(at, statics), statics.values()))):
                return MISSED
            starts, leaves = [*function, *map(at, plain_objects)], [*map(at, arrays)]
        # The context tells of `jax.disable_jit` too.
        if not (thread.trace is evaluating and is_alike(leaves) and compilation_key() == context):
            return MISSED
        if in_order is not None and not in_order((args, kwargs)):
            return MISSED
        if with_state is not None:
            return with_state(starts, [flat[index] for index in passed], leaves)
        if not check(starts):
            return MISSED
        plan.calls += 1
        return compiled(*leaves)[0] if is_single else changes.apply([], compiled(*leaves))

    return run


def _with_state(call: Call, plan: Plan, whole: SingleGraphPlan, compiled: Any) -> Callable[..., Any]:
    """The rest of the fast path for a call with NNX objects, whose arrays it reads and writes."""
    guards, take, changes = call.guards, call.snapshots.take, whole.changes
    structure, captured = guards.structure, [source.index for source in guards.objects]
    is_alike, donates = _likeness_to(call.leaves[call.plain :], whole), bool(whole.segment.placement.donated)

    def run(starts: list[Any], passed: list[Any], leaves: Sequence[Any]) -> Any:
        with lock:
            if loans or current_observation() or not all(map(nnx.is_object, passed)):
                return MISSED
            if not (values := guards.check(starts)):
                return MISSED
            snapshot, _, state = take(roots := passed + [values[index] for index in captured])
        if snapshot.structure is not structure or not is_alike(state):
            return MISSED
        nnx.accept_cached_partial()
        plan.calls += 1
        inputs, objects = whole.inputs([*leaves, *state]), snapshot.objects(roots)
        if not donates:
            return changes.deliver(objects, compiled(*inputs))
        with interrupts_deferred():
            return changes.deliver(objects, compiled(*inputs))

    return run
