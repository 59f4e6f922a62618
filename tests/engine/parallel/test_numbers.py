"""Sharded models against transformers, or against one rank. The cases share their ranks."""

import random
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from exserve.engine import loading
from exserve.engine.checkpoint.adapter import LoraAdapter
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.parallel.ranks import Ranks
from exserve.engine.sampling.params import SamplingParams
from exserve.engine.types import EngineCoreRequest, PromptEmbeds
from exserve.errors import ModelLoadError
from tests.checkpoint.support import edit_weights
from tests.engine.driving import GREEDY, open_engine_core, run
from tests.engine.exllama.models import quantize
from tests.engine.families import test_recurrent as recurrent
from tests.engine.families.models import (
    MODELS,
    PROMPT,
    assert_small,
    build_model,
    load_model,
    logprob_errors,
)
from tests.engine.formats import test_formats, test_online
from tests.engine.formats.writing import compress_folder, scheme_of
from tests.engine.lora.writing import (
    add_later,
    open_adapted,
    write_adapter,
    write_base,
    write_merged,
)
from tests.engine.parallel.overlapping import load_overlapping
from tests.engine.test_exl3 import dense_model, kinds_for
from tests.engine.test_speculation import same_output
from tests.support.devices import needs_gpu
from tests.support.exl3 import write_exl3
from tests.support.families import FAMILIES
from tests.support.gptq_packer import quantize_folder
from tests.support.tiny import write_tiny_model

HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64}
FEW_KV_HEADS = HEADS | {"num_key_value_heads": 1}
RECURRENT_HEADS = {
    "qwen": {"linear_num_key_heads": 4, "linear_num_value_heads": 8},
    "nemo": {"n_groups": 4, "mamba_num_heads": 32},
}
EXL3_SIZES = {"head_dim": 128, "hidden_size": 192, "intermediate_size": 600, "vocab_size": 700}
"""Each rank gets whole blocks but the last, and all but the heads are padded."""
SCORED = {"num_top_logprobs": 0, "wants_prompt_logprobs": True}


@pytest.fixture(
    scope="module",
    params=[("cpu", 4), pytest.param(("cuda", 2), marks=needs_gpu)],
    ids=lambda param: "{1} on {0}".format(*param),
)
def sharded(request):
    """Settings for a core. Two GPUs use NCCL and CUDA graphs; ranks on one card use gloo."""
    device, size = request.param
    ranks = Ranks(size, device, on_failure=lambda reason: ranks.kill())
    dtype = "float32" if device == "cpu" else "float16"
    yield {"ranks": ranks, "tensor_parallel": size, "device": device, "dtype": dtype}
    ranks.close()


def build(name, **changes):
    if name in MODELS:
        return build_model(name, num_attention_heads=4, **changes)
    settings = recurrent.MODELS[name] | RECURRENT_HEADS[name[:4]] | changes
    # With the usual seed two of its experts are within 0.0004 for one token, a tie in 16 bits.
    return recurrent.build(AutoModelForCausalLM, settings, 2 if name == "nemotron_latent" else 0)


def check(folder, model, sharded):
    """Two chunks and two decodes, since each step costs gloo dozens of thread switches."""
    core = open_engine_core(folder, chunk_size=64, max_batch_size=2, **sharded)
    (result,) = run(core, EngineCoreRequest(0, PROMPT[:70], 3, GREEDY, **SCORED))
    assert_small(logprob_errors(model, PROMPT[:70], result), sharded["dtype"])


def alone(sharded):
    return {"device": sharded["device"], "dtype": "float32"}


def requests(count, **fields):
    rng = random.Random(0)
    prompts = [tuple(rng.choices(range(1000), k=20)) * 3 for _ in range(count)]
    samplings = [SamplingParams(seed=i, temperature=0.5) if i % 2 else GREEDY for i in range(count)]
    return [
        EngineCoreRequest(i, prompt, 6 + i, sampling, num_top_logprobs=0, **fields)
        for i, (prompt, sampling) in enumerate(zip(prompts, samplings, strict=True))
    ]


