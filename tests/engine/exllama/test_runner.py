"""The exllamav2 runner against transformers, stock ExLlamaV2 and the native runner."""

import json
import random
from importlib.util import find_spec

import pytest
import torch

from exserve.engine.types import EngineCoreRequest, PromptEmbeds
from tests.checkpoint.support import edit_weights, refusal
from tests.checkpoint.test_wrappers import assert_matches_its_wrapper
from tests.engine.driving import GREEDY, open_engine_core, run
from tests.engine.exllama.models import ARCHITECTURES, quantize, rewrite_as_internlm2, write_model
from tests.engine.exllama.references import (
    TOLERANCE,
    assert_agrees_with_stock,
    assert_agrees_with_transformers,
)
from tests.engine.test_decoder import assert_matches_transformers, load_reference
from tests.engine.test_golden import sample_folder  # noqa: F401
from tests.support.devices import HAS_GPU
from tests.support.families import FAMILIES, LONG_ROPE
from tests.support.gptq_packer import quantize_folder
from tests.support.tiny import write_decoded_twin, write_tiny_model

pytestmark = pytest.mark.skipif(
    not (HAS_GPU and find_spec("exllamav2")), reason="this needs a GPU and exllamav2"
)

SMALL = {"runner": "exllamav2", "device": "cuda", "chunk_size": 128, "max_batch_size": 8}


def crowd(core):
    """Streams that share a prefix and end one by one, so that each small batch size occurs.

    Returns each one's tokens, and the log-probabilities of those that it generated.
    """
    prefix = random.Random(0).choices(range(1000), k=300)
    requests = [
        EngineCoreRequest(i, (*prefix[: 150 + 29 * i], i), 12 + 8 * i, GREEDY, num_top_logprobs=0)
        for i in range(6)
    ]
    results = run(core, requests[0]) + run(core, *requests[1:])
    assert [result.error for result in results] == [None] * len(requests)
    assert results[1].start.num_cached_tokens == 150
    return [
        ([*request.prompt_ids, *result.token_ids], [score.logprob for score in result.logprobs])
        for request, result in zip(requests, results, strict=True)
    ]


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_each_architecture_matches_transformers(model_type, tmp_path):
    core = open_engine_core(write_model(tmp_path, model_type), **SMALL)
    assert core.kernel_names.startswith("exllamav2 modules")
    assert_agrees_with_transformers(crowd(core), tmp_path)


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "cohere", "granite", "starcoder2"])
def test_in_exl2_each_matches_its_decoded_weights(model_type, tmp_path):
    quantize(write_model(tmp_path / "exl2", model_type), tmp_path / "twin")
    streams = crowd(open_engine_core(tmp_path / "exl2", **SMALL))
    assert_agrees_with_transformers(streams, tmp_path / "twin")


@pytest.mark.parametrize(
    ("model_type", "is_exl2"),
    [
        ("mixtral", True),
        ("mixtral", False),
        ("cohere", True),
        ("starcoder2", False),
        ("gpt2", False),
    ],
)
def test_it_matches_stock_exllamav2(model_type, is_exl2, tmp_path):
    folder = write_model(tmp_path / "model", model_type, sliding_window=None)  # It ignores one.
    if is_exl2:
        quantize(folder, tmp_path / "twin")
    streams = crowd(open_engine_core(folder, **SMALL))
    assert_agrees_with_stock(streams, folder, has_experts=model_type == "mixtral")


def test_it_matches_the_native_runner_on_the_sample_checkpoint(sample_folder):  # noqa: F811
    cases = json.loads((sample_folder / "golden.json").read_text())
    prompts = [tuple(case["prompt_ids"]) for case in cases]
    requests = [
        EngineCoreRequest(i, ids, 48, GREEDY, num_top_logprobs=0) for i, ids in enumerate(prompts)
    ]
    results = run(open_engine_core(sample_folder, **SMALL), *requests)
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
    gaps, shortfalls = [], []
    for result, check in zip(
        results,
        run(open_engine_core(sample_folder, **SMALL | {"runner": "native"}), *checks),
        strict=True,
    ):
        for ours, native in zip(result.logprobs, check.start.prompt_logprobs[-48:], strict=True):
            gaps.append(abs(ours.logprob - native.logprob))
            shortfalls.append(native.top[0][1] - native.logprob)
    print(f"{shortfalls.count(0)} of {len(gaps)} top tokens; largest gap {max(gaps):.3f}")
    assert max(gaps) < 0.23
    assert max(shortfalls) < 0.23


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gemma3"])
def test_the_native_families_run_on_it_too(family, tmp_path):
    options = FAMILIES[family]
    folder = write_tiny_model(tmp_path / "exl2", exl2=True, **options)
    twin = write_decoded_twin(tmp_path / "twin", **options)
    assert_matches_transformers(folder, twin, "cuda", runner="exllamav2")


@pytest.mark.parametrize("family", ["mistral", "qwen2", "phi3", "gemma3"])
def test_it_keeps_the_windows_of_native_families(family, tmp_path):
    folder = write_tiny_model(tmp_path, **FAMILIES[family])
    assert_matches_transformers(folder, folder, "cuda", runner="exllamav2")


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("model_type", ["mistral3", "qwen2_vl"])
def test_it_runs_the_text_of_a_model_that_takes_images(model_type, original_format, tmp_path):
    settings = {"device": "cuda", "runner": "exllamav2"}
    assert_matches_its_wrapper(tmp_path, model_type, TOLERANCE, original_format, **settings)


