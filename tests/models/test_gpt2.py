import json
import sys

import jax
import jax.numpy as jnp
import lora
import numpy as np
import optax
import pytest
import tokenizers
from flax import nnx
from helpers import Recording, assert_same, composites
from safetensors.numpy import load_file, save_file

import tracedispatch as td
from tracedispatch.models.gpt2 import generate, likeliest_next, next_token_loss
from tracedispatch.models.pretrained import CheckpointError, load_gpt2, load_tokenizer

# The figures are PyTorch's, from transformers in float32.
NAME = "distilbert/distilgpt2"
IDS = [464, 17050, 23246, 262, 2746, 290]
BATCH = jnp.array([IDS])


@pytest.fixture(scope="module")
def distilgpt2():
    return load_gpt2(NAME)


def interpreted(fn):
    graphs = []

    def run(*args):
        graphs[:] = graphs or [td.trace(fn, *args)]
        return graphs[0](*args)

    return run


@pytest.mark.hub
@pytest.mark.xdist_group("distilgpt2")
@pytest.mark.parametrize(
    "way", ["td.jit", *(pytest.param(way, marks=pytest.mark.sweep) for way in ("interpreter", "mode"))]
)
def test_distilgpt2_matches_pytorch(distilgpt2, way):
    mode = Recording()
    wrap = {"td.jit": td.jit, "interpreter": interpreted, "mode": mode}[way]
    loss, grads = wrap(td.value_and_grad(next_token_loss))(distilgpt2, BATCH)
    assert loss == pytest.approx(8.15993, abs=1e-4)
    norm = np.sqrt(sum(np.square(g, dtype=np.float64).sum() for g in map(np.asarray, jax.tree.leaves(grads))))
    assert norm == pytest.approx(62.853, abs=2e-3)
    logits, ids = jax.lax.top_k(wrap(lambda model, ids: model(ids))(distilgpt2, BATCH)[0, -1], 5)
    assert ids.tolist() == [262, 663, 973, 1043, 788]
    np.testing.assert_allclose(logits, [-63.2039, -64.4813, -64.6650, -64.6944, -64.9356], atol=2e-4)
    greedy = generate(distilgpt2, IDS, 12, wrap(likeliest_next))
    assert greedy == [262, 2438, 284, 262, 17050, 13, 198, 198, 198, 198, 198, 198]
    assert way != "mode" or mode.count("dot_general") > 13 * 37  # a forward pass has 37


@pytest.mark.hub
@pytest.mark.xdist_group("distilgpt2")
def test_distilgpt2_has_its_composites_and_fine_tuning_lowers_its_loss(distilgpt2):
    assert load_tokenizer(NAME).encode("The compiler traced the model and").ids == IDS
    assert composites(td.trace(distilgpt2, BATCH)) == {
        "attention": 6,
        "gelu": 6,
        "layer_norm": 13,
        "embedding": 2,
    }
    model = nnx.clone(distilgpt2)
    optimizer = nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)

    @td.jit
    def step(ids):
        loss, grads = td.value_and_grad(next_token_loss)(model, ids)
        optimizer.update(model, grads)
        return loss

    losses = [float(step(BATCH)) for _ in range(4)]
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] / 2


CONFIG = {"model_type": "gpt2", "vocab_size": 7, "n_positions": 5, "n_embd": 4, "n_layer": 1, "n_head": 2}


