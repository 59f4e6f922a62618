"""The settings of published models, spelt as their config.json files spell them."""

import math
from collections import Counter
from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from exserve.engine.layers.base import TensorConfig
from exserve.engine.models.registry import parse_architecture

_SLIDING, _FULL = "sliding_attention", "full_attention"


def _sizes(model_type, vocab, hidden, inner, layers, heads, kv_heads, context):
    sizes = {
        "model_type": model_type,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
    }
    return {name: size for name, size in sizes.items() if size is not None}


def _yarn(factor, original_len):
    betas = {"beta_fast": 32, "beta_slow": 1}
    return betas | {"factor": factor, "original_max_position_embeddings": original_len}


_QWEN3_MOE = {
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
_GEMMA4 = {
    "head_dim": 256,
    "global_head_dim": 512,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    },
}
_MSCALE = {"mscale": 1.0, "mscale_all_dim": 1.0}
_GATED_DELTA_NET = {
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_QWEN3_5 = _GATED_DELTA_NET | {
    "attn_output_gate": True,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
}
_SMALL_EXPERTS = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}

CONFIGS = {
    "Qwen3.5-27B": {
        "model_type": "qwen3_5",
        "text_config": _sizes("qwen3_5_text", 248320, 5120, 17408, 64, 24, 4, 262144)
        | _QWEN3_5
        | {"linear_num_value_heads": 48},
    },
    "Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe",
        "text_config": _sizes("qwen3_5_moe_text", 248320, 2048, None, 40, 16, 2, 262144)
        | _QWEN3_5
        | _SMALL_EXPERTS
        | {"num_experts": 256, "num_experts_per_tok": 8},
    },
    "Qwen3-Next-80B-A3B": _sizes("qwen3_next", 151936, 2048, 5120, 48, 16, 2, 262144)
    | _GATED_DELTA_NET
    | _SMALL_EXPERTS
    | {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True}
    | {"decoder_sparse_step": 1, "mlp_only_layers": []}
    | {"partial_rotary_factor": 0.25, "rope_theta": 1e7, "rope_scaling": None},
    "Nemotron-3-Nano-30B-A3B": _sizes("nemotron_h", 131072, 2688, 1856, 52, 32, 2, 262144)
    | {"hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"}
    | {"head_dim": 128, "mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128}
    | {"n_groups": 8, "conv_kernel": 4, "expand": 2, "use_conv_bias": True}
    | {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
    | {"n_shared_experts": 1, "moe_shared_expert_intermediate_size": 3712}
    | {"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
    | {"mlp_hidden_act": "relu2", "layer_norm_epsilon": 1e-5, "sliding_window": None},
    "Mixtral-8x7B": _sizes("mixtral", 32000, 4096, 14336, 32, 32, 8, 32768)
    | {"num_local_experts": 8, "num_experts_per_tok": 2, "rope_theta": 1e6, "sliding_window": None},
    "Qwen1.5-MoE-A2.7B": _sizes("qwen2_moe", 151936, 2048, 5632, 24, 16, 16, 8192)
    | {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
    | {
        "shared_expert_intermediate_size": 5632,
        "sliding_window": 32768,
        "use_sliding_window": False,
    },
    "Qwen3-30B-A3B": _sizes("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 40960)
    | _QWEN3_MOE
    | {"rope_theta": 1e6, "rope_scaling": None, "sliding_window": None},
    "granite-3.1-1b-a400m": _sizes("granitemoe", 49155, 1024, 512, 24, 16, 8, 131072)
    | {"num_local_experts": 32, "num_experts_per_tok": 8, "tie_word_embeddings": True}
    | {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0},
    "gpt-oss-20b": _sizes("gpt_oss", 201088, 2880, 2880, 24, 64, 8, 131072)
    | {"head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 4, "experts_per_token": 4}
    | {"sliding_window": 128, "layer_types": [_SLIDING, _FULL] * 12, "swiglu_limit": 7.0}
    | {
        "rope_theta": 150000,
        "rope_scaling": _yarn(32.0, 4096) | {"rope_type": "yarn", "truncate": False},
    },
    "DeepSeek-V3": _sizes("deepseek_v3", 129280, 7168, 18432, 61, 128, 128, 163840)
    | {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    | {"n_routed_experts": 256, "moe_intermediate_size": 2048, "n_group": 8, "topk_group": 4}
    | {"first_k_dense_replace": 3, "num_nextn_predict_layers": 1, "scoring_func": "sigmoid"}
    | {"rope_theta": 10000, "rope_scaling": _yarn(40, 4096) | _MSCALE | {"type": "yarn"}},
    "GLM-4.7-Flash": _sizes("glm4_moe_lite", 154880, 2048, 10240, 47, 20, 20, 202752)
    | {"q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "v_head_dim": 256}
    | {"n_routed_experts": 64, "moe_intermediate_size": 1536, "first_k_dense_replace": 1}
    | {"rope_theta": 1000000, "rope_scaling": None, "partial_rotary_factor": 1.0},
    "gemma-4-26B-A4B": {
        "model_type": "gemma4",
        "text_config": _sizes("gemma4_text", 262144, 2816, 2112, 30, 16, 8, 262144)
        | _GEMMA4
        | {"sliding_window": 1024, "layer_types": [*[_SLIDING] * 5, _FULL] * 5}
        | {
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 2,
            "hidden_size_per_layer_input": 0,
        }
        | {
            "enable_moe_block": True,
            "num_experts": 128,
            "top_k_experts": 8,
            "moe_intermediate_size": 704,
        }
        | {"use_bidirectional_attention": "vision"},
    },
    "gemma-4-E2B": {
        "model_type": "gemma4",
        "text_config": _sizes("gemma4_text", 262144, 1536, 6144, 35, 8, 1, 131072)
        | _GEMMA4
        | {"sliding_window": 512, "layer_types": [*[_SLIDING] * 4, _FULL] * 7}
        | {
            "num_kv_shared_layers": 20,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 256,
        }
        | {"num_global_key_value_heads": None, "num_experts": None, "top_k_experts": None},
    },
    "Ministral-3-8B": {
        "model_type": "mistral3",
        "text_config": _sizes("ministral3", 131072, 4096, 14336, 34, 32, 8, 262144)
        | {
            "rope_parameters": _yarn(16.0, 16384)
            | _MSCALE
            | {"type": "yarn", "rope_type": "yarn", "rope_theta": 1e6, "llama_4_scaling_beta": 0.1}
        },
    },
}
CACHES = {
    "Qwen3.5-27B": {(4, 256): 16, "state": 48},
    "Qwen3.5-35B-A3B": {(2, 256): 10, "state": 30},
    "Qwen3-Next-80B-A3B": {(2, 256): 12, "state": 36},
    "Nemotron-3-Nano-30B-A3B": {(2, 128): 6, "state": 23},
    "Mixtral-8x7B": {(8, 128): 32},
    "Qwen1.5-MoE-A2.7B": {(16, 128): 24},
    "Qwen3-30B-A3B": {(4, 128): 48},
    "granite-3.1-1b-a400m": {(8, 64): 24},
    "gpt-oss-20b": {(8, 64): 24},
    "DeepSeek-V3": {(1, 576): 61},
    "GLM-4.7-Flash": {(1, 576): 47},
    "gemma-4-26B-A4B": {(8, 256): 25, (2, 512): 5},
    "gemma-4-E2B": {(1, 256): 12, (1, 512): 3},
    "Ministral-3-8B": {(8, 128): 34},
}
"""How many layers cache so many heads of each size, or a recurrent state."""


@pytest.mark.parametrize("name", CONFIGS)
def test_it_declares_as_many_weights_as_transformers_builds(name):
    text = CONFIGS[name].get("text_config", CONFIGS[name])
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**deepcopy(text)))
    tensors = {id(each): each for each in model.state_dict(keep_vars=True).values()}

    architecture = parse_architecture(CONFIGS[name])
    decoder = architecture.decoder
    declared = sum(
        math.prod(each.shape)
        if isinstance(each, TensorConfig)
        else sum(each.widths) * (each.num_inputs + each.has_bias)
        for each in decoder.weights({experts.module for experts in decoder.experts})
    )
    assert declared == sum(each.numel() for each in tensors.values())
    assert architecture.context_len == text["max_position_embeddings"]
    caches = Counter(
        (each.num_kv_heads, each.head_size) if each.is_per_token else "state"
        for each in architecture.kv_cache_specs
    )
    assert caches == CACHES[name]


def test_mixtral_s_first_configs_name_a_window_that_it_does_not_have():
    config = CONFIGS["Mixtral-8x7B"]
    assert parse_architecture(config | {"sliding_window": 4096}) == parse_architecture(config)
