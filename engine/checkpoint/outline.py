"""The architectures that ExLlamaV2 knows, and their sizes under each of the names in use."""

from typing import Annotated, Any

from pydantic import AliasChoices, AliasPath, Field

from exserve.engine.checkpoint.architecture import Outline
from exserve.engine.checkpoint.rope import Length, yarn_context_len
from exserve.engine.checkpoint.settings import Settings, Size, parse

EXLLAMA_NAMES = {
    "cohere": "CohereForCausalLM",
    "cohere2": "Cohere2ForCausalLM",
    "dbrx": "DbrxForCausalLM",
    "gemma": "GemmaForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemmoe": "GemmoeForCausalLM",
    "glm4": "Glm4ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "gpt_bigcode": "GPTBigCodeForCausalLM",
    "granite": "GraniteForCausalLM",
    "index": "IndexForCausalLM",
    "internlm2": "InternLM2ForCausalLM",
    "llama": "LlamaForCausalLM",
    "minicpm": "MiniCPMForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "orion": "OrionForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "starcoder2": "Starcoder2ForCausalLM",
    "Yi": "YiForCausalLM",
}
"""By `model_type`: the entry in `architectures`, which is what ExLlamaV2 0.3.2 goes by."""


def _any_of(*names: str | AliasPath, **options: Any) -> Any:
    return Field(validation_alias=AliasChoices(*names), **options)


class _Scaling(Settings):
    rope_type: str | None = _any_of("rope_type", "type", default=None)
    factor: Annotated[float, Field(gt=0, lt=2**31)] = 1
    original_max_position_embeddings: Length = 2

    def context_len(self, declared_len: int) -> int:
        if self.rope_type != "yarn":
            return declared_len
        return yarn_context_len(declared_len, self.original_max_position_embeddings, self.factor)


class _Sizes(Settings):
    vocab_size: Size
    hidden_size: Size = _any_of("hidden_size", "d_model", "n_embd")
    num_hidden_layers: Size = _any_of("num_hidden_layers", "n_layers", "n_layer")
    num_attention_heads: Size = _any_of("num_attention_heads", "n_heads", "n_head", default=32)
    num_key_value_heads: Size | None = _any_of(
        "num_key_value_heads", AliasPath("attn_config", "kv_n_heads"), default=None
    )
    multi_query: bool = False
    head_dim: Size | None = None
    intermediate_size: Size | None = _any_of(
        "intermediate_size", AliasPath("ffn_config", "ffn_hidden_size"), "n_inner", default=None
    )
    max_position_embeddings: Length = _any_of(
        "max_sequence_length",
        "model_max_length",
        "max_position_embeddings",
        "max_seq_len",
        "n_positions",
        default=2048,
    )
    rope_scaling: _Scaling | None = _any_of("rope_scaling", "rope_parameters", default=None)


def exllama_name(content: dict[str, Any]) -> str | None:
    """What ExLlamaV2 calls the model with this `config.json`, if it knows it."""
    match content.get("architectures"):
        case [str(name)] if name in EXLLAMA_NAMES.values():
            return name
    return EXLLAMA_NAMES.get(str(content.get("model_type")))


def parse_outline(content: dict[str, Any]) -> Outline:
    sizes = parse(_Sizes, content, "config.json")
    num_heads, scaling = sizes.num_attention_heads, sizes.rope_scaling or _Scaling()
    return Outline(
        vocab_size=sizes.vocab_size,
        hidden_size=sizes.hidden_size,
        mlp_size=sizes.intermediate_size or 4 * sizes.hidden_size,
        num_layers=sizes.num_hidden_layers,
        num_heads=num_heads,
        num_kv_heads=1 if sizes.multi_query else sizes.num_key_value_heads or num_heads,
        head_size=sizes.head_dim or sizes.hidden_size // num_heads,
        context_len=scaling.context_len(sizes.max_position_embeddings),
    )
