"""Random patterns, in programs that have them or nearly do. All axes are equally long, to confuse them."""

import functools
import random

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, normal, seeds
from jax import lax

import tracedispatch as td

UNARY = [
    *(jnp.tanh, jnp.negative, jax.nn.relu, jnp.transpose, jnp.square),
    *(lambda x, by=by: x * by for by in (0.5, 2.0)),
    lambda x: x / x.shape[-1],
    lambda x: x.astype(jnp.bfloat16).astype(x.dtype),
    lambda x: x.reshape(-1, 2).T.reshape(x.shape),
    lambda x: x.reshape(2, -1).T.reshape(x.shape),
    lambda x: jnp.broadcast_to(x.sum(0), x.shape),
    *(
        functools.partial(fn, axis=axis)
        for axis in (0, -1)
        for fn in (
            *(jnp.flip, jnp.cumsum, jnp.sort, jax.nn.softmax),
            lambda x, axis: jnp.roll(x, 1, axis),
            lambda x, axis: x - x.max(axis),
            lambda x, axis: x - x.mean(axis, keepdims=True),
            lambda x, axis: x + lax.index_in_dim(x, 1, axis % x.ndim, False),
            lambda x, axis: x + lax.broadcasted_iota(x.dtype, x.shape, axis % x.ndim),
            lambda x, axis: jnp.concatenate(jnp.split(x, 2, axis)[::-1], axis),
            lambda x, axis: jnp.broadcast_to(x.sum(axis, keepdims=True), x.shape).sum(axis) + x,
        )
    ),
]
BINARY = [
    *(jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.matmul),
    *(lambda x, y: x * y.T, lambda x, y: x.T @ y, lambda x, y: y @ x, lambda x, y: y - x),
    *(lambda x, y: x * y[0], lambda x, y: x * y[:, :1], lambda x, y: jnp.where(x > 0, x, y)),
]


def run(steps, x, y):
    values = [x, y, x - y]
    for fn, other in steps:
        values.append(fn(values[-1]) if fn in UNARY else fn(values[-1], values[other % len(values)]))
    return values[-1]


def changed(steps, rng):
    """One step gives way to a neighbour in its list, which is most like it, or gets another operand."""
    fn, other = steps[at := rng.randrange(len(steps))]
    kinds = UNARY if fn in UNARY else BINARY
    new = kinds[(kinds.index(fn) + rng.choice([1, -1, 11, -11])) % len(kinds)]
    return [*steps[:at], (new, other + rng.randrange(2)), *steps[at + 1 :]]


@pytest.mark.optimised
@pytest.mark.parametrize("seed", seeds(6, 300))
def test_a_pattern_is_found_where_it_is_and_changes_nothing_where_it_is_not(seed):
    rng = random.Random(seed)
    steps = [(rng.choice(rng.choice([UNARY, BINARY])), rng.randrange(9)) for _ in range(rng.randint(1, 5))]
    pattern, shape = lambda x, y: run(steps, x, y), (4,) * rng.choice([2, 2, 3])
    args = normal(*shape), normal(*shape, seed=1)
    marked = td.Rewrite(pattern, lambda x, y: pattern(x, y) + 100)
    assert_same(td.jit(pattern, rewrites=[marked])(*args), jax.jit(pattern)(*args) + 100, 1e-3)
    others = [changed(steps, rng) for _ in range(6)]
    program = lambda x, y: [run(each, x, y) for each in others] + [pattern(x.T, y), pattern(y, x)]
    got = td.jit(program, rewrites=[td.Rewrite(pattern, pattern)])(*args)
    assert_same(got, td.jit(program)(*args), 1e-2)
