"""Each route's body as one model, for the OpenAPI document.

The parsers share a body out among several models. These are put together from the same models'
fields and the same lists of names, so a new field needs no change here.
"""

from collections.abc import Collection
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic.fields import FieldInfo

from exserve.deployments.ingress import chat, completions, tokens
from exserve.deployments.ingress.calls import ALIASES, Delivery
from exserve.deployments.ingress.fields import Neutral
from exserve.request import Message, Request, TokenId
from exserve.request.tools import Tool

Definition = tuple[Any, Any]
"""A field's type and its default, as `create_model` takes them."""

_READ = {**Request.model_fields, **Delivery.model_fields}
_OTHER_FIELDS = "Null means the default. A field that is not listed is ignored."


def _as_read(field: FieldInfo, description: str | None = None) -> Definition:
    return field.rebuild_annotation(), Field(
        field.get_default(call_default_factory=True),
        description=description or field.description,
        json_schema_extra=field.json_schema_extra,
    )


def _honoured(name: str) -> Definition:
    if name in ALIASES:
        return _as_read(_READ[ALIASES[name]], f"Another spelling of `{ALIASES[name]}`.")
    return _as_read(_READ[name])


def _refused(neutral: tuple[Any, ...]) -> Definition:
    reason = "Not supported: any value that asks for something is refused."
    return Any, Field(None, description=reason, json_schema_extra={"enum": [*neutral, None]})


def _body(
    title: str, honoured: Collection[str], unsupported: Neutral, **own: Definition
) -> type[BaseModel]:
    """`own` has the fields that the route reads in a way of its own."""
    fields: dict[str, Any] = dict(own)
    fields |= {name: _honoured(name) for name in sorted(honoured) if name not in own}
    fields |= {name: _refused(unsupported[name]) for name in unsupported if name not in honoured}
    config = ConfigDict(json_schema_extra={"description": _OTHER_FIELDS})
    return create_model(title, __config__=config, **fields)


_ONE_PROMPT = str | Annotated[list[TokenId], Field(min_length=1)]

CHAT = _body(
    "ChatRequest",
    chat.HONOURED,
    chat.REFUSED,
    messages=(list[Message], Field(min_length=1)),
    tools=(list[Tool], None),
    **{name: _as_read(field) for name, field in chat.ChatFields.model_fields.items()},
)
COMPLETIONS = _body(
    "CompletionRequest",
    completions.HONOURED,
    completions.REFUSED,
    prompt=(
        _ONE_PROMPT | Annotated[list[_ONE_PROMPT], Field(min_length=1)],
        Field(None, description="Required, unless there are `prompt_embeds`."),
    ),
)
TOKENIZE = _body(
    "TokenizeRequest",
    tokens.HONOURED,
    tokens.REFUSED,
    prompt=(_ONE_PROMPT, Field(None, description="Give either this or `messages`.")),
)
DETOKENIZE = _body(
    "DetokenizeRequest",
    tokens.Tokens.model_fields,
    tokens.REFUSED_WITH_IDS,
    tokens=(list[TokenId], ...),
)
