"""The frames that a session's client sends, and the history that they add up to."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field

from exserve.config import IngressConfig
from exserve.deployments.ingress.api.chat import ChatDialect
from exserve.deployments.ingress.api.common import ApiRequest, take, validate
from exserve.deployments.ingress.body import (
    Json,
    count_values,
    run_by_size,
    to_json,
)
from exserve.errors import InvalidRequestError
from exserve.request import Message
from exserve.request.turns import droppable_turns
from exserve.validation import Schema

MAX_TURN_CHARACTERS = 2**24
"""No context holds more, and to send more to a model would stall its other streams."""

_FIXED_FIELDS = {"n": 1, "stream": True, "stream_options": {"include_usage": True}}
_DEFAULTS: Json = {**_FIXED_FIELDS, "truncation": "auto"}


class _FrameId(Schema):
    id: Annotated[str, Field(max_length=256)] | None = None


class _FrameHead(Schema):
    type: Literal["configure", "append", "chat", "cancel"]
    messages: list[Any] | None = None


class Entry(NamedTuple):
    """A message or a field, with what it counts against the session's limits."""

    value: Any
    num_bytes: int
    num_values: int

    @classmethod
    def of(cls, value: Any) -> "Entry":
        return cls(value, len(to_json(value)), count_values("", value))


@dataclass(frozen=True)
class Frame:
    """What the client sends."""

    type: Literal["configure", "append", "chat", "cancel"]
    messages: tuple[Entry, ...] | None
    fields: Mapping[str, Entry]


def take_id(body: Json) -> str | None:
    """Taken first, so that an error in the rest of the frame can carry it."""
    return take(_FrameId, body).id


def parse_frame(body: Json) -> Frame:
    head = take(_FrameHead, body)
    if head.type == "append" and body:
        raise InvalidRequestError.of(
            "type", 'append takes only messages; set fields by "configure"'
        )
    for name, fixed in _FIXED_FIELDS.items():
        if body.get(name) not in (None, fixed):
            reason = f"is always {to_json(fixed)} in a session; leave it out"
            raise InvalidRequestError.of(name, reason, "unsupported_parameter")
    return Frame(
        head.type,
        None if head.messages is None else tuple(map(Entry.of, head.messages)),
        {name: Entry.of(value) for name, value in body.items()},
    )


@dataclass(frozen=True)
class Conversation:
    """Validated messages, and chat fields. A change makes a new one, so a failure costs none."""

    messages: tuple[Entry, ...] = ()
    fields: Mapping[str, Entry] = field(default_factory=dict)
    num_message_bytes: int = 0
    num_message_values: int = 0

    @property
    def num_bytes(self) -> int:
        fields = self.fields.items()
        return self.num_message_bytes + sum(len(name) + each.num_bytes for name, each in fields)

    def with_fields(self, changes: Mapping[str, Entry]) -> Self:
        """Null restores a field's default."""
        fields = {**self.fields, **changes}.items()
        return replace(self, fields={name: each for name, each in fields if each.value is not None})

    def plus(self, messages: Sequence[Entry]) -> Self:
        """Only the new messages are read, so the cost does not grow with the history."""
        valid = (_validate(each, index) for index, each in enumerate(messages, len(self.messages)))
        return replace(
            self,
            messages=(*self.messages, *valid),
            num_message_bytes=self.num_message_bytes + sum(each.num_bytes for each in messages),
            num_message_values=self.num_message_values + sum(each.num_values for each in messages),
        )

    async def with_messages_of(self, frame: Frame) -> Self:
        messages = frame.messages or ()
        size = sum(each.num_bytes for each in messages)
        return await run_by_size(size, partial(self.plus, messages))

    def without(self, indices: Collection[int]) -> Self:
        dropped = [self.messages[index] for index in indices]
        return replace(
            self,
            messages=tuple(each for i, each in enumerate(self.messages) if i not in indices),
            num_message_bytes=self.num_message_bytes - sum(each.num_bytes for each in dropped),
            num_message_values=self.num_message_values - sum(each.num_values for each in dropped),
        )

    def check_size(self, config: IngressConfig) -> None:
        num_values = self.num_message_values + sum(each.num_values for each in self.fields.values())
        if self.num_bytes > config.max_session_bytes:
            excess = f"{self.num_bytes:,} bytes, over the limit of {config.max_session_bytes:,}"
        elif num_values > config.max_json_values:
            excess = f"more than {config.max_json_values:,} JSON values"
        else:
            return
        raise InvalidRequestError.of(
            "messages",
            f'the session would hold {excess}; send less, or "configure" a shorter history',
            "session_too_large",
        )

    def excess_messages(self, can_drop: bool) -> list[int]:
        """The oldest turns, without which the text is within the limit."""
        messages: list[Message] = [each.value for each in self.messages]
        excess = sum(len(each.text) for each in messages) - MAX_TURN_CHARACTERS
        dropped: list[int] = []
        for turn in droppable_turns(messages) if can_drop and excess > 0 else ():
            dropped += turn
            if (excess := excess - sum(len(messages[index].text) for index in turn)) <= 0:
                break
        if excess > 0:
            raise InvalidRequestError.of(
                "messages",
                f"the prompt has over {MAX_TURN_CHARACTERS:,} characters, which cannot fit; "
                'send less, or set "truncation" to "auto"',
                "context_length_exceeded",
            )
        return dropped

    async def as_request(
        self, config: IngressConfig, if_empty: Sequence[Message] = ()
    ) -> ApiRequest:
        """The chat request that asks for the next reply."""
        self.check_size(config)
        body = _DEFAULTS | {name: each.value for name, each in self.fields.items()}
        body["messages"] = [each.value for each in self.messages] or list(if_empty)
        return await run_by_size(self.num_bytes, partial(ChatDialect.parse, body, config))


def _validate(message: Entry, index: int) -> Entry:
    return message._replace(value=validate(Message, message.value, "messages", index))
