"""The clean-up passes. Each keeps values and gradients as they are, and leaves effects in their order."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from tracedispatch._jax import core, structure
from tracedispatch._jax.primitives import has_lowering
from tracedispatch.graph.bodies import bodies_of, nodes_within
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Const, Node
from tracedispatch.graph.rewriter import Rewriter
from tracedispatch.rewrite.constants import EVALUATED, Evaluator, fits_integer, truncates
from tracedispatch.rewrite.views import is_cast, own_axes, view_axes

# Two calls of these may differ, although they declare no effect.
_UNREPEATABLE = frozenset({"rng_uniform", "empty", "empty2", "pure_callback"})
# And these are there to be kept apart.
_NEVER_MERGED = _UNREPEATABLE - {"pure_callback"} | {"copy", "optimization_barrier", "device_put"}


def is_repeatable(node: Node) -> bool:
    """Whether a second call on the same operands gives the same, and nobody can tell that it was made."""
    return not node.effectful and _UNREPEATABLE.isdisjoint(each.kind for each in nodes_within([node]))


def _substitute(graph: Graph, rule: Callable[[Node], Sequence[Atom] | None]) -> Graph:
    """Offer each node to `rule`, which returns values to use in its place or declines."""
    rewriter = Rewriter()

    def replace(node: Node) -> Sequence[Atom]:
        node = rewriter.updated(node)
        return rule(node) or rewriter.add(node)

    return rewriter.edit(graph, replace)


def fold_constants(graph: Graph) -> Graph:
    """sqrt(64.0) -> 8.0. Only scalars: a folded array would be stored in the compiled program."""
    evaluator = Evaluator(limit=1)
    # JAX would cast a folded float to an integer in NumPy, which differs from the device out of range.
    casts = ((evaluator.scalar(node.inputs[0]), node) for node in graph.nodes if truncates(node))
    if any(value is not None and not fits_integer(value, cast) for value, cast in casts):
        return graph

    def fold(node: Node) -> list[Atom] | None:
        if node.kind not in EVALUATED or (aval := node.outputs[0].aval).shape or core.is_partitioned(aval):
            return None
        value = evaluator.scalar(node.outputs[0])
        return None if value is None else [Const(core.constant(value, aval))]

    return _substitute(graph, fold)


def drop_identity_views(node: Node) -> Atom | None:
    """reshape(x, x.shape) -> x, and so for a cast to x's own type or two transposes that cancel."""
    atom: Atom = node.outputs[0]
    wanted = axes = own_axes(atom)
    for _ in range(2):
        inner = atom.producer
        if inner is None or inner.kind == "copy" or (step := view_axes(inner)) is None:
            return None
        if is_cast(inner) and inner.inputs[0].aval != atom.aval:
            return None
        atom, axes = inner.inputs[0], tuple(None if axis is None else step[axis] for axis in axes)
        if atom.aval == node.outputs[0].aval and axes == wanted:
            return atom
    return None


def drop_double_negation(node: Node) -> Atom | None:
    """-(-x) -> x"""
    inner = node.inputs[0].producer
    return inner.inputs[0] if inner and inner.kind == "neg" else None


_PEEPHOLES = {
    "neg": drop_double_negation,
    **dict.fromkeys(
        ("transpose", "reshape", "squeeze", "broadcast_in_dim", "convert_element_type"), drop_identity_views
    ),
}


def peephole(graph: Graph) -> Graph:
    def simplify(node: Node) -> list[Atom] | None:
        simpler = _PEEPHOLES[node.kind](node) if node.kind in _PEEPHOLES else None
        return [simpler] if simpler is not None and simpler.aval == node.outputs[0].aval else None

    return _substitute(graph, simplify)


def pool_constants(graph: Graph) -> Graph:
    """Equal arrays become one constant."""
    pool: dict[Hashable, Atom] = {}
    arrays = dict.fromkeys(const for const in graph.constants if const.aval.shape)
    pooled: dict[Atom, Atom] = {
        const: pool.setdefault((const.aval, structure.EXACT.constant(const.value)), const) for const in arrays
    }
    if len(pool) == len(arrays):
        return graph
    return Rewriter(pooled).edit(graph, lambda node: None)


def merge_duplicates(graph: Graph) -> Graph:
    """A second call with the same operands and params reuses the first one's results."""
    first: dict[Hashable, Node] = {}

    def merge(node: Node) -> Sequence[Atom] | None:
        if node.effectful or node.kind in _NEVER_MERGED or bodies_of(node):
            return None
        call = structure.EXACT.call(node.op.primitive, node.params)
        earlier = first.setdefault((call, *map(_identity, node.inputs), node.origin.settings), node)
        if earlier is node:
            return None
        # Without a lowering it runs as Python, which may do anything.
        is_pure = has_lowering(node.op.primitive, [atom.aval for atom in node.inputs], node.params, "cpu")
        return earlier.outputs if is_pure else None

    return _substitute(graph, merge)


def _identity(atom: Atom) -> Hashable:
    if not isinstance(atom, Const):
        return atom
    return atom.aval, id(atom.value) if atom.aval.shape else structure.EXACT.constant(atom.value)


def remove_dead_code(graph: Graph) -> Graph:
    live: set[Atom] = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if node.effectful or not live.isdisjoint(node.outputs):
            kept.append(node)
            live.update(node.inputs)
    return (
        graph if len(kept) == len(graph.nodes) else Graph(graph.inputs, kept[::-1], graph.outputs, graph.name)
    )


def trim_barriers(graph: Graph) -> Graph:
    """Drop from each optimization barrier the values that nothing reads from it, and their dead code."""
    live: set[Atom] = set(graph.outputs)
    kept: dict[Node, list[int]] = {}
    for node in reversed(graph.nodes):
        if node.kind == "optimization_barrier":
            kept[node] = [index for index, var in enumerate(node.outputs) if var in live]
            live.update(node.inputs[index] for index in kept[node])
        elif node.effectful or not live.isdisjoint(node.outputs):
            live.update(node.inputs)
    rewriter = Rewriter()

    def trim(node: Node) -> Sequence[Atom] | None:
        if node not in kept:
            return None
        results = [*map(rewriter.copy_of, node.inputs)]
        held = [results[index] for index in kept[node]]
        barrier = Node(node.op, held, node.params, [atom.aval for atom in held], False, node.origin)
        for index, var in zip(kept[node], rewriter.add(barrier)):
            results[index] = var
        return results

    return remove_dead_code(rewriter.run(graph, trim)) if kept else graph


def clean_up(graph: Graph) -> Graph:
    for step in (fold_constants, pool_constants, peephole, merge_duplicates, remove_dead_code):
        graph = step(graph)
    return graph
