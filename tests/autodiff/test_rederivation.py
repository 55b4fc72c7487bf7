"""The default formulas in the place of what plain `jax.grad` has made of a composite."""

import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx
from helpers import assert_same, memory, normal
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import tracedispatch as td
from tracedispatch.models.gpt2 import GPT2, Config, next_token_loss

Q, K, V = (normal(2, 131, 2, 16, seed=seed) for seed in range(3))
X = normal(2, 131, 64)
causal = functools.partial(jax.nn.dot_product_attention, is_causal=True)


def composites_run(fn, *args, tolerance=2e-5, plain=jax.jit):
    """The composites in the program of `td.jit(fn)`, whose results must be JAX's."""
    fast = td.jit(fn)
    assert_same(fast(*args), plain(fn)(*args), tolerance)
    return set(re.findall(r"composite: \d+ x nn::(\w+)", fast.explain()))


def scalar(x):
    return jnp.sin(3 * x).sum()


def by_hand(q, k, v, logits=lambda x: x, weights=lambda x: x, softmax=jax.nn.softmax):
    scores = logits(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4)
    return jnp.einsum("bhqk,bkhd->bqhd", weights(softmax(scores)), v)


IS_TOKEN = (jnp.arange(131) < jnp.array([[131], [70]]))[:, None, None]
ATTENTIONS = {
    "JAX's": causal,
    "Flax's, with a mask": functools.partial(nnx.dot_product_attention, mask=IS_TOKEN),
    "Linen's, with a bias": functools.partial(
        linen.dot_product_attention, bias=jnp.where(IS_TOKEN, 0.0, jnp.finfo(jnp.float32).min)
    ),
    "grouped": lambda q, k, v: causal(q, k[:, :, :1], v[:, :, :1]),
    "by hand": by_hand,
    "with a soft cap": functools.partial(by_hand, logits=lambda x: 5 * jnp.tanh(x / 5)),
    "of one array": lambda q, k, v: causal(q, q, q) + q,
    "in a jit": jax.jit(causal),
    "mapped": jax.vmap(causal),
}


@pytest.mark.optimised
@pytest.mark.parametrize("attend", ATTENTIONS.values(), ids=ATTENTIONS)
def test_attention(attend):
    step = jax.value_and_grad(lambda *qkv: scalar(attend(*qkv)), (0, 1, 2))
    assert {"attention", "attention_backward"} <= composites_run(step, Q, K, V)


@pytest.mark.parametrize("wrt", [0, 1, 2, (0, 2)])
def test_some_operands(wrt):
    step = jax.grad(lambda *qkv: scalar(causal(*qkv)), wrt)
    assert "attention_backward" in composites_run(step, Q, K, V)


def test_a_pullback_that_is_called_twice():
    def both(q, k, v):
        out, pull_back = jax.vjp(causal, q, k, v)
        return pull_back(jnp.cos(out)), pull_back(v)

    assert {"attention", "attention_backward"} <= composites_run(both, Q, K, V)


@jax.custom_vjp
def doubling(x):
    return x


doubling.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))


@jax.custom_jvp
def straight_softmax(x):
    return jax.nn.softmax(x)


straight_softmax.defjvp(lambda xs, ts: (straight_softmax(*xs), ts[0]))
OTHER_GRADIENTS = {
    "stopped logits": {"logits": lax.stop_gradient},
    "stopped weights": {"weights": lax.stop_gradient},
    "a custom_vjp": {"weights": doubling},
    "a custom_jvp": {"softmax": straight_softmax},
    "a stopped sum": {"softmax": lambda x: jnp.exp(x) / lax.stop_gradient(jnp.exp(x).sum(-1, keepdims=True))},
}


@pytest.mark.parametrize("options", OTHER_GRADIENTS.values(), ids=OTHER_GRADIENTS)
def test_a_gradient_that_the_user_has_changed_is_kept(options):
    step, usual = (
        jax.grad(lambda *qkv, given=given: scalar(by_hand(*qkv, **given)), (0, 1, 2))
        for given in (options, {})
    )
    composites_run(step, Q, K, V)
    assert not jnp.allclose(step(Q, K, V)[0], usual(Q, K, V)[0], atol=1e-2)


def test_a_loss_on_the_weights_inside_keeps_its_gradient():
    def loss(q, k, v):
        seen = []
        out = by_hand(q, k, v, weights=lambda x: seen.append(x) or x)
        return scalar(out) + scalar(seen[0])

    assert "attention" not in composites_run(jax.grad(loss, (0, 1, 2)), Q, K, V)


def test_a_formula_of_the_user_is_not_for_jax_grad():
    table = td.GradientTable(parent=td.gradients.DEFAULT)
    table.formula(td.ops.nn.gelu)(lambda x, **params: (td.ops.nn.gelu(x, **params), lambda g: (g,)))
    loss = lambda x: scalar(jax.nn.gelu(x))
    both = lambda x: (jax.grad(loss)(x), td.grad(loss, table=table)(x))
    assert "gelu_backward" in composites_run(both, normal(512, 256))


