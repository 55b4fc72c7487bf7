"""Running the function itself on every call: around compiled regions, lazily in segments, or eagerly."""

from __future__ import annotations

import gc
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp

from tracedispatch._jax import core, nnx
from tracedispatch._jax.intercept import identity_of
from tracedispatch.capture.control_flow.host_values import is_host_value
from tracedispatch.capture.control_flow.lazy import LazyRecorder
from tracedispatch.capture.control_flow.placeholders import LazyArray
from tracedispatch.capture.control_flow.segments import Compiler, SegmentCache
from tracedispatch.capture.options import Options
from tracedispatch.capture.regions import Regions
from tracedispatch.capture.state.call import Call
from tracedispatch.capture.state.loans import borrowing
from tracedispatch.capture.state.replacing import Replacer, replace_in_sources
from tracedispatch.compile.kernels import placed
from tracedispatch.compile.program import Program
from tracedispatch.dispatch.target import Target
from tracedispatch.dispatch.with_values import call_with_captured_values, call_with_values

_FREELY = nullcontext()
_WARM_UP = 12
CALLS_TO_SETTLE = 2 + _WARM_UP
_FEW_ELEMENTS = 2**14
"""If a function's operators have fewer elements than this on average, it is quicker to run them eagerly."""
_MANY_OPERATORS = 24
_COVERAGE = 0.75
"""Regions are used only if they hold this share of a function's operators. The rest run in eager JAX."""
_TRIALS = 3
"""How many calls get to reach that share, since some branches are shorter than the recorded one."""


def run_eagerly(call: Call, options: Options) -> Any:
    if options.changes_nothing:
        with borrowing(frozenset(map(id, call.objects()))):
            return call_with_values(call.fn, call.roots, *call.originals())
    with jax.default_device(options.device or jax.config.jax_default_device):
        outputs, changes = call.run(call_with_values, placed(call.leaves, options.input_shardings(call)))
    return call.deliver(changes, placed(outputs, options.output_shardings(call, changes, len(outputs))))


