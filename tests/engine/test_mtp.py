"""The MTP head, against a second one that is made of transformers' modules."""

import random
from collections import defaultdict
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

from exserve.cli.doctor.weights import inspect_weights
from exserve.config import ModelConfig
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.loading import load_runner
from exserve.engine.models.mtp import STATE_LAYER, DraftingDecoder
from exserve.engine.runners.base import SamplingMetadata
from exserve.engine.runners.input_batch import BatchShape, InputBatch
from exserve.engine.runners.memory import Memory
from exserve.engine.sampling.params import SamplingParams
from exserve.engine.sampling.sampler import PendingSamples
from exserve.engine.scheduling.output import ScheduledRequest
from exserve.engine.speculation import speculator
from exserve.engine.speculation.head import HeadProposer
from exserve.engine.types import EngineCoreRequest
from exserve.errors import ConfigError
from exserve.kernels.reference import sample, shift_states
from tests.checkpoint.support import edit_weights, refusal
from tests.cli.machines import CPU_ONLY
from tests.cli.test_doctor_fit import case, verdict
from tests.engine.driving import GREEDY, open_engine_core, run
from tests.engine.fakes import BanPair, num_accepted
from tests.engine.families.models import PROMPT, load_model
from tests.engine.families.test_recurrent import MODELS, build
from tests.engine.lora.writing import open_adapted, write_adapter
from tests.engine.test_speculation import same_output
from tests.support.devices import on_each_device
from tests.support.gptq_packer import quantize_folder

MTP = {"speculation": {"method": "mtp"}}
NAMES = ["qwen3_5", "qwen3_5_moe", "qwen3_next"]


class Head(nn.Module):
    """Its parameters have the names that checkpoints give them after `mtp.`."""

    speculation = MTP["speculation"]

    def __init__(self, config):
        super().__init__()
        settings = config | {"num_hidden_layers": 1, "full_attention_interval": 1}
        donor = build(AutoModelForCausalLM, settings).model
        size, generator = settings["hidden_size"], torch.Generator().manual_seed(1)
        self.layers, self.fc = donor.layers, nn.Linear(2 * size, size, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            type(donor.norm)(size, donor.norm.eps) for _ in range(3)
        )
        for each in self.parameters():
            scale = 1.3 / each.shape[-1] ** 0.5 if each.ndim > 1 else 0.3
            each.data = scale * torch.randn(each.shape, generator=generator)

    @torch.inference_mode()
    def hidden_states(self, model, token_ids):
        return model.model(torch.tensor([token_ids])).last_hidden_state[0]

    @torch.inference_mode()
    def logits(self, model, hidden, token_ids):
        """Of what follows `token_ids`. Past the model's `hidden`, it reads its own outputs."""
        trunk = model.model
        while True:
            count = len(hidden)
            embedded = trunk.embed_tokens(torch.tensor(token_ids[1 : count + 1]))
            pair = self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)
            x = self.fc(torch.cat(pair, -1))[None]
            axes = (1,) if model.config.model_type == "qwen3_next" else (3, 1)
            rope = trunk.rotary_emb(x, torch.arange(count).expand(*axes, -1))
            mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
            output = self.norm(self.layers[0](x, position_embeddings=rope, attention_mask=mask))
            if count == len(token_ids) - 1:
                return model.lm_head(output[0, -1])
            hidden = torch.cat([hidden, output[0, -1:]])

    def save(self, folder, separate_experts=False):
        tensors = {f"mtp.{name}": each.clone() for name, each in self.state_dict().items()}
        experts = "mtp.layers.0.mlp.experts"
        if separate_experts and f"{experts}.down_proj" in tensors:
            gates, ups = tensors.pop(f"{experts}.gate_up_proj").chunk(2, 1)
            stacks = {"gate": gates, "up": ups, "down": tensors.pop(f"{experts}.down_proj")}
            for part, stack in stacks.items():
                for index, each in enumerate(stack):
                    tensors[f"{experts}.{index}.{part}_proj.weight"] = each.clone()
        edit_weights(folder, tensors)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """From a name to transformers' model, its head and their folder."""

    @cache
    def save(name):
        model, head = build(AutoModelForCausalLM, MODELS[name]), Head(MODELS[name])
        model.save_pretrained(folder := tmp_path_factory.mktemp(name))
        head.save(folder, separate_experts=name == "qwen3_next")
        return model, head, folder

    return save


