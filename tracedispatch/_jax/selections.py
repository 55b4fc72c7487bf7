"""Boolean masks, `nonzero` and `unique` while sizes are symbols: the number that they select is one more.

JAX's functions can do all this if they are told a size, so the forms here count and then call them with it.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from traceback import walk_tb
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src.numpy import array_methods, indexing, setops

from tracedispatch._jax import core
from tracedispatch._jax.lenient import lenient
from tracedispatch._jax.sizes import evaluate
from tracedispatch._jax.symbols import SizeScope

_REFUSING = [
    inspect.unwrap(fn).__code__ for fn in (jnp.nonzero, jnp.unique, indexing.NDIndexer.expand_bool_indices)
]
_OF_NONZERO = (jnp.nonzero, jnp.flatnonzero, jnp.argwhere, jnp.where)
_BY_UNIQUE = (jnp.unique_values, jnp.unique_counts, jnp.unique_inverse, jnp.unique_all)


class Count(NamedTuple):
    """How many elements a call selected. Its symbol is one more, since JAX takes a symbol to be positive."""

    symbol: str
    most: Any
    value: Any


def is_refused_selection(error: BaseException) -> bool:
    frames = (frame.f_code for frame, _ in walk_tb(error.__traceback__))
    is_tracer = isinstance(error, (jax.errors.JAXTypeError, jax.errors.JAXIndexError))
    return is_tracer and any(code in _REFUSING for code in frames)


class _Indexed(NamedTuple):
    get: Callable[[Any], Any]

    def __getitem__(self, indices: Any) -> Any:
        return self.get(indices)


class Selector:
    """Make it under the recording's own trace. It adds each selection to `counts`."""

    def __init__(self, scope: SizeScope, counts: list[Count]) -> None:
        self._scope, self._counts = scope, counts
        self._trace = core.current_trace()
        self._masks: dict[int, tuple[Any, Any]] = {}

    def _is_direct(self) -> bool:
        """In a body or under `vmap`, one symbol would stand for many counts."""
        traces = core.ancestors(core.current_trace())
        between = traces[: traces.index(self._trace)] if self._trace in traces else None
        is_plain = lambda trace: core.is_autodiff(trace) or hasattr(trace, "recorder")
        return between is not None and all(map(is_plain, between))

    def _size(self, mask: Any) -> Any:
        """What one mask selects from several arrays has one size."""
        if id(mask) not in self._masks:
            hints, symbol = self._scope.hints, f"selected{len(self._counts)}"
            assert hints is not None
            hints[symbol] = evaluate(mask.size, hints) + 1
            self._counts.append(Count(symbol, mask.size, jnp.count_nonzero(mask).astype("int32")))
            self._masks[id(mask)] = mask, self._scope.shape(f"{symbol} - 1")[0]
        return self._masks[id(mask)][1]

    def _positions(self, indices: Any, shape: Any) -> Any:
        is_mask = lambda x: isinstance(x, core.Tracer) and x.dtype == bool and x.ndim
        items = indices if isinstance(indices, tuple) else (indices,)
        if not any(map(is_mask, items)) or not self._is_direct():
            return indices
        for each in indexing.NDIndexer.from_raw_indices(indices, shape).indices:
            if is_mask(each.index) and each.index.shape != tuple(shape[axis] for axis in each.consumed_axes):
                return indices
        spread = (jnp.nonzero(x, size=self._size(x)) if is_mask(x) else (x,) for x in items)
        return tuple(x for each in spread for x in each)

    def indexed(self, value: Any) -> Any:
        """What to index in the place of `value`."""
        array = value.array if isinstance(value, array_methods._IndexUpdateHelper) else value
        if not isinstance(array, jax.Array):
            return value
        return _Indexed(lambda indices: value[self._positions(indices, array.shape)])

    def form_of(self, fn: Any) -> Any:
        """What to call in the place of `fn`, if it selects."""
        if isinstance(array := getattr(fn, "__self__", None), core.Tracer) and fn == array.nonzero:
            return functools.partial(self._select, jnp.nonzero, array)
        if any(fn is each for each in _BY_UNIQUE):
            return lenient(fn, unique=self.form_of(jnp.unique))
        is_selection = any(fn is each for each in (*_OF_NONZERO, jnp.unique))
        return functools.partial(self._select, fn) if is_selection else None

    def _select(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(fn).bind(*args, **kwargs).arguments
        array = next(iter(given.values()))
        is_choice = fn is jnp.where and given.get("x") is not None
        if (
            is_choice
            or given.get("size") is not None
            or not (isinstance(array, core.Tracer) and self._is_direct())
        ):
            return fn(*args, **kwargs)
        if fn is jnp.unique:
            axis, equal_nan = given.get("axis"), given.get("equal_nan", True)
            rows = (array.ravel(), 0) if axis is None else (array, axis % array.ndim)
            fn, array = lenient(fn), setops._unique_sorted_mask(*rows, equal_nan)[1]
        return fn(*args, **kwargs | {"size": self._size(array), "fill_value": None})
