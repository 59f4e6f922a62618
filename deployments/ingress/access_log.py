"""The access log: a line of JSON for each request, with no prompt, error message or key."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from exserve.deployments.ingress.body import Json, to_json
from exserve.deployments.ingress.errors import ErrorResponse
from exserve.outputs import Chunk, Pooled, Timings, Usage

logger = logging.getLogger("ray.serve")

REQUEST_ID = "x-request-id"
"""Serve's proxy gives one to a request that has none, and adds it to every HTTP response."""
CLIENT_CLOSED = 499

_MAX_TEXT_LEN = 200
_NOT_LOGGED = ("began", "timed", "on_end")
_HANDSHAKE_ANSWERS = ("websocket.accept", "websocket.http.response.start")


@dataclass
class AccessLogRecord:
    """Filled in as a request goes along."""

    request_id: str
    method: str
    path: str
    client: str | None
    key: str | None = None
    """The key's name."""
    model: str | None = None
    status: int | None = None
    error: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    began: float = field(default_factory=time.monotonic)
    timed: tuple[Timings, float] | None = None
    """The engine's timings of the prompt that ended last, and when they arrived."""
    on_end: Callable[["AccessLogRecord"], None] | None = None

    @staticmethod
    def of(scope: Scope) -> "AccessLogRecord":
        return cast(AccessLogRecord, scope["exserve.log_record"])

    def for_turn(self, model: str) -> "AccessLogRecord":
        return AccessLogRecord(
            self.request_id, "TURN", self.path, self.client, self.key, model, on_end=self.on_end
        )

    def count_tokens(self, usages: Collection[Usage]) -> None:
        self.prompt_tokens = sum(usage.prompt_tokens for usage in usages)
        self.cached_tokens = sum(usage.cached_tokens for usage in usages)
        self.output_tokens = sum(usage.completion_tokens for usage in usages)

    def note_timings(self, replies: Iterable[Chunk | Pooled]) -> None:
        if timings := [each.timings for each in replies if each.timings]:
            slowest = max(timings, key=lambda t: t.queue_s + t.prefill_s + t.generation_s)
            self.timed = slowest, time.monotonic()

    def fail(self, error_response: ErrorResponse) -> None:
        self.status, self.error = error_response.status, error_response.code

    def line(self) -> Json:
        return {
            name: value[:_MAX_TEXT_LEN] if isinstance(value, str) else value
            for name, value in vars(self).items()
            if value is not None and name not in _NOT_LOGGED
        }

    def write(self) -> None:
        if self.on_end:
            self.on_end(self)
        line = {**self.line(), "duration_s": round(time.monotonic() - self.began, 4)}
        # Serve's prefix would repeat the caller's request id, unescaped.
        logger.info("%s", to_json(line), extra={"skip_context_filter": True})
        flush_log()


def flush_log() -> None:
    """Serve's handler may hold back a thousand lines, unless one is an error."""
    for handler in logger.handlers:
        handler.flush()


class AccessLogMiddleware:
    def __init__(
        self, app: ASGIApp, trace: Callable[[Headers, AccessLogRecord], None] | None = None
    ) -> None:
        self._app = app
        self._trace = trace
        logger.addFilter(_is_not_serve_access_log)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        request_id = Headers(scope=scope).get(REQUEST_ID, "")
        client, _ = scope.get("client") or (None, None)
        record = AccessLogRecord(
            request_id, scope.get("method", "WEBSOCKET"), scope["path"], client
        )
        record.on_end = self._trace and partial(self._trace, Headers(scope=scope))
        scope["exserve.log_record"] = record

        async def watch(message: Message) -> None:
            if record.status is None:
                record.status = message.get("status", 101)
            if message["type"] in _HANDSHAKE_ANSWERS:
                header = REQUEST_ID.encode(), request_id.encode("latin-1")
                message["headers"] = [*message.get("headers", ()), header]
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except BaseException as error:
            record.status = CLIENT_CLOSED if isinstance(error, asyncio.CancelledError) else 500
            raise
        finally:
            record.write()


def _is_not_serve_access_log(record: logging.LogRecord) -> bool:
    """Drops Serve's own line: `enable_access_log` would replace the user's `logging_config`."""
    return not getattr(record, "serve_access_log", False)
