"""A runner without a model, whose tokens depend on every key that it reads from its cache."""

import math
import random
import zlib
from collections import deque
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

import numpy as np

from exserve.engine.kv_cache.swapping import Swapper
from exserve.engine.processors import pack_mask
from exserve.engine.runners.base import RunnerOutput, SamplerOutput
from exserve.engine.types import PromptEmbeds, TokenLogprobs

VOCAB_SIZE = 6
POISON = 99
"""A step that holds this token raises."""


def absorb(state, token_id):
    return zlib.crc32(f"{state} {token_id}".encode())


def choose(state, seed, banned_ids=(), mask=None):
    ranked = random.Random(state ^ seed).sample(range(VOCAB_SIZE), VOCAB_SIZE)
    return next(i for i in ranked if i not in banned_ids and (mask is None or mask[0] >> i & 1))


def score(state, token_id):
    return TokenLogprobs(-float(absorb(state, token_id)), ())


class FakeStream:
    """A side stream, which does its work when it pleases, or when another waits for it."""

    def __init__(self, cache, batch_size):
        self.batch_size = batch_size
        self.num_done = 0
        self._cache, self._queue = cache, deque()

    def copy(self, copies):
        assert len(copies) <= self.batch_size
        for source, target in copies:
            self._add(partial(self._copy, source, target))

    def record(self):
        return FakeEvent(self, self.num_done + len(self._queue))

    def wait(self, event):
        self._add(lambda: event.stream.advance(event.position - event.stream.num_done))

    def advance(self, count):
        for _ in range(min(count, len(self._queue))):
            self._queue.popleft()()
            self.num_done += 1

    def _add(self, work):
        self._queue.append(work)

    def _copy(self, source, target):
        self._cache[target] = dict(self._cache[source])


class MainStream(FakeStream):
    def _add(self, work):
        work()


@dataclass(frozen=True)
class FakeEvent:
    stream: FakeStream
    position: int

    def query(self):
        return self.stream.num_done >= self.position