@pytest.mark.parametrize(
    "outer",
    [
        lambda step: jax.grad(lambda q: scalar(step(q))),
        lambda step: lambda q: jax.jvp(step, (q,), (V,)),
        lambda step: lambda q: jax.vmap(step)(jnp.stack([q, V])),
    ],
    ids=["grad", "jvp", "vmap"],
)
def test_other_transformations_go_around_it_and_inside(outer):
    step = jax.grad(lambda q: jnp.square(causal(q, K, V)).sum())
    expected = jax.jit(outer(step))(Q)
    assert_same(outer(td.jit(step))(Q), expected, 1e-4)
    assert_same(td.jit(outer(step))(Q), expected, 1e-4)


def block(x, w):
    q = checkpoint_name(nnx.LayerNorm(64, rngs=nnx.Rngs(0))(x) @ w, "q").reshape(2, 131, 4, 16)
    return x + jax.nn.gelu(causal(q, jnp.cos(q), q).reshape(x.shape))


POLICIES = {
    "none": None,
    "weights' products": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "all products": jax.checkpoint_policies.dots_saveable,
    "a name": jax.checkpoint_policies.save_only_these_names("q"),
}


@pytest.mark.parametrize("scanned", [False, True], ids=["unrolled", "scanned"])
@pytest.mark.parametrize("policy", ["no checkpoint", *POLICIES])
def test_layers_under_a_checkpoint_and_in_a_scan(policy, scanned):
    layer = jax.checkpoint(block, policy=POLICIES[policy]) if policy in POLICIES else block

    def loss(ws, x):
        if scanned:
            return scalar(lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0])
        return scalar(functools.reduce(layer, ws[:2], x))

    step, args = jax.value_and_grad(loss), (normal(9, 64, 64) / 30, X)
    assert {"attention", "attention_backward"} <= composites_run(step, *args, tolerance=1e-4)


def test_a_scan_stacks_what_its_policy_offloads_on_the_host():
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["q"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    layer = jax.checkpoint(lambda x, w: (block(x, w), None), policy=policy)
    step, args = jax.grad(lambda ws, x: scalar(lax.scan(layer, x, ws)[0])), (normal(9, 64, 64) / 30, X)
    stacked = lambda jit: re.findall(r"\w+<host>\[9,[\d,]+\]", str(jit(step).trace(*args).jaxpr))
    assert stacked(td.jit) == stacked(jax.jit) == ["f32<host>[9,2,131,64]"]
    assert "attention_backward" in composites_run(step, *args, tolerance=1e-4)


@pytest.mark.optimised
def test_a_maximum_in_a_scan_keeps_its_gradient():
    def layer(x, w):
        y = block(x, w)
        return jnp.maximum(y * jnp.cos(y) + 0.3 * y, -0.2) @ (4 * w), None

    step = jax.grad(lambda ws, x: scalar(lax.scan(layer, x, ws)[0]))
    assert "attention_backward" in composites_run(step, normal(9, 64, 64) / 30, X, tolerance=1e-4)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_transformer_needs_the_memory_that_it_does_with_td_grad(batch):
    model = GPT2(Config(vocabulary=300, positions=512, width=64, layers=2, heads=4), nnx.Rngs(0))
    ids = jax.random.randint(jax.random.key(0), (batch, 513), 0, 300)
    step = nnx.value_and_grad(next_token_loss)
    found = composites_run(step, model, ids, tolerance=1e-4, plain=nnx.jit)
    assert {"attention", "attention_backward", "layer_norm", "softmax_cross_entropy_backward"} <= found
    ours = memory(td.jit(step), model, ids).temporary
    assert ours < 0.5 * memory(jax.jit(step), model, ids).temporary
    assert ours < 1.25 * memory(td.jit(td.value_and_grad(next_token_loss)), model, ids).temporary


def test_linens_layers():
    class Encoder(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = x + linen.MultiHeadDotProductAttention(4, use_bias=False)(x, mask=IS_TOKEN)
            return linen.LayerNorm()(x)

    params = Encoder().init(jax.random.key(0), X)
    step = jax.grad(lambda params, x: scalar(Encoder().apply(params, x)))
    assert {"attention", "attention_backward", "layer_norm"} <= composites_run(step, params, X)


def test_equinoxs_filters():
    layers = eqx.nn.MultiheadAttention(4, 64, key=jax.random.key(0)), eqx.nn.LayerNorm(64)
    arrays, rest = eqx.partition(layers, eqx.is_array)

    @eqx.filter_value_and_grad
    def loss(layers, x):
        return scalar(jax.vmap(lambda x: jax.vmap(layers[1])(layers[0](x, x, x)))(x))

    step = lambda arrays, x: loss(eqx.combine(arrays, rest), x)
    assert {"attention", "attention_backward"} <= composites_run(step, arrays, X)


@pytest.mark.optimised
def test_cross_entropy_keeps_its_infinities_and_labels_out_of_range():
    logits = normal(300, 301).at[3, :9].set(-jnp.inf).at[4, 2].set(jnp.nan)
    labels = jnp.arange(300).at[7].set(-1).at[8].set(400)
    step = jax.grad(lambda x, y: jnp.nansum(optax.softmax_cross_entropy_with_integer_labels(x, y)))
    assert "softmax_cross_entropy_backward" in composites_run(step, logits, labels)


def test_it_is_off_without_optimize():
    fast = td.jit(jax.grad(lambda *qkv: scalar(causal(*qkv))), optimize=False)
    fast(Q, K, V)
    assert "attention_backward" not in fast.explain()
