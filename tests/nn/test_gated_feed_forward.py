import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import assert_same, composites, normal

import tracedispatch as td

X, WEIGHTS = normal(2, 5, 8), (normal(8, 12, seed=1), normal(8, 12, seed=2), normal(12, 6))
ACTIVATIONS = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
}


def gated(x, gate, up, down, activation=jax.nn.silu):
    return (jnp.einsum("...d,dh->...h", x, up) * activation(x @ gate)) @ down


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        dense = functools.partial(nn.Dense, use_bias=False)
        return dense(6, name="down")(nn.silu(dense(12, name="gate")(x)) * dense(12, name="up")(x))


class Nnx(nnx.Module):
    def __init__(self):
        linear = functools.partial(nnx.Linear, use_bias=False, rngs=nnx.Rngs(0))
        self.gate, self.up, self.down = linear(8, 12), linear(8, 12), linear(12, 6)

    def __call__(self, x):
        return self.down(nnx.silu(self.gate(x)) * self.up(x))


def linen():
    return functools.partial(Linen().apply, Linen().init(jax.random.key(0), X))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_it_is_recognised_and_keeps_values_and_gradients(name):
    fn = functools.partial(gated, activation=ACTIVATIONS[name])
    graph = td.trace(fn, X, *WEIGHTS)
    assert composites(graph) == {"gated_feed_forward": 1} and f"activation={name})" in str(graph)
    both = lambda f: jax.jit(jax.value_and_grad(lambda *args: jnp.sin(f(*args) / 9).sum(), range(4)))
    assert_same(both(td.jit(fn))(X, *WEIGHTS), both(fn)(X, *WEIGHTS), 1e-4)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, gate, up, down: (jax.nn.silu(x @ gate) * ((x + 1) @ up)) @ down,
        lambda x, gate, up, down: (jax.nn.silu(x @ gate + 1) * (x @ up)) @ down,
        lambda x, gate, up, down: (jax.nn.silu(x @ gate) * (x @ up[:, :1])) @ down,
        lambda x, gate, up, down: jnp.matmul(jax.nn.silu(x @ gate) * (x @ up), down, precision="highest"),
    ],
)
def test_near_misses_keep_only_their_activation(fn):
    with jax.default_matmul_precision(None):
        assert composites(td.trace(fn, X, *WEIGHTS)) == {"silu": 1}


@pytest.mark.parametrize("make", [linen, Nnx])
def test_a_kernel_for_it_reaches_unedited_layers(make, lib):
    model = make()
    assert composites(td.trace(model, X)) == {"gated_feed_forward": 1}
    lib.impl("nn::gated_feed_forward", td.Key.XLA)(lambda *arrays, **_: 3 * gated(*arrays))
    assert_same(td.jit(model)(X), 3 * model(X))


@pytest.mark.parametrize("make", [linen, Nnx])
def test_it_hides_no_module_from_the_tools(make):
    model = make()
    found = td.profile(jax.grad(td.jit(lambda x: model(x).sum())) if make is linen else model, X).by_module
    assert {path.rpartition("/")[2] for path in found} >= {"gate", "up", "down"}
    exact = td.autocast(modules={f"*{name}": None for name in ("gate", "up", "down")})
    assert_same(exact(model)(X), model(X))


def test_autocast_casts_its_parts():
    expected = td.autocast()(gated)(X, *WEIGHTS)
    assert_same(td.autocast()(td.ops.nn.gated_feed_forward)(X, *WEIGHTS), expected)
    assert abs(expected - gated(X, *WEIGHTS)).max() > 1e-2


def test_other_shapes_and_activations_are_refused():
    with pytest.raises(TypeError, match=r"\[D, H\] and \[H, E\], got"):
        td.ops.nn.gated_feed_forward(X, *WEIGHTS[::-1])
    with pytest.raises(ValueError, match="silu, relu, gelu, gelu_tanh, not 'tanh'"):
        td.ops.nn.gated_feed_forward(X, *WEIGHTS, activation="tanh")
