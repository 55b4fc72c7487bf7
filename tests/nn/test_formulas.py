"""Every formula against JAX's gradient and against finite differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from helpers import assert_same, normal
from jax import lax
from jax.sharding import PartitionSpec as P

import tracedispatch as td
from tracedispatch.autodiff.table import layers
from tracedispatch.dispatch.kinds import ROUNDING
from tracedispatch.nn.activations import operators as activations

nn, DEFAULT, SAFE = td.ops.nn, td.gradients.DEFAULT, td.gradients.SAFE
MASK, LABELS = np.array([True, False, True]), np.array([2, 0])
ONE, TWO = [[(2, 3)], [()], [(0, 2)]], [[(2, 3), (1, 3)], [(), (3,)], [(), ()], [(2, 0), (2, 1)]]
ROWS, IMAGES = [[(2, 3)], [(2, 1)], [(0, 3)]], [[(2, 5, 4, 3)], [(0, 5, 4, 3)]]
UNARY = """neg abs square sqrt rsqrt cbrt exp exp2 expm1 log log1p sin cos tan asin acos atan sinh cosh tanh
asinh atanh logistic erf erfc erf_inv lgamma digamma bessel_i0e bessel_i1e floor ceil round sign"""
CHANNELS_LAST = ("NWC", "WIO", "NWC")


def positive(x):
    return x @ x.T + jnp.eye(len(x), dtype=x.dtype)


def root(x):
    w, v = jnp.linalg.eigh(positive(x))
    return (v * jnp.sqrt(w)) @ v.T


def with_rows(fn, *more):
    return fn, [[shape, *[shape[-1:]] * len(more)] for (shape,) in ROWS]


# For each operator, a function that calls it and the shapes to try. Arguments lie between 0.2 and 0.9.
CASES = {
    **{name: (getattr(lax, name), ONE) for name in UNARY.split()},
    **{
        name: (getattr(lax, name), TWO)
        for name in ["add", "sub", "mul", "div", "rem", "max", "min", "pow", "atan2"]
    },
    "acosh": (lambda x: lax.acosh(x + 1), ONE),
    "integer_pow": (lambda x: x**3 + x**-2 + x**0, ONE),
    "add_any": (lambda x: jax.jvp(lambda y: y * y, (x,), (x,))[1], ONE),
    "clamp": (lambda x, low: lax.clamp(low, x, jnp.asarray(0.75, x.dtype)), [[(2, 3), (2, 3)], [(), ()]]),
    "select_n": (lambda x, y: jnp.where(MASK, x, y), TWO[:3]),
    "convert_element_type": (lambda x: x.astype(complex), ONE),
    "complex": (lax.complex, TWO),
    **{
        name: (lambda x, name=name: getattr(lax, name)(x * (2 + 1j)), ONE)
        for name in ("real", "imag", "conj")
    },
    "copy": (jnp.copy, ONE),
    "broadcast_in_dim": (lambda x: jnp.broadcast_to(x, (2, *x.shape)), ONE),
    "reshape": (lambda x: x.reshape(x.size), ONE),
    "squeeze": (lambda x: x[None].squeeze(0), ONE),
    "transpose": (jnp.transpose, ROWS),
    "slice": (lambda x: lax.slice_in_dim(x, 0, None, 2, axis=1), ROWS),
    "rev": (jnp.flip, ROWS),
    "concatenate": (lambda x, y: jnp.concatenate([x, y, x]), [[(2, 3), (1, 3)], [(0,), (2,)]]),
    "split": (lambda x: jnp.split(x, [1], axis=1)[0], ROWS),
    "stack": (lambda x: jnp.stack([x, x * x]), ONE),
    "unstack": (lambda x: jnp.unstack(x, axis=1)[0], ROWS),
    "tile": (lambda x: jnp.tile(x, (2, 1)), ROWS),
    "pad": (lambda x, y: lax.pad(x, y, [(1, 0, 1), (-1, 2, 0)]), [[(2, 3), ()], [(0, 3), ()]]),
    "gather": (lambda x: x.at[np.array([1, 1, 9]), np.array([0, 0, -1])].get(mode="clip"), ROWS[:2]),
    "scatter-add": (lambda x, y: x.at[np.array([1, 1])].add(y), [[(2, 3), (3,)], [(2, 0), ()]]),
    "dynamic_slice": (lambda x: lax.dynamic_slice_in_dim(x, 7, 1, axis=1), ROWS),
    "dynamic_update_slice": (lambda x, y: lax.dynamic_update_slice(x, y, (1, 1)), [[(2, 3), (1, 2)]]),
    "dot_general": (jnp.matmul, [[(2, 3), (3, 4)], [(3,), (3,)], [(2, 1, 0), (2, 0, 3)]]),
    "conv_general_dilated": (
        lambda x, w: lax.conv_general_dilated(x, w, (2,), "SAME", None, (2,), CHANNELS_LAST, 2),
        [[(2, 7, 4), (3, 2, 6)], [(0, 7, 4), (3, 2, 6)]],
    ),
    **{
        f"reduce_{name}": (functools.partial(getattr(jnp, name), axis=1), ROWS)
        for name in ["sum", "max", "min", "prod"]
    },
    **{
        name: (functools.partial(getattr(lax, name), axis=1), ROWS)
        for name in ["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"]
    },
    **{
        f"reduce_window_{name}": (lambda x, how=how: lax.reduce_window(x, *how, (1, 2), (1, 1), "SAME"), ROWS)
        for name, how in (("sum", (0.0, lax.add)), ("max", (-np.inf, lax.max)), ("min", (np.inf, lax.min)))
    },
    "cholesky": (lambda x: jnp.linalg.cholesky(positive(x)), [[(3, 3)]]),
    "eigh": (lambda x: jnp.linalg.eigh(positive(x))[1] ** 4, [[(3, 3)]]),
    "svd": (lambda x: jnp.linalg.svd(x, compute_uv=False), [[(2, 3, 3)]]),
    "qr": (lambda x: jnp.linalg.qr(x)[1], [[(3, 3)]]),
    "lu": (lambda x: lax.linalg.lu(x)[0], [[(3, 3)]]),
    "triangular_solve": (lambda x, y: lax.linalg.triangular_solve(positive(x), y), [[(3, 3), (2, 3)]]),
    "custom_jvp_call": (jax.scipy.special.xlogy, TWO),
    **{op.name: (lambda x, op=op: op(x * 20 - 10), ONE) for op in activations.ALL},
    "nn::gelu": (lambda x: nn.gelu(x * 4 - 2) + nn.gelu(1 - x * 3, approximate=False), ONE),
    **{
        f"nn::{name}": (lambda x, name=name: getattr(nn, name)(x, axis=1), ROWS)
        for name in ["softmax", "log_softmax", "logsumexp", "mean", "var", "vector_norm"]
    },
    "nn::std": (lambda x: nn.std(x, (1,), ddof=1, keepdims=True), ROWS[::2]),
    "nn::hypot": (nn.hypot, TWO),
    "nn::layer_norm": with_rows(
        lambda x, w, b: (
            nn.layer_norm(x, w, b, epsilon=0.1) + nn.layer_norm(x, epsilon=0.2, fast_variance=False)
        ),
        1,
        2,
    ),
    "nn::matrix_function": (root, [[(3, 3)], [(2, 3)]]),
    "nn::rms_norm": with_rows(functools.partial(nn.rms_norm, epsilon=0.1), 1),
    "nn::batch_norm": with_rows(nn.batch_norm, 1, 2, 3, 4),
    "nn::dropout": (lambda x: nn.dropout(x, MASK, 0.25), ROWS[::2]),
    "nn::embedding": (
        lambda w: nn.embedding(w, np.array([[1, 1], [0, 5]]), mode="clip"),
        [[(2, 3)], [(2, 0)]],
    ),
    "nn::nll_loss": (lambda x: nn.nll_loss(x, LABELS), ROWS[:1]),
    "nn::softmax_cross_entropy": (
        lambda x, y: nn.softmax_cross_entropy(x, LABELS) * nn.softmax_cross_entropy(x, y),
        [[(2, 3), (2, 3)]],
    ),
    "nn::max_pool": (lambda x: nn.max_pool(x, (2, 3), (2, 1), "SAME"), IMAGES),
    "nn::avg_pool": (lambda x: nn.avg_pool(x, (2, 2), padding=[(1, 0), (0, 1)]), IMAGES),
    "nn::depthwise_conv": (
        lambda x, w: nn.depthwise_conv(x, w, (2, 1)),
        [[shape, (3, 2, 1, 6)] for (shape,) in IMAGES],
    ),
    "nn::rotary_embedding": (
        lambda x, cos, sin: (
            nn.rotary_embedding(x, cos, sin) * nn.rotary_embedding(x, sin, cos, interleaved=True)
        ),
        [[(2, 3, 4), (3, 2), (3, 2)], [(2, 4), (1, 4), (1, 4)], [(0, 2), (1,), (1,)]],
    ),
    "nn::attention": (
        lambda q, k, v, b: nn.attention(q, k, v, b, is_causal=True) + nn.attention(q, k, v, softcap=0.7),
        [[(2, 4, 3), (1, 5, 3), (2, 5, 2), (5,)], [(0, 3), (5, 3), (5, 2), ()]],
    ),
    "nn::attention_with_dropout": (
        lambda q, k, v, b: nn.attention_with_dropout(
            jnp.arange(5) != 1, q, k, v, b, is_causal=True, gain=1.25
        ),
        [[(2, 4, 3), (1, 5, 3), (2, 5, 2), (5,)]],
    ),
    "nn::experts": (
        lambda x, gates, *weights: nn.experts(gates > 0.5, x, gates, *weights, k=2),
        [[(5, 3), (5, 4), (4, 3, 2), (4, 3, 2), (4, 2, 3), (4, 2), (4, 2), (4, 3)]],
    ),
}
CASES = {name if "::" in name else f"lax::{name}": case for name, case in CASES.items()}
COMPLEX = """neg abs square sqrt rsqrt exp exp2 expm1 log log1p sin cos tan asin acos atan sinh cosh tanh
asinh acosh atanh logistic add sub mul div pow integer_pow select_n reshape concatenate pad gather dot_general
reduce_sum reduce_prod cumsum conv_general_dilated softmax logsumexp mean var std vector_norm silu"""


def own(table):
    return sorted(op.name for op in layers(table)[1])


FORMULAS = [
    pytest.param(table, name, id=f"{table}-{name}") for table in (DEFAULT, SAFE) for name in own(table)
]


def test_every_formula_has_a_case():
    assert {*own(DEFAULT), *own(SAFE)} == set(CASES)
    assert own(td.gradients.GUIDED) == ["nn::relu", "nn::relu6"]  # their cases are in test_tables.py
    assert own(td.gradients.STRAIGHT_THROUGH) == sorted(f"lax::{name}" for name in ROUNDING)


def uniform(shapes, dtype=float, seed=0):
    random = np.random.default_rng(seed).uniform
    values = [random(0.2, 0.9, shape) + 1j * random(0.2, 0.9, shape) for shape in shapes]
    return [jnp.asarray(value if dtype is complex else value.real, dtype) for value in values]


def watched(table, name):
    """A table with the same formula for this operator, and a list that grows when its closure is traced."""
    spy, used = td.GradientTable(), []

    @spy.formula(name)
    def formula(*args, **params):
        entry = next(e for e in layers(table)[1][td.ops[name]] if not e.when or e.when(*args, **params))
        result, backward = entry.formula(*args, **params)
        return result, lambda g: used.append(name) or backward(g)

    return spy, used


def check(fn, shapes, table, dtype=float):
    """To second order, along one direction."""
    loss = lambda args: jnp.sin(fn(*args) + 0.5).real.sum()

    def derivatives(grad, args):
        slope = lambda args: sum((g * step).real.sum() for g, step in zip(grad(loss)(args), steps))
        return grad(loss)(args), slope(args), grad(slope)(args)

    def everything(args):
        moved = lambda sign: [arg + sign * 1e-6 * step for arg, step in zip(args, steps)]
        difference = lambda f: jax.tree.map(lambda a, b: (a - b) / 2e-6, f(moved(1)), f(moved(-1)))
        ours = functools.partial(td.grad, table=table)
        return (
            derivatives(ours, args),
            derivatives(jax.grad, args),
            difference(loss),
            difference(jax.grad(loss)),
        )

    with jax.enable_x64():
        args, steps = uniform(shapes, dtype), uniform(shapes, dtype, seed=1)
        got, expected, first, second = jax.jit(everything)(args)
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
            assert a.dtype == b.dtype
            np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-11)
        for a, b in zip([got[1], *got[2]], [first, *second], strict=True):
            np.testing.assert_allclose(a, b, rtol=2e-6, atol=1e-7)


@pytest.mark.parametrize("name", own(DEFAULT)[::4])
def test_some_formulas_agree_with_jax_and_with_finite_differences(name):
    check(CASES[name][0], CASES[name][1][0], DEFAULT)


@pytest.mark.sweep
@pytest.mark.parametrize(("table", "name"), FORMULAS)
def test_a_formula_agrees_with_jax_and_with_finite_differences(table, name):
    fn, all_shapes = CASES[name]
    for shapes in all_shapes:
        check(fn, shapes, table)
    if name.split("::")[1] in COMPLEX.split():
        check(fn, all_shapes[0], table, complex)


@pytest.mark.parametrize("table", [DEFAULT, SAFE])
def test_every_case_reaches_its_formula(table):
    for name in own(table):
        (spy, used), (fn, (shapes, *_)) = watched(table, name), CASES[name]
        jax.eval_shape(td.grad(lambda args, fn=fn: fn(*args).real.sum(), table=spy), uniform(shapes))
        assert used, name


def sum_with_weights(y):
    return (y * (1 + np.arange(y.size).reshape(y.shape) % 3 / 2).astype(y.dtype)).sum().astype(float)


AWKWARD = np.array([0.0, 0.5, 0.5, 1.0, -1.0, 0.75, 3.0, -3.0, 6.0, -0.0, 40.0, -40.0])
NO_BFLOAT16 = ["complex", "real", "imag", "conj", "cholesky", "eigh", "svd", "qr", "lu", "triangular_solve"]
NO_BFLOAT16 += ["matrix_function"]


@pytest.mark.sweep
@pytest.mark.parametrize(("table", "name"), FORMULAS)
def test_kinks_ties_and_bfloat16(table, name):
    fn, (shapes, *_) = CASES[name]
    fn = td.ops[name] if td.ops[name] in activations.ALL else fn
    loss = lambda args: sum_with_weights(fn(*args).real)
    both = jax.jit(lambda args: (td.grad(loss, table=table)(args), jax.grad(loss)(args)))
    at_zero = table is SAFE and name in ("lax::atan2", "nn::hypot")  # where it differs on purpose
    for start in range(0, len(AWKWARD), 2):
        args = [jnp.asarray(np.resize(np.roll(AWKWARD, -start), shape), "float32") for shape in shapes]
        got, expected = both([arg + 2 * (arg == 0) for arg in args] if at_zero else args)
        if table is SAFE:
            got = [jnp.where(jnp.isfinite(b), a, b) for a, b in zip(got, expected)]
        assert_same(got, expected, 2e-5)
    if name.split("::")[1] not in NO_BFLOAT16:
        got, expected = both(uniform(shapes, jnp.bfloat16))
        for a, b in zip(got, expected):
            assert a.dtype == b.dtype
            np.testing.assert_allclose(a.astype(float), b.astype(float), rtol=0.04, atol=0.02)


@pytest.mark.optimised
def test_kinks_and_ties_are_jaxs():
    x = jnp.array([0.0, 0.0, -3.0, 6.0, 6.0, 1.0])
    clip, clamp = lambda x: jnp.clip(x, 0, 6), lambda x: lax.clamp(0.0, x, 6.0)
    for fn in (jnp.abs, jnp.max, jax.nn.relu, jax.nn.relu6, jax.nn.leaky_relu, clip, clamp):
        loss = lambda x, fn=fn: fn(x).sum()
        assert_same(jax.jit(td.grad(loss))(x), jax.jit(jax.grad(loss))(x))


@pytest.mark.parametrize("name", ["nn::gelu", "lax::exp"])
def test_the_check_catches_a_formula_that_is_slightly_off(name):
    table = td.GradientTable(parent=DEFAULT)

    @table.formula(name)
    def off(x, **params):
        y, backward = DEFAULT.lookup(name)(x, **params)
        return y, lambda g: backward(g * 1.001)

    with pytest.raises(AssertionError):
        check(CASES[name][0], CASES[name][1][0], table)


def test_complex_composites_take_jaxs_rules():
    check(nn.gelu, [(4,)], DEFAULT, complex)


def test_layer_norm_where_the_fast_variance_is_clamped():
    with jax.enable_x64():  # in float32, JAX's own gradient of such rows has only three good digits
        rows = 2.0**28 + jnp.stack([jnp.zeros(40), jnp.linspace(0, 2, 40)], axis=1)
        assert {-1, 0} <= set(jnp.sign((rows**2).mean(-1) - rows.mean(-1) ** 2).tolist())
        loss = lambda x: (nn.layer_norm(x, epsilon=0.1) * jnp.array([1.0, 3.0])).sum()
        assert_same(td.grad(loss)(rows), jax.grad(loss)(rows))


def test_a_weight_shared_by_the_shards_of_a_shard_map():
    def loss(x, weight):
        normalise = lambda rows: nn.layer_norm(rows, weight)
        return (
            jax.shard_map(normalise, mesh=programs.mesh(), in_specs=P("i"), out_specs=P("i"))(x) ** 3
        ).sum()

    args = normal(3, 4), normal(4)
    assert_same(
        td.grad(loss, (0, 1))(*args), jax.grad(lambda x, w: (nn.layer_norm(x, w) ** 3).sum(), (0, 1))(*args)
    )


@pytest.mark.parametrize("fn", [jax.nn.gelu, nn.layer_norm, jax.nn.softmax, jnp.tanh])
def test_the_gradient_of_a_weakly_typed_array_has_jaxs_type(fn):
    loss, x = lambda x: (fn(x) ** 2).sum(), jnp.full(3, 0.5)
    assert jax.typeof(jax.jit(td.grad(loss))(x)) == jax.typeof(jax.jit(jax.grad(loss))(x))
