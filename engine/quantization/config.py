"""What `config.json` declares about how the weights were quantized."""

from collections.abc import Mapping
from typing import Any

_USUAL_BLOCK_SIZE = 128


def declared_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Wrapped models may keep them with their text model, and early files under another name."""
    text = config.get("text_config")
    for section in config, text if isinstance(text, dict) else {}:
        for key in "quantization_config", "compression_config":
            if isinstance(settings := section.get(key), dict):
                return settings
    return {}


def declared_method(config: Mapping[str, Any]) -> str:
    return str(declared_settings(config).get("quant_method")).lower()


def declared_weights(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [each for each in _declared_in_groups(config, "weights") if each]


def _declared_in_groups(config: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    """That field of each of compressed-tensors' `config_groups`, empty where a group lacks it."""
    groups = declared_settings(config).get("config_groups")
    schemes = groups.values() if isinstance(groups, dict) else ()
    found = (each.get(key) for each in schemes if isinstance(each, dict))
    return [each if isinstance(each, dict) else {} for each in found]


def declares_fp8_activations(config: Mapping[str, Any]) -> bool:
    """For all its quantized matrices, since `activation_bits` applies to them all."""
    settings, method = declared_settings(config), declared_method(config)
    if method in ("fp8", "fbgemm_fp8", "mxfp8"):
        return settings.get("activation_scheme", "dynamic") in ("dynamic", "static")
    if method.startswith("modelopt") and settings.get("quant_algo"):
        algorithm = str(settings["quant_algo"]).upper()
        return "FP8" in algorithm and not algorithm.endswith("_WO")  # Weight-only.
    inputs = _declared_in_groups(config, "input_activations")
    are_fp8 = [(each.get("type"), each.get("num_bits")) == ("float", 8) for each in inputs]
    return bool(are_fp8) and all(are_fp8)


def declared_block_sizes(config: Mapping[str, Any]) -> tuple[int, ...]:
    """The sizes of groups and blocks that the config names, for those that leave a remainder."""
    named = [declared_settings(config).get("weight_block_size")]
    for weights in declared_weights(config):
        named += [weights.get("block_structure"), [weights.get("group_size")]]
    sizes = {
        size for each in named if isinstance(each, list) for size in each if isinstance(size, int)
    }
    return tuple(sorted(size for size in sizes if size > 0)) or (_USUAL_BLOCK_SIZE,)
