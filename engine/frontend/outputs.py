"""A request's output on its way from the engine to its caller: collected, paced and counted."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from exserve.engine.frontend.inputs import (
    ProcessedRequest,
    read_finish_reason,
    record_finish_reason,
    wants_echo,
)
from exserve.engine.text.detokenizer import IncrementalDetokenizer, ParsingDetokenizer
from exserve.engine.text.tokenizer import ModelTokenizer
from exserve.engine.types import EngineCoreOutput, EngineCoreRequest, PrefillStats, TokenLogprobs
from exserve.errors import DeadlineError, ExserveError, InvalidRequestError, OverloadedError
from exserve.outputs import Choice, Chunk, Echo, Timings, Usage
from exserve.status import TenantUsage, Totals

MAX_TENANTS = 1024
"""Callers in Python name their own, so any more are counted together as "*"."""
PROGRESS_S = 5.0
MAX_UNSENT_LOGPROBS = 2**12
"""Even a whole reply leaves in pieces of this size: building and pickling more stalls others."""

_NO_PREFILL = PrefillStats(num_cached_tokens=0, queue_s=0.0, prefill_s=0.0, prompt_logprobs=())
_OUTCOMES = {
    InvalidRequestError: "invalid",
    OverloadedError: "overloaded",
    DeadlineError: "expired",
    asyncio.CancelledError: "cancelled",
    GeneratorExit: "cancelled",
}


class StreamInterval:
    """An adaptive stream interval: it wakes all streams with output, then pauses in proportion.

    A message costs the same whatever it holds, and less when many go at once. So a few streams
    are woken at every step, and many streams get larger chunks.
    """

    def __init__(self, max_wakes_per_s: float) -> None:
        self._max_wakes_per_s = max_wakes_per_s
        self._pending: set[asyncio.Event] = set()
        self._pause: asyncio.TimerHandle | None = None

    def add(self, wakeup: asyncio.Event) -> None:
        self._pending.add(wakeup)

    def flush(self) -> None:
        """Wake the streams that were added: now, or as soon as the pause is over."""
        if self._pause or not self._pending:
            return
        pause_s = len(self._pending) / self._max_wakes_per_s
        self._pause = asyncio.get_running_loop().call_later(pause_s, self._end_pause)
        for wakeup in self._pending:
            wakeup.set()
        self._pending.clear()

    def _end_pause(self) -> None:
        self._pause = None
        self.flush()


class OutputCollector:
    """Unread tokens stay in the detokenizers, so however many there are, they make one chunk.

    Without an `interval`, the reader is woken at the end and every few seconds, so that a failover
    need not start again. Making one reads every resumed id, so do that in a thread; from then on it
    belongs to the event loop.
    """

    def __init__(
        self,
        processed: ProcessedRequest,
        tokenizer: ModelTokenizer,
        interval: StreamInterval | None,
    ) -> None:
        self.open_ids = {sequence.id for sequence in processed.sequences}
        self._tokenizer = tokenizer
        self._interval = interval
        self._first = processed.sequences[0]
        self._detokenizers = {
            sequence.id: _make_detokenizer(processed, tokenizer, index)
            for index, sequence in enumerate(processed.sequences)
        }
        self._wakeup = asyncio.Event()
        self._error: ExserveError | None = None
        self._owes_echo = wants_echo(processed.request)
        self._dropped_messages = processed.prompt.dropped_messages
        self._request = processed.request
        self._num_unsent_logprobs = 0
        self._has_sent_output = False
        self._prompt_logprobs = (
            None if self._first.wants_prompt_logprobs else _NO_PREFILL.prompt_logprobs
        )
        self._start = _NO_PREFILL
        self._started_at = self._ended_at = 0.0
        self._next_progress_at = time.monotonic() + PROGRESS_S
        for request_id, reason in processed.ended.items():
            self.add(EngineCoreOutput(request_id, finish_reason=reason))

    def add(self, output: EngineCoreOutput) -> bool:
        """Note a sequence's progress, and return whether that ended its choice."""
        if output.start:
            self._note_start(output.request_id, output.start)
        if output.logprobs:
            output = output._replace(logprobs=_keep_top(output.logprobs, self._request.logprobs))
            self._num_unsent_logprobs += sum(1 + len(each.top) for each in output.logprobs)
        detokenizer = self._detokenizers[output.request_id]
        detokenizer.add(output)
        has_ended = detokenizer.finish_reason is not None
        if has_ended:
            self.open_ids.remove(output.request_id)
            self._ended_at = time.monotonic()

        is_full = self._num_unsent_logprobs >= MAX_UNSENT_LOGPROBS
        if is_full or not self.open_ids or (self._interval and not self._has_sent_output):
            self._wakeup.set()
        elif self._interval:
            self._interval.add(self._wakeup)
        elif (now := time.monotonic()) >= self._next_progress_at:
            self._next_progress_at = now + PROGRESS_S
            self._wakeup.set()
        return has_ended

    def fail(self, error: ExserveError) -> None:
        self._error = error
        self._wakeup.set()

    async def read(self) -> Chunk:
        """Wait for the next chunk. The last has `usage`; an error follows the output before it."""
        while True:
            if not self._error:
                await self._wakeup.wait()
                self._wakeup.clear()
            if chunk := await self._take():
                return chunk
            if self._error:
                raise self._error

    def _note_start(self, request_id: int, start: PrefillStats) -> None:
        if self._start is _NO_PREFILL:
            self._start, self._started_at = start, time.monotonic()
        if request_id == self._first.id:
            self._prompt_logprobs = start.prompt_logprobs

    async def _take(self) -> Chunk | None:
        echo = None
        if self._owes_echo:
            if self._prompt_logprobs is None:
                return None
            self._owes_echo = False
            echo = await asyncio.to_thread(self._make_echo)

        chunk, self._num_unsent_logprobs = Chunk(self._take_choices(), echo), 0
        if not self._has_sent_output:
            self._has_sent_output = bool(chunk.choices)
            so_far = self._usage()
            of_prompt = Usage(so_far.prompt_tokens, 0, so_far.cached_tokens)
            chunk = replace(chunk, dropped_messages=self._dropped_messages, prompt_usage=of_prompt)
        if not (self.open_ids or self._error):
            return replace(chunk, usage=self._usage(), timings=self._timings())
        return chunk if chunk.choices or echo else None

    def _take_choices(self) -> tuple[Choice, ...]:
        pieces = (detokenizer.take() for detokenizer in self._detokenizers.values())
        return tuple(record_finish_reason(piece) for piece in pieces if piece)

    def _make_echo(self) -> Echo:
        num_top = self._request.num_top_prompt_logprobs
        logprobs = None if num_top is None else _keep_top(self._prompt_logprobs or (), num_top)
        return self._tokenizer.echo(self._first.prompt_ids, logprobs)

    def _usage(self) -> Usage:
        num_prompt_tokens = len(self._first.prompt_ids)
        num_generated = sum(detokenizer.num_tokens for detokenizer in self._detokenizers.values())
        # The engine may find resumed output in its cache too.
        num_cached = min(self._start.num_cached_tokens, num_prompt_tokens)
        num_reasoning = sum(each.num_reasoning_tokens for each in self._detokenizers.values())
        return Usage(num_prompt_tokens, num_generated, num_cached, num_reasoning)

    def _timings(self) -> Timings:
        generation_s = 0.0 if self._start is _NO_PREFILL else self._ended_at - self._started_at
        return Timings(self._start.queue_s, self._start.prefill_s, generation_s)


