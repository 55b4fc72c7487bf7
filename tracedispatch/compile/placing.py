"""Moving a call's arrays to the shardings that were chosen for them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from tracedispatch._jax import core
from tracedispatch.compile.kernels import Placement


def given_shardings(args: Sequence[Any]) -> tuple[NamedSharding | None, ...]:
    """The sharding of each array or shape that is on a mesh of several devices."""
    is_placed = lambda x: type(x) in (core.ConcreteArray, jax.ShapeDtypeStruct) or core.is_concrete_ref(x)
    found = (x.sharding if is_placed(x) else None for x in args)
    return tuple(x if isinstance(x, NamedSharding) and x.num_devices > 1 else None for x in found)


def as_shapes(args: Sequence[Any]) -> list[Any]:
    """So that nothing is moved. An array keeps its sharding if that is on a mesh."""
    pairs = zip(map(core.typeof, args), given_shardings(args))
    return [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=to, weak_type=x.weak_type)
        if core.is_array_type(x)
        else arg
        for arg, (x, to) in zip(args, pairs)
    ]


class Placer:
    """Keeps the copy of each argument for as long as the caller keeps the original, so weights move once."""

    def __init__(self, placement: Placement) -> None:
        self._shardings, self._donated = placement.inputs or (), set(placement.donated)
        self._copies: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def serves(self, given: Sequence[NamedSharding | None], ranks: Sequence[int]) -> bool:
        """Whether each array that has a sharding has the one that was chosen."""
        pairs = zip(given, self._shardings, ranks)
        return all(
            own is None or (own.mesh == to.mesh and own.is_equivalent_to(to, n)) for own, to, n in pairs
        )

    def placed(self, args: Sequence[Any], given: Sequence[NamedSharding | None]) -> list[Any]:
        found = [*args]
        for at, (own, to) in enumerate(zip(given, self._shardings)):
            if own is None and to is not None:
                found[at] = self._moved(at, args[at], to)
            elif own is not None and own != to and type(args[at]) is core.ConcreteArray:
                found[at] = jax.device_put(args[at], to)  # the same split, written in another way
        return found

    def _moved(self, at: int, value: Any, to: NamedSharding) -> Any:
        if type(value) is jax.ShapeDtypeStruct:
            return value.update(sharding=to)
        traces = core.ancestors(core.current_trace())
        if not all(each is core.eval_trace or core.is_autodiff(each) for each in traces):
            return value  # `device_put` would split the wrong axis under `vmap`, so the program places it
        if type(value) is not core.ConcreteArray or at in self._donated or not core.is_evaluating():
            return jax.device_put(value, to)
        copies, known = self._copies, self._copies.get(at)
        if known and not (value.is_deleted() or known[1].is_deleted()) and known[0]() is value:
            return known[1]
        copy = jax.device_put(value, to)
        copies[at] = weakref.ref(value, lambda _: copies.pop(at, None)), copy
        return copy
