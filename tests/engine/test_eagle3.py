"""The EAGLE-3 head, against a second one that is made of transformers' modules."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama import modeling_llama as llama

from exserve.cli.doctor.weights import inspect_weights
from exserve.config import ModelConfig
from exserve.engine import loading
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.checkpoint.locate import locate
from exserve.engine.frontend.model_files import find_draft_model
from exserve.engine.kv_cache.spec import group_layers
from exserve.engine.runners.memory import Memory
from exserve.engine.sampling.params import SamplingParams
from exserve.engine.speculation.head import HeadProposer
from tests.checkpoint.support import edit_json, edit_weights, refusal
from tests.checkpoint.test_locate import REPO, hub  # noqa: F401
from tests.cli.machines import CPU_ONLY
from tests.cli.test_doctor_fit import case, verdict
from tests.engine.driving import open_engine_core, run
from tests.engine.families.models import PROMPT
from tests.engine.families.test_recurrent import build
from tests.engine.test_mtp import Spy, request
from tests.engine.test_speculation import same_output
from tests.support.devices import on_each_device
from tests.support.exl3 import write_exl3

SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
SIZES |= {"model_type": "llama", "num_key_value_heads": 1, "max_position_embeddings": 512}
MODEL = SIZES | {"num_hidden_layers": 8}
LAYER = SIZES | {"num_hidden_layers": 1, "rope_theta": 300.0, "max_position_embeddings": 8}
IDS = "eagle_aux_hidden_state_layer_ids"
SPECULATORS = {"speculators_model_type": "eagle3", "transformer_layer_config": LAYER}
SPELLINGS = {
    "safeailab": (LAYER | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 96}, {}),
    "specforge": (
        LAYER
        | {"architectures": ["LlamaForCausalLMEagle3"], "num_key_value_heads": 2}
        | {"eagle_config": {IDS: [0, 3, 6]}, "fc_norm": True, "norm_output": True},
        {"layer_ids": (1, 4, 7)},
    ),
    "speculators": (
        SPECULATORS | {"draft_vocab_size": 96, IDS: [0, 3, 5, 6], "norm_before_fc": True},
        {"layer_ids": (0, 3, 5, 6), "norms_residual": True},
    ),
}
"""Each config, and what the second implementation is told of its meaning."""


class Head(nn.Module):
    def __init__(self, content, layer_ids=(2, 4, 5), norms_residual=False):
        super().__init__()
        self.content, self.layer_ids, self.norms_residual = content, layer_ids, norms_residual
        self.is_speculators = "transformer_layer_config" in content
        config = LlamaConfig(**content.get("transformer_layer_config", content))
        config._attn_implementation = "eager"
        size, count, generator = (
            config.hidden_size,
            len(layer_ids),
            torch.Generator().manual_seed(1),
        )

        def norm(size=size):
            return llama.LlamaRMSNorm(size, config.rms_norm_eps)

        self.midlayer, self.rope = (
            llama.LlamaDecoderLayer(config, 0),
            llama.LlamaRotaryEmbedding(config),
        )
        for name in "q_proj", "k_proj", "v_proj":
            width = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * size, width, bias=False))
        self.midlayer.hidden_norm, self.norm = norm(), norm()
        self.fc = nn.Linear(count * size, size, bias=False)
        self.lm_head = nn.Linear(size, content.get("draft_vocab_size", 256), bias=False)
        self.embed_tokens = nn.Embedding(256, size) if self.is_speculators else None
        self.input_norm = norm(count * size) if content.get("norm_before_fc") else None
        self.fc_norm = nn.ModuleList([norm() for _ in layer_ids if content.get("fc_norm")])
        for each in self.parameters():
            noise = torch.randn(each.shape, generator=generator)
            each.data = 1.3 * noise / each.shape[-1] ** 0.5 if each.ndim > 1 else 1 + 0.3 * noise
        self.token_ids = torch.randperm(256, generator=generator)[
            : self.lm_head.out_features
        ].sort()[0]

    @torch.inference_mode()
    def hidden_states(self, model, token_ids):
        inputs = model.model(torch.tensor([token_ids]), output_hidden_states=True).hidden_states
        parts = [inputs[index][0] for index in self.layer_ids]
        if self.fc_norm:
            parts = [norm(each) for norm, each in zip(self.fc_norm, parts, strict=True)]
        x = torch.cat(parts, -1)
        return self.fc(self.input_norm(x) if self.input_norm else x)

    @torch.inference_mode()
    def logits(self, model, hidden, token_ids):
        """Of what follows `token_ids`. Past the model's `hidden`, it reads its own outputs."""
        layer, embed = self.midlayer, self.embed_tokens or model.model.embed_tokens
        while True:
            count, normed = len(hidden), layer.hidden_norm(hidden)
            embedded = layer.input_layernorm(embed(torch.tensor(token_ids[1 : count + 1])))
            pair = torch.cat([embedded, normed], -1)[None]
            mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
            attended, _ = layer.self_attn(pair, self.rope(pair, torch.arange(count)[None]), mask)
            x = (normed if self.norms_residual else hidden) + attended[0]
            x = (x + layer.mlp(layer.post_attention_layernorm(x)))[-1]
            if count == len(token_ids) - 1:
                logits = torch.full((256,), -torch.inf)
                logits[self.token_ids] = self.lm_head(self.norm(x))
                return logits
            x = self.norm(x) if self.content.get("norm_output") else x
            hidden = torch.cat([hidden, x[None]])

    def save(self, folder):
        layer = "layers.0." if self.is_speculators else "midlayer."
        tensors = {n.replace("midlayer.", layer): each for n, each in self.state_dict().items()}
        if "draft_vocab_size" in self.content:
            tensors["d2t"] = self.token_ids - torch.arange(len(self.token_ids))
            tensors["t2d"] = torch.isin(torch.arange(256), self.token_ids)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.content))
        self.speculation = {"draft_model": str(folder)}
        return self