def _keep_top(entries: Sequence[TokenLogprobs], num_top: int | None) -> tuple[TokenLogprobs, ...]:
    """The engine gives prompt and output alike the larger of the two numbers that were asked."""
    if num_top is None:
        return ()
    return tuple(TokenLogprobs(each.logprob, each.top[:num_top]) for each in entries)


def _make_detokenizer(
    processed: ProcessedRequest, tokenizer: ModelTokenizer, index: int
) -> IncrementalDetokenizer:
    request, sequence, reply_format = (
        processed.request,
        processed.sequences[index],
        processed.reply_format,
    )
    settings: dict[str, Any] = {
        "stop_ids": sequence.stop_ids,
        "has_prefix_space": processed.prompt.reply_has_prefix_space,
        "record": processed.record,
        "resumed_ids": sequence.resumed_ids,
        "healed": processed.healed,
    }
    if reply_format is None:
        return IncrementalDetokenizer(tokenizer, request, index, **settings)
    was_closed = any(
        point.index == index and read_finish_reason(point.record, processed.record)
        for point in request.resume
    )
    seed = sequence.sampling.seed
    return ParsingDetokenizer(
        tokenizer,
        request,
        index,
        reply_format=reply_format,
        seed=seed,
        was_closed=was_closed,
        **settings,
    )


class RequestStats:
    """One request's part in the totals. Times are as the replica sees them."""

    def __init__(self, totals: Totals, tenants: dict[str, TenantUsage]) -> None:
        self.is_complete = False
        self.tenant = ""
        """Set once the request is known to be valid."""
        self._tenants = tenants
        self._num_prompt_tokens = self._num_cached_tokens = self._num_output_tokens = 0
        self._totals = totals
        self._arrived_at = time.monotonic()
        self._latest: dict[int, float] = {}

    def add(self, output: EngineCoreOutput, sequence: EngineCoreRequest, now: float) -> None:
        totals, count = self._totals, len(output.token_ids)
        totals.num_output_tokens += count
        self._num_output_tokens += count
        if (start := output.start) and not self._latest:
            self.add_prompt(len(sequence.prompt_ids), start.num_cached_tokens, start.queue_s, now)
        elif count and not start:
            totals.time_between_tokens.add((now - self._latest[sequence.id]) / count, count)
        self._latest[sequence.id] = now

    def add_prompt(self, num_tokens: int, num_cached: int, queue_s: float, now: float) -> None:
        totals = self._totals
        num_cached = min(num_cached, num_tokens)  # The rest is resumed output.
        totals.num_prompt_tokens += num_tokens
        totals.num_cached_tokens += num_cached
        totals.queue_time.add(queue_s)
        totals.first_token_time.add(now - self._arrived_at)
        self._num_prompt_tokens, self._num_cached_tokens = num_tokens, num_cached

    @contextmanager
    def counting(self) -> Iterator[None]:
        outcome = "failed"
        try:
            yield
        except BaseException as error:
            outcome = _OUTCOMES.get(type(error), outcome)
            raise
        finally:
            self._totals.requests["completed" if self.is_complete else outcome] += 1
            if self.tenant:
                self._count_for_tenant()

    def _count_for_tenant(self) -> None:
        has_room = self.tenant in self._tenants or len(self._tenants) < MAX_TENANTS
        name = self.tenant if has_room else "*"
        before = self._tenants.get(name) or TenantUsage(name)
        self._tenants[name] = TenantUsage(
            name,
            before.num_requests + 1,
            before.num_prompt_tokens + self._num_prompt_tokens,
            before.num_cached_tokens + self._num_cached_tokens,
            before.num_output_tokens + self._num_output_tokens,
        )
