"""The host cache. `test_scheduling_fuzz.py` has it under random traffic."""

import random
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from transformers import AutoModelForCausalLM

from exserve.engine import loading
from exserve.engine.kv_cache.host_pool import SWAP_BATCH, HostBackedPool
from exserve.engine.kv_cache.spec import CacheGroup
from exserve.engine.kv_cache.swapping import BATCH_S, MAX_IN_FLIGHT, Swapper
from exserve.engine.runners import host_cache
from exserve.engine.runners.base import EngineLimits
from exserve.engine.scheduling.output import PageCopy, ScheduledRequest, SchedulerOutput
from exserve.engine.types import EngineCoreRequest
from exserve.errors import ModelLoadError
from tests.engine.driving import GREEDY, Result, open_engine_core, run
from tests.engine.fakes import FakeRunner, FakeStream, expected_output
from tests.engine.families import models, test_recurrent
from tests.engine.test_prefix_cache import KINDS, chat, core_on, num_prefilled, text, with_each_kind
from tests.support.devices import needs_gpu, on_each_device


def small_runner(kind="full", num_host_pages=200):
    """The device has room for one prompt of 300 tokens, and little else."""
    groups = tuple(CacheGroup(spec, 16) for spec in KINDS[kind])
    return FakeRunner(EngineLimits(16, 30, 400, 8, 64, True, groups, num_host_pages))


def evict_all(core, first_id=100):
    for request_id in first_id, first_id + 1:
        run(core, chat(request_id, text(330, request_id), 1))


def num_cached(core, request):
    (result,) = run(core, request)
    assert result.token_ids == expected_output(request)[0]
    return result.start.num_cached_tokens


@with_each_kind
@pytest.mark.parametrize(("num_host_pages", "expected"), [(0, 0), (200, 299)])
def test_an_evicted_prompt_hits_under_its_own_salt_alone(kind, num_host_pages, expected):
    core, request = core_on(small_runner(kind, num_host_pages)), chat(0, text(300, 0), 4)
    run(core, replace(request, salt=b"mine"))
    evict_all(core)
    assert num_cached(core, replace(request, id=1, salt=b"other")) == 0
    assert num_cached(core, replace(request, id=2, salt=b"mine")) == expected


def test_two_conversations_take_turns_with_a_host_that_has_room_for_one():
    core = core_on(small_runner(num_host_pages=30))
    hits = [num_cached(core, chat(turn, text(390, turn % 2), 1)) for turn in range(6)]
    assert min(hits[2:]) == 389


@pytest.mark.parametrize("is_full", [False, True])
def test_a_conversation_that_came_from_a_large_host_is_not_swapped_out_again(is_full):
    core = core_on(small_runner(num_host_pages=60))
    for number in range(100, 105) if is_full else ():
        run(core, chat(number, text(390, number), 1))
    counts = []
    for turn in range(8):
        hit = num_cached(core, chat(turn, text(390, turn % 2), 1))
        counts.append(core.stats.num_swapped_out)
    assert hit == 389
    assert counts[-1] - counts[3] <= 4  # A turn's last page is a new one.


def test_a_full_host_drops_the_end_of_a_prompt_before_its_beginning():
    core = core_on(small_runner(num_host_pages=10))
    run(core, chat(0, text(390, 0), 1), chat(1, text(390, 1), 1))
    assert 9 * 16 <= num_cached(core, chat(2, text(390, 0), 1)) < 389


def test_a_few_tokens_are_not_worth_a_swap():
    core, opening = core_on(small_runner()), (1, 2, 3)
    run(core, chat(0, (*opening, 4, 4, 4, *text(50, 0)), 1))
    evict_all(core)
    run(core, chat(1, (*opening, 5), 1))
    before = core.stats.num_swapped_in
    assert num_cached(core, chat(2, (*opening, 4, 4, 5, 5), 1)) == 3
    assert core.stats.num_swapped_in == before