@pytest.mark.parametrize(
    "name",
    [
        "granitemoe",
        "gpt_oss",
        "moonlight",
        "gemma4_moe",
        "gemma4_e",
        "qwen3_5",
        "qwen3_next",
        "nemotron_h",
    ],
)
def test_each_kind_of_layer_matches_transformers(sharded, name, tmp_path):
    model = build(name)
    model.save_pretrained(tmp_path)
    check(tmp_path, model, sharded)


def test_channels_and_a_vocabulary_that_do_not_divide(sharded, tmp_path):
    sizes = HEADS | {"vocab_size": 1003, "intermediate_size": 100}
    write_tiny_model(tmp_path, **FAMILIES["gemma2"] | sizes)
    check(tmp_path, load_model(tmp_path), sharded)


@pytest.mark.parametrize(
    ("format_", "options"),
    [
        ("plain", FEW_KV_HEADS | {"attention_bias": True, "mlp_bias": True}),
        ("exl2", HEADS | {"vocab_size": 1003, "mlp_bias": True}),
        ("exl2", FAMILIES["qwen3"] | FEW_KV_HEADS),
        ("gptq", {"model_type": "phi3", "architectures": None, "pad_token_id": 0} | HEADS),
    ],
)
def test_each_format_with_and_without_an_adapter(sharded, format_, options, tmp_path):
    """Both quantized formats have act-order."""
    folder, plain = write_base(tmp_path, format_, **options)
    assert_adapts(folder, plain, ("_proj", "lm_head"), sharded, tmp_path)


@pytest.mark.parametrize(
    ("name", "format_", "targets"),
    [
        ("qwen2_moe", "exl2", ("q_proj", "shared_expert.up_proj", "shared_expert.down_proj")),
        ("deepseek_v3", "gptq", ("_b_proj", "o_proj", "_mqa")),
        ("qwen3_5", "gptq", ("_qkv", "_z", "proj_a", "out_proj")),
        ("nemotron_latent", "gptq", ("in_proj", "out_proj", "latent_proj")),
    ],
)
def test_quantized_experts_and_recurrent_heads(sharded, name, format_, targets, tmp_path):
    folder, twin = tmp_path / "model", tmp_path / "twin"
    sizes = dict.fromkeys(["intermediate_size", "moe_intermediate_size"], 160)
    build(name, shared_expert_intermediate_size=128, **sizes).half().save_pretrained(folder)
    if format_ == "exl2":
        quantize(folder, twin)
    else:
        modules = ("_proj", "_mqa", "_qkv", "_z")
        quantize_folder(folder, twin, group_size=32, act_order="shared", modules=modules)
    assert_adapts(folder, twin, targets, sharded, tmp_path)


@pytest.mark.parametrize("plain", [(), ("lm_head", "o_proj", "k_proj", "up_proj")])
def test_exl3_with_padding_and_an_adapter(sharded, plain, tmp_path):
    model = dense_model(attention_bias=True, mlp_bias=True, num_hidden_layers=1, **EXL3_SIZES)
    kinds = kinds_for(sharded["device"])
    folder = write_exl3(model, tmp_path / "exl3", kinds, embedding_bits=6, plain=plain)
    model.save_pretrained(tmp_path / "twin")
    assert_adapts(folder, tmp_path / "twin", ("_proj", "lm_head"), sharded, tmp_path)


def test_exl3_experts_and_a_head_that_is_tied_to_quantized_embeddings(sharded, tmp_path):
    model = build("gpt_oss", num_local_experts=4, tie_word_embeddings=True, **EXL3_SIZES)
    write_exl3(model, tmp_path, kinds_for(sharded["device"]), embedding_bits=6, plain=("lm_head",))
    edit_weights(tmp_path, {"lm_head.weight": None})
    model.lm_head.weight = model.model.embed_tokens.weight
    check(tmp_path, model, sharded)


