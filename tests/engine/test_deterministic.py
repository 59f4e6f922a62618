"""With `deterministic`, a request's logprobs have the same bits however it is served."""

import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from exserve.engine.runners.base import SamplingMetadata
from exserve.engine.runners.transfer import mark
from exserve.engine.sampling.params import SamplingParams
from exserve.engine.sampling.sampler import PendingSamples
from exserve.engine.speculation.ngram import NgramProposer
from exserve.engine.types import EngineCoreRequest
from exserve.errors import ModelLoadError
from exserve.kernels import reference
from tests.engine.driving import open_engine_core, run
from tests.engine.families import test_recurrent as recurrent
from tests.engine.families.models import assert_small, build_model, load_model, logprob_errors
from tests.engine.lora.writing import open_adapted, write_adapter
from tests.support.devices import needs_gpu, on_each_device
from tests.support.gptq_packer import quantize_folder
from tests.support.tiny import write_tiny_model

SAMPLING = SamplingParams(seed=3, temperature=0.8, top_k=50, top_p=0.9)
WIDE = {"hidden_size": 384, "head_dim": 128, "intermediate_size": 328}
"""Several segments on a GPU, and on the CPU rows that end within a vector."""


def write_model(name, folder, twin):
    """Returns transformers' model with the same weights."""
    if name == "gptq":
        quantize_folder(write_tiny_model(folder, **WIDE | {"intermediate_size": 320}), twin)
        return load_model(twin)
    if name in recurrent.MODELS:
        model = recurrent.build(AutoModelForCausalLM, recurrent.MODELS[name] | {"hidden_size": 384})
    else:
        model = build_model(name, **WIDE if name == "qwen2_moe" else {})
    model.save_pretrained(folder)
    return model


def request(number, prompt, max_tokens=12, **fields):
    fields = {"num_top_logprobs": 5, "salt": b"%d" % number} | fields
    return EngineCoreRequest(number, tuple(prompt), max_tokens, SAMPLING, **fields)


def tokens(count, seed):
    return random.Random(seed).choices(range(10, 250), k=count)


def output(result, start=0):
    assert result.error is None
    return result.token_ids[start:], result.logprobs[start:]


@pytest.mark.parametrize(
    ("name", "device", "settings"),
    [
        *((name, "cpu", {}) for name in ("qwen3_5_moe", "nemotron_h", "gemma4_e")),
        ("gptq", "cpu", {"max_batch_size": 256}),
        ("qwen2_moe", "cpu", {"cache_bits": 8}),
        pytest.param("gptq", "cuda", {"max_batch_size": 256}, marks=needs_gpu),
        pytest.param("qwen3_5_moe", "cuda", {"dtype": "float16"}, marks=needs_gpu),
    ],
)
def test_logprobs_are_equal_however_a_request_is_served(
    name, device, settings, tmp_path, monkeypatch
):
    folder = tmp_path / "model"
    model = write_model(name, folder, tmp_path / "twin")
    settings = {"device": device, "deterministic": True, "max_batch_size": 8} | settings
    core = open_engine_core(folder, chunk_size=1024, cache_tokens=2**15, **settings)
    prompt = tokens(45 if device == "cpu" else 300, 0)
    (alone,) = run(core, request(0, prompt))
    if "cache_bits" not in settings:
        (scored,) = run(core, request(99, prompt[:150], wants_prompt_logprobs=True))
        errors = logprob_errors(model, prompt[:150], scored)
        assert_small(errors, "float32" if device == "cpu" else "float16")

    (hit,) = run(core, request(1, prompt, salt=b"0"))
    assert hit.start.num_cached_tokens > 0
    assert output(hit) == output(alone), "on a hit of the prompt"
    sent = tuple(alone.token_ids[:7])
    (resumed,) = run(core, request(2, prompt, resumed_ids=sent))
    assert output(resumed) == output(alone, 7), "after a failover"
    run(core, request(3, prompt, 6))
    (hit,) = run(core, request(4, [*prompt, *sent], 5, salt=b"3"))
    assert hit.start.num_cached_tokens > len(prompt)
    assert output(hit) == output(alone, 7), "on a hit of generated tokens"
    (scored,) = run(core, request(5, [*prompt, *alone.token_ids], 0, wants_prompt_logprobs=True))
    assert list(scored.start.prompt_logprobs[-12:]) == alone.logprobs, "as a prompt"

    others = [
        request(10 + i, tokens(len(prompt) if i == 0 else 2, i + 1), 4, num_top_logprobs=i % 9)
        for i in range(settings["max_batch_size"] - 1)
    ]
    others[1] = replace(others[1], sampling=SamplingParams(presence_penalty=1.0))
    crowded = run(core, others[0], request(6, prompt), *others[1:])[1]
    assert output(crowded) == output(alone), "in a full batch"

    def propose(self, counts):
        """Three right tokens, and then a wrong one."""
        answer = [*prompt, *alone.token_ids]
        return [[*answer[len(each.token_ids) :][:3], 5][:count] for each, count in counts.items()]

    monkeypatch.setattr(NgramProposer, "can_propose", lambda *_: True)
    monkeypatch.setattr(NgramProposer, "propose", propose)
    settings |= {"max_batch_size": 8, "chunk_size": 19, "speculation": {}}
    core = open_engine_core(folder, cache_tokens=4096, **settings)
    assert output(*run(core, request(0, prompt))) == output(alone), "in chunks, with drafts"
    assert core.stats.num_accepted > 0

    core.add_request(request(1, prompt, priority=1))
    outputs = []
    while sum(len(each.token_ids) for each in outputs) < 2:
        outputs += core.step()
    for i in range(8):
        core.add_request(request(10 + i, tokens(2, i), 2))
    while not core.is_idle:
        outputs += [each for each in core.step() if each.request_id == 1]
    assert core.stats.num_preemptions > 0
    assert [each for piece in outputs for each in piece.logprobs] == alone.logprobs, "preempted"


