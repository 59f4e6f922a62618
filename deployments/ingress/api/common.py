"""What every API shares: a parsed request, the handling of its fields, and the `Dialect`."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any, ClassVar, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from exserve.config import IngressConfig
from exserve.deployments.ingress.body import Json, quoted, to_json
from exserve.deployments.ingress.errors import ErrorResponse
from exserve.errors import InvalidRequestError
from exserve.outputs import Chunk, Completion, Usage
from exserve.request import Request
from exserve.validation import Schema, first_problem

S = TypeVar("S", bound=Schema)

logger = logging.getLogger("ray.serve")

NeutralValues = Mapping[str, tuple[Any, ...]]
"""Fields that cannot be honoured, each with the values that ask for nothing."""

_HARMLESS = {
    # Labels and hints, which leave the answer as it is.
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("generate_window", "speculative_ngram", "guided_decoding_backend", "stream_interval"),
    *("session_id", "id_slot", "n_keep", "n_cache_reuse", "timings_per_token", "return_progress"),
    *("cache_control", "client_metadata", "inference_geo", "max_tool_calls", "speed"),
    *("stream_options", "user_profile_id", "workspace_id"),
    # These only tune a feature that is refused.
    *("mirostat_tau", "mirostat_eta"),
}
_FIELD = re.compile(r"(\w+)(\.\d+)?")
_MAX_LOGGED_NAMES = 256
_logged_names: set[str] = set()


class StreamOptions(Schema):
    model_config = ConfigDict(extra="ignore")

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelName(Schema):
    """The model that a body names."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    model: str | None = None
    """A name from /v1/models. It may be empty or left out if only one model is served."""


class ResponseOptions(ModelName):
    """Which model answers, and whether the reply is streamed."""

    stream: bool = False
    """Whether the reply comes as server-sent events."""
    stream_options: StreamOptions = StreamOptions()
    include_reasoning: bool = True
    """If false, the model still reasons, and the reply leaves that out."""
    return_tokens_as_token_ids: bool = False
    """Whether log-probabilities name a token as `token_id:ID`, and not by its text."""


@dataclass(frozen=True)
class ApiRequest:
    options: ResponseOptions
    per_prompt: tuple[Request, ...]
    """They differ only in their prompts."""
    aliases: Mapping[str, str]
    """The user's names for the fields of `Request`, where they differ."""
    custom_tools: frozenset[str] = frozenset()
    """The names of the tools that take free text."""

    @property
    def params(self) -> Request:
        return self.per_prompt[0]

    @property
    def num_choices(self) -> int:
        return self.params.n * len(self.per_prompt)


class RunningUsage:
    """The tokens of a reply so far, for each prompt."""

    def __init__(self) -> None:
        self.by_prompt: dict[int, Usage] = {}

    def add(self, prompt_index: int, chunk: Chunk) -> None:
        before = self.by_prompt.get(prompt_index) or chunk.prompt_usage or Usage(0, 0, 0)
        num_tokens = before.completion_tokens + sum(len(c.token_ids) for c in chunk.choices)
        so_far = Usage(before.prompt_tokens, num_tokens, before.cached_tokens)
        self.by_prompt[prompt_index] = chunk.usage or so_far


class Dialect(ABC):
    """One route's wire format over `Request` and `Chunk`. An instance writes a single reply."""

    end_of_stream: ClassVar[bytes]

    def __init__(self, request: ApiRequest, model_name: str) -> None:
        self.request = request
        self.model_name = model_name
        self.usage = RunningUsage()
        """Of a stream. Its reader adds each chunk before it asks for the chunk's events."""

    @staticmethod
    @abstractmethod
    def parse(body: Json, config: IngressConfig) -> ApiRequest: ...

    @abstractmethod
    def whole(self, completions: Sequence[Completion]) -> Json:
        """The reply that is not streamed, from a completion for each prompt."""

    def opening_events(self) -> list[Json]:
        return []

    @abstractmethod
    def events(self, prompt_index: int, chunk: Chunk) -> list[Json]: ...

    @abstractmethod
    def closing_events(self, last_events: Sequence[Json], ends: Sequence[Chunk]) -> list[Json]:
        """The last events, with the usage and timings from the chunk that ends each stream."""

    def error_events(self, error: ErrorResponse) -> list[Json]:
        """What ends a stream that fails after its headers."""
        return [self.error_body(error)]

    @staticmethod
    @abstractmethod
    def encode_event(event: Json) -> str: ...

    @staticmethod
    @abstractmethod
    def error_body(error: ErrorResponse) -> Json: ...


