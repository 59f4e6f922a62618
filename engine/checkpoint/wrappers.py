"""Models that also take images. Only the text model within them is served."""

from typing import Any

from exserve.errors import ModelLoadError

WRAPPERS = {
    "gemma3": "gemma3_text",
    "llava": "llama",
    "mistral3": "mistral",
    "qwen2_5_vl": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen2_vl": "qwen2",
    "qwen2_vl_text": "qwen2",
}
"""By `model_type`: that of the text model, unless `text_config` names another."""

PREFIXES = {"language_model.": "", "model.language_model.": "model."}
"""How the text model's tensor names begin, and how they would begin if it stood alone."""


def text_settings(content: dict[str, Any]) -> dict[str, Any]:
    """The `config.json` that the text model would have if it stood alone."""
    if (model_type := str(content.get("model_type"))) not in WRAPPERS:
        return content
    inner = content.get("text_config") or content  # Qwen's first configs are flat.
    if not isinstance(inner, dict):
        raise ModelLoadError("config.json's text_config should be a JSON object")
    model_type = str(inner.get("model_type") or model_type)
    changes = {"model_type": WRAPPERS.get(model_type, model_type), "architectures": None}
    tie = {"tie_word_embeddings": True} if content.get("tie_word_embeddings") else {}
    return inner | changes | tie
