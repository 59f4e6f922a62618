"""The two FP8 kernels over a packed matrix: a fused split-K GEMM, and expansion for cuBLAS.

Both dequantize a tile to fp16 and round it to FP8 in registers, under a scale for each output. A
tensor core deals FP8 inputs to its threads four at a time, so both take them in that order,
whatever the matrix's own `run` is.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from exserve.kernels.fp8.rows import FP8
from exserve.kernels.gemm.layout import TILE
from exserve.kernels.gemm.matmul import Tiling, _materialize, matrix_arguments, seek
from exserve.kernels.gemm.packing import PackedMatrix
from exserve.kernels.gemm.tiles import (
    dequantize_tile,
    has_width,
    in_output_order,
    tile_words,
    width,
)
from exserve.kernels.triton_utils import IS_INTERPRETED, is_hopper, pdl_wait, store_saturated

NUM_STAGES = 3
MAX_FACTOR = 2.0**15
"""A tile is multiplied by `gain / scale` in fp16, so a scale is at least the gain over this."""


def gemm(
    codes: Tensor,
    token_scales: Tensor,
    matrix: PackedMatrix,
    scales: Tensor,
    bias: Tensor | None,
    tiling: Tiling,
) -> Tensor:
    """[splits, tokens, outputs]."""
    num_tokens, num_inputs = codes.shape
    dtype = torch.float32 if tiling.num_splits > 1 else torch.float16
    partials = codes.new_empty(tiling.num_splits, num_tokens, matrix.num_outputs, dtype=dtype)
    _fp8_gemm[(triton.cdiv(num_tokens, tiling.tokens), len(matrix.panels), tiling.num_splits)](
        codes,
        token_scales,
        *matrix_arguments(matrix),
        scales,
        bias,
        partials,
        num_tokens,
        num_inputs,
        matrix.num_outputs,
        matrix.has_zero_points,
        tiling.tokens,
        NUM_STAGES,
        launch_pdl=is_hopper(),
    )
    return partials


@triton.jit(do_not_specialize=["num_tokens", "num_groups", "reciprocal"])
def _fp8_gemm(
    x: tl.tensor,
    token_scales: tl.tensor,
    words: tl.tensor,
    panels: tl.tensor,
    headers: tl.tensor,
    num_groups: tl.tensor,
    reciprocal: tl.tensor,
    gain: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    num_tokens: tl.tensor,
    num_inputs: tl.tensor,
    num_outputs: tl.tensor,
    ZERO_POINTS: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    panel, split = tl.program_id(1), tl.program_id(2)
    first = split * (num_inputs // 128) // tl.num_programs(2)
    last = (split + 1) * (num_inputs // 128) // tl.num_programs(2)
    words, own_headers, bounds = seek(
        words, panels, headers, num_groups, reciprocal, num_inputs, panel, first, ZERO_POINTS
    )
    factors = _load_factors(scales, gain, panel, num_outputs)
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[None, :]
    is_token = tokens < num_tokens
    x += tokens * num_inputs + tl.arange(0, 128)[:, None]
    total = tl.zeros((128, TOKENS), tl.float32)
    pdl_wait()
    for index in tl.static_range(6):
        low, high = tl.maximum(bounds[index], first), tl.minimum(bounds[index + 1], last)
        if has_width(index, ZERO_POINTS) and low < high:
            for tile in tl.range(low, high, num_stages=STAGES):
                weights = dequantize_tile(words, own_headers, tile, width(index), ZERO_POINTS, 4)
                inputs = tl.load(x + tile * 128, is_token, 0.0)
                total = _materialize(tl.dot(_to_fp8(weights, factors), inputs, total))
                words += tile_words(index, headers is None)
    outputs = panel * 128 + tl.arange(0, 128)[:, None]
    is_output = outputs < num_outputs
    total = in_output_order(total) * tl.load(scales + outputs, is_output, 0.0)
    total *= tl.load(token_scales + tokens, is_token, 0.0)
    if bias is not None:
        total += tl.load(bias + outputs, tl.where(split == 0, is_output, False), 0.0)
    partials += (split * num_tokens + tokens) * num_outputs + outputs
    store_saturated(partials, total, is_token & is_output)


def expand(matrix: PackedMatrix, scales: Tensor) -> Tensor:
    """FP8 [outputs, inputs]."""
    num_panels, num_inputs = len(matrix.panels), len(matrix.order)
    dense = matrix.words.new_empty(num_panels * TILE, num_inputs, dtype=FP8)
    _fp8_expand[(num_inputs // TILE, num_panels)](
        *matrix_arguments(matrix),
        scales,
        dense,
        num_inputs,
        matrix.num_outputs,
        matrix.has_zero_points,
        launch_pdl=is_hopper(),
    )
    return dense[: matrix.num_outputs]


@triton.jit(do_not_specialize=["num_groups", "reciprocal"])
def _fp8_expand(
    words: tl.tensor,
    panels: tl.tensor,
    headers: tl.tensor,
    num_groups: tl.tensor,
    reciprocal: tl.tensor,
    gain: tl.tensor,
    scales: tl.tensor,
    dense: tl.tensor,
    num_inputs: tl.tensor,
    num_outputs: tl.tensor,
    ZERO_POINTS: tl.constexpr,
) -> None:
    tile, panel = tl.program_id(0), tl.program_id(1)
    words, own_headers, bounds = seek(
        words, panels, headers, num_groups, reciprocal, num_inputs, panel, tile, ZERO_POINTS
    )
    factors = _load_factors(scales, gain, panel, num_outputs)
    dense += (panel.to(tl.int64) * num_inputs + tile) * 128
    dense += tl.arange(0, 128)[:, None] * num_inputs + tl.arange(0, 128)[None, :]
    pdl_wait()
    for index in tl.static_range(6):
        if has_width(index, ZERO_POINTS) and (bounds[index] <= tile) & (tile < bounds[index + 1]):
            weights = dequantize_tile(words, own_headers, tile, width(index), ZERO_POINTS, 4)
            tl.store(dense, in_output_order(_to_fp8(weights, factors)))


@triton.jit
def _load_factors(
    scales: tl.tensor, gain: tl.tensor, panel: tl.tensor, num_outputs: tl.tensor
) -> tl.tensor:
    """fp16 [128, 128]: one for each weight of a dequantized tile, in four registers a thread.

    They are spread as the weights are. Broadcast, they would take those through shared memory.
    """
    outputs = panel * 128 + (tl.arange(0, 128) // 4 * 4)[:, None] + tl.arange(0, 4)[None, :]
    factors = (gain / tl.load(scales + outputs, outputs < num_outputs, float("inf"))).to(tl.float16)
    for _ in tl.static_range(5):
        factors = tl.join(factors, factors)
    return factors.reshape(4, 8, 4, 2, 2, 8, 4).permute(3, 0, 4, 1, 5, 2, 6).reshape(128, 128)


@triton.jit
def _to_fp8(weights: tl.tensor, factors: tl.tensor) -> tl.tensor:
    if IS_INTERPRETED:  # It runs no assembly.
        codes = (weights * factors).to(tl.float8e4nv)
    else:
        codes = tl.inline_asm_elementwise(
            """{
            .reg .b32 first, second;
            .reg .b16 low, high;
            mul.rn.f16x2 first, $1, $3;
            mul.rn.f16x2 second, $2, $4;
            cvt.rn.satfinite.e4m3x2.f16x2 low, first;
            cvt.rn.satfinite.e4m3x2.f16x2 high, second;
            mov.b32 $0, {low, high};
            }""",
            "=r,r,r,r,r",
            [weights, factors],
            tl.uint8,
            is_pure=True,
            pack=4,
        ).to(tl.float8e4nv, bitcast=True)
    return codes