def test_other_streams_go_on_while_the_choices_of_a_request_wait_for_one_swap_and_one_prefill():
    runner = small_runner()
    core, results = core_on(runner), defaultdict(Result)
    run(core, chat(0, text(160, 0), 1))
    evict_all(core)
    runner.num_swaps_a_step = lambda: 100
    requests = [EngineCoreRequest(1, (1, 2), 60)]
    requests += [chat(i, text(160, 0) + text(40, 1), 4) for i in (2, 3, 4)]

    def step(count):
        for _ in range(count):
            for output in core.step():
                results[output.request_id].add(output)

    core.add_request(requests[0])
    step(3)
    runner.steps.clear()
    runner.num_swaps_a_step = lambda: 0
    for request in requests[1:]:
        core.add_request(request)
    step(8)
    assert [[row.request_id for row in each.rows] for each in runner.steps] == [[1]] * 8
    runner.num_swaps_a_step = lambda: 100
    step(60)
    assert [results[each.id].token_ids for each in requests] == [
        expected_output(each)[0] for each in requests
    ]
    assert num_prefilled(runner) <= 41


def test_a_short_prompt_finds_its_pages_swapped_out_already():
    runner = small_runner()
    core = core_on(runner)
    runner.num_swaps_a_step = lambda: 100
    evict_all(core)
    runner.steps.clear()
    run(core, EngineCoreRequest(0, (0,) * 40, 1))
    (step,) = runner.steps
    assert step.copies
    assert not {copy.source for copy in step.copies} & set(step.rows[0].page_tables[0])


@pytest.mark.parametrize(("step_s", "expected"), [(0, 1), (1.5 * BATCH_S, 1), (3.5 * BATCH_S, 3)])
def test_a_step_launches_as_many_batches_each_way_as_end_within_it(step_s, expected):
    limits = replace(small_runner().limits, num_pages=100)
    cache = [{"page": page} for page in range(200)]
    main, to_host, to_device = (FakeStream(cache, 1) for _ in range(3))
    swapper = Swapper(limits, main, to_host, to_device)
    pairs = [(PageCopy(page, 150 + page), PageCopy(100 + page, 50 + page)) for page in range(20)]
    swapper.launch(SchedulerOutput((), sum(pairs, ())))
    for number in 1, 2:
        swapper.launch_queued(step_s)
        to_host.advance(1000)
        to_device.advance(1000)
        assert sum(each["page"] < 100 for each in cache[100:]) == number * expected
        assert sum(each["page"] >= 100 for each in cache[:100]) == number * expected


def test_a_long_hit_takes_no_page_whose_swap_out_is_the_batch_before():
    pool = HostBackedPool(64, 256, 0)

    def fill(label):
        pages = [pool.allocate() for _ in range(64)]
        for page in pages:
            pool.publish(page, bytes([label, page]) * 10)
            pool.release(page)

    fill(1)
    fill(2)
    saved = tuple(copy.target for copy in pool.take_copies())
    for page in saved:
        pool.hold(page)
    pool.swap_in(saved)
    copies = pool.take_copies()
    batches = [copies[start : start + SWAP_BATCH] for start in range(0, len(copies), SWAP_BATCH)]
    assert len(copies) == 128
    for first, second in pairwise(batches):
        assert {copy.source for copy in first}.isdisjoint(copy.target for copy in second)


def test_no_more_is_launched_until_earlier_swaps_end_or_a_step_needs_it():
    limits = replace(small_runner().limits, num_pages=100)
    cache = [{"page": page} for page in range(200)]
    main, to_host, to_device = (FakeStream(cache, 1) for _ in range(3))
    swapper = Swapper(limits, main, to_host, to_device)

    def num_moved_after(*rows, copies=()):
        swapper.launch(SchedulerOutput(rows, copies))
        swapper.launch_queued(1000)
        assert swapper.poll()
        to_device.advance(1000)
        return sum(each["page"] >= 100 for each in cache[:100])

    swaps = tuple(PageCopy(100 + page, page) for page in range(100))
    assert num_moved_after(copies=swaps) == MAX_IN_FLIGHT
    assert sorted(swapper.poll()) == list(range(MAX_IN_FLIGHT, 100))
    assert num_moved_after() == 2 * MAX_IN_FLIGHT
    assert num_moved_after(ScheduledRequest(0, 0, [0], ([99],))) == 100


