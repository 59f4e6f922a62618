"""What each kind of cache computes again, and what it holds, over the fake runner."""

import random
from dataclasses import replace

import pytest
import torch

from exserve.engine.core import EngineCore
from exserve.engine.kv_cache.full_attention import FullAttentionSpec
from exserve.engine.kv_cache.recurrent_state import RecurrentStateSpec
from exserve.engine.kv_cache.sliding_window import SlidingWindowSpec
from exserve.engine.kv_cache.spec import CacheGroup
from exserve.engine.kv_cache.storage import KVCacheLayout
from exserve.engine.models.registry import parse_architecture
from exserve.engine.runners.base import EngineLimits, RunnerOutput, SamplerOutput
from exserve.engine.sampling.params import SamplingParams
from exserve.engine.speculation.speculator import Speculator
from exserve.engine.types import EngineCoreRequest
from exserve.kernels.backend import Backend
from tests.engine.driving import run
from tests.engine.fakes import VOCAB_SIZE, DeviceOracle, FakeRunner, Oracle, expected_output

END = 0
FULL, STATE = FullAttentionSpec(1, 1), RecurrentStateSpec(1, max_drafts=4)
KINDS = {
    "full": [FULL],
    "window": [SlidingWindowSpec(1, 1, 20), FULL],
    "state": [STATE, STATE, FULL],
}
with_each_kind = pytest.mark.parametrize("kind", KINDS)


def runner_of(kind, overlaps=True):
    groups = tuple(CacheGroup(spec, 16) for spec in KINDS[kind])
    return FakeRunner(EngineLimits(16, 600, 1024, 32, 600, overlaps, groups))


def core_on(runner, speculator=None):
    return EngineCore(lambda: runner, [b""] * VOCAB_SIZE, speculator)


def text(length, seed):
    return tuple(random.Random(seed).choices(range(1, VOCAB_SIZE), k=length))


def chat(request_id, prompt_ids, max_tokens=40):
    settings = {"min_tokens": min(20, max_tokens), "stop_ids": frozenset({END})}
    sampling = SamplingParams(seed=request_id)
    return EngineCoreRequest(request_id, prompt_ids, max_tokens, sampling, **settings)


def num_prefilled(runner):
    rows = (row for step in runner.steps for row in step.rows)
    return sum(len(row.token_ids) for row in rows if len(row.token_ids) > 1)


@with_each_kind
def test_the_choices_of_one_request_are_prefilled_once(kind):
    runner = runner_of(kind)
    requests = [chat(request_id, text(512, 0), 4) for request_id in range(8)]
    results = run(core_on(runner), *requests)
    assert num_prefilled(runner) == 512
    assert [each.token_ids for each in results] == [expected_output(each)[0] for each in requests]


def test_a_prompt_that_waits_for_its_twin_holds_up_no_other():
    runner = runner_of("full")
    run(core_on(runner), *(chat(i, text(100, i // 2), 1) for i in range(6)))
    assert [[row.request_id for row in step.rows] for step in runner.steps] == [
        [0, 2, 4],
        [1, 3, 5],
    ]


@with_each_kind
@pytest.mark.parametrize("together", [True, False])
def test_a_shared_system_prompt_is_computed_once(kind, together):
    core, system = core_on(runner_of(kind)), (*text(200, 0), END)
    requests = [chat(i, (*system, i + 1, *text(30, i), END, 1, 2), 2) for i in range(4)]
    results = run(core, *requests) if together else [run(core, each)[0] for each in requests]
    assert [each.start.num_cached_tokens for each in results] == [0, 201, 201, 201]


def test_a_state_is_kept_where_two_prompts_part():
    core = core_on(runner_of("state"))
    requests = [chat(i, (*text(100, 0), i + 1, *text(30, i)), 2) for i in range(3)]
    assert [run(core, each)[0].start.num_cached_tokens for each in requests] == [0, 0, 100]


def test_a_long_prompt_has_states_at_intervals():
    runner = FakeRunner(replace(runner_of("state").limits, chunk_size=50))
    core, prompt = core_on(runner), text(500, 0)
    run(core, chat(0, prompt, 1))
    assert run(core, chat(1, prompt[:330], 1))[0].start.num_cached_tokens == 300


@with_each_kind
@pytest.mark.parametrize("overlaps", [True, False])
@pytest.mark.parametrize("drafter", [None, "host", "device"])
@pytest.mark.parametrize("keeps_reply", [True, False])
def test_a_chat_recomputes_at_most_its_last_turn(kind, overlaps, drafter, keeps_reply):
    opening, history, requests = (1, 2, 3), (*text(60, 0), END), []
    for turn in range(4):
        requests.append(chat(turn, (*history, *opening)))
        reply = tuple(expected_output(requests[-1])[0])
        kept = (*opening, *reply) if keeps_reply else (1, 2, 4, *reply[10:])
        history = (*history, *kept, *text(9, turn), END)
    runner, guesses = runner_of(kind, overlaps), (requests, 0.2, random.Random(0))
    oracle = DeviceOracle(runner, *guesses) if drafter == "device" else Oracle(*guesses)
    core = core_on(runner, drafter and Speculator(oracle, None, 8, float))
    least = 0
    for request in requests:
        (result,) = run(core, request)
        assert result.token_ids == expected_output(request)[0]
        assert result.start.num_cached_tokens >= least
        least = len(request.prompt_ids) + (len(result.token_ids) - 1 if keeps_reply else -3)
    assert (core.stats.num_accepted > 0) == bool(drafter)


class ModellessRunner(FakeRunner):
    def forward(self, scheduled):
        pass

    def sample(self, samples):
        return lambda: RunnerOutput([SamplerOutput((1,))] * len(samples), {})


def test_gemma_3_at_32k_tokens_holds_less_than_a_third():
    config = {"model_type": "gemma3_text", "num_hidden_layers": 62, "sliding_window": 1024}
    specs, meta = parse_architecture(config).kv_cache_specs, torch.device("meta")
    layout, without_windows = (
        KVCacheLayout(each, [meta] * 62, Backend(page_size=64), torch.half)
        for each in (specs, [FullAttentionSpec(4, 256)] * 62)
    )
    core = core_on(ModellessRunner(EngineLimits(64, 4000, 2**15, 8, 4096, True, layout.groups)))
    core.add_request(EngineCoreRequest(0, text(2**15 - 8, 0), 8))
    held = []
    while not core.is_idle:
        core.step()
        held.append(core.stats.num_used_pages * layout.page_bytes[meta])
    whole = 2**15 // 64 * without_windows.page_bytes[meta]
    assert max(held) < whole / 3
    assert held[-3] < whole / 5
