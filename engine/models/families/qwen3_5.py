"""Qwen3-Next, and Qwen3.5 and its successors: Gated DeltaNet, with gated attention in some layers.

Their norms store a weight less 1, but for the one inside Gated DeltaNet.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from exserve.engine.checkpoint.config import unsupported
from exserve.engine.layers.attention import AttentionConfig
from exserve.engine.layers.base import LayerConfig, LinearConfig, ModuleConfig
from exserve.engine.layers.linear_attention import LinearAttentionConfig
from exserve.engine.layers.mlp import MLPConfig
from exserve.engine.layers.moe import MoEConfig
from exserve.engine.models.architecture import DecoderConfig
from exserve.engine.models.draft_heads import MtpConfig
from exserve.engine.models.families.llama import decoder, layer, mlp, norm, qk_norm
from exserve.engine.models.families.qwen import qwen3_attention, qwen_feed_forward, qwen_moe
from exserve.engine.models.registry import family
from exserve.kernels.linear_attention.params import LinearAttentionParams


@family("qwen3_5_text", wrappers=("qwen3_5",))
def qwen3_5(config: Any) -> DecoderConfig:
    return _hybrid(config, lambda index: mlp(config, index))


@family("qwen3_5_moe_text", wrappers=("qwen3_5_moe",))
def qwen3_5_moe(config: Any) -> DecoderConfig:
    return _hybrid(config, lambda index: qwen_moe(config, index, has_shared=True))


@family("qwen3_next")
def qwen3_next(config: Any) -> DecoderConfig:
    return _hybrid(config, lambda index: qwen_feed_forward(config, index, has_shared=True))


def _hybrid(config: Any, feed_forward: Callable[[int], ModuleConfig]) -> DecoderConfig:
    for key in "hidden_act", "output_gate_type":
        if (name := getattr(config, key, None) or "silu") not in ("silu", "swish"):
            raise unsupported(f"{key} {name!r}", "silu")
    params = LinearAttentionParams(
        "gated_delta_net",
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
        config.rms_norm_eps,
        is_interleaved=config.model_type == "qwen3_next",
    )

    def build_layer(index: int) -> LayerConfig:
        mixer: ModuleConfig
        if config.layer_types[index] == "linear_attention":
            module = f"model.layers.{index}.linear_attn"
            mixer = LinearAttentionConfig(module, config.hidden_size, params)
        else:
            mixer = _attention(config, index)
        return layer(config, index, mixer, feed_forward(index), offset=1)

    model = decoder(config, build_layer, offset=1, prefers_bfloat16=True)
    mixers = (each.module for each in model.blocks if isinstance(each.module, AttentionConfig))
    if (attention := next(mixers, None)) is None:
        return model
    return replace(model, mtp=_mtp(config, attention, feed_forward(0)))


def _attention(config: Any, index: int) -> AttentionConfig:
    head_norm = qk_norm(config, index, offset=1)
    return replace(qwen3_attention(config, index), qk_norm=head_norm, has_output_gate=True)


def _mtp(config: Any, attention: AttentionConfig, feed_forward: ModuleConfig) -> MtpConfig:
    """Its layer is made of modules like these."""
    name, size = "mtp.layers.0", config.hidden_size
    head_norm = replace(qk_norm(config, 0, offset=1), module=f"{name}.self_attn.q_norm")
    attention = replace(attention, module=f"{name}.self_attn", qk_norm=head_norm)
    assert isinstance(feed_forward, MLPConfig | MoEConfig)
    feed_forward = replace(feed_forward, module=f"{name}.mlp")
    if isinstance(feed_forward, MoEConfig) and (shared := feed_forward.shared_expert):
        shared = replace(shared, module=f"{name}.mlp.shared_expert")
        feed_forward = replace(feed_forward, shared_expert=shared)
    return MtpConfig(
        embedding_norm=norm(config, "mtp.pre_fc_norm_embedding", offset=1),
        hidden_norm=norm(config, "mtp.pre_fc_norm_hidden", offset=1),
        projection=LinearConfig.one("mtp.fc", size, 2 * size),
        attention=attention,
        attention_norm=norm(config, f"{name}.input_layernorm", offset=1),
        feed_forward=feed_forward,
        feed_forward_norm=norm(config, f"{name}.post_attention_layernorm", offset=1),
        final_norm=norm(config, "mtp.norm", offset=1),
    )
