"""The doctor on whether a model fits."""

import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from exserve.cli.doctor.fit import Case, judge_fit
from exserve.cli.doctor.weights import InspectedModel, inspect_weights
from exserve.config import ModelConfig
from exserve.engine.checkpoint.adapter import LoraAdapter
from exserve.engine.checkpoint.files import StoredTensor
from exserve.engine.layers.base import TensorConfig
from exserve.engine.loading import load_decoder, load_runner
from exserve.engine.models import loader
from exserve.engine.models.architecture import Architecture
from exserve.engine.runners.memory import GPU_SLACK_BYTES, Memory
from exserve.errors import ModelLoadError
from tests.checkpoint.mock_hub import REPO
from tests.checkpoint.test_locate import files, hub  # noqa: F401
from tests.cli.machines import CARD, CPU_ONLY, GIB, HEALTHY, with_gpus
from tests.engine.lora.writing import write_adapter
from tests.support.families import FAMILIES, llama_of_size
from tests.support.tiny import write_decoded_twin, write_tiny_model

ROPE_BYTES = 2048 * 64 * 4


def case(weights, machine=HEALTHY, draft=None, **settings):
    config = ModelConfig.parse({"model": "m", **settings})
    return Case("m", config, weights, draft, machine, "exserve serve m")


def verdict(case):
    return list(judge_fit(case))[-1]


class Unsharded(Architecture):
    def per_rank(self, num_ranks):
        return self


@pytest.fixture(scope="module")
def large(tiny_folder):
    """The shape of an 8B Llama, whose cache takes 128 KiB a token, with weights of any size."""
    tiny = inspect_weights(str(tiny_folder)).checkpoint

    def of(gib, context_len=8192):
        architecture = llama_of_size(4096, 14336, 32, 32, context_len)
        # All of the weights are said to be in one tensor, which no layer then adds to.
        embedding = TensorConfig("all.weight", (gib * GIB // 2,))
        decoder = SimpleNamespace(
            weights=lambda _: [embedding], linears=[], blocks=[], experts=[], prefers_bfloat16=False
        )
        decoder.draft_head, decoder.with_room_for_drafts = None, lambda _: decoder
        tensor = StoredTensor(Path(), embedding.name, "F16", embedding.shape, 0, gib * GIB)
        weights = replace(tiny.weights, tensors={tensor.name: tensor})
        architecture = Unsharded(**vars(architecture) | {"decoder": decoder})
        return InspectedModel(replace(tiny, architecture=architecture, weights=weights))

    return of


@pytest.mark.parametrize("settings", [{}, {"cache_bits": 4}])
def test_the_cache_is_the_one_that_the_engine_then_chooses(tiny_folder, monkeypatch, settings):
    weights, free = inspect_weights(str(tiny_folder)), 2**23
    patient = case(weights, replace(CPU_ONLY, free_memory=free), device="cpu", **settings)
    loaded = sum(tensor.num_elements for tensor in weights.checkpoint.weights.tensors.values()) * 4
    loaded += ROPE_BYTES
    monkeypatch.setattr(Memory, "of", lambda _: Memory(free - loaded, 32 * GIB, loaded))
    runner = load_runner(weights.checkpoint, patient.config, 256)
    assert patient.limits() == runner.limits
    assert runner.limits.num_pages * 16 < 32 * weights.checkpoint.architecture.context_len


def test_quantized_weights_are_decoded_on_the_cpu_only(tmp_path):
    exl2 = inspect_weights(str(write_tiny_model(tmp_path / "exl2", exl2=True)))
    twin = inspect_weights(str(write_decoded_twin(tmp_path / "twin")))
    on_cpu, on_gpu = (case(exl2, machine).footprint for machine in (CPU_ONLY, HEALTHY))
    assert on_cpu.weight_bytes == pytest.approx(twin.checkpoint.num_bytes + ROPE_BYTES, rel=0.02)
    assert on_gpu.dtype == torch.float16
    assert 1 < (on_gpu.weight_bytes - ROPE_BYTES) / exl2.checkpoint.num_bytes < 1.2


def test_a_vision_tower_that_does_not_load_weighs_nothing(tmp_path):
    text, wrapped = (
        case(inspect_weights(str(write_tiny_model(tmp_path / name, **FAMILIES[name]))))
        for name in ("gemma3_text", "gemma3")
    )
    assert text.footprint.weight_bytes == wrapped.footprint.weight_bytes
    assert wrapped.footprint.tower_bytes == 0


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"dtype": torch.bfloat16}, torch.bfloat16),
        ({"dtype": torch.float16}, torch.float16),
        ({"exl2": True, "torch_dtype": "bfloat16"}, torch.float16),
    ],
)
def test_a_plain_model_runs_in_the_type_that_it_was_saved_in(tmp_path, options, dtype):
    assert (
        case(inspect_weights(str(write_tiny_model(tmp_path, **options)))).footprint.dtype == dtype
    )


@pytest.mark.parametrize(
    ("is_tied", "free", "host_bytes"), [(False, 2**20, 2**18), (False, GIB, 0), (True, 2**20, 0)]
)
def test_embeddings_stay_on_the_host_when_room_is_short(tmp_path, is_tied, free, host_bytes):
    model = inspect_weights(str(write_tiny_model(tmp_path, tie_word_embeddings=is_tied)))
    memory = Memory(GPU_SLACK_BYTES + free, 24 * GIB, 0)
    footprint = case(model).footprint
    assert footprint.weight_bytes - footprint.device_bytes(memory) == host_bytes


