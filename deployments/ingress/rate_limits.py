"""Each key's limits: the models that it may use, its concurrent requests and its tokens a minute.

Every ingress replica counts for itself, so that none waits for another, or fails with it.
"""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from typing import cast

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from exserve.config.ingress import ANY_KEY, KeyLimits
from exserve.deployments.ingress.access_log import AccessLogRecord, flush_log
from exserve.deployments.ingress.api import refuse, speaks_anthropic
from exserve.deployments.ingress.errors import ErrorResponse, RateLimitError

HEADERS = [
    *(f"x-ratelimit-{what}-tokens" for what in ("limit", "remaining", "reset")),
    *(f"x-ratelimit-{what}-requests" for what in ("limit", "remaining")),
    *(f"anthropic-ratelimit-tokens-{what}" for what in ("limit", "remaining", "reset")),
    *(f"anthropic-ratelimit-requests-{what}" for what in ("limit", "remaining")),
]

_NO_LIMITS = KeyLimits()

logger = logging.getLogger("ray.serve")


class Quota:
    """What the keys of one name have used. Tokens fill a leaky bucket, which drains in a minute.

    A reply's length is not known beforehand, so it is admitted while there is any room, and may
    overfill the bucket.
    """

    def __init__(self, get_limits: Callable[[], KeyLimits]) -> None:
        self._get_limits = get_limits
        self._num_running = 0
        self._level = 0.0
        self._drained_at = time.monotonic()

    @staticmethod
    def of(scope: Scope) -> "Quota":
        """On a server with no keys, one with no limits."""
        return cast(Quota, scope.get("exserve.quota")) or Quota(lambda: _NO_LIMITS)

    def allows(self, model: str) -> bool:
        models = self._get_limits().models
        return models is None or model in models

    @contextmanager
    def admit(self, record: AccessLogRecord) -> Iterator[Callable[[], None]]:
        """Hold a place, and charge the record's tokens at the end, or earlier by the function."""
        self._check_room()
        num_charged = 0

        def charge() -> None:
            nonlocal num_charged
            num_tokens = (record.prompt_tokens or 0) + (record.output_tokens or 0)
            self._level = self._drain() + num_tokens - num_charged
            num_charged = num_tokens

        self._num_running += 1
        try:
            yield charge
        finally:
            self._num_running -= 1
            charge()

    def headers(self, is_anthropic: bool) -> dict[str, str]:
        limits, figures = self._get_limits(), dict[tuple[str, str], object]()
        if most := limits.max_concurrent_requests:
            figures["requests", "limit"] = most
            figures["requests", "remaining"] = max(most - self._num_running, 0)
        if most := limits.tokens_per_minute:
            empty_s = math.ceil(60 * self._drain() / most)
            empty_at = datetime.now(UTC) + timedelta(seconds=empty_s)
            figures["tokens", "limit"] = most
            figures["tokens", "remaining"] = max(math.floor(most - self._level), 0)
            figures["tokens", "reset"] = f"{empty_at:%FT%TZ}" if is_anthropic else f"{empty_s}s"
        name = "anthropic-ratelimit-{0}-{1}" if is_anthropic else "x-ratelimit-{1}-{0}"
        return {name.format(*words): str(value) for words, value in figures.items()}

    def _check_room(self) -> None:
        limits = self._get_limits()
        if (most := limits.tokens_per_minute) and self._drain() >= most:
            wait_s = math.floor(60 * (self._level - most) / most) + 1
            raise RateLimitError(
                f"this key has used its {most:,} tokens a minute; try again in {wait_s} s", wait_s
            )
        if (most := limits.max_concurrent_requests) and self._num_running >= most:
            raise RateLimitError(
                f"this key may have {most:,} requests at once; wait for one of them to end"
            )

    def _drain(self) -> float:
        now, per_minute = time.monotonic(), self._get_limits().tokens_per_minute
        drained = (now - self._drained_at) * per_minute / 60 if per_minute else self._level
        self._level, self._drained_at = max(self._level - drained, 0), now
        return self._level


class Quotas:
    def __init__(self, limits: Mapping[str, KeyLimits]) -> None:
        self.limits = limits
        """By a key's name. Replacing them keeps what each key has used."""
        self._by_name: dict[str, Quota] = {}
        self._unserved: set[tuple[str, str]] = set()
        """Each key's name and model that has had its warning."""

    def warn_of_unserved(self, served: Collection[str]) -> None:
        """Once for each name, until it has been served. It is no error, as it may be added yet."""
        unserved = {
            (name, model)
            for name, limits in self.limits.items()
            for model in limits.models or ()
            if model not in served
        }
        for name, model in sorted(unserved - self._unserved):
            logger.warning(
                "ingress.key_limits.%s.models: %r is not a served model or adapter, so it allows "
                "nothing until one has that name; the served names are %s",
                name,
                model,
                ", ".join(served),
            )
        self._unserved = unserved
        flush_log()

    def __getitem__(self, name: str) -> Quota:
        if name not in self._by_name:
            self._by_name[name] = Quota(
                lambda: self.limits.get(name) or self.limits.get(ANY_KEY, _NO_LIMITS)
            )
        return self._by_name[name]


class RateLimitMiddleware:
    """Admits each POST before its body is read. A session asks its quota at each turn."""

    def __init__(self, app: ASGIApp, quotas: Quotas) -> None:
        self._app = app
        self._quotas = quotas

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or (record := AccessLogRecord.of(scope)).key is None:
            await self._app(scope, receive, send)
            return
        quota = scope["exserve.quota"] = self._quotas[record.key]
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                if charge:
                    charge()  # A whole reply's tokens are known by now.
                MutableHeaders(scope=message).update(quota.headers(speaks_anthropic(scope)))
            elif not message.get("more_body"):
                stack.close()  # The caller may send its next request as soon as it has this.
            await send(message)

        with ExitStack() as stack:
            app, charge = self._app, None
            try:
                charge = stack.enter_context(quota.admit(record))
            except RateLimitError as error:
                app = refuse(scope, ErrorResponse.of(error))
            await app(scope, receive, send_with_headers)
