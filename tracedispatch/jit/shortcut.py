"""The fast path of `td.jit`, for a call without NNX objects that has the same spec as the one before."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

from tracedispatch._jax import core
from tracedispatch.capture.plan import Plan
from tracedispatch.capture.state.call import Call
from tracedispatch.capture.state.containers import key_signature
from tracedispatch.dispatch.table import compilation_key

MISSED: Any = object()
_ARRAYS = frozenset({core.ConcreteArray})

Shortcut = Callable[[Sequence[Any], dict[str, Any]], Any]
"""Makes the call, or gives `MISSED`."""


def no_shortcut(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return MISSED


def shortcut_after(call: Call, plan: Plan) -> Shortcut | None:
    """A function that repeats `call` on new arrays. Comparing their types beats hashing a spec."""
    whole = plan.whole
    compiled = whole and whole.segment.compiled_call
    if (
        plan.compiler.ambient
        or plan.options.static
        or not (whole and compiled and call.is_plain and _ARRAYS.issuperset(map(type, call.leaves)))
    ):
        return None
    has_dicts = call.tree.num_nodes - call.tree.num_leaves > 3 - call.has_keywords
    order = key_signature((call.args, call.kwargs)) if plan.signature is not None and has_dicts else None
    flatten, check, changes, starts = call.tree.flatten_up_to, call.guards.check, whole.changes, [call.fn]
    is_flat = not call.has_keywords and call.tree.num_nodes - call.tree.num_leaves == 3
    arrays, objects, statics = call.layout()
    count, is_mixed = call.tree.num_leaves, bool(objects or statics)
    is_single = changes.returns_one_array
    thread, evaluating, context, describe = (
        core.thread,
        core.eval_trace,
        compilation_key,
        core.type_and_place,
    )
    seen = context(), *map(describe, call.leaves)

    def run(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            leaves = args if is_flat and not kwargs else flatten((args, kwargs))
        except ValueError:
            return MISSED
        roots = starts
        if is_mixed:
            at = leaves.__getitem__
            if len(leaves) != count or (statics and not all(map(is_, map(at, statics), statics.values()))):
                return MISSED
            roots, leaves = [*starts, *map(at, objects)], [*map(at, arrays)]
        if not (_ARRAYS.issuperset(map(type, leaves)) and thread.trace is evaluating and check(roots)):
            return MISSED
        if seen != (context(), *map(describe, leaves)):  # the context tells of `jax.disable_jit` too
            return MISSED
        if order is not None and order != key_signature((args, kwargs)):
            return MISSED
        plan.calls += 1
        return compiled(*leaves)[0] if is_single else changes.apply([], compiled(*leaves))

    return run
