"""Which sizes of a call are symbols, and which numbers those stand for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tracedispatch._jax import core, sizes
from tracedispatch._jax.core import Aval
from tracedispatch._jax.symbols import SizeScope
from tracedispatch.capture.state.call import Call, parameter_names

ShapeSpecs = tuple[str | None, ...]
"""For each leaf of a call, its shape in JAX's notation for symbolic shapes, or None to keep it."""


class NotSymbolic(TypeError):
    """The symbolic graph does not hold for some sizes, or the function has none."""


def check_dynamic(dynamic: Any, option: str = "dynamic") -> None:
    specs = (
        dynamic.values()
        if isinstance(dynamic, dict)
        else dynamic
        if isinstance(dynamic, tuple | list)
        else None
    )
    if not (dynamic is None or isinstance(dynamic, bool | str) or specs is not None) or not all(
        spec is None or isinstance(spec, str) for spec in specs or ()
    ):
        raise TypeError(
            f'{option} must be True, a shape such as "batch, ...", a tuple with a shape or None for each '
            f"argument, or a dict of shapes by argument name, got {dynamic!r}."
        )


def shape_specs(call: Call, dynamic: Any, option: str = "dynamic") -> list[ShapeSpecs]:
    """The ways to erase this call's sizes, the most general first. NNX state keeps its shapes."""
    shapes = [aval.shape for aval in call.avals()[: call.plain]]
    if dynamic is True:
        leading = list(dict.fromkeys(shape[0] for shape in shapes if shape))
        names = {size: f"n{number}" for number, size in enumerate(leading)}
        spell = lambda shape: ", ".join(names.get(size, "_") for size in shape)
        # Weights may be among the arguments. If so, only the last array's leading size is a batch.
        batch = next((shape[0] for shape in reversed(shapes) if shape), None)
        only_batch = tuple("n0, ..." if shape[:1] == (batch,) else None for shape in shapes)
        return list(dict.fromkeys([tuple(spell(shape) if shape else None for shape in shapes), only_batch]))
    places = call.places()[: len(shapes)]
    if isinstance(dynamic, str):
        return [tuple(dynamic if shape else None for shape in shapes)]
    positional = parameter_names(call.fn)
    given = dict(dynamic) if isinstance(dynamic, dict) else dict(enumerate(dynamic))
    passed = {*range(len(call.args)), *positional.values(), *(place.argument for place in places)}
    if unknown := [name for name in given if name not in passed and name not in positional]:
        raise ValueError(
            f"{option} has a shape for the argument {unknown[0]!r}, which {call.name} did not get."
        )
    given |= {positional[key]: spec for key, spec in given.items() if key in positional}
    return [tuple(given.get(place.argument, given.get(place.owner)) for place in places)]


def erased(call: Call, specs: ShapeSpecs, scope: SizeScope, option: str = "dynamic") -> list[Aval]:
    """The types of the call's leaves, with symbols."""
    avals = list(call.avals())
    for index, (spec, place) in enumerate(zip(specs, call.places())):
        if spec is not None:
            try:
                shape = scope.shape(spec, avals[index].shape)
                if len(shape) != avals[index].ndim:
                    raise ValueError("the number of axes differs")
            except (ValueError, IndexError) as error:
                raise ValueError(
                    f"{option} has the shape {spec!r} for {place.name}, which is "
                    f"{core.describe(avals[index])}: {error}"
                ) from None
            avals[index] = avals[index].update(shape=shape)
    return avals


def solve(names: Sequence[str | None], erased: Sequence[Aval], avals: Sequence[Aval]) -> dict[str, int]:
    """The symbols' values. As in JAX, each must follow from an axis that is linear in it."""
    axes = [
        (name, general, aval, symbolic, size)
        for name, general, aval in zip(names, erased, avals)
        if general.shape != aval.shape
        for symbolic, size in zip(general.shape, aval.shape)
    ]
    solved: dict[str, int] = {}
    for _ in {name for axis in axes for name in sizes.variables(axis[3])}:
        for *_, symbolic, size in axes:
            if len(unknown := sizes.variables(symbolic) - solved.keys()) == 1:
                (symbol,) = unknown
                one, two = (sizes.evaluate(symbolic, solved | {symbol: value}) for value in (1, 2))
                solved[symbol] = 1 + (size - one) // (two - one or 1)
    for name, general, aval, symbolic, size in axes:
        values = [solved.get(symbol, 0) for symbol in sizes.variables(symbolic)]
        if min(values, default=1) < 1 or sizes.evaluate(symbolic, solved) != size:
            raise NotSymbolic(
                f"{name} is {core.describe(aval)}, which is no case of {core.describe(general)}"
                + (", where a symbol is at least 1" if size == 0 else "")
            )
    return solved
