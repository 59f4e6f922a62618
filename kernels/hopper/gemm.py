"""Launching `gemm.cu`, which multiplies by a `PackedMatrix`, or by a stack of experts in one."""

import ctypes
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from exserve.kernels.gemm.layout import GPTQ_HEADER_WORDS, INLINE_HEADER_WORDS, PLANE_WORDS, TILE
from exserve.kernels.gemm.packing import PackedMatrix
from exserve.kernels.hopper.lora import add_lora, fits
from exserve.kernels.hopper.nvrtc import MAX_SHARED_BYTES, address, kernel, runs_on
from exserve.kernels.hopper.tma import TensorMap, tensor_map
from exserve.kernels.linear import MAX_SPLIT_K, partials_dtype
from exserve.kernels.metadata import LoraStack
from exserve.kernels.triton_utils import num_multiprocessors

MAX_LORA_BAND = 512
MIN_TMA_TOKENS = 32
"""From this size of a block, TMA fetches a dense GEMM's inputs faster than warps do."""
MAX_DELTA_TOKENS = 16
"""At 64, it is slower to start LoRA's kernel before a gated GEMM than after it."""


class Budget(NamedTuple):
    """What a thread block takes."""

    shared_bytes: int
    registers: int
    """For each thread at launch. Those that copy then give all but `producer_registers` away."""
    producer_registers: int
    steps: int
    """Of a tensor core, for which a thread dequantizes at a time."""


_SHORT = Budget(160 * 1024, 80, 32, 1)
BUDGETS = {
    8: _SHORT,
    16: _SHORT,
    32: _SHORT._replace(registers=104, producer_registers=40),
    64: Budget(176 * 1024, 104, 40, 1),
    128: Budget(MAX_SHARED_BYTES, 168, 56, 2),
}
"""By a block's tokens. A short GEMM leaves room for the next kernel to start, and for LoRA's. It
takes over half of the shared memory, or some multiprocessors would get two blocks and others none.
"""
GROUPED_SHARED_BYTES = 128 * 1024
"""The most for blocks of up to 32 pairs, so that a shared expert's kernels fit beside it."""

_NUM_THREADS, _MIN_STAGES, _MAX_STAGES = 384, 3, 16
_POINTERS = (
    "x words headers panels bias output weights expert_ids table pairs "
    "shrunk lora_b owners first_ranks adapters deltas token_scales output_scales"
)
_NUMBERS = (
    "num_tokens num_tiles num_outputs num_splits num_groups reciprocal num_stages slot_bytes "
    "is_fp32 num_choices first_expert num_experts num_sides num_blocks is_per_pair is_per_side "
    "num_ranks band"
)


class _Arguments(ctypes.Structure):
    """`output` is [splits, choices * tokens, sides, outputs]. The other names are those of
    `PackedMatrix`, of the experts' `Blocks` and `Stack`, and of `LoraStack`."""

    _fields_ = (
        ("inputs", TensorMap),
        *((name, ctypes.c_void_p) for name in _POINTERS.split()),
        *((name, ctypes.c_int) for name in _NUMBERS.split()),
        ("gain", ctypes.c_float),
        ("padding", ctypes.c_char * 64),  # C++ aligns a tensor map, and so the struct's end.
    )


class Lora(NamedTuple):
    """Adapters that the GEMM adds before it stores."""

    stack: LoraStack
    adapters: Tensor
    shrunk: Tensor | None
    """Without it, LoRA's own kernel runs beside a gated GEMM, which only adds what that gives."""


class Fp8Scales(NamedTuple):
    """fp32. With them `x` is in FP8, in the matrix's order for that."""

    tokens: Tensor
    outputs: Tensor


def can_multiply(matrix: PackedMatrix, num_outputs: int) -> bool:
    """A thread stores four outputs at once."""
    return runs_on(matrix.words) and num_outputs % 4 == 0