@pytest.mark.parametrize("name", ["AWQ", "block FP8", "ModelOpt", "fused matrices"])
def test_the_scaled_formats_are_cut_within_their_groups(sharded, name, tmp_path):
    check(*test_formats.written(name, tmp_path), sharded)


@pytest.mark.parametrize("kind", ["MXFP4", "FP8"])
def test_stacks_of_quantized_experts(sharded, kind, tmp_path):
    check(tmp_path, test_formats.write_stacked(tmp_path, kind, intermediate_size=192), sharded)


def test_a_scheme_for_each_matrix_with_and_without_an_adapter(sharded, tmp_path):
    folder, twin = tmp_path / "model", tmp_path / "twin"
    build("granite").save_pretrained(folder)
    presets = test_formats.MIXED.items()
    compress_folder(folder, twin, {end: scheme_of(name, **own) for end, (name, own) in presets})
    assert_adapts(folder, twin, ("_proj", "lm_head"), sharded, tmp_path)


@pytest.mark.parametrize(("name", "scheme"), [("gpt_oss", "int4"), ("phi3", "fp8")])
def test_quantize_rounds_as_it_does_on_one_rank(sharded, name, scheme, tmp_path):
    build(name).save_pretrained(folder := tmp_path / name)
    twin = shutil.copytree(folder, tmp_path / "twin")
    edit_weights(twin, test_online.rounded(folder, scheme))
    check(folder, load_model(twin), sharded | {"quantize": scheme})


def test_8_bit_activations_cost_what_they_do_on_one_rank(sharded, tmp_path):
    """The prompt is one step, and long enough for every card to take it in FP8."""
    if sharded["device"] == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("the GPU has no FP8")
    build("phi3", intermediate_size=256).save_pretrained(folder := tmp_path / "model")
    twin = shutil.copytree(folder, tmp_path / "twin")
    edit_weights(twin, test_online.rounded(folder, "int4"))

    def error(settings):
        core = open_engine_core(
            folder, chunk_size=256, max_batch_size=2, quantize="int4", activation_bits=8, **settings
        )
        (result,) = run(core, EngineCoreRequest(0, PROMPT, 1, GREEDY, **SCORED))
        return logprob_errors(load_model(twin), PROMPT, result).mean().item()

    assert error(sharded) == pytest.approx(error(alone(sharded)), rel=0.3)


def test_adapters_are_added_to_running_ranks_once_all_have_read_them(
    sharded, folder, tmp_path, monkeypatch
):
    core, base = open_adapted(folder, [], max_loras=1, **sharded), Checkpoint.open(folder)
    sources = [write_adapter(tmp_path / str(seed), folder, seed=seed) for seed in range(3)]
    lost, *adapters = (LoraAdapter.open("a", each, base) for each in sources)
    loras = lost.read()
    with monkeypatch.context() as patch:  # Only rank 0 reads it before its folder goes.
        patch.setattr(LoraAdapter, "read", lambda _: loras)
        shutil.rmtree(lost.folder)
        with pytest.raises(ModelLoadError, match="cannot load the adapter 'a'"):
            core.add_adapter(9, lost).result()
    core.remove_adapter(9)

    models, prompt = [], PROMPT[:20]
    for number, each in enumerate(adapters, 1):
        models.append(load_model(write_merged(tmp_path / f"merged{number}", folder, each.folder)))
        core.add_adapter(number, each).result()
        shutil.rmtree(each.folder)
    given = (EngineCoreRequest(i, prompt, 1, GREEDY, adapter=i, **SCORED) for i in (1, 2))
    for model, result in zip(models, run(core, *given), strict=True):
        assert_small(logprob_errors(model, prompt, result), sharded["dtype"])


