"""Choosing which forward values a backward pass saves, and recomputing the others from them.

Only pointwise operators and views are recomputed. The choice is a minimum cut, as in PyTorch's AOTAutograd.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax.partitioning import is_on_host
from tracedispatch._jax.source import scope_names
from tracedispatch._util.min_cut import minimum_cut
from tracedispatch.dispatch import costs
from tracedispatch.dispatch.context import RECOMPUTED
from tracedispatch.dispatch.kinds import POINTWISE, VIEWS
from tracedispatch.dispatch.traits import traits_of
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node, Var
from tracedispatch.graph.rewriter import Rewriter
from tracedispatch.graph.ties import compares_floats, ties
from tracedispatch.rewrite.cleanup import remove_dead_code

MIN_BYTES = 2**16
"""Saving a smaller array costs less than any effort to avoid it."""
LEAST_DROPPED = 2**22
"""If all that could be recomputed has no more bytes than this, the time is worth more than the memory."""
_CHEAP = POINTWISE | VIEWS | {"iota"}
_MAX_DEPTH = 32
"""The longest chain of operators that is recomputed. All of its values come back at once."""


def _is_cheap(node: Node | None) -> bool:
    """Whether a node may be recomputed. `x == x.max()` may not, since a second `x` may round differently."""
    if node is None or compares_floats(node):
        return False
    return node.kind in _CHEAP or traits_of(node.op.name).pointwise


def size_in_bytes(atom: Atom) -> int:
    return costs.size_in_bytes(atom.aval)


def is_large(atom: Atom) -> bool:
    return core.is_array_type(atom.aval) and size_in_bytes(atom) >= MIN_BYTES


def steps_to(
    atoms: Sequence[Atom], known: Container[Atom], limit: int | None = None
) -> tuple[list[Node], list[Var]]:
    """The cheap nodes that compute `atoms`, in order, and the variables that those nodes start from.

    The walk back stops at a value that is `known`, at a node that is not cheap, and after `limit` nodes.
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


def choose_saved(needed: Sequence[Atom], free: Container[Atom] = ()) -> dict[Var, None]:
    """The fewest bytes from which cheap nodes give all of `needed`. Values in `free` are kept in any case.

    For `needed = [sin(x), cos(x)]` that is `x`. For `[sin(x)]` it is `sin(x)`, which is no larger.
    """
    wanted = [atom for atom in needed if isinstance(atom, Var)]
    nodes, _ = steps_to(wanted, free)
    operands: dict[Var, list[Var]] = {}
    depth: dict[Atom, int] = {}
    for node in nodes:
        if (own := 1 + max((depth.get(atom, 0) for atom in node.inputs), default=0)) <= _MAX_DEPTH:
            depth[node.outputs[0]] = own
            operands[node.outputs[0]] = [atom for atom in node.inputs if isinstance(atom, Var)]
    return dict.fromkeys(minimum_cut(wanted, operands, lambda var: 0 if var in free else size_in_bytes(var)))


def _needed_at_once(forward: Sequence[Node]) -> Sequence[Node]:
    """The forward nodes after the last matmul but one, or all of them if there are fewer matmuls.

    The backward pass starts with their values, so recomputing those would not lower the peak. And without a
    matmul, XLA fuses both passes into one loop that saves nothing, which a barrier would prevent.
    """
    is_matmul = lambda node: node.kind == "conv_general_dilated" or traits_of(node.op.name).matmul
    matmuls = [index for index, node in enumerate(forward) if is_matmul(node)]
    return forward[matmuls[-2] :] if len(matmuls) > 1 else forward


def _kept_in_any_case(graph: Graph, backward: Container[Node]) -> set[Atom]:
    """The values that are not to be recomputed, and that cost nothing to save."""
    kept: set[Atom] = {*graph.outputs, *(var for var in graph.inputs if not is_large(var))}
    kept.update(var for tie in ties(graph) for var in tie.between)
    forward = [node for node in graph.nodes if node not in backward]
    kept.update(var for node in _needed_at_once(forward) for var in node.outputs if _is_cheap(node))
    from_gradients: set[Atom] = set()  # with an optimizer's new weights, which a second gradient may use
    for node in graph.nodes:
        if node in backward or (not from_gradients.isdisjoint(node.inputs) and _is_cheap(node)):
            from_gradients.update(node.outputs)
        else:
            is_second_time = RECOMPUTED in scope_names(node.origin.name_stack.stack)
            kept.update(var for var in node.outputs if is_second_time or not is_large(var))
        if node in backward and (node.effectful or any(jaxprs.nested(node.params))):
            kept.update(node.inputs)  # such as what a checkpoint's policy has chosen to save
    return kept | from_gradients


def recompute_pointwise(graph: Graph) -> Graph:
    """Make a backward pass compute cheap forward values again, wherever that saves fewer bytes.

    For a layer `gelu(x) @ w`, JAX saves `x` for GELU's gradient and `gelu(x)` for the matmul's. After this
    pass only `x` is saved.
    """
    backward = {node: None for node in graph.nodes if node.origin.is_backward}
    needed = [x for node in backward for x in node.inputs if x.producer not in backward and type(x) is Var]
    if not any(_is_cheap(atom.producer) and is_large(atom) for atom in needed):
        return graph
    kept = _kept_in_any_case(graph, backward)
    available = kept.union(choose_saved(needed, kept))
    dropped, rewriter = set(needed) - available, Rewriter()
    if sum(map(size_in_bytes, dropped)) <= LEAST_DROPPED:
        return graph
    again: dict[Atom, Atom] = {}  # what the backward pass reads in the place of a forward value
    changed_types: list[Atom] = []

    def recompute_for(node: Node) -> Sequence[Atom] | None:
        if node not in backward or dropped.isdisjoint(node.inputs):
            return None
        steps, starts = steps_to([atom for atom in node.inputs if atom in dropped], available)
        floats = (x for x in starts if core.is_inexact(x.aval) and not is_on_host(x.aval))
        if fenced := [x for x in floats if x not in again]:
            # The barrier stops XLA from merging the two computations, and from running the second one early.
            cotangents = [x for x in node.inputs if x.producer in backward and is_large(x)]
            before = [*map(rewriter.copy_of, (*cotangents, *fenced))]
            behind = rewriter.barrier(before, node.origin)
            rewriter.rename(zip(cotangents, behind))
            again.update(zip(fenced, behind[len(cotangents) :]))
            changed_types.extend(
                a for a, b in zip(before, behind) if not core.are_same_types([a.aval], [b.aval])
            )
        for step in steps:
            origin = step.origin._replace(name_stack=node.origin.name_stack.extend(RECOMPUTED))
            operands = [again.get(atom) or rewriter.copy_of(atom) for atom in step.inputs]
            again.update(zip(step.outputs, rewriter.add(step.with_inputs(operands, origin=origin))))
            available.update(step.outputs)
        operands = [again[atom] if atom in dropped else rewriter.copy_of(atom) for atom in node.inputs]
        return rewriter.add(node.with_inputs(operands))

    result = remove_dead_code(rewriter.run(graph, recompute_for))
    # In a shard_map, a barrier makes all of its operands vary over the mesh if one of them does.
    return graph if changed_types else result
