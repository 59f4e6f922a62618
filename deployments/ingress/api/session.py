"""/v1/session: a chat over a WebSocket, whose history is kept while the socket is open."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from exserve.config import IngressConfig
from exserve.deployments.ingress.access_log import CLIENT_CLOSED, AccessLogRecord
from exserve.deployments.ingress.api.chat import ChatDialect
from exserve.deployments.ingress.api.common import ApiRequest, errors_with_aliases
from exserve.deployments.ingress.api.conversation import (
    Conversation,
    Entry,
    Frame,
    parse_frame,
    take_id,
)
from exserve.deployments.ingress.auth import SUBPROTOCOL, with_tenant
from exserve.deployments.ingress.body import (
    Json,
    check_size,
    parse_body,
    to_json,
)
from exserve.deployments.ingress.errors import ErrorResponse
from exserve.deployments.ingress.models import ModelRegistry
from exserve.deployments.ingress.rate_limits import Quota
from exserve.errors import InvalidRequestError
from exserve.outputs import Choice, Chunk, ToolCall
from exserve.request import Message

logger = logging.getLogger("ray.serve")

_ABOUT_PROMPT = ("prompt_token_ids", "prompt_logprobs")
_PLACEHOLDER_HISTORY = [Message(role="user")]
"""Lets fields be checked while there is no history."""


class Turn:
    """One reply: the deltas that are sent, and the message that they add up to."""

    def __init__(self, registry: ModelRegistry, dialect: ChatDialect) -> None:
        self._registry = registry
        self.dialect = dialect
        self._sent: list[Chunk] = []

    async def relay(self, send: Callable[[Json], Awaitable[None]], record: AccessLogRecord) -> None:
        """Send the reply's deltas. Cancelling this aborts the request."""
        async with self._registry.using(self.dialect.model_name) as model:
            with errors_with_aliases(self.dialect.request.aliases):
                stream = await model.open(self.dialect.request.params)
        try:
            async for chunk in stream:
                self.dialect.usage.add(0, chunk)
                for event in self.dialect.events(0, chunk):
                    if delta := _delta(event):
                        await send({"type": "delta", **delta})
                choices = tuple(replace(each, logprobs=()) for each in chunk.choices)
                self._sent.append(replace(chunk, choices=choices))
        finally:
            stream.close()
            record.count_tokens(self.dialect.usage.by_prompt.values())
            record.note_timings(self._sent[-1:])

    def outcome(self) -> Json:
        """What the chunks sent so far come to. Without the last of them, it was cancelled."""
        whole = Chunk.merge(self._sent)
        totals = self.dialect.closing_events([], [whole])[-1] if whole.usage else {}
        choice = _kept_choice(whole)
        message = choice and self.dialect.message(choice)
        return {
            "message": message,
            "dropped_messages": whole.dropped_messages if message else (),
            "finish_reason": whole.finish_reason or "cancelled",
            "usage": totals.get("usage"),
            "timings": totals.get("timings"),
        }


def _delta(event: Json) -> Json:
    (choice,) = event["choices"]
    logprobs = {"logprobs": choice["logprobs"]} if choice["logprobs"] else {}
    token_ids = {"token_ids": choice["token_ids"]} if "token_ids" in choice else {}
    about_prompt = {name: event[name] for name in _ABOUT_PROMPT if name in event}
    return {**choice["delta"], **logprobs, **token_ids, **about_prompt}


def _kept_choice(whole: Chunk) -> Choice | None:
    """A cancelled reply makes no calls, and counts only if it has text."""
    if not (whole.finish_reason or whole.text):
        return None
    calls = tuple(filter(_is_complete, whole.tool_calls)) if whole.finish_reason else ()
    return replace(whole.choices[0], tool_calls=calls)


def _is_complete(call: ToolCall) -> bool:
    """Arguments that are cut short, or hold half a surrogate pair, would fail every later turn."""
    try:
        arguments = json.loads(call.arguments)
        json.dumps(arguments, ensure_ascii=False).encode()
        return isinstance(arguments, dict)
    except (ValueError, RecursionError):
        return False


@dataclass(frozen=True)
class _Pending:
    """A `chat` frame that has yet to get its `done` or `error`."""

    id: str | None
    asked: Conversation
    """The history with the frame's messages."""
    unsent: Sequence[int]
    """The indices of those that were dropped before the request."""
    turn: Turn
    record: AccessLogRecord


