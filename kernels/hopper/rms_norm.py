"""Launching `rms_norm.cu`."""

import ctypes

import torch
from torch import Tensor
from triton import cdiv

from exserve.kernels.hopper.nvrtc import address, kernel, runs_on
from exserve.kernels.linear import MAX_SPLIT_K
from exserve.kernels.metadata import RMSNorm
from exserve.kernels.triton_utils import row_stride

MAX_TOKENS = 64
MAX_WIDTH, MAX_PARTS = 8192, 16
CLUSTER_BLOCKS = 8


class _Arguments(ctypes.Structure):
    """`size` is that of a token's inputs and `width` that of its outputs, which may be padded."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("residual", "delta", "weights", "order", "normed")),
        *((name, ctypes.c_int) for name in ("num_tokens", "num_parts", "stride", "size", "width")),
        ("eps", ctypes.c_float),
    )


def takes(residual: Tensor, delta: Tensor, norm: RMSNorm, normed: Tensor) -> bool:
    num_parts, num_tokens, size = delta.shape
    width, dtypes = normed.shape[1], {torch.float32, normed.dtype}
    return (
        num_tokens <= MAX_TOKENS
        and 1 < num_parts <= MAX_PARTS
        and width <= MAX_WIDTH
        and size % 4 == width % 4 == row_stride(delta) % 4 == 0
        and address(delta) % 16 == address(residual) % 16 == address(norm.weight) % 16 == 0
        and (residual.itemsize, normed.itemsize) == (4, 2)
        and {delta.dtype, norm.weight.dtype} <= dtypes
        and runs_on(delta)
    )


def add_rms_norm(
    residual: Tensor, delta: Tensor, norm: RMSNorm, order: Tensor | None, normed: Tensor
) -> None:
    num_parts, num_tokens, size = delta.shape
    width = normed.shape[1]
    sizes = num_tokens, num_parts, row_stride(delta), size, width
    tensors = residual, delta, norm.weight, order, normed
    variant = macros(
        width, num_parts, order is not None, delta.dtype, norm.weight.dtype, normed.dtype
    )
    num_warps = variant["WARPS"]
    kernel("rms_norm", delta.device, **variant).launch(
        num_tokens * CLUSTER_BLOCKS,
        32 * num_warps,
        CLUSTER_BLOCKS * num_warps * (4 + 512 * (order is not None)) + 32,  # That of `Shared`.
        _Arguments(*map(address, tensors), *sizes, norm.eps),
    )


def macros(
    width: int,
    num_parts: int,
    has_order: bool,
    delta: torch.dtype,
    weight: torch.dtype,
    normed: torch.dtype,
) -> dict[str, int]:
    return {
        "BLOCKS": CLUSTER_BLOCKS,
        "WARPS": cdiv(width, 4 * 32 * CLUSTER_BLOCKS),
        "MOST_PARTS": MAX_SPLIT_K if num_parts <= MAX_SPLIT_K else MAX_PARTS,
        "HAS_ORDER": has_order,
        "IS_FP32_DELTA": delta == torch.float32,
        "IS_FP32_WEIGHT": weight == torch.float32,
        "IS_BFLOAT16": normed == torch.bfloat16,
    }
