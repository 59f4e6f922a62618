"""Decoding one tile of `packing` to fp16 in registers, and the orders in which it comes out.

On Hopper the GEMM is bound by these integer instructions, and not by memory. So one funnel shift
serves two states that lie 16 bits apart, and the last step of each codebook makes two values.
"""

import triton
import triton.language as tl

from exserve.kernels.exl3 import layout
from exserve.kernels.exl3.packing import UNIT_WORDS
from exserve.kernels.gemm.tiles import _halves, _pair
from exserve.kernels.triton_utils import IS_INTERPRETED, is_hopper

UNIT = tl.constexpr(UNIT_WORDS)
_SIGNS = tl.constexpr(0x80008000 - 2**32)
_MASK, _XOR = tl.constexpr(layout.HALVES_MASK - 2**32), tl.constexpr(layout.HALVES_XOR)
_SCALE, _OFFSET = tl.constexpr(layout.MUL1_SCALE), tl.constexpr(layout.MUL1_OFFSET)


def tensor_core_run() -> int:
    """A tensor core deals a tile's inputs to four threads in turn, this many at a time.

    Any run is correct on any card; the right one spares threads from trading weights.
    """
    return 2 if is_hopper() else 4


@triton.constexpr_function
def num_kinds(kinds: int) -> int:
    return kinds.bit_count()


@triton.constexpr_function
def nth_kind(kinds: int, index: int) -> int:
    return [kind for kind in range(kinds.bit_length()) if kinds >> kind & 1][index]


@triton.constexpr_function
def quarter_words(kind: int) -> int:
    """Twice its bits for each weight."""
    return kind % 17


