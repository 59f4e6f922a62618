"""Models in each published format, against transformers on the weights that they stand for."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from benchmarks.model_types import load, logprob_errors, save_tiny_model
from benchmarks.random_formats import FORMATS
from exserve.config import ModelConfig
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.checkpoint.files import read_header
from exserve.engine.checkpoint.weights import Weights, check_declared_format
from exserve.engine.loading import choose_dtype
from exserve.engine.types import EngineCoreRequest
from exserve.errors import ModelLoadError
from tests.checkpoint.support import edit_json, edit_weights, refusal
from tests.engine.driving import GREEDY, run
from tests.engine.families import models, test_recurrent
from tests.engine.families.models import PROMPT, assert_matches, build_model, load_model
from tests.engine.formats.writing import (
    LINEARS,
    calibrate,
    compress,
    compress_folder,
    rounded,
    scheme_of,
)
from tests.engine.lora.writing import open_adapted
from tests.support.devices import on_each_device
from tests.support.tiny import write_tiny_model

UP = "model.layers.0.mlp.up_proj"
CT = {"quant_method": "compressed-tensors"}


def renamed(**names):
    return lambda parts: {names.get(part, part): each for part, each in parts.items()}


def as_modelopt(parts):
    if "weight_global_scale" in parts:
        parts["weight_scale_2"] = 1 / parts.pop("weight_global_scale")[0]
    return renamed(weight_packed="weight", input_global_scale="input_scale")(parts)


def as_awq(parts):
    """AutoAWQ's words, as the published slices confirm them."""
    from compressed_tensors.compressors.pack_quantized.helpers import (
        pack_to_int32,
        unpack_from_int32,
    )

    def words(values):
        by_eight = values.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return pack_to_int32(by_eight.flatten(1), 4)

    scales = parts["weight_scale"]
    values = unpack_from_int32(parts["weight_packed"], 4, parts["weight_shape"])
    zeros = unpack_from_int32(parts["weight_zero_point"], 4, scales.shape, packed_dim=0)
    return {"qweight": words(values), "qzeros": words(zeros), "scales": scales.T.contiguous()}


