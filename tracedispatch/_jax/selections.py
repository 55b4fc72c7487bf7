"""Boolean masks, `nonzero` and `unique` while sizes are symbols: the number that they select is one more.

JAX's functions can do all this if they are told a size. None is replaced: a profile function sees them
start, and fills in that argument.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb
from types import FrameType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src.numpy import indexing, setops

from tracedispatch._jax import core
from tracedispatch._jax.sizes import evaluate
from tracedispatch._jax.symbols import SizeScope

_NONZERO, _UNIQUE, _SORTED_UNIQUE, _INDEXER, _EXPANDER = (
    inspect.unwrap(fn).__code__
    for fn in (
        jnp.nonzero,
        jnp.unique,
        setops._unique,
        indexing.NDIndexer.from_raw_indices,
        indexing.NDIndexer.expand_bool_indices,
    )
)
_PENDING = 1
"""The size that gets `jnp.unique` past its check, to where it has the array that is to be counted."""


class Count(NamedTuple):
    """How many elements a call selected. Its symbol is one more, since JAX takes a symbol to be positive."""

    symbol: str
    most: Any
    value: Any


def is_refused_selection(error: BaseException) -> bool:
    frames = (frame.f_code for frame, _ in walk_tb(error.__traceback__))
    is_tracer = isinstance(error, (jax.errors.JAXTypeError, jax.errors.JAXIndexError))
    return is_tracer and any(code in (_NONZERO, _UNIQUE, _EXPANDER) for code in frames)


class _Selector:
    def __init__(self, scope: SizeScope, counts: list[Count]) -> None:
        self._scope, self._counts = scope, counts
        self._trace = core.current_trace()
        self._uniques: set[int] = set()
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
        if not any(map(is_mask, items)):
            return indices
        for each in indexing.NDIndexer.from_raw_indices(indices, shape).indices:
            if is_mask(each.index) and each.index.shape != tuple(shape[axis] for axis in each.consumed_axes):
                return indices
        spread = (jnp.nonzero(x, size=self._size(x)) if is_mask(x) else (x,) for x in items)
        return tuple(x for each in spread for x in each)

    def __call__(self, frame: FrameType, event: str, _: Any) -> None:
        if event != "call" or id(code := frame.f_code) not in _WATCHED or not self._is_direct():
            return
        names = frame.f_locals
        if code is _INDEXER:
            names["indices"] = self._positions(names["indices"], names["shape"])
        elif code is _NONZERO and names["size"] is None and isinstance(names["a"], core.Tracer):
            names["size"], names["fill_value"] = self._size(names["a"]), None
        elif code is _UNIQUE and names["size"] is None and isinstance(names["ar"], core.Tracer):
            names["size"], names["fill_value"] = _PENDING, None
            self._uniques.add(id(frame))
        elif code is _SORTED_UNIQUE and id(frame.f_back) in self._uniques:
            self._uniques.remove(id(frame.f_back))
            firsts = setops._unique_sorted_mask(names["ar"], names["axis"], names["equal_nan"])[1]
            names["size"] = self._size(firsts)


_WATCHED = frozenset(map(id, (_NONZERO, _UNIQUE, _SORTED_UNIQUE, _INDEXER)))


@contextmanager
def counting_selections(scope: SizeScope, counts: list[Count]) -> Iterator[None]:
    """Each selection in this scope is added to `counts`. No profiler may be running."""
    sys.setprofile(_Selector(scope, counts))
    try:
        yield
    finally:
        sys.setprofile(None)
