"""Rederivation: giving a composite its default formula after JAX has differentiated it by its parts.

For each composite in the forward pass, JAX's backward pass of the matched nodes is traced again, and looked
up in the graph by value numbering. Only an exact copy is replaced by the formula. So if the user has changed
the gradient, with `stop_gradient` or a custom rule, nothing is found and that gradient stays.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from tracedispatch._jax import core, jaxprs, structure
from tracedispatch._jax.primitives import of_some
from tracedispatch._jax.source import current_names
from tracedispatch.autodiff.autograd import with_formula
from tracedispatch.autodiff.checkpoints import open_checkpoints
from tracedispatch.autodiff.numbering import SUM, Numbering
from tracedispatch.autodiff.recomputation import is_large
from tracedispatch.autodiff.resolver import FormulaResolver
from tracedispatch.autodiff.scans import scan_pairs
from tracedispatch.autodiff.table import DEFAULT, layers, shipped
from tracedispatch.dispatch.backend import backend_in_use
from tracedispatch.dispatch.defined import decomposition
from tracedispatch.dispatch.operator import Operator, is_composite
from tracedispatch.graph.bodies import map_bodies
from tracedispatch.graph.builder import Builder
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.interpreter import run_node
from tracedispatch.graph.key import GraphKey
from tracedispatch.graph.nodes import Atom, Const, Node, Var
from tracedispatch.graph.rewiring import Edit, rewired
from tracedispatch.rewrite.cleanup import remove_dead_code, trim_barriers
from tracedispatch.rewrite.patterns import Match
from tracedispatch.rewrite.recognition import has_kernel, stage
from tracedispatch.rewrite.search import Search
from tracedispatch.rewrite.views import is_recognisable

_MAX_NODES = 400


class _BackwardPasses:
    """Three ways to differentiate a match, each as a graph of its operands and its result's cotangent.

    They are traced on demand, and shared by equal matches, such as those of a model's layers.
    """

    def __init__(self, forward: Graph, found: Match, inputs: Sequence[Atom]) -> None:
        self._forward, self._found = forward, found
        self._places = [inputs.index(atom) for atom in found.inputs]
        self.perturbed = tuple(
            index for index, x in enumerate(inputs) if isinstance(x, Var) and core.is_inexact(x.aval)
        )
        self.of_parts = functools.cache(lambda: self._pulled_back(forward, self.perturbed))
        self.of_decomposition = functools.cache(lambda: self._of_composite(None, self.perturbed))
        """For a function such as `logsumexp`, whose `custom_jvp` rule does not show in its forward nodes."""
        self.by_formula = functools.cache(lambda chosen: self._of_composite(_shipped_formulas(), chosen))

    def _pulled_back(self, fn: Any, chosen: Sequence[int]) -> Graph:
        def pull_back(*arrays: Any) -> Any:
            *operands, g = arrays
            return jax.vjp(of_some(fn, operands, chosen), *(operands[i] for i in chosen))[1]([g])

        avals = [*(var.aval for var in self._forward.inputs), self._forward.outputs[0].aval.to_ct_aval()]
        with self._found.root.origin.configured():
            return remove_dead_code(from_jaxpr(jaxprs.stage(pull_back, avals)))

    def _of_composite(self, resolver: FormulaResolver | None, chosen: Sequence[int]) -> Graph | None:
        if (staged := stage(self._found)) is None:
            return None

        def step(node: Node, args: list[Any]) -> Sequence[Any]:
            if not is_composite(node.op):
                return run_node(node, args, current_names())
            formula = resolver and resolver.formula(node.op, [x.aval for x in node.inputs], node.params, node)
            fn = (
                with_formula(formula, node.op, node.params)
                if formula
                else decomposition(node.op, node.params)
            )
            return jax.tree.leaves(fn(*args))  # type: ignore[misc]

        graph = from_jaxpr(staged)
        run = lambda *arrays: graph._schedule.run(zip(graph.inputs, (arrays[i] for i in self._places)), step)
        return self._pulled_back(run, chosen)


def _shipped_formulas() -> FormulaResolver:
    """The package's own default formulas. Those of users and backends must not change `jax.grad`."""
    layers(DEFAULT)  # loads them
    token = backend_in_use.set(None)
    try:
        return FormulaResolver(shipped(DEFAULT))
    finally:
        backend_in_use.reset(token)


