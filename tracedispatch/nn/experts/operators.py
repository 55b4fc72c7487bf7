"""A mixture of experts that is written densely: every expert for every token, summed by mostly zero gates."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from tracedispatch.dispatch.context import RECOMPUTED
from tracedispatch.dispatch.operator import Operator
from tracedispatch.nn.activations import operators as activations
from tracedispatch.nn.composites import composite, normal, present, refusal, samples

_ARGUMENTS = (
    "Tensor chosen, Tensor x, Tensor gates, Tensor first, Tensor? second, Tensor down, "
    "Tensor? first_bias=None, Tensor? second_bias=None, Tensor? down_bias=None, *, "
    "int k, str activation='silu', Any precision=None"
)


class Weights(NamedTuple):
    """Expert e is (activation(x · first[e]) * (x · second[e])) · down[e], with a bias after each matmul."""

    first: Array
    second: Array | None
    down: Array
    first_bias: Array | None
    second_bias: Array | None
    down_bias: Array | None

    def apply(self, x: Array, linear: Any, activation: str) -> Array:
        """`linear(x, weights, bias)` is one matmul of the experts."""
        hidden = activations.BY_NAME[activation](linear(x, self.first, self.first_bias))
        if self.second is not None:
            hidden = hidden * linear(x, self.second, self.second_bias)
        return linear(hidden, self.down, self.down_bias)  # type: ignore[no-any-return]


def check_experts(chosen: Array, x: Array, gates: Array, w: Weights, activation: str) -> None:
    fits = lambda array, *shape: array is None or array.shape == shape
    if not (
        x.ndim == 2
        and w.down.ndim == 3
        and chosen.dtype == bool
        and all(each.dtype == x.dtype for each in present(gates, *w))
        and all(fits(each, len(x), len(w.down)) for each in (chosen, gates))
        and all(fits(each, len(w.down), x.shape[1], w.down.shape[1]) for each in w[:2])
        and all(fits(bias, len(w.down), w.down.shape[axis]) for bias, axis in zip(w[3:], (1, 1, 2)))
    ):
        takes = "a mask [T, E], then in one dtype x [T, D], gates [T, E], and weights [E, D, F] and [E, F, O]"
        raise refusal("experts", takes, chosen, x, gates, *w)
    if activation not in activations.BY_NAME:
        raise ValueError(
            f"nn::experts has the activations {', '.join(activations.BY_NAME)}, not {activation!r}."
        )


def dense(
    chosen: Array, x: Array, gates: Array, *weights: Any, k: int, activation: str, precision: Any
) -> Array:
    check_experts(chosen, x, gates, Weights(*weights), activation)

    def linear(x: Array, matrices: Array, bias: Array | None) -> Array:
        out = jnp.einsum("td,edf->etf" if x.ndim == 2 else "etd,edf->etf", x, matrices, precision=precision)
        return out if bias is None else out + bias[:, None]

    gates = jnp.where(chosen | (gates != 0), gates, lax.stop_gradient(gates))
    return jnp.einsum(
        "te,eto->to", gates, Weights(*weights).apply(x, linear, activation), precision=precision
    )


def pulled_back(forward: Any, grad: Array, chosen: Array, *arrays: Any, **params: Any) -> list[Array]:
    with jax.named_scope(RECOMPUTED):
        _, pull_back = jax.vjp(functools.partial(forward, chosen, **params), *arrays)
    return [*present(*pull_back(grad))]


@composite(f"experts({_ARGUMENTS})", autocast="parts", backward="nn::experts_backward")
def experts(*arrays: Any, **params: Any) -> Array:
    """The sum over e of gates[t, e] * expert_e(x[t]).

    A gate that is zero and not `chosen` gets no gradient. `k` is how many experts a token has on average at
    most, counting those that are chosen or have a gate. With more, the result is right but no quicker.
    """
    return dense(*arrays, **params)


@composite(f"experts_backward(Tensor grad, {_ARGUMENTS})", "Tensor[]")
def experts_backward(*arrays: Any, **params: Any) -> list[Array]:
    """The cotangents of x, of the gates, and of each weight and bias that is given."""
    return pulled_back(dense, *arrays, **params)


@samples(experts, experts_backward)
def _samples(op: Operator) -> Iterator[Any]:
    chosen = normal(40, 6) > 1
    weights = normal(6, 8, 12), normal(12, 8, 6).T, normal(6, 12, 5), normal(6, 12), None, normal(6, 5)
    grads = [] if op is experts else [normal(40, 5)]
    yield functools.partial(op, *grads, chosen, normal(40, 8), normal(6, 40).T * chosen, *weights, k=2)
