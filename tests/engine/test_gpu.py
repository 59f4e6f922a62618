"""What only a GPU does: graphs, and steps that overlap."""

import random
from dataclasses import replace

import pytest
import torch

from exserve.config import ModelConfig
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.loading import load_decoder
from exserve.engine.runners.base import EngineLimits
from exserve.engine.runners.cuda_graphs import CudaGraphs, graph_shapes
from exserve.engine.runners.input_batch import BatchShape, InputBatch
from exserve.engine.runners.memory import LONG_GRAPH_SIZES, Savings
from exserve.engine.sampling.params import SamplingParams
from exserve.engine.scheduling.output import ScheduledRequest
from exserve.engine.types import EngineCoreRequest
from tests.engine.driving import GREEDY, open_engine_core, run
from tests.support.devices import HAS_GPU, needs_gpu, relative_error, with_each_kernel_set
from tests.support.tiny import write_tiny_model

pytestmark = needs_gpu


@pytest.fixture(scope="module")
def exl2_folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("exl2"), exl2=True)


def rows_for(shape, page_size, rng):
    """A random batch that the shape holds: as full as it can be, or a little less."""
    num_prefills = rng.randint(1 + (shape.num_tokens > 512), 3) if shape.num_prefills else 0
    num_decodes = min(
        shape.num_decodes, shape.num_rows - num_prefills, shape.num_tokens - 2 * num_prefills
    )
    counts = [1] * max(num_decodes - rng.randint(0, 1), 1)
    counts += [(shape.num_tokens - len(counts)) // max(num_prefills, 1)] * num_prefills
    width = 768 // page_size
    return [
        ScheduledRequest(
            0,
            rng.randrange(256),
            rng.choices(range(1000), k=count),
            (tuple(range(i * width, (i + 1) * width)),),
        )
        for i, count in enumerate(counts)
    ]


@with_each_kernel_set
@torch.inference_mode()
def test_a_replay_equals_eager_execution_at_every_size(exl2_folder, kernel_set):
    device, checkpoint, rng = torch.device("cuda"), Checkpoint.open(exl2_folder), random.Random(0)
    config = ModelConfig(model="tiny", **kernel_set)
    decoder = load_decoder(checkpoint, config)
    backend, layout = decoder.backend, decoder.cache_layout
    limits = EngineLimits(backend.page_size, 256 * 768 // backend.page_size, 2048, 256, 8192, True)
    limits = replace(limits, long_graph_sizes=LONG_GRAPH_SIZES)
    inputs = InputBatch(limits, layout.kernel_pages, device)
    shapes = graph_shapes(limits, backend.captures_prefills)
    caches = [layout.allocate(limits.num_pages) for _ in range(2)]
    memory, eager_memory = (each.memory[decoder.device].view(torch.half) for each in caches)
    before = memory.normal_().clone()
    graphs = CudaGraphs(lambda batch: decoder(batch, caches[0].layers), inputs, shapes)
    assert torch.equal(memory, before)

    def eager(batch):
        eager_memory.copy_(before)
        return decoder(batch, caches[1].layers)

    def changed_heads(after):
        return (after != before).view(-1, 64).any(-1)

    for shape in shapes * 2:
        rows = rows_for(shape, backend.page_size, rng)
        assert shape.holds(BatchShape.of(rows))
        memory.copy_(before)
        padded = eager(inputs.write(rows, shape))
        unpadded = eager(inputs.write(rows))
        inputs.write(rows, shape)
        replayed = graphs.replay(shape)[: len(unpadded)]
        assert relative_error(replayed, unpadded) < 1e-2
        assert torch.equal(changed_heads(memory), changed_heads(eager_memory))
        # exllamav2 adds with atomics, in an order that varies.
        assert backend.matmul_name == "exllamav2" or torch.equal(replayed, padded[: len(unpadded)])


@pytest.mark.skipif(HAS_GPU and torch.cuda.get_device_capability() < (8, 9), reason="no FP8")
def test_long_graphs_with_8_bit_activations_score_a_prompt_as_launches_do(exl2_folder, monkeypatch):
    def scores():
        settings = {"activation_bits": 8, "max_batch_size": 8, "chunk_size": 8192}
        core = open_engine_core(exl2_folder, vocab_size=1000, device="cuda", **settings)
        rng = random.Random(0)
        prompts = [tuple(rng.choices(range(1000), k=300)) for _ in range(7)]
        requests = (
            EngineCoreRequest(i, each, 0, wants_prompt_logprobs=True)
            for i, each in enumerate(prompts)
        )
        results = run(core, *requests)
        return torch.tensor([[s.logprob for s in each.start.prompt_logprobs] for each in results])

    shapes, replay = [], CudaGraphs.replay
    monkeypatch.setattr("exserve.engine.runners.memory.LARGE_GPU_BYTES", 0)
    monkeypatch.setattr(CudaGraphs, "replay", lambda *a: shapes.append(a[1]) or replay(*a))
    graphed = scores()
    assert shapes[-1].num_tokens == 2304
    monkeypatch.setattr(CudaGraphs, "fit", lambda *_: None)
    assert relative_error(graphed, scores()) < 1e-2


def test_embeddings_in_host_memory_change_nothing(exl2_folder, monkeypatch):
    def generate():
        core = open_engine_core(exl2_folder, vocab_size=1000, device="cuda", max_batch_size=2)
        return run(core, EngineCoreRequest(0, tuple(range(70)), 20, GREEDY))[0].token_ids

    expected = generate()
    monkeypatch.setattr(Savings, "choose", lambda *_: Savings(offloads_embeddings=True))
    assert generate() == expected


def test_no_request_waits_for_a_compiler(exl2_folder):
    from triton import knobs

    core = open_engine_core(exl2_folder, vocab_size=1000, device="cuda", cache_tokens=2**17)
    rng, compiled = random.Random(0), []
    with knobs.runtime.scope():
        knobs.runtime.jit_cache_hook = lambda **details: compiled.append(details["repr"])
        for count in (1, 2, 7, 30, 70, 250):
            requests = [
                EngineCoreRequest(
                    1000 * count + index,
                    tuple(rng.choices(range(1000), k=rng.choice([1, 9, 40, 100, 700]))),
                    rng.randint(1, 30),
                    SamplingParams(presence_penalty=rng.random() < 0.02),
                    wants_prompt_logprobs=rng.random() < 0.2,
                )
                for index in range(count)
            ]
            run(core, *requests)
    assert compiled == []


@with_each_kernel_set
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_launching_never_waits_for_the_device(exl2_folder, kernel_set):
    """torch raises on any hidden sync. The step's one wait is on an event, which it allows."""
    core = open_engine_core(
        exl2_folder, device="cuda", chunk_size=64, max_batch_size=4, **kernel_set
    )
    assert core.limits.overlaps
    sampling = SamplingParams(top_k=5, top_p=0.9, repetition_penalty=1.2, logit_bias=((3, 1.0),))
    plain = EngineCoreRequest(0, tuple(range(100)), 10)
    requests = [
        plain,
        replace(plain, id=1, sampling=sampling, min_tokens=3, stop_ids=frozenset({2})),
    ]
    requests += [replace(plain, id=2, num_top_logprobs=3, wants_prompt_logprobs=True)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run(core, *requests)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [result.error for result in results] == [None] * 3


@with_each_kernel_set
def test_crowded_overlapping_streams_stay_true_to_the_cpu(exl2_folder, kernel_set):
    """fp16 may break a near tie the other way, so the CPU scores the GPU's tokens instead."""
    prefix = tuple(random.Random(0).choices(range(1000), k=400))
    requests = [EngineCoreRequest(i, (*prefix[: 100 + 13 * i], i), 200, GREEDY) for i in range(20)]
    gpu = open_engine_core(
        exl2_folder, device="cuda", cache_tokens=2048, chunk_size=200, **kernel_set
    )
    results = run(gpu, *requests)
    assert gpu.stats.num_preemptions > 0

    checks = [
        EngineCoreRequest(
            request.id,
            (*request.prompt_ids, *result.token_ids),
            0,
            num_top_logprobs=1,
            wants_prompt_logprobs=True,
        )
        for request, result in zip(requests, results, strict=True)
    ]
    for result, check in zip(results, run(open_engine_core(exl2_folder), *checks), strict=True):
        assert len(result.token_ids) == 200
        assert max(s.top[0][1] - s.logprob for s in check.start.prompt_logprobs[-200:]) < 0.2
