"""The FP8 GEMM over weights that have a scale for each block, as Qwen's and DeepSeek's do.

The tensor cores take the file's codes as they are, and each tile's product is scaled in fp32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from exserve.kernels.gemm.layout import TILE
from exserve.kernels.gemm.scaled_packing import ScaledWeights
from exserve.kernels.linear import MAX_SPLIT_K
from exserve.kernels.triton_utils import is_hopper, num_multiprocessors, pdl_wait, store_saturated


def gemm(
    codes: Tensor,
    token_scales: Tensor,
    weights: ScaledWeights,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """[splits, tokens, outputs]. The groups are whole tiles, and their scales are floats."""
    (num_tokens, num_inputs), num_outputs = codes.shape, len(weights.values)
    tokens = 64 if num_tokens <= 64 else 128
    grid = triton.cdiv(num_tokens, tokens), triton.cdiv(num_outputs, TILE)
    num_splits = num_multiprocessors() // (grid[0] * grid[1])
    num_splits = max(min(num_splits, MAX_SPLIT_K, num_inputs // TILE), 1)
    dtype = torch.float32 if num_splits > 1 else dtype
    partials = codes.new_empty(num_splits, num_tokens, num_outputs, dtype=dtype)
    _fp8_block_gemm[(*grid, num_splits)](
        codes,
        token_scales,
        weights.values.view(codes.dtype),
        weights.scales,
        weights.row_scales,
        bias,
        partials,
        num_tokens,
        num_inputs,
        num_outputs,
        weights.group_size // TILE,
        tokens,
        num_warps=8,
        num_stages=4 if is_hopper() else 3,
        launch_pdl=is_hopper(),
    )
    return partials


@triton.jit(do_not_specialize=["num_tokens"])
def _fp8_block_gemm(
    x: tl.tensor,
    token_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    num_tokens: tl.tensor,
    num_inputs: tl.tensor,
    num_outputs: tl.tensor,
    GROUP_TILES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    split, num_tiles = tl.program_id(2), (num_inputs + 127) // 128
    first = split * num_tiles // tl.num_programs(2)
    last = (split + 1) * num_tiles // tl.num_programs(2)
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[None, :]
    rows = tl.program_id(1) * 128 + tl.arange(0, 128)[:, None]
    is_token, is_row = tokens < num_tokens, rows < num_outputs
    x += tokens.to(tl.int64) * num_inputs
    values += rows.to(tl.int64) * num_inputs
    total = tl.zeros((128, TOKENS), tl.float32)
    pdl_wait()
    for tile in tl.range(first, last):
        inputs = tile * 128 + tl.arange(0, 128)
        is_input = inputs < num_inputs
        left = tl.load(values + inputs[None, :], is_row & is_input[None, :], 0.0)
        right = tl.load(x + inputs[:, None], is_token & is_input[:, None], 0.0)
        scale = tl.load(scales + tile // GROUP_TILES * num_outputs + rows, is_row, 0.0)
        total += tl.dot(left, right) * scale.to(tl.float32)
    total *= tl.load(row_scales + rows, is_row, 0.0)
    total *= tl.load(token_scales + tokens, is_token, 0.0)
    if bias is not None:
        total += tl.load(bias + rows, tl.where(split == 0, is_row, False), 0.0).to(tl.float32)
    partials += (split * num_tokens + tokens).to(tl.int64) * num_outputs + rows
    store_saturated(partials, total, is_token & is_row)