def saved_head(folder, spelling="safeailab"):
    content, meaning = SPELLINGS[spelling]
    return Head(content, **meaning).save(folder)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = build(AutoModelForCausalLM, MODEL)
    model.save_pretrained(folder := tmp_path_factory.mktemp("target"))
    return model, folder


@on_each_device
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_drafts_match_in_each_spelling(target, spelling, device, tmp_path, monkeypatch):
    choose, (model, folder) = loading.choose_limits, target
    monkeypatch.setattr(loading, "choose_limits", lambda *a: replace(choose(*a), overlaps=True))
    sampled = SamplingParams(seed=1, temperature=0.8, top_k=20)
    rounds = [[request(0, PROMPT[:1], 20), request(1, PROMPT[1:42], 20, sampled)]]
    rounds.append([request(2, PROMPT[1:42], 10)])
    head = saved_head(tmp_path, spelling)
    _, results = Spy(monkeypatch).check(model, head, folder, rounds, chunk_size=16, device=device)
    assert results[-1].start.num_cached_tokens == 40


@on_each_device
@pytest.mark.parametrize("settings", [{}, {"quantize": "int4"}], ids=str)
def test_a_head_that_is_right_has_all_its_drafts_accepted(settings, device, tmp_path):
    """The model counts, and the head goes by the hidden state alone. It lacks the first tokens."""
    model, head = build(AutoModelForCausalLM, MODEL), Head(SPELLINGS["safeailab"][0])
    for each in *model.parameters(), *head.parameters():
        each.data = torch.ones_like(each) if each.ndim == 1 else each / 1000
    one_hot, successor = torch.eye(256)[:, :128], torch.eye(128).roll(1, 0)
    model.model.embed_tokens.weight.data = 10 * one_hot
    model.lm_head.weight.data = one_hot @ successor
    head.token_ids = torch.arange(32, 128)
    head.fc.weight.data[:, :128] = successor
    head.lm_head.weight.data = torch.eye(128)[32:]
    # Its MLP moves the one-hot vector on by one, by adding far more than was there.
    mlp = head.midlayer.mlp
    mlp.gate_proj.weight.data, mlp.up_proj.weight.data = torch.eye(128), torch.eye(128)
    mlp.down_proj.weight.data = successor.clone()
    head.content = head.content | {"norm_output": True}
    model.save_pretrained(tmp_path / "model")
    head.save(tmp_path)
    settings = settings | {"speculation": head.speculation, "device": device}
    core = open_engine_core(tmp_path / "model", **settings)
    results = run(core, *(request(i, tuple(range(40 + i)), 60) for i in range(3)))
    assert [each.token_ids for each in results] == [list(range(40 + i, 100 + i)) for i in range(3)]
    assert core.stats.num_accepted == core.stats.num_drafted >= 3 * 36


