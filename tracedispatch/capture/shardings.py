"""`in_shardings` and `out_shardings`, from prefixes of a call's values to its flat lists of arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from tracedispatch._jax import core, nnx
from tracedispatch.capture.state.call import Call, StaticArg
from tracedispatch.capture.state.changes import Changes
from tracedispatch.capture.state.templates import leaves_in


def of_inputs(prefix: Any, call: Call) -> list[Any]:
    """One for each of the call's leaves."""
    if call.has_keywords:
        raise ValueError(f"{call.name} has in_shardings, so its arguments must be passed by position.")
    dynamic = tuple(arg for arg in call.args if type(arg) is not StaticArg)
    given = iter(_broadcast(tuple(prefix) if isinstance(prefix, list) else prefix, dynamic, "in_shardings"))
    leaves = jax.tree.leaves(call.args, nnx.is_object)
    by_leaf = [None if type(leaf) is StaticArg else next(given) for leaf in leaves]
    by_holder: dict[int, Any] = {}
    for leaf, own in zip(leaves, by_leaf):
        for holder, sharding in (
            _within(leaf, own, "in_shardings", set(by_holder)) if nnx.is_object(leaf) else ()
        ):
            known = by_holder.setdefault(id(holder), sharding)
            if known != sharding and nnx.is_variable(holder):
                raise ValueError(
                    f"Inconsistent aliasing: in_shardings gives a variable that {call.name} is passed twice "
                    f"both {known} and {sharding}."
                )
    for variable in filter(nnx.is_variable, call.objects()):
        for array in jax.tree.leaves(nnx.read_value(variable)):
            by_holder.setdefault(id(array), by_holder.get(id(variable)))
    found = [None if place.leaf is None else by_leaf[place.leaf] for place in call.places()]
    for at, source in enumerate(call.sources, call.plain):
        if _is_tree(found[at]) or found[at] is None:
            found[at] = by_holder.get(id(source if nnx.is_variable(source) else nnx.read_value(source)))
    return found


def of_outputs(
    prefix: Any, inputs: Sequence[Any] | None, call: Call, changes: Changes, count: int
) -> list[Any]:
    """One for each of `count` outputs. What replaces a part of the state has that part's sharding."""
    shardings = [None] * count
    for holder, key, outputs in changes.outputs_by_key() if inputs else ():
        before = sorted(leaves_in(dict(call.layouts[holder][1]).get(key), call.layouts))
        for number, output in zip(before, sorted(outputs)) if len(before) == len(outputs) else ():
            shardings[output] = inputs[call.plain + number]  # type: ignore[index]
    if prefix is None:
        return shardings
    numbered = changes.result_alone([np.array(number) for number in range(count)], call.objects())
    made = changes.result_tree.flatten_up_to(numbered)
    seen: set[int] = set()
    parts = _broadcast(prefix, numbered, "out_shardings")
    for template, leaf, own in zip(changes.result_leaves, made, parts):
        outputs = changes.outputs_in(template)
        pairs = _within(leaf, own, "out_shardings", seen) if outputs and _is_tree(own) else ()
        arrays = ((x, each) for holder, each in pairs for x in jax.tree.leaves(holder))
        chosen = {int(x): each for x, each in arrays if core.is_numpy(x) and not x.ndim}
        for number in outputs:
            shardings[number] = chosen.get(number, shardings[number]) if _is_tree(own) else own
    return shardings


def place_state(call: Call, shardings: Sequence[Any]) -> bool:
    """Put the variables that have no device yet on their shardings, where `nnx.jit` leaves them."""
    pairs = zip(call.sources, shardings[call.plain :])
    is_free = lambda x: core.is_numpy(x) or (type(x) is core.ConcreteArray and not x.committed)
    due = [
        (each, to)
        for each, to in pairs
        if to is not None and nnx.is_variable(each) and is_free(nnx.read_value(each))
    ]
    for variable, to in due:
        nnx.write_value(variable, jax.device_put(nnx.read_value(variable), to))
    return bool(due)


def _is_tree(prefix: Any) -> bool:
    """Whether it may give an object's arrays different shardings."""
    return nnx.is_state_sharding(prefix) or (prefix is not None and not jax.tree_util.all_leaves([prefix]))


def _within(obj: Any, prefix: Any, option: str, seen: set[int]) -> Iterator[tuple[Any, Any]]:
    """The variables and loose arrays of an NNX object, each with its part of `prefix`.

    `nnx.prefix` leaves out those that were `seen` in an earlier object.
    """
    by_path = {} if nnx.is_state_sharding(prefix) else nnx.leaves_by_path(prefix)
    for path, holder in nnx.holders_of_arrays(obj):
        names = tuple(map(str, path))
        starts = (names[:n] for n in range(len(names) + 1) if names[:n] in by_path)
        if nnx.is_state_sharding(prefix):
            yield holder, prefix.map_prefix(path, holder)
        elif (start := next(starts, None)) is not None:
            yield holder, by_path[start]
        elif id(holder) not in seen:
            raise ValueError(f"{option} has nothing for {'/'.join(names)} of a {type(obj).__name__}.")
        seen.add(id(holder))


def _broadcast(prefix: Any, tree: Any, option: str) -> list[Any]:
    """What `prefix` gives each leaf of `tree`, an NNX object being one leaf."""
    objects = {path for path, x in jax.tree.leaves_with_path(tree, nnx.is_object) if nnx.is_object(x)}
    is_leaf = lambda path, x: x is None or path in objects
    parts, structure = jax.tree.flatten_with_path(prefix, is_leaf, is_leaf_takes_path=True)
    try:
        subtrees = structure.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(f"{option} must be a tree prefix of the values that it is for: {error}") from None
    return [part for (_, part), each in zip(parts, subtrees) for _ in jax.tree.leaves(each, nnx.is_object)]
