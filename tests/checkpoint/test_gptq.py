import json

import pytest
import torch

from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.checkpoint.files import read_header
from exserve.engine.quantization.gptq import GptqFormat
from tests.checkpoint.support import edit_json, edit_weights, refusal
from tests.support.gptq_packer import quantize_folder
from tests.support.tiny import write_tiny_model

UP = "model.layers.1.mlp.up_proj"
AUTO_ROUND = {"quant_method": "auto-round"}
SETTINGS = "quantize_config.json"


@pytest.fixture
def folder(tmp_path):
    return quantize_folder(write_tiny_model(tmp_path))


def integers(*shape, value=0):
    return torch.full(shape, value, dtype=torch.int32)


@pytest.mark.parametrize(
    ("own", "declared", "expected"),
    [
        ({"group_size": 64}, None, GptqFormat(1, 64)),
        ({"checkpoint_format": "gptq_v2"}, None, GptqFormat(0, None)),
        ({"format": "gptq_v2", "group_size": -1}, None, GptqFormat(0, None)),
        (None, {"checkpoint_format": "gptq_v2", "group_size": 64}, GptqFormat(0, 64)),
        ({"checkpoint_format": "gptq_v2"}, {"group_size": 64}, GptqFormat(0, 64)),
        ({"group_size": 32}, {"group_size": 64}, GptqFormat(1, 64)),
        (None, None, GptqFormat(1, None)),
        (None, AUTO_ROUND, GptqFormat(1, None)),
        (None, AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}, GptqFormat(1, None)),
        (None, AUTO_ROUND | {"packing_format": "auto_round"}, GptqFormat(0, None)),
        (None, AUTO_ROUND | {"packing_format": "auto_round:gptqmodel"}, GptqFormat(0, None)),
        (None, AUTO_ROUND | {"backend": "auto_round:exllamav2"}, GptqFormat(0, None)),
        (None, AUTO_ROUND | {"backend": "auto_round:gptq:exllamav2"}, GptqFormat(1, None)),
    ],
)
def test_the_settings_may_be_in_either_file(folder, own, declared, expected):
    (folder / SETTINGS).unlink()
    if own:
        (folder / SETTINGS).write_text(json.dumps(own))
    edit_json(folder / "config.json", quantization_config=declared)
    assert Checkpoint.open(folder).weights.formats[0] == expected


def test_a_wrapped_model_may_keep_the_settings_with_its_text_model(folder):
    (folder / SETTINGS).unlink()
    declared = {"checkpoint_format": "gptq_v2", "group_size": 64}
    config = {"text_config": {"quantization_config": declared}}
    tensors = read_header(folder / "model.safetensors")
    assert GptqFormat.detect(folder, config, tensors) == GptqFormat(0, 64)


def test_settings_left_beside_plain_weights_are_ignored(tmp_path):
    (write_tiny_model(tmp_path) / SETTINGS).write_text('{"bits": 8}')
    assert not Checkpoint.open(tmp_path).weights.is_quantized


def test_the_zero_point_convention_is_part_of_the_fingerprint(folder):
    before = Checkpoint.open(folder).fingerprint
    edit_json(folder / SETTINGS, checkpoint_format="gptq_v2")
    assert Checkpoint.open(folder).fingerprint != before


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"bits": 3}, "3-bit GPTQ, and exserve loads only 4 and 8 bits; use such a version"),
        ({"checkpoint_format": "marlin"}, "repacked for 'marlin'"),
        ({"is_marlin_format": True}, "use the GPTQ model that they were made from"),
        ({"checkpoint_format": "bitblas"}, "repacked for 'bitblas'"),
        ({"rotation": "hadamard"}, "under the rotation 'hadamard'"),
        (AUTO_ROUND | {"packing_format": "auto_round:marlin"}, "repacked for 'auto_round:marlin'"),
        ({"group_size": "many"}, f"{SETTINGS} has a bad or missing value for group_size"),
    ],
)
def test_settings_that_cannot_be_honoured_are_named(folder, settings, reason):
    edit_json(folder / SETTINGS, **settings)
    assert reason in refusal(Checkpoint.open, folder)


@pytest.mark.parametrize("bits", [2, 3])
def test_one_matrix_of_another_width_is_noticed(folder, bits):
    parts = {"qweight": integers(4 * bits, 320), "qzeros": integers(2, 10 * bits)}
    edit_weights(folder, {f"{UP}.{part}": tensor for part, tensor in parts.items()})
    assert f"are {bits}-bit GPTQ" in refusal(Checkpoint.open, folder)


def test_a_bias_that_the_config_lacks_must_be_zero(folder):
    assert not any(name.endswith(".bias") for name in Checkpoint.open(folder).weights.tensors)
    edit_weights(folder, {f"{UP}.bias": torch.eye(320).half()[-1].clone()})
    assert f"hold '{UP}.bias'" in refusal(Checkpoint.open, folder)


def test_a_bias_that_the_config_has_may_be_zero(folder):
    edit_json(folder / "config.json", mlp_bias=True)
    assert f"{UP}.bias" in Checkpoint.open(folder).weights.tensors


@pytest.mark.parametrize("g_idx", [None, integers(128)], ids=["absent", "zeros"])
@pytest.mark.parametrize("settings", [{"desc_act": True}, {"group_size": None}, {"group_size": 32}])
def test_without_g_idx_the_settings_must_give_the_groups(folder, g_idx, settings):
    edit_weights(folder, {f"{UP}.g_idx": g_idx})
    assert f"{UP}.g_idx" not in Checkpoint.open(folder).weights.tensors
    edit_json(folder / SETTINGS, **settings)
    assert f"{UP} has no g_idx" in refusal(Checkpoint.open, folder)


@pytest.mark.parametrize("group", [-1, 2])
def test_a_group_that_does_not_exist_is_refused(folder, group):
    edit_weights(folder, {f"{UP}.g_idx": integers(128, value=group)})
    assert "names a group without scales" in refusal(Checkpoint.open, folder)


@pytest.mark.parametrize("part", ["qweight", "qzeros", "scales"])
def test_a_missing_tensor_is_named(folder, part):
    edit_weights(folder, {f"{UP}.{part}": None})
    assert f"lack the tensor {UP}.{part}," in refusal(Checkpoint.open, folder)


def test_a_config_that_contradicts_the_weights_is_refused(folder):
    edit_json(folder / "config.json", intermediate_size=256)
    assert "[16, 320], but config.json implies [16, 256]" in refusal(Checkpoint.open, folder)
