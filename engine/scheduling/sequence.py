"""A request's state inside the engine: its tokens, and how far the device has come with them."""

import time
from array import array
from collections.abc import Hashable, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from exserve.engine.kv_cache import manager
from exserve.engine.kv_cache.manager import KVCacheManager
from exserve.engine.processors import LogitsProcessor, TokenMask, joint_mask, look_ahead
from exserve.engine.runners.base import SamplerOutput, SamplingMetadata
from exserve.engine.scheduling.output import ScheduledRequest, UnverifiedDrafts
from exserve.engine.types import EngineCoreOutput, EngineCoreRequest, PrefillStats, TokenLogprobs
from exserve.errors import DeadEndError
from exserve.outputs import FinishReason

MAX_REPLY_OPENING_TOKENS = 32


class Arrival(NamedTuple):
    """How many sequences had come before, how many steps had been scheduled, and the time."""

    number: int
    step: int
    time: float


class SequenceState:
    """There are no phases, only counters: a decode is a sequence that lacks one token.

    Others read the counters, but only these methods change them.
    """

    def __init__(
        self,
        request: EngineCoreRequest,
        processors: list[LogitsProcessor],
        cache: KVCacheManager,
        arrival: Arrival,
    ) -> None:
        self.request = request
        self.arrival = arrival
        self.page_tables = cache.new_page_tables(request.salt)
        self.token_ids = array("i", request.prompt_ids + request.resumed_ids)
        self.max_len = len(request.prompt_ids) + request.max_tokens
        self._min_len = len(request.prompt_ids) + request.min_tokens

        self.num_final = len(self.token_ids)
        """Tokens that can no longer be rewound. Only those are sent, or offered for reuse."""
        self.num_computed = 0
        """Tokens that are in the KV cache, or in a step that has been launched."""
        self.prefill_len = 0
        """Tokens that the prefix cache lacked at its latest admission."""
        self.runs_alone = False
        """It was in a step that failed, so it has steps to itself until it has sampled a token."""
        self.needs_recompute = False
        """It was rewound further than its cache can go back, so it has to be preempted."""
        self.num_drafts = 0
        """In its latest step."""
        self.has_mask = not processors
        """The mask of its next sample has been computed, or it needs none."""
        self.mask_group: Hashable | None = None
        """Where `MaskBudget` holds it while its masks are deferred."""

        self._cache = cache
        self.processors = processors
        self._blocks = [
            range(start, start + len(each.rows))
            for start, each in request.embeddings
            if each.is_bidirectional
        ]
        self._pending_sample: int | None = None
        """Its index among the samples in flight, while the next token is still on the device."""
        self._run: int | None = None
        self._unverified: UnverifiedDrafts | None = None
        """Its drafts in the step before its latest, until that is read."""
        self._num_prompt_logprobs = len(request.prompt_ids) - 1
        """How many are wanted, and below, how many of those have been scheduled."""
        if not request.wants_prompt_logprobs:
            self._num_prompt_logprobs = 0
        self._num_scheduled_logprobs = 0
        self._prompt_logprobs: list[TokenLogprobs] = []
        self._unsent_logprobs: list[TokenLogprobs] = []
        self._hidden_state: NDArray[np.float32] | None = None
        self._first_admission: tuple[float, int] | None = None
        """Its time, and how many prompt tokens the prefix cache held."""
        self._has_sent_output = False
        self._mask: TokenMask | None = None
        self._draft_masks: list[TokenMask | None] = []

    @property
    def num_outputs(self) -> int:
        return len(self.token_ids) - len(self.request.prompt_ids)

    @property
    def num_uncomputed(self) -> int:
        """What is left to compute before the next sample: 0 if the last one is in flight."""
        num_tokens = len(self.token_ids)
        if self._pending_sample is not None and num_tokens + 1 < self.max_len:
            num_tokens += 1
        return num_tokens - self.num_computed

    @property
    def defers_masks(self) -> bool:
        """Its masks are slow, so it joins a step only when it has the next one."""
        return self.mask_group is not None

    @property
    def can_compute_mask(self) -> bool:
        return not self.has_mask and self._pending_sample is None

    def admit(self) -> bool:
        """Take pages for all its tokens, reusing the prefix cache, unless there is no room."""
        reusable_ids = self.token_ids[: self._num_reusable]
        points = self._branch_points() if self._cache.takes_snapshots else ()
        hit = self._cache.admit(self.page_tables, reusable_ids, len(self.token_ids), points)
        if hit is None:
            return False
        self.num_computed, self.prefill_len = hit, len(self.token_ids) - hit
        if self._first_admission is None:
            num_cached = min(self.num_computed, len(self.request.prompt_ids))
            self._first_admission = time.monotonic(), num_cached
        return True

    def could_reuse(self, other: "SequenceState", positions: range) -> bool:
        """Whether another is about to compute a good deal that this one would compute too."""
        end = positions.start + manager.MIN_SHARED_TOKENS
        return (
            end <= min(positions.stop, self._num_reusable)
            and self.request.salt == other.request.salt
            and self.token_ids[:end] == other.token_ids[:end]
        )

    def publish(self) -> None:
        """Offer what it has computed to the prefix cache."""
        for table in self.page_tables:
            table.publish(self.token_ids, self._num_reusable, self.num_computed)

    def release(self) -> None:
        """Its pages are free at once: a step in flight writes them before any later step does."""
        num_known = 0 if self._unverified else self.num_computed
        self._cache.free(self.page_tables, self.token_ids, num_known)
        self.num_computed = self.num_drafts = 0
        self.needs_recompute, self._unverified = False, None

    def fit_chunk(self, num_tokens: int, most: int) -> int:
        """The nearest size of a row that does not end inside a bidirectional block.

        The row stops before the block or, if it begins with it, takes all of it or nothing. It may
        begin inside one, after a prefix hit: those keys were computed with the whole block in view.
        """
        start, end = self.num_computed, self.num_computed + num_tokens
        for block in self._blocks:
            if block.start < end < block.stop:
                if start < block.start:
                    return block.start - start
                return block.stop - start if block.stop - start <= most else 0
        return num_tokens

    def schedule(self, num_tokens: int) -> ScheduledRequest | None:
        """The row that computes up to `num_tokens` more, or `None` if the pages have run out."""
        request, start = self.request, self.num_computed
        if (end := self._cache.allocate(self.page_tables, start, start + num_tokens)) is None:
            return None
        self.num_computed = end
        if self._run is not None:
            self._unverified, self.num_drafts = UnverifiedDrafts(self._run, self.num_drafts), 0
        token_ids = self.token_ids[start:end]
        if self._pending_sample is not None and end > len(self.token_ids):
            token_ids.append(~self._pending_sample)
        row = self._row(start, token_ids, ())
        if request.wants_hidden_state and end == len(request.prompt_ids):
            row = row._replace(wants_hidden_state=True)
        if self._num_scheduled_logprobs == self._num_prompt_logprobs:
            return row
        self._num_scheduled_logprobs = min(end, self._num_prompt_logprobs)
        return row._replace(
            prompt_logprob_ids=request.prompt_ids[start + 1 : end + 1],
            num_top_logprobs=request.num_top_logprobs or 0,
        )

    def allow_drafts(self, draft_ids: tuple[int, ...], budget_s: float) -> tuple[int, ...]:
        """Those before the first that its processors rule out. It keeps their rows' masks.

        A stop token is left to be sampled, so that no step in flight takes a state past the end.
        """
        draft_ids = tuple(takewhile(lambda each: each not in self.request.stop_ids, draft_ids))
        self._draft_masks = look_ahead(self.processors, draft_ids, budget_s)
        return draft_ids[: len(self._draft_masks)]

    def schedule_drafts(self, draft_ids: tuple[int, ...]) -> list[ScheduledRequest]:
        """A row for each draft. They count as computed only once they are accepted."""
        start = self.num_computed
        if not self._cache.allocate_drafts(self.page_tables, start, start + len(draft_ids)):
            return []
        self.num_drafts = len(draft_ids)
        return [self._row(start + i, (t,), draft_ids[: i + 1]) for i, t in enumerate(draft_ids)]

    def reserve(self, num_drafts: int) -> bool:
        """Whether a step with so many drafts fits, however many of those in flight are accepted."""
        start, end = self.num_computed, self.num_computed + self.num_drafts + 1 + num_drafts
        return end < self.max_len and all(table.reserve(start, end) for table in self.page_tables)

    def follow_device(self, run: int, sample: int) -> None:
        """A draft head has verified its drafts, and has left its next token as this sample."""
        self._run, self._pending_sample = run, sample

    def compute_mask(self) -> None:
        self._mask, self.has_mask = joint_mask(self.processors), True

    def skip_sample(self) -> None:
        """Its row will not be sampled, so its last token has to be computed again."""
        self._truncate(len(self.token_ids))

    def begin_sample(self, index: int, row: int, draft_ids: tuple[int, ...]) -> SamplingMetadata:
        """Set up the step's sample number `index`, from the logits of `row`."""
        request, token_ids, mask = self.request, self.token_ids, self._mask
        if draft_ids:
            token_ids = token_ids + array("i", draft_ids)
            mask = self._draft_masks[len(draft_ids) - 1]
        self._pending_sample, self.has_mask = index, not self.processors
        return SamplingMetadata(
            row,
            request.sampling,
            token_ids,
            len(request.prompt_ids),
            request.stop_ids if len(token_ids) < self._min_len else (),
            mask,
            request.num_top_logprobs,
        )

    def add_prompt_logprobs(self, start: int, logprobs: list[TokenLogprobs]) -> None:
        self._prompt_logprobs[start:] = logprobs

    def add_hidden_state(self, hidden_state: NDArray[np.float32]) -> None:
        self._hidden_state = hidden_state

    def update(self, sampled: SamplerOutput | None, num_accepted: int) -> EngineCoreOutput | None:
        """Append the sampled tokens, of which some were drafts, and report those that are final."""
        self._pending_sample, self._run, self.runs_alone = None, None, False
        if sampled is None:
            raise self._sampling_error()
        if not sampled.token_ids:
            self._truncate(len(self.token_ids))
        self._unsent_logprobs += sampled.logprobs
        finish_reason = self._append(sampled.token_ids)
        if self._unverified or self.num_drafts:  # Or else it has been preempted since.
            self.num_computed += num_accepted
        if not self._unverified:  # Or else its drafts are those of the step in flight.
            self.num_drafts = 0
        self._unverified = None

        end = len(self.token_ids)
        if self.processors and not finish_reason:
            end -= max([each.num_held for each in self.processors])
        token_ids = tuple(self.token_ids[self.num_final : end])
        if not token_ids and not finish_reason:
            return None
        self.num_final += len(token_ids)
        logprobs: tuple[TokenLogprobs, ...] = ()
        if self._unsent_logprobs:
            logprobs = tuple(self._unsent_logprobs[: len(token_ids)])
            del self._unsent_logprobs[: len(token_ids)]
        prefill = None if self._has_sent_output else self._prefill_stats()
        self._has_sent_output = True
        return EngineCoreOutput(self.request.id, token_ids, logprobs, prefill, finish_reason)

    def retry_alone(self) -> None:
        """Its step has failed, so nothing of that step will come back."""
        self.runs_alone, self._pending_sample = True, None
        self._num_scheduled_logprobs = len(self._prompt_logprobs)

    @property
    def _num_reusable(self) -> int:
        """Tokens that may come from the prefix cache, and go to it.

        The last final token is left out, since sampling after it needs its logits. So are prompt
        tokens whose logprobs are still wanted.
        """
        if self._num_scheduled_logprobs < self._num_prompt_logprobs:
            return self._num_scheduled_logprobs
        return self.num_final - 1

    def _branch_points(self) -> list[int]:
        """Where later prompts are likely to part from this one.

        A stop token in a prompt ends a turn. The first is the system prompt's, which other chats
        share. After the last comes the template's opening of the reply, which this chat's next
        prompt may spell differently, as when it drops past reasoning.
        """
        request, num_tokens = self.request, len(self.request.prompt_ids)
        points = [self.num_final - 1] if self.num_outputs else []
        ends = np.flatnonzero(np.isin(self.token_ids[: num_tokens - 1], [*request.stop_ids])) + 1
        is_chat = len(ends) and num_tokens - ends[-1] <= MAX_REPLY_OPENING_TOKENS
        points.append(int(ends[-1]) if is_chat else num_tokens - 1)
        return points + [int(end) for end in ends[:1] if end >= manager.MIN_SHARED_TOKENS]

    def _row(self, start: int, ids: Sequence[int], drafts: tuple[int, ...]) -> ScheduledRequest:
        request, end = self.request, start + len(ids)
        if unverified := self._unverified:
            end += unverified.num_drafts
        tables = self.page_tables
        entries = tuple([(t.draft_entries if drafts else t.entries)(start, end) for t in tables])
        return ScheduledRequest(
            request.id, start, ids, entries, request.adapter, drafts, unverified
        )

    def _append(self, token_ids: tuple[int, ...]) -> FinishReason | None:
        for token_id in token_ids[: self.max_len - len(self.token_ids)]:
            self.token_ids.append(token_id)
            if self.processors and (num_tokens := max(p.accept(token_id) for p in self.processors)):
                self._truncate(len(self.token_ids) - num_tokens)
                for processor in self.processors:
                    processor.rewind(num_tokens)
                return None
            if token_id in self.request.stop_ids:
                return "stop"
        return "length" if len(self.token_ids) == self.max_len else None

    def _truncate(self, num_tokens: int) -> None:
        """Keep the first tokens, and sample again after them. A row in flight becomes stale."""
        assert num_tokens >= self.num_final
        del self.token_ids[num_tokens:]
        del self._unsent_logprobs[num_tokens - self.num_final :]
        num_kept = min(self.num_computed, num_tokens - 1)
        if self._cache.can_rewind(self.page_tables, self.num_computed, num_kept):
            self.num_computed = num_kept
        else:
            self.needs_recompute = True

    def _sampling_error(self) -> Exception:
        request, params = self.request, self.request.sampling
        if self.processors or request.min_tokens or params.allowed or params.bad_words:
            return DeadEndError("every token was ruled out, or else the logits held NaN")
        return ArithmeticError("the logits held NaN")

    def _prefill_stats(self) -> PrefillStats:
        assert self._first_admission is not None
        admitted_at, num_cached = self._first_admission
        return PrefillStats(
            num_cached_tokens=num_cached,
            queue_s=admitted_at - self.arrival.time,
            prefill_s=time.monotonic() - admitted_at,
            prompt_logprobs=tuple(self._prompt_logprobs),
            hidden_state=self._hidden_state,
        )
