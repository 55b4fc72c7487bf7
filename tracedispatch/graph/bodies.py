"""The bodies of loops, branches, checkpoints and `shard_map`s, as graphs.

A node's params hold its bodies as jaxprs, because JAX binds them so. Read them with `bodies_of`, and change
them with `everywhere` or `map_bodies`. Then no pass needs to know which primitive has which bodies.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tracedispatch._jax import bodies, core, jaxprs
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch.graph.builder import Builder
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.nodes import Atom, Const, Node, is_traced_constant
from tracedispatch.graph.rewriter import Rewriter, stage_replacement

Transform = Callable[[Graph], Graph]
"""Returns its argument itself if it changes nothing."""

_REPLACEABLE = bodies.WITH_BODIES - bodies.WITH_OWN_RULES | {"shard_map"}
"""The primitives whose bodies a pass may change. The others, such as `custom_vjp_call`, come with derivative
or batching rules that were written for the body as it is."""

_graphs: weakref.WeakKeyDictionary[Jaxpr, Graph] = weakref.WeakKeyDictionary()


def graph_of(body: Jaxpr) -> Graph:
    """The graph of a jaxpr. It is read once, and shared by all nodes that hold that jaxpr."""
    if (graph := _graphs.get(body)) is None:
        graph = _graphs[body] = from_jaxpr(body)
    return graph


def bodies_of(node: Node) -> list[Graph]:
    """A node's bodies in the order of its params: for a `while`, its test and then its step."""
    return [*map(graph_of, jaxprs.nested(node.params))]


def changeable_bodies(node: Node) -> list[Graph]:
    """Those that `map_bodies` can replace."""
    return bodies_of(node) if node.kind in _REPLACEABLE else []


def nodes_within(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, and those of their bodies at any depth. A body that several nodes share comes once."""
    pending, seen = [nodes], set[Graph]()
    for each in pending:
        for node in each:
            yield node
            for body in bodies_of(node) if node.params else ():
                if body not in seen:
                    seen.add(body)
                    pending.append(body.nodes)


def walk(nodes: Iterable[Node], enters: Callable[[Node], bool] = lambda node: True) -> Iterator[Node]:
    """Each node, followed by copies of its bodies' nodes that have their full scope names and a user's line.

    This is slower than `nodes_within`, so use it only where names or lines matter.
    """
    for node in nodes:
        yield node
        for body in bodies_of(node) if enters(node) else ():
            placed = (
                each.with_inputs(each.inputs, None, each.origin.inside(node.origin)) for each in body.nodes
            )
            yield from walk(placed, enters)


def everywhere(graph: Graph, transform: Transform) -> Graph:
    """Apply `transform` to each body in `graph`, innermost first, and then to the graph itself."""

    def replace(node: Node) -> Sequence[Atom] | None:
        new = map_bodies(node, lambda body: everywhere(body, transform))
        return None if new is node else rewriter.add(rewriter.copy(new))

    if any(node.kind in _REPLACEABLE for node in graph.nodes):
        graph = (rewriter := Rewriter()).edit(graph, replace)
    return transform(graph)


def map_bodies(node: Node, transform: Transform, *, with_constants: bool = False) -> Node:
    """`node` with `transform` applied to each of its bodies, or `node` itself if that changes none.

    JAX passes the arrays that a body closes over as operands. `with_constants`, the body that `transform`
    gets has those as constants again, where they are constants of the graph around it.
    """
    if node.kind not in _REPLACEABLE:
        return node
    primitive, changed = node.op.primitive, dict[int, Graph]()
    needs_operands = False

    def apply(body: Jaxpr) -> Jaxpr:
        nonlocal needs_operands
        graph = body_with_constants(node, body) if with_constants else graph_of(body)
        if (new := transform(graph)) is graph:
            return body
        staged = new.to_jaxpr()
        if not core.are_same_types([x.aval for x in staged.outvars], [x.aval for x in body.outvars]):
            return body  # JAX has given a constant result another sharding
        changed[id(body)] = new
        needs_operands |= bool(jaxprs.constants(staged)) and node.kind != "jit"
        return jaxprs.like(body, staged)

    def rebound(*args: Any) -> Any:
        return bodies.rebind(primitive, args, node.params, lambda x: changed.get(id(x)) or graph_of(x))

    with core.set_current_trace(core.eval_trace):
        with node.origin.configured():
            params = bodies.map_bodies(primitive, node.params, apply)
        if not needs_operands:
            return node.with_inputs(node.inputs, params) if changed else node
        # Only a `jit` may hold array constants in its body. The other primitives get them as operands.
        if (staged := stage_replacement(rebound, node.inputs, node.outputs, node.origin)) is None:
            return node
    (builder := Builder()).splice(staged, node.inputs, node.origin)
    (new,) = builder.nodes
    return new


def body_with_constants(node: Node, body: Jaxpr) -> Graph:
    """A body's graph, in which each input that `node` always gives the same constant is that constant."""
    graph = from_jaxpr(body)
    given = zip(graph.inputs, bodies.unchanged_operands(node.op.primitive, node.inputs, node.params, body))
    constants = {var: x for var, x in given if isinstance(x, Const) and not is_traced_constant(x)}
    return Rewriter(constants).run(graph)  # type: ignore[arg-type]