@triton.constexpr_function
def _is_mul1(kind: int) -> bool:
    return layout.CODEBOOKS[kind // 17] == "mul1"


@triton.constexpr_function
def _multiplier(kind: int) -> int:
    """As an int32."""
    return (layout.MULTIPLIERS[layout.CODEBOOKS[kind // 17]] + 2**31) % 2**32 - 2**31


@triton.constexpr_function
def _addend(kind: int) -> int:
    return layout.ADDEND_3INST if layout.CODEBOOKS[kind // 17] == "3inst" else 0


@triton.jit
def load_stream(words: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """A tile's words for each thread and ring, from the one before its quarter on."""
    COUNT: tl.constexpr = quarter_words(KIND)
    WIDE: tl.constexpr = 2 - COUNT % 2
    # A quarter's first states begin in the last word of the quarter before it.
    threads = tl.arange(0, 128)[:, None]
    before = threads & 0x73 | (threads - 4) & 0xC
    last = words + (COUNT - WIDE) * UNIT + 2 * (WIDE - 1)
    stream: tl.tuple = (tl.load(last + before * (2 * WIDE) + tl.arange(0, 2)[None, :]),)
    for index in tl.static_range(COUNT // WIDE):
        plane = tl.load(words + index * WIDE * UNIT + tl.arange(0, WIDE * UNIT))
        if WIDE == 2:
            first, second = plane.reshape(128, 2, 2).permute(0, 2, 1).split()
            stream += (first, second)
        else:
            stream += (plane.reshape(128, 2),)
    return stream


@triton.jit
def decode_tile(words: tl.tensor, KIND: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """fp16 [128 outputs, 128 inputs] of Q, each in an order of its own."""
    values = _halves(_decode_pairs(load_stream(words, KIND), KIND, 0, 1))
    # From (warp, lane / 4, lane % 4, ring, c0, t, h, g and e) to a tensor core's order.
    values = values.reshape(4, 8, 4, 2, 2, 4, 2, 4).permute(4, 0, 6, 1, 2, 3, 5, 7)
    return values.reshape(128, 4, 32 // RUN, RUN).permute(0, 2, 1, 3).reshape(128, 128)


@triton.jit
def in_output_order(x: tl.tensor) -> tl.tensor:
    """Sort the rows of a decoded tile, or of a matmul with one, by output."""
    WIDTH: tl.constexpr = x.shape[1]
    return x.reshape(2, 4, 2, 2, 4, WIDTH).permute(1, 3, 2, 4, 0, 5).reshape(128, WIDTH)


@triton.jit
def in_input_order(x: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Sort the columns of a decoded tile by input."""
    x = x.reshape(128, 32 // RUN, 4, RUN).permute(0, 2, 1, 3)
    return x.reshape(128, 8, 4, 2, 2).permute(0, 1, 3, 2, 4).reshape(128, 128)


@triton.jit
def in_column_order(x: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """The inverse of that: [rows, 128 inputs] in the order of a decoded tile's columns."""
    ROWS: tl.constexpr = x.shape[0]
    x = x.reshape(ROWS, 8, 2, 4, 2).permute(0, 1, 3, 2, 4)
    return x.reshape(ROWS, 4, 32 // RUN, RUN).permute(0, 2, 1, 3).reshape(ROWS, 128)


@triton.jit
def hadamard_dot(x: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """The Hadamard transform of fp16 [128, columns] down its rows, in fp32 and not normalized.

    A tile's orders only permute the bits of an index, so the transform is the same in those orders.
    """
    # The two halves of the rows begin with the same products. If they also began from the same
    # zeros, ptxas 12.8 would merge them, and then wait after every wgmma in the whole kernel.
    signs = (tl.arange(0, 128) // 64 << 31)[:, None].broadcast_to(128, x.shape[1])
    return tl.dot(_hadamard_matrix(RUN), x, signs.to(tl.float32, bitcast=True))


@triton.jit
def _hadamard_matrix(RUN: tl.constexpr) -> tl.tensor:
    """fp16 [128, 128]: `(-1) ** popcount(row & column)`, built where a tensor core wants it."""
    threads = tl.arange(0, 128)
    rows = threads // 32 * 16 + threads % 32 // 4
    rows = tl.join(tl.join(rows, rows + 64), tl.join(rows + 8, rows + 72))
    shared = rows // RUN & (threads % 4)[:, None, None]
    # A word holds an even column and the next. Each further bit of the column doubles the words.
    words = _pair(1) ^ ((shared ^ shared >> 1) & 1) * _SIGNS ^ rows << 31
    for bit in tl.static_range(6, 0, -1):
        if (1 << bit) & (3 * RUN) == 0:
            words = tl.join(words, words ^ (rows >> bit & 1) * _SIGNS)
            rows = tl.join(rows, rows)
    signs = _halves(words).reshape(4, 8, 4, 2, 2, 32 // RUN, RUN)
    return signs.permute(3, 0, 4, 1, 5, 2, 6).reshape(128, 128)


@triton.jit
def _decode_pairs(
    stream: tl.tuple, KIND: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """Every STEP-th pair of positions from FIRST on, along new last axes."""
    if STEP == 32:
        low, high = hash_state(stream, KIND, 2 * FIRST), hash_state(stream, KIND, 2 * FIRST + 1)
        pairs = _sum_bytes(low, high) if _is_mul1(KIND) else _sum_halves(low, high)
    else:
        pairs = tl.join(
            _decode_pairs(stream, KIND, FIRST, STEP * 2),
            _decode_pairs(stream, KIND, FIRST + STEP, STEP * 2),
        )
    return pairs


@triton.jit
def hash_state(stream: tl.tuple, KIND: tl.constexpr, POSITION: tl.constexpr) -> tl.tensor:
    END: tl.constexpr = (POSITION + 1) * quarter_words(KIND) // 2
    INDEX: tl.constexpr = (END + 31) // 32
    SHIFT: tl.constexpr = 32 * INDEX - END
    window = stream[INDEX]
    if SHIFT % 16 != 0:
        window = _funnel_shift(stream[INDEX - 1], window, SHIFT % 16)
    return (window >> SHIFT // 16 * 16 & 0xFFFF) * _multiplier(KIND) + _addend(KIND)


@triton.jit
def _funnel_shift(high: tl.tensor, low: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """The low word of `(high, low) >> SHIFT`. As assembly, LLVM keeps it one shared instruction."""
    if IS_INTERPRETED:  # It runs no assembly.
        result = high << 32 - SHIFT | low >> SHIFT & (1 << 32 - SHIFT) - 1
    else:
        result = tl.inline_asm_elementwise(
            "shf.r.clamp.b32 $0, $1, $2, $3;",
            "=r,r,r,r",
            [low, high, SHIFT],
            tl.int32,
            is_pure=True,
            pack=1,
        )
    return result


@triton.jit
def _sum_bytes(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """mul1's values of two hashes, in one word. From 0x6400, which is 1024, fp16 counts in ones."""
    if IS_INTERPRETED:
        sums = tl.join(low, high)
        sums = (sums & 0xFF) + (sums >> 8 & 0xFF) + (sums >> 16 & 0xFF) + (sums >> 24 & 0xFF)
        sums = (sums + 0x6400).to(tl.int16).to(tl.float16, bitcast=True)
        result = _word((sums.to(tl.float32) * _SCALE + _OFFSET).to(tl.float16))
    else:
        result = tl.inline_asm_elementwise(
            """{
            .reg .b32 low, high, both;
            dp4a.u32.u32 low, $1, $3, 0x6400;
            dp4a.u32.u32 high, $2, $3, 0x6400;
            prmt.b32 both, low, high, 0x5410;
            fma.rn.f16x2 $0, both, $4, $5;
            }""",
            "=r,r,r,r,r,r",
            [low, high, 0x01010101, _pair(_SCALE), _pair(_OFFSET)],
            tl.int32,
            is_pure=True,
            pack=1,
        )
    return result


@triton.jit
def _sum_halves(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The other codebooks' values of two hashes, in one word."""
    if IS_INTERPRETED:
        first, second = _halves(tl.join(low, high) & _MASK ^ _XOR).split()
        result = _word(first + second)
    else:
        result = tl.inline_asm_elementwise(
            """{
            .reg .b32 low, high;
            .reg .b16 a, b, c, d;
            lop3.b32 low, $1, $3, $4, 0x6A;
            lop3.b32 high, $2, $3, $4, 0x6A;
            mov.b32 {a, b}, low;
            mov.b32 {c, d}, high;
            add.rn.f16 a, a, b;
            add.rn.f16 c, c, d;
            mov.b32 $0, {a, c};
            }""",
            "=r,r,r,r,r",
            [low, high, _MASK, _XOR],
            tl.int32,
            is_pure=True,
            pack=1,
        )
    return result


@triton.jit
def _word(halves: tl.tensor) -> tl.tensor:
    low, high = halves.to(tl.uint16, bitcast=True).to(tl.int32).split()
    return low | high << 16
