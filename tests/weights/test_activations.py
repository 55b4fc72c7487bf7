"""`td.quantize(model, activations=True)`, against the float model and against its own weights as floats."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_same, normal
from safetensors import safe_open
from weight_helpers import as_floats, lora, refusing_to_rebuild, trained, values_in
from weight_helpers import quantize as quantize_weights

import tracedispatch as td

quantize = functools.partial(quantize_weights, activations=True)
X = normal(3, 16)


def error(got, expected):
    """The largest relative error of a row."""
    got, expected = (np.asarray(x, float) for x in (got, expected))
    assert got.shape == expected.shape
    return np.max(np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1))


def linear(inputs=128, outputs=64, **options):
    return nnx.Linear(inputs, outputs, bias_init=nnx.initializers.normal(), rngs=nnx.Rngs(0), **options)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_an_nnx_model_is_called_as_before(dtype):
    model, x = linear(param_dtype=dtype), normal(2, 9, 128).astype(dtype)
    small, call = quantize(model), lambda model, x: model(x)
    for way in (call, jax.jit(call), nnx.jit(call), td.jit(call), jax.vmap(call, (None, 1), 1)):
        assert (got := way(small, x)).dtype == dtype and error(got, model(x)) < 0.02


def test_the_plain_form_is_one_matmul_of_integers():
    small, x = quantize(linear()), normal(9, 128)
    text = jax.jit(lambda x: small(x)).trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert "(tensor<9x128xi8>, tensor<128x64xi8>) -> tensor<9x64xi32>" in text


def test_the_native_kernel_takes_the_steps_that_follow():
    small, x = quantize(linear(128, 128)), normal(2, 9, 128)
    layer = lambda model, x: x + nnx.gelu(model(x))
    fast = td.jit(layer)
    assert_same(fast(small, x), layer(small, x))
    assert "prim::int8_matmul, by native_int8_matmul" in fast.explain()
    assert_same(jax.grad(lambda x: fast(small, x).sum())(x), jax.grad(lambda x: layer(small, x).sum())(x))


@pytest.mark.parametrize("flips", [False, True])
def test_outlying_channels_leave_the_others_their_precision(flips):
    """The outliers' weights are as large as any, and cancel, so the other channels give the result."""
    weight = normal(256, 128).at[200].set(-normal(256, 128)[3])
    x = normal(32, 256, seed=1).at[:, (3, 200)].set(40)
    small = quantize({"w": weight.T if flips else weight})
    apply = lambda p, x: x @ (p["w"].T if flips else p["w"])
    by_rows = jnp.round(x / (40 / 127)) * (40 / 127)
    exact = apply(as_floats(small), x)
    assert error(td.jit(apply)(small, x), exact) < error(apply(as_floats(small), by_rows), exact) / 3


def test_channels_without_weights_neither_give_nor_get_noise():
    weight, x = normal(128, 64).at[5].set(0).at[:, 7].set(0), normal(9, 128).at[:, 5].set(1e6)
    got = td.jit(lambda p, x: x @ p[0])(quantize([weight]), x)
    assert error(got, x @ weight) < 0.02 and not got[:, 7].any()


@pytest.mark.parametrize("way", [td.jit, td.with_values])
def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(way):
    small, x = quantize([normal(128, 64)]), normal(9, 128).at[4].set(0).at[5].mul(1e30).at[6].mul(1e-30)
    bad = x.at[0, 0].set(np.nan).at[1, 70].set(np.inf).at[2, 127].set(-np.inf)
    apply = way(lambda p, x: x @ p[0])
    got = apply(small, bad)
    assert not np.isfinite(got[:3]).any() and not got[4].any()
    np.testing.assert_array_equal(got[3:], apply(small, x)[3:])
    assert error(got[5:], (x @ as_floats(small)[0])[5:]) < 0.02


