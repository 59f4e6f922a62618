"""From a `model_type` to its family, or to a fallback. What would be run wrongly is refused."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from exserve.engine.checkpoint.config import auto_config, explained
from exserve.engine.models import families
from exserve.engine.models.architecture import Architecture, DecoderConfig
from exserve.engine.models.exllamav2.config import exllama_name, read_architecture
from exserve.engine.models.transformers.config import (
    encoder_architecture,
    estimate_architecture,
    is_encoder,
    is_known,
    read_causal_lm,
)
from exserve.errors import ModelLoadError

Family = Callable[[Any], DecoderConfig]
"""Takes transformers' config of a text model."""

_FAMILIES: dict[str, Family] = {}
_WRAPPERS: dict[str, str] = {}


def family(model_type: str, wrappers: tuple[str, ...] = ()) -> Callable[[Family], Family]:
    """Register a family. `wrappers` are the model types that hold it beside a vision tower."""

    def register(build: Family) -> Family:
        _FAMILIES[model_type] = build
        _WRAPPERS.update(dict.fromkeys(wrappers, model_type))
        return build

    return register


def parse_architecture(content: dict[str, Any]) -> Architecture:
    """Interpret `config.json`."""
    content = text_settings(content)
    model_type = content.get("model_type")
    if is_encoder(content):
        return encoder_architecture(content)
    if build := _FAMILIES.get(str(model_type)):
        with explained():
            return Architecture.of(build(auto_config(content)))
    if not exllama_name(content):
        return estimate_architecture(read_causal_lm(content)[0])
    fallbacks = ("exllamav2", "transformers") if is_known(model_type) else ("exllamav2",)
    return replace(read_architecture(content), fallbacks=fallbacks)


def text_settings(content: dict[str, Any]) -> dict[str, Any]:
    """The `config.json` that the text model would have if it stood alone."""
    _import_families()
    if (model_type := str(content.get("model_type"))) not in _WRAPPERS:
        return content
    inner = content.get("text_config") or content  # Qwen's first configs are flat.
    if not isinstance(inner, dict):
        raise ModelLoadError("config.json's text_config should be a JSON object")
    model_type = str(inner.get("model_type") or model_type)
    changes = {"model_type": _WRAPPERS.get(model_type, model_type), "architectures": None}
    tie = {"tie_word_embeddings": True} if content.get("tie_word_embeddings") else {}
    return inner | changes | tie


@cache
def _import_families() -> None:
    for module in pkgutil.iter_modules(families.__path__):
        importlib.import_module(f"{families.__name__}.{module.name}")
