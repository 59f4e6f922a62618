"""The families with a recurrent state, through the whole engine, against transformers."""

import json
import random
from dataclasses import dataclass
from functools import cache, partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.types import EngineCoreRequest
from tests.checkpoint.support import edit_json, edit_weights, refusal
from tests.engine.driving import GREEDY, open_engine_core, run
from tests.engine.families import models
from tests.engine.families.models import (
    PROMPT,
    assert_small,
    load_model,
    logprob_errors,
    randomized,
)
from tests.engine.lora.writing import open_adapted, write_adapter, write_merged
from tests.support.devices import HAS_GPU, needs_gpu, on_each_device
from tests.support.gptq_packer import quantize_folder

# A GPU gets the families' real head sizes.
_SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 4}
_SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 512, "num_experts_per_tok": 3}
_QWEN = _SIZES | {
    "num_hidden_layers": 3,
    "full_attention_interval": 3,
    "head_dim": 256 if HAS_GPU else 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128 if HAS_GPU else 16,
    "linear_value_head_dim": 128 if HAS_GPU else 24,
}
_QWEN_MOE = {"num_experts": 8, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
_NEMOTRON = _SIZES | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEM*-",
    "head_dim": 128 if HAS_GPU else 32,
    "n_groups": 2,
    "mamba_num_heads": 8,
    "ssm_state_size": 128 if HAS_GPU else 16,
    "mamba_head_dim": 64 if HAS_GPU else 12,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
    "time_step_min": 1e-9,
}
MODELS = {
    "qwen3_5": _QWEN | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen3_5_moe": _QWEN | _QWEN_MOE | {"model_type": "qwen3_5_moe_text"},
    "qwen3_next": _QWEN | _QWEN_MOE | {"model_type": "qwen3_next", "mlp_only_layers": [1]},
    "nemotron_h": _NEMOTRON,
    "nemotron_latent": _NEMOTRON | {"moe_latent_size": 64, "use_conv_bias": False},
}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
_VISION |= {"out_hidden_size": 128, "num_position_embeddings": 4, "patch_size": 2}
_DENSE = ("_proj", "_qkv", "_qkvz", "_z")
_GATES = ("proj_a", "proj_b", "proj_ba")

# A prompt's snapshot comes before its last token, so that the same prompt can hit it again.
assert_matches = partial(models.assert_matches, least_cached=len(PROMPT) - 1)
each_mixer = pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])


def build(auto_class, settings, seed=0):
    """Some heads remember for hundreds of tokens, as trained ones do, so a wrong state shows."""
    model = randomized(auto_class, json.loads(json.dumps(settings)), seed)
    for name, tensor in model.state_dict().items():
        if name.endswith("dt_bias"):
            tensor.copy_(torch.linspace(-7, 0, len(tensor)).round())
        elif "qwen" in settings["model_type"] and name.endswith("norm.weight"):
            tensor -= int("linear_attn" not in name)  # These are stored less 1.
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """From a name to transformers' model and its folder."""

    @cache
    def save(name):
        model, folder = build(AutoModelForCausalLM, MODELS[name]), tmp_path_factory.mktemp(name)
        model.save_pretrained(folder)
        return model, folder

    return save


def request(number, prompt, max_tokens, **fields):
    return EngineCoreRequest(number, prompt, max_tokens, GREEDY, num_top_logprobs=0, **fields)


def dtype_on(device):
    return "float32" if device == "cpu" else "float16"


def assert_exact(model, core, device, *requests):
    results = run(core, *requests)
    assert [len(each.token_ids) for each in results] == [each.max_tokens for each in requests]
    pairs = zip(requests, results, strict=True)
    errors = [logprob_errors(model, each.prompt_ids, result) for each, result in pairs]
    assert_small(torch.cat(errors), dtype_on(device))
    return results


@on_each_device
@pytest.mark.parametrize("name", MODELS)
def test_each_family_matches_transformers(saved, name, device):
    model, folder = saved(name)
    assert_matches(folder, model, device)


@needs_gpu
@each_mixer
def test_bfloat16_matches_too(saved, name):
    model, folder = saved(name)
    assert_matches(folder, model, "cuda", dtype="bfloat16")


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_a_vision_tower_and_a_drafting_head_are_left_unloaded(name, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25}
    rope |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10] if HAS_GPU else [2, 1, 1]}
    text = MODELS[name] | {"rope_parameters": rope, "mtp_num_hidden_layers": 1}
    text |= {"attn_output_gate": True, "output_gate_type": "swish", "mamba_ssm_dtype": "float32"}
    settings = {"model_type": name, "text_config": text, "vision_config": _VISION}
    model = build(
        AutoModelForImageTextToText, settings | {"tie_word_embeddings": name == "qwen3_5"}
    )
    model.save_pretrained(tmp_path)
    edit_weights(tmp_path, {"mtp.layers.0.self_attn.q_proj.weight": torch.full((4, 4), torch.nan)})
    assert_matches(tmp_path, model, "cpu")


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("nemotron_h", {"time_step_limit": [0.0, float("inf")], "sliding_window": None}),
        ("nemotron_h", {"rope_theta": 10000, "partial_rotary_factor": 1.0, "num_hidden_layers": 5}),
        ("qwen3_next", {"rope_theta": 10000, "rope_scaling": None, "partial_rotary_factor": 0.25}),
    ],
)
def test_the_configs_of_transformers_4_load_too(saved, name, published, tmp_path):
    """They have a pattern or an interval for the layers. The tensors take their other names."""
    model, _ = saved(name)
    model.save_pretrained(tmp_path, save_original_format=False)
    (tmp_path / "config.json").write_text(json.dumps(MODELS[name] | published))
    assert_matches(tmp_path, model, "cpu")


