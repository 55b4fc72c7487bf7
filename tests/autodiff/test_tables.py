"""The tables that come with the package, and which formula a call gets."""

import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from flax import nnx
from helpers import assert_same, normal
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import tracedispatch as td
from tracedispatch.autodiff.gradients import DEFAULT, GUIDED, SAFE, STRAIGHT_THROUGH

X, INF, NAN = jnp.array([1.0, 1.0, -1.0]), np.inf, np.nan
WEIGHTS = jnp.array([2.0, -3.0, 5.0])


def gradient(fn, x, table):
    """Which is the same eagerly, compiled, and by plain JAX."""
    x = jnp.asarray(x, float)
    found = td.grad(fn, table=table)(x)
    assert_same(td.jit(td.grad(fn, table=table))(x), found)
    assert_same(jax.grad(jax.jit(td.with_gradients(fn, table)))(x), found)
    return found


def scaling(op, by, parent=DEFAULT, table=None, **options):
    """A table in which the slope of `op` is `by`."""
    table, op = table or td.GradientTable(parent), td.ops[op]
    table.formula(op, **options)(lambda x, **params: (op(x, **params), lambda g: (by * g,)))
    return table


@pytest.mark.parametrize(
    "norm",
    [
        lambda d: jnp.linalg.norm(d, axis=-1),
        lambda d: jnp.sqrt((d**2).sum(-1)),
        lambda d: jnp.sqrt(s := (d * d).sum(-1)) + 0 * s,
        lambda d: jnp.hypot(d[..., 0], d[..., 1]),
        jax.vmap(jax.vmap(jnp.linalg.norm)),
    ],
)
def test_safe_pairwise_distances(norm):
    found = gradient(lambda p: norm(p[:, None] - p).sum(), [[0, 0], [3, 4]], SAFE)
    np.testing.assert_allclose(found, [[-1.2, -1.6], [1.2, 1.6]], rtol=1e-6)


@pytest.mark.parametrize(
    ("fn", "x", "expected"),
    [
        (lambda p: jnp.where(p > 0, -p * jnp.log(p), 0).sum(), [0, 1], [0, -1]),
        (jnp.std, [2, 2], [0, 0]),
        (jnp.linalg.norm, [0], [0]),
        (lambda x: jnp.arctan2(x[0], x[1]), [0, 0], [0, 0]),
        (lambda x: jnp.hypot(x[0], x[1]), [0, 0], [0, 0]),
        (lambda x: jnp.where(x[1:] > 0, x[0] / x[1:], 0).sum(), [2, 0, 4], [0.25, 0, -0.125]),
        (lambda x: jax.scipy.special.xlogy(x, x)[1], [0, 1], [0, 1]),
        (lambda x: jax.nn.softmax(x)[1, 0], [[-INF, -INF], [0, 0]], [[0, 0], [0.25, -0.25]]),
        (lambda x: jax.nn.logsumexp(x, 1)[1], [[NAN, 1], [0, 0]], [[0, 0], [0.5, 0.5]]),
        (lambda x: x.max(1)[1], [[NAN, 1], [0, 2]], [[0, 0], [0, 1]]),
        (lambda w: (jnp.array([[NAN, INF], [2, 3]]) @ w)[1], [1, 1], [2, 3]),
        (lambda x: td.ops.nn.rms_norm(x, epsilon=0.0)[1, 0], [[0, 0], [0, 2**0.5]], [[0, 0], [1, 0]]),
        (lambda x: jnp.linalg.eigvalsh(x).sum(), np.eye(2), np.eye(2)),
        (lambda x: jnp.linalg.cholesky(x)[1, 0, 0], [[[-1]], [[4]]], [[[0]], [[0.25]]]),
        (lambda x: jnp.arccos(jnp.clip(x, -1, 1)).sum(), [1.5, 0, 1, -1, -2], [0, -1, 0, 0, 0]),
        (lambda x: jnp.arcsin(lax.clamp(-1.0, x, 1.0)).sum(), [1.5, 0, 1], [0, 1, 0]),
        (lambda x: jnp.arccos(jax.nn.hard_tanh(x)).sum(), [1.5, 0], [0, -1]),
        (lambda x: jnp.sqrt(jnp.maximum(x, 0)).sum(), [-1, 4, 0], [0, 0.25, 0]),
        (lambda x: jnp.sqrt(-jnp.minimum(0, x)).sum(), [1, -4], [0, -0.25]),
        (lambda x: jnp.sqrt(jax.nn.relu(x)).sum(), [-1, 4, 0], [0, 0.25, 0]),
        (lambda x: jnp.sqrt(jax.nn.hard_sigmoid(x)).sum(), [-4, 9], [0, 0]),
        (lambda x: jnp.sqrt(x * (x > 0)).sum(), [-1, 4], [0, 0.25]),
        (lambda x: jnp.sqrt(jnp.stack([x, jnp.zeros(2)]).max(0)).sum(), [-1, 4], [0, 0.25]),
        (lambda x: jnp.sqrt(1 - x.clip(0, 1) ** 2).sum(), [2, 0.6], [0, -0.75]),
        (lambda x: (x ** jnp.arange(3.0)).sum(), 0, 1),
        (lambda x: (x ** jnp.arange(3)).sum(), 0, 1),
        (lambda x: jnp.vander(x, 3).sum(), [0], [1]),
        (lambda x: jnp.sqrt(x) ** 2, 0, 0),
    ],
)
def test_safe_gives_a_number_where_jax_may_not(fn, x, expected):
    np.testing.assert_allclose(gradient(fn, x, SAFE), expected, atol=1e-6)


