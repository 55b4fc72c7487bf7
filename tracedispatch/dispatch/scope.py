"""The dispatcher proper: a scope holds the active keys, and sends each call to the highest of them.

A scope is a JAX trace, so it is per thread, and it keeps its place among JAX's transformations. Scopes
never change: entering a mode or a guard makes a new one. Those made with no transformation between them
share their parent trace and form one level, within which key order decides.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import jax

from tracedispatch._jax import bodies as body_params
from tracedispatch._jax import core, source
from tracedispatch._jax.core import Aval, Primitive, Trace, set_current_trace
from tracedispatch._jax.intercept import FunctionCall, Identity, Interceptor, identity_of, stage_constant
from tracedispatch._jax.source import Origin
from tracedispatch.dispatch import bodies, context, values
from tracedispatch.dispatch.keys import Key, KeySet, backend_for, check_key
from tracedispatch.dispatch.operator import DefinedOperator, Operator, Params, operator_for
from tracedispatch.dispatch.results import check_results
from tracedispatch.dispatch.table import NoKernelError, Registration, fallthrough, registry

F = TypeVar("F", bound=Callable[..., Any])

_NO_KEYS: KeySet = frozenset()
_HANDLER_KEYS = (Key.Python, Key.PreDispatch)
_MODE_KEYS = (Key.PythonTLSSnapshot, Key.Python)
_PYTHON = frozenset({Key.Python})


class _Marks:
    in_use = False
    """Whether any `excluding` has had to mark the name stack."""


class Recorder(Protocol):
    """What the Tracer key records into."""

    def record(self, op: Operator, args: Sequence[Any], params: Params) -> Any: ...

    def record_call(self, call: FunctionCall) -> Any: ...

    def record_constant(self, value: Any) -> Any: ...


class State(NamedTuple):
    """What a scope dispatches by."""

    included: KeySet = _NO_KEYS
    excluded: KeySet = _NO_KEYS
    held: Mapping[Key, Any] = MappingProxyType({})
    """What each key works with: its stack of modes, the gradient table, the recorder, a backend's log."""
    backend: Key | None = None
    """The backend asked for. With None it is that of the arguments' device."""
    values: bool = False
    """Whether arguments may be `td.Value`s, which bring the Python key with them."""

    def including(self, key: Key, held: Any = None) -> State:
        state = (
            self._replace(backend=key) if key.is_backend else self._replace(included=self.included | {key})
        )
        return state if held is None else state._replace(held={**self.held, key: held})

    def excluding(self, keys: KeySet) -> State:
        return self._replace(excluded=self.excluded | keys)

    def without(self, *keys: Key) -> State:
        held = {key: value for key, value in self.held.items() if key not in keys}
        return self._replace(included=self.included.difference(keys), held=held)


