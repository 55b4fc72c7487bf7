"""Declaring a primitive linear, which keeps it whole in the derivatives that JAX takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jax._src.interpreters import ad

from tracedispatch._jax.core import Primitive, typeof


def declare_linear(primitive: Primitive, transpose: Callable[..., Any], **for_tangents: Any) -> None:
    """It is linear in its first operand, and no derivative flows to the others.

    `transpose(cotangent, type of the first operand, *the others, **params)` gives the first's cotangent.
    `for_tangents` replaces params in the call on a tangent, for a primitive that also rounds its operand.
    """

    def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
        out = primitive.bind(*primals, **params)
        if type(tangents[0]) is ad.Zero:
            return out, ad.Zero(typeof(out).to_tangent_aval())
        return out, primitive.bind(tangents[0], *primals[1:], **params | for_tangents)

    def transposed(cotangent: Any, first: Any, *others: Any, **params: Any) -> list[Any]:
        found = None if type(cotangent) is ad.Zero else transpose(cotangent, first.aval, *others, **params)
        return [found, *[None] * len(others)]

    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transposed
