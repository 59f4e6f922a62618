"""The settings of rotary position embeddings, in every spelling that configs use."""

import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import AliasChoices, Field, PositiveFloat

from exserve.engine.checkpoint.settings import Settings, unsupported
from exserve.errors import ModelLoadError

Length = Annotated[int, Field(ge=2, lt=2**31)]
Theta = Annotated[float, Field(gt=1)]


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context_len: int


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    beta_slow: float
    beta_fast: float
    original_context_len: int
    truncates: bool


@dataclass(frozen=True)
class LongRopeScaling:
    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    original_context_len: int


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: LinearScaling | Llama3Scaling | YarnScaling | LongRopeScaling | None = None
    amplitude: float = 1
    """What the sines and cosines are multiplied by."""


class _Parameters(Settings):
    rope_type: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: Theta | None = None
    partial_rotary_factor: float = 1.0
    factor: Annotated[float, Field(gt=0, lt=2**31)] | None = None
    original_max_position_embeddings: Length | None = None
    attention_factor: PositiveFloat | None = None

    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None

    beta_slow: PositiveFloat | None = None
    beta_fast: PositiveFloat | None = None
    mscale: Annotated[float, Field(ge=0)] | None = None
    mscale_all_dim: Annotated[float, Field(ge=0)] | None = None
    truncate: bool = True

    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()


class _ParametersByLayer(_Parameters):
    full_attention: _Parameters | None = None
    sliding_attention: _Parameters | None = None


class RopeSettings(Settings):
    max_position_embeddings: Length
    original_max_position_embeddings: Length | None = None

    # transformers 4 writes the first four; transformers 5 gathers them in the fifth.
    rope_theta: Theta = 10000.0
    rope_local_base_freq: Theta | None = None
    partial_rotary_factor: float = 1.0
    rope_scaling: _Parameters | None = None
    rope_parameters: _ParametersByLayer | None = None

    @property
    def rotates_whole_heads(self) -> bool:
        sources = self, self.rope_scaling, self.rope_parameters
        return all(each.partial_rotary_factor == 1 for each in sources if each)

    def ropes(self, head_size: int) -> tuple[Rope, Rope]:
        """For the layers that see every token, and for those that slide."""
        gathered = self.rope_parameters or _ParametersByLayer()
        parameters = gathered.full_attention or gathered
        theta = parameters.rope_theta or self.rope_theta
        full = self._rope(self.rope_scaling or parameters, theta, head_size)
        if not (gathered.sliding_attention or self.rope_local_base_freq):
            return full, full
        local_theta = self.rope_local_base_freq or self.rope_theta
        return full, self._rope(gathered.sliding_attention or _Parameters(), local_theta, head_size)

    def _rope(self, given: _Parameters, default_theta: float, head_size: int) -> Rope:
        if self.partial_rotary_factor != 1 or given.partial_rotary_factor != 1:
            raise unsupported("a partial_rotary_factor", "rotation of whole heads")
        theta = given.rope_theta or default_theta
        original_len = (
            self.original_max_position_embeddings
            or given.original_max_position_embeddings
            or self.max_position_embeddings
        )
        stretch = given.factor or self.max_position_embeddings / original_len
        match given.rope_type:
            case "default":
                if given.factor not in (None, 1) and "rope_type" not in given.model_fields_set:
                    raise ModelLoadError("config.json's rope scaling has a factor but no type")
                return Rope(theta)
            case "mrope":  # Its three axes differ only within an image.
                return Rope(theta)
            case "dynamic":  # It begins to scale past max_position_embeddings, where we stop.
                return Rope(theta)
            case "linear":
                return Rope(theta, LinearScaling(_factor(given)))
            case "llama3":
                return Rope(theta, _llama3(given, original_len))
            case "yarn" if not given.long_factor:
                return _yarn(given, theta, stretch, original_len)
            case "longrope" | "su" | "yarn":  # The first Phi-3 configs have the other two names.
                return _longrope(given, theta, stretch, original_len, head_size)
        raise unsupported(
            f"rope scaling of type {given.rope_type!r}", "dynamic, linear, llama3, yarn, longrope"
        )


def yarn_context_len(declared_len: int, original_len: int, factor: float) -> int:
    """Qwen's configs turn YaRN on without raising max_position_embeddings."""
    return max(declared_len, round(original_len * factor))


def _factor(given: _Parameters) -> float:
    if given.factor is None:
        raise ModelLoadError(f"config.json's {given.rope_type} rope scaling needs a factor")
    return given.factor


def _llama3(given: _Parameters, original_len: int) -> Llama3Scaling:
    low, high = given.low_freq_factor, given.high_freq_factor
    if low is None or high is None or low > high:
        raise ModelLoadError(
            "config.json's llama3 rope scaling needs a low_freq_factor and a higher "
            "high_freq_factor"
        )
    return Llama3Scaling(_factor(given), low, high, original_len)


def _yarn(given: _Parameters, theta: float, stretch: float, original_len: int) -> Rope:
    growth = 0.1 * math.log(max(stretch, 1))
    amplitude = 1 + growth
    if given.mscale and given.mscale_all_dim:
        amplitude = (1 + growth * given.mscale) / (1 + growth * given.mscale_all_dim)
    slow, fast = given.beta_slow or 1, given.beta_fast or 32
    scaling = YarnScaling(stretch, slow, fast, original_len, given.truncate)
    return Rope(theta, scaling, given.attention_factor or amplitude)


def _longrope(
    given: _Parameters, theta: float, stretch: float, original_len: int, head_size: int
) -> Rope:
    if not len(given.short_factor) == len(given.long_factor) == head_size // 2:
        raise ModelLoadError(
            f"config.json's longrope scaling needs {head_size // 2} numbers in each of "
            "short_factor and long_factor"
        )
    amplitude = math.sqrt(1 + math.log(max(stretch, 1), original_len))
    scaling = LongRopeScaling(given.short_factor, given.long_factor, original_len)
    return Rope(theta, scaling, given.attention_factor or amplitude)
