"""How one operator is split over the devices, and the collectives that this takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tracedispatch.dispatch.axes import Factors, Flow
from tracedispatch.sharding.links import Part, Parts, count
from tracedispatch.sharding.propagation import Sharding, by_axis, by_factor, extended


class Collective(NamedTuple):
    kind: str
    group: Parts
    elements: int
    """How many one device holds: after an all-gather, and before any other collective."""


def shard_shape(shape: Sequence[int], sharding: Sharding) -> list[int]:
    return [-(-size // count(parts)) for size, parts in zip(shape, sharding)]


def elements(shape: Sequence[int], sharding: Sharding) -> int:
    return math.prod(shard_shape(shape, sharding))


def resharding(shape: Sequence[int], old: Sharding, new: Sharding, summed: Parts = ()) -> list[Collective]:
    """The collectives that take an array from one sharding to another. To split it further is free.

    The devices along `summed` each hold one term of a sum, which must be added up too.
    """
    if old == new and not summed:
        return []
    was, now = ({part: axis for axis, parts in enumerate(each) for part in parts} for each in (old, new))
    held, found = elements(shape, old), []
    if scattered := tuple(part for part in summed if part in now):
        found.append(Collective("reduce-scatter", scattered, held))
        held = -(-held // count(scattered))
    if rest := tuple(part for part in summed if part not in now):
        found.append(Collective("all-reduce", rest, held))
    moved = tuple(part for part in was if now.get(part, was[part]) != was[part])
    gathered = tuple(part for part in was if part not in now)
    if any(was[part] == was[other] for part in moved for other in gathered):
        return [*found, Collective("all-gather", tuple(was), math.prod(shape))]  # XLA knows no shorter way
    held = -(-held // count([part for part in now if part not in was and part not in summed]))
    if moved:
        found.append(Collective("all-to-all", moved, held))
    kept = lambda parts, other: [part for part in parts if part in other]
    if swapped := tuple(x for a, b in zip(old, new) if kept(a, b) != kept(b, a) for x in kept(a, b)):
        found.append(Collective("collective-permute", swapped, held))
    if gathered:
        found.append(Collective("all-gather", gathered, elements(shape, new)))
    return found


class Split(NamedTuple):
    shardings: list[Sharding]
    """The shardings that the operands need, then those that the results come with."""
    summed: Parts
    shifted: Parts
    share: float
    """The fraction of the work that each device does."""


def _settled(f: Factors, own: Sequence[dict[int, Parts]], kept: set[int]) -> dict[int, Parts]:
    """The splits that XLA always keeps. `own` has each array's, and `kept` are the results' factors.

    These are a split that an operand shares with a result, a split of a reduced factor that the operands
    share, and that of a gather's table, where each device looks up the rows it has and the results are added.
    """
    split: dict[int, Parts] = {}
    used: set[Part] = set()
    for of_result in (True, False):
        for operand in f.operands:
            others = [own[at] for at in (f.results if of_result else f.operands) if at != operand]
            for factor, parts in own[operand].items():
                is_shared = any(each.get(factor) == parts for each in others)
                is_table = not of_result and f.flows[factor] is Flow.INDEXED
                if (factor in kept) == of_result and (is_shared or is_table or not others):
                    split[factor] = extended(split.get(factor, ()), parts, used)
    return split


def _candidates(f: Factors, given: Sequence[Sharding], by_operands: bool) -> Iterator[Split]:
    """Ways to split the unsettled factors: like the results, and with `by_operands` like each operand."""
    operands, results = [*f.operands], [*f.results]
    larger = sorted(operands, key=lambda at: -math.prod(f.shapes[at]))
    kept = {factor for at in results for factors in f.arrays[at] for factor in factors}
    orders = [results + larger, *([larger + results, larger[::-1] + results, results] if by_operands else [])]
    own = [by_factor(sharding, axes, f) for sharding, axes in zip(given, f.arrays)]
    settled = _settled(f, own, kept)
    for order in orders:
        split, used = dict(settled), {part for parts in settled.values() for part in parts}
        for at in order:
            for factor, parts in own[at].items():
                split[factor] = extended(split.get(factor, ()), parts, used)
        over = lambda wanted, split=split: tuple(x for each in split if wanted(each) for x in split[each])
        share = math.prod(-(-f.sizes[each] // count(split[each])) / max(f.sizes[each], 1) for each in split)
        shardings = [by_axis(split, axes, f) for axes in f.arrays]
        shifted = over(lambda each: f.flows[each] is Flow.SHIFTED)
        yield Split(shardings, over(lambda each: each not in kept), shifted, share)


def split_of(f: Factors, given: Sequence[Sharding], seconds: Callable[[Split], float] | None) -> Split:
    """The quickest split by `seconds`. Without that function, the split that the results have."""
    if not any(map(any, given)):
        return Split([*given], (), (), 1)
    found = _candidates(f, given, seconds is not None)
    return min(found, key=seconds) if seconds else next(found)
