"""What comes before a GEMM: RMSNorm or an output gate, and the inputs' order for packed weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from exserve.kernels.fp8.rows import FP8, new_rows
from exserve.kernels.fp8.write import quantize_row, store_row
from exserve.kernels.hopper import rms_norm as hopper
from exserve.kernels.linear import MAX_SPLIT_K
from exserve.kernels.metadata import RMSNorm
from exserve.kernels.triton_utils import (
    is_hopper,
    load_partials,
    pdl_launch_next,
    pdl_wait,
    row_stride,
    saturate,
)


def reorder(x: Tensor, order: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
    if order is None and dtype != FP8:
        return x
    width = x.shape[1] if order is None else len(order)
    ordered = new_rows(x, len(x), width, dtype or x.dtype)
    constants = _row_constants(x.shape[1], width)
    _reorder[(len(x),)](x, None, None, order, ordered, None, None, **constants)
    return ordered


def gate_output(
    attended: Tensor, qkv: Tensor, order: Tensor | None, dtype: torch.dtype | None = None
) -> Tensor:
    num_tokens, num_heads, head_size = attended.shape
    size = num_heads * head_size
    width = size if order is None else len(order)
    gated = new_rows(attended, num_tokens, width, dtype or attended.dtype)
    constants = _row_constants(size, width)
    _reorder[(num_tokens,)](
        attended, qkv, len(qkv), order, gated, head_size, qkv.shape[2], **constants
    )
    return gated


@triton.jit(do_not_specialize=["num_splits"])
def _reorder(
    x: tl.tensor,
    qkv: tl.tensor,
    num_splits: tl.tensor,
    order: tl.tensor,
    ordered: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    QKV_WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_launch_next()
    token, columns = tl.program_id(0), tl.arange(0, BLOCK)
    if order is not None:
        sources = tl.load(order + columns, columns < WIDTH, 0)
    pdl_wait()
    row = tl.load(x + token * SIZE + columns, columns < SIZE, 0.0)
    if qkv is not None:
        gates = qkv + token * QKV_WIDTH + columns + (columns // HEAD_SIZE + 1) * HEAD_SIZE
        gate = tl.sigmoid(load_partials(gates, columns < SIZE, num_splits, QKV_WIDTH))
        row = (row.to(tl.float32) * gate).to(row.dtype)
    if ordered.dtype.element_ty == tl.float8e4nv:
        row = quantize_row(row, ordered, WIDTH)
    if order is not None:
        row = tl.gather(row, sources, 0)
    store_row(ordered, row, WIDTH)


def rms_norm(parts: Tensor, norm: RMSNorm, order: Tensor | None, dtype: torch.dtype) -> Tensor:
    return add_rms_norm(None, parts, None, norm, order, dtype)


def add_rms_norm(
    residual: Tensor | None,
    delta: Tensor,
    delta_norm: RMSNorm | None,
    norm: RMSNorm,
    order: Tensor | None,
    dtype: torch.dtype,
    is_invariant: bool = False,
) -> Tensor:
    """To be batch-invariant, it gives steps of every size to one kernel."""
    num_parts, num_tokens, size = delta.shape
    width = size if order is None else len(order)
    normed = new_rows(delta, num_tokens, width, dtype)
    is_usual = delta_norm is None and not is_invariant
    if residual is not None and is_usual and hopper.takes(residual, delta, norm, normed):
        hopper.add_rms_norm(residual, delta, norm, order, normed)
        return normed
    # Experts give more parts than a `Linear` does, and in 16 bits.
    is_linears = num_parts <= (MAX_SPLIT_K if delta.dtype == torch.float32 else 1)
    _add_rms_norm[(num_tokens,)](
        residual,
        delta,
        num_parts,
        *(delta_norm or (None, None)),
        norm.weight,
        order,
        normed,
        norm.eps,
        None if is_linears else max(triton.next_power_of_2(num_parts), 16),
        row_stride(delta),
        **_row_constants(size, width),
    )
    return normed


@triton.jit(do_not_specialize=["num_splits"])
def _add_rms_norm(
    residual: tl.tensor,
    delta: tl.tensor,
    num_splits: tl.tensor,
    delta_weights: tl.tensor,
    delta_eps: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    normed: tl.tensor,
    eps: tl.tensor,
    MOST_PARTS: tl.constexpr,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_launch_next()
    token, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside, places = columns < SIZE, token * SIZE + columns
    weight = tl.load(weights + columns, inside, 0.0)
    if delta_weights is not None:
        delta_weight = tl.load(delta_weights + columns, inside, 0.0)
    if order is not None:
        sources = tl.load(order + columns, columns < WIDTH, 0)
    pdl_wait()
    if residual is not None:
        before = tl.load(residual + places, inside, 0.0)
    x = load_partials(delta + token * STRIDE + columns, inside, num_splits, STRIDE, MOST_PARTS)
    if delta_weights is not None:
        x *= tl.rsqrt(tl.sum(x * x) / SIZE + delta_eps) * delta_weight
    if residual is not None:
        x += before
        tl.store(residual + places, x, inside)
    x = x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * weight
    if normed.dtype.element_ty == tl.float8e4nv:
        row = quantize_row(x, normed, WIDTH)
    else:
        row = saturate(x, normed.dtype.element_ty)
    if order is not None:
        row = tl.gather(row, sources, 0)
    store_row(normed, row, WIDTH)


def _row_constants(size: int, width: int) -> dict[str, int]:
    """For a kernel that takes a token's whole row in one program."""
    block = triton.next_power_of_2(width)
    num_warps = max(1, min(block // 256, 16))
    return {
        "SIZE": size,
        "WIDTH": width,
        "BLOCK": block,
        "num_warps": num_warps,
        "launch_pdl": is_hopper(),
    }