def test_safe_hides_no_real_infinity_and_keeps_second_derivatives():
    assert td.grad(jnp.sqrt, table=SAFE)(0.0) == INF and np.isnan(td.grad(jnp.sqrt, table=SAFE)(-1.0))
    assert np.isnan(td.grad(lambda w: jnp.array([NAN, 1]) @ w, table=SAFE)(jnp.ones(2))[0])
    for fn in (lambda x: jnp.cbrt(x * x * x), lambda x: jnp.sqrt(jnp.maximum(x, 2 * x))):
        assert not np.isfinite(td.grad(fn, table=SAFE)(0.0))
    assert np.isnan(td.grad(lambda x: jnp.sqrt(jnp.maximum(x, 0)), table=SAFE)(NAN))
    at_its_minimum = lambda x: (jnp.exp(x) - 1) ** 2
    assert td.grad(td.grad(at_its_minimum, table=SAFE), table=SAFE)(0.0) == 2


@pytest.mark.parametrize("relu", [jax.nn.relu, jax.nn.relu6, td.ops.nn.relu])
def test_guided_backpropagation(relu):
    assert gradient(lambda x: relu(x) @ WEIGHTS, X, GUIDED).tolist() == [2, 0, 0]


@pytest.mark.parametrize("rounding", [jnp.round, jnp.floor, jnp.ceil, jnp.trunc, jnp.sign])
def test_straight_through(rounding):
    loss = lambda w: rounding(4 * w) / 4 @ jnp.array([1.0, 2.0, 3.0])
    assert gradient(loss, X / 3, STRAIGHT_THROUGH).tolist() == [1, 2, 3]


NO_FORMULAS = (programs.custom_jvp, programs.custom_vjp, programs.nested)


@pytest.mark.parametrize(
    "program", [p for p in [*programs.DIFFERENTIABLE, programs.while_loop] if p not in NO_FORMULAS]
)
def test_a_formula_for_relu_comes_before_its_own_rule_everywhere(program):
    passing = lambda x: 3 * x + lax.stop_gradient(jax.nn.relu(x) - 3 * x)
    table = td.GradientTable(DEFAULT)
    table.formula(jax.nn.relu)(lambda x: (jax.nn.relu(x), lambda g: (3 * g,)))
    x, differentiate = jnp.asarray(programs.X), jax.jacfwd if program is programs.while_loop else jax.grad
    expected = jax.jit(differentiate(lambda x: program(passing, x).sum()))(x)
    assert_same(td.jit(td.grad(lambda x: program(jax.nn.relu, x).sum(), table=table))(x), expected)


def test_a_chosen_formula_reaches_sharded_and_symbolic_arrays():
    guided = td.grad(lambda x, w: (jax.nn.relu(x) * w).sum(), table=GUIDED)
    assert td.jit(guided, dynamic=True, strict=True)(X, WEIGHTS).tolist() == [2, 0, 0]
    with jax.set_mesh(mesh := jax.make_mesh((3,), ("i",), (AxisType.Explicit,))):
        found = guided(*jax.device_put((X, WEIGHTS), NamedSharding(mesh, P("i"))))
    assert found.tolist() == [2, 0, 0] and found.sharding.spec == P("i")


@pytest.mark.parametrize("silu", [jax.nn.silu, td.ops.nn.silu])
def test_the_nearest_table_decides_between_a_composite_and_its_parts(silu):
    loss, part = lambda x: silu(x).sum(), scaling("lax::logistic", 0)
    assert_same(gradient(loss, X, part), jax.nn.sigmoid(X))
    whole = scaling("nn::silu", 7, part)
    assert gradient(loss, X, whole).tolist() == [7] * 3
    assert_same(gradient(loss, X, scaling("lax::logistic", 0, whole)), jax.nn.sigmoid(X))


def test_a_formula_for_softmax_applies_within_attention():
    q, table = normal(1, 4, 1, 3), scaling("nn::softmax", 0)
    for attend in (
        jax.nn.dot_product_attention,
        lambda *qkv: td.ops.nn.attention(*(x[0, :, 0] for x in qkv)),
    ):
        assert not gradient(lambda x, attend=attend: attend(x, q, q).sum(), q, table).any()


