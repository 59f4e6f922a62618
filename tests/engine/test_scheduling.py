"""The real scheduler and core, over a fake runner."""

import random
import subprocess
import sys
import threading
from collections import defaultdict
from dataclasses import replace

import pytest

from exserve.engine.core import EngineCore
from exserve.engine.runners.base import EngineLimits
from exserve.engine.types import EngineCoreRequest, SchedulerStats
from tests.engine.driving import Result, run
from tests.engine.fakes import (
    POISON,
    VOCAB_SIZE,
    BanPair,
    FakeRunner,
    embedded,
    expected_output,
    expected_scores,
)

ROOMY = EngineLimits(
    page_size=4, num_pages=64, context_len=64, max_batch_size=8, chunk_size=16, overlaps=True
)


def core_on(runner):
    return EngineCore(lambda: runner, [b""] * VOCAB_SIZE)


def prompt(length, seed=0):
    return tuple(random.Random(seed).choices(range(VOCAB_SIZE), k=length))


def check(request, result, is_cancelled):
    output, reason = expected_output(request)
    assert result.error is None
    if is_cancelled:
        output = output[: len(result.token_ids)]
    else:
        assert result.finish_reason == reason
    assert result.token_ids == output
    logprobs = expected_scores([*request.prompt_ids, *request.resumed_ids, *output])
    if request.num_top_logprobs is not None:
        assert result.logprobs == logprobs[len(logprobs) - len(output) :]
    if request.wants_prompt_logprobs and result.start:
        assert list(result.start.prompt_logprobs) == logprobs[: len(request.prompt_ids) - 1]


@pytest.mark.parametrize(("num_shared", "num_cached"), [(0, 0), (3, 3), (4, 4), (10, 10), (14, 13)])
def test_a_prefix_is_reused_to_the_token(num_shared, num_cached):
    core, first = core_on(FakeRunner(ROOMY)), prompt(14)
    run(core, EngineCoreRequest(0, first, 1))
    second = first[:num_shared] + tuple((i + 1) % VOCAB_SIZE for i in first[num_shared:])
    (result,) = run(core, EngineCoreRequest(1, second, 1))
    assert result.start.num_cached_tokens == num_cached


def test_the_next_turn_reuses_the_reply_as_well():
    core = core_on(FakeRunner(ROOMY))
    (reply,) = run(core, EngineCoreRequest(0, prompt(6), 9))
    (result,) = run(core, EngineCoreRequest(1, (*prompt(6), *reply.token_ids, 1, 2), 1))
    assert result.start.num_cached_tokens == 6 + 9 - 1


def test_another_salt_or_a_scored_prompt_reuses_nothing():
    core = core_on(FakeRunner(ROOMY))
    run(core, EngineCoreRequest(0, prompt(12), 1))
    results = run(
        core,
        EngineCoreRequest(1, prompt(12), 1, salt=b"x"),
        EngineCoreRequest(2, prompt(12), 1, wants_prompt_logprobs=True),
    )
    assert [result.start.num_cached_tokens for result in results] == [0, 0]


def test_the_least_recently_used_prefix_is_evicted_first():
    core = core_on(FakeRunner(replace(ROOMY, num_pages=7, context_len=28)))
    old, recent, new = ((first, *prompt(8)) for first in range(3))
    for request_id, token_ids in enumerate([old, recent, new, (3, *prompt(4))]):
        run(core, EngineCoreRequest(request_id, token_ids, 1))
    assert run(core, EngineCoreRequest(4, recent, 1))[0].start.num_cached_tokens == 8
    assert run(core, EngineCoreRequest(5, old, 1))[0].start.num_cached_tokens == 0


