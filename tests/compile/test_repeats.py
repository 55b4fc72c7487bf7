"""Repeated blocks, each compiled once."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from helpers import assert_same, assert_same_state, compilations, normal

import tracedispatch as td
from tracedispatch.bench.contenders import training_step
from tracedispatch.compile import repeats
from tracedispatch.models.small import Deep

X, WEIGHTS = normal(4, 8), [normal(8, 8, seed=seed) / 3 for seed in range(20)]


@pytest.fixture(autouse=True)
def small_blocks_count(monkeypatch):
    monkeypatch.setattr(repeats, "MIN_NODES", 0)
    monkeypatch.setattr(repeats, "WORK_PER_OVERHEAD", 0)
    monkeypatch.setattr(repeats, "_ALWAYS_NODES", 0)


def stack(weights, x, block=lambda x, w, number: jnp.tanh(x @ w) + x):
    for number, w in enumerate(weights):
        x = block(x, w, number)
    return x


def is_cut(fast):
    return any(" x " in line for line in fast.explain().splitlines() if "group:" in line)


def test_equal_blocks_share_a_kernel_and_the_whole_is_still_there_for_jax():
    fast, expected = td.jit(stack), jax.jit(stack)(WEIGHTS, X)
    with compilations() as compiled:
        got = [fast(WEIGHTS, X) for _ in range(3)]
    assert_same(got, [expected] * 3)
    assert is_cut(fast) and len(compiled) <= 3
    assert_same(fast.lower(WEIGHTS, X).compile()(WEIGHTS, X), expected)
    assert_same(*(jax.grad(lambda x, f=f: f(WEIGHTS, x).sum())(X) for f in (fast, jax.jit(stack))))


@pytest.mark.parametrize("donated", [pytest.param((), marks=pytest.mark.sweep), (0, 1)])
def test_a_training_step_in_blocks(donated):
    rule = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.01, 0.9))
    ours, theirs = ((m := Deep(nnx.Rngs(0), 8, 10), nnx.Optimizer(m, rule, wrt=nnx.Param)) for _ in range(2))
    step = functools.partial(training_step, lambda model, x: (model(x) ** 2).mean())
    fast, plain = td.jit(step(td.value_and_grad), donate_argnums=donated), nnx.jit(step(nnx.value_and_grad))
    for _ in range(2):
        before = ours[0].blocks[5].layers[1].kernel.get_value()
        assert_same(fast(*ours, X), plain(*theirs, X))
    assert_same_state(ours, theirs, 1e-4)
    assert is_cut(fast) and before.is_deleted() == bool(donated)


def test_a_donated_array_lasts_until_its_last_block():
    fn = lambda weights, first: stack(weights, first, lambda x, w, _: jnp.tanh(x @ w) + first)
    fast = td.jit(fn, donate_argnums=1)
    assert_same(fast(WEIGHTS, jnp.copy(X)), jax.jit(fn)(WEIGHTS, X))
    assert is_cut(fast)


@pytest.mark.parametrize(
    "block",
    [
        lambda x, w, number: jnp.tanh(x @ w) * (1 + number / 50),
        lambda x, w, number: jax.debug.callback(lambda: None) or jnp.tanh(x @ w),
    ],
)
def test_blocks_with_their_own_constants_or_with_effects_stay_one_program(block):
    fast = td.jit(fn := functools.partial(stack, block=block))
    assert_same(fast(WEIGHTS, X), jax.jit(fn)(WEIGHTS, X))
    assert not is_cut(fast)


def test_small_repeats_are_joined_until_few_blocks_are_left(monkeypatch):
    monkeypatch.setattr(repeats, "WORK_PER_OVERHEAD", 20)
    fast, weights = td.jit(stack), [normal(8, 8, seed=seed) / 9 for seed in range(44)]
    assert_same(fast(weights, X), jax.jit(stack)(weights, X))
    assert "11 x 12 nodes" in fast.explain()


def test_a_short_graph_stays_whole_if_its_blocks_would_do_less_than_their_calls_cost(monkeypatch):
    monkeypatch.setattr(repeats, "_ALWAYS_NODES", 6000)
    for width, is_worthwhile in ((8, False), (512, True)):
        fast, weights = td.jit(stack), [normal(width, width, seed=seed) / width for seed in range(12)]
        fast(weights, normal(width, width))
        assert is_cut(fast) == is_worthwhile


def test_each_result_has_a_buffer_of_its_own():
    fast = td.jit(lambda weights, x: (weights[0], y := stack(weights, x), y, 2.0))
    weight, first, second, _ = results = fast(WEIGHTS, X)
    assert_same(results, jax.jit(fast.__wrapped__)(WEIGHTS, X))
    for each in (weight, first):
        jax.jit(jnp.negative, donate_argnums=0)(each)
    assert is_cut(fast) and not WEIGHTS[0].is_deleted() and not second.is_deleted()


def test_a_mask_of_which_each_block_takes_a_row_is_never_built_whole():
    def fn(weights, x, places):
        mask = jnp.tril(jnp.ones((2**16, 2**16), bool))
        row = lambda number: jax.lax.dynamic_slice(mask, (places[number], 0), (1, 8))
        return stack(weights, x, lambda x, w, number: jnp.where(row(number), jnp.tanh(x @ w), x))

    fast, places = td.jit(fn), [jnp.int32(number % 8) for number in range(len(WEIGHTS))]
    expected = stack(WEIGHTS, X, lambda x, w, n: jnp.where(jnp.arange(8) <= n % 8, jnp.tanh(x @ w), x))
    assert_same(fast(WEIGHTS, X, places), expected)
    groups = fast.debug_state().plans[0].groups
    assert is_cut(fast) and max(var.aval.size for each in groups for var in each.graph.outputs) <= X.size
