"""The `quantize` setting."""

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.model_types import load, logprob_errors, save_tiny_model
from exserve.cli.doctor.weights import inspect_weights
from exserve.config import ModelConfig
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.loading import load_encoder_core
from exserve.engine.types import EngineCoreRequest
from exserve.errors import ConfigError
from tests.checkpoint.support import edit_weights, refusal
from tests.cli.machines import HEALTHY
from tests.cli.test_doctor_fit import case
from tests.engine.driving import run
from tests.engine.families.models import assert_matches, build_model, load_model
from tests.engine.formats.writing import compress, scheme_of
from tests.pooling.support import EMBEDDER, folder_of
from tests.support.devices import needs_gpu, on_each_device, relative_error
from tests.support.tiny import write_tiny_model

UP = "model.layers.0.mlp.up_proj"


def opened(folder, scheme, device=None):
    return Checkpoint.open(folder).with_settings(ModelConfig(model="m", quantize=scheme), device)


def rounded(folder, scheme, device=None):
    """The fp32 weights of each tensor that the setting takes, in the tensor's own shape."""
    weights = opened(folder, scheme, device).weights
    stored = load_file(folder / "model.safetensors")
    found = {}
    for name, tensor in weights.tensors.items():
        if weights.is_packed(module := name.removesuffix(".weight")):
            format_, plain = weights.format_of(module), stored[tensor.name]
            matrix = format_.read(module, weights.tensors, lambda _, plain=plain: plain)
            exact = format_.dequantize(matrix)
            if plain.ndim == 3:
                is_transposed = folder.name == "gpt_oss"
                exact = exact.reshape(plain.mT.shape).mT if is_transposed else exact.view_as(plain)
            found[tensor.name] = exact.contiguous()
    return found


@pytest.mark.parametrize(
    ("scheme", "preset", "changes"),
    [("fp8", "FP8_DYNAMIC", {}), ("int8", "W8A8", {}), ("int4", "W4A16_ASYM", {"group_size": 64})],
)
def test_it_rounds_as_well_as_compressed_tensors_does(scheme, preset, changes, tmp_path):
    plain = load_file(write_tiny_model(tmp_path) / "model.safetensors")[f"{UP}.weight"].clone()
    _, theirs = compress(plain, scheme_of(preset, **changes))
    ours = rounded(tmp_path, scheme)[f"{UP}.weight"]
    assert relative_error(ours, plain) == pytest.approx(relative_error(theirs, plain), rel=0.02)
    plain[0], plain[1] = 0, plain[1].abs() + 1
    edit_weights(tmp_path, {f"{UP}.weight": plain})
    ours = rounded(tmp_path, scheme)[f"{UP}.weight"]
    assert not ours[0].any()
    assert relative_error(ours[1], plain[1]) < 0.05


@needs_gpu
@pytest.mark.parametrize("scheme", ["fp8", "int8", "int4"])
def test_a_gpu_rounds_as_the_cpu_does(scheme, tmp_path):
    build_model("phi3").save_pretrained(tmp_path)
    on_gpu, on_cpu = rounded(tmp_path, scheme, torch.device("cuda")), rounded(tmp_path, scheme)
    assert on_cpu
    assert all(torch.equal(on_gpu[name], on_cpu[name]) for name in on_cpu)


@on_each_device
@pytest.mark.parametrize(
    ("family", "scheme", "runner"),
    [
        ("phi3", "int4", "auto"),
        ("granitemoe", "int4", "auto"),
        ("gpt_oss", "fp8", "auto"),
        ("gemma4_moe", "int8", "auto"),
        ("deepseek_v3", "int8", "auto"),
        ("gpt_oss", "int4", "transformers"),
        ("granitemoe", "int8", "transformers"),
    ],
)
def test_a_model_matches_its_rounded_weights(family, scheme, runner, device, tmp_path):
    folder, twin = tmp_path / family, tmp_path / "twin"
    for each in folder, twin:
        build_model(family).save_pretrained(each)
    changes = rounded(folder, scheme)
    assert not any(word in name for name in changes for word in ("head", "embed", "rout", "gate."))
    assert any("expert" in name or "_linear" in name for name in changes) == (family != "phi3")
    edit_weights(twin, changes)
    assert_matches(folder, load_model(twin), device, quantize=scheme, runner=runner)


def test_a_model_without_a_native_family(tmp_path):
    reference = save_tiny_model("olmoe", tmp_path / "plain")
    save_tiny_model("olmoe", tmp_path / "twin")
    edit_weights(tmp_path / "twin", rounded(tmp_path / "plain", "int4"))
    core = load(tmp_path / "plain", quantize="int4")
    assert logprob_errors(core, load_model(tmp_path / "twin")).max() < 1e-3
    assert logprob_errors(load(tmp_path / "plain", quantize="int4"), reference).max() > 0.01


def test_a_real_encoder_keeps_its_embeddings():
    checkpoint, ids = Checkpoint.open(folder_of(EMBEDDER)), (101, 22388, 5690, 2012, 2305, 102)
    vectors = []
    for scheme in None, "int8":
        core = load_encoder_core(checkpoint, ModelConfig(model="m", device="cpu", quantize=scheme))
        (result,) = run(core, EngineCoreRequest(0, ids, 0, wants_hidden_state=True))
        vectors.append(torch.tensor(result.start.hidden_state))
    assert 1e-4 < relative_error(*vectors) < 0.05


def test_what_cannot_be_quantized_is_refused(tmp_path):
    assert "already EXL2" in refusal(opened, write_tiny_model(tmp_path / "exl2", exl2=True), "fp8")
    save_tiny_model("gpt2", tmp_path / "gpt2")
    assert "no nn.Linear" in refusal(lambda: load(tmp_path / "gpt2", quantize="fp8"))
    for settings, reason in ({"quantize": "awq"}, "fp8, int8"), ({"runner": "exllamav2"}, "EXL2"):
        with pytest.raises(ConfigError, match=reason):
            ModelConfig.parse({"model": "m", "quantize": "int4"} | settings)


@pytest.mark.parametrize(("typed", "meant"), [("FP8", "fp8"), ("int-4", "int4"), (False, None)])
def test_the_setting_as_people_spell_it(typed, meant):
    assert ModelConfig.parse({"model": "m", "quantize": typed}).quantize == meant


def test_a_stream_fails_over_only_to_the_same_weights(tiny_folder):
    assert len({opened(tiny_folder, s).fingerprint for s in (None, "fp8", "int8", "int4")}) == 4


def test_doctor_counts_the_quantized_weights(tiny_folder):
    model = inspect_weights(str(tiny_folder))
    tensors = model.checkpoint.weights.tensors
    matrices = [each for name, each in tensors.items() if name.endswith("_proj.weight")]
    plain, int8, int4 = (
        case(model, HEALTHY, quantize=each).footprint.weight_bytes
        for each in (None, "int8", "int4")
    )
    assert plain - int8 == sum(each.num_elements - 4 * each.shape[0] for each in matrices)
    assert int4 < int8
