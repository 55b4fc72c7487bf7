"""The gated feed-forward of Llama, Gemma and T5: SwiGLU, GEGLU and ReGLU.

It has no formula. One that saved only its inputs would do two of its matmuls again, so `td.grad`
differentiates its parts, and recomputes just the activation.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch.compile.kernel_selection import may_be_hidden
from tracedispatch.compile.passes import Context, optimises_for, register_pass
from tracedispatch.dispatch.costs import Avals
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Node
from tracedispatch.graph.rewriter import stage_replacement
from tracedispatch.native import calls
from tracedispatch.nn.activations import operators as activations
from tracedispatch.nn.activations.patterns import gelu_by_erf, gelu_by_tanh
from tracedispatch.nn.composites import (
    composite,
    normal,
    refusal,
    samples,
)
from tracedispatch.nn.products.epilogues import join_products_with_their_steps
from tracedispatch.nn.products.native import is_quicker
from tracedispatch.rewrite.inlining import inline_calls
from tracedispatch.rewrite.patterns import Pattern
from tracedispatch.rewrite.recognition import replace
from tracedispatch.rewrite.search import patterns

_ACTIVATIONS = {name: activations.BY_NAME[name] for name in ("silu", "relu", "gelu", "gelu_tanh")}


def _gated(
    activation: Callable[[Array], Array], x: Array, gate: Array, up: Array, down: Array, precision: Any = None
) -> Array:
    matmul = partial(jnp.matmul, precision=precision)
    return matmul(activation(matmul(x, gate)) * matmul(x, up), down)


def _fits(x: Any, gate: Any, up: Any, down: Any) -> bool:
    is_real = all(jnp.issubdtype(each.dtype, jnp.floating) for each in (x, gate, up, down))
    is_chained = down.ndim == 2 and gate.shape == up.shape == (*x.shape[-1:], down.shape[0])
    return is_real and x.ndim > 0 and is_chained


def _flops(ins: Avals, outs: Avals, params: Params) -> float:
    """The matmuls alone."""
    x, gate, up, down = ins
    return 2 * math.prod(x.shape[:-1]) * (gate.size + up.size + down.size)  # type: ignore[no-any-return]


@composite(
    "gated_feed_forward(Tensor x, Tensor gate, Tensor up, Tensor down, *, str activation='silu', "
    "Any precision=None)",
    autocast="parts",
    matmul=True,
    flops=_flops,
)
def gated_feed_forward(
    x: Array, gate: Array, up: Array, down: Array, *, activation: str, precision: Any
) -> Array:
    """(activation(x · gate) * (x · up)) · down"""
    if not _fits(x, gate, up, down):
        raise refusal(
            "gated_feed_forward", "real arrays [..., D], [D, H], [D, H] and [H, E]", x, gate, up, down
        )
    if activation not in _ACTIVATIONS:
        raise ValueError(
            f"nn::gated_feed_forward has the activations {', '.join(_ACTIVATIONS)}, not {activation!r}."
        )
    return _parts(x, gate, up, down, activation=activation, precision=precision)


def _parts(x: Array, gate: Array, up: Array, down: Array, *, activation: str, precision: Any) -> Array:
    with jax.numpy_dtype_promotion("standard"):
        return _gated(_ACTIVATIONS[activation], x, gate, up, down, precision)


def _call(activation: str, *arrays: Array) -> Any:
    # The pattern was traced at this precision, which need not be in force when the call is lowered.
    return gated_feed_forward(
        *arrays, activation=activation, precision=jax.config.jax_default_matmul_precision
    )


@patterns()
def _as_written() -> Iterator[Pattern]:
    for activation, written, telltale in (
        ("silu", jax.nn.silu, "logistic"),
        ("relu", jax.nn.relu, "custom_jvp_call"),
        ("gelu", partial(jax.nn.gelu, approximate=False), "erfc"),
        ("gelu", gelu_by_erf, "erf"),
        ("gelu_tanh", partial(jax.nn.gelu, approximate=True), "tanh"),
        ("gelu_tanh", gelu_by_tanh, "tanh"),
    ):
        shapes = [(2, 3), (3, 4), (3, 4), (4, 3)]
        yield Pattern(
            gated_feed_forward,
            partial(_gated, written),
            {telltale},
            shapes,
            call=partial(_call, activation),
            when=_fits,
        )


@samples(gated_feed_forward)
def _samples(op: Operator) -> Iterator[Any]:
    arrays = normal(2, 5, 8), normal(8, 12), normal(12, 8).T, normal(12, 6)
    return (partial(op, *arrays, activation=activation) for activation in _ACTIVATIONS)


@register_pass(before=join_products_with_their_steps.__name__, when=optimises_for(Key.CPU))
def open_for_native_matmuls(graph: Graph, context: Context) -> Graph:
    """Those take in the activation and the gate, and read the weights as they are stored."""

    def is_opened(node: Node) -> bool:
        if node.op is not gated_feed_forward or not calls.takes(*(atom.aval for atom in node.inputs)):
            return False
        x, gate = (atom.aval for atom in node.inputs[:2])
        return may_be_hidden(node, Key.CPU) and is_quicker(1, math.prod(x.shape[:-1]), *gate.shape)

    def opened(node: Node) -> Node | Jaxpr:
        if not is_opened(node):
            return node
        params = node.op.unpack(node.inputs, node.params)[1]
        parts = lambda *arrays: [_parts(*arrays, **params)]
        return stage_replacement(parts, node.inputs, node.outputs, node.origin) or node

    return inline_calls(replace(graph, {}, opened)) if any(map(is_opened, graph.nodes)) else graph