def test_running_ranks_make_slots_for_their_first_adapter(sharded, folder, tmp_path):
    core, prompt = open_adapted(folder, [], **sharded), PROMPT[:20]
    adapter = write_adapter(tmp_path / "adapter", folder, ("_proj", "lm_head"))
    add_later(core, folder, [adapter])
    (result,) = run(core, EngineCoreRequest(0, prompt, 3, GREEDY, adapter=1, **SCORED))
    merged = load_model(write_merged(tmp_path / "merged", folder, adapter))
    assert_small(logprob_errors(merged, prompt, result), sharded["dtype"])


def assert_adapts(folder, plain, targets, sharded, tmp_path):
    adapter, prompt = write_adapter(tmp_path / "adapter", plain, targets), PROMPT[:70]
    both = load_model(plain), load_model(write_merged(tmp_path / "merged", plain, adapter))
    results = run(
        open_adapted(folder, [adapter], **sharded),
        *(EngineCoreRequest(i, prompt, 2, GREEDY, adapter=i, **SCORED) for i in (0, 1)),
    )
    for model, result in zip(both, results, strict=True):
        assert_small(logprob_errors(model, prompt, result), sharded["dtype"])
    assert logprob_errors(both[0], prompt, results[1]).mean() > 0.05


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), **HEADS)


def assert_as_alone(folder, sharded, given, **settings):
    """In fp32, where no near tie changes a token."""
    core = open_engine_core(folder, **sharded | alone(sharded) | settings)
    plain = {name: each for name, each in settings.items() if name == "cache_bits"}
    same_output(run(core, *given), run(open_engine_core(folder, **alone(sharded), **plain), *given))
    return core


@pytest.mark.parametrize("has_draft_model", [False, True])
def test_speculation(sharded, folder, has_draft_model):
    speculation = {"draft_model": str(folder)} if has_draft_model else {}
    given = requests(2)
    given[0] = replace(given[0], max_tokens=12, sampling=SamplingParams(logit_bias=((7, 99.0),)))
    assert assert_as_alone(folder, sharded, given, speculation=speculation).stats.num_accepted


@pytest.mark.parametrize("bits", [4, 8])
def test_the_quantized_cache_is_as_near_to_the_exact_one_as_on_one_rank(sharded, folder, bits):
    """A sum in another order may round a key to the next code, so the two are not equal."""
    request, model = EngineCoreRequest(0, PROMPT, 1, GREEDY, **SCORED), load_model(folder)
    one = sharded | {"ranks": None, "tensor_parallel": 1}
    ours, theirs = (
        logprob_errors(
            model, PROMPT, *run(open_engine_core(folder, cache_bits=bits, **each), request)
        )
        for each in (sharded, one)
    )
    assert ours.mean() > 1e-3
    assert ours.mean() == pytest.approx(theirs.mean(), rel=0.25)


def test_overlapped_steps_get_the_samples_of_rank_0(sharded, folder, monkeypatch):
    monkeypatch.setattr(loading, "load_runner", load_overlapping)
    assert assert_as_alone(folder, sharded, requests(4), cache_tokens=256).limits.overlaps


def test_a_prompt_s_own_embeddings(sharded, folder):
    rows = torch.randn(20, 128, generator=torch.Generator().manual_seed(0)).numpy()
    assert_as_alone(folder, sharded, requests(1, embeddings=((5, PromptEmbeds(rows, b"a")),)))


def test_each_rank_swaps_its_own_pages_to_the_host_cache(sharded, folder):
    first = [replace(each, max_tokens=1) for each in requests(4)]
    given = [*first, *(replace(each, id=each.id + 4) for each in first)]
    settings = {"cache_tokens": 128, "max_batch_size": 1, "host_cache": "8MiB"}
    assert assert_as_alone(folder, sharded, given, **settings).stats.num_swapped_in


def test_a_rank_s_cache_holds_only_its_own_heads(sharded, folder):
    (group,) = open_engine_core(folder, **sharded).limits.groups
    assert group.spec.num_kv_heads * sharded["tensor_parallel"] == HEADS["num_key_value_heads"]