def test_derivatives_are_those_of_the_weights_as_floats():
    small, x = (
        quantize({"w": normal(3, 32, 16)}, example=lambda p: X[0, :1].repeat(32) @ p["w"][0]),
        normal(3, 8, 32),
    )
    one, first = td.with_values(lambda p, x: x @ p["w"]), lambda p: jax.tree.map(lambda w: w[0], p)
    scored = lambda fn: lambda p, x: (fn(p, x) * normal(3, 8, 16)).sum()
    for fn in (
        jax.grad(scored(one), 1),
        jax.grad(scored(td.jit(one)), 1),
        jax.grad(scored(jax.vmap(one)), 1),
        jax.grad(scored(jax.vmap(lambda p, x: one(p, x[:, None])[:, 0], (None, 1), 1)), 1),
        td.jit(td.grad(scored(one), 1)),
        td.jit(jax.grad(scored(jax.checkpoint(lambda p, x: x @ p["w"])), 1)),
        td.jit(jax.grad(scored(lambda p, x: jax.lax.map(lambda a: a[1] @ a[0], (p["w"], x))), 1)),
        lambda p, x: jax.jacfwd(lambda x: one(first(p), x))(x[0, 0]),
    ):
        with refusing_to_rebuild():
            got = fn(small, x)
        assert_same(got, fn(as_floats(small), x), 1e-4)


def test_factors_train_on_top_and_both_are_saved(tmp_path):
    make = lambda: nnx.Sequential(linear(16, 64), jnp.tanh, linear(64, 32))
    model = trained(lora(quantize(make()), rank=2))
    loss = lambda model: (model(X) * normal(3, 32)).sum()
    merged = lambda factors: loss(as_floats(td.merge_lora(td.lora(model, factors=factors))))
    adapted = lambda factors: loss(td.lora(model, factors=factors))
    factors = td.lora_factors(model)
    assert_same(td.jit(td.grad(adapted))(factors), jax.grad(merged)(factors), 0.05)
    td.save_weights(model, path := tmp_path / "model.safetensors")
    loaded = td.load_weights(nnx.eval_shape(make), path)
    np.testing.assert_array_equal(loaded(X), model(X))
    with safe_open(path, "numpy") as file:
        assert file.metadata()["version"] == "2"


def test_parts_of_a_weight_are_right_wherever_they_are_cut():
    small, ids = (
        quantize({"w": normal(128, 192), "embedding": normal(40, 64)}),
        jnp.array([[0, 39], [50, -1]]),
    )
    for part in (
        lambda p: p["w"][64:, 64:128],
        lambda p: p["w"][3:67, ::2],
        lambda p: p["w"][5],
        lambda p: p["w"][ids],
        lambda p: jax.lax.dynamic_slice_in_dim(p["w"], ids[0, 1], 64),
        lambda p: jnp.split(p["w"].T, 3)[1],
        lambda p: p["embedding"][7:8].squeeze(),
        lambda p: jnp.take(p["embedding"], ids, axis=0),
        lambda p: jax.lax.scan(lambda _, row: (None, row + 0), None, p["w"])[1],
    ):
        assert_same(td.jit(lambda p, part=part: part(p) * 1)(small), part(as_floats(small)))


def test_a_convolution_keeps_its_input_as_floats():
    model, x = nnx.Conv(16, 32, (3, 3), rngs=nnx.Rngs(0)), normal(1, 5, 5, 16)
    assert_same(quantize(model)(x), quantize_weights(model)(x), 0)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("spec", [jax.P("x", None), jax.P(None, "x")])
def test_a_weight_whose_blocks_are_split_over_devices(kind, spec):
    weight, x = normal(64, 64), normal(8, 64)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), axis_types=(kind,))):
        small = quantize([jax.device_put(weight, spec)])
        assert values_in(small)[0].codes.sharding.spec == spec
        result = jax.P() if kind == jax.sharding.AxisType.Explicit else None
        assert error(td.jit(lambda p, x: jnp.dot(x, p[0], out_sharding=result))(small, x), x @ weight) < 0.02


@pytest.mark.parametrize(
    ("options", "message"), [({"bits": 4}, "is for bits=8"), ({"activations": "int8"}, "True or False")]
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        quantize([X], **options)


@pytest.mark.parametrize("head_is_first", [False, True])
def test_a_tied_table_is_rotated_within_its_entries(head_is_first):
    def use(weights):
        head = lambda: normal(2, 64) @ weights["w"].T
        lookup = lambda: weights["w"][jnp.array([3, 5])]
        return (head(), lookup()) if head_is_first else (lookup(), head())

    assert quantize({"w": normal(128, 64)}, example=use)["w"].blocks == (1, 64)
