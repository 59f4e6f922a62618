"""The bodies of /tokenize and /detokenize."""

from typing import Annotated

from pydantic import FailFast, Field, StrictInt

from exserve.deployments.ingress.calls import Target, take
from exserve.deployments.ingress.fields import UNSUPPORTED, Neutral, select
from exserve.deployments.ingress.responses import Json
from exserve.request import Prompt

HONOURED = {*Target.model_fields, *Prompt.model_fields}
REFUSED: Neutral = {**UNSUPPORTED, "add_special_tokens": (True, False), "truncation": ("disabled",)}
REFUSED_WITH_IDS: Neutral = {"skip_special_tokens": (False,)}


class Tokens(Target):
    tokens: Annotated[list[Annotated[StrictInt, Field(ge=0)]], FailFast()]
    """There may be millions, so no Python runs for each."""


def parse_tokenize(body: Json) -> tuple[Target, Prompt]:
    is_raw = body.get("messages") is None
    fields = select(body, HONOURED, {**REFUSED, "add_special_tokens": (is_raw,)})
    return take(Target, fields), Prompt.parse(fields)


def parse_detokenize(body: Json) -> Tokens:
    return take(Tokens, select(body, Tokens.model_fields, REFUSED_WITH_IDS))
