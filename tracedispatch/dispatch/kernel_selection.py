"""The one way in which a call gets its kernel.

A backend's kernels are tried newest first, then the decomposition, then the fallback, and each may decline.
Tuning and lowering only name an entry to try before the others.

XLA cannot split a platform's kernel over devices. So on a mesh, only a call within a `shard_map` over all
axes gets one, and `compile/sharded_kernels.py` puts calls there. Our own kernels then see no mesh at all.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax.core import Aval
from tracedispatch._util.lru import LRU
from tracedispatch.dispatch.backend import LeftOut, Use, hand_to_jax, no_kernel, using
from tracedispatch.dispatch.kernel_call import Plain, call_on_shard, call_opaque
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import DefinedOperator, Operator, Params
from tracedispatch.dispatch.results import check_results
from tracedispatch.dispatch.scope import Scope
from tracedispatch.dispatch.shards import mesh_around
from tracedispatch.dispatch.state import State
from tracedispatch.dispatch.table import Registration, fallthrough, registry

_PLATFORMS = (Key.CPU, Key.GPU, Key.TPU)
_insisted = contextvars.ContextVar("insisted", default=False)


class Selection(NamedTuple):
    """What is held at a backend's key: by `td.use_backend`, or by the executor while it lowers a graph."""

    note: Callable[[Operator, Registration], Any]
    """Is told of each kernel or decomposition that takes a call, and of each kernel that is left out."""
    prefer: Callable[..., Registration | None] | None = None
    """From `(op, args, params, candidates)`, the one to insist on."""
    use: Use | None = None
    traces: LRU[Any] | None = None
    """Our kernels that have been traced while one graph is lowered."""
    is_split: bool = False
    """Whether the graph runs on a mesh, which the types of its values need not show."""


def is_worthwhile(guess: bool) -> bool:
    """Whether a kernel that can take a call should. Its own `guess` decides, unless it is being tuned."""
    return guess or _insisted.get()


@contextlib.contextmanager
def insisting() -> Iterator[None]:
    token = _insisted.set(True)
    try:
        yield
    finally:
        _insisted.reset(token)


def implemented(op: Operator, backend: Key) -> list[Registration]:
    """The kernels and decomposition that a backend would try."""
    return [entry for entry in registry.candidates(op, backend) if entry.kind != "fallback"]


def references(op: Operator, backend: Key) -> list[Registration]:
    """A backend's candidates as they give an operator its meaning: what JAX can see into comes first."""
    rank = lambda entry: (entry.kind == "fallback", not entry.differentiable)
    return sorted(registry.candidates(op, backend), key=rank)


def is_overridden(op: Operator, backend: Key) -> bool:
    """Whether a user has registered something for an operator, which comes before any kernel of ours."""
    if isinstance(op, DefinedOperator) and registry.overrides_jax:
        return True  # perhaps for one of its parts
    return not all(entry.is_shipped for entry in registry.candidates(op, backend))


def run_entry(entry: Registration, op: Operator, args: Sequence[Any], params: Params) -> Any:
    return entry.fn(op, args, params) if entry.kind == "fallback" else entry.fn(*args, **params)


def has_kernel_for(op: Operator, backend: Key, avals: Sequence[Aval], packed: Params) -> bool:
    """Whether any of a backend's own kernels can take a call of these types on one device."""

    def accepts(entry: Registration) -> bool:
        accepted = []

        def attempt(*arrays: Any) -> list[Any]:
            accepted.append(_run_insisting(entry, op, *op.unpack(arrays, packed)) is not NotImplemented)
            return []

        jaxprs.stage(attempt, avals)
        return accepted[0]

    with core.outside_any_mesh():
        return any(entry.fn is not fallthrough and accepts(entry) for entry in registry.at(op, backend))


