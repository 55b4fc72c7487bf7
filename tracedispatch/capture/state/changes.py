"""Lending NNX objects to a recording, and replaying on each call what the function did to them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import jax

from tracedispatch._jax import core, nnx
from tracedispatch.capture.state import holders
from tracedispatch.capture.state.holders import Contents
from tracedispatch.capture.state.loans import loans, lock, wait_for
from tracedispatch.capture.state.templates import (
    Describer,
    Held,
    Layout,
    Leaf,
    Template,
    Tree,
    fill,
    has_leaves,
    leaves_in,
)
from tracedispatch.capture.state.values import Static, is_array


def _equivalent(first: Any, second: Any) -> bool:
    """Whether two values differ at most in containers, which NNX's transformations rebuild as they go."""
    if first is second:
        return True
    if type(first) is not type(second) or nnx.is_object(first) or is_array(first):
        return False
    if type(first) is dict:
        return first.keys() == second.keys() and all(_equivalent(first[key], second[key]) for key in first)
    if isinstance(first, (tuple, list)):
        return len(first) == len(second) and all(map(_equivalent, first, second))
    return holders.kind(type(first)) is None and Static(first, or_identity=True) == Static(
        second, or_identity=True
    )


@contextmanager
def lent(
    objects: Sequence[Any], layouts: Sequence[Layout], leaves: Sequence[Any]
) -> Iterator[list[Contents]]:
    """Put `leaves` into the objects and let the current trace change them. Yields what each then holds.

    The objects themselves are used, not copies: a closure, a global or a bound method may reach the same
    object as an argument does, and would otherwise put its old weights into the graph as constants.
    """
    restorers = [holders.restorer(obj) for obj in objects]
    try:
        # Innermost first, since rebuilding a pytree node may copy the containers in it.
        for obj, (_, items) in zip(objects[::-1], layouts[::-1]):
            if new := {key: fill(item, objects, leaves) for key, item in items if has_leaves(item)}:
                holders.assign(obj, holders.contents(obj) | new)
            if nnx.is_object(obj):
                nnx.adopt(obj)
        yield [holders.contents(obj) for obj in objects]
    finally:
        for restore in restorers:
            restore()


Updates = Literal["all", "variables", "none"]
"""Which of a function's changes to its NNX objects are kept."""


class _Edit(NamedTuple):
    holder: int
    changed: tuple[tuple[Any, Template], ...]
    removed: tuple[Any, ...]


def _picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return itemgetter(*indices) if len(indices) > 1 else lambda items: [items[index] for index in indices]


