"""A `config.json`, respelt so that ExLlamaV2 reads it as transformers does."""

from typing import Any

from exserve.engine.checkpoint.outline import exllama_name
from exserve.engine.checkpoint.wrappers import text_settings
from exserve.errors import ModelLoadError


def respell(content: dict[str, Any]) -> dict[str, Any]:
    """ExLlamaV2 predates transformers 5, and takes a default for each key that it misses."""
    settings = text_settings(content)
    name = exllama_name(settings) or exllama_name(content)
    if name is None:
        raise ModelLoadError(
            f"ExLlamaV2 does not know model_type {content.get('model_type')!r}: serve it on one "
            "GPU, with runner at auto"
        )
    settings = settings | {"architectures": [name]}
    if "norm_epsilon" in settings:
        settings["layer_norm_epsilon"] = settings["norm_epsilon"]
    return settings | _rope(settings)


def _rope(settings: dict[str, Any]) -> dict[str, Any]:
    gathered = settings.get("rope_parameters") or {}
    given = gathered.get("full_attention", gathered) | (settings.get("rope_scaling") or {})
    lifted = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    scaling = {
        key: value
        for key, value in given.items()
        if key not in ("rope_type", "partial_rotary_factor")
    }
    scaling["type"] = given.get("rope_type") or given.get("type")  # Both at once are refused.
    return {key: given[key] for key in lifted if key in given} | {"rope_scaling": scaling}
