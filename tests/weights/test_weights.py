"""`td.quantize` and `td.lora`, on models and weights in the forms that people write."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from helpers import Recording, assert_same, normal
from safetensors.numpy import load_file, save_file
from weight_helpers import as_floats, lora, quantize, refusing_to_rebuild, values_in

import tracedispatch as td

X, IDS = normal(3, 16), jnp.array([1, 5, 31])


class Tied(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(32, 16, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, 16, decode=False, rngs=rngs)
        self.mix = nnx.Einsum("td,hdk->thk", (4, 16, 12), rngs=rngs)
        self.first = self.second = nnx.Linear(48, 16, rngs=rngs)

    def __call__(self, x):
        mixed = self.mix(self.attention(self.embed(IDS) + x)).reshape(3, 48)
        return self.embed.attend(self.first(mixed) + self.second(jnp.tanh(mixed)))


class Layer(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        boxed = linen.with_partitioning(linen.initializers.lecun_normal(), (None, None))
        return linen.LayerNorm()(x + linen.Dense(16, kernel_init=boxed)(x)), None


SCANNED = linen.scan(
    Layer,
    variable_axes={"params": 0},
    split_rngs={"params": True},
    length=20,
    metadata_params={linen.PARTITION_NAME: None},
)()


def stacked_nnx():
    return nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 3)
    )


def scanned_nnx(layers, x):
    return nnx.scan(lambda layer, x: layer(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(layers, x)


def equinox():
    model = eqx.nn.MLP(16, 16, 32, 1, key=jax.random.key(0))
    return model, lambda model, x: jax.vmap(model)(x)


MODELS = {
    "nnx": lambda: (Tied(nnx.Rngs(0)), lambda model, x: model(x)),
    "state": lambda: (nnx.state(m := Tied(nnx.Rngs(0))), lambda s, x: nnx.merge(nnx.graphdef(m), s)(x)),
    "nnx.scan": lambda: (stacked_nnx(), scanned_nnx),
    "linen.scan": lambda: (
        SCANNED.init(jax.random.key(0), X, None),
        lambda v, x: SCANNED.apply(v, x, None)[0],
    ),
    "transposed": lambda: ({"w": normal(24, 16)}, lambda p, x: x @ jnp.asarray(p["w"].T, jnp.float32)),
    "on the left": lambda: ([normal(24, 16)], lambda p, x: p[0] @ x.T),
    "indexed": lambda: ({"w": normal(2, 16, 16) / 4}, lambda p, x: x @ p["w"][0] @ p["w"][1]),
    "experts": lambda: ({"w": normal(3, 16, 24)}, lambda p, x: jnp.einsum("ed,edf->ef", x, p["w"])),
    "equinox": equinox,
}


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("name", MODELS)
def test_quantized_weights_in_any_layout(name, bits, monkeypatch):
    model, apply = MODELS[name]()
    expected, small = apply(model, X), quantize(model, bits=bits)
    exact = apply(as_floats(small), X)
    if bits == 8:
        assert_same(exact, expected, 0.04)
    assert_same(
        *(eqx.filter(jax.tree.leaves(each), eqx.is_array) for each in (as_floats(small), model)), 1 / 15
    )
    assert not values_in(model) and not np.allclose(exact, expected, 1e-5)
    if name != "state":  # whose einsum no layer describes, so that its scales cannot be taken apart
        monkeypatch.setattr(type(values_in(small)[0]), "materialize", lambda self: 1 / 0)
    for way in (td.jit, td.with_values):
        assert_same(way(apply)(small, X), exact, 1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_int8_activations_in_any_layout(name):
    model, apply = MODELS[name]()
    small = quantize(model, activations=True)
    exact = apply(as_floats(small), X)
    assert_same(exact, apply(model, X), 0.04)
    with refusing_to_rebuild(name != "state"):  # whose einsum no layer describes
        for way in (td.jit, td.with_values):
            got = way(apply)(small, X)
            assert_same(got, exact, 0.04)
            assert not np.allclose(got, exact, 1e-5)


@pytest.mark.parametrize(
    "base",
    [lambda model: model, quantize, lambda model: quantize(model, bits=4)],
    ids=["float", "int8", "int4"],
)
@pytest.mark.parametrize("name", MODELS)
def test_factors_train_and_merge(name, base):
    model, apply = MODELS[name]()
    adapted = lora(model := base(model), rank=2, example=lambda model: apply(model, X))
    assert_same(td.jit(apply)(adapted, X), td.jit(apply)(model, X), 1e-4)
    score = lambda y: (y * normal(*y.shape, seed=1)).sum()
    loss = lambda factors, model: score(td.with_values(apply)(td.lora(model, factors=factors), X))
    factors = jax.tree.map(lambda x: x + 0.1 * normal(*x.shape), td.lora_factors(adapted))
    merged = lambda factors: score(apply(as_floats(td.merge_lora(td.lora(model, factors=factors))), X))
    assert_same(td.jit(td.value_and_grad(loss))(factors, model), jax.value_and_grad(merged)(factors), 1e-3)


@pytest.mark.parametrize("way", [td.jit, td.with_values])
@pytest.mark.parametrize("bits", [8, 4])
def test_weights_that_nnx_hands_back_stay_quantized(way, bits):
    layer = nnx.remat(lambda layer, x: layer(x))
    scanned = nnx.scan(layer, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
    mesh = jax.make_mesh((3,), ("data",), (jax.sharding.AxisType.Auto,))
    mapped = nnx.shard_map(layer, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"))
    linear = lambda: nnx.Linear(16, 16, rngs=nnx.Rngs(0))
    cases = (stacked_nnx(), scanned), (linear(), layer), (linear(), mapped), (linear(), nnx.jit(mapped))
    for model, run in cases:
        small = quantize(model, bits=bits)
        assert_same(way(run)(small, X), run(as_floats(small), X), 1e-4)
        assert len(values_in(small)) == 1


@pytest.mark.parametrize("way", [td.jit, td.with_values])
def test_a_weight_that_a_shard_map_lays_out_anew_is_not_handed_back(way):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    moved = jax.shard_map(lambda w: w, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P(None, "data"))
    small = quantize({"kernel": normal(16, 16)})
    assert_same(way(moved)(small), moved(as_floats(small)))


@pytest.mark.parametrize(
    ("options", "paths"),
    [
        ({}, [".codes", ".scales[0]", ".scales[1]"]),
        ({"activations": True}, [".codes", ".scales[0]", ".scales[1]"]),
        ({"bits": 4}, [".codes", ".offsets", ".scales"]),
    ],
)
def test_a_weight_has_the_leaves_that_checkpoints_hold(options, paths):
    weight = td.quantize({"kernel": normal(256, 128)}, report=None, **options)["kernel"]
    assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(weight)] == paths


def test_training_with_optax_and_saving(tmp_path):
    model, optimizer = quantize(Tied(nnx.Rngs(0))), optax.adam(0.02)
    factors = td.lora_factors(lora(model, rank=2, modules=["attention/query", "first"]))
    assert {name: x.shape for name, x in factors.items()} == {
        "attention/query/kernel/down": (16, 2),
        "attention/query/kernel/up": (2, 4, 4),
        "first/kernel/down": (48, 2),
        "first/kernel/up": (2, 16),
    }
    loss = td.with_values(lambda model: ((model(X) - 1) ** 2).mean())

    @td.jit
    def step(factors, state):
        updates, state = optimizer.update(td.grad(lambda f: loss(td.lora(model, factors=f)))(factors), state)
        return optax.apply_updates(factors, updates), state

    state = optimizer.init(factors)
    for _ in range(20):
        factors, state = step(factors, state)
    save_file(jax.device_get(factors), tmp_path / "a.safetensors")
    loaded = td.lora(model, factors=load_file(tmp_path / "a.safetensors"))
    assert loss(loaded) < loss(model) - 0.05 and loaded.first is loaded.second
    assert_same(loss(td.merge_lora(loaded)), loss(loaded), 1e-4)


def test_factors_are_not_multiplied_out():
    adapted = lora({"w": normal(64, 16)}, rank=2)
    for fn in (lambda p: X @ p["w"].T, lambda p: p["w"] @ X.T, lambda p: jnp.ones(64) @ p["w"]):
        shapes = [
            var.aval.shape
            for node in td.trace(fn, adapted).nodes
            if node.op.name == "lax::dot_general"
            for var in node.outputs
        ]
        assert len(shapes) == 3 and not {(64, 16), (16, 64)} & {*shapes}


def test_rows_of_an_embedding_are_taken_as_codes():
    table, ids = quantize({"embedding": normal(32, 16)}), jnp.array([[0, 31], [40, -1]])
    for take in (lambda p: jnp.take(p["embedding"], ids, axis=0), lambda p: p["embedding"][ids]):
        with Recording() as mode:
            found = td.with_values(take)(table)
        assert_same(found, take(as_floats(table)))
        assert mode.count("gather") == 1
        assert max(var.aval.size for node in td.trace(take, table).nodes for var in node.outputs) < 32 * 16


def test_decoding_reads_the_codes_in_the_native_kernel():
    fast = td.jit(lambda p, x: (x @ p["w"], x @ p["w"].T))
    fast(small := quantize({"w": normal(256, 256)}), normal(1, 256))
    assert "prim::matmul" in fast.explain()
    assert td.memory(fast, small, normal(1, 256)).peak_bytes < 2 * 256 * 256


@pytest.mark.parametrize("flips", [False, True])
def test_four_bits_are_read_by_the_native_kernel_in_both_passes(flips):
    small, x = quantize({"w": normal(256, 512)}, bits=4), normal(2, 512 if flips else 256)
    loss = lambda p, x: jnp.tanh(x @ (p["w"].T if flips else p["w"]) / 16).sum()
    fast = td.jit(jax.value_and_grad(loss, 1))
    assert_same(fast(small, x), jax.value_and_grad(loss, 1)(as_floats(small), x))
    assert "native_int4_matmul" in fast.explain()
    assert td.memory(fast, small, x).peak_bytes < 256 * 512


def test_four_bits_under_jaxs_transformations():
    small = quantize(
        {"w": normal(3, 40, 24)}, bits=4, group_size=16, example=lambda p: p["w"][0].T @ jnp.ones(40)
    )
    floats, x = as_floats(small), normal(3, 2, 40) / 8
    one = td.with_values(lambda p, x: jnp.tanh(x @ p["w"]))
    first = lambda p: jax.tree.map(lambda w: w[0], p)
    for fn in (
        jax.vmap(one),
        jax.vmap(one, (0, None)),
        lambda p, x: jax.vmap(one, (None, 1))(first(p), x),
        lambda p, x: jax.hessian(lambda x: one(first(p), x).sum())(x[0, 0]),
    ):
        assert_same(jax.jit(fn)(small, x), fn(floats, x), 1e-4)


def test_four_bits_are_small_and_nearer_than_rounding_over_each_range():
    weight = normal(576, 128).at[:32, 0].set(0).at[:32, 1].set(3)
    small = quantize([weight], bits=4)[0]
    assert sum(x.nbytes for x in jax.tree.leaves(small)) == weight.nbytes * 5 / 32
    groups = weight.reshape(-1, 32, 128)[1:]
    low, step = groups.min(1, keepdims=True), jnp.ptp(groups, 1, keepdims=True) / 15
    rounded = jnp.round((groups - low) / step) * step + low
    error = td.materialize(small) - weight
    assert (error[32:] ** 2).mean() < 0.95 * ((rounded - groups) ** 2).mean() and not error[:32, :2].any()


def test_the_report_and_what_is_skipped(capsys):
    weights = {"a": {"kernel": (tied := normal(32, 32)), "bias": normal(32)}, "b": {"kernel": tied}}
    weights |= {
        "c": {"kernel": normal(32, 32).at[0, 0].set(np.inf)},
        "d": {"kernel": jnp.zeros((32, 32), "bfloat16")},
    }
    small = td.quantize(weights)
    text = capsys.readouterr().out
    assert "3 weights in int8, 2 skipped" in text and "not finite" in text and "a vector" in text
    assert small["a"]["kernel"] is small["b"]["kernel"]
    assert_same(td.materialize(small["d"]["kernel"]), weights["d"]["kernel"])
    td.lora(Tied(nnx.Rngs(0)), report=(reports := []).append)
    assert "an embedding" in reports[0]._repr_html_()
    assert len(values_in(quantize(weights, modules="b"))) == 1
    assert values_in(quantize(nnx.eval_shape(lambda: Tied(nnx.Rngs(0)))))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: td.quantize({"bias": normal(8)}), "would change nothing.*a vector"),
        (lambda: td.quantize(object()), "found no weights"),
        (lambda: td.quantize(quantize([X.T @ X])), "already a Int8"),
        (lambda: td.quantize({"up": X.T @ X}, modules="upp"), "nearest paths are up"),
        (lambda: td.quantize([X], bits=3), "8 or 4"),
        (lambda: td.quantize([X], group_size=32), "is for bits=4"),
        (lambda: td.quantize([X], bits=4, group_size=12), "multiple of 8"),
        (lambda: td.lora([X], alpha=0), "positive number"),
        (lambda: td.lora([X], dropout=1), "not including 1"),
        (lambda: td.lora([X], dropout=0.1), "same mask on every step.*key="),
        (lambda: td.lora([X], rank=0), "positive int"),
        (lambda: td.lora({"bias": X[0]}), "would change nothing"),
        (lambda: td.lora({"w": X}, factors={"v/up": X}), "'v/up' is not one of a pair"),
        (lambda: td.lora({"w": X}, factors={"w/up": X, "w/down": X}), "do not make its"),
        (lambda: td.merge_lora([X]), "no weight here has factors"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_linen_module_has_one_path_in_all_tools():
    model = linen.Sequential([linen.Dense(16), linen.Dense(16)])
    variables, path = model.init(jax.random.key(0), X), "Sequential/layers_1"
    assert td.profile(model.apply, variables, X).by_module[path].flops
    assert path in td.capture(model.apply, variables, X).outputs
    assert td.memory(model.apply, variables, X).by_module[path].by_kind["weights"].bytes == 4 * 17 * 16
    assert [*td.lora_factors(lora(variables, modules=path))] == ["layers_1/kernel/down", "layers_1/kernel/up"]
