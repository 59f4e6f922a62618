"""The GEMM's loop for mul1 and a few tokens, on int8 tensor cores.

A mul1 weight is affine in the sum of its hash's four bytes. So the hash goes to `mma` as it is,
against an input that is repeated four times, and nothing is left to decode. Inputs are 16-bit fixed
point with a scale for each block, as two signed bytes that take a column of the `mma` each.
"""

import triton
import triton.language as tl

from exserve.kernels.exl3 import layout
from exserve.kernels.exl3.tiles import UNIT, hash_state, load_stream, quarter_words
from exserve.kernels.triton_utils import IS_INTERPRETED

MAX_TOKENS = 4
"""What one `mma` takes. With two of them, the fp16 loop is faster."""
RUN = tl.constexpr(16)
"""As `tensor_core_run`: a thread loads this many bytes at once."""
_LARGEST = tl.constexpr(127 * 256)
_SCALE = tl.constexpr(layout.MUL1_SCALE)
_OFFSET = tl.constexpr(1024 * layout.MUL1_SCALE + layout.MUL1_OFFSET)


@triton.jit
def store_fixed_point(
    blocks: tl.tensor, row: tl.tensor, sums: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Store fp32 [blocks, 128] from a row's block `first` on: its low bytes, and then its high.

    `sums` gets each block's scale, and the sum of its rounded values.
    """
    numbers = first + tl.arange(0, blocks.shape[0])[:, None]
    scales = tl.max(tl.abs(blocks), 1, keep_dims=True) / _LARGEST
    rounded = tl.floor(blocks / tl.maximum(scales, 1e-30) + 0.5)
    is_real, values = numbers < WIDTH // 128, rounded.to(tl.int32)
    row += numbers * 128 + tl.arange(0, 128)[None, :]
    tl.store(row, values.to(tl.int8), is_real)
    tl.store(row + WIDTH, (values + 128 >> 8).to(tl.int8), is_real)
    tl.store(sums + 2 * numbers, scales, is_real)
    tl.store(sums + 2 * numbers + 1, tl.sum(rounded, 1, keep_dims=True) * scales, is_real)


@triton.jit
def accumulate(
    start: tl.tensor,
    x: tl.tensor,
    sums: tl.tensor,
    num_tokens: tl.tensor,
    num_tiles: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    KIND: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """fp32 [128, 16 tokens], with its rows in a decoded tile's order.

    Each tensor in the loop has one element for each thread, as in CUDA.
    """
    threads = tl.arange(0, 128)
    column, token = threads[:, None] % 32 // 4, threads % 4
    x = x.to(tl.pointer_type(tl.int32)) + column * num_tiles * 32
    x += threads[:, None] % 4 * 4 + tl.arange(0, 4)[None, :]
    sums += token[:, None] * num_tiles * 2 + tl.arange(0, 2)[None, :]
    is_column, is_token = column // 2 < num_tokens, token[:, None] < num_tokens
    zero = tl.zeros((128,), tl.float32)
    totals = zero, zero, zero, zero
    words = start + first * (quarter_words(KIND) * UNIT)
    for tile in tl.range(first, last, num_stages=STAGES):
        stream = load_stream(words, KIND)
        words += quarter_words(KIND) * UNIT
        inputs = x + tile * 32
        rings = _words(tl.load(inputs, is_column, 0)), _words(tl.load(inputs + 16, is_column, 0))
        scale, input_sum = tl.load(sums + tile * 2, is_token, 0.0).split()
        digits = _multiply_half(stream, rings, KIND, 0) + _multiply_half(stream, rings, KIND, 1)
        new_totals: tl.tuple = ()
        for row in tl.static_range(4):
            exact = digits[2 * row].to(tl.float32) + 256 * digits[2 * row + 1].to(tl.float32)
            new_totals += (totals[row] + exact * (scale * _SCALE) + input_sum * _OFFSET,)
        totals = new_totals
    return _as_tile(totals)


@triton.jit
def _multiply_half(
    stream: tl.tuple, rings: tl.tuple, KIND: tl.constexpr, HALF: tl.constexpr
) -> tl.tuple:
    """Two of a thread's outputs for one token, each as the sums for the low and the high bytes."""
    zero = tl.zeros((128,), tl.int32)
    digits = zero, zero, zero, zero
    for word in tl.static_range(4):
        for byte in tl.static_range(4):
            upper = hash_state(stream, KIND, 32 * HALF + 8 * word + byte).split()
            lower = hash_state(stream, KIND, 32 * HALF + 8 * word + 4 + byte).split()
            digits = _mma(digits, upper, lower, rings[0][word], rings[1][word], byte)
    return digits


@triton.jit
def _words(x: tl.tensor) -> tl.tuple:
    even, odd = x.reshape(128, 2, 2).split()
    return even.split()[0], odd.split()[0], even.split()[1], odd.split()[1]


@triton.jit
def _as_tile(totals: tl.tuple) -> tl.tensor:
    own = tl.join(tl.join(totals[0], totals[1]), tl.join(totals[2], totals[3]))
    zeros = tl.zeros_like(own)
    padded = tl.join(tl.join(own, zeros), tl.join(zeros, zeros))
    # From (warp, lane / 4, token, row, half, padding).
    return padded.reshape(4, 8, 4, 2, 2, 4).permute(4, 0, 3, 1, 5, 2).reshape(128, 16)


@triton.jit
def _mma(
    sums: tl.tuple,
    upper: tl.tuple,
    lower: tl.tuple,
    first: tl.tensor,
    second: tl.tensor,
    BYTE: tl.constexpr,
) -> tl.tuple:
    """`mma.m16n8k32` on two rows' pairs of hashes, and one byte of each of two words."""
    if IS_INTERPRETED:  # It runs no assembly.
        inputs = (tl.join(first, second) << 24 - 8 * BYTE >> 24).reshape(4, 1, 8, 8)
        result: tl.tuple = ()
        for row in tl.static_range(2):
            hashes = tl.join((upper, lower)[row][0], (upper, lower)[row][1]).reshape(4, 8, 1, 8)
            weights = (hashes & 0xFF00FF) + (hashes >> 8 & 0xFF00FF)
            low, high = (
                tl.sum(inputs * (weights % 65536 + (weights >> 16)), 3).reshape(128, 2).split()
            )
            result += (sums[2 * row] + low, sums[2 * row + 1] + high)
    else:
        # Triton could give the elements to other threads. That must not pass unnoticed.
        result = tl.inline_asm_elementwise(
            """{
            .reg .b32 first, second, thread;
            .reg .pred is_misplaced;
            mov.u32 thread, %tid.x;
            setp.ne.u32 is_misplaced, thread, $15;
            @is_misplaced trap;
            prmt.b32 first, $8, 0, $14;
            prmt.b32 second, $9, 0, $14;
            mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32
                {$0, $1, $2, $3}, {$4, $5, $6, $7}, {first, second}, {$10, $11, $12, $13};
            }""",
            "=r,=r,=r,=r,r,r,r,r,r,r,r,r,r,r,r,r",
            [
                upper[0],
                lower[0],
                upper[1],
                lower[1],
                first,
                second,
                sums[0],
                sums[1],
                sums[2],
                sums[3],
                0x1111 * BYTE,
                tl.arange(0, 128),
            ],
            (tl.int32, tl.int32, tl.int32, tl.int32),
            is_pure=True,
            pack=1,
        )
    return result