def test_a_larger_graph_drafts_the_same(target, tmp_path, monkeypatch):
    """Its spare rows repeat the last, and its spare drafts pass the end of the context."""
    draft, checked = HeadProposer._draft, []

    def both(proposer, num_rows, num_tokens, only_common):
        padded = draft(proposer, 8, 3, only_common)
        exact = draft(proposer, num_rows, num_tokens, only_common)
        checked.append(torch.equal(padded[:num_rows, : 1 + num_tokens], exact))
        return padded

    monkeypatch.setattr(HeadProposer, "_draft", both)
    requests = [request(i, PROMPT[i : 24 + 2 * i], 10 - i) for i in range(3)]
    settings = {"speculation": saved_head(tmp_path).speculation, "max_seq_len": 34}
    actual = run(open_engine_core(target[1], **settings), *requests)
    same_output(actual, run(open_engine_core(target[1]), *requests))
    assert checked
    assert all(checked)


def test_the_doctor_counts_the_head(target, tmp_path, monkeypatch):
    head, weights = saved_head(tmp_path, "speculators"), inspect_weights(str(target[1]))
    draft, machine = inspect_weights(str(tmp_path)), replace(CPU_ONLY, free_memory=2**26)
    patient = case(weights, machine, draft, device="cpu", speculation=head.speculation)
    loaded, rope_bytes = patient.footprint.weight_bytes, 4 * 64 * 512
    added = loaded - case(weights, machine).footprint.weight_bytes
    assert added == sum(each.nbytes for each in head.parameters()) + rope_bytes
    assert "EAGLE-3 head" in verdict(patient).text
    sharded = case(weights, machine, draft, tensor_parallel=2, speculation=head.speculation)
    assert "on one GPU" in verdict(sharded).text
    monkeypatch.setattr(Memory, "of", lambda _: Memory(2**26 - loaded, 2**35, loaded))
    checkpoint = weights.checkpoint.with_draft(draft.checkpoint, patient.config)
    assert patient.limits() == loading.load_runner(checkpoint, patient.config, 256).limits


def joined(folder, head_folder, **settings):
    speculation = {"draft_model": str(head_folder)} | settings.pop("speculation", {})
    config = ModelConfig(model=str(folder), speculation=speculation, **settings)
    checkpoint = Checkpoint.open(folder).with_draft(Checkpoint.open(head_folder), config)
    return checkpoint.with_settings(config), config


@pytest.mark.parametrize(("spelling", "num_groups"), [("safeailab", 2), ("specforge", 3)])
def test_the_model_s_layers_keep_one_page_table(target, spelling, num_groups, tmp_path):
    saved_head(tmp_path, spelling)
    specs = joined(target[1], tmp_path)[0].architecture.kv_cache_specs
    assert len(group_layers(specs)[0]) == num_groups


def test_a_head_changes_neither_the_model_s_dtype_nor_its_matrices(target, tmp_path):
    Head(SPELLINGS["safeailab"][0]).bfloat16().save(tmp_path)
    gpu = torch.device("cuda")
    assert loading.choose_dtype(*joined(target[1], tmp_path), gpu) == torch.float16
    modules = "lm_head", "eagle3.fc", "eagle3.lm_head", "eagle3.layers.0.mlp.up_proj"
    for is_on in True, False:
        checkpoint, _ = joined(
            target[1], tmp_path, quantize="fp8", speculation={"quantize_head": is_on}
        )
        assert list(map(checkpoint.weights.is_packed, modules)) == [False, False, is_on, is_on]


