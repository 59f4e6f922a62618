"""LoRA on the attention and the dense matrices of each kind of layer, against PEFT."""

import itertools
import os

import pytest
import torch

from exserve.engine.checkpoint.adapter import LoraAdapter
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.types import EngineCoreRequest
from exserve.errors import ModelLoadError
from tests.checkpoint.support import refusal
from tests.engine.driving import GREEDY, run
from tests.engine.families.models import PROMPT, assert_small, build_model, logprob_errors
from tests.engine.lora.writing import add_later, open_adapted, write_adapter
from tests.support.devices import on_each_device

_ROUTERS = ("router.proj", "shared_expert_gate")


@on_each_device
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "name", ["qwen2_moe", "granitemoe", "gpt_oss", "deepseek_v3", "gemma4_moe", "gemma4_e"]
)
@pytest.mark.parametrize("is_late", [False, True], ids=["at-start", "later"])
def test_an_adapter_on_every_dense_matrix_matches_peft(name, is_late, device, tmp_path):
    peft = pytest.importorskip("peft")
    base = build_model(name)
    base.save_pretrained(tmp_path / "base")
    targets = [
        module
        for module, each in base.named_modules()
        if isinstance(each, torch.nn.Linear) and not module.endswith((*_ROUTERS, "lm_head"))
    ]
    # Without this, PEFT takes the dense MLPs' names for the routed experts'.
    base.config.model_type = "other"
    torch.manual_seed(0)
    alpha = 4 / getattr(base.config, "residual_multiplier", 1) ** 2  # Granite's layers add little.
    settings = {"r": 6, "lora_alpha": alpha, "target_modules": targets, "init_lora_weights": False}
    model = peft.get_peft_model(base, peft.LoraConfig(**settings))
    model.save_pretrained(tmp_path / "adapter")
    assert sum(".lora_A." in name for name in model.state_dict()) == len(targets)

    dtype, prompt = "float32" if device == "cpu" else "float16", PROMPT[:90]
    settings = {"device": device, "dtype": dtype, "chunk_size": 64, "max_batch_size": 2}
    core = open_adapted(tmp_path / "base", [] if is_late else [tmp_path / "adapter"], **settings)
    if is_late:
        add_later(core, tmp_path / "base", [tmp_path / "adapter"])
    scored = {"num_top_logprobs": 0, "wants_prompt_logprobs": True}
    without, adapted = run(
        core, *(EngineCoreRequest(i, prompt, 6, GREEDY, adapter=i, **scored) for i in (0, 1))
    )
    assert_small(logprob_errors(model, prompt, adapted), dtype)
    assert logprob_errors(model, prompt, without).mean() > 0.1
    with model.disable_adapter():
        assert_small(logprob_errors(model, prompt, without), dtype)


@pytest.fixture
def shared_expert(tmp_path):
    """A model's folder, and an adapter for its shared experts."""
    build_model("qwen2_moe").save_pretrained(tmp_path)
    targets = "shared_expert.up_proj", "shared_expert.down_proj"
    return tmp_path, write_adapter(tmp_path / "adapter", tmp_path, targets)


@on_each_device
def test_deterministic_replicas_agree_whenever_they_got_an_adapter(shared_expert, device):
    def logprobs(core, *adapters):
        given = (
            EngineCoreRequest(next(ids), PROMPT[:30], 4, GREEDY, adapter=each, **scored)
            for each in adapters
        )
        return [result.logprobs for result in run(core, *given)]

    folder, adapter = shared_expert
    ids, scored = itertools.count(), {"num_top_logprobs": 3, "wants_prompt_logprobs": True}
    settings = {"device": device, "deterministic": True, "chunk_size": 64, "max_batch_size": 2}
    early, late = (open_adapted(folder, each, **settings) for each in ([adapter], []))
    (plain,) = logprobs(late, 0)
    add_later(late, folder, [adapter], **settings)
    mixed = logprobs(late, 0, 1)
    assert mixed == logprobs(early, 0, 1)
    assert mixed[1] != mixed[0] == plain


def test_a_shared_expert_is_not_read_from_a_file_that_was_overwritten(shared_expert):
    folder, adapter = shared_expert
    core, file = open_adapted(folder, []), folder / "model.safetensors"
    with file.open("r+b") as opened:
        opened.seek(-4, os.SEEK_END)
        opened.write(bytes(4))
    with pytest.raises(ModelLoadError, match=r"model\.safetensors has changed"):
        add_later(core, folder, [adapter])


@pytest.mark.parametrize("target", ["experts.0.w1", "block_sparse_moe.gate"])
def test_an_adapter_on_a_router_or_its_experts_is_refused(target, tmp_path):
    build_model("mixtral").save_pretrained(tmp_path)
    adapter = write_adapter(tmp_path / "adapter", tmp_path, ("q_proj", target))
    assert "take no LoRA" in refusal(LoraAdapter.open, "a", adapter, Checkpoint.open(tmp_path))
