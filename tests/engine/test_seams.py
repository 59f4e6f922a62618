"""A family, a weight format and a kind of cache, each defined here and in no other file."""

import gc
import random
from dataclasses import dataclass, replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from exserve.engine.kv_cache.full_attention import FullAttentionSpec
from exserve.engine.kv_cache.storage import KVCacheLayout
from exserve.engine.models import registry
from exserve.engine.models.families.llama import attention, decoder, layer, mlp
from exserve.engine.quantization.base import ExpectedTensor, WeightFormat
from exserve.engine.types import EngineCoreRequest
from exserve.kernels.backend import Backend
from tests.checkpoint.support import edit_weights
from tests.engine.driving import GREEDY, open_engine_core, run
from tests.engine.families.models import assert_matches, build_model
from tests.engine.test_decoder import assert_matches_transformers
from tests.support.tiny import write_tiny_model

PROMPT = tuple(random.Random(0).choices(range(1000), k=70))


def test_a_new_family_needs_only_its_own_function(tmp_path, monkeypatch):
    def smollm3(config):
        def build_layer(index):
            changes = {} if config.no_rope_layers[index] else {"rope": None}
            return layer(config, index, attention(config, index, **changes), mlp(config, index))

        return decoder(config, build_layer)

    monkeypatch.setitem(registry._FAMILIES, "smollm3", smollm3)
    settings = {"no_rope_layers": [1, 0], "pad_token_id": 0}
    write_tiny_model(tmp_path, model_type="smollm3", architectures=None, **settings)
    assert_matches_transformers(tmp_path, tmp_path, "cpu")


@pytest.fixture
def negated_format():
    class Negated(WeightFormat):
        name = "negated"
        num_outputs = staticmethod(len)

        @classmethod
        def detect(cls, folder, config, tensors):
            return cls() if any(name.endswith(".negated") for name in tensors) else None

        def holds(self, module, tensors):
            return f"{module}.negated" in tensors

        def expected_tensors(self, module, num_outputs, num_inputs, tensors):
            yield ExpectedTensor(f"{module}.negated", ("F16",), (num_outputs, num_inputs))

        def device_bytes(self, module, tensors):
            return tensors[f"{module}.negated"].num_bytes

        def read(self, module, tensors, read):
            return read(f"{module}.negated")

        def dequantize(self, matrix):
            return -matrix

        def shard(self, matrix, outputs):
            return matrix[outputs]

    yield
    del Negated
    gc.collect()


@pytest.mark.usefixtures("negated_format")
def test_a_new_weight_format_needs_only_its_own_class(tmp_path):
    folder, twin = (write_tiny_model(tmp_path / name) for name in ("negated", "twin"))
    tensors = load_file(twin / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name.replace(".weight", ".negated")] = -tensors.pop(name)
    save_file(tensors, folder / "model.safetensors")
    assert_matches_transformers(folder, twin, "cpu")


@pytest.mark.usefixtures("negated_format")
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_that_class_serves_experts_too_whether_separate_or_stacked(family, tmp_path):
    model = build_model(family)
    model.save_pretrained(tmp_path)
    changes = {}
    for name, weight in load_file(tmp_path / "model.safetensors").items():
        if ".experts." in name and not name.endswith("bias"):
            matrix = weight.mT.flatten(0, 1) if weight.ndim == 3 else weight
            changes |= {name: None, f"{name.removesuffix('.weight')}.negated": -matrix.half()}
    edit_weights(tmp_path, changes)
    assert_matches(tmp_path, model, "cpu")


@dataclass(frozen=True)
class OtherSpec(FullAttentionSpec):
    pass


@pytest.mark.parametrize("sizes", [(4, 4), (4, 2), (3, 2), (7, 5), (16, 1)])
def test_no_two_pages_of_any_groups_share_memory(sizes):
    specs = [FullAttentionSpec(sizes[0], 8), *[OtherSpec(sizes[1], 8)] * 2]
    layout = KVCacheLayout(specs, [torch.device("cpu")] * 3, Backend(), torch.float32)
    cache, rng = layout.allocate(30), random.Random(0)
    owners = [rng.randrange(3) for _ in range(30)]

    def kernel_pages(page):
        table = layout.kernel_pages[owners[page]].of(torch.tensor([[page]]).numpy())
        return cache.layers[owners[page]].pages, torch.from_numpy(table[0])

    for page in range(30):
        pages, indices = kernel_pages(page)
        pages[0, indices], pages[1, indices] = page, -page
        assert len(indices) * 16 == layout.groups[owners[page]].page_size
    for page in range(30):
        pages, indices = kernel_pages(page)
        assert (pages[0, indices] == page).all()
        assert (pages[1, indices] == -page).all()


def test_a_step_returns_the_hidden_state_that_transformers_has(tiny_folder):
    model = AutoModel.from_pretrained(tiny_folder, dtype=torch.float32)
    with torch.inference_mode():
        expected = model(torch.tensor([PROMPT])).last_hidden_state[0, -1]
    core = open_engine_core(tiny_folder, chunk_size=32)
    request = EngineCoreRequest(0, PROMPT, 0, GREEDY, wants_hidden_state=True)
    for each in request, replace(request, id=1, max_tokens=3):  # The second hits the cache.
        (result,) = run(core, each)
        actual = torch.from_numpy(result.start.hidden_state)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
