"""Learning the roles of each weight's axes, by following it through a trace of the model to its matmuls."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from tracedispatch._jax import bodies
from tracedispatch._jax import params as read
from tracedispatch._jax.concretization import is_about_tracing
from tracedispatch.dispatch.with_values import call_with_values
from tracedispatch.graph.bodies import graph_of
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.rules import decomposed
from tracedispatch.weights.finding import Copy, Weight
from tracedispatch.weights.late import variables
from tracedispatch.weights.roles import Use, is_matrix, long_axes, regrouped, swapped, with_stacks

_KEEP_AXES = frozenset(
    "convert_element_type copy copy_p device_put sharding_constraint reshard mesh_cast pvary name "
    "stop_gradient reduce_precision rev pad concatenate split neg mul div select_n".split()
)


class _View(NamedTuple):
    """An array that is a weight in another layout, or a part of one."""

    weight: Weight
    origins: tuple[tuple[int, ...], ...]
    """For each of its axes, those of the weight that run along it."""
    stacked: frozenset[int] = frozenset()
    """The weight's axes of which one entry was picked on the way here."""

    def picking(self, picked: Iterable[int]) -> _View:
        gone = [*picked]
        stacked = self.stacked.union(*(self.origins[axis] for axis in gone))
        origins = tuple(() if axis in gone else each for axis, each in enumerate(self.origins))
        return _View(self.weight, origins, stacked)

    def with_axes(self, kept: Iterable[int | None]) -> _View:
        return self._replace(origins=tuple(() if axis is None else self.origins[axis] for axis in kept))


@dataclasses.dataclass
class _Seen:
    """All that the trace does with one weight."""

    roles: list[str | None] = dataclasses.field(default_factory=list)
    """For each matmul, convolution or lookup. None where one axis of the weight has two roles."""
    stacked: set[int] = dataclasses.field(default_factory=set)
    is_table: bool = False
    is_added: bool = False


def traced_uses(copy: Copy, example: Any) -> dict[Weight, Use]:
    """The use of each weight in a call of the model on `example`, or in `example(model)`. Nothing is run."""
    if not (isinstance(example, tuple) and callable(copy.original)) and not callable(example):
        raise TypeError(
            "example= takes a tuple of arguments for a callable model, such as example=(x,), or a function "
            f"of the weights, such as example=lambda params: model.apply(params, x). Got a "
            f"{type(example).__name__} for a {type(copy.original).__name__}."
        )
    weights = [weight for weight in copy.weights if weight.is_parameter and weight.ndim >= 2]
    seen = {weight: _Seen() for weight in weights}

    def run(*arrays: Any) -> None:
        spies = {weight: _spy(weight, array, seen[weight]) for weight, array in zip(weights, arrays)}
        model = copy.with_holders(spies)
        call_with_values(example if callable(example) else lambda model: model(*example), (), (model,), {})

    try:
        jaxpr = jax.make_jaxpr(run)(*(weight.abstract for weight in weights))
    except Exception as error:
        if is_about_tracing(error):
            error.add_note("example= is traced without values, as by jax.jit, so it cannot read an array's.")
        raise
    views = [_View(weight, tuple((axis,) for axis in range(weight.ndim))) for weight in weights]
    _Follower(seen).through(from_jaxpr(jaxpr), views)
    return {weight: _conclusion(weight, seen[weight]) for weight in weights}


def _spy(weight: Weight, array: Any, seen: _Seen) -> Any:
    if weight.variable is None:
        return array

    def report(shape: tuple[int, ...]) -> None:
        if len(ways := with_stacks("i" * len(shape), shape, weight.shape)) == 1:
            seen.stacked.update(axis for axis, role in enumerate(ways[0]) if role == "s")

    return variables.Spy.from_metadata(array, weight.variable.get_metadata() | {"report": report})


def _conclusion(weight: Weight, seen: _Seen) -> Use:
    if not seen.roles:
        is_vector = len({*long_axes(weight.shape)} - seen.stacked) < 2
        return Use(why_no_matrix="a vector" if is_vector else "in no matmul" if seen.is_added else None)
    if None in seen.roles:
        return Use(None, seen.is_table)
    stacked = seen.stacked.union(*({a for a, r in enumerate(each or "") if r == "s"} for each in seen.roles))
    ways = ["".join("s" if a in stacked else r for a, r in enumerate(each or "")) for each in seen.roles]
    long = lambda roles: [roles[axis] for axis in long_axes(weight.shape)]
    if any(long(ways[0]) not in (long(each), long(swapped(each))) for each in ways):
        return Use(None, seen.is_table)
    return Use(ways[0], seen.is_table, None if is_matrix(ways[0], weight.shape) else "a vector")


