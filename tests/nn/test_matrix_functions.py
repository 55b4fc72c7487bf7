"""SAFE's gradients of matrix functions, against finite differences in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from jax import lax

import tracedispatch as td
from tracedispatch.autodiff.gradients import SAFE


@pytest.fixture(autouse=True)
def _in_float64():
    with jax.enable_x64():
        yield


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def with_spectrum(values, shape=None):
    """Symmetric, unless it is given a shape."""
    left, right = (
        np.linalg.qr(random(n, n, seed=n))[0][:, : len(values)] for n in shape or [len(values)] * 2
    )
    return left * values @ (right[::-1] if shape else right).T


def by_eigh(join):
    return lambda a: join(*jnp.linalg.eigh(a))


def by_svd(join):
    return lambda a: join(*jnp.linalg.svd(a, full_matrices=False))


def spectral(f):
    return by_eigh(lambda w, v: (v * f(w)[..., None, :]) @ v.mT)


def weighted(fn):
    return lambda a: ((y := fn(a)) * random(*y.shape, seed=1).astype(y.dtype)).sum()


def differences(loss, a, h=1e-5):
    steps = h * np.eye(a.size).reshape(-1, *a.shape)
    values = jax.jit(lambda steps: lax.map(lambda step: loss(a + step) - loss(a - step), steps))(steps)
    return values.reshape(a.shape) / (2 * h)


def check(fn, *matrices, tolerance=1e-7):
    loss = weighted(fn)
    gradient = td.jit(td.grad(loss, table=SAFE))
    for a in matrices:
        expected = differences(loss, a)
        assert np.isfinite(expected).all()
        assert_same(gradient(a), expected, tolerance)


ROOT = spectral(jnp.sqrt)
DATA = random(5, 3, seed=2)
REPEATS = [
    np.diag([4.0, 4, 9]),
    np.eye(3),
    *(with_spectrum([2, 2 + gap, 5]) for gap in (0, 1e-13, 1e-9, 1e-5, 1)),
]
FORMS = {
    "root": ROOT,
    "logarithm by diag": by_eigh(lambda w, v: v @ jnp.diag(jnp.log(w)) @ v.T),
    "inverse root": by_eigh(lambda w, v: (v / jnp.sqrt(w + 1e-3)) @ v.T),
    "einsum": by_eigh(lambda w, v: jnp.einsum("ij,j,kj->ik", v, w**0.3, v)),
    "from the right": by_eigh(lambda w, v: v @ (jnp.exp(w)[:, None] * v.T)),
    "whitening": by_eigh(lambda w, v: DATA @ v @ jnp.diag(lax.rsqrt(w)) @ v.T),
    "Mahalanobis": by_eigh(lambda w, v: ((DATA @ v) ** 2 / w).sum(-1)),
    "after a test": spectral(lambda w: jnp.where(w > 1e-6 * w.max(), 1 / w, 0)),
    "with its determinant": by_eigh(lambda w, v: (v * jnp.log(w)) @ v.T + jnp.log(w).sum()),
    "softmax": spectral(jax.nn.softmax),
    "a factor": by_eigh(lambda w, v: (b := v * w**0.25) @ b.T),
    "two functions": by_eigh(lambda w, v: (v * w**0.5) @ v.T + (v / w) @ v.T),
    "nested": lambda a: ROOT(ROOT(a) @ a @ ROOT(a)),
    "jitted": jax.jit(spectral(jax.nn.softplus)),
    "checkpointed": jax.checkpoint(ROOT),
    "in a scan": lambda a: lax.scan(lambda x, _: (ROOT(x), None), a, length=2)[0],
    "mapped": lambda a: jax.vmap(ROOT)(jnp.stack([a, a + np.diag([0.0, 1, 3])])),
    "by SciPy's name": lambda a: (lambda w, v: (v * jnp.sin(w)) @ v.T)(*jax.scipy.linalg.eigh(a)),
    "by a Hermitian SVD": lambda a: (lambda u, s, vh: (u / s) @ vh)(*jnp.linalg.svd(a, hermitian=True)),
}
QUICK = ("root", "whitening", "after a test", "in a scan", "mapped")


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.sweep) for name in FORMS]
)
def test_at_and_near_repeated_eigenvalues(name):
    check(FORMS[name], *REPEATS)


def test_an_entry_of_a_square_root_in_float32():
    a, entry = jnp.diag(jnp.array([4, 4, 9], jnp.float32)), lambda a: ROOT(a)[0, 1]
    expected = np.float32([[0, 0.125, 0], [0.125, 0, 0], [0, 0, 0]])
    with jax.enable_x64(False):
        assert_same(td.grad(entry, table=SAFE)(a), expected)
        assert_same(jax.jit(jax.grad(td.with_gradients(entry, SAFE)))(a), expected)
        assert_same(jax.vmap(td.grad(entry, table=SAFE))(a[None])[0], expected)
        assert np.isnan(td.grad(entry)(a)).any()


def test_float32_is_accurate_at_every_gap():
    loss = weighted(spectral(jnp.log))
    gradient = td.jit(td.grad(loss, table=SAFE))
    for gap in (0, *10.0 ** np.arange(-7, 0)):
        a = with_spectrum([2, 2 + gap, 5])
        assert_same(gradient(a.astype("float32")), differences(loss, a).astype("float32"), 2e-4)


def test_small_values_that_are_far_apart_for_the_function_keep_their_quotient():
    a, loss = np.diag([1e-9, 3e-9, 1]), weighted(spectral(jnp.log))
    assert_same(td.grad(loss, table=SAFE)(a), jax.grad(loss)(a), 1e-9)


@pytest.mark.parametrize(
    ("fn", "values"),
    [
        (spectral(lambda w: jnp.sqrt(jnp.maximum(w, 0))), [-1, -1, 4]),
        (spectral(lambda w: w * (w > 0)), [-1, 2, 2]),
        (by_eigh(lambda w, v: v[:, -1:] @ v[:, -1:].T), [1, 1, 3]),
        (spectral(jnp.exp), [0, 0, 0]),
    ],
)
def test_clamps_and_projections(fn, values):
    check(fn, np.diag(np.float64(values)), with_spectrum(values))


@pytest.mark.parametrize("shape", [(3, 3), (5, 3), (3, 4)])
def test_at_and_near_repeated_singular_values(shape):
    near = [with_spectrum([2, 2 + gap, 5], shape) for gap in (0, 1e-10, 1e-5, 1)]
    check(by_svd(lambda u, s, vh: u @ vh), np.eye(*shape), *near)
    deficient = [np.eye(*shape) * (np.arange(shape[1]) == 0), with_spectrum([3, 0, 0], shape)]
    check(by_svd(lambda u, s, vh: u @ jnp.diag(jnp.tanh(s)) @ vh), np.eye(*shape), *near, *deficient)


def test_the_other_operands_get_their_gradients():
    loss = weighted(lambda x: by_eigh(lambda w, v: x @ v / jnp.sqrt(w + x[0, 0] ** 2) @ v.T)(x.T @ x))
    x = with_spectrum([2, 2, 3], (5, 3))
    assert_same(td.grad(loss, table=SAFE)(x), differences(loss, x), 1e-7)


@pytest.mark.parametrize(
    "fn",
    [
        by_eigh(lambda w, v: v),
        by_eigh(lambda w, v: v[:, :1] @ v[:, :1].T),
        by_eigh(lambda w, v: v.T @ random(3, 3) @ v),
        spectral(lambda w: w * np.arange(3)),
        spectral(lambda w: (w - 4) * np.arange(3)),
        spectral(lambda w: jnp.sqrt(w - 4)),
        by_svd(lambda u, s, vh: u @ vh.T),
    ],
)
def test_no_derivative_is_made_up(fn):
    assert not np.isfinite(td.grad(weighted(fn), table=SAFE)(np.diag([4.0, 4, 9]))).all()


def test_the_polar_factor_of_a_singular_matrix_has_no_derivative():
    found = td.grad(weighted(by_svd(lambda u, s, vh: u @ vh)), table=SAFE)(np.diag([1.0, 0, 0]))
    assert not np.isfinite(found).all()


def test_a_function_of_the_values_that_cannot_be_seen_is_not_taken_for_a_constant():
    own = jax.custom_jvp(lambda x: x**0.5)
    own.defjvps(lambda t, y, x: t / (2 * y))
    twice = lambda a: by_eigh(lambda w, v: (v * jnp.sqrt(jnp.linalg.eigvalsh(a))) @ v.T)(a)
    for fn in (spectral(own), twice):
        assert not np.isfinite(td.grad(weighted(fn), table=SAFE)(np.diag([4.0, 4, 9]))).all()
        check(fn, with_spectrum([2, 2.001, 5]), tolerance=1e-6)


def test_a_matrix_with_no_cotangent_gets_zero_and_second_derivatives_stay():
    found = td.grad(lambda a: ROOT(a)[1, 0, 1], table=SAFE)(np.stack([-np.eye(2), 4 * np.eye(2)]))
    assert_same(found, np.array([np.zeros((2, 2)), [[0, 0.125], [0.125, 0]]]))
    a, loss = with_spectrum([1, 2, 5]), weighted(ROOT)
    assert_same(jax.jvp(td.grad(loss, table=SAFE), [a], [a]), jax.jvp(jax.grad(loss), [a], [a]), 1e-9)
    twice = lambda grad: grad(weighted(grad(loss)))(a)
    assert_same(twice(lambda fn: td.grad(fn, table=SAFE)), twice(jax.grad), 1e-9)


def test_it_is_recognised_for_its_formula_alone():
    (compiled := td.jit(ROOT))(np.eye(2))
    assert "nn::matrix_function" not in compiled.explain() + str(td.trace(ROOT, np.eye(2)))
