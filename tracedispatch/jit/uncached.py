"""Running the function itself on every call: lazily, so that its operators run in segments, or eagerly."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp

from tracedispatch._jax import core, nnx
from tracedispatch._jax.intercept import identity_of
from tracedispatch._util.timing import time_call
from tracedispatch.compile.kernels import placed
from tracedispatch.control_flow.lazy import LazyRecorder
from tracedispatch.control_flow.placeholders import LazyArray
from tracedispatch.control_flow.segments import Segment, SegmentCache, Target
from tracedispatch.dispatch.with_values import call_with_values, substitute
from tracedispatch.jit.options import Options
from tracedispatch.rewrite.rewriting import recording_for
from tracedispatch.state import holders
from tracedispatch.state.call import Call, lock

_WARM_UP = 12
_SAMPLES = 5
CALLS_TO_SETTLE = 1 + _WARM_UP + 2 * (_SAMPLES + 1)
_LARGE_OPERATOR = 500e-6
"""Seconds. Where operators take this long on average, recording them costs too little to matter."""


def run_eagerly(call: Call, options: Options, leaves: Sequence[Any]) -> Any:
    if options.changes_nothing:
        with _holding(call):
            return call_with_values(call.fn, call.roots, *call.arguments(leaves))
    with jax.default_device(options.device or jax.config.jax_default_device):
        outputs, changes = call.run(call_with_values, placed(leaves, options.input_shardings(call)))
    return call.deliver(changes, placed(outputs, options.output_shardings(call, changes, len(outputs))))


def _holding(call: Call) -> AbstractContextManager[Any]:
    """Keeps other threads from recording with the call's objects, which would put tracers in them."""
    return lock if call.roots else nullcontext()


def as_recorded(call: Call) -> list[Any]:
    """The call's leaves, with NumPy arguments as the JAX arrays that they were when it was first recorded."""
    plain = call.leaves[: call.plain]
    return [jnp.asarray(leaf) if core.is_numpy(leaf) else leaf for leaf in plain] + call.leaves[call.plain :]


class UncachedRunner:
    """The calls of a plan that always runs the function. It works on the caller's own objects.

    Recording an operator can cost more than to run it. If that may be so, both ways are timed on real calls.
    """

    def __init__(self, segments: SegmentCache, target: Target, options: Options) -> None:
        self._options = options
        self._segments = segments
        self._target = target
        self._calls = 0
        self._operators = 0
        self._misses = 0
        self._lazy: list[float] = []
        self._eager: list[float] = []
        self.last_segments: Collection[Segment] = ()
        """Those that the latest call ran."""
        self.eager_is_quicker: bool | None = False if options.rewrites else None  # eager JAX has no rewrites

    def run(self, call: Call) -> Any:
        with _holding(call):
            return self._run(call)

    def _run(self, call: Call) -> Any:
        if self.eager_is_quicker is not None:
            return self._eagerly(call) if self.eager_is_quicker else self._lazily(call)
        self._calls += 1
        if self._calls <= _WARM_UP:
            result = self._lazily(call)
            self._misses = self._segments.misses
            return result
        eager = len(self._lazy) >= 2 and len(self._eager) < len(self._lazy)
        seconds, result = time_call(lambda: self._eagerly(call) if eager else self._lazily(call))
        (self._eager if eager else self._lazy).append(seconds)
        if len(self._eager) > _SAMPLES:
            lazily, eagerly = self.seconds
            self.eager_is_quicker = eagerly < lazily
        elif len(self._lazy) == 2 and not self._eager and self._segments.misses == self._misses:
            self.eager_is_quicker = False if min(self._lazy) > _LARGE_OPERATOR * self._operators else None
        return result

    @property
    def seconds(self) -> tuple[float, float]:
        """A call's time in segments, and eagerly. The first eager call compiles each operator."""
        return statistics.median(self._lazy), statistics.median(self._eager[1:])

    def _eagerly(self, call: Call) -> Any:
        return run_eagerly(call, self._options, as_recorded(call))

    def _lazily(self, call: Call) -> Any:
        args, kwargs = call.arguments(as_recorded(call))
        recorder = LazyRecorder(self._segments, self._target, identity_of(core.eval_trace))
        try:
            with recording_for(self._target.rewriting), recorder.active():
                try:
                    result = call_with_values(call.fn, call.roots, args, kwargs)
                finally:
                    recorder.flush()
            result = substitute(result, LazyArray, recorder.real, _is_holder)
        finally:
            _settle_state(call, recorder)
        self._operators = max(recorder.operators, 1)
        self.last_segments = recorder.segments_run
        return result


def _is_holder(leaf: Any) -> bool:
    return holders.kind(type(leaf)) in ("variable", "node", "object")


def _settle_state(call: Call, recorder: LazyRecorder) -> None:
    """Put arrays in the place of the placeholders that the function left in NNX objects."""
    if not call.roots or not recorder.any_held():
        return
    state = call.leaves[call.plain :]
    if recorder.waiting():  # the last segment failed or was interrupted
        for source, value in zip(call.sources, state):
            nnx.write_value(source, value)
        return
    for source in call.sources:
        if type(nnx.read_value(source)) is LazyArray:
            nnx.write_value(source, recorder.real(nnx.read_value(source)))
    if recorder.any_held():
        substitute(call.roots, LazyArray, recorder.real, _is_holder)
