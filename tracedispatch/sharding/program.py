"""A traced step as blocks of operators, with what ties the shardings of its arrays together."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tracedispatch._jax import bodies, core, partitioning
from tracedispatch._jax.partitioning import Spec, Staged, spec_of
from tracedispatch._jax.source import Origin
from tracedispatch.dispatch import kernel_call
from tracedispatch.dispatch.axes import Factors
from tracedispatch.dispatch.kinds import ELEMENTWISE
from tracedispatch.graph.bodies import bodies_of, graph_of
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.nodes import Atom, Node, Var
from tracedispatch.graph.rules import callee, factors_of, flops_of, own_flops
from tracedispatch.modes.counting import phase_in
from tracedispatch.rewrite.masks import Window

COLLECTIVES = {
    **dict.fromkeys(("psum", "psum_invariant", "unreduced_psum", "pmax", "pmin"), "all-reduce"),
    **dict.fromkeys(("all_gather", "all_gather_invariant", "all_gather_reduced"), "all-gather"),
    **dict.fromkeys(("reduce_scatter", "unreduced_reduce_scatter"), "reduce-scatter"),
    **dict.fromkeys(("all_to_all", "ragged_all_to_all"), "all-to-all"),
    "ppermute": "collective-permute",
}
MATMULS = frozenset({"dot_general", "ragged_dot_general", "conv_general_dilated"})
_IDENTITIES = ("optimization_barrier", "device_put", "sharding_constraint", "reshard")
_VIEWS = ("reshape", "squeeze", "transpose")


class Op(NamedTuple):
    kind: str
    inputs: Sequence[Atom]
    outputs: Sequence[Var]
    node: Node
    factors: Factors | None = None
    flops: int | None = 0
    blocks: Sequence[Block] = ()
    trips: int = 1
    consts: int = 0
    carries: int = 0
    """A loop's operands are its constants, what it carries, and then what it takes a slice of."""

    @property
    def phase(self) -> str:
        return phase_in(self.node.origin.name_stack.stack)


class Block(NamedTuple):
    inputs: Sequence[Var]
    ops: list[Op]
    outputs: Sequence[Atom]

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


class Tie(NamedTuple):
    """Arrays between which shardings pass."""

    arrays: Sequence[Atom]
    factors: Factors
    priority: int
    """As in Shardy, 0 goes first: elementwise operators and views. Others have 1, and broadcasting 2."""
    sources: Sequence[int]
    """The arrays whose shardings it passes on."""
    barred: frozenset[str] = frozenset()
    """The axes of the mesh that may not pass, because a `shard_map` has made them manual."""


def shape_of(atom: Atom) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _flops_of(node: Node) -> int | None:
    """A kernel does what its operator's decomposition does, less the blocks that attention's mask hides."""
    if (count := own_flops(node)) is not None or node.kind != kernel_call.NAME:
        return count
    if (found := kernel_call.stands_for(**node.params)) is None:
        return None
    (op, params), inputs = found, [Var(core.without_mesh(x.aval)) for x in node.inputs]
    with core.outside_any_mesh():
        whole = Node(
            op, inputs, params, [core.without_mesh(x.aval) for x in node.outputs], False, Origin.here()
        )
        if callee(whole) is None:
            return None
        count = flops_of(whole)
    args, named = op.unpack(inputs, params)
    if "expected_window" not in named:
        return count
    window = Window(*named["window"] or ()) & Window(*named["expected_window"] or ())
    return int(count * window.share(shape_of(args[-5])[-2], shape_of(args[-4])[-2]))


