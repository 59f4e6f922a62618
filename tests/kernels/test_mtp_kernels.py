"""An MTP head on the Triton kernels, with packed weights in act-order, and on the references."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

pytest.importorskip("triton")

from exserve.engine.models.mtp import DraftingDecoder
from exserve.engine.speculation.speculator import _SpeculationGate
from exserve.kernels import reference
from exserve.kernels.backend import Backend, triton_backend
from tests.engine.driving import open_engine_core, run
from tests.engine.families.models import PROMPT
from tests.engine.families.test_recurrent import MODELS, build
from tests.engine.test_mtp import Head, request
from tests.support.devices import relative_error
from tests.support.gptq_packer import quantize_folder


def test_drafts_have_the_references_logits(device, tmp_path, monkeypatch):
    settings = MODELS["qwen3_5"] | {"num_hidden_layers": 1, "full_attention_interval": 1}
    settings |= {"tie_word_embeddings": False, "intermediate_size": 128}
    build(AutoModelForCausalLM, settings).save_pretrained(tmp_path)
    Head(settings).save(tmp_path)
    quantize_folder(tmp_path, act_order="shared", modules=(".fc", "lm_head"))
    monkeypatch.setattr(_SpeculationGate, "is_open", lambda *_: True)

    predict = DraftingDecoder.predict

    def draft_logits(backend, dtype):
        def noting_predict(*arguments):
            seen.append((outputs := predict(*arguments))[0].float().cpu())
            return outputs

        seen, speculation = [], {"method": "mtp", "max_batch_size": 1}
        backend = replace(backend, sample=reference.sample)
        monkeypatch.setattr("exserve.engine.loading.select_backend", lambda *_: backend)
        monkeypatch.setattr(DraftingDecoder, "predict", noting_predict)
        core = open_engine_core(tmp_path, device=device, dtype=dtype, speculation=speculation)
        seen.clear()
        run(core, request(0, PROMPT[:70], 4))
        return torch.cat(seen)

    fast = replace(triton_backend(), is_async=False)
    expected = draft_logits(Backend(page_size=fast.page_size), "float32")
    assert len(expected) >= 2
    assert relative_error(draft_logits(fast, "float16"), expected) < 5e-3
