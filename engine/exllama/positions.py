"""How a model rotates its heads, and how far back each layer sees, as transformers has them."""

from typing import Any, NamedTuple

from pydantic import AliasChoices, AliasPath, Field

from exserve.engine.checkpoint.architecture import Architecture, Outline, Sliding
from exserve.engine.checkpoint.rope import Rope, RopeSettings, Theta
from exserve.engine.checkpoint.settings import parse
from exserve.engine.checkpoint.windows import WindowSettings

_WINDOWS: dict[str, dict[str, Any]] = {
    "Cohere2ForCausalLM": {"sliding_window": 4096, "sliding_window_pattern": 4},
    "MistralForCausalLM": {},
    "Phi3ForCausalLM": {},
    "Starcoder2ForCausalLM": {},
}
"""Those that have windows, and their defaults. Early Mixtral configs name one by mistake."""


class Positions(NamedTuple):
    rope: Rope
    sliding: Sliding | None


class _Settings(RopeSettings, WindowSettings):
    rope_theta: Theta = Field(
        10000.0, validation_alias=AliasChoices("rope_theta", AliasPath("attn_config", "rope_theta"))
    )


def read_positions(settings: dict[str, Any], shape: Outline) -> Positions:
    """`settings` are respelt."""
    if isinstance(shape, Architecture):
        return Positions(shape.rope, shape.sliding)
    (name,) = settings["architectures"]
    defaults = {"max_position_embeddings": shape.context_len} | _WINDOWS.get(name, {})
    # The part of a head that turns is taken for a whole one.
    whole = {"partial_rotary_factor": 1, "rope_parameters": None}
    given = parse(_Settings, defaults | settings | whole, "config.json")
    rope, _ = given.ropes(int(shape.head_size * (settings.get("partial_rotary_factor") or 1)))
    return Positions(rope, given.sliding(shape.num_layers, rope) if name in _WINDOWS else None)
