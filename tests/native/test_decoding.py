"""A step of decoding writes its cache in place, and reads it where it lies."""

import re

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, normal
from jax import lax

import tracedispatch as td

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these kernels are the CPU's")
LENGTH, HEADS, WIDTH = 200, 3, 64


def by_position(cache, query, new, at):
    key, value = (lax.dynamic_update_slice_in_dim(old, x, at, 1) for old, x in zip(cache, new))
    return (key, value), jax.nn.dot_product_attention(query, key, value, mask=jnp.arange(LENGTH) <= at)


def by_head(cache, query, new, at):
    key, value = (lax.dynamic_update_slice_in_dim(old, x.swapaxes(1, 2), at, 2) for old, x in zip(cache, new))
    query = query.reshape(len(query), HEADS, -1, 1, WIDTH)
    out = td.ops.nn.attention(query, key[:, :, None], value[:, :, None], None, jnp.arange(LENGTH) <= at)
    return (key, value), out


def arguments(step, batch, dtype):
    shape = (batch, LENGTH, HEADS, WIDTH) if step is by_position else (batch, HEADS, LENGTH, WIDTH)
    cache = tuple(normal(*shape, seed=seed).astype(dtype) for seed in (1, 2))
    new = tuple(normal(batch, 1, HEADS, WIDTH, seed=seed).astype(dtype) for seed in (3, 4))
    return cache, normal(batch, 1, 4 * HEADS, WIDTH).astype(dtype), new


@pytest.mark.parametrize("step", [by_position, by_head])
@pytest.mark.parametrize(("batch", "dtype", "tolerance"), [(1, jnp.bfloat16, 2e-2), (2, jnp.float32, 1e-5)])
def test_a_donated_cache_is_never_copied(step, batch, dtype, tolerance):
    fast = td.jit(step, donate_argnums=0)
    for at in map(jnp.int32, (0, 77, -1 + 2 * LENGTH)):
        args = arguments(step, batch, dtype)
        cache, out = jax.jit(step)(*args, at)
        got = fast(*args, at)
        assert_same(got[0], cache, 0)
        assert_same(got[1], out, tolerance)
    compiled = fast.lower(*arguments(step, batch, dtype), at).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache[0].nbytes / 2
    assert not re.search(rf"{LENGTH},[\d,]*{WIDTH}\]\S* copy\(", compiled.as_text())


@pytest.mark.parametrize("step", [by_position, by_head])
def test_a_cache_that_is_not_donated_keeps_its_values_and_has_a_gradient(step):
    args, fast = (*arguments(step, 1, jnp.float32), jnp.int32(5)), td.jit(step)
    assert_same(fast(*args), jax.jit(step)(*args))
    assert "by native_update_slice" in fast.explain()
    assert_same(args[:3], arguments(step, 1, jnp.float32), 0)
    gradient = lambda fn: jax.grad(lambda *xs: jnp.sin(fn(*xs)[1]).sum(), (0, 1, 2))
    assert_same(gradient(fast)(*args), gradient(step)(*args))
    assert_same(td.jit(gradient(step))(*args), gradient(step)(*args))


@pytest.mark.parametrize("mask_shape", [(LENGTH,), (2, 1, 1, 1, LENGTH), (HEADS, 2, 2, LENGTH), (2, 1)])
@pytest.mark.parametrize("shared", [(2, HEADS, 1), (2, HEADS, 2), (1, HEADS, 1), (2, 1, 2)])
def test_keys_by_head_with_any_sharing_and_any_mask(shared, mask_shape):
    query, mask = normal(2, HEADS, 2, 2, WIDTH), normal(*mask_shape, seed=3) > -1
    args = query, normal(*shared, LENGTH, WIDTH, seed=1), normal(*shared, LENGTH, 8, seed=2), 2.0 * mask, mask
    attend = lambda *args: td.ops.nn.attention(*args, fill=-1e9)
    assert_same(td.jit(attend)(*args), attend(*args))
