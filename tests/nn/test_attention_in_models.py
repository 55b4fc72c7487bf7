"""Attention in the forms that published models write it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers import assert_same, normal
from jax.ad_checkpoint import checkpoint_name

import tracedispatch as td

Q, K, V = normal(2, 40, 6, 16), normal(2, 40, 2, 16, seed=1), normal(2, 40, 2, 16, seed=2)
PADDING = (np.arange(40) < np.array([[40], [25]]))[:, None, None]
HEAD_BIAS = normal(1, 6, 40, 40, seed=3)
repeated = functools.partial(jnp.repeat, repeats=3, axis=2)


def mixed(weights, v):
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def llama(q, k, v, repeat_values=repeated):
    bias = jnp.where(PADDING, 0, jnp.finfo(q.dtype).min).astype(q.dtype)
    weights = linen.dot_product_attention_weights(q, repeated(k), bias, dtype=jnp.float32)
    return mixed(weights.astype(q.dtype), repeat_values(v))


def bert(q, k, v, head_mask=None):
    head_mask = jnp.ones((3, 6)).astype("i4")[1] if head_mask is None else head_mask
    weights = linen.dot_product_attention_weights(q, repeated(k), HEAD_BIAS)
    return mixed(jnp.einsum("...hqk,h->...hqk", weights, head_mask), repeated(v))


def distilbert(q, k, v):
    logits = jnp.einsum("bqhd,bkhd->bhqk", q / 4, repeated(k))
    return mixed(jax.nn.softmax(logits - 1e30 * (1.0 - PADDING)), repeated(v))


def gemma(q, k, v, groups=(2, 3)):
    logits = jnp.einsum("btkgh,bskh->btkgs", (q * 0.25).reshape(2, 40, 2, 3, 16), k).reshape(2, 40, 6, 40)
    logits = 5 * jnp.tanh(logits / 5) + HEAD_BIAS.swapaxes(1, 2)
    weights = jax.nn.softmax(jnp.where(np.tri(40, dtype=bool)[:, None], logits, -2e38))
    v = v if groups[0] == 2 else v[:, :, np.array([0, 1, 0])]
    return jnp.einsum("btkgs,bskh->btkgh", weights.reshape(2, 40, *groups, 40), v).reshape(q.shape)


def decoding(q, k, v):
    return llama(q[:, :1], k, v)


def tiled(v):
    return jnp.tile(v, (1, 1, 3, 1))


def attention_calls(fn, *args):
    return [node for node in td.trace(fn, *args).nodes if node.op is td.ops.nn.attention]


def assert_like_jax(fn):
    assert_same(td.jit(fn)(Q, K, V), jax.jit(fn)(Q, K, V))
    loss = lambda *arrays: jnp.sin(fn(*arrays)).sum()
    assert_same(td.jit(td.grad(loss, (0, 1, 2)))(Q, K, V), jax.jit(jax.grad(loss, (0, 1, 2)))(Q, K, V))


@pytest.mark.parametrize("fn", [llama, bert, distilbert, gemma, decoding])
def test_it_is_recognised_with_each_key_read_once(fn):
    (call,) = attention_calls(fn, Q, K, V)
    assert [atom.aval.size for atom in call.inputs[1:3]] == [K.size, V.size]
    assert_like_jax(fn)


@pytest.mark.parametrize(
    ("fn", "count"),
    [
        (functools.partial(llama, repeat_values=tiled), 1),  # its keys and values are not grouped alike
        (functools.partial(gemma, groups=(3, 2)), 0),
        (functools.partial(bert, head_mask=np.array([1, 0, 1, 1, 2, 1])), 0),
    ],
)
def test_near_misses_keep_their_values(fn, count):
    assert len(attention_calls(fn, Q, K, V)) == count
    assert_like_jax(fn)


def test_bfloat16_with_its_softmax_in_float32():
    args = [x.astype(jnp.bfloat16) for x in (Q, K, V)]
    (call,) = attention_calls(llama, *args)
    assert {atom.aval.dtype.name for atom in call.inputs[:3]} == {"bfloat16"}
    assert_same(td.jit(llama)(*args), jax.jit(llama)(*args), 2**-7)


POLICIES = jax.checkpoint_policies


@pytest.mark.parametrize(
    ("policy", "is_whole"),
    [
        (POLICIES.dots_with_no_batch_dims_saveable, True),
        (POLICIES.save_only_these_names("attended"), True),
        (POLICIES.dots_saveable, False),
    ],
)
@pytest.mark.parametrize("attend", [llama, lambda q, k, v: td.ops.nn.attention(q, q, q)])
def test_under_a_checkpoint_policy_that_saves_nothing_inside_it(policy, is_whole, attend):
    layer = jax.checkpoint(lambda *xs: jnp.sin(checkpoint_name(attend(*xs), "attended")), policy=policy)
    loss = lambda *arrays: layer(*arrays).sum()
    fast = td.jit(td.grad(loss))
    assert_same(fast(Q, K, V), jax.jit(jax.grad(loss))(Q, K, V))
    assert ("nn::attention_backward" in str(td.trace(td.grad(loss), Q, K, V))) == is_whole
    saved = lambda fn: sorted(
        x.shape for x in jax.tree.leaves(jax.eval_shape(lambda: jax.vjp(fn, Q, K, V)[1]))
    )
    large = lambda shapes: [shape for shape in shapes if np.prod(shape) >= K.size]
    assert large(saved(td.with_gradients(layer))) == large(saved(layer))


@pytest.mark.optimised
@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_a_row_that_a_bfloat16_bias_hides_throughout_is_rounded_as_in_jax(fill):
    q, k, v = (normal(1, 2, 128, 32, seed=seed, dtype=jnp.bfloat16) for seed in range(3))
    bias = jnp.zeros((1, 1, 128, 128), jnp.bfloat16).at[..., :4, :].set(fill).at[..., 100:].set(fill)

    def both_passes(q, k, v, bias):
        attend = lambda q, bias: jax.nn.softmax(q @ k.mT + bias) @ v
        out, pull_back = jax.vjp(attend, q, bias)
        return [each[..., :4, :] for each in (out, *pull_back(v))]

    fast = td.jit(both_passes)
    for got, expected in zip(fast(q, k, v, bias), jax.jit(both_passes)(q, k, v, bias)):
        assert_same(got, expected, 2e-2)
    assert "nn::attention_backward" in fast.explain()


def test_a_window_that_is_as_long_as_the_sequence_keeps_the_backward_kernel():
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True, local_window_size=(255, 0))
    step, x = jax.value_and_grad(lambda x: jnp.sin(attend(x, x * 2, x + 1)).sum()), normal(1, 256, 2, 16)
    assert_same((fast := td.jit(step))(x), jax.jit(step)(x), 1e-4)
    assert "nn::attention_backward" in fast.explain()


def dropping_by_hand(q, k, v, dropout_rng, dropout_rate):
    weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k))
    weights = linen.Dropout(dropout_rate, deterministic=False).apply({}, weights, rng=dropout_rng)
    return jnp.einsum("bhts,bshd->bthd", weights, v)


@pytest.mark.parametrize(
    "attend",
    [
        functools.partial(linen.dot_product_attention, mask=np.tri(128, dtype=bool)[None, None]),
        functools.partial(linen.dot_product_attention, broadcast_dropout=False),
        dropping_by_hand,
    ],
    ids=["one mask for all heads", "a mask for each", "by hand"],
)
def test_dropout_on_the_weights_uses_the_mask_that_jax_draws(attend):
    loss = lambda qkv, key: jnp.sin(attend(*qkv, dropout_rng=key, dropout_rate=0.3)).sum()
    args = [normal(2, 128, 2, 16, seed=seed) for seed in range(3)], jax.random.key(5)
    fast, forward = td.jit(jax.value_and_grad(loss)), td.jit(loss)
    assert_same(fast(*args), jax.jit(jax.value_and_grad(loss))(*args), 1e-4)
    assert_same(forward(*args), jax.jit(loss)(*args), 1e-4)
    assert "nn::attention_with_dropout_backward" in fast.explain() and "with_dropout" in forward.explain()


@pytest.mark.parametrize("grad", [jax.grad, td.grad], ids=["jax", "td"])
def test_a_gradient_that_does_not_need_attentions_result_keeps_the_backward_kernel(grad):
    loss = lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True).sum()
    args = [normal(1, 256, 2, 16, seed=seed) for seed in range(3)]
    fast = td.jit(grad(loss, (0, 1, 2)))
    assert_same(fast(*args), jax.jit(jax.grad(loss, (0, 1, 2)))(*args), 1e-4)
    assert "nn::attention_backward" in fast.explain()
