import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, normal, seeds
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tracedispatch as td

pytestmark = [
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="these kernels are the CPU's"),
    pytest.mark.usefixtures("without_native"),
]


def attend(q, k, v, bias, mask, causal, fill, cap=None):
    logits = jnp.einsum("bhtd,bhsd->bhts", q, k) * 0.4
    logits = logits if cap is None else cap * jnp.tanh(logits / cap)
    logits = logits if bias is None else logits + bias
    logits = logits if mask is None else jnp.where(mask, logits, fill)
    logits = jnp.where(jnp.tri(*logits.shape[-2:], dtype=bool), logits, fill) if causal else logits
    return jnp.einsum("bhts,bhse->bhte", jax.nn.softmax(logits), v)


def problem(seed):
    rng = np.random.default_rng(seed)
    pick = lambda *options: options[rng.integers(len(options))]
    rows, columns = pick((257, 257), (300, 391), (391, 200), (530, 530))
    heads = pick(1, 2)
    q, k = normal(2, 2, rows, 5, seed=seed), normal(2, heads, columns, 5, seed=seed + 1)
    v = normal(2, heads, columns, 3, seed=seed + 2)
    bias = pick(None, normal(1, 2, rows, columns), normal(2, 1, 1, columns), normal(1, 1, rows, 1))
    mask = pick(None, rng.random((2, 1, 1, columns)) < 0.7, rng.random((1, 1, rows, columns)) < 0.7)
    fill = pick(-1e9, -2.0, float(np.finfo(np.float32).min))
    if mask is not None:
        mask[0, ..., :3] = False  # under a causal mask, the first rows are then masked throughout
    return (q, k, v, bias), functools.partial(
        attend, mask=mask, causal=seed % 3 > 0, fill=fill, cap=1.5 if seed % 4 == 1 else None
    )


def loss_of(fn):
    return lambda *args: jnp.sin(fn(*args)).sum()


@pytest.mark.parametrize("seed", seeds(6, 100))
def test_values_and_gradients_are_those_of_the_plain_lowering(seed):
    args, fn = problem(seed)
    fast = td.jit(fn)
    assert_same(fast(*args), jax.jit(fn)(*args))
    assert "by blocked_attention" in fast.explain()
    wrt = (0, 1, 2, 3)
    fast = td.jit(td.grad(loss_of(fn), wrt))
    got, expected = fast(*args), jax.jit(jax.grad(loss_of(fn), wrt))(*args)
    assert "by blocked_attention_backward" in fast.explain()
    # A bias that is constant along each row has a gradient of zero, so all are measured on one scale.
    flat = lambda grads: jnp.concatenate([g.ravel() for g in jax.tree.leaves(grads)])
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, expected)
    assert_same(flat(got), flat(expected))


Q, K, V = (normal(1, 2, 260, 4, seed=seed) for seed in range(3))
causal = functools.partial(attend, bias=None, mask=None, causal=True, fill=-jnp.inf)


@pytest.fixture(scope="module")
def contenders():
    both = lambda grad: lambda *args: (causal(*args), grad(loss_of(causal), (0, 1, 2))(*args))
    return td.jit(both(td.grad)), jax.jit(both(jax.grad))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("position", [3, 259])
@pytest.mark.parametrize("operand", range(3))
def test_a_non_finite_input_spoils_the_same_entries(contenders, operand, position, bad):
    args = [Q, K, V]
    args[operand] = args[operand].at[0, 1, position, 2].set(bad)
    got, expected = (
        jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, np.nan), f(*args)) for f in contenders
    )
    assert not np.isfinite(expected[0]).all() or not np.isfinite(expected[1][0]).all()
    assert_same(got, expected)


def test_a_row_masked_throughout_with_minus_infinity_is_nan():
    fn = functools.partial(attend, bias=None, mask=np.arange(260) > 1, causal=True, fill=-jnp.inf)
    assert np.isnan(fn(Q, K, V)[:, :, :2]).all()
    assert_same(td.jit(fn)(Q, K, V), fn(Q, K, V))


TRANSFORMS = {
    "jvp": lambda f: jax.jvp(f, (Q, K, V), (V, Q, K)),
    "grad": lambda f: jax.grad(loss_of(f), (0, 1, 2))(Q, K, V),
    "vmap": lambda f: jax.vmap(f, (0, None, None))(jnp.stack([Q, V]), K, V),
    "transpose": lambda f: jax.linear_transpose(lambda v: f(Q, K, v), V)(Q),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_jax_transforms_the_kernel(name):
    fast = td.jit(causal)
    assert_same(TRANSFORMS[name](fast), TRANSFORMS[name](jax.jit(causal)))
    assert "by blocked_attention" in fast.explain()


def test_bfloat16_is_as_close_to_float32_as_the_plain_lowering():
    fn = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    args = [x.swapaxes(1, 2).astype(jnp.bfloat16) for x in (Q, K, V)]
    exact = fn(*(x.astype(jnp.float32) for x in args))
    fast = td.jit(fn)
    assert fast(*args).dtype == jnp.bfloat16 and "by blocked_attention" in fast.explain()
    assert jnp.abs(fast(*args) - exact).mean() <= jnp.abs(fn(*args) - exact).mean()


def test_the_kernel_declines_short_sequences():
    fast = td.jit(causal)
    fast(*(x[:, :, :64] for x in (Q, K, V)))
    assert "nn::attention, by its decomposition" in fast.explain()


def test_the_kernel_runs_on_shards_and_is_kept_from_other_platforms():
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:2]), ("i",)), P(None, "i"))
    args, fast = jax.device_put((Q, K, V), sharding), td.jit(causal)
    assert fast(*args).sharding.is_equivalent_to(sharding, 4)
    assert "blocked_attention" in fast.explain()
    traced = jax.jit(td.grad(loss_of(causal))).trace(Q, K, V)
    assert "stablehlo.while" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "stablehlo.while" not in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_shapes_that_do_not_fit_are_named():
    with pytest.raises(TypeError, match=r"nn::attention takes .* got f32\[1,2,260,4\], f32\[1,2,260,3\]"):
        td.ops.nn.attention(Q, K[..., :3], V)
