"""Giving a graph's operators a backend's kernels. A graph is lowered by dispatching each node at that key.

A kernel that was registered for one of JAX's primitives would slow every mode. So kernels are registered for
operators of our own, and `offer_to_kernels` puts those operators in the place of the primitives' calls.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tracedispatch._jax import core
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch._util.lru import LRU
from tracedispatch.compile.host import HostFallback, host_calls
from tracedispatch.compile.tuning import tuned
from tracedispatch.dispatch.guards import changed_state
from tracedispatch.dispatch.kernel_selection import Selection, is_overridden
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import DefinedOperator, Operator
from tracedispatch.dispatch.table import Registration, registry
from tracedispatch.dispatch.target import Target
from tracedispatch.graph.graph import Graph, interpret
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.rewriter import Rewriter
from tracedispatch.rewrite.views import is_plain_float

Users = Callable[[], Mapping[Atom, list[Node | None]]]
"""Computes `Graph.users()` on demand, since few offers need it."""
Offer = Callable[[Node, Users], "Node | Jaxpr | None"]
"""Gives the node or jaxpr that replaces a call, on the same operands, or None to decline."""

_MAX_TRACES = 256
_offers: dict[str, list[tuple[Operator, Offer, bool]]] = {}


def offer(op: Operator, kind: str, *, floats_only: bool = True) -> Callable[[Offer], Offer]:
    """Decorator for a function that puts `op` in the place of a call of the primitive called `kind`."""

    def register(fn: Offer) -> Offer:
        _offers.setdefault(kind, []).append((op, fn, floats_only))
        return fn

    return register


def offer_to_kernels(graph: Graph, backend: Key) -> Graph:
    """Replace each call for which an operator is offered that has a kernel on `backend`."""
    users, rewriter = functools.cache(graph.users), Rewriter()

    def replace(node: Node) -> Sequence[Atom] | None:
        for op, fn, floats_only in _offers.get(node.kind, ()):
            is_wanted = registry.at(op, backend) and (not floats_only or is_plain_float(node.inputs[0].aval))
            if is_wanted and may_be_hidden(node, backend) and (new := fn(node, users)):
                return rewriter.put(node, new)
        return None

    return rewriter.edit(graph, replace)


def may_be_hidden(node: Node, backend: Key) -> bool:
    """Whether one of our operators may replace a call: no user's kernel, metadata or sharding is lost."""
    return (
        not is_overridden(node.op, backend)
        and node.origin.is_plain
        and not any(core.is_partitioned(atom.aval) for atom in node.inputs)
    )


Chosen = dict[tuple[Operator, Registration], None]
"""The kernels and decompositions that a graph's operators got, filled in as it is lowered."""

_LEFT_WHOLE = Registration("fallback", lambda op, args, params: op(*args, **params), "")


def when_lowered(op: Operator, *_: Any) -> Registration | None:
    """Put off the choice of a kernel until the operator is lowered, when the device is known."""
    has_kernels = any(registry.at(op, key) for key in (Key.CPU, Key.GPU, Key.TPU))
    return _LEFT_WHOLE if isinstance(op, DefinedOperator) and has_kernels else None


def tuning_on(device: Any) -> Any:
    return device and functools.partial(tuned, device)


def on_backend(graph: Graph, target: Target, chosen: Chosen, prefer: Any = None) -> Callable[..., list[Any]]:
    """A function that interprets `graph` with the kernels for `target`. See `Selection` for `prefer`."""
    selection = Selection(
        lambda *choice: chosen.setdefault(choice),
        prefer,
        traces=LRU(_MAX_TRACES),
        is_split=target.mesh is not None,
    )

    def run(*args: Any) -> list[Any]:
        fallback = HostFallback() if any(host_calls(graph)) else contextlib.nullcontext()
        with changed_state(lambda state: state.including(target.backend, selection)), fallback:
            return interpret(graph, args)

    return run
