"""How the operations differ from one model to another."""

from typing import Literal, NamedTuple

from torch import Tensor

Activation = Literal["silu", "gelu"]
"""GELU is its tanh approximation. Its product saturates in float16, since Gemma's runs high."""


class Norm(NamedTuple):
    """An RMS norm along the last axis, computed in fp32."""

    gain: Tensor
    eps: float


class Scoring(NamedTuple):
    """How a query weighs the keys up to its own."""

    scale: float
    cap: float | None = None
    """A scaled score `s` becomes `cap * tanh(s / cap)`."""
    window: int | None = None
    """It sees only this many, its own included."""


class LoraStack(NamedTuple):
    """All adapters of one product, one after another along the rank axis."""

    a: Tensor  # [ranks, inputs]
    b: Tensor  # [outputs, ranks], scaled
    owners: Tensor  # int32 [ranks]: the number of each one's adapter
