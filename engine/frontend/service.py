"""All that a replica does, without Ray."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

from exserve.config import ModelConfig
from exserve.engine.checkpoint.adapter import LoraAdapter
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.frontend.adapters import AdapterRegistry
from exserve.engine.frontend.defaults import Defaults
from exserve.engine.frontend.engine_client import EngineCoreClient
from exserve.engine.frontend.images import ImageChecker, open_images, refuse_images
from exserve.engine.frontend.inputs import InputProcessor, ProcessedRequest, is_light
from exserve.engine.frontend.model_files import read_files
from exserve.engine.frontend.outputs import OutputCollector, RequestStats, StreamInterval
from exserve.engine.frontend.pooler import Pooler, queue_places, wrong_task
from exserve.engine.frontend.pooling_inputs import PoolingInputs
from exserve.engine.frontend.queues import QueueLimit, ThreadLanes
from exserve.engine.frontend.reply_limits import Delivery, check_num_choices
from exserve.engine.protocol import AbortRequests, AddRequests, EngineCoreOutputs, Ready
from exserve.engine.stopwatch import startup
from exserve.engine.text.tokenizer import ModelTokenizer
from exserve.engine.types import NO_TOWER, EngineCoreOutput, EngineCoreRequest, SchedulerStats
from exserve.engine.vision.base import NoVisionError
from exserve.errors import (
    DeadEndError,
    DeadlineError,
    ExserveError,
    GenerationError,
    InvalidRequestError,
    UnavailableError,
)
from exserve.outputs import Chunk, Completion, Pooled
from exserve.request import Prompt, Request
from exserve.request.constraints import ConstraintFields
from exserve.request.pooling import EmbedRequest, PoolingRequest, RerankRequest
from exserve.status import ReplicaStatus, TenantUsage, Totals
from exserve.validation import Schema

logger = logging.getLogger(__name__)

Fields = Mapping[str, Any]

_T = TypeVar("_T")
_P = TypeVar("_P", bound=Prompt)
_GRAMMAR_FIELDS = ("tools", *ConstraintFields.model_fields)


class _InFlight(NamedTuple):
    sequence: EngineCoreRequest
    collector: OutputCollector
    stats: RequestStats


class ModelService:
    """Belongs to one event loop, and never blocks it."""

    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        tokenizer: ModelTokenizer,
        engine: EngineCoreClient,
        ready: Ready,
        adapters: Sequence[LoraAdapter] = (),
        adapter_sources: Mapping[str, str] | None = None,
        images: ImageChecker | None = None,
    ) -> None:
        self._images = None if ready.why_no_images else images
        self._config = config
        self._tokenizer = tokenizer
        self._engine = engine
        self._ready = ready
        sources = adapter_sources or config.adapters
        self.adapters = AdapterRegistry(config, checkpoint, engine, adapters, sources)
        self._inputs = InputProcessor(
            tokenizer, checkpoint, config, ready.context_len, self.adapters.by_name
        )
        self._defaults = Defaults(config, checkpoint.folder)
        self._defaults.check(self._inputs.process)
        self._threads = ThreadLanes()
        self._tokenize_limit = QueueLimit(config.limits.max_waiting_requests)
        self._interval = StreamInterval(config.max_chunks_per_s)
        self._scheduler_stats = SchedulerStats(
            num_waiting=0, num_running=0, num_used_pages=0, num_preemptions=0
        )
        self._failure: str | None = None

        self._totals = Totals()
        self._tenants: dict[str, TenantUsage] = {}
        self._queue_limit = QueueLimit(config.limits.max_waiting_requests)
        self._in_flight: dict[int, _InFlight] = {}
        """By id, the sequences that the engine holds."""
        pooling = checkpoint.pooling_under(config)
        self._task = pooling.task if pooling else "generate"
        self._pooler = None
        if pooling:
            inputs = PoolingInputs(checkpoint, pooling, config, ready.context_len)
            self._pooler = Pooler(pooling, inputs, engine, self._threads)
        self._supervisor = asyncio.create_task(self._supervise())

    @classmethod
    async def start(
        cls,
        config: ModelConfig,
        on_warm_up: Callable[[], object] = lambda: None,
        adapter_sources: Mapping[str, str] | None = None,
        on_spawn: Callable[[], object] = lambda: None,
    ) -> Self:
        """Start an engine and load the model, or raise `ModelLoadError`.

        adapter_sources: `config.adapters` as it was written, if those have been downloaded since.
        on_spawn: slow work of the caller's, which then runs while the engine starts.
        """
        # First, so that it imports torch while this process reads the tokenizer.
        engine = await EngineCoreClient.claim_or_spawn(config)
        try:
            on_spawn()
            checkpoint, tokenizer, message = await asyncio.to_thread(read_files, config)
            images = why_no_images = None
            try:
                images = await asyncio.to_thread(open_images, checkpoint, tokenizer, config)
            except NoVisionError as error:
                why_no_images = str(error)
            startup.lap("tokenizer")
            ready, adapters = await engine.open(message, on_warm_up), message.adapters
            startup.lap("engine")
            ready = replace(ready, why_no_images=why_no_images or ready.why_no_images)
            return cls(
                config, checkpoint, tokenizer, engine, ready, adapters, adapter_sources, images
            )
        except BaseException:
            await engine.close()
            raise

    def stream(
        self, request: Request | Fields, *, whole: bool = False, is_failover: bool = False
    ) -> AsyncGenerator[Chunk, None]:
        """An empty chunk once the request is accepted, then its output, merged if `whole`."""
        return self._stream(request, Delivery.WHOLE if whole else Delivery.STREAMED, is_failover)

    async def _stream(
        self, request: Request | Fields, delivery: Delivery, is_failover: bool = False
    ) -> AsyncGenerator[Chunk, None]:
        stats = RequestStats(self._totals, self._tenants)
        with stats.counting(), ExitStack() as stack:
            if self._pooler:
                raise wrong_task(self._task)
            collector = await self._submit(request, stats, delivery, stack)
            self._totals.num_failovers += is_failover
            yield Chunk()
            while not stats.is_complete:
                chunk = await collector.read()
                stats.is_complete = chunk.usage is not None
                yield chunk

    async def generate(self, request: Request | Fields) -> Completion:
        return Completion.merge(
            [chunk async for chunk in self._stream(request, Delivery.ONE_MESSAGE)]
        )

    async def embed(self, request: EmbedRequest | Fields) -> Pooled:
        return await self._pool("embed", request, _peek(request, "input"))

    async def rerank(self, request: RerankRequest | Fields) -> Pooled:
        return await self._pool("rerank", request, _peek(request, "documents"))

    async def _pool(self, task: str, request: PoolingRequest | Fields, inputs: object) -> Pooled:
        stats, tenant = RequestStats(self._totals, self._tenants), _tenant_of(request)
        with stats.counting(), ExitStack() as stack:
            if self._pooler is None or task != self._task:
                raise wrong_task(self._task)
            self.check_health()
            self._queue_limit.enter(stats, tenant, queue_places(inputs))
            stack.callback(self._queue_limit.leave, stats)
            pooled = await self._pooler.run(request, tenant, self.check_health, stats)
            stats.is_complete = True
            return pooled

    async def tokenize(self, prompt: Prompt | Fields) -> list[int]:
        prompts, defaults = self._inputs.prompts, self._defaults
        if self._images:
            parsed = await self._convert(partial(Prompt.parse, prompt))
            with self._tokenizing():
                prompt = await self._images.check(parsed)

        def work() -> list[int]:
            parsed = defaults.apply(self._refusing_images(Prompt.parse(prompt)))
            if self._pooler and isinstance(parsed.prompt, str) and parsed.add_bos_token:
                ids = prompts.tokenize(parsed.model_copy(update={"add_bos_token": False}))
                return self._pooler.inputs.with_special_tokens(ids)
            return prompts.tokenize(parsed)

        return await self._convert(work)

    async def detokenize(self, ids: Sequence[int]) -> str:
        if not isinstance(ids, Sequence):
            raise InvalidRequestError.of("tokens", "should be a list of token ids")
        return await self._convert(lambda: self._inputs.prompts.detokenize(ids))

    def status(self) -> ReplicaStatus:
        self.check_health()
        ready, load = self._ready, self._scheduler_stats
        return ReplicaStatus(
            device=ready.device,
            kernels=ready.kernels,
            context_len=ready.context_len,
            cache_tokens=ready.num_pages * ready.page_size,
            max_batch_size=ready.max_batch_size,
            num_pages=ready.num_pages,
            num_waiting=load.num_waiting,
            num_running=load.num_running,
            num_used_pages=load.num_used_pages,
            num_preemptions=load.num_preemptions,
            num_drafted_tokens=load.num_drafted,
            num_accepted_tokens=load.num_accepted,
            engine_pid=self._engine.pid,
            totals=self._totals.copy(),
            tenants=tuple(self._tenants.values()),
            has_chat_template=self._tokenizer.template.exists,
            defaults=self._defaults.description,
            adapters=tuple(self.adapters.by_name),
            adapters_version=self.adapters.version,
            adapter_errors=tuple(self.adapters.errors.values()),
            task=self._task,
            host_cache_tokens=ready.num_host_pages * ready.page_size,
            num_host_pages=ready.num_host_pages,
            num_used_host_pages=load.num_used_host_pages,
            num_swapped_in_pages=load.num_swapped_in,
            num_swapped_out_pages=load.num_swapped_out,
            takes_images=self._images is not None,
        )

    def check_health(self) -> None:
        if self._failure:
            raise UnavailableError(self._failure)

    async def close(self, reason: str = "the replica is shutting down") -> None:
        """End every request, and wait until the engine is gone."""
        self._supervisor.cancel()
        await self._shut_down(reason)

    async def _submit(
        self, fields: Request | Fields, stats: RequestStats, delivery: Delivery, stack: ExitStack
    ) -> OutputCollector:
        """Whatever the request holds is released when `stack` closes."""
        self.check_health()
        loop = asyncio.get_running_loop()
        began = loop.time()
        tenant = _tenant_of(fields)
        num_choices = self._num_choices(fields)
        if isinstance(num_prompts := _peek(fields, "num_prompts"), int) and num_prompts > 1:
            check_num_choices(num_prompts * num_choices, self._config.limits)
        self._queue_limit.enter(stats, tenant, num_choices)
        stack.callback(self._queue_limit.leave, stats)
        # Compiling can take seconds, which requests without a grammar should not queue behind.
        lane = tenant, any(_peek(fields, name) is not None for name in _GRAMMAR_FIELDS)
        if self._images or self.adapters.is_missing(_peek(fields, "adapter")):
            fields, seconds = await self._threads.run(lane, partial(self._with_deadline, fields))
            try:
                async with asyncio.timeout_at(seconds and began + seconds):
                    if self._images:
                        fields = await self._images.check(fields, tenant, fields.cache_salt)
                    await self.adapters.wait_for(fields.adapter)
            except TimeoutError:
                raise DeadlineError from None
        process = partial(self._process, fields, delivery)
        is_inline = is_light(fields) and not self._config.defaults
        while True:  # Again, if its adapter was replaced or removed meanwhile.
            processed, collector = (
                process() if is_inline else await self._threads.run(lane, process)
            )
            if self.adapters.is_in_force(processed.sequences[0].adapter):
                break
        if processed.prompt.images:
            self.adapters.check_takes_images(processed.sequences[0].adapter)
        self.check_health()
        stats.tenant = processed.request.tenant
        stack.callback(self._release, collector)
        if seconds := processed.request.deadline_s:
            error = DeadlineError()
            stack.callback(loop.call_at(began + seconds, self._fail, collector, error).cancel)
        if processed.ended:
            self._queue_limit.leave(stats, len(processed.ended))
        if sequences := tuple(s for s in processed.sequences if s.id in collector.open_ids):
            self._in_flight.update((s.id, _InFlight(s, collector, stats)) for s in sequences)
            self._engine.send(AddRequests(sequences))
        return collector

    async def _convert(self, work: Callable[[], _T]) -> _T:
        """Tokenizing alone has a queue and a lane of its own, so it holds up no generation."""
        with self._tokenizing():
            return await self._threads.run(None, work)

    @contextmanager
    def _tokenizing(self) -> Iterator[None]:
        self.check_health()
        self._tokenize_limit.enter(place := object(), "")
        try:
            yield
        finally:
            self._tokenize_limit.leave(place)

    def _with_deadline(self, fields: Request | Fields) -> tuple[Request, float | None]:
        request = Request.parse(fields)
        return request, self._defaults.apply(request).deadline_s

    def _refusing_images(self, prompt: _P) -> _P:
        if self._images is None:
            refuse_images(prompt, self._ready.why_no_images or NO_TOWER)
        return prompt

    def _num_choices(self, fields: Request | Fields) -> int:
        n = _peek(fields, "n")
        return n if isinstance(n, int) and 0 < n <= self._config.limits.max_n else 1

    def _process(
        self, fields: Request | Fields, delivery: Delivery
    ) -> tuple[ProcessedRequest, OutputCollector]:
        request = self._refusing_images(Request.parse(fields))
        processed = self._inputs.process(self._defaults.apply(request), delivery)
        interval = self._interval if delivery is Delivery.STREAMED else None
        return processed, OutputCollector(processed, self._tokenizer, interval)

    def _fail(self, collector: OutputCollector, error: ExserveError) -> None:
        if collector.open_ids:
            collector.fail(error)
            self._release(collector)

    def _release(self, collector: OutputCollector) -> None:
        """Every request ends here. A second call finds nothing left to do."""
        if left := [each for i in collector.open_ids if (each := self._in_flight.pop(i, None))]:
            self._queue_limit.leave(left[0].stats)
            self._engine.send(AbortRequests(tuple(each.sequence.id for each in left)))

    def _on_outputs(self, outputs: EngineCoreOutputs) -> None:
        self._scheduler_stats, now = outputs.stats, time.monotonic()
        if outputs.adapter_error is not None:
            self.adapters.on_read(outputs.adapter_error)
        if self._pooler:
            self._pooler.on_outputs(outputs.outputs)
        for output in outputs.outputs:
            # An aborted sequence's outputs may already have been on their way.
            if in_flight := self._in_flight.get(output.request_id):
                self._deliver(output, in_flight, now)
        self._interval.flush()

    def _deliver(self, output: EngineCoreOutput, in_flight: _InFlight, now: float) -> None:
        if output.error is not None:
            kind = DeadEndError if output.is_dead_end else GenerationError
            self._fail(in_flight.collector, kind(output.error))
            return
        if output.start:
            self._queue_limit.leave(in_flight.stats, 1)
        in_flight.stats.add(output, in_flight.sequence, now)
        if in_flight.collector.add(output):
            del self._in_flight[output.request_id]
            if not output.finish_reason:
                # A stop string ended it, and the engine knows nothing of those.
                self._engine.send(AbortRequests((output.request_id,)))

    async def _supervise(self) -> None:
        try:
            failure = await self._engine.watch(self._on_outputs, self._config.stall_timeout_s)
        except Exception:
            logger.exception("Could not handle the engine's report.")
            failure = "the replica could not handle its engine's report"
        await self._shut_down(failure)

    async def _shut_down(self, reason: str) -> None:
        self._failure = self._failure or reason
        for collector in {in_flight.collector for in_flight in self._in_flight.values()}:
            self._fail(collector, UnavailableError(self._failure))
        if self._pooler:
            self._pooler.fail_all(UnavailableError(self._failure))
        self.adapters.close(self._failure)
        self._threads.close(self._failure)
        if self._images:
            self._images.close(self._failure)
        await self._engine.close()


def _tenant_of(fields: Schema | Fields) -> str:
    return tenant if isinstance(tenant := _peek(fields, "tenant"), str) else ""


def _peek(fields: Schema | Fields, name: str) -> object:
    """A field before the request is validated, which may be slow."""
    return fields.get(name) if isinstance(fields, Mapping) else getattr(fields, name, None)