class Session:
    """Frames are handled in order. A reply runs beside them, and joins the history at its end."""

    def __init__(self, socket: WebSocket, registry: ModelRegistry, config: IngressConfig) -> None:
        self._socket = socket
        self._registry = registry
        self._config = config
        self._history = Conversation()
        self._pending: _Pending | None = None
        self._replying: asyncio.Task[None] | None = None

    async def run(self) -> None:
        is_offered = SUBPROTOCOL in self._socket.scope.get("subprotocols", ())
        await self._socket.accept(SUBPROTOCOL if is_offered else None)
        try:
            # Behind Serve's proxy, sending to a closed socket succeeds. Only this read notices.
            while (message := await self._socket.receive())["type"] == "websocket.receive":
                await self._receive(message.get("bytes") or (message.get("text") or "").encode())
        finally:
            await self._stop_replying()

    async def _receive(self, raw: bytes) -> None:
        frame_id = None

        def parse(body: Json) -> Frame:
            nonlocal frame_id
            frame_id = take_id(body)
            return parse_frame(body)

        try:
            check_size(len(raw), self._config)
            frame = await parse_body(raw, self._config, parse)
            await self._handle(frame_id, frame)
        except Exception as error:
            await self._send(frame_id, _error_event(error))

    async def _handle(self, frame_id: str | None, frame: Frame) -> None:
        if frame.type == "cancel":
            await self._cancel()
        elif self._pending:
            raise InvalidRequestError(
                'a reply is under way; wait for its "done", or send "cancel" first',
                code="session_busy",
            )
        elif frame.type == "chat":
            await self._start_reply(frame_id, frame)
        else:
            await self._change(frame)
            await self._send(frame_id, {"type": "ok", "num_messages": len(self._history.messages)})

    async def _change(self, frame: Frame) -> None:
        history = self._history
        if frame.type == "configure" and frame.messages is not None:
            history = Conversation(fields=history.fields)
        changed = await history.with_fields(frame.fields).with_messages_of(frame)
        if frame.type == "append":
            changed.check_size(self._config)
        else:
            request = await changed.as_request(self._config, _PLACEHOLDER_HISTORY)
            if request.options.model:
                self._choose(request)
        self._history = changed

    async def _start_reply(self, frame_id: str | None, frame: Frame) -> None:
        asked = await self._history.with_messages_of(frame)
        whole = asked.with_fields(frame.fields)
        request = await whole.as_request(self._config)
        if unsent := whole.excess_messages(can_drop=request.params.truncation == "auto"):
            request = await whole.without(set(unsent)).as_request(self._config)
        name, scope = self._choose(request), self._socket.scope
        turn = Turn(self._registry, ChatDialect(with_tenant(request, scope, self._config), name))
        record = AccessLogRecord.of(scope).for_turn(name)
        self._pending = _Pending(frame_id, asked, unsent, turn, record)
        self._replying = asyncio.create_task(self._reply(self._pending))

    def _choose(self, request: ApiRequest) -> str:
        allows = Quota.of(self._socket.scope).allows
        return self._registry.served_name(request.options.model, allows)

    async def _reply(self, pending: _Pending) -> None:
        record = pending.record
        record.status = CLIENT_CLOSED
        try:
            with Quota.of(self._socket.scope).admit(record):
                await pending.turn.relay(partial(self._send, pending.id), record)
            last, record.status = self._keep(pending), 200
        except Exception as error:
            record.fail(ErrorResponse.of(error))
            last = _error_event(error)
        finally:
            record.write()
        self._pending = None
        await self._send(pending.id, last)

    async def _cancel(self) -> None:
        # A cancel may cross its reply's `done` on the wire, so one that finds no reply is no error.
        if pending := self._pending:
            await self._stop_replying()
            self._pending = None
            await self._send(pending.id, self._keep(pending))

    async def _stop_replying(self) -> None:
        if self._replying and self._replying.cancel():
            await asyncio.wait([self._replying])

    def _keep(self, pending: _Pending) -> Json:
        """Add the turn to the history, if it has a message, and return its `done` event."""
        outcome = pending.turn.outcome()
        if outcome["message"]:
            sent = sorted(set(range(len(pending.asked.messages))).difference(pending.unsent))
            dropped = {*pending.unsent, *(sent[index] for index in outcome["dropped_messages"])}
            outcome["dropped_messages"] = sorted(dropped)
            self._history = pending.asked.without(dropped).plus([Entry.of(outcome["message"])])
        return {"type": "done", **outcome, "num_messages": len(self._history.messages)}

    async def _send(self, frame_id: str | None, event: Json) -> None:
        if frame_id is not None:
            event = {**event, "id": frame_id}
        if self._socket.application_state is WebSocketState.CONNECTED:
            with suppress(WebSocketDisconnect):  # `run` is about to read of it.
                await self._socket.send_text(to_json(event))


def _error_event(error: Exception) -> Json:
    error_response = ErrorResponse.of(error)
    if error_response.status == 500:
        logger.error("A session's frame failed.", exc_info=error)
    return {
        "type": "error",
        "status": error_response.status,
        **ChatDialect.error_body(error_response),
    }
