"""Small functions of one f32[3] array, one for each JAX construct. Each calls `f` in one place."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def mesh():
    return Mesh(np.array(jax.devices("cpu")[:3]), ("i",))


def plain(f, x):
    return f(x) * 2


def jit(f, x):
    return jax.jit(lambda x: f(x) + 1)(x)


def scan(f, x):
    carry, ys = lax.scan(lambda c, y: (f(c + y * x[0]), c * y), 0.5, x)
    return carry + ys


def reverse_scan(f, x):
    return lax.scan(lambda c, y: (f(c + y), c), x[0], x, reverse=True, unroll=2)[1]


def fori(f, x):
    return lax.fori_loop(0, 3, lambda i, c: f(c) * (i + 1), x)


def while_loop(f, x):
    return lax.while_loop(lambda c: c[0] < x[0] + 2, lambda c: (c[0] + 1, f(c[1]) + x), (0.0, x))[1]


def cond(f, x):
    return lax.cond(x.sum() > -100, lambda x: f(x) * x, jnp.cos, x)


def switch(f, x):
    return lax.switch((x[0] > -100) * 7, [jnp.sin, jnp.cos, f], x)


def checkpoint(f, x):
    return jax.checkpoint(lambda x: f(x) * x)(x)


def custom_jvp(f, x):
    g = jax.custom_jvp(lambda x: f(x))
    g.defjvp(lambda primals, tangents: (g(*primals), 3 * tangents[0]))
    return g(x)


def custom_vjp(f, x):
    g = jax.custom_vjp(lambda x: f(x))
    g.defvjp(lambda x: (g(x), x), lambda x, ct: (ct * x,))
    return g(x)


def vmap(f, x):
    return jax.vmap(lambda y: f(y) * x.sum())(x)


def batched_while(f, x):
    step = lambda c: (c[0] + 1, f(c[1]) * 2)
    return jax.vmap(lambda n, y: lax.while_loop(lambda c: c[0] < n, step, (0, y))[1])(jnp.arange(3), x)


def shard_map(f, x):
    body = lambda y: f(y) * lax.psum(y, "i")
    return jax.shard_map(body, mesh=mesh(), in_specs=P("i"), out_specs=P("i"))(x)


def sharded_jit(f, x):
    return jax.jit(lambda x: f(x), out_shardings=NamedSharding(mesh(), P("i")))(x)


def linear_solve(f, x):
    return lax.custom_linear_solve(lambda v: 2 * v, f(x), lambda _, b: b / 2, symmetric=True)


def custom_vmap(f, x):
    return jax.custom_batching.sequential_vmap(lambda x: f(x))(x)


def platform_dependent(f, x):
    return lax.platform_dependent(x, tpu=jnp.sin, default=lambda x: f(x))


def mutable_array(f, x):
    ref = jax.new_ref(x)
    ref[...] = f(ref[...]) * 2
    return ref[...]


def random(f, x):
    key, _ = lax.scan(lambda key, _: (jax.random.split(key)[0], key), jax.random.key(0), None, length=2)
    return f(x + jax.random.normal(key, (3,)))


def nested(f, x):
    return scan(functools.partial(checkpoint, functools.partial(custom_jvp, f)), jit(jnp.sin, x))


DIFFERENTIABLE = [
    *(plain, jit, scan, reverse_scan, fori, cond, switch, checkpoint, custom_jvp, custom_vjp, vmap),
    *(shard_map, sharded_jit, linear_solve, platform_dependent, mutable_array, random, nested),
]
ALL = [*DIFFERENTIABLE, while_loop, batched_while, custom_vmap]
X = np.array([0.3, -1.5, 2.0], np.float32)


def with_tanh(program):
    return lambda x: program(jnp.tanh, x)