class _Term(NamedTuple):
    """A gradient to replace: a whole value, or only its use as operand `position` of the node `sum`."""

    atom: Atom
    sum: Node | None = None
    position: int = 0


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._users = graph.users()
        self._order: dict[Node | None, int] = {node: index for index, node in enumerate(graph.nodes)}
        self._traced: dict[Hashable, _BackwardPasses] = {}
        self.replaced: dict[_Term, Atom | None] = {}
        """What replaces each term. None means that another term's replacement includes it."""
        self._roots: set[int] = set()

    @functools.cached_property
    def _numbering(self) -> Numbering:
        return Numbering(self._graph)

    def search(self) -> None:
        last = max((at for at, node in enumerate(self._graph.nodes) if node.origin.is_backward), default=0)
        nodes = [node for node in self._graph.nodes[:last] if not node.origin.is_backward]
        search, has_formula = Search(Graph(self._graph.inputs, nodes, ())), _shipped_formulas().has_any
        taken: set[Node] = set()
        for node in reversed(nodes):  # from the end, so that the largest match is met first
            if node in taken or not node.outputs or not is_recognisable(node.outputs[0].aval):
                continue
            for op, found in search.composites(node, has_formula):
                members = {*found.inner, found.root}
                is_wanted = (
                    search.is_whole(found) and taken.isdisjoint(members) and self._is_worth_it(op, found)
                )
                if is_wanted and self._replace(found):
                    taken |= members
                    break

    def _is_worth_it(self, op: Operator, found: Match) -> bool:
        """Whether a match is large, and either has a kernel or has inner values that backward saves."""
        values = [var for node in (*found.inner, found.root) for var in node.outputs]
        if not any(map(is_large, (*values, *found.inputs))):
            return False
        users = {user for node in found.inner for var in node.outputs for user in self._users[var]}
        return has_kernel(op) or not users <= {*found.inner, found.root}

    def _forward(self, found: Match) -> tuple[_BackwardPasses, list[Atom]] | None:
        """The backward passes of the nodes between a match's inputs and its root, and their operands."""
        inputs = list(dict.fromkeys(found.inputs))
        nodes, pending = {found.root}, [found.root]
        while pending and len(nodes) <= _MAX_NODES:
            more = {x.producer for x in pending.pop().inputs if x.producer and x not in inputs} - nodes
            nodes |= more
            pending += more
        if pending or any(node.effectful for node in nodes):
            return None
        key = GraphKey(sorted(nodes, key=self._order.__getitem__), [found.root.outputs[found.result]], inputs)  # type: ignore[arg-type]
        fixed = {i: x for i, x in enumerate(key.operands) if isinstance(x, Const) and i >= len(inputs)}
        operands = [atom for index, atom in enumerate(key.operands) if index not in fixed]
        values = tuple(structure.EXACT.constant(const.value) for const in fixed.values())
        form = key.key, values, tuple(map(type, inputs)), tuple(map(inputs.index, found.inputs))
        if form not in self._traced:
            self._traced[form] = _BackwardPasses(key.graph("forward", fixed), found, inputs)
        return self._traced[form], operands

    def _replace(self, found: Match) -> bool:
        """Replace a match's backward pass. Also true if that was done for a checkpoint's copy of it."""
        root = self._numbering.of(found.root.outputs[found.result])
        if root not in self._roots and (forward := self._forward(found)):
            traced, operands = forward
            for plain in filter(None, (each() for each in (traced.of_parts, traced.of_decomposition))):
                cotangents = self._cotangents(plain, [*map(self._numbering.of, operands)])
                if sum(self._replace_for(g, found, traced, plain, operands) for g in cotangents):
                    self._roots.add(root)
                    break
        return root in self._roots

    def _replace_for(
        self, g: int, found: Match, traced: _BackwardPasses, plain: Graph, operands: list[Atom]
    ) -> bool:
        """Replace the backward pass `plain`, if the graph has it for the cotangent that is numbered `g`."""
        given = [*map(self._numbering.of, operands)]
        numbers = self._numbering.evaluate(plain, [*given, g])
        sought = zip(traced.perturbed, plain.outputs)
        wanted = {index: terms for index, x in sought if (terms := self._terms(numbers[x], g))}
        every = [term for terms in wanted.values() for term in terms]
        # A forward value can look like a gradient: batch norm's `(x - mean) * scale` is its own derivative.
        if not all(term.atom.producer and term.atom.producer.origin.is_backward for term in every):
            return False
        near = self._nearest([term.atom for term in every], {*given, g}, set(numbers.values()))
        lost = [x for index, x in zip(traced.perturbed, plain.outputs) if index not in wanted]
        if g not in near or len(set(every)) < len(every) or self._has_part_of(plain, lost, numbers, g):
            return False
        if not (graph := traced.by_formula(tuple(wanted))):
            return False
        firsts = [terms[0] for terms in wanted.values()]
        if not core.are_same_types([x.aval for x in graph.outputs], [term.atom.aval for term in firsts]):
            return False
        arguments = [*(near.get(number, atom) for number, atom in zip(given, operands)), near[g]]
        caller = found.root.origin
        self.replaced.update(dict.fromkeys(every))
        self.replaced.update(zip(firsts, Builder().inline(graph, arguments, caller)))
        return True

    def _has_part_of(self, plain: Graph, lost: Sequence[Atom], numbers: dict[Atom, int], g: int) -> bool:
        """Whether the graph computes a part of the `lost` gradients, which keeps JAX's residuals alive."""
        found = remove_dead_code(Graph((), plain.nodes, [x for x in plain.outputs if x not in lost]))
        shared = {numbers[var] for node in found.nodes for var in node.outputs}
        others = {numbers[var] for node in plain.nodes for var in node.outputs} - shared
        return any(number in self._numbering.holders and self._depends(number, g) for number in others)

    def _cotangents(self, plain: Graph, given: Sequence[int]) -> list[int]:
        """Candidates for the result's cotangent. If `plain` has `g * y`, each `a` of an `a * y` is one."""
        numbering = self._numbering
        numbers = numbering.evaluate(plain, [*given, g := numbering.unknown()])
        of_operands: set[Atom] = set(plain.inputs[:-1])
        of_g = {g}

        def unified(ours: int, theirs: int) -> int | None:
            if ours == g:
                return theirs
            mine, other = numbering.definitions[ours], numbering.definitions[theirs]
            pairs = zip(mine.operands, other.operands) if mine.call == other.call else ()
            return next((unified(one, two) for one, two in pairs if one in of_g), None)

        found: dict[int | None, None] = {}
        for node in plain.nodes:
            known = [numbers[atom] for atom in node.inputs if atom in of_operands]
            unknown = [index for index, atom in enumerate(node.inputs) if numbers[atom] in of_g]
            if known:
                of_operands.update(node.outputs)
                call = numbering.definitions[numbers[node.outputs[0]]].call
                for use in numbering.uses.get((call, known[0]), ()) if unknown and call != SUM else ():
                    found[unified(numbers[node.inputs[unknown[0]]], use.operands[unknown[0]])] = None
            elif unknown:
                of_g.update(numbers[var] for var in node.outputs)
        return [number for number in found if number is not None]

    def _terms(self, number: int, g: int) -> list[_Term]:
        """The graph's terms that add up to `number`: one value, or `a` and `c` of a sum `a + b + c`."""
        numbering = self._numbering
        if not self._depends(number, g):
            return []  # a constant zero, which unrelated code may use too
        for whole in map(_Term, numbering.holders.get(number, ())):
            if whole not in self.replaced:
                return [whole]
        holders = (x for term in numbering.terms(number) for x in numbering.holders.get(term, ()))
        for start in (user for x in holders for user in self._users[x] if user and user.kind == SUM):
            wanted, picked = Counter(numbering.terms(number)), []
            for term in self._terms_around(start):
                parts = Counter(numbering.terms(numbering.of(term.atom)))
                if term not in self.replaced and parts <= wanted:
                    wanted -= parts
                    picked.append(term)
            if not wanted:
                return picked
        return []

    def _depends(self, number: int, on: int) -> bool:
        seen, pending = {number}, [number]
        while pending and on not in seen:
            more = {x for x in self._numbering.definitions[pending.pop()].operands if x >= on} - seen
            seen |= more
            pending += more
        return on in seen and number != on

    def _terms_around(self, node: Node) -> Iterator[_Term]:
        """The terms of the largest tree of sums around `node` whose partial sums nothing else uses."""
        is_part = lambda atom: [user and user.kind for user in self._users[atom]] == [SUM]
        while is_part(node.outputs[0]):
            (node,) = self._users[node.outputs[0]]  # type: ignore[assignment]
        sums = [node]
        for each in sums:
            for position, atom in enumerate(each.inputs):
                if not (atom.producer and atom.producer.kind == SUM and is_part(atom)):
                    yield _Term(atom, each, position)
                elif _Term(atom) not in self.replaced:
                    sums.append(atom.producer)

    def _nearest(self, results: Sequence[Atom], wanted: set[int], within: set[int]) -> dict[int, Atom]:
        """For each `wanted` number, the latest value with it that `results` depend on.

        Under a checkpoint that is the recomputed copy. Using the first copy would keep it alive.
        """
        found: dict[int, Atom] = {}
        place = lambda atom: self._order.get(atom.producer, -1)
        seen, pending = set(results), list(results)
        while pending:
            atom = pending.pop()
            if (number := self._numbering.of(atom)) in wanted:
                found[number] = max(found.get(number, atom), atom, key=place)
            elif (node := atom.producer) and (number in within or node.kind == SUM):
                is_barrier = node.kind == "optimization_barrier"
                more = {node.inputs[node.outputs.index(atom)]} if is_barrier else set(node.inputs)
                pending += more - seen
                seen |= more
        return found