def test_a_shorter_context_does_not_change_longropes_amplitude(tmp_path):
    factors = {name: LONG_ROPE[name][:24] for name in ("short_factor", "long_factor")}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    write_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=128)
    streams = crowd(open_engine_core(tmp_path, max_seq_len=512, **SMALL))
    assert_agrees_with_transformers(streams, tmp_path)


def test_gpt2_loads_as_transformers_saves_it_too(tmp_path):
    load_reference(write_model(tmp_path / "first", "gpt2")).save_pretrained(tmp_path / "saved")
    streams = crowd(open_engine_core(tmp_path / "saved", **SMALL))
    assert_agrees_with_transformers(streams, tmp_path / "saved")


def test_internlm2_matches_the_llama_that_it_respells(tmp_path):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    folder, llama = (write_tiny_model(tmp_path / name, **heads) for name in ("served", "llama"))
    rewrite_as_internlm2(folder, num_kv_heads=2)
    assert_matches_transformers(folder, llama, "cuda")


@pytest.mark.parametrize("is_v2", [False, True])
def test_it_reads_gptq(is_v2, tmp_path):
    folder = write_tiny_model(tmp_path / "gptq")
    quantize_folder(folder, tmp_path / "twin", act_order="shared", group_size=32, is_v2=is_v2)
    assert_matches_transformers(folder, tmp_path / "twin", "cuda", runner="exllamav2")


def test_exl2_loads_after_gptq_of_the_same_shapes(tmp_path):
    """ExLlamaV2 tunes a shape once in a process, so no other test may have this width."""
    width = {"intermediate_size": 448}
    gptq = write_tiny_model(tmp_path / "gptq", **width)
    quantize_folder(gptq, tmp_path / "gptq-twin", act_order="shared", group_size=32)
    open_engine_core(gptq, **SMALL)
    exl2 = write_tiny_model(tmp_path / "exl2", exl2=True, **width)
    twin = write_decoded_twin(tmp_path / "twin", **width)
    assert_matches_transformers(exl2, twin, "cuda", runner="exllamav2")


def test_two_stages_on_one_gpu_compute_what_one_does(tmp_path, monkeypatch):
    """All of a split but the copy between two cards."""
    from exserve.engine.models.exllamav2.model import ExllamaModel

    def load_in_two(checkpoint, config):
        model = ExllamaModel(checkpoint, config, [torch.device("cuda", 0)] * 2)
        assert [len(stage.layers) for stage in model._stages] == [1, 1]
        return model

    monkeypatch.setattr("exserve.engine.loading.load_exllama_model", load_in_two)
    streams = crowd(open_engine_core(write_model(tmp_path, "granite"), **SMALL))
    assert_agrees_with_transformers(streams, tmp_path)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="this needs two GPUs")
def test_a_split_over_two_gpus_matches_transformers(tmp_path):
    """With biases in EXL2, for which more is read onto the second GPU after its modules."""
    quantize(write_model(tmp_path / "exl2", "starcoder2"), tmp_path / "twin")
    core = open_engine_core(tmp_path / "exl2", gpus_per_replica=2, **SMALL)
    assert torch.cuda.current_device() == 0
    assert_agrees_with_transformers(crowd(core), tmp_path / "twin")


@pytest.mark.parametrize(
    "options", [{"cache_bits": 8}, {"speculation": {}}, {"attention": "flash-attn"}], ids=str
)
def test_the_engines_options_work_on_it(options, tmp_path):
    if "attention" in options:
        pytest.importorskip("flash_attn")
    core = open_engine_core(write_model(tmp_path, "granite"), **SMALL, **options)
    assert_agrees_with_transformers(crowd(core), tmp_path)
    assert ("speculation" in options) == (core.stats.num_drafted > 0)


def test_a_step_that_is_padded_for_cublas_matches_too(tmp_path):
    quantize(write_model(tmp_path / "exl2", "granite"), tmp_path / "twin")
    requests = [
        EngineCoreRequest(i, (i, 5, 7), 4 + i, GREEDY, num_top_logprobs=0) for i in range(50)
    ]
    results = run(
        open_engine_core(tmp_path / "exl2", runner="exllamav2", device="cuda", max_batch_size=64),
        *requests,
    )
    streams = [
        ([*request.prompt_ids, *result.token_ids], [score.logprob for score in result.logprobs])
        for request, result in zip(requests, results, strict=True)
    ]
    assert_agrees_with_transformers(streams, tmp_path / "twin")


def test_embeddings_stand_in_for_tokens(tmp_path):
    core = open_engine_core(write_model(tmp_path, "gpt2"), **SMALL)
    rows = load_reference(tmp_path).get_input_embeddings().weight[10:30].detach().numpy()
    typed = EngineCoreRequest(0, tuple(range(5, 40)), 8, GREEDY)
    filled = (*range(5, 10), *[0] * 20, *range(30, 40))
    embedded = EngineCoreRequest(
        1, filled, 8, GREEDY, embeddings=((5, PromptEmbeds(rows, b"digest")),)
    )
    first, second = run(core, typed, embedded)
    assert first.token_ids == second.token_ids
    assert len(first.token_ids) == 8


def test_a_missing_tensor_is_named(tmp_path):
    edit_weights(write_model(tmp_path, "granite"), {"model.layers.1.mlp.up_proj.weight": None})
    message = refusal(lambda: open_engine_core(tmp_path, **SMALL))
    assert "lack the tensor model.layers.1.mlp.up_proj" in message
