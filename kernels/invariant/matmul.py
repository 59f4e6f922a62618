"""A batch-invariant GEMM over 16-bit weights, and the sum of split-K partials that matches it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from exserve.kernels.gemm.layout import TILE
from exserve.kernels.gemm.matmul import MAX_FUSED_TOKENS
from exserve.kernels.triton_utils import (
    is_hopper,
    load_partials,
    num_multiprocessors,
    pdl_launch_next,
    pdl_wait,
    store_saturated,
)

_GROUP = tl.constexpr(16)
"""Panels that are worked on together, so that they and their tokens stay in the L2 cache."""


class Blocking(NamedTuple):
    tokens: int
    step: int
    """The inputs that the loop takes at a time."""
    num_warps: int
    num_stages: int
    is_persistent: bool = False


ONE_SEGMENT, SEVERAL_SEGMENTS = Blocking(256, 64, 8, 4, True), Blocking(128, 128, 8, 3)
"""For long steps on Hopper. The segments' running total takes half of the registers, and in a
persistent loop it would make ptxas wait after each wgmma."""


def choose_blocking(num_tokens: int, num_segments: int) -> Blocking:
    """It changes only the speed."""
    if num_tokens <= MAX_FUSED_TOKENS:
        tokens = min(max(triton.next_power_of_2(num_tokens), 16), 128)
        return Blocking(tokens, 64, 4, 3 if tokens == 128 else 4)
    if not is_hopper():
        return Blocking(128, 64, 8, 3)
    return ONE_SEGMENT if num_segments == 1 else SEVERAL_SEGMENTS


def gemm(
    x: Tensor, weight: Tensor, scale: Tensor | float | None, num_segments: int, output: Tensor
) -> None:
    """Fill `output`, [splits, tokens, outputs], which may be a slice of a wider tensor's columns.

    It has a split for each segment, or one for their sum. weight: [outputs, inputs].
    scale: what multiplies each segment's sum, for each output or for all.
    """
    (num_splits, num_tokens, num_outputs), num_inputs = output.shape, x.shape[1]
    blocking = choose_blocking(num_tokens, num_segments)
    num_programs = triton.cdiv(num_outputs, TILE) * triton.cdiv(num_tokens, blocking.tokens)
    if blocking.is_persistent:
        num_programs = min(num_programs, num_multiprocessors())
    _segmented_gemm[(num_programs, num_splits)](
        TensorDescriptor.from_tensor(x.contiguous(), [blocking.tokens, blocking.step]),
        TensorDescriptor.from_tensor(weight, [TILE, blocking.step]),
        *((scale, None) if isinstance(scale, Tensor) else (None, scale)),
        output,
        num_tokens,
        num_outputs,
        output.stride(1),
        triton.cdiv(num_inputs, TILE),
        num_segments,
        num_splits > 1,
        blocking.tokens,
        blocking.step,
        blocking.is_persistent,
        num_warps=blocking.num_warps,
        num_stages=blocking.num_stages,
        launch_pdl=is_hopper(),
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _segmented_gemm(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    row_scales: tl.tensor,
    gain: tl.tensor,
    output: tl.tensor,
    num_tokens: tl.tensor,
    num_outputs: tl.tensor,
    width: tl.tensor,
    TILES: tl.constexpr,
    SEGMENTS: tl.constexpr,
    IS_SPLIT: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
    IS_PERSISTENT: tl.constexpr,
) -> None:
    """The weights are the tensor core's left operand, as in the quantized GEMMs."""
    STEPS: tl.constexpr = 128 // STEP
    SUMS: tl.constexpr = SEGMENTS > 1 and not IS_SPLIT
    split = tl.program_id(1)
    first = split * TILES // SEGMENTS * STEPS if IS_SPLIT else 0
    last = (split + 1) * TILES // SEGMENTS * STEPS if IS_SPLIT else TILES * STEPS
    num_panels, num_blocks = tl.cdiv(num_outputs, 128), tl.cdiv(num_tokens, TOKENS)
    pdl_wait()
    for index in tl.range(
        tl.program_id(0), num_panels * num_blocks, tl.num_programs(0), flatten=IS_PERSISTENT
    ):
        panel, block = tl.swizzle2d(
            index // num_blocks, index % num_blocks, num_panels, num_blocks, _GROUP
        )
        outputs = panel * 128 + tl.arange(0, 128)[:, None]
        part, total = tl.zeros((128, TOKENS), tl.float32), tl.zeros((128, TOKENS), tl.float32)
        for step in range(first, last):
            left = weight.load([panel * 128, step * STEP])
            part = tl.dot(left, x.load([block * TOKENS, step * STEP]).T, part)
            if SUMS:  # One loop for all segments, so that its pipeline never drains.
                segment = (step // STEPS * SEGMENTS + SEGMENTS - 1) // TILES
                if step + 1 == (segment + 1) * TILES // SEGMENTS * STEPS:
                    total += _scaled(part, row_scales, gain, outputs, num_outputs)
                    part = tl.zeros((128, TOKENS), tl.float32)
        if not SUMS:
            total = _scaled(part, row_scales, gain, outputs, num_outputs)
        tokens = block * TOKENS + tl.arange(0, TOKENS)[None, :]
        places = output + (split * num_tokens + tokens).to(tl.int64) * width + outputs
        store_saturated(places, total, (tokens < num_tokens) & (outputs < num_outputs))


@triton.jit
def _scaled(
    part: tl.tensor,
    row_scales: tl.tensor,
    gain: tl.tensor,
    outputs: tl.tensor,
    num_outputs: tl.tensor,
) -> tl.tensor:
    if gain is not None:  # A power of two.
        part *= gain
    if row_scales is not None:
        # Rounded, as a stored partial is. A plain product would be fused with the next addition.
        part, scales = tl.broadcast(part, tl.load(row_scales + outputs, outputs < num_outputs, 0.0))
        part = tl.fma(part, scales, tl.zeros_like(part))
    return part


def sum_in_order(partials: Tensor, dtype: torch.dtype) -> Tensor:
    """From [splits, tokens, outputs] to one split, in `dtype`."""
    if partials.dtype == dtype:
        return partials
    num_splits, num_tokens, size = partials.shape
    total, block = partials.new_empty(1, num_tokens, size, dtype=dtype), 512
    _sum_in_order[(num_tokens, triton.cdiv(size, block))](
        partials, num_splits, total, size, block, launch_pdl=is_hopper()
    )
    return total


@triton.jit(do_not_specialize=["num_splits"])
def _sum_in_order(
    partials: tl.tensor,
    num_splits: tl.tensor,
    total: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_launch_next()
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, places = columns < SIZE, tl.program_id(0).to(tl.int64) * SIZE + columns
    pdl_wait()
    sums = load_partials(partials + places, inside, num_splits, SIZE)
    store_saturated(total + places, sums, inside)
