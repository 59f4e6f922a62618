"""The engine core: schedule a step, launch it, and update the sequences from its output."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from exserve.engine.lora_resizing import SlotResizing
from exserve.engine.processors import LogitsProcessor
from exserve.engine.prompt_embeds import PromptEmbedsTable
from exserve.engine.runners.base import Runner, RunnerOutput, SamplerOutput, SamplingMetadata
from exserve.engine.scheduling.mask_budget import MaskBudget
from exserve.engine.scheduling.output import SchedulerOutput
from exserve.engine.scheduling.scheduler import Scheduler
from exserve.engine.scheduling.sequence import SequenceState
from exserve.engine.speculation.speculator import Speculator
from exserve.engine.types import NO_TOWER, EngineCoreOutput, EngineCoreRequest, SchedulerStats
from exserve.engine.vision.encoder_cache import EncoderCache
from exserve.errors import DeadEndError

if TYPE_CHECKING:
    from exserve.engine.checkpoint.adapter import LoraAdapter
    from exserve.engine.checkpoint.lora_limits import LoraLimits

logger = logging.getLogger(__name__)

NUM_COMPILE_THREADS = 4
MAX_COMPILE_WAIT_S = 0.002
MAX_TOWER_WAIT_S = 0.01
"""An engine with nothing else to do still has to look out for new requests."""


class _Compiling(NamedTuple):
    """A request whose logits processors a thread is building, since a grammar compiles slowly."""

    request: EngineCoreRequest
    arrived_at: float
    processors: Future[list[LogitsProcessor]]


class _InFlightStep(NamedTuple):
    scheduled: SchedulerOutput
    samples: list[SamplingMetadata]
    wait: Callable[[], RunnerOutput]


class EngineCore:
    """Generates for many requests at once. One thread owns it.

    It makes its own runner, and with it the KV cache, so no second core can share either. The
    threads that compile grammars see only a request's settings and the vocabulary.
    """

    def __init__(
        self,
        make_runner: Callable[[], Runner],
        vocabulary: Sequence[bytes],
        speculator: Speculator | None = None,
        executor: Executor | None = None,
        adapters: Sequence["LoraAdapter"] = (),
        images: EncoderCache | None = None,
        why_no_images: str = NO_TOWER,
    ) -> None:
        """The adapters are numbered from 1."""
        self._images = images
        self.why_no_images = why_no_images if images is None else None
        self._runner = runner = make_runner()
        self.limits = runner.limits
        self.device_name, self.kernel_names = runner.device_name, runner.kernel_names
        self._vocabulary = vocabulary
        self._executor = executor or ThreadPoolExecutor(NUM_COMPILE_THREADS, "grammar")
        self._prompt_embeds = PromptEmbedsTable()
        self._speculator = speculator
        self._scheduler = Scheduler(self.limits)
        self._masks = MaskBudget(self._fail)
        self._compiling: dict[int, _Compiling] = {}
        self._sequences: dict[int, SequenceState] = {}
        self._in_flight: _InFlightStep | None = None
        self._outputs: list[EngineCoreOutput] = []
        self.send_early: Callable[[list[EngineCoreOutput]], None] | None = None
        """If set, it takes the outputs in the middle of a step, when they hold a first token."""
        self._adapters: set[int] = set()
        self._removed_adapters: set[int] = set()
        """They stay until their requests have ended."""
        self._resizing: SlotResizing | None = None
        for number, adapter in enumerate(adapters, 1):
            self.add_adapter(number, adapter).result()

    @property
    def is_idle(self) -> bool:
        if self._images and self._images.num_waiting:
            return False
        return not (self._sequences or self._in_flight or self._outputs or self._compiling)

    @property
    def stats(self) -> SchedulerStats:
        stats = self._scheduler.stats
        if self._compiling:  # They wait for no room, so they are no reason for more replicas.
            stats = replace(stats, num_running=stats.num_running + len(self._compiling))
        if self._images and self._images.num_waiting:
            stats = replace(stats, num_waiting=stats.num_waiting + self._images.num_waiting)
        if each := self._speculator:
            stats = replace(stats, num_drafted=each.num_drafted, num_accepted=each.num_accepted)
        return stats

    def add_request(self, request: EngineCoreRequest) -> None:
        """Queue a request, whose id has never been used before."""
        num_tokens = len(request.prompt_ids) + request.max_tokens
        if not request.prompt_ids or num_tokens > self.limits.context_len:
            error = "the request is empty, or exceeds the context"
            self._outputs.append(EngineCoreOutput(request.id, error=error))
        elif request.adapter and request.adapter not in self._adapters:
            self._outputs.append(EngineCoreOutput(request.id, error="there is no such adapter"))
        elif request.images:
            assert self._images, "its sender knows from `Ready` whether there is a tower"
            self._images.add(request)
        else:
            self._compile(request, time.monotonic())

    def abort_request(self, request_id: int) -> None:
        """The one release path: all requests end here, however they end. Ignores unknown ids."""
        if compiling := self._compiling.pop(request_id, None):
            compiling.processors.cancel()
        if self._images:
            self._images.remove(request_id)
        self._prompt_embeds.remove(request_id)
        if self._speculator:
            self._speculator.remove(request_id)
        if sequence := self._sequences.pop(request_id, None):
            self._scheduler.remove(sequence)
            self._masks.remove(sequence)

    def add_adapter(
        self, number: int, adapter: "LoraAdapter", slots: "LoraLimits | None" = None
    ) -> Future[Any]:
        """Under a number that is new. No request may name it until the future has succeeded.

        slots: larger ones, if it needs those. Then the future waits for calls of `step`.
        """
        self._adapters.add(number)
        reading = self._runner.add_adapter(number, adapter)
        if slots is None:
            return reading
        self._resizing = SlotResizing(self._runner, self._scheduler, slots, reading)
        return self._resizing.outcome

    def remove_adapter(self, number: int) -> None:
        self._adapters.remove(number)
        self._removed_adapters.add(number)

    def step(self) -> list[EngineCoreOutput]:
        """Launch one step, and return the output of the step before (or of this one, if serial)."""
        if self._images and self._images.num_waiting:
            self._compile_encoded(self._images)
        if self._compiling:
            self._start_compiled()
        if self._removed_adapters:
            self._drop_unused_adapters()
        if self._resizing and not self._resizing.outcome.done():
            self._resizing.take_turn(bool(self._sequences))
        self._masks.compute_deferred()
        if self._speculator and self._speculator.drafts_on_device:
            self._speculate_with_overlap(self._speculator)
        elif self._speculator:
            self._speculate(self._speculator)
        else:
            self._launch(self._schedule())
        outputs, self._outputs = self._outputs, []
        return outputs

    def _drop_unused_adapters(self) -> None:
        in_use = {each.request.adapter for each in self._sequences.values()}
        in_use |= {each.request.adapter for each in self._compiling.values()}
        if self._images:
            in_use |= {each.adapter for each in self._images.requests}
        for number in self._removed_adapters - in_use:
            self._scheduler.forget_adapter(number)
            self._runner.remove_adapter(number)
        self._removed_adapters &= in_use

    def _compile_encoded(self, images: EncoderCache) -> None:
        for each in images.take_ready(0 if self._sequences else MAX_TOWER_WAIT_S):
            if each.error:
                self._fail(each.request.id, each.error)
            else:
                self._compile(each.request, each.arrived_at)

    def _compile(self, request: EngineCoreRequest, arrived_at: float) -> None:
        if request.processors:
            processors = self._executor.submit(self._build_processors, request)
            self._compiling[request.id] = _Compiling(request, arrived_at, processors)
        else:
            self._start(request, arrived_at, list)

    def _build_processors(self, request: EngineCoreRequest) -> list[LogitsProcessor]:
        return [spec.build(self._vocabulary, request.resumed_ids) for spec in request.processors]

    def _start_compiled(self) -> None:
        waiting = list(self._compiling.values())
        if not self._sequences:
            wait([each.processors for each in waiting], MAX_COMPILE_WAIT_S, FIRST_COMPLETED)
        for request, arrived_at, processors in waiting:
            if processors.done():
                del self._compiling[request.id]
                self._start(request, arrived_at, processors.result)

    def _start(
        self,
        request: EngineCoreRequest,
        arrived_at: float,
        get_processors: Callable[[], list[LogitsProcessor]],
    ) -> None:
        try:
            processors, request = get_processors(), self._prompt_embeds.add(request)
        except Exception as error:
            self._fail(request.id, error)
            return
        sequence = self._scheduler.add(request, processors, arrived_at)
        self._sequences[request.id] = sequence
        if self._speculator:
            self._speculator.add(sequence)

    def _schedule(self) -> SchedulerOutput:
        return self._prompt_embeds.attach(self._scheduler.schedule())

    def _speculate(self, speculator: Speculator) -> None:
        """With drafts from the host, a step overlaps neither the one before nor the one after."""

        def draft_and_verify() -> SchedulerOutput:
            drafted = speculator.add_drafts(self._scheduler.schedule(), self.limits.max_batch_size)
            scheduled = self._launch(self._prompt_embeds.attach(drafted))
            self._update_from_output()
            return scheduled

        batch_size = len(self._sequences)
        should_draft = speculator.should_draft(batch_size)
        if should_draft and self._in_flight:
            self._update_from_output()
        elif should_draft:
            speculator.time(draft_and_verify, batch_size, has_drafts=True)
        elif self._in_flight or not self.limits.overlaps:
            speculator.time(lambda: self._launch(self._schedule()), batch_size, has_drafts=False)
        else:
            self._launch(self._schedule())  # It waits for nothing, so its time says nothing.

    def _speculate_with_overlap(self, speculator: Speculator) -> None:
        """A draft head runs right after a step's sampling, and leaves its drafts on the device.

        The next step is launched without a wait if the device can place its rows. Otherwise the
        host first reads the last step, while the head drafts.
        """
        earlier = self._in_flight.scheduled if self._in_flight else None

        def launch() -> SchedulerOutput:
            has_drafts = speculator.has_launched or (earlier and earlier.has_drafts)
            if has_drafts and not (earlier and speculator.run_ahead()):
                self._update_from_output()
            drafted = speculator.add_drafts(self._scheduler.schedule(), self.limits.max_batch_size)
            return self._launch(self._prompt_embeds.attach(drafted))

        if earlier or not self.limits.overlaps:
            speculator.time_with_overlap(launch, len(self._sequences), earlier)
        else:
            launch()

    def _launch(self, scheduled: SchedulerOutput) -> SchedulerOutput:
        """Overlap scheduling: the last step is read between this one's forward pass and sampling.

        So the device has work while the host waits, and yet penalties and grammar masks are built
        from all earlier tokens.
        """
        scheduled = self._scheduler.add_transfers(scheduled)
        failure = self._forward(scheduled) if scheduled.rows else None
        self._update_from_output()
        if self.send_early and scheduled.rows and any(each.start for each in self._outputs):
            self.send_early(self._outputs)
            self._outputs = []
        if scheduled.rows and (failure := failure or self._sample(scheduled)):
            self._recover(scheduled, failure)
        if not self.limits.overlaps:
            self._update_from_output()
        return scheduled

    def _forward(self, scheduled: SchedulerOutput) -> Exception | None:
        try:
            self._runner.forward(scheduled)
        except Exception as error:
            return error
        return None

    def _sample(self, scheduled: SchedulerOutput) -> Exception | None:
        if speculator := self._speculator:
            scheduled = speculator.read_drafts(scheduled)
        sequences = [self._sequences.get(r.request_id) for r in scheduled.rows if not r.draft_ids]
        due = [each for each in sequences if each and each.processors and not each.num_uncomputed]
        self._masks.compute_due(due)
        for each in due:
            if each.needs_recompute:
                self._scheduler.requeue(each)
        samples: list[SamplingMetadata] = []
        for index, row in enumerate(scheduled.rows):
            sequence = self._sequences.get(row.request_id)
            # Not for one that has ended or been rewound since, or that is still prefilling.
            if sequence is None or (sequence.num_uncomputed and not row.draft_ids):
                continue
            if row.draft_ids and row.draft_ids[-1] < 0:  # Its logits processors rule it out.
                continue
            samples.append(sequence.begin_sample(len(samples), index, row.draft_ids))
        try:
            wait_for_output = self._runner.sample(samples)
            if speculator:
                rows = (scheduled.rows[each.row] for each in samples)
                speculator.launch_drafts(rows, len(self._sequences), self.limits.max_batch_size)
        except Exception as error:
            return error
        self._in_flight = _InFlightStep(scheduled, samples, wait_for_output)
        return None

    def _update_from_output(self) -> None:
        if self._in_flight is None:
            return
        (scheduled, samples, wait_for_output), self._in_flight = self._in_flight, None
        output, rows = wait_for_output(), scheduled.rows
        self._scheduler.update_swaps(output.swapping_pages)
        for index, logprobs in output.prompt_logprobs.items():
            if sequence := self._sequences.get(rows[index].request_id):
                sequence.add_prompt_logprobs(rows[index].start, logprobs)
        for index, hidden_state in output.hidden_states.items():
            if sequence := self._sequences.get(rows[index].request_id):
                sequence.add_hidden_state(hidden_state)

        pairs = zip([rows[sample.row] for sample in samples], output.sampled, strict=True)
        results: Iterable[tuple[int, SamplerOutput | None, int]]
        if self._speculator and scheduled.has_drafts:
            results = self._speculator.verify(pairs)
        else:
            results = [(row.request_id, sampled, 0) for row, sampled in pairs]
        for request_id, sampled, num_accepted in results:
            if sequence := self._sequences.get(request_id):
                self._update(sequence, sampled, num_accepted)

    def _update(
        self, sequence: SequenceState, sampled: SamplerOutput | None, num_accepted: int
    ) -> None:
        try:
            output = sequence.update(sampled, num_accepted)
        except Exception as error:
            self._fail(sequence.request.id, error)
            return
        if output:
            self._outputs.append(output)
        if output and output.finish_reason:
            self.abort_request(output.request_id)
        elif sequence.needs_recompute:
            self._scheduler.requeue(sequence)

    def _recover(self, scheduled: SchedulerOutput, failure: Exception) -> None:
        """Retry a failed step's requests one by one. The one that fails alone is to blame."""
        self._runner.check_device()
        logger.warning("A step of %d rows failed: %r", len(scheduled.rows), failure)
        self._scheduler.reset_cache()
        for row in scheduled.rows:
            if not row.draft_ids and (sequence := self._sequences.get(row.request_id)):
                if sequence.runs_alone:
                    self._fail(row.request_id, failure)
                sequence.retry_alone()

    def _fail(self, request_id: int, error: BaseException) -> None:
        self.abort_request(request_id)
        if isinstance(error, DeadEndError):
            self._outputs.append(EngineCoreOutput(request_id, error=str(error), is_dead_end=True))
            return
        logger.error("Request %d failed", request_id, exc_info=error)
        self._outputs.append(EngineCoreOutput(request_id, error=f"{type(error).__name__}: {error}"))
