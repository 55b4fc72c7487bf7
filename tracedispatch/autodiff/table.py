"""Tables from operators to gradient formulas."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from tracedispatch.dispatch.dispatcher import find_operator
from tracedispatch.dispatch.operator import Operator
from tracedispatch.dispatch.schema import Schema
from tracedispatch.dispatch.table import registry
from tracedispatch.dispatch.traits import all_traits
from tracedispatch.modules.globs import is_under, read_globs

Formula = Callable[..., tuple[Any, Callable[..., Any]]]
F = TypeVar("F", bound=Formula)


class Entry(NamedTuple):
    formula: Formula
    modules: tuple[str, ...] | None = None
    when: Callable[..., bool] | None = None

    def covers(self, path: str) -> bool:
        return self.modules is None or any(is_under(path, glob) for glob in self.modules)


Layer = dict[Operator, tuple[Entry, ...]]
"""One table's own entries, newest first."""


class GradientTable:
    """Gradient formulas by operator. What it lacks comes from its parent, and then from JAX's own rules."""

    def __init__(self, parent: GradientTable | None = None) -> None:
        if parent is not None and not isinstance(parent, GradientTable):
            raise TypeError(f"parent must be a GradientTable or None, got {type(parent).__name__}.")
        self._parent = parent
        self._own: Layer = {}
        self._layers: tuple[Layer, ...] | None = None

    @property
    def parent(self) -> GradientTable | None:
        return self._parent

    def formula(
        self,
        op: Operator | str | Callable[..., Any],
        *,
        modules: str | Sequence[str] | None = None,
        when: Callable[..., bool] | None = None,
    ) -> Callable[[F], F]:
        """Decorator for `fn(*args, **params)`, which returns the result and a backward closure.

        The closure takes the result's cotangent (a list, for several results) and returns one entry for
        each array argument: its cotangent, or None. The arrays that it uses are all that is saved.

        Args:
            op: An operator, its name or schema, or the function of `jax.nn` that it stands for.
            modules: Globs such as "blocks/*/mlp". The formula then holds only in those modules.
            when: Given the arguments' types and the params, says whether the formula holds for a call.
        """
        operator = _operator(op)
        if when is not None and not callable(when):
            raise TypeError(f"when must be a function of the arguments' types and params, got {when!r}.")
        globs = None if modules is None else read_globs(modules)

        def register(fn: F) -> F:
            if not callable(fn):
                raise TypeError(f"A formula must be a function, got a {type(fn).__name__}.")
            others = (e for e in self._own.get(operator, ()) if (e.modules, e.when) != (globs, when))
            self._own[operator] = (Entry(fn, globs, when), *others)
            if self._layers is not None:  # otherwise nothing can depend on this table yet
                registry.note_change()
            return fn

        return register

    def lookup(self, op: Operator | str | Callable[..., Any], module: str = "") -> Formula | None:
        """The formula for an operator called in the module at this path, or None if there is none."""
        operator = _operator(op)
        entries = (entry for layer in layers(self) for entry in layer.get(operator, ()))
        return next((entry.formula for entry in entries if entry.covers(module)), None)

    def _inherited(self) -> tuple[Layer, ...]:
        return layers(self._parent) if self._parent else ()


def layers(table: GradientTable) -> tuple[Layer, ...]:
    """The entries of a table and of those that it inherits from, nearest first."""
    if table._layers is None:
        table._layers = (table._own, *table._inherited())
    return table._layers


def _operator(op: Any) -> Operator:
    if isinstance(op, Operator):
        return getattr(op, "_latest", op)
    if isinstance(op, (str, Schema)):
        schema = Schema.parse(op) if isinstance(op, str) and "(" in op else op
        return find_operator(schema if isinstance(schema, str) else schema.full_name)
    for name, traits in all_traits():
        if op is not None and op is traits.function:
            return find_operator(name)
    raise TypeError(f"A formula is for an operator, such as td.ops.lax.round or td.ops.nn.relu, got {op!r}.")


_loading = threading.RLock()
_unloaded: list[str] = []
_shipped_formulas: dict[int, Formula] = {}


def load_on_first_use(module: str) -> None:
    """Have a module that adds shipped formulas imported when a built-in table is first used."""
    _unloaded.append(module)


class _Shipped(GradientTable):
    def formula(self, op: Any, **options: Any) -> Callable[[F], F]:
        register = super().formula(op, **options)
        return lambda fn: register(built_in(fn))


class _BuiltIn(GradientTable):
    """A table with two layers: the formulas that users add to it, and then those that come with it."""

    def __init__(self, name: str, parent: GradientTable | None = None) -> None:
        super().__init__(parent)
        self._name, self._shipped = name, _Shipped()

    def _inherited(self) -> tuple[Layer, ...]:
        with _loading:
            for module in _unloaded:
                importlib.import_module(module)
            _unloaded.clear()
        return self._shipped._own, *super()._inherited()

    def __repr__(self) -> str:
        return f"td.gradients.{self._name}"


DEFAULT: GradientTable = _BuiltIn("DEFAULT")
"""Gives JAX's gradients, and saves less for them."""

SAFE: GradientTable = _BuiltIn("SAFE", DEFAULT)
"""Finite gradients for zero cotangents, clamps and norms at zero, and true ones for matrix functions."""

GUIDED: GradientTable = _BuiltIn("GUIDED", DEFAULT)
"""Guided backpropagation: ReLU passes on only positive cotangents."""

STRAIGHT_THROUGH: GradientTable = _BuiltIn("STRAIGHT_THROUGH", DEFAULT)
"""Rounding and `sign` pass their cotangent on as it is."""


def shipped(table: GradientTable) -> GradientTable:
    """The layer of a built-in table in which the modules of `nn/` register their formulas."""
    assert isinstance(table, _BuiltIn)
    return table._shipped


def built_in(formula: F) -> F:
    """Mark a formula as one of the package's. It depends only on its arguments, so its traces are cached."""
    _shipped_formulas[id(formula)] = formula
    return formula


def is_built_in(formula: Formula) -> bool:
    return id(formula) in _shipped_formulas