class _Follower:
    def __init__(self, seen: Mapping[Weight, _Seen]) -> None:
        self._seen = seen

    def through(self, graph: Graph, inputs: Sequence[Any]) -> list[list[_View]]:
        """The views that each output is, given those of the inputs. A concatenation is several."""
        views: dict[Atom, list[_View]] = {
            var: [given] if isinstance(given, _View) else given for var, given in zip(graph.inputs, inputs)
        }
        for node in graph.nodes:
            given = [views.get(atom, []) for atom in node.inputs]
            if any(given):
                views.update(zip(node.outputs, self._results(node, given)))
        return [views.get(atom, []) for atom in graph.outputs]

    def _results(self, node: Node, given: list[list[_View]]) -> list[list[_View]]:
        inside: Callable[..., list[list[_View]]] = lambda body, views: self.through(graph_of(body), views)
        if node.kind == "scan":
            loop = bodies.scan(given, node.params)
            sliced = [[self._picked(view, [0], drops=True) for view in views] for views in loop.xs]
            return inside(loop.body, [*loop.consts, *loop.carry, *sliced])[: len(loop.carry)]
        if node.kind == "while":
            parts = bodies.while_loop(given, node.params)
            return inside(parts.body, [*parts.body_consts, *parts.carry])
        if node.kind == "cond":
            outcomes = [inside(body, given[1:]) for body in bodies.branches(node.params)]
            return [[*{view: None for views in each for view in views}] for each in zip(*outcomes)]
        if node.kind == "shard_map":
            return inside(bodies.body_of(node.params), given)
        if node.kind == "optimization_barrier":
            return given
        if (body := bodies.only_body(node.op.primitive, node.params)) is not None:
            return inside(body, given)
        if (graph := decomposed(node)) is not None:
            return self.through(graph, given)
        after = (self._after(node, at, view) for at, views in enumerate(given) for view in views)
        return [[*{view: None for view in after if view is not None}]] * len(node.outputs)

    def _picked(self, view: _View, axes: Sequence[int], *, drops: bool = False) -> _View:
        view = view.picking(axes)
        self._seen[view.weight].stacked |= view.stacked
        return view.with_axes(a for a in range(len(view.origins)) if a not in axes) if drops else view

    def _after(self, node: Node, at: int, view: _View) -> _View | None:
        """What the operand at this position is in the node's result. None if it ends here."""
        kind, params = node.kind, node.params
        if kind in ("dot_general", "ragged_dot_general", "conv_general_dilated") and at < 2:
            self._note(view, _operand_roles(node, at))
            return None
        if kind in ("add", "sub"):
            self._seen[view.weight].is_added = True
        if not node.outputs or not hasattr(node.outputs[0].aval, "shape"):
            return None
        before, after = node.inputs[at].aval.shape, node.outputs[0].aval.shape
        if kind in ("slice", "dynamic_slice", "split") and at == 0:
            return self._picked(view, [axis for axis in long_axes(before) if after[axis] == 1])
        if kind in _KEEP_AXES:
            is_spread = kind in ("mul", "div") and before != after  # a scale that meets the activations
            return None if is_spread or len(before) != len(after) else view
        if kind == "transpose":
            return view.with_axes(read.permutation(params))
        if kind == "unstack":
            return self._picked(view, read.axes_worked_on(params), drops=True)
        if kind == "stack":
            (new,) = read.axes_worked_on(params)
            return view.with_axes([*range(new), None, *range(new, len(before))])
        if kind == "broadcast_in_dim" and at == 0:
            places = {place: axis for axis, place in enumerate(read.broadcast_axes(params))}
            return view.with_axes(map(places.get, range(len(after))))
        if kind == "squeeze" or (kind == "reshape" and not read.reshape_transposes(params)):
            origins: list[tuple[int, ...]] = [()] * len(after)
            for old, new_axes in regrouped(before, after):
                for axis in new_axes:
                    origins[axis] = tuple(each for a in old for each in view.origins[a])
            return view._replace(origins=tuple(origins))
        return self._gathered(node, view) if kind == "gather" and at == 0 else None

    def _gathered(self, node: Node, view: _View) -> _View | None:
        """Taking vectors is an embedding's lookup. Taking matrices picks experts or layers."""
        gather, before = read.gather(node.params), node.inputs[0].aval.shape
        numbers = gather.dimension_numbers
        picked = [axis for axis in long_axes(before) if gather.slice_sizes[axis] == 1]
        if len(long_axes(gather.slice_sizes)) < 2:
            self._seen[view.weight].is_table = True
            role = lambda axis: "s" if axis in numbers.operand_batching_dims else "oi"[axis in picked]
            self._note(view, "".join(map(role, range(len(before)))))
            return None
        gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        places = dict(zip(numbers.offset_dims, (axis for axis in range(len(before)) if axis not in gone)))
        return self._picked(view, picked).with_axes(map(places.get, range(node.outputs[0].aval.ndim)))

    def _note(self, view: _View, roles: str | None) -> None:
        if roles is None:
            return
        found: list[set[str]] = [{"s"} if axis in view.stacked else set() for axis in range(view.weight.ndim)]
        for origins, role in zip(view.origins, roles):
            for axis in origins:
                found[axis].add(role)
        is_clear = all(len(each) <= 1 for each in found)
        self._seen[view.weight].roles.append(
            "".join(min(x, default="i") for x in found) if is_clear else None
        )


def _operand_roles(node: Node, at: int) -> str | None:
    """The roles of the axes of a matmul's operand, or of a convolution's kernel."""
    every = range(node.inputs[at].aval.ndim)
    if node.kind == "conv_general_dilated":
        output = read.convolution(node.params).dimension_numbers.rhs_spec[0]
        return "".join("o" if axis == output else "i" for axis in every) if at == 1 else None
    is_ragged = node.kind == "ragged_dot_general"
    (summed, batch), groups, _ = (
        read.ragged_matmul(node.params) if is_ragged else (read.matmul(node.params), (), 0)
    )
    stacked = (*batch[at], *(groups if at == 1 else ()))
    return "".join("i" if axis in summed[at] else "s" if axis in stacked else "o" for axis in every)
