"""Draft heads on the Triton kernels, and on the references."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM

pytest.importorskip("triton")

from exserve.engine.models.mtp import DraftingDecoder
from exserve.engine.speculation.speculator import _SpeculationGate
from exserve.kernels import reference
from exserve.kernels.backend import Backend, triton_backend
from exserve.kernels.metadata import AttentionMetadata, RMSNorm
from tests.engine import test_eagle3 as eagle3
from tests.engine.driving import open_engine_core, run
from tests.engine.families.models import PROMPT
from tests.engine.families.test_recurrent import MODELS, build
from tests.engine.test_mtp import Head, request
from tests.support.devices import relative_error
from tests.support.gptq_packer import quantize_folder


def test_hidden_states_are_shifted_as_in_the_reference(device):
    """Two drafts' rows, a new prompt with a snapshot, a later chunk, and padding."""
    table = [[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 0, 0], [4, 0, 5, 2], [6, 0, 7, 2], [1, 0, 1, 1]]
    fields = [0, 1, 2, 3, 6, 8, 8], [9, 10, 11, 3, 7, 0], table
    fields = (torch.tensor(each, dtype=torch.int32, device=device) for each in fields)
    batch, generator = AttentionMetadata(None, None, *fields, 3, 2, 3, 11), torch.manual_seed(0)
    hidden = torch.randn(10, 1100, generator=generator).to(device, torch.float16)
    pages = torch.randn(9, 5, 1100, generator=generator).to(device)[:, :4]
    wanted_pages = pages.clone()
    wanted = reference.shift_states(hidden, batch, wanted_pages)
    assert torch.equal(triton_backend().shift_states(hidden, batch, pages)[:8], wanted[:8])
    assert torch.equal(pages[:-1], wanted_pages[:-1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_pair_is_normed_as_by_torch(dtype, device):
    first, second, weights = torch.randn(3, 3, 1100, generator=torch.manual_seed(0)).to(device)
    pair, norms = (
        (first.half(), second.to(dtype)),
        (RMSNorm(weights[0], 1e-6), RMSNorm(weights[1], 0.5)),
    )
    parts = (functional.rms_norm(x.float(), [1100], *n) for x, n in zip(pair, norms, strict=True))
    wanted = torch.cat([*parts], 1)
    for ops in reference, triton_backend():
        assert relative_error(ops.rms_norm_pair(*pair, norms, torch.float16), wanted) < 1e-3


def write_mtp(folder):
    """With packed weights in act-order."""
    settings = MODELS["qwen3_5"] | {"num_hidden_layers": 1, "full_attention_interval": 1}
    settings |= {"tie_word_embeddings": False, "intermediate_size": 128}
    build(AutoModelForCausalLM, settings).save_pretrained(folder)
    Head(settings).save(folder)
    quantize_folder(folder, act_order="shared", modules=(".fc", "lm_head"))
    return {"method": "mtp", "quantize_head": False}


def write_eagle3(folder):
    """It is rounded at load, and has a reduced vocabulary and a norm for each layer's part."""
    build(AutoModelForCausalLM, eagle3.MODEL | {"num_hidden_layers": 1}).save_pretrained(folder)
    quantize_folder(folder, modules=("lm_head",))
    content = eagle3.SPECULATORS | {"draft_vocab_size": 96, eagle3.IDS: [0, 1], "fc_norm": True}
    (folder / "head").mkdir()
    return eagle3.Head(content, (0, 1)).save(folder / "head").speculation


@pytest.mark.parametrize("write", [write_mtp, write_eagle3])
def test_drafts_have_the_references_logits(write, device, tmp_path, monkeypatch):
    speculation = write(tmp_path) | {"max_batch_size": 1}
    monkeypatch.setattr(_SpeculationGate, "is_open", lambda *_: True)

    predict = DraftingDecoder.predict

    def draft_logits(backend, dtype):
        def noting_predict(*arguments):
            seen.append((outputs := predict(*arguments))[0].float().cpu())
            return outputs

        seen = []
        backend = replace(backend, sample=reference.sample)
        monkeypatch.setattr("exserve.engine.loading.select_backend", lambda *_: backend)
        monkeypatch.setattr(DraftingDecoder, "predict", noting_predict)
        core = open_engine_core(tmp_path, device=device, dtype=dtype, speculation=speculation)
        seen.clear()
        run(core, request(0, PROMPT[:70], 4))
        return torch.cat(seen).nan_to_num(torch.nan, neginf=0)

    fast = replace(triton_backend(), is_async=False)
    expected = draft_logits(Backend(page_size=fast.page_size), "float32")
    assert len(expected) >= 2
    assert relative_error(draft_logits(fast, "float16"), expected) < 5e-3