@on_each_device
@each_mixer
def test_preempted_sequences_in_mixed_batches_stay_exact(saved, name, device):
    (model, folder), rng = saved(name), random.Random(0)
    settings = {"cache_tokens": 256, "max_seq_len": 256, "chunk_size": 48, "max_batch_size": 4}
    core = open_engine_core(folder, device=device, dtype=dtype_on(device), **settings)
    prompts = [tuple(rng.choices(range(250), k=110 + 9 * i)) for i in range(4)]
    assert_exact(model, core, device, *(request(i, each, 80) for i, each in enumerate(prompts)))
    if not HAS_GPU:  # At real head sizes, one page holds all the keys of a sequence this short.
        assert core.stats.num_preemptions > 0


@on_each_device
@each_mixer
def test_a_shared_prefix_is_continued_from_a_snapshot(saved, name, device):
    model, folder = saved(name)
    core = open_engine_core(folder, device=device, dtype=dtype_on(device))
    for number in range(3):
        prompt = (*PROMPT[:131], *[20 + number] * 30)
        (result,) = assert_exact(model, core, device, request(number, prompt, 4))
    assert result.start.num_cached_tokens >= 128


@dataclass
class TakesBack:
    """Takes back three tokens when the output first reaches eight."""

    length: int = 0
    num_rewinds: int = 0

    @property
    def num_held(self):
        return 0 if self.num_rewinds else self.length

    def build(self, vocabulary, resumed_ids):
        return self

    def mask(self):
        return None

    def accept(self, token_id):
        self.length += 1
        return 3 if self.length == 8 and not self.num_rewinds else 0

    def rewind(self, num_tokens):
        self.num_rewinds += 1


@on_each_device
@each_mixer
def test_tokens_that_are_taken_back_leave_no_trace_in_the_state(saved, name, device):
    (model, folder), processor = saved(name), TakesBack()
    core = open_engine_core(folder, device=device, dtype=dtype_on(device))
    assert_exact(model, core, device, request(0, PROMPT[:50], 16, processors=(processor,)))
    assert processor.num_rewinds == 1


@on_each_device
@each_mixer
def test_speculation_stays_exact_whether_drafts_are_right_or_wrong(saved, name, device, tmp_path):
    """The draft model is the target with a noisy final norm, so it is right only at times."""
    model, folder = saved(name)
    draft = load_model(folder)
    norm = draft.model.norm_f if name == "nemotron_h" else draft.model.norm
    norm.weight.data += 0.3 * torch.randn(128, generator=torch.Generator().manual_seed(1))
    draft.save_pretrained(tmp_path)
    speculation = {"draft_model": str(tmp_path)}
    core = open_engine_core(folder, device=device, dtype=dtype_on(device), speculation=speculation)
    assert_exact(model, core, device, request(0, PROMPT[:30], 40), request(1, PROMPT[30:], 30))
    assert 5 < core.stats.num_accepted < core.stats.num_drafted


@on_each_device
@pytest.mark.parametrize(
    ("name", "modules", "act_order"),
    [
        ("qwen3_5", _DENSE, None),
        ("qwen3_5_moe", ("gate_proj", "up_proj", "down_proj"), None),
        ("qwen3_next", _DENSE + _GATES, "shared"),
        ("nemotron_h", _DENSE, "shared"),
    ],
)
def test_gptq_matches_its_decoded_weights(saved, name, modules, act_order, device, tmp_path):
    folder, twin = tmp_path / "model", tmp_path / "twin"
    saved(name)[0].save_pretrained(folder)
    quantize_folder(folder, twin, group_size=32, act_order=act_order, modules=modules)
    assert_matches(folder, load_model(twin), device)


@on_each_device
@pytest.mark.parametrize(
    ("name", "is_gptq"), [("qwen3_5", False), ("qwen3_5", True), ("nemotron_h", False)]
)
def test_an_adapter_matches_its_merged_model(saved, name, is_gptq, device, tmp_path):
    folder = plain = tmp_path / "model"
    saved(name)[0].save_pretrained(folder)
    if is_gptq:
        quantize_folder(folder, plain := tmp_path / "twin", group_size=32, modules=_DENSE)
    targets = ("in_proj", "out_proj", "q_proj", "_qkv", "_z", *_GATES, "shared_experts.up_proj")
    adapter = write_adapter(tmp_path / "adapter", plain, targets)
    core = open_adapted(folder, [adapter], device=device, dtype=dtype_on(device))
    both = load_model(plain), load_model(write_merged(tmp_path / "merged", plain, adapter))
    fields = [{"adapter": i, "salt": b"%d" % i, "wants_prompt_logprobs": True} for i in (0, 1)]
    results = run(core, *(request(i, PROMPT[:70], 6, **fields[i]) for i in (0, 1)))
    for model, result in zip(both, results, strict=True):
        assert_small(logprob_errors(model, PROMPT[:70], result), dtype_on(device))
    assert logprob_errors(both[0], PROMPT[:70], results[1]).mean() > 0.2


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("qwen3_5", {"linear_num_key_heads": 3}, "not a multiple"),
        ("qwen3_5", {"linear_num_key_heads": 0}, "not positive"),
        ("qwen3_5", {"linear_conv_kernel_dim": 9}, "convolution over 9 tokens"),
        ("qwen3_5", {"linear_value_head_dim": 40}, "in_proj_qkv.weight has shape"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ("nemotron_h", {"time_step_limit": [0.0, 100.0]}, "time_step_limit"),
        ("nemotron_h", {"use_conv_bias": False}, "conv1d.bias"),
    ],
)
def test_a_config_that_would_be_run_wrongly_is_refused(saved, name, changes, reason, tmp_path):
    saved(name)[0].save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    assert reason in refusal(Checkpoint.open, tmp_path)
