"""Choosing which of the values that a backward pass needs are saved, and which it computes again."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

from tracedispatch._jax.sizes import rough
from tracedispatch.dispatch.kinds import POINTWISE, VIEWS
from tracedispatch.dispatch.traits import traits_of
from tracedispatch.graph.nodes import Atom, Node, Var
from tracedispatch.graph.ties import compares_floats

_CHEAP = POINTWISE | VIEWS | {"iota"}
_MAX_STEPS = 32


def _is_cheap(node: Node | None) -> bool:
    """A comparison of two floats is kept: one of them may be the maximum of the other's first copy."""
    if node is None or compares_floats(node):
        return False
    return node.kind in _CHEAP or traits_of(node.op.name).pointwise


def size_in_bytes(atom: Atom) -> int:
    return math.prod(map(rough, atom.aval.shape)) * int(atom.aval.dtype.itemsize)


def steps_to(
    atoms: Sequence[Atom], known: Container[Atom], limit: int | None = None
) -> tuple[list[Node], list[Var]]:
    """The cheap nodes that give `atoms`, in order, and the variables that they start from.

    They go back until they meet one that is `known` or is not cheap, or for at most `limit` nodes.
    """
    nodes: list[Node] = []
    starts: dict[Var, None] = {}
    seen: set[Node] = set()
    pending: list[Atom | Node] = [atom for atom in atoms if atom not in known]
    while pending:
        if isinstance(item := pending.pop(), Node):
            nodes.append(item)
        elif isinstance(item, Var) and (node := item.producer) not in seen:
            if item in known or node is None or not _is_cheap(node) or len(seen) == limit:
                starts[item] = None
            else:
                seen.add(node)
                pending += [node, *node.inputs]
    return nodes, list(starts)


def choose_saved(needed: Sequence[Atom]) -> dict[Var, None]:
    """Save each value in turn, unless what it is made from would add fewer bytes."""
    saved = {var: None for var in needed if isinstance(var, Var) and not _is_cheap(var.producer)}
    settled: set[Atom] = set(saved)
    for var in needed:
        if isinstance(var, Var) and var not in settled:
            starts = [start for start in steps_to([var], settled, _MAX_STEPS)[1] if start not in settled]
            kept = starts if sum(map(size_in_bytes, starts)) < size_in_bytes(var) else [var]
            saved.update(dict.fromkeys(kept))
            settled.update([var, *kept])
    return saved