def test_an_adapter_gives_the_same_bits_in_any_slot_and_company(tiny_folder, tmp_path):
    adapters = [write_adapter(tmp_path / str(i), tiny_folder, rank=20, seed=i) for i in range(2)]
    requests = [request(i, tokens(20, 0), adapter=i) for i in (2, 1, 0)]
    core = open_adapted(tiny_folder, adapters, deterministic=True)
    alone = [output(*run(core, each)) for each in reversed(requests)][::-1]
    assert alone[0] != alone[1] != alone[2]
    core = open_adapted(tiny_folder, adapters, deterministic=True)
    assert [output(each) for each in run(core, *requests)] == alone
    (plain,) = run(open_adapted(tiny_folder, adapters), requests[0])
    expected = [each.logprob for each in plain.logprobs]
    assert [each.logprob for each in alone[0][1]] == pytest.approx(expected, abs=1e-3)


@on_each_device
def test_a_row_is_sampled_alike_at_any_place_of_any_batch(device):
    """The vocabulary is odd, as Qwen's is, and many logits tie."""
    kernel = reference.sample
    if device == "cuda":
        from exserve.kernels.sampling import sample as kernel
    row = (3 * torch.randn(50_001, generator=torch.Generator().manual_seed(0))).round().half()
    sampling = replace(SAMPLING, top_k=0, typical=0.9)

    def sampled(nums_top):
        metadata = [
            SamplingMetadata(i, sampling, [1], 1, num_top_logprobs=count)
            for i, count in enumerate(nums_top)
        ]
        pending = PendingSamples(
            row.repeat(len(metadata), 1).to(device), metadata, kernel, is_invariant=True
        )
        mark(torch.device(device))()
        return pending.read()

    (alone,) = sampled([5])
    likeliest = row.sort(descending=True, stable=True).indices[:5].tolist()
    assert [token_id for token_id, _ in alone.logprobs[0].top] == likeliest
    assert sampled([20, 5, 5, 5])[1:] == [alone] * 3


def test_latent_attention_is_refused(tmp_path):
    build_model("deepseek_v3").save_pretrained(tmp_path)
    with pytest.raises(ModelLoadError, match="does not support latent attention"):
        open_engine_core(tmp_path, deterministic=True)


def test_an_architecture_of_another_runner_is_refused(tmp_path):
    write_tiny_model(tmp_path, model_type="helium", architectures=None, head_dim=64)
    with pytest.raises(ModelLoadError, match="needs the native runner"):
        open_engine_core(tmp_path, deterministic=True)
