"""The error for an operator that neither the table nor JAX can differentiate."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from tracedispatch._jax import core, jaxprs
from tracedispatch._util.lru import LRU
from tracedispatch.autodiff.autograd import custom_vjp
from tracedispatch.graph.nodes import Node
from tracedispatch.graph.rewriter import stage_vjp

_REFUSAL = re.compile("differentia|JVP|[Tt]ranspos|[Ll]ineariz")
"""What JAX's own refusals say. A rule's other errors are left to arise in the real backward pass, where no
cotangent may reach it: Equinox has primitives that only check that none does."""


class NoGradientError(NotImplementedError):
    """A gradient has to pass through an operator that has no formula, rule or decomposition."""

    @staticmethod
    def _of(node: Node, reason: str) -> NoGradientError:
        name = node.op.name
        return NoGradientError(
            f"{name} ({node.origin.line or 'unknown line'}) cannot be differentiated: {reason}\n"
            "Give it a formula, and pass table=table:\n"
            "  table = td.GradientTable(parent=td.gradients.DEFAULT)\n"
            f'  @table.formula("{name}")\n'
            "  def formula(*args, **params):\n"
            f'      return td.ops["{name}"](*args, **params), lambda g: (...)  # a gradient for each array\n'
            "If no gradient should pass through it, use jax.lax.stop_gradient."
        )


def missing_rule(node: Node, perturbed: Sequence[bool]) -> str | None:
    """Why JAX's reverse mode refuses a call without bodies, if it does."""
    if any(jaxprs.nested(node.params)) or not all(core.is_array_type(atom.aval) for atom in node.inputs):
        return None
    # Only a success is kept, since a rule may be registered with JAX at any time.
    key = node.key and (node.key, tuple(perturbed))
    if _differentiable.get(key):
        return None
    if (reason := _try(node, perturbed)) is None and key:
        _differentiable.put(key, True)
    return reason


def _try(node: Node, perturbed: Sequence[bool]) -> str | None:
    try:
        stage_vjp(node, perturbed)
    except Exception as error:
        if isinstance(error, NotImplementedError) or (
            isinstance(error, ValueError) and _REFUSAL.search(str(error))
        ):
            return str(error).splitlines()[0] if str(error) else "JAX has no rule for it."
    return None


_differentiable: LRU[bool] = LRU(1024, shared=True)


def refusing(run: Callable[..., Sequence[Any]], culprit: Node, reason: str) -> Callable[..., list[Any]]:
    """`run`, made to raise only if a cotangent reaches it, so that it may still feed an auxiliary output."""

    def backward(count: int, saved: Any, cotangents: Sequence[Any]) -> list[Any]:
        if any(each is not None for each in cotangents):
            raise NoGradientError._of(culprit, reason)
        return [None] * count

    return custom_vjp(run, lambda arrays, _: (run(*arrays), functools.partial(backward, len(arrays)), ()))
