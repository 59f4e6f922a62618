"""LoRA on the attention and the dense matrices of each kind of layer, against PEFT."""

import pytest
import torch

from exserve.engine.checkpoint.adapter import LoraAdapter
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.types import EngineCoreRequest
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


@pytest.mark.parametrize("target", ["experts.0.w1", "block_sparse_moe.gate"])
def test_an_adapter_on_a_router_or_its_experts_is_refused(target, tmp_path):
    build_model("mixtral").save_pretrained(tmp_path)
    adapter = write_adapter(tmp_path / "adapter", tmp_path, ("q_proj", target))
    assert "take no LoRA" in refusal(LoraAdapter.open, "a", adapter, Checkpoint.open(tmp_path))
