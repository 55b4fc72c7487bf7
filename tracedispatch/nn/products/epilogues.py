"""Fusing a matmul or a convolution with the pointwise steps after it, its epilogue, into one native kernel.

A step may be a bias, a scale, a batch norm with fixed statistics, a residual, a gate or an activation. Up to
five come in any order, which no single trace describes, so the chain is read node by node from its end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from tracedispatch._jax import params as read
from tracedispatch.compile.kernel_selection import may_be_hidden
from tracedispatch.compile.passes import Context, optimises_for, register_pass
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.kinds import ELEMENTWISE
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.native import calls
from tracedispatch.nn.activations import operators as activations
from tracedispatch.nn.composites import along_last
from tracedispatch.nn.norms.operators import batch_norm
from tracedispatch.rewrite.patterns import Match
from tracedispatch.rewrite.recognition import Replacement, find, replace, stage
from tracedispatch.rewrite.search import Search
from tracedispatch.rewrite.views import unrepeated

_BINARY = {"add": lax.add, "sub": lax.sub, "mul": lax.mul}
ACTIVATIONS = activations.BY_NAME
STEPS = (*_BINARY, *ACTIVATIONS)
_MOST_NODES = 5


def numbered(steps: Sequence[str]) -> list[int]:
    return [*map(STEPS.index, steps)]


def apply_steps(x: Array, steps: Sequence[str], operands: Sequence[Array]) -> Array:
    """Each binary step takes the next operand, which is shaped like `x` or like its last axes."""
    remaining = (along_last(operand.astype(x.dtype), x.ndim) for operand in operands)
    for step in steps:
        x = _BINARY[step](x, next(remaining)) if step in _BINARY else ACTIVATIONS[step](x)
    return x


class Product(NamedTuple):
    """The matmul or convolution that a chain of steps starts from."""

    nodes: tuple[Node, ...]
    inputs: tuple[Atom, ...]
    columns: int
    """How many of the result's last axes a step's vector, such as a bias, lies along."""
    build: Callable[..., Any]
    """Called as `build(*inputs, operands, steps=steps)`, with the arguments of `apply_steps`."""
    stands_alone: bool = True
    """Whether the kernel is wanted even if no step follows."""
    least_steps_in_training: int = 1
    """Unless it stands alone. In a training step XLA overlaps small matmuls, and a lone bias gains less."""


Reader = Callable[[Node, Search], Product | None]
_readers: dict[str, Reader] = {}


def starts_chain(*kinds: str) -> Callable[[Reader], Reader]:
    """Decorator for a function that tells whether a native kernel is to compute a node of these kinds."""

    def register(reader: Reader) -> Reader:
        _readers.update(dict.fromkeys(kinds, reader))
        return reader

    return register


class _Link(NamedTuple):
    """One node of a chain. Most are one step, and a batch norm is two or three."""

    node: Node
    inputs: tuple[Atom, ...]
    steps: tuple[str, ...]
    operands: Callable[..., list[Array]] = lambda *arrays: list(arrays)


def _links(node: Node) -> Iterator[tuple[Atom, _Link]]:
    """Each way to read a node as steps, with the value that they act on."""
    kind, (x, *others) = "add" if node.kind == "add_any" else node.kind, node.inputs
    if kind in _BINARY and read.out_dtype(node.params) is None:
        for first, second in (node.inputs, node.inputs[::-1])[: 1 if kind == "sub" else 2]:
            yield first, _Link(node, (unrepeated(second),), (kind,))
    elif node.op is activations.gelu:
        yield x, _Link(node, (), ("gelu_tanh" if _keywords(node)["approximate"] else "gelu",))
    elif node.op in (activations.relu, activations.relu6, activations.silu):
        yield x, _Link(node, (), (node.op.schema.name,))
    elif node.op is batch_norm and (_keywords(node)["axis"] + 1) % x.aval.ndim == 0:
        weight, bias = node.op.unpack(node.inputs, node.params)[0][3:]

        def operands(mean: Array, variance: Array, *affine: Array) -> list[Array]:
            factor = lax.rsqrt(variance + _keywords(node)["epsilon"])
            return [mean, factor if weight is None else factor * affine[0], *affine[weight is not None :]]

        yield x, _Link(node, tuple(others), ("sub", "mul", "add")[: 2 if bias is None else 3], operands)


def _keywords(node: Node) -> dict[str, Any]:
    return node.op.unpack(node.inputs, node.params)[1]


def _is_slope(atom: Atom, user: Node) -> bool:
    """Whether `atom` is a pointwise derivative by which `user` multiplies a cotangent.

    XLA computes such a factor where it is used. As a kernel's operand, it would have to be saved whole.
    """
    is_factor = (
        user.kind == "mul" and user.origin.is_backward and atom.aval.shape == user.outputs[0].aval.shape
    )
    return is_factor and atom.producer is not None and atom.producer.kind in ELEMENTWISE


def _fits(link: _Link, product: Product) -> bool:
    if any(_is_slope(atom, link.node) for atom in link.inputs):
        return False
    result = link.node.outputs[0].aval
    row = (*[1] * (result.ndim - product.columns), *result.shape[result.ndim - product.columns :])
    shapes = ((1,) * (result.ndim - atom.aval.ndim) + atom.aval.shape for atom in link.inputs)
    return all(shape in (row, result.shape) for shape in shapes) and calls.takes(
        *(a.aval for a in link.inputs)
    )


class _Chains:
    """A search for the longest chain that ends at each node."""

    def __init__(self, *, trains: bool) -> None:
        self._trains = trains

    def at(self, node: Node, search: Search, taken: Set[Node]) -> Replacement | None:
        for product, links in self._ending_at(node, search, taken, ()):
            if product.stands_alone or len(links) >= (product.least_steps_in_training if self._trains else 1):
                found = _match(node, product, links)
                if staged := stage(found):
                    return Replacement(found, staged, product.nodes[0].origin)
        return None

    def _ending_at(
        self, node: Node, search: Search, taken: Set[Node], links: tuple[_Link, ...]
    ) -> Iterator[tuple[Product, tuple[_Link, ...]]]:
        if node in taken or not node.inputs:
            return
        if node.kind in _readers:
            product = _readers[node.kind](node, search)
            if product and all(_fits(link, product) for link in links):
                nodes = (*product.nodes, *(link.node for link in links))
                if all(may_be_hidden(each, Key.CPU) for each in nodes):
                    yield product, links
        elif len(links) < _MOST_NODES:
            for x, link in _links(node):
                result = node.outputs[0].aval
                is_alike = (x.aval.shape, x.aval.dtype) == (result.shape, result.dtype)
                if is_alike and x.producer is not None and search.users[x] == [node] and x not in link.inputs:
                    yield from self._ending_at(x.producer, search, taken, (link, *links))


def _match(root: Node, product: Product, links: Sequence[_Link]) -> Match:
    def build(*arrays: Array) -> Any:
        remaining = iter(arrays[len(product.inputs) :])
        operands = [x for link in links for x in link.operands(*(next(remaining) for _ in link.inputs))]
        steps = tuple(step for link in links for step in link.steps)
        return product.build(*arrays[: len(product.inputs)], [*map(jnp.asarray, operands)], steps=steps)

    inner = frozenset((*product.nodes, *(link.node for link in links))) - {root}
    return Match(root, inner, (*product.inputs, *(atom for link in links for atom in link.inputs)), build)


@register_pass(before="offer_to_kernels", when=optimises_for(Key.CPU))
def join_products_with_their_steps(graph: Graph, context: Context) -> Graph:
    types = (
        [each.aval for each in (*node.inputs, *node.outputs)] for node in graph.nodes if node.kind in _readers
    )
    has_large = any(
        calls.takes(*each, dtypes=None) and max(aval.size for aval in each) >= 1024 for each in types
    )
    trains = any(node.origin.is_backward for node in graph.nodes if node.kind in _readers)
    return replace(graph, find(graph, [_Chains(trains=trains)])) if has_large else graph
