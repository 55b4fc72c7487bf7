"""Rows for other libraries' loops of small operators, where `td.jit` must at least not lose."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from tracedispatch.bench.contenders import on_arrays
from tracedispatch.bench.kernels import normal
from tracedispatch.bench.runner import Contenders, Row


def _uncounted(fn: Callable[..., Any], *args: Any) -> Contenders:
    """Without FLOPs: to learn how often each loop repeats, a profile would run them operator by operator."""
    return {name: each._replace(profile=None) for name, each in on_arrays(fn, *args).items()}


def _diffrax() -> Contenders:
    import diffrax  # type: ignore[import-not-found]

    def loss(weights: list[Array], start: Array) -> Array:
        field = diffrax.ODETerm(lambda t, y, _: jnp.tanh(y @ weights[0] / 4) @ weights[1] / 8)
        steps = diffrax.PIDController(1e-4, 1e-6)
        solved = diffrax.diffeqsolve(field, diffrax.Tsit5(), 0.0, 3.0, 0.1, start, stepsize_controller=steps)
        return jnp.square(solved.ys).mean()

    *weights, start = normal((16, 64), (64, 16), (32, 16))
    return _uncounted(jax.value_and_grad(loss), weights, start)


def _logistic_loss(weights: Array, x: Array) -> Array:
    return (
        optax.sigmoid_binary_cross_entropy(x @ weights, x[:, 0] + x[:, 1] > x[:, 2] ** 2).sum()
        + weights @ weights
    )  # type: ignore[no-any-return]


def _lbfgs() -> Contenders:
    def minimum(weights: Array, x: Array) -> Array:
        loss, solver = (lambda weights: _logistic_loss(weights, x)), optax.lbfgs()

        def step(_: Any, carry: Any) -> Any:
            weights, state = carry
            value, slope = optax.value_and_grad_from_state(loss)(weights, state=state)
            updates, state = solver.update(slope, state, weights, value=value, grad=slope, value_fn=loss)
            return optax.apply_updates(weights, updates), state

        return loss(lax.fori_loop(0, 10, step, (weights, solver.init(weights)))[0])

    return _uncounted(minimum, jnp.zeros(100), *normal((2000, 100)))


def _blackjax() -> Contenders:
    import blackjax  # type: ignore[import-not-found]

    def last_density(key: Array, x: Array) -> Array:
        sampler = blackjax.hmc(lambda weights: -_logistic_loss(weights, x), 0.01, jnp.ones(x.shape[1]), 10)
        step = lambda state, key: (sampler.step(key, state)[0], None)
        return lax.scan(step, sampler.init(jnp.zeros(x.shape[1])), jax.random.split(key, 20))[0].logdensity  # type: ignore[no-any-return]

    return _uncounted(last_density, jax.random.key(0), *normal((1000, 25)))


def missing() -> str | None:
    """Why these rows cannot run."""
    is_there = all(map(importlib.util.find_spec, ("diffrax", "blackjax")))
    return None if is_there else "the solver- rows need the packages diffrax and blackjax"


ROWS = (
    Row("solver-diffrax", "the gradient of an adaptive solve of a neural ODE", _diffrax),
    Row("solver-lbfgs", "10 steps of Optax's L-BFGS on a logistic regression", _lbfgs),
    Row("solver-blackjax", "20 steps of BlackJAX's HMC on a logistic regression", _blackjax),
)