def test_short_chats_without_a_token_limit_all_run_together():
    runner = FakeRunner(EngineLimits(256, 8192 // 256, 4096, 32, 512, overlaps=True))
    core = core_on(runner)
    for request_id in range(8):
        core.add_request(
            EngineCoreRequest(request_id, prompt(20, request_id), max_tokens=4096 - 20)
        )
    for _ in range(5):
        core.step()
    assert core.stats == SchedulerStats(0, num_running=8, num_used_pages=8, num_preemptions=0)


def rows_among_decodes(chunk_size, *prompts, cached=()):
    """The lengths of each step's rows, once the prompts have arrived among 31 decodes."""
    limits = replace(ROOMY, num_pages=8192, context_len=8192, max_batch_size=31 + len(prompts))
    core = core_on(runner := FakeRunner(replace(limits, chunk_size=chunk_size)))
    if cached:
        run(core, EngineCoreRequest(99, cached, 1))
    for number in range(31):
        core.add_request(EngineCoreRequest(number, (number % VOCAB_SIZE,), 50))
    for _ in range(5):
        core.step()
    runner.steps.clear()
    for number, each in enumerate(prompts, 31):
        core.add_request(EngineCoreRequest(number, each, 1))
    for _ in range(10):
        core.step()
    return [[len(row.token_ids) for row in each.rows] for each in runner.steps]


def chunks_among_decodes(chunk_size, *prompts, cached=()):
    steps = rows_among_decodes(chunk_size, *prompts, cached=cached)
    return [chunks for step in steps if (chunks := [size for size in step if size > 1])]


@pytest.mark.parametrize(("chunk_size", "shortest"), [(1024, 256), (4096, 1024), (8192, 1024)])
def test_beside_many_decodes_a_step_is_as_short_whatever_the_longest(chunk_size, shortest):
    assert sum(rows_among_decodes(chunk_size, prompt(2000))[0]) == shortest


@pytest.mark.parametrize(
    ("chunk_size", "length", "chunks"),
    [
        (8192, 1500, [993, 507]),
        (8192, 3000, [2017, 983]),
        (8192, 4000, [2017, 1983]),
        (8192, 4096, [2017, 2079]),
        (8192, 6040, [2017, 2017, 2006]),
        (8192, 4400, [2017, 2017, 366]),
        (32768, 5000, [2017, 2017, 966]),
        (4096, 4096, [993, 993, 993, 1117]),
    ],
)
def test_among_decodes_a_long_prompt_takes_longer_steps(chunk_size, length, chunks):
    assert chunks_among_decodes(chunk_size, prompt(length)) == [[each] for each in chunks]


def test_a_cached_prefix_does_not_make_a_prompt_long():
    assert chunks_among_decodes(8192, prompt(5500), cached=prompt(4000)) == [[993], [507]]


def test_only_a_step_s_first_prompt_can_lengthen_it():
    steps = chunks_among_decodes(8192, prompt(300, 1), prompt(4000, 2), prompt(300, 3))
    assert steps == [[300, 693], [2016], [1291], [300]]


@pytest.mark.parametrize(("num_before", "chunks"), [(4, [[4, 12]]), (5, [[5], [12]])])
def test_a_bidirectional_block_waits_for_a_step_with_room_for_it(num_before, chunks):
    request = embedded(EngineCoreRequest(1, prompt(12), 1), (0, 12))
    [(start, block)] = request.embeddings
    request = replace(request, embeddings=((start, replace(block, is_bidirectional=True)),))
    run(
        core_on(runner := FakeRunner(ROOMY)),
        EngineCoreRequest(0, prompt(num_before, 1), 1),
        request,
    )
    assert [[len(row.token_ids) for row in each.rows] for each in runner.steps] == chunks


@pytest.mark.parametrize(("head_start", "chunk_size"), [(0, 15), (3, 7)])
def test_a_long_prefill_shares_its_steps_and_yields_to_earlier_decodes(head_start, chunk_size):
    runner = FakeRunner(ROOMY)
    core = core_on(runner)
    core.add_request(EngineCoreRequest(0, (1, 2), 20))
    for _ in range(head_start):
        core.step()
    core.add_request(EngineCoreRequest(1, prompt(60), 1))
    for _ in range(4):
        core.step()
    shapes = [[len(row.token_ids) for row in scheduled.rows] for scheduled in runner.steps]
    assert shapes[-3:] == [[1, chunk_size]] * 3


def test_a_step_is_launched_before_the_one_before_is_read():
    runner = FakeRunner(ROOMY)
    core = core_on(runner)
    core.add_request(EngineCoreRequest(0, prompt(3), 5))
    assert core.step() == []
    (update,) = core.step()
    assert len(update.token_ids) == 1
    assert list(runner.steps[1].rows[0].token_ids) == [~0]


@pytest.mark.parametrize("num_steps", [0, 1, 2, 6])
def test_a_cancel_at_any_stage_frees_the_pages_and_wedges_nothing(num_steps):
    core = core_on(FakeRunner(ROOMY))
    core.add_request(EngineCoreRequest(0, prompt(40), 20))
    for _ in range(num_steps):
        core.step()
    core.abort_request(0)
    core.abort_request(0)
    assert core.stats == SchedulerStats(0, 0, 0, 0)
    request = EngineCoreRequest(1, prompt(40), 20)
    check(request, *run(core, request), is_cancelled=False)
    core.abort_request(1)


class BrokenProcessor:
    def __init__(self, stage):
        self._stage = stage

    num_held = 0

    def build(self, vocabulary, resumed_ids):
        return self._pass("build", self)

    def mask(self):
        return self._pass("mask", None)

    def accept(self, token_id):
        return self._pass("accept", 0)

    def _pass(self, stage, value):
        if stage == self._stage:
            raise RuntimeError("poison")
        return value


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(
    "odd_request",
    [
        EngineCoreRequest(3, (1, 2, POISON), 5),
        EngineCoreRequest(3, (*prompt(30), POISON), 5),
        *(
            EngineCoreRequest(3, (1,), 5, processors=(BrokenProcessor(s),))
            for s in ("build", "mask", "accept")
        ),
        EngineCoreRequest(3, (), 5),
        EngineCoreRequest(3, prompt(60), 5),
    ],
)
def test_an_odd_request_fails_alone(odd_request, overlaps):
    requests = [
        odd_request if request_id == 3 else EngineCoreRequest(request_id, prompt(5, request_id), 12)
        for request_id in range(7)
    ]
    results = run(core_on(FakeRunner(replace(ROOMY, overlaps=overlaps))), *requests)
    for request, result in zip(requests, results, strict=True):
        if request is odd_request:
            assert result.error
        else:
            check(request, result, is_cancelled=False)


def test_a_slow_processor_holds_up_only_its_own_request():
    may_finish = threading.Event()

    class SlowToBuild(BanPair):
        def build(self, vocabulary, resumed_ids):
            assert may_finish.wait(60)
            return super().build(vocabulary, resumed_ids)

    core, results = core_on(FakeRunner(ROOMY)), defaultdict(Result)
    requests = [
        EngineCoreRequest(i, prompt(5, i), 12, processors=(SlowToBuild(1, 2),) * (i < 2))
        for i in range(3)
    ]
    for request in requests:
        core.add_request(request)
    while not core.is_idle:
        for update in core.step():
            results[update.request_id].add(update)
        if results[2].finish_reason and not may_finish.is_set():
            assert core.stats == SchedulerStats(
                0, num_running=2, num_used_pages=0, num_preemptions=0
            )
            core.abort_request(0)
            may_finish.set()
    assert results[0] == Result()
    for request in requests[1:]:
        check(request, results[request.id], is_cancelled=False)


def test_a_lost_device_stops_the_core():
    class LostDevice(FakeRunner):
        def check_device(self):
            raise RuntimeError("the device is gone")

    with pytest.raises(RuntimeError, match="the device is gone"):
        run(core_on(LostDevice(ROOMY)), EngineCoreRequest(0, (POISON,), 1))


def test_the_core_imports_no_torch_text_or_ray():
    code = "import sys, exserve.engine.core; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "ray", "transformers", "tokenizers"} & set(modules)
