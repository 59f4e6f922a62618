"""How each token is chosen."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from exserve.request.values import Many, Pattern, Patterns, TokenId
from exserve.validation import Schema

_MAX_SPELT_LENGTH = 2**17
"""A list inside a string escapes the ingress's limit on JSON values."""


def _is_spelt(value: Any) -> bool:
    if isinstance(value, str) and len(value) > _MAX_SPELT_LENGTH:
        raise ValueError(f"as a string, at most {_MAX_SPELT_LENGTH} characters; send a list")
    return isinstance(value, str)


def _split_ids(value: Any) -> Any:
    if not _is_spelt(value):
        return value
    try:
        return [int(each) for each in value.split(",") if each.strip()]
    except ValueError:
        raise ValueError("should be token ids, in a list or between commas") from None


def _parse_strings(value: Any) -> Any:
    if not _is_spelt(value):
        return value
    try:
        return json.loads(value if value.lstrip().startswith("[") else f"[{value}]")
    except (ValueError, RecursionError):
        raise ValueError("should be a list of strings, or that list's JSON") from None


Share = Annotated[float, Field(ge=0, le=1)]
Amount = Annotated[float, Field(ge=0, le=100)]
Range = Annotated[int, Field(ge=-1, lt=2**31)]
"""A number of the latest tokens. Both 0 and -1 stand for all."""
TokenIds = Annotated[
    Many[TokenId], BeforeValidator(_split_ids, json_schema_input_type=list[TokenId] | str)
]
Breakers = Annotated[
    Many[Pattern], BeforeValidator(_parse_strings, json_schema_input_type=list[Pattern] | str)
]
Bans = Annotated[Patterns, BeforeValidator(lambda value: value or [])]
Biases = Annotated[
    dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]],
    BeforeValidator(lambda value: {} if value == [] else value),  # PHP and Lua write {} so.
    Field(json_schema_extra={"propertyNames": {"pattern": "^[0-9]+$"}}),
]


class SamplingFields(Schema):
    """docs/sampling.md defines each field."""

    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None

    logit_bias: Biases = Field(default_factory=dict)
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    penalty_range: Range = -1

    dry_multiplier: Amount = 0.0
    dry_base: Amount = 1.75
    dry_allowed_length: Annotated[int, Field(ge=0, le=20)] = 2
    dry_range: Range = 0
    dry_sequence_breakers: Breakers = Field(default_factory=list)

    banned_tokens: TokenIds = Field(default_factory=list)
    allowed_tokens: TokenIds = Field(default_factory=list)
    bad_words: Bans = Field(default_factory=list)
    banned_strings: Bans = Field(default_factory=list)
    token_healing: bool = False

    temperature: Amount = 1.0
    min_p: Share = 0.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    top_p: Share = 1.0
    top_a: Amount = 0.0
    tfs: Share = 1.0
    typical: Share = 1.0

    temperature_last: bool = False
    min_temp: Amount = 1.0
    max_temp: Amount = 1.0
    temp_exponent: Amount = 1.0

    xtc_probability: Share = 0.0
    xtc_threshold: Share = 0.1
