"""Saving and loading weights and adapters."""

import json
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from helpers import assert_same, in_processes, normal
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, NamedSharding
from weight_helpers import lora, quantize, refusing_to_rebuild, trained

import tracedispatch as td

IDS = jnp.array([[1, 5, 31, 2]])


class Model(nnx.Module):
    def __init__(self, seed=0, width=32):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(32, width, rngs=rngs)
        self.conv = nnx.Conv(width, width, 3, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(width, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        self.mix = nnx.Einsum("btd,hdk->bthk", (2, width, 16), rngs=rngs)
        self.first = self.second = nnx.Linear(32, width, rngs=rngs)
        self.offset = nnx.data(jax.random.normal(rngs(), (width,)))

    def __call__(self, ids):
        x = self.mix(self.dropout(self.norm(self.conv(self.embed(ids))))).reshape(*ids.shape, 32)
        return self.embed.attend(self.first(x) + self.second(-x) / 2 + self.offset)


FORMS = {
    "plain": lambda model: model,
    "int8": quantize,
    "int4": lambda model: quantize(model, bits=4),
    "adapted": lambda model: trained(
        lora(model, rank=2, alpha=3, dropout=0.1, modules=["mix", "embed"], train="first")
    ),
    "adapted int4": lambda model: trained(lora(quantize(model, bits=4), rank=2)),
}
call = td.jit(lambda model: model(IDS))


@pytest.mark.parametrize("form", FORMS)
def test_a_model_loads_from_its_shapes_alone(form, tmp_path):
    call(model := FORMS[form](Model()))  # so that its statistics and its random state have moved on
    with refusing_to_rebuild():
        td.save_weights(model, path := tmp_path / "new" / "model.safetensors")
        loaded = td.load_weights(nnx.eval_shape(Model), str(path))
    assert_same(nnx.state(loaded), nnx.state(model), 0)
    assert_same(nnx.state(td.load_weights(FORMS["adapted"](Model(1)), path)), nnx.state(model), 0)
    assert loaded.first is loaded.second
    assert_same(call(loaded), call(model), 0)
    stored = sum(x.nbytes for x in safetensors.numpy.load_file(path).values())
    assert stored <= sum(x.nbytes for x in jax.tree.leaves(nnx.state(model)))


def _load_and_compare(folder):
    loaded = td.load_weights(nnx.eval_shape(Model), f"{folder}/weights")
    adapted = td.load_lora(quantize(Model(), bits=4), folder)
    for model in (loaded, adapted, td.merge_lora(loaded)):
        assert_same(call(model), jnp.load(f"{folder}/logits.npy"), 1e-4)


@pytest.mark.outside
def test_another_process_loads_the_files(tmp_path):
    td.save_weights(model := FORMS["adapted int4"](Model()), tmp_path / "weights")
    td.save_lora(model, tmp_path)
    np.save(tmp_path / "logits.npy", call(model))
    in_processes(_load_and_compare, [(str(tmp_path),)])


def test_any_dtype_layout_and_name_is_kept(tmp_path):
    x = normal(32, 16)
    tree = {
        name: x.astype(name)
        for name in "bfloat16 float16 float8_e4m3fn float8_e5m2 int4 bool complex64".split()
    }
    tree |= {"turned": jax.device_put(x, Format(Layout((1, 0)), x.sharding)), "view": np.asarray(x)[::2].T}
    tree |= {
        "a/b": x[0],
        "a": {"b": x[1]},
        "größe": jnp.float32(3),
        "empty": x[:0],
        "key": jax.random.key(3, impl="rbg"),
    }
    tree |= {"tied": lora(quantize([x, x])), "none": None}
    td.save_weights(tree, tmp_path / "weights")
    loaded = td.load_weights(jax.eval_shape(lambda: tree | {"tied": [x, x]}), tmp_path / "weights")
    assert_same(loaded, jax.tree.map(jnp.asarray, tree), 0)
    assert loaded["tied"][0] is loaded["tied"][1]


@pytest.mark.parametrize("form", ["plain", "int8", "adapted int4"])
def test_weights_load_with_the_models_shardings(form, tmp_path):
    make = lambda *spec: nnx.Linear(64, 32, kernel_metadata={"out_sharding": spec}, rngs=nnx.Rngs(0))
    with jax.set_mesh(mesh := jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2)):
        td.save_weights(saved := FORMS[form](make("x", "y")), tmp_path / "weights")
        loaded = td.load_weights(nnx.eval_shape(lambda: make("y", None)), tmp_path / "weights")
    assert_same(jax.tree.leaves(loaded), jax.tree.leaves(saved), 0)
    largest = max(jax.tree.leaves(loaded), key=lambda x: x.nbytes)
    assert largest.sharding.is_equivalent_to(NamedSharding(mesh, jax.P("y")), 2)


@pytest.mark.parametrize("save", [lambda model, folder: td.save_weights(model, folder / "w"), td.save_lora])
def test_a_failed_write_leaves_the_old_files(save, tmp_path):
    save(adapted := lora({"w": normal(8, 8)}), tmp_path)
    files = lambda: {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    before = files()

    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    with mock.patch.object(safetensors.numpy, "save_file", fail), pytest.raises(KeyboardInterrupt):
        save(td.lora(trained(adapted), factors=td.lora_factors(adapted), alpha=3), tmp_path)
    assert files() == before
    (tmp_path / "usual").touch()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            {"a": normal(8, 4), "b": normal(5)},
            r"a is float32\[8, 8\] in the file, and float32\[8, 4\] in the model",
        ),
        ({"a": normal(8, 8).astype("bfloat16"), "b": normal(4)}, r"a is float32.*bfloat16"),
        ({"a": normal(8, 8), "b": normal(4), "c": normal(1)}, "the model has c, which the file lacks"),
        ({"a": normal(8, 8)}, "the file has b, which the model lacks"),
    ],
)
def test_a_file_for_another_model_names_the_first_difference(model, message, tmp_path):
    td.save_weights(quantize({"a": normal(8, 8), "b": normal(4)}), tmp_path / "weights")
    with pytest.raises(ValueError, match=f"for another model: {message}"):
        td.load_weights(model, tmp_path / "weights")