class Changes:
    """A function's result and its changes to NNX objects, in terms of a list of output arrays."""

    def __init__(
        self, result: Any, leaves: list[Template], edits: list[_Edit], existing: int, made: list[Layout]
    ) -> None:
        self._existing = existing
        self.result_tree = result
        self.result_leaves = leaves
        """The result as a pytree, in which an NNX object is one leaf."""
        is_write = lambda e: not e.removed and [(k, type(t)) for k, t in e.changed] == [(nnx.VALUE, Leaf)]
        self.writes = [(e.holder, e.changed[0][1].number) for e in edits if is_write(e)]  # type: ignore
        """The variables that only get a new array: each one's number, and that of the output."""
        self._pick_variables = _picker([holder for holder, _ in self.writes])
        self._pick_values = _picker([output for _, output in self.writes])
        self._edits = [edit for edit in edits if not is_write(edit)]
        self._edited = [edit.holder for edit in edits]
        self._made = made
        self.finish: Callable[[Any], None] | None = None
        """Is given each result, to put right what a pytree does not keep."""
        self._only_arrays = leaves == [Leaf(number) for number in range(len(leaves))]
        self.returns_one_array = self._only_arrays and len(leaves) == result.num_nodes == 1 and not edits
        self.touches_objects = bool(edits) or any(isinstance(leaf, Held) for leaf in leaves)

    @staticmethod
    def describe(
        result: Any,
        objects: Sequence[Any],
        installed: Sequence[Contents],
        layouts: Sequence[Layout] = (),
        forced: Collection[int] = (),
        updates: Updates = "all",
        is_new: Callable[[Any], bool] | None = None,
    ) -> tuple[list[Any], Changes]:
        """Compare `objects` with what was `installed` in them. `forced` leaves count as changed.

        `is_new` tells the plain objects that the function made. Without it, those that hold arrays are.
        """
        objects = [] if updates == "none" else objects  # so that those in the result are copied
        describer = Describer(objects, results=True, is_new=is_new)
        flat, tree = jax.tree_util.tree_flatten(result, nnx.is_object)
        leaves = [describer.describe(leaf, "", numbers=True) for leaf in flat]
        edits = []
        for number, (obj, before, (_, items)) in enumerate(zip(objects, installed, layouts)):
            if updates == "variables" and not nnx.is_variable(obj):
                continue
            now = holders.contents(obj)
            spent = {key for key, item in items if _uses(item, forced)} if forced else ()
            changed = tuple(
                (key, describer.item(obj, key, value, ""))
                for key, value in now.items()
                if key not in before or not _equivalent(value, before[key]) or key in spent
            )
            removed = tuple(key for key in before if key not in now)
            if changed or removed:
                edits.append(_Edit(number, changed, removed))
        describer.finish()
        made = [describer.layouts[number] for number in range(len(objects), len(describer.objects))]
        outputs = [nnx.read_value(source) for source in describer.sources]
        return outputs, Changes(tree, leaves, edits, len(objects), made)

    @property
    def edited(self) -> list[tuple[int, list[Any]]]:
        """Each holder that is changed, with the keys that are set or removed."""
        edits = [(e.holder, [*(key for key, _ in e.changed), *e.removed]) for e in self._edits]
        return sorted([*edits, *((holder, [nnx.VALUE]) for holder, _ in self.writes)], key=lambda e: e[0])

    @property
    def numbers_set(self) -> list[tuple[int, Any]]:
        """Each holder and key where a Python number is changed, as by a module that counts its calls."""
        is_plain = lambda item: isinstance(item, Static) and type(item.value) in (int, float)
        return [(edit.holder, key) for edit in self._edits for key, item in edit.changed if is_plain(item)]

    def outputs_by_key(self) -> Iterator[tuple[int, Any, set[int]]]:
        """The outputs that each changed item of each holder gets."""
        yield from ((holder, nnx.VALUE, {output}) for holder, output in self.writes)
        yield from ((e.holder, key, self.outputs_in(item)) for e in self._edits for key, item in e.changed)

    def result_alone(self, outputs: Sequence[Any], objects: list[Any]) -> Any:
        """As `apply`, but the objects are left as they are."""
        alone = Changes(self.result_tree, self.result_leaves, [], self._existing, self._made)
        return alone.apply(objects, outputs)

    def static_values(self) -> Iterator[Any]:
        """Whatever is not an array, in the result and in the changes."""
        items = [*(edit.changed for edit in self._edits), *(items for _, items in self._made)]
        pending = [*self.result_leaves, *(item for each in items for _, item in each)]
        for item in pending:
            if isinstance(item, Tree):
                pending += item.children
            elif isinstance(item, Static):
                yield item.value

    def outputs_in(self, template: Template) -> set[int]:
        """The outputs that go into a part of the result, through the objects that the function made."""
        return leaves_in(template, [(object, ())] * self._existing + self._made)

    @property
    def returns_only_arrays(self) -> bool:
        """Whether the outputs are the leaves of the result, and nothing is changed."""
        return self._only_arrays and not self._edited

    def deliver(self, objects: list[Any], outputs: Sequence[Any]) -> Any:
        """As `apply`, for the caller's own objects, which another thread may be recording with."""
        with lock:
            if loans:
                wait_for(lambda: set(map(id, objects)))
            try:
                return self.apply(objects, outputs)
            except KeyboardInterrupt:
                self.apply(objects, outputs)  # so that no model is left half updated
                raise

    def apply(self, objects: list[Any], outputs: Sequence[Any]) -> Any:
        if self._edited and core.current_trace() is not core.eval_trace:
            for number in self._edited:
                if nnx.is_object(objects[number]):
                    nnx.check_can_change(objects[number])
        if self._made:
            new = [holders.blank(cls) for cls, _ in self._made]
            objects = objects[: self._existing] + new
            for obj, (_, items) in zip(new[::-1], self._made[::-1]):
                holders.assign(obj, {key: fill(item, objects, outputs) for key, item in items})
        if self.writes:
            nnx.write_values(self._pick_variables(objects), self._pick_values(outputs))
        for number, changed, removed in self._edits:
            kept = {
                key: value for key, value in holders.contents(objects[number]).items() if key not in removed
            }
            holders.assign(
                objects[number], kept | {key: fill(item, objects, outputs) for key, item in changed}
            )
        if self._only_arrays:
            result = self.result_tree.unflatten(outputs[: len(self.result_leaves)])
        else:
            result = self.result_tree.unflatten([fill(leaf, objects, outputs) for leaf in self.result_leaves])
        if self.finish is not None:
            self.finish(result)
        return result


def _uses(template: Template, leaves: Collection[int]) -> bool:
    if isinstance(template, Tree):
        return any(_uses(child, leaves) for child in template.children)
    return isinstance(template, Leaf) and template.number in leaves