def take(schema: type[S], fields: Json) -> S:
    """Remove the schema's fields from `fields`, and validate them."""
    own = {name: fields.pop(name) for name in schema.model_fields if name in fields}
    return validate(schema, own)


def validate(schema: type[S], value: Any, *path: str | int) -> S:
    """`path` is where the value lies in the body."""
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        field, message = first_problem(error, *path)
        raise InvalidRequestError(message, field) from None


def resolve_aliases(fields: Json, known: Mapping[str, str]) -> dict[str, str]:
    """Rename fields to the names that `Request` uses, and return the user's spellings."""
    aliases: dict[str, str] = {}
    for alias, name in known.items():
        if alias in fields:
            value = fields.pop(alias)
            if fields.get(name, "") == "":  # Front ends send every name that they know, empty.
                fields[name] = value
            elif value == "":
                continue
            elif not _mean_the_same(name, value, fields[name]):
                other = aliases.get(name, name)
                raise InvalidRequestError.of(alias, f"differs from {other}; send only one")
            aliases[name] = alias
    return aliases


def _mean_the_same(name: str, one: Any, other: Any) -> bool:
    read = _field_adapter(name).validate_python
    try:
        return bool(one == other or read(one) == read(other))
    except ValidationError:
        return False


@cache
def _field_adapter(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(Request.model_fields[name].rebuild_annotation())


@contextmanager
def errors_with_aliases(aliases: Mapping[str, str]) -> Iterator[None]:
    """Make an error name each field, or each item of a list, as the user did."""

    def respell(word: re.Match[str]) -> str:
        name, index = word.groups("")
        if word.start() and "_" not in name:  # There, "stop" is only a word.
            return word[0]
        return aliases.get(word[0], aliases.get(name, name) + index)

    try:
        yield
    except InvalidRequestError as error:
        param = error.param and _FIELD.sub(respell, error.param)
        raise InvalidRequestError(_FIELD.sub(respell, str(error)), param, error.code) from None


def select_fields(body: Json, honoured: Collection[str], unsupported: NeutralValues) -> Json:
    """The honoured fields that are not null. Raises if another known field asks for something."""
    selected = {}
    for name, value in body.items():
        if value is None:
            continue
        if name in honoured:
            selected[name] = value
        elif name in unsupported:
            _require_neutral(name, value, unsupported[name])
        elif name not in _HARMLESS:
            _log_once(name, honoured)
    return selected


def _require_neutral(name: str, value: Any, neutral: tuple[Any, ...]) -> None:
    in_quotes = [to_json(each) for each in neutral if isinstance(each, int)]
    if value not in (*neutral, *in_quotes):
        cure = f"leave it out, or send {to_json(neutral[0])}" if neutral else "leave it out"
        raise InvalidRequestError.of(
            name, f"is not supported here; {cure}", "unsupported_parameter"
        )


def _log_once(name: str, honoured: Collection[str]) -> None:
    shown = quoted(name)
    if shown not in _logged_names and len(_logged_names) < _MAX_LOGGED_NAMES:
        _logged_names.add(shown)
        nearest = get_close_matches(shown[1:-1].lower(), honoured, n=1, cutoff=0.8)
        hint = f" The nearest known one is {nearest[0]}." if nearest else ""
        logger.warning(f"Ignoring the unknown request field %s.{hint}", shown)
