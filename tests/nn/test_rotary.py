import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, check_composites, composites, normal

import tracedispatch as td

X, ANGLES = normal(2, 5, 3, 8), normal(5, 1, 4, seed=1)


def rotate_half(x, cos, sin, at=4):
    cos, sin = jnp.concatenate([cos, cos], -1), jnp.concatenate([sin, sin], -1)
    return x * cos + jnp.concatenate((-x[..., at:], x[..., :at]), axis=-1) * sin


def split_halves(x, cos, sin, sign=1):
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos][::sign], axis=-1)


def every_two(x, cos, sin):
    turned = jnp.stack((-x[..., 1::2], x[..., ::2]), axis=-1).reshape(x.shape)
    return turned * sin.repeat(2, -1) + cos.repeat(2, -1) * x


def by_pairs(x, cos, sin):
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    a, b = pairs[..., 0], pairs[..., 1]
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)


def by_complex_numbers(x, angles, interleaved):
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else jnp.split(x, 2, -1)
    z = (a + 1j * b) * jnp.exp(1j * angles)
    return jnp.stack([z.real, z.imag], -1 if interleaved else -2).reshape(x.shape)


WAYS = {rotate_half: False, split_halves: False, every_two: True, by_pairs: True}


@pytest.mark.parametrize("way", WAYS)
def test_it_is_recognised_and_rotates(way):
    fn = lambda x, angles: way(x, jnp.cos(angles), jnp.sin(angles))
    graph = check_composites(fn, X, ANGLES, expected={"rotary_embedding": 1})
    assert f"interleaved={WAYS[way]}" in str(graph)
    assert_same(graph(X, ANGLES), by_complex_numbers(X, ANGLES, WAYS[way]))


@pytest.mark.parametrize("way", WAYS)
def test_with_16_bit_features_under_vmap_and_with_fixed_tables(way):
    fn = jax.vmap(lambda x: way(x, jnp.cos(ANGLES), jnp.sin(ANGLES)).astype(x.dtype))
    check_composites(fn, X.astype(jnp.bfloat16), expected={"rotary_embedding": 1}, tolerance=0.01)


@pytest.mark.parametrize(
    "fn",
    [
        lambda *arrays: rotate_half(*arrays, at=3),
        lambda *arrays: split_halves(*arrays, sign=-1),
        lambda x, cos, sin: split_halves(x[0, :1, :1], cos, sin),  # the tables are the larger
    ],
)
def test_near_misses_are_left_alone(fn):
    assert not composites(td.trace(fn, X, ANGLES, ANGLES + 1))


def test_its_gradient_saves_only_the_tables():
    loss = lambda x, cos, sin: split_halves(x, cos, sin).sum()
    saved = td.trace(td.grad(loss), X, ANGLES, ANGLES).phases().saved
    assert [var.aval.shape for var in saved if var.aval.shape] == [ANGLES.shape] * 2


def test_other_shapes_are_refused():
    with pytest.raises(TypeError, match=r"with D even.*got f32\[2,5,3,8\], f32\[3\]"):
        td.ops.nn.rotary_embedding(X, normal(3), normal(3))
