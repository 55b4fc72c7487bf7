"""A strategy says what each axis of a mesh splits, and so gives every array a sharding."""

from __future__ import annotations

from typing import NamedTuple

from tracedispatch._jax.shardy import Split
from tracedispatch.sharding.dimensions import WHOLE, Array, Dimensions, Role, is_even_enough


class MeshAxis(NamedTuple):
    """What one axis of the mesh splits.

    | Parallelism             | `dimensions`                          | `stores`               |
    |-------------------------|---------------------------------------|------------------------|
    | data                    | the batch                             |                        |
    | sharded optimizer state | the batch                             | `STATE`                |
    | FSDP                    | the batch                             | `WEIGHT`, `STATE`      |
    | tensor                  | heads, hidden features, vocabulary    |                        |
    | expert                  | the experts, then the batch           |                        |
    """

    name: str
    size: int
    dimensions: tuple[int, ...] = ()
    """It splits each array along the first of these that the array has, and whose size it divides."""
    stores: tuple[Role, ...] = ()
    """The matrices that it splits only to store them, though they have none of those dimensions."""


NOTHING: tuple[Role, ...] = ()
OPTIMIZER_STATE = (Role.STATE,)
EVERYTHING = (Role.STATE, Role.WEIGHT)

Strategy = tuple[MeshAxis, ...]


def mesh_shape(strategy: Strategy) -> dict[str, int]:
    return {axis.name: axis.size for axis in strategy}


def split_under(strategy: Strategy, array: Array, dimensions: Dimensions) -> Split:
    """An array's sharding. What the user has given stays."""
    given = array.given or (None,) * len(array.shape)
    split, devices = [names or () for names in given], [1] * len(given)
    used = {name for names in split for name in names}
    free = [at for at, names in enumerate(given) if names is None and array.dimensions[at] != WHOLE]

    def take(axis: MeshAxis, preferred: list[int]) -> None:
        for at in preferred if axis.name not in used else ():
            size, count = array.shape[at], devices[at] * axis.size
            is_strict = array.must_divide or array.dimensions[at] in dimensions.of_weights
            if size % count == 0 if is_strict else is_even_enough(size, count):
                split[at], devices[at] = (*split[at], axis.name), count
                used.add(axis.name)
                return

    for axis in strategy:
        take(axis, [at for each in axis.dimensions for at in free if array.dimensions[at] == each])
    for axis in strategy if len(free) > 1 else ():
        if array.role in axis.stores:
            rank = lambda at: (devices[at] > 1, dimensions.by_breadth.index(array.dimensions[at]))
            take(axis, sorted(free, key=rank))
    return tuple(split)


def parallelism(axis: MeshAxis, dimensions: Dimensions) -> str:
    """What an axis does, in the field's words."""
    kinds = ["expert parallelism"] * any(each in dimensions.experts for each in axis.dimensions)
    features = [x for x in axis.dimensions if x not in (*dimensions.batches, *dimensions.experts)]
    kinds += ["tensor parallelism"] * bool(features)
    if batches := [each for each in axis.dimensions if each in dimensions.batches]:
        kinds.append("data parallelism" if batches[0] == dimensions.batches[0] else "sequence parallelism")
    kinds += {OPTIMIZER_STATE: ["sharded optimizer state"], EVERYTHING: ["FSDP"]}.get(axis.stores, [])
    if kinds[-2:] == ["data parallelism", "FSDP"]:
        del kinds[-2]
    return " and ".join(kinds) or "nothing of its own"
