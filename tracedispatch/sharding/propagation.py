"""Giving every array of a program a sharding, from those that are asked for, by Shardy's rules."""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection, Mapping, Sequence

from tracedispatch._jax.partitioning import Spec
from tracedispatch.dispatch.axes import Factors
from tracedispatch.graph.nodes import Atom, Var
from tracedispatch.sharding.links import Links, Part, Parts, count
from tracedispatch.sharding.program import Program, Tie, shape_of

Sharding = tuple[Parts, ...]
"""For each axis of an array, what splits it."""


def by_factor(sharding: Sharding, axes: Sequence[tuple[int, ...]], f: Factors) -> dict[int, Parts]:
    """An array's sharding, as what splits each factor.

    If an axis of 8 has the factors 2 and 4, its first 2 devices split the major factor, and only further ones
    the minor factor.
    """
    found = {}
    for parts, factors in zip(sharding, axes):
        for factor in factors if parts else ():
            taken = len(parts)
            while f.must_divide and f.sizes[factor] % count(parts[:taken]):
                taken -= 1
            found[factor], parts = parts[:taken], parts[taken:]
            if count(found[factor]) != f.sizes[factor]:
                break
    return found


def by_axis(split: Mapping[int, Parts], axes: Sequence[tuple[int, ...]], f: Factors) -> Sharding:
    found = []
    for factors in axes:
        parts: Parts = ()
        for factor in factors:
            parts += (own := split.get(factor, ()))
            if count(own) != f.sizes[factor]:
                break
        found.append(parts)
    return tuple(found)


def extended(parts: Parts, wanted: Parts, used: set[Part]) -> Parts:
    """`parts`, continued along `wanted` up to a part that is `used`. New parts are added to `used`."""
    if wanted[: len(parts)] == parts:
        for part in wanted[len(parts) :]:
            if part in used:
                break
            parts += (part,)
            used.add(part)
    return parts


class Shardings:
    def __init__(self, program: Program, links: Links, pins: Mapping[Atom, Spec] | None) -> None:
        """`pins` are added to the program's own. With None, nothing is split at all."""
        self._found: dict[Atom, Sharding] = {}
        self._fixed: dict[Atom, list[bool]] = {}
        self._barred: dict[Atom, set[Part]] = {}
        self._links = links
        if pins is None:
            return
        for atom, spec in (program.pins | dict(pins)).items():
            self._found[atom] = tuple(map(self._parts, spec))
            self._fixed[atom] = [names is not None for names in spec]
        for atom, (axes, manual) in program.prefixes.items():
            self._found[atom], self._barred[atom] = tuple(map(self._parts, axes)), set(self._parts(manual))
        ties = program.ties
        queued = {number for atom in self._found for number in program.ties_of.get(atom, ())}
        queue = sorted((ties[number].priority, number) for number in queued)
        while queue:
            queued.remove(number := heapq.heappop(queue)[1])
            for atom in self._pass_on(ties[number]):
                for other in set(program.ties_of[atom]) - queued:
                    queued.add(other)
                    heapq.heappush(queue, (ties[other].priority, other))

    def _parts(self, names: Collection[str] | None) -> Parts:
        if unknown := [name for name in names or () if name not in self._links.parts]:
            raise ValueError(f"The step splits an array over {unknown[0]!r}, which is no axis of the mesh.")
        return tuple(part for name in names or () for part in self._links.parts[name])

    def __getitem__(self, atom: Atom) -> Sharding:
        return self._found.get(atom) or ((),) * len(shape_of(atom))

    def _pass_on(self, tie: Tie) -> list[Atom]:
        """Spread shardings among the tied arrays, and return those that changed.

        Where two factors want the same axis of the mesh, the one from the larger array gets it.
        """
        f, wanted = tie.factors, dict[int, Parts]()
        size = lambda at: math.prod(f.shapes[at])
        for at in sorted(tie.sources, key=size, reverse=True):
            for factor, parts in by_factor(self[tie.arrays[at]], f.arrays[at], f).items():
                if parts and parts[: len(wanted.get(factor, ()))] == wanted.get(factor, ()):
                    wanted[factor] = parts
        barred, changed = set(self._parts(tie.barred)), list[Atom]()
        for at in f.every if wanted else ():
            if type(atom := tie.arrays[at]) is not Var:
                continue
            before, fixed = self[atom], self._fixed.get(atom)
            split = by_factor(before, f.arrays[at], f)
            used = {part for parts in before for part in parts} | barred | self._barred.get(atom, set())
            for factor, parts in wanted.items():
                axis = f.axis_of(at, factor)
                if axis is not None and not (fixed and fixed[axis]) and f.shapes[at][axis] > 1:
                    split[factor] = extended(split.get(factor, ()), parts, used)
            after = by_axis(split, f.arrays[at], f)
            after = tuple(new if new[: len(old)] == old else old for old, new in zip(before, after))
            if after != before:
                self._found[atom] = after
                changed.append(atom)
        return changed