@pytest.mark.parametrize("targets", ["_proj", ("k_proj", "up_proj", "lm_head"), "1.mlp.down_proj"])
def test_adapters_weigh_what_the_engine_then_holds(tmp_path, tiny_folder, monkeypatch, targets):
    weights, stacks = inspect_weights(str(tiny_folder)), []
    folders = [write_adapter(tmp_path / str(rank), tiny_folder, targets, rank) for rank in (3, 8)]
    adapters = [LoraAdapter.open("a", folder, weights.checkpoint) for folder in folders]
    plain = case(weights, CPU_ONLY, device="cpu")
    monkeypatch.setattr(loader, "LoraLinear", lambda *parts: stacks.append(parts[1]()) or parts[0])
    load_decoder(weights.checkpoint, plain.config, adapters)
    added = replace(plain, adapters=adapters).footprint.weight_bytes - plain.footprint.weight_bytes
    assert added == sum(stack.a.nbytes + stack.b.nbytes for stack in stacks if stack) > 0


def test_the_host_cache_is_weighed_against_the_host_s_memory(large):
    machine = replace(HEALTHY, free_memory=40 * GIB)
    found = verdict(case(large(15), machine, host_cache="32GiB"))
    assert (found.level, "262,144 tokens" in found.text) == ("ok", True)
    assert verdict(case(large(15), machine, host_cache="32GiB", replicas=2)).level == "warning"
    assert verdict(case(large(15), machine, host_cache="48GiB")).level == "problem"
    assert "less than one page" in verdict(case(large(15), machine, host_cache="2MiB")).text


def test_a_gpu_s_cache_takes_what_the_weights_leave(large):
    tokens = case(large(15)).cache_tokens()
    assert (verdict(case(large(15))).level, 3 < tokens * 2**17 / GIB < 5) == ("ok", True)
    assert case(large(14)).cache_tokens() - tokens == GIB // 2**17
    assert 3 < case(large(15), cache_bits=4).cache_tokens() / tokens <= 4
    speculation = {"draft_model": "d", "draft_cache_tokens": 8192}
    with_draft = case(large(15), draft=large(1), speculation=speculation)
    assert tokens - with_draft.cache_tokens() == 2 * GIB // 2**17


@pytest.mark.parametrize(
    ("gib", "context_len", "machine", "settings", "level", "flag"),
    [
        (15, 8192, HEALTHY, {"cache_tokens": 10**6}, "problem", "--cache-tokens"),
        (15, 50_000, HEALTHY, {}, "warning", "--cache-bits"),
        (30, 8192, with_gpus(CARD, CARD, CARD), {}, "problem", "--gpus-per-replica"),
        (15, 8192, HEALTHY, {"gpus_per_replica": 2}, "problem", "--gpus-per-replica"),
        (8, 8192, CPU_ONLY, {}, "warning", "--cache-tokens"),
    ],
)
def test_the_command_that_it_gives_mends_the_fault(
    large, gib, context_len, machine, settings, level, flag
):
    weights = large(gib, context_len)
    finding = verdict(case(weights, machine, **settings))
    *_, given, value = shlex.split(finding.command)
    assert (finding.level, given) == (level, flag)
    mended = settings | {flag.removeprefix("--").replace("-", "_"): value}
    assert verdict(case(weights, machine, **mended)).level == "ok"


@pytest.mark.parametrize(
    ("gib", "context_len", "settings"),
    [
        (15, 50_000, {"attention": "flash-attn"}),
        (30, 8192, {"runner": "native"}),
        (30, 8192, {"ray_actor_options": {"num_gpus": 1}}),
    ],
)
def test_it_gives_no_command_that_serve_would_refuse(large, gib, context_len, settings):
    finding = verdict(case(large(gib, context_len), with_gpus(CARD, CARD, CARD), **settings))
    assert finding.level != "ok"
    assert not finding.command


def test_a_model_that_cannot_fit(large):
    assert "weights take 30.0 GiB, and 23.0 GiB is free" in verdict(case(large(30))).text
    assert "weights take 32.0 GiB, and 30.0 GiB is free" in verdict(case(large(16), CPU_ONLY)).text
    busy = verdict(case(large(15), with_gpus(CARD._replace(free=4 * GIB))))
    assert "other processes" in busy.text
    download, _ = judge_fit(case(large(15)._replace(free_disk=GIB)))
    assert (download.level, busy.level) == ("problem", "problem")


def test_the_libraries_that_a_model_needs(large):
    assert case(large(1)).needed_libraries == set()
    assert case(large(1), attention="flash-attn").needed_libraries == {"flash-attn"}
    assert case(large(1), runner="exllamav2").needed_libraries == {"exllamav2"}
    assert verdict(case(large(1), matmul="exllamav2", attention="flash-attn")).level == "ok"
    assert "need an NVIDIA GPU" in verdict(case(large(1), CPU_ONLY, runner="exllamav2")).text


def test_a_model_on_the_hub_is_weighed_and_not_kept(hub, files, tmp_path):  # noqa: F811
    hub.branches = {"main": {"README.md": b""}, "4bpw": files}
    remote, local = inspect_weights(f"{REPO}@4bpw"), inspect_weights(str(tmp_path / "source"))
    assert case(remote).footprint.weight_bytes == case(local).footprint.weight_bytes
    assert case(remote).limits() == case(local).limits()
    assert not (tmp_path / "cache").exists()
    with pytest.raises(ModelLoadError, match="out of: 4bpw"):
        inspect_weights(REPO)
    hub.is_gated = True
    with pytest.raises(ModelLoadError, match="gated"):
        inspect_weights(f"{REPO}@4bpw")
