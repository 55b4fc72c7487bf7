"""Tables from operators to gradient formulas."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from tracedispatch.dispatch.operator import Operator, find_operator
from tracedispatch.dispatch.table import registry

Formula = Callable[..., tuple[Any, Callable[..., Any]]]
F = TypeVar("F", bound=Formula)


class GradientTable:
    """Gradient formulas by operator. What it lacks comes from its parent, and then from JAX's own rules."""

    def __init__(self, parent: GradientTable | None = None) -> None:
        if parent is not None and not isinstance(parent, GradientTable):
            raise TypeError(f"parent must be a GradientTable or None, got {type(parent).__name__}.")
        self.parent = parent
        self._formulas: dict[Operator, Formula] = {}

    def formula(self, op: Operator | str) -> Callable[[F], F]:
        """Decorator for `fn(*args, **params)`, which returns the result and a backward closure.

        The closure takes the result's cotangent (a list, for several results) and returns one entry for
        each array argument: its cotangent, or None. The arrays that it uses are all that is saved.
        """
        if not isinstance(op, (Operator, str)):
            raise TypeError(f"A formula is for an operator, such as td.ops.lax.round, got {op!r}.")
        operator = find_operator(op) if isinstance(op, str) else getattr(op, "latest", op)

        def register(fn: F) -> F:
            self._store(operator, fn)
            return fn

        return register

    def _store(self, op: Operator, fn: Formula) -> None:
        self._formulas[op] = fn
        registry.note_change()

    def lookup(self, op: Operator) -> Formula | None:
        return self._formulas.get(op) or (self.parent.lookup(op) if self.parent else None)


class _DefaultTable(GradientTable):
    """Loads its formulas when it is first used."""

    def __init__(self) -> None:
        super().__init__()
        self._loaded = False
        self._lock = threading.Lock()

    def lookup(self, op: Operator) -> Formula | None:
        if not self._loaded:
            with self._lock:
                if not self._loaded:
                    from tracedispatch.autodiff.formulas import FORMULAS

                    self._formulas = FORMULAS | self._formulas
                    self._loaded = True
        return self._formulas.get(op)

    def __repr__(self) -> str:
        return "td.gradients.DEFAULT"


DEFAULT: GradientTable = _DefaultTable()
"""Gives JAX's gradients, and saves less for them."""
