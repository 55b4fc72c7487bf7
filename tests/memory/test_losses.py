"""A wide product and the cross-entropy after it, run in chunks."""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_same, memory, normal
from jax import lax

import tracedispatch as td

ROWS, WIDTH, CLASSES = 1031, 24, 4099  # primes, so that no chunk divides them
PARAMS = {"w": normal(WIDTH, CLASSES) / 4, "b": normal(CLASSES, seed=1), "x": normal(ROWS, WIDTH, seed=2)}
LABELS = jax.random.randint(jax.random.key(0), (ROWS,), 0, CLASSES)
WEIGHTS = jnp.abs(normal(ROWS, seed=3))
LOGITS_BYTES = 4 * ROWS * CLASSES
integer = optax.softmax_cross_entropy_with_integer_labels


def logits(p):
    return p["x"] @ p["w"]


def smoothed(p, y):
    return optax.softmax_cross_entropy(logits(p), optax.smooth_labels(jax.nn.one_hot(y, CLASSES), 0.1)).mean()


def masked(p, y):
    is_kept = y % 3 > 0
    return jnp.where(is_kept, integer(logits(p), jnp.where(is_kept, y, 0)), 0).sum() / is_kept.sum()


def z_loss(p, y):
    z = logits(p)
    return (integer(z, y) + 1e-2 * jax.nn.logsumexp(z, -1) ** 2).mean()


def tied(p, y):
    table = p["w"].T
    return integer(jnp.tanh(table[y[::-1]] + p["x"]) @ table.T, y).mean()


def batched(p, y):
    z = jnp.einsum("btd,dv->btv", p["x"][:1030].reshape(2, 515, WIDTH), p["w"])
    return integer(z[:, :-1], y[:1030].reshape(2, 515)[:, 1:]).mean()


def with_accuracy(p, y):
    z = logits(p)
    return integer(z, y).mean() + (z.argmax(-1) == y).mean()


LOSSES = {
    "integer labels": lambda p, y: integer(logits(p), y).mean(),
    "dense labels": lambda p, y: optax.softmax_cross_entropy(logits(p), jax.nn.one_hot(y, CLASSES)).mean(),
    "by hand": lambda p, y: -jax.nn.log_softmax(logits(p))[jnp.arange(ROWS), y].mean(),
    "a bias": lambda p, y: integer(logits(p) + p["b"], y).mean(),
    "smoothing": smoothed,
    "a mask": masked,
    "weights": lambda p, y: integer(logits(p), y) @ WEIGHTS / WEIGHTS.sum(),
    "a z-loss": z_loss,
    "a soft cap": lambda p, y: integer(3 * jnp.tanh(logits(p) / 3), y).mean(),
    "tied": tied,
    "shifted in a batch": batched,
    "with its accuracy": with_accuracy,
    "a function of the mean": lambda p, y: jnp.exp(integer(logits(p), y).mean() / 8),
}


def check(fn, *args, ours=None, tolerance=2e-5):
    fast = td.jit(ours or fn)
    assert_same(fast(*args), jax.jit(fn)(*args), tolerance)
    return fast


@pytest.mark.parametrize("differentiate", [jax.value_and_grad, td.value_and_grad], ids=["jax", "td"])
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_the_logits_never_exist_whole(loss, differentiate):
    fast = check(jax.value_and_grad(loss), PARAMS, LABELS, ours=differentiate(loss))
    assert "in chunks of up to" in fast.explain()
    assert memory(fast, PARAMS, LABELS).temporary < LOGITS_BYTES


@pytest.mark.parametrize(("rows", "width", "size"), [(2048, 64, 128), (2048, 512, 256), (1024, 512, 128)])
def test_chunks_are_larger_where_the_weights_outweigh_them(rows, width, size):
    params = {"x": jnp.ones((rows, width)), "w": jnp.ones((width, 4096))}
    fast = td.jit(jax.grad(lambda p, y: integer(logits(p), y).mean()))
    fast.lower(params, jnp.arange(rows))
    assert f"in chunks of up to {size} " in fast.explain()


def test_without_a_gradient():
    fast = check(lambda p, y: integer(logits(p), y), PARAMS, LABELS)
    assert memory(fast, PARAMS, LABELS).temporary < LOGITS_BYTES / 2


@pytest.mark.optimised
def test_in_bfloat16_it_is_as_near_to_float32_as_jax_is():
    step = jax.grad(lambda p, y: integer(logits(p).astype(jnp.float32), y).mean())
    narrow = jax.tree.map(lambda x: x.astype(jnp.bfloat16), PARAMS)
    exact = jax.jit(step)(jax.tree.map(lambda x: x.astype(jnp.float32), narrow), LABELS)["w"]
    fast = td.jit(step)
    ours, plain = (jnp.linalg.norm(each(narrow, LABELS)["w"] - exact) for each in (fast, jax.jit(step)))
    assert "in chunks" in fast.explain()
    assert ours < 1.5 * plain


@pytest.mark.optimised
def test_nan_and_labels_out_of_range_stay_in_their_rows():
    p = PARAMS | {"x": PARAMS["x"].at[200, 0].set(jnp.nan)}
    labels = LABELS.at[0].set(-1).at[1030].set(CLASSES)

    def rows(p, y):
        losses, pull_back = jax.vjp(lambda x: integer(x @ p["w"], y), p["x"])
        return losses, pull_back(WEIGHTS)

    assert "in chunks" in check(rows, p, labels).explain()


@pytest.mark.optimised
def test_in_a_loop_over_microbatches():
    step = jax.grad(LOSSES["integer labels"])
    fast = check(lambda p, ys: lax.map(lambda y: step(p, y), ys), PARAMS, LABELS + jnp.arange(-9, 0)[:, None])
    assert "in chunks" in fast.explain()


def test_it_can_still_be_differentiated_from_outside():
    loss = LOSSES["a z-loss"]
    assert_same(jax.grad(td.jit(loss))(PARAMS, LABELS), jax.grad(loss)(PARAMS, LABELS), 2e-5)


def test_a_custom_derivative_holds_from_outside():
    @jax.custom_jvp
    def flipped(z):
        return z

    flipped.defjvp(lambda zs, ts: (zs[0], -ts[0]))
    loss = lambda p, y: integer(flipped(logits(p)), y).mean()
    assert_same(jax.grad(td.jit(loss))(PARAMS, LABELS), jax.grad(loss)(PARAMS, LABELS), 2e-5)


@pytest.mark.parametrize(
    "fn",
    [
        lambda p, y: (integer(z := logits(p), y).mean(), z),
        lambda p, y: jnp.square(logits(p)).mean(),
        lambda p, y: integer(p["x"][:100] @ p["w"], y[:100]).mean(),
    ],
    ids=["the logits are returned", "another loss", "few rows"],
)
def test_what_is_left_whole(fn):
    assert "in chunks" not in check(fn, PARAMS, LABELS).explain()


@pytest.mark.parametrize("differentiate", [jax.grad, td.grad], ids=["jax", "td"])
def test_a_gradient_without_its_loss(differentiate):
    loss = LOSSES["integer labels"]
    assert "in chunks" in check(jax.grad(loss), PARAMS, LABELS, ours=differentiate(loss)).explain()
