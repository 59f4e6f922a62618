"""The `activation_bits` setting: what a checkpoint's quantized matrices multiply by."""

from collections.abc import Sequence
from typing import Any

from exserve.config import ModelConfig
from exserve.engine.quantization.base import WeightFormat
from exserve.errors import ModelLoadError

_FIRST_WITH_FP8 = (8, 9)


def choose_activation_bits(
    formats: Sequence[WeightFormat[Any]], config: ModelConfig, capability: tuple[int, int] | None
) -> int:
    """`capability` is the card's, or `None` where torch's references stand in for the kernels."""
    has_fp8 = capability is not None and capability >= _FIRST_WITH_FP8
    if config.activation_bits is None:
        is_declared = any(each.prefers_fp8_activations for each in formats)
        return 8 if is_declared and has_fp8 and not config.deterministic else 16
    if config.activation_bits == 8 and capability and not has_fp8:
        raise ModelLoadError(
            "activation_bits is 8, but this GPU has no FP8 arithmetic: leave activation_bits out, "
            "or use a card of compute capability 8.9 or later"
        )
    return config.activation_bits
