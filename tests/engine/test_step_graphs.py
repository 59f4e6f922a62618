"""The head and the sampler inside graphs. Without a GPU, a replay is a call into fixed tensors."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from exserve.config import ModelConfig
from exserve.engine import loading
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.models.decoder import Decoder
from exserve.engine.runners import cuda_graphs, model_runner
from exserve.engine.runners.base import SamplingMetadata
from exserve.engine.runners.input_batch import BatchShape
from exserve.engine.sampling.params import SamplingParams
from exserve.engine.sampling.sampler import SamplerGraph
from exserve.engine.scheduling.output import ScheduledRequest, SchedulerOutput
from exserve.engine.types import EngineCoreRequest
from exserve.kernels import reference
from exserve.kernels.backend import Backend
from tests.engine.driving import open_engine_core, run
from tests.support.devices import HAS_GPU

DEVICE = "cuda" if HAS_GPU else "cpu"


class CallingPool:
    def capture(self, launch):
        results = launch()

        def replay():
            for fixed, new in zip(results or (), launch() or (), strict=True):
                if fixed is not None:
                    fixed.copy_(new)

        return replay, results


def attend_with_padding(queries, cache, batch, *more):
    """The reference takes no empty rows."""
    output, count = torch.zeros_like(queries), int(batch.seq_lens.count_nonzero())
    if count:
        batch = replace(batch, seq_lens=batch.seq_lens[:count])
        real = reference.attend(queries, cache, batch, *more)
        output[: len(real)] = real
    return output


@pytest.fixture
def open_core(tiny_folder, monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(cuda_graphs, "GraphPool", CallingPool)
        monkeypatch.setattr(Decoder, "wants_graph", lambda *_: True)
        monkeypatch.setattr(
            loading, "select_backend", lambda *_: Backend(attend=attend_with_padding)
        )
        shapes = cuda_graphs.graph_shapes
        monkeypatch.setattr(model_runner, "graph_shapes", lambda limits, *_: shapes(limits, False))
    return lambda: open_engine_core(tiny_folder, device=DEVICE, max_batch_size=8, chunk_size=64)


def test_graphs_sample_what_launches_do(open_core, monkeypatch):
    """Five rows are padded to eight, a row with a bias keeps out of the graph, and rows end."""
    samplings = [
        SamplingParams(1, temperature=0.8, top_k=50, top_p=0.9),
        SamplingParams(2, temperature=0),
        SamplingParams(3, temperature=2, min_p=0.1),
        SamplingParams(4, logit_bias=((5, 4.0),)),
        SamplingParams(5),
    ]
    requests = [
        EngineCoreRequest(index, (index + 3, 7, 9), length, sampling)
        for index, (sampling, length) in enumerate(zip(samplings, (9, 12, 14, 3, 6), strict=True))
    ]
    requests[2] = replace(requests[2], num_top_logprobs=2)
    graphed, eager, counts, replay = open_core(), open_core(), [], SamplerGraph.replay
    eager._runner._sampler_graphs.clear()

    def counting(self, settings, keys):
        counts.append(len(keys))
        return replay(self, settings, keys)

    monkeypatch.setattr(SamplerGraph, "replay", counting)
    for ours, theirs in zip(run(graphed, *requests), run(eager, *requests), strict=True):
        assert (ours.token_ids, ours.logprobs) == (theirs.token_ids, theirs.logprobs)
    assert {1, 2, 3, 4} <= set(counts)


def decode(runner, num_rows):
    rows = (ScheduledRequest(i, 0, [i + 3], ((i,),)) for i in range(num_rows))
    runner.forward(SchedulerOutput(tuple(rows), ()))


def test_a_graph_s_logits_are_the_head_s(open_core, monkeypatch):
    graphed = open_core()._runner
    eager = open_core()._runner
    monkeypatch.setattr(eager._graphs, "fit", lambda _: None)
    for num_rows in 1, 5, 8:
        decode(graphed, num_rows)
        decode(eager, num_rows)
        assert graphed._sampler_graph
        assert not eager._sampler_graph
        torch.testing.assert_close(graphed._logits[:num_rows], eager._logits, atol=1e-2, rtol=1e-2)


def test_a_replay_leaves_unread_tokens_alone(open_core):
    runner = open_core()._runner
    decode(runner, 5)

    def sample(seed):
        sampling = SamplingParams(seed, temperature=5)
        return runner.sample(
            [SamplingMetadata(row, sampling, [0] * (row + 1), 1) for row in range(5)]
        )

    expected = [sample(seed)().sampled for seed in (1, 2)]
    assert expected[0] != expected[1]
    assert [wait().sampled for wait in [sample(1), sample(2)]] == expected


def test_the_warm_up_has_steps_as_long_as_several_prompts_make(tiny_folder, monkeypatch):
    settings = {"device": "cpu", "max_seq_len": 256, "chunk_size": 1100, "max_batch_size": 8}
    runner, sizes = open_engine_core(tiny_folder, **settings)._runner, set()
    forward = runner.forward

    def counting(scheduled):
        sizes.add(sum(len(row.token_ids) for row in scheduled.rows))
        forward(scheduled)

    monkeypatch.setattr(runner, "forward", counting)
    model_runner.warm_up(runner)
    assert {size for size in sizes if size > 256} == {513, 1024, 1100}


def test_a_dropped_runner_frees_its_cache_without_a_collection(tiny_folder):
    config = ModelConfig(model="m", device=DEVICE, cache_tokens=256, max_batch_size=2)
    gc.disable()
    try:
        runner = weakref.ref(loading.load_runner(Checkpoint.open(tiny_folder), config, 1024))
        assert runner() is None
    finally:
        gc.enable()


def test_a_graph_that_is_captured_later_gives_the_same_logits(open_core):
    runner, shape = open_core()._runner, BatchShape(4, 4, 4, 0)
    decode(runner, 4)
    first, expected = runner._logits, runner._logits.clone()
    with torch.inference_mode():
        runner._capture(shape)()
    decode(runner, 4)
    assert runner._logits is not first
    assert torch.equal(runner._logits, expected)