def as_gptq8(parts):
    scales = parts["weight_scale"].T.contiguous()
    zeros = torch.full((len(scales), scales.shape[1] // 4), 0x7F7F7F7F, dtype=torch.int32)
    return {"qweight": parts["weight_packed"].T.contiguous(), "qzeros": zeros, "scales": scales}


G32 = {"group_size": 32}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
CASES = {
    "AWQ": (
        "qwen2_moe",
        {LINEARS: ("W4A16_ASYM", G32)},
        as_awq,
        {"quant_method": "awq", "version": "GEMM"},
    ),
    "GPTQ at 8 bits": (
        "mixtral",
        {(*LINEARS, "lm_head", "moe.gate"): ("W8A16", G32 | {"strategy": "group"})},
        as_gptq8,
        {"quant_method": "gptq", "bits": 8, "group_size": 32},
    ),
    "block FP8": (
        "deepseek_v3",
        {LINEARS: ("FP8_BLOCK", {})},
        renamed(weight_scale="weight_scale_inv"),
        BLOCKS,
    ),
    "Mistral's FP8": (
        "ministral3",
        {LINEARS: ("FP8", {})},
        renamed(weight_scale="weight_scale_inv", input_scale="activation_scale"),
        BLOCKS | {"weight_block_size": None},
    ),
    "ModelOpt": (
        "qwen3_moe",
        {("q_proj", "k_proj", "v_proj"): ("FP8", {}), (*LINEARS, "lm_head"): ("NVFP4", {})},
        as_modelopt,
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"},
    ),
    "fused matrices": (
        "phi3",
        {"qkv_proj": ("FP8_BLOCK", {}), LINEARS: ("W4A16", G32)},
        dict,
        None,
    ),
}


def written(name, tmp_path):
    family, presets, respell, declared = CASES[name]
    schemes = {end: scheme_of(preset, **changes) for end, (preset, changes) in presets.items()}
    # With the usual seed, transformers' router meets a near tie in float16 early in the prompt.
    build_model(family, seed=3 if name == "ModelOpt" else 0).save_pretrained(tmp_path / "model")
    compress_folder(tmp_path / "model", tmp_path / "twin", schemes, respell, declared)
    return tmp_path / "model", load_model(tmp_path / "twin")


@on_each_device
@pytest.mark.parametrize("name", CASES)
def test_a_model_matches_its_decoded_weights(name, device, tmp_path):
    folder, twin = written(name, tmp_path)
    assert_matches(folder, twin, device)
    if name in ("AWQ", "GPTQ at 8 bits", "ModelOpt"):
        assert_matches(folder, twin, device, runner="transformers")


@on_each_device
@pytest.mark.parametrize(
    ("name", "preset"), [("qwen3_5_moe", "FP8_BLOCK"), ("nemotron_h", "NVFP4")]
)
def test_the_recurrent_families_as_they_are_published(name, preset, device, tmp_path):
    folder, twin = tmp_path / "model", tmp_path / "twin"
    test_recurrent.build(AutoModelForCausalLM, test_recurrent.MODELS[name]).save_pretrained(folder)
    compress_folder(folder, twin, {LINEARS: scheme_of(preset)})
    test_recurrent.assert_matches(folder, load_model(twin), device)


MIXED = {
    "0.self_attn.q_proj": ("W4A16", G32),
    "0.self_attn.k_proj": ("FP8", {}),
    "0.self_attn.o_proj": ("W8A8", {}),
    "0.mlp.gate_proj": ("NVFP4", {}),
    "0.mlp.up_proj": ("MXFP4", {}),
    "0.mlp.down_proj": ("W4A16_ASYM", G32),
    "1.self_attn.q_proj": ("W8A16", {"symmetric": False}),
    "1.self_attn.k_proj": ("W4A16", {"strategy": "channel", "group_size": None}),
    "1.self_attn.v_proj": ("W8A8", {"symmetric": False, "strategy": "tensor"}),
    "1.self_attn.o_proj": ("MXFP8", {}),
    "1.mlp.gate_proj": ("FP8_DYNAMIC", {}),
    "1.mlp.up_proj": ("FP8_BLOCK", {"block_structure": [64, 64]}),
    "lm_head": ("NVFP4A16", {}),
}


def write_mixed(folder):
    """All by its own calls, from the config to the files. Returns the model that they stand for."""
    groups = {}
    for target, (preset, changes) in MIXED.items():
        groups[target] = scheme_of(preset, **changes)
        groups[target].targets = [f"re:.*{target}$"]
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config

    model, twin = (build_model("granite").requires_grad_(False) for _ in range(2))
    kv_cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    config = QuantizationConfig(config_groups=groups, kv_cache_scheme=kv_cache)
    apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            calibrate(module)
            twin.get_submodule(name).weight.data = rounded(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return twin


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    return folder, write_mixed(folder)


@on_each_device
@pytest.mark.parametrize("runner", ["native", "transformers"])
def test_compressed_tensors_with_a_scheme_for_each_matrix(runner, mixed, device):
    weights = Checkpoint.open(mixed[0]).weights
    assert len(weights.formats) == 5
    assert any(name.endswith("k_scale") for name in weights.tensors)
    assert_matches(*mixed, device, runner=runner)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_on_mixed_formats_matches_peft(mixed, tmp_path):
    peft, (folder, twin) = pytest.importorskip("peft"), mixed
    twin.save_pretrained(tmp_path / "twin")
    targets = ["q_proj", "v_proj", "up_proj", "down_proj"]
    settings = peft.LoraConfig(r=4, lora_alpha=16, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(load_model(tmp_path / "twin"), settings)
    model.save_pretrained(tmp_path / "adapter")
    request = EngineCoreRequest(0, PROMPT[:30], 4, GREEDY, num_top_logprobs=0, adapter=1)
    (result,) = run(open_adapted(folder, [tmp_path / "adapter"]), request)
    assert models.logprob_errors(model, PROMPT[:30], result).max() < 1e-3
    assert models.logprob_errors(twin, PROMPT[:30], result).max() > 0.01


def write_stacked(folder, kind, **sizes):
    """gpt-oss as it is published, which transformers decodes, and Qwen3-VL's transposed FP8."""
    # It imports Triton, which must not happen before the kernels' tests choose its interpreter.
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, changes = build_model("gpt_oss", **sizes), {}
    model.save_pretrained(folder)
    for name, stack in model.state_dict().items():
        if not name.endswith("_proj"):
            continue
        if kind == "MXFP4":
            parts, _ = compress(stack.mT.flatten(0, 1), scheme_of("MXFP4"))
            scales = parts["weight_scale"].view(len(stack), stack.shape[2], -1)
            blocks = parts["weight_packed"].view(*scales.shape, 16)
            changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
            stack.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        else:
            scheme = scheme_of("FP8_BLOCK", block_structure=[64, 64])
            parts, exact = zip(*(compress(each, scheme) for each in stack), strict=True)
            for suffix, part in ("", "weight"), ("_scale_inv", "weight_scale"):
                changes[name + suffix] = torch.stack([each[part] for each in parts])
            stack.copy_(torch.stack(exact))
    edit_weights(folder, changes)
    edit_json(folder / "config.json", quantization_config={"quant_method": kind.lower()})
    return model


@on_each_device
@pytest.mark.parametrize("kind", ["MXFP4", "FP8"])
def test_stacked_experts(kind, device, tmp_path):
    model = write_stacked(tmp_path, kind)
    checkpoint, config = Checkpoint.open(tmp_path), ModelConfig(model="m")
    assert checkpoint.weights.formats[0].name == kind
    assert choose_dtype(checkpoint, config, torch.device("cuda")) == torch.bfloat16
    for runner in "native", "transformers":
        assert_matches(tmp_path, model, device, runner=runner)


def test_experts_that_only_transformers_knows_and_renames(tmp_path):
    save_tiny_model("phimoe", tmp_path / "model")
    compress_folder(tmp_path / "model", tmp_path / "twin", {LINEARS: scheme_of("FP8_DYNAMIC")})
    assert logprob_errors(load(tmp_path / "model"), load_model(tmp_path / "twin")).max() < 1e-3


@pytest.mark.parametrize(("dtype", "name"), [(torch.float8_e4m3fn, "FP8"), (torch.int8, "int8")])
def test_a_quantized_parameter_outside_any_linear_layer_is_refused(dtype, name, tmp_path):
    save_tiny_model("dbrx", tmp_path)
    stack = "transformer.blocks.0.ffn.experts.mlp.w1"
    plain = load_file(tmp_path / "model.safetensors")[stack]
    scale = plain.abs().max() / 127
    edit_weights(tmp_path, {stack: (plain / scale).to(dtype), f"{stack}_scale": scale})
    assert f"cannot take {stack} as {name}" in refusal(load, tmp_path)


@pytest.mark.parametrize("name", FORMATS)
def test_the_benchmarks_random_matrices_are_well_formed(name, tmp_path):
    declared, random_matrix = FORMATS[name]
    write_tiny_model(tmp_path, intermediate_size=256)
    parts = random_matrix(256, 128, torch.Generator().manual_seed(0))
    edit_weights(tmp_path, {f"{UP}.weight": None} | {f"{UP}.{k}": v for k, v in parts.items()})
    edit_json(tmp_path / "config.json", quantization_config=declared)
    assert 0.01 < decoded(tmp_path).std() < 0.03


def one_matrix(folder, preset, **changes):
    plain = load_file(write_tiny_model(folder) / "model.safetensors")[f"{UP}.weight"].clone()
    parts, exact = compress(plain, scheme_of(preset, **changes))
    edit_weights(folder, {f"{UP}.weight": None} | {f"{UP}.{k}": v for k, v in parts.items()})
    return parts, exact


def decoded(folder):
    weights, stored = Checkpoint.open(folder).weights, load_file(folder / "model.safetensors")
    format_ = weights.format_of(UP)
    return format_.dequantize(format_.read(UP, weights.tensors, stored.get))


def test_what_early_versions_of_compressed_tensors_wrote(tmp_path):
    parts, exact = one_matrix(tmp_path, "W4A16", **G32)
    scales, g_idx = parts["weight_scale"], (torch.arange(128, dtype=torch.int32) * 7) % 4
    unset = {"weight_g_idx": g_idx * 0 - 1, "weight_zero_point": torch.zeros_like(scales).char()}
    edit_weights(tmp_path, {f"{UP}.{part}": each for part, each in unset.items()})
    assert torch.allclose(decoded(tmp_path), exact)
    edit_weights(tmp_path, {f"{UP}.weight_g_idx": g_idx})
    levels = exact / scales.repeat_interleave(32, 1)
    assert torch.allclose(decoded(tmp_path), levels * scales[:, g_idx])


@pytest.mark.parametrize(
    ("preset", "part", "tensor", "reason"),
    [
        ("FP8", "weight_scale", None, "lack the tensor"),
        ("FP8", "weight_scale", torch.ones(7, 3), "has shape [7, 3]"),
        ("FP8", "weight_scale", torch.ones(0), "has shape [0]"),
        ("FP8", "pre_quant_scale", torch.ones(128), "are ModelOpt's AWQ or SmoothQuant"),
        ("W4A16", "weight_shape", torch.tensor([320, 64]), "implies [320, 128]"),
        ("W4A16", "weight_shape", None, "lack the tensor"),
        ("W4A16", "weight_g_idx", torch.ones(128).int(), "names a group without scales"),
        ("W4A16", "weight_packed", torch.ones(320, 12).int(), "has shape [320, 12]"),
        ("W4A16_ASYM", "weight_zero_point", torch.ones(320, 1).int(), "implies [40, 1]"),
        ("NVFP4", "weight_global_scale", None, "lack the tensor"),
        ("MXFP4", "weight_scale", torch.ones(320, 8).byte(), "implies [320, 4]"),
    ],
)
def test_a_damaged_matrix_is_named(preset, part, tensor, reason, tmp_path):
    one_matrix(tmp_path, preset)
    edit_weights(tmp_path, {f"{UP}.{part}": tensor})
    assert reason in refusal(Checkpoint.open, tmp_path)


def test_quantized_embeddings_are_refused_as_such(tmp_path):
    parts, _ = one_matrix(tmp_path, "W4A16")
    changes = {f"model.embed_tokens.{part}": each for part, each in parts.items()}
    edit_weights(tmp_path, changes | {"model.embed_tokens.weight": None})
    assert "compressed-tensors with quantized embeddings" in refusal(Checkpoint.open, tmp_path)


def test_a_wrong_value_anywhere_in_the_settings_is_ignored_or_named(mixed):
    def spoilt(value, rng):
        if not (isinstance(value, dict) and value and rng.random() < 0.8):
            return rng.choice([None, [], {}, -1, 0, 2.5, "x", [[]], [0, -3], True])
        key = rng.choice(sorted(value))
        return value | {key: spoilt(value[key], rng)}

    folder, rng = mixed[0], random.Random(0)
    written = json.loads((folder / "config.json").read_text())["quantization_config"]
    settings = [written, written, rotated("input"), *filter(None, (c[3] for c in CASES.values()))]
    stored, outcomes = read_header(folder / "model.safetensors"), set()
    for _ in range(300):
        config = {"quantization_config": spoilt(rng.choice(settings), rng)}
        try:
            outcomes.add(len(Weights.detect(folder, config, stored).formats))
        except ModelLoadError as error:
            outcomes.add("\n" in str(error))
    assert outcomes == {5, False}


def rotated(location):
    return CT | {"transform_config": {"config_groups": {"R": {"apply": [{"location": location}]}}}}


@pytest.mark.parametrize(
    ("declared", "name"),
    [
        ({"quant_method": "awq", "version": "gemv"}, "AWQ in the layout 'gemv'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "FP8 in E5M2"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ"),
        ({"quant_method": "quark"}, "AMD Quark's"),
        (CT | {"format": "marlin-24"}, "in the layout 'marlin-24'"),
        (CT | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        (CT | {"config_groups": {"a": {"weights": {"num_bits": 3}}}}, "3-bit compressed-tensors"),
        (rotated("input"), "with transforms of the activations"),
    ],
)
def test_what_is_not_served_is_named_from_the_config_alone(declared, name, tmp_path):
    message = refusal(check_declared_format, {"quantization_config": declared})
    assert f"{name}, which exserve does not load" in message
    one_matrix(tmp_path, "FP8")
    edit_json(tmp_path / "config.json", quantization_config=declared)
    assert message in refusal(Checkpoint.open, tmp_path)


def test_what_is_served_passes_that_check(mixed):
    auto_round = {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}
    served = [{"quant_method": name} for name in ("exl2", "exl3", "gptq")]
    served += [rotated("weight_input"), auto_round, *(each[3] for each in CASES.values())]
    for declared in served:
        check_declared_format({"quantization_config": declared})
        check_declared_format({"text_config": {"quantization_config": declared}})
    check_declared_format(json.loads((mixed[0] / "config.json").read_text()))
