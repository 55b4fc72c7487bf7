"""Adapters go both ways between a model from `td.from_torch` and the real PEFT."""

import copy
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_same
from weight_helpers import lora, quantize, refusing_to_rebuild, trained

import tracedispatch as td

torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))
IDS = np.array([[1, 5, 31, 2, 7, 9], [3, 3, 8, 30, 4, 11]])
SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, num_key_value_heads=2, tie_word_embeddings=True, use_cache=False)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, use_cache=False)
    ),
    "bert": lambda: transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES)),
    "resnet": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    ),
}


def made(name):
    torch.manual_seed(0)
    x = np.random.default_rng(0).normal(size=(2, 3, 16, 16)).astype("f4") if name == "resnet" else IDS
    return MODELS[name]().eval(), x


def assert_same_logits(ours, theirs, x):
    with torch.no_grad():
        expected = jnp.asarray(theirs(torch.tensor(x)).logits.numpy())
    with refusing_to_rebuild():
        assert_same(td.jit(lambda model, x: model(x).logits)(ours, jnp.asarray(x)), expected, 1e-4)
    return expected


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "lora_dropout": 0.5}),
        (
            "llama",
            {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1.*q_proj": 3}},
        ),
        ("llama", {"target_modules": ["lm_head"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama", {"modules_to_save": ["lm_head"], "layers_to_transform": [1]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("bert", {"task_type": "SEQ_CLS", "bias": "all"}),
        ("resnet", {"target_modules": ["convolution"]}),
    ],
)
def test_an_adapter_from_peft_loads_and_goes_back(name, settings, tmp_path):
    module, x = made(name)
    theirs = peft.get_peft_model(copy.deepcopy(module), peft.LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    for parameter in theirs.parameters():
        parameter.data += parameter.requires_grad * 0.1 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path / "theirs")
    ours = td.load_lora(model := td.from_torch(module), tmp_path / "theirs")
    expected = assert_same_logits(ours, theirs, x)
    assert not np.allclose(expected, module(torch.tensor(x)).logits.detach(), atol=1e-3)
    td.save_lora(ours, tmp_path / "ours")
    assert_same_logits(ours, peft.PeftModel.from_pretrained(copy.deepcopy(module), tmp_path / "ours"), x)
    td.save_weights(ours, tmp_path / "weights")
    if "modules_to_save" not in settings:  # which gives the output layer a weight of its own
        assert_same_logits(td.load_weights(model, tmp_path / "weights"), theirs, x)
    assert_same_logits(td.from_torch(td.merge_lora(ours).to_torch()), theirs, x)
    if not {"modules_to_save", "bias"} & settings.keys():
        assert_same_logits(td.lora(model, factors=td.lora_factors(ours)), theirs, x)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"modules": ["q_proj", "v_proj"], "dropout": 0.1}),
        ("llama", {"modules": ["lm_head", "layers/0/mlp"]}),
        ("gpt2", {}),
        ("bert", {"modules": ["query"], "train": ["classifier", "LayerNorm"]}),
        ("resnet", {}),
    ],
)
def test_an_adapter_that_is_trained_here_loads_in_peft(name, options, tmp_path):
    module, x = made(name)
    ours = lora(td.from_torch(module), rank=2, alpha=5, **options)
    if name == "llama":
        ours = lora(ours, rank=3, modules="layers/1/self_attn/k_proj")
    optimizer = nnx.Optimizer(ours, optax.adam(0.02), wrt=nnx.Param)
    loss = lambda model: ((model(jnp.asarray(x)).logits - 1) ** 2).mean()
    step = td.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(loss)(model)))
    ours.train()
    for _ in range(3):
        step(ours, optimizer)
    ours.eval()
    td.save_lora(ours, tmp_path)
    expected = assert_same_logits(ours, peft.PeftModel.from_pretrained(copy.deepcopy(module), tmp_path), x)
    assert not np.allclose(expected, module(torch.tensor(x)).logits.detach(), atol=1e-3)
    again = td.load_lora(td.from_torch(module), tmp_path)
    assert_same(again(jnp.asarray(x)).logits, expected, 1e-4)
    assert td.lora_factors(again).keys() == td.lora_factors(ours).keys()


def test_the_usual_adapter_has_the_usual_config(tmp_path):
    td.save_lora(lora(td.from_torch(made("llama")[0]), alpha=16, modules=["q_proj", "v_proj"]), tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert [config[name] for name in ("r", "lora_alpha", "target_modules")] == [8, 16, ["q_proj", "v_proj"]]


def test_training_from_the_same_start_gives_pefts_losses(tmp_path):
    module, x = made("llama")
    theirs = peft.get_peft_model(copy.deepcopy(module), peft.LoraConfig(r=4, lora_alpha=8))
    theirs.save_pretrained(tmp_path)
    ours, ids = td.load_lora(td.from_torch(module), tmp_path), jnp.asarray(x)
    optimizer, rule = (
        nnx.Optimizer(ours, optax.adam(0.01), wrt=nnx.LoRAParam),
        torch.optim.Adam(theirs.parameters(), 0.01),
    )

    @td.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: model(ids, labels=ids).loss)(model)
        optimizer.update(model, grads)
        return loss

    for _ in range(5):
        rule.zero_grad()
        (expected := theirs(torch.tensor(x), labels=torch.tensor(x)).loss).backward()
        rule.step()
        np.testing.assert_allclose(step(ours, optimizer), expected.item(), rtol=1e-5)


def test_dora_from_peft_is_refused(tmp_path):
    module, _ = made("llama")
    peft.get_peft_model(copy.deepcopy(module), peft.LoraConfig(use_dora=True)).save_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match="DoRA"):
        td.load_lora(td.from_torch(module), tmp_path)


def test_what_peft_cannot_adapt_is_left_out_or_refused(tmp_path):
    model = td.from_torch(torch.nn.TransformerEncoderLayer(8, 2, 16))
    assert {name.partition("/")[0] for name in td.lora_factors(lora(model))} == {"linear1", "linear2"}
    with pytest.raises(ValueError, match="PEFT could not load factors for self_attn/out_proj/weight"):
        td.save_lora(lora(model, modules="out_proj"), tmp_path)


def test_four_bits_load_into_a_model_without_weights_and_generate(tmp_path):
    module, x = made("llama")
    adapted = trained(lora(quantize(td.from_torch(module), bits=4), dropout=0.5))
    td.save_weights(adapted, tmp_path / "weights")
    with torch.device("meta"):
        empty = td.from_torch(MODELS["llama"]().eval())
    options = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": 0}
    expected = adapted.to_torch().generate(torch.tensor(x), **options)
    with refusing_to_rebuild():
        found = td.load_weights(empty, tmp_path / "weights").generate(jnp.asarray(x), **options)
    np.testing.assert_array_equal(jax.device_get(found), expected)