def can_gate(matrix: PackedMatrix, num_outputs: int) -> bool:
    """Whether one launch can give `silu(gate) * up`, where each of the two has so many outputs."""
    return runs_on(matrix.words) and num_outputs % TILE == 0


def can_adapt(stack: LoraStack) -> bool:
    return stack.layout is not None and (stack.band or len(stack.a)) <= MAX_LORA_BAND


def can_add_deltas(x: Tensor, stack: LoraStack) -> bool:
    return len(x) <= MAX_DELTA_TOKENS and fits(stack)


def block_tokens(num_tokens: int) -> int:
    return int(min(max(next_power_of_2(num_tokens), min(BUDGETS)), max(BUDGETS)))


@cache
def choose_splits(num_tokens: int, num_tiles: int, num_outputs: int, is_fp8: bool = False) -> int:
    """The split-K that ends soonest, by a rough model in microseconds."""
    tokens = block_tokens(num_tokens)
    num_blocks = cdiv(num_tokens, tokens)
    if is_fp8:  # Or a size that the warm-up skips could be the first to need some kernel.
        num_tokens = num_blocks * tokens
    num_pieces = num_blocks * cdiv(num_outputs, 2 * TILE)

    def time(num_splits: int) -> float:
        num_waves = cdiv(num_pieces * num_splits, num_multiprocessors())
        piece = cdiv(num_tiles, num_splits) * max(tokens / (170 if is_fp8 else 100), 0.4) + 1
        partial_bytes = 4 * num_splits * num_tokens * num_outputs if num_splits > 1 else 0
        return float(num_waves * piece + partial_bytes / 2.5e6)

    return min(range(1, min(MAX_SPLIT_K, num_tiles) + 1), key=time)


