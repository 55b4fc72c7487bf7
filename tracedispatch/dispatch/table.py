"""Dispatch tables: what is registered at each key, and what that makes a call run."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Container, Hashable
from typing import Any, Literal

from tracedispatch._jax.core import tracing_context
from tracedispatch.dispatch.keys import Key

RuleKind = Literal["shape", "batching", "derivative", "axes", "flops"]
Kind = Literal["kernel", "decomposition", "fallback"] | RuleKind
Slot = Key | RuleKind | None
"""Where in an operator's table something goes. None is the place of its decomposition."""


class NoKernelError(NotImplementedError):
    """A key has no kernel, decomposition or fallback that takes an operator's call."""


def fallthrough(*args: Any, **params: Any) -> Any:
    """Register this as a kernel or fallback to make calls skip its key."""
    raise TypeError("td.fallthrough is a marker to register, not a function to call.")


@dataclasses.dataclass(frozen=True, eq=False)
class Registration:
    kind: Kind
    fn: Callable[..., Any]
    where: str
    differentiable: bool = True
    """False for an opaque kernel, whose derivatives and batching are the operator's own."""
    is_shipped: bool = False
    """Whether it comes with the package, and not from a user."""
    left_out: str = ""
    """Only in the record of a program's choices: why this kernel was not used for a call."""

    @property
    def name(self) -> str:
        return getattr(self.fn, "__name__", repr(self.fn))


class Registry:
    """Registrations by operator and slot, newest first. The operator of a fallback is None."""

    def __init__(self) -> None:
        self._slots: dict[tuple[Any, Slot], tuple[Registration, ...]] = {}
        self._resolved: dict[tuple[Any, Key], tuple[Registration, ...]] = {}
        self._lock = threading.Lock()
        self.overrides_jax = False
        """Whether one of JAX's backends has a kernel or fallback of its own for JAX's primitives."""
        self.overrides_python = False
        """Whether anything but the built-in fallbacks could come between a primitive and a mode."""
        self.overrides_tracer = False
        """Likewise between a primitive and the recorder."""
        self.version = 0
        """Changes with every registration and removal."""

    def add(self, op: Any, key: Slot, entry: Registration) -> Callable[[], None]:
        """Register `entry`, and return the function that removes it."""
        self._update((op, key), lambda entries: (entry, *entries))
        return lambda: self._update((op, key), lambda entries: tuple(e for e in entries if e is not entry))

    def _update(self, slot: tuple[Any, Slot], change: Callable[..., tuple[Registration, ...]]) -> None:
        with self._lock:
            if entries := change(self._slots.get(slot, ())):
                self._slots[slot] = entries
            else:
                self._slots.pop(slot, None)
            self._resolved = {}
            self.overrides_jax = any(
                len(entries) > 1 if op is None else op.schema.namespace == "lax"
                for (op, key), entries in self._slots.items()
                if key is None or (isinstance(key, Key) and key.is_backend and not key.is_added)
            )
            self.overrides_python = any(
                op is not None or len(entries) > 1
                for (op, key), entries in self._slots.items()
                if key is Key.Python
                or key is Key.PythonTLSSnapshot
                or (key is None and op.schema.namespace == "lax")
            )
            self.overrides_tracer = any(
                op is not None or len(entries) > 1
                for (op, key), entries in self._slots.items()
                if key is Key.Tracer
            )
            self.version += 1

    def note_change(self) -> None:
        """Outdate what was cached, for a change to something that a key works with."""
        with self._lock:
            self.version += 1

    def has_additions_to(self, namespaces: Container[str]) -> bool:
        """Whether a user has registered a fallback, or anything for an operator of these namespaces.

        Added backends do not count, since their kernels run only under `td.use_backend`.
        """
        return any(
            not all(entry.is_shipped for entry in entries)
            for (op, slot), entries in list(self._slots.items())
            if (op is None or op.schema.namespace in namespaces) and not getattr(slot, "is_added", False)
        )

    def at(self, op: Any, key: Slot) -> tuple[Registration, ...]:
        return self._slots.get((op, key), ())

    def candidates(self, op: Any, key: Key) -> tuple[Registration, ...]:
        """What a call of `op` tries at `key`, in order. Each may decline by returning NotImplemented."""
        resolved = self._resolved  # read once: a registration in another thread swaps in an empty one
        found = resolved.get((op, key))
        if found is None:
            found = self.at(op, key)
            if key.is_backend and key is not Key.XLA and not key.is_added:
                found += self.at(op, Key.XLA)
            if key.is_backend or key is Key.Python:
                found += self.at(op, None)[:1]
            found = resolved[op, key] = found + self.at(None, key)
        return found


registry = Registry()


def register_builtin(slot: Key | RuleKind, fn: Callable[..., Any]) -> None:
    """What a key or a rule does for every operator that has nothing of its own there."""
    registry.add(None, slot, Registration("fallback", fn, "built in", is_shipped=True))


def compilation_key() -> Hashable:
    """All that a trace or a compilation depends on beside its code and its arguments' types.

    That is the registered kernels and formulas, and JAX's settings. Every cache of either has it in its key.
    """
    return registry.version, tracing_context()
