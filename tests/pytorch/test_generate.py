"""`generate`, against that of transformers."""

import functools

import jax
import numpy as np
import pytest

pytest.importorskip("torch", reason="needs PyTorch; run `make test-torch`")

import torch
from pytorch.architectures import ARCHITECTURES, build, causal, translation
from pytorch.oracle import arrays

import tracedispatch as td

GENERATING = [name for name, (inputs, _) in ARCHITECTURES.items() if inputs in (causal, translation)]
GENERATING = [
    *(name for name in GENERATING if name != "MixtralForCausalLM"),
    "WhisperForConditionalGeneration",
]
SAMPLE = "Gemma2ForCausalLM", "T5ForConditionalGeneration"


@functools.cache
def pair(name):
    module, inputs = build(name)
    del inputs["labels"]
    with torch.no_grad():  # or a small random model says one token over and over
        for parameter in module.parameters():
            parameter.mul_(3 if parameter.ndim == 2 and len(parameter) != module.config.vocab_size else 1)
    return module, td.from_torch(module), inputs


def assert_same_tokens(name, **options):
    module, model, inputs = pair(name)
    wanted = module.generate(**inputs | options)
    np.testing.assert_array_equal(model.generate(**arrays(inputs | options)), wanted, strict=False)
    return wanted


@pytest.mark.filterwarnings("ignore::tracedispatch.PerformanceWarning")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in SAMPLE else pytest.mark.sweep) for name in GENERATING]
)
def test_greedy_tokens_of_a_padded_batch(name):
    assert_same_tokens(name, max_new_tokens=12, no_repeat_ngram_size=2)


def test_rows_end_at_their_own_tokens():
    free = assert_same_tokens("LlamaForCausalLM", max_new_tokens=12)
    ends = [int(free[0, 9]), int(free[1, 12])]
    ended = assert_same_tokens("LlamaForCausalLM", max_new_tokens=12, eos_token_id=ends, pad_token_id=5)
    assert ended.shape[1] <= 13 and ended[0, -1] == 5
    assert (
        assert_same_tokens("LlamaForCausalLM", min_new_tokens=8, eos_token_id=ends, pad_token_id=5).shape[1]
        > 15
    )
    assert assert_same_tokens("LlamaForCausalLM", max_new_tokens=1).shape == (2, 8)
    assert_same_tokens("LlamaForCausalLM", max_length=10, attention_mask=None)


def test_the_models_own_settings(monkeypatch):
    free = assert_same_tokens("LlamaForCausalLM", max_new_tokens=9)[1].tolist()
    settings = {
        "repetition_penalty": 1.5,
        "bad_words_ids": [free[6:8]],
        "suppress_tokens": [free[8]],
        "begin_suppress_tokens": [*range(40)],
        "forced_eos_token_id": 3,
        "max_new_tokens": 9,
    }
    for each in pair("LlamaForCausalLM")[:2]:
        for name, value in settings.items():
            monkeypatch.setattr(each.generation_config, name, value)
    assert assert_same_tokens("LlamaForCausalLM")[1, 7:].tolist() != free[7:]


def test_without_a_cache():
    assert_same_tokens("LlamaForCausalLM", max_new_tokens=5, use_cache=False)


def test_sampling_has_transformers_distribution():
    module, model, inputs = pair("LlamaForCausalLM")
    ids, count = inputs["input_ids"][1:], 2000
    options = {"do_sample": True, "temperature": 2.0, "top_k": 12, "top_p": 0.7, "max_new_tokens": 1}
    scores = module.generate(ids, **options, output_scores=True, return_dict_in_generate=True).scores[0][0]
    draw = lambda **more: model.generate(arrays(ids), **options, num_return_sequences=count, **more)[:, -1]
    shares, wanted = np.bincount(first := draw(), minlength=96) / count, scores.softmax(0).numpy()
    assert 1 < (wanted > 0).sum() < 12
    np.testing.assert_array_equal(shares > 0, wanted > 0)
    np.testing.assert_allclose(shares, wanted, atol=0.04)
    assert (first != draw()).any() and (draw(key=jax.random.key(1)) == draw(key=1)).all()


def test_quantized_weights():
    _, model, inputs = pair("LlamaForCausalLM")
    small = td.quantize(model, report=None)
    wanted = small.to_torch().generate(**inputs, max_new_tokens=6)
    np.testing.assert_array_equal(small.generate(**arrays(inputs), max_new_tokens=6), wanted)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_beams": 4}, NotImplementedError, "'num_beams'"),
        ({"typical_p": 0.5}, NotImplementedError, "'typical_p'"),
        ({"return_dict_in_generate": True}, NotImplementedError, "'return_dict_in_generate'"),
        ({"streamer": object()}, NotImplementedError, "'streamer'"),
        ({"max_new_tokens": 0}, ValueError, "max_new_tokens must be a positive"),
        ({"max_length": 7}, ValueError, "The prompt has 7 tokens"),
        ({"do_sample": True, "temperature": 0}, ValueError, "do_sample=False"),
        ({"attention_mask": np.tri(2, 7)}, ValueError, "padded on the left"),
        ({"input_ids": np.full((2, 7), 96)}, IndexError, "index 96"),
        ({"input_ids": np.ones(7, int)}, ValueError, r"\[batch, length\]"),
        ({"input_ids": "Hello"}, TypeError, "Tokenize"),
    ],
)
def test_what_is_refused(options, error, message):
    _, model, inputs = pair("LlamaForCausalLM")
    with pytest.raises(error, match=message):
        model.generate(**arrays(inputs) | options)


def test_a_setting_of_the_models_that_is_not_implemented(monkeypatch):
    _, model, inputs = pair("LlamaForCausalLM")
    monkeypatch.setattr(model.generation_config, "num_beams", 4)
    with pytest.raises(NotImplementedError, match=r"generation_config sets to 4\. Pass num_beams=1"):
        model.generate(**arrays(inputs))
    assert model.generate(**arrays(inputs), num_beams=1, max_new_tokens=1).shape == (2, 8)
    with pytest.raises(TypeError, match="LlamaModel cannot generate"):
        model.model.generate(**arrays(inputs))


@pytest.mark.sweep
def test_past_the_table_of_positions():
    _, model, inputs = pair("GPT2LMHeadModel")
    with pytest.raises(FloatingPointError, match="table of positions"):
        model.generate(**arrays(inputs), min_new_tokens=70, max_new_tokens=70)
