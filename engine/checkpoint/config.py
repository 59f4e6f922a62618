"""From `config.json` to an architecture. What the decoder would compute wrongly is refused."""

from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from exserve.engine.checkpoint.architecture import Architecture, Outline
from exserve.engine.checkpoint.families import FAMILIES, OPTIONAL_KEYS, Family
from exserve.engine.checkpoint.outline import EXLLAMA_NAMES, exllama_name, parse_outline
from exserve.engine.checkpoint.rope import Rope, RopeSettings, YarnScaling, yarn_context_len
from exserve.engine.checkpoint.settings import Size, parse, unsupported
from exserve.engine.checkpoint.windows import WindowSettings
from exserve.engine.checkpoint.wrappers import WRAPPERS, text_settings
from exserve.errors import ModelLoadError

_ACTIVATIONS: dict[str, Literal["silu", "gelu"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu",
}


class _Config(RopeSettings, WindowSettings):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: PositiveInt
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    hidden_activation: str | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    query_pre_attn_scalar: PositiveFloat | None = None
    attn_logit_softcapping: PositiveFloat | None = None
    final_logit_softcapping: PositiveFloat | None = None
    use_bidirectional_attention: bool | None = None


def parse_architecture(content: dict[str, Any]) -> Outline:
    """Interpret `config.json`: as an `Architecture`, if our own decoder can run the model."""
    content = text_settings(content)
    model_type = content.get("model_type")
    if family := FAMILIES.get(str(model_type)):
        config = _read(family, content)
        if config.rotates_whole_heads or not exllama_name(content):
            return _architecture(family, config)
    elif not exllama_name(content):
        known = sorted({*FAMILIES, *WRAPPERS, *EXLLAMA_NAMES}, key=str.lower)
        raise ModelLoadError(
            f"config.json has model_type {model_type!r}, which exserve cannot run; "
            f"use a model of one of these types: {', '.join(known)}"
        )
    return parse_outline(content)


def _architecture(family: Family, config: _Config) -> Architecture:
    activation = config.hidden_activation or config.hidden_act
    if activation not in _ACTIVATIONS:
        raise unsupported(f"the activation {activation!r}", ", ".join(_ACTIVATIONS))
    if config.use_bidirectional_attention:
        raise unsupported("use_bidirectional_attention", "causal attention")

    num_heads = config.num_attention_heads
    num_kv_heads = config.num_key_value_heads or num_heads
    if num_heads % num_kv_heads:
        raise ModelLoadError(
            "config.json's num_attention_heads is not a multiple of its num_key_value_heads"
        )
    head_size = config.head_dim or config.hidden_size // num_heads
    if head_size % 2 or not head_size:
        raise unsupported(f"a head size of {head_size}", "even sizes")
    rope, sliding_rope = config.ropes(head_size)

    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        context_len=_context_len(config, rope),
        activation=_ACTIVATIONS[activation],
        embedding_scale=config.hidden_size**0.5 if family.scales_embeddings else 1,
        norm_eps=config.rms_norm_eps,
        norm_offset=family.norm_offset,
        has_head_norms=family.has_head_norms,
        has_output_norms=family.has_output_norms,
        rope=rope,
        sliding=config.sliding(config.num_hidden_layers, sliding_rope),
        score_scale=(config.query_pre_attn_scalar or head_size) ** -0.5,
        score_cap=config.attn_logit_softcapping,
        logit_cap=config.final_logit_softcapping,
        biased=_biased(config, family),
        has_tied_head=config.tie_word_embeddings,
        prefers_bfloat16=family.prefers_bfloat16,
    )


def _read(family: Family, content: dict[str, Any]) -> _Config:
    strays = OPTIONAL_KEYS - family.defaults.keys()
    given = {key: value for key, value in content.items() if key not in strays}
    return parse(_Config, {**family.defaults, **given}, "config.json")


def _context_len(config: _Config, rope: Rope) -> int:
    declared_len, scaling = config.max_position_embeddings, rope.scaling
    if isinstance(scaling, YarnScaling):
        return yarn_context_len(declared_len, scaling.original_context_len, scaling.factor)
    return declared_len


def _biased(config: _Config, family: Family) -> frozenset[str]:
    names = list(family.biased)
    if config.attention_bias:
        names += ["q_proj", "k_proj", "v_proj", "o_proj"]
    if config.mlp_bias:
        names += ["gate_proj", "up_proj", "down_proj"]
    return frozenset(names)
