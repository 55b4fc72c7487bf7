"""Fine-tuning an adapted model in the loops that people write."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from helpers import assert_same, assert_same_state, normal
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, NamedSharding
from safetensors.numpy import load_file, save_file
from weight_helpers import as_floats, lora, quantize, refusing_to_rebuild, trained, values_in

import tracedispatch as td

X = normal(4, 32)
BASES = {"float": lambda model: model, "int8": quantize, "int4": lambda model: quantize(model, bits=4)}


class Model(nnx.Module):
    def __init__(self, rate=0.0):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(16, 32, rngs=rngs)
        self.norm, self.dropout = nnx.LayerNorm(32, rngs=rngs), nnx.Dropout(rate, rngs=rngs)
        make = lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key))
        self.layers = nnx.vmap(make)(jax.random.split(jax.random.key(0), 3))
        self.head = nnx.Linear(32, 32, rngs=rngs)

    def __call__(self, x):
        layer = nnx.remat(lambda layer, x: jnp.tanh(layer(x)))
        x = nnx.scan(layer, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(self.layers, self.norm(x))
        return self.embed.attend(self.head(self.dropout(x)))


def loss_of(model):
    return ((model(X) - 1) ** 2).mean()


def step_for(wrt, value_and_grad=nnx.value_and_grad):
    def step(model, optimizer):
        loss, grads = value_and_grad(loss_of, argnums=nnx.DiffState(0, wrt))(model)
        optimizer.update(model, grads)
        return loss

    return step


@pytest.mark.parametrize(
    ("base", "wrt", "jit", "value_and_grad"),
    [
        ("float", nnx.Param, td.jit, nnx.value_and_grad),
        ("float", nnx.LoRAParam, nnx.jit, nnx.value_and_grad),
        ("float", nnx.Param, lambda step: step, nnx.value_and_grad),
        ("int8", nnx.LoRAParam, td.jit, td.value_and_grad),
        ("int4", nnx.Param, td.jit, nnx.value_and_grad),
        ("int4", nnx.Param, nnx.jit, nnx.value_and_grad),
    ],
)
def test_nnx_trains_the_factors_and_nothing_else(base, wrt, jit, value_and_grad):
    adapted = lora(model := BASES[base](Model()), rank=2, alpha=4)
    rule, factors = optax.adamw(0.01, weight_decay=0.1), td.lora_factors(adapted)
    before = jax.tree.leaves(nnx.state(adapted, nnx.Not(nnx.LoRAParam)))
    optimizer, step = nnx.Optimizer(adapted, rule, wrt=wrt), jit(step_for(wrt, value_and_grad))
    assert len(jax.tree.leaves(nnx.state(adapted, wrt))) == len(factors) == 4
    with refusing_to_rebuild():
        losses = [step(adapted, optimizer) for _ in range(3)]
    assert_same(jax.tree.leaves(nnx.state(adapted, nnx.Not(nnx.LoRAParam))), before, 0)

    merged = td.with_values(lambda model, factors: loss_of(td.merge_lora(td.lora(model, factors=factors))))
    gradient, state = jax.jit(jax.value_and_grad(merged, 1)), rule.init(factors)
    for loss in losses:
        expected, grads = gradient(model, factors)
        assert_same(loss, expected, 1e-4)
        updates, state = rule.update(grads, state, factors)
        factors = optax.apply_updates(factors, updates)
    assert losses[2] < losses[0]
    assert_same(td.lora_factors(adapted), factors, 2e-3)


def test_merging_gives_back_an_ordinary_model():
    class Doubled(nnx.Param):
        def get_value(self, **options):
            return 2 * super().get_value(**options)

    model = Model()
    model.head.kernel, model.head.bias = Doubled(model.head.kernel[...]), Doubled(jnp.ones(32), note="a")
    assert_same(lora(model)(X), model(X))
    merged = td.merge_lora(adapted := trained(lora(model)))
    assert nnx.graphdef(merged) == nnx.graphdef(model) and isinstance(adapted.head, nnx.Linear)
    assert_same(merged(X), adapted(X))
    assert not np.allclose(merged(X), model(X), atol=1e-3)


def test_modules_may_be_trained_in_full():
    adapted = lora(Model(), train="head")
    for each in (adapted, trained(adapted), lora(adapted, modules="embed")):
        paths = {path for path, _ in nnx.to_flat_state(nnx.state(each, nnx.Param)) if path[0] != "embed"}
        assert paths == {
            ("head", "bias"),
            ("head", "kernel"),
            *(("layers", "kernel", x) for x in ("down", "up")),
        }


def test_a_normalised_weight_stays_normalised():
    rngs = nnx.Rngs(0)
    make = lambda: nnx.Linear(32, 32, rngs=rngs)
    model = nnx.Sequential(nnx.WeightNorm(make(), rngs=rngs), make())
    assert_same(lora(model)(X), model(X))


def test_alpha_scales_by_the_rank_and_stays_with_the_factors():
    weights = {"w": normal(32, 8)}
    for alpha, scale in ((None, 1), (16, 4), (2.0, 0.5)):
        factors = jax.tree.map(lambda x: x + 1, td.lora_factors(lora(weights, rank=4, alpha=alpha)))
        expected = {"w": weights["w"] + scale * factors["w/down"] @ factors["w/up"]}
        assert_same(td.merge_lora(td.lora(weights, factors=factors)), expected)
        assert_same(td.merge_lora(td.lora(weights, factors=dict(factors), alpha=alpha)), expected)


@pytest.mark.parametrize("jit", [td.jit, nnx.jit])
def test_dropout_draws_anew_on_each_step_and_for_each_layer(jit):
    make = lambda key: nnx.Linear(32, 32, use_bias=False, rngs=nnx.Rngs(key))
    layers, eye = nnx.vmap(make)(jax.random.split(jax.random.key(0), 3)), jnp.stack([jnp.eye(32)] * 3)
    adapted = td.lora(layers, factors={"kernel/down": eye, "kernel/up": eye}, dropout=0.25)
    ones, each = jnp.ones((64, 32)), nnx.scan(lambda layer: layer(ones), in_axes=0, out_axes=0)
    run, base = jit(each), each(layers)
    masks = np.concatenate([run(adapted) - base for _ in range(2)]).round(3)
    assert len({mask.tobytes() for mask in masks > 0.5}) == 6
    assert_same(np.unique(np.abs(masks)), np.float32([0, 1.333]))
    assert abs(masks.mean() - 1) < 0.03
    assert_same(run(nnx.view(adapted, deterministic=True)), base + 1)
    adapted.eval()
    assert_same(run(adapted), base + 1)


def test_dropout_in_a_plain_tree_follows_its_key():
    weights, factors = {"w": normal(32, 8)}, {"w/down": normal(32, 2), "w/up": normal(2, 8)}
    use = td.with_values(lambda p: X @ p["w"])
    run = jax.jit(lambda key: use(td.lora(weights, factors=factors, dropout=0.5, key=key)))
    first, again, second = (run(jax.random.key(seed)) for seed in (0, 0, 1))
    assert (first == again).all() and (first != second).any()


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize("own", [False, True], ids=["the model's", "the factors'"])
def test_a_step_that_adapts_anew_does_not_repeat_its_dropout(own, is_captured):
    layer = nnx.Linear(32, 32, rngs=nnx.Rngs(0))
    model = lora(layer, dropout=0.5) if own else nnx.Sequential(layer, nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    factors = td.lora_factors(trained(model if own else lora(model)))
    loss = lambda factors, given: loss_of(td.lora(model if is_captured else given, factors=factors))
    step, given = td.jit(td.value_and_grad(loss)), None if is_captured else model
    # Steps so small that only the mask can change the loss
    losses = [step(jax.tree.map(lambda x, at=at: x * (1 + at * 1e-6), factors), given)[0] for at in range(3)]
    assert np.diff(np.sort(losses)).min() > 1e-3


def test_a_step_that_adapts_anew_keeps_its_batch_statistics():
    model = nnx.Sequential(nnx.Linear(32, 8, rngs=nnx.Rngs(0)), nnx.BatchNorm(8, rngs=nnx.Rngs(0)))
    factors, plain = td.lora_factors(lora(model)), nnx.clone(model)
    td.jit(td.grad(lambda factors, model: loss_of(td.lora(model, factors=factors))))(factors, model)
    plain(X)
    assert_same_state(model, plain)


@pytest.mark.parametrize("base", ["int8", "int4"])
def test_an_optimizer_may_not_make_a_quantized_weight_dense(base):
    small = BASES[base](nnx.Linear(32, 32, rngs=nnx.Rngs(0)))
    with pytest.raises(TypeError, match=r"dense array.*td.lora"):
        td.jit(step_for(nnx.Param))(small, nnx.Optimizer(small, optax.sgd(0.1), wrt=nnx.Param))
    assert len(values_in(small)) == 1


def test_an_optimizer_may_not_make_an_adapted_tree_dense():
    params, loss = lora({"w": normal(32, 8)}), lambda p: (X @ p["w"]).sum()
    descend = lambda p: jax.tree.map(lambda w, g: w - 0.1 * g, p, jax.grad(loss)(p))
    state = TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.1))
    for step, given in (
        (descend, params),
        (lambda p: jax.lax.fori_loop(0, 2, lambda _, p: descend(p), p), params),
        (lambda state: state.apply_gradients(grads=jax.grad(loss)(state.params)), state),
    ):
        with pytest.raises(TypeError, match=r"dense array.*td.lora_factors"):
            td.jit(step)(given)
    assert_same(
        td.jit(lambda p: p["w"] + X.T[:, :1] * jnp.ones(8))(params), td.materialize(params["w"]) + X.T[:, :1]
    )


def test_the_base_gets_no_gradient_and_a_learned_scale_does():
    params = trained(lora({"w": normal(32, 8)}))
    loss = td.with_values(lambda p, scale: (X @ (p["w"] * scale)).sum())
    grads, of_scale = jax.grad(loss, (0, 1))(params, jnp.ones(8))
    assert not grads["w"].base.any() and grads["w"].up.all()
    assert_same(of_scale, (X @ td.materialize(params["w"])).sum(0))


def test_a_filter_that_leaves_the_base_behind_is_named():
    layers = lora(Model()).layers
    scan = lambda kinds: nnx.scan(
        lambda layer, x: layer(x),
        in_axes=(nnx.StateAxes({kinds: 0, ...: None}), nnx.Carry),
        out_axes=nnx.Carry,
    )
    assert scan((nnx.Param, td.Frozen))(layers, X).shape == X.shape
    with pytest.raises(ValueError, match=r"select \(nnx.Param, td.Frozen\)"):
        scan(nnx.Param)(layers, X)


@pytest.mark.parametrize("convert", [*[*BASES.values()][1:], lora, lambda model: lora(quantize(model))])
def test_a_weight_has_its_shape_and_dtype_everywhere(convert):
    layer = nnx.Linear(64, 48, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    for weight in (
        convert(layer).kernel,
        convert({"w": layer.kernel[...]})["w"],
        convert(nnx.eval_shape(lambda: layer)).kernel,
    ):
        assert (weight.shape, weight.dtype, weight.ndim, weight.size) == ((64, 48), jnp.bfloat16, 2, 3072)


def test_an_adapted_model_is_an_nnx_model_like_any_other():
    adapted = trained(lora(quantize(nnx.Linear(32, 32, rngs=nnx.Rngs(0)), bits=4)))
    definition, state = nnx.split(adapted)
    for other in (nnx.clone(adapted), copy.deepcopy(adapted), pickle.loads(pickle.dumps(adapted))):
        assert_same(other(X), adapted(X))
    assert_same(jax.jit(lambda state: nnx.merge(definition, state)(X))(state), adapted(X))
    assert_same(jax.jit(lambda model: model(X))(adapted), adapted(X))
    assert_same(X @ adapted.kernel + adapted.bias, adapted(X))
    assert "LoRAParam" in repr(adapted)


@pytest.mark.parametrize("base", ["int8", "int4"])
def test_a_quantized_model_runs_under_a_librarys_own_jit(base):
    definition, state = nnx.split(small := BASES[base](Model()))
    expected = as_floats(small)(X)
    with refusing_to_rebuild():
        assert_same(jax.jit(lambda state: nnx.merge(definition, state)(X))(state), expected, 1e-4)


def test_the_tools_know_an_adapted_models_modules():
    adapted = lora(quantize(Model()))
    assert td.profile(adapted, X).by_module["head"].flops > 2 * 4 * 32 * 32
    assert "head" in td.capture(adapted, X).outputs
    assert td.memory(adapted, X).by_module["head"].by_kind["weights"].bytes == 32 * 32 + 4 * 32 * (3 + 16)


def test_column_major_factors_are_saved_as_they_are(tmp_path):
    weights, factors = {"w": normal(32, 8)}, {"w/down": normal(32, 4), "w/up": normal(4, 8)}
    turned = jax.tree.map(lambda x: jax.device_put(x, Format(Layout((1, 0)), x.sharding)), factors)
    assert not jax.device_get(turned["w/up"]).flags.c_contiguous
    save_file(jax.device_get(td.lora_factors(td.lora(weights, factors=turned))), tmp_path / "factors")
    assert_same(jax.tree.map(jnp.asarray, load_file(tmp_path / "factors")), factors, 0)


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_factors_are_sharded_as_their_weight(base, kind):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind))
    with jax.set_mesh(mesh):
        layer = nnx.Linear(64, 32, kernel_metadata={"out_sharding": ("x", "y")}, rngs=nnx.Rngs(0))
        adapted = lora(BASES[base](layer), rank=2)
        optimizer, x = nnx.Optimizer(adapted, optax.adam(0.01), wrt=nnx.Param), normal(4, 64)
        options = {"out_sharding": jax.P(None, "y")} if kind == AxisType.Explicit else {}
        loss = lambda model: (model(x, **options) ** 2).mean()
        step = td.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(loss)(model)))
        specs = nnx.get_partition_spec(nnx.state(adapted, nnx.Param))["kernel"]
        assert [specs[name].get_value() for name in ("down", "up")] == [jax.P("x", None), jax.P(None, "y")]
        for _ in range(2):
            down, up = td.lora_factors(adapted).values()
            merged = td.merge_lora(adapted)
            for array, spec in ((down, ["x"]), (up, [None, "y"]), (merged.kernel[...], ["x", "y"])):
                assert array.sharding.is_equivalent_to(NamedSharding(mesh, jax.P(*spec)), 2)
            assert_same(td.jit(loss)(adapted), loss(merged))
            step(adapted, optimizer)
        assert loss(adapted) < loss(layer)


def test_factors_are_on_their_weights_device():
    device = jax.devices()[-1]
    weights = {"w": jax.device_put(normal(32, 32), device)}
    factors = td.lora_factors(lora(quantize(weights)))
    loaded = td.lora_factors(td.lora(weights, factors=jax.device_get(factors)))
    assert all(x.devices() == {device} for x in (*factors.values(), *loaded.values()))
