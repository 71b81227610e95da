"""Current model families, shrunk from the shape that transformers has for each. Their layers and wrappers stay."""

import copy
from typing import NamedTuple

import torch
import transformers
from transformers import AutoConfig

from tests.support.models import small_tokenizer

MOST_PARAMETERS = 500_000

_SMALL = {
    32: "hidden_size out_hidden_size output_proj_dims projector_input_dim projector_output_dim vision_output_dim",
    48: "intermediate_size intermediate_size_mlp",
    16: "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size kv_lora_rank q_lora_rank "
    "moe_shared_expert_intermediate_size num_position_embeddings position_embedding_size mamba_d_head mamba_head_dim",
    8: "head_dim linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size mamba_chunk_size chunk_size "
    "qk_rope_head_dim qk_nope_head_dim v_head_dim hc_lowrank indexer_head_dim hidden_size_per_layer_input",
    4: "num_hidden_layers num_attention_heads num_heads num_experts num_local_experts n_routed_experts "
    "linear_num_value_heads mamba_n_heads mamba_num_heads",
    2: "num_key_value_heads num_experts_per_tok linear_num_key_heads n_groups",
    1: "depth n_group topk_group first_k_dense_replace num_dense_layers",
}
# Windows, chunks and the budget of sparse attention are shorter than the test sequences.
_SIZES = {name: size for size, names in _SMALL.items() for name in names.split()} | {
    "sliding_window": 5,
    "attention_chunk_size": 6,
    "floor_scale": 4,
    "indexer_budget": 8,
    "initializer_range": 0.1,
}
_TOWER = _SIZES | {"num_hidden_layers": 1, "num_key_value_heads": 4, "subsampling_conv_channels": [8, 4]}


class Family(NamedTuple):
    model_type: str
    text: dict = {}
    """What the published models set and transformers' defaults lack, and sizes that depend on others."""
    towers: dict = {}


_MAMBA, _FULL, _SLIDING = "linear_attention", "full_attention", "sliding_attention"
_MROPE = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_GEMMA4 = {
    "layer_types": [_SLIDING, _FULL] * 2,
    "per_layer_config": {1: {"head_dim": 16}, 3: {"head_dim": 16}},
    "num_kv_shared_layers": 2,
    "final_logit_softcapping": 3.0,
}

# By their names in docs/models.md.
FAMILIES = {
    "Llama 3": Family("llama", {"tie_word_embeddings": True}),
    "Llama 4": Family("llama4", towers={"vision_config": {"image_size": 28}}),
    "Llama 4, text only": Family("llama4_text"),
    "Qwen2.5": Family("qwen2"),
    "Qwen3": Family("qwen3"),
    "Qwen3 MoE": Family("qwen3_moe"),
    "Qwen3-VL": Family("qwen3_vl", {"rope_parameters": _MROPE}, {"vision_config": {"deepstack_visual_indexes": [0]}}),
    "Qwen3-Next": Family("qwen3_next"),
    "Qwen3.5": Family("qwen3_5"),
    "Qwen3.5 MoE": Family("qwen3_5_moe"),
    "Qwen4": Family("qwen4"),
    "Qwen4 MoE": Family(
        "qwen4_moe",
        {"ple_layer_ids": [2], "ple_embed_dim": 32, "heads_per_ngram": 2, "ngram_vocab_size_base": 100},
    ),
    "gpt-oss": Family("gpt_oss"),
    "Gemma 3": Family("gemma3", {"layer_types": [_SLIDING, _FULL] * 2}),
    "Gemma 4": Family("gemma4", _GEMMA4, {"vision_config": {}, "audio_config": {}}),
    "Mistral 3": Family("mistral3"),
    "Mixtral": Family("mixtral"),
    "Phi-4": Family("phi3"),
    "OLMo 3": Family("olmo3"),
    "OLMo Hybrid": Family("olmo_hybrid"),
    "SmolLM3": Family("smollm3"),
    "DeepSeek-V3": Family("deepseek_v3", {"num_key_value_heads": 4}),
    "GLM-4.5": Family("glm4_moe"),
    "LFM2": Family("lfm2", {"layer_types": ["conv", "conv", _FULL, "conv"], "block_multiple_of": 16}),
    "Granite 4": Family("granitemoehybrid", {"layer_types": [_MAMBA, _MAMBA, _FULL, _MAMBA], "logits_scaling": 2.0}),
    "Nemotron-H": Family("nemotron_h"),
    "Falcon-H1": Family("falcon_h1", {"mamba_d_ssm": 64}),
}


def _small(published, sizes):
    return {name: size for name, size in sizes.items() if published.get(name) is not None}


def shrunk_config(name, **changes):
    return config_of(FAMILIES[name], len(small_tokenizer()), {}, **changes)


def config_of(family, tokens, outer, **changes):
    """`outer` is for a multimodal model's own config, and `changes` for that of its text."""
    published = AutoConfig.for_model(family.model_type, **{key: {} for key in family.towers})
    own = published.get_text_config().to_dict()
    vocabulary = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), tokens)
    text = _small(own, _SIZES | vocabulary) | {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    text |= copy.deepcopy(family.text) | changes
    if published.get_text_config() is published:
        return AutoConfig.for_model(family.model_type, **text)
    towers = {
        key: _small(getattr(published, key).to_dict(), _TOWER) | family.towers.get(key, {})
        for key in published.sub_configs
        if key != "text_config"
    }
    return AutoConfig.for_model(family.model_type, text_config=text, **towers, **outer)


def published_class(config):
    multimodal = config.get_text_config() is not config
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def shrunk_model(name, **changes):
    return random_model(shrunk_config(name, **changes), name)


def random_model(config, name):
    with torch.device("meta"):  # one size that was missed would take all memory
        count = published_class(config).from_config(copy.deepcopy(config)).num_parameters()
    assert count < MOST_PARAMETERS, f"{name} still has {count:,} parameters"
    torch.manual_seed(0)
    model = published_class(config).from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for weight in model.parameters():  # norms, biases and sinks start at values that hide mistakes
            weight += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    return model


def save_family(folder, name, **changes):
    shrunk_model(name, **changes).save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    return folder


def open_published(folder, adapter=None):
    """As a user would, with no detalign. Every weight must have its place."""
    import peft

    kind = getattr(transformers, AutoConfig.from_pretrained(folder).architectures[0])
    model, report = kind.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values()), report
    return (peft.PeftModel.from_pretrained(model, adapter, strict_adapter_check="error") if adapter else model).eval()