def run_on_backend(
    scope: Scope,
    backend: Key,
    op: Operator,
    args: Sequence[Any],
    params: Params,
    *,
    as_reference: bool = False,
) -> Any:
    """`as_reference`, the call is traced for its types or its derivative, so nothing of it is hidden."""
    entries = references(op, backend) if as_reference else registry.candidates(op, backend)
    selection = scope.state.held.get(backend)
    if backend in _PLATFORMS and not (as_reference or scope.concrete) and registry.at(op, backend):
        mesh = mesh_around(map(core.typeof, op.pack(args, params)[0]))
        is_whole = mesh is not None and mesh.are_all_axes_manual
        is_split = not is_whole and (
            (mesh is not None and mesh.size > 1) or (selection and selection.is_split)
        )
        if is_split and (implemented(op, Key.XLA) or not isinstance(op, DefinedOperator)):
            entries = registry.candidates(op, Key.XLA)
        elif is_whole and not is_overridden(op, backend):  # a user's kernel may use the mesh's axes
            with core.set_current_trace(scope.parent_trace):
                return call_on_shard(
                    functools.partial(_as_on_one_device, scope, backend, op), op, args, params
                )
    preferred = selection and selection.prefer and selection.prefer(op, args, params, entries)
    for entry in (preferred, *entries) if preferred else entries:
        if entry.fn is fallthrough or backend in scope.state.excluded:
            break
        run = _run_insisting if entry.kind == "kernel" and entry is preferred else run_entry
        # A decomposition's parts have kernels of their own. A kernel's are plain JAX, so that it can call
        # the operator that it stands in for.
        has_parts = entry.kind == "decomposition"
        out = NotImplemented
        with using(selection and selection.use), _noting_why_not(selection, op, entry):
            if not (as_reference or scope.concrete) and _is_opaque(entry, op, args, params):
                call = functools.partial(run, entry, op)
                with core.set_current_trace(scope.parent_trace):
                    call = scope.carry(call) if has_parts else call
                    is_ours = entry.is_shipped and backend in _PLATFORMS and not entry.differentiable
                    in_plain_jax = functools.partial(_in_plain_jax, type(scope), backend, op)
                    plain = Plain(backend, in_plain_jax) if is_ours else None
                    traces = selection.traces if is_ours and selection and not preferred else None
                    out = call_opaque(call, entry, op, args, params, plain, traces)
            else:
                with core.set_current_trace(scope if has_parts else scope.parent_trace):
                    out = run(entry, op, args, params)
        if out is not NotImplemented:
            if selection is not None and entry.kind != "fallback":
                selection.note(op, entry)
            with core.set_current_trace(scope.parent_trace):
                return _checked(entry, op, args, params, out)
    raise no_kernel(op, backend, args)


_run_insisting = insisting()(run_entry)


@contextlib.contextmanager
def _noting_why_not(selection: Selection | None, op: Operator, entry: Registration) -> Iterator[None]:
    try:
        yield
    except LeftOut as reason:
        if selection is not None:
            selection.note(op, dataclasses.replace(entry, left_out=str(reason)))


def _as_on_one_device(scope: Scope, backend: Key, op: Operator, args: Sequence[Any], params: Params) -> Any:
    selection = scope.state.held.get(backend)
    state = State().including(backend, selection and selection._replace(is_split=False))
    return run_on_backend(type(scope)(core.current_trace(), state), backend, op, tuple(args), params)


def _in_plain_jax(kind: type[Scope], backend: Key, op: Operator, args: Sequence[Any], params: Params) -> Any:
    """By the kernel that would have run without the opaque ones, or else by the decomposition."""
    scope = kind(core.current_trace(), State(backend=backend))
    return run_on_backend(scope, backend, op, tuple(args), params, as_reference=True)


def _is_opaque(entry: Registration, op: Operator, args: Sequence[Any], params: Params) -> bool:
    """Whether a transformation must not look into what an entry computes. A formula comes before that."""
    if entry.kind == "fallback" or not entry.differentiable:
        return not entry.differentiable
    return isinstance(op, DefinedOperator) and op._own_derivative(op.pack(args, params)[1]) is not None


def _checked(entry: Registration, op: Operator, args: Sequence[Any], params: Params, out: Any) -> Any:
    """A backend's result, held to the operator's types wherever these do not come from that very kernel."""
    if entry.fn is hand_to_jax:
        return out
    if isinstance(op, DefinedOperator) and not op._rule("shape"):
        first, *others = references(op, Key.XLA)
        if entry is first or (entry in others and entry.differentiable) or first.fn is hand_to_jax:
            return out if op.has_one_result or not isinstance(out, tuple) else list(out)
    return check_results(f"The {entry.kind} {entry.name}", op, args, params, out)