@on_each_device
@pytest.mark.parametrize(("vocab_size", "is_copied"), [(256, True), (248, False)])
def test_a_head_is_rounded_beside_exl3(vocab_size, is_copied, device, tmp_path):
    """EXL3's padding is not rounded, so an LM head that has some is shared as it is."""
    model = build(AutoModelForCausalLM, MODEL | {"vocab_size": vocab_size})
    kinds = [("mul1", 4)]  # A GPU would take minutes to compile the kernels of every kind.
    folder = write_exl3(model, tmp_path / "model", kinds, plain=("lm_head",))
    head = saved_head(tmp_path, "specforge")
    edit_weights(tmp_path, {"lm_head.weight": None})
    checkpoint, _ = joined(folder, tmp_path)
    modules = "lm_head", "eagle3.lm_head", "eagle3.layers.0.mlp.up_proj"
    assert list(map(checkpoint.weights.is_packed, modules)) == [False, is_copied, True]
    assert bool(checkpoint.architecture.draft_head.lm_head) == is_copied
    settings, asked = {"device": device, "max_batch_size": 4}, request(0, (5, 6, 7), 12)
    core = open_engine_core(folder, speculation=head.speculation, **settings)
    (ours,), (plain,) = run(core, asked), run(open_engine_core(folder, **settings), asked)
    assert ours.token_ids == plain.token_ids
    if device == "cpu":
        same_output([ours], [plain])
    assert core.stats.num_drafted


def test_a_head_on_the_hub_is_inspected_and_fetched(hub, tmp_path_factory):  # noqa: F811
    saved_head(folder := tmp_path_factory.mktemp("head"), "speculators")
    hub.branches["main"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert inspect_weights(REPO).checkpoint.eagle3 == Checkpoint.open(folder).eagle3
    assert Checkpoint.open(locate(REPO)).eagle3.layer_ids == (0, 3, 5, 6)


def test_a_head_needs_no_tokenizer(target, tmp_path):
    config = ModelConfig(model=str(target[1]), speculation=saved_head(tmp_path).speculation)
    assert find_draft_model(config, None).folder == tmp_path


@pytest.mark.parametrize(
    ("config", "tensors", "settings", "reason"),
    [
        ({"num_hidden_layers": 2}, {}, {}, "head of 2 layers"),
        ({"layer_types": ["sliding_attention"]}, {}, {}, "with a sliding window"),
        ({"speculators_model_type": "dflash"}, {}, {}, "supports only: eagle3"),
        ({"target_hidden_size": 64}, {}, {}, "reads hidden states of 64"),
        ({IDS: [1, 2, 9]}, {}, {}, "the model has 8 layers"),
        ({}, {"d2t": None}, {}, "lack d2t"),
        ({}, {"d2t": torch.full((96,), 200)}, {}, "names tokens that the model lacks"),
        ({}, {"norm.weight": None}, {}, "lack the tensor eagle3.norm.weight"),
        ({}, {"mask_hidden": torch.zeros(8)}, {}, "hold 'mask_hidden'"),
        ({}, {}, {"runner": "transformers"}, "native runner, on one GPU"),
        ({}, {}, {"tensor_parallel": 2}, "native runner, on one GPU"),
    ],
)
def test_an_odd_head_is_refused(target, config, tensors, settings, reason, tmp_path):
    speculation = saved_head(tmp_path).speculation
    edit_json(tmp_path / "config.json", **config)
    edit_weights(tmp_path, tensors)
    assert reason in refusal(
        lambda: open_engine_core(target[1], speculation=speculation, **settings)
    )


def test_a_head_and_a_model_are_not_taken_for_each_other(target, tmp_path):
    saved_head(tmp_path)
    assert "serve the model that it was trained for" in refusal(open_engine_core, tmp_path)
    for method, draft in ("draft_model", tmp_path), ("eagle3", target[1]):
        settings = {"speculation": {"method": method}}
        assert "use auto" in refusal(lambda: joined(target[1], draft, **settings))  # noqa: B023