class Spy:
    """Notes the head's logits. A random head is never right, so it has other drafts verified."""

    def __init__(self, monkeypatch):
        self.answers, self.seen, rng = {}, defaultdict(list), random.Random(0)
        launch, predict, logits = HeadProposer.launch, DraftingDecoder.predict, []

        def noting_predict(*arguments):
            logits.append((outputs := predict(*arguments))[0].float().cpu())
            return outputs

        @torch.inference_mode()
        def noting_launch(proposer, runs, count):
            logits.clear()
            sampled, others = proposer._sampled_ids.tolist(), []
            drafts = launch(proposer, runs, count)()
            assert proposer._sampled_ids[: len(runs) * (1 + count)].tolist() == drafts
            for row, each in enumerate(runs):
                request, unread = each.sequence.request, 1 + num_accepted(each, sampled)
                known = (*each.sequence.token_ids, *sampled[each.first_sample :][:unread])
                last, *own = drafts[row * (1 + count) :][: 1 + count]
                assert (last, proposer._nums_accepted[row]) == (known[-1], unread - 1)
                others.append(last)
                for i in range(count):
                    token_ids = [*known, *own[:i]]
                    unpenalized = replace(request.sampling, repetition_penalty=1)
                    metadata = SamplingMetadata(row, unpenalized, token_ids, 0)
                    (expected,) = PendingSamples(logits[i], [metadata], sample).read()
                    assert expected.token_ids == (own[i],)
                    if len(known) < each.sequence.max_len:
                        self.seen[request.id].append((known, token_ids, logits[i][row]))
                right = self.answers[request.id][len(known) - len(request.prompt_ids) :]
                others += [i if rng.random() < 0.7 else 3 for i in [*right, *[3] * count][:count]]
            proposer._sampled_ids[: len(others)] = torch.tensor(others)
            return lambda: others

        monkeypatch.setattr(DraftingDecoder, "predict", noting_predict)
        monkeypatch.setattr(HeadProposer, "launch", noting_launch)
        monkeypatch.setattr(speculator._DraftLength, "PAUSES", ())

    def check(self, model, head, folder, rounds, tolerance=1e-3, **settings):
        """Run each round's requests together, with and without the head."""
        settings = {"dtype": "float32"} | settings
        plain = open_engine_core(folder, **settings)
        speculation = head.speculation | {"quantize_head": False}
        core, results = open_engine_core(folder, speculation=speculation, **settings), []
        for requests in rounds:
            expected = run(plain, *requests)
            self.answers |= {r.id: e.token_ids for r, e in zip(requests, expected, strict=True)}
            results += run(core, *requests)
            same_output(results[-len(requests) :], expected)
            for request in requests:
                if request.processors:
                    continue
                assert self.seen[request.id]
                longest = max((known for known, _, _ in self.seen[request.id]), key=len)
                hidden = head.hidden_states(model, longest)
                for known, token_ids, logits in self.seen[request.id]:
                    wanted = head.logits(model, hidden[: len(known) - 1], token_ids)
                    assert wanted[wanted.isfinite()].std() > 0.5
                    assert torch.allclose(logits, wanted, rtol=0, atol=tolerance)
        assert 0 < core.stats.num_accepted < core.stats.num_drafted
        assert any(len(ids) > len(k) + 1 for each in self.seen.values() for k, ids, _ in each)
        return core, results


@pytest.fixture
def spy(monkeypatch):
    return Spy(monkeypatch)


def request(number, prompt, max_tokens=16, sampling=GREEDY, **fields):
    return EngineCoreRequest(number, prompt, max_tokens, sampling, num_top_logprobs=0, **fields)


@on_each_device
@pytest.mark.parametrize("name", NAMES)
def test_drafts_match_in_a_batch_of_short_and_chunked_prompts(saved, spy, name, device):
    sampled = SamplingParams(seed=1, temperature=0.8, repetition_penalty=1.2)
    requests = [request(0, PROMPT[:1], 24), request(1, PROMPT[1:60], 24, sampled)]
    spy.check(*saved(name), [requests], chunk_size=16, device=device)