def _applied(graph: Graph, replaced: dict[_Term, Atom | None]) -> Graph | None:
    """`graph` with the terms replaced, and without those that another's replacement includes."""
    edit: Edit = {}
    dropped: set[Atom] = set()
    for node in graph.nodes:
        if node.kind == SUM:
            terms = (
                replaced.get(_Term(x, node, i), x) for i, x in enumerate(node.inputs) if x not in dropped
            )
            if not (rest := tuple(filter(None, terms))):
                dropped.update(node.outputs)
            elif rest != node.inputs:
                edit[node.outputs[0]] = rest[0] if len(rest) == 1 else node.with_inputs(rest).outputs[0]
    edit.update((term.atom, new) for term, new in replaced.items() if term.sum is None and new)
    return (changed := rewired(graph, edit)) and trim_barriers(changed)


def _in_scans(graph: Graph) -> Graph:
    """Rederive inside bodies. A forward scan and its backward scan are treated as one body."""
    edit: Edit = {}
    pairs = list(scan_pairs(graph))
    users = graph.users() if pairs else {}
    for pair in pairs:
        if (joint := rederive(pair.joint)) is not pair.joint or pair.could_stack_less():
            used: set[Atom] = {var for var in pair.forward.outputs if set(users[var]) - {pair.backward}}
            edit |= pair.split(joint, used) or {}
    paired = {node for pair in pairs for node in (pair.forward, pair.backward)}
    for node in graph.nodes:
        if node not in paired and not node.effectful and (new := map_bodies(node, rederive)) is not node:
            edit.update(zip(node.outputs, new.outputs))
    return (edit and rewired(graph, edit)) or graph


def rederive(graph: Graph) -> Graph:
    """`graph` with default formulas for the composites that JAX has differentiated, where that gains."""
    result = _in_scans(graph)
    if not any(node.origin.is_backward for node in graph.nodes):
        return result
    opened = remove_dead_code(_with_unread_matmuls(open_checkpoints(result)))
    if not any(is_large(var) for node in opened.nodes for var in node.outputs):
        return result
    (finder := _Finder(opened)).search()
    if not (new := finder.replaced and _applied(opened, finder.replaced)):
        return result
    return remove_dead_code(Graph(new.inputs, new.nodes, new.outputs[: len(graph.outputs)], new.name))


def _with_unread_matmuls(graph: Graph) -> Graph:
    """With the forward matmuls that nothing needs as further outputs, so that their composites are found.

    The gradient of `attention(q, k, v).sum()` does not need the result of attention's second matmul.
    """
    live = set(remove_dead_code(graph).nodes)
    unread = (node for node in graph.nodes if node not in live and not node.origin.is_backward)
    more = [node.outputs[0] for node in unread if node.kind == "dot_general"]
    return Graph(graph.inputs, graph.nodes, [*graph.outputs, *more], graph.name) if more else graph
