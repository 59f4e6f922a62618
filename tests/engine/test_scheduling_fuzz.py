"""The real scheduler and core under seeded random traffic, over a fake runner."""

import random
from collections import Counter, defaultdict
from dataclasses import astuple, replace
from itertools import accumulate, count

import pytest

from exserve.engine.core import EngineCore
from exserve.engine.kv_cache import host_pool, manager
from exserve.engine.kv_cache.full_attention import FullAttentionSpec
from exserve.engine.kv_cache.manager import pages_for_sequence
from exserve.engine.kv_cache.recurrent_state import RecurrentStateSpec
from exserve.engine.kv_cache.sliding_window import SlidingWindowSpec
from exserve.engine.kv_cache.spec import CacheGroup
from exserve.engine.runners.base import EngineLimits
from exserve.engine.sampling.params import SamplingParams
from exserve.engine.scheduling import mask_budget
from exserve.engine.scheduling.sequence import SequenceState
from exserve.engine.speculation.speculator import Speculator
from exserve.engine.types import EngineCoreRequest
from tests.engine.driving import Result
from tests.engine.fakes import (
    VOCAB_SIZE,
    BanPair,
    DeviceOracle,
    FakeRunner,
    InlineExecutor,
    NoRepeats,
    Oracle,
    embedded,
    expected_output,
)
from tests.engine.test_scheduling import check, prompt


def random_limits(rng, kinds):
    page_size, chunk_size = rng.choice([1, 2, 4, 8]), rng.choice([1, 2, 3, 7, 32])
    specs = {
        "full": FullAttentionSpec(1, 1),
        "window": SlidingWindowSpec(1, 1, rng.choice([2, 3, 8])),
        "state": RecurrentStateSpec(1, max_drafts=rng.choice([3, 4, 4])),
    }
    groups = tuple(CacheGroup(specs[kind], page_size * rng.choice([1, 2])) for kind in kinds)
    least = pages_for_sequence(groups, 24, chunk_size)
    for_snapshots = kinds.count("state") * rng.choice([0, 12, 40])
    return EngineLimits(
        page_size=page_size,
        num_pages=int(least * rng.choice([1, 1.35, 2, 8])) + for_snapshots,
        context_len=24,
        max_batch_size=rng.randint(1, 8),
        chunk_size=chunk_size,
        overlaps=rng.random() < 0.7,
        groups=groups,
    )


