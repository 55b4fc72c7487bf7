"""Mixtures of experts: ragged matmuls, and experts that are written densely."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_same, normal
from jax import lax

import tracedispatch as td

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these kernels are the CPU's")
E, D, F = 8, 64, 96
X = normal(2, 64, D)
WEIGHTS = {
    "router": normal(D, E, seed=1),
    "up": normal(E, D, F, seed=2) / 8,
    "gate": normal(E, D, F, seed=3) / 8,
    "down": normal(E, F, D, seed=4) / 10,
    "up_bias": normal(E, F, seed=5),
    "down_bias": normal(E, D, seed=6),
}


def by_one_hot(logits):
    values, indices = lax.top_k(logits, 2)
    return (jax.nn.one_hot(indices, E, dtype=logits.dtype) * jax.nn.softmax(values)[..., None]).sum(-2)


def by_einsum(logits):
    values, indices = lax.top_k(logits, 2)  # a chosen gate may be zero, and still has a gradient
    return jnp.einsum("...k,...ke->...e", values - values[..., 1:], jax.nn.one_hot(indices, E))


def by_scatter(logits):
    values, indices = lax.top_k(jax.nn.softmax(logits), 2)
    return jnp.put_along_axis(jnp.zeros_like(logits), indices, values, -1, inplace=False)


def by_threshold(logits):
    return jax.nn.softmax(jnp.where(logits >= lax.top_k(logits, 2)[0][..., -1:], logits, -jnp.inf))


def renormalised(logits):
    kept = jax.nn.softmax(logits) * jax.nn.one_hot(lax.top_k(logits, 2)[1], E).sum(-2)
    return kept / (kept.sum(-1, keepdims=True) + 1e-9)


def switch(logits):
    return jnp.where(logits.argmax(-1)[..., None] == jnp.arange(E), jax.nn.softmax(logits), 0)


def swiglu(w, x, gates):
    hidden = jax.nn.silu(jnp.einsum("btd,edf->btef", x, w["gate"])) * jnp.einsum("btd,edf->btef", x, w["up"])
    return jnp.einsum("bte,bted->btd", gates, jnp.einsum("btef,efd->bted", hidden, w["down"]))


def with_biases(w, x, gates):
    hidden = jax.nn.gelu(jnp.einsum("btd,edf->btef", x, w["up"]) + w["up_bias"])
    return ((jnp.einsum("btef,efd->bted", hidden, w["down"]) + w["down_bias"]) * gates[..., None]).sum(2)


def gates_first(w, x, gates):
    hidden = jax.nn.relu(jnp.einsum("btd,edf->btef", x, w["up"]))
    return jnp.einsum("btef,efd->btd", hidden * gates[..., None], w["down"])


def three_operands(w, x, gates):
    return jnp.einsum(
        "btef,efd,bte->btd", jax.nn.silu(jnp.einsum("btd,edf->btef", x, w["up"])), w["down"], gates
    )


def mapped(w, x, gates):
    expert = lambda up, bias, down: nnx.gelu(x @ up + bias, approximate=False) @ down
    return jnp.einsum("ebtd,bte->btd", jax.vmap(expert)(w["up"], w["up_bias"], w["down"]), gates)


def mixture(body=swiglu, route=by_one_hot):
    return lambda w, x: body(w, x, route(x @ w["router"]))


def step(fn, grad=jax.value_and_grad):
    return grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1))


FORMS = [(swiglu, route) for route in (by_one_hot, by_einsum, by_scatter, by_threshold, renormalised, switch)]
FORMS += [(body, by_one_hot) for body in (with_biases, gates_first, three_operands, mapped)]


@pytest.mark.parametrize(("body", "route"), FORMS)
def test_only_the_chosen_experts_are_computed(body, route):
    fast = td.jit(step(fn := mixture(body, route)))
    assert_same(fast(WEIGHTS, X), jax.jit(step(fn))(WEIGHTS, X), 1e-4)
    assert "by native_experts_backward" in fast.explain() and "by native_experts\n" in fast.explain()


def test_in_bfloat16_and_by_td_grad():
    args, fn = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (WEIGHTS, X)), mixture()
    assert_same((fast := td.jit(fn))(*args), jax.jit(fn)(*args), 2e-2)
    assert "native_experts" in fast.explain()
    assert_same(
        (fast := td.jit(step(fn, td.value_and_grad)))(WEIGHTS, X), jax.jit(step(fn))(WEIGHTS, X), 1e-4
    )
    assert "native_experts_backward" in fast.explain()


@pytest.mark.parametrize("bad", [np.nan, np.inf, 3e38])
def test_an_expert_that_no_token_chooses_still_spoils_the_result(bad):
    fn = lambda w, x: swiglu(w, x, by_one_hot((x @ w["router"]).at[..., 3].set(-99)))
    weights = WEIGHTS | {"down": WEIGHTS["down"].at[3, :, 0].set(bad)}
    got, expected = (fast := td.jit(fn))(weights, X), jax.jit(fn)(weights, X)
    assert "native_experts" in fast.explain() and np.isnan(expected).any()
    assert_same(got, expected, 1e-4)


def test_ties_that_choose_every_expert():
    fn, weights = step(mixture(route=by_threshold)), WEIGHTS | {"router": jnp.zeros((D, E))}
    assert_same(td.jit(fn)(weights, X), jax.jit(fn)(weights, X), 1e-4)


def of_the_gates(w, x):
    return jax.value_and_grad(lambda gates: jnp.sin(swiglu(w, x, gates)).sum())(by_one_hot(x @ w["router"]))


def straight_through(logits):
    return by_one_hot(logits) + jax.nn.softmax(logits) - lax.stop_gradient(jax.nn.softmax(logits))


def with_a_balancing_loss(w, x):
    return swiglu(w, x, gates := by_one_hot(x @ w["router"])) + jnp.square(gates.mean((0, 1))).sum()


@pytest.mark.parametrize(
    "fn",
    [of_the_gates, step(mixture(route=straight_through)), step(with_a_balancing_loss)],
    ids=["of the gates", "straight through", "balancing loss"],
)
def test_a_gradient_that_needs_every_gate_gets_it(fn):
    assert_same(td.jit(fn)(WEIGHTS, X), jax.jit(fn)(WEIGHTS, X), 1e-4)


def test_another_platform_keeps_the_dense_form():
    text = lambda jit: jit(step(mixture())).trace(WEIGHTS, X).lower(lowering_platforms=("tpu",)).as_text()
    assert text(td.jit).count("dot_general") == text(jax.jit).count("dot_general")


def test_ragged_dot_and_its_gradients_get_the_kernel():
    sizes = jnp.array([10, 0, 50, 1, 3, 20, 20, 5])
    fn = step(functools.partial(lambda sizes, x, w: lax.ragged_dot(x, w, sizes), sizes))
    args = X.reshape(-1, D), WEIGHTS["up"]
    assert_same((fast := td.jit(fn))(*args), jax.jit(fn)(*args), 1e-4)
    assert "3 x prim::ragged_matmul, by native_ragged_matmul" in fast.explain()
