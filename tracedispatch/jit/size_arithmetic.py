"""Arithmetic on symbolic sizes that leaves the whole numbers, as `0.6 * len(x)` and `2 ** len(x)` do.

It is Python's, in float64 and with unbounded integers. The graph only gets the result, as a function of the
sizes that the host evaluates.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tracedispatch._jax import core, sizes
from tracedispatch._jax.concretization import is_converting
from tracedispatch._jax.sizes import Sizes
from tracedispatch._jax.source import asking_frame, calling_line, is_asked_by_jax
from tracedispatch._jax.symbols import Inconclusive, SizeScope
from tracedispatch.graph.recorder import Recorded

_COMPARISONS = {getattr(operator, name) for name in "lt le gt ge eq ne truth".split()}


class _Formula(NamedTuple):
    symbols: frozenset[str]
    evaluate: Callable[[Sizes], Any]


class _Guard(NamedTuple):
    """That a formula gives what it gave when it was recorded. Only a decision, ">=", makes another graph."""

    variables: frozenset[str]
    outcome: Callable[[Sizes], Any]
    expected: Any
    relation: str
    line: str

    def holds(self, solved: Sizes) -> bool:
        try:
            return bool(self.outcome(solved) == self.expected)
        except (ArithmeticError, TypeError, ValueError):
            return False

    def __str__(self) -> str:
        return f"{'decides by' if self.relation == '>=' else 'does'} arithmetic on a size ({self.line})"


class SizeNumber(Recorded):
    """A Python number that depends on sizes. It enters the graph when an operator is first given it."""

    __slots__ = ("_atom", "arithmetic", "formula", "hint")

    def __init__(self, arithmetic: SizeArithmetic, formula: _Formula, hint: Any) -> None:
        core.Tracer.__init__(self, arithmetic.trace, core.typeof(0 if type(hint) is int else hint))
        self.arithmetic, self.formula, self.hint, self._atom = arithmetic, formula, hint, None

    @property
    def atom(self) -> Any:  # type: ignore[override]
        self._atom = self._atom or self.arithmetic.record(self)
        return self._atom

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return SizeNumber if is_asked_by_jax() else type(self.hint)

    def concrete(self, required: bool) -> Any:
        return True if is_converting(asking_frame()) else None  # or `jnp.asarray` would hand it back

    def __repr__(self) -> str:
        if is_asked_by_jax():
            return super().__repr__()  # type: ignore[no-any-return]
        raise Inconclusive("A number that depends on a size is turned into text.")

    __str__ = __repr__
    __format__ = lambda self, spec: repr(self)


def _define(name: str, fn: Callable[..., Any], *, reflected: bool = False) -> None:
    def method(self: SizeNumber, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        result = NotImplemented if is_asked_by_jax() else self.arithmetic(fn, operands)
        return getattr(Recorded, name)(self, *others) if result is NotImplemented else result

    setattr(SizeNumber, name, method)


for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():
    _define(f"__{_name}__", getattr(operator, f"__{_name}__"))
    _define(f"__r{_name}__", getattr(operator, f"__{_name}__"), reflected=True)
for _name in "lt le gt ge eq ne neg pos abs invert".split():
    _define(f"__{_name}__", getattr(operator, _name))
for _name, _fn in (("__bool__", operator.truth), ("__round__", round), ("__divmod__", divmod)):
    _define(_name, _fn)  # type: ignore[arg-type]
_define("__rdivmod__", divmod, reflected=True)


def _formula_of(value: Any) -> _Formula | None:
    if type(value) is SizeNumber:
        return value.formula
    if sizes.is_symbolic(value):
        return _Formula(frozenset(sizes.variables(value)), lambda solved: sizes.evaluate(value, solved))
    is_number = type(value) in (bool, int, float, complex) or issubclass(type(value), np.number)
    return _Formula(frozenset(), lambda solved: value) if is_number else None


class SizeArithmetic:
    """Make it under the recording's own trace."""

    def __init__(self, scope: SizeScope) -> None:
        self.trace, self._scope = core.current_trace(), scope

    def __call__(self, fn: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """NotImplemented unless all the operands are numbers."""
        parts: list[Any] = [*map(_formula_of, operands)]
        if None in parts or self._scope.hints is None:
            return NotImplemented
        if fn is divmod:
            return self(operator.floordiv, operands), self(operator.mod, operands)
        symbols = frozenset().union(*(part.symbols for part in parts))
        evaluate = lambda solved: fn(*(part.evaluate(solved) for part in parts))
        if fn in _COMPARISONS:
            return self._guard(symbols, evaluate, ">=")
        self._guard(symbols, lambda solved: type(evaluate(solved)), "!=")
        return SizeNumber(self, _Formula(symbols, evaluate), evaluate(self._scope.hints))

    def _guard(self, symbols: frozenset[str], outcome: Callable[[Any], Any], relation: str) -> Any:
        expected = outcome(self._scope.hints)
        self._scope.add_guard(_Guard(symbols, outcome, expected, relation, calling_line() or "unknown line"))
        return expected

    def record(self, number: SizeNumber) -> Any:
        (symbols, evaluate), dtype = number.formula, number.aval.dtype
        if type(number.hint) is int:
            fits = lambda solved: np.iinfo(dtype).min <= evaluate(solved) <= np.iinfo(dtype).max
            if not self._guard(symbols, fits, "!="):
                raise Inconclusive("A number that depends on a size is too large for an array.")
        names = sorted(symbols)
        compute = lambda *values: evaluate(dict(zip(names, values)))
        with core.set_current_trace(self.trace):
            return sizes.number_from(compute, self._scope.shape(", ".join(names)), number.aval).atom