class Scope(Interceptor):
    """The dispatcher's state at one point of a program."""

    def __init__(self, parent: Trace, state: State, identity: Any = None) -> None:
        recorder = state.held.get(Key.Tracer)
        super().__init__(parent, identity or identity_of(parent), keep_high=recorder is not None)
        self.state = state
        self.keys = _ordered(state.included, state.excluded)
        self.recorder: Recorder | None = recorder if Key.Tracer in self.keys else None
        evaluates = parent is core.eval_trace or (isinstance(parent, Scope) and parent.concrete)
        self.concrete: bool = evaluates and self.recorder is None
        self.outermost = not any(isinstance(trace, Scope) for trace in core.ancestors(parent))
        self._derived: dict[Any, Any] = {}
        self._only_modes = self.keys == _MODE_KEYS and Key.Python in state.held and not state.values

    def run_handlers(
        self, op: Operator, args: Sequence[Any], params: Params, avals: Sequence[Aval] | None, key: Key
    ) -> Any:
        raise NotImplementedError  # the handlers module, which is built on this one, puts its own here

    @property
    def goes_to_mode(self) -> bool:
        """Whether every primitive goes straight to a Python mode, so that the keys need not be walked."""
        return self._only_modes and not registry.overrides_python

    @staticmethod
    def recording(recorder: Recorder, parent: Trace) -> Scope:
        """A new level that records. To Flax it is a transformation of its own, as `jax.jit` is."""
        return Scope(parent, State().including(Key.Tracer, recorder), Identity())

    def with_state(self, state: State) -> Scope:
        return Scope(self.parent_trace, state, self.identity)

    def derived(self, name: Any, make: Callable[[Scope], Any]) -> Any:
        """`make(self)`, computed once for this scope."""
        found = self._derived.get(name)
        if found is None:
            found = self._derived[name] = make(self)
        return found

    @property
    def intercepts(self) -> bool:
        """Whether anything but recording is asked of this scope."""
        if self.state.backend is not None or self.state.values:
            return True
        return len(self.keys) > 1 if self.recorder is not None else bool(self.keys) or registry.overrides_jax

    def watches(self, args: Sequence[Any]) -> bool:
        """Whether some key wants to see each operator of a compiled function called with `args`."""
        return bool(self.keys) or (self.state.values and values.any_wrapped(args))

    def keys_for(self, args: Sequence[Any]) -> tuple[Key, ...]:
        """A call's keys: the scope's, and Python if there is a value among its arguments."""
        if self.state.values and values.any_wrapped(args):
            return _ordered(self.state.included | _PYTHON, self.state.excluded)
        return self.keys

    @property
    def or_parent(self) -> Trace:
        """This scope, or its parent if it has nothing to do. JAX is quicker without it."""
        return self if self.recorder is not None or self.intercepts else self.parent_trace

    @property
    def beneath(self) -> Trace:
        """Where a call goes when no key but Tracer acts on it."""
        if self.recorder is None:
            return self.parent_trace
        if not self.intercepts:
            return self
        return self.derived("beneath", lambda s: s.with_state(State().including(Key.Tracer, s.recorder)))

    def carry(self, fn: F, *, gradients: bool = True) -> F:
        """`fn`, run with this scope's keys on top of whichever trace is current when it is called."""
        state = self.state.without(Key.Tracer) if gradients else self.state.without(Key.Tracer, Key.Autograd)
        if not Scope(core.eval_trace, state).intercepts:
            return fn

        def carried(*args: Any) -> Any:
            with set_current_trace(Scope(core.current_trace(), state)):
                return fn(*args)

        return cast(F, context.from_here(carried))

    def _unmarked(self) -> Scope:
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
        scope = self._unmarked() if _Marks.in_use else self
        if primitive.name in body_params.WITH_BODIES and scope._acts_within(args, params):
            return bodies.enter(scope, primitive, args, params)
        op = operator_for(primitive)
        if scope.goes_to_mode and type(op) is Operator:
            return scope.run_handlers(op, args, params, None, Key.Python)
        keys = scope.keys_for(args)
        args, params = op.unpack(args, params)
        return scope.dispatch(op, tuple(args), params, keys)

    def intercept_call(self, call: FunctionCall) -> Any:
        scope = self._unmarked() if _Marks.in_use else self
        if scope.intercepts:
            if scope.concrete and not call.is_shard_map:
                with set_current_trace(scope):
                    return call.run_body()
            if scope.state.values:  # JAX needs arrays to differentiate and to shard
                with set_current_trace(scope):
                    call = call.mapped(values.plain)
            # The user's own derivative comes before the table, so Autograd stays out of its functions.
            call = call.wrapped(functools.partial(scope.carry, gradients=not call.has_custom_derivative))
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
        if any(key is not Key.Autograd and key is not Key.Tracer for key in self.keys):
            return True
        table = self.state.held.get(Key.Autograd) if Key.Autograd in self.keys else None
        backend = self.state.backend or backend_of(args)
        for op in bodies.operators_within(params):
            if len(registry.candidates(op, backend)) > 1 or (table is not None and table.lookup(op)):
                return True
            if Key.Autograd in self.keys and registry.at(op, Key.Autograd):
                return True
        return False

    def redispatch(self, op: Operator, keys: KeySet, args: Sequence[Any], params: Params) -> Any:
        if isinstance(op, DefinedOperator):
            args, params = op.complete(args, params)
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
                    out = _run(entry, op, args, params)
                if out is not NotImplemented:
                    return out
            else:
                raise _no_kernel(op, key, args)
        return self._run_on_backend(op, args, params)

    def _run_on_backend(self, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        backend = self.state.backend
        if backend is None:
            # An outer scope picks the kernel, and so does lowering where JAX is tracing for some device.
            if not self.outermost or (isinstance(op, DefinedOperator) and not self.concrete):
                with set_current_trace(self.parent_trace):
                    return op(*args, **params)
            backend = backend_of(args)
        if backend not in self.state.excluded:
            for entry in registry.candidates(op, backend):
                if entry.fn is fallthrough:
                    break
                # A decomposition's parts have kernels of their own. A kernel's are plain JAX, so that it
                # can call the operator that it stands in for.
                with set_current_trace(self if entry.kind == "decomposition" else self.parent_trace):
                    out = _run(entry, op, args, params)
                if out is not NotImplemented:
                    if (log := self.state.held.get(backend)) is not None and entry.kind != "fallback":
                        log(op, entry)
                    with set_current_trace(self.parent_trace):
                        return _checked(entry, op, args, params, out)
        raise _no_kernel(op, backend, args)

    def __repr__(self) -> str:
        return f"Scope({', '.join(key.name for key in self.keys)})"


@functools.cache
def _ordered(included: KeySet, excluded: KeySet) -> tuple[Key, ...]:
    active = included - excluded
    if any(key in active for key in _HANDLER_KEYS):
        active = (active | {Key.PythonTLSSnapshot}) - excluded
    return tuple(sorted(active, key=lambda key: -key.priority))


def _run(entry: Registration, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
    return entry.fn(op, args, params) if entry.kind == "fallback" else entry.fn(*args, **params)


def _checked(entry: Registration, op: Operator, args: tuple[Any, ...], params: Params, out: Any) -> Any:
    """A backend's result, held to the operator's types wherever these do not come from that very kernel."""
    if entry.fn is hand_to_jax:
        return out
    if isinstance(op, DefinedOperator) and not op.rule("shape"):
        portable = registry.candidates(op, Key.XLA)
        if entry in portable or portable[0].fn is hand_to_jax:
            return out if op.has_one_result or not isinstance(out, tuple) else list(out)
    return check_results(f"The {entry.kind} {entry.name}", op, args, params, out)


def _no_kernel(op: Operator, key: Key, args: Sequence[Any]) -> NoKernelError:
    types = ", ".join(core.describe(core.typeof(arg)) for arg in jax.tree.leaves(args))
    line = Origin.here().line
    return NoKernelError(
        f"{'Backend' if key.is_backend else 'Key'} {key.name} cannot run {op.name} on {types or 'no arrays'}"
        f"{f' ({line})' if line else ''}.\nIt has no kernel, decomposition or fallback that takes the call. "
        f'Register one with Library.impl("{op.name}", td.Key.{key.name}).'
    )


@functools.cache
def _sole_backend() -> Key | None:
    return Key.CPU if jax.default_backend() == "cpu" and jax.device_count() == 1 else None


def backend_of(args: Sequence[Any]) -> Key:
    """The backend of the device that JAX would run these arguments on. It is XLA for several devices."""
    if sole := _sole_backend():
        return sole
    for arg in jax.tree.leaves(args):
        if type(arg) is core.ConcreteArray and arg.committed:
            devices = arg.sharding.device_set
            return backend_for(next(iter(devices)).platform) if len(devices) == 1 else Key.XLA
    if jax.sharding.get_abstract_mesh().size > 1:
        return Key.XLA
    device = jax.config.jax_default_device
    return backend_for(getattr(device, "platform", device) or jax.default_backend())


def current_scope() -> Scope:
    """The scope in force, or an empty one on a new level if a JAX transformation is innermost."""
    trace = core.current_trace()
    return trace if isinstance(trace, Scope) else Scope(trace, State())


@contextmanager
def changed_state(change: Callable[[State], State]) -> Iterator[None]:
    scope = current_scope()
    with set_current_trace(scope.with_state(change(scope.state))):
        yield


def including(*keys: Key) -> Any:
    """A guard that adds `keys` to every call inside it. A backend key replaces the backend."""
    checked = [check_key(key) for key in keys]
    return changed_state(lambda state: functools.reduce(State.including, checked, state))


@contextmanager
def excluding(*keys: Key) -> Iterator[None]:
    """A guard that takes `keys` from every call inside it, also where they are included."""
    checked = frozenset(map(check_key, keys))
    scope = current_scope()
    with ExitStack() as stack:
        if scope.parent_trace is not core.eval_trace or scope.recorder is not None:
            # The scopes beyond a transformation get these calls later, if at all. JAX keeps names with them.
            _Marks.in_use = True
            for key in sorted(checked, key=repr):
                if key.priority > Key.Tracer.priority:
                    stack.enter_context(jax.named_scope(context.MARK + key.name))
        stack.enter_context(changed_state(lambda state: state.excluding(checked)))
        yield


def hand_to_jax(op: Operator, args: tuple[Any, ...], params: Params) -> Any:
    """The fallback of JAX's own backends. A defined operator has no meaning there but its registrations."""
    return NotImplemented if isinstance(op, DefinedOperator) else op(*args, **params)


def record_node(op: Operator, args: tuple[Any, ...], params: Params) -> Any:
    scope = current_scope()
    if scope.recorder is None:
        return scope.dispatch_below(Key.Tracer, op, args, params)
    return scope.recorder.record(op, *op.pack(args, params))


def register_builtin(key: Key, fn: Callable[..., Any]) -> None:
    registry.add(None, key, Registration("fallback", fn, "built in"))


for _key in (Key.CPU, Key.GPU, Key.TPU, Key.XLA):
    register_builtin(_key, hand_to_jax)
register_builtin(Key.Autocast, fallthrough)
register_builtin(Key.Tracer, record_node)
