"""Batches and random layers for linear attention."""

from itertools import accumulate
from typing import NamedTuple

import torch

from exserve.kernels.linear_attention.params import LinearAttentionParams
from exserve.kernels.linear_attention.reference import LinearAttentionWeights
from exserve.kernels.metadata import AttentionMetadata

QWEN3_5 = LinearAttentionParams("gated_delta_net", 16, 32, 128, 128, 4, 1e-6)
NEMOTRON = LinearAttentionParams("mamba2", 8, 64, 128, 64, 4, 1e-5)


class Row(NamedTuple):
    start: int
    count: int
    page: int
    is_draft: bool = False
    snapshot: int = 0
    offset: int = 0


def with_drafts(start, page, num_drafts, **snapshot):
    drafts = (Row(start + 1 + index, 1, page, True) for index in range(num_drafts))
    return [Row(start, 1, page, **snapshot), *drafts]


def state_batch(rows, device="cpu", num_padding=0):
    """Padding rows look like draft tokens with a snapshot, as a stale table could make them."""
    counts = [row.count for row in rows]
    rows = [*rows, *[Row(0, 0, 0, True, 0, 1)] * num_padding]

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    tokens = ints([0] * (sum(counts) + num_padding))
    num_prefills = len(counts) - counts.count(1)
    return AttentionMetadata(
        positions=tokens,
        slot_mapping=tokens,
        cu_seqlens_q=ints([0, *accumulate(row.count for row in rows)]),
        seq_lens=ints([row.start + row.count for row in rows]),
        page_table=ints([row[2:] for row in rows]),
        num_decodes=counts.count(1) + num_padding,
        num_prefills=num_prefills and num_prefills + num_padding,
        max_row_tokens=max(counts),
        max_length=max(row.start + row.count for row in rows),
    )


def random_weights(params, device):
    """Its heads forget at rates from a few tokens to thousands, as trained ones do."""
    generator = torch.Generator().manual_seed(1)

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(device)

    channels, is_mamba = params.conv_width, not params.is_delta_rule
    return LinearAttentionWeights(
        conv=noise(params.conv_size, channels) / 2,
        conv_bias=noise(channels) / 2 if is_mamba else None,
        decay_rate=-noise(params.num_heads).exp(),
        dt_bias=torch.linspace(-7, 1, params.num_heads, device=device),
        skip=noise(params.num_heads) if is_mamba else None,
        norm=1 + noise(params.value_width) / 4,
    )
