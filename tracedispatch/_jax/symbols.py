"""Symbolic sizes that answer what JAX's cannot, by the sizes of the call, and remember the answers."""

from __future__ import annotations

import functools
import itertools
import operator
import os
import weakref
from collections.abc import Callable, Iterable
from numbers import Integral
from types import CodeType
from typing import Any, Literal, NamedTuple

from jax._src import core, dtypes
from jax._src.export import shape_poly
from jax._src.lax import convolution
from jax._src.numpy import einsum

from tracedispatch._jax.sizes import Sizes, evaluate, is_symbolic, variables
from tracedispatch._jax.source import (
    JAX_FOLDER,
    asking_frame,
    calling_line,
    is_asked_by_jax,
    is_engine_file,
    line_of,
)

_Symbol: Any = shape_poly._DimExpr
_FIRST_TICKET = 2**48
_tickets = itertools.count(_FIRST_TICKET)
_PROVER = os.path.dirname(shape_poly.__file__)
Inconclusive: Any = core.InconclusiveDimensionOperation


class SizeGuard(NamedTuple):
    """What a recording took to be true of two sizes."""

    left: Any
    relation: Literal[">=", "!="]
    right: Any
    deed: str
    line: str

    @property
    def variables(self) -> set[str]:
        return variables(self.left) | variables(self.right)

    def holds(self, sizes: Sizes) -> bool:
        left, right = evaluate(self.left, sizes), evaluate(self.right, sizes)
        return bool(left >= right if self.relation == ">=" else left != right)

    def __str__(self) -> str:
        return f"{self.deed.format(self.left, self.right)} ({self.line})"


