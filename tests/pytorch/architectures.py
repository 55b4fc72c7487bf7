"""Small random instances of transformers' architectures, each with the inputs of one call."""

import inspect

import torch
import transformers

VOCABULARY = 96
_SMALL = {
    32: "hidden_size d_model n_embd dim embedding_size projection_dim word_embed_proj_dim emb_dim",
    48: "intermediate_size d_ff n_inner hidden_dim ffn_dim encoder_ffn_dim decoder_ffn_dim "
    "intermediate_size_mlp moe_intermediate_size shared_expert_intermediate_size",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
    "num_key_value_heads num_experts_per_tok",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads "
    "num_local_experts num_experts rotary_dim",
    8: "head_dim d_kv patch_size",
    64: "max_position_embeddings n_positions",
    VOCABULARY: "vocab_size",
    24: "image_size",
    0: "pad_token_id",
    1: "bos_token_id",
    3: "eos_token_id",
}
SMALL = {name: size for size, names in _SMALL.items() for name in names.split()}


def tokens(length=7):
    return torch.randint(4, VOCABULARY, (2, length))


def text(*, left=False):
    mask = torch.ones(2, 7, dtype=torch.long)
    mask[0, slice(0, 2) if left else slice(5, 7)] = 0
    return {"input_ids": tokens() * mask, "attention_mask": mask}


def causal():
    inputs = text(left=True)
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"].cumsum(-1) < 2, -100)
    return inputs | {"labels": labels}


def masked():
    return text() | {"labels": tokens().masked_fill(torch.rand(2, 7) < 0.5, -100)}


def translation():
    return text() | {"labels": tokens(5)}


def image(size=24):
    return lambda: {"pixel_values": torch.randn(2, 3, size, size)}


def labelled_image(size=24):
    return lambda: image(size)() | {"labels": torch.tensor([0, 1])}


def audio():
    return {"input_values": torch.randn(2, 200)}


_WINDOW = {"sliding_window": 4}
_SEQ2SEQ = {"decoder_start_token_id": 1}
_WAVE = {
    "conv_dim": (8, 8),
    "conv_kernel": (6, 3),
    "conv_stride": (4, 2),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
_TOWER = {
    name: SMALL[name]
    for name in "hidden_size intermediate_size num_hidden_layers num_attention_heads".split()
}
_TOWERS = {
    "text_config": _TOWER | {"vocab_size": VOCABULARY, "eos_token_id": 2, "bos_token_id": 1},
    "vision_config": _TOWER | {"image_size": 24, "patch_size": 8},
}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}

ARCHITECTURES = {
    "LlamaForCausalLM": (causal, {"tie_word_embeddings": True}),
    "MistralForCausalLM": (causal, _WINDOW),
    "Qwen2ForCausalLM": (causal, {}),
    "Qwen3ForCausalLM": (causal, {}),
    "GemmaForCausalLM": (causal, {}),
    "Gemma2ForCausalLM": (causal, _WINDOW),
    "Gemma3ForCausalLM": (causal, _WINDOW),
    "PhiForCausalLM": (causal, {}),
    "Phi3ForCausalLM": (causal, {}),
    "Olmo2ForCausalLM": (causal, {}),
    "GPT2LMHeadModel": (causal, {}),
    "GPTNeoXForCausalLM": (causal, {}),
    "GPTJForCausalLM": (causal, {}),
    "OPTForCausalLM": (causal, {}),
    "BloomForCausalLM": (causal, {}),
    "FalconForCausalLM": (causal, {}),
    "MptForCausalLM": (causal, {"max_seq_len": 64}),
    "MambaForCausalLM": (causal, {"state_size": 4}),
    "Llama4ForCausalLM": (causal, {"attention_chunk_size": 4}),  # a mixture of experts
    "MixtralForCausalLM": (causal, {}),  # another
    "BertForMaskedLM": (masked, {}),
    "RobertaForMaskedLM": (masked, {}),
    "DistilBertForMaskedLM": (masked, {}),
    "AlbertForMaskedLM": (masked, {}),
    "ElectraForMaskedLM": (masked, {}),
    "DebertaV2ForMaskedLM": (masked, {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "MPNetForMaskedLM": (masked, {}),
    "ModernBertForMaskedLM": (masked, {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 3}),
    "T5ForConditionalGeneration": (translation, _SEQ2SEQ),
    "BartForConditionalGeneration": (translation, _SEQ2SEQ | {"forced_eos_token_id": 3}),
    "MarianMTModel": (translation, _SEQ2SEQ),
    "ViTForImageClassification": (labelled_image(), {}),
    "DeiTModel": (image(), {}),
    "BeitModel": (image(), {"use_relative_position_bias": True}),
    "Dinov2Model": (image(32), {}),  # which interpolates its positions
    "SwinForImageClassification": (
        labelled_image(32),
        {
            "image_size": 32,
            "patch_size": 2,
            "embed_dim": 8,
            "depths": [2, 2],
            "num_heads": [2, 2],
            "window_size": 4,
        },
    ),
    "ResNetForImageClassification": (labelled_image(), _STAGES),
    "ConvNextForImageClassification": (labelled_image(), _STAGES | {"num_stages": 2, "patch_size": 4}),
    "MobileNetV2ForImageClassification": (labelled_image(32), {"depth_multiplier": 0.25}),
    "SegformerForSemanticSegmentation": (
        image(32),
        _STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "decoder_hidden_size": 8},
    ),
    "CLIPModel": (lambda: text() | image()() | {"return_loss": True}, _TOWERS),
    "SiglipModel": (lambda: text() | image()(), _TOWERS),
    "WhisperForConditionalGeneration": (
        lambda: {"input_features": torch.randn(2, 8, 20), "labels": tokens(5)},
        _SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 32},
    ),
    "Wav2Vec2ForCTC": (audio, _WAVE),
    "HubertModel": (audio, _WAVE),
    "WavLMModel": (audio, _WAVE),
    "ASTModel": (lambda: {"input_values": torch.randn(2, 28, 18)}, {"max_length": 28, "num_mel_bins": 18}),
}


def build(name, **changes):
    """A model in eval mode, and its inputs. Its weights are moved, since a 0 or a 1 would hide errors."""
    torch.manual_seed(0)
    cls, (inputs, own) = getattr(transformers, name), ARCHITECTURES[name]
    accepted = inspect.signature(cls.config_class.__init__).parameters
    sizes = {key: size for key, size in SMALL.items() if key in accepted}
    model = cls(cls.config_class(**sizes | own | changes)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model, inputs()
