"""Finding which results of a step are the next call's arguments, as its new weights are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable

from tracedispatch.dispatch.kinds import ELEMENTWISE
from tracedispatch.graph.nodes import Atom
from tracedispatch.sharding.program import Block, shape_of


def carried_state(
    main: Block, fed_to_matmuls: Collection[Atom], axes_of: Callable[[Atom], Hashable]
) -> dict[Atom, Atom]:
    """For each result that can replace an argument, that argument. The two are given the same sharding.

    A result replaces an argument that it is computed from elementwise. Adam's new weight is computed from
    three, but by then its new moments have taken the other two. Each remaining result takes the first free
    argument of its type that has the same `axes_of`. Last, results and arguments of which equally many are
    left of one type, as a recurrent network's states are, are paired in their order.
    """
    sources: dict[Atom, dict[Atom, None]] = {x: {x: None} for x in main.inputs}
    made: dict[Atom, int] = {}
    for position, op in enumerate(main.ops):
        if op.kind in ELEMENTWISE or op.kind == "same":
            out = op.outputs[0]
            alike = (x for x in op.inputs if shape_of(x) == shape_of(out))
            sources[out] = {source: None for x in alike for source in sources.get(x, ())}
            made[out] = made.get(op.inputs[0], 0) if op.kind == "same" else position
    type_of = lambda x: (shape_of(x), getattr(x.aval, "dtype", None))
    found: dict[Atom, Atom] = {}
    free: dict[Atom, None] = dict.fromkeys(main.inputs)
    for result in sorted(main.outputs, key=lambda x: made.get(x, 0)):
        if own := [x for x in sources.get(result, ()) if x in free and type_of(x) == type_of(result)]:
            found[result] = min(own, key=lambda x: x in fed_to_matmuls)
            del free[found[result]]
    for key, may_leave_some in ((lambda x: (type_of(x), axes_of(x)), True), (type_of, False)):
        alike_ones: dict[Hashable, tuple[list[Atom], list[Atom]]] = defaultdict(lambda: ([], []))
        for side, atoms in enumerate(([x for x in main.outputs if x not in found], free)):
            for x in atoms:
                alike_ones[key(x)][side].append(x)
        for results, arguments in alike_ones.values():
            for result, argument in zip(results, arguments):
                if may_leave_some or len(results) == len(arguments):
                    found[result] = argument
                    del free[argument]
    return found
