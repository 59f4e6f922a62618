"""Guesses change how many steps an answer takes, and nothing else."""

import random
from array import array
from dataclasses import replace

import pytest

from exserve.engine.core import EngineCore
from exserve.engine.prompt_embeds import ROW_IDS
from exserve.engine.sampling.params import SamplingParams
from exserve.engine.speculation.ngram import NGRAM_SIZES, propose_ngram
from exserve.engine.speculation.speculator import Speculator
from exserve.engine.text.tokenizer import ModelTokenizer
from exserve.engine.types import EngineCoreRequest
from exserve.errors import ModelLoadError
from exserve.request import Prompt
from tests.engine.driving import GREEDY, open_engine_core, run
from tests.engine.fakes import VOCAB_SIZE, DeviceOracle, FakeRunner, Oracle
from tests.engine.test_scheduling import ROOMY, prompt
from tests.support.devices import on_each_device
from tests.support.tiny import write_tiny_model

SAMPLINGS = [
    GREEDY,
    SamplingParams(seed=1, temperature=0.7, top_k=20, top_p=0.9),
    SamplingParams(seed=2, temperature=0.5, repetition_penalty=1.1, frequency_penalty=0.1),
]


def same_output(actual, expected):
    assert [(each.token_ids, each.finish_reason) for each in actual] == [
        (each.token_ids, each.finish_reason) for each in expected
    ]
    for ours, theirs in zip(actual, expected, strict=True):
        logprobs = [score.logprob for score in theirs.logprobs]
        assert [score.logprob for score in ours.logprobs] == pytest.approx(logprobs, abs=1e-3)


def test_lookup_leaves_a_real_models_output_as_it_is(smollm_folder):
    text = "one, two, three, four. The owl sat on the old oak tree and watched the moon. "
    ids = tuple(ModelTokenizer(smollm_folder).encode(Prompt(prompt=text * 2 + "one, two")))
    requests = [
        EngineCoreRequest(i, ids, 24 + i, each, num_top_logprobs=0)
        for i, each in enumerate(SAMPLINGS)
    ]
    core = open_engine_core(smollm_folder, speculation={})
    same_output(run(core, *requests), run(open_engine_core(smollm_folder), *requests))
    assert core.stats.num_accepted > 15


@on_each_device
@pytest.mark.parametrize("is_alike", [True, False])
def test_a_draft_model_leaves_the_output_as_it_is(tiny_folder, tmp_path, is_alike, device):
    draft = tiny_folder if is_alike else write_tiny_model(tmp_path, seed=1, num_hidden_layers=1)
    rng, settings = random.Random(0), {"device": device, "dtype": "float32", "cache_tokens": 256}
    requests = [
        EngineCoreRequest(
            i,
            tuple(rng.choices(range(1000), k=30)),
            rng.randint(40, 90),
            sampling,
            min_tokens=30,
            stop_ids=frozenset(range(0, 1000, 50)),
            num_top_logprobs=1,
        )
        for i, sampling in enumerate(SAMPLINGS * 2)
    ]
    core = open_engine_core(tiny_folder, speculation={"draft_model": str(draft)}, **settings)
    same_output(run(core, *requests), run(open_engine_core(tiny_folder, **settings), *requests))
    load = core.stats
    assert load.num_preemptions > 0
    assert load.num_drafted > 0
    # The same model draws the same tokens, even at random: it gets the same noise.
    assert (load.num_accepted > 0.9 * load.num_drafted) == is_alike


def test_a_draft_model_must_know_every_token(tiny_folder, tmp_path):
    draft = write_tiny_model(tmp_path, vocab_size=1000)
    with pytest.raises(ModelLoadError, match="draft_model knows 1,000 tokens"):
        open_engine_core(tiny_folder, speculation={"draft_model": str(draft)})


