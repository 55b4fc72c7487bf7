"""Axis rules: how the axes of an operator's operands run into those of its results.

A rule ties axes together with *factors*, which are Shardy's name for the letters of an einsum. In
`ik,kj->ij`, i and j are parallel factors and k is a reduced one. An axis that has no factor must be *whole*:
it cannot be padded, cut into chunks or split over devices. Nor can any axis of an operator that has no rule.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch._jax.params import Params
from tracedispatch._jax.sizes import rough

Shape = tuple[int, ...]
Identity = Callable[[Any], Any]
"""From a dtype to a scalar."""


class Flow(enum.Enum):
    """What an operator does along a factor."""

    PARALLEL = enum.auto()
    """The same at each index, whatever the others hold and however many there are, as for a batch."""
    REDUCED = enum.auto()
    """It combines all indices into one value, so a result lacks the factor."""
    SHIFTED = enum.auto()
    """It moves elements, as `pad` or a window does. Devices that split it exchange their edges."""
    INDEXED = enum.auto()
    """It picks or makes elements by their index, as a gather does in its table, or `iota`."""


def highest(dtype: Any, sign: int = 1) -> Any:
    """The identity of a minimum. With a `sign` of -1, that of a maximum."""
    infinity = sign * np.inf
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return complex(infinity, infinity)
    if jnp.issubdtype(dtype, jnp.bool_):
        return sign > 0
    is_float = jnp.issubdtype(dtype, jnp.floating)
    if is_float and np.isinf(np.array(infinity).astype(dtype)):  # some 8-bit floats have none
        return infinity
    limits: Any = jnp.finfo(dtype) if is_float else jnp.iinfo(dtype)
    return limits.max if sign > 0 else limits.min


def lowest(dtype: Any) -> Any:
    return highest(dtype, -1)


def zero(dtype: Any) -> int:
    return 0


class Reduction(NamedTuple):
    combine: Callable[[Array, Array], Array]
    identity: Identity


SUM = Reduction(lax.add, zero)
REDUCTIONS = {
    "sum": SUM,
    "max": Reduction(lax.max, lowest),
    "min": Reduction(lax.min, highest),
    "and": Reduction(lax.bitwise_and, lambda dtype: np.array(-1).astype(dtype)),
    "or": Reduction(lax.bitwise_or, zero),
}


class Factors:
    """What an axis rule says of one call. Arrays are numbered: the operands first, then the results."""

    reduction: Reduction | None = None
    """Joins the results of calls on parts of a reduced factor. Without it, such a factor is not chunked."""
    identity: Identity | None = None
    """Operands of this value add nothing along a reduced factor. Without it, such a factor is not padded."""
    filler: Any = None
    """What all padding must hold, for an operator that could hang or fail on NaN."""
    must_divide = False
    """Whether a number of devices can split a factor only if it divides its size."""

    def __init__(self, shapes: Sequence[Shape], operands: int) -> None:
        self.shapes = shapes
        self.every = range(len(shapes))
        self.operands, self.results = self.every[:operands], self.every[operands:]
        self.arrays: list[list[tuple[int, ...]]] = [[()] * len(shape) for shape in shapes]
        """For each axis of each array, its factors from major to minor. Only a reshape gives several."""
        self.sizes: list[int] = []
        self.flows: list[Flow] = []

    def tie(self, *axes: tuple[int, int], flow: Flow | None = None, size: int | None = None) -> None:
        """Give (array, axis) pairs a new factor: by default parallel if all results have it, else reduced."""
        factor, count = len(self.sizes), 0
        for array, axis in axes:
            self.arrays[array][axis] += (factor,)
            count += self.every[array] in self.results
        if size is None:
            size = min([self.shapes[array][axis] for array, axis in axes], key=rough)
        self.sizes.append(size)
        self.flows.append(flow or (Flow.PARALLEL if count == len(self.results) else Flow.REDUCED))

    def tie_by_name(self, names: Sequence[Sequence[Hashable]]) -> None:
        """Tie the axes that have the same name. Those named None or of size 1 get no factor."""
        found: dict[Hashable, list[tuple[int, int]]] = {}
        for array, shape in enumerate(self.shapes):
            for axis, (name, size) in enumerate(zip(names[array], shape)):
                if name is not None and size != 1:
                    found.setdefault(name, []).append((array, axis))
        for axes in found.values():
            self.tie(*axes)

    def others(self, array: int, *taken: Sequence[int]) -> list[int]:
        """The axes of an array that are in none of `taken`."""
        return [axis for axis in range(len(self.shapes[array])) if not any(axis in each for each in taken)]

    def factor_of(self, array: int, axis: int) -> int | None:
        """The factor that makes up all of an axis, if one does."""
        factors = self.arrays[array][axis]
        is_all = len(factors) == 1 and (
            not self.must_divide or self.sizes[factors[0]] == self.shapes[array][axis]
        )
        return factors[0] if is_all else None

    def flow_of(self, array: int, axis: int) -> Flow | None:
        return None if (factor := self.factor_of(array, axis)) is None else self.flows[factor]

    def axis_of(self, array: int, factor: int | None) -> int | None:
        """The axis of an array that has a factor, if one does."""
        return next((axis for axis, factors in enumerate(self.arrays[array]) if factor in factors), None)


Rule = Callable[[Factors, Params], None]
"""Ties the axes of a call that has these params."""


def elementwise(f: Factors, params: Params, whole: int = 0) -> None:
    """The arrays broadcast as in NumPy. The last `whole` axes of each must be whole."""
    f.tie_by_name([range(-len(shape), -whole) for shape in f.shapes])


def batched(whole: int, filler: Any = None) -> Rule:
    """All arrays begin with the same batch axes: those of the first operand, less its last `whole`."""

    def rule(f: Factors, params: Params) -> None:
        f.filler = filler
        f.tie_by_name([range(len(f.shapes[0]) - whole)] * len(f.shapes))

    return rule


def aligned(f: Factors, *, whole: Sequence[int] = (), shifted: Sequence[int] = ()) -> None:
    """All arrays but scalars have the same axes. One whose size changes is shifted, as are those named."""
    arrays = [array for array in f.every if f.shapes[array]]
    for axis in f.others(0, whole):
        sizes = {array: f.shapes[array][axis] for array in arrays}
        long = [(array, axis) for array, size in sizes.items() if size != 1]
        if axis not in shifted and all(size == sizes[0] for size in sizes.values()):
            f.tie(*((array, axis) for array in arrays))
        elif long:
            f.tie(
                *long, flow=Flow.SHIFTED if len(long) > 1 else Flow.INDEXED
            )  # `x[:1]` has no edges to exchange


class AxisRule:
    """How the axes of an operator's arrays run together, written like an einsum: `"... k, k n -> ... n"`.

    `td.jit` then pads the operator under `pad=` and runs it in chunks under `memory_limit=`, and
    `td.estimate` splits it over devices. A wrong rule gives wrong answers, so try it with `td.opcheck`.

    Args:
        signature: The axes of each array argument that is not None, then `->`, then those of each result.
            A name that the results have is parallel: the operator treats each index of it alike and on its
            own. A name that they lack is reduced. `_` is an axis that must be whole. `...` stands for any
            number of parallel axes, which broadcast as in NumPy.
        reduction: How the results for two parts of a reduced axis are joined: "sum", "max", "min", "and" or
            "or". It is needed if there is such an axis.
        identity: A value with which the operands add nothing along a reduced axis, such as 0 for `sum(x)`
            and `-inf` for `sum(exp(x))`. Without it, a reduced axis is not padded.
        filler: What the padding of parallel axes holds. Without it, it may hold anything, NaN included.
    """

    def __init__(
        self, signature: str, *, reduction: str | None = None, identity: Any = None, filler: Any = None
    ) -> None:
        self._signature, self._identity, self._filler = signature, identity, filler
        self._require(
            isinstance(signature, str) and signature.count("->") == 1,
            "needs one '->' between the operands and the results",
        )
        operands, results = ([each.split() for each in side.split(",")] for side in signature.split("->"))
        self._operands, self._arrays = len(operands), [*operands, *results]
        for names in self._arrays:
            named = [name for name in names if name != "_"]
            is_valid = all(name.isidentifier() or name == "..." for name in named)
            self._require(is_valid and len({*named}) == len(named), f"has bad or repeated axes in {names}")
        given = {name for names in operands for name in names} - {"_"}
        kept, *others = ({*names} - {"_"} for names in results)
        self._require(kept <= given, f"has {sorted(kept - given)} in no operand. Write _ for a new axis")
        self._require(all(each == kept for each in others), "must name the same axes in all results")
        self._require(
            reduction in (REDUCTIONS if given - kept else [None]),
            f"reduces {sorted(given - kept) or 'no axis'}, but has reduction={reduction!r}. "
            f"A reduced axis needs one of {', '.join(REDUCTIONS)}. Write _ for an axis that must be whole",
        )
        self._reduction = REDUCTIONS[reduction] if reduction else None

    def _require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise ValueError(f"The axis rule {self._signature!r} {problem}.")

    def __call__(self, f: Factors, params: Params) -> None:
        misfit = f"does not fit operands and results of the shapes {', '.join(map(str, f.shapes))}"
        self._require((self._operands, len(self._arrays)) == (len(f.operands), len(f.every)), misfit)
        expanded: list[list[Hashable]] = []
        sizes: dict[Hashable, Any] = {}
        for array, (names, shape) in enumerate(zip(self._arrays, f.shapes)):
            stand_ins: dict[str, Any] = {"...": range(len(names) - len(shape) - 1, 0), "_": [None]}
            expanded.append(axes := [each for name in names for each in stand_ins.get(name, [name])])
            self._require(len(axes) == len(shape), misfit)
            for name, size in zip(axes, shape):
                if name is not None and (size != 1 or array in f.results):
                    self._require(sizes.setdefault(name, size) == size, misfit)
        leading = {name for axes in expanded for name in axes if isinstance(name, int)}
        self._require(
            all(leading <= {*expanded[at]} for at in f.results if "..." in self._arrays[at]), misfit
        )
        f.tie_by_name(expanded)
        f.reduction, f.filler = self._reduction, self._filler
        f.identity = None if self._identity is None else lambda dtype: self._identity