def test_a_tie_that_the_file_does_not_have_is_refused(tmp_path):
    model = Model()
    model.second = nnx.Linear(32, 32, rngs=nnx.Rngs(5))
    td.save_weights(model, tmp_path / "weights")
    with pytest.raises(ValueError, match="first/bias and second/bias are one variable"):
        td.load_weights(Model(), tmp_path / "weights")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "truncated.*first tensor cut off is b"),
        (lambda data: data[:-20], "truncated.*first tensor cut off is a"),
        (lambda data: data[:30], "truncated.*within its header"),
        (lambda data: b"", "truncated.*after 0 bytes"),
        (lambda data: b"<html>Not found</html>", "not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"3"'), "version 3 of the format"),
        (lambda data: data.replace(b'"a":{"dtype"', b'"c":{"dtype"'), "damaged"),
        (lambda data: safetensors.numpy.save({"a": np.ones(3)}), "not from td.save_weights"),
    ],
)
def test_a_damaged_file_is_named(damage, message, tmp_path):
    td.save_weights(model := {"a": normal(8, 8), "b": normal(4)}, path := tmp_path / "weights")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        td.load_weights(model, path)


def test_what_cannot_be_saved_is_named(tmp_path):
    with pytest.raises(TypeError, match="conv/bias has no values"):
        td.save_weights(nnx.eval_shape(Model), tmp_path / "weights")
    with pytest.raises(FileNotFoundError):
        td.load_weights(Model(), tmp_path / "weights")
    assert not os.listdir(tmp_path)


def test_an_adapter_of_any_model_comes_back(tmp_path):
    adapted = trained(lora(FORMS["adapted"](Model()), rank=3, modules="conv"))
    adapted.first.kernel[...] += 1
    call(adapted)
    td.save_lora(adapted, tmp_path / "adapter")
    for model in (Model(), trained(lora(Model()))):
        loaded = td.load_lora(model, tmp_path / "adapter")
        assert_same(td.lora_factors(loaded), td.lora_factors(adapted), 0)
        assert_same(nnx.state(loaded, nnx.Param), nnx.state(adapted, nnx.Param), 0)
        assert_same(
            *(call(nnx.view(x, deterministic=True, use_running_average=True)) for x in (loaded, adapted))
        )


def as_peft_writes(folder, tensors=None, **settings):
    tensors = tensors or {"q.lora_A.weight": normal(2, 8), "q.lora_B.weight": normal(8, 2, seed=1)}
    named = {f"base_model.model.{name}": np.asarray(x) for name, x in tensors.items()}
    safetensors.numpy.save_file(named, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "use_dora": False, "loftq_config": {}} | settings
    (folder / "adapter_config.json").write_text(json.dumps(config), "utf-8-sig")
    return tensors.values()


def layers():
    return nnx.Dict(q=nnx.Linear(8, 8, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({}, 3),
        ({"use_rslora": True}, 6 / 2**0.5),
        ({"r": 5, "rank_pattern": {"^q": 2}, "alpha_pattern": {"k": 1, "q": 8}}, 4),
    ],
)
def test_the_scale_is_pefts(settings, scale, tmp_path):
    a, b = as_peft_writes(tmp_path, **settings)
    expected = layers().q.kernel[...] + scale * (b @ a).T
    assert_same(td.merge_lora(td.load_lora(layers(), tmp_path)).q.kernel[...], expected)
    tree = {"q": {"kernel": layers().q.kernel[...].T}}
    with pytest.raises(ValueError, match="which axis of q/kernel is its input"):
        td.load_lora(tree, tmp_path)
    loaded = td.load_lora(tree, tmp_path, example=lambda p: p["q"]["kernel"] @ jnp.ones(8))
    assert_same(td.merge_lora(loaded)["q"]["kernel"], expected.T)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"lora_bias": True}, "lora_bias"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"a_variant_of_next_year": {"size": 2}}, "a_variant_of_next_year"),
    ],
)
def test_other_variants_are_refused_by_name(settings, message, tmp_path):
    as_peft_writes(tmp_path, **settings)
    with pytest.raises(NotImplementedError, match=message):
        td.load_lora(layers(), tmp_path)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"k.lora_A.weight": (2, 8), "k.lora_B.weight": (8, 2)}, "adapts k, which the model lacks"),
        ({"q.lora_A.weight": (2, 4), "q.lora_B.weight": (8, 2)}, r"\[2, 4\] and \[8, 2\] of q do not make"),
        (
            {"q.lora_A.weight": (3, 8), "q.lora_B.weight": (8, 3)},
            "the rank 2, but its factors have the rank 3",
        ),
        ({"q.lora_A.weight": (2, 8)}, "only lora_A for q"),
        ({"q.lora_A.weight": (2, 8), "q.lora_B.weight": (8, 2), "q.more": (8,)}, "has q.more"),
    ],
)
def test_an_adapter_for_another_model_is_named(tensors, message, tmp_path):
    as_peft_writes(tmp_path, {name: normal(*shape) for name, shape in tensors.items()})
    with pytest.raises(ValueError, match=message):
        td.load_lora(layers(), tmp_path)