def test_drafts_match_after_a_prefix_hit_while_steps_overlap(saved, spy, overlap):
    prompts = [(*PROMPT[:96], *[20 + i] * 9) for i in (0, 1, 2, 2)]
    _, results = spy.check(*saved("qwen3_5"), [[request(*each)] for each in enumerate(prompts)])
    assert [each.start.num_cached_tokens for each in results] == [0, 0, 96, 104]
    assert any(overlap)


@pytest.mark.parametrize("host_cache", [None, "8MiB"])
def test_drafts_match_after_preemption_and_swaps(saved, spy, host_cache, monkeypatch):
    monkeypatch.setattr("exserve.engine.runners.memory._STATES_PER_ROW", 0)
    requests = [request(i, PROMPT[9 * i :][: 80 + i], 100) for i in range(3)]
    settings = {"cache_tokens": 640, "chunk_size": 48}
    core, _ = spy.check(*saved("qwen3_5"), [requests], host_cache=host_cache, **settings)
    assert core.stats.num_preemptions > 0
    assert (core.stats.num_swapped_in > 0) == bool(host_cache)


def test_drafts_match_on_the_pages_of_a_sequence_that_was_rewound(saved, spy):
    first = request(0, PROMPT[:40], 12)
    (plain,) = run(open_engine_core(saved("qwen3_5")[2]), first)
    first = replace(first, processors=(BanPair(*plain.token_ids[5:7]),))
    core = open_engine_core(saved("qwen3_5")[2])
    (rewound,) = run(core, first)
    assert rewound.token_ids[:6] != plain.token_ids[:6]
    later = request(1, (*first.prompt_ids, *rewound.token_ids, 9))
    _, (_, result) = spy.check(*saved("qwen3_5"), [[first], [later]])
    assert result.start.num_cached_tokens > 40 + 6


def test_drafts_stay_close_on_a_quantized_cache(saved, spy):
    spy.check(*saved("qwen3_5"), [[request(0, PROMPT[:50])]], tolerance=0.2, cache_bits=8)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next"])
def test_a_gptq_head_matches_its_decoded_weights(saved, spy, name, tmp_path):
    (model, _, _), head = saved(name), Head(MODELS[name])
    model.save_pretrained(folder := tmp_path / "model")
    head.save(folder, separate_experts=True)
    twin = tmp_path / "twin"
    quantize_folder(folder, twin, group_size=32, act_order="separate", modules=("_proj", ".fc"))
    decoded = load_file(twin / "model.safetensors")
    for key, each in head.state_dict().items():
        if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, parts = key.rsplit(".", 1)[0], key.rsplit(".", 1)[1].split("_")[:-1]
            for i, matrix in enumerate(each):
                names = (f"mtp.{experts}.{i}.{part}_proj.weight" for part in parts)
                matrix.copy_(torch.cat([decoded[stored] for stored in names]))
        else:
            each.copy_(decoded[f"mtp.{key}"])
    spy.check(load_model(twin), head, folder, [[request(0, PROMPT[:50])]])


def test_padding_for_a_cuda_graph_touches_no_state(saved):
    """The page tables of padding rows are left over from an earlier step."""
    folder = saved("qwen3_5")[2]
    config = ModelConfig(model=str(folder), device="cpu", cache_tokens=256, **MTP)
    runner = load_runner(Checkpoint.open(folder), config, 256)
    inputs = InputBatch(runner.limits, runner.model.cache_layout.kernel_pages, torch.device("cpu"))

    def row(page, start, count):
        tables = ((page,) if each.spec.is_per_token else (page, 0, page + 4, 1) for each in groups)
        return ScheduledRequest(0, start, [0] * count, tuple(tables))

    groups, (pages, group) = runner.limits.groups, runner.cache[STATE_LAYER]
    inputs.write([row(page, 0, 1) for page in range(4)])
    batch = inputs.write([row(0, 5, 1), row(1, 0, 3)], BatchShape(8, 4, 4, 4)).groups[group]
    states = torch.arange(100.0, 100 + len(pages))[:, None, None].repeat(1, 1, 2)
    previous = shift_states(torch.arange(1.0, 9)[:, None].repeat(1, 2), batch, states)
    assert previous[:4, 0].tolist() == [100, 0, 2, 3]
    assert states[:9, 0, 0].tolist() == [1, 4, 102, 103, 1, 2, 106, 107, 108]


