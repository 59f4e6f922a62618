"""Launching `lora.cu`."""

import ctypes

import torch
from torch import Tensor
from triton import cdiv

from exserve.kernels.hopper.nvrtc import address, kernel
from exserve.kernels.metadata import LoraStack

MAX_SLOTS, MAX_SLOT_RANKS, MAX_MATRICES = 32, 64, 4
CLUSTER_BLOCKS, WARPS = 8, 4
MAX_SHORT_TOKENS = 512
SHORT_JOBS, LONG_JOBS = (1, 64), (4, 256)
"""A job's groups of 8 tokens, and the window of tokens from which it draws them."""


class _Stack(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("a", "b", "owners")),
        *((f"num_{name}", ctypes.c_int) for name in ("inputs", "outputs", "matrices", "slots")),
        ("matrices", ctypes.c_int * 4 * MAX_MATRICES),
    )


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("stack", _Stack),
        *((name, ctypes.c_void_p) for name in ("x", "adapters", "output")),
        *((name, ctypes.c_int) for name in ("output_stride", "num_tokens", "num_window_jobs")),
        ("is_beside_gemm", ctypes.c_int),
    )


def takes(output: Tensor, x: Tensor, stack: LoraStack) -> bool:
    """The step's size has no say, so that a token's bits do not depend on it."""
    is_aligned = output.stride(0) % 8 == address(output) % 16 == address(x) % 16 == 0
    return is_aligned and x.itemsize == 2 and fits(stack)


def add_lora(
    output: Tensor, x: Tensor, stack: LoraStack, adapters: Tensor, is_beside_gemm: bool
) -> None:
    layout = stack.layout
    assert layout
    num_tokens = len(x)
    groups, window = SHORT_JOBS if num_tokens <= MAX_SHORT_TOKENS else LONG_JOBS
    tiles = cdiv(max(matrix.num_slot_ranks for matrix in layout.matrices), 16)
    num_jobs = most_jobs(min(num_tokens, window), layout.num_slots, 8 * groups)
    sizes = stack.a.shape[1], len(stack.b), len(layout.matrices), layout.num_slots
    arguments = _Arguments(
        _Stack(*map(address, (stack.a, stack.b, stack.owners)), *sizes, layout.matrices),
        *map(address, (x, adapters, output)),
        output.stride(0),
        num_tokens,
        num_jobs,
        is_beside_gemm,
    )
    kernel(
        "lora",
        x.device,
        BLOCKS=CLUSTER_BLOCKS,
        TILES=tiles,
        GROUPS=groups,
        WINDOW=window,
        IS_BFLOAT16=x.dtype == torch.bfloat16,
        IS_FP32_OUTPUT=output.dtype == torch.float32,
    ).launch(
        cdiv(num_tokens, window) * num_jobs * len(layout.matrices) * CLUSTER_BLOCKS,
        32 * WARPS,
        4 * (8 * groups) * (16 * tiles * (WARPS + CLUSTER_BLOCKS) + 1) + 16,  # That of `Shared`.
        arguments,
    )


def most_jobs(num_tokens: int, num_slots: int, job_tokens: int) -> int:
    """A slot's first token starts a job, and each further job takes `job_tokens` more."""
    return min(num_tokens, num_slots) + max(num_tokens - num_slots, 0) // job_tokens


def fits(stack: LoraStack) -> bool:
    layout = stack.layout
    if not layout or layout.num_slots > MAX_SLOTS or len(layout.matrices) > MAX_MATRICES:
        return False
    return stack.a.shape[1] % 8 == len(stack.b) % 8 == 0 and all(
        each.first_output % 8 == each.num_outputs % 8 == 0 and each.num_slot_ranks <= MAX_SLOT_RANKS
        for each in layout.matrices
    )