class FakeRunner:
    """Each cache entry hashes all the tokens before it, so any stale or lost one shows.

    Every cache group must arrive at the same hashes: from all its keys, from those in its window,
    or from a state that is overwritten as it advances. Swaps lag by a random number of steps.
    """

    device_name = kernel_names = "fake"

    def __init__(self, limits, rng=None, num_tokens=lambda: 1):
        self.limits = limits
        self.steps = []
        self.failure_rate = 0
        self._rng = rng or random.Random(0)
        self._num_tokens = num_tokens
        self.num_swaps_a_step = lambda: self._rng.choice([0, 0, 1, 5, 100])
        self._cache = [{} for _ in range(limits.num_pages + limits.num_host_pages)]
        self._side_streams = [FakeStream(self._cache, 3) for _ in range(2)]
        self._swapper = Swapper(limits, MainStream(self._cache, math.inf), *self._side_streams)
        self._drawn_ids, self._nums_accepted = [], []
        self.adapters, self._slots = set(), [0] * limits.max_loras

    def forward(self, scheduled):
        self._check(scheduled)
        self.steps.append(scheduled)
        for slot, adapter in scheduled.lora_loads:
            self._maybe_fail(scheduled)
            assert not adapter or adapter in self.adapters
            self._slots[slot] = adapter
        assert all(self._slots.count(row.adapter) == 1 for row in scheduled.rows if row.adapter)
        self._swapper.launch(scheduled)
        self._swapper.launch_queued(0)
        for stream in self._side_streams if self.limits.num_host_pages else ():
            stream.advance(self.num_swaps_a_step())
        self._states, self._prompt_logprobs, self._written = [], {}, {}
        for index, row in enumerate(scheduled.rows):
            if POISON in row.token_ids:
                raise RuntimeError("poison")
            self._maybe_fail(scheduled)
            states = self._compute(row)
            self._states.append(states[-1])
            if row.prompt_logprob_ids:
                self._prompt_logprobs[index] = list(map(score, states, row.prompt_logprob_ids))
        self._scheduled = scheduled

    def sample(self, draws):
        self._maybe_fail(self._scheduled)
        drawn = [self._draw(draw) for draw in draws]
        self._drawn_ids = [(*each.token_ids, 0)[0] for each in drawn]
        result = RunnerOutput(drawn, self._prompt_logprobs)
        return lambda: replace(result, swapping_pages=self._swapper.poll())

    def add_adapter(self, number, adapter):
        return InlineExecutor().submit(self.adapters.add, number)

    def remove_adapter(self, number):
        self.adapters.remove(number)

    def check_device(self):
        pass

    def _maybe_fail(self, scheduled):
        if len(scheduled.rows) > 1 and self._rng.random() < self.failure_rate:
            raise MemoryError("the batch was too large")

    def _compute(self, row):
        if row.unverified:
            row = row._replace(start=row.start + self._nums_accepted[row.unverified.run])
        token_ids = list(row.token_ids)
        for offset, vectors in row.embeddings:
            token_ids[offset : offset + len(vectors)] = map(int, vectors[:, 0])
        assert max(token_ids) < VOCAB_SIZE
        token_ids = [self._drawn_ids[~each] if each < 0 else each for each in token_ids]
        first, *others = (
            self._attend(row, token_ids, table, group, index)
            if group.spec.is_per_token
            else self._recur(row, token_ids, table, group, index)
            for index, (group, table) in enumerate(
                zip(self.limits.cache_groups, row.page_tables, strict=True)
            )
        )
        assert all(each == first for each in others), "the cache groups disagree"
        return first

    def _attend(self, row, token_ids, table, group, index):
        size, window = group.page_size, getattr(group.spec, "window", row.end)
        state = 0
        for position in range(max(row.start - window + 1, 0), row.start):
            owner, before, after = self._cache[table[position // size]][position % size]
            is_first = position and position == row.start - window + 1
            assert owner == (index, position), "the page holds something else"
            assert is_first or before == state, "the page is of another sequence"
            state = after
        entries = []
        for position, token_id in enumerate(token_ids, row.start):
            entries.append(absorb(state, token_id))
            before, state = state, absorb(state, entries[-1])
            self._write(
                table[position // size], position % size, ((index, position), before, state), row
            )
        return entries

    def _recur(self, row, token_ids, table, group, index):
        """A page holds a state, and then those after its drafts."""
        page, is_draft, snapshot, snapshot_offset = table
        owner, states = self._cache[page][0] if row.start else ((index, 0), (0,))
        num_drafts = row.start - owner[1]
        assert owner[0] == index, "the page holds something else"
        assert 0 <= num_drafts < len(states), "the state is of another position"
        entries, state = [], states[num_drafts]
        for position, token_id in enumerate(token_ids, row.start + 1):
            entries.append(absorb(state, token_id))
            state = absorb(state, entries[-1])
            if len(entries) == snapshot_offset:
                self._write(snapshot, 0, ((index, position), (state,)), row)
        assert not is_draft or num_drafts + 1 == len(states) <= group.spec.max_drafts
        entry = (owner, (*states, state)) if is_draft else ((index, row.end), (state,))
        self._write(page, 0, entry, row)
        return entries

    def _write(self, page, offset, entry, row):
        writer = self._written.setdefault(page, row.request_id)
        assert writer == row.request_id, "two sequences write one page in a step"
        self._cache[page][offset] = entry

    def _draw(self, draw):
        is_plain = not draw.banned_ids and draw.mask is None
        state, token_ids, logprobs = self._states[draw.row], [], []
        if max(draw.token_ids) < VOCAB_SIZE:
            assert state == prefix_states(draw.token_ids)[-1], "the cache holds another sequence"
        else:
            is_plain = False
        for _ in range(self._num_tokens() if is_plain else 1):
            token_ids.append(choose(state, draw.sampling.seed, draw.banned_ids, draw.mask))
            logprobs.append(score(state, token_ids[-1]))
            state = prefix_states([*draw.token_ids, *token_ids])[-1]
        return SamplerOutput(
            tuple(token_ids), tuple(logprobs) if draw.num_top_logprobs is not None else ()
        )

    def _check(self, scheduled):
        lengths = [len(row.token_ids) for row in scheduled.rows]
        assert 0 < len(lengths) <= self.limits.max_batch_size
        assert min(lengths) > 0
        assert sum(length for length in lengths if length > 1) <= self.limits.chunk_size
        assert lengths == sorted(lengths, key=lambda length: length > 1)
        assert all(row.latest_end <= self.limits.context_len for row in scheduled.rows)


def embedded(request, *spans):
    """The request, with the tokens in these spans sent as the fake runner's embeddings of them."""
    prompt_ids, embeddings = list(request.prompt_ids), []
    for start, end in spans:
        rows = np.array(prompt_ids[start:end], np.float32)[:, None]
        embeddings.append((start, PromptEmbeds(rows, rows.tobytes())))
        prompt_ids[start:end] = [0] * len(rows)
    return replace(request, prompt_ids=tuple(prompt_ids), embeddings=tuple(embeddings))


class Oracle:
    """A drafter that knows the requests' outputs, and gets a share of their tokens wrong."""

    default_num_tokens = 4

    def __init__(self, requests, error_rate, rng):
        self.num_calls = 0
        self._outputs = {
            request.id: [*request.resumed_ids, *expected_output(request)[0]] for request in requests
        }
        self._error_rate, self._rng = error_rate, rng

    def can_propose(self, sequence):
        return True

    def propose(self, counts):
        self.num_calls += 1
        return [self._guess(sequence, count) for sequence, count in counts.items()]

    def _guess(self, sequence, count, num_unread=0):
        start = sequence.num_outputs + num_unread
        right = [*self._outputs[sequence.request.id][start:], *[1] * count][:count]
        return [(i + (self._rng.random() < self._error_rate)) % VOCAB_SIZE for i in right]


def num_accepted(run, sampled_ids):
    pairs = zip(run.draft_ids, sampled_ids[run.first_sample :], strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


class DeviceOracle(Oracle):
    """As a draft head does, it goes on from the runner's samples, and overwrites them."""

    def __init__(self, runner, requests, error_rate, rng):
        super().__init__(requests, error_rate, rng)
        self._runner = runner

    def launch(self, runs, num_tokens):
        self.num_calls += 1
        self._runner._maybe_fail(self._runner._scheduled)
        sampled, token_ids = self._runner._drawn_ids, []
        counts = [num_accepted(run, sampled) for run in runs]
        for run, count in zip(runs, counts, strict=True):
            token_ids.append(sampled[run.first_sample + count])
            token_ids += self._guess(run.sequence, num_tokens, 1 + count)
        self._runner._drawn_ids, self._runner._nums_accepted = token_ids, counts
        assert len(token_ids) <= self._runner.limits.max_batch_size
        return lambda: token_ids


class InlineExecutor(Executor):
    """So that a seeded run repeats."""

    def submit(self, function, *args):
        future = Future()
        future.set_result(function(*args))
        return future


def prefix_states(token_ids):
    state, entries = 0, []
    for token_id in token_ids:
        entries.append(absorb(state, token_id))
        state = absorb(state, entries[-1])
    return entries


@dataclass(frozen=True)
class BanPair:
    """Takes back `first, second` whenever it appears, and bans `first` in that place."""

    first: int
    second: int

    def build(self, vocabulary, resumed_ids):
        return _PairBanner(self, len(vocabulary))


class _PairBanner:
    def __init__(self, pair, vocab_size):
        self._pair, self._vocab_size = pair, vocab_size
        self._token_ids, self._banned_places = [], set()

    @property
    def num_held(self):
        return len(list(takewhile(self._pair.first.__eq__, reversed(self._token_ids))))

    def mask(self):
        banned = [self._pair.first] if self._is_banned() else []
        return pack_mask(~np.isin(np.arange(self._vocab_size), banned))

    def accept(self, token_id):
        self._token_ids.append(token_id)
        if self._token_ids[-2:] != [self._pair.first, self._pair.second]:
            return 0
        self._banned_places.add(len(self._token_ids) - 2)
        return 2

    def rewind(self, num_tokens):
        del self._token_ids[-num_tokens:]

    def _is_banned(self):
        return len(self._token_ids) in self._banned_places


@dataclass
class NoRepeats:
    """Bans the latest token. Like a grammar, it can look ahead."""

    latest: int = -1
    num_held = 0

    def __copy__(self):
        return replace(self)

    def build(self, vocabulary, resumed_ids):
        return NoRepeats(*resumed_ids[-1:])

    def mask(self):
        return pack_mask(np.arange(VOCAB_SIZE) != self.latest)

    def accept(self, token_id):
        self.latest = token_id
        return 0


def expected_output(request):
    """What a request must give, worked out with no scheduler and no cache."""
    output = list(request.resumed_ids)
    processors = [spec.build([b""] * VOCAB_SIZE, output) for spec in request.processors]
    reason = "length"
    while len(output) < request.max_tokens:
        state = prefix_states([*request.prompt_ids, *output])[-1]
        banned_ids = request.stop_ids if len(output) < request.min_tokens else ()
        mask = processors[0].mask() if processors else None
        output.append(choose(state, request.sampling.seed, banned_ids, mask))
        if processors and (num_tokens := processors[0].accept(output[-1])):
            processors[0].rewind(num_tokens)
            del output[-num_tokens:]
        elif output[-1] in request.stop_ids:
            reason = "stop"
            break
    return output[len(request.resumed_ids) :], reason


def expected_scores(token_ids):
    """The score of each token but the first."""
    return list(map(score, prefix_states(token_ids), token_ids[1:]))
