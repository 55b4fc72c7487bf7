"""Defining operators, and registering kernels, decompositions and fallbacks."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from typing import Any, Self, TypeVar

from tracedispatch._jax import jaxprs
from tracedispatch._jax.core import Aval, current_trace, set_current_trace
from tracedispatch._jax.primitives import define_primitive
from tracedispatch.dispatch.keys import Key, backend_for, check_key
from tracedispatch.dispatch.operator import DefinedOperator, Operator, find_operator, publish, withdraw
from tracedispatch.dispatch.schema import Schema
from tracedispatch.dispatch.scope import Scope, State, backend_of
from tracedispatch.dispatch.table import Kind, Registration, registry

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

    def define(self, schema: str | Schema) -> Operator:
        """Create an operator. It is differentiated and batched as its decomposition is."""
        parsed = schema if isinstance(schema, Schema) else Schema.parse(schema)
        if self.namespace == "lax":
            raise ValueError("The namespace 'lax' is for JAX's primitives. Define operators in your own.")
        if parsed.namespace not in (None, self.namespace):
            raise ValueError(f"The library {self.namespace!r} cannot define {parsed.full_name}.")
        if parsed.mutates:
            raise ValueError(
                f"{parsed.full_name} mutates an argument, but JAX arrays are immutable and its "
                "transformations assume pure functions. Return the new value instead."
            )
        op = _create(dataclasses.replace(parsed, namespace=self.namespace))
        publish(op)
        self._undo.append(lambda: withdraw(op))
        return op

    def impl(self, name: str | Operator, key: Key) -> Callable[[F], F]:
        """Decorator for the kernel of one operator at one key: `kernel(*args, **params)`."""
        return self._registrar("kernel", self._operator(name), check_key(key))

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
            return name
        return find_operator(name if "::" in name else f"{self.namespace}::{name}")

    def _registrar(self, kind: Kind, op: Operator | None, key: Key | None) -> Callable[[F], F]:
        def register(fn: F) -> F:
            if not callable(fn):
                raise TypeError(f"A {kind} must be callable, got {type(fn).__name__}.")
            caller = sys._getframe(1)
            where = f"{caller.f_code.co_filename}:{caller.f_lineno}"
            self._undo.append(registry.add(op, key, Registration(kind, fn, where)))
            return fn

        return register


def _create(schema: Schema) -> DefinedOperator:
    multiple = len(schema.returns) != 1 or schema.returns[0].is_list

    def on_backend(backend: Key) -> Callable[..., Any]:
        def run(*arrays: Any, **params: Any) -> Any:
            with set_current_trace(Scope(current_trace(), State(backend=backend))):
                return op.primitive.bind(*arrays, **params)

        return run

    reference = on_backend(Key.XLA)

    def shapes(*avals: Aval, **params: Any) -> Any:
        call = lambda *arrays: reference(*arrays, **params)
        out = jaxprs.stage(call if multiple else lambda *arrays: [call(*arrays)], avals).out_avals
        return out if multiple else out[0]

    primitive = define_primitive(
        schema.full_name,
        multiple_results=multiple,
        shapes=shapes,
        eager=lambda *arrays, **params: on_backend(backend_of(arrays))(*arrays, **params),
        reference=reference,
        for_platform=lambda platform: on_backend(backend_for(platform)),
    )
    op = DefinedOperator(primitive, schema)
    return op
