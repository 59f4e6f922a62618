"""What a body asks for: the part that the chat and completions routes share."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeVar

from pydantic import ConfigDict, ValidationError

from exserve.deployments.ingress.responses import Json
from exserve.errors import InvalidRequestError
from exserve.request import Prompt, Request
from exserve.validation import Schema, first_problem

S = TypeVar("S", bound=Schema)

ALIASES = {
    "max_completion_tokens": "max_tokens",
    # vLLM's
    "guided_json": "json_schema",
    "guided_regex": "regex_pattern",
    "guided_grammar": "grammar_string",
    "guided_choice": "choice",
    "allowed_token_ids": "allowed_tokens",
    # TabbyAPI's
    "max_length": "max_tokens",
    "min_length": "min_tokens",
    "rep_pen": "repetition_penalty",
    "stop_sequence": "stop",
    "ban_eos_token": "ignore_eos",
    "custom_token_bans": "banned_tokens",
    "repetition_range": "penalty_range",
    "repetition_penalty_range": "penalty_range",
    "rep_pen_range": "penalty_range",
    "dry_penalty_last_n": "dry_range",
    "typical_p": "typical",
    "dynatemp_low": "min_temp",
    "dynatemp_high": "max_temp",
    "dynatemp_exponent": "temp_exponent",
}


class StreamOptions(Schema):
    model_config = ConfigDict(extra="ignore")

    include_usage: bool = False
    continuous_usage_stats: Literal[False] = False


class Target(Schema):
    """The model that a body names."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    model: str | None = None
    """A name from /v1/models. It may be left out if only one model is served."""


class Delivery(Target):
    """Who answers, and how the answer travels."""

    stream: bool = False
    """Whether the reply comes as server-sent events."""
    stream_options: StreamOptions = StreamOptions()


GENERATION_FIELDS = frozenset(
    {*Request.model_fields, *Delivery.model_fields, *ALIASES}
    - {*Prompt.model_fields, "adapter", "resume", "tenant"}
)


@dataclass(frozen=True)
class Call:
    delivery: Delivery
    requests: tuple[Request, ...]
    """One for each prompt. They differ in nothing else."""
    spellings: Mapping[str, str]
    """The user's names for the fields of `Request`, where they differ."""

    @property
    def n(self) -> int:
        return self.requests[0].n

    @property
    def num_choices(self) -> int:
        return self.n * len(self.requests)


def take(schema: type[S], fields: Json) -> S:
    """Remove the schema's fields from `fields`, and validate them."""
    own = {name: fields.pop(name) for name in schema.model_fields if name in fields}
    try:
        return schema.model_validate(own)
    except ValidationError as error:
        field, message = first_problem(error)
        raise InvalidRequestError(message, field) from None


def resolve_aliases(fields: Json) -> dict[str, str]:
    """Rename fields to the names that `Request` uses, and return the user's spellings."""
    spellings: dict[str, str] = {}
    for alias, name in ALIASES.items():
        if alias in fields:
            value = fields.pop(alias)
            if fields.setdefault(name, value) != value:
                other = spellings.get(name, name)
                raise InvalidRequestError(f"{alias}: differs from {other}; send only one", alias)
            spellings[name] = alias
    return spellings


@contextmanager
def spelt_as(spellings: Mapping[str, str]) -> Iterator[None]:
    """Make a refusal name its fields as the user did."""

    def respell(word: re.Match[str]) -> str:
        is_field = word.start() == 0 or "_" in word[0]  # Elsewhere, "stop" is only a word.
        return spellings.get(word[0], word[0]) if is_field else word[0]

    try:
        yield
    except InvalidRequestError as error:
        param = error.param and re.sub(r"\w+", respell, error.param)
        raise InvalidRequestError(re.sub(r"\w+", respell, str(error)), param, error.code) from None
