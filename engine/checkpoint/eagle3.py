"""An EAGLE-3 head's files, as SafeAILab and SpecForge spell them, and as `speculators` does."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import Field, NonNegativeInt

from exserve.engine.checkpoint.config import (
    FileSchema,
    Size,
    auto_config,
    explained,
    parse,
    unsupported,
)
from exserve.engine.layers.base import LinearConfig, NormConfig, TensorConfig
from exserve.engine.models.architecture import DecoderConfig
from exserve.engine.models.draft_heads import Eagle3AttentionConfig, Eagle3Config
from exserve.engine.models.families import llama
from exserve.engine.quantization.base import FLOATS, Tensors
from exserve.errors import ModelLoadError

_PREFIX = Eagle3Config.prefix
_LAYER = f"{_PREFIX}layers.0"
_USUAL_NUM_LAYERS = 3


class _SpecForgeSettings(FileSchema):
    eagle_aux_hidden_state_layer_ids: list[NonNegativeInt] | None = None
    """These name the layers whose outputs are read."""
    norm_before_fc: bool = False


class _Settings(FileSchema):
    eagle_aux_hidden_state_layer_ids: list[NonNegativeInt] | None = None
    """These name the layers whose inputs are read."""
    eagle_config: _SpecForgeSettings | None = None
    transformer_layer_config: dict[str, Any] = Field(default_factory=dict)
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    norm_before_residual: bool | None = None
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    embed_requires_grad: bool = True
    """If not, any embeddings in the files are a copy of the model's."""


def is_eagle3(content: Mapping[str, Any]) -> bool:
    """From `config.json`. SafeAILab's heads call themselves Llama models."""
    if kind := content.get("speculators_model_type"):
        if kind != "eagle3":
            raise unsupported(f"speculators_model_type {kind!r}", "eagle3")
        return True
    return "draft_vocab_size" in content or "eagle3" in str(content.get("architectures")).lower()


def layer_settings(content: Mapping[str, Any]) -> dict[str, Any]:
    """The `config.json` of a Llama model with the head's one layer."""
    layer = parse(_Settings, content, "config.json").transformer_layer_config or content
    if (count := layer.get("num_hidden_layers", 1)) != 1:
        raise unsupported(f"an EAGLE-3 head of {count} layers", "one layer")
    if "sliding_attention" in str(layer.get("layer_types")):
        raise unsupported("an EAGLE-3 head with a sliding window", "full attention")
    return {**layer, "model_type": "llama", "num_hidden_layers": 1, "architectures": None}


def read_eagle3(content: Mapping[str, Any], stored: Tensors) -> tuple[Eagle3Config, Tensors]:
    """The head, and its tensors by the names that they have among a decoder's."""
    tensors = {_PREFIX + name.replace("midlayer.", "layers.0."): e for name, e in stored.items()}
    with explained():
        config = auto_config(layer_settings(content))
        head = _describe(parse(_Settings, content, "config.json"), config, tensors)
    known = {f"{_PREFIX}{name}" for name in ("d2t", "t2d", "embed_tokens.weight")}
    for weight in head.weights():
        if isinstance(weight, LinearConfig):
            parts = ("weight", "bias") if weight.has_bias else ("weight",)
            known.update(f"{module}.{part}" for module in weight.modules for part in parts)
        elif isinstance(weight, TensorConfig):
            known.add(weight.name)
    for name, tensor in tensors.items():
        is_quantized = name.endswith(".weight") and tensor.dtype not in FLOATS
        is_unused = tensor.name.startswith("verifier_") or name.endswith(".inv_freq")
        if is_quantized or not (name in known or is_unused):
            raise ModelLoadError(
                f"the weights hold {tensor.name!r}, which a plain EAGLE-3 head with this "
                "config.json has no place for"
            )
    if head.id_offsets and head.lm_head:
        offsets, shape = tensors.get(head.id_offsets), head.lm_head.widths
        if offsets is None or offsets.shape != shape or offsets.dtype not in ("I32", "I64"):
            raise ModelLoadError(f"the weights lack d2t, a tensor of {shape[0]:,} integers")
    return head, tensors


