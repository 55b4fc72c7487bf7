"""Defining operators, and registering kernels, decompositions and fallbacks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar

from tracedispatch.dispatch.defined import create
from tracedispatch.dispatch.dispatcher import find_operator, publish, withdraw
from tracedispatch.dispatch.host import HostKernel
from tracedispatch.dispatch.keys import Key, check_key
from tracedispatch.dispatch.operator import DefinedOperator, Operator, register
from tracedispatch.dispatch.schema import Schema
from tracedispatch.dispatch.table import Kind, Slot

REGISTERS_FOR_CALLER = True
F = TypeVar("F", bound=Callable[..., Any])


class Library:
    """A set of registrations that can be undone together. The operators it defines are in its namespace.

    The newest registration wins, and removing it brings back the one before. A kernel or fallback may
    return NotImplemented to leave a call to the next in line.
    """

    def __init__(self, namespace: str) -> None:
        if not isinstance(namespace, str) or not namespace.isidentifier():
            raise ValueError(f"A library's namespace must be an identifier, got {namespace!r}.")
        self.namespace = namespace
        self._undo: list[Callable[[], None]] = []

    def define(self, schema: str | Schema) -> DefinedOperator:
        """Create an operator, replacing any of that name until this library is closed."""
        parsed = schema if isinstance(schema, Schema) else Schema.parse(schema)
        op = create(check_definable(parsed, self.namespace))
        publish(op)
        self._undo.append(lambda: withdraw(op))
        return op

    def impl(
        self, name: str | Operator, key: Key, *, host: bool = False, differentiable: bool = True
    ) -> Callable[[F], F]:
        """Decorator for the kernel of one operator at one key: `kernel(*args, **params)`.

        With `differentiable=False` it is opaque, as a callback or an FFI call is: derivatives and batching
        come from the operator's decomposition. With `host`, it is a NumPy function, and so is opaque too.
        """
        op = self._defined(name, "a host kernel") if host else self._operator(name)
        if not (check_key(key).is_backend or differentiable):
            raise ValueError(f"Only a backend's kernel can be opaque, and {key!r} is no backend.")
        adapt = lambda fn: HostKernel(op, fn) if host and isinstance(op, DefinedOperator) else fn
        return self._registrar("kernel", op, key, adapt, bool(differentiable) and not host)

    def shape_rule(self, name: str | Operator) -> Callable[[F], F]:
        """Decorator like the operator's `register_shape`, and undone by `close`."""
        return self._registrar("shape", self._defined(name, "a shape rule"), "shape")

    def batching_rule(self, name: str | Operator) -> Callable[[F], F]:
        """Decorator like the operator's `register_batching`, and undone by `close`."""
        return self._registrar("batching", self._defined(name, "a batching rule"), "batching")

    def axis_rule(self, name: str | Operator) -> Callable[[F], F]:
        """Decorator like the operator's `register_axes`, and undone by `close`."""
        return self._registrar("axes", self._defined(name, "an axis rule"), "axes")

    def flops_rule(self, name: str | Operator) -> Callable[[F], F]:
        """Decorator like the operator's `register_flops`, and undone by `close`."""
        return self._registrar("flops", self._defined(name, "a rule for its FLOPs"), "flops")

    def decomposition(self, name: str | Operator) -> Callable[[F], F]:
        """Decorator for an operator's meaning in terms of others: `fn(*args, **params)`."""
        return self._registrar("decomposition", self._operator(name), None)

    def fallback(self, key: Key) -> Callable[[F], F]:
        """Decorator for what a key does with operators that have no kernel there: `fn(op, args, params)`."""
        return self._registrar("fallback", None, check_key(key))

    def close(self) -> None:
        """Undo everything that this library defined and registered."""
        while self._undo:
            self._undo.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def _operator(self, name: str | Operator) -> Operator:
        if isinstance(name, Operator):
            return name._latest if isinstance(name, DefinedOperator) else name
        return find_operator(name if "::" in name else f"{self.namespace}::{name}")

    def _defined(self, name: str | Operator, what: str) -> DefinedOperator:
        op = self._operator(name)
        if not isinstance(op, DefinedOperator):
            raise ValueError(f"{op.name} is one of JAX's primitives, so it cannot be given {what}.")
        return op

    def _registrar(
        self,
        kind: Kind,
        op: Operator | None,
        slot: Slot,
        adapt: Callable[..., Any] = lambda fn: fn,
        differentiable: bool = True,
    ) -> Callable[[F], F]:
        def decorator(fn: F) -> F:
            self._undo.append(register(kind, op, slot, adapt(fn), differentiable))
            return fn

        return decorator


def check_definable(parsed: Schema, namespace: str) -> Schema:
    """The schema in `namespace`, if JAX can have such an operator."""
    if namespace == "lax":
        raise ValueError("The namespace 'lax' is for JAX's primitives. Define operators in your own.")
    if parsed.namespace not in (None, namespace):
        raise ValueError(f"The library {namespace!r} cannot define {parsed.full_name}.")
    if parsed.mutates:
        raise ValueError(
            f"{parsed.full_name} mutates an argument, but JAX arrays are immutable and its "
            "transformations assume pure functions. Return the new value instead."
        )
    if parsed.any_arguments or not parsed.returns or not all(r.holds_arrays for r in parsed.returns):
        raise ValueError(
            f"{parsed.full_name} must list its arguments and return only arrays: JAX drops a call that "
            "has no result, and can trace nothing else."
        )
    return dataclasses.replace(parsed, namespace=namespace)