def test_a_formula_applies_in_a_custom_operators_kernel(lib):
    op = lib.define("quantise(Tensor x) -> Tensor")
    lib.decomposition(op)(lambda x: jnp.round(2 * x))
    assert gradient(lambda x: op(x).sum(), X, STRAIGHT_THROUGH).tolist() == [2] * 3


def test_a_table_without_a_parent_leaves_all_to_jax():
    forward = jax.jvp(td.with_gradients(jax.nn.gelu, td.GradientTable()), (X,), (X,))
    assert_same(forward, jax.jvp(jax.nn.gelu, (X,), (X,)))


class Scale(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.array(0.3))

    def __call__(self, x):
        return x + lax.map(jnp.round, self.weight[...][None]).sum() + jnp.round(self.weight[...])


class Scales(nnx.Module):
    def __init__(self):
        self.blocks, self.head = nnx.List([Scale(), Scale()]), Scale()

    def __call__(self, x):
        return self.head(self.blocks[1](self.blocks[0](x)))


@pytest.mark.parametrize(
    ("modules", "expected"), [("blocks/1", [0, 2, 0]), ("blocks", [2, 2, 0]), (["*/0", "head"], [2, 0, 2])]
)
def test_a_formula_may_be_limited_to_modules(modules, expected):
    differentiate = td.grad(lambda model: model(1.0), table=scaling("lax::round", 1, modules=modules))
    for run in (differentiate, td.jit(differentiate)):
        assert [float(leaf) for leaf in jax.tree.leaves(run(Scales()))] == expected


def test_linen_modules_and_named_scopes_limit_a_formula():
    class Rectify(linen.Module):
        def __call__(self, x):
            return jax.nn.relu(x)

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            with jax.named_scope("own"):
                y = jax.nn.relu(x)
            return (Rectify(name="first")(x) + Rectify(name="second")(x) + y).sum()

    table = scaling("nn::relu", 100, table=scaling("nn::relu", 10, modules="*/second"), modules="*/own")
    assert gradient(functools.partial(Model().apply, {}), X, table).tolist() == [111, 111, 110]


def test_a_glob_that_matches_nothing_is_reported():
    with pytest.warns(UserWarning, match="'block/1'.*nearest paths are blocks/1"):
        td.grad(lambda model: model(1.0), table=scaling("lax::round", 1, modules="block/1"))(Scales())


def test_a_formula_may_hold_for_some_calls():
    table = scaling("lax::integer_pow", 9, when=lambda x, y: y == 3 and x.ndim == 1)
    assert gradient(lambda x: (x**3 + x**2).sum(), X, table).tolist() == [11, 11, 7]


def test_a_formula_may_read_values_when_there_are_some():
    table = td.GradientTable(DEFAULT)
    table.formula("lax::sin")(lambda x, **_: (jnp.asarray(np.sin(x)), lambda g: (2 * g,)))
    assert td.grad(lambda x: jnp.sin(x * 3).sum(), table=table)(X).tolist() == [6] * 3


def test_lookup_is_by_overload_and_a_miss_is_none(lib):
    one, two = lib.define("f.one(Tensor x) -> Tensor"), lib.define("f.two(Tensor x, Tensor y) -> Tensor")
    table = td.GradientTable(SAFE)
    formula = table.formula("test::f.one(Tensor x) -> Tensor")(lambda x: (x, lambda g: (g,)))
    assert (table.lookup(one), table.lookup(two), table.lookup("lax::eq")) == (formula, None, None)
    assert table.lookup("lax::log") is SAFE.lookup("lax::log") is not DEFAULT.lookup("lax::log")
    assert table.lookup(jax.nn.relu).__name__ == "relu"


def test_the_tables_load_when_they_are_first_used():
    code = "import sys, tracedispatch; loaded = lambda: 'tracedispatch.nn.primitives.formulas' in sys.modules"
    code += "; assert not loaded(); tracedispatch.gradients.SAFE.lookup('lax::sin'); assert loaded()"
    subprocess.run([sys.executable, "-c", code], check=True)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: td.GradientTable(GUIDED).lookup("lax::sin"), range(8)))) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda table: table.formula(jnp.sum), "A formula is for an operator"),
        (lambda table: table.formula("lax::sin", modules=3), "modules must be a glob"),
        (lambda table: table.formula("lax::sin", when=True), "when must be a function"),
        (lambda table: table.formula("lax::sin")(None), "must be a function"),
        (lambda table: td.GradientTable({}), "parent must be"),
    ],
)
def test_wrong_arguments(call, message):
    with pytest.raises(TypeError, match=message):
        call(td.GradientTable())


def test_a_built_in_formula_may_be_limited_to_modules():
    table = td.GradientTable(DEFAULT)
    table.formula("lax::round", modules="soft")(STRAIGHT_THROUGH.lookup("lax::round"))
    shared = jax.jit(lambda x: lax.map(jnp.round, x).sum())
    loss = lambda x: jax.named_call(shared, name="soft")(x) + 10 * shared(x)
    assert td.grad(loss, table=table)(X).tolist() == [1] * 3
