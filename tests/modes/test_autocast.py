import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.dynamic_scale import DynamicScale
from helpers import Pair, assert_same, compilations, counted, level, normal
from jax import lax

import tracedispatch as td
from tracedispatch.bench.contenders import training_step
from tracedispatch.models.gpt2 import GPT2, Config, next_token_loss

BF16, F16, F32 = map(jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float32))
autocast = td.autocast(jnp.bfloat16)


def operands(f, *args, op="lax::dot_general"):
    """The dtypes that each call of `op` really gets."""
    seen = []

    class Types(td.Mode):
        def dispatch(self, called, args, params):
            seen.extend([{arg.dtype for arg in args}] * (called.name == op))
            return called(*args, **params)

    Types()(f)(*args)
    return seen


def block(scope, f):
    def within(*args):
        with scope:
            return f(*args)

    return within


WAYS = {
    "with": lambda f: block(autocast, f),
    "wrapped": autocast,
    "around jax.jit": lambda f: block(autocast, jax.jit(f)),
    "inside jax.jit": lambda f: jax.jit(autocast(f)),
    "around td.jit": lambda f: block(autocast, td.jit(f)),
    "inside td.jit": lambda f: td.jit(autocast(f)),
    "with, inside td.jit": lambda f: td.jit(block(autocast, f)),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_every_product_is_narrow_and_every_sum_wide(way):
    x, w, table = normal(4, 8), normal(8, 8, seed=1), normal(4, 8, seed=2)
    f = lambda x, w: (x @ w + table) @ w
    assert operands(way(f), x, w) == [{BF16}, {BF16}]
    assert_same(way(f)(x, w), f(x, w), 2e-2)
    assert not np.allclose(way(f)(x, w), f(x, w), 1e-5)
    add_up = lambda ones: lax.scan(lambda total, one: (total + one @ one, None), 0.0, ones)[0]
    assert way(add_up)(jnp.eye(2)[jnp.zeros(1000, int)]) == 1000


def test_what_is_left_alone():
    positions, frequencies = jnp.arange(4096.0), 10000 ** -jnp.linspace(0, 1, 8)
    for f in (
        lambda: jnp.einsum("t,f->tf", positions, frequencies, precision="highest"),
        lambda: jnp.stack([positions, positions], 1).dot(jnp.stack([frequencies] * 2), precision="high"),
        lambda: lax.dot_general(positions, frequencies, (((), ()), ((), ()))),
        lambda: positions[:, None] @ frequencies[None],
        lambda: jnp.arange(300) @ jnp.arange(300),
    ):
        assert_same(autocast(f)(), f(), 0)


def test_a_masks_fill_survives_float16():
    q, mask = normal(1, 4, 2, 8), jnp.arange(4)[:, None] > jnp.arange(4)  # the first row is masked throughout
    for f in (
        lambda q: nnx.dot_product_attention(q, q, q, mask=mask),
        lambda q: nnx.dot_product_attention(q, q, q, bias=jnp.where(mask, 0, -1e9)),
    ):
        for way in (td.autocast(F16)(f), block(td.autocast(F16), f)):
            assert_same(way(q), f(q), 5e-3)


def test_a_narrow_model_gets_wide_sums():
    x = normal(3, 700, dtype=BF16)
    assert operands(autocast(jax.nn.softmax), x, op="lax::exp") == [{F32}]
    assert_same(block(autocast, jnp.cumsum)(jnp.ones(700, BF16))[-1], jnp.array(700, BF16), 0)


@pytest.mark.parametrize("grad", [nnx.grad, td.grad])
def test_gradients_have_the_parameters_dtype_and_a_narrow_backward_pass(grad):
    model, x, loss = Pair(), normal(4, 2), lambda model, x: model(x).sum()
    for f in (grad(autocast(loss)), autocast(grad(loss)), block(autocast, grad(loss))):
        assert_same(f(model, x), nnx.grad(loss)(model, x), 2e-2)
        assert operands(f, model, x)[:3] == [{BF16}] * 3


def test_the_policy_by_operator_and_module():
    model, x = Pair(), normal(4, 2)
    run = lambda **policy: operands(td.autocast(BF16, **policy)(model), x)
    assert run(ops={td.ops.lax.dot_general: None}) == [{F32}, {F32}]
    assert run(modules={"down": F32}) == run(modules={"d*": None}) == [{BF16}, {F32}]
    assert run(modules={"up": {"lax::dot_general": F16}}) == [{F16}, {BF16}]
    assert operands(td.autocast(BF16, ops={"lax::tanh": F16})(jnp.tanh), x, op="lax::tanh") == [{F16}]
    assert operands(block(autocast, jax.grad(td.autocast(F32)(lambda x: model(x).sum()))), x) == [{F32}] * 4
    with pytest.raises(ValueError, match=r"No module matches 'dwn'. The nearest paths are down"):
        run(modules={"dwn": F32})
    with pytest.raises(ValueError, match="takes bfloat16"):
        td.autocast(jnp.int8)
    with pytest.raises(KeyError, match="lax::dot_general"):
        td.autocast(ops={"lax::dot_genral": F32})


@pytest.mark.parametrize("compiler", [jax.jit, td.jit])
def test_it_stays_compiled_and_does_not_outlive_its_scope(compiler):
    f, x = counted(lambda x: lax.scan(lambda c, _: (jnp.tanh(c @ x), None), x, length=9)[0]), normal(7, 7)
    fast = compiler(f)
    wide = [fast(x), fast(x)][-1]
    with compilations() as first, td.autocast():
        narrow = fast(x)
    with compilations() as second, td.autocast():
        assert_same(fast(x), narrow, 0)
    assert (len(first), second) == (1, []) and not np.allclose(narrow, wide, 1e-4)
    assert_same(fast(x), wide, 0)
    assert compiler is jax.jit or "scope:     td.autocast(bfloat16)" in fast.explain()


def test_a_function_that_reads_values():
    f, x = lambda x: x @ x if x.sum() > 0 else x @ x.T, abs(normal(3, 3))
    fast = td.jit(autocast(f))
    for way in (autocast(f), fast, block(autocast, td.jit(f))):
        for arg in (x, -x):
            assert_same(way(arg), f(arg), 2e-2)
            assert not np.allclose(way(arg), f(arg), 1e-5)
    assert level(fast) == 2


def test_float16_needs_a_loss_scale():
    x, w = normal(4, 8), normal(8, 8, seed=1)
    loss = lambda w: 1e-8 * (x @ w).sum()
    assert not jax.grad(td.autocast(F16)(loss))(w).any()
    _, is_finite, _, gradient = DynamicScale(scale=2.0**24).value_and_grad(td.autocast(F16)(loss))(w)
    assert is_finite
    assert_same(gradient, jax.grad(loss)(w), 2e-3)


def test_a_small_gpt_trains_to_the_float32_loss():
    # Each token is the one before plus 1 or 2, so the loss settles near log 2. On the way down it is chaotic.
    texts = jnp.asarray(np.random.default_rng(0).integers(1, 3, (100, 16, 33)).cumsum(-1) % 32)

    def train(loss):
        model = GPT2(Config(32, 32, 32, 1, 2), nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
        step = td.jit(training_step(loss, td.value_and_grad))
        return [float(step(model, optimizer, text)) for text in texts]

    wide, narrow = train(next_token_loss), train(autocast(next_token_loss))
    assert wide[-1] < wide[0] / 4 and narrow != wide
    assert narrow[-1] == pytest.approx(wide[-1], rel=0.02)


@pytest.mark.parametrize("axes", [2, 3])
def test_positions_on_several_axes_keep_their_precision(axes):
    positions, frequencies = jnp.stack([jnp.arange(4096.0)] * axes, -1), normal(axes, 16)
    fn = lambda positions: jnp.sin(positions @ frequencies)
    assert_same(td.autocast()(fn)(positions), fn(positions))
    assert_same(block(autocast, fn)(positions[-1:]), fn(positions[-1:]))
