"""Models of transformers: small random ones of each architecture, and some with their published weights."""

import numpy as np
import pytest

pytest.importorskip("torch", reason="needs PyTorch; run `make test-torch`")

import torch
import transformers
from pytorch.architectures import ARCHITECTURES, build
from pytorch.oracle import arrays, assert_agrees, assert_close

import tracedispatch as td
from tracedispatch.bench import converted
from tracedispatch.cli import main

IS_VERSION_4 = transformers.__version__.startswith("4.")
SAMPLE = "Llama4ForCausalLM", "BertForMaskedLM", "ResNetForImageClassification", "Wav2Vec2ForCTC"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in SAMPLE else pytest.mark.sweep) for name in ARCHITECTURES]
)
def test_outputs_and_gradients(name):
    module, inputs = build(name)
    if (
        name == "MixtralForCausalLM" and IS_VERSION_4
    ):  # which loops in Python over the experts that were chosen
        with pytest.raises(td.UnsupportedTorchError, match="block_sparse_moe"):
            td.from_torch(module)(**arrays(inputs))
    else:
        assert_agrees(module, **inputs)


@pytest.mark.parametrize(
    "name",
    [
        "WhisperForConditionalGeneration",
        pytest.param("BartForConditionalGeneration", marks=pytest.mark.sweep),
    ],
)
def test_training_mode_with_layerdrop_at_its_default(name):
    module, inputs = build(name, dropout=0.0, encoder_layers=1, decoder_layers=1)
    assert_agrees(module.train(), **inputs)


def test_a_cache_goes_back_in():
    module, inputs = build("GPT2LMHeadModel", n_layer=1)
    model, ids = td.from_torch(module), arrays(inputs["input_ids"][1:])
    cache = td.jit(model)(ids[:, :5]).past_key_values
    assert isinstance(cache, transformers.DynamicCache)
    name = "past_key_values" if IS_VERSION_4 else "cache"
    assert_close(model(ids[:, 5:], **{name: cache}).logits, module(inputs["input_ids"][1:]).logits[:, 5:])
    assert cache.layers[0].keys.shape[2] == 7  # it has grown in place, as in PyTorch


def test_a_models_own_methods_and_settings():
    module, inputs = build("CLIPModel")
    model = td.from_torch(module)
    features, wanted = (each.get_image_features for each in (model, module))
    got, want = td.jit(features)(arrays(inputs["pixel_values"])), wanted(inputs["pixel_values"])
    assert_close(getattr(got, "pooler_output", got), getattr(want, "pooler_output", want))
    with pytest.raises(AttributeError, match="to_torch"):
        model.gradient_checkpointing_enable()
    with pytest.raises(td.UnsupportedTorchError, match="gives no tensor"):
        td.from_torch(build("BertForMaskedLM")[0]).get_output_embeddings()
    assert model.config.projection_dim == 32
    with pytest.raises(AttributeError, match=r"before td\.from_torch"):
        model.config.projection_dim = 8


@pytest.mark.sweep
@pytest.mark.hub
@pytest.mark.parametrize("name", converted.MODELS)
def test_the_logits_of_published_weights(name):
    module, inputs = converted.MODELS[name].load(), converted.MODELS[name].inputs(1)
    with torch.no_grad():
        wanted = module(**{key: torch.tensor(x) for key, x in inputs.items()}).logits
    assert_close(td.jit(td.from_torch(module))(**inputs).logits, wanted)


def speech():
    """A gliding tone with overtones. Whisper hears something in it."""
    seconds = np.arange(48_000) / 16_000
    return (
        sum(np.sin(2 * np.pi * k * (120 * seconds + 30 * np.sin(4 * seconds))) / k for k in range(1, 9)) / 4
    )


@pytest.mark.sweep
@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "options"),
    [("smollm", {}), ("t5", {}), ("whisper", {}), ("whisper", {"language": "french", "task": "translate"})],
)
def test_the_greedy_text_of_published_weights(name, options):
    module, source = converted.MODELS[name].load(), converted.MODELS[name].source
    if name == "whisper":
        extract = transformers.AutoFeatureExtractor.from_pretrained(source)
        inputs = extract([speech(), speech()[::3]], sampling_rate=16_000, return_tensors="pt")
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source, padding_side="right" if name == "t5" else "left"
        )
        prompts = ["translate English to German: The house is wonderful.", "The capital of France is"]
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    wanted = module.generate(**inputs, max_new_tokens=24, **options)
    found = td.from_torch(module).generate(**arrays(dict(inputs)), max_new_tokens=24, **options)
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.hub
def test_the_demo_on_a_folder(tmp_path, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.save_pretrained(tmp_path)
    build("LlamaForCausalLM", vocab_size=len(tokenizer), num_hidden_layers=1)[0].save_pretrained(tmp_path)
    assert main(["demo", "--model", str(tmp_path), "--steps", "3", "--tokens", "3", "--prompt", "Ships"]) == 0
    output = capsys.readouterr().out
    for part in ("LlamaForCausalLM", "aten::linear", "3/3", "\n  Ships", "nnx.jit_partial"):
        assert part in output


@pytest.mark.sweep
def test_bfloat16_with_every_layers_outputs():
    module, inputs = build("LlamaForCausalLM", attn_implementation="eager")
    model, ids = td.from_torch(module.bfloat16()), inputs["input_ids"][1:]
    flags = {"output_hidden_states": True, "output_attentions": True}
    found, wanted = td.jit(model)(arrays(ids), **flags), module(ids, **flags)
    for got, want in zip(*(each.hidden_states + each.attentions for each in (found, wanted)), strict=True):
        assert_close(got, want, tolerance=3e-2)
    np.testing.assert_array_equal(
        model.generate(arrays(ids), max_new_tokens=3), module.generate(ids, max_new_tokens=3)
    )
