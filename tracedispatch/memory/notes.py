"""What was done to a graph to save memory, in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from tracedispatch._jax import core
from tracedispatch.display import units
from tracedispatch.graph.nodes import Var, named
from tracedispatch.memory.costs import bytes_of

Notes = list[str]


def described(var: Var) -> str:
    return (
        f"{core.describe(var.aval)} from {named(var.producer)}"
        if var.producer
        else f"{core.describe(var.aval)}, the argument {var.name or ''}".rstrip()
    )


def largest(values: Iterable[Var], count: int) -> list[str]:
    """Equal arrays from one line count together."""
    sizes, numbers = Counter[str](), Counter[str]()
    for var in values:
        sizes[text := described(var)] += bytes_of(var)
        numbers[text] += 1
    times = lambda text: f"{numbers[text]} x " * (numbers[text] > 1)
    return [f"{units.size(size)} in {times(text)}{text}" for text, size in sizes.most_common(count)]


def in_chunks(var: Var, axis: int, size: int, loops: int) -> str:
    how = f"in chunks of up to {size:,} along axis {axis}, in {units.counted(loops, 'loop')}"
    return f"runs the chain of {described(var)} {how}"


def recomputed(values: list[Var]) -> str:
    total = units.size(sum(map(bytes_of, values)))
    chief = "; ".join(largest(values, 3))
    return f"recomputes {units.counted(len(values), 'array')} of {total}, above all {chief}"