def random_request(rng, request_id):
    prompt_ids = prompt(rng.randint(0, 14), rng.randrange(3)) + prompt(
        rng.randint(1, 3), request_id
    )
    max_tokens = rng.randint(0, 24 - len(prompt_ids))
    request = EngineCoreRequest(
        request_id,
        prompt_ids,
        max_tokens,
        SamplingParams(seed=rng.randrange(3)),
        min_tokens=rng.choice([0, max_tokens // 2]),
        stop_ids=frozenset(rng.choice([(), (0,)])),
        num_top_logprobs=rng.choice([None, 0]),
        wants_prompt_logprobs=rng.random() < 0.25,
        salt=rng.choice([b"", b"", b"other"]),
        tenant=rng.choice("aaabc"),
        priority=rng.choice([0, 0, 0, -1, 1]),
    )
    if rng.random() < 0.25:
        return replace(request, processors=(BanPair(1, 2),))
    if rng.random() < 0.2:
        output, _ = expected_output(request)
        return replace(request, resumed_ids=tuple(output[: len(output) // 2]))
    return request


def with_random_embeddings(request, rng):
    if request.wants_prompt_logprobs or rng.random() < 0.7:
        return request
    bounds = sorted(rng.choices(range(len(request.prompt_ids) + 1), k=4))
    return embedded(request, *(span for span in (bounds[:2], bounds[2:]) if span[0] < span[1]))


def run_random_traffic(seed, kinds, has_head=False):
    rng = random.Random(seed)
    lengths = rng.choice([[1], [1], [0, 1, 2, 3]])
    limits = random_limits(rng, kinds)
    if seed % 2:
        limits = replace(limits, num_host_pages=rng.choice([1, 3, limits.num_pages, 1000]))
    adapters = {1, 2, 3, 4, 5} if seed % 3 == 0 else set()
    if adapters:
        limits = replace(limits, max_loras=rng.randint(1, 3))
    runner = FakeRunner(limits, rng, lambda: rng.choice(lengths))
    runner.failure_rate = rng.choice([0, 0, 0.03])
    requests = [random_request(rng, request_id) for request_id in range(20)]
    if adapters:
        requests = [replace(each, adapter=rng.choice([0, *adapters])) for each in requests]
    odds, error_rate = (1, 0.35) if "state" in kinds else (0.5, 0.25)
    oracle = Oracle(requests, error_rate, rng)
    if has_head:
        constrained = (replace(each, processors=(NoRepeats(),)) for each in requests[::3])
        requests[::3] = constrained
        odds, oracle = 1, DeviceOracle(runner, requests, error_rate, rng)
    speculator = Speculator(oracle, None, 8, float) if rng.random() < odds else None
    if has_head and lengths != [1]:  # The device counts one token for each sample.
        speculator.run_ahead = lambda: False
    core = EngineCore(lambda: runner, [b""] * VOCAB_SIZE, speculator, InlineExecutor(), [*adapters])
    arrivals = [with_random_embeddings(request, rng) for request in requests]
    results, cancelled = defaultdict(Result), set()

    for _ in range(5000):
        while arrivals and rng.random() < 0.4:
            core.add_request(arrivals.pop(0))
        for adapter in adapters - {request.adapter for request in arrivals}:
            adapters.remove(adapter)
            core.remove_adapter(adapter)
        if rng.random() < 0.05 and len(arrivals) < len(requests):
            cancelled.add(request_id := rng.randrange(len(requests) - len(arrivals)))
            core.abort_request(request_id)
        for update in core.step():
            assert update.request_id not in cancelled
            results[update.request_id].add(update)
        assert not any(each.num_computed for each in core._scheduler._queue.heads(len(requests)))
        if core.is_idle:
            assert astuple(core.stats)[:3] == (0, 0, 0)
            if not arrivals:
                break
    assert core.is_idle
    for request in requests:
        check(request, results[request.id], request.id in cancelled)
    return Counter(
        preemptions=core.stats.num_preemptions,
        copies=sum(len(scheduled.copies) for scheduled in runner.steps),
        hits=sum(result.start.num_cached_tokens for result in results.values() if result.start),
        cancels=len(cancelled),
        lora_loads=sum(len(scheduled.lora_loads) for scheduled in runner.steps),
        swaps_in=core.stats.num_swapped_in,
        swaps_out=core.stats.num_swapped_out,
        right_drafts=core.stats.num_accepted,
        wrong_drafts=core.stats.num_drafted - core.stats.num_accepted,
        embeddings=sum(len(row.embeddings) for scheduled in runner.steps for row in scheduled.rows),
        unverified=sum(bool(row.unverified) for each in runner.steps for row in each.rows),
    )


@pytest.mark.parametrize(
    ("block", "kinds"),
    list(
        enumerate(
            [
                *["full"] * 4,
                *["window", "window full window", "state full", "state state window"],
                *["head full", "head state full", "head window state"],
            ]
        )
    ),
)
def test_output_depends_on_nothing_but_the_request_and_no_page_leaks(
    block, kinds, caplog, monkeypatch
):
    monkeypatch.setattr(manager, "MIN_SHARED_TOKENS", 3)
    monkeypatch.setattr(host_pool, "MIN_SWAPPED_TOKENS", 2)
    monkeypatch.setattr(host_pool, "SWAP_BATCH", 2)
    rng, skips, skip_sample = random.Random(block), [], SequenceState.skip_sample
    clock = accumulate(rng.choice([0, 0, 0, 0.1]) for _ in count())  # Some masks are slow.
    monkeypatch.setattr(mask_budget, "thread_time", clock.__next__)
    monkeypatch.setattr(SequenceState, "skip_sample", lambda self: skips.append(skip_sample(self)))
    seeds = range(block * 100, block * 100 + 100)
    own, has_head = kinds.removeprefix("head").split(), kinds.startswith("head")
    seen = sum((run_random_traffic(seed, own, has_head) for seed in seeds), Counter())
    assert len(seen) == 10 + has_head
    assert min(seen.values()) > 50
    assert len(skips) > 10
    # The core retries a failed step, which must not hide the fake runner's own checks.
    assert all("MemoryError" in record.getMessage() for record in caplog.records)


def test_drafts_that_are_accepted_after_a_preemption_do_not_count_as_computed():
    """About one seed in 3,000 preempts a sequence whose right drafts are still in flight."""
    assert run_random_traffic(273, ["full", "state"], has_head=True)["preemptions"]