def test_an_adapter_s_output_is_as_without_the_head(saved, tmp_path):
    folder = saved("qwen3_5")[2]
    adapter = write_adapter(tmp_path / "adapter", folder, ("layers.2.self_attn.q_proj", "out_proj"))
    requests = [request(i, PROMPT[:30], adapter=i, salt=b"%d" % i) for i in range(2)]
    core = open_adapted(folder, [adapter], **MTP)
    same_output(run(core, *requests), run(open_adapted(folder, [adapter]), *requests))
    assert core.stats.num_drafted > 0


def test_quantize_takes_the_head_s_matrices_too(saved):
    folder = saved("qwen3_5_moe")[2]
    config = ModelConfig(model=str(folder), quantize="int8", **MTP)
    weights = Checkpoint.open(folder).with_settings(config).weights
    modules = "mtp.fc", "mtp.layers.0.mlp.experts.down_proj", "mtp.layers.0.mlp.gate"
    assert list(map(weights.is_packed, modules)) == [True, True, False]
    assert [weights.format_of(each).scheme for each in ("mtp.fc", "mtp.lm_head")] == [
        "int8",
        "int4",
    ]
    assert not weights.is_packed("lm_head")


def test_the_doctor_counts_the_head(saved, monkeypatch):
    _, head, folder = saved("qwen3_5_moe")
    weights, machine = inspect_weights(str(folder)), replace(CPU_ONLY, free_memory=2**26)
    plain, patient = case(weights, machine), case(weights, machine, device="cpu", **MTP)
    loaded = patient.footprint.weight_bytes
    assert loaded - plain.footprint.weight_bytes == sum(each.nbytes for each in head.parameters())
    assert "MTP head" in verdict(patient).text
    monkeypatch.setattr(Memory, "of", lambda _: Memory(2**26 - loaded, 2**35, loaded))
    assert patient.limits() == load_runner(weights.checkpoint, patient.config, 256).limits


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (None, "this checkpoint holds no MTP head"),
        ({"mtp.norm.weight": None}, "lack the tensor mtp.norm.weight"),
        ({"mtp.fc.weight": torch.zeros(128, 128)}, "mtp.fc.weight has shape [128, 128]"),
        ({"mtp.layers.1.input_layernorm.weight": torch.zeros(128)}, "heads of one layer"),
    ],
)
def test_a_missing_or_odd_head_is_refused(saved, changes, reason, tmp_path):
    model, head, _ = saved("qwen3_5")
    model.save_pretrained(tmp_path)
    if changes:
        head.save(tmp_path)
        edit_weights(tmp_path, changes)
    assert reason in refusal(lambda: open_engine_core(tmp_path, **MTP))
    finding = verdict(case(inspect_weights(str(tmp_path)), **MTP))
    assert (finding.level, reason in finding.text) == ("problem", True)


def test_another_family_is_refused(tiny_folder):
    assert "only the MTP heads of Qwen" in refusal(lambda: open_engine_core(tiny_folder, **MTP))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (MTP | {"tensor_parallel": 2}, "native runner, on one GPU"),
        (MTP | {"runner": "transformers"}, "native runner, on one GPU"),
        ({"speculation": {"method": "mtp", "draft_model": "d"}}, "takes no draft_model"),
        ({"speculation": {"method": "ngram", "draft_model": "d"}}, "takes no draft_model"),
        ({"speculation": {"method": "draft_model"}}, "no draft_model is named"),
        ({"speculation": {"method": "eagle3"}}, "no draft_model is named"),
    ],
)
def test_settings_that_conflict_with_the_method_are_refused(settings, reason):
    with pytest.raises(ConfigError, match=reason):
        ModelConfig.parse({"model": "m"} | settings)
