"""The layout that the GEMM kernels read, and its size. It needs neither torch nor Triton.

A matrix is cut into *panels* of 128 outputs, and each panel into *tiles* of 128 inputs. One
program of 128 threads takes a tile at a time. Each thread holds four adjacent outputs of one
*block* of 32 inputs, which is just what a tensor core wants from it once the inputs are reordered.
So dequantizing needs no exchange between threads, and a thread needs one scale for each output.

A tile has one bit width, the widest among its blocks. It is that many *planes* of int32 words,
each [thread, output]. An output's low half-words form a bit stream of the block's even inputs, and
its high half-words one of the odd inputs.

Scales lie apart, in a *header* for each panel and group of blocks. Where a checkpoint's groups
differ in size, a header covers their greatest common divisor.

- EXL2: 128 scale codes of 4 bits, then for each 32 outputs their scale unit, twice in fp16.
- GPTQ: 128 zero points of 8 bits, then 128 fp16 scales.

For EXL2 that is the *compact* layout, for when memory is short. By default each tile instead ends
in an *inline* header, with a word for each thread: its four scale codes, and then their unit. That
takes 0.2 bits more for each weight, but makes the GEMM faster.
"""

TILE = 128
BLOCK = 32
WIDTHS = (8, 6, 5, 4, 3, 2)
PLANE_WORDS = TILE * TILE // 32
EXL2_HEADER_WORDS = 16 + 4
GPTQ_HEADER_WORDS = 32 + 64
INLINE_HEADER_WORDS = 128

MAX_SCRATCH_BYTES = 256 * 2**20
"""A long step dequantizes at most this much of a matrix at a time, for cuBLAS."""


def packed_exl2_bytes(
    num_inputs: int, num_outputs: int, num_groups: int, num_words: int, is_compact: bool = False
) -> int:
    """From the checkpoint's shapes alone: `q_weight` is [words, outputs].

    Only the tensors' data tell each group's width and size, so it may be off by 0.15 bits a weight.
    """
    bits = 32 * num_words / num_inputs
    if not is_compact:
        return _packed_bytes(num_inputs, num_outputs, bits + INLINE_HEADER_WORDS / PLANE_WORDS, 0)
    is_even = num_inputs % (num_groups * BLOCK) == 0
    num_headers = num_groups if is_even else num_inputs // BLOCK
    return _packed_bytes(num_inputs, num_outputs, bits, num_headers * EXL2_HEADER_WORDS)


def packed_gptq_bytes(num_inputs: int, num_outputs: int, num_groups: int) -> int:
    """From the checkpoint's shapes alone: `scales` is [groups, outputs]."""
    num_rows = packed_gptq_inputs(num_inputs, num_groups)
    return _packed_bytes(num_rows, num_outputs, 4, num_groups * GPTQ_HEADER_WORDS)


def packed_gptq_inputs(num_inputs: int, num_groups: int) -> int:
    """The length of its `order`: groups are padded to whole blocks, and the last to a tile."""
    return _round_up(_round_up(num_inputs, num_groups * BLOCK), TILE)


def _packed_bytes(num_inputs: int, num_outputs: int, bits: float, header_words: int) -> int:
    num_inputs = _round_up(num_inputs, TILE)
    panel_words = round(num_inputs // TILE * bits * PLANE_WORDS) + header_words + 2 + len(WIDTHS)
    return 4 * (_round_up(num_outputs, TILE) // TILE * panel_words + num_inputs)


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
