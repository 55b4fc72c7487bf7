"""The roles of a weight's axes, as a string with one letter for each axis.

`i` is an input, which the layer sums over. `o` is an output. `s` is a stacked axis, along which the weight is
several separate matrices, such as layers or experts. A dense layer's kernel is "io", a 2-D convolution's is
"iiio", and the weight of the einsum "BTD,NDH->BTNH" is "oio".
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class Use(NamedTuple):
    """What is known of how a model uses a weight."""

    roles: str | None = None
    is_table: bool = False
    """Whether it is an embedding: the model looks up entries along its input axis."""
    why_no_matrix: str | None = None


def axes(roles: str, letters: str) -> list[int]:
    """The axes that have one of these roles."""
    return [axis for axis, role in enumerate(roles) if role in letters]


def swapped(roles: str) -> str:
    return roles.translate(str.maketrans("io", "oi"))


def long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def of_matrix(shape: Shape) -> str | None:
    """For a weight with just two axes longer than 1, which can be split in only one way."""
    long = long_axes(shape)
    return "i" * long[1] + "o" * (len(shape) - long[1]) if len(long) == 2 else None


def is_matrix(roles: str, shape: Shape) -> bool:
    """Whether it has both inputs and outputs to speak of."""
    return {"i", "o"} <= {roles[axis] for axis in long_axes(shape)}


def with_stacks(roles: str, inner: Shape, shape: Shape) -> list[str]:
    """Each way in which `shape` is a stack of weights that have the shape `inner` and these roles."""
    found = []
    for kept in itertools.combinations(range(len(shape)), len(inner)):
        if tuple(shape[axis] for axis in kept) == tuple(inner):
            found.append("".join(dict(zip(kept, roles)).get(axis, "s") for axis in range(len(shape))))
    return found


def restacked(roles: str, ndim: int) -> Iterator[str]:
    """What the roles may be once `scan` or `vmap` has sliced or stacked the arrays. Leading axes go first."""
    if ndim >= len(roles):
        yield "s" * (ndim - len(roles)) + roles
        return
    for gone in itertools.combinations(axes(roles, "s"), len(roles) - ndim):
        yield without(roles, gone)


def without(roles: str, gone: Sequence[int]) -> str:
    return "".join(role for axis, role in enumerate(roles) if axis not in gone)


def regrouped(before: Shape, after: Shape) -> list[tuple[list[int], list[int]]]:
    """The groups of axes that a reshape turns into each other. Axes of size 1 are in no group."""
    old, new, groups = long_axes(before), long_axes(after), []
    while old and new:
        group = [old.pop(0)], [new.pop(0)]
        have, want = before[group[0][0]], after[group[1][0]]
        while have != want:
            if have < want:
                group[0].append(old.pop(0))
                have *= before[group[0][-1]]
            else:
                group[1].append(new.pop(0))
                want *= after[group[1][-1]]
        groups.append(group)
    return groups
