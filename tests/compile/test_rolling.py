"""Unrolled Python loops, evaluated as scans."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_same, normal, picker, seeds
from jax import lax

import tracedispatch as td
from tracedispatch.compile import rolling

STEPS = 40
XS, W = normal(STEPS, 3, 4), normal(4, 4, seed=1) / 2


@pytest.fixture(autouse=True)
def small_bodies_count(monkeypatch):
    monkeypatch.setattr(rolling, "MIN_NODES", 32)
    monkeypatch.setattr(rolling, "_NODES_PER_INPUT", 0)


def scans(fast):
    return [int(length) for length in re.findall(r"loop: +(\d+) x", fast.explain())]


def indexed(w, xs):
    h, outputs = jnp.zeros((3, 4)), []
    for t in range(STEPS):
        outputs.append(h := jnp.tanh(h @ w + xs[t]))
    return jnp.stack(outputs)


def iterated(w, xs):
    h, total = xs[0], 0.0
    for x in xs[::-1]:
        h = jax.nn.softmax(h @ w + x)
        total += (h**2).sum()
    return total


def diffusing(w, xs):
    u = xs[0]
    for t in range(STEPS):
        u = u + w[0, 0] * (jnp.roll(u, 1) - u) / 4 + 0.1 * jnp.sin(u + 0.3 * t)
    return u


def leapfrog(w, xs):
    before, now = xs[0], xs[1]
    for _ in range(STEPS):
        before, now = now, 2 * now - before - 0.01 * jnp.sin(now @ w)
    return before + now


def filling(w, xs):
    h, history = xs[0], jnp.zeros_like(xs)
    for t in range(STEPS):
        history = history.at[t].set(h := jnp.sin(h @ w + xs[t, 0]))
    return history


def there_and_back(w, xs):
    states = [xs[0]]
    for _ in range(STEPS):
        states.append(jnp.cos(states[-1] @ w))
    h = xs[1]
    for state in reversed(states):
        h = jnp.tanh(h * state + 1)
    return h


def noisy(w, xs):
    h, key = xs[0], jax.random.key(0)
    for _ in range(STEPS):
        key, own = jax.random.split(key)
        h = jnp.tanh(h @ w) + jax.random.normal(own, h.shape)
    return h


def in_a_scan(w, xs):
    return lax.scan(lambda h, _: (diffusing(w, [h]), None), xs[0], None, 5)[0]


def in_a_checkpoint(w, xs):
    return jax.checkpoint(diffusing)(w, xs)


LOOPS = [indexed, iterated, diffusing, leapfrog, filling, there_and_back, noisy, in_a_scan, in_a_checkpoint]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_and_its_gradient_become_scans(loop):
    fast = td.jit(loop)
    assert_same(fast(W, XS), loop(W, XS), 1e-4)
    assert scans(fast), fast.explain()
    loss = lambda w, xs: jnp.sin(loop(w, xs)).sum()
    expected = jax.value_and_grad(loss, (0, 1))(W, XS)
    for differentiate in (jax.value_and_grad, td.value_and_grad):
        fast = td.jit(differentiate(loss, (0, 1)))
        assert_same(fast(W, XS), expected, 2e-4)
        # JAX has made each residual of the outer scan an operand of its own.
        assert len(scans(fast)) >= 2 or loop is in_a_scan, fast.explain()


def test_flaxs_cell_in_a_python_loop():
    def loss(cell, xs):
        carry = (jnp.zeros((3, 4)),) * 2
        for x in xs:
            carry, y = cell(carry, x)
        return (y**2).sum()

    cell, fast = nnx.LSTMCell(4, 4, rngs=nnx.Rngs(0)), td.jit(nnx.grad(loss))
    assert_same(fast(cell, XS), nnx.grad(loss)(cell, XS), 1e-4)
    assert len(scans(fast)) == 2


@pytest.mark.parametrize(
    "step",
    [
        lambda h, w, t, others: jnp.tanh(h @ others[t]),  # each has weights of its own
        lambda h, w, t, others: jnp.tanh(h @ w) ** (t + 1),
        lambda h, w, t, others: jax.debug.callback(lambda: None) or jnp.tanh(h @ w),
    ],
)
def test_what_is_no_loop_is_left_alone(step):
    def f(h, w, others):
        for t in range(STEPS):
            h = step(h, w, t, others) + 0.5
        return h

    args, fast = (XS[0], W, [W * (1 - t / 99) for t in range(STEPS)]), td.jit(f)
    assert_same(fast(*args), jax.jit(f)(*args), 1e-4)
    assert not scans(fast)


@pytest.mark.optimised
def test_pointwise_steps_on_a_large_array_stay_one_pass():
    def newton(a):
        x = a
        for _ in range(STEPS):
            x = (x + a / x) / 2
        return x

    for size, is_rolled in ((8, True), (2**14, False)):
        fast = td.jit(newton)
        assert_same(fast(a := jnp.arange(1.0, size + 1)), jnp.sqrt(a))
        assert bool(scans(fast)) == is_rolled


def test_each_iteration_keeps_its_own_derivative_rule():
    def scaled_gradient(factor):
        same = jax.custom_jvp(lambda x: x)
        same.defjvps(lambda tangent, *_: tangent * factor)
        return same

    def f(x):
        for t in range(STEPS):
            x = scaled_gradient(1 + t / 50)(jnp.sin(x)) + 0.1
        return x

    fast = td.jit(f)
    assert_same(fast(x := jnp.float32(0.1)), f(x))
    assert scans(fast)
    assert_same(jax.grad(fast)(x), jax.grad(f)(x))


PARTS = [
    lambda s, t, w, xs: jnp.tanh(s[-1] @ w),
    lambda s, t, w, xs: s[-1] / 2 + s[-2] / 3,
    lambda s, t, w, xs: jnp.sin(s[-1]) - s[max(-len(s), -7)] / 4,
    lambda s, t, w, xs: s[-1] / 2 + xs[t],
    lambda s, t, w, xs: s[-1] * jnp.cos(xs[t * 7 % STEPS, :, :1]),
    lambda s, t, w, xs: s[-1] / 2 + xs[t // 2] @ w,
    lambda s, t, w, xs: jnp.cos(s[-1] + t / 7),
    lambda s, t, w, xs: s[-1] + np.arange(4.0) * t / 99,
    lambda s, t, w, xs: jnp.sin(s[-1] + s[2]) if len(s) > 2 else s[-1],
    lambda s, t, w, xs: s[-1] - s[-1].max(1, keepdims=True) / 2,
    lambda s, t, w, xs: jnp.sin(s[-1]) if t % 2 else jnp.cos(s[-1]),
    lambda s, t, w, xs: s[-1] * 0.9 if t != 5 else -s[-1],
    lambda s, t, w, xs: s[-1].at[t % 3].add(s[-1][(t + 1) % 3] / 3),
    lambda s, t, w, xs: jnp.roll(s[-1], 1, 1),
    lambda s, t, w, xs: lax.cond(xs[t, 0, 0] > 0, jnp.sin, jnp.tanh, s[-1]),
]


@pytest.mark.optimised
@pytest.mark.parametrize("seed", seeds(8, 120))
def test_a_generated_loop(seed, monkeypatch):
    monkeypatch.setattr(rolling, "MIN_ITERATIONS", 6)
    _, pick = picker(seed)
    parts, length = [pick(*PARTS) for _ in range(pick(2, 3))], pick(17, 20, 24)
    kept = pick(slice(-1, None), slice(-3, None), slice(None), slice(None, None, 4), slice(9, 10))

    def f(w, xs):
        states = [xs[0], xs[1]]
        for t in range(length):
            for part in parts:
                states.append(part(states, t, w, xs))
        return sum(jnp.sin(state).sum() for state in states[kept]), states[kept]

    with jax.enable_x64(True):
        args = W.astype(float), XS.astype(float)
        assert_same(td.jit(f)(*args), f(*args), 1e-8)
        differentiate = pick(jax.grad, td.grad)
        assert_same(td.jit(differentiate(f, (0, 1), True))(*args), jax.grad(f, (0, 1), True)(*args), 1e-8)
