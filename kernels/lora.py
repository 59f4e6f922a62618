"""LoRA's shrink and expand GEMMs. Both add in an order that the batch does not change.

The shrink needs only the layer's input, so under PDL it runs beside the layer's own GEMM, and the
expand reads its weights meanwhile. On Hopper, most stacks go to `hopper/lora.cu` instead.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from exserve.kernels.gemm.matmul import MAX_FUSED_TOKENS
from exserve.kernels.hopper import lora as hopper
from exserve.kernels.hopper.nvrtc import runs_on
from exserve.kernels.metadata import LORA_PANEL, LoraStack
from exserve.kernels.triton_utils import (
    is_hopper,
    load_saturated,
    pdl_launch_next,
    pdl_wait,
    store_saturated,
)

SPLIT_INPUTS, MAX_SPLITS = 512, 32
"""Few ranks cannot fill the device, so the shrink GEMM uses split-K."""
MAX_PARTIAL_BYTES = 64 * 2**20
_FEW_TOKENS, _RANKS, _INPUTS = 32, tl.constexpr(64), tl.constexpr(64)
"""A tile this small fits in the shared memory that the layer's GEMM leaves."""
_LONG_TILES = 8
"""In a long step, a program of the expand keeps its weights for this many tiles of tokens."""
_LONG_SPLITS = 2
_PANEL = tl.constexpr(LORA_PANEL)


def add_lora(output: Tensor, x: Tensor, stack: LoraStack, adapters: Tensor) -> None:
    if runs_on(x) and hopper.takes(output, x, stack):
        is_beside_gemm = stack.runs_beside_gemm and len(x) <= MAX_FUSED_TOKENS
        hopper.add_lora(output, x, stack, adapters, is_beside_gemm)
        return
    num_splits = min(triton.cdiv(stack.a.shape[1], SPLIT_INPUTS), MAX_SPLITS)
    if len(x) <= MAX_FUSED_TOKENS:
        _add(output, x, stack, adapters, num_splits, is_short=True)
        return
    step = _most_tokens(stack, num_splits)
    for own, inputs, numbers in zip(
        *(each.split(step) for each in (output, x, adapters)), strict=True
    ):
        _add(own, inputs, stack, numbers, num_splits, is_short=False)


def shrink(x: Tensor, stack: LoraStack, adapters: Tensor) -> Tensor:
    """[ranks / 8, tokens, 8] of a long step, with zeros for other adapters' ranks.

    So what a warp of the CUDA GEMM loads at once is contiguous.
    """
    step = _most_tokens(stack, _LONG_SPLITS)
    parts = [
        _shrink_all(inputs, stack, numbers, _LONG_SPLITS, is_short=False, in_eights=True)
        for inputs, numbers in zip(x.split(step), adapters.split(step), strict=True)
    ]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def _most_tokens(stack: LoraStack, num_splits: int) -> int:
    """For one shrink GEMM, whose partial sums take about MAX_PARTIAL_BYTES."""
    return int(64 * triton.cdiv(MAX_PARTIAL_BYTES, 64 * 4 * num_splits * len(stack.a)))


def _tile_tokens(num_tokens: int, is_short: bool) -> int:
    return 16 if num_tokens <= 16 else _FEW_TOKENS if is_short else 2 * _FEW_TOKENS


def _shrink_all(
    x: Tensor,
    stack: LoraStack,
    adapters: Tensor,
    num_splits: int,
    is_short: bool,
    in_eights: bool = False,
) -> Tensor:
    num_tokens, (num_ranks, num_inputs) = len(x), stack.a.shape
    tokens = _tile_tokens(num_tokens, is_short)
    # Programs that run at once share their tokens, so `x` is read from memory once.
    grid = num_splits, triton.cdiv(num_ranks, _RANKS.value), triton.cdiv(num_tokens, tokens)
    if is_short:
        buffers = _lasting_buffers(num_splits, MAX_FUSED_TOKENS, num_ranks, x.dtype, x.device)
    else:
        buffers = _buffers(num_splits, num_tokens, num_ranks, x.dtype, x.device)
    _shrink[grid](
        x,
        stack.a,
        stack.owners,
        adapters,
        *buffers,
        num_tokens,
        int(is_short and stack.runs_beside_gemm),
        num_inputs,
        num_ranks,
        tokens,
        num_splits,
        in_eights,
        num_stages=3 if is_short else 5,
        launch_pdl=is_hopper(),
    )
    return buffers[-1].view(-1, num_tokens, 8) if in_eights else buffers[-1]


def _add(
    output: Tensor, x: Tensor, stack: LoraStack, adapters: Tensor, num_splits: int, is_short: bool
) -> None:
    num_tokens, (num_outputs, num_ranks) = len(x), stack.b.shape
    tokens = _tile_tokens(num_tokens, is_short)
    band, num_tiles = stack.band or num_ranks, 1 if is_short else _LONG_TILES
    _expand_into[
        (triton.cdiv(num_outputs, LORA_PANEL), triton.cdiv(num_tokens, tokens * num_tiles))
    ](
        _shrink_all(x, stack, adapters, num_splits, is_short),
        stack.b,
        stack.first_ranks,
        output,
        num_tokens,
        num_ranks,
        num_outputs,
        output.stride(0),
        *stack.b.stride(),
        band,
        max(triton.next_power_of_2(band), 16) if band <= 128 else 64,
        tokens,
        num_tiles,
        num_stages=1,
        launch_pdl=is_hopper(),
    )


