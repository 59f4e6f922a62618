"""The torch reference of linear attention, against transformers' own mixers."""

import random
from dataclasses import replace

import pytest
import torch
import transformers
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMamba2Mixer
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

from exserve.kernels.linear_attention.params import LinearAttentionParams
from exserve.kernels.linear_attention.reference import LinearAttentionWeights, linear_attention
from tests.kernels.recurrent import Row, state_batch, with_drafts

HIDDEN, LENGTH = 24, 150
DELTA_NET = {
    "hidden_size": HIDDEN,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
}


def qwen3_5():
    module = Qwen3_5GatedDeltaNet(transformers.Qwen3_5TextConfig(**DELTA_NET), 0)
    params = LinearAttentionParams("gated_delta_net", 2, 6, 16, 12, 4, 1e-6)
    return module, params, ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"]


def qwen3_next():
    module = Qwen3NextGatedDeltaNet(transformers.Qwen3NextConfig(**DELTA_NET), 0)
    params = LinearAttentionParams("gated_delta_net", 2, 6, 16, 12, 4, 1e-6, is_interleaved=True)
    return module, params, ["in_proj_qkvz", "in_proj_ba"]


def nemotron_h():
    sizes = {"mamba_num_heads": 6, "mamba_head_dim": 12, "n_groups": 2, "ssm_state_size": 16}
    config = transformers.NemotronHConfig(hidden_size=HIDDEN, time_step_min=0.0, **sizes)
    params = LinearAttentionParams("mamba2", 2, 6, 16, 12, 4, config.layer_norm_epsilon)
    return NemotronHMamba2Mixer(config, 0), params, ["in_proj"]


class Mixer:
    """One sequence's inputs, transformers' outputs for them, and a cache of pages full of NaN."""

    def __init__(self, module, params, projections):
        torch.manual_seed(0)
        params = replace(params, max_drafts=15)
        for parameter in module.eval().requires_grad_(False).parameters():
            parameter.normal_(std=0.4)
        module.dt_bias.copy_(torch.linspace(-5, 1, params.num_heads))
        x = torch.randn(LENGTH, HIDDEN)
        self._module, self._params, self._expected = module, params, module(x[None])[0]
        self._projected = torch.cat([getattr(module, name)(x) for name in projections], dim=1)
        self._weights = LinearAttentionWeights.of(module.state_dict(), params)
        self.cache = torch.full((20, params.state_size + 3), torch.nan)[:, :-3]

    def check(self, *rows):
        tokens = [row.start + index for row in rows for index in range(row.count)]
        projected = self._projected[None, [*tokens, 0]]
        gates = projected[..., self._params.projected_width :]
        batch = state_batch(rows, num_padding=1)
        output = linear_attention(
            projected, gates, self._weights, self.cache, batch, self._params, None, torch.float32
        )
        actual = self._module.out_proj(output[:-1])
        torch.testing.assert_close(actual, self._expected[tokens], atol=2e-4, rtol=0)
        assert self.cache[0].isnan().all()


@pytest.fixture(params=[qwen3_5, qwen3_next, nemotron_h])
def mixer(request):
    return Mixer(*request.param())


def test_any_cutting_into_rows_gives_transformers_outputs(mixer):
    mixer.check(Row(0, LENGTH, 1))
    for seed in range(4):
        rng, start = random.Random(seed), 0
        while start < LENGTH:
            count = min(rng.choice([1, 1, 2, 3, 17, 70]), LENGTH - start)
            mixer.check(Row(start, count, 1))
            start += count


@pytest.mark.parametrize("offset", [1, 2, 64, 69, 80])
def test_a_snapshot_and_its_row_both_carry_on(mixer, offset):
    mixer.check(Row(0, 10, 1))
    mixer.check(Row(10, 80, 1, snapshot=2, offset=offset))
    mixer.check(Row(90, 1, 1, snapshot=4, offset=1), Row(10 + offset, 5, 2))
    mixer.check(Row(91, 5, 4), Row(91, 5, 1))


def test_a_sequence_carries_on_from_any_draft_token(mixer):
    mixer.check(Row(0, 10, 1))
    mixer.check(*with_drafts(10, 1, 15))
    mixer.cache[2:17] = mixer.cache[1]
    mixer.check(*(Row(11 + index, 3, 1 + index) for index in range(16)))
