"""Patterns whose arguments lie along axes of the first one, as a norm's scale lies along its features.

The matcher finds these in any layout and under `vmap`, and reads their `axis` and numbers off the graph.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from tracedispatch._jax.core import Aval
from tracedispatch.dispatch.operator import Operator
from tracedispatch.graph.nodes import Var
from tracedispatch.rewrite.constants import Evaluator
from tracedispatch.rewrite.forms import Form, Reader
from tracedispatch.rewrite.matching import Proposal
from tracedispatch.rewrite.patterns import Binding, Keywords, Pattern
from tracedispatch.rewrite.views import is_cast, is_real_float, own_axes, source_of, sources

_MAX_PROPOSALS = 4


class Role(NamedTuple):
    """An argument's kind of dtype, and which axes of the first argument it has."""

    dtype: Any
    along: Literal["features", "others", "all"]

    def of(self, axes: Sequence[Any], features: int) -> tuple[Any, ...]:
        """Its part of the first argument's shape or axes, where `features` is the index of that axis."""
        wanted = lambda axis: self.along == "all" or (axis == features) == (self.along == "features")
        return tuple(each for axis, each in enumerate(axes) if wanted(axis))

    def admits(self, aval: Aval) -> bool:
        return is_real_float(aval) if self.dtype is jnp.floating else jnp.issubdtype(aval.dtype, self.dtype)


VECTOR, LABELS = Role(jnp.floating, "features"), Role(jnp.integer, "others")
ARRAY, MASK = Role(jnp.floating, "all"), Role(jnp.bool_, "all")
ODD = 0.3141
"""An example value for a number, which no function has as a constant of its own."""
_EXAMPLE_TYPES = {jnp.floating: "float32", jnp.integer: "int32", jnp.bool_: "bool"}


class AxisPattern(Pattern):
    in_any_layout = True

    def __init__(
        self,
        op: Operator,
        written: Callable[..., Any],
        triggers: Collection[str],
        roles: tuple[Role, ...] = (),
        numbers: Mapping[str, float] | None = None,
        axis: Literal["one", "some", "features", None] = None,
        call: Callable[..., Any] | None = None,
        accepts: Callable[..., bool] = lambda **numbers: True,
    ) -> None:
        """`written` and `call` take the arrays, and then `axis` and the numbers by name.

        Args:
            roles: Those of the arrays after the first.
            numbers: Their example values. With `{"epsilon": ODD}`, the number that the graph has where the
                example has `ODD` becomes `epsilon`.
            axis: What `axis` means: "one" or "some" axes that are reduced, or that of the "features".
            accepts: Given the numbers, says whether a match is wanted.
        """
        super().__init__(op, written, triggers, call=call)
        self._roles, self._numbers = (ARRAY, *roles), dict(numbers or {})
        self._axis, self._accepts = axis, accepts
        self._example_types = [
            (r.of((2, 3), 1), np.dtype(_EXAMPLE_TYPES[r.dtype]), False) for r in self._roles
        ]
        self._example_keywords = self._numbers | ({"axis": 1} if axis else {})

    def _bind(
        self, arguments: Sequence[Var], proposals: Iterator[Proposal], result: Var, constants: Evaluator
    ) -> Iterator[Binding]:
        if source_of(result) is not result and not is_cast(result.producer):
            return  # the replacement is transposed as need be, so a match ends before any view
        for found, _ in itertools.islice(proposals, _MAX_PROPOSALS):
            numbers = {name: found[float(np.float32(value))] for name, value in self._numbers.items()}
            choices = [
                [atom for atom in sources(found[var]) if role.admits(atom.aval)]
                for var, role in zip(arguments, self._roles)
            ]
            for inputs in itertools.product(*choices) if self._accepts(**numbers) else ():
                shape, axes = inputs[0].aval.shape, own_axes(inputs[0])
                # With features along axis 0, a layer norm over all other axes would pass for a batch norm.
                for features in range(1, len(shape)) if self._axis == "features" else [len(shape) - 1]:
                    if all(x.aval.shape == role.of(shape, features) for x, role in zip(inputs, self._roles)):
                        forms = [Form(at, role.of(axes, features)) for at, role in enumerate(self._roles)]
                        axis = {"axis": features} if self._axis == "features" else {}
                        yield Binding(inputs, forms, numbers | axis)

    def _keywords(self, binding: Binding, actual: Reader, result: Var) -> Keywords | None:
        axes = binding.forms[0].axes
        if actual.form(result) is None or (not axes and (self._axis == "one" or actual.reduces)):
            return None
        if self._axis in (None, "features"):
            return binding.keywords
        # An axis of size 1 has no label, and any such axis will do.
        labels = sorted(label for label in actual.reduced if label is not None)
        reduced = labels or [axis for axis, label in enumerate(axes) if label is None][-1:]
        if not reduced or (self._axis == "one" and len(reduced) > 1):
            return None
        return {**binding.keywords, "axis": reduced[0] if len(reduced) == 1 else tuple(reduced)}
