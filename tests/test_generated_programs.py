"""Random nests of JAX's constructs, with a mode at any depth, against plain JAX."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, normal, seeds
from hypothesis import HealthCheck, Phase, given, reject, settings
from hypothesis import seed as seeded
from hypothesis import strategies as st
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tracedispatch as td

# Each layer takes a function from a matrix [rows, 2] to one of the same type, and gives another.


def mesh():
    return Mesh(np.array(jax.devices("cpu")[:2]), ("i",))


def custom_jvp(f):
    g = jax.custom_jvp(lambda x: f(x))
    g.defjvp(lambda primals, tangents: (g(*primals), tangents[0] * jnp.cos(primals[0])))
    return g


def custom_vjp(f):
    g = jax.custom_vjp(lambda x: f(x))
    g.defvjp(lambda x: (g(x), x), lambda x, ct: (ct * jnp.sin(x),))
    return g


def mutable(f):
    def run(x):
        ref = jax.new_ref(x)
        ref[...] += f(ref[...])
        return ref[...]

    return run


def keyed(f):
    def step(carry, _):
        key, subkey = jax.random.split(carry[0])
        return (key, f(carry[1]) + jax.random.uniform(subkey, (), carry[1].dtype)), None

    return lambda x: lax.scan(step, (jax.random.key(1), x), length=1)[0][1]


def callback(f):
    host = lambda x: jax.pure_callback(np.negative, x, x, vmap_method="expand_dims")
    return lambda x: f(x) + host(lax.stop_gradient(x).astype(jnp.float32))


def weak(f):
    return lambda x: f(x) * lax.scan(lambda c, y: (c * 2, y), jnp.abs(0.5), jnp.zeros((0, 2)))[0]


LAYERS = {
    "jit": lambda f: jax.jit(lambda x: f(x)),
    "sharded jit": lambda f: jax.jit(lambda x: f(x), out_shardings=NamedSharding(mesh(), P())),
    "grad": lambda f: jax.grad(lambda x: jnp.sin(f(x)).sum()),
    "jvp": lambda f: lambda x: sum(jax.jvp(f, (x,), (jnp.cos(x),))),
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, x / 2])).sum(0),
    "scan": lambda f: lambda x: lax.scan(lambda c, s: (f(c) * s, c), x, jnp.array([1, 0.5], x.dtype))[0],
    "while": lambda f: (
        lambda x: lax.while_loop(lambda c: c[0] < 1 + (x.sum() > 0), lambda c: (c[0] + 1, f(c[1])), (0, x))[1]
    ),
    "cond": lambda f: lambda x: lax.cond(x.sum() > -1e3, lambda x: f(x), jnp.sin, x),
    "checkpoint": lambda f: jax.checkpoint(lambda x: f(x)),
    "custom_jvp": custom_jvp,
    "custom_vjp": custom_vjp,
    "shard_map": lambda f: jax.shard_map(lambda x: f(x), mesh=mesh(), in_specs=P(), out_specs=P()),
    "mutable": mutable,
    "keyed": keyed,
    "callback": callback,
    "weak": weak,
}


class Doubling(td.Mode):
    """Doubles each matrix product. One that it missed, forward or backward, would change the answer."""

    def dispatch(self, op, args, params):
        out = op(*args, **params)
        return out + out if op is td.ops.lax.dot_general else out


def build(names, mode_depth=None, mode=None, factor=1):
    """With the mode at depth 0 it is around the product alone."""

    def fn(x):
        product = x @ jnp.array([[0.3, -0.2], [0.1, 0.4]], x.dtype)
        return jnp.sin(product if factor == 1 else product + product)

    for depth, name in enumerate([*names, None]):
        fn = mode(fn) if depth == mode_depth else fn
        fn = LAYERS[name](fn) if name else fn
    return fn


def outcome(fn, x):
    """None if plain JAX refuses this nest, as it does reverse mode through a while loop."""
    with contextlib.suppress(Exception):
        return jax.block_until_ready(fn(x))


def check(names, depth, rows, wide):
    depth %= len(names) + 1
    with jax.enable_x64(wide):
        x = normal(rows, 2, dtype=jnp.float64 if wide else jnp.float32)
        expected = outcome(build(names, factor=2), x)
        if expected is None:
            reject()
        assert_same(build(names, depth, Doubling())(x), expected, 1e-4)
        assert_same(td.jit(build(names, depth, Doubling()))(x), expected, 1e-4)
        assert_same(td.trace(build(names, factor=2), x)(x), expected, 1e-4)
        loss = lambda fn: lambda x: jnp.sin(fn(x)).sum()
        if (gradient := outcome(jax.grad(loss(build(names, factor=2))), x)) is not None:
            assert_same(jax.grad(loss(build(names, depth, Doubling())))(x), gradient, 1e-4)
            assert_same(Doubling()(jax.grad(loss(build(names))))(x), gradient, 1e-4)
            assert_same(td.grad(loss(build(names, depth, Doubling())))(x), gradient, 1e-4)


def run(seed, examples, longest):
    names = st.lists(st.sampled_from(sorted(LAYERS)), min_size=2, max_size=longest)
    test = given(names, st.integers(0, 5), st.sampled_from([3, 3, 0]), st.booleans())(check)
    options = settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=[*HealthCheck],
    )
    seeded(seed)(options(test))()


@pytest.mark.optimised
@pytest.mark.parametrize("seed", seeds(1, 2))
def test_short_nests(seed):
    run(seed, examples=12, longest=3)


@pytest.mark.parametrize("seed", seeds(0, 10))
def test_long_nests(seed):
    run(100 + seed, examples=40, longest=5)
    jax.clear_caches()


@pytest.mark.parametrize(
    "names",
    [
        ["callback", "sharded jit", "scan"],
        ["shard_map", "mutable", "keyed"],
        ["shard_map", "mutable", "jit"],
        ["sharded jit", "mutable", "sharded jit"],
        ["mutable", "callback", "sharded jit"],
        ["custom_jvp", "jvp", "mutable", "while", "custom_jvp"],
    ],
)
def test_callbacks_and_mutable_arrays_in_awkward_places(names):
    check(names, depth=-1, rows=3, wide=False)
