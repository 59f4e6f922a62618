"""The two kernels over a packed matrix: a fused split-K GEMM, and dequantization to fp16."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from exserve.kernels.gemm.layout import PLANE_WORDS, TILE
from exserve.kernels.gemm.packing import PackedMatrix
from exserve.kernels.gemm.tiles import (
    INLINE_HEADER,
    PLANE,
    dequantize_tile,
    has_width,
    header_words,
    in_output_order,
    tile_words,
    width,
)
from exserve.kernels.linear import MAX_SPLIT_K, partials_dtype
from exserve.kernels.triton_utils import (
    IS_INTERPRETED,
    is_hopper,
    num_multiprocessors,
    pdl_wait,
    shared_memory_bytes,
    store_saturated,
)

MAX_FUSED_TOKENS = 512
"""Past this, dequantizing the matrix into a scratch buffer and calling cuBLAS beats Triton."""

NUM_STAGES = {16: 3, 32: 4, 64: 3, 128: 2}
"""The most tiles in flight, by a program's tokens."""
EXL2_EXTRA_STAGES = {16: 2, 32: 0, 64: 0, 128: 0}
GPTQ_EXTRA_STAGES = {16: 4, 32: 1, 64: 1, 128: 0}
"""With room for a third program, some multiprocessors would get three and others one."""
PROGRAMS_PER_MULTIPROCESSOR = 2


@dataclass(frozen=True)
class Tiling:
    tokens: int
    """Tokens for each program."""
    num_splits: int
    """Split-K: the programs that share each panel's inputs."""


def choose_tiling(num_tokens: int, num_tiles: int, num_panels: int) -> Tiling:
    """The rules are fixed, so nothing is autotuned at start or while serving."""
    tokens = min(max(triton.next_power_of_2(num_tokens), 16), max_program_tokens())
    num_programs = triton.cdiv(num_tokens, tokens) * num_panels
    num_splits = PROGRAMS_PER_MULTIPROCESSOR * num_multiprocessors() // num_programs
    return Tiling(tokens, max(min(num_splits, MAX_SPLIT_K, num_tiles), 1))


def max_program_tokens() -> int:
    """Before Hopper, a wider program would pass its weights through shared memory."""
    return 128 if is_hopper() else 32


def program_shared_bytes() -> int:
    """What a program may take, so that PROGRAMS_PER_MULTIPROCESSOR fit. CUDA keeps 1 KiB."""
    return shared_memory_bytes() // PROGRAMS_PER_MULTIPROCESSOR - 1024