def fitted(head: Eagle3Config, decoder: DecoderConfig) -> Eagle3Config:
    """With the layers of this decoder that it reads."""
    count = len(decoder.layers)
    layer_ids = head.layer_ids or (2, count // 2, count - 3)
    size = head.projection.num_inputs // len(layer_ids)
    if size != decoder.hidden_size:
        reason = f"reads hidden states of {size:,}, and the model's are {decoder.hidden_size:,}"
    elif not (head.embedding and head.lm_head) and head.hidden_norm.size != size:
        reason = "lacks embeddings or an LM head of its own size"
    elif layer_ids != tuple(sorted(set(layer_ids).intersection(range(count + 1)))):
        reason = f"reads the inputs of layers {list(layer_ids)}, and the model has {count} layers"
    elif (num_known := _num_known_tokens(head, decoder)) < decoder.vocab_size:
        reason = f"knows {num_known:,} tokens, and the model {decoder.vocab_size:,}"
    else:
        return replace(head, layer_ids=layer_ids)
    raise ModelLoadError(f"The EAGLE-3 head {reason}: choose one that was trained for this model")


def _num_known_tokens(head: Eagle3Config, decoder: DecoderConfig) -> int:
    if head.lm_head and not head.id_offsets:
        return head.lm_head.widths[0]
    return head.embedding.shape[0] if head.embedding else decoder.vocab_size


def _describe(settings: _Settings, config: Any, tensors: Tensors) -> Eagle3Config:
    size, nested = config.hidden_size, settings.eagle_config or _SpecForgeSettings()
    outputs = nested.eagle_aux_hidden_state_layer_ids or ()
    layer_ids = settings.eagle_aux_hidden_state_layer_ids or [each + 1 for each in outputs]
    num_parts, part_size = len(layer_ids) or _USUAL_NUM_LAYERS, settings.target_hidden_size or size

    def norm(module: str, size: int = size) -> NormConfig:
        return NormConfig(_PREFIX + module, size, config.rms_norm_eps)

    projection_norms = []
    if settings.norm_before_fc or nested.norm_before_fc:
        projection_norms = [norm("input_norm", num_parts * part_size)]
    elif settings.fc_norm:
        projection_norms = [norm(f"fc_norm.{index}", part_size) for index in range(num_parts)]

    head_norm, bias = (
        norm("layers.0.self_attn.q_norm", llama.head_size(config)),
        config.attention_bias,
    )
    attention = replace(
        llama.attention(config, 0, qkv_bias=bias, output_bias=bias),
        module=f"{_LAYER}.self_attn",
        qk_norm=head_norm if head_norm.weight.name in tensors else None,
    )
    embedding = TensorConfig(f"{_PREFIX}embed_tokens.weight", (config.vocab_size, size))
    is_trained = settings.embed_requires_grad or size != part_size
    num_outputs = settings.draft_vocab_size or config.vocab_size
    is_reduced = num_outputs != config.vocab_size
    lm_head = LinearConfig.one(f"{_PREFIX}lm_head", num_outputs, size)
    norms_residual = settings.norm_before_residual
    if norms_residual is None:  # Each spelling has a default of its own.
        norms_residual = bool(settings.transformer_layer_config)
    return Eagle3Config(
        embedding_norm=norm("layers.0.input_layernorm"),
        hidden_norm=norm("layers.0.hidden_norm"),
        projection=LinearConfig.one(f"{_PREFIX}fc", size, num_parts * part_size),
        attention=Eagle3AttentionConfig(**vars(attention)),
        feed_forward_norm=norm("layers.0.post_attention_layernorm"),
        feed_forward=llama.mlp(config, 0, module=f"{_LAYER}.mlp", has_bias=config.mlp_bias),
        final_norm=norm("norm"),
        lm_head=lm_head if is_reduced or f"{_PREFIX}lm_head.weight" in tensors else None,
        layer_ids=tuple(sorted(layer_ids)),
        projection_norms=tuple(projection_norms),
        embedding=embedding if is_trained and embedding.name in tensors else None,
        id_offsets=f"{_PREFIX}d2t" if is_reduced else None,
        norms_residual=norms_residual,
        norms_output=settings.norm_output,
    )
