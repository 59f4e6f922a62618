"""The `activation_bits` setting: who gets 8 bits, and the emulation against transformers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from exserve.config import ModelConfig, SpeculationConfig
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.loading import draft_config
from exserve.engine.quantization.activations import choose_activation_bits
from exserve.engine.quantization.config import declares_fp8_activations
from exserve.engine.quantization.fp8 import Fp8Format
from exserve.engine.types import EngineCoreRequest
from exserve.errors import ConfigError, ModelLoadError
from tests.checkpoint.support import edit_weights
from tests.engine.driving import GREEDY, run
from tests.engine.families.models import PROMPT, build_model, load_model, logprob_errors
from tests.engine.formats.test_online import rounded
from tests.engine.lora.writing import PREFIX, WEIGHTS, open_adapted, write_adapter
from tests.support.tiny import write_tiny_model

AMPERE, ADA = (8, 6), (8, 9)
FP8, INT8 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 8}


def groups(*inputs):
    schemes = {
        f"group_{index}": {"weights": {"num_bits": 8}, "input_activations": each}
        for index, each in enumerate(inputs)
    }
    return {"quant_method": "compressed-tensors", "config_groups": schemes}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, True),
        ({"quant_method": "fbgemm_fp8"}, True),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, True),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, False),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, False),
        (groups(FP8), True),
        (groups(FP8, FP8), True),
        (groups(FP8, None), False),
        (groups(FP8, INT8), False),
        (groups(INT8), False),
        (groups(None), False),
        (groups(), False),
        ({}, False),
    ],
)
def test_which_checkpoints_declare_fp8_activations(settings, expected):
    assert declares_fp8_activations({"quantization_config": settings}) == expected


@pytest.mark.parametrize(
    ("is_declared", "settings", "capability", "expected"),
    [
        (True, {}, ADA, 8),
        (True, {}, AMPERE, 16),
        (True, {}, None, 16),
        (True, {"deterministic": True}, ADA, 16),
        (True, {"activation_bits": 16}, ADA, 16),
        (False, {}, ADA, 16),
        (False, {"activation_bits": 8}, ADA, 8),
        (False, {"activation_bits": 8}, None, 8),
    ],
)
def test_the_choice(is_declared, settings, capability, expected):
    formats, config = [Fp8Format((128,), is_declared)], ModelConfig(model="m", **settings)
    assert choose_activation_bits(formats, config, capability) == expected


def test_8_bits_are_refused_where_they_cannot_work(tmp_path):
    settings = {"model": "m", "activation_bits": 8}
    for other in {"matmul": "exllamav2"}, {"runner": "exllamav2"}, {"deterministic": True}:
        with pytest.raises(ConfigError, match="activation_bits is 8"):
            ModelConfig.parse(settings | other)
    config, plain = ModelConfig.parse(settings), Checkpoint.open(write_tiny_model(tmp_path))
    with pytest.raises(ModelLoadError, match="no FP8 arithmetic"):
        choose_activation_bits([], config, AMPERE)
    with pytest.raises(ModelLoadError, match="not quantized"):
        plain.with_settings(config)
    assert plain.with_settings(draft_config(plain, config, SpeculationConfig())) is plain


def round_inputs(_, arguments):
    (x,) = arguments
    scales = x.abs().amax(-1, keepdim=True) / 448
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


@pytest.mark.parametrize(
    ("runner", "is_adapted"), [("native", False), ("native", True), ("transformers", False)]
)
def test_the_cpu_rounds_the_inputs_of_all_but_the_last_mlp_and_the_head(
    runner, is_adapted, tmp_path
):
    build_model("qwen3_moe", mlp_only_layers=[0, 1]).save_pretrained(folder := tmp_path / "model")
    twin = shutil.copytree(folder, tmp_path / "twin")
    edit_weights(twin, rounded(folder, "fp8"))
    model, adapters = load_model(twin), []
    for name, module in model.named_modules():
        if name.endswith("_proj") and ".1.mlp." not in name:
            module.register_forward_pre_hook(round_inputs)
    if is_adapted:
        adapters = [write_adapter(tmp_path / "adapter", twin, ("q_proj", "o_proj", "down_proj"))]
        add_beside(model, adapters[0])
    core = open_adapted(folder, adapters, runner=runner, quantize="fp8", activation_bits=8)
    scored = {"num_top_logprobs": 0, "wants_prompt_logprobs": True, "adapter": len(adapters)}
    (result,) = run(core, EngineCoreRequest(0, PROMPT[:40], 1, GREEDY, **scored))
    # One rounding that falls the other way moves every later token.
    assert logprob_errors(model, PROMPT[:40], result).quantile(0.25) < 1e-4


def add_beside(model, adapter):
    """Its factors multiply the inputs as they were before rounding."""
    factors = {
        name.removeprefix(PREFIX): each for name, each in load_file(adapter / WEIGHTS).items()
    }
    for name, module in model.named_modules():
        if (a := factors.get(f"{name}.lora_A.weight")) is not None:
            delta, seen = 2 * factors[f"{name}.lora_B.weight"] @ a, []
            module.register_forward_pre_hook(lambda _, x, seen=seen: seen.extend(x), prepend=True)
            module.register_forward_hook(lambda _, x, y, d=delta, seen=seen: y + seen.pop() @ d.T)
