"""JAX differentiates a scan as a forward scan that stacks residuals, and a backward scan that reads them.

A `ScanPair` joins their bodies into one graph for a pass to change, and splits that into two scans again.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from typing import Any

from jax import lax

from tracedispatch._jax import bodies, core, jaxprs
from tracedispatch._jax.partitioning import is_on_host
from tracedispatch._jax.sizes import rough
from tracedispatch._jax.source import scope_names
from tracedispatch.autodiff.recomputation import MIN_BYTES, choose_saved, size_in_bytes, steps_to
from tracedispatch.dispatch.context import RECOMPUTED
from tracedispatch.graph.builder import Builder
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.nodes import Atom, Const, Node, Var
from tracedispatch.graph.rewiring import Edit
from tracedispatch.graph.rewriter import Rewriter
from tracedispatch.graph.ties import ties
from tracedispatch.rewrite.cleanup import is_repeatable, remove_dead_code

_MAX_HOISTED = 256


def scan_pairs(graph: Graph) -> Iterator[ScanPair]:
    """Each forward scan with the first scan that runs over its stacked results in the other direction."""
    taken: set[Node] = set()
    is_free = lambda node: node and node.kind == "scan" and is_repeatable(node) and node not in taken
    for node in filter(is_free, graph.nodes):
        loop = bodies.scan(node.inputs, node.params)
        for first in filter(is_free, dict.fromkeys(atom.producer for atom in loop.xs)):
            other = bodies.scan(first.inputs, first.params)
            stacked = first.outputs[len(other.carry) :]
            if other.reverse != loop.reverse and any(atom in stacked for atom in loop.xs):
                taken.update((first, node))
                yield ScanPair(first, node)
                break


class ScanPair:
    """`joint` gives the forward scan's results for one iteration, then the backward one's."""

    def __init__(self, forward: Node, backward: Node) -> None:
        self.forward, self.backward = forward, backward
        self._loops = first, second = [bodies.scan(node.inputs, node.params) for node in (forward, backward)]
        # JAX moves what is the same in each iteration out of the loop, and with it a part of each pattern.
        hoisted, starts = steps_to([*first.consts, *second.consts], (), _MAX_HOISTED)
        self._consts: dict[Var, Atom] = {Var(atom.aval): atom for atom in starts}
        self._slices: dict[Var, Atom] = {}
        inside = Rewriter({atom: var for var, atom in self._consts.items()})
        inside.run(Graph((), hoisted, ()))
        self._carries: list[list[Var]] = []
        sliced: dict[Atom, Atom] = {}
        outputs: list[Atom] = []
        for node, loop in zip((forward, backward), self._loops):
            body = from_jaxpr(loop.body)
            carry: Sequence[Var]
            xs: Sequence[Var]
            _, carry, xs = bodies.scan(body.inputs, node.params)[1:4]
            for atom, var in zip(loop.xs, xs):
                if sliced.setdefault(atom, var) is var:
                    self._slices[var] = atom
            self._carries.append(list(carry))
            operands = [*map(inside.copy_of, loop.consts), *carry, *(sliced[atom] for atom in loop.xs)]
            outputs += (results := inside.inline(body, operands, node.origin.without_scopes()))
            sliced.update(zip(node.outputs[len(carry) :], results[len(carry) :]))
        inputs = [*self._consts, *self._slices, *self._carries[0], *self._carries[1]]
        self.joint = Graph(inputs, inside.nodes, outputs, "body")

    def could_stack_less(self) -> bool:
        """Whether recomputing pointwise values in the backward scan would save a large array's bytes."""
        stacked = self.joint.outputs[len(self._carries[0]) : len(self.forward.outputs)]
        fewer = sum(map(size_in_bytes, stacked)) - sum(map(size_in_bytes, choose_saved(stacked)))
        return fewer * rough(self._loops[0].length) >= MIN_BYTES

    def split(self, joint: Graph, used: Container[Atom], *, saves: bool = True) -> Edit | None:
        """The edit that replaces both scans by two that run a changed `joint`, if their types allow it.

        `used` are the forward scan's results that other nodes need too. Unless it `saves`, the forward
        scan stacks only its carries, and the backward scan recomputes each iteration from them.
        """
        count, carried = len(self.forward.outputs), len(self._carries[0])
        wanted = [var for index, var in enumerate(self.forward.outputs) if index < carried or var in used]
        early = [atom for var, atom in zip(self.forward.outputs, joint.outputs) if var in wanted]
        late = joint.outputs[count:]
        forward = remove_dead_code(Graph((), joint.nodes, early))
        varying: set[Atom] = {*self._carries[0], *self._slices}
        for node in forward.nodes:
            varying.update(node.outputs if not varying.isdisjoint(node.inputs) else ())
        selected = (var for tie in ties(joint) for var in tie.between if var.producer is not tie.source)
        stackable = varying.difference(self._slices, selected) if saves else set(self._carries[0])
        stacked = joint.outputs[carried:count]
        stackable.update(x for x in stacked if type(x) is Var and is_on_host(x.aval))  # a policy's offloads
        crossing = _needed(joint, late, stackable)[1]
        saved = [var for var in (choose_saved(crossing) if saves else crossing) if var in stackable]
        backward, saved = _needed(joint, late, {*saved, *self._carries[0]})
        kept = [*early, *(var for var in saved if var not in early[carried:])]
        builder = Builder()
        results = self._scan(builder, 0, remove_dead_code(Graph((), joint.nodes, kept)), {})
        if results is None:
            return None
        stacks = dict(zip(kept[carried:], results[carried:]))
        last = self._scan(builder, 1, _marked(Graph((), backward, late)), {var: stacks[var] for var in saved})
        if last is None:
            return None
        replaced = dict(zip([*wanted, *self.backward.outputs], [*results[: len(wanted)], *last]))
        is_same = all(core.are_same_types([old.aval], [new.aval]) for old, new in replaced.items())
        return replaced if is_same else None  # type: ignore[return-value]

    def _scan(self, builder: Builder, side: int, body: Graph, stacks: dict[Var, Atom]) -> list[Atom] | None:
        node, loop, carry = (self.forward, self.backward)[side], self._loops[side], self._carries[side]
        read = set(body._used_atoms())
        consts = {var: atom for var, atom in self._consts.items() if var in read}
        slices = {var: atom for var, atom in self._slices.items() if var in read} | stacks
        graph = Graph([*consts, *carry, *slices], body.nodes, body.outputs, "body")
        if any(not isinstance(x, Const) and not x.producer for x in read.difference(graph.inputs)):
            return None
        if not slices and not isinstance(loop.length, int):  # `lax.scan` takes a symbolic length only from xs
            return None

        def scan(*arrays: Any) -> list[Any]:
            def iteration(state: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
                results = graph(*arrays[: len(consts)], *state, *xs)
                return results[: len(carry)], results[len(carry) :]

            rest = list(arrays[len(consts) :])
            state, xs = rest[: len(carry)], rest[len(carry) :]
            state, ys = lax.scan(
                iteration, state, xs, None if xs else loop.length, loop.reverse, loop.unroll or True
            )
            return [*state, *ys]

        operands = [*consts.values(), *loop.carry, *slices.values()]
        with node.origin.configured():
            staged = jaxprs.stage(scan, [atom.aval for atom in operands])
        return builder.splice(staged, operands, node.origin)


def _marked(backward: Graph) -> Graph:
    """A backward body whose forward nodes are named as recomputation, for profiles and for later passes."""
    rewriter = Rewriter()

    def mark(node: Node) -> Sequence[Atom] | None:
        if node.origin.is_backward or RECOMPUTED in scope_names(node.origin.name_stack.stack):
            return None
        origin = node.origin._replace(name_stack=node.origin.name_stack.extend(RECOMPUTED))
        return rewriter.add(rewriter.copy(node, origin))

    return rewriter.run(backward, mark)


def _needed(graph: Graph, outputs: Sequence[Atom], known: set[Any]) -> tuple[list[Node], list[Var]]:
    """The nodes that give `outputs` from what is `known`, and the part of that which they use."""
    wanted: dict[Any, None] = dict.fromkeys(outputs)
    nodes = []
    for node in reversed(graph.nodes):
        if any(var in wanted and var not in known for var in node.outputs):
            nodes.append(node)
            wanted.update(dict.fromkeys(node.inputs))
    return nodes[::-1], [atom for atom in reversed(wanted) if atom in known]