def gemm(
    x: Tensor,
    matrix: PackedMatrix,
    bias: Tensor | None,
    num_splits: int,
    lora: Lora | None = None,
    is_gated: bool = False,
    scales: Fp8Scales | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """[splits, tokens, outputs], with the Triton GEMM's bits, or else one split of its SwiGLU."""
    num_tokens, num_outputs = len(x), matrix.num_outputs // (1 + is_gated)
    dtype = torch.half if is_gated else dtype or partials_dtype(num_splits, num_tokens, torch.half)
    output = x.new_empty(num_splits, num_tokens, num_outputs, dtype=dtype)
    fields = {"num_tokens": num_tokens, "num_outputs": num_outputs}
    fields |= {"num_choices": 1, "num_experts": 1, "num_sides": 1}
    if scales:
        fields |= {"token_scales": address(scales.tokens), "output_scales": address(scales.outputs)}
    if lora and lora.shrunk is None:
        deltas = _zeros(matrix.num_outputs, x.device)
        add_lora(deltas, x, lora.stack, lora.adapters, is_beside_gemm=False)
        fields["deltas"] = address(deltas)
    elif lora:
        stack = lora.stack
        fields |= {
            "shrunk": address(lora.shrunk),
            "lora_b": address(stack.b),
            "owners": address(stack.owners),
            "first_ranks": address(stack.first_ranks),
            "adapters": address(lora.adapters),
            "num_ranks": len(stack.a),
            "band": stack.band or len(stack.a),
        }
    tokens = block_tokens(num_tokens)
    launch(x, matrix, bias, output, tokens, cdiv(num_tokens, tokens), is_gated, **fields)
    return output


@cache
def _zeros(num_outputs: int, device: torch.device) -> Tensor:
    """LoRA's kernel adds to them, and the GEMM after it restores them."""
    return torch.zeros(MAX_DELTA_TOKENS, num_outputs, dtype=torch.float32, device=device)


def launch(
    x: Tensor,
    matrix: PackedMatrix,
    bias: Tensor | None,
    output: Tensor,
    tokens: int,
    most_blocks: int,
    is_gated: bool,
    **fields: Any,
) -> None:
    """`tokens` is the size of a block of them, and `fields` are the rest of the `_Arguments`."""
    _, num_groups, header_words = matrix.headers.shape
    has_one_header = matrix.group_blocks % 4 == 0 or not header_words
    slot_words = matrix.most_bits * PLANE_WORDS
    slot_words += (header_words or INLINE_HEADER_WORDS) * (1 if has_one_header else 4)
    slot_bytes = 128 * cdiv(slot_words, 32)
    stage_bytes = x.element_size() * tokens * TILE + 2 * slot_bytes
    is_grouped, shared_bytes = "expert_ids" in fields, BUDGETS[tokens].shared_bytes
    if is_grouped and tokens <= 32:
        shared_bytes = GROUPED_SHARED_BYTES
    kinds = has_one_header, is_grouped, is_gated, "shrunk" in fields, "deltas" in fields
    variant = macros(tokens, header_words, *kinds, is_fp8="token_scales" in fields)
    control_bytes = variant["CONTROL_BYTES"]
    shared_bytes = max(shared_bytes, _MIN_STAGES * stage_bytes + control_bytes)
    inputs = TensorMap()
    if variant["USES_TMA"]:
        inputs = _input_map(address(x), len(x), x.shape[1] // TILE, x.element_size(), tokens)
    arguments = _Arguments(
        inputs,
        *map(address, (x, matrix.words, matrix.headers, matrix.panels, bias, output)),
        num_tiles=x.shape[-1] // TILE,
        num_splits=len(output),
        num_groups=num_groups,
        reciprocal=matrix.reciprocal,
        num_stages=min((shared_bytes - control_bytes) // stage_bytes, _MAX_STAGES),
        slot_bytes=slot_bytes,
        is_fp32=output.dtype == torch.float32,
        gain=matrix.gain,
        **fields,
    )
    num_pieces = most_blocks * len(output) * arguments.num_sides
    num_pieces *= cdiv(arguments.num_outputs, TILE if is_gated else 2 * TILE)
    compiled = kernel("gemm", x.device, **variant)
    compiled.launch(min(num_pieces, num_multiprocessors()), _NUM_THREADS, shared_bytes, arguments)


@lru_cache(1024)
def _input_map(
    first: int, num_tokens: int, num_tiles: int, itemsize: int, box_tokens: int
) -> ctypes.Array[ctypes.c_uint64]:
    """A box is one tile of a block's tokens, in columns of 128 bytes."""
    sizes = 64, num_tokens, num_tiles * itemsize, 1
    strides = num_tiles * itemsize * TILE, 128, 128
    return tensor_map(first, sizes, strides, (64, box_tokens, itemsize, 1))


def macros(
    tokens: int,
    header_words: int,
    has_one_header: bool = True,
    is_grouped: bool = False,
    is_gated: bool = False,
    has_lora: bool = False,
    has_deltas: bool = False,
    is_fp8: bool = False,
) -> dict[str, int]:
    """An expert's last block is seldom full. EXL2 has too many loops already for narrower ones."""
    has_narrower, budget = is_grouped and header_words == GPTQ_HEADER_WORDS, BUDGETS[tokens]
    exchanges = is_gated and header_words != GPTQ_HEADER_WORDS
    return {
        "TOKENS": tokens,
        "MIN_TOKENS": max(tokens // 8, min(BUDGETS)) if has_narrower else tokens,
        "HEADER_WORDS": header_words,
        "HAS_ONE_HEADER": has_one_header,
        "IS_GROUPED": is_grouped,
        "IS_GATED": is_gated,
        "HAS_LORA": has_lora,
        "HAS_DELTAS": has_deltas,
        "IS_FP8": is_fp8,
        "USES_TMA": tokens >= MIN_TMA_TOKENS and not is_grouped,
        "REGISTERS": budget.registers,
        "PRODUCER_REGISTERS": budget.producer_registers,
        "STEPS": budget.steps,
        "CONTROL_BYTES": 1024 * (7 + 4 * exchanges + 4 * is_fp8),  # Room for a `Control`.
    }
