"""Where a mesh's axes lie in a slice, and how long a collective takes over them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from tracedispatch.dispatch.chips import Torus
from tracedispatch.sharding.slices import Slice

_WITHIN_A_CHIP = 6
"""How many times as fast as a link the two halves of a TPU7x are joined."""


_GPU_HOST = Torus(rank=1, pod=8, cores=1, devices=1, tile=128, host=32e9, doubled=("int8",))
"""The GPUs of one host, in the terms of a TPU slice. Their way to the host is taken to be PCIe 4."""


class Part(NamedTuple):
    """A prime factor of one of the mesh's axes. A reshape can give an axis's parts to different axes."""

    axis: str
    size: int
    side: int
    """Of the torus. The devices within a chip are one side more."""
    stride: int
    """The steps along that side between two neighbours."""


Parts = tuple[Part, ...]


def count(parts: Collection[Part]) -> int:
    return math.prod(part.size for part in parts)


class Transfer(NamedTuple):
    seconds: float
    """At the links' peak rate."""
    hops: int


def _primes(number: int) -> Iterator[int]:
    for prime in range(2, number + 1):
        while number % prime == 0:
            number //= prime
            yield prime


class Links:
    """As `mesh_utils.create_device_mesh` does, it gives the last axes the first choice, of whole sides."""

    def __init__(self, target: Slice, axes: Mapping[str, int]) -> None:
        chip = target.chip
        assert chip
        self.target, self.chip, self.is_gpu, self.is_cpu = target, chip, target.is_gpu, target.is_cpu
        self.torus = chip.torus or (_GPU_HOST._replace(tile=8) if self.is_cpu else _GPU_HOST)
        self._sides = (*(*target.shape, 1)[: self.torus.rank], chip.devices)
        self._rate = chip.interconnect / (2 * self.torus.rank)
        has_cubes = all(side % 4 == 0 for side in self._sides[:-1])
        self._wraps = [side == 16 if self.torus.rank == 2 else has_cubes for side in self._sides[:-1]]
        free = list(self._sides)
        self.parts = {name: self._place(name, size, free) for name, size in [*axes.items()][::-1]}

    def _place(self, name: str, size: int, free: list[int]) -> Parts:
        taken = {len(free) - 1: math.gcd(size, free[-1])}
        size //= taken[len(free) - 1]
        sides = [side for side in range(len(free) - 1) if free[side] > 1]
        choices = (each for n in range(len(sides), 0, -1) for each in itertools.combinations(sides, n))
        whole = next((each for each in choices if math.prod(free[side] for side in each) == size), None)
        for side in whole or sorted(sides, key=lambda side: (-math.gcd(size, free[side]), free[side])):
            taken[side] = math.gcd(size, free[side])
            size //= taken[side]
        parts = []
        for side, extent in taken.items():
            for prime in _primes(extent):
                parts.append(Part(name, prime, side, self._sides[side] // free[side]))
                free[side] //= prime
        return tuple(reversed(parts))

    def transfer(self, kind: str, group: Collection[Part], size: float) -> Transfer:
        """`size` is what one device holds: after a gather, and before any other collective."""
        if not self.chip.torus:  # a switch gives every device its whole rate to any others
            share = 1.0 if kind == "collective-permute" else 1 - 1 / count(group)
            passes = 2 if kind == "all-reduce" else 1
            return Transfer(passes * size * share / self.chip.interconnect, passes)
        within, rates, hops, cut = len(self._sides) - 1, [], 0, 0.0
        halves = count([part for part in group if part.side == within])
        for side in {part.side for part in group} - {within}:
            along = [part for part in group if part.side == side]
            span, members = max(part.stride * part.size for part in along), count(along)
            ways = 2 if self._wraps[side] and span == self._sides[side] else 1
            sharing = span // members * self._sides[within] // halves  # the groups that use each link
            rates.append(ways * self._rate / sharing)
            hops += span // 2 if ways == 2 else span - span // members
            cut = max(cut, members * halves / 4 / rates[-1])  # a quarter of all crosses the middle each way
        rates, members = rates or [_WITHIN_A_CHIP * self._rate], count(group) // (halves if rates else 1)
        if kind == "collective-permute":
            return Transfer(size * halves / min(*rates, max(self._rate, rates[0] / 2)), 1)
        passes = 2 if kind == "all-reduce" else 1
        seconds = passes * size * (members - 1) / members / sum(rates)
        return Transfer(size * cut if kind == "all-to-all" and cut else seconds, passes * hops)

    def quickest(self, kind: str, members: int, size: float) -> float:
        """The seconds for a group of this size, wherever it may lie."""
        parts = [part for each in self.parts.values() for part in each]
        groups = (each for n in range(1, len(parts) + 1) for each in itertools.combinations(parts, n))
        fitting = (group for group in groups if count(group) == members)
        return min((self.transfer(kind, group, size).seconds for group in fitting), default=0.0)