@pytest.mark.parametrize("overlaps", [True, False])
def test_swaps_that_are_launched_while_a_step_runs_lose_nothing(tiny_folder, monkeypatch, overlaps):
    """The CPU's events have always ended, so here they lag as a GPU's do."""
    rng = random.Random(0)
    prefixes = [tuple(rng.choices(range(1000), k=300)) for _ in range(4)]
    requests = [EngineCoreRequest(i, (*prefixes[i % 4], i), 3 + i, GREEDY) for i in range(10)]
    expected = [each.token_ids for each in run(open_engine_core(tiny_folder), *requests)]

    def load_runner(*arguments, load=loading.load_runner, **options):
        runner = load(*arguments, **options)
        runner.limits = replace(runner.limits, overlaps=overlaps)
        return runner

    monkeypatch.setattr(loading, "load_runner", load_runner)
    monkeypatch.setattr(torch.cpu.Event, "query", lambda _: rng.random() < 0.3)
    monkeypatch.setattr(host_cache, "num_staging_pages", lambda _: 1)
    core = open_engine_core(tiny_folder, cache_tokens=768, max_batch_size=2, host_cache="16MiB")
    assert core.limits.overlaps == overlaps
    assert [each.token_ids for each in run(core, *requests)] == expected
    assert core.stats.num_swapped_in > 10


REAL_CASES = {
    "quantized": (models.settings_of("glm4"), {"cache_bits": 4}),
    "window and full": (models.settings_of("gpt_oss"), {}),
    "latent": (models.settings_of("deepseek_v3"), {}),
    "state and full": (test_recurrent.MODELS["qwen3_5"], {}),
}


@on_each_device
@pytest.mark.parametrize(("settings", "options"), REAL_CASES.values(), ids=REAL_CASES)
def test_an_evicted_conversation_gives_the_logits_of_one_that_stayed(
    settings, options, device, tmp_path
):
    models.randomized(AutoModelForCausalLM, settings).save_pretrained(tmp_path)
    options = {"device": device, "max_batch_size": 1, "chunk_size": 128, **options}
    rng, scored = random.Random(0), {"sampling": GREEDY, "num_top_logprobs": 5}
    others = [EngineCoreRequest(i, tuple(rng.choices(range(250), k=250)), 1) for i in range(2, 6)]

    def second_turn(between, **sizes):
        core = open_engine_core(tmp_path, **options, **sizes)
        (reply,) = run(core, EngineCoreRequest(0, models.PROMPT, 4, **scored))
        run(core, *between)
        prompt_ids = (*models.PROMPT, *reply.token_ids, 7, 8, 9)
        return run(core, EngineCoreRequest(1, prompt_ids, 4, **scored))[0], core.stats

    stayed, _ = second_turn([], cache_tokens=256)
    lost, _ = second_turn(others, cache_tokens=256)
    back, stats = second_turn(others, cache_tokens=256, host_cache="256MiB")
    assert lost.start.num_cached_tokens < 5
    assert back.start.num_cached_tokens == stayed.start.num_cached_tokens >= len(models.PROMPT)
    assert (back.token_ids, back.logprobs) == (stayed.token_ids, stayed.logprobs)
    assert min(stats.num_swapped_in, stats.num_swapped_out, stats.num_used_host_pages) > 0


def test_more_than_the_host_has_is_refused(tiny_folder):
    with pytest.raises(ModelLoadError, match=r"host_cache is .* the host has .* lower it"):
        open_engine_core(tiny_folder, host_cache="1000TiB")


@needs_gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_on_a_gpu_swaps_beside_a_busy_batch_never_sync_and_lose_nothing(tiny_folder):
    """fp16 may break a near tie the other way, so the CPU scores the GPU's tokens instead."""
    rng = random.Random(0)
    prefixes = [tuple(rng.choices(range(1000), k=700)) for _ in range(12)]
    requests = [
        EngineCoreRequest(i, (*rng.choice(prefixes), i), rng.randint(1, 80), GREEDY)
        for i in range(80)
    ]
    gpu = open_engine_core(tiny_folder, device="cuda", max_batch_size=4, host_cache="64MiB")
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run(gpu, *requests)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert gpu.stats.num_swapped_in > 100

    cpu, scored = open_engine_core(tiny_folder), {"wants_prompt_logprobs": True}
    for each, result in zip(requests, results, strict=True):
        token_ids = (*each.prompt_ids, *result.token_ids)
        (check,) = run(cpu, EngineCoreRequest(each.id, token_ids, 0, num_top_logprobs=1, **scored))
        logprobs = check.start.prompt_logprobs[-each.max_tokens :]
        assert max(score.top[0][1] - score.logprob for score in logprobs) < 0.2