@pytest.fixture
def folder(tmp_path):
    layers = {"attn.c_attn": (4, 12), "attn.c_proj": (4, 4), "mlp.c_fc": (4, 16), "mlp.c_proj": (16, 4)}
    layers = {f"h.0.{name}": shape for name, shape in (layers | {"ln_1": (4,), "ln_2": (4,)}).items()}
    shapes = {"wte.weight": (7, 4), "wpe.weight": (5, 4)}
    for name, shape in (layers | {"ln_f": (4,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    tensors = {name: np.full(shape, i, np.float16) for i, (name, shape) in enumerate(shapes.items())}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG), encoding="utf-8-sig")
    return tmp_path


def test_loading_from_a_folder(folder):
    model = load_gpt2(folder, dropout=0.5)
    assert model.blocks[0].qkv.bias[...].tolist() == [3.0] * 12 and model.norm.bias.dtype == jnp.float32
    first, second = (model.dropout(jnp.ones(64)) for _ in range(2))
    assert (first != second).any()
    assert len(greedy := generate(model, [1, 2], 6)) == 6  # past the last position, the window slides
    assert generate(model, [1, 2], 6, td.jit(likeliest_next, pad=True), pad=False) == greedy
    with pytest.raises(ValueError, match="at most 5 tokens, got 6"):
        model(BATCH)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bert"}, "model_type='bert'"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ({"activation_function": "relu"}, "activation_function='relu'"),
        ({"n_layer": 2}, "has no tensor h.1."),
        ({"n_layer": "one"}, "n_layer='one'"),
        ({"vocab_size": 8}, r"wte.weight in .* has the shape \(7, 4\)"),
    ],
)
def test_a_config_that_does_not_fit_is_named(folder, change, message):
    (folder / "config.json").write_text(json.dumps(CONFIG | change))
    with pytest.raises(CheckpointError, match=message):
        load_gpt2(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes(b"{half")
    with pytest.raises(CheckpointError, match=name):
        load_gpt2(folder)
    (folder / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {name}"):
        load_gpt2(folder)


def test_shards_other_names_and_a_weight_that_is_saved_as_the_head(folder):
    expected = nnx.state(load_gpt2(folder))
    tensors = {f"transformer.{name}": x for name, x in load_file(folder / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors.pop("transformer.wte.weight")
    shards = {name: f"model-{at % 2}.safetensors" for at, name in enumerate(tensors)}
    for file in set(shards.values()):
        save_file({name: x for name, x in tensors.items() if shards[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (index := folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    sizes = {"max_position_embeddings": 5, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps({"vocab_size": 7, "n_head": 4, **sizes}))
    model = load_gpt2(folder)
    assert_same(nnx.state(model), expected)
    assert model.config.heads == 2
    (folder / "model-1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="has no model-1"):
        load_gpt2(folder)
    index.write_text(json.dumps({"weight_map": {"wte.weight": "../model.safetensors"}}))
    with pytest.raises(CheckpointError, match="files beside it"):
        load_gpt2(folder)


def test_a_tokenizers_padding_and_truncation_leave_a_prompt_alone(tmp_path):
    saved = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    cut = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    filled = {"strategy": {"Fixed": 8}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "a"}
    settings = json.loads(saved.to_str()) | {"truncation": cut, "padding": filled}
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    assert load_tokenizer(tmp_path).encode("abba").ids == [0, 1, 1, 0]


def test_a_missing_folder_is_named(tmp_path, monkeypatch):
    for source in (tmp_path / "absent", str(tmp_path / "absent"), "./absent"):
        with pytest.raises(FileNotFoundError, match=r"folder .*absent does not exist"):
            load_gpt2(source)

    def not_there(*args):
        raise RuntimeError("An HTTP library's own error,\non two lines")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", not_there)
    with pytest.raises(
        FileNotFoundError, match=r"no folder runs/absent, and config.json .* could not be downloaded"
    ):
        load_gpt2("runs/absent")


def test_a_missing_extra_says_how_to_get_it(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match=r"needs safetensors.*\[hub\]"):
        load_gpt2(folder)


@pytest.mark.hub
@pytest.mark.xdist_group("distilgpt2")
def test_int8_on_distilgpt2(distilgpt2):
    small = td.quantize(distilgpt2)
    size = lambda model: sum(leaf.nbytes for leaf in jax.tree.leaves(nnx.state(model)))
    assert size(small) < 0.26 * size(distilgpt2)
    assert td.jit(next_token_loss)(small, BATCH) == pytest.approx(8.15993, rel=0.01)
    assert generate(small, IDS, 1, td.jit(likeliest_next)) == [262]


@pytest.mark.hub
@pytest.mark.xdist_group("distilgpt2")
def test_the_lora_example_on_distilgpt2(distilgpt2):
    _, losses = lora.fine_tune(distilgpt2, lambda model: next_token_loss(model, BATCH), steps=6)
    assert losses[0] == pytest.approx(8.15993, abs=1e-4)
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] - 1
    assert next_token_loss(distilgpt2, BATCH) == pytest.approx(8.15993, abs=1e-4)  # the base is untouched