def run_with_oracle(requests, error_rate, draft_s=0.0, together=True):
    """Returns the number of drafts, the steps, and the time taken if a step takes 1 ms."""
    runner = FakeRunner(replace(ROOMY, num_pages=400, context_len=400, max_batch_size=32))
    oracle = Oracle(requests, error_rate, random.Random(0))

    def clock():
        return len(runner.steps) * 1e-3 + oracle.num_calls * draft_s

    core = EngineCore(lambda: runner, [b""] * VOCAB_SIZE, Speculator(oracle, None, 2, clock))
    for batch in [requests] if together else zip(requests):
        run(core, *batch)
    return oracle.num_calls, runner.steps, clock()


def test_right_guesses_save_steps():
    _, steps, _ = run_with_oracle([EngineCoreRequest(0, prompt(5), 100)], error_rate=0)
    assert len(steps) <= 6 + 100 // 5


def test_guesses_that_keep_failing_become_rare_and_steps_overlap_again():
    num_calls, steps, _ = run_with_oracle([EngineCoreRequest(0, prompt(5), 300)], error_rate=1)
    assert num_calls == 5
    assert sum(scheduled.rows[0].token_ids[0] < 0 for scheduled in steps) > 285


@pytest.mark.parametrize(
    ("error_rate", "draft_s", "most_ms"), [(0.6, 3e-3, 1.04), (1, 3e-3, 1.04), (0.2, 5e-4, 0.7)]
)
def test_guesses_are_made_as_far_as_they_pay(error_rate, draft_s, most_ms):
    requests = [EngineCoreRequest(i, prompt(5, i), 100) for i in range(12)]
    _, _, seconds = run_with_oracle(requests, error_rate, draft_s, together=False)
    assert seconds / 1.2 < most_ms


@pytest.mark.parametrize(("draft_s", "most_ms"), [(3e-4, 0.62), (5e-3, 1.06)])
def test_a_head_drafts_as_far_as_it_pays_and_before_the_host_reads_a_step(draft_s, most_ms):
    requests = [EngineCoreRequest(i, prompt(5, i), 300) for i in range(4)]
    runner = FakeRunner(replace(ROOMY, num_pages=400, context_len=400, max_batch_size=32))
    oracle = DeviceOracle(runner, requests, 0.3, random.Random(0))
    # The host's time passes while it waits for a step, which comes after that step's drafts.
    seconds, sample = [0.0], runner.sample

    def timed_sample(samples):
        wait, cost_s = sample(samples), 1e-3 + draft_s * runner.steps[-1].has_drafts
        return lambda: (seconds.append(seconds[-1] + cost_s), wait())[1]

    runner.sample = timed_sample
    speculator = Speculator(oracle, None, 2, lambda: seconds[-1])
    core = EngineCore(lambda: runner, [b""] * VOCAB_SIZE, speculator)
    for request in requests:
        run(core, request)
    assert seconds[-1] / 1.2 < most_ms
    drafts = [row for step in runner.steps for row in step.rows if row.draft_ids]
    assert drafts
    assert all(row.token_ids[0] < 0 for row in drafts)


def test_a_large_batch_gets_no_guesses():
    num_calls, _, _ = run_with_oracle(
        [EngineCoreRequest(i, prompt(2, i), 30) for i in range(3)], error_rate=0
    )
    assert num_calls == 0


def plain_guess(ids, count):
    for size in NGRAM_SIZES:
        for end in reversed(range(size, len(ids))):
            if ids[end - size : end] == ids[-size:]:
                return (ids[end:] * count)[:count]
    return []


def test_lookup_continues_the_latest_of_the_longest_matches():
    rng = random.Random(0)
    for _ in range(500):
        # These ids' bytes also match between tokens.
        ids = rng.choices([0, 1, 256, 65536], k=rng.randint(1, 40))
        assert propose_ngram(array("i", ids), 5) == plain_guess(ids, 5)


def test_lookup_never_guesses_an_embeddings_row():
    assert propose_ngram(array("i", [1, 2, 3, ROW_IDS[0], 4, 1, 2]), 5) == [3]
