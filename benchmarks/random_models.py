"""Write a published model's shapes with random weights: nonsense, at the real model's cost."""

import argparse
import copy
import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from benchmarks.options import positive
from benchmarks.random_formats import FORMATS, Tensors
from benchmarks.synthetic import Band, random_exl2, random_exl3, random_tokenizer, random_words
from exserve.engine.layers.base import LinearConfig, TensorConfig
from exserve.engine.models.registry import parse_architecture

Quantize = Callable[[str, int, int, torch.Generator], Tensors | None]
"""From a module's name, outputs and inputs to its tensors. `None` leaves it plain."""

_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
_EXL3 = {"quant_method": "exl3", "bits": 4.0, "head_bits": 6, "codebook": "mul1"}
_LAYER = re.compile(r"(?<=layers\.)\d+")


class RandomModel(NamedTuple):
    config: dict[str, Any]
    quantize: Quantize
    prefix: str = "model."
    """How its text model's tensor names begin."""


def _gptq(
    plain: tuple[str, ...], module: str, num_outputs: int, num_inputs: int, rng: torch.Generator
) -> Tensors | None:
    if any(part in module for part in plain):
        return None
    num_groups = num_inputs // 128
    signs = torch.randint(2, (num_groups, num_outputs), generator=rng, device=rng.device) * 2 - 1
    return {
        "qweight": random_words(num_inputs // 8, num_outputs, rng),
        "qzeros": torch.full((num_groups, num_outputs // 8), 0x77777777, dtype=torch.int32),
        "scales": (0.003 * signs).half().cpu(),
        "g_idx": (torch.arange(num_inputs) // 128).int(),
    }


def _exl2(
    wide: Band, narrow: Band, module: str, num_outputs: int, num_inputs: int, rng: torch.Generator
) -> Tensors:
    """The bands' rows are shares of their sum. The head has the converter's usual 6 bits."""
    if module == "lm_head":
        wide, narrow = Band(8, 15, 128), Band(6, 85, 128)
    num_wide = round(num_inputs * wide.num_rows / (wide.num_rows + narrow.num_rows) / 128) * 128
    bands = wide._replace(num_rows=num_wide), narrow._replace(num_rows=num_inputs - num_wide)
    invperm = torch.randperm(num_inputs, generator=torch.Generator().manual_seed(0))
    return random_exl2(bands, num_outputs + -num_outputs % 32, invperm, rng)


def _exl3(module: str, num_outputs: int, num_inputs: int, rng: torch.Generator) -> Tensors:
    return random_exl3(num_outputs, num_inputs, 6 if module == "lm_head" else 4, rng)


def _sizes(*sizes: int) -> dict[str, Any]:
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
    names += " num_key_value_heads max_position_embeddings"
    return dict(zip(names.split(), sizes, strict=True)) | {"eos_token_id": 1}


def _qwen3_5(model_type: str, name: str, plain: tuple[str, ...], **text: Any) -> RandomModel:
    """What the config leaves out is transformers' default, which is the published model's."""
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    rope |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    text |= {"model_type": f"{model_type}_text", "rope_parameters": rope, "eos_token_id": 1}
    left_plain: dict[str, Any] = {f"-:.*{part}.*": {} for part in (*plain, "mtp", "visual")}
    config = {
        "model_type": model_type,
        "architectures": [f"{name}ForConditionalGeneration"],
        "text_config": text | {"dtype": "float16"},
        "quantization_config": _GPTQ | {"dynamic": left_plain},
    }
    return RandomModel(config, partial(_gptq, (*plain, "lm_head")), "model.language_model.")


def _text_in_exl3(model: RandomModel, architecture: str) -> RandomModel:
    """Without the wrapper, for which ExLlamaV3 would want a vision tower's files."""
    text = {key: value for key, value in model.config["text_config"].items() if key != "dtype"}
    config = text | {"architectures": [architecture], "quantization_config": _EXL3}
    return model._replace(config=config, quantize=_exl3)


MODELS = {
    "llama-3-70b-exl2": RandomModel(
        {"model_type": "llama"} | _sizes(128_256, 8192, 28_672, 80, 64, 8, 131_072),
        partial(_exl2, Band(3, 14, 64), Band(2, 86, 64)),  # 2.2 bits a weight
    ),
    "qwen2.5-32b-gptq": RandomModel(
        {"model_type": "qwen2", "quantization_config": _GPTQ}
        | _sizes(152_064, 5120, 27_648, 64, 40, 8, 32_768),
        partial(_gptq, ("lm_head",)),
    ),
    "gemma-3-12b-exl2": RandomModel(
        {"model_type": "gemma3_text", "sliding_window": 1024}
        | _sizes(262_208, 3840, 15_360, 48, 16, 8, 131_072),
        partial(_exl2, Band(5, 5, 128), Band(4, 95, 128)),  # 4.1 bits a weight
    ),
    "qwen3.5-35b-a3b-gptq": _qwen3_5("qwen3_5_moe", "Qwen3_5Moe", ("attn", "shared_expert")),
    "qwen3.5-35b-a3b-exl3": _text_in_exl3(
        _qwen3_5("qwen3_5_moe", "Qwen3_5Moe", ()), "Qwen3_5MoeForCausalLM"
    ),
    "qwen3.5-9b-gptq": _qwen3_5("qwen3_5", "Qwen3_5", ("in_proj_a", "in_proj_b")),
}


def _llama_3_8b(format_: str) -> RandomModel:
    """The same model in each format, with a plain head where its files mostly have one."""
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "rope_theta": 500_000.0}
    config |= _sizes(128_256, 4096, 14_336, 32, 32, 8, 65_536)
    if format_ == "exl3":
        return RandomModel(config | {"quantization_config": _EXL3}, _exl3)
    if format_ == "plain":
        return RandomModel(config, lambda *_: None)
    if format_ == "gptq":
        return RandomModel(config | {"quantization_config": _GPTQ}, partial(_gptq, ("lm_head",)))
    declared, random_matrix = FORMATS[format_]
    return RandomModel(
        config | {"quantization_config": declared},
        lambda module, *sizes: None if module == "lm_head" else random_matrix(*sizes),
    )


MODELS |= {f"llama-3-8b-{each}": _llama_3_8b(each) for each in ("plain", "gptq", "exl3", *FORMATS)}


def write_model(name: str, folder: Path, num_layers: int | None = None) -> Path:
    """A shard for each layer. The layers share their values, except for their routers."""
    config, quantize, prefix = MODELS[name]
    if num_layers:
        config = copy.deepcopy(config)
        config.get("text_config", config)["num_hidden_layers"] = num_layers
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    decoder = parse_architecture(config).decoder
    assert decoder is not None
    rng = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(0)
    made: dict[str, Tensors] = {}

    def shard_of(weights: Iterable[TensorConfig | LinearConfig]) -> Tensors:
        shard = {}
        for weight in weights:
            layer = _layer_of(weight)
            is_router = isinstance(weight, LinearConfig) and weight.is_raw
            if (key := _LAYER.sub("", repr(weight))) not in made or is_router:
                made[key] = _random(weight, quantize, rng)
            for each, tensor in made[key].items():
                shard[re.sub(r"^model\.", prefix, _LAYER.sub(layer, each))] = tensor
        return shard

    for number, (_, weights) in enumerate(groupby(decoder.weights({"lm_head"}), _layer_of)):
        save_file(shard_of(weights), folder / f"model-{number:03}.safetensors", {"format": "pt"})
    random_tokenizer(decoder.vocab_size).save(str(folder / "tokenizer.json"))
    tokens = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens))
    # The config is written last, so it marks a complete folder.
    AutoConfig.for_model(**config, dtype="float16").to_json_file(
        folder / "config.json", use_diff=False
    )
    return folder


def _layer_of(weight: TensorConfig | LinearConfig) -> str:
    found = _LAYER.search(weight.name if isinstance(weight, TensorConfig) else weight.modules[0])
    return found[0] if found else ""


def _random(
    weight: TensorConfig | LinearConfig, quantize: Quantize, rng: torch.Generator
) -> Tensors:
    def noise(*shape: int, scale: float = 0.02) -> torch.Tensor:
        return (torch.randn(shape, generator=rng, device=rng.device) * scale).half().cpu()

    if isinstance(weight, TensorConfig):
        if "norm" in weight.name:  # Near 1 whether or not the family adds 1 to it.
            return {weight.name: torch.full(weight.shape, 0.5).half()}
        # Large embeddings keep tokens apart through the layers, so they choose different experts.
        return {weight.name: noise(*weight.shape, scale=8 if "embed" in weight.name else 0.3)}
    tensors: Tensors = {}
    for module, width in zip(weight.modules, weight.widths, strict=True):
        parts = None if weight.is_raw else quantize(module, width, weight.num_inputs, rng)
        parts = parts or {"weight": noise(width, weight.num_inputs)}
        parts |= {"bias": noise(width)} if weight.has_bias else {}
        tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
    return tensors


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.random_models", description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=positive, help="default: as published")
    options = parser.parse_args()
    write_model(options.name, options.folder, options.layers)


if __name__ == "__main__":
    main()
