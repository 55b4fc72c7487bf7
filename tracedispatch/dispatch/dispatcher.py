"""The dispatcher proper: it has an operator for each primitive, and sends each call to its highest key."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from tracedispatch._jax import bodies as body_params
from tracedispatch._jax import core, jaxprs, source
from tracedispatch._jax.core import Primitive, Trace, set_current_trace
from tracedispatch._jax.intercept import FunctionCall, Identity, stage_constant
from tracedispatch._jax.primitives import known_primitives
from tracedispatch.dispatch import bodies, context, values
from tracedispatch.dispatch.backend import backend_of, no_kernel
from tracedispatch.dispatch.handlers import run_handlers
from tracedispatch.dispatch.kernel_selection import run_entry, run_on_backend
from tracedispatch.dispatch.keys import Key, KeySet, check_key
from tracedispatch.dispatch.operator import DefinedOperator, Operator, Params, definitions
from tracedispatch.dispatch.replay import replay
from tracedispatch.dispatch.schema import Argument, Schema
from tracedispatch.dispatch.scope import Recorder, Scope
from tracedispatch.dispatch.state import State
from tracedispatch.dispatch.table import fallthrough, register_builtin, registry
from tracedispatch.dispatch.value_bodies import with_forwarded_values


class Marks:
    in_use = False
    """Whether any `excluding` has had to mark the name stack."""


_by_primitive: dict[Primitive, Operator] = {}


def operator_for(primitive: Primitive) -> Operator:
    """The operator of any primitive. One that is met for the first time is called `lax::<its name>`."""
    op = _by_primitive.get(primitive)
    if op is None:
        result = Argument("Tensor[]" if primitive.multiple_results else "Tensor")
        schema = Schema("lax", primitive.name, None, (), (result,), any_arguments=True)
        op = _by_primitive.setdefault(primitive, Operator(primitive, schema, Dispatcher))
    return op


def publish(op: DefinedOperator) -> None:
    _by_primitive[op.primitive] = op
    definitions[op.name] = [*definitions.get(op.name, ()), op]
    registry.note_change()


def withdraw(op: DefinedOperator) -> None:
    if remaining := [other for other in definitions[op.name] if other is not op]:
        definitions[op.name] = remaining
    else:
        del definitions[op.name]
    registry.note_change()


def all_operators() -> dict[str, Operator]:
    """Every operator that can be named now."""
    for primitive in known_primitives().values():
        operator_for(primitive)
    met = {op.name: op for op in reversed(list(_by_primitive.values())) if type(op) is Operator}
    lowered = {op.name: op for op in map(operator_for, known_primitives().values()) if type(op) is Operator}
    return met | lowered | {name: ops[-1] for name, ops in definitions.items()}


def find_operator(name: str) -> Operator:
    """The operator called `name`, such as `lax::add`."""
    if name in definitions:
        return definitions[name][-1]
    operators = all_operators()
    if name not in operators:
        nearest = difflib.get_close_matches(name, operators)
        hint = f" The nearest are {', '.join(nearest)}." if nearest else ""
        raise KeyError(f"There is no operator {name!r}.{hint}")
    return operators[name]


def operators_within(params: Params) -> Iterator[Operator]:
    """Every operator in the bodies among `params`, at any depth."""
    return (operator_for(eqn.primitive) for eqn in jaxprs.calls_within(params))


class Dispatcher(Scope):
    operator_for = staticmethod(operator_for)

    @staticmethod
    def recording(recorder: Recorder, parent: Trace, identity: Any = None) -> Dispatcher:
        """A new level that records. Given no identity, it is a transformation to Flax, as `jax.jit` is."""
        return Dispatcher(parent, State().including(Key.Tracer, recorder), identity or Identity())

    @staticmethod
    def current() -> Dispatcher:
        """The scope in force, or an empty one on a new level if a JAX transformation is innermost."""
        trace = core.current_trace()
        return trace if isinstance(trace, Dispatcher) else Dispatcher(trace, State())

    @staticmethod
    def bind(primitive: Primitive, arrays: Sequence[Any], params: Params) -> Any:
        """As `primitive.bind`, but the arrays and the results may be values."""
        if not (values.Value._any_made and any(isinstance(array, values.Value) for array in arrays)):
            return primitive.bind(*arrays, **params)
        scope = current_scope()
        with set_current_trace(scope.with_state(scope.state._replace(values=True))):
            out = primitive.bind(*map(values.wrap, arrays), **params)
        # What an outer call wrapped stays wrapped, since its code goes on.
        release = lambda result: result if any(result is x for x in arrays) else values.unwrap(result)
        return [*map(release, out)] if primitive.multiple_results else release(out)

    def _unmarked(self) -> Dispatcher:
        """This scope without the keys that a guard on the far side of a transformation excludes."""
        names = [
            name for name in source.scope_names(source.current_names().stack) if name.startswith(context.MARK)
        ]
        keys = (
            frozenset(getattr(Key, name.removeprefix(context.MARK)) for name in names) - self.state.excluded
        )
        return (
            self.derived(keys, lambda scope: scope.with_state(scope.state.excluding(keys))) if keys else self
        )

    def intercept(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        scope = self._unmarked() if Marks.in_use else self
        op = operator_for(primitive)
        if scope._only_records and type(op) is Operator and not registry.overrides_tracer:
            return scope.recorder.record(op, args, params)  # type: ignore[union-attr]
        if primitive.name in body_params.WITH_BODIES and scope._acts_within(args, params):
            return bodies.enter(scope, primitive, args, params)
        if scope._only_picks_kernels and type(op) is Operator and not registry.overrides_jax:
            with set_current_trace(scope.parent_trace):
                return primitive.bind(*args, **params)
        if scope.goes_to_mode and type(op) is Operator:
            return run_handlers(scope, op, args, params, None, Key.Python)
        keys = scope.keys_for(args)
        args, params = op.unpack(args, params)
        return scope.dispatch(op, tuple(args), params, keys)

    def intercept_call(self, call: FunctionCall) -> Any:
        scope = self._unmarked() if Marks.in_use else self
        if scope.intercepts:
            if scope.concrete and not call.is_shard_map:
                with set_current_trace(scope):
                    return call.run_body()
            if scope.opens_shard_maps and (opened := call.unsharded()):
                with set_current_trace(scope):
                    return opened[1]([*map(core.as_array, replay(opened[0], *call.args))])
            given = call.args
            if scope.state.values:  # JAX needs arrays to differentiate and to shard
                with set_current_trace(scope):
                    call = call.mapped(values.plain)
            # The user's own derivative comes before the table, so Autograd stays out of its functions.
            call = call.wrapped(functools.partial(scope.carry, gradients=not call.has_custom_derivative))
            if call.is_shard_map and scope.state.values and values.any_wrapped(given):
                with set_current_trace(scope.beneath):
                    staged, pack = call.stage()
                    return pack(with_forwarded_values(staged, given, replay(staged, *call.args)))
        if scope.recorder is not None:
            with set_current_trace(scope.beneath):
                return scope.recorder.record_call(call)
        with set_current_trace(scope.parent_trace):
            return call.bind()

    def intercept_constant(self, value: Any) -> Any:
        if type(value) is values.ValueTracer:
            return value
        if self.recorder is not None:
            return self.recorder.record_constant(value)
        return stage_constant(self.parent_trace, value)

    def _acts_within(self, args: Sequence[Any], params: Params) -> bool:
        """Whether this scope would do anything to an operator in these bodies. If not, they stay whole."""
        if self._only_modes or (self.state.values and values.any_wrapped(args)):
            return True
        if not self.intercepts:
            return False
        policy = self.state.held.get(Key.Autocast) if Key.Autocast in self.keys else None
        selective = (
            Key.Autograd,
            Key.Tracer,
            policy and len(registry.at(None, Key.Autocast)) == 1 and Key.Autocast,
        )
        backend = self.state.backend or backend_of(args)
        if backend.is_added or any(key not in selective for key in self.keys):
            return True
        table = self.state.held.get(Key.Autograd) if Key.Autograd in self.keys else None
        for op in operators_within(params):
            if policy and (policy.may_cast(op) or registry.at(op, Key.Autocast)):
                return True
            if len(registry.candidates(op, backend)) > 1 or (table is not None and table.has_any(op)):
                return True
            if Key.Autograd in self.keys and registry.at(op, Key.Autograd):
                return True
        return False

    def redispatch(self, op: Operator, keys: KeySet, args: Sequence[Any], params: Params) -> Any:
        if isinstance(op, DefinedOperator):
            args, params = op._complete(args, params)
        backends = [key for key in keys if check_key(key).is_backend]
        scope = self.with_state(self.state.including(backends[0])) if len(backends) == 1 else self
        active = self.keys_for(op.pack(args, params)[0])
        return scope.dispatch(op, tuple(args), params, [key for key in active if key in keys])

    def dispatch_below(self, key: Key, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        keys = self.keys_for(op.pack(args, params)[0]) if self.state.values else self.keys
        return self.dispatch(op, args, params, [lower for lower in keys if lower.priority < key.priority])

    def dispatch(self, op: Operator, args: tuple[Any, ...], params: Params, keys: Sequence[Key]) -> Any:
        """Run a call at the highest of `keys` that does not fall through, or else at its backend."""
        if self.state.values and Key.Python not in keys:  # no value gets its turn
            with set_current_trace(self):
                args = tuple(jax.tree.map(values.plain, list(args)))
        for key in keys:
            for entry in registry.candidates(op, key):
                if entry.fn is fallthrough:
                    break
                with set_current_trace(self):
                    out = run_entry(entry, op, args, params)
                if out is not NotImplemented:
                    return out
            else:
                raise no_kernel(op, key, args)
        return self._run_on_backend(op, args, params)

    def _run_on_backend(self, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        backend = self.state.backend
        if backend is None:
            # An outer scope picks the kernel, and so does lowering where JAX is tracing for some device.
            if not self.outermost or (isinstance(op, DefinedOperator) and not self.concrete):
                with set_current_trace(self.parent_trace):
                    return op(*args, **params)
            backend = backend_of(args)
        return run_on_backend(self, backend, op, args, params)


current_scope = Dispatcher.current


def record_node(op: Operator, args: tuple[Any, ...], params: Params) -> Any:
    scope = current_scope()
    if scope.recorder is None:
        return scope.dispatch_below(Key.Tracer, op, args, params)
    return scope.recorder.record(op, *op.pack(args, params))


register_builtin(Key.Tracer, record_node)
