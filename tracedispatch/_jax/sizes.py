"""Symbolic sizes: finding them, and putting numbers in their place."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jax._src import core
from jax._src import linear_util as lu
from jax._src.export import shape_poly

from tracedispatch._jax import jaxprs
from tracedispatch._jax.core import constant
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch._jax.source import Origin, current_names

Sizes = Mapping[str, int]

_Symbol: Any = shape_poly._DimExpr


def is_symbolic(value: Any) -> bool:
    return isinstance(value, _Symbol)


def rough(size: Any) -> int:
    """For a rule of thumb, in which a symbolic size counts as large."""
    return size if isinstance(size, int) else 1024


def example_of(size: Any) -> int:
    """The value that a size has in the call that is being recorded, or else an arbitrary one."""
    if not is_symbolic(size):
        return size  # type: ignore[no-any-return]
    hints = getattr(size.scope, "hints", None) or {}
    return int(fold(size, {name: hints.get(name, 17) for name in variables(size)}))


def variables(size: Any) -> set[str]:
    return size._get_vars() if is_symbolic(size) else set()


def fold(size: Any, values: Mapping[str, Any], smaller: Any = min, larger: Any = max) -> Any:
    """A size's value in any kind of number that has Python's arithmetic."""
    if not is_symbolic(size):
        return size
    operations = {"floordiv": operator.floordiv, "mod": operator.mod, "min": smaller, "max": larger}

    def factor(part: Any) -> Any:
        if part.var is not None:
            return values[part.var]
        return operations[part.operation](*(fold(each, values, smaller, larger) for each in part.operands))

    terms = []
    for term, weight in size._sorted_terms:
        factors = [factor(part) for part, power in term._factors for _ in range(power)]
        terms.append(
            functools.reduce(operator.mul, factors if factors and weight == 1 else [*factors, weight])
        )
    return functools.reduce(operator.add, terms)


def evaluate(size: Any, sizes: Sizes) -> Any:
    return int(fold(size, sizes)) if is_symbolic(size) else size


def has_symbols(value: Any) -> bool:
    """Of a size, a type, a param or a jaxpr."""
    if jaxprs.is_jaxpr(value):
        parts = ((*eqn.params.values(), *(var.aval for var in eqn.outvars)) for eqn in value.eqns)
        return any(has_symbols(var.aval) for var in value.invars) or any(map(has_symbols, parts))
    if isinstance(value, (tuple, list)):
        return any(map(has_symbols, value))
    return is_symbolic(value) or (
        isinstance(value, core.AbstractValue) and has_symbols(getattr(value, "shape", ()))
    )


def reshape_groups(old: Sequence[Any], new: Sequence[Any]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements before and after a reshape, skipping 1s.

    From [n, 1, 6] to [n, 2, 3], these are ([0], [0]) and ([2], [1, 2]).
    """
    before, after = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    while before or after:
        i = j = 1
        if not (before and after and old[before[0]] == new[after[0]]):
            left = itertools.accumulate((old[axis] for axis in before), operator.mul)
            right = itertools.accumulate((new[axis] for axis in after), operator.mul)
            pairs = itertools.product(enumerate(left, 1), enumerate(right, 1))
            i, j = next(((i, j) for (i, a), (j, b) in pairs if a == b), (len(before), len(after)))
        yield before[:i], after[:j]
        before, after = before[i:], after[j:]


def size_read_by(params: dict[str, Any]) -> Any:
    """Of a `dim_as_value`."""
    return params["dim"]


_number_p = core.Primitive("number_from_sizes")
_number_p.def_abstract_eval(lambda *, compute, sizes, aval: aval)


def number_from(compute: Callable[..., Any], sizes: Sequence[Any], aval: Any) -> Any:
    """A scalar that Python computes from the values of these symbols."""
    return _number_p.bind(compute=compute, sizes=tuple(sizes), aval=aval)


def computed_by(params: dict[str, Any]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Of a `number_from_sizes`."""
    return params["compute"], params["sizes"]


def specialise(jaxpr: Jaxpr, sizes: Sizes) -> Jaxpr:
    """The closed jaxpr that has `sizes` wherever `jaxpr` has their symbols, also in `custom_jvp` rules."""
    return jaxprs.stage(*_replay(jaxpr, jaxprs.constants(jaxpr), sizes))


def _replay(jaxpr: Jaxpr, consts: Sequence[Any], sizes: Sizes) -> tuple[Callable[..., list[Any]], list[Any]]:
    def run(*args: Any) -> list[Any]:
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))
        read = lambda var: var.val if isinstance(var, core.Literal) else values[var]
        names = current_names()
        for eqn in jaxpr.eqns:
            params = {name: _substitute(value, sizes) for name, value in eqn.params.items()}
            if "jvp_jaxpr_fun" in params:
                params["jvp_jaxpr_fun"] = _specialised_rule(params["jvp_jaxpr_fun"], sizes)
            if eqn.primitive is shape_poly.dim_as_value_p:
                results = [constant(params["dim"], eqn.outvars[0].aval)]
            elif eqn.primitive is _number_p:
                results = [constant(params["compute"](*params["sizes"]), params["aval"])]
            else:
                with Origin.of(eqn).located(names), Origin.of(eqn).configured():
                    results = jaxprs.bind_equation(eqn.primitive, [*map(read, eqn.invars)], params)
            values.update(zip(eqn.outvars, results))
        return [*map(read, jaxpr.outvars)]

    return run, [_substitute(var.aval, sizes) for var in jaxpr.invars]


def _specialised_rule(rule: Any, sizes: Sizes) -> Any:
    @functools.cache
    def traced(*zeros: bool) -> tuple[Any, ...]:
        jaxpr, consts, *rest = rule.call_wrapped(*zeros)
        return *jaxprs.stage_open(*_replay(jaxpr, consts, sizes)), *rest

    return lu.wrap_init(traced, debug_info=rule.debug_info)


def _substitute(value: Any, sizes: Sizes) -> Any:
    inner = lambda each: jaxprs.like(each, specialise(each, sizes))
    return mapped(value, lambda each: inner(each) if jaxprs.is_jaxpr(each) else evaluate(each, sizes))


def mapped(value: Any, fn: Callable[[Any], Any]) -> Any:
    """A param or a type, with `fn` applied to each symbolic size and each jaxpr in it."""
    if is_symbolic(value) or jaxprs.is_jaxpr(value):
        return fn(value)
    if isinstance(value, core.ShapedArray):
        return value.update(shape=mapped(value.shape, fn))
    if isinstance(value, (tuple, list)):
        items = [mapped(item, fn) for item in value]
        if any(new is not old for new, old in zip(items, value)):
            return getattr(value, "_make", type(value))(items)
    return value
