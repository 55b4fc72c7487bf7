"""The primitive behind a defined operator: how JAX finds its type, runs, differentiates and batches it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from tracedispatch._jax import core, jaxprs, primitives
from tracedispatch._jax.core import Aval, current_trace, set_current_trace
from tracedispatch.dispatch.backend import backend_of
from tracedispatch.dispatch.dispatcher import Dispatcher
from tracedispatch.dispatch.host import HostKernel
from tracedispatch.dispatch.kernel_call import one_by_one
from tracedispatch.dispatch.kernel_selection import implemented, references, run_on_backend
from tracedispatch.dispatch.keys import Key, all_keys, backend_for
from tracedispatch.dispatch.operator import DefinedOperator, Operator, Params
from tracedispatch.dispatch.results import NoShapeRule, ResultError
from tracedispatch.dispatch.schema import Schema
from tracedispatch.dispatch.state import State
from tracedispatch.dispatch.table import Registration, registry


def create(schema: Schema) -> DefinedOperator:
    rules = _Rules()
    primitive = primitives.define_primitive(
        schema.full_name,
        multiple_results=len(schema.returns) != 1 or schema.returns[0].is_list,
        shapes=rules.shapes,
        eager=lambda *arrays, **params: rules.on_backend(backend_of(arrays), *arrays, **params),
        differentiable=rules.differentiable,
        batched=rules.batched,
        for_platform=lambda target: functools.partial(
            rules.lowered, backend_for(target.platform), target.has_several_devices
        ),
    )
    rules.op = DefinedOperator(primitive, schema, Dispatcher)
    return rules.op


def decomposition(op: Operator, params: Params) -> Callable[..., Any] | None:
    """An operator's meaning in terms of others, as a function of its arrays, if JAX can trace one."""
    if isinstance(op, DefinedOperator):
        rules = _Rules()
        rules.op = op
        return functools.partial(rules.reference, **params) if rules.first.differentiable else None
    return next((functools.partial(entry.fn, **params) for entry in registry.at(op, None)), None)


class _Rules:
    op: DefinedOperator

    def on_backend(self, backend: Key, /, *arrays: Any, **params: Any) -> Any:
        with set_current_trace(Dispatcher(current_trace(), State(backend=backend))):
            return self.op.primitive.bind(*arrays, **params)

    def lowered(self, backend: Key, several_devices: bool, /, *arrays: Any, **params: Any) -> Any:
        portable = several_devices and implemented(self.op, Key.XLA)
        return self.on_backend(Key.XLA if portable else backend, *arrays, **params)

    def _reference_backend(self) -> Key:
        """Where its meaning is taken from: what serves every device, or else some device's kernel."""
        backends = (Key.XLA, backend_of(()), *(key for key in all_keys() if key.is_backend))
        return next((key for key in backends if implemented(self.op, key)), backends[1])

    def reference(self, /, *arrays: Any, **params: Any) -> Any:
        backend, (args, named) = self._reference_backend(), self.op.unpack(arrays, params)
        scope = Dispatcher(current_trace(), State(backend=backend))
        return run_on_backend(scope, backend, self.op, tuple(args), named, as_reference=True)

    @property
    def first(self) -> Registration:
        """What `reference` tries first."""
        return references(self.op, self._reference_backend())[0]

    def shapes(self, /, *avals: Aval, **params: Any) -> Any:
        op = self.op
        if rule := op._rule("shape"):
            args, named = op.unpack(avals, params)
            out = [core.result_type(like, avals) for like in self._listed(rule(*args, **named))]
        elif isinstance(self.first.fn, HostKernel):
            if not avals or len(op.schema.returns) != 1 or not op.has_one_result:
                raise NoShapeRule(
                    f"{op.name} needs a shape rule: its result is not one array like its first argument."
                )
            out = [core.result_type(avals[0], avals)]
        else:
            run = functools.partial(self.reference, **params)
            try:
                out = jaxprs.stage(lambda *arrays: self._listed(run(*arrays)), avals).out_avals
            except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
                raise NoShapeRule(
                    f"The kernel of {op.name} reads its arguments' values, so JAX cannot trace it. "
                    "Register it with host=True."
                ) from error
        return out[0] if op.has_one_result else out

    def _listed(self, out: Any) -> list[Any]:
        schema = self.op.schema
        results = list(out) if isinstance(out, (list, tuple)) else [out]
        if self.op.has_one_result:
            fits = not isinstance(out, (list, tuple))
        else:
            fits = (
                any(r.is_list for r in schema.returns)
                or schema.any_returns
                or len(results) == len(schema.returns)
            )
        if not fits or not all(hasattr(result, "shape") and hasattr(result, "dtype") for result in results):
            raise ResultError(f"{self.op.name} gave {out!r}, which does not fit its schema {schema}")
        return results

    def differentiable(self, params: Params) -> Callable[..., Any]:
        if (custom := self.op._own_derivative(params)) is not None:
            return custom
        if not self.first.differentiable:
            why = "runs on the host" if isinstance(self.first.fn, HostKernel) else "has only an opaque kernel"
            raise NotImplementedError(
                f"{self.op.name} {why}, so JAX cannot differentiate it. "
                "Give it a decomposition, or a formula:\n"
                f'  @td.gradients.DEFAULT.formula("{self.op.name}")\n'
                "  def formula(x): return op(x), lambda g: (g * slope(x),)"
            )
        return functools.partial(self.reference, **params)

    def batched(self, arrays: Sequence[Any], axes: Sequence[int | None], /, **params: Any) -> tuple[Any, Any]:
        op = self.op
        if rule := op._rule("batching"):
            (args, named), (arg_axes, _) = op.unpack(arrays, params), op.unpack(axes, params)
            out, out_axes = rule(tuple(args), tuple(arg_axes), **named)
            if op.has_one_result:
                return out, out_axes
            return list(out), list(out_axes) if isinstance(out_axes, (list, tuple)) else [out_axes] * len(out)
        kinds = [entry.kind for entry in implemented(op, Key.XLA) if entry.differentiable]
        if kinds == ["decomposition"] and op._own_derivative(params) is None:
            out = jax.vmap(functools.partial(self.reference, **params), in_axes=tuple(axes))(*arrays)
        else:  # batching a kernel's insides would lose the operator, and with it any formula for it
            out = one_by_one(functools.partial(op.primitive.bind, **params), arrays, axes)
        return out, 0 if op.has_one_result else [0] * len(out)
