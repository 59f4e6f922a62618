"""A streamed completion or chat completion, as any server of OpenAI's API sends it."""

from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

from pydantic import BaseModel, ValidationError

from exserve.cli.endpoint import ServerError, error_message


class Delta(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class Choice(BaseModel):
    text: str | None = None
    delta: Delta | None = None
    finish_reason: str | None = None

    @property
    def answer(self) -> str:
        return self.text or (self.delta and self.delta.content) or ""

    @property
    def reasoning(self) -> str:
        return (self.delta and (self.delta.reasoning_content or self.delta.reasoning)) or ""


class PromptDetails(BaseModel):
    cached_tokens: int | None = None


class Usage(BaseModel):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: PromptDetails | None = None

    @property
    def cached_tokens(self) -> int:
        return (self.prompt_tokens_details and self.prompt_tokens_details.cached_tokens) or 0


class Event(BaseModel):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None

    @property
    def has_output(self) -> bool:
        """A chat's opening event, which gives only the role, is sent before any token exists."""
        return any(
            each.answer or each.reasoning or each.finish_reason for each in self.choices or ()
        )


async def read_events(lines: AsyncIterable[bytes]) -> AsyncIterator[Event]:
    """Raise `ServerError` if the stream reports a failure, or stops short."""
    is_complete = False
    async for line in lines:
        if not line.startswith(b"data:") or not (data := line.removeprefix(b"data:").strip()):
            continue
        if data == b"[DONE]":
            is_complete = True
            continue
        try:
            event = Event.model_validate_json(data)
        except ValidationError:
            raise ServerError("the stream is not in OpenAI's format; check the URL") from None
        if event.error:
            raise ServerError(f"the reply failed: {error_message(event.error)}")
        is_complete = is_complete or any(each.finish_reason for each in event.choices or ())
        yield event
    if not is_complete:
        raise ServerError("the stream ended before the reply did; see the server's log")
