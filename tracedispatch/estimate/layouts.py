"""Shardings for a step that has none: the batch over data and FSDP, and weights over FSDP and tensor."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping

from tracedispatch._jax.partitioning import Spec
from tracedispatch.graph.nodes import Atom, Var
from tracedispatch.sharding.program import Program, shape_of

AXES = ("data", "fsdp", "tensor")


class Roles:
    """Names each axis of each array, so that axes which run together anywhere have one name.

    `doubled` is the same program for twice the batch. The width is the name that most weights have.
    """

    def __init__(self, program: Program, doubled: Program) -> None:
        from scipy.cluster.hierarchy import DisjointSet

        self._program, self._names = program, DisjointSet()
        for tie in program.ties:
            first: dict[int, tuple[Atom, int]] = {}
            for atom, axes in zip(tie.arrays, tie.factors.arrays):
                for axis, factors in enumerate(axes):
                    major = next((each for each in factors if tie.factors.sizes[each] > 1), None)
                    if major is not None and type(atom) is Var:
                        self._names.add((atom, axis))
                        self._names.merge((atom, axis), first.setdefault(major, (atom, axis)))
        pairs = zip(program.main.inputs, doubled.main.inputs, strict=True)
        grown = [
            (x, at) for x, y in pairs for at, (a, b) in enumerate(zip(shape_of(x), shape_of(y))) if a != b
        ]
        self.batch = {self._name(*each) for each in grown}
        self._data = {atom for atom, _ in grown}
        loops = [op for op in program.main.walk() if op.kind == "loop"]
        self._layers = {self._name(x, 0) for op in loops for x in op.inputs[op.consts + op.carries :]}
        sizes: Counter[Hashable] = Counter()
        for x in program.main.inputs:
            if x not in self._data:
                sizes.update(
                    dict.fromkeys((self._name(x, at) for at in self._free(x)), math.prod(shape_of(x)))
                )
        self._width = max(sizes, key=sizes.__getitem__, default=None)

    def _name(self, atom: Atom, axis: int) -> Hashable:
        self._names.add((atom, axis))
        return self._names[atom, axis]  # type: ignore[no-any-return]

    def _free(self, atom: Atom) -> list[int]:
        return [axis for axis in range(len(shape_of(atom))) if self._name(atom, axis) not in self._layers]

    def pins(self, mesh: Mapping[str, int]) -> dict[Atom, Spec]:
        """For the arguments, and for the activations that have both the batch and the width."""
        found: dict[Atom, Spec] = {
            x: self._weight(x, mesh) for x in self._program.main.inputs if x not in self._data
        }
        for atom in (*self._data, *self._program.ties_of):
            names = [self._name(atom, axis) for axis in range(len(shape_of(atom)))]
            batch = next((at for at, name in enumerate(names) if name in self.batch), None)
            is_stream = self._width in names and atom not in self._program.prefixes
            if batch is not None and atom not in found and (atom in self._data or is_stream):
                spec: list[tuple[str, ...]] = [()] * len(names)
                if is_stream and shape_of(atom)[width := names.index(self._width)] % mesh["tensor"] == 0:
                    spec[width] = ("tensor",)
                spec[batch] = ("data", "fsdp")
                found[atom] = tuple(spec)
        return found

    def _weight(self, atom: Atom, mesh: Mapping[str, int]) -> Spec:
        shape, free = shape_of(atom), self._free(atom)
        spec: list[tuple[str, ...]] = [()] * len(shape)
        if len(free) > 1:
            by_width = sorted(free, key=lambda axis: (self._name(atom, axis) != self._width, -shape[axis]))
            for name, axes in (("fsdp", by_width), ("tensor", [x for x in free if x != by_width[0]])):
                if (
                    axis := next((x for x in axes if not spec[x] and shape[x] % mesh[name] == 0), None)
                ) is not None:
                    spec[axis] = (name,)
        return tuple(spec)