class Program:
    """`inputs` and `outputs` have a sharding for each of the graph's, or something else if none is given."""

    def __init__(
        self,
        graph: Graph,
        platform: str,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        donated: Sequence[int],
    ) -> None:
        self.donated, self._platform = donated, platform
        self.originals: dict[Node, Node] = {}
        """For the node of each op, the node of the graph that it is a copy of."""
        self.ties: list[Tie] = []
        self.pins: dict[Atom, Spec] = {}
        """The shardings that the program asks for."""
        self.prefixes: dict[Atom, tuple[Spec, frozenset[str]]] = {}
        """The shardings at a `shard_map`'s boundary, with its manual axes. Only other axes may be added."""
        self.notes: dict[str, None] = {}
        given, ops, results = self._block(graph, None)
        for var, sharding in zip(given, inputs, strict=True):
            self._pin(var, sharding)
        if ops:
            results = [self._same(x, ops[-1].node, ops, to, x.aval) for x, to in zip(results, outputs)]
        self.main = Block(given, ops, results)

    @staticmethod
    def of(staged: Staged, platform: str) -> Program:
        return Program(from_jaxpr(staged.live), platform, staged.inputs, staged.outputs, staged.donated)

    @functools.cached_property
    def ties_of(self) -> dict[Atom, list[int]]:
        found: dict[Atom, list[int]] = {}
        for number, tie in enumerate(self.ties):
            for array in tie.arrays:
                found.setdefault(array, []).append(number)
        return found

    def _pin(self, var: Atom, sharding: Any) -> None:
        if (spec := spec_of(sharding, len(shape_of(var)))) is not None:
            self.pins[var] = spec

    def _block(self, graph: Graph, caller: Origin | None) -> Block:
        ops: list[Op] = []
        inputs = [Var(var.aval) for var in graph.inputs]
        return Block(inputs, ops, self._inline(graph, inputs, caller, ops))

    def _inline(
        self, graph: Graph, given: Sequence[Atom], caller: Origin | None, ops: list[Op]
    ) -> list[Atom]:
        """Each node is copied, since a body that is shared may be sharded differently at each call."""
        known: dict[Atom, Atom] = dict(zip(graph.inputs, given))
        for node in graph.nodes:
            origin = node.origin.inside(caller) if caller else None
            copy = node.with_inputs([known.get(x, x) for x in node.inputs], origin=origin)
            self.originals[copy] = node
            known.update(zip(node.outputs, self._add(copy, ops)))
        return [known.get(atom, atom) for atom in graph.outputs]

    def _link(self, outer: Atom, inner: Atom, stacked: bool = False) -> None:
        f = Factors([shape_of(outer), shape_of(inner)], 1)
        for axis in range(len(shape_of(inner))):
            f.tie((0, axis + stacked), (1, axis))
        self.ties.append(Tie((outer, inner), f, 0, range(2)))

    def _same(self, atom: Atom, node: Node, ops: list[Op], sharding: Any, aval: Any = None) -> Atom:
        """`atom` under a constraint, if `sharding` is one, or with the type `aval`."""
        if aval is None and spec_of(sharding, 0) is None:
            return atom
        self._pin(out := Var(aval or atom.aval), sharding)
        self._link(atom, out)
        ops.append(Op("same", [atom], [out], node))
        return out

    def _add(self, node: Node, ops: list[Op]) -> Sequence[Atom]:
        """Append the ops for a node, and return its results."""
        kind, params, inputs = node.kind, node.params, node.inputs
        if kind in _IDENTITIES:
            is_barrier = kind == "optimization_barrier"
            asked = [None] * len(inputs) if is_barrier else partitioning.constraints(kind, params)
            return [self._same(x, node, ops, to, out.aval) for x, to, out in zip(inputs, asked, node.outputs)]
        if kind == "jit":
            before, after = partitioning.jit_shardings(params)
            given = [self._same(x, node, ops, to) for x, to in zip(inputs, before)]
            results = self._inline(bodies_of(node)[0], given, node.origin, ops)
            return [self._same(x, node, ops, to) for x, to in zip(results, after)]
        if part := callee(node):
            return self._inline(part.graph, part.operands, node.origin, ops)
        if kind == "shard_map":
            ops.append(self._shard_map(node, ops))
        else:
            ops.append(
                {"scan": self._scan, "while": self._while, "cond": self._cond}.get(kind, self._leaf)(node)
            )
        return node.outputs

    def _leaf(self, node: Node) -> Op:
        arrays, kind = [*node.inputs, *node.outputs], node.kind
        if (f := factors_of(node)) and f.sizes:
            spreads = kind == "broadcast_in_dim" or kind in ELEMENTWISE
            full = [at for at in f.every if not spreads or f.shapes[at] == f.shapes[-1]]
            self.ties.append(Tie(arrays, f, int(not spreads and kind not in _VIEWS), full))
            if any(f.shapes[at] for at in f.every if at not in full):
                self.ties.append(Tie(arrays, f, 2, f.every))
        return Op(kind, node.inputs, node.outputs, node, f, _flops_of(node))

    def _loop(self, node: Node, inputs: Sequence[Atom], block: Block, consts: int, carries: int) -> Op:
        for at, (outer, inner) in enumerate(zip(inputs, block.inputs)):
            self._link(outer, inner, at >= consts + carries)
        for at, (outer, result) in enumerate(zip(node.outputs, block.outputs)):
            self._link(outer, result, at >= carries)
            if at < carries:
                self._link(block.inputs[consts + at], result)
        return Op("loop", inputs, node.outputs, node, blocks=[block], consts=consts, carries=carries)

    def _scan(self, node: Node) -> Op:
        loop = bodies.scan(node.inputs, node.params)
        block = self._block(graph_of(loop.body), node.origin)
        return self._loop(node, node.inputs, block, len(loop.consts), len(loop.carry))._replace(
            trips=loop.length
        )

    def _while(self, node: Node) -> Op:
        line = node.origin.line or "unknown line"
        self.notes[f"the iterations of a while loop depend on values, and count as one ({line})."] = None
        loop = bodies.while_loop(node.inputs, node.params)
        block = self._block(graph_of(loop.body), node.origin)
        return self._loop(
            node, [*loop.body_consts, *loop.carry], block, len(loop.body_consts), len(loop.carry)
        )

    def _cond(self, node: Node) -> Op:
        branches = partitioning.branches_on(self._platform, node.params)
        blocks = [self._block(graph_of(each), node.origin) for each in branches]
        for block in blocks:
            for outer, inner in zip([*node.inputs[1:], *node.outputs], [*block.inputs, *block.outputs]):
                self._link(outer, inner)
        return Op("cond", node.inputs[1:], node.outputs, node, blocks=blocks)

    def _shard_map(self, node: Node, ops: list[Op]) -> Op:
        axes, before, after = partitioning.manual(node.params)
        block = self._block(bodies_of(node)[0], node.origin)
        given = [self._same(x, node, ops, None, x.aval) for x in node.inputs]
        sides = zip([*given, *node.outputs], [*block.inputs, *block.outputs], [*before, *after], strict=True)
        for outer, inner, spec in sides:
            self.prefixes[outer] = spec_of(spec, len(shape_of(outer))) or (), axes
            f = Factors([shape_of(outer), shape_of(inner)], 1)
            f.must_divide = True
            for axis, (whole, shard) in enumerate(zip(*f.shapes)):
                f.tie((0, axis), size=whole // max(shard, 1))
                f.tie((0, axis), (1, axis), size=shard)
            self.ties.append(Tie((outer, inner), f, 0, range(2), axes))
        return Op("shard_map", given, node.outputs, node, blocks=[block])