@triton.constexpr_function
def _num_stages(bits: int, tokens: int, shared_bytes: int, num_extra: int) -> int:
    """All stages but one hold a tile's planes, inputs and headers in shared memory."""
    stage_bytes = 4 * bits * PLANE_WORDS + 2 * tokens * TILE + 12 * TILE
    return min(NUM_STAGES[tokens] + num_extra, 1 + shared_bytes // stage_bytes)


def gemm(x: Tensor, matrix: PackedMatrix, bias: Tensor | None, tiling: Tiling) -> Tensor:
    """[splits, tokens, outputs]. Split-K uses no atomics, so a run repeats bit for bit."""
    num_tokens, num_inputs = x.shape
    dtype = partials_dtype(tiling.num_splits, num_tokens, x.dtype)
    partials = x.new_empty(tiling.num_splits, num_tokens, matrix.num_outputs, dtype=dtype)
    _gemm[(triton.cdiv(num_tokens, tiling.tokens), len(matrix.panels), tiling.num_splits)](
        x,
        *matrix_arguments(matrix),
        bias,
        partials,
        num_tokens,
        num_inputs,
        matrix.num_outputs,
        matrix.has_zero_points,
        matrix.run,
        tiling.tokens,
        program_shared_bytes(),
        (GPTQ_EXTRA_STAGES if matrix.has_zero_points else EXL2_EXTRA_STAGES)[tiling.tokens],
        launch_pdl=is_hopper(),
    )
    return partials


def matrix_arguments(matrix: PackedMatrix) -> tuple[Tensor, Tensor, Tensor | None, int, int, float]:
    """What the kernels take of a matrix."""
    headers = None if matrix.has_inline_headers else matrix.headers
    num_groups = matrix.headers.shape[1]
    return matrix.words, matrix.panels, headers, num_groups, matrix.reciprocal, matrix.gain


@triton.jit(do_not_specialize=["num_tokens", "num_groups", "reciprocal"])
def _gemm(
    x: tl.tensor,
    words: tl.tensor,
    panels: tl.tensor,
    headers: tl.tensor,
    num_groups: tl.tensor,
    reciprocal: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    num_tokens: tl.tensor,
    num_inputs: tl.tensor,
    num_outputs: tl.tensor,
    ZERO_POINTS: tl.constexpr,
    RUN: tl.constexpr,
    TOKENS: tl.constexpr,
    SHARED_BYTES: tl.constexpr,
    EXTRA_STAGES: tl.constexpr,
) -> None:
    panel, split = tl.program_id(1), tl.program_id(2)
    first = split * (num_inputs // 128) // tl.num_programs(2)
    last = (split + 1) * (num_inputs // 128) // tl.num_programs(2)
    start = seek(
        words, panels, headers, num_groups, reciprocal, num_inputs, panel, first, ZERO_POINTS
    )
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[None, :]
    x += tokens * num_inputs
    pdl_wait()
    total = gain * multiply_panel(
        start, x, tokens < num_tokens, first, last, ZERO_POINTS, RUN, SHARED_BYTES, EXTRA_STAGES
    )
    outputs = panel * 128 + tl.arange(0, 128)[:, None]
    if bias is not None:
        total += tl.load(bias + outputs, tl.where(split == 0, outputs < num_outputs, False), 0.0)
    partials += (split * num_tokens + tokens) * num_outputs + outputs
    store_saturated(partials, total, (tokens < num_tokens) & (outputs < num_outputs))


@triton.jit
def multiply_panel(
    start: tl.tuple,
    x: tl.tensor,
    is_token: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    ZERO_POINTS: tl.constexpr,
    RUN: tl.constexpr,
    SHARED_BYTES: tl.constexpr,
    EXTRA_STAGES: tl.constexpr,
) -> tl.tensor:
    """[128, tokens], without the gain: tiles `first` to `last`, times the rows that `x` is at.

    The weights are the tensor core's left operand, the only one that it takes from registers.
    """
    TOKENS: tl.constexpr = x.shape[1]
    words, headers, bounds = start
    x += tl.arange(0, 128)[:, None]
    total = tl.zeros((128, TOKENS), tl.float32)
    for index in tl.static_range(6):
        low, high = tl.maximum(bounds[index], first), tl.minimum(bounds[index + 1], last)
        if has_width(index, ZERO_POINTS) and low < high:
            for tile in tl.range(
                low, high, num_stages=_num_stages(width(index), TOKENS, SHARED_BYTES, EXTRA_STAGES)
            ):
                weights = dequantize_tile(words, headers, tile, width(index), ZERO_POINTS, RUN)
                inputs = tl.load(x + tile * 128, is_token, 0.0)
                total = _materialize(tl.dot(weights, inputs, total))
                words += tile_words(index, len(headers) == 0)
    return in_output_order(total)


@triton.jit
def _materialize(total: tl.tensor) -> tl.tensor:
    """An opaque use of the accumulator, so that Triton ends each `tl.dot` within its own tile.

    Otherwise ptxas serializes Hopper's asynchronous wgmma instructions, and waits after each one.
    """
    if not IS_INTERPRETED:
        total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, is_pure=True, pack=1)
    return total


def dequantize(matrix: PackedMatrix) -> Tensor:
    """The matrix in fp16: [outputs, inputs in the matrix's order]."""
    num_panels, num_inputs = len(matrix.panels), len(matrix.order)
    dense = matrix.words.new_empty(num_panels * TILE, num_inputs, dtype=torch.float16)
    _dequantize[(num_inputs // TILE, num_panels)](
        *matrix_arguments(matrix),
        dense,
        num_inputs,
        matrix.has_zero_points,
        matrix.run,
        launch_pdl=is_hopper(),
    )
    return dense[: matrix.num_outputs]


@triton.jit(do_not_specialize=["num_groups", "reciprocal"])
def _dequantize(
    words: tl.tensor,
    panels: tl.tensor,
    headers: tl.tensor,
    num_groups: tl.tensor,
    reciprocal: tl.tensor,
    gain: tl.tensor,
    dense: tl.tensor,
    num_inputs: tl.tensor,
    ZERO_POINTS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    tile, panel = tl.program_id(0), tl.program_id(1)
    words, own_headers, bounds = seek(
        words, panels, headers, num_groups, reciprocal, num_inputs, panel, tile, ZERO_POINTS
    )
    dense += (panel.to(tl.int64) * num_inputs + tile) * 128
    dense += tl.arange(0, 128)[:, None] * num_inputs + tl.arange(0, 128)[None, :]
    pdl_wait()
    for index in tl.static_range(6):
        if has_width(index, ZERO_POINTS) and (bounds[index] <= tile) & (tile < bounds[index + 1]):
            weights = dequantize_tile(words, own_headers, tile, width(index), ZERO_POINTS, RUN)
            tl.store(dense, in_output_order(weights) * gain)


@triton.jit
def seek(
    words: tl.tensor,
    panels: tl.tensor,
    headers: tl.tensor,
    num_groups: tl.tensor,
    reciprocal: tl.tensor,
    num_inputs: tl.tensor,
    panel: tl.tensor,
    tile: tl.tensor,
    ZERO_POINTS: tl.constexpr,
) -> tl.tuple:
    """A tile's first word, its panel's headers, and the bounds: width `i` spans `[i : i + 2]`."""
    bounds: tl.tuple = (tile * 0,)
    if ZERO_POINTS:  # With one width, there is no need to wait for the table.
        words += (panel.to(tl.int64) * (num_inputs // 128) + tile) * (4 * PLANE)
        for index in tl.static_range(6):
            bounds += (bounds[0] + (num_inputs // 128 if width(index) <= 4 else 0),)
    else:
        entry = panels + panel * 8
        words += tl.load(entry).to(tl.int64) * PLANE
        for index in tl.static_range(6):
            bounds += (tl.load(entry + 2 + index),)
            num_before = tl.minimum(bounds[index + 1], tile) - tl.minimum(bounds[index], tile)
            words += num_before * width(index) * PLANE
    own_headers: tl.tuple = ()
    if headers is None:
        words += (panel.to(tl.int64) * (num_inputs // 128) + tile) * INLINE_HEADER
    else:
        own_headers += (headers + panel * num_groups * header_words(ZERO_POINTS), reciprocal)
    return words, own_headers, bounds