class UncachedRunner:
    """Makes the calls on which the function's Python runs. The function gets the caller's own objects.

    Recording a small operator costs more than running it. So once no new sizes appear, a function of small
    operators runs eagerly.
    """

    def __init__(
        self,
        call: Call,
        segments: SegmentCache,
        compiler: Compiler,
        options: Options,
        regions: Regions | None,
    ) -> None:
        self._fn = call.fn
        self._claims = frozenset(map(id, call.objects()))
        self._waits = bool(call.guards.forecast.waits)
        self._options = options
        self._segments = segments
        self._compiler = compiler
        self.regions = regions
        self._calls = 0
        self._trials = 0
        self._operators = _MANY_OPERATORS if self._waits else 0
        self._misses = 0
        self._elements = 0
        self.as_arrays: set[bool] = set()
        """As in `HostArithmetic`. A function that was written for `jax.jit` gets those as JAX arrays."""
        self.last_segments: Collection[Program] = ()
        """The segments that the latest call ran."""
        self.eager_is_quicker = False
        self.stores_arrays = False
        self.uses_regions: bool | None = False if options.needs_graphs or regions is None else None
        """None until regions have been tried."""

    def note_run(self, recorder: LazyRecorder, *, stores_arrays: bool) -> None:
        self._operators, self._elements = max(recorder.operators, 1), recorder.elements
        self.last_segments = recorder.segments_run
        # To find the placeholders that it stores, each call would have to go through all that it ever stored.
        self.stores_arrays |= stores_arrays and not self._options.needs_graphs

    @property
    def prefers_regions(self) -> bool:
        if self.uses_regions is None and self._operators >= _MANY_OPERATORS:
            return self.regions is not None and self.regions.enter(self._fn) is not self._fn
        return bool(self.uses_regions)

    def _holding(self, args: Sequence[Any]) -> AbstractContextManager[Any]:
        """Keeps other threads from recording with the call's objects, which would put tracers in them."""
        if self._waits or not self._claims:
            return _FREELY
        passed = {id(arg) for arg in args if nnx.is_object(arg)}
        return borrowing(self._claims if passed <= self._claims else self._claims | passed)

    def _given(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        if not self.as_arrays:
            return args, kwargs
        is_due = lambda x: is_host_value(x) and type(x) is not bool and hasattr(x, "shape") in self.as_arrays

        def given(key: int | str, arg: Any) -> Any:
            if self._options.static.has(key, len(args)) or not any(
                map(is_due, jax.tree.leaves(arg, nnx.is_object))
            ):
                return arg
            return jax.tree.map(lambda x: jnp.asarray(x) if is_due(x) else x, arg, is_leaf=nnx.is_object)

        return [given(*each) for each in enumerate(args)], {
            name: given(name, x) for name, x in kwargs.items()
        }

    def eagerly(self, call: Call) -> Any:
        if not self._options.changes_nothing:
            return run_eagerly(call, self._options)
        return self.directly(*call.originals())

    def directly(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self._holding(args):
            return call_with_captured_values(self._fn, (), *self._given(args, kwargs))

    def run(self, args: Sequence[Any], kwargs: dict[str, Any], call: Callable[[], Call]) -> Any:
        if self.prefers_regions:
            return self._around_regions(args, kwargs)
        if self.stores_arrays or self._waits or self.eager_is_quicker:
            return self.directly(args, kwargs)
        result = self._lazily(call())
        # Eager JAX would compile each operator for each new size.
        self._calls = self._calls + 1 if self._segments.misses == self._misses else 0
        self._misses = self._segments.misses
        is_small = self._elements < _FEW_ELEMENTS * self._operators
        self.eager_is_quicker = is_small and self._calls >= _WARM_UP and not self._options.needs_graphs
        return result

    def _around_regions(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        regions = self.regions
        assert regions is not None
        before = regions.operators, regions.version
        with self._holding(args):
            result = call_with_captured_values(regions.enter(self._fn), (), *self._given(args, kwargs))
        if self.uses_regions is None and regions.version == before[1]:
            self._trials += 1
            if (
                covers := regions.operators - before[0] >= _COVERAGE * self._operators
            ) or self._trials == _TRIALS:
                self.uses_regions = covers
        return result

    def _lazily(self, call: Call) -> Any:
        args, kwargs = self._given(*call.originals())
        compiler = self._compiler
        if not self._options.device:
            compiler = compiler._replace(target=Target.of_call(call.leaves))
        recorder = LazyRecorder(self._segments, compiler, identity_of(core.eval_trace))
        result = None
        with borrowing(frozenset(map(id, call.objects()))):
            try:
                with compiler.recording(), recorder.active():
                    try:
                        result = call_with_values(call.fn, call.roots, args, kwargs)
                    finally:
                        recorder.flush()
            finally:
                result = Replacer(recorder.real, call.objects())(result)
                stored = _settle_state(call, recorder, (args, kwargs))
        self.note_run(recorder, stores_arrays=stored)
        return result


def _settle_state(call: Call, recorder: LazyRecorder, arguments: Any) -> bool:
    """Put arrays in the place of the placeholders that are left. Returns whether plain state had any."""
    if not recorder.any_held():
        return False
    if recorder.waiting():  # the last segment failed or was interrupted
        for source, value in zip(call.sources, call.leaves[call.plain :]):
            nnx.write_value(source, value)
        return False
    for source in call.sources:
        if type(nnx.read_value(source)) is LazyArray:
            nnx.write_value(source, recorder.real(nnx.read_value(source)))
    if recorder.any_held():
        Replacer(recorder.real)(call.roots)
    if not recorder.any_held():
        return False
    stored: list[None] = []

    def real(value: Any) -> Any:
        stored.extend([None] * recorder.owns(value))
        return recorder.real(value)

    replace = Replacer(real, call.objects())
    replace(arguments)
    replace_in_sources(call.guards.sources, call.values, replace)
    if recorder.any_held():
        gc.collect(1)  # it may only be this call's garbage that holds them
    if recorder.any_held():  # on a line that no recording has come to
        search = call.search(ahead=True)
        replace_in_sources(search.sources, search.values, replace)
        return True
    return bool(stored)