class SizeScope(shape_poly.SymbolicScope):
    """The symbols of one recording. While it has `hints`, it decides by them and collects guards."""

    def __init__(self, *, settles_extremes: bool = False) -> None:
        """With `settles_extremes`, the smaller or larger of two sizes is one of them, under a guard."""
        _register()
        super().__init__()
        self.hints: dict[str, int] | None = None
        self.settles_extremes = settles_extremes
        self.left_extremes = False
        """Whether some size is the smaller or larger of two, and JAX cannot tell which."""
        self.arithmetic: Callable[[Any, tuple[Any, ...]], Any] = lambda fn, operands: NotImplemented
        """Applies a function to sizes and numbers where the result is no size."""
        self.tickets: dict[int, Size] = {}
        """The sizes that are on their way through a convolution's checks, as integers."""
        self._guards: dict[Any, Any] = {}
        self._jax_tests: dict[tuple[Any, ...], None] = {}
        self._deciders: dict[CodeType, str] = {}

    def shape(self, spec: str, like: Any = None) -> tuple[Any, ...]:
        return _own(shape_poly.symbolic_shape(spec, scope=self, like=like))  # type: ignore[no-any-return]

    @property
    def guards(self) -> list[SizeGuard]:
        # JAX's code copes with symbols that are never equal, unless we have sent it down another branch.
        tests = (
            SizeGuard(left, "!=", right, "depends on whether {} is {}", self._deciders[code])
            for code, left, right in self._jax_tests
            if code in self._deciders
        )
        return [*self._guards.values(), *tests]

    def without_tickets(self, params: dict[str, Any]) -> dict[str, Any]:
        """Of any primitive."""
        if not self.tickets or "lhs_dilation" not in params:
            return params
        exchange = lambda edge: self.tickets.get(edge, edge) if type(edge) is int else edge
        return params | {"padding": tuple((*map(exchange, pair),) for pair in params["padding"])}

    def has_kept_a_ticket(self, eqns: Iterable[Any]) -> bool:
        """Whether JAX has taken one for a size, as it does in a body that it traces by itself."""
        found = (size for eqn in eqns for var in eqn.outvars for size in getattr(var.aval, "shape", ()))
        return any(evaluate(size, self.hints or {}) > _FIRST_TICKET // 2**8 for size in found)

    def add_guard(self, guard: Any) -> None:
        """One that is used as a `SizeGuard` is."""
        self._guards[id(guard)] = guard

    def is_at_least(self, left: Any, right: Any) -> bool:
        assert self.hints is not None
        answer = bool(evaluate(left, self.hints) >= evaluate(right, self.hints))
        key = (left, ">=", right) if answer else (right, ">=", left + 1)
        if key not in self._guards:
            line = calling_line() or "unknown line"
            self._guards[key] = SizeGuard(key[0], ">=", key[2], "takes {} to be at least {}", line)
        self._deciders.setdefault(_asker().f_code, self._guards[key].line)
        return answer

    def decided(self, left: Any, right: Any) -> bool | None:
        """What `is_at_least` answered. A shape rule asks again whenever the graph is traced."""
        if (left, ">=", right) in self._guards:
            return True
        return False if (right, ">=", left + 1) in self._guards else None

    def note_unequal(self, left: Any, right: Any, deed: str) -> None:
        asker = _asker()
        while _relays(asker.f_code):
            asker = asker.f_back
        if (name := asker.f_code.co_filename).startswith(JAX_FOLDER):
            if left is not right and not name.startswith(_PROVER):
                self._jax_tests[asker.f_code, left, right] = None
        elif not is_engine_file(name):
            line = line_of(asker.f_code, asker.f_lasti)
            self._guards.setdefault((left, deed, right), SizeGuard(left, "!=", right, deed, line))


def _asker() -> Any:
    """The frame that applied the operator which a `Size` is working out."""
    frame = asking_frame(0)
    while not (frame.f_code.co_name.startswith("__") or frame.f_code.co_name in ("method", "_extreme")):
        frame = frame.f_back
    return frame.f_back


def _relays(code: CodeType) -> bool:
    """Whether this is a dataclass's own method or a weak dictionary, which compare for their caller."""
    generated = code.co_filename == "<string>" and code.co_name in ("__eq__", "__hash__")
    return generated or code.co_filename == weakref.__file__


def _own(value: Any) -> Any:
    if type(value) is _Symbol:
        return Size(value._sorted_terms, value.scope)
    return tuple(map(_own, value)) if type(value) is tuple else value


def _is_comparable(size: Size, other: Any) -> bool:
    return other.scope is size.scope if is_symbolic(other) else isinstance(other, Integral)


class Size(_Symbol):  # type: ignore[misc]
    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """To `isinstance` in others' code it is an int, as the size would be."""
        return Size if self._scope.hints is None or is_asked_by_jax() else int

    def _is_watched(self, other: Any = 0) -> bool:
        return self._scope.hints is not None and _is_comparable(self, other)

    def _equals(self, other: Any) -> bool:
        if isinstance(other, float) and other.is_integer():
            other = int(other)
        if isinstance(other, core.Tracer):
            return NotImplemented  # type: ignore[no-any-return]
        if is_symbolic(other):
            is_equal = other is self or (other.scope is self.scope and self._eq(other))
        else:
            is_equal = _Symbol.__eq__(self, other)
        if not is_equal and self._is_watched(other):
            self._scope.note_unequal(self, other, "tests whether {} is {}")
        return bool(is_equal)

    def __eq__(self, other: Any) -> bool:
        return self._equals(other)

    def __ne__(self, other: Any) -> bool:
        return NotImplemented if isinstance(other, core.Tracer) else not self._equals(other)

    def _is_like_any(self, deed: str) -> None:
        """As a key or as text it may meet any other size, so the guard can never hold."""
        if self._scope.hints is not None:
            self._scope.note_unequal(self, self, deed)

    def __hash__(self) -> int:
        self._is_like_any("uses {} as a key")
        return _Symbol.__hash__(self)  # type: ignore[no-any-return]

    def __str__(self) -> str:
        self._is_like_any("turns {} into text")
        return _Symbol.__str__(self)  # type: ignore[no-any-return]

    __repr__ = __str__

    def __bool__(self) -> bool:
        name = _asker().f_code.co_filename
        if not self._is_watched() or is_engine_file(name):
            return True
        if name.startswith(JAX_FOLDER):
            self._scope.note_unequal(self, 0, "")
            return True
        return not (_at_least(0, self) and _at_least(self, 0))

    def __index__(self) -> int:
        """A strided convolution's gradient has sizes in its padding, and JAX insists on integers there.

        It only hands them on to the primitive, so each gets a ticket that the recorder exchanges again.
        """
        if self._scope.hints is None or _asker().f_code.co_filename != convolution.__file__:
            raise TypeError("'Size' object cannot be interpreted as an integer")
        self._scope.tickets[ticket := next(_tickets)] = self
        return ticket

    def _extreme(self, name: str, other: Any) -> Any:
        try:
            result = _own(getattr(_Symbol, name)(self, other))
        except AssertionError:  # see `_at_least`
            if not self._is_watched(other):
                raise
        else:
            if result is self or result is other or not self._is_watched(other):
                return result
            if not self._scope.settles_extremes:
                self._scope.left_extremes = True
                return result
        pair = (self, other) if name.endswith("max") else (other, self)
        return self if self._scope.is_at_least(*pair) else other

    def __deepcopy__(self, memo: Any) -> Size:
        return self


def _at_least(left: Any, right: Any) -> bool:
    size, other = (left, right) if isinstance(left, Size) else (right, left)
    try:
        return _Symbol.__ge__(left, right) if size is left else _Symbol.__le__(right, left)  # type: ignore[no-any-return]
    except (Inconclusive, AssertionError):  # JAX 0.10's prover fails on some products that have no bound
        if size.scope.hints is None and (answer := size.scope.decided(left, right)) is not None:
            return answer  # type: ignore[no-any-return]
        if not size._is_watched(other) or _asker().f_code.co_filename.startswith(_PROVER):
            raise
    return size.scope.is_at_least(left, right)  # type: ignore[no-any-return]


def _power(size: Size, power: Any) -> Any:
    if isinstance(power, int) and power >= 0:
        return _Symbol.__pow__(size, power)
    return (size * 1.0) ** power if isinstance(power, (int, float)) else size.__jax_array__() ** power


def _define(name: str, fn: Callable[..., Any], jaxs: Callable[..., Any] | None = None) -> None:
    """JAX's symbols make an array of whatever is no size, in 32 bits. Other code gets Python's number."""
    jaxs = jaxs or getattr(_Symbol, name)
    is_reflected = name.startswith("__r")

    def method(self: Size, other: Any) -> Any:
        is_whole = is_symbolic(other) or issubclass(type(other), Integral)
        is_power = fn is operator.pow and (is_reflected or is_symbolic(other) or (is_whole and other < 0))
        if (not is_whole or is_power or fn is operator.truediv) and not is_asked_by_jax():
            result = self._scope.arithmetic(fn, (other, self) if is_reflected else (self, other))
            if result is not NotImplemented:
                return result
        return _own(jaxs(self, other))

    setattr(Size, name, method)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        _define(_method, getattr(operator, _name, divmod))
_define("__pow__", operator.pow, _power)
_define("__rpow__", operator.pow, lambda size, base: base ** size.__jax_array__())
_define("__ge__", operator.ge, _at_least)
_define("__le__", operator.le, lambda size, other: _at_least(other, size))
_define("__gt__", operator.gt, lambda size, other: not _at_least(other, size))
_define("__lt__", operator.lt, lambda size, other: not _at_least(size, other))
Size.__neg__ = lambda self: _own(_Symbol.__neg__(self))
for _name in ("min", "max", "rmin", "rmax"):
    setattr(Size, _name, functools.partialmethod(Size._extreme, _name))


@functools.cache
def _register() -> None:
    """JAX looks these up by the exact type."""
    tables: list[Any] = [core.pytype_aval_mappings, dtypes.python_scalar_types_to_dtypes]
    for table in (*tables, einsum._poly_einsum_handlers):
        table[Size] = table[_Symbol]
    dtypes.python_scalar_types.add(Size)
    dtypes.register_weak_scalar_type(Size)
    dtypes.register_canonicalize_value_handler(Size, None)
