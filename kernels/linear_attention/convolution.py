"""A prefill's causal convolution, with its SiLU and the L2 norm of queries and keys."""

import triton
import triton.language as tl
from torch import Tensor

from exserve.kernels.linear_attention.chunks import CHUNK, locate_chunk, most_chunks, row_arguments
from exserve.kernels.linear_attention.common import (
    L2_EPS,
    block_size,
    conv_columns,
    count_accepted,
    head_state,
    projected_columns,
    silu,
)
from exserve.kernels.linear_attention.params import LinearAttentionParams
from exserve.kernels.linear_attention.reference import LinearAttentionWeights
from exserve.kernels.metadata import AttentionMetadata
from exserve.kernels.triton_utils import is_hopper, pdl_wait

TILE_CHANNELS = 1024
TILE_TOKENS = 16


def convolve(
    projected: Tensor,
    weights: LinearAttentionWeights,
    cache: Tensor,
    batch: AttentionMetadata,
    params: LinearAttentionParams,
    qkv: Tensor,
) -> None:
    """Write `qkv`, [tokens, conv width], for the rows of several tokens. The cache is only read."""
    dims = block_size(max(params.key_size, params.value_size))
    heads = TILE_CHANNELS // dims
    num_tiles = triton.cdiv(2 * params.num_key_heads + params.num_heads, heads)
    _convolve[(num_tiles, CHUNK.value // TILE_TOKENS, most_chunks(len(qkv), batch))](
        projected,
        weights.conv,
        weights.conv_bias,
        cache,
        cache.stride(0),
        batch.seq_lens,
        qkv,
        P=params,
        WIDTH=projected.stride(0),
        TOKENS=TILE_TOKENS,
        HEADS=heads,
        DIMS=dims,
        **row_arguments(batch),
        num_warps=TILE_CHANNELS // 256,
        launch_pdl=is_hopper(),
    )


@triton.jit(do_not_specialize=["num_rows"])
def _convolve(
    projected: tl.tensor,
    conv: tl.tensor,
    conv_bias: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    seq_lens: tl.tensor,
    qkv: tl.tensor,
    cu_seqlens_q: tl.tensor,
    page_table: tl.tensor,
    num_rows: tl.tensor,
    P: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A few tokens of a few heads, where the heads of queries, keys and values count in turn.

    A thread keeps its channels and slides over the tokens, so it loads each input once.
    """
    row, start, end = locate_chunk(cu_seqlens_q, page_table, num_rows, tl.program_id(2), ROWS)
    start += tl.program_id(1) * TOKENS
    pdl_wait()
    if start >= end:
        return
    first = tl.load(cu_seqlens_q + row)
    position = tl.load(seq_lens + row) - (tl.load(cu_seqlens_q + row + 1) - first)

    index, dims = tl.program_id(0) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, DIMS)
    part = tl.minimum(index // P.num_key_heads, 2)
    head = (index - part * P.num_key_heads) * tl.where(part < 2, P.group, 1)
    inside = (head < P.num_heads) & (dims < tl.where(part < 2, P.key_size, P.value_size))
    channel, columns = part * P.key_size, conv_columns(head, part * P.key_size, P) + dims
    projected += start.to(tl.int64) * WIDTH + projected_columns(head, channel, P) + dims
    page = tl.load(page_table + 4 * row)
    num_accepted = count_accepted(head_state(cache, page, page_stride, 0, P), 0, position, P)
    history = head_state(cache, page, page_stride, head, P) + P.matrix_size + channel + dims
    history += num_accepted * P.head_channels

    HISTORY: tl.constexpr = P.conv_size - 1
    inputs: tl.tuple = ()
    for tap in tl.static_range(HISTORY):
        age = start - first + tap  # Its place among the history's inputs and then the row's.
        is_old = tl.where((position > 0) & (age < HISTORY), inside, False)
        x = tl.load(
            projected + (tap - HISTORY) * WIDTH, tl.where(age < HISTORY, False, inside), 0.0
        )
        inputs += (x.to(tl.float32) + tl.load(history + age * P.head_channels, is_old, 0.0),)
    for token in tl.static_range(TOKENS):
        is_real = tl.where(start + token < end, inside, False)
        inputs += (tl.load(projected + token * WIDTH, is_real, 0.0),)
    taps: tl.tuple = ()
    for tap in tl.static_range(HISTORY + 1):
        taps += (tl.load(conv + tap * P.conv_width + columns, inside, 0.0),)
    bias = 0.0 if conv_bias is None else tl.load(conv_bias + columns, inside, 0.0)

    qkv += start.to(tl.int64) * P.conv_width + columns
    for token in tl.static_range(TOKENS):
        total = bias
        for tap in tl.static_range(HISTORY + 1):
            total += inputs[token + tap].to(tl.float32) * taps[tap]
        total = silu(total)
        if P.is_delta_rule:
            squares = tl.sum(total * total, 1)[:, None] + L2_EPS
            total *= tl.where(part < 2, tl.rsqrt(squares * tl.where(part == 0, P.key_size, 1)), 1.0)
        tl.store(qkv + token * P.conv_width, total, tl.where(start + token < end, inside, False))
