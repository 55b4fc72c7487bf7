"""Patterns that work along axes of their first array, and are found in any layout and under `vmap`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from tracedispatch._jax.core import Aval
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.graph.nodes import Atom, Node, Var
from tracedispatch.rewrite.constants import Evaluator
from tracedispatch.rewrite.forms import Form, Reader
from tracedispatch.rewrite.matching import Example
from tracedispatch.rewrite.patterns import Match, Pattern, type_of
from tracedispatch.rewrite.views import arranged, is_cast, is_real_float, own_axes, sources, view_axes

_MAX_PROPOSALS = 4


class Role(NamedTuple):
    """What a pattern's later array is, beside its first."""

    dtype: Any
    along: Literal["features", "others", "all"]

    def of(self, axes: Sequence[Any], features: int) -> tuple[Any, ...]:
        """Its part of the first array's shape or axes."""
        wanted = lambda axis: self.along == "all" or (axis == features) == (self.along == "features")
        return tuple(each for axis, each in enumerate(axes) if wanted(axis))

    def admits(self, aval: Aval) -> bool:
        return is_real_float(aval) if self.dtype is jnp.floating else jnp.issubdtype(aval.dtype, self.dtype)


VECTOR, LABELS = Role(jnp.floating, "features"), Role(jnp.integer, "others")
ARRAY, MASK = Role(jnp.floating, "all"), Role(jnp.bool_, "all")
ODD = 0.3141
"""An example's value for a param, which no function has as a constant of its own."""
_EXAMPLE_TYPES = {jnp.floating: "float32", jnp.integer: "int32", jnp.bool_: "bool"}


class AxisPattern(Pattern):
    def __init__(
        self,
        op: Operator,
        written: Callable[..., Any],
        telltales: Collection[str],
        roles: tuple[Role, ...] = (),
        numbers: Mapping[str, float] | None = None,
        axis: Literal["one", "some", "features", None] = None,
        call: Callable[..., Any] | None = None,
        accepts: Callable[..., bool] = lambda **numbers: True,
    ) -> None:
        """`written` and `call` take the arrays, and then the params by name.

        Args:
            numbers: The params that are read off the graph, each with a value that nothing else in it has.
            axis: What its param `axis` is: the axis or axes that it reduces, or that its vectors lie along.
        """
        super().__init__(op, written, telltales, call=call)
        self._roles, self._numbers, self._axis, self._accepts = (
            (ARRAY, *roles),
            dict(numbers or {}),
            axis,
            accepts,
        )

    @functools.cached_property
    def _example(self) -> Example:
        types = [(role.of((2, 3), 1), np.dtype(_EXAMPLE_TYPES[role.dtype]), False) for role in self._roles]
        return Example(self.trace(types, self._numbers | ({"axis": 1} if self._axis else {})))

    def matches(self, example: Example, result: Var, constants: Evaluator) -> Iterator[Match]:
        root = result.producer
        if root is None or ((root.kind == "reshape" or view_axes(root) is not None) and not is_cast(root)):
            return  # a match is rearranged as need be, so it ends before any view
        for proposal in itertools.islice(example.proposals(result, constants), _MAX_PROPOSALS):
            numbers = {name: proposal[float(np.float32(value))] for name, value in self._numbers.items()}
            choices = [
                [atom for atom in sources(proposal[var]) if role.admits(atom.aval)]
                for var, role in zip(example.graph.inputs, self._roles)
            ]
            for inputs in itertools.product(*choices) if self._accepts(**numbers) else ():
                shape = inputs[0].aval.shape
                # Vectors along the batch axis would make a layer norm over all other axes a batch norm.
                for features in range(1, len(shape)) if self._axis == "features" else [len(shape) - 1]:
                    fits = all(a.aval.shape == r.of(shape, features) for a, r in zip(inputs, self._roles))
                    if fits and (found := self._along(root, inputs, features, numbers, constants)):
                        yield found
                        return

    def _along(
        self, root: Node, inputs: tuple[Atom, ...], features: int, numbers: Params, constants: Evaluator
    ) -> Match | None:
        first = own_axes(inputs[0])
        forms = [Form(index, role.of(first, features)) for index, role in enumerate(self._roles)]
        actual = Reader(dict(zip(inputs, forms)), constants)
        if (form := actual.form(root.outputs[0])) is None:
            return None
        if not first and (self._axis in ("one", "features") or actual.reduces):
            return None
        found = dict(numbers)
        if self._axis == "features":
            found["axis"] = features
        elif self._axis:
            # An axis of size 1 has no label, and any such axis will do.
            labels = sorted(label for label in actual.reduced if label is not None)
            reduced = labels or [axis for axis, label in enumerate(first) if label is None][-1:]
            if not reduced or (self._axis == "one" and len(reduced) > 1):
                return None
            found["axis"] = reduced[0] if len(reduced) == 1 else tuple(reduced)
        traced = self.trace([*map(type_of, inputs)], found)
        expected = Reader(dict(zip(traced.inputs, forms)), constants).form(traced.outputs[0])
        if (
            not expected
            or expected.expression != form.expression
            or {*expected.axes, None} != {*form.axes, None}
        ):
            return None

        def build(*arrays: Any) -> Any:
            out = self.call(*arrays, **found)
            return out if expected.axes == form.axes else arranged(out, expected.axes, form.axes)

        return Match(
            root, frozenset(actual.nodes) - {root}, inputs, build, 0, found, form.axes, (*actual.views,)
        )
