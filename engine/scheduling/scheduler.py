"""Continuous batching with chunked prefill: which sequences take part in the next step."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from exserve.engine.kv_cache.manager import KVCacheManager
from exserve.engine.processors import LogitsProcessor
from exserve.engine.runners.base import EngineLimits
from exserve.engine.scheduling.lora_slots import LoraSlots
from exserve.engine.scheduling.output import ScheduledRequest, SchedulerOutput
from exserve.engine.scheduling.prefill_budget import PrefillBudget
from exserve.engine.scheduling.queue import RequestQueue
from exserve.engine.scheduling.sequence import Arrival, SequenceState
from exserve.engine.types import EngineCoreRequest, SchedulerStats

NUM_BACKFILL_TENANTS = 8
"""How many tenants are tried for a place in one step."""
PUBLISH_INTERVAL = 16
"""In tokens: how often a decode's pages are offered to the prefix cache."""


class Scheduler:
    """Admits sequences in the queue's order, and preempts by recomputation when pages run out.

    Every running sequence that lacks one token gets it in every step, unless it waits for a slow
    mask. Prefills share a token budget of at most `chunk_size`.
    """

    def __init__(self, limits: EngineLimits) -> None:
        self._limits = limits
        self._cache = KVCacheManager(
            limits.cache_groups, limits.num_pages, limits.chunk_size, limits.num_host_pages
        )
        self._queue = RequestQueue()
        self._lora_slots = LoraSlots(limits.max_loras, limits.max_batch_size)
        self._running = self._queue.running
        self._arrivals = itertools.count()
        self._num_steps = self._num_preemptions = 0
        self._victim: SequenceState | None = None
        """Is preempted in the next step, since the last had no room for the head of the queue."""
        self._swapping: set[SequenceState] = set()
        """They are running, but have had no row yet, since their pages are being swapped."""

    @property
    def stats(self) -> SchedulerStats:
        num_used_pages = self._cache.pool.num_used
        num_waiting = self._queue.num_waiting + self._lora_slots.num_parked
        stats = SchedulerStats(
            num_waiting, len(self._running), num_used_pages, self._num_preemptions
        )
        if not (host := self._cache.host):
            return stats
        return replace(
            stats,
            num_used_host_pages=host.num_used_host_pages,
            num_swapped_in=host.num_swapped_in,
            num_swapped_out=host.num_swapped_out,
        )

    def add(
        self, request: EngineCoreRequest, processors: list[LogitsProcessor], arrived_at: float
    ) -> SequenceState:
        arrival = Arrival(next(self._arrivals), self._num_steps, arrived_at)
        sequence = SequenceState(request, processors, self._cache, arrival)
        self._queue.add(sequence)
        return sequence

    def remove(self, sequence: SequenceState) -> None:
        if sequence.request.id in self._running:
            sequence.release()
        if not self._lora_slots.is_parked(sequence):
            self._queue.remove(sequence)
        self._lora_slots.release(sequence)
        self._swapping.discard(sequence)
        self._victim = None

    def forget_adapter(self, number: int) -> None:
        self._lora_slots.forget(number)

    def resize_lora_slots(self, num_slots: int) -> None:
        self._lora_slots.resize(num_slots)

    def schedule(self) -> SchedulerOutput:
        for sequence in self._lora_slots.unpark():
            self._queue.add(sequence)
        rows: list[ScheduledRequest] = []
        budget = self._prefill_budget()
        self._num_steps += 1
        for sequence in self._candidates(rows):
            if (num_tokens := sequence.num_uncomputed) > 1:
                num_tokens = budget.chunk_of(num_tokens, sequence.prefill_len)
            lacks_mask = not sequence.has_mask and sequence.defers_masks
            if lacks_mask or (sequence in self._swapping and self._sits_out(sequence, rows)):
                num_tokens = 0
            if sequence.request.embeddings:
                num_tokens = sequence.fit_chunk(num_tokens, budget.most_tokens)
            if num_tokens and (row := self._schedule_or_preempt(sequence, num_tokens)):
                rows.append(row)
                budget.spend(len(row.token_ids))
            if budget.is_spent and sequence is next(reversed(self._running.values()), None):
                break
        self._queue.put_back()

        # Only now, since a page copied in this step must hold tokens of an earlier step.
        for row in rows:
            sequence = self._running[row.request_id]
            if row.start < sequence.num_final - 1 or row.start % PUBLISH_INTERVAL == 1:
                sequence.publish()
        rows.sort(key=lambda row: len(row.token_ids) > 1)
        return SchedulerOutput(tuple(rows))

    def add_transfers(self, scheduled: SchedulerOutput) -> SchedulerOutput:
        """Last of all, since draft tokens evict pages too. They wait for a step that has rows."""
        if not scheduled.rows:
            return scheduled
        copies, lora_loads = self._cache.pool.take_copies(), self._lora_slots.take_loads()
        return SchedulerOutput(scheduled.rows, copies, scheduled.has_drafts, lora_loads)

    def update_swaps(self, swapping_pages: Iterable[int]) -> None:
        if host := self._cache.host:
            host.swapping = set(swapping_pages)

    def requeue(self, sequence: SequenceState) -> None:
        """It gives up its pages, and will continue from what the prefix cache then holds."""
        sequence.release()
        self._queue.requeue(sequence)
        self._swapping.discard(sequence)
        self._victim = None

    def reset_cache(self) -> None:
        """After a failed step the KV cache cannot be trusted: everything is computed again."""
        for sequence in list(self._running.values()):
            self.requeue(sequence)
        self._cache.pool.forget_contents()
        self._lora_slots.forget_loads()

    def _prefill_budget(self) -> PrefillBudget:
        """Only decodes that began before the next prompt came shrink it, so a burst has it all."""
        chunk_size = self._limits.chunk_size
        prompts = (each for each in self._running.values() if each.num_uncomputed > 1)
        if (prompt := next(prompts, None) or next(iter(self._queue.heads(1)), None)) is None:
            return PrefillBudget(chunk_size)
        decodes = [each for each in self._running.values() if each.num_uncomputed <= 1]
        num_steps_waited = self._num_steps - prompt.arrival.step
        num_earlier = sum(each.num_outputs > num_steps_waited for each in decodes)
        batch_size = min(len(self._running) + self._queue.num_waiting, self._limits.max_batch_size)
        return PrefillBudget(chunk_size, len(decodes), num_earlier, batch_size)

    def _sits_out(self, sequence: SequenceState, rows: list[ScheduledRequest]) -> bool:
        """A step waits for the swaps of its rows' pages, so it takes this one only if it must."""
        others = (each for each in self._running.values() if each not in self._swapping)
        has_other_work = rows or any(each.num_uncomputed for each in others)
        if has_other_work and self._cache.is_swapping(sequence.page_tables):
            return True
        self._swapping.remove(sequence)
        return False

    def _candidates(self, rows: list[ScheduledRequest]) -> Iterator[SequenceState]:
        """The running sequences, oldest first, then as many waiting ones as are asked for."""
        num_preemptions = self._num_preemptions
        victim, self._victim = self._victim, None
        alone = next((each for each in self._running.values() if each.runs_alone), None)
        if victim and not alone:
            self._preempt(victim)
        elif alone := alone or self._admit(alone=True):
            yield alone
            return
        yield from list(self._running.values())
        # A victim waits out this step, so that its pending token is known when it comes back.
        while self._num_preemptions == num_preemptions:
            self._set_aside_followers(rows)
            if (admitted := self._admit()) is None:
                break
            yield admitted

    def _set_aside_followers(self, rows: list[ScheduledRequest]) -> None:
        """In-batch prefix caching: a prompt that this step is already computing waits one step.

        Then it hits the prefix cache, so the choices of one request are prefilled only once.
        """
        if not self._queue.num_waiting:
            return
        prefills = [
            (self._running[row.request_id], range(row.start, row.end))
            for row in rows
            if len(row.token_ids) > 1
        ]
        prefills += [(s, range(s.num_computed, len(s.token_ids))) for s in self._swapping]
        while prefills and (heads := self._heads(1)):
            if not any(heads[0].could_reuse(*prefill) for prefill in prefills):
                break
            self._queue.set_aside(heads[0])

    def _schedule_or_preempt(
        self, sequence: SequenceState, num_tokens: int
    ) -> ScheduledRequest | None:
        while sequence.request.id in self._running:
            if row := sequence.schedule(num_tokens):
                return row
            # Those before it have their rows in this step already.
            unscheduled = itertools.dropwhile(
                lambda each: each is not sequence, self._running.values()
            )
            self._preempt(self._queue.preemption_victim(unscheduled))
        return None

    def _admit(self, alone: bool = False) -> SequenceState | None:
        """The head of the queue or, by backfilling while nothing could make room, another's."""
        heads = self._heads(NUM_BACKFILL_TENANTS)
        has_row = len(self._running) < self._limits.max_batch_size
        for sequence in itertools.takewhile(lambda each: each.runs_alone == alone, heads):
            if has_row and sequence.admit():
                self._queue.start(sequence, heads[0])
                if self._cache.host and not alone:
                    self._swapping.add(sequence)
                return sequence
            if sequence is heads[0] and (victim := self._find_victim(sequence)):
                self._victim = victim
                break
        return None

    def _heads(self, count: int) -> list[SequenceState]:
        """Those of the queue, once the ones whose adapters get no slot have left it."""
        while True:
            heads = self._queue.heads(count)
            if not (parked := [each for each in heads if not self._lora_slots.acquire(each)]):
                return heads
            for sequence in parked:
                self._queue.remove(sequence)

    def _find_victim(self, blocked: SequenceState) -> SequenceState | None:
        """The first sequence to preempt, unless preempting all that may be would not make room."""
        grounds = [each for each in self._queue.preemptible_by(blocked) if each]
        if not grounds:
            return None
        staying = (each.page_tables for each in set(self._running.values()).difference(*grounds))
        helps = self._cache.would_fit(len(blocked.token_ids), staying)
        return self._queue.preemption_victim(grounds[0]) if helps else None

    def _preempt(self, sequence: SequenceState) -> None:
        self._num_preemptions += 1
        self.requeue(sequence)