def _buffers(
    num_splits: int, num_tokens: int, num_ranks: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """The shrink's partial sums, how many of them each tile has, and its result."""
    num_tiles = triton.cdiv(num_tokens, _FEW_TOKENS) * triton.cdiv(num_ranks, _RANKS.value)
    return (
        torch.empty(num_splits, num_tokens, num_ranks, dtype=torch.float32, device=device),
        torch.zeros(num_tiles, dtype=torch.int32, device=device),
        torch.empty(num_tokens, num_ranks, dtype=dtype, device=device),
    )


# New ones could be given memory that the GEMM beside the shrink is still reading.
_lasting_buffers = cache(_buffers)


@triton.jit(do_not_specialize=["num_tokens", "is_beside_gemm"])
def _shrink(
    x: tl.tensor,
    a: tl.tensor,
    owners: tl.tensor,
    adapters: tl.tensor,
    partials: tl.tensor,
    counts: tl.tensor,
    shrunk: tl.tensor,
    num_tokens: tl.tensor,
    is_beside_gemm: tl.tensor,
    INPUTS: tl.constexpr,
    RANKS: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
    IN_EIGHTS: tl.constexpr,
) -> None:
    """The last program to finish a tile adds up its splits."""
    tile, split = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1), tl.program_id(0)
    tokens = tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)[None, :]
    ranks = tl.program_id(1) * _RANKS + tl.arange(0, _RANKS)[:, None]
    is_rank, is_token = ranks < RANKS, tokens < num_tokens
    is_own = tl.load(adapters + tokens, is_token) == tl.load(owners + ranks, is_rank)
    is_used = tl.max((is_own & is_token & is_rank).to(tl.int32), 1, keep_dims=True) > 0
    end = tl.where(tl.max(is_used.to(tl.int32)) > 0, INPUTS, 0)
    if is_beside_gemm:  # That GEMM waited for `x` before it let this kernel start.
        pdl_launch_next()
    else:
        pdl_wait()
    total = tl.zeros((_RANKS, TOKENS), tl.float32)
    for start in range(split * _INPUTS, end, SPLITS * _INPUTS):
        inputs = start + tl.arange(0, _INPUTS)
        rows, columns = inputs[:, None], inputs[None, :]
        weights = tl.load(a + ranks * INPUTS + columns, is_used & (columns < INPUTS), 0)
        is_value = is_token & (rows < INPUTS)
        values = tl.load(x + tokens * INPUTS + rows, is_value, 0, cache_modifier=".cg")
        total = tl.dot(weights, values, total)
    places, is_real = tokens * RANKS + ranks, is_token & is_rank
    tl.store(partials + split * num_tokens * RANKS + places, total, is_real & is_own)
    tl.debug_barrier()
    if tl.atomic_add(counts + tile, 1) == SPLITS - 1:
        tl.store(counts + tile, 0)
        total = tl.zeros_like(total)
        for other in tl.static_range(SPLITS):
            partial = partials + other * num_tokens * RANKS + places
            total += tl.load(partial, is_real & is_own, 0.0, cache_modifier=".cg")
        if IN_EIGHTS:
            places = (ranks // 8 * num_tokens + tokens) * 8 + ranks % 8
        store_saturated(shrunk + places, total, is_real)
    if tile + split == 0:  # So that waiting for this kernel is waiting for the GEMM too.
        pdl_wait()


@triton.jit(do_not_specialize=["num_tokens"])
def _expand_into(
    shrunk: tl.tensor,
    b: tl.tensor,
    first_ranks: tl.tensor,
    output: tl.tensor,
    num_tokens: tl.tensor,
    RANKS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    BAND: tl.constexpr,
    STEP: tl.constexpr,
    TOKENS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    outputs = tl.program_id(0) * _PANEL + tl.arange(0, _PANEL)[:, None]
    is_output, steps = outputs < OUTPUTS, tl.arange(0, STEP)
    first = 0 if first_ranks is None else tl.multiple_of(tl.load(first_ranks + tl.program_id(0)), 8)
    rows, columns = first + steps[:, None], first + steps[None, :]
    b += outputs * OUTPUT_STRIDE + columns * RANK_STRIDE
    weights = tl.load(b, is_output & (columns < RANKS), 0)
    pdl_wait()
    # A second stage of anything wider would not fit in a small card's shared memory.
    STAGES: tl.constexpr = 2 if BAND <= STEP and output.dtype.element_ty != tl.float32 else 1
    for tile in tl.range(TILES, num_stages=STAGES):
        tokens = (tl.program_id(1) * TILES + tile) * TOKENS + tl.arange(0, TOKENS)[None, :]
        is_token = tokens < num_tokens
        targets, values = output + tokens * WIDTH + outputs, shrunk + tokens * RANKS + rows
        before = load_saturated(targets, is_token & is_output)
        total = tl.dot(weights, tl.load(values, is_token & (rows < RANKS), 0))
        for start in range(STEP, BAND, STEP):
            more = tl.load(b + start * RANK_STRIDE, is_output & (start + columns < RANKS), 0)
            total = tl.dot(
                more, tl.load(values + start, is_token & (start + rows < RANKS), 0), total
            )
        store_saturated(targets, before + total, is_token & is_output)
