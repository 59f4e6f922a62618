"""The families of models that the decoder runs, by the `model_type` in `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, object]
    """What transformers assumes for a key that is absent, which is not the same as null."""
    biased: tuple[str, ...] = ()
    has_head_norms: bool = False
    has_output_norms: bool = False
    norm_offset: float = 0
    scales_embeddings: bool = False
    prefers_bfloat16: bool = False


OPTIONAL_KEYS = frozenset(
    {
        "attention_bias",
        "attn_logit_softcapping",
        "final_logit_softcapping",
        "hidden_activation",
        "layer_types",
        "max_window_layers",
        "mlp_bias",
        "query_pre_attn_scalar",
        "rope_local_base_freq",
        "sliding_window",
        "sliding_window_pattern",
        "use_sliding_window",
    }
)
"""These count only in a family that has a default for them. Configs often carry strays."""

_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}
_GEMMA2 = Family(
    {
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "attention_bias": False,
        "query_pre_attn_scalar": 256,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "sliding_window": 4096,
        "sliding_window_pattern": 2,
        "layer_types": None,
    },
    has_output_norms=True,
    norm_offset=1,
    scales_embeddings=True,
    prefers_bfloat16=True,
)

FAMILIES = {
    "llama": Family({"max_position_embeddings": 2048, "attention_bias": False, "mlp_bias": False}),
    "mistral": Family(
        {
            "max_position_embeddings": 131072,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "sliding_window": 4096,
            "layer_types": None,
        }
    ),
    "qwen2": Family(_QWEN, biased=("q_proj", "k_proj", "v_proj")),
    "qwen3": Family(_QWEN | {"head_dim": 128, "attention_bias": False}, has_head_norms=True),
    "gemma2": _GEMMA2,
    "gemma3_text": replace(
        _GEMMA2,
        defaults={
            **_GEMMA2.defaults,
            "vocab_size": 262208,
            "max_position_embeddings": 131072,
            "attn_logit_softcapping": None,
            "final_logit_softcapping": None,
            "sliding_window_pattern": 6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        has_head_norms=True,
    ),
    "phi3": Family(
        {
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
        }
    ),
}
