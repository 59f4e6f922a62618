"""Clients that each send their next request as soon as their last one is answered."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp

from exserve.cli.bench.figures import Level, Sample
from exserve.cli.bench.prompts import draw_prompt
from exserve.cli.bench.timing import time_reply
from exserve.cli.endpoint import Endpoint, ServerError

_USAGE = {"stream_options": {"include_usage": True}}


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    max_tokens: int
    is_chat: bool
    timeout_s: float


class Load:
    def __init__(self, endpoint: Endpoint, model: str, workload: Workload) -> None:
        self._endpoint = endpoint
        self._workload = workload
        self._rng = random.Random()  # Unseeded: a second run must not find the first one's cache.
        self._model = model
        self.url = f"{endpoint.url}/{'chat/' if workload.is_chat else ''}completions"
        self.fields: dict[str, object] = {}

    async def warm_up(self) -> None:
        """Wake the model, and settle `fields`: some servers refuse those that they do not know."""
        limit = self._workload.max_tokens
        dialects: list[dict[str, object]] = [
            {"max_tokens": limit, **_USAGE, "ignore_eos": True},
            {"max_tokens": limit, **_USAGE},
            {"max_tokens": limit},
            {"max_completion_tokens": limit, **_USAGE},
        ]
        refusals = []
        async with self._endpoint.session(self._workload.timeout_s) as session:
            for dialect in dialects:
                self.fields = {"model": self._model, "stream": True, **dialect}
                try:
                    await self._send(session)
                except ServerError as error:
                    if error.status not in (400, 422):
                        raise
                    refusals.append(error)
                else:
                    return
        raise refusals[2]  # That of the plainest request, so it is not about a dialect.

    async def run(
        self, concurrency: int, num_requests: int, on_end: Callable[[int], None]
    ) -> Level:
        """`on_end` is told how many requests have ended."""
        samples: list[Sample] = []
        failures: list[str] = []
        turns = iter(range(num_requests))

        async def client() -> None:
            for _ in turns:
                try:
                    samples.append(await self._send(session))
                except ServerError as error:
                    failures.append(str(error))
                on_end(len(samples) + len(failures))

        async with self._endpoint.session(self._workload.timeout_s) as session:
            began = time.monotonic()
            await asyncio.gather(*(client() for _ in range(concurrency)))
            return Level.of(concurrency, samples, failures, time.monotonic() - began)

    async def _send(self, session: aiohttp.ClientSession) -> Sample:
        prompt = draw_prompt(self._rng, self._workload.prompt_tokens)
        messages = [{"role": "user", "content": prompt}]
        body = self.fields | (
            {"messages": messages} if self._workload.is_chat else {"prompt": prompt}
        )
        sent_at = time.monotonic()
        async with self._endpoint.call(session, self.url, body) as response:
            times, usage = await time_reply(response.content)
        if not times:
            raise ServerError("the reply was empty; see the server's log")
        if usage is None:
            raise ServerError("the stream has no usage to count tokens by; have the server send it")
        return Sample(
            first_chunk_s=times[0] - sent_at,
            last_chunk_s=times[-1] - sent_at,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            output_tokens=usage.completion_tokens,
        )
