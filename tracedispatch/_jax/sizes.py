"""Symbolic sizes: putting numbers in their place, and noticing when Python code depends on them."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple

from jax._src import core
from jax._src import linear_util as lu
from jax._src.export import shape_poly

from tracedispatch._jax import jaxprs
from tracedispatch._jax.core import Aval, constant
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch._jax.source import JAX_FOLDER, Origin, current_names, is_engine_file, line_of

Sizes = Mapping[str, int]

_Symbol: Any = shape_poly._DimExpr


def is_symbolic(value: Any) -> bool:
    return isinstance(value, _Symbol)


def variables(size: Any) -> set[str]:
    return size._get_vars() if is_symbolic(size) else set()


def evaluate(size: Any, sizes: Sizes) -> Any:
    return int(size._evaluate(sizes)) if is_symbolic(size) else size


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
    if is_symbolic(value):
        return evaluate(value, sizes)
    if jaxprs.is_jaxpr(value):
        return jaxprs.like(value, specialise(value, sizes))
    if isinstance(value, core.ShapedArray):
        return value.update(shape=_substitute(value.shape, sizes))
    if isinstance(value, (tuple, list)):
        items = [_substitute(item, sizes) for item in value]
        if any(new is not old for new, old in zip(items, value)):
            return getattr(value, "_make", type(value))(items)
    return value


class Comparison(NamedTuple):
    """Two sizes that Python code found unequal, which symbols are even where the numbers are not."""

    left: Any
    right: Any
    deed: str
    line: str


_DEEDS = {"__eq__": "tests whether {} is {}", "__hash__": "uses {} as a key", "__str__": "turns {} into text"}


def _relays(code: CodeType) -> bool:
    """Whether this is a dataclass's own method or a weak dictionary, which compare for their caller."""
    generated = code.co_filename == "<string>" and code.co_name in ("__eq__", "__hash__")
    return generated or code.co_filename == weakref.__file__


@contextmanager
def watching_comparisons(avals: Sequence[Aval]) -> Iterator[list[Comparison]]:
    """Collect the comparisons that others than JAX and we make. A size as a key or text may meet any."""
    found: list[Comparison] = []
    # JAX's caches hold the symbols of earlier recordings too, and may touch them at any moment.
    scopes = [size.scope for aval in avals for size in aval.shape if is_symbolic(size)]
    is_foreign = lambda value: is_symbolic(value) and not any(value.scope is scope for scope in scopes)
    equal, hashed, written = _Symbol.__eq__.__code__, _Symbol.__hash__.__code__, _Symbol.__str__.__code__
    unequal, shown = _Symbol.__ne__.__code__, _Symbol.__repr__.__code__

    def watch(frame: FrameType, event: str, result: Any) -> None:
        code = frame.f_code
        if event != "return" or not (
            code is hashed or code is written or (code is equal and result is False)
        ):
            return
        caller: Any = frame.f_back
        while caller.f_code is unequal or caller.f_code is shown or _relays(caller.f_code):
            caller = caller.f_back
        if not (is_engine_file(name := caller.f_code.co_filename) or name.startswith(JAX_FOLDER)):
            left = frame.f_locals["self"]
            right = frame.f_locals["other"] if code is equal else left
            if not (is_foreign(left) or is_foreign(right)):
                deed = _DEEDS[code.co_name]
                found.append(Comparison(left, right, deed, line_of(caller.f_code, caller.f_lasti)))

    sys.setprofile(watch)
    try:
        yield found
    finally:
        sys.setprofile(None)
