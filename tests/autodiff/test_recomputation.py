"""Under `td.jit`, `td.grad` and `jax.grad` give one program, which recomputes pointwise values."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen
from helpers import assert_same, normal
from jax import lax

import tracedispatch as td
from tracedispatch.autodiff import recomputation

X, W = normal(2, 128, 128), normal(128, 128, seed=1) / 11


def operators(fn, *args, **options):
    """How often the lowered program has each operator, but for those that make or rearrange values."""
    names = re.findall(r"stablehlo\.(\w+(?: @\w+)?)", td.jit(fn, **options).lower(*args).as_text())
    ignored = ("constant", "broadcast_in_dim", "reshape", "convert")
    return collections.Counter(name for name in names if name not in ignored)


def transformer_layer(x, w):
    q = (td.ops.nn.layer_norm(x) @ w).reshape(2, 128, 4, 32)
    x = x + jax.nn.dot_product_attention(q, q * 0.5, q * 2, is_causal=True).reshape(x.shape)
    return x + jax.nn.gelu(x @ w) @ w


def gated_layer(x, w):
    y = linen.RMSNorm(use_scale=False).apply({}, x)
    rotated = y * x[0] + jnp.concatenate([-y[..., 64:], y[..., :64]], -1) * x[1]
    return x + (jax.nn.silu(rotated @ w) * (y @ w.T)) @ w


def scanned(x, w):
    return lax.scan(lambda x, w: (gated_layer(x, w) / 4, None), x, jnp.stack([w] * 9))[0]


@pytest.mark.parametrize("layer", [transformer_layer, gated_layer, scanned])
def test_td_grad_and_jax_grad_give_the_same_program(layer):
    labels = jnp.arange(256).reshape(2, 128) % 128
    loss = lambda x, w: optax.softmax_cross_entropy_with_integer_labels(layer(x, w), labels).mean()
    ours, jaxs = (each.value_and_grad(loss, (0, 1)) for each in (td, jax))
    assert operators(ours, X, W) == operators(jaxs, X, W)
    assert_same(td.jit(ours)(X, W), jax.jit(jaxs)(X, W), 1e-4)


def mish(x):
    return x * jnp.tanh(jnp.log1p(jnp.exp(x)))


def count(name, fn, *args, **options):
    return operators(fn, *args, **options)[name]


@pytest.mark.parametrize("grad", [td.grad, jax.grad])
def test_a_pointwise_chain_is_recomputed_only_if_that_saves_large_arrays(grad):
    step = grad(lambda w, x: jnp.sin(mish(x @ w) @ w @ w).sum())
    assert count("exponential", step, W, X) == 2
    assert count("exponential", step, W, X[0, :8]) == 1
    assert count("tanh", grad(lambda w, x: jnp.sin(jnp.tanh(x @ w) @ w @ w).sum()), W, X) == 1
    assert_same(td.jit(step)(W, X), jax.jit(step)(W, X), 1e-4)


@pytest.mark.parametrize("grad", [td.grad, jax.grad])
def test_nothing_is_recomputed_that_the_backward_pass_starts_with(grad):
    for last in (lambda y, w: y * w, jnp.matmul):
        step = grad(lambda w, x, last=last: jnp.sin(last(mish(x @ w), w)).sum())
        assert count("optimization_barrier", step, W, X[0]) == 0


def test_a_scan_stacks_only_the_start_of_a_pointwise_chain():
    step = jax.grad(lambda w, x: lax.scan(lambda x, _: (mish(x @ w), None), x, length=9)[0].sum())
    stacked = lambda jit: str(jit(step).trace(W, X).jaxpr).count(":f32[9,2,128,128]")
    assert stacked(td.jit) == 2 and stacked(jax.jit) > 4  # x and x @ w
    assert count("exponential", step, W, X) == 2 and count("exponential", step, W, X, optimize=False) == 1
    assert_same(td.jit(step)(W, X), jax.jit(step)(W, X), 1e-4)


def in_a_branch(fn, x):
    return lax.cond(x[0, 0, 0] < 99, fn, jnp.negative, x)


def before_a_read(fn, x):
    y = fn(x)
    return y if y.sum() < 1e9 else -y


@pytest.mark.parametrize("around", [in_a_branch, before_a_read])
def test_td_grad_keeps_its_formulas_where_the_two_passes_are_compiled_apart(around):
    loss = lambda x: jnp.sin(around(jax.nn.silu, x)).sum()
    assert_same((ours := td.jit(td.grad(loss)))(X), (jaxs := td.jit(jax.grad(loss)))(X))
    assert "nn::silu" in ours.explain() and "nn::silu" not in jaxs.explain()


def test_clamp_with_a_scalar_bound_keeps_its_formula():
    step = td.grad(lambda low: lax.clamp(low, jnp.arange(4.0), 9.0).sum())
    assert td.jit(step)(1.5) == 2


def test_a_value_that_backward_compares_with_its_maximum_is_not_recomputed():
    @jax.custom_vjp
    def peak(x):
        return jnp.exp(x).max(-1)

    def forward(x):
        y = jnp.exp(x)
        return y.max(-1), (x, y, y.max(-1, keepdims=True))

    peak.defvjp(forward, lambda saved, g: (jnp.where(saved[1] == saved[2], saved[0] * g[..., None], 0),))
    assert count("exponential", jax.grad(lambda x: jnp.sin(peak(x @ W) @ W @ W).sum()), X) == 1


def test_rederivation_leaves_a_forward_pass_that_looks_like_a_gradient():
    def loss(x, scale):
        variables = {"params": {"scale": scale}, "batch_stats": {"mean": scale, "var": scale}}
        norm = linen.BatchNorm(False, use_bias=False)
        return jnp.sin(norm.apply(variables, x, mutable="batch_stats")[0]).sum()

    text = td.jit(jax.value_and_grad(loss, (0, 1))).lower(X, W[0]).as_text()
    assert text.index("stablehlo.sine") < text.index("optimization_barrier")


def test_values_are_recomputed_in_a_shard_map():
    mesh, spec = jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,)), jax.P

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(spec(), spec("i")), out_specs=spec())
    def step(w, x):
        return jax.grad(lambda w: lax.psum(jnp.sin(mish(x @ mish(w)) @ w @ w).sum(), "i"))(w)

    assert count("exponential", step, W, X) == 4
    assert_same(td.jit(step)(W, X), jax.jit(step)(W, X), 1e-4)


@pytest.mark.parametrize(("least", "expected"), [(2**16, 4), (2**22, 3)])
def test_nothing_is_recomputed_for_the_sake_of_a_few_bytes(least, expected, monkeypatch):
    monkeypatch.setattr(recomputation, "LEAST_DROPPED", least)
    loss = lambda w, x: jnp.square(mish(mish(mish(x @ w) @ w) @ w)).sum()
    assert count("log_plus_one", jax.grad(loss), W, X) == expected
